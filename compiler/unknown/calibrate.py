"""Fits, calibrates and scores a detector, on the features of the deployed device tier."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tcc.compiler.curves import compute_curve
from tcc.compiler.data.dataset import SplitDataset, concatenate_examples
from tcc.compiler.data.duplicates import find_first_copies
from tcc.compiler.metrics import compute_rate, select_scored_rows
from tcc.compiler.unknown import fit
from tcc.compiler.unknown.features import FeatureSource
from tcc.compiler.unknown.plan import DetectorPlan
from tcc.compiler.unknown.record import RejectionScores, UnknownSummary
from tcc.runtime.inference.predictor import MAX_BATCH_EVENTS
from tcc.runtime.inference.tier_model import (
    TierModel,
    create_unreachable_thresholds,
    iterate_slices,
)
from tcc.runtime.inference.unknown import Detector, Distances, Int8Rows
from tcc.runtime.inputs.representation import Inputs

_MAX_FITTED_ROWS, _MAX_FITTED_VALUES = 100_000, 1 << 25


def calibrate_detector(
    plan: DetectorPlan,
    source: FeatureSource,
    model: TierModel,
    exit_count: int,
    data: SplitDataset,
    false_reject_rate: float,
) -> tuple[Detector, UnknownSummary]:
    """Return the detector for `model`, whose outputs include the features, and its scores.

    Prototypes are grouped by predicted class, or else misclassified rows would set the threshold.
    Test rows and held-out classes affect only the scores.
    """
    thresholds = create_unreachable_thresholds(exit_count, len(data.classes))

    def run_model(inputs: Inputs) -> Iterator[tuple[Int8Rows, NDArray[np.intp]]]:
        for rows in iterate_slices(len(inputs), MAX_BATCH_EVENTS):
            outputs = model.run(inputs[rows], thresholds)
            assert outputs.features is not None
            yield outputs.features, outputs.get_prototype_groups()

    def compute_distances(inputs: Inputs) -> Distances:
        return np.concatenate([detector.compute_distances(*batch) for batch in run_model(inputs)])

    max_row_count = min(_MAX_FITTED_ROWS, _MAX_FITTED_VALUES // plan.feature_count)
    training = data.train.select_rows(fit.sample_training_rows(data.train.labels, max_row_count))
    features, groups = map(np.concatenate, zip(*run_model(training.inputs), strict=True))
    labels = training.labels % plan.group_count
    # A class that is never predicted takes its prototypes from the rows with its label.
    indices = np.flatnonzero(~np.isin(labels, groups))
    features, groups = np.r_[features, features[indices]], np.r_[groups, labels[indices]]
    detector = fit.fit_detector(plan, source, data.features.columns, features, groups)
    validation = _select_events(data, data.validation.inputs, _find_validation_repeats(data))
    threshold = fit.calibrate_threshold(compute_distances(validation), false_reject_rate)
    detector = evolve(detector, threshold=threshold)

    rows, is_repeat = data.get_scored_rows()
    known_distances = compute_distances(_select_events(data, rows.inputs, is_repeat))
    score_rows = partial(_score_rejections, threshold)
    summary = UnknownSummary(
        feature_count=plan.feature_count,
        code_width=plan.code_width,
        prototype_count=len(detector.prototypes),
        calibration_rows=len(validation),
        known=score_rows("test" if data.has_usable_test() else "validation", known_distances),
    )
    if data.held_out:
        distances, labels = compute_distances(data.held_out.inputs), data.held_out.labels
        names = enumerate(data.held_out_classes)
        is_unknown = np.repeat([False, True], [len(known_distances), len(distances)])
        curve = compute_curve(is_unknown, np.concatenate([known_distances, distances]))
        summary = evolve(
            summary,
            held_out=score_rows("held out", distances),
            held_out_classes=tuple(score_rows(name, distances[labels == i]) for i, name in names),
            auroc=curve.auroc if curve else None,
        )
    return detector, evolve(summary, findings=tuple(_list_findings(summary, false_reject_rate)))


def _select_events(
    data: SplitDataset, inputs: Inputs, is_repeat: NDArray[np.bool_] | None
) -> Inputs:
    """Return the `inputs` that a rate is measured on: repeats count only as independent events."""
    return inputs if data.has_independent_repeats else inputs[select_scored_rows(is_repeat)]


def _find_validation_repeats(data: SplitDataset) -> NDArray[np.bool_]:
    """Return which validation rows repeat a training row, and so would lower the threshold."""
    if data.validation_repeats is not None:
        return data.validation_repeats
    first_copies = find_first_copies(concatenate_examples([data.train, data.validation]).inputs)
    return first_copies[len(data.train) :] < len(data.train)


def _score_rejections(threshold: int, name: str, distances: Distances) -> RejectionScores:
    rate = compute_rate(distances > threshold)
    assert rate
    return RejectionScores(name=name, rows=len(distances), rejected=rate)


def _list_findings(summary: UnknownSummary, false_reject_rate: float) -> Iterator[str]:
    setting, known = f"`false_reject_rate` = {100 * false_reject_rate:g}%", summary.known
    row_count = summary.calibration_rows
    if row_count < (required_count := fit.count_required_rows(false_reject_rate)):
        yield (
            f"Too few rows: {setting} requires {required_count:,} validation rows, got "
            f"{row_count:,}. Expect {1 / (row_count + 1):.1%} of known events to be rejected."
        )
    elif known.rejected.low > false_reject_rate:
        yield (
            f"{known.rejected.value:.1%} of known {known.name} rows are rejected, above {setting}: "
            f"the {row_count:,} validation rows are too few, or do not represent them."
        )
