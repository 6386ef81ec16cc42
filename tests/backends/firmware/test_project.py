"""Runs the generated Makefile and CMake file, in directories with spaces in their names."""

import shutil
import subprocess

import numpy as np
import pytest

from tcc.backends.firmware.client import connect
from tcc.backends.firmware.emulator import Emulator
from tcc.backends.firmware.image import read_image
from tcc.backends.templating import write_files
from tcc.runtime.errors import TccError
from tests.backends.firmware.builds import (
    INPUT_BYTES,
    INPUTS,
    build_tiny_firmware,
    generate_tiny_sources,
    make_tflite,
    require_programs,
    run_qemu,
)
from tests.backends.firmware.programs import F401, F746, make_custom_target
from tests.backends.models import run_tflite_micro

pytestmark = require_programs("arm-none-eabi-gcc", "make", "cmake", "qemu-system-arm")

TWO_MODEL_SOURCE = """#include "first.h"
#include "second.h"
void run_both(const int8_t *input, int8_t *output)
{
    first_run(input, output);
    second_run(input, output + FIRST_OUTPUT_SIZE);
    output[10] = (int8_t)(first_labels[0][0] + second_labels[1][0] - 'a');
}
"""


def run_command(directory, *command):
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def classify_inputs(directory, target, port=None):
    with connect(directory, target, port) as client:
        return [client.classify(row).output for row in INPUTS]


@pytest.mark.parametrize("target", [F401, F746])
@pytest.mark.parametrize("script", ["make", "make OPTIMIZE=-O0", "cmake -B out; cmake --build out"])
def test_build_scripts_produce_working_firmware(build_directories, tmp_path, target, script):
    directory = shutil.copytree(build_directories[target], tmp_path / "moved (é) here")
    run_command(directory, "sh", "-ec", script)
    assert np.array_equal(
        classify_inputs(directory / "out", target), run_tflite_micro(make_tflite(), INPUTS)
    )
    image = read_image(directory / "out/firmware.elf")
    assert (directory / "out/firmware.bin").read_bytes()[:8] == image.flash[:8]


def test_hard_float_firmware_boots_in_qemu(build_directories, tmp_path):
    directory = shutil.copytree(build_directories[F401], tmp_path / "hard float")
    run_command(directory, "make", "library")  # its soft-float objects must not be reused
    run_command(directory, "make", "FLOAT=-mfloat-abi=hard -mfpu=auto")
    with run_qemu(directory / "out/firmware.bin") as port:
        assert np.array_equal(
            classify_inputs(directory / "out", F401, port), run_tflite_micro(make_tflite(), INPUTS)
        )


def test_project_without_board_builds_library(tmp_path):
    build_tiny_firmware(tmp_path, make_custom_target("cortex-m0plus"))
    run_command(tmp_path, "sh", "-ec", "make; cmake -B other; cmake --build other")
    assert (tmp_path / "out/libtiny.a").exists()
    assert (tmp_path / "other/libtiny_model.a").exists()


def test_ported_firmware_classifies_over_serial_port(build_directories, tmp_path):
    target = make_custom_target("cortex-m4")
    build_tiny_firmware(tmp_path, target)
    with pytest.raises(TccError, match="save the image that you flashed"):
        classify_inputs(tmp_path, target, str(tmp_path / "no port"))
    for name in ("board.c", "startup.c", "firmware.ld"):
        shutil.copy(build_directories[F401] / "board" / name, tmp_path / "board")
    script = """arm-none-eabi-gcc -mcpu=cortex-m4 -O2 -ffreestanding -nostdlib -Wl,-n \
        -T board/firmware.ld *.c board/*.c -lgcc -o firmware.elf
        arm-none-eabi-objcopy -O binary firmware.elf firmware.bin"""
    run_command(tmp_path, "sh", "-ec", script)
    with run_qemu(tmp_path / "firmware.bin") as port:
        assert np.array_equal(
            classify_inputs(tmp_path, target, port), run_tflite_micro(make_tflite(), INPUTS)
        )


def test_two_models_link_into_one_program(tmp_path):
    project = tmp_path / "my project"
    for seed, name in enumerate(["first", "second"]):
        sources = generate_tiny_sources(make_tflite(seed), name=name)
        build_tiny_firmware(project / f"{name} model", tflite=make_tflite(seed), sources=sources)
    cmake = """cmake_minimum_required(VERSION 3.21)
        project(app C)
        add_subdirectory("first model" first)
        add_subdirectory("second model" second)
        add_executable(app both.c)
        target_link_libraries(app PRIVATE first_model second_model)
        target_link_options(app PRIVATE -nostartfiles -erun_both
            -Wl,-n,-Ttext=0x8000000,-Tdata=0x20000000)
    """
    write_files(project, {"CMakeLists.txt": cmake, "both.c": TWO_MODEL_SOURCE})
    settings = [
        "-DCMAKE_SYSTEM_NAME=Generic",
        "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY",
        "-DCMAKE_C_COMPILER=arm-none-eabi-gcc",
        "-DCMAKE_C_FLAGS=-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -Wall -Wextra -Werror",
    ]
    run_command(project, "cmake", "-B", "out", *settings)
    run_command(project, "cmake", "--build", "out")
    assert "-O2" in (project / "out/first/CMakeFiles/first_model.dir/flags.make").read_text()
    emulator = Emulator(read_image(project / "out/app"), "run_both", INPUT_BYTES, 11, F401)
    scores = [run_tflite_micro(make_tflite(seed), INPUTS) for seed in (0, 1)]
    expected = np.hstack([*scores, [[ord("b")]] * len(INPUTS)])
    assert np.array_equal(emulator.run_batch(INPUTS), expected)
