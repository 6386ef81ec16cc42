"""Derives the rule by which a cascade's thresholds track its limits at run time."""

from collections.abc import Iterator

from tcc.compiler.cascade.cost_model import compute_exit_costs
from tcc.compiler.cascade.metrics import select_point
from tcc.compiler.cascade.record import CascadeRecord
from tcc.runtime.artifact.manifest import Manifest, TrackingRule
from tcc.runtime.inference.exit_rule import MAX_SCORE

MAX_TRACKED_CONFIDENCE = 0.99


def derive_tracking_rule(
    manifest: Manifest, cascade: CascadeRecord, is_microcontroller: bool
) -> TrackingRule | None:
    """Return the rule for `cascade.goals`, or None if no threshold can track one of its limits."""
    goals, point = cascade.goals, cascade.front[cascade.point]
    if not goals.track:
        return None
    limits = {name: limit for name, limit in goals.limits.items() if limit < 1}
    has_later_tier = len(manifest.tiers) > 1
    offloaded = limits.get("offloaded") if has_later_tier and manifest.tiers[0].exits else None
    rejected = limits.get("rejected")
    if is_microcontroller:  # its thresholds are compiled in
        offloaded, rejected = None, rejected if has_later_tier else None
    if offloaded is None and rejected is None:
        return None
    if offloaded is not None and "latency" in goals.limits:
        offloaded = min(offloaded, max(_compute_max_offloaded(cascade), point.offloaded))
    # Rejecting an event lowers the error of accepted events only if it is likelier to be wrong.
    max_confidence = min(1 - point.error, MAX_TRACKED_CONFIDENCE)
    is_picked = cascade.point == select_point(cascade.front, goals)
    may_rise = is_picked and goals.pick in ("error", "knee")
    return TrackingRule(
        offloaded=offloaded,
        rejected=rejected,
        max_threshold=int(max_confidence * MAX_SCORE) if may_rise else 0,
        benign=goals.benign if "false_alarms" in goals.limits else None,
    )


def _compute_max_offloaded(cascade: CascadeRecord) -> float:
    """Return the offload rate that keeps the `latency` limit, whichever exits the events take."""
    costs = compute_exit_costs(cascade.costs)
    local_seconds = max(cost.seconds for cost in costs if not cost.offloaded)
    remote_seconds = max(cost.seconds for cost in costs if cost.offloaded)
    if remote_seconds <= local_seconds:
        return 1.0
    return (cascade.goals.limits["latency"] - local_seconds) / (remote_seconds - local_seconds)


def list_tracking_findings(
    manifest: Manifest, cascade: CascadeRecord, is_microcontroller: bool
) -> Iterator[str]:
    rule, goals = manifest.tracking, cascade.goals
    if not goals.track:
        return
    if not rule:
        yield (
            "`track` has no effect: it needs a `rejected` or `offloaded` limit below 100%, and an "
            "exit for that limit whose thresholds are not compiled into firmware."
        )
        return
    limits = [f"`{name}` <= {rate * 100:.3g}%" for name, rate in rule.limits.items()]
    rise = f"rise to at most {rule.max_threshold / MAX_SCORE:.3f} to use the allowance"
    rise = rise if rule.max_threshold else "never rise above this point's"
    yield (
        f"On new traffic, the thresholds track {' and '.join(limits)}, and {rise}. "
        "The figures here are for the initial thresholds."
    )
    if is_microcontroller and "offloaded" in goals.limits:
        yield "`offloaded` is not tracked, since the firmware's thresholds are compiled in."
    if rule.benign is not None:
        yield "`false_alarms` takes priority: tracking never adds an alert, even to keep a limit."
