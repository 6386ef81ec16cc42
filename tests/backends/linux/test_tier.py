"""Compares the library's single-model tier with TFLite Micro, on the host and in QEMU."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import tcc
from tcc.backends.firmware.toolchain import ZIG, ZIG_INCLUDE_FLAGS, run_tool
from tcc.backends.importers.tflite.read import read_tflite
from tcc.pipeline.library_cache import compile_host_library
from tcc.runtime.errors import TccError
from tcc.runtime.native import model
from tcc.runtime.native.library import AARCH64_LINUX, get_host_platform, read_library
from tests.backends.firmware.builds import INPUT_BYTES, make_tflite, require_programs
from tests.backends.firmware.programs import make_random_inputs
from tests.backends.models import run_tflite_micro
from tests.cli.harness import get_cli_error
from tests.data import CAPTURES

SYSROOT = Path("/usr/aarch64-linux-gnu")
INPUTS = make_random_inputs(300, INPUT_BYTES)  # more than one block
THRESHOLDS = np.zeros((1, 5), np.int32)


@pytest.fixture(scope="module")
def pi_build(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pi")
    (directory / "tiny.tflite").write_bytes(make_tflite())
    return tcc.build(directory / "tiny.tflite", target="raspberry-pi-3", out=directory / "out")


@pytest.fixture(scope="module")
def expected_probabilities():
    outputs = run_tflite_micro(make_tflite(), INPUTS)
    return read_tflite(make_tflite()).output.dequantize_array(outputs)


@require_programs("qemu-aarch64")
@pytest.mark.skipif(not SYSROOT.exists(), reason="needs libc6-arm64-cross")
def test_aarch64_library_matches_tflite_micro(pi_build, expected_probabilities, tmp_path):
    sizes = f"-DEVENTS={len(INPUTS)}", f"-DINPUT_SIZE={INPUT_BYTES}", "-DCLASSES=5"
    source = str(Path(__file__).with_name("run_tier.c"))
    flags = f"--target={AARCH64_LINUX}", "-O1", "-fPIC", "-fno-builtin", *ZIG_INCLUDE_FLAGS, *sizes
    run_tool([ZIG, "clang", *flags, "-c", source, "-o", "main.o"], tmp_path)
    library = pi_build.folder / pi_build.manifest.libraries[AARCH64_LINUX].file
    inputs = "main.o", str(library), str(SYSROOT / "lib/libc.so.6")
    options = "--dynamic-linker=/lib/ld-linux-aarch64.so.1", "--allow-shlib-undefined"
    run_tool([ZIG, "ld.lld", *options, *inputs, "-o", "main"], tmp_path)
    for cpu in ("cortex-a53", "cortex-a72", "cortex-a76"):
        command = ["qemu-aarch64", "-cpu", cpu, "-L", SYSROOT, tmp_path / "main"]
        output = subprocess.check_output(command, input=INPUTS.tobytes())
        assert np.array_equal(np.frombuffer(output, "<f4"), expected_probabilities.ravel()), cpu


@pytest.mark.skipif(get_host_platform() == AARCH64_LINUX, reason="needs another architecture")
def test_library_for_another_platform_is_unverified_and_unusable(pi_build):
    assert pi_build.measured.verified_inputs == 0
    assert "cannot run it" in pi_build.manifest.libraries[AARCH64_LINUX].note
    with pytest.raises(TccError, match=r"no library for this platform.*only for aarch64-linux"):
        read_library(pi_build)


def test_agent_refuses_a_build_without_features(pi_build, capsys):
    assert "built from a .tflite" in get_cli_error(capsys, "edge", pi_build.folder, CAPTURES)


def test_threads_match_tflite_micro(pi_build, expected_probabilities, monkeypatch):
    monkeypatch.setattr(model, "_MIN_CHUNK_MACS", 1)
    tier = model.NativeTier(read_library(pi_build, compile_host_library), threads=3)
    outputs = tier.run(INPUTS.view(np.uint8) ^ 0x80, THRESHOLDS)
    assert np.array_equal(outputs.probabilities[0], expected_probabilities)
    assert tier.run_quantized(INPUTS[:0], THRESHOLDS).probabilities.shape == (1, 0, 5)
    with pytest.raises(ValueError, match="rows of 96 uint8"):
        tier.run(INPUTS[:, 1:].view(np.uint8), THRESHOLDS)
