"""The terminal summary of a build's detector of unknown events."""

from tcc.cli.output import Blocks, create_table, create_text
from tcc.pipeline.manifest import BuildManifest
from tcc.report.formatting import format_area, format_interval


def format_unknown(manifest: BuildManifest) -> Blocks:
    if not (rule := manifest.unknown) or not (summary := manifest.unknown_summary):
        return
    scores = {f"known {summary.known.name} rows": summary.known}
    if summary.held_out:
        scores["held-out classes"] = summary.held_out
        scores |= {f"  {item.name}": item for item in summary.held_out_classes}
    rows = (
        (name, f"{item.rows:,}", format_interval(item.rejected)) for name, item in scores.items()
    )
    yield from ("", create_table(("unknown traffic", "rows", "rejected"), rows))
    auroc = "" if summary.auroc is None else f" The AUROC is {format_area(summary.auroc)}."
    yield (
        f"{summary.prototype_count:,} prototypes, calibrated for {100 * rule.false_reject_rate:g}% "
        f"on {summary.calibration_rows:,} validation rows.{auroc}"
    )
    yield from (create_text(finding, "yellow") for finding in summary.findings)
