"""The batches whose offloaded events await replies, which may arrive in any order."""

from collections import deque
from collections.abc import Callable
from threading import Lock

import numpy as np
from attrs import define, field
from numpy.typing import NDArray

from tcc.runtime.agent.events import EventBatch
from tcc.runtime.inference.tracking import ThresholdTracker, TrackedBatch
from tcc.runtime.inference.verdicts import Verdicts

MAX_QUEUED_EVENTS = 1 << 18  # behind a batch whose reply is late


@define(eq=False)
class OffloadContext:
    """Tracks one device batch's offloaded events until all of them have verdicts."""

    tracker: ThresholdTracker  # which a reload replaces for later batches
    batch: TrackedBatch
    verdicts: Verdicts  # of the whole batch
    rows: NDArray[np.intp]  # of the offloaded events in the batch
    events: EventBatch  # at `rows`
    # At `rows`: the reply has arrived, but `tracker` may still change its rejection.
    is_held: NDArray[np.bool_] = field(init=False)
    pending_count: int = field(init=False)
    has_fallback: bool = False

    def __attrs_post_init__(self) -> None:
        self.is_held, self.pending_count = np.zeros(len(self.rows), np.bool_), len(self.rows)


class PendingBatches:
    """Calls `finish` for each batch once it has every reply. Any thread may use it.

    If `is_ordered`, a batch also waits for the earlier ones, so that the timing of replies cannot
    change tracked thresholds. Only the verdicts wait: later batches are still sent.
    """

    def __init__(self, finish: Callable[[OffloadContext], None], is_ordered: bool) -> None:
        self._finish, self._is_ordered, self._lock = finish, is_ordered, Lock()
        self._queue: deque[OffloadContext] = deque()
        self._event_count = 0

    @property
    def is_full(self) -> bool:
        return self._event_count > MAX_QUEUED_EVENTS

    def add_batch(self, context: OffloadContext) -> None:
        with self._lock:
            if self._is_queued(context):
                self._queue.append(context)
                self._event_count += len(context.verdicts)
            self._finish_batches(context)

    def count_replies(self, context: OffloadContext, event_count: int) -> None:
        with self._lock:
            context.pending_count -= event_count
            self._finish_batches(context)

    def _is_queued(self, context: OffloadContext) -> bool:
        return self._is_ordered and context.tracker.is_tracking

    def _finish_batches(self, changed_context: OffloadContext) -> None:
        if not (changed_context.pending_count or self._is_queued(changed_context)):
            self._finish(changed_context)
        while self._queue and not self._queue[0].pending_count:
            self._event_count -= len(self._queue[0].verdicts)
            self._finish(self._queue.popleft())
