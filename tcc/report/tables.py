"""Formats a cascade's metrics as text tables, for both the terminal and the reports."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tcc.compiler.cascade import cost_model
from tcc.compiler.cascade.calibration import Calibration
from tcc.compiler.cascade.metrics import CascadeMetrics, compute_mean_cost
from tcc.compiler.cascade.record import FineTuningResult
from tcc.compiler.metrics import Rate
from tcc.dsl.units import Dimension, format_quantity
from tcc.pipeline.manifest import CascadeView
from tcc.report.formatting import (
    format_energy,
    format_interval,
    format_rate,
    format_size,
    format_time,
)
from tcc.runtime.artifact.manifest import Tier

if TYPE_CHECKING:  # these import Polars, which the build of a .tflite file avoids
    from tcc.compiler.cascade.evaluation import CascadeScores
    from tcc.compiler.data.scoring import PerFileEvaluation

EVALUATION_LEGEND = (
    "Among all events, a rejected one counts as its predicted class. The columns from `no exits` "
    "to TNR are for the last exit classifying every event. The floor is the irreducible error from "
    "identical events with different labels. With a benign class, F1, TPR and TNR treat all other "
    "classes as one. An alert is an accepted verdict of any class but the benign one."
)
_OUTCOME_TITLES = {
    "error": "error of accepted events",
    "error_of_all": "error of all events",
    "rejected": "rejected",
    "offloaded": "offloaded",
    "false_alarms": "false alarms",
    "detected": "attacks detected",
    "sent": "mean bytes sent",
    "latency": "mean latency",
    "energy": "device energy",
}
_POINT_RATES = ("error", "rejected", "offloaded", "false_alarms")


class TextTable(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def tabulate_outcome(manifest: CascadeView) -> TextTable:
    """Tabulate the selected point's metrics on test and validation rows, with their limits."""

    def format_costs(offloaded: float, seconds: float, joules: float) -> dict[str, str]:
        cells = {"latency": format_time(seconds), "energy": format_energy(joules)}
        if boundary := manifest.tiers[0].sends:
            message_bytes = boundary.size_bytes + cost_model.ENVELOPE_BYTES
            cells["sent"] = f"{offloaded * message_bytes:,.1f} B"
        return cells

    def format_column(
        outcome: CascadeMetrics, format_cell: Callable[[Rate | None], str] = format_interval
    ) -> dict[str, str]:
        cells = {name: format_cell(getattr(outcome, name)) for name in ("error", "error_of_all")}
        for name in ("rejected", "offloaded", "false_alarms", "detected"):
            if rate := getattr(outcome, name):
                cells[name] = format_cell(rate)
        offloaded = outcome.offloaded.value if outcome.offloaded else 0.0
        return cells | format_costs(offloaded, outcome.seconds, outcome.joules)

    point = manifest.front[manifest.point]
    validation_cells = {name: f"{getattr(point, name):.1%}" for name in _POINT_RATES}
    validation_cells |= format_costs(point.offloaded, point.latency, point.energy)
    validation_header = f"{manifest.calibrated.choosing_rows:,} choosing"
    if repeats := manifest.repeats:  # test rows that repeat training rows get a separate column
        columns = {f"{repeats.unseen.rows:,} unseen rows": format_column(repeats.unseen)}
        columns["with repeats"] = format_column(repeats.with_repeats, format_rate)
        columns[validation_header] = validation_cells
    else:
        columns = {f"{manifest.outcome.rows:,} other rows": format_column(manifest.outcome)}
        columns[f"{validation_header} rows"] = validation_cells
    columns["limit"] = {
        name: format_quantity(limit, Dimension.TIME if name == "latency" else Dimension.RATIO)
        for name, limit in manifest.goals.limits.items()
    }
    rows = [
        (title, *(column.get(name, "") for column in columns.values()))
        for name, title in _OUTCOME_TITLES.items()
        if name in format_column(manifest.get_traffic_outcome())
    ]
    return TextTable(("", *columns), rows)


def tabulate_exits(manifest: CascadeView) -> TextTable:
    tiers = [tier.name for tier in manifest.tiers for _ in tier.exits]
    exit_costs = cost_model.compute_exit_costs(manifest.costs)
    columns = manifest.calibrated.exits, tiers, manifest.outcome.ended, exit_costs
    rows = [
        (
            record.name,
            tier,
            f"{event_count / manifest.outcome.rows:.1%}",
            format_rate(record.alone.accuracy),
            f"{record.before.ece:.3f}",
            "-" if record.calibration == Calibration() else f"{record.after.ece:.3f}",
            format_time(cost.seconds),
            format_energy(cost.joules),
        )
        for record, tier, event_count, cost in zip(*columns, strict=True)
    ]
    headers = "exit", "tier", "events", "alone", "ECE", "calibrated", "wait", "energy"
    return TextTable(headers, rows)


def tabulate_tiers(manifest: CascadeView) -> TextTable:
    columns = manifest.tiers, manifest.costs.legs, manifest.origin.precisions, manifest.origin.macs
    rows = [
        (tier.model, cost.target, precision, f"{macs:,}", cost.basis, describe_boundary(tier))
        for tier, cost, precision, macs in zip(*columns, strict=True)
    ]
    return TextTable(("graph", "runs on", "layers", "MACs", "times", "sends"), rows)


def describe_boundary(tier: Tier) -> str:
    return f"{format_size(tier.sends.size_bytes)} of {tier.sends.dtype}" if tier.sends else "-"


def describe_input_size(manifest: CascadeView) -> str:
    value_count = manifest.origin.input_bytes
    return f"The raw input is {value_count:,} values: {format_size(value_count)} at a byte each."


def tabulate_deployments(manifest: CascadeView) -> TextTable:
    """Compare the cascade's device energy and latency with running the network on the device."""
    costs, outcome = manifest.costs, manifest.outcome
    baseline_joules = costs.power_watts * costs.seconds_without_exits
    local_costs = cost_model.compute_local_exit_costs(costs)
    deployments = {
        "no exits, all on the device": (baseline_joules, costs.seconds_without_exits),
        "exits, all on the device": compute_mean_cost(outcome.ended, local_costs),
        "this cascade": (outcome.joules, outcome.seconds),
    }
    rows = []
    for name, (joules, seconds) in deployments.items():
        fraction = joules / (baseline_joules or 1)
        rows.append((name, format_energy(joules), f"{fraction:.1%}", format_time(seconds)))
    return TextTable(("per event", "device energy", "share", "wait"), rows)


def tabulate_fine_tuning(tuning: FineTuningResult) -> TextTable:
    errors = {"labelled events": tuning.on_labelled, "validation rows": tuning.on_original}
    rows = [(name, *map(format_interval, rates)) for name, rates in errors.items()]
    return TextTable(("error on held-out", "before fine-tuning", "after"), rows)


def tabulate_front(manifest: CascadeView) -> TextTable:
    rows = [
        (
            f"{index} (in use)" if index == manifest.point else str(index),
            format_energy(point.energy),
            format_time(point.latency),
            *(f"{rate:.2%}" for rate in (point.error, point.offloaded, point.rejected)),
            "-" if manifest.goals.benign is None else f"{point.false_alarms:.2%}",
        )
        for index, point in enumerate(manifest.front)
    ]
    headers = "point", "energy", "latency", "error", "offloaded", "rejected", "false alarms"
    return TextTable(headers, rows)


def tabulate_evaluation(evaluation: "PerFileEvaluation[CascadeScores]") -> Iterator[TextTable]:
    """Yield per-file tables for accepted events, for all events and, if any, for alerts."""
    accepted_rows, all_rows, alert_rows = [], [], []
    for name, result in evaluation.get_table_rows().items():
        outcome = result.outcome
        rates = result.accepted.rates if result.accepted else (None,) * 4
        rates += outcome.offloaded, outcome.rejected
        accepted_rows.append((name, *map(format_rate, rates)))
        cells = map(format_rate, (outcome.error_of_all, *result.without_exits.rates))
        all_rows.append((name, *cells, f"{result.floor:.1%}", result.diagnosis))
        if outcome.false_alarms or outcome.detected:
            alert_rows.append((name, *map(format_rate, (outcome.false_alarms, outcome.detected))))
    rate_headers = "F1", "TPR", "TNR"
    yield TextTable(("accepted", "error", *rate_headers, "offloaded", "rejected"), accepted_rows)
    yield TextTable(("all events", "error", "no exits", *rate_headers, "floor", "state"), all_rows)
    if alert_rows:
        yield TextTable(("alerts", "false alarms", "attacks detected"), alert_rows)
