"""Builds of a tiny model, and QEMU to boot them in."""

import shutil
import socket
import subprocess
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest

from tcc.backends.c.emit import generate_sources
from tcc.backends.firmware.build import build_firmware
from tcc.backends.importers.tflite.read import read_tflite
from tests.backends.firmware.programs import F401, make_random_inputs
from tests.backends.models import ModelBuilder

INPUT_BYTES = 96
INPUTS = make_random_inputs(6, INPUT_BYTES)
INPUTS[0, :] = np.resize(
    np.frombuffer(b"\xc0\xdb\xdc\xdb\xdd\xdb\xdb\xc0\xc0", np.int8), INPUT_BYTES
)
INPUTS[1:3, 20:] = -128


@cache
def make_tflite(seed=0, length=INPUT_BYTES):
    builder = ModelBuilder([1, 1, length, 1], seed)
    x = builder.add_conv(builder.add_conv(builder.input, 9, (1, 5)), 7, (1, 3), (1, 2))
    return builder.serialize(builder.add_dense(builder.add_reduction(x, "MEAN"), 5))


def generate_tiny_sources(tflite, target=F401, name="tiny"):
    return generate_sources(read_tflite(tflite), target, name=name, classes=tuple("abcde"))


def build_tiny_firmware(
    directory, target=F401, tflite=None, sources=None, inputs=INPUTS, **options
):
    tflite = tflite or make_tflite()
    sources = sources or generate_tiny_sources(tflite, target)
    model = read_tflite(tflite)
    return build_firmware(directory, model, sources, target, inputs=inputs, **options)[0]


def require_programs(*programs):
    missing_programs = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing_programs), reason=f"needs {', '.join(missing_programs)}")


GCC = pytest.param("gcc", marks=require_programs("arm-none-eabi-gcc"))


@contextmanager
def run_qemu(firmware):
    """Boot an emulated STM32F405, whose USART2 matches the F401's, and yield that port's URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        chardev = f"socket,id=com,fd={listener.fileno()},server=on,wait=on,nodelay=on"
        machine = ["-M", "netduinoplus2", "-display", "none", "-monitor", "none"]
        ports = ["-chardev", chardev, "-serial", "null", "-serial", "chardev:com"]
        command = ["qemu-system-arm", *machine, *ports, "-kernel", firmware]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                yield f"socket://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.kill()
