"""Finds the files of a rotating log, in the order in which they were written."""

import glob
import logging
import os
import re
import shutil
import weakref
from collections.abc import Iterable
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from tcc.runtime.agent.input_cursor import LogFile
from tcc.runtime.compression import DecompressionError, open_decompressed
from tcc.runtime.directories import get_natural_sort_key, strip_compression

_INDEX_SUFFIX = re.compile(r"\.(\d{1,3})(\.[a-z]+)?$")  # logrotate's, which grows with age

log = logging.getLogger(__name__)


class OpenLog:
    """An open file of the log, which stays readable whatever happens to its path.

    It is closed when it is no longer referenced.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("rb")
        weakref.finalize(self, self._file.close)
        self.status = os.fstat(self._file.fileno())
        self._content: BinaryIO | None = None

    @property
    def descriptor(self) -> int:
        """The descriptor of the content, which is a temporary copy if the file is compressed."""
        self._content = self._content or self._decompress(self._file)
        return self._content.fileno()

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    @property
    def version(self) -> tuple[int, ...]:
        return self.status.st_ino, self.status.st_size, self.status.st_mtime_ns

    def is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), self.status)
        except FileNotFoundError:
            return False

    def has_content(self, file: LogFile) -> bool:
        return file.content.matches(self.descriptor)

    def _decompress(self, file: BufferedReader) -> BinaryIO:
        if strip_compression(self.path) == self.path:
            return file
        copy = TemporaryFile(prefix="tcc-")  # noqa: SIM115
        weakref.finalize(self, copy.close)
        try:
            shutil.copyfileobj(open_decompressed(file), copy)
        except DecompressionError as error:
            log.warning(f"{self.path} has {error}, so the rest of it is skipped")
        copy.flush()
        return copy


def open_rotated_files(path: Path, pattern: str | None, since_ns: int) -> list[OpenLog]:
    """Open the rotated files of `path` that were modified at or after `since_ns`, oldest first."""
    paths = {*_list_siblings(path), *map(Path, glob.glob(pattern or "", recursive=True))}  # noqa: PTH207
    files = []
    for candidate in paths:
        original = strip_compression(candidate)
        is_partial_copy = original != candidate and original in paths  # still being compressed
        with suppress(FileNotFoundError):
            status = candidate.stat()
            is_other_file = candidate.is_file() and candidate.absolute() != path.absolute()
            if is_other_file and status.st_mtime_ns >= since_ns and not is_partial_copy:
                files.append(OpenLog(candidate))
    files.sort(key=lambda file: _get_name_order(file.path))
    # Compression may reset a file's time, and some programs give newer files higher numbers.
    if all(strip_compression(file.path) == file.path for file in files):
        files.sort(key=lambda file: file.status.st_mtime_ns)
    return files


def _list_siblings(path: Path) -> Iterable[Path]:
    """Yield files such as conn.log.1, conn.log-20240131.gz and conn.2024-01-31-10-00-00.log."""
    stem, suffix = re.escape(path.stem), re.escape(path.suffix)
    name = re.compile(rf"{stem}({suffix})?[._-](\d[\d._:T-]*|old)({suffix})?")
    with suppress(FileNotFoundError):
        yield from (
            file for file in path.parent.iterdir() if name.fullmatch(strip_compression(file).name)
        )


def _get_name_order(path: Path) -> tuple[float, list[str | int]]:
    match = _INDEX_SUFFIX.search(strip_compression(path).name)
    return -int(match[1]) if match else -float("inf"), get_natural_sort_key(path)
