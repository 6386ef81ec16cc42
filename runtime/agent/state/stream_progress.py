"""Stores the unanswered events of an interface or a pipe, which cannot be read again."""

import logging
import time
from threading import Condition
from typing import Any

import numpy as np
from attrs import evolve, frozen

from tcc.runtime.agent.agent import Agent
from tcc.runtime.agent.events import EventBatch
from tcc.runtime.agent.source import EventReader
from tcc.runtime.agent.state.progress import Batches, Ids
from tcc.runtime.agent.state.store import Counter, StateStore
from tcc.runtime.agent.state.stored_events import (
    StoredEvents,
    decode_array,
    encode_array,
    load_events,
    store_events,
)
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.features import Features

TRACKING_SECONDS = 1.0  # between copies of the tracked thresholds' state
_NO_IDS = np.zeros(0, np.int64)

log = logging.getLogger(__name__)


@frozen(kw_only=True)
class StreamRecord:
    next_id: int = 0
    pending_ids: bytes = encode_array(_NO_IDS)
    tracking: dict[str, Any] | None = None


class StreamProgress:
    cursor = None

    def __init__(self, store: StateStore, lock: Condition, features: Features) -> None:
        self._store, self._lock, self._features = store, lock, features
        record = store.read_record("stream", StreamRecord) or StreamRecord()
        unsaved_next_id = store.read_counter(Counter.UNSAVED_NEXT_ID)
        self._next_id = self._staged_next_id = max(record.next_id, unsaved_next_id)
        self._tracking, self._is_changed = record.tracking, bool(unsaved_next_id)
        self._new_batches: list[EventBatch] = []  # read since the last commit
        self._new_answers: list[Ids] = []
        # The key of each stored batch that has unanswered events, with their ids.
        self._pending: dict[str, Ids] = {}
        self._stored_batches: list[EventBatch] = []
        pending_ids = decode_array(record.pending_ids)
        if unsaved_next_id and len(pending_ids):
            log.warning(
                f"the last run could not write its state, so {len(pending_ids):,} stored events "
                "are discarded: it may have answered them"
            )
        self._load_batches(_NO_IDS if unsaved_next_id else pending_ids)

    def track_batches(self, batches: Batches, source: EventReader, agent: Agent) -> Batches:
        agent.deployment.restore_tracking_state(self._tracking)
        if event_count := sum(map(len, self._stored_batches)):
            log.info(f"classifying {event_count:,} events that the last run left unanswered")
        while self._stored_batches:
            yield self._stored_batches.pop(0)
        first_id, tracking_time = self._next_id, time.monotonic()
        for events in batches:
            if time.monotonic() - tracking_time > TRACKING_SECONDS:
                self._tracking = agent.deployment.get_tracking_state()
                tracking_time = time.monotonic()
            if not events:
                yield None
                continue
            numbered = evolve(events, ids=events.ids + first_id)
            with self._lock:
                self._next_id = max(self._next_id, int(numbered.ids.max()) + 1)
                self._new_batches.append(numbered)
            yield numbered
        self._tracking, self._is_changed = agent.deployment.get_tracking_state(), True

    def find_new_rows(self, ids: Ids) -> None:
        return None

    def add_answers(self, ids: Ids) -> None:
        self._new_answers.append(ids)
        # Most batches are answered whole before the next is read, and need not stay in memory.
        if self._new_batches and self._new_batches[-1].ids is ids:
            del self._new_batches[-1], self._new_answers[-1]
        self._is_changed = True

    def stage_changes(self) -> None:
        if not (self._is_changed or self._new_batches):
            return
        answered_ids = np.concatenate([_NO_IDS, *self._new_answers])
        groups = [*self._pending.values(), *(events.ids for events in self._new_batches)]
        ids = np.concatenate([_NO_IDS, *groups])
        is_pending = ~np.isin(ids, answered_ids)
        masks = iter(np.split(is_pending, np.cumsum([len(group) for group in groups])))
        for key, stored_ids in list(self._pending.items()):
            self._set_pending(key, stored_ids[next(masks)])
        for events in self._new_batches:
            if len(rows := np.flatnonzero(next(masks))):
                key = f"pending/{events.ids[rows[0]]:016x}"
                self._store.put_record(key, store_events(events.select_rows(rows)))
                self._set_pending(key, events.ids[rows])
        pending_ids, self._staged_next_id = encode_array(ids[is_pending]), self._next_id
        record = StreamRecord(
            next_id=self._next_id, pending_ids=pending_ids, tracking=self._tracking
        )
        self._store.put_record("stream", record)
        self._new_batches, self._new_answers, self._is_changed = [], [], False

    def continue_unsaved(self) -> bool:
        self._store.write_counter(Counter.UNSAVED_NEXT_ID, self._staged_next_id, sync=True)
        return True

    def confirm_saved(self) -> None:
        self._store.write_counter(Counter.UNSAVED_NEXT_ID, 0, sync=True)

    def _set_pending(self, key: str, ids: Ids) -> None:
        if len(ids):
            self._pending[key] = ids
        else:
            self._pending.pop(key, None)
            self._store.delete_record(key)

    def _load_batches(self, pending_ids: Ids) -> None:
        kept_count, reason = 0, ""
        for key in self._store.list_keys("pending/"):
            stored = self._store.read_record(key, StoredEvents)
            assert stored
            ids = decode_array(stored.ids)
            rows = np.flatnonzero(np.isin(ids, pending_ids))
            self._set_pending(key, ids[rows])
            try:
                self._stored_batches.append(load_events(stored, self._features).select_rows(rows))
            except TccError as error:
                kept_count, reason = kept_count + len(rows), str(error)
        if kept_count:
            log.warning(
                f"{kept_count:,} unanswered events stay in {self._store.directory} until an "
                f"agent starts with their build, since this one cannot read them: {reason}"
            )
