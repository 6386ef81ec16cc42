import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tcc.backends.importers.tflite.read import read_tflite
from tcc.compiler.quantization.bounds import compute_tensor_bounds
from tcc.compiler.quantization.prune import prune_channels
from tcc.compiler.quantization.reference import run_reference, trace_tensors
from tests.backends.c.parity import make_edge_case_inputs
from tests.backends.models import ModelBuilder, run_tflite_micro
from tests.backends.random_models import make_edge_case_model


@pytest.mark.parametrize("seed", range(400, 460))
def test_reference_pruning_and_bounds_agree_with_tflite_micro(seed):
    tflite = make_edge_case_model(seed)
    model = read_tflite(tflite)
    inputs = make_edge_case_inputs(model.graph.input.size)
    assert_array_equal(run_reference(model, inputs), run_tflite_micro(tflite, inputs))
    assert_array_equal(
        run_reference(prune_channels(model), inputs), run_tflite_micro(tflite, inputs)
    )
    bounds = compute_tensor_bounds(model)
    for name, tensor in trace_tensors(model, inputs).items():
        assert ((bounds[name].low <= tensor) & (tensor <= bounds[name].high)).all(), name


@pytest.mark.parametrize("rescale_factor", [2.0**-7, 0.25, 0.375, 0.5, 1.0, 1.5])
def test_rounding_of_halves_matches_tflite_micro(rescale_factor):
    builder, inputs = (
        ModelBuilder((1, 1), scale=1, zero_point=0),
        np.arange(-128, 128, dtype=np.int8)[:, None],
    )
    tflite = builder.serialize(
        builder.add_dense(
            builder.input, 3, weights=[[1], [-2], [32]], factor=rescale_factor, bias=0
        )
    )
    assert_array_equal(run_reference(read_tflite(tflite), inputs), run_tflite_micro(tflite, inputs))


@pytest.mark.parametrize("scale", [0.001, 0.03, 0.2, 3.0])
def test_softmax_equals_tflite_micro(scale):
    builder = ModelBuilder((1, 11), scale=scale)
    tflite, inputs = (
        builder.serialize(builder.add_softmax(builder.input)),
        builder.rng.integers(-128, 128, (300, 11), np.int8),
    )
    assert_array_equal(run_reference(read_tflite(tflite), inputs), run_tflite_micro(tflite, inputs))


def test_pruning_removes_constant_and_unused_channels():
    builder = ModelBuilder((1, 1, 20, 1))
    first_conv = builder.add_conv(
        builder.input, 4, (1, 3), weights=np.reshape([50, 0, 60, 70], (4, 1, 1, 1)), bias=100
    )
    tflite = builder.serialize(builder.add_conv(first_conv, 2, (1, 1), weights=[30, 40, 0, -50]))
    assert prune_channels(read_tflite(tflite)).graph.nodes[0].op.filters == 2
