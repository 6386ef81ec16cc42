import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import f1_score, precision_recall_fscore_support

from tcc.compiler.metrics import compute_scores, compute_wilson_interval


def generate_predictions(seed, count=400):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, count, p=[0.6, 0.3, 0.1])
    return labels, np.where(rng.random(count) < 0.7, labels, rng.integers(3, size=count))


@pytest.mark.parametrize(("successes", "trials"), [(0, 5), (3, 3), (81, 263)])
def test_wilson_interval_matches_scipy(successes, trials):
    rate = compute_wilson_interval(successes, trials)
    expected = binomtest(successes, trials).proportion_ci(method="wilson")
    assert (rate.low, rate.high) == pytest.approx(expected, abs=1e-6)


def test_scores_match_scikit_learn():
    labels, predicted = generate_predictions(0)
    scores = compute_scores(labels, predicted, "abc")
    actual = [
        (
            class_scores.precision.value,
            class_scores.recall.value,
            class_scores.f1.value,
            class_scores.rows,
        )
        for class_scores in scores.classes
    ]
    np.testing.assert_allclose(
        np.transpose(actual), precision_recall_fscore_support(labels, predicted)
    )
    assert scores.macro_f1.value == pytest.approx(f1_score(labels, predicted, average="macro"))


def test_f1_intervals_have_95_percent_coverage():
    population, samples = (
        compute_scores(*generate_predictions(0, 10**6), "abc"),
        [compute_scores(*generate_predictions(seed), "abc") for seed in range(500)],
    )
    for get_rate in (lambda scores: scores.macro_f1, lambda scores: scores.classes[2].f1):
        coverage_flags = [
            get_rate(sample).low <= get_rate(population).value <= get_rate(sample).high
            for sample in samples
        ]
        assert 0.9 <= np.mean(coverage_flags) <= 0.99


def test_macro_f1_excludes_class_without_rows():
    scores = compute_scores([0, 2], [0, 2], "abc")
    assert (scores.classes[1].f1, scores.macro_f1.value) == (None, 1)


def test_perfect_score_on_few_rows_has_wide_interval():
    assert compute_scores([0, 0, 1, 1], [0, 0, 1, 1], "ab").macro_f1.low < 0.7


def test_duplicates_of_training_rows_are_scored_separately():
    scores = compute_scores([0, 0, 1, 1], [0, 0, 1, 0], "ab", np.array([True, True, False, False]))
    assert (scores.accuracy, scores.rows, scores.scored_row_count) == (scores.accuracy_on_new, 4, 2)
    rates = scores.accuracy_with_repeats, scores.accuracy_on_repeated, scores.accuracy_on_new
    assert [rate.value for rate in rates] == [0.75, 1, 0.5]
