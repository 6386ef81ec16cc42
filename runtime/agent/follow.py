"""`--follow`: reads a table as it grows, through renames and truncations.

Each read parses the new bytes from the table's last position, so no parser waits for input.
"""

import logging
import os
import time
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from attrs import evolve

from tcc.runtime.agent.chunks import Chunks, ReaderState
from tcc.runtime.agent.input_cursor import (
    Fingerprint,
    InputCursor,
    LogFile,
    LogProgress,
    compute_digest,
)
from tcc.runtime.agent.rotation import OpenLog, open_rotated_files
from tcc.runtime.agent.row_source import read_stream_rows
from tcc.runtime.errors import TccError
from tcc.runtime.files import STANDARD_INPUT
from tcc.runtime.input_stream import InputStoppedError, InputStream, open_input
from tcc.runtime.inputs.format_detection import find_data_files
from tcc.runtime.tables.position import TableCursor
from tcc.runtime.traffic.interface import is_interface

POLL_SECONDS = 0.1
SEARCH_SECONDS = 1.0  # between searches for rotated files, while the log itself has no rows
_READ_BYTES = 1 << 20
_MAX_UNPARSED_BYTES = 8 << 20  # above the parser's limit on a line

log = logging.getLogger(__name__)


class LogFollower:
    """Reads the log at `path`. `pattern` is a glob of its rotated files in other directories."""

    def __init__(
        self, state: ReaderState, path: Path, pattern: str | None, cursor: InputCursor | None
    ) -> None:
        _check_path(path)
        cursor = cursor or InputCursor()
        self._state, self._path, self._pattern, self._cursor = state, path, pattern, cursor
        self._file: OpenLog | None = None
        self._read_offset, self._search_time = cursor.table.position.offset, -float("inf")
        self._rowless_files: set[tuple[int, ...]] = set()  # the versions of finished ones

    def read_chunks(self) -> Chunks:
        """Yield chunks until the reader is stopped."""
        if not self._path.exists():
            log.warning(f"{self._path} does not exist: waiting for it")
        with suppress(InputStoppedError):
            while not self._state.is_stopped:
                yield from self._poll_log()
                yield None

    @property
    def _progress(self) -> LogProgress:
        assert self._cursor.log
        return self._cursor.log

    def _poll_log(self) -> Chunks:
        if not self._file or self._may_have_missed_copy(self._file):
            self._find_current_file()
        if not (file := self._file):
            time.sleep(POLL_SECONDS)
        elif (data := self._read_data(file)) is None:
            self._file = None
        elif data:
            yield from self._parse_data(data, is_final=False)
        elif not file.is_at(self._path) and (successor := self._find_successor(file)):
            while data := self._read_data(file):  # written before the writer switched files
                yield from self._parse_data(data, is_final=False)
            offset = self._cursor.table.position.offset
            data = os.pread(file.descriptor, self._read_offset - offset, offset)
            yield from self._parse_data(data, is_final=True)
            if not self._progress.current.has_rows:
                self._rowless_files.add(file.version)
            self._start_file(successor)
        else:
            time.sleep(POLL_SECONDS)

    def _read_data(self, file: OpenLog) -> bytes | None:
        """Return the unparsed bytes if there are new ones, or None if the file was truncated."""
        progress, offset = self._progress, self._cursor.table.position.offset
        status = os.fstat(file.descriptor)
        end = min(status.st_size, self._read_offset + _READ_BYTES)
        content = progress.current.content
        data = os.pread(file.descriptor, end - offset, offset) if end > self._read_offset else b""
        if end > content.size:
            content = evolve(content, size=end, digest=compute_digest(file.descriptor, end))
        if file.size < end or not file.has_content(progress.current):
            return None
        is_newest = progress.current.has_rows and file.is_at(self._path)
        since_ns = status.st_mtime_ns if is_newest else progress.since_ns
        current = evolve(progress.current, content=content)
        self._cursor.log = evolve(progress, current=current, since_ns=since_ns)
        self._read_offset = max(end, self._read_offset)
        return data

    def _parse_data(self, data: bytes, *, is_final: bool) -> Chunks:
        table = self._cursor.table
        # A writer without O_APPEND continues at its old offset after a truncation.
        text = data.lstrip(b"\0")
        offset = table.position.offset + len(data) - len(text)
        table.position = evolve(table.position, offset=offset, buffered_bytes=0)
        table.is_growing = not is_final
        stream = InputStream(
            BytesIO(text).read, self._path, lambda: self._state.is_stopped, is_file=False
        )
        stream.end_offset = offset
        for chunk in read_stream_rows(self._state, stream, "table", table):
            if not (progress := self._progress).current.has_rows:
                self._cursor.log = evolve(progress, current=evolve(progress.current, has_rows=True))
            yield chunk
        if self._read_offset - table.position.offset > _MAX_UNPARSED_BYTES:
            table.position = evolve(table.position, offset=self._read_offset)

    def _may_have_missed_copy(self, file: OpenLog) -> bool:
        """Return whether to search for a copy, as truncating a file with no rows leaves no sign."""
        if self._progress.current.has_rows or not file.is_at(self._path):
            return False
        return file.size > self._read_offset or self._is_search_due()

    def _is_search_due(self) -> bool:
        return time.monotonic() - self._search_time > SEARCH_SECONDS

    def _find_current_file(self) -> None:
        """Open the file that has the content read so far, or else the oldest unread one."""
        if not self._cursor.log:
            self._open_first_file()
            return
        current = self._progress.current
        files = self._open_unread_files()
        by_priority = sorted(
            files, key=lambda file: not current.has_rows or file.status.st_ino != current.inode
        )
        if match := next((file for file in by_priority if file.has_content(current)), None):
            self._file = match
            self._cursor.log = evolve(
                self._progress, current=evolve(current, inode=match.status.st_ino)
            )
        elif files:
            log.warning(
                f"{self._path} was rotated or truncated, and its old content is not found, so "
                "any rows that were left in it get no verdict. If rotated files are in another "
                "directory, name them with --rotated"
            )
            self._start_file(files[0])

    def _open_first_file(self) -> None:
        with suppress(FileNotFoundError):
            file, previous = OpenLog(self._path), None
            since_ns = file.status.st_mtime_ns
            for rotated in open_rotated_files(self._path, self._pattern, since_ns):
                previous = _describe_file(rotated, rotated.size)  # it predates the first run
            current = _describe_file(file, 0)
            self._cursor.log = LogProgress(current=current, previous=previous, since_ns=since_ns)
            self._cursor.group_index += 1
            self._file = file

    def _find_successor(self, file: OpenLog) -> OpenLog | None:
        """Return the file after `file`, once the writer has moved on."""
        has_data = False
        with suppress(FileNotFoundError):
            has_data = self._path.stat().st_size > 0
        is_copy = file.path != self._path  # it was opened after its rotation
        if not (has_data or is_copy or self._is_search_due()):
            return None
        current = self._progress.current
        files = self._open_unread_files()
        is_own = [other.status.st_ino == current.inode for other in files]
        if not any(is_own) and current.has_rows:
            is_own = [other.path != self._path and other.has_content(current) for other in files]
        later_files = files[is_own.index(True) + 1 :] if any(is_own) else files
        if any(other.status.st_size for other in later_files):
            return later_files[0]
        return None

    def _open_unread_files(self) -> list[OpenLog]:
        """Return the current file, if it still exists, and those after it."""
        progress, self._search_time = self._progress, time.monotonic()
        files = open_rotated_files(self._path, self._pattern, progress.since_ns)
        with suppress(FileNotFoundError):
            files.append(OpenLog(self._path))
        self._rowless_files &= {file.version for file in files}
        live = [file for file in files if file.path == self._path]
        rotated = [
            file for file in files if file not in live and file.version not in self._rowless_files
        ]
        if progress.previous:
            rotated = _skip_through(rotated, progress.previous, progress.current)
        # logrotate's copytruncate may be between its two steps.
        if live and rotated and rotated[-1].status.st_ino != progress.current.inode:
            is_prefix = live[0].has_content(_describe_file(rotated[-1], rotated[-1].size))
            rotated = rotated[:-1] if is_prefix else rotated
        return rotated + live

    def _start_file(self, file: OpenLog) -> None:
        progress, cursor = self._progress, self._cursor
        previous = progress.current if progress.current.has_rows else progress.previous
        cursor.log = evolve(progress, current=_describe_file(file, 0), previous=previous)
        cursor.table = TableCursor(cursor.table.position.move_to_next_file())
        cursor.group_index += 1
        self._read_offset = 0
        self._file = file


def _check_path(path: Path) -> None:
    """Raise unless `path` is a table in plain text, or may become one."""
    if not path.exists():
        is_valid = path != STANDARD_INPUT and path.parent.is_dir() and not is_interface(str(path))
    elif is_valid := path.is_file():
        with open_input(path) as stream:
            is_valid = not stream.is_compressed and find_data_files(path).format == "table"
    if not is_valid:
        raise TccError(f"--follow needs a table in an uncompressed text file, got {path}")


def _skip_through(files: list[OpenLog], previous: LogFile, current: LogFile) -> list[OpenLog]:
    """Return the `files` after `previous`, or all of them if it is not before `current`."""
    for index, file in enumerate(files):
        if current.has_rows and file.status.st_ino == current.inode and file.has_content(current):
            break
        is_whole = file.status.st_ino == previous.inode or file.size == previous.content.size
        if is_whole and file.has_content(previous):
            return files[index + 1 :]
    return files


def _describe_file(file: OpenLog, size: int) -> LogFile:
    content = Fingerprint(os.fsencode(file.path), size, compute_digest(file.descriptor, size))
    return LogFile(content=content, inode=file.status.st_ino)
