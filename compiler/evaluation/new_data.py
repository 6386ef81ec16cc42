"""Evaluates a build on new labelled data: its scores, its rejections and its alerts."""

from typing import Any

import numpy as np
from attrs import asdict, frozen
from numpy.typing import NDArray

from tcc.compiler.cascade.evaluation import evaluate_cascade
from tcc.compiler.cascade.metrics import find_alerts
from tcc.compiler.cascade.record import CascadeRecord
from tcc.compiler.curves import Curve, compute_curve
from tcc.compiler.data.duplicates import find_first_copies
from tcc.compiler.data.scoring import LabelledFiles, PerFileEvaluation, score_files
from tcc.compiler.evaluation.alerts import AlertForecast, forecast_alerts
from tcc.compiler.evaluation.verdicts import classify_labelled_files
from tcc.compiler.metrics import Rate, compute_rate, select_scored_rows
from tcc.compiler.unknown.record import RejectionScores
from tcc.runtime.inference.classifier import Classifier
from tcc.runtime.inference.predictor import reject_unknown_events
from tcc.runtime.inference.verdicts import Verdicts


@frozen(kw_only=True)
class UnknownEvaluation:
    """The results of the `unknown` rule. A row is unknown if its label is none of the classes."""

    known_rows: int
    unknown_rows: int
    known_rejected: Rate | None
    unknown_rejected: Rate | None
    labels: tuple[RejectionScores, ...]
    auroc: float | None
    curve: Curve | None  # of `unknown_score`, with the unknown rows as positives


@frozen(kw_only=True)
class BuildEvaluation(PerFileEvaluation[Any]):
    """The scores of each file, whose `total` is None if no row has one of the build's classes."""

    unknown: UnknownEvaluation | None = None  # if the build has an `unknown` rule
    alerts: AlertForecast | None = None  # if a prevalence is given

    def get_unused_counts(self) -> dict[str, int]:
        """Return the entries of `unscored` that `unknown` does not cover either."""
        labels = {label.name for label in self.unknown.labels} if self.unknown else set()
        return {name: count for name, count in self.unscored.items() if name not in labels}


@frozen
class TrafficRates:
    prevalence: float
    events_per_day: float | None


def evaluate_build(
    classifier: Classifier,
    cascade: CascadeRecord | None,
    data: LabelledFiles,
    benign: int | None,
    traffic: TrafficRates | None,
) -> BuildEvaluation:
    scores: PerFileEvaluation[Any]
    if not data.files:
        scores = PerFileEvaluation(
            files={}, total=None, unscored=data.unscored, warnings=data.warnings
        )
    elif cascade:
        verdicts = classify_labelled_files(classifier, data).files if data.stream else {}
        scores = evaluate_cascade(classifier, cascade, data, benign, verdicts)
    else:
        classes = classifier.manifest.classes
        scores = score_files(classifier.predict_probabilities, classes, data, benign)
    return BuildEvaluation(
        **asdict(scores, recurse=False),
        unknown=_score_rejections(classifier, data) if classifier.manifest.unknown else None,
        alerts=_forecast_build_alerts(classifier, data, benign, traffic) if traffic else None,
    )


def _score_rejections(classifier: Classifier, data: LabelledFiles) -> UnknownEvaluation:
    def compute_unknown_scores(inputs: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray(classifier.compute_unknown_scores(inputs))

    empty = np.zeros(0)
    known = compute_unknown_scores(data.select_new_rows().inputs) if data.files else empty
    by_label = {label: compute_unknown_scores(inputs) for label, inputs in data.unknown.items()}
    unknown = np.concatenate([empty, *by_label.values()])
    scores = np.concatenate([known, unknown])
    curve = compute_curve(np.arange(len(scores)) >= len(known), scores)
    return UnknownEvaluation(
        known_rows=len(known),
        unknown_rows=len(unknown),
        known_rejected=compute_rate(known > 1),
        unknown_rejected=compute_rate(unknown > 1),
        labels=tuple(
            RejectionScores(name=name, rows=len(values), rejected=rate)
            for name, values in by_label.items()
            if (rate := compute_rate(values > 1))
        ),
        auroc=curve.auroc if curve else None,
        curve=curve,
    )


def _forecast_build_alerts(
    classifier: Classifier, data: LabelledFiles, benign: int | None, traffic: TrafficRates
) -> AlertForecast:
    """Forecast the alerts of a build. Those of a one-class build are its rejections."""
    manifest, chunks = classifier.manifest, list(data.unknown.values())
    is_attack = np.ones(sum(map(len, chunks)), bool)
    labelled_verdicts = classify_labelled_files(classifier, data)
    parts = list(labelled_verdicts.unknown.values())
    if data.files:
        rows = data.select_new_rows()
        new_rows = select_scored_rows(np.concatenate(list(data.copies.values())))
        file_verdicts = Verdicts.join_batches(list(labelled_verdicts.files.values()))
        parts.append(file_verdicts.select_rows(new_rows))
        chunks, is_attack = [*chunks, rows.inputs], np.r_[is_attack, rows.labels != benign]
    inputs: NDArray[Any] = np.concatenate(chunks)
    verdicts = reject_unknown_events(manifest, Verdicts.join_batches(parts))
    is_alert = verdicts.rejected
    if len(manifest.classes) > 1:
        is_alert = find_alerts(verdicts.predicted, verdicts.rejected, benign)
    row_ids = find_first_copies(inputs)
    return forecast_alerts(is_attack, is_alert, row_ids, traffic.prevalence, traffic.events_per_day)
