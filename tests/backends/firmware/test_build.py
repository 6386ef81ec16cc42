import numpy as np
import pytest
from attrs import evolve

from tcc.backends.firmware.client import connect
from tcc.backends.firmware.estimate import estimate_board_memory
from tcc.backends.firmware.image import RAM_START, read_image
from tcc.backends.firmware.preprocessing import pack_rows
from tcc.backends.firmware.verify import sample_by_length
from tcc.backends.importers.tflite.read import read_tflite
from tcc.runtime.board.client import parse_classify_response
from tcc.runtime.board.protocol import FrameKind
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.columns import NumberColumn, TextColumn
from tcc.runtime.inputs.session_bytes import SessionFeatures
from tcc.runtime.inputs.table_columns import TableFeatures
from tcc.runtime.traffic.options import SessionOptions
from tests.backends.firmware.builds import (
    GCC,
    INPUT_BYTES,
    INPUTS,
    build_tiny_firmware,
    generate_tiny_sources,
    make_tflite,
)
from tests.backends.firmware.programs import F401, F746, make_custom_target
from tests.backends.firmware.test_emulator import run_reference_counter
from tests.backends.models import ModelBuilder, run_tflite_micro


def add_epilogue(code):
    """Return the tiny model's sources, with `code` appended to its entry point."""
    sources = generate_tiny_sources(make_tflite())
    text = (
        f"#define tiny_run inner\n{sources.files['tiny.c']}\n#undef tiny_run\n"
        f"void tiny_run(const int8_t *input, int8_t *output) {{ inner(input, output); {code} }}\n"
    )
    return evolve(sources, files={**sources.files, "tiny.c": text})


@pytest.mark.parametrize("toolchain", ["zig", GCC])
@pytest.mark.parametrize("target", [F401, F746])
def test_build_measures_linked_files(tmp_path, target, toolchain):
    measurements = build_tiny_firmware(tmp_path, target, toolchain=toolchain)
    total, image = measurements.footprint.total, read_image(tmp_path / "model.elf")
    assert total.flash_bytes == image.flash_bytes
    assert (
        total.ram_bytes
        == image.static_ram_bytes + measurements.stack_bytes
        > image.static_ram_bytes
    )
    assert measurements.firmware.flash_bytes == (tmp_path / "firmware.bin").stat().st_size
    assert measurements.mean_cycles < total.cycles
    assert (
        0.7
        < sum(layer.cycles for layer in measurements.footprint.layers.values()) / total.cycles
        < 1
    )
    assert measurements.basis == ("emulated" if target == F401 else "estimated")
    assert not {"main", "on_reset", "board_start"} & image.functions.keys()

    board_usage = estimate_board_memory(target, INPUT_BYTES, 5)
    assert measurements.firmware.flash_bytes <= total.flash_bytes + board_usage.flash_bytes
    assert measurements.firmware.ram_bytes <= total.ram_bytes + board_usage.ram_bytes


def test_build_matches_reference_cycle_counter(shared, tmp_path):
    total = build_tiny_firmware(tmp_path).footprint.total
    expected = run_reference_counter(
        shared, tmp_path / "model.elf", generate_tiny_sources(make_tflite()), INPUTS[-1]
    )
    assert total.cycles == pytest.approx(expected["cycles_with_wait_states"]["max"], rel=0.01)
    assert total.ram_bytes == expected["static_ram_bytes"] + expected["stack_bytes"]


def test_build_rejects_one_wrong_output_byte(tmp_path):
    sources = add_epilogue(
        f"output[3] ^= input[0] == {INPUTS[4, 0]} && input[1] == {INPUTS[4, 1]};"
    )
    with pytest.raises(TccError, match=r"differs .* on 1 of 13 inputs: value 3 of input 4"):
        build_tiny_firmware(tmp_path, sources=sources)


def test_build_rejects_arena_overflow(tmp_path):
    code = "volatile int past = sizeof tiny_arena; ((volatile char *)&tiny_arena)[past] = 0;"
    with pytest.raises(TccError, match="wrote outside its working memory"):
        build_tiny_firmware(tmp_path, sources=add_epilogue(code))


@pytest.mark.parametrize("address", ["tiny_arena.bytes + 2", "input"])
def test_build_rejects_unaligned_ldrd(tmp_path, address):
    code = f'__asm__ volatile("ldrd r2, r3, [%0]" :: "r"({address}) : "r2", "r3");'
    with pytest.raises(TccError, match=r"in tiny_run: `ldrd .*` has the unaligned base address"):
        build_tiny_firmware(tmp_path, sources=add_epilogue(code))


def test_build_without_inputs_omits_mean_cycles(tmp_path):
    measurements = build_tiny_firmware(tmp_path, inputs=INPUTS[:0])
    assert measurements.mean_cycles is None
    assert measurements.verified_inputs > 0


@pytest.mark.parametrize(("memory", "name"), [("flash", "flash"), ("ram", "RAM")])
def test_build_enforces_exact_memory_limit(tmp_path, memory, name):
    sources = generate_tiny_sources(make_tflite())
    required_bytes = getattr(build_tiny_firmware(tmp_path).firmware, f"{memory}_bytes")
    assert build_tiny_firmware(
        tmp_path, evolve(F401, **{memory: required_bytes}), sources=sources
    ).firmware
    message = f"firmware.* needs {required_bytes:,} bytes of {name}, "
    message += f"and nucleo-f401re has {required_bytes - 1:,}"
    with pytest.raises(TccError, match=message):
        build_tiny_firmware(tmp_path, evolve(F401, **{memory: required_bytes - 1}), sources=sources)


def test_build_rejects_model_too_large_for_custom_target(tmp_path):
    target = evolve(make_custom_target("cortex-m4"), flash=500)
    with pytest.raises(TccError, match=r"the model needs [\d,]+ bytes of flash, and mine has 500"):
        build_tiny_firmware(tmp_path, target, sources=generate_tiny_sources(make_tflite()))


@pytest.mark.parametrize("cpu", ["cortex-m0plus", "cortex-m3", "cortex-m33"])
def test_build_without_board_omits_firmware(tmp_path, cpu):
    measurements = build_tiny_firmware(tmp_path, make_custom_target(cpu))
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"tiny.c", "tiny.h", "model.elf", "Makefile", "CMakeLists.txt", "board"}
    assert measurements.firmware is None
    assert "start-up code" in measurements.notes[0]


def test_build_rejects_hosted_target(tmp_path):
    with pytest.raises(TccError, match="C builds are for Cortex-M"):
        build_tiny_firmware(
            tmp_path, make_custom_target("x86-64"), sources=generate_tiny_sources(make_tflite())
        )


def test_m7_firmware_keeps_stack_and_arena_in_dtcm(tmp_path):
    features = SessionFeatures(
        input_length=INPUT_BYTES, extractor=SessionOptions(length=INPUT_BYTES)
    )
    measurements = build_tiny_firmware(tmp_path, F746, features=features, slot_count=600)
    symbols = read_image(tmp_path / "firmware.elf").symbols
    dtcm = range(RAM_START, RAM_START + (64 << 10))
    assert measurements.front_end.ram_bytes > len(dtcm)
    assert all(symbols[name] in dtcm for name in ("stack_top", "tiny_arena", "arena_end"))
    assert not measurements.notes


def test_build_reports_arena_larger_than_dtcm(tmp_path):
    sources = add_epilogue("extern volatile char big_arena[]; *big_arena = 1;")
    files = {**sources.files, "big.c": "volatile char big_arena[70000];\n"}
    (note,) = build_tiny_firmware(tmp_path, F746, sources=evolve(sources, files=files)).notes
    assert "do not fit in DTCM" in note


def test_firmware_classifies_raw_table_rows(tmp_path):
    columns = NumberColumn("bytes", (0.0, 9.0, 1e6), (0, 99, 255), 7), TextColumn("p", ("a", "bc"))
    features, builder = (
        TableFeatures(columns=columns),
        ModelBuilder([1, 3], scale=2 / 255, zero_point=0),
    )
    tflite = builder.serialize(builder.add_dense(builder.input, 5))
    measurements = build_tiny_firmware(
        tmp_path, tflite=tflite, inputs=np.empty((0, 3), np.int8), features=features
    )
    cells = {"bytes": [3.5, np.nan, 5e5, np.inf], "p": ["a", "bc", "bcd and more", None]}
    levels = np.column_stack([column.encode_levels(cells[column.name]) for column in columns])
    with connect(tmp_path, F401) as client:
        replies = [
            client.send_request(FrameKind.ADDON, row.tobytes())
            for row in pack_rows(features, cells)
        ]
    expected = run_tflite_micro(
        tflite, read_tflite(tflite).input.quantize_array(features.dequantize_levels()[levels])
    )
    assert np.array_equal([parse_classify_response(*reply).output for reply in replies], expected)
    assert measurements.front_end.cycles > 0 < measurements.front_end.flash_bytes
    model_measurements = build_tiny_firmware(
        tmp_path / "alone", tflite=tflite, inputs=np.empty((0, 3), np.int8)
    )
    expected_cycles = model_measurements.footprint.total.cycles + measurements.front_end.cycles
    assert measurements.footprint.total.cycles == measurements.firmware.cycles == expected_cycles


def test_sample_by_length_selects_even_quantiles():
    lengths = np.random.default_rng(0).permutation(400)
    inputs = np.where(np.arange(400) < lengths[:, None], 1, -128).astype(np.int8)
    assert (sample_by_length(inputs, 4) == 1).sum(axis=1).tolist() == [349, 249, 149, 49]
