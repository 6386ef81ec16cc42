"""Records how far files or a log have been answered, and skips those events in the next run.

A checkpoint is taken while no event awaits a verdict. The reader resumes at or before it. Later
events that have a verdict are known by their ids, which are the same in every run.
"""

import logging
import os
import time
from hashlib import blake2b
from threading import Condition
from typing import Any

import numpy as np
from attrs import Factory, evolve, frozen
from numpy.typing import NDArray

from tcc.runtime.agent.agent import Agent
from tcc.runtime.agent.events import EventBatch
from tcc.runtime.agent.input_cursor import Fingerprint, InputCursor, LogProgress
from tcc.runtime.agent.settings import AgentSettings
from tcc.runtime.agent.source import EventReader
from tcc.runtime.agent.state.progress import Batches, Ids
from tcc.runtime.agent.state.store import StateStore
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.features import Features
from tcc.runtime.tables.position import TableCursor, TablePosition
from tcc.runtime.traffic.options import describe_extraction

# The interval doubles from the first to the second, so that even a short run makes progress.
MIN_CHECKPOINT_SECONDS, MAX_CHECKPOINT_SECONDS = 0.05, 1.0
_IDLE_POLL_SECONDS = 0.01

log = logging.getLogger(__name__)


@frozen(kw_only=True)
class Checkpoint:
    group: tuple[Fingerprint, ...] = ()
    is_complete: bool = False
    position: TablePosition = Factory(TablePosition)
    position_count: int = 0  # of events before `position`, from all groups
    event_count: int = 0  # before the checkpoint, in reading order
    tracking: dict[str, Any] | None = None  # the state of the tracked thresholds
    numbering: str = ""  # as `describe_numbering` gives it


@frozen(kw_only=True)
class ProgressRecord:
    checkpoint: Checkpoint = Factory(Checkpoint)
    log: LogProgress | None = None  # newer than the checkpoint, so that it covers every answer
    first_id: int = 0
    answered_bits: bytes = b""


class IdSet:
    """A set of all ids below `first_id`, and of a bitmap's worth from there."""

    def __init__(self, first_id: int, bits: bytes = b"") -> None:
        self.first_id = first_id
        flags = np.unpackbits(np.frombuffer(bits, np.uint8)).view(np.bool_)
        self._flags = np.trim_zeros(flags, "b")
        self.end_id = first_id + len(self._flags)  # above every member

    def add_ids(self, ids: Ids) -> None:
        self.end_id = max(self.end_id, int(ids.max()) + 1)
        if (missing_count := self.end_id - self.first_id - len(self._flags)) > 0:
            padding = np.zeros(missing_count + len(self._flags), np.bool_)
            self._flags = np.concatenate([self._flags, padding])
        self._flags[ids - self.first_id] = True

    def contains_ids(self, ids: Ids) -> NDArray[np.bool_]:
        is_member, in_bitmap = ids < self.first_id, (ids >= self.first_id) & (ids < self.end_id)
        is_member[in_bitmap] = self._flags[ids[in_bitmap] - self.first_id]
        return is_member

    def pack_bits(self) -> bytes:
        """Advance `first_id` to the first id that is not a member, and return the bitmap."""
        flags = self._flags[: self.end_id - self.first_id]
        skipped_count = len(flags) if flags.all() else int(flags.argmin())
        self.first_id, self._flags = self.first_id + skipped_count, self._flags[skipped_count:]
        return np.packbits(flags[skipped_count:]).tobytes()


class FileProgress:
    def __init__(
        self, store: StateStore, lock: Condition, features: Features, settings: AgentSettings
    ) -> None:
        self._store, self._lock, self._settings = store, lock, settings
        record = store.read_record("progress", ProgressRecord) or ProgressRecord()
        self._checkpoint = start = record.checkpoint
        self._log, self._answered = record.log, IdSet(record.first_id, record.answered_bits)
        self._resumed_end_id, self._features = self._answered.end_id, features
        finished = (store.read_record(key, Fingerprint) for key in store.list_keys("file/"))
        self.cursor = InputCursor(
            group=start.group,
            is_complete=start.is_complete,
            table=TableCursor(start.position),
            log=record.log,
            finished={file.path: file for file in finished if file},
        )
        self._first_new_id = self._answered.end_id
        self._file_changes: dict[bytes, Fingerprint | None] = {}
        self._pending_count, self._is_changed = 0, False
        self._id_offset = self._read_count = start.position_count
        self._latest = start  # the reader's position, for the next checkpoint
        self._group_index = 0

    def track_batches(self, batches: Batches, source: EventReader, agent: Agent) -> Batches:
        start, interval_seconds = self._checkpoint, MIN_CHECKPOINT_SECONDS
        agent.deployment.restore_tracking_state(start.tracking)
        # Tracked thresholds depend on every event after the checkpoint, answered or not.
        is_tracking = agent.deployment.get_tracking_state() is not None
        checkpoint_time, is_first = time.monotonic(), True
        for events in batches:
            if source.is_stopped:  # a stop also ends the open flows early, unlike the next run
                source.report_unread_input()
                break
            if self.cursor.group_index != self._group_index:
                yield from self._start_group(agent)
            elif is_first and self._read_count < self._resumed_end_id:
                self._check_numbering(start)
            is_first = False
            self._follow_cursor()
            is_upgrade = events and events.features is not self._features
            if is_upgrade or time.monotonic() - checkpoint_time > interval_seconds:
                self._features = (events and events.features) or self._features
                self._take_checkpoint(agent)
                checkpoint_time = time.monotonic()
                interval_seconds = min(2 * interval_seconds, MAX_CHECKPOINT_SECONDS)
            yield events and self._select_events(events, start.event_count if is_tracking else None)
        if not source.is_stopped:
            if self.cursor.group_index != self._group_index:
                yield from self._start_group(agent)
            self._follow_cursor()
            self._latest = evolve(self._latest, is_complete=True)
            if start.event_count and self._answered.end_id == self._first_new_id:
                log.info(f"--state {self._store.directory} has already answered this input")
        self._take_checkpoint(agent)

    def find_new_rows(self, ids: Ids) -> NDArray[np.intp] | None:
        if ids.min(initial=self._resumed_end_id) >= self._resumed_end_id:
            return None
        rows = np.flatnonzero(~self._answered.contains_ids(ids))
        self._pending_count -= len(ids) - len(rows)
        return rows

    def add_answers(self, ids: Ids) -> None:
        self._answered.add_ids(ids)
        self._pending_count -= len(ids)
        self._is_changed = True

    def stage_changes(self) -> None:
        if not self._is_changed:
            return
        bits = self._answered.pack_bits()
        record = ProgressRecord(
            checkpoint=self._checkpoint,
            log=self._log,
            first_id=self._answered.first_id,
            answered_bits=bits,
        )
        self._store.put_record("progress", record)
        for path, file in self._file_changes.items():
            key = f"file/{blake2b(path, digest_size=16).hexdigest()}"
            self._store.put_record(key, file) if file else self._store.delete_record(key)
        self._file_changes, self._is_changed = {}, False

    def continue_unsaved(self) -> bool:
        return False  # the input is on disk, so stopping loses nothing

    def confirm_saved(self) -> None:
        pass

    def _select_events(self, events: EventBatch, skipped_count: int | None) -> EventBatch:
        """Number `events`, and remove the answered ones among the first `skipped_count` read."""
        events = evolve(events, ids=events.ids + self._id_offset)
        first_index, self._read_count = self._read_count, self._read_count + len(events)
        with self._lock:
            if events.ids.min() < self._resumed_end_id:
                is_skipped = self._answered.contains_ids(events.ids)
                if skipped_count is not None:
                    is_skipped[max(skipped_count - first_index, 0) :] = False
                events = events.select_rows(np.flatnonzero(~is_skipped))
            self._pending_count += len(events)
        return events

    def _start_group(self, agent: Agent) -> Batches:
        """Take a checkpoint at the start of the cursor's group, before it has any answer."""
        while not self._wait_for_answers(agent):  # from the build before an upgrade
            time.sleep(_IDLE_POLL_SECONDS)
            yield None
        # The last group may have had answers that this run did not read.
        first_id = max(self._read_count, self._answered.end_id)
        self._id_offset += first_id - self._read_count
        self._read_count, self._group_index = first_id, self.cursor.group_index
        self._latest = Checkpoint(position=self.cursor.table.position, position_count=first_id)
        with self._lock:
            self._answered, self._resumed_end_id = IdSet(first_id), 0
            self._follow_cursor()
            self._save_checkpoint(agent)

    def _follow_cursor(self) -> None:
        cursor = self.cursor
        if cursor.table.position is not self._latest.position:
            position, count = cursor.table.position, self._read_count
            self._latest = evolve(self._latest, position=position, position_count=count)
        self._latest = evolve(self._latest, group=cursor.group, is_complete=cursor.is_complete)
        with self._lock:
            self._is_changed |= self._log != cursor.log
            self._log = cursor.log
            self._file_changes |= {key: cursor.finished.get(key) for key in cursor.changed_paths}
            cursor.changed_paths.clear()

    def _take_checkpoint(self, agent: Agent) -> None:
        is_past_checkpoint = self._read_count >= self._checkpoint.event_count
        if is_past_checkpoint and self._wait_for_answers(agent):
            with self._lock:
                self._save_checkpoint(agent)

    def _save_checkpoint(self, agent: Agent) -> None:
        checkpoint = evolve(
            self._latest,
            event_count=self._read_count,
            tracking=agent.deployment.get_tracking_state(),
            numbering=describe_numbering(self._features, self._settings),
        )
        self._is_changed |= checkpoint != self._checkpoint or bool(self._file_changes)
        self._checkpoint = checkpoint

    def _wait_for_answers(self, agent: Agent) -> bool:
        """Wait for the running build's verdicts, and return whether every event has one."""
        if agent.deployment.offloader:
            agent.deployment.offloader.drain_backlog()
        return not self._pending_count

    def _check_numbering(self, start: Checkpoint) -> None:
        if start.numbering != describe_numbering(self._features, self._settings):
            file = self._log.current.content if self._log else start.group[0]
            raise TccError(
                f"--state {self._store.directory} is partway through {os.fsdecode(file.path)}, "
                "with a build, --filter or --max-open that gives other events: finish it with "
                "those, or use another state directory"
            )


def describe_numbering(features: Features, settings: AgentSettings) -> str:
    """Return a digest of what decides which events an input has, and so their ids."""
    columns = sorted((column.name, type(column).__name__) for column in features.columns)
    extraction = describe_extraction(features.extractor)
    text = repr((extraction, columns, settings.filter, settings.max_open))
    return blake2b(text.encode(), digest_size=16).hexdigest()
