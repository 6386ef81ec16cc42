"""Compares every op with LiteRT's reference kernels, because TFLite Micro has known bugs."""

from contextlib import suppress

import numpy as np
import pytest

from tcc.backends.importers.tflite.operators import IMPORTERS
from tcc.backends.importers.tflite.read import read_tflite
from tcc.compiler.quantization.reference import run_reference
from tcc.runtime.errors import TccError
from tests.backends.c.parity import compile_emulated_model
from tests.backends.models import ModelBuilder, run_litert_reference
from tests.backends.random_models import draw_choice

MAX_OP_ERROR = 1  # the two runtimes round differently
MAX_MODEL_ERROR = 2
DIMS = 1, 6, 7, 8
PADDING = [[0, 0], [1, 2], [0, 1], [2, 0]]


def draw_activation(model):
    return draw_choice(model.rng, None, "relu", "relu6", "relu1")


def draw_window(model):
    size, stride = model.rng.integers(1, 4, (2, 2)).tolist()
    return size, stride, draw_choice(model.rng, "same", "valid"), draw_activation(model)


def draw_operand(model):
    """Return a random per-channel constant, or a tensor whose scale differs from the input's."""
    if model.rng.random() < 0.5:
        return model.add_random_constant(DIMS[-1:])
    return model.add_unary("QUANTIZE", model.input, 2 * model.input.scale, model.input.zero_point)


def draw_output(model):
    scale = model.input.scale * 2 ** model.rng.uniform(-3, 2)
    return model.add_tensor(DIMS, scale, model.rng.integers(-128, 60))


def add_tanh(model):
    is_standard = model.rng.random() < 0.5
    output = model.add_tensor(DIMS, 1 / 128, 0) if is_standard else draw_output(model)
    return model.add_operator("TANH", [model.input], output)


def add_pad_v2(model):
    x = model.input
    fill = model.add_tensor([], x.scale, x.zero_point, values=x.zero_point)
    output = model.add_tensor_like(x, (np.sum(PADDING, axis=1) + DIMS).tolist())
    return model.add_operator("PADV2", [x, model.add_int32_constant(PADDING), fill], output)


def add_slice(model):
    axis, begin, dims = model.rng.integers(1, 4), [0] * 4, list(DIMS)
    begin[axis], dims[axis] = model.rng.integers(0, 3), model.rng.integers(1, 5)
    inputs = [model.input, *map(model.add_int32_constant, (begin, dims))]
    return model.add_operator("SLICE", inputs, model.add_tensor_like(model.input, dims))


OPS = {
    "ADD": lambda m: m.add_sum(m.input, draw_operand(m), draw_activation(m)),
    "AVERAGE_POOL_2D": lambda m: m.add_pool(m.input, "average", *draw_window(m)),
    "CONCATENATION": lambda m: m.add_concatenation(
        [m.input, m.input], draw_choice(m.rng, 1, 2, 3, -1)
    ),
    "CONV_2D": lambda m: m.add_conv(
        m.input, 5, *draw_window(m), dilation=(1, draw_choice(m.rng, 1, 2))
    ),
    "DEPTHWISE_CONV_2D": lambda m: m.add_conv(
        m.input, draw_choice(m.rng, 1, 2), *draw_window(m), depthwise=True
    ),
    "FULLY_CONNECTED": lambda m: m.add_dense(
        m.input, 9, draw_activation(m), per_channel=m.rng.random() < 0.5
    ),
    "GATHER": lambda m: m.add_embedding(m.input, 3),
    "LEAKY_RELU": lambda m: m.add_operator(
        "LEAKY_RELU", [m.input], draw_output(m), "LeakyReluOptions", alpha=m.rng.uniform(-1, 2)
    ),
    "LOGISTIC": lambda m: m.add_logistic(m.input),
    "MAX_POOL_2D": lambda m: m.add_pool(m.input, "max", *draw_window(m)),
    "MEAN": lambda m: m.add_reduction(m.input, "MEAN", draw_choice(m.rng, (1,), (1, 2), (1, 2, 3))),
    "MUL": lambda m: m.add_product(m.input, draw_operand(m), draw_activation(m)),
    "PAD": lambda m: m.add_pad(m.input, PADDING),
    "PADV2": add_pad_v2,
    "QUANTIZE": lambda m: m.add_operator("QUANTIZE", [m.input], draw_output(m)),
    "REDUCE_MAX": lambda m: m.add_reduction(
        m.input, "REDUCE_MAX", draw_choice(m.rng, (1,), (1, 2))
    ),
    "RELU": lambda m: m.add_operator("RELU", [m.input], draw_output(m)),
    "RELU6": lambda m: m.add_operator("RELU6", [m.input], draw_output(m)),
    "RESHAPE": lambda m: m.add_flatten(m.input),
    "SLICE": add_slice,
    "SOFTMAX": lambda m: m.add_softmax(m.input, m.rng.uniform(0.5, 2)),
    "SUB": lambda m: m.add_difference(m.input, m.add_random_constant(DIMS[-1:])),
    "TANH": add_tanh,
}


def run_arm_code(model, inputs):
    return compile_emulated_model(model).run_batch(inputs)


def compute_max_error(actual, expected):
    return np.abs(actual.astype(int) - expected.reshape(actual.shape)).max()


@pytest.mark.parametrize("op_name", sorted({*IMPORTERS, *OPS}))
def test_op_matches_litert_within_one_step(op_name):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        builder = ModelBuilder(DIMS, seed, 2 ** rng.uniform(-7, -2), rng.integers(-128, 100))
        data = builder.serialize(OPS[op_name](builder))
        model, inputs = read_tflite(data), rng.integers(-128, 128, (8, np.prod(DIMS)), np.int8)
        actual = run_reference(model, inputs) if seed else run_arm_code(model, inputs)
        assert compute_max_error(actual, run_litert_reference(data, inputs)) <= MAX_OP_ERROR, seed


def test_supported_converted_models_match_reference_outputs(shared):
    models = {}
    for path in (shared / "models/import").glob("*.tflite"):
        with suppress(TccError):
            models[path] = read_tflite(path.read_bytes())
    assert {"relu6_standalone", "depthwise_one_channel"} <= {path.stem for path in models}
    for path, model in models.items():
        with np.load(path.with_suffix(".npz")) as arrays:
            inputs, expected = arrays["inputs"], arrays["outputs"]
        actual = run_arm_code(model, inputs.reshape(len(inputs), -1))
        assert compute_max_error(actual, expected) <= MAX_MODEL_ERROR, path.name
