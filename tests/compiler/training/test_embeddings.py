"""Multi-resolution embeddings, and the training settings that accompany them."""

import numpy as np
import pytest
from attrs import evolve
from scipy.special import softmax

from tcc.compiler.data.dataset import Examples
from tcc.compiler.ir import ops
from tcc.compiler.ir.weights import FloatModel, create_weights
from tcc.compiler.training.embeddings import fold_embeddings, unfold_embeddings
from tcc.compiler.training.forward import compute_logits
from tcc.compiler.training.train import train_model
from tcc.runtime.traffic.sequences import SIZE_CODE_COUNT, encode_sizes
from tests.compiler.training.models import (
    build_1d_graph,
    create_float_model,
    create_training_config,
)

SIZE_GRAPH = build_1d_graph(
    2,
    ops.Reshape(ops.Shape(1, 1, 2)),
    ops.Embed(4, (SIZE_CODE_COUNT,), is_ordinal=True),
    ops.Dense(2),
)
COLUMN_GRAPH = build_1d_graph(3, ops.Embed(4, (2, 70, 256), is_ordinal=True), ops.Dense(2))


def label_sizes(sizes):
    """Return examples whose class is 1 above 768 bytes, and also for exactly 100 bytes."""
    sizes = np.asarray(sizes)
    return Examples(encode_sizes(sizes[:, None]), ((sizes > 768) | (sizes == 100)).astype(np.int32))


@pytest.fixture(scope="module")
def size_model():
    training = label_sizes([*range(1, 1460, 3), *[100, 101] * 20])
    config = create_training_config(SIZE_GRAPH, training, epochs=40)
    return train_model(SIZE_GRAPH, training, training, config, validation_count=1).model


@pytest.mark.parametrize("graph", [SIZE_GRAPH, COLUMN_GRAPH], ids=["shared", "per-position"])
def test_folding_preserves_logits(graph):
    rng = np.random.default_rng(0)
    inputs = rng.integers(12, size=(50, graph.input.size), dtype=np.uint8) * np.uint8(23)
    model = create_float_model(graph)
    unfolded_model = unfold_embeddings(model)
    np.testing.assert_allclose(
        compute_logits(unfolded_model, inputs), compute_logits(model, inputs), atol=1e-5
    )
    weights = create_weights(unfolded_model.graph, lambda _, shape: rng.random(shape, np.float32))
    trained_model = FloatModel(unfolded_model.graph, weights)
    np.testing.assert_allclose(
        compute_logits(fold_embeddings(trained_model, graph), inputs),
        compute_logits(trained_model, inputs),
        rtol=1e-5,
    )


def test_unseen_sizes_follow_their_neighbours_and_exact_sizes_differ(size_model):
    unseen_examples = label_sizes([*range(201, 1460, 3), 100, 101])
    predicted = compute_logits(size_model, unseen_examples.inputs)[0].argmax(axis=1)
    assert np.mean(predicted == unseen_examples.labels) > 0.98
    assert predicted[-2:].tolist() == [1, 0]


def test_label_smoothing_does_not_cap_confidence(size_model):
    examples = label_sizes(range(202, 1460, 3))
    assert create_training_config(SIZE_GRAPH, examples).label_smoothing >= 0.1
    assert softmax(compute_logits(size_model, examples.inputs)[0], axis=1).max(axis=1).mean() > 0.97


def test_ordinal_embedding_has_no_default_noise():
    examples = label_sizes([1, 1000])
    assert create_training_config(SIZE_GRAPH, examples).noise == 0
    nodes = list(SIZE_GRAPH.nodes)
    nodes[1] = evolve(nodes[1], op=evolve(nodes[1].op, is_ordinal=False))
    assert create_training_config(evolve(SIZE_GRAPH, nodes=tuple(nodes)), examples).noise > 0
