"""Collects a build's main metrics by name, for `tcc validate` and `tcc compare`."""

from tcc.compiler.evaluation.new_data import BuildEvaluation
from tcc.compiler.training.baseline import BOOSTING
from tcc.pipeline.builds import Build


def collect_score_metrics(build: Build) -> dict[str, float]:
    """Return the held-out scores of the deployed model and of the tree baseline."""
    metrics: dict[str, float | None] = {}
    manifest, cascade = build.manifest, build.manifest.cascade
    if len(build.classes) > 1:
        scores = build.scores[manifest.exits[-1] if cascade else "int8"]
        accuracy = scores.accuracy.value
        metrics["accuracy"] = build.accuracy
        if cascade:
            outcome = cascade.outcome
            accuracy = 1 - outcome.error_of_all.value if outcome.error_of_all else accuracy
            metrics["accuracy_of_all"] = accuracy
            for name in ("rejected", "offloaded", "false_alarms", "detected"):
                metrics[name] = (rate := getattr(outcome, name)) and rate.value
        elif scores.accuracy_with_repeats:
            metrics["accuracy_with_repeats"] = scores.accuracy_with_repeats.value
        metrics["last_exit_macro_f1" if cascade else "macro_f1"] = scores.macro_f1.value
        if scores.curves and scores.curves.attack:
            metrics["attack_auroc"] = scores.curves.attack.auroc
        if manifest.learned:
            metrics["validation_accuracy"] = manifest.learned.quantizing.int8_accuracy
        if baseline := build.scores.get(BOOSTING):
            metrics["baseline_accuracy"] = baseline.accuracy.value
            if baseline.accuracy_with_repeats and not cascade:
                metrics["baseline_accuracy_with_repeats"] = baseline.accuracy_with_repeats.value
            metrics["baseline_macro_f1"] = baseline.macro_f1.value
            metrics["accuracy_gain"] = accuracy - baseline.accuracy.value
    if unknown := manifest.unknown_summary:
        metrics["known_rejected"] = unknown.known.rejected.value
        metrics["unknown_rejected"] = unknown.held_out.rejected.value if unknown.held_out else None
        metrics["unknown_auroc"] = unknown.auroc
    return {name: value for name, value in metrics.items() if value is not None}


def collect_evaluation_metrics(
    accuracy: float | None, evaluation: BuildEvaluation
) -> dict[str, float]:
    """Return `accuracy`, and the results of the `unknown` rule in `evaluation`."""
    metrics = {"accuracy": accuracy}
    if unknown := evaluation.unknown:
        for name in ("known_rejected", "unknown_rejected"):
            metrics[name] = (rate := getattr(unknown, name)) and rate.value
        metrics["unknown_auroc"] = unknown.auroc
    return {name: value for name, value in metrics.items() if value is not None}


def collect_cost_metrics(build: Build) -> dict[str, float]:
    """Return the model's size, its int8 tier's costs, and a cascade's mean costs."""
    manifest = build.manifest
    metrics: dict[str, float] = {"params": manifest.params, "macs": manifest.macs}
    if manifest.firmware:
        measured = manifest.firmware.measured
        if manifest.firmware.target.is_microcontroller:
            names = "cycles", "latency_seconds", "flash_bytes", "ram_bytes"
            metrics |= {name: getattr(measured, name) for name in names}
        else:
            metrics["estimated_seconds"] = measured.latency_seconds
            metrics["weight_bytes"] = measured.flash_bytes
    if manifest.cascade:
        outcome = manifest.cascade.outcome
        metrics |= {"mean_seconds": outcome.seconds, "mean_joules": outcome.joules}
    return metrics


def count_scored_rows(build: Build) -> int:
    if len(build.classes) == 1 and (unknown := build.manifest.unknown_summary):
        return unknown.known.rows
    return next(iter(build.scores.values())).scored_row_count
