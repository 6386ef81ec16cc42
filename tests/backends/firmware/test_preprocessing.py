import re
import subprocess

import numpy as np
import pytest

from tcc.backends.firmware import preprocessing
from tcc.backends.firmware.emulator import Emulator
from tcc.backends.firmware.estimate import estimate_preprocessing
from tcc.backends.firmware.link import compile_sources
from tcc.backends.firmware.preprocessing import compute_table_layout
from tcc.backends.firmware.project import render_template
from tcc.backends.firmware.toolchain import Compiler
from tcc.backends.templating import write_files
from tcc.compiler.quantization.model import Quantization
from tcc.runtime.board.protocol import FrameKind, RequestStatus
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.columns import BinnedColumn, NumberColumn, TextColumn
from tcc.runtime.inputs.table_columns import TableFeatures
from tests.backends.firmware.builds import GCC
from tests.backends.firmware.programs import F401, F746, make_custom_target

IDENTITY_QUANTIZATION = Quantization(2 / 255, 0)
SPECIAL_NAMES = ["int", "a b", "a-b", "A_B", "9 lives", "*/", '"', "é??/", "日本", "", "\\"]


def make_number_column(name, seed, knot_count=None):
    rng = np.random.default_rng(seed)
    size = knot_count or rng.integers(2, 18)
    x = np.unique((rng.standard_normal(size) * 10.0 ** rng.integers(-25, 30)).astype("f4"))
    levels = np.linspace(0, 255, len(x)).astype(int)
    return NumberColumn(name, tuple(x.tolist()), tuple(levels.tolist()), int(rng.integers(256)))


def make_mixed_features():
    numbers = [make_number_column(name, seed) for seed, name in enumerate(SPECIAL_NAMES)]
    texts = [TextColumn("proto", ("tcp", "tc", *SPECIAL_NAMES)), TextColumn("state */", ("-",))]
    return TableFeatures(columns=(*numbers[:3], texts[0], *numbers[3:], texts[1]))


def make_binned_features():
    """Return columns of 1 to 255 bins with edges of both signs, around an indexed text column."""
    rng = np.random.default_rng(0)
    edges = np.float32([0, *rng.standard_normal(255) * 10.0 ** rng.integers(-25, 30, 255)])
    columns = [
        BinnedColumn(f"n{i}", tuple(np.sort(edges[: count + 1]).tolist()), i % 2)
        for i, count in enumerate([1, 2, 3, 17, 64, 129, 254, 255] * 4)
    ]
    text = TextColumn("proto", ("tcp", "tc", *SPECIAL_NAMES), is_one_hot=False)
    return TableFeatures(columns=(*columns[:3], text, *columns[3:]))


def generate_files(features, quantization=IDENTITY_QUANTIZATION):
    addon = preprocessing.generate_preprocessing("m", features, quantization)
    link_header = render_template(
        "board/link.h", request_bytes=addon.request_bytes, kinds=FrameKind, statuses=RequestStatus
    )
    header = f"#define M_INPUT_SIZE {features.input_length}\n"
    return {
        **addon.files,
        "m.h": header,
        "board/link.h": link_header,
        "board/board.h": render_template("board/board.h"),
    }


def verify_compiled_preprocessing(
    features, compiler, quantization=IDENTITY_QUANTIZATION, files=None
):
    with compile_sources(files or generate_files(features, quantization), compiler) as objects:
        return preprocessing.verify_preprocessing(objects, features, quantization)


@pytest.mark.parametrize(
    "compiler",
    [
        Compiler(F401),
        Compiler(F401, level="0"),
        pytest.param(Compiler(F401, "gcc", "s"), marks=GCC.marks),
        pytest.param(Compiler(F401, "gcc", "0"), marks=GCC.marks),
        Compiler(make_custom_target("cortex-m3")),
        Compiler(make_custom_target("cortex-m0plus")),
    ],
)
def test_arm_preprocessing_matches_python(compiler):
    assert verify_compiled_preprocessing(make_mixed_features(), compiler) > 0


@pytest.mark.parametrize("column", [make_number_column("x", 1), TextColumn("x", ("a", "b"))])
def test_preprocessing_supports_single_column_type(column):
    assert verify_compiled_preprocessing(TableFeatures(columns=(column,)), Compiler(F401)) > 0


def test_preprocessing_requantizes_levels():
    assert (
        verify_compiled_preprocessing(
            make_mixed_features(), Compiler(F401), Quantization(0.011, -9)
        )
        > 0
    )


def test_verification_detects_one_ulp_boundary_error():
    features = TableFeatures(columns=(NumberColumn("x", (0.0, 1.0), (0, 255), 0),))
    files = generate_files(features)
    files["m_features.c"] = files["m_features.c"].replace("0xff000000", "0xfeffff00")
    with pytest.raises(TccError, match="preprocessing differs"):
        verify_compiled_preprocessing(features, Compiler(F401), files=files)


def test_host_build_with_fast_math_matches_python(tmp_path):
    column = make_number_column("x", 3)
    rng = np.random.default_rng(0)
    x = np.append(rng.uniform(column.knots[0], column.knots[-1], 50_000), np.nan).astype("f4")
    main = """#include <stdio.h>
        #include "m_features.h"
        int main(void) {
            m_row row; int8_t input;
            while (fread(&row, 4, 1, stdin)) { m_prepare(&row, &input); putchar(input + 128); }
        }"""
    write_files(tmp_path, generate_files(TableFeatures(columns=(column,))) | {"main.c": main})
    flags = ["-O3", "-ffast-math", "-march=native", "-fsanitize=address,undefined"]
    subprocess.run(["gcc", *flags, "main.c", "m_features.c"], cwd=tmp_path, check=True)
    process = subprocess.run(tmp_path / "a.out", input=x.tobytes(), capture_output=True, check=True)
    assert process.stdout == column.encode_levels(x).tobytes()


def make_edge_case_column(name, seed, signed):
    """Return a column with extreme, adjacent and zero knots, and with flat segments."""
    rng = np.random.default_rng(seed)
    size = rng.choice([2, 3, 9, 17])
    exponents = rng.uniform(-28, 37) + rng.uniform(-1, 1, size) * rng.choice([0, 3, 60])
    knots = (10.0**exponents * rng.uniform(1, 4, size)).clip(1e-28, 1e37).astype("f4")
    knots *= rng.choice([-1, 1], size) if signed else 1
    extra_knots = [0, np.nextafter(knots[0], np.float32(np.sign(knots[0]) * np.inf))]
    knots = np.unique(np.float32([*knots, extra_knots[seed % 2]]))[:17]
    levels = np.sort(rng.integers(0, 256, len(knots)))
    levels[0], levels[-1] = (0, 255) if seed % 5 else (levels[1], levels[-2] | levels[1])
    return NumberColumn(name, tuple(knots.tolist()), tuple(np.sort(levels).tolist()), seed % 256)


def find_level_boundaries(column):
    """Return the smallest float32 of each level of `column`, and the floats adjacent to it."""

    def decode_keys(keys):
        return np.copysign(np.abs(keys).astype("i4").view("f4"), keys).astype("f4")

    low, high = np.full((2, 256), [[-0x7F7FFFF0], [0x7F7FFFF0]])
    for _ in range(32):
        middle = (low + high) // 2
        is_reached = column.encode_levels(decode_keys(middle)) >= np.arange(256)
        low, high = np.where(is_reached, low, middle), np.where(is_reached, middle, high)
    return decode_keys((high[:, None] + np.arange(-2, 2)).ravel())


def load_preprocessing(features, compiler):
    request_bytes = compute_table_layout(features.columns).row_bytes
    with compile_sources(generate_files(features), compiler) as objects:
        image = objects.link_standalone_image("prepare_request_row")
    sizes = request_bytes, features.input_length
    return Emulator(image, "prepare_request_row", *sizes, compiler.target)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m0plus"])
def test_level_boundaries_match_numpy(cpu, signed):
    columns = tuple(make_edge_case_column(f"c{seed}", seed, signed) for seed in range(300))
    features = TableFeatures(columns=columns)
    random_floats = np.random.default_rng(0).integers(0, 2**32, 100, np.uint32).view("f4")
    cells = {
        column.name: np.append(find_level_boundaries(column), random_floats) for column in columns
    }
    emulator = load_preprocessing(features, Compiler(make_custom_target(cpu)))
    actual = emulator.run_batch(preprocessing.pack_rows(features, cells))
    assert np.array_equal(
        actual, preprocessing.compute_reference_inputs(features, IDENTITY_QUANTIZATION, cells)
    )


def make_table_features(number_count, knot_count=17, text_sizes=(), signed=False):
    """Return `TableFeatures`. `text_sizes` has (value count, value length) per text column."""
    knots = np.geomspace(1, 1e6, knot_count) - 50 * signed
    levels = np.linspace(0, 255, knot_count).astype(int).tolist()
    numbers = [
        NumberColumn(f"n{i}", tuple(np.float32(knots + i).tolist()), tuple(levels), 0)
        for i in range(number_count)
    ]
    texts = [
        TextColumn(f"t{i}", tuple(f"{i}{value:0{length - 1}}" for value in range(value_count)))
        for i, (value_count, length) in enumerate(text_sizes)
    ]
    return TableFeatures(columns=(*numbers, *texts))


TABLES = {
    "quantile": make_table_features(58),
    "minmax": make_table_features(58, knot_count=2),
    "signed": make_table_features(58, signed=True),
    "mixed": make_table_features(38, text_sizes=[(3, 4), (24, 11), (11, 6)]),
    "bins": make_binned_features(),
    "texts": make_table_features(0, text_sizes=[(8, 3), (24, 30)] * 4),
}


@pytest.mark.parametrize("name", ["quantile", "signed"])
def test_58_columns_take_under_61_us_on_f401(name):
    assert verify_compiled_preprocessing(TABLES[name], Compiler(F401)) / F401.clock < 61e-6


@pytest.mark.parametrize("name", ["signed", "mixed"])
def test_worst_case_cycles_bound_all_rows(name):
    features, rng = TABLES[name], np.random.default_rng(0)
    cells = {
        column.name: rng.choice([*column.values, "", column.values[0] + "x" * 99], 60)
        if isinstance(column, TextColumn)
        else np.interp(rng.uniform(0, 255, 60), column.levels, column.knots)
        for column in features.columns
    }
    emulator = load_preprocessing(features, Compiler(F401))
    cycles = [emulator.measure_call(row).cycles for row in preprocessing.pack_rows(features, cells)]
    assert (
        max(cycles) <= verify_compiled_preprocessing(features, Compiler(F401)) < 1.2 * max(cycles)
    )


@pytest.mark.parametrize(
    "target", [F401, F746, make_custom_target("cortex-m0plus")], ids=lambda t: t.cpu
)
@pytest.mark.parametrize("name", TABLES)
def test_estimate_matches_linked_code(name, target):
    features = TABLES[name]
    estimate, request_bytes = estimate_preprocessing(features.columns, target)
    with compile_sources(generate_files(features), Compiler(target)) as objects:
        cycles = preprocessing.verify_preprocessing(objects, features, IDENTITY_QUANTIZATION)
        image = objects.link_standalone_image("prepare_request_row")
    tolerance = 0.2 if target.cpu == "cortex-m0plus" else 0.06
    assert estimate.cycles == pytest.approx(cycles, rel=tolerance)
    assert image.flash_bytes <= estimate.flash_bytes < image.flash_bytes + 2048
    assert image.static_ram_bytes + features.input_length <= estimate.ram_bytes
    assert request_bytes == compute_table_layout(features.columns).row_bytes


def test_enum_symbols_keep_full_column_names():
    stem = "Bwd Packet Length Standard Deviation In The "
    names = [stem + "First Window", stem + "Last Window", "Src Bytes", "a b", "a-b"]
    features = TableFeatures(columns=tuple(make_number_column(name, 0) for name in names))
    assert re.findall(r"M_NUMBER_(\w+),", generate_files(features)["m_features.h"]) == [
        "BWD_PACKET_LENGTH_STANDARD_DEVIATION_IN_THE_FIRST_WINDOW",
        "BWD_PACKET_LENGTH_STANDARD_DEVIATION_IN_THE_LAST_WINDOW",
        "SRC_BYTES",
        "A_B",
        "A_B_5",
    ]
