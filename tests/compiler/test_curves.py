import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from tcc.compiler.curves import MAX_CURVE_POINTS, compute_curve
from tcc.compiler.metrics import score_probabilities
from tcc.pipeline.manifest import dump_json


def create_probabilities(row_count, class_count):
    """Return labels, and probabilities in steps of 1/256, as an int8 softmax gives them."""
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=row_count)
    logits = 3 * rng.normal(size=(row_count, class_count))
    logits[np.arange(row_count), labels] += 6
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    return labels, np.float32(np.minimum(np.round(probabilities * 256), 255) / 256)


@pytest.mark.parametrize("level_count", [1, 2, 20, 10**6])
def test_curve_matches_scikit_learn_with_ties(level_count):
    rng = np.random.default_rng(0)
    is_positive = rng.random(3000) < 0.2
    scores = np.floor((rng.random(3000) + 0.5 * is_positive) / 1.5 * level_count)
    curve = compute_curve(is_positive, scores)
    assert curve.auroc == pytest.approx(roc_auc_score(is_positive, scores), abs=1e-6)
    expected_precision = average_precision_score(is_positive, scores)
    assert curve.average_precision == pytest.approx(expected_precision, abs=1e-6)
    false_rates, true_rates, _ = roc_curve(is_positive, scores, drop_intermediate=False)
    assert set(curve.roc_points) <= set(zip(false_rates, true_rates, strict=True))
    assert curve.roc_points[-1] == (1, 1)
    assert min(level_count, 50) <= len(curve.thresholds) <= MAX_CURVE_POINTS
    for threshold, point in zip(curve.thresholds, curve.precision_recall_points, strict=True):
        is_alert = scores >= threshold
        assert point == (is_alert[is_positive].mean(), is_positive[is_alert].mean())


def test_curve_needs_positive_and_negative_rows():
    assert compute_curve([True, True], [0.1, 0.2]) is None
    assert compute_curve([False], [0.1]) is None
    assert compute_curve([], []) is None


def test_class_and_attack_curves_cover_only_scored_rows():
    labels, probabilities = create_probabilities(2000, 4)
    is_repeat = (np.arange(2000) % 3 == 0) | (labels == 3)
    curves = score_probabilities(labels, probabilities, "abcd", is_repeat, benign=1).curves
    labels, probabilities = labels[~is_repeat], probabilities[~is_repeat]
    expected = [roc_auc_score(labels == index, probabilities[:, index]) for index in range(3)]
    assert curves.auroc == pytest.approx([*expected, None], abs=1e-6)
    assert curves.macro_auroc == pytest.approx(np.mean(expected), abs=1e-6)
    expected_precision = average_precision_score(labels != 1, -probabilities[:, 1])
    assert curves.attack.average_precision == pytest.approx(expected_precision, abs=1e-6)


def test_curves_of_1000_classes_are_compact():
    classes = [f"application {index}" for index in range(1000)]
    curves = score_probabilities(*create_probabilities(5000, 1000), classes).curves
    assert len(dump_json(curves)) < 50_000
