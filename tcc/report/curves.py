"""Plots of ROC and precision-recall curves."""

from collections.abc import Mapping
from typing import Protocol

from tcc.compiler.curves import Curve, Curves
from tcc.report.charts import Chart, Color, Series, create_percent_axis
from tcc.report.formatting import format_area

_COLORS: tuple[Color, ...] = ("blue", "orange", "green")


class HasCurves(Protocol):
    @property
    def curves(self) -> Curves | None: ...


def plot_curves(curves: Mapping[str, Curve], title: str) -> list[Chart]:
    """Plot the ROC and the precision-recall curves. Those after the first three are grey."""
    roc_series, precision_series = [], []
    for index, (name, curve) in enumerate(curves.items()):
        color = _COLORS[index] if index < len(_COLORS) else "grey"
        roc_name, precision_name = (
            "" if color == "grey" else f"{name} {format_area(area)}"
            for area in (curve.auroc, curve.average_precision)
        )
        roc_series.append(Series(roc_name, curve.roc_points, color))
        # A threshold's precision holds back to the previous recall, as in the average precision.
        points = curve.precision_recall_points
        steps = [*reversed(points), (0, points[0][1])]
        precision_series.append(Series(precision_name, steps, color, "steps"))
    roc_series.append(Series("chance", [(0, 0), (1, 1)], "grey", "reference"))
    false_rate, true_rate, recall, precision = (
        create_percent_axis(name, (0, 1))
        for name in ("false-positive rate", "true-positive rate", "recall", "precision")
    )
    return [
        Chart(f"{title}: ROC", false_rate, true_rate, roc_series),
        Chart(f"{title}: precision-recall", recall, precision, precision_series),
    ]


def plot_model_curves(scores_by_model: Mapping[str, HasCurves]) -> list[Chart]:
    """Plot each model's curves of attacks against benign rows, then the first one's per class."""
    models = {name: scores.curves for name, scores in scores_by_model.items() if scores.curves}
    attack_curves = {name: curves.attack for name, curves in models.items() if curves.attack}
    charts = plot_curves(attack_curves, "Attack against benign") if attack_curves else []
    class_curves = next((curves.classes for curves in models.values()), {})
    if len(class_curves) > (2 if attack_curves else 0):
        charts += plot_curves(class_curves, "Each class against the rest")
    return charts
