"""Adapts a cascade's thresholds to unlabelled traffic, so that its rates follow their limits.

The device's exits track `offloaded`, and the last exit tracks `rejected`. Each has one cutoff on
the ranks of events. Events below the build's threshold rank before all others, and each of those
two groups is ordered by confidence, so `INITIAL_CUTOFF` gives exactly the build's thresholds.
"""

from typing import Any

import numpy as np
from attrs import asdict, define, frozen
from numpy.typing import NDArray

from tcc.runtime.artifact.manifest import Manifest, TrackingRule
from tcc.runtime.hashing import compute_digest
from tcc.runtime.inference.exit_rule import (
    MAX_SCORE,
    UNREACHABLE_THRESHOLD,
    Integers,
    Mode,
    compute_scores,
    get_mode_thresholds,
)
from tcc.runtime.inference.rate_limiter import (
    INITIAL_CUTOFF,
    MAX_RANK,
    LimiterState,
    Ranks,
    limit_rate,
)
from tcc.runtime.inference.verdicts import Verdicts

_GROUP_RANKS = INITIAL_CUTOFF - 1  # one for each value of isqrt(MAX_SCORE - score)

Mask = NDArray[np.bool_]


@frozen(eq=False)
class TrackerState:
    event_count: int
    offloads: LimiterState
    rejections: LimiterState


@define(eq=False)
class TrackedBatch:
    """Carries one batch of events from `find_device_exits` to `decide_rejections`."""

    is_unusable: Mask  # incomplete events, which are rejected regardless and never counted
    offload_state: LimiterState  # after this batch
    # What the build's own thresholds would do. Each is None unless that rate is tracked.
    would_offload: Mask | None = None
    would_reject: Mask | None = None  # of the events that did reach the last exit

    def count_untracked_events(self, offloaded_count: int, is_rejected: Mask) -> dict[str, int]:
        """Return the counts that fixed thresholds would give.

        If they would offload more events, `rejected` is extrapolated from those that were.
        """
        is_rejected = is_rejected if self.would_reject is None else self.would_reject
        if self.would_offload is None:
            return {"offloaded": offloaded_count, "rejected": int(np.count_nonzero(is_rejected))}
        untracked_count = int(np.count_nonzero(self.would_offload))
        scale = max(untracked_count / max(offloaded_count, 1), 1)
        rejected_count = int(np.count_nonzero(is_rejected & self.would_offload))
        return {"offloaded": untracked_count, "rejected": round(scale * rejected_count)}


class ThresholdTracker:
    """Holds the thresholds of one stream of events. Without `manifest.tracking`, they are fixed.

    Pass every batch to `start_batch`, `find_device_exits` if `tracks_offloads`, and then
    `decide_rejections`. The last step may lag on another thread, but must keep the batches' order.
    """

    def __init__(self, manifest: Manifest, mode: Mode = "cascade") -> None:
        self.mode, self._rule = mode, manifest.tracking or TrackingRule()
        self.thresholds = get_mode_thresholds(manifest, mode)  # which the later tiers apply
        self.tracks_offloads = self._rule.offloaded is not None and mode != "offload"
        self.tracks_rejections = self._rule.rejected is not None
        self.is_tracking = self.tracks_offloads or self.tracks_rejections
        self._build_id = manifest.build_id
        self._device_exit_count = len(manifest.tiers[0].exits) if self.tracks_offloads else 0
        self._lowest = np.zeros_like(self.thresholds)
        self._highest = np.maximum(self.thresholds, self._rule.max_threshold)
        if (benign := self._rule.benign) is not None:
            is_alert_class = np.arange(len(manifest.classes)) != benign
            self._lowest = self.thresholds * is_alert_class
            self._highest[:-1, benign] = self.thresholds[:-1, benign]  # a later exit might alert
        self._offload_state = LimiterState()
        self._state = TrackerState(0, self._offload_state, self._offload_state)

    @property
    def device_thresholds(self) -> Integers:
        """The thresholds at which the device's model may skip its later exits."""
        return self._highest if self.tracks_offloads else self.thresholds

    def start_batch(self, is_unusable: Mask) -> TrackedBatch:
        return TrackedBatch(is_unusable, self._offload_state)

    def find_device_exits(
        self, batch: TrackedBatch, predicted: Integers, scores: Integers
    ) -> Integers:
        """Return `find_accepting_exits` for the device's exits, at their tracked thresholds."""
        assert self._rule.offloaded is not None
        exit_count = len(scores)
        ranks = [self._compute_ranks(i, predicted[i], scores[i]) for i in range(exit_count)]
        best_ranks = np.maximum.reduce(ranks)
        rows = _select_other_rows(batch.is_unusable)
        cutoffs = np.ones_like(best_ranks)  # no later tier could make an incomplete event usable
        cutoffs[rows], state = limit_rate(
            batch.offload_state, best_ranks[rows], self._rule.offloaded
        )
        self._offload_state = batch.offload_state = state
        batch.would_offload = best_ranks < INITIAL_CUTOFF
        exits = np.full(len(cutoffs), exit_count, np.int32)
        for index in reversed(range(exit_count)):
            np.putmask(exits, ranks[index] >= cutoffs, index)
        return exits

    def decide_rejections(
        self, batch: TrackedBatch, verdicts: Verdicts, *, has_fallback: bool = False
    ) -> None:
        """Overwrite `verdicts.rejected` for the events that reached the last exit.

        A batch with a fallback is skipped, so that an outage leaves the thresholds as they were.
        Unknown events are rejected regardless, so they are not counted either.
        """
        state, last_exit = self._state.rejections, len(self.thresholds) - 1
        if self._rule.rejected is not None and not has_fallback:
            is_skipped = batch.is_unusable | verdicts.unknown
            last_rows = np.flatnonzero((verdicts.exit == last_exit) & ~is_skipped)
            scores = compute_scores(verdicts.confidence[last_rows])
            ranks = np.full(len(verdicts), MAX_RANK, np.int32)
            ranks[last_rows] = self._compute_ranks(last_exit, verdicts.predicted[last_rows], scores)
            batch.would_reject, rows = verdicts.rejected.copy(), _select_other_rows(is_skipped)
            cutoffs, state = limit_rate(state, ranks[rows], self._rule.rejected)
            verdicts.rejected[rows] = ranks[rows] < cutoffs
        event_count = self._state.event_count + len(verdicts)
        self._state = TrackerState(event_count, batch.offload_state, state)

    def compute_current_thresholds(self) -> Integers:
        """Return the threshold of each exit and class for the next event."""
        cutoffs = np.full((len(self.thresholds), 1), INITIAL_CUTOFF)
        cutoffs[: self._device_exit_count] = self._offload_state.cutoff
        cutoffs[-1] = self._state.rejections.cutoff
        lowered = np.minimum(
            self.thresholds, UNREACHABLE_THRESHOLD - (INITIAL_CUTOFF - cutoffs) ** 2
        )
        raised = np.maximum(self.thresholds, UNREACHABLE_THRESHOLD - (MAX_RANK - cutoffs) ** 2)
        thresholds = np.where(cutoffs > INITIAL_CUTOFF, raised, lowered)
        return np.asarray(thresholds.clip(self._lowest, self._highest), np.int32)

    def export_state(self) -> dict[str, Any] | None:
        """Return the state after the last `decide_rejections` as JSON, or None if not tracking."""
        if not self.is_tracking:
            return None
        fields = asdict(self._state)
        for name in "offloads", "rejections":
            fields[name]["histogram"] = np.diff(fields[name]["histogram"], prepend=0).tolist()
        return {"identity": self._compute_identity(), **fields}

    def restore_state(self, fields: dict[str, Any] | None) -> None:
        """Continue from `export_state`, unless it is of another build, thresholds or mode."""
        if not fields or fields.get("identity") != self._compute_identity():
            return
        offloads, rejections = (
            LimiterState(**{**fields[name], "histogram": np.cumsum(fields[name]["histogram"])})
            for name in ("offloads", "rejections")
        )
        self._offload_state = offloads
        self._state = TrackerState(fields["event_count"], offloads, rejections)

    def _compute_identity(self) -> str:
        return compute_digest(self._build_id, self.thresholds, self._rule, self.mode)

    def _compute_ranks(self, exit_index: int, predicted: Integers, scores: Integers) -> Ranks:
        classes = predicted.astype(np.intp)
        # The square root gives finer steps near a confidence of 1, and is exact on any processor.
        ranks: Ranks = _GROUP_RANKS - np.sqrt(MAX_SCORE - scores, dtype=np.float32).astype(np.int32)
        ranks += (scores >= self.thresholds[exit_index].take(classes)) * np.int32(_GROUP_RANKS)
        np.maximum(
            ranks,
            (scores >= self._highest[exit_index].take(classes)) * np.int32(MAX_RANK),
            out=ranks,
        )
        if self._rule.benign is not None:
            ranks *= scores >= self._lowest[exit_index].take(classes)
        return ranks


def _select_other_rows(mask: Mask) -> slice | Mask:
    return ~mask if mask.any() else slice(None)
