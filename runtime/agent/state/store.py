"""The state directory: a transactional key-value store, and a few counters outside it."""

import ctypes
import fcntl
import mmap
import os
import sqlite3
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

import lz4.frame
import msgspec

from tcc.runtime.atomic import report_write_errors, sync_path
from tcc.runtime.errors import TccError

FORMAT_VERSION = 1
DATABASE_NAME, COUNTERS_NAME = "state.sqlite", "counters"
LOCK_TIMEOUT_SECONDS = 1.0  # a killed agent holds its lock until the kernel has freed its memory
_COUNTER = struct.Struct("<q")
_PRAGMAS = (
    "locking_mode = EXCLUSIVE",  # no shared memory file, whose mapping would fault on a full disk
    "journal_mode = WAL",
    "synchronous = FULL",
    "secure_delete = OFF",
    f"journal_size_limit = {8 << 20}",
)

T = TypeVar("T")


class Counter(IntEnum):
    """A number that changes between commits, too often for a transaction or when none can run."""

    WRITTEN_VERDICT_BYTES, WRITTEN_ALERT_BYTES, RESERVED_ALERT_BYTES, UNSAVED_NEXT_ID = range(4)
    SENDFILE_OFFSET = 4


class CommitError(TccError):
    """Raised when a commit fails. The stored state is intact, and the changes stay staged."""


class StateStore:
    """Holds the lock on `directory` until it is closed. Only the counters are thread-safe."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._changes = directory, dict[str, bytes | None]()
        self._stored_keys: set[str] = set()
        with ExitStack() as stack, report_write_errors(directory), self._report_read_errors():
            directory.mkdir(0o700, parents=True, exist_ok=True)
            self._counters = os.open(directory / COUNTERS_NAME, os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, self._counters)
            self._lock_directory()
            stack.callback(fcntl.flock, self._counters, fcntl.LOCK_UN)  # a mapping would keep it
            if os.fstat(self._counters).st_size < (size := len(Counter) * _COUNTER.size):
                os.pwrite(self._counters, bytes(size), 0)
            # SQLite gives its log the database's mode.
            os.close(os.open(path := directory / DATABASE_NAME, os.O_RDWR | os.O_CREAT, 0o600))
            self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            stack.callback(self._database.close)
            self._open_database()
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def list_keys(self, prefix: str) -> list[str]:
        """Return the committed keys that start with `prefix`, in order."""
        return sorted(key for key in self._stored_keys if key.startswith(prefix))

    def read_bytes(self, key: str) -> bytes | None:
        """Return the committed value at `key`, if any."""
        with self._report_read_errors():
            query = "SELECT value FROM records WHERE key = ?"
            if (row := self._database.execute(query, [key]).fetchone()) is None:
                return None
            return bytes(lz4.frame.decompress(row[0]))

    def read_record(self, key: str, record_type: type[T]) -> T | None:
        data = self.read_bytes(key)
        with self._report_read_errors():
            return None if data is None else msgspec.msgpack.decode(data, type=record_type)

    def put_bytes(self, key: str, data: bytes | memoryview) -> None:
        self._changes[key] = lz4.frame.compress(data, content_checksum=True)

    def put_record(self, key: str, record: object) -> None:
        self.put_bytes(key, msgspec.msgpack.encode(record))

    def delete_record(self, key: str) -> None:
        self._changes.pop(key, None)
        if key in self._stored_keys:
            self._changes[key] = None

    def commit(self) -> None:
        """Apply the staged changes atomically. When it returns, they survive a power failure."""
        if not self._changes:
            return
        deleted_keys = [key for key, value in self._changes.items() if value is None]
        records = [record for record in self._changes.items() if record[1] is not None]
        self._stored_keys.update(key for key, _ in records)  # a failed fsync may still store them
        try:
            with self._database as database:
                database.execute("BEGIN")
                database.executemany("DELETE FROM records WHERE key = ?", zip(deleted_keys))
                database.executemany("INSERT OR REPLACE INTO records VALUES (?, ?)", records)
        except sqlite3.Error as error:
            raise CommitError(f"cannot write the state in {self.directory}: {error}") from None
        self._stored_keys.difference_update(deleted_keys)
        self._changes.clear()

    def read_counter(self, counter: Counter) -> int:
        [value] = _COUNTER.unpack(os.pread(self._counters, _COUNTER.size, counter * _COUNTER.size))
        return int(value)

    def write_counter(self, counter: Counter, value: int, *, sync: bool = False) -> bool:
        """Overwrite `counter` in place, so that it survives a kill, or with `sync` a power failure.

        That needs no free space, except on a copy-on-write file system. Return False on an
        error, which the next commit reports.
        """
        with suppress(OSError):
            os.pwrite(self._counters, _COUNTER.pack(value), counter * _COUNTER.size)
            if sync:
                os.fsync(self._counters)
            return True
        return False

    def map_counter(self, counter: Counter) -> "ctypes.Array[ctypes.c_int64]":
        """Return `counter` in shared memory, for the kernel to write. A full disk could fault."""
        memory = mmap.mmap(self._counters, len(Counter) * _COUNTER.size)
        return (ctypes.c_int64 * 1).from_buffer(memory, counter * _COUNTER.size)

    def _lock_directory(self) -> None:
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(self._counters, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(LOCK_TIMEOUT_SECONDS / 50)
        raise TccError(f"another agent is using --state {self.directory}: give each its own")

    def _open_database(self) -> None:
        for pragma in _PRAGMAS:
            self._database.execute(f"PRAGMA {pragma}")
        [version] = self._database.execute("PRAGMA user_version").fetchone()
        if not version:
            os.pwrite(self._counters, bytes(len(Counter) * _COUNTER.size), 0)
            for path in self.directory / COUNTERS_NAME, self.directory, self.directory.parent:
                with suppress(PermissionError):
                    sync_path(path)
            self._database.executescript(
                "BEGIN; CREATE TABLE records (key TEXT PRIMARY KEY, value BLOB NOT NULL);"
                f"PRAGMA user_version = {FORMAT_VERSION}; COMMIT"
            )
        elif version != FORMAT_VERSION:
            raise TccError(
                f"--state {self.directory} has format version {version}, but this tcc reads "
                f"version {FORMAT_VERSION}: run the tcc that wrote it, or use a new directory"
            )
        self._stored_keys = {key for [key] in self._database.execute("SELECT key FROM records")}

    @contextmanager
    def _report_read_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise TccError(f"cannot open the state in {self.directory}: {error}") from None
        except (sqlite3.Error, msgspec.DecodeError, RuntimeError) as error:  # the last is lz4's
            raise TccError(
                f"the state in {self.directory} is corrupt ({error}): delete it to start again, "
                "which repeats the verdicts and alerts of any file"
            ) from None
