"""Paired statistics of two classifiers on the same rows, which may be correlated in clusters."""

from collections.abc import Sequence
from math import sqrt

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

Indices = NDArray[np.intp]
Floats = NDArray[np.float64]

SIGNIFICANCE_LEVEL = 0.05


@frozen(eq=False)
class Predictions:
    """One classifier's true and predicted class indices, for rows that another also classified."""

    labels: Indices
    predicted: Indices

    @property
    def is_correct(self) -> NDArray[np.bool_]:
        return np.asarray(self.labels == self.predicted)


@frozen(kw_only=True)
class Difference:
    """A score of two classifiers, and `second` - `first` as `value`, with a 95% interval."""

    first: float
    second: float
    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


@frozen(kw_only=True)
class McNemarTest:
    """The counts of distinct rows that only one classifier has correct, and the exact p-value."""

    only_first: int
    only_second: int
    p_value: float  # two-sided


@frozen(eq=False)
class _LinearScore:
    value: float
    influences: Floats  # each row's first-order effect on `value`; they sum to 0
    error_variance: float  # that one more error in a random row would add


def compute_mcnemar_test(first: Predictions, second: Predictions, row_ids: Indices) -> McNemarTest:
    """Return the exact McNemar test, counting rows with equal `row_ids` once."""
    from scipy.special import bdtr

    gains = np.bincount(row_ids, second.is_correct.astype(int) - first.is_correct)
    only_first, only_second = int((gains < 0).sum()), int((gains > 0).sum())
    tail = float(bdtr(min(only_first, only_second), only_first + only_second, 0.5))
    return McNemarTest(only_first=only_first, only_second=only_second, p_value=min(1.0, 2 * tail))


def compare_accuracy(
    first: Predictions, second: Predictions, clusterings: Sequence[Indices]
) -> Difference:
    return _compare_scores(_linearize_accuracy(first), _linearize_accuracy(second), clusterings)


def compare_macro_f1(
    first: Predictions, second: Predictions, clusterings: Sequence[Indices]
) -> Difference:
    return _compare_scores(_linearize_macro_f1(first), _linearize_macro_f1(second), clusterings)


def _linearize_accuracy(predictions: Predictions) -> _LinearScore:
    accuracy, row_count = float(predictions.is_correct.mean()), len(predictions.labels)
    return _LinearScore(accuracy, (predictions.is_correct - accuracy) / row_count, row_count**-2)


def _linearize_macro_f1(predictions: Predictions) -> _LinearScore:
    """A class's F1 is 2 hits / total, where the total counts its true and its predicted rows."""
    labels, predicted, is_correct = (
        predictions.labels,
        predictions.predicted,
        predictions.is_correct,
    )
    class_count = max(labels.max(), predicted.max()) + 1
    row_counts = np.bincount(labels, minlength=class_count)
    totals = np.maximum(row_counts + np.bincount(predicted, minlength=class_count), 1)
    weights = 2 * (row_counts > 0) / np.count_nonzero(row_counts) / totals
    hits = np.bincount(labels, is_correct, class_count)
    penalties = weights * hits / totals
    influences = weights[labels] * is_correct - penalties[labels] - penalties[predicted]
    error_variance = float(np.mean(weights[row_counts > 0] ** 2))
    return _LinearScore(float(weights @ hits), influences, error_variance)


def _compare_scores(
    first: _LinearScore, second: _LinearScore, clusterings: Sequence[Indices]
) -> Difference:
    """Return the difference, with the widest cluster-robust t interval of any of `clusterings`.

    Each clustering holds a cluster index per row, and the first is that of identical rows. One
    pseudo-error per classifier, as in the Bonett-Price interval, keeps an interval from having zero
    width when the classifiers agree.
    """
    from scipy.special import stdtrit

    influences, half_width = second.influences - first.influences, 0.0
    mean_copies = len(influences) / len(np.unique(clusterings[0]))
    prior_variance = (first.error_variance + second.error_variance) * mean_copies**2
    for clusters in clusterings:
        count = max(len(np.unique(clusters)), 2)
        variance = float(np.sum(np.bincount(clusters, influences) ** 2)) * count / (count - 1)
        quantile = float(stdtrit(count - 1, 1 - SIGNIFICANCE_LEVEL / 2))
        half_width = max(half_width, quantile * sqrt(variance + prior_variance))
    value = second.value - first.value
    low, high = max(value - half_width, -1.0), min(value + half_width, 1.0)
    return Difference(first=first.value, second=second.value, value=value, low=low, high=high)
