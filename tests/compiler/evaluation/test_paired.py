import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import f1_score

from tcc.compiler.evaluation.paired import (
    Predictions,
    compare_accuracy,
    compare_macro_f1,
    compute_mcnemar_test,
)

CLASS_PROBABILITIES = 0.6, 0.25, 0.1, 0.05


def create_predictions(rng, row_count, error_rates=(0.2, 0.2)):
    """Return two classifiers whose errors are correlated, on imbalanced classes."""
    labels, difficulty = rng.choice(4, row_count, p=CLASS_PROBABILITIES), rng.random(row_count)
    predictions = []
    for error_rate in error_rates:
        draws = np.where(rng.random(row_count) < 0.6, difficulty, rng.random(row_count))
        errors = (draws < error_rate) * rng.integers(1, 4, row_count)
        predictions.append(Predictions(labels, (labels + errors) % 4))
    return predictions


def test_scores_and_p_value_match_scipy_and_scikit_learn():
    first, second = create_predictions(np.random.default_rng(0), 500, (0.2, 0.16))
    row_ids = np.arange(500)
    gains, losses = (
        int(np.sum(side.is_correct & ~other.is_correct))
        for side, other in ((second, first), (first, second))
    )
    test = compute_mcnemar_test(first, second, row_ids)
    assert (test.only_first, test.only_second) == (losses, gains)
    assert test.p_value == pytest.approx(binomtest(gains, gains + losses).pvalue)
    assert compare_accuracy(first, second, [row_ids]).value == pytest.approx((gains - losses) / 500)
    difference = compare_macro_f1(first, second, [row_ids])
    expected = [f1_score(side.labels, side.predicted, average="macro") for side in (first, second)]
    assert [difference.first, difference.second] == pytest.approx(expected)


@pytest.mark.parametrize("compare_scores", [compare_accuracy, compare_macro_f1])
def test_interval_of_equal_classifiers_excludes_zero_in_about_5_percent(compare_scores):
    rng = np.random.default_rng(0)
    differences = [
        compare_scores(*create_predictions(rng, 600), [np.arange(600)]) for _ in range(1000)
    ]
    assert 0.025 < np.mean([difference.excludes_zero for difference in differences]) < 0.065


def test_copies_of_rows_add_no_certainty():
    predictions = create_predictions(np.random.default_rng(0), 200)
    copies = [
        Predictions(side.labels.repeat(30), side.predicted.repeat(30)) for side in predictions
    ]
    row_ids = np.arange(200)
    assert compute_mcnemar_test(*copies, row_ids.repeat(30)) == compute_mcnemar_test(
        *predictions, row_ids
    )
    for compare_scores in (compare_accuracy, compare_macro_f1):
        expected = compare_scores(*predictions, [row_ids]).low
        assert compare_scores(*copies, [row_ids.repeat(30)]).low == pytest.approx(expected)


def test_gain_in_one_file_is_not_distinguishable():
    labels, row_ids = np.zeros(1000, np.intp), np.arange(1000)
    files = row_ids // 100
    first, second = Predictions(labels, (files == 0).astype(np.intp)), Predictions(labels, labels)
    assert compare_accuracy(first, second, [row_ids]).excludes_zero
    assert not compare_accuracy(first, second, [row_ids, files]).excludes_zero


def test_identical_classifiers_have_interval_of_nonzero_width():
    first, _ = create_predictions(np.random.default_rng(0), 100)
    assert compute_mcnemar_test(first, first, np.arange(100)).p_value == 1
    assert compare_accuracy(first, first, [np.arange(100)]).high == pytest.approx(0.03, abs=0.005)
