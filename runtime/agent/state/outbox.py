"""Stores a destination's lines before they are written, so that a restart completes the write.

A position counts the bytes of all lines that the state has ever held for the destination.
"""

import logging
import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from threading import Lock

from attrs import frozen

from tcc.runtime.agent.destinations import Destination, FileDestination
from tcc.runtime.agent.state.counted_pipe import CountedPipe, read_pipe_position
from tcc.runtime.agent.state.store import Counter, StateStore

_ANCHOR_BYTES = 256
_RESERVED_BYTES = 1 << 16  # of alerts, for each fsync
_FOREIGN_BYTES = 1 << 20  # that other writers may add to a file among the lines in doubt

log = logging.getLogger(__name__)


@frozen
class FileMark:
    """Identifies an output file, and its synced content."""

    path: bytes
    inode: int
    size: int
    modified_ns: int
    anchor: bytes  # the last bytes before `size`


@frozen
class OutboxRecord:
    position: int = 0  # every earlier line is written and synced
    file: FileMark | None = None


class Outbox:
    """A `LineWriter` for lines that `stage_lines` has taken and the store has committed.

    If a restart cannot tell whether a line arrived, it repeats a verdict, but not an alert.
    """

    def __init__(self, store: StateStore, destination: Destination, *, has_alerts: bool) -> None:
        self._store, self._destination, self._has_alerts = store, destination, has_alerts
        self._file = destination if isinstance(destination, FileDestination) else None
        self._key = "alerts" if has_alerts else "verdicts"
        self._counter = Counter.WRITTEN_ALERT_BYTES if has_alerts else Counter.WRITTEN_VERDICT_BYTES
        self._record = store.read_record(self._key, OutboxRecord) or OutboxRecord()
        self._chunk_ends = deque(int(key[-16:], 16) for key in store.list_keys(f"{self._key}/"))
        self._position = self._reserved_position = self._end_position = self._record.position
        self._pipe = CountedPipe(store)
        self._lock = Lock()  # alerts are retried on another thread

    def recover_lines(self, has_rebooted: bool) -> bytes:
        """Return the lines that the last run did not write, after completing a partial one."""
        keys = map(self._get_chunk_key, self._chunk_ends)
        lines = b"".join(self._store.read_bytes(key) or b"" for key in keys)
        end = self._chunk_ends[-1] if self._chunk_ends else self._record.position
        start, mark = end - len(lines), self._record.file
        old_path = _find_marked_file(mark) if mark else None
        position, is_intact = self._record.position, False
        if mark and old_path:
            is_intact = _is_intact(old_path, mark, len(lines), has_rebooted)
            status = old_path.stat()
            if status.st_ino == mark.inode and status.st_size < mark.size and not self._has_alerts:
                log.warning(
                    f"{old_path} was truncated, and its verdicts are not printed again: unless it "
                    "was rotated, redirect with >> or use --output"
                )
        if not is_intact:  # an intact file is the better evidence, since a counter is not synced
            is_reserved = self._has_alerts and has_rebooted
            counter = Counter.RESERVED_ALERT_BYTES if is_reserved else self._counter
            pipe_position = 0 if self._has_alerts else read_pipe_position(self._store)
            position = max(position, self._store.read_counter(counter), pipe_position)
        size = min(max(position - start, 0), len(lines))
        if size and lines[size - 1] != ord("\n"):
            size = lines.index(b"\n", size) + 1 if self._has_alerts else _find_line(lines, size)
        for path in filter(None, dict.fromkeys([old_path, self._get_path()])):
            with suppress(PermissionError):
                size = max(size, _complete_file(path, lines, is_intact and path == old_path))
        if self._file:
            self._file.seek_to_end()
        self._end_position = end
        self._set_position(start + size)
        self._store.put_record(self._key, OutboxRecord(self._position, self._mark_file()))
        return lines[size:]

    def stage_lines(self, lines: bytes | memoryview) -> None:
        """Stage `lines`, and the removal of those that are written, for the next commit."""
        with self._lock:
            if not lines and self._position == self._record.position:
                return
            if lines:
                self._end_position += len(lines)
                self._chunk_ends.append(self._end_position)
                self._store.put_bytes(self._get_chunk_key(self._end_position), lines)
            if self._file:
                with suppress(OSError):  # `write` reports it
                    self._file.reopen_if_rotated()
                try:
                    self._file.sync()
                except OSError:
                    if self._has_alerts:  # whose destination never stops the agent
                        return
                    raise
            self._record = OutboxRecord(self._position, self._mark_file())
            self._store.put_record(self._key, self._record)
            while self._chunk_ends and self._chunk_ends[0] <= self._position:
                self._store.delete_record(self._get_chunk_key(self._chunk_ends.popleft()))

    def find_write_end(self, lines: bytes | bytearray, start: int, end: int) -> int:
        return self._destination.find_write_end(lines, start, end)

    def write(self, data: bytes | bytearray | memoryview) -> int:
        with self._lock:
            if self._has_alerts:
                return self._write_alerts(data)
            file = self._file
            if file and not file.is_regular_file:
                size = self._pipe.write(file.descriptor, data, self._position)
                self._position += size
                if size:
                    return size
            size = self._destination.write(data)
            self._position += size
            self._store.write_counter(self._counter, self._position)
            return size

    def _write_alerts(self, data: bytes | bytearray | memoryview) -> int:
        """Count `data` as written before writing it, and take back what the destination refuses."""
        start, size = self._position, 0
        if (end := start + len(data)) > self._reserved_position:
            self._reserved_position = max(end, min(start + _RESERVED_BYTES, self._end_position))
            counter = Counter.RESERVED_ALERT_BYTES
            self._store.write_counter(counter, self._reserved_position, sync=True)
        self._store.write_counter(self._counter, end)
        self._position = end
        try:
            size = self._destination.write(data)
        finally:
            if size < len(data):
                self._set_position(start + size)
        return size

    def _set_position(self, position: int) -> None:
        self._position = self._reserved_position = position
        if self._has_alerts:
            self._store.write_counter(Counter.RESERVED_ALERT_BYTES, position)
        self._store.write_counter(self._counter, position, sync=True)
        if not self._has_alerts:
            self._store.write_counter(Counter.SENDFILE_OFFSET, 0)

    def _get_chunk_key(self, end_position: int) -> str:
        return f"{self._key}/{end_position:016x}"

    def _get_path(self) -> Path | None:
        return self._file.get_current_path() if self._file else None

    def _mark_file(self) -> FileMark | None:
        if path := self._get_path():
            with suppress(OSError):
                status = path.stat()
                anchor = _read_tail(path, status.st_size, _ANCHOR_BYTES)
                return FileMark(
                    os.fsencode(path), status.st_ino, status.st_size, status.st_mtime_ns, anchor
                )
        return None


def _find_marked_file(mark: FileMark) -> Path | None:
    """Return the file's path, which a rotation may have changed within its directory."""
    path = Path(os.fsdecode(mark.path))
    with suppress(OSError), os.scandir(path.parent) as entries:
        for entry in entries:
            is_file = entry.is_file(follow_symlinks=False)
            if is_file and entry.inode() == mark.inode and os.access(entry, os.R_OK):
                return Path(entry)
    return path if path.is_file() and os.access(path, os.R_OK) else None


def _is_intact(path: Path, mark: FileMark, line_bytes: int, has_rebooted: bool) -> bool:
    """Return whether the file's tail shows which lines since `mark` it has received."""
    status = path.stat()
    if status.st_ino != mark.inode or status.st_size > mark.size + line_bytes + _FOREIGN_BYTES:
        return False
    if not status.st_size and status.st_mtime_ns != mark.modified_ns and not has_rebooted:
        return False  # it was truncated, which an empty anchor cannot show
    return _read_tail(path, mark.size, _ANCHOR_BYTES) == mark.anchor


def _complete_file(path: Path, lines: bytes, is_intact: bool) -> int:
    """Return the size of the prefix of `lines` that reached `path`, completing a partial line."""
    if not lines:
        return 0
    size = path.stat().st_size
    tail = _read_tail(path, size, len(lines) + _FOREIGN_BYTES)
    tail_offset = size - len(tail)
    # A power failure can leave unwritten blocks, which read as zeros, anywhere in the last write.
    if is_intact and (zero_index := tail.find(b"\0", max(len(tail) - len(lines), 0))) >= 0:
        os.truncate(path, tail_offset + zero_index)
        tail = tail[:zero_index]
    *whole_lines, fragment = tail.split(b"\n")
    known_lines = set(lines.split(b"\n")[:-1])  # each has an id, so it is unique
    last_line = next(filter(known_lines.__contains__, reversed(whole_lines)), None)
    written_bytes = 0 if last_line is None else lines.rindex(last_line) + len(last_line) + 1
    # Truncating a partial line would make a log shipper read the whole file again.
    with path.open("ab") as file:
        if fragment and lines.startswith(fragment, written_bytes):
            line_end = lines.index(b"\n", written_bytes) + 1
            file.write(lines[written_bytes + len(fragment) : line_end])
            written_bytes = line_end
        elif fragment and written_bytes < len(lines):
            file.write(b"\n")
        file.flush()
        os.fsync(file.fileno())
    return written_bytes


def _find_line(lines: bytes, offset: int) -> int:
    """Return the start of the line that has the byte at `offset`."""
    return lines.rfind(b"\n", 0, offset) + 1


def _read_tail(path: Path, end: int, max_bytes: int) -> bytes:
    with path.open("rb") as file:
        return file.read(end - file.seek(max(end - max_bytes, 0)))
