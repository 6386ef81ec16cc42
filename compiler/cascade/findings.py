"""Generates the warnings about a build's scores that the terminal and the report display."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from tcc.compiler.cascade import metrics
from tcc.compiler.cascade.calibration import Calibration
from tcc.compiler.cascade.cost_model import compute_local_exit_costs
from tcc.compiler.cascade.record import CascadeRecord
from tcc.compiler.data.audit import Audit
from tcc.compiler.metrics import Scores, is_significantly_greater
from tcc.compiler.training.config import TrainingSummary
from tcc.dsl.units import Dimension, format_quantity
from tcc.runtime.artifact.manifest import Manifest


def list_model_findings(summary: TrainingSummary) -> Iterator[str]:
    """Yield a warning for each problem with the scores of a single-exit firmware build."""
    split, scores = summary.metrics.split, summary.metrics.int8
    yield from _list_score_caveats("The model", scores, summary.metrics.baselines, summary.audit)
    if misses := [item.name for item in scores.classes if item.recall and not item.recall.value]:
        yield (
            f"No {split} row of {', '.join(misses)} was recognised: "
            "try more examples, or `class_weights = balanced`."
        )
    if split != "test":
        cause = "Every test row repeats a training row"
        cause = cause if summary.audit.test_repeats else "There is no test data"
        yield f"{cause}. These rows guided the training, so the scores may be optimistic."


def list_cascade_findings(
    manifest: Manifest, cascade: CascadeRecord, test_outputs: metrics.ExitOutputs
) -> Iterator[str]:
    summary, outcome = cascade.calibrated, cascade.outcome
    scores, audit = summary.exits[-1].alone, cascade.origin.audit
    yield from _list_score_caveats("The last exit", scores, summary.baselines, audit)
    yield from _list_ineffective_exits(manifest, test_outputs)
    local_costs = compute_local_exit_costs(cascade.costs)
    local_joules, _ = metrics.compute_mean_cost(outcome.ended, local_costs)
    if outcome.offloaded and outcome.offloaded.value and local_joules < outcome.joules:
        yield (
            f"The radio costs more than the layers that it saves: with every tier on the device, "
            f"an event would take {format_quantity(local_joules, Dimension.ENERGY)}, not "
            f"{format_quantity(outcome.joules, Dimension.ENERGY)}."
        )
    for tier in manifest.tiers:
        if tier.sends and tier.sends.is_input:
            yield f"Each offloaded event's own features leave the {tier.name}, as the spec allows."
    yield from _list_exceeded_limits(cascade)
    names = [f"`{item.name}`" for item in summary.exits if item.calibration == Calibration()]
    if names and summary.settings.method:
        yield f"Calibration gave no reliable gain at {', '.join(names)}, so it is omitted there."
    if (fine_tuning := cascade.origin.fine_tuning) and not fine_tuning.kept:
        yield (
            "Fine-tuning was not kept: it did not improve on held-out events, or lost too much "
            "accuracy on the original data."
        )


def get_limited_amount(outcome: metrics.CascadeMetrics, limit_name: str) -> float:
    if limit_name == "latency":
        return outcome.seconds
    rate = getattr(outcome, limit_name)
    return float(rate.value) if rate else 0.0


def _list_score_caveats(
    subject: str, scores: Scores, baselines: Mapping[str, Scores], audit: Audit
) -> Iterator[str]:
    """Yield the warnings about `scores`. A comparison is reported only if it is significant."""
    unseen_accuracy = scores.accuracy_on_new
    total_accuracy = scores.accuracy_with_repeats or scores.accuracy
    if scores.repeated_rows == scores.rows:
        yield (
            f"All {scores.rows:,} rows scored are identical to a training row, so the scores do "
            "not measure generalization."
        )
    elif unseen_accuracy and unseen_accuracy.high < total_accuracy.value:
        yield (
            f"{scores.repeated_rows:,} of the {scores.rows:,} rows are identical to a training "
            f"row. {subject} errs on {1 - unseen_accuracy.value:.1%} of the others, and on "
            f"{1 - total_accuracy.value:.1%} of all."
        )
    for leak in audit.leaks:
        if leak.action != "left out":
            description = f"{leak.name} ({leak.evidence})"
            yield f"The scores may be optimistic, since a leak was kept: {description}."
    if scores.accuracy.low <= max(item.rows for item in scores.classes) / scores.scored_row_count:
        yield f"{subject} is not clearly better than always predicting the majority class."
    for name, baseline in baselines.items():
        if baseline.accuracy.low > scores.accuracy.high:
            yield f"The {name} baseline is clearly more accurate: try another model or more epochs."
        if baseline.limited_to:
            yield (
                f"To bound its time, the {name} baseline was limited to {baseline.limited_to}. "
                "A full fit may be more accurate."
            )


def _list_ineffective_exits(manifest: Manifest, outputs: metrics.ExitOutputs) -> Iterator[str]:
    """Yield a warning for each exit that is not significantly better than the previous exit."""
    final_exits, _, _ = metrics.apply_thresholds(outputs, manifest.get_threshold_array())
    is_correct = outputs.predicted == outputs.labels
    tiers = {name: tier.name for tier in manifest.tiers for name in tier.exits}
    for index, (prior_exit, name) in enumerate(pairwise(manifest.exits), 1):
        is_same_tier = tiers[name] == tiers[prior_exit]
        subject = f"The exit `{name}`" if is_same_tier else f"Offloading to the {tiers[name]}"
        was_right, is_right = is_correct[index - 1 : index + 1, final_exits >= index]
        gains, losses = int(np.sum(is_right & ~was_right)), int(np.sum(was_right & ~is_right))
        if not len(is_right):
            yield f"{subject} has no effect at this point of the front: no test event reaches it."
        elif not is_significantly_greater(gains, losses):
            yield (
                f"{subject} adds no significant accuracy: of the {len(is_right):,} events that "
                f"reach it, it corrects {gains:,} predictions of `{prior_exit}` and makes "
                f"{losses:,} wrong."
            )


def _list_exceeded_limits(cascade: CascadeRecord) -> Iterator[str]:
    repeats = cascade.repeats
    for name, limit in cascade.goals.limits.items():
        unit = Dimension.TIME if name == "latency" else Dimension.RATIO
        limit_text = format_quantity(limit, unit)
        if (amount := get_limited_amount(cascade.outcome, name)) > limit:
            amount_text = format_quantity(amount, unit)
            yield f"On the test rows, `{name}` is {amount_text}, over its limit of {limit_text}."
        elif repeats and (amount := get_limited_amount(repeats.unseen, name)) > limit:
            yield (
                f"`{name}` is within its limit of {limit_text} only while traffic repeats training "
                f"rows, as {1 - repeats.unseen.rows / repeats.with_repeats.rows:.0%} of the test "
                f"rows do. On the others it is {format_quantity(amount, unit)}."
            )
