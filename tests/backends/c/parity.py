"""Compares the integer reference and the generated C with TFLite Micro."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.testing import assert_array_equal

from tcc.backends.c.constant_rows import find_constant_rows
from tcc.backends.c.emit import CSources, emit_sources, generate_sources
from tcc.backends.c.kernels import list_kernels
from tcc.backends.c.lower import lower_model
from tcc.backends.c.schedule import build_schedule
from tcc.backends.firmware.emulator import Emulator
from tcc.backends.firmware.link import compile_sources
from tcc.backends.firmware.toolchain import Compiler
from tcc.backends.importers.tflite.read import read_tflite
from tcc.backends.targets.families import get_cpu_profile
from tcc.compiler.quantization.reference import run_reference
from tcc.dsl.settings import Target
from tests.backends.models import run_tflite_micro


def link_model(sources: CSources, compiler: Compiler, elf_path: Path | None = None) -> Emulator:
    """Compile and link `sources` without board code to `elf_path`, and return an emulator."""
    with compile_sources(sources.files, compiler) as objects:
        return objects.load_model(sources, elf_path)


HOST_FLAGS = "-std=c99 -pedantic -Wall -Wextra -Werror -O1 -fsanitize=address,undefined"


def make_target(cpu="cortex-m4"):
    return Target(name="board", cpu=cpu, clock=84e6, flash=4 << 20, ram=1 << 20)


def compile_emulated_model(model, cpu="cortex-m4", **options):
    """Return an emulator of the model's C. `options` are those of `generate_sources`."""
    target = make_target(cpu)
    return link_model(generate_sources(model, target, name="model", **options), Compiler(target))


def make_edge_case_inputs(size, seed=0):
    """Return random inputs, extreme inputs, and short zero-padded sessions."""
    rng = np.random.default_rng(seed)
    rows = [*rng.integers(-128, 128, (7, size)), *rng.choice([-128, 127], (2, size))]
    for row, length in zip(rows, (0, 1, *rng.integers(0, size, 3)), strict=False):
        row[length:] = -128
    return np.array([*rows, np.full(size, 127)], np.int8)


def run_host_binary(sources, inputs):
    with TemporaryDirectory() as directory:
        for name, text in sources.files.items():
            Path(directory, name).write_text(text)
        files = ["-I.", "model.c", Path(__file__).with_name("harness.c")]
        command = ["gcc", *HOST_FLAGS.split(), "-fno-sanitize-recover=all", *files, "-o", "run"]
        subprocess.run(command, cwd=directory, check=True)
        process = subprocess.run(
            [Path(directory, "run")], input=inputs.tobytes(), stdout=subprocess.PIPE, check=True
        )
    return np.frombuffer(process.stdout, np.int8).reshape(len(inputs), -1)


def emit_selected_kernels(model, select_kernel):
    """Emit C with `select_kernel(kernels)` for each op, regardless of cost."""
    cpu, lowered_ops = get_cpu_profile(make_target()), lower_model(model)
    kernels = {lowered: select_kernel(list_kernels(lowered, cpu)) for lowered in lowered_ops}
    schedule = build_schedule(kernels, find_constant_rows(model, lowered_ops), cpu)
    return emit_sources(model, schedule, make_target(), name="model")


def make_kernel_selector(name, band=None):
    """Return a function that selects kernel `name` for convolutions, and fails if it is absent."""

    def select_kernel(kernels):
        if all(kernel.name != "conv_portable" for kernel in kernels):
            return kernels[0]
        return next(
            kernel for kernel in kernels if kernel.name == name and band in (None, kernel.band)
        )

    return select_kernel


def assert_outputs_match(
    data, inputs=None, select_kernel=None, compilers=(("zig", "2"),), host=True, **options
):
    """Assert that the reference, the emulated Cortex-M4 and the host all match TFLite Micro.

    Return the C. `options` are those of `generate_sources`.
    """
    model = read_tflite(data)
    inputs = make_edge_case_inputs(model.graph.input.size) if inputs is None else inputs
    expected = run_tflite_micro(data, inputs)
    assert_array_equal(run_reference(model, inputs), expected, "integer reference")
    if select_kernel:
        sources = emit_selected_kernels(model, select_kernel)
    else:
        sources = generate_sources(model, make_target(), name="model", **options)
    for compiler in compilers:
        actual = link_model(sources, Compiler(make_target(), *compiler)).run_batch(inputs)
        assert_array_equal(actual, expected, f"Cortex-M4, compiled by {compiler}")
    if host:
        assert_array_equal(run_host_binary(sources, inputs), expected, "host")
    return sources
