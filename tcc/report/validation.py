"""Renders the report of `tcc validate --report`, with the metrics of each run."""

from tcc.compiler.evaluation.runs import Validation
from tcc.report.charts import Chart, Color, Series, create_category_axis, create_percent_axis
from tcc.report.metrics import format_metric, format_metric_title, tabulate_runs, tabulate_spreads
from tcc.report.page import render_page

_PLOTTED_METRICS: dict[str, Color] = {"accuracy": "blue", "baseline_accuracy": "orange"}


def render_validation(validation: Validation) -> str:
    return render_page(
        "validation.html",
        validation=validation,
        run_table=tabulate_runs(validation),
        spread_table=tabulate_spreads(validation),
        chart=_plot_runs(validation) if "accuracy" in validation.summary else None,
    )


def _plot_runs(validation: Validation) -> Chart:
    series, runs = [], validation.runs
    for key, color in _PLOTTED_METRICS.items():
        points = [(x, run.metrics[key]) for x, run in enumerate(runs) if key in run.metrics]
        tooltips = [f"{runs[x].name}: {format_metric(key, y)}" for x, y in points]
        series.append(Series(format_metric_title(key), points, color, "dots", tooltips=tooltips))
    x_axis = create_category_axis("run", [run.name for run in runs])
    y_axis = create_percent_axis("accuracy", (y for line in series for _, y in line.points))
    return Chart("Accuracy by run", x_axis, y_axis, series)
