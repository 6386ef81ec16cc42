"""Compares host wall time with LiteRT, and records emulated Cortex-M4 cycles."""

import numpy as np
import pytest

from tcc.backends.c.emit import generate_sources
from tcc.backends.firmware.host import compile_host_model
from tcc.backends.firmware.toolchain import Compiler
from tcc.backends.importers.tflite.read import read_tflite
from tcc.pipeline.benchmark import disable_batching, load_litert
from tests.backends.c.parity import link_model, make_target
from tests.backends.models import ModelBuilder

BATCH_SIZE = 64
MODELS = ["session_cnn", *(f"space_{letter}" for letter in "abcde")]
MODELS += [f"mlperf_{task}" for task in ("kws", "ic", "vww", "ad")]
LAYERS = {
    "first conv": ((1, 1, 784, 1), lambda m: m.add_conv(m.input, 128, (1, 7), (1, 5))),
    "conv 1-D": ((1, 1, 156, 128), lambda m: m.add_conv(m.input, 110, (1, 4), (1, 2))),
    "conv 3x3": ((1, 16, 16, 32), lambda m: m.add_conv(m.input, 32, (3, 3))),
    "conv 1x1": ((1, 12, 12, 64), lambda m: m.add_conv(m.input, 64, (1, 1))),
    "depthwise": ((1, 24, 24, 32), lambda m: m.add_conv(m.input, 1, (3, 3), depthwise=True)),
    "dense": ((1, 640), lambda m: m.add_dense(m.input, 128, "relu")),
    "max pool": ((1, 32, 32, 32), lambda m: m.add_pool(m.input, "max", (2, 2), (2, 2))),
    "mean": ((1, 1, 196, 64), lambda m: m.add_reduction(m.input, "MEAN")),
}
RUNNERS = {
    "tcc": lambda data: compile_host_model(read_tflite(data), thread_count=1),
    "tcc, a call for each input": lambda data: disable_batching(
        compile_host_model(read_tflite(data))
    ),
    "LiteRT": load_litert,
}


def time_model(benchmark, group, data, runner):
    """Benchmark batches of full-length inputs on one core."""
    model = read_tflite(data)
    inputs = np.random.default_rng(0).integers(
        -127, 128, (BATCH_SIZE, model.graph.input.size), np.int8
    )
    emulator = link_model(
        generate_sources(model, make_target(), name="model"), Compiler(make_target())
    )
    cycles = emulator.measure_call(inputs[0]).cycles
    benchmark.group = (
        f"{group}: {BATCH_SIZE} inputs; each takes {cycles:,} emulated Cortex-M4 cycles"
    )
    benchmark.extra_info["emulated_cycles"] = cycles
    outputs = benchmark.pedantic(RUNNERS[runner](data), (inputs,), rounds=300, warmup_rounds=2)
    if runner != "LiteRT":  # LiteRT rounds differently
        assert np.array_equal(outputs[:2], emulator.run_batch(inputs[:2]))


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("name", LAYERS)
def test_runner_executes_layer(benchmark, name, runner):
    dims, add_layer = LAYERS[name]
    model = ModelBuilder(dims)
    time_model(benchmark, name, model.serialize(add_layer(model)), runner)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("name", MODELS)
def test_runner_executes_model(benchmark, name, runner, shared):
    time_model(benchmark, name, (shared / f"models/{name}.tflite").read_bytes(), runner)
