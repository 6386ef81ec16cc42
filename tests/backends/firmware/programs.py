"""Targets, and small C programs that substitute for a model."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tcc.backends.firmware.shared_library import TranslationUnit, compile_library
from tcc.dsl.settings import Target
from tcc.runtime.native.library import Library, get_host_platform

F401 = Target(name="nucleo-f401re", cpu="cortex-m4", clock=84e6, flash=512 << 10, ram=96 << 10)
F746 = Target(name="stm32f746g-disco", cpu="cortex-m7", clock=216e6, flash=1 << 20, ram=320 << 10)


def make_custom_target(cpu, **settings):
    return Target(name="mine", cpu=cpu, clock=48e6, flash=256 << 10, ram=32 << 10, **settings)


def make_program(body, preamble="", input_bytes=8, output_bytes=8):
    text = (
        f"#include <stdint.h>\n{preamble}\nvoid f(const int8_t *input, int8_t *output)\n"
        f"{{ (void)input; (void)output; {body} }}\n"
    )
    return SimpleNamespace(
        files={"f.c": text}, entry="f", input_bytes=input_bytes, output_bytes=output_bytes
    )


def load_stress_program():
    files = {"stress.c": Path(__file__).with_name("stress.c").read_text()}
    return SimpleNamespace(files=files, entry="stress_run", input_bytes=64, output_bytes=16)


def run_on_host(program, inputs):
    (source,) = program.files
    library = compile_library([TranslationUnit(source, program.files)], get_host_platform())
    instance, outputs = Library(library).load_instance(), []
    for row in inputs:
        outputs.append(np.zeros(program.output_bytes, np.int8))
        instance[program.entry](row.ctypes, outputs[-1].ctypes)
    return np.array(outputs)


def make_random_inputs(row_count, input_bytes, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, (row_count, input_bytes), np.int8)
