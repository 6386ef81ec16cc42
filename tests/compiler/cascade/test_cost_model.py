"""Tests the partitioning of a graph by tier, and the resulting cost of each exit."""

import pytest

from tcc.compiler.cascade.cost_model import (
    compute_exit_costs,
    compute_local_exit_costs,
    estimate_cascade_costs,
    partition_by_placement,
)
from tcc.compiler.cascade.partition import split_subgraphs
from tcc.compiler.elaborate.expand import elaborate_model
from tcc.dsl.load import load_spec
from tests.specs import DATA, collect_diagnostics, load_spec_text

TARGETS = """
target slow { cpu = cortex-a53, clock = 1 kHz, ram = 1 MiB, power = 2 W }
target fast { cpu = x86-64, clock = 10 kHz, ram = 1 MiB }
device { target = slow, radio = 0.5 W }
"""
THREE_TIERS = """model m {
  on device { dense(4), exit a { dense(classes) }, dense(5) }
  on edge { dense(6), exit b { dense(classes) } }
  on cloud { dense(classes) }
}"""


def load_partitions(directory, text):
    spec = load_spec_text(directory, DATA + text)
    graph = elaborate_model(spec, 10, "xy")
    return spec, graph, partition_by_placement(spec, graph)


def list_layer_numbers(partition):
    return [[node.name[-1] for node in segment] for segment in partition.segments]


def test_subgraphs_repeat_slices_and_embeddings_and_fork_after_concat(tmp_path):
    text = """model m {
      crop(8), embed(2), exit a { dense(classes) }
      concat { conv(2, 3), dense(4) }, exit b { dense(classes) }
      on cloud { dense(classes) }
    }"""
    _, graph, (device, cloud) = load_partitions(tmp_path, text)
    assert cloud.source == "concat_1"
    assert [(subgraph.source, subgraph.output) for subgraph in split_subgraphs(graph, device)] == [
        ("input", "dense_1"),
        ("input", "concat_1"),
        ("concat_1", "dense_3"),
    ]


def test_partition_has_segment_per_exit_then_handoff(tmp_path):
    device, edge, cloud = load_partitions(tmp_path, THREE_TIERS)[2]
    assert [list_layer_numbers(partition) for partition in (device, edge, cloud)] == [
        [["1", "2"], ["3"]],
        [["4", "5"], []],
        [["6"], []],
    ]
    assert (device.handoff, edge.source) == ("dense_3", "dense_3")
    assert (edge.handoff, cloud.source, cloud.handoff) == ("dense_4", "dense_4", None)


@pytest.mark.parametrize(
    "trunk",
    [
        "skip",
        "pad_to(16), reshape(4, 4, 1)",
        "embed(4)",
        "relu",
        "concat { dense(4), (crop(3), embed(2)) }",
    ],
)
def test_partition_rejects_implicit_raw_input_transfer(tmp_path, trunk):
    text = f"model m {{ {trunk}, exit a {{ dense(classes) }}, on cloud {{ dense(classes) }} }}"
    [(_, message, hint)] = collect_diagnostics(load_partitions, tmp_path, text)
    assert "the device would send the raw input" in message
    assert "cloud { send = input }" in hint


def test_tier_receiving_input_recomputes_trunk(tmp_path):
    device, edge, _ = load_partitions(
        tmp_path, THREE_TIERS + "\nedge { target = server, send = input }"
    )[2]
    assert (device.handoff, list_layer_numbers(device)) == ("input", [["1", "2"], []])
    assert list_layer_numbers(edge) == [["1", "3", "4", "5"], []]


def test_exit_costs_match_manual_calculation(tmp_path):
    links = """
    edge { target = fast, link = 8.4 kbit/s, delay = 10 ms }
    cloud { target = fast, link = 9.92 kbit/s, delay = 50 ms, send = float32 }
    """
    costs = estimate_cascade_costs(*load_partitions(tmp_path, THREE_TIERS + TARGETS + links))
    # 48 MACs, then 20 and 105 B; 42 MACs and 124 B; 12 MACs. Each link takes 0.1 s.
    seconds = [0.048, 0.068 + 0.12 + 0.0042, 0.068 + 0.12 + 0.0042 + 0.2 + 0.0012]
    assert [cost.seconds for cost in compute_exit_costs(costs)] == pytest.approx(seconds)
    assert [cost.joules for cost in compute_exit_costs(costs)] == pytest.approx(
        [0.096, 0.186, 0.186]
    )
    assert [cost.offloaded for cost in compute_exit_costs(costs)] == [False, True, True]
    assert [cost.joules for cost in compute_local_exit_costs(costs)] == pytest.approx(
        [0.096, 0.22, 0.244]
    )
    assert costs.seconds_without_exits == pytest.approx(0.102)


@pytest.mark.parametrize(
    ("name", "expected_size"), [("alexnet-exits", 1600), ("mobilenet-exits", 3456)]
)
def test_shipped_cascades_have_published_handoff_sizes(name, expected_size):
    spec = load_spec(name)
    graph = elaborate_model(spec, 58, "01")
    assert graph.shapes[partition_by_placement(spec, graph)[0].handoff].size == expected_size
