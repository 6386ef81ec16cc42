"""Applies thresholds to labelled events, and selects an operating point from a Pareto front."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.compiler.cascade.cost_model import ExitCost
from tcc.compiler.cascade.objectives import ThresholdObjectives
from tcc.compiler.metrics import Rate, compute_rate
from tcc.runtime.inference.exit_rule import (
    UNREACHABLE_THRESHOLD,
    Floats,
    Integers,
    compute_predictions,
    find_accepting_exits,
)


@frozen(eq=False)
class ExitOutputs:
    """Each exit's predicted class and confidence score, as (exits, events), and the true labels."""

    predicted: Integers
    scores: Integers
    labels: Integers

    def __len__(self) -> int:
        return len(self.labels)

    def select_rows(self, rows: NDArray[np.intp]) -> "ExitOutputs":
        return ExitOutputs(self.predicted[:, rows], self.scores[:, rows], self.labels[rows])


def create_exit_outputs(probabilities: Floats, labels: NDArray[np.integer]) -> ExitOutputs:
    return ExitOutputs(*compute_predictions(probabilities), labels.astype(np.int32))


@frozen(kw_only=True)
class CascadeMetrics:
    """A cascade's rates, each None if undefined, and its mean time and energy per event."""

    rows: int
    ended: tuple[int, ...]  # events per exit; the last includes rejected events
    error: Rate | None  # of accepted events
    error_of_all: Rate | None  # rejected events count by their predicted class
    rejected: Rate | None
    offloaded: Rate | None
    # An event raises an alert if it is accepted as any class but the benign one.
    false_alarms: Rate | None  # benign events that raise an alert
    detected: Rate | None = None  # other events that raise an alert
    joules: float
    seconds: float


def apply_thresholds(
    outputs: ExitOutputs, thresholds: Integers
) -> tuple[Integers, Integers, NDArray[np.bool_]]:
    """Return each event's exit index, predicted class and rejection flag."""
    indices = find_accepting_exits(outputs.predicted, outputs.scores, thresholds)
    exits = np.minimum(indices, len(thresholds) - 1)
    return exits, outputs.predicted[exits, np.arange(len(outputs))], indices == len(thresholds)


def find_alerts(
    predicted: Integers, is_rejected: NDArray[np.bool_], benign: int | None
) -> NDArray[np.bool_]:
    """Return a mask of the accepted non-benign events, which `tcc edge` sends to `--alerts`."""
    return np.asarray((predicted != benign) & ~is_rejected)


def compute_cascade_metrics(
    outputs: ExitOutputs, thresholds: Integers, exit_costs: Sequence[ExitCost], benign: int | None
) -> CascadeMetrics:
    exits, predicted, is_rejected = apply_thresholds(outputs, thresholds)
    is_wrong, is_benign = predicted != outputs.labels, outputs.labels == benign
    is_alert = find_alerts(predicted, is_rejected, benign)
    exit_counts = np.bincount(exits, minlength=len(exit_costs)).tolist()
    joules, seconds = compute_mean_cost(exit_counts, exit_costs)
    return CascadeMetrics(
        rows=len(outputs),
        ended=tuple(exit_counts),
        error=compute_rate(is_wrong[~is_rejected]),
        error_of_all=compute_rate(is_wrong),
        rejected=compute_rate(is_rejected),
        offloaded=compute_rate(np.array([cost.offloaded for cost in exit_costs])[exits]),
        false_alarms=compute_rate(is_alert[is_benign]),
        detected=None if benign is None else compute_rate(is_alert[~is_benign]),
        joules=joules,
        seconds=seconds,
    )


def compute_mean_cost(
    exit_counts: Sequence[int], exit_costs: Sequence[ExitCost]
) -> tuple[float, float]:
    """Return the mean joules and seconds per event."""
    pairs = [(cost.joules, cost.seconds) for cost in exit_costs]
    joules, seconds = np.average(pairs, axis=0, weights=exit_counts).tolist()
    return joules, seconds


@frozen(kw_only=True)
class OperatingPoint:
    """Exit thresholds and their validation metrics, which underestimate the error on new data."""

    thresholds: tuple[tuple[int, ...], ...]
    energy: float
    error: float
    latency: float
    offloaded: float
    rejected: float
    false_alarms: float


def select_point(front: Sequence[OperatingPoint], objectives: ThresholdObjectives) -> int:
    """Return the index of the point in `front` that minimizes the objective `objectives.pick`.

    For "knee", that is the sum of all the objectives after min-max scaling.
    """
    names = objectives.minimize if objectives.pick == "knee" else (objectives.pick,)
    values = np.array([[getattr(point, name) for name in names] for point in front])
    spans = np.ptp(values, axis=0)
    sums = ((values - values.min(axis=0)) / np.where(spans, spans, 1)).sum(axis=1).round(9)
    keys = [(total, point.error, point.energy) for total, point in zip(sums, front, strict=True)]
    return keys.index(min(keys))


def finalize_thresholds(point: OperatingPoint, outputs: ExitOutputs) -> Integers:
    """Return the thresholds of `point`, with the last exit's lowered but rejecting the same events.

    The search scores higher thresholds equally, but they reject confident events in offload mode.
    """
    thresholds = np.array(point.thresholds, np.int32)
    _, predicted, is_rejected = apply_thresholds(outputs, thresholds)
    scores = outputs.scores[-1]
    for class_index, threshold in enumerate(thresholds[-1].tolist()):
        cutoff = scores[is_rejected & (predicted == class_index)].max(initial=-1)
        accepted_scores = scores[(outputs.predicted[-1] == class_index) & (scores > cutoff)]
        midpoint = (cutoff + accepted_scores.min(initial=UNREACHABLE_THRESHOLD) + 1) // 2
        thresholds[-1, class_index] = min(threshold, midpoint) if cutoff >= 0 else 0
    return thresholds


def find_offload_minimums(
    thresholds: Integers,
    outputs: ExitOutputs,
    last_tier_exit_count: int,
    objectives: ThresholdObjectives,
) -> tuple[int, ...]:
    """Return each class's lowest threshold that meets the `false_alarms` limit in offload mode.

    In that mode, the last tier also classifies events that an earlier exit would accept as benign.
    The result is empty if `thresholds` already meet the limit.
    """
    if "false_alarms" not in objectives.limits:
        return ()
    benign_outputs = outputs.select_rows(np.flatnonzero(outputs.labels == objectives.benign))
    is_alert_class = np.arange(thresholds.shape[1]) != objectives.benign
    offload_thresholds = thresholds.copy()
    offload_thresholds[: len(thresholds) - last_tier_exit_count] = UNREACHABLE_THRESHOLD

    def is_within_limit(minimum: int) -> bool:
        new_thresholds = np.maximum(offload_thresholds, minimum * is_alert_class)
        _, predicted, is_rejected = apply_thresholds(benign_outputs, new_thresholds)
        alarms = compute_rate(find_alerts(predicted, is_rejected, objectives.benign))
        return not alarms or not alarms.value or alarms.high <= objectives.limits["false_alarms"]

    minimum = bisect_left(range(UNREACHABLE_THRESHOLD), True, key=is_within_limit)
    return tuple((minimum * is_alert_class).tolist()) if minimum else ()
