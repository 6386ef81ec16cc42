"""Tests each kernel at its limits, with both compilers and at each optimization level."""

import shutil
from itertools import product
from typing import get_args

import numpy as np
import pytest

from tcc.backends.c.constant_rows import find_constant_rows
from tcc.backends.c.kernels import KERNEL_SETS
from tcc.backends.c.kernels.arm_dsp.packing import LANE_BITS, PackingLayout, count_runs
from tcc.backends.c.lower import lower_model
from tcc.backends.firmware.toolchain import GCC
from tcc.backends.importers.tflite.read import read_tflite
from tcc.backends.targets.families import KernelSet
from tests.backends.c.parity import (
    assert_outputs_match,
    make_edge_case_inputs,
    make_kernel_selector,
)
from tests.backends.models import ModelBuilder

TOOLCHAINS = [
    "zig",
    pytest.param("gcc", marks=pytest.mark.skipif(not shutil.which(GCC), reason=f"needs {GCC}")),
]

# By kernel: its band, the input shape, and the convolution's filters, window size and stride.
KERNELS = {
    "conv_portable": (3, (1, 5, 6, 21), 5, (3, 3), (1, 2)),
    "conv_smlad": (3, (1, 1, 14, 71), 7, (1, 5), (1, 2)),
    "conv_smlad inner product": (1, (1, 1, 3, 71), 15, (1, 5), (1, 2)),
    "conv_winograd": (16, (1, 1, 21, 52), 7, (1, 3), (1, 1)),
    "conv_smlal_packed by filters": (3, (1, 7, 20, 19), 6, (3, 3), (1, 1)),
    "conv_smlal_packed by taps": (4, (1, 1, 26, 71), 15, (1, 5), (1, 2)),
    "conv_smlal_packed_columns": (1, (1, 4, 8, 19), 6, (3, 3), (1, 1)),
    "conv_first_layer": (8, (1, 1, 60, 1), 9, (1, 7), (1, 3)),
    "depthwise": (3, (1, 7, 6, 5), 1, (3, 3), (1, 1)),
}


def test_kernel_table_covers_every_kernel_set():
    assert KERNEL_SETS.keys() == set(get_args(KernelSet))


def make_extreme_inputs(size):
    return np.concatenate([make_edge_case_inputs(size), np.resize(np.int8([127, -128]), (1, size))])


@pytest.mark.parametrize("toolchain", TOOLCHAINS)
@pytest.mark.parametrize("name", KERNELS)
def test_kernel_matches_tflite_micro_with_extreme_weights(name, toolchain):
    band, dims, filters, size, stride = KERNELS[name]
    model, depthwise = ModelBuilder(dims), name == "depthwise"
    shape = (1, *size, dims[3]) if depthwise else (filters, *size, dims[3])
    weights = model.rng.choice([-128, 127], shape)
    filter_weights = weights.T if depthwise else weights
    filter_weights[0], filter_weights[1], filter_weights[2] = 127, -128, -128
    multiplier = 1 / (128 * filter_weights[0].size)
    overrides = {
        "weights": weights,
        "factor": multiplier,
        "depthwise": depthwise,
        "bias": 0.4 / multiplier,
    }
    activation = "relu" if name == "conv_first_layer" else None
    data = model.serialize(
        model.add_conv(model.input, filters, size, stride, "same", activation, **overrides)
    )
    compilers = [(toolchain, level) for level in "02s"]
    inputs = make_extreme_inputs(np.prod(dims))
    select_kernel = make_kernel_selector(name.split()[0], band)
    assert_outputs_match(data, inputs, select_kernel, compilers, host=toolchain == "zig")


@pytest.mark.parametrize(("band", "activation"), [(12, "relu"), (16, None)])
def test_compact_winograd_kernel_matches_tflite_micro_at_transform_bounds(band, activation):
    """Every pattern of extreme values occurs in a tile's six lines and in a filter's three taps."""
    lines = np.int8(list(product([-128, 127], repeat=6)))
    inputs = np.tile(lines[:, :, None], (1, 3, 8)).reshape(len(lines), -1)
    taps = np.resize(list(product([-128, 127], repeat=3)), (9, 3))
    model = ModelBuilder((1, 1, 18, 8))
    overrides = {"weights": taps[:, None, :, None], "factor": 2e-4, "bias": 77, "zero_point": -9}
    output = model.add_conv(model.input, 9, (1, 3), (1, 1), "valid", activation, **overrides)

    def select_kernel(kernels):
        matches = [x for x in kernels if (x.name, x.band) == ("conv_winograd", band)]
        return max(matches, key=lambda kernel: kernel.scratch_bytes)

    assert_outputs_match(
        model.serialize(output), inputs, select_kernel, [("zig", "2"), ("zig", "0")]
    )


@pytest.mark.parametrize(
    ("by_taps", "sign", "excess"), list(product([True, False], [1, -1], [0, 1]))
)
def test_packed_kernel_splits_runs_exactly_at_lane_bound(by_taps, sign, excess):
    """Each lane's weights sum to the 21-bit limit plus `excess`, and the rescale loses no bits."""
    max_weight_sum = (2**LANE_BITS - 1) // 255
    weights = np.zeros(160, int)
    weight_sum = (max_weight_sum if by_taps else max_weight_sum // 2) + excess
    weights[: weight_sum // 127], weights[weight_sum // 127] = 127, weight_sum % 127
    model = ModelBuilder((1, 1, 12, 80))
    kernel = sign * model.rng.permutation(weights).reshape(1, 2, 80)
    # The biases put both ends of the sum's range inside the output range, so an error of 1 is
    # visible.
    bias = [0, -sign * 255 * weight_sum] * 2
    output = model.add_conv(
        model.input, 4, (1, 2), (1, 1), "valid", None, weights=kernel, factor=0.4999, bias=bias
    )
    data = model.serialize(output)

    (lowered,) = lower_model(read_tflite(data))
    assert count_runs(lowered, PackingLayout(by_taps, (1,) if by_taps else (0, 1), 1)) == 1 + excess
    inputs = np.concatenate([make_extreme_inputs(960), np.full((2, 960), [[126], [-127]], np.int8)])
    assert_outputs_match(
        data, inputs, make_kernel_selector("conv_smlal_packed", 4 if by_taps else 3)
    )


@pytest.mark.parametrize("toolchain", TOOLCHAINS)
def test_constant_rows_match_tflite_micro_for_every_session_length(toolchain):
    model = ModelBuilder((1, 1, 784, 1))
    x = model.add_conv(model.input, 6, (1, 7), (1, 5), "same")
    x = model.add_pool(
        model.add_conv(x, 8, (1, 4), (1, 2), "same"), "average", (1, 3), (1, 2), "same"
    )
    x = model.add_sum(x, model.add_conv(x, 1, (1, 5), depthwise=True))
    data = model.serialize(model.add_pool(x, "max", (1, 2), (1, 2), "same"))
    values = model.rng.integers(-127, 128, (785, 784))
    inputs = np.where(np.arange(784) < np.arange(785)[:, None], values, -128).astype(np.int8)
    assert_outputs_match(data, inputs, compilers=[(toolchain, level) for level in "02s"])


@pytest.mark.parametrize("size", [(1, 2), (1, 3), (2, 3), (1, 7), (3, 5), (4, 4)])
def test_average_pool_rounds_every_sum_as_tflite_micro(size):
    cell_count = size[0] * size[1]
    sums = np.arange(-128 * cell_count, 127 * cell_count + 1)
    sums = np.resize(sums, (-(-len(sums) // 61), 1, 61))
    inputs = ((sums + np.arange(cell_count)[:, None]) // cell_count).astype(np.int8)
    model = ModelBuilder((1, 2 * size[0], size[1], 61))
    data = model.serialize(model.add_pool(model.input, "average", size, size))
    assert_outputs_match(data, np.tile(inputs.reshape(len(inputs), -1), 2))


def test_pool_supports_window_wider_than_input():
    model = ModelBuilder((1, 9, 2, 5))
    assert_outputs_match(
        model.serialize(model.add_pool(model.input, "max", (3, 4), (1, 1), "same"))
    )


def test_constant_rows_match_tflite_micro_without_convolutions():
    model = ModelBuilder((1, 1, 64, 1))
    pool_output = model.add_pool(model.add_embedding(model.input, 4), "max", (1, 2), (1, 2))
    assert_outputs_match(model.serialize(pool_output), host=False)


@pytest.mark.parametrize(("dims", "axis"), [((1, 1, 48, 1), 2), ((1, 48, 1, 1), 1)])
def test_constant_rows_match_tflite_micro_after_one_input_concatenation(dims, axis):
    """A concatenation of one input shifts no lines, so constant rows must still be correct."""
    model, size = ModelBuilder(dims), np.minimum(dims[1:3], 5).tolist()
    x = model.add_concatenation([model.add_conv(model.input, 6, size)], axis)
    data = model.serialize(model.add_conv(x, 4, size))
    int8_model = read_tflite(data)
    assert "conv2" in find_constant_rows(int8_model, lower_model(int8_model))
    values = model.rng.integers(-127, 128, (49, 48))
    assert_outputs_match(
        data, np.where(np.arange(48) < np.arange(49)[:, None], values, -128).astype("i1")
    )
