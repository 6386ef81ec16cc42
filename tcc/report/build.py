"""Renders the report of a firmware build or a cascade."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import cast

from attrs import evolve

from tcc.compiler.cascade.calibration import Calibration, Reliability
from tcc.compiler.cascade.findings import get_limited_amount
from tcc.compiler.cascade.metrics import CascadeMetrics
from tcc.compiler.cascade.record import ExitRecord, RepeatOutcomes
from tcc.compiler.metrics import Rate
from tcc.dsl.units import Dimension, format_quantity
from tcc.pipeline.manifest import BuildManifest, CascadeView, FirmwareView
from tcc.report import tables
from tcc.report.charts import Chart, Color, Series, create_percent_axis, create_quantity_axis
from tcc.report.formatting import format_energy, format_percent
from tcc.report.page import render_page
from tcc.report.resources import Gauge, create_gauges, create_memory_gauges
from tcc.runtime.inference.exit_rule import MAX_SCORE


def render_build(manifest: BuildManifest) -> str:
    if manifest.is_cascade:
        return render_cascade(cast(CascadeView, manifest))
    return render_firmware(cast(FirmwareView, manifest))


def render_firmware(manifest: FirmwareView) -> str:
    measured, limits = manifest.measured, (manifest.allowances, manifest.target)
    return render_page(
        "firmware.html",
        build=manifest,
        gauges=[
            *create_gauges({"latency": measured.latency_seconds}, measured.basis, *limits),
            *create_gauges({"energy": measured.energy_joules or None}, "estimated", *limits),
            *create_memory_gauges(measured, *limits),
        ],
        models=manifest.scores,
        accuracies={name: scores.accuracy for name, scores in manifest.scores.items()},
    )


def render_cascade(manifest: CascadeView) -> str:
    exits, baselines = manifest.calibrated.exits, manifest.calibrated.baselines
    accuracies = compute_accuracies(manifest.outcome, {})
    accuracies["last exit alone"] = exits[-1].alone.accuracy
    gauges = list(create_outcome_gauges(manifest, manifest.outcome, manifest.repeats))
    if firmware := manifest.firmware:
        gauges += create_memory_gauges(firmware.measured, manifest.allowances, firmware.target)
    return render_page(
        "cascade.html",
        build=manifest,
        firmware=firmware,
        accuracies=accuracies | {name: scores.accuracy for name, scores in baselines.items()},
        gauges=gauges,
        diagram_labels=_create_diagram_labels(manifest),
        models={f"exit {record.name}": record.alone for record in exits} | baselines,
        front_charts=list(_plot_front(manifest)),
        reliability_charts=list(map(_plot_reliability, exits)),
        tables=tables,
        threshold_scale=MAX_SCORE,
    )


def compute_accuracies(
    outcome: CascadeMetrics, other_errors: Mapping[str, Rate | None]
) -> dict[str, Rate]:
    """Return 1 - error for the accepted events, for all events, and for each of `other_errors`."""
    errors = {"accepted events": outcome.error, "all events": outcome.error_of_all, **other_errors}
    return {
        name: Rate(1 - error.value, 1 - error.high, 1 - error.low)
        for name, error in errors.items()
        if error
    }


def create_outcome_gauges(
    manifest: CascadeView, outcome: CascadeMetrics, repeats: RepeatOutcomes | None
) -> Iterator[Gauge]:
    def create_gauge(name: str, amount: float, dimension: Dimension, basis: str) -> Gauge:
        title, limit = name.replace("_", " "), manifest.goals.limits.get(name)
        format_amount = partial(format_quantity, dimension=dimension)
        text = format_percent(amount) if dimension is Dimension.RATIO else format_amount(amount)
        if limit is None:
            return Gauge(title, text, basis, "no limit set")
        ratio = amount / limit if limit else 2.0 * bool(amount)
        status = f"{'over' if ratio > 1 else 'within'} the limit of {format_amount(limit)}"
        if repeats and ratio <= 1 and (unseen := get_limited_amount(repeats.unseen, name)) > limit:
            status += f", but {format_amount(unseen)} on unseen rows"
        return Gauge(title, text, basis, status, ratio)

    for name in ("offloaded", "rejected", "false_alarms"):
        if rate := getattr(outcome, name):
            yield create_gauge(name, rate.value, Dimension.RATIO, "counted")
    device_cost, *remote_costs = manifest.costs.legs
    basis = "estimated" if remote_costs else device_cost.basis  # link times use the declared speed
    latency = create_gauge("latency", outcome.seconds, Dimension.TIME, basis)
    yield evolve(latency, name="mean latency")
    yield Gauge("energy", format_energy(outcome.joules), "estimated", "mean, on the device")


def _create_diagram_labels(manifest: CascadeView) -> dict[str, dict[str, str]]:
    row_count = remaining_count = manifest.outcome.rows
    exit_counts = dict(zip(manifest.exits, manifest.outcome.ended, strict=True))
    tiers, links, exits = dict[str, str](), dict[str, str](), dict[str, str]()
    columns = manifest.tiers, manifest.costs.legs, manifest.origin.precisions
    for tier, tier_cost, precision in zip(*columns, strict=True):
        tiers[tier.name] = f"{tier_cost.target}, in {precision}"
        for name in tier.exits:
            exits[name] = f"{format_percent(exit_counts[name] / row_count)} of events end here"
            remaining_count -= exit_counts[name]
        percent = format_percent(remaining_count / row_count)
        links[tier.name] = f"{percent} of events continue, as {tables.describe_boundary(tier)}"
    return {"tier_labels": tiers, "link_labels": links, "exit_labels": exits}


def _plot_front(manifest: CascadeView) -> Iterator[Chart]:
    """Plot error against energy, then against rejection rate (offload rate if that is constant)."""
    front, index = manifest.front, manifest.point
    metric = "rejected" if len({point.rejected for point in front}) > 1 else "offloaded"
    errors = [point.error for point in front]
    y_axis = create_percent_axis("error of accepted events", errors)
    tooltips = [f"point {number}" for number in range(len(front))]
    energies, rates = ([getattr(point, field) for point in front] for field in ("energy", metric))
    energy_axis = create_quantity_axis("device energy per event", energies, Dimension.ENERGY)
    rate_axis = create_percent_axis(f"events {metric}", rates)
    plots = ("energy", energies, energy_axis), (rate_axis.title, rates, rate_axis)
    for title, values, x_axis in plots:
        points = list(zip(values, errors, strict=True))
        all_points = Series("the front", points, kind="dots", tooltips=tooltips)
        selected_point = Series(f"in use: point {index}", [points[index]], "orange", "ring")
        yield Chart(f"Error against {title}", x_axis, y_axis, [all_points, selected_point])


def _plot_reliability(record: ExitRecord) -> Chart:
    def create_series(name: str, curve: Reliability, color: Color = "blue") -> Series:
        points = [(bucket.confidence, bucket.accuracy) for bucket in curve.bins]
        tooltips = [f"{bucket.rows:,} rows" for bucket in curve.bins]
        return Series(f"{name}, ECE {curve.ece:.3f}", points, color, tooltips=tooltips)

    series = [create_series("not calibrated", record.before)]
    if record.calibration != Calibration():
        uncalibrated_series = create_series("before", record.before, "orange")
        series = [create_series("calibrated", record.after), uncalibrated_series]
    series.append(Series("ideal", [(0, 0), (1, 1)], "grey", "reference"))
    x_axis, y_axis = (create_percent_axis(title, (0, 1)) for title in ("confidence", "accuracy"))
    return Chart(f"Exit {record.name}", x_axis, y_axis, series)
