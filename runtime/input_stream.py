"""A decompressed byte stream from a file or a pipe, with lookahead and a stop condition."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from select import select

from tcc.runtime import compression, files
from tcc.runtime.errors import TccError
from tcc.runtime.files import STANDARD_INPUT, check_size, get_input_name

_POLL_SECONDS = 0.1
_PIPE_BYTES = 1 << 20  # Linux's default limit on a pipe's capacity
_DRAIN_BYTES = 16 << 20  # of decompressed data from a pipe, after a stop
_READ_BYTES = 1 << 20
_MAX_UNCHECKED_RATIO = 30  # above a table's compression ratio; such data is quick to measure


class InputStoppedError(Exception):
    """Raised when reading is stopped before the end of an input."""


class PipeTimeoutError(Exception):
    """Raised when a pipe has no data by a read's deadline. No data is lost."""


class _Pipe(io.RawIOBase):
    """Reads a pipe until `is_stopped()`, and then only the data that it already holds."""

    def __init__(self, descriptor: int, is_stopped: Callable[[], bool]) -> None:
        self.deadline, self.read_bytes = inf, 0
        self._descriptor, self._is_stopped, self._drain_bytes = descriptor, is_stopped, _PIPE_BYTES
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):  # a fast writer then fills larger batches
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview, /) -> int:  # type: ignore[override]
        while not self._is_stopped():
            timeout_seconds = min(max(self.deadline - time.monotonic(), 0), _POLL_SECONDS)
            if self._wait_for_data(timeout_seconds):
                return self._read_available(buffer)
            if timeout_seconds < _POLL_SECONDS:
                raise PipeTimeoutError
        count = self._read_available(buffer[: self._drain_bytes]) if self._wait_for_data(0) else 0
        self._drain_bytes = self._drain_bytes - count if count else 0
        return count

    def _wait_for_data(self, timeout_seconds: float) -> bool:
        return bool(select([self._descriptor], [], [], timeout_seconds)[0])

    def _read_available(self, buffer: memoryview) -> int:
        self.read_bytes += (count := os.readv(self._descriptor, [buffer]))
        return count


class InputStream(compression.PrefixedStream):
    """A raw stream of the content of `path`, with lookahead. `read` returns b"" only at EOF."""

    def __init__(
        self,
        read: Callable[[int], bytes],
        path: Path,
        is_stopped: Callable[[], bool] = lambda: False,
        *,
        is_file: bool,
        pipe: _Pipe | None = None,
    ) -> None:
        self.path, self.is_file, self.is_stopped = path, is_file, is_stopped
        self.name, self.is_compressed = get_input_name(path), False
        self._pipe, self._copied_bytes = pipe, 0  # those that `read_into` has returned
        self.end_offset, self._read_source = 0, read  # the offset after the data read from `read`
        self.seek_source: Callable[[int], object] | None = None
        super().__init__(self._read_and_count)

    @property
    def offset(self) -> int:
        """The offset in the content of the next byte to be returned."""
        return self.end_offset - len(self._prefix)

    def skip_to(self, offset: int) -> None:
        """Move forward to `offset`, by reading if the source cannot seek."""
        if self.seek_source and offset > self.offset:
            self.seek_source(offset)
            self.end_offset, self._prefix = offset, b""
        while offset > self.offset and self._read_bytes(min(offset - self.offset, _READ_BYTES)):
            pass

    def _read_and_count(self, size: int) -> bytes:
        data = self._read_source(size)
        self.end_offset += len(data)
        return data

    def peek(self, size: int) -> bytes:
        """Return the next `size` bytes without consuming them, or fewer at the end of the input."""
        chunks, buffered_bytes = [self._prefix], len(self._prefix)
        while buffered_bytes < size and (chunk := self._read(size - buffered_bytes)):
            chunks.append(chunk)
            buffered_bytes += len(chunk)
        self._prefix = b"".join(filter(None, chunks))
        return self._prefix[:size]

    def read_chunk(self, size: int) -> bytes:
        """Return up to `size` bytes. From a pipe, return only those that are available."""
        if self.is_file:
            self.peek(size)
        return self._read_bytes(size)

    def read_into(self, buffer: memoryview, deadline: float = inf) -> int:
        """Read once, or raise `PipeTimeoutError` at `deadline`, a time of the monotonic clock.

        An uncompressed pipe is read with no intermediate copy, once its buffered data is used up.
        """
        if pipe := self._pipe:
            pipe.deadline = deadline
        is_direct = pipe and not self.is_compressed and pipe.read_bytes == self._copied_bytes
        count = pipe.readinto(buffer) if pipe and is_direct else self.readinto(buffer)
        self._copied_bytes += count
        return count

    @contextmanager
    def spool_to_file(self) -> Iterator[Path]:
        """Yield a seekable file with the content, for formats whose index is at the end."""
        if self.is_file and not self.is_compressed:
            yield self.path
            return
        from tempfile import NamedTemporaryFile  # it would delay the agent's start

        with NamedTemporaryFile(prefix="tcc-") as spool_file:
            while data := self.read_chunk(_READ_BYTES):
                check_size(self.path, spool_file.tell() + len(data))
                spool_file.write(data)
            spool_file.flush()
            yield Path(spool_file.name)


@contextmanager
def open_input(
    path: Path, is_stopped: Callable[[], bool] = lambda: False, *, limit_size: bool = False
) -> Iterator[InputStream]:
    """Yield an `InputStream` of the decompressed content of `path`.

    Once `is_stopped()` is true, a pipe ends after its buffered data, and a file with unread data
    raises `InputStoppedError`. With `limit_size`, a file must not exceed `MAX_INPUT_BYTES`.
    """
    is_file = path != STANDARD_INPUT and path.is_file()
    with path.open("rb", buffering=0) if is_file else _open_pipe(path) as file:
        pipe = None if is_file else _Pipe(file.fileno(), is_stopped)
        source: io.BufferedReader = io.BufferedReader(pipe or file)
        stream = compression.open_decompressed(source)
        file_bytes = path.stat().st_size if is_file and limit_size else 0
        check_size(path, file_bytes)
        read_bytes, drain_bytes = 0, _DRAIN_BYTES
        is_measured = stream is source or not file_bytes

        def read_decompressed(size: int) -> bytes:
            nonlocal read_bytes, drain_bytes, is_measured
            try:
                data = stream.read1(size) if drain_bytes > 0 else b""
            except compression.TruncatedDataError:
                if is_file or not is_stopped():
                    raise
                return b""
            if data and is_stopped():
                if is_file:
                    raise InputStoppedError
                drain_bytes -= len(data)
            read_bytes += len(data)
            if not is_measured:
                ratio = read_bytes / file.tell()
                if ratio > _MAX_UNCHECKED_RATIO or ratio * file_bytes > files.MAX_INPUT_BYTES:
                    is_measured = True
                    _check_decompressed_size(path)
            return data

        input_stream = InputStream(read_decompressed, path, is_stopped, is_file=is_file, pipe=pipe)
        input_stream.is_compressed = stream is not source
        input_stream.seek_source = source.seek if is_file and stream is source else None
        try:
            yield input_stream
        except compression.DecompressionError as error:
            raise TccError(f"{input_stream.name} has {error}") from None


def read_head(path: Path, size: int) -> bytes:
    with open_input(path) as stream:
        return stream.peek(size)


def _check_decompressed_size(path: Path) -> None:
    """Check the decompressed size of `path` in constant memory, by discarding the data."""
    with open_input(path) as stream:
        size_bytes = 0
        while data := stream.read_chunk(_READ_BYTES):
            size_bytes += len(data)
            check_size(path, size_bytes)


def _open_pipe(path: Path) -> io.FileIO:
    if path == STANDARD_INPUT:
        return io.FileIO(0, closefd=False)
    # Without O_NONBLOCK, opening a named pipe blocks for a writer, even after a stop signal.
    return io.FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
