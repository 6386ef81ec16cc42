"""Commits verdicts together with the input's progress, and only then writes them.

A restart therefore finds each event either unanswered, or answered with its lines in an outbox.
"""

import logging
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import Condition, Thread

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.runtime.agent.destinations import FileDestination, write_lines
from tcc.runtime.agent.outputs import AgentOutputs, OutputBatch
from tcc.runtime.agent.settings import AgentSettings
from tcc.runtime.agent.source import detect_input_kind
from tcc.runtime.agent.state.file_progress import FileProgress
from tcc.runtime.agent.state.outbox import Outbox
from tcc.runtime.agent.state.progress import Ids, InputProgress
from tcc.runtime.agent.state.rejected_log import RejectedLog
from tcc.runtime.agent.state.store import CommitError, Counter, StateStore
from tcc.runtime.agent.state.stream_progress import StreamProgress
from tcc.runtime.artifact.manifest import Artifact
from tcc.runtime.atomic import report_write_errors
from tcc.runtime.errors import TccError

COMMIT_SECONDS = 0.1
COMMIT_BYTES = 2 << 20  # of lines, which start a commit early; twice as many block the caller
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
_INPUT_NAMES = {"files": "files", "log": "a log with --follow", "stream": "an interface or a pipe"}

log = logging.getLogger(__name__)


@frozen
class RunRecord:
    input_kind: str
    build_id: str
    boot_id: str


class Journal:
    """The `VerdictSink` of an agent with a state. It commits and writes on its own thread."""

    def __init__(
        self,
        store: StateStore,
        outputs: AgentOutputs,
        artifact: Artifact,
        inputs: Sequence[Path],
        settings: AgentSettings,
    ) -> None:
        self._store, self._alerts, self._lock = store, outputs.alerts, Condition()
        self._batches: list[OutputBatch] = []
        # Lines fill one buffer while the other is written. Reusing them avoids page faults.
        self._lines, self._written_lines = bytearray(), bytearray()
        self._line_bytes, self._buffered_bytes, self._is_closing = 0, 0, False
        self._failure: BaseException | None = None
        self.is_saving = not store.read_counter(Counter.UNSAVED_NEXT_ID)
        kind = detect_input_kind(inputs, settings)
        input_kind = "stream" if kind in ("pipe", "interfaces") else kind
        run = RunRecord(input_kind, artifact.manifest.build_id, _read_boot_id())
        has_rebooted = _check_last_run(store, run)
        self.progress: InputProgress = (
            StreamProgress(store, self._lock, artifact.features)
            if run.input_kind == "stream"
            else FileProgress(store, self._lock, artifact.features, settings)
        )
        if not outputs.output:
            outputs.output = FileDestination("standard output", descriptor=sys.stdout.fileno())
        self._output_name = outputs.output.name
        self._verdict_outbox = Outbox(store, outputs.output, has_alerts=False)
        with report_write_errors(self._output_name):
            self._recovered_lines = self._verdict_outbox.recover_lines(has_rebooted)
        if line_count := self._recovered_lines.count(b"\n"):
            log.info(f"writing {line_count:,} verdicts that the last run left in its state")
        self._alert_outbox, self._recovered_alerts = None, b""
        if self._alerts:
            self._alert_outbox = Outbox(store, self._alerts.destination, has_alerts=True)
            self._alerts.queue.writer = self._alert_outbox
            with report_write_errors(self._alerts.destination.name):
                self._recovered_alerts = self._alert_outbox.recover_lines(has_rebooted)
        self._rejected = None
        if outputs.rejected_writer:
            self._rejected = RejectedLog(store, outputs.rejected_writer, self._commit_changes)
            self._rejected.recover_events(artifact.features)
        store.put_record("run", run)
        self._thread = Thread(target=self._run_loop, name="journal", daemon=True)
        self._thread.start()

    def find_new_rows(self, ids: Ids) -> NDArray[np.intp] | None:
        with self._lock:
            return self.progress.find_new_rows(ids)

    def write_batch(self, batch: OutputBatch) -> None:
        with self._lock:
            self._lock.wait_for(lambda: self._failure or self._buffered_bytes < 2 * COMMIT_BYTES)
            self.run_timers()
            self.progress.add_answers(batch.ids)
            self._batches.append(evolve(batch, lines=b""))
            start, self._line_bytes = self._line_bytes, self._line_bytes + len(batch.lines)
            self._lines += bytes(max(self._line_bytes - len(self._lines), 0))
            memoryview(self._lines)[start : self._line_bytes] = batch.lines
            self._buffered_bytes += len(batch.lines)
            self._buffered_bytes += batch.rejected.inputs.nbytes if batch.rejected else 0
            if self._buffered_bytes >= COMMIT_BYTES:
                self._lock.notify_all()

    def run_timers(self) -> None:
        """Raise any error of the journal's thread."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Commit and write what is left, unless a second Ctrl-C is being handled."""
        with self._lock:
            if self._is_closing:
                return
            self._is_closing = True
            self._lock.notify_all()
        if not isinstance(sys.exception(), KeyboardInterrupt):
            self._thread.join()
            self._store.close()
            self.run_timers()

    def _run_loop(self) -> None:
        try:
            is_final = False
            while not is_final:
                deadline = time.monotonic() + COMMIT_SECONDS
                is_final = self._is_closing
                self._commit_and_write(is_final)
                with self._lock:
                    self._lock.wait_for(
                        lambda: self._is_closing or self._buffered_bytes >= COMMIT_BYTES,
                        deadline - time.monotonic(),
                    )
            if self._alerts:
                self._alerts.close(is_queue_saved=self.is_saving)
            self._stage_lines(b"", b"")
            self._commit_changes()
        except BaseException as error:
            with self._lock:
                self._failure = error
                self._lock.notify_all()

    def _commit_and_write(self, is_final: bool) -> None:
        with self._lock:
            batches, self._batches, self._buffered_bytes = self._batches, [], 0
            lines, size = self._lines, self._line_bytes
            self._lines, self._written_lines, self._line_bytes = self._written_lines, lines, 0
            self.progress.stage_changes()
            self._lock.notify_all()
        alerts = b""
        if self._alerts:
            alerts = self._alerts.limit_alerts([line for batch in batches for line in batch.alerts])
        self._stage_lines(memoryview(lines)[:size], alerts)
        if self._rejected:
            self._rejected.stage_batches(batches)
        self._commit_changes()
        with report_write_errors(self._output_name):
            write_lines(self._verdict_outbox, self._recovered_lines, len(self._recovered_lines))
            self._recovered_lines = b""
            write_lines(self._verdict_outbox, lines, size)
        if self._alerts and (alerts := self._recovered_alerts + alerts):
            self._recovered_alerts = b""
            self._alerts.send_lines(alerts)
        if self._rejected:
            self._rejected.save_batches(is_final=is_final)

    def _stage_lines(self, lines: bytes | memoryview, alerts: bytes) -> None:
        with report_write_errors(self._output_name):
            self._verdict_outbox.stage_lines(lines)
        if self._alert_outbox:
            self._alert_outbox.stage_lines(alerts)

    def _commit_changes(self) -> None:
        try:
            self._store.commit()
        except CommitError as error:
            if not self.progress.continue_unsaved():
                raise
            if self.is_saving:
                log.warning(f"{error}. Verdicts continue, but a kill would now lose pending events")
            self.is_saving = False
        else:
            if not self.is_saving:
                self.progress.confirm_saved()
                log.info("the state is being saved again")
            self.is_saving = True


def open_journal(
    outputs: AgentOutputs, artifact: Artifact, inputs: Sequence[Path], settings: AgentSettings
) -> Journal:
    """Recover the last run's output, and make a journal the sink of `outputs`."""
    assert settings.state
    store = StateStore(settings.state)
    try:
        outputs.sink = journal = Journal(store, outputs, artifact, inputs, settings)
    except BaseException:
        store.close()
        raise
    return journal


def _check_last_run(store: StateStore, run: RunRecord) -> bool:
    """Raise unless `run` can continue the last one. Return whether the machine has rebooted."""
    last_run = store.read_record("run", RunRecord) or run
    if last_run.input_kind != run.input_kind:
        raise TccError(
            f"--state {store.directory} belongs to an agent that reads "
            f"{_INPUT_NAMES[last_run.input_kind]}, not {_INPUT_NAMES[run.input_kind]}: use another "
            "state directory"
        )
    if last_run.build_id != run.build_id:
        log.warning(
            f"the last run started with build {last_run.build_id}: events that have no verdict yet "
            f"get one from build {run.build_id}"
        )
    return last_run.boot_id != run.boot_id or not run.boot_id


def _read_boot_id() -> str:
    with suppress(OSError):
        return _BOOT_ID_PATH.read_text()
    return ""
