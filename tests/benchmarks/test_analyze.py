"""Compares cost analysis with Keras, both as a command and inside a running process."""

import subprocess
import sys

import pytest

from tcc.compiler.analysis.cost import compute_graph_cost
from tcc.compiler.elaborate.expand import elaborate_model
from tcc.dsl.load import load_spec
from tests.specs import DATA, write_spec

DEPTHS = [3, 30]


def write_stacked_spec(directory, depth):
    stages = "conv(32, 3), batchnorm, relu\n" * depth
    return write_spec(directory, f"{DATA}model m {{\n{stages}global_avgpool, dense(classes) }}")


def count_tcc_params(path):
    return compute_graph_cost(elaborate_model(load_spec(path), 784, range(12))).params


def create_keras_script(depth):
    return f"""
import keras
from keras import layers
x = start = keras.Input((784, 1))
for _ in range({depth}):
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv1D(32, 3, padding="same")(x)))
params = keras.Model(start, layers.Dense(12)(layers.GlobalAveragePooling1D()(x))).count_params()
"""


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("tool", ["tcc", "keras"])
def test_command_counts_parameters(benchmark, tmp_path, tool, depth):
    """Benchmark a parameter count. tcc also estimates memory, time and energy on four targets."""
    benchmark.group = f"analyze, {depth} stages: command"
    analyze = ["-m", "tcc", "analyze", write_stacked_spec(tmp_path, depth), "--classes", "12"]
    command = [sys.executable, *(analyze if tool == "tcc" else ["-c", create_keras_script(depth)])]
    benchmark.pedantic(lambda: subprocess.run(command, check=True, capture_output=True), rounds=3)


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("tool", ["tcc", "keras"])
def test_function_counts_parameters(benchmark, tmp_path, tool, depth):
    benchmark.group = f"analyze, {depth} stages: in process"
    path = write_stacked_spec(tmp_path, depth)

    def count_keras_params(_):
        namespace = {}
        exec(create_keras_script(depth), namespace)
        return namespace["params"]

    count_params = count_tcc_params if tool == "tcc" else count_keras_params
    assert benchmark.pedantic(count_params, (path,), rounds=3, warmup_rounds=1) == count_tcc_params(
        path
    )
