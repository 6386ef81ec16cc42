from random import Random

import pytest

from tcc.compiler.elaborate.expand import elaborate_model
from tcc.compiler.elaborate.space import draw_candidate, sample_candidates
from tcc.compiler.ir import ops
from tests.specs import DATA, HEAD, load_spec_text

SPACE = f"""{DATA}
block stage(filters, kernel, stride, pad) {{ conv(filters, kernel, stride, pad), batchnorm, relu }}
model space {{
  repeat 1..5 {{
    stage(16..140, 3..7, 1..6, same | valid)
    maxpool(2..3)
      | (avgpool(2..3), relu)
      | skip
    dropout(0.1..0.5 by 0.1)
  }}
  exit early {{ dense(classes) }} | skip
  flatten, dense(classes)
}}"""


def list_candidates(spec, count, length=784):
    return list(sample_candidates(spec, spec.get_model(), length, 3, count, seed=0))


@pytest.mark.parametrize("length", [784, 23])
def test_candidate_has_graph_or_located_diagnostic(tmp_path, length):
    candidates = list_candidates(load_spec_text(tmp_path, SPACE), 1000, length)
    invalid_candidates = [candidate for candidate in candidates if not candidate.graph]
    assert 0 < len(invalid_candidates) < 900
    assert all(
        "does not fit" in candidate.diagnostics[0].message and candidate.diagnostics[0].at
        for candidate in invalid_candidates
    )


def test_sampling_covers_exactly_declared_options(tmp_path):
    graphs = [
        candidate.graph
        for candidate in list_candidates(load_spec_text(tmp_path, SPACE), 300)
        if candidate.graph
    ]
    sampled_ops = [node.op for graph in graphs for node in graph.nodes]
    assert {op.rate for op in sampled_ops if isinstance(op, ops.Dropout)} == {
        0.1,
        0.2,
        0.3,
        0.4,
        0.5,
    }
    assert {op.window.size[1] for op in sampled_ops if isinstance(op, ops.Conv)} == {3, 4, 5, 6, 7}
    assert {len(graph.exits) for graph in graphs} == {1, 2}


def test_choices_reproduce_graph(tmp_path):
    spec = load_spec_text(tmp_path, SPACE)
    valid_candidates = [candidate for candidate in list_candidates(spec, 20) if candidate.graph]
    assert [
        elaborate_model(spec, 784, "abc", candidate.choices) for candidate in valid_candidates
    ] == [candidate.graph for candidate in valid_candidates]


def test_same_seed_reproduces_candidates(tmp_path):
    spec = load_spec_text(tmp_path, SPACE)
    assert list_candidates(spec, 10) == list_candidates(spec, 10)


def test_larger_repeat_count_preserves_earlier_iterations(tmp_path):
    spec = load_spec_text(tmp_path, f"model m {{ repeat 2..3 {{ conv(1..999, 1) }}, {HEAD} }}")
    parent = draw_candidate(spec, spec.get_model(), 8, 3, Random(0), {"m/0/count": 0})
    child = draw_candidate(
        spec, spec.get_model(), 8, 3, Random(1), {**parent.choices, "m/0/count": 1}
    )
    assert child.graph.nodes[:2] == parent.graph.nodes[:2]
    assert len({node.op for node in child.graph.nodes[:3]}) == 3


def test_block_argument_choice_is_sampled_once(tmp_path):
    block = "block twice(n) { conv(n, 1), conv(n, 1) }"
    [candidate] = list_candidates(
        load_spec_text(tmp_path, f"{block}\nmodel m {{ twice(1..999), {HEAD} }}"), 1
    )
    assert list(candidate.decisions) == ["m/0/twice/n"]
    assert candidate.graph.nodes[0].op == candidate.graph.nodes[1].op


def test_sampling_covers_input_length_options(tmp_path):
    data = 'data { source = sessions("x", length = 64 B..256 B by 64 B | 1 KiB) }'
    spec = load_spec_text(tmp_path, f"{data}\nmodel m {{ {HEAD} }}")
    lengths = {candidate.graph.input.columns for candidate in list_candidates(spec, 60, 1024)}
    assert lengths == {64, 128, 192, 256, 1024}


def test_model_without_choices_is_sampled_once(tmp_path):
    assert (
        len(list_candidates(load_spec_text(tmp_path, f"model m {{ dense(4..4), {HEAD} }}"), 50))
        == 1
    )
