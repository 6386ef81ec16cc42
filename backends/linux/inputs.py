"""Generates the library's conversion of raw inputs, for an int8 tier or before a float one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike

from tcc.backends.firmware.preprocessing import compute_table_layout, generate_preprocessing
from tcc.backends.firmware.shared_library import TranslationUnit
from tcc.backends.templating import create_renderer
from tcc.compiler.quantization.model import Quantization
from tcc.runtime.inputs.columns import NumberColumn
from tcc.runtime.inputs.representation import Representation
from tcc.runtime.inputs.table_columns import ColumnFeatures

PREFIX = "tier"  # of the C names that the firmware's templates define
_LANES = 4

render_template = create_renderer(Path(__file__).parent / "templates")


@frozen(eq=False)
class CurveTables:
    """Holds the tables of numbers_simd.c, as C literals."""

    knots: list[Any]  # [group][knot][lane]
    segments: list[list[tuple[str, str, int]]]  # [column][knot]: a start, a slope and a value


def generate_input_conversion(
    features: Representation | None, quantization: Quantization, input_size: int
) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the files that inputs.c includes, and that template's variables."""
    variables = {"prefix": PREFIX, "PREFIX": PREFIX.upper(), "input_size": input_size}
    if not isinstance(features, ColumnFeatures):
        return {}, {**variables, "raw_size": input_size, "layout": None}
    layout = compute_table_layout(features.columns)
    positions = {column.name: index for index, column in enumerate(features.columns)}
    levels = quantization.quantize_array(features.dequantize_levels())
    curve_columns = [column for column in features.columns if isinstance(column, NumberColumn)]
    files = {f"{PREFIX}.h": f"#define {PREFIX.upper()}_INPUT_SIZE {input_size}\n"}
    files |= generate_preprocessing(PREFIX, features, quantization).files
    return files, {
        **variables,
        "raw_size": len(features.columns),
        "layout": layout,
        "curves": _create_curve_tables(curve_columns) if curve_columns else None,
        "number_positions": [positions[column.source.name] for column in layout.numbers],
        "text_positions": [positions[column.source.name] for column in layout.texts],
        "is_requantized": not np.array_equal(levels, np.arange(-128, 128)),
    }


def generate_scaler_unit(features: ColumnFeatures, network: bytes) -> TranslationUnit:
    """Return the unit that exports `tcc_scale_unique_rows`, and the ONNX `network` after it."""
    levels = Quantization(features.step, features.zero_level - 128)
    files, variables = generate_input_conversion(features, levels, features.input_length)
    variables |= {"zero_level": features.zero_level, "step": format_floats(features.step)}
    network_bytes = np.frombuffer(network, np.uint8)
    files["scaler.c"] = render_template("scaler.c", **variables, network=network_bytes)
    return TranslationUnit("scaler.c", files)


def format_floats(values: ArrayLike) -> Any:
    """Return `values` as nested lists of C's float literals, each of which is exact."""
    return np.char.mod("%.8ef", np.asarray(values, np.float32).astype(float)).tolist()


def _create_curve_tables(columns: Sequence[NumberColumn]) -> CurveTables:
    knot_count, segments = max(len(column.knots) for column in columns), []
    for column in columns:
        starts, slopes = format_floats(column.knots), format_floats([*column.compute_slopes(), 0])
        rows = list(zip(starts, slopes, (level - 128 for level in column.levels), strict=True))
        rows += rows[-1:] * (knot_count - len(rows))
        segments.append([*rows, (starts[0], "0", column.missing - 128)])
    segments += segments[-1:] * (-len(columns) % _LANES)
    knots = np.array([[start for start, _, _ in rows[:-1]] for rows in segments])
    return CurveTables(knots.reshape(-1, _LANES, knot_count).transpose(0, 2, 1).tolist(), segments)
