import pytest

from tcc.compiler.analysis.cost import (
    Usage,
    compute_energy_joules,
    compute_graph_cost,
    compute_latency_seconds,
    estimate_hosted_footprint,
)
from tcc.compiler.elaborate.expand import elaborate_model
from tcc.compiler.ir import ops
from tcc.compiler.ir.graph import build_sequential_graph
from tcc.compiler.ir.window import create_window
from tcc.dsl.load import load_spec

SMALL_GRAPH = build_sequential_graph(
    ops.Shape(1, 10, 1),
    [ops.Conv(4, create_window((1, 3), (1, 1), "valid")), ops.BatchNorm(), ops.Dense(2)],
)


def test_graph_cost_matches_manual_calculation():
    cost = compute_graph_cost(SMALL_GRAPH)
    assert [(layer.params, layer.macs) for layer in cost.layers] == [(16, 96), (16, 0), (66, 64)]
    assert (cost.params, cost.flops, cost.peak_tensor) == (98, 320, 32)


def test_peak_tensor_includes_input():
    assert (
        compute_graph_cost(build_sequential_graph(ops.Shape(1, 58, 1), [ops.Dense(2)])).peak_tensor
        == 58
    )


def test_session_cnn_matches_published_totals():
    cost = compute_graph_cost(elaborate_model(load_spec("session-cnn"), 784, range(12)))
    assert (cost.params, cost.peak_tensor) == (88_260, 20_124)
    assert cost.flops == pytest.approx(10.08e6, rel=0.01)


def test_energy_equals_power_times_latency():
    target = load_spec("targets").get_target("nucleo-f401re")
    assert compute_latency_seconds(840_000, target) == pytest.approx(0.01)
    assert compute_energy_joules(840_000, target) == pytest.approx(0.0025)


def test_hosted_footprint_counts_float_weights_in_ram():
    assert estimate_hosted_footprint(SMALL_GRAPH).total == Usage(
        96 + 32 + 64, 4 * 98, 4 * (98 + 64)
    )
