"""Formats named metrics, and those of repeated runs, for both the terminal and the reports."""

from collections.abc import Callable

from tcc.compiler.evaluation.runs import Validation
from tcc.report.formatting import (
    format_area,
    format_energy,
    format_points,
    format_size,
    format_time,
)
from tcc.report.tables import TextTable

_format_rate, _format_count = "{:.2%}".format, "{:,.0f}".format
_METRICS: dict[str, tuple[str, Callable[[float], str]]] = {
    "accuracy": ("accuracy", _format_rate),
    "accuracy_of_all": ("accuracy with rejected events", _format_rate),
    "accuracy_with_repeats": ("accuracy with repeats", _format_rate),
    "macro_f1": ("macro-F1", _format_rate),
    "last_exit_macro_f1": ("last exit's macro-F1", _format_rate),
    "attack_auroc": ("attack AUROC", format_area),
    "validation_accuracy": ("validation accuracy", _format_rate),
    "baseline_accuracy": ("boosting's accuracy", _format_rate),
    "baseline_accuracy_with_repeats": ("boosting's, with repeats", _format_rate),
    "baseline_macro_f1": ("boosting's macro-F1", _format_rate),
    "accuracy_gain": ("points above boosting", format_points),
    "rejected": ("rejected", _format_rate),
    "offloaded": ("offloaded", _format_rate),
    "false_alarms": ("false alarms", _format_rate),
    "detected": ("attacks detected", _format_rate),
    "known_rejected": ("known rejected", _format_rate),
    "unknown_rejected": ("unknown rejected", _format_rate),
    "unknown_auroc": ("unknown AUROC", format_area),
    "params": ("parameters", _format_count),
    "macs": ("MACs", _format_count),
    "cycles": ("worst-case cycles", _format_count),
    "latency_seconds": ("worst-case latency", format_time),
    "flash_bytes": ("flash", format_size),
    "ram_bytes": ("RAM", format_size),
    "estimated_seconds": ("estimated latency", format_time),
    "weight_bytes": ("weights", format_size),
    "mean_seconds": ("mean latency", format_time),
    "mean_joules": ("mean device energy", format_energy),
}
_RUN_COLUMNS = "accuracy", "macro_f1", "baseline_accuracy", "unknown_auroc", "cycles"


def format_metric_title(key: str) -> str:
    """Return the title of `key`, which is a metric's name, or `NAME:PATH` for one on other data."""
    name, _, path = key.partition(":")
    return _METRICS[name][0] + (f" on {path}" if path else "")


def format_metric(key: str, value: float | None) -> str:
    return "-" if value is None else _METRICS[key.partition(":")[0]][1](value)


def tabulate_runs(validation: Validation) -> TextTable:
    keys = [key for key in _RUN_COLUMNS if key in validation.summary]
    rows = [
        (run.name, f"{run.rows:,}", *(format_metric(key, run.metrics.get(key)) for key in keys))
        for run in validation.runs
    ]
    return TextTable(("run", "rows", *map(format_metric_title, keys)), rows)


def tabulate_spreads(validation: Validation) -> TextTable:
    rows = []
    for key, spread in validation.summary.items():
        values = spread.mean, spread.standard_deviation, spread.minimum, spread.maximum
        mean, deviation, *limits = (format_metric(key, value) for value in values)
        rows.append((format_metric_title(key), mean, deviation.removeprefix("+"), *limits))
    return TextTable(("over all runs", "mean", "std. dev.", "lowest", "highest"), rows)
