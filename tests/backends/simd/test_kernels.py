"""Compares the kernels of each instruction set with TFLite Micro."""

import ctypes
import os
import re
import shutil
import subprocess
from functools import cache
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from attrs import evolve
from numpy.testing import assert_array_equal

from tcc.backends.firmware.host import generate_model_units
from tcc.backends.firmware.shared_library import TranslationUnit, compile_library
from tcc.runtime.native.kernels import list_isas, select_isa
from tcc.runtime.native.library import AARCH64_LINUX, X86_64_LINUX, Library, get_host_platform
from tests.backends.simd.cases import BUILDERS, ROW_COUNT, load_case

SYMBOLS = {name: f"tcc_model{index}" for index, name in enumerate(BUILDERS)}
ASSEMBLY_PATTERN = r'__asm__\("(\w+) %2, %1, %0" : ".v"\((.+)\) : "v"\((.+)\), "v"\((.+)\)\);'
TEST_DIRECTORY = Path(__file__).parent


@cache
def generate_units(platform):
    """Return the units of every case, with each distinct unit once."""
    groups = [
        generate_model_units(load_case(name).model, symbol, platform)
        for name, symbol in SYMBOLS.items()
    ]
    return [*groups[0][:-1], *(group[-1] for group in groups)]


@cache
def compile_program(platform):
    models = (
        f"RUN_MODEL({symbol}, {load_case(name).inputs[0].size}, {load_case(name).expected[0].size})"
        for name, symbol in SYMBOLS.items()
    )
    header = f"#define ROW_COUNT {ROW_COUNT}\n#define MODELS {' '.join(models)}\n"
    files = {"harness.c": (TEST_DIRECTORY / "harness.c").read_text(), "models.h": header}
    harness = TranslationUnit("harness.c", files, ("-ffreestanding",))
    return compile_library([harness, *generate_units(platform)], platform)


def assert_cases_match(instance):
    """Run each case's model on a batch, and on each row alone."""
    for name, symbol in SYMBOLS.items():
        case = load_case(name)
        for row_count in (ROW_COUNT, 1):
            outputs = np.zeros(case.expected.shape, np.int8)
            for first in range(0, ROW_COUNT, row_count):
                arrays = case.inputs[first:].ctypes, outputs[first:].ctypes
                instance[symbol](*arrays, ctypes.c_size_t(row_count))
            assert_array_equal(outputs, case.expected, f"{name}, {row_count} rows a call")


@pytest.mark.parametrize("isa", list_isas(get_host_platform()))
def test_native_kernels_match_tflite_micro(isa, monkeypatch):
    platform = get_host_platform()
    instance = Library(compile_library(generate_units(platform), platform)).load_instance()
    monkeypatch.setenv("TCC_ISA", isa)
    selected_isas = {select_isa(instance, symbol) for symbol in SYMBOLS.values()}
    if selected_isas != {isa}:
        pytest.skip(f"needs a CPU with {isa}")
    assert_cases_match(instance)


@pytest.mark.skipif(get_host_platform() != X86_64_LINUX, reason="needs x86-64")
def test_vnni_kernels_match_tflite_micro_with_emulated_instruction():
    """QEMU has no AVX-512, so the same C is compiled for the baseline, and always selected."""

    def replace_vnni(unit):
        if "-mavx512vnni" in unit.flags:
            flags = [flag for flag in unit.flags if not flag.startswith("-mavx512")]
            code = (TEST_DIRECTORY / "emulated_vnni.h").read_text()
            code += re.sub(ASSEMBLY_PATTERN, r"emulate_\1(&\2, &\3, &\4);", unit.files[unit.source])
            return evolve(unit, files={**unit.files, unit.source: code}, flags=tuple(flags))
        return unit

    cpu_code = "int tcc_cpu_select_isa(int max_isa, unsigned long hwcap) { return max_isa; }"
    units = [TranslationUnit("cpu.c", {"cpu.c": cpu_code})]
    units += map(replace_vnni, generate_units(X86_64_LINUX))
    instance = Library(compile_library(units, X86_64_LINUX)).load_instance()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TCC_ISA", "avx512vnni")
        selected_isas = {select_isa(instance, symbol) for symbol in SYMBOLS.values()}
    assert selected_isas == {"avx512vnni"}
    assert_cases_match(instance)


@pytest.mark.parametrize(
    ("platform", "cpu", "isa"),
    [
        (AARCH64_LINUX, "cortex-a53", "neon"),
        (AARCH64_LINUX, "cortex-a72", "neon"),
        (AARCH64_LINUX, "cortex-a76", "dotprod"),
        (X86_64_LINUX, "Opteron_G1", "sse2"),
        (X86_64_LINUX, "SandyBridge", "sse2"),  # has AVX but not AVX2
    ],
)
def test_emulated_cpu_selects_its_kernels_and_matches_tflite_micro(platform, cpu, isa, tmp_path):
    if not shutil.which(qemu := f"qemu-{platform.partition('-')[0]}"):
        pytest.fail(f"needs {qemu}") if os.environ.get("CI") else pytest.skip(f"needs {qemu}")
    (program := tmp_path / "models").write_bytes(compile_program(platform))
    program.chmod(0o755)
    inputs = b"".join(load_case(name).inputs.tobytes() for name in BUILDERS)
    command = [qemu, "-cpu", cpu, program]
    outputs = BytesIO(subprocess.run(command, input=inputs, capture_output=True, check=True).stdout)
    for name in BUILDERS:
        expected = load_case(name).expected
        assert list_isas(platform)[outputs.read(1)[0]] == isa
        assert_array_equal(np.frombuffer(outputs.read(expected.size), np.int8), expected.flat, name)
