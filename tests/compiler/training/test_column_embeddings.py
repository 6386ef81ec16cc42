import numpy as np
import pytest

from tcc.compiler.data.dataset import Examples
from tcc.compiler.ir import ops
from tcc.compiler.ir.graph import build_sequential_graph
from tcc.compiler.training.config import resolve_config_from_counts
from tcc.compiler.training.distillation import perturb_rows, synthesize_rows
from tcc.compiler.training.embeddings import fold_embeddings, unfold_embeddings
from tcc.compiler.training.forward import compute_logits
from tcc.compiler.training.initialization import initialize_model
from tcc.compiler.training.train import train_model
from tcc.dsl.settings import Train

ROW_COUNTS = (200, 5, 2)
EMBED = ops.Embed(4, ROW_COUNTS, True, input_range=(0.0, 255.0), unordered_positions=(1,))
GRAPH = build_sequential_graph(ops.Shape(1, 3, 1), [EMBED, ops.Dense(2)])


def make_examples(row_count, seed=0):
    """Return rows of class 1 if the number is above 150, or is exactly 60."""
    rng = np.random.default_rng(seed)
    levels = rng.integers([1, 0, 1], ROW_COUNTS, (row_count, 3))
    levels[::10, 0], levels[1::10, 0], levels[2::10, 0] = 59, 60, 61
    labels = (levels[:, 0] > 150) | (levels[:, 0] == 60)
    return Examples(levels.astype(np.float32), labels.astype(np.int32))


def make_config(row_count, class_count=2, **settings):
    counts = {str(index): row_count // class_count for index in range(class_count)}
    return resolve_config_from_counts(Train(**settings), GRAPH, counts)


def test_unfolding_preserves_table_and_logits():
    model, inputs = initialize_model(GRAPH, 0), make_examples(50).inputs
    table = model.weights[GRAPH.nodes[0].name]["table"]
    table += np.random.default_rng(0).normal(size=table.shape)
    unfolded = unfold_embeddings(model)
    refolded_table = fold_embeddings(unfolded, GRAPH).weights[GRAPH.nodes[0].name]["table"]
    np.testing.assert_allclose(refolded_table, table, atol=1e-4)
    expected = compute_logits(model, inputs)
    np.testing.assert_allclose(compute_logits(unfolded, inputs), expected, atol=1e-4)


@pytest.mark.parametrize("distill", [True, False])
def test_training_separates_exact_value_from_its_neighbours(distill):
    config = make_config(500, distill=distill, epochs=100)
    result = train_model(GRAPH, make_examples(500), make_examples(300, 1), config)
    assert result.kept.accuracy > 0.98


def test_perturbation_jitters_only_numbers_that_are_present():
    levels = np.float32([[100, 3, 0]])
    rows = perturb_rows(EMBED, levels, 1000, np.random.default_rng(0))
    assert (rows[:, 1:] == [3, 0]).all()
    assert 0.3 < np.mean(rows[:, 0] != 100) < 0.5


def test_synthetic_rows_follow_labelling_rule():
    synthetic = synthesize_rows(GRAPH, make_examples(500), make_examples(100, 1), make_config(500))
    expected = (synthetic.inputs[:, 0] > 150) | (synthetic.inputs[:, 0] == 60)
    assert np.mean(synthetic.probabilities.argmax(axis=1) == expected) > 0.98


def test_distillation_is_skipped_for_one_class_or_too_many_trees():
    training = make_examples(2000)
    assert synthesize_rows(GRAPH, training, training, make_config(2000, class_count=1000)) is None
    assert synthesize_rows(GRAPH, training, training, make_config(2000, class_count=1)) is None
