"""Terminal tables of a build's scores, with their 95% intervals and warnings, and of its costs."""

from collections.abc import Iterable, Mapping
from operator import attrgetter

from rich.table import Table

from tcc.backends.firmware.record import FirmwareRecord
from tcc.cli.output import Blocks, create_table, create_text
from tcc.compiler.analysis.cost import PREPROCESSING
from tcc.compiler.curves import Curves
from tcc.compiler.data.audit import Audit
from tcc.compiler.metrics import Scores
from tcc.dsl.units import Dimension, format_quantity
from tcc.report.formatting import (
    format_area,
    format_energy,
    format_interval,
    format_size,
    format_time,
)
from tcc.runtime.artifact.manifest import Manifest


def format_findings(audit: Audit, findings: Iterable[str]) -> Blocks:
    """Yield a line per excluded leak, then `findings`, which already list the retained leaks."""
    excluded_leaks = (leak for leak in audit.leaks if leak.action == "left out")
    leak_lines = (f"Leak, left out: {leak.name} ({leak.evidence})" for leak in excluded_leaks)
    return (create_text(line, "yellow") for line in (*leak_lines, *findings))


def format_areas(curves: Curves | None, name_header: str = "") -> Blocks:
    """Yield the areas under the ROC and precision-recall curves, if they are defined."""
    if not curves or curves.macro_auroc is None:
        return
    areas = {"mean of the classes": (curves.macro_auroc, curves.macro_average_precision)}
    if attack := curves.attack:
        areas[f"attack against {curves.benign}"] = attack.auroc, attack.average_precision
    rows = ((name, *map(format_area, values)) for name, values in areas.items())
    yield from ("", create_table((name_header, "AUROC", "average precision"), rows))


def tabulate_classes(scores: Scores) -> Table:
    rows = (
        (item.name, f"{item.rows:,}", *map(format_interval, (item.precision, item.recall, item.f1)))
        for item in scores.classes
    )
    return create_table(("class", "rows", "precision", "recall", "F1"), rows)


def tabulate_scores(scores_by_name: Mapping[str, Scores], name_header: str) -> Table:
    fields = {"accuracy": "accuracy", "macro-F1": "macro_f1"}
    if any(scores.accuracy_with_repeats for scores in scores_by_name.values()):
        fields["with repeats"] = "accuracy_with_repeats"
    elif any(scores.repeated_rows for scores in scores_by_name.values()):
        fields["without repeats"] = "accuracy_on_new"
    rows = []
    for name, scores in scores_by_name.items():
        rates = (getattr(scores, field) for field in fields.values())
        rows.append((name, f"{scores.scored_row_count:,}", *map(format_interval, rates)))
    return create_table((name_header, "rows", *fields), rows)


def format_firmware_costs(firmware: FirmwareRecord) -> Blocks:
    measured, target = firmware.measured, firmware.target
    note = f"{measured.basis}, worst case: {measured.cycles:,} cycles"
    if preprocessing := measured.layers.get(PREPROCESSING):
        note += f", {preprocessing.cycles:,} of them in preprocessing"
    if measured.mean_cycles:
        note += f"; mean {format_time(measured.mean_cycles / target.clock)}"
    rows = [("latency", format_time(measured.latency_seconds), note)]
    if measured.energy_joules and target.power:
        note = f"estimated, at {format_quantity(target.power, Dimension.POWER)}"
        rows.append(("energy", format_energy(measured.energy_joules), note))
    rows += _list_sizes(firmware)
    yield from (create_table((target.name, "model", ""), rows, is_numeric=False), "")


def describe_libraries(manifest: Manifest) -> Blocks:
    """Yield a line for each library with an int8 tier: whether the build verified it."""
    for library in manifest.libraries.values() if manifest.tiers[0].is_compiled else ():
        if count := library.verified_inputs:
            yield create_text(f"{library.file} was exact on {count:,} inputs.", "green")
        else:
            yield f"{library.file} is not verified: {library.note}."


def _list_sizes(firmware: FirmwareRecord) -> list[tuple[str, str, str]]:
    measured, target, rows = firmware.measured, firmware.target, []
    if not target.is_microcontroller:
        ram_row = "RAM", format_size(measured.ram_bytes), "estimated, with the weights"
        return [("weights", format_size(measured.flash_bytes), "estimated"), ram_row]
    for name, capacity in (("flash", target.flash), ("RAM", target.ram)):
        get_size, note = attrgetter(f"{name.lower()}_bytes"), f"of {format_size(capacity)}"
        if measured.firmware:
            note += f"; the whole firmware takes {format_size(get_size(measured.firmware))}"
        elif front_end_bytes := get_size(measured.front_end):
            note += f"; the front end adds {format_size(front_end_bytes)}"
        rows.append((name, format_size(get_size(measured)), note))
    return rows
