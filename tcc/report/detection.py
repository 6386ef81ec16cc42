"""Formats an evaluation's rejections and alert forecast, for both the terminal and the report."""

from collections.abc import Callable, Iterator
from math import floor, log10

from tcc.compiler.evaluation.alerts import AlertForecast, Estimate
from tcc.compiler.evaluation.new_data import UnknownEvaluation
from tcc.report.formatting import format_area, format_interval
from tcc.report.tables import TextTable

MAX_LISTED_LABELS = 20


def tabulate_rejections(scores: UnknownEvaluation) -> TextTable:
    rows = [
        ("known labels", f"{scores.known_rows:,}", format_interval(scores.known_rejected)),
        ("unknown labels", f"{scores.unknown_rows:,}", format_interval(scores.unknown_rejected)),
    ]
    labels = sorted(scores.labels, key=lambda label: -label.rows)[:MAX_LISTED_LABELS]
    rows += [
        (f"- {item.name}", f"{item.rows:,}", format_interval(item.rejected)) for item in labels
    ]
    return TextTable(("", "rows", "rejected as unknown"), rows)


def describe_rejections(scores: UnknownEvaluation) -> str:
    if scores.auroc is None:
        return f"An AUROC requires rows with {'unknown' if scores.known_rows else 'known'} labels."
    return f"The AUROC of unknown against known rows is {format_area(scores.auroc)}."


def tabulate_alerts(forecast: AlertForecast) -> TextTable:
    estimates: dict[str, tuple[Estimate | None, Callable[[float], str]]] = {
        "false alarm rate": (forecast.false_alarm_rate, _format_percent),
        "detection rate": (forecast.detection_rate, _format_percent),
        "precision": (forecast.precision, _format_percent),
        "false alerts per day": (forecast.false_alerts_per_day, _format_number),
        "true alerts per day": (forecast.true_alerts_per_day, _format_number),
    }
    rows = [
        (
            name,
            "unknown" if estimate.value is None else format_value(estimate.value),
            f"{format_value(estimate.low)} to {format_value(estimate.high)}",
        )
        for name, (estimate, format_value) in estimates.items()
        if estimate
    ]
    title = f"at {_format_percent(forecast.prevalence)} attacks"
    if forecast.events_per_day:
        title += f" in {_format_number(forecast.events_per_day)} events a day"
    return TextTable((title, "estimate", "95% interval"), rows)


def describe_alerts(forecast: AlertForecast) -> Iterator[str]:
    yield (
        f"Alerts were raised on {forecast.false_alerts:,} of {forecast.benign_rows:,} benign rows, "
        f"and on {forecast.true_alerts:,} of {forecast.attack_rows:,} attacks. The forecast holds "
        "only for traffic that resembles these rows."
    )
    if not forecast.false_alerts:
        yield (
            "No false alert was observed, which gives only a bound: the false alarm rate may be "
            f"as high as {_format_percent(forecast.false_alarm_rate.high)}. More distinct benign "
            "rows would narrow it."
        )


def _format_number(value: float) -> str:
    """Format a non-negative `value` with three significant digits and no exponent."""
    decimals = 2 - floor(log10(value)) if value else 0
    text = f"{round(value, decimals):,.{max(decimals, 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _format_percent(fraction: float) -> str:
    return ">99.9%" if 0.9995 <= fraction < 1 else f"{_format_number(100 * fraction)}%"
