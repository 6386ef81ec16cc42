"""Renders the report of `tcc eval --report`, with a build's scores on each file of new data."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from tcc.compiler.cascade.evaluation import CascadeScores, describe_diagnoses
from tcc.compiler.data.scoring import PerFileEvaluation, describe_unscored
from tcc.compiler.evaluation.new_data import BuildEvaluation
from tcc.compiler.metrics import Rate, Scores
from tcc.pipeline.manifest import BuildManifest, CascadeView
from tcc.report import detection, tables
from tcc.report.build import compute_accuracies, create_outcome_gauges
from tcc.report.charts import Chart, Color, Series, create_category_axis, create_percent_axis
from tcc.report.page import render_page

FileResult = TypeVar("FileResult")
_COLORS: tuple[Color, ...] = ("blue", "orange", "green")


def render_evaluation(manifest: BuildManifest, evaluation: BuildEvaluation) -> str:
    context: dict[str, Any]
    if not evaluation.total or len(manifest.classes) < 2:
        context = {"accuracies": {}, "warnings": []}
    elif manifest.is_cascade:
        context = _create_cascade_context(cast(CascadeView, manifest), evaluation)
    else:
        context = _create_firmware_context(manifest, evaluation)
    context["warnings"] += [
        *evaluation.warnings,
        *describe_unscored(evaluation.get_unused_counts()),
    ]
    return render_page(
        "evaluation.html", build=manifest, evaluation=evaluation, detection=detection, **context
    )


def _create_firmware_context(
    manifest: BuildManifest, evaluation: PerFileEvaluation[Scores]
) -> dict[str, Any]:
    accuracy, warnings = evaluation.total.accuracy, []
    reference = manifest.learned.metrics.int8.accuracy if manifest.learned else None
    if reference and accuracy.high < reference.low:
        warnings.append("It is clearly less accurate on this data than when it was built.")
    metrics = {"accuracy": lambda scores: scores.accuracy}
    return {
        "accuracies": {"this data": accuracy} | ({"when built": reference} if reference else {}),
        "warnings": warnings,
        "drift_charts": [_plot_by_file("accuracy", evaluation.files, metrics, reference)],
    }


def _create_cascade_context(
    manifest: CascadeView, evaluation: PerFileEvaluation[CascadeScores]
) -> dict[str, Any]:
    def plot_detection_rate(title: str, field: str) -> Chart:
        metrics = {
            "accepted events": lambda result: getattr(result.accepted, field, None),
            "no exits": lambda result: getattr(result.without_exits, field),
        }
        return _plot_by_file(title, files, metrics)

    files, total = evaluation.files, evaluation.total
    reference_error = manifest.get_traffic_outcome().error
    errors = {
        "accepted events": lambda result: result.outcome.error,
        "no exits": lambda result: result.without_exits.error,
        "floor": lambda result: Rate(result.floor, result.floor, result.floor),
    }
    fractions = {
        "offloaded": lambda result: result.outcome.offloaded,
        "rejected": lambda result: result.outcome.rejected,
    }
    charts = [
        _plot_by_file("error", files, errors, reference_error),
        _plot_by_file("fraction of events", files, fractions),
        plot_detection_rate("F1", "f1"),
    ]
    if manifest.goals.benign is not None:
        charts.append(plot_detection_rate("true-positive rate", "true_positive"))
        charts.append(plot_detection_rate("true-negative rate", "true_negative"))
        alerts = {
            "false alarms": lambda result: result.outcome.false_alarms,
            "attacks detected": lambda result: result.outcome.detected,
        }
        charts.append(_plot_by_file("alert rate", files, alerts))
    other_errors = {"no exits": total.without_exits.error, "when built": reference_error}
    return {
        "accuracies": compute_accuracies(total.outcome, other_errors),
        "gauges": list(create_outcome_gauges(manifest, total.outcome, total.repeats)),
        "warnings": describe_diagnoses(evaluation),
        "drift_charts": charts,
        "tables": tables,
    }


def _plot_by_file(
    title: str,
    file_scores: Mapping[str, FileResult],
    metrics: Mapping[str, Callable[[FileResult], Rate | None]],
    reference: Rate | None = None,
) -> Chart:
    """Plot each of `metrics` per file, and the build-time `reference` as a horizontal line."""
    series, file_names = [], list(file_scores)
    for (name, get_rate), color in zip(metrics.items(), _COLORS, strict=False):
        rates = {x: rate for x, rate in enumerate(map(get_rate, file_scores.values())) if rate}
        band = [(x, rate.high) for x, rate in rates.items()]
        band += [(x, rate.low) for x, rate in reversed(rates.items())]
        tooltips = [f"{file_names[x]}: {rate.value:.1%}" for x, rate in rates.items()]
        points = [(x, rate.value) for x, rate in rates.items()]
        series.append(Series(name, points, color, band=band, tooltips=tooltips))
    if reference:
        endpoints = [(x, reference.value) for x in (-0.5, len(file_scores) - 0.5)]
        series.append(Series("when built", endpoints, "grey", "reference"))
    stems = [re.sub(r"(\.[A-Za-z]\w*)+$", "", name) for name in file_names]
    x_axis = create_category_axis("file", stems if len(set(stems)) == len(stems) else file_names)
    y_values = (y for line in series for _, y in (*line.points, *line.band))
    y_axis = create_percent_axis(title, y_values)
    return Chart(f"{title[0].upper()}{title[1:]} by file", x_axis, y_axis, series)
