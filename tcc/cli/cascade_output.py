"""Formats a cascade's results for `build`, `tune` and `eval`. Firmware builds do not import it."""

from pathlib import Path

from rich.table import Table

from tcc.cli.importance import format_importance
from tcc.cli.output import Blocks, create_table, create_text
from tcc.cli.scores import describe_libraries, format_areas, format_findings, format_firmware_costs
from tcc.cli.unknown_output import format_unknown
from tcc.compiler.cascade.evaluation import CascadeScores, describe_diagnoses
from tcc.compiler.data.scoring import PerFileEvaluation
from tcc.pipeline.manifest import CascadeView
from tcc.report import tables
from tcc.runtime.artifact.manifest import REPORT_FILE


def format_cascade(manifest: CascadeView, output_directory: Path) -> Blocks:
    for tabulate in (tables.tabulate_outcome, tables.tabulate_exits, tables.tabulate_deployments):
        yield from ("", _create_compact_table(tabulate(manifest)))
    yield from format_areas(manifest.calibrated.exits[-1].alone.curves, "last exit")
    if fine_tuning := manifest.origin.fine_tuning:
        yield from ("", _create_compact_table(tables.tabulate_fine_tuning(fine_tuning)))
    yield from ("", _create_compact_table(tables.tabulate_tiers(manifest)))
    yield from (tables.describe_input_size(manifest), "")
    if manifest.firmware:
        yield from format_firmware_costs(manifest.firmware)
    yield from describe_libraries(manifest)
    yield from format_importance(manifest.importance)
    yield from format_findings(manifest.origin.audit, manifest.findings)
    yield from format_unknown(manifest)
    point = f"point {manifest.point} of a front of {len(manifest.front)}"
    yield f"Wrote {output_directory}, at {point}: start with {REPORT_FILE}."


def format_front(manifest: CascadeView) -> Blocks:
    yield _create_compact_table(tables.tabulate_front(manifest))
    yield create_text("Measured on the validation rows. Select a point with --point N.", "dim")


def format_evaluation(evaluation: PerFileEvaluation[CascadeScores], *, is_tracked: bool) -> Blocks:
    for table in tables.tabulate_evaluation(evaluation):
        yield from (_create_compact_table(table), "")
    yield create_text(tables.EVALUATION_LEGEND, "dim")
    if is_tracked:
        yield create_text("The thresholds tracked their limits across the files, in order.", "dim")
    yield from (create_text(line, "yellow") for line in describe_diagnoses(evaluation))


def _create_compact_table(text_table: tables.TextTable) -> Table:
    table = create_table(*text_table)
    table.padding = 0, 0, 0, 1  # so that eight columns fit in 80 characters
    return table
