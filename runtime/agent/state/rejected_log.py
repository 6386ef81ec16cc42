"""Keeps rejected events in the store until a file has them, so that each is saved exactly once."""

import logging
import os
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from tcc.runtime.agent.outputs import OutputBatch
from tcc.runtime.agent.rejected_writer import RejectedWriter, merge_batches, publish_file
from tcc.runtime.agent.state.store import Counter, StateStore
from tcc.runtime.agent.state.stored_events import StoredInputs, load_inputs, store_inputs
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.batch import InputBatch
from tcc.runtime.inputs.features import Features

log = logging.getLogger(__name__)


class RejectedLog:
    """Feeds `writer`. One commit both removes a file's events and records its staged path."""

    def __init__(
        self, store: StateStore, writer: RejectedWriter, commit: Callable[[], None]
    ) -> None:
        self._store, self._writer, self._commit = store, writer, commit
        self._staged: list[tuple[str, InputBatch, Features]] = []
        self._unsaved_keys: deque[str] = deque()  # of the batches that `writer` has
        keys = store.list_keys("rejected/")
        self._next_index = int(keys[-1][-16:], 16) + 1 if keys else 0
        writer.on_flush = self._commit_file

    def recover_events(self, features: Features) -> None:
        """Stage the events that the last run left, and remove its temporary files."""
        store, writer = self._store, self._writer
        if staged_path := store.read_record("rejected-file", bytes):
            with suppress(FileNotFoundError):
                publish_file(Path(os.fsdecode(staged_path)))
            store.delete_record("rejected-file")
        writer.staging_name = store.read_record("staging-name", str) or writer.staging_name
        store.put_record("staging-name", writer.staging_name)
        shutil.rmtree(writer.directory / writer.staging_name, ignore_errors=True)
        is_stale, kept_count = store.read_counter(Counter.UNSAVED_NEXT_ID), 0
        for key in store.list_keys("rejected/"):
            stored = store.read_record(key, StoredInputs)
            assert stored
            if is_stale:  # the last run went on without its state, and may have saved them
                store.delete_record(key)
                continue
            try:
                self._staged.append((key, load_inputs(stored, features), features))
            except TccError:
                kept_count += stored.event_count
        if kept_count:
            log.warning(f"{kept_count:,} rejected events stay in the state until their build runs")

    def stage_batches(self, batches: Sequence[OutputBatch]) -> None:
        for _, run in groupby(batches, lambda batch: id(batch.features)):
            outputs = list(run)
            features = outputs[0].features
            for batch in merge_batches([output.rejected for output in outputs if output.rejected]):
                key, self._next_index = f"rejected/{self._next_index:016x}", self._next_index + 1
                self._store.put_record(key, store_inputs(batch, features))
                self._staged.append((key, batch, features))

    def save_batches(self, *, is_final: bool) -> None:
        """Pass the batches to the writer, once they are committed."""
        for key, batch, features in self._staged:
            self._unsaved_keys.append(key)
            self._writer.add_batch(batch, features)
        self._staged = []
        self._writer.flush() if is_final else self._writer.flush_if_due()

    def _commit_file(self, batch_count: int, staged_path: Path | None) -> None:
        for _ in range(batch_count):
            self._store.delete_record(self._unsaved_keys.popleft())
        if staged_path:
            self._store.put_record("rejected-file", os.fsencode(staged_path.absolute()))
            self._commit()
            self._store.delete_record("rejected-file")
