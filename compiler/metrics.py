"""Classification metrics with confidence intervals, and confusion matrices."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from math import sqrt
from typing import Any

import numpy as np
from attrs import evolve, frozen
from numpy.typing import ArrayLike, NDArray

from tcc.compiler.curves import Curves, compute_curves

MAX_DENSE_CLASSES = 256

ConfusionMatrix = Sequence[Sequence[int]]  # [true class][predicted class]
_Z_95 = 1.959964
_RESAMPLE_COUNT = 1000
LARGE_ACCURACY_DROP = 0.02


@frozen(kw_only=True)
class SparseConfusion(Sequence[Sequence[int]]):
    """A confusion matrix that stores only nonzero cells, row-major. Indexing gives a dense row."""

    class_count: int
    true: tuple[int, ...]
    predicted: tuple[int, ...]
    counts: tuple[int, ...]

    def __len__(self) -> int:
        return self.class_count

    def __getitem__(self, index: int | slice) -> Any:
        selection = range(self.class_count)[index]
        if isinstance(selection, range):
            return tuple(self[row] for row in selection)
        row = [0] * self.class_count
        for cell in range(bisect_left(self.true, selection), bisect_left(self.true, selection + 1)):
            row[self.predicted[cell]] = self.counts[cell]
        return tuple(row)


def freeze_confusion(counts: NDArray[np.intp]) -> ConfusionMatrix:
    """Return nested tuples or, above `MAX_DENSE_CLASSES`, a `SparseConfusion` of linear size."""
    if len(counts) <= MAX_DENSE_CLASSES:
        return tuple(map(tuple, counts.tolist()))
    rows, columns = np.nonzero(counts)
    return SparseConfusion(
        class_count=len(counts),
        true=tuple(rows.tolist()),
        predicted=tuple(columns.tolist()),
        counts=tuple(counts[rows, columns].tolist()),
    )


def iterate_cells(matrix: ConfusionMatrix) -> Iterator[tuple[int, int, int]]:
    """Yield the true class, the predicted class and the count of each nonzero cell."""
    if isinstance(matrix, SparseConfusion):
        yield from zip(matrix.true, matrix.predicted, matrix.counts, strict=True)
        return
    for row, counts in enumerate(matrix):
        yield from ((row, column, count) for column, count in enumerate(counts) if count)


@frozen
class Rate:
    """A proportion with a 95% confidence interval, which treats rows as independent."""

    value: float
    low: float
    high: float


@frozen(kw_only=True)
class ClassScores:
    """The metrics of one class. A rate is None if its denominator is 0."""

    name: str
    rows: int
    precision: Rate | None
    recall: Rate | None
    f1: Rate | None


@frozen(kw_only=True)
class Scores:
    """A classifier's metrics. Fields `accuracy` to `confusion` cover `scored_row_count` rows."""

    rows: int
    accuracy: Rate
    macro_f1: Rate  # over the classes that have rows
    classes: tuple[ClassScores, ...]
    confusion: ConfusionMatrix
    # Duplicates of training rows can be memorized, so they are scored separately.
    repeated_rows: int = 0
    accuracy_on_repeated: Rate | None = None
    accuracy_on_new: Rate | None = None
    accuracy_with_repeats: Rate | None = None  # of all rows, if `accuracy` excludes some
    curves: Curves | None = None
    limited_to: str | None = None  # the rows or rounds, if a baseline's time budget limited its fit

    @property
    def scored_row_count(self) -> int:
        return sum(class_scores.rows for class_scores in self.classes)


def compute_scores(
    labels: ArrayLike,
    predicted: ArrayLike,
    classes: Sequence[str],
    is_repeat: NDArray[np.bool_] | None = None,
    is_excluded: NDArray[np.bool_] | None = None,
) -> Scores:
    """Score `predicted` against `labels`, which are nonempty arrays of indices into `classes`.

    `is_repeat` marks duplicates of training rows. The scores omit the rows in `is_excluded`, which
    defaults to `is_repeat`, unless no row would remain.
    """
    true_indices, predicted_indices = np.asarray(labels, np.intp), np.asarray(predicted, np.intp)
    is_correct, class_count = true_indices == predicted_indices, len(classes)
    scored_rows = select_scored_rows(is_repeat if is_excluded is None else is_excluded)
    pairs = true_indices[scored_rows] * class_count + predicted_indices[scored_rows]
    confusion = np.bincount(pairs, minlength=class_count**2).reshape(class_count, class_count)
    accuracy = compute_wilson_interval(int(confusion.trace()), len(pairs))
    if accuracy is None:
        raise ValueError("`labels` must have at least 1 row to score, got 0")
    repeat_hits, unseen_hits = is_correct[:0], is_correct[:0]
    if is_repeat is not None and is_repeat.any():
        repeat_hits, unseen_hits = is_correct[is_repeat], is_correct[~is_repeat]
    counts = confusion.diagonal().tolist(), confusion.sum(1).tolist(), confusion.sum(0).tolist()
    return Scores(
        rows=len(is_correct),
        accuracy=accuracy,
        macro_f1=_compute_macro_f1(confusion),
        classes=tuple(map(_compute_class_scores, classes, *counts)),
        confusion=freeze_confusion(confusion),
        repeated_rows=len(repeat_hits),
        accuracy_on_repeated=compute_rate(repeat_hits),
        accuracy_on_new=compute_rate(unseen_hits),
        accuracy_with_repeats=compute_rate(is_correct) if len(pairs) < len(is_correct) else None,
    )


def score_probabilities(
    labels: NDArray[np.integer],
    probabilities: NDArray[Any],
    classes: Sequence[str],
    is_repeat: NDArray[np.bool_] | None = None,
    is_excluded: NDArray[np.bool_] | None = None,
    *,
    benign: int | None = None,
) -> Scores:
    """Return `compute_scores` of each row's most probable class, with curves of the same rows."""
    scores = compute_scores(labels, probabilities.argmax(axis=1), classes, is_repeat, is_excluded)
    rows = select_scored_rows(is_repeat if is_excluded is None else is_excluded)
    return evolve(scores, curves=compute_curves(labels[rows], probabilities[rows], classes, benign))


def select_scored_rows(excluded: NDArray[np.bool_] | None) -> NDArray[np.bool_] | slice:
    """Return an index that selects the rows not in `excluded`, or all rows if none would remain."""
    return slice(None) if excluded is None or excluded.all() else ~excluded


def compute_rate(flags: NDArray[np.bool_]) -> Rate | None:
    return compute_wilson_interval(int(flags.sum()), len(flags))


def compute_wilson_interval(successes: int, trials: int) -> Rate | None:
    """Return the success rate with its 95% Wilson score interval, or None if `trials` is 0."""
    if not trials:
        return None
    # Unlike the normal approximation, this interval stays wide for 3 successes in 3 trials.
    center = (successes + _Z_95**2 / 2) / (trials + _Z_95**2)
    deviation = sqrt(successes * (trials - successes) / trials + _Z_95**2 / 4)
    value, half_width = successes / trials, _Z_95 * deviation / (trials + _Z_95**2)
    low, high = max(0.0, center - half_width), min(1.0, center + half_width)
    return Rate(value, min(value, low), max(value, high))


def compute_paired_loss(was_correct: NDArray[np.bool_], is_correct: NDArray[np.bool_]) -> Rate:
    """Return the accuracy loss, with Agresti and Min's 95% interval for paired proportions."""
    losses, gains = int((was_correct & ~is_correct).sum()), int((is_correct & ~was_correct).sum())
    value, count = (losses - gains) / len(is_correct), len(is_correct) + 2
    center = (losses - gains) / count
    half_width = _Z_95 * sqrt(losses + gains + 1 - (losses - gains) * center) / count
    low, high = max(center - half_width, -1.0), min(center + half_width, 1.0)
    return Rate(value, min(low, value), max(high, value))


def is_large_accuracy_drop(was_correct: NDArray[np.bool_], is_correct: NDArray[np.bool_]) -> bool:
    """Return whether accuracy fell significantly, and by more than `LARGE_ACCURACY_DROP`."""
    losses, gains = int((was_correct & ~is_correct).sum()), int((is_correct & ~was_correct).sum())
    is_large = losses - gains > LARGE_ACCURACY_DROP * len(was_correct)
    return is_large and is_significantly_greater(losses, gains)


def is_significantly_greater(flips: int, opposite_flips: int) -> bool:
    """Return whether `flips` exceeds `opposite_flips` by McNemar's test."""
    return flips - opposite_flips > _Z_95 * sqrt(flips + opposite_flips)


def _compute_class_scores(name: str, hits: int, rows: int, predicted: int) -> ClassScores:
    # F1 increases monotonically with the Jaccard index, which is a binomial proportion.
    jaccard = compute_wilson_interval(hits, rows + predicted - hits)
    f1 = jaccard and Rate(*(2 * j / (1 + j) for j in (jaccard.value, jaccard.low, jaccard.high)))
    precision, recall = (compute_wilson_interval(hits, count) for count in (predicted, rows))
    return ClassScores(name=name, rows=rows, precision=precision, recall=recall, f1=f1)


def _compute_macro_f1(confusion: NDArray[np.intp]) -> Rate:
    """Return the macro-F1 with a Bayesian bootstrap interval.

    A prior of one error, spread over the classes, keeps the interval of a perfect score on few rows
    from having zero width.
    """
    labels = np.flatnonzero(confusion.sum(axis=1))
    rng = np.random.default_rng(0)
    hits, totals = np.zeros((2, _RESAMPLE_COUNT + 1, len(confusion)))  # row 0 is observed
    totals[1:] = rng.gamma(2 / len(labels), size=totals[1:].shape)
    for label in labels:
        columns = np.flatnonzero(confusion[label])
        counts = confusion[label, columns]
        draws = np.vstack([counts, rng.gamma(counts, size=(_RESAMPLE_COUNT, len(columns)))])
        hits[:, label] = draws[:, columns == label].sum(axis=1)
        totals[:, label] += draws.sum(axis=1)
        totals[:, columns] += draws
    value, *samples = (2 * hits[:, labels] / totals[:, labels]).mean(axis=1).tolist()
    low, high = np.quantile(samples, (0.025, 0.975)).tolist()
    return Rate(value, min(value, low), max(value, high))
