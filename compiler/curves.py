"""ROC and precision-recall curves. Their areas are exact, and their points are a subset."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike, NDArray

MAX_CURVE_POINTS = 100
MAX_CLASS_CURVES, MAX_CLASS_CURVE_POINTS = 64, 32  # these bound the size of a manifest
_DECIMALS = 6


@frozen(kw_only=True)
class Curve:
    """The counts of rows whose score reaches each of `thresholds`, which are descending."""

    auroc: float
    average_precision: float
    thresholds: tuple[float, ...]
    true_positives: tuple[int, ...]  # the last counts every positive row
    false_positives: tuple[int, ...]  # the last counts every negative row

    @property
    def roc_points(self) -> list[tuple[float, float]]:
        """The (false-positive rate, true-positive rate) pairs, from (0, 0) to (1, 1)."""
        positives, negatives = self.true_positives[-1], self.false_positives[-1]
        counts = zip((0, *self.false_positives), (0, *self.true_positives), strict=True)
        return [(false / negatives, true / positives) for false, true in counts]

    @property
    def precision_recall_points(self) -> list[tuple[float, float]]:
        """The (recall, precision) pair of each threshold."""
        counts = zip(self.true_positives, self.false_positives, strict=True)
        return [(true / self.true_positives[-1], true / (true + false)) for true, false in counts]


@frozen(kw_only=True)
class Curves:
    """A classifier's one-vs-rest curves. An area is None if a class has no rows, or all of them."""

    auroc: tuple[float | None, ...]  # of each class
    average_precision: tuple[float | None, ...]
    classes: dict[str, Curve]  # the `MAX_CLASS_CURVES` lowest in average precision, lowest first
    benign: str | None = None
    attack: Curve | None = None  # all other classes against `benign`, by 1 - its probability

    @property
    def macro_auroc(self) -> float | None:
        return _average_areas(self.auroc)

    @property
    def macro_average_precision(self) -> float | None:
        return _average_areas(self.average_precision)


def compute_curve(
    is_positive: ArrayLike, scores: ArrayLike, max_points: int = MAX_CURVE_POINTS
) -> Curve | None:
    """Return the curve of `scores`, or None unless there are both positive and negative rows.

    A higher score means positive. Rows with equal scores cross a threshold together, so a tie
    counts as half in the AUROC, and the order of the rows has no effect.
    """
    mask, values = np.asarray(is_positive, bool), np.nan_to_num(scores)
    if mask.all() or not mask.any():
        return None
    thresholds, counts = (array[::-1] for array in np.unique(values, return_counts=True))
    positive_scores = np.sort(values[mask])
    true = len(positive_scores) - np.searchsorted(positive_scores, thresholds)
    false = np.cumsum(counts) - true
    recall, false_rate = np.r_[0, true / true[-1]], np.r_[0, false / false[-1]]
    # The logarithm keeps more points at the low false-positive rates at which detectors operate.
    distances = recall[1:] + false_rate[1:] + np.log1p(false) / np.log1p(false[-1])
    points = np.arange(len(thresholds))
    if len(points) > max_points:
        targets = np.linspace(distances[0], distances[-1], max_points)
        points = np.unique(np.searchsorted(distances, targets))
    return Curve(
        auroc=round(float(np.trapezoid(recall, false_rate)), _DECIMALS),
        average_precision=round(float(np.diff(recall) @ (true / (true + false))), _DECIMALS),
        thresholds=tuple(float(f"{value:.9g}") for value in thresholds[points].tolist()),
        true_positives=tuple(true[points].tolist()),
        false_positives=tuple(false[points].tolist()),
    )


def compute_curves(
    labels: NDArray[np.integer],
    probabilities: NDArray[Any],
    classes: Sequence[str],
    benign: int | None = None,
) -> Curves:
    """Return the curves of (rows, classes) `probabilities`. `benign` is a class index."""
    curves = {
        name: compute_curve(labels == index, probabilities[:, index], MAX_CLASS_CURVE_POINTS)
        for index, name in enumerate(classes)
    }
    defined_curves = [(name, curve) for name, curve in curves.items() if curve]
    defined_curves.sort(key=lambda item: item[1].average_precision)
    attack = None
    if benign is not None:
        attack = compute_curve(labels != benign, 1 - probabilities[:, benign].astype(np.float64))
    return Curves(
        auroc=tuple(curve.auroc if curve else None for curve in curves.values()),
        average_precision=tuple(
            curve.average_precision if curve else None for curve in curves.values()
        ),
        classes=dict(defined_curves[:MAX_CLASS_CURVES]),
        benign=None if benign is None else classes[benign],
        attack=attack,
    )


def _average_areas(areas: Sequence[float | None]) -> float | None:
    defined_areas = [area for area in areas if area is not None]
    return sum(defined_areas) / len(defined_areas) if defined_areas else None
