"""Scores a cascade on new labelled data, file by file, and diagnoses an increase in its error."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.compiler.cascade.calibration import Calibration, compute_reliability
from tcc.compiler.cascade.metrics import CascadeMetrics, apply_thresholds, create_exit_outputs
from tcc.compiler.cascade.record import CascadeRecord, RepeatOutcomes, compute_outcome
from tcc.compiler.curves import Curves, compute_curves
from tcc.compiler.data.duplicates import compute_irreducible_error, find_first_copies
from tcc.compiler.data.scoring import LabelledFiles, PerFileEvaluation
from tcc.compiler.metrics import Rate, compute_rate, compute_scores, select_scored_rows
from tcc.runtime.artifact.manifest import Manifest
from tcc.runtime.inference.classifier import Classifier
from tcc.runtime.inference.exit_rule import Floats, Integers
from tcc.runtime.inference.verdicts import Verdicts

Diagnosis = Literal["steady", "stale", "conflicts", "both"]

_DIAGNOSIS_TEXTS: dict[Diagnosis, str] = {
    "stale": "The model is stale for {}: one trained on that data could avoid most of the added "
    "errors. Build again on newer data, or fine-tune with `tcc build --labelled`.",
    "conflicts": "Labels conflict in {}: most of the added errors fall on identical events with "
    "different labels, so no retraining would remove them.",
    "both": "In {}, conflicting labels and a stale model each cause much of the added error.",
}


@frozen
class DetectionRates:
    """Detection rates, where non-benign classes are positive. With no benign class, F1 is macro."""

    error: Rate | None
    f1: Rate | None
    true_positive: Rate | None = None
    true_negative: Rate | None = None

    @property
    def rates(self) -> tuple[Rate | None, ...]:
        return self.error, self.f1, self.true_positive, self.true_negative


@frozen(kw_only=True)
class CascadeScores:
    outcome: CascadeMetrics
    accepted: DetectionRates | None  # None if every event is rejected
    without_exits: DetectionRates  # the last exit classifies every event
    ece: dict[str, tuple[float, float]]  # for each exit, before and after calibration
    floor: float  # the irreducible error
    diagnosis: Diagnosis
    repeats: RepeatOutcomes | None = None  # if some of the rows are identical to training rows
    curves: Curves | None = None  # at the exit that decides each event; only for all files together


def evaluate_cascade(
    classifier: Classifier,
    cascade: CascadeRecord,
    data: LabelledFiles,
    benign: int | None,
    verdicts: Mapping[str, Verdicts],
) -> PerFileEvaluation[CascadeScores]:
    """Score each file of `data`, and all of them together, with `benign` as the benign class.

    `verdicts` has each file's verdicts if the thresholds are tracked, and is empty otherwise.
    """
    cascade = evolve(cascade, goals=evolve(cascade.goals, benign=benign))
    outputs, irreducible_errors = {}, {}
    for name, examples in data.files.items():
        # Traffic has many duplicates, so only the distinct rows are run.
        rows, indices = np.unique(find_first_copies(examples.inputs), return_inverse=True)
        outputs[name] = np.array(classifier.predict_exits(examples.inputs[rows]))[:, :, indices]
        irreducible_errors[name] = compute_irreducible_error(examples.inputs, examples.labels)

    def score_files(
        names: Sequence[str], irreducible_error: float, *, has_curves: bool = False
    ) -> CascadeScores:
        return _score_outputs(
            classifier.manifest,
            cascade,
            np.concatenate([outputs[name] for name in names], axis=2),
            np.concatenate([data.files[name].labels for name in names]),
            np.concatenate([(data.repeats[name], data.copies[name]) for name in names], axis=1),
            irreducible_error,
            has_curves,
            Verdicts.join_batches([verdicts[name] for name in names]) if verdicts else None,
        )

    row_counts = list(map(len, data.files.values()))
    mean_error = float(np.average(list(irreducible_errors.values()), weights=row_counts))
    return PerFileEvaluation(
        files={name: score_files([name], error) for name, error in irreducible_errors.items()},
        total=score_files(list(data.files), mean_error, has_curves=True),
        unscored=data.unscored,
        warnings=data.warnings,
    )


def diagnose_error(
    error: Rate, irreducible: float, reference_error: Rate, reference_irreducible: float
) -> Diagnosis:
    """Classify a significant increase in error by the fraction of it that is irreducible."""
    if error.low <= reference_error.high:
        return "steady"
    fraction = (irreducible - reference_irreducible) / (error.value - reference_error.value)
    return "conflicts" if fraction > 2 / 3 else "stale" if fraction < 1 / 3 else "both"


def describe_diagnoses(evaluation: PerFileEvaluation[CascadeScores]) -> list[str]:
    lines, files, subsets = [], evaluation.files, evaluation.total.repeats
    for diagnosis, text in _DIAGNOSIS_TEXTS.items():
        if names := [name for name, scores in files.items() if scores.diagnosis == diagnosis]:
            lines.append(text.format(", ".join(names)))
    if subsets and (new_rate := subsets.unseen.error) and (all_rate := subsets.with_repeats.error):
        row_count = subsets.with_repeats.rows
        lines.append(
            f"{row_count - subsets.unseen.rows:,} of the {row_count:,} rows are identical to a "
            f"training row. The error of accepted events is {new_rate.value:.1%} on the others, "
            f"and {all_rate.value:.1%} on all."
        )
    return lines


def _score_outputs(
    manifest: Manifest,
    cascade: CascadeRecord,
    outputs: Floats,
    labels: Integers,
    masks: NDArray[np.bool_],
    irreducible_error: float,
    has_curves: bool,
    verdicts: Verdicts | None,
) -> CascadeScores:
    """Score a cascade on `outputs`, which stacks every exit's logits and probabilities.

    `masks` stacks the `is_repeat` and `is_excluded` arguments of `compute_outcome`.
    """
    thresholds, benign = manifest.get_threshold_array(), cascade.goals.benign
    classes, summary = manifest.classes, cascade.calibrated
    exit_outputs = create_exit_outputs(outputs[1], labels)
    if verdicts is not None:  # scores of 0 and 1 reproduce the decisions of tracked thresholds
        is_accepted = (np.arange(len(thresholds))[:, None] == verdicts.exit) & ~verdicts.rejected
        exit_outputs = evolve(exit_outputs, scores=is_accepted.astype(np.int32))
        thresholds = np.ones_like(thresholds)
    outcome, repeats = compute_outcome(exit_outputs, thresholds, cascade.costs, benign, *masks)
    exits, predicted, is_rejected = apply_thresholds(exit_outputs, thresholds)
    error = compute_rate(predicted != labels)
    reference_error = cascade.get_traffic_outcome().error_of_all
    assert error
    assert reference_error
    row_ids = np.arange(len(labels))[select_scored_rows(masks[1])]
    accepted_rows = row_ids[~is_rejected[row_ids]]

    def compute_rates(predictions: Integers, rows: NDArray[np.intp]) -> DetectionRates:
        expected, actual = labels[rows], predictions[rows]
        error = compute_rate(expected != actual)
        if benign is None:
            return DetectionRates(error, compute_scores(expected, actual, classes).macro_f1)
        binary_scores = compute_scores(expected != benign, actual != benign, ("benign", "attack"))
        negative, positive = binary_scores.classes
        return DetectionRates(error, positive.f1, positive.recall, negative.recall)

    def compute_ece(probabilities: Floats) -> float:
        return compute_reliability(probabilities, labels[row_ids], summary.settings.bins).ece

    curves = None
    if has_curves:
        probabilities = outputs[1, exits[row_ids], row_ids]
        curves = compute_curves(labels[row_ids], probabilities, classes, benign)
    return CascadeScores(
        outcome=outcome,
        accepted=compute_rates(predicted, accepted_rows) if len(accepted_rows) else None,
        without_exits=compute_rates(exit_outputs.predicted[-1], row_ids),
        ece={
            name: (compute_ece(Calibration().compute_probabilities(logits)), compute_ece(scores))
            for name, logits, scores in zip(manifest.exits, *outputs[:, :, row_ids], strict=True)
        },
        floor=irreducible_error,
        diagnosis=diagnose_error(error, irreducible_error, reference_error, summary.floor),
        repeats=repeats,
        curves=curves,
    )
