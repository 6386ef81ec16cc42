"""Plots of accuracy intervals, confusion matrices and training curves."""

from collections import defaultdict
from collections.abc import Iterable
from math import ceil, isfinite, sqrt

from attrs import frozen

from tcc.compiler.metrics import Rate, Scores, iterate_cells
from tcc.compiler.training.config import TrainingRun
from tcc.report import charts
from tcc.report.charts import Chart, ChartAxis, Point, Series

SHADE_COUNT = 5
MAX_LISTED_ERRORS = 8


def create_interval_axis(rates: Iterable[Rate]) -> ChartAxis:
    return charts.create_percent_axis("", (end for rate in rates for end in (rate.low, rate.high)))


@frozen
class ConfusionPlot:
    scores: Scores

    @property
    def axis(self) -> ChartAxis:
        return charts.create_integer_axis("", len(self.scores.classes) - 1)

    def compute_shade(self, row: int, count: int) -> int:
        """Return ceil(`SHADE_COUNT` * sqrt(`count` / row total)), so small counts stay visible."""
        return count and ceil(SHADE_COUNT * sqrt(count / self.scores.classes[row].rows))

    def format_cell_paths(self) -> dict[tuple[bool, int], str]:
        """Return the SVG path of the matrix cells for each (is_diagonal, shade) key."""
        paths = defaultdict[tuple[bool, int], str](str)
        for row, column, count in iterate_cells(self.scores.confusion):
            paths[row == column, self.compute_shade(row, count)] += f"M{column} {row}h1v1h-1z"
        return paths

    def list_top_errors(self) -> list[tuple[int, int, int]]:
        """Return the largest off-diagonal cells as (true class, predicted class, row count)."""
        errors = (cell for cell in iterate_cells(self.scores.confusion) if cell[0] != cell[1])
        return sorted(errors, key=lambda cell: -cell[2])[:MAX_LISTED_ERRORS]


def plot_training(training: TrainingRun) -> list[Chart]:
    def get_curve(field: str) -> list[Point]:
        points = ((epoch.number, getattr(epoch, field)) for epoch in training.history)
        return [point for point in points if isfinite(point[1])]

    def mark_kept_epoch(curve: list[Point]) -> Series:
        points = [point for point in curve if point[0] == training.kept_epoch]
        return Series("weights kept", points, "green", "ring")

    last_epoch = max((epoch.number for epoch in training.history), default=0)
    epoch_axis = charts.create_integer_axis("epoch", last_epoch)
    loss, validation_loss, accuracy = map(get_curve, ("loss", "validation_loss", "accuracy"))
    loss_axis = charts.create_axis("loss", [0, *(y for _, y in loss + validation_loss)])
    losses = [Series("validation", validation_loss), Series("training", loss, "orange")]
    accuracy_axis = charts.create_percent_axis("accuracy", (y for _, y in accuracy))
    accuracies = [Series("validation", accuracy), mark_kept_epoch(accuracy)]
    return [
        Chart("Loss", epoch_axis, loss_axis, [*losses, mark_kept_epoch(validation_loss)]),
        Chart("Accuracy", epoch_axis, accuracy_axis, accuracies),
    ]
