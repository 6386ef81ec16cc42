import numpy as np
import pytest

from tcc.compiler.ir import ops
from tcc.compiler.ir.graph import INPUT, ExitPoint, Graph, Node
from tcc.compiler.quantization.ranges import calibrate_ranges
from tests.compiler.training.models import (
    build_1d_graph,
    create_1d_window,
    create_float_model,
    generate_sessions,
)


def test_pool_shares_input_range_and_fused_tensor_is_omitted():
    layers = (
        ops.Conv(3, create_1d_window(3)),
        ops.Clamp(),
        ops.Pool("average", create_1d_window(4, 4)),
        ops.Dense(2),
    )
    ranges = calibrate_ranges(
        create_float_model(build_1d_graph(32, *layers)), generate_sessions(32, 32), (0, 1)
    )
    assert set(ranges) == {INPUT, "clamp2", "pool3", "dense4"}
    assert ranges["clamp2"] == ranges["pool3"]
    assert ranges["clamp2"][0] == 0


def test_concat_inputs_share_range():
    nodes = [Node(name, ops.Dense(3), (INPUT,)) for name in "ab"]
    nodes += [Node("both", ops.Concat(), ("a", "b")), Node("out", ops.Dense(2), ("both",))]
    graph = Graph(ops.Shape(1, 8, 1), tuple(nodes), (ExitPoint("output", "out"),))
    ranges = calibrate_ranges(create_float_model(graph), generate_sessions(32, 8), (0, 1))
    assert ranges["a"] == ranges["b"] == ranges["both"]


def test_calibration_clips_single_outlier():
    inputs = np.random.default_rng(0).normal(size=(1000, 8)).astype(np.float32)
    inputs[0] *= 1e4
    model = create_float_model(build_1d_graph(8, ops.Dense(6), ops.Dense(3)))
    low, high = calibrate_ranges(model, inputs, (-1e4, 1e4))["dense1"]
    assert high - low < 20


def test_logit_range_excludes_saturated_values():
    model = create_float_model(build_1d_graph(1, ops.Dense(3)))
    model.weights["dense1"]["kernel"][:] = [300, 0, -500]
    model.weights["dense1"]["bias"][:] = [0, 1, 0]
    inputs = np.linspace(0, 1, 50, dtype=np.float32)[:, None]
    assert calibrate_ranges(model, inputs, (0, 1))["dense1"] == pytest.approx((-7, 9))
