"""Generates C for fitted table preprocessing, and verifies it against the Python version."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, cycle, islice
from math import frexp
from random import Random
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.backends.firmware.emulator import Emulator
from tcc.backends.firmware.estimate import count_hash_buckets, get_search_depth
from tcc.backends.firmware.link import ObjectFiles
from tcc.backends.firmware.project import Addon, render_template
from tcc.backends.firmware.verify import check_outputs
from tcc.backends.templating import format_snake_case
from tcc.compiler.quantization.model import Quantization
from tcc.runtime.inputs.columns import BinnedColumn, Column, NumberColumn, TextColumn
from tcc.runtime.inputs.table_columns import ColumnFeatures

Cells = Mapping[str, Any]  # for each column's name, its numbers or its texts
_ENTRY = "prepare_request_row"
_SAMPLED_BINS = 16
_NO_TEXT = b"\xff"  # never part of UTF-8, so it matches no value
_SLOPE_SHIFT_BIAS = 157  # the 125 of table/numbers.c, plus the significand's 32 bits
_ZERO_SLOPE_SHIFT = 1000  # discards the rounding term


@frozen
class NumberLayout:
    source: NumberColumn
    symbol: str
    input_index: int
    knots: Sequence[np.float32]
    knot_keys: Sequence[int]
    last_key: int
    segments: Sequence[tuple[int, int, int]]  # the slope's significand and shift, and first level


@frozen
class BinLayout:
    source: BinnedColumn
    symbol: str
    input_index: int
    start_keys: Sequence[int]  # of each bin


@frozen
class TextLayout:
    """Describes a text column in C. `buckets[hash >> hash_shift]` is a candidate value's index."""

    source: TextColumn
    symbol: str
    input_index: int
    hash_multiplier: int
    hash_shift: int
    buckets: list[int]
    slot_start: int  # the text's offset in a serial request
    slot_bytes: int


@frozen
class TableLayout:
    numbers: Sequence[NumberLayout] | Sequence[BinLayout]  # one `scale` applies to all
    texts: Sequence[TextLayout]
    search_depth: int

    @property
    def row_bytes(self) -> int:
        """The size of a row in a serial request."""
        return 4 * len(self.numbers) + sum(column.slot_bytes for column in self.texts)


def compute_table_layout(columns: Sequence[Column]) -> TableLayout:
    knot_counts = [len(column.knots) for column in columns if isinstance(column, NumberColumn)]
    search_depth = get_search_depth(max(knot_counts, default=2))
    numbers, texts = list[NumberLayout](), list[TextLayout]()
    bins = list[BinLayout]()
    slot_start = 4 * sum(not isinstance(column, TextColumn) for column in columns)
    input_indices = accumulate((column.width for column in columns), initial=0)
    symbols = _create_column_symbols(columns)
    for column, symbol, index in zip(columns, symbols, input_indices, strict=False):
        if isinstance(column, NumberColumn):
            numbers.append(_compute_number_layout(column, symbol, index, search_depth))
        elif isinstance(column, BinnedColumn):
            bins.append(BinLayout(column, symbol, index, _compute_keys(column.edges[:-1])))
        elif column.values:
            slot_bytes = 1 + max(len(value.encode()) for value in column.values)
            perfect_hash = _find_perfect_hash(column.values)
            texts.append(TextLayout(column, symbol, index, *perfect_hash, slot_start, slot_bytes))
            slot_start += slot_bytes
    if numbers and bins:
        raise ValueError(f"column {bins[0].source.name!r} is binned, but others are interpolated")
    return TableLayout(numbers or bins, texts, search_depth)


def _compute_keys(numbers: Sequence[float]) -> list[int]:
    """Return integers that compare as the float32 `numbers` do."""
    values = np.array(numbers, np.float32)
    magnitudes = np.abs(values).view(np.int32)
    keys: list[int] = np.where(values < 0, -magnitudes, magnitudes).tolist()
    return keys


def _compute_number_layout(
    column: NumberColumn, symbol: str, input_index: int, search_depth: int
) -> NumberLayout:
    knots = np.array(column.knots, np.float32)
    *keys, last_key = _compute_keys(column.knots)
    segments = []
    for slope, level in zip(column.compute_slopes().tolist(), column.levels, strict=False):
        fraction, exponent = frexp(slope)
        shift = _SLOPE_SHIFT_BIAS - exponent if fraction else _ZERO_SLOPE_SHIFT
        segments.append((int(fraction * 2**32), shift, level))
    keys += [last_key] * (2**search_depth - len(keys))
    return NumberLayout(column, symbol, input_index, list(knots), keys, last_key, segments)


def _find_perfect_hash(values: Sequence[str]) -> tuple[int, int, list[int]]:
    """Return the multiplier, shift and buckets of a collision-free hash of `values`."""
    # C reads a string only up to its first NUL.
    indices = {value.encode().partition(b"\0")[0]: index for index, value in enumerate(values)}
    bucket_count, rng = count_hash_buckets(len(values)), Random(0)
    shift = 33 - bucket_count.bit_length()
    while True:
        multiplier = rng.getrandbits(32)
        buckets = {_hash_text(text, multiplier) >> shift: index for text, index in indices.items()}
        if len(buckets) == len(indices):
            return multiplier, shift, [buckets.get(index, 0) for index in range(bucket_count)]


def _hash_text(text: bytes, multiplier: int) -> int:
    text_hash = 0
    for byte in text:
        text_hash = ((text_hash >> 16 | text_hash << 16) + byte) * multiplier & 0xFFFF_FFFF
    return text_hash


def _create_column_symbols(columns: Sequence[Column]) -> list[str]:
    """Return a unique C identifier per column, appending the column number to duplicates."""
    symbols: dict[str, None] = {}
    for number, column in enumerate(columns, 1):
        symbol = format_snake_case(column.name).upper() or str(number)
        while symbol in symbols:
            symbol += f"_{number}"
        symbols[symbol] = None
    return list(symbols)


def generate_preprocessing(
    prefix: str,
    features: ColumnFeatures,
    quantization: Quantization,
    has_flow_commands: bool = False,
) -> Addon:
    layout = compute_table_layout(features.columns)
    quantized_levels = quantization.quantize_array(features.dequantize_levels()).tolist()
    variables = {
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "numbers": layout.numbers,
        "texts": layout.texts,
        "search_depth": layout.search_depth,
        "is_binned": any(isinstance(column, BinLayout) for column in layout.numbers),
        "has_negative_knots": any(column.source.knots[0] < 0 for column in layout.numbers),
        "quantized": None if quantized_levels == list(range(-128, 128)) else quantized_levels,
        "row_bytes": layout.row_bytes,
        "has_flow_commands": has_flow_commands,
    }
    templates = {
        f"{prefix}_features.h": "table/features.h",
        f"{prefix}_features.c": "table/features.c",
        "board/commands.c": "table/commands.c",
    }
    files = {name: render_template(path, **variables) for name, path in templates.items()}
    return Addon(files, layout.row_bytes)


def pack_rows(features: ColumnFeatures, cells: Cells) -> NDArray[np.int8]:
    """Serialize rows as the bodies of `FrameKind.ADDON` requests."""
    layout = compute_table_layout(features.columns)
    fields = [np.asarray(cells[column.source.name], "<f4") for column in layout.numbers]
    for column in layout.texts:
        texts = cells[column.source.name]
        encoded_texts = [_NO_TEXT if text is None else text.encode() for text in texts]
        fields.append(np.array(encoded_texts, f"S{column.slot_bytes}"))
    return np.hstack([np.ascontiguousarray(field)[:, None].view(np.int8) for field in fields])


def compute_reference_inputs(
    features: ColumnFeatures, quantization: Quantization, cells: Cells
) -> NDArray[np.int8]:
    levels = [column.encode_levels(cells[column.name]) for column in features.columns]
    return quantization.quantize_array(features.dequantize_levels())[np.column_stack(levels)]


def verify_preprocessing(
    objects: ObjectFiles, features: ColumnFeatures, quantization: Quantization
) -> int:
    """Verify the Arm preprocessing code on boundary values, and return its worst-case cycles."""
    boundary_cells = {column.name: _make_boundary_cells(column) for column in features.columns}
    cells = _equalize_column_lengths(boundary_cells)
    rows, target = pack_rows(features, cells), objects.compiler.target
    image = objects.link_standalone_image(_ENTRY)
    emulator = Emulator(image, _ENTRY, rows.shape[1], features.input_length, target)
    expected = compute_reference_inputs(features, quantization, cells)
    check_outputs("the Arm code for preprocessing", emulator.run_batch(rows), expected)
    slowest_rows = pack_rows(features, make_slowest_cells(features))
    return max(emulator.measure_call(row).cycles for row in slowest_rows)


def make_slowest_cells(features: ColumnFeatures) -> Cells:
    """Return rows in which every column takes its longest path.

    That is a text's longest value, and a number inside a segment: each segment in turn, since
    they differ in flash cache misses. Bins are sampled, since all take the same number of steps.
    """
    cells: dict[str, list[Any]] = {}
    for column in features.columns:
        if isinstance(column, TextColumn):
            longest_text = max(column.values, key=lambda value: len(value.encode()), default=None)
            cells[column.name] = [longest_text]
        elif isinstance(column, BinnedColumn):
            cells[column.name] = list(column.edges[:: column.level_count // _SAMPLED_BINS + 1])
        else:
            knots = np.array(column.knots)
            points = knots[:-1, None] + np.diff(knots)[:, None] * (0.001, 0.501)
            cells[column.name] = points.ravel().tolist()
    return _equalize_column_lengths(cells)


def _equalize_column_lengths(cells: Mapping[str, list[Any]]) -> Cells:
    row_count = max(map(len, cells.values()))
    return {name: list(islice(cycle(values), row_count)) for name, values in cells.items()}


def _make_boundary_cells(column: Column) -> list[Any]:
    if isinstance(column, TextColumn):
        near_misses = [text for value in column.values[:4] for text in (value[:-1], value + "x")]
        return [*column.values, *near_misses, "", None]
    points = np.array(column.knots, np.float32)
    if isinstance(column, NumberColumn):
        boundaries = np.interp(np.arange(256), column.levels, column.knots)
        points = np.concatenate([boundaries.astype(np.float32), points])
    with np.errstate(over="ignore"):
        predecessors, successors = np.nextafter(points, -np.inf), np.nextafter(points, np.inf)
    return [*predecessors, *points, *successors, np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45]
