"""Records which files the reader has finished and where it is, and recognizes them later."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from pathlib import Path

from attrs import Factory, define, evolve, frozen

from tcc.runtime.errors import TccError
from tcc.runtime.tables.position import TableCursor

_SAMPLE_BYTES, _SAMPLE_COUNT = 1 << 12, 16

log = logging.getLogger(__name__)


@frozen
class Fingerprint:
    """Identifies the first `size` bytes of a file by evenly spaced samples, including both ends."""

    path: bytes
    size: int
    digest: bytes

    def matches(self, descriptor: int) -> bool:
        """Return whether an open file starts with those bytes."""
        return compute_digest(descriptor, self.size) == self.digest

    def matches_path(self, path: Path) -> bool:
        with path.open("rb") as file:
            return self.matches(file.fileno())


@frozen(kw_only=True)
class LogFile:
    """Describes the file of a rotating log that the reader is in."""

    content: Fingerprint  # as far as it has been read
    inode: int
    has_rows: bool = False  # without any, `content` may match every file of the log


@frozen(kw_only=True)
class LogProgress:
    current: LogFile
    previous: LogFile | None  # the last finished file that had rows
    since_ns: int  # no file with an earlier modification time is unread


@define(eq=False)
class InputCursor:
    """Tells the reader where to start, and follows it.

    A group is one file or one capture series: the unit within which events are numbered.
    """

    group: tuple[Fingerprint, ...] = ()
    group_index: int = 0  # counts the groups that this run has moved on to
    is_complete: bool = False  # whether `group` was read to its end in an earlier run
    table: TableCursor = Factory(TableCursor)
    log: LogProgress | None = None
    finished: dict[bytes, Fingerprint] = Factory(dict)  # by path
    changed_paths: set[bytes] = Factory(set)  # keys added to or removed from `finished`

    def select_groups(
        self, paths: Sequence[Path], group_paths: Callable[[list[Path]], list[list[Path]]]
    ) -> Iterator[list[Path]]:
        """Yield the unfinished group, if any, and then the groups of the new files in `paths`."""
        unknown = {_get_key(path): path for path in paths}
        current_paths = [unknown.pop(file.path, None) for file in self.group]
        self._remove_finished(unknown)
        current_paths = [
            path or _pop_match(file, unknown)
            for file, path in zip(self.group, current_paths, strict=True)
        ]
        if found_paths := self._check_group(current_paths):
            self.group, self.is_complete = tuple(map(_create_fingerprint, found_paths)), False
            yield found_paths
        for group in group_paths(list(unknown.values())):
            for file in self.group:
                self._set_finished(file.path, file)
            self.group, self.is_complete = tuple(map(_create_fingerprint, group)), False
            self.table, self.group_index = TableCursor(), self.group_index + 1
            yield group

    def _remove_finished(self, unknown: dict[bytes, Path]) -> None:
        """Remove the finished files from `unknown`, even if renamed, and forget deleted ones."""
        missing_files = []
        for key, file in list(self.finished.items()):
            if (path := unknown.pop(key, None)) is None:
                missing_files += [] if os.path.lexists(key) else [file]
            elif _has_grown(file, path):
                _report_growth(path)
        by_size: dict[int, dict[bytes, Path]] = {}
        for key, path in unknown.items() if missing_files else ():
            by_size.setdefault(path.stat().st_size, {})[key] = path
        for file in missing_files:
            self._set_finished(file.path, None)
            if path := _pop_match(file, by_size.get(file.size, {})):
                del unknown[key := _get_key(path)]
                self._set_finished(key, evolve(file, path=key))

    def _check_group(self, paths: list[Path | None]) -> list[Path]:
        """Return the paths of `group` if any of it is left to read. Raise if that is unsafe."""
        pairs = [(file, path) for file, path in zip(self.group, paths, strict=True) if path]
        grown_paths = [path for file, path in pairs if _has_grown(file, path)]
        if len(pairs) == len(paths):
            if grown_paths and grown_paths != paths[-1:]:
                raise _create_change_error(grown_paths[0])
            return [path for _, path in pairs] if grown_paths or not self.is_complete else []
        if self.is_complete:
            for path in grown_paths:
                _report_growth(path)
            return []
        name = os.fsdecode(self.group[paths.index(None)].path)
        if pairs or Path(name).exists():
            raise TccError(
                f"--state has not finished {name}, which is not in this input: finish it first, or "
                "use another state directory"
            )
        log.warning(f"{name} is gone, so the events that were left in it get no verdict")
        return []

    def _set_finished(self, key: bytes, file: Fingerprint | None) -> None:
        self.changed_paths.add(key)
        if file:
            self.finished[key] = file
        else:
            del self.finished[key]


def compute_digest(descriptor: int, size: int) -> bytes:
    digest, last_offset = blake2b(digest_size=16), max(size - _SAMPLE_BYTES, 0)
    for offset in sorted({last_offset * i // (_SAMPLE_COUNT - 1) for i in range(_SAMPLE_COUNT)}):
        digest.update(os.pread(descriptor, min(size, _SAMPLE_BYTES), offset))
    return digest.digest()


def _create_fingerprint(path: Path) -> Fingerprint:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return Fingerprint(_get_key(path), size, compute_digest(file.fileno(), size))


def _get_key(path: Path) -> bytes:
    return os.fsencode(path.parent.resolve() / path.name)


def _pop_match(file: Fingerprint, candidates: dict[bytes, Path]) -> Path | None:
    """Remove and return the path in `candidates` to which `file` has been moved, if any."""
    for key, path in candidates.items():
        if path.stat().st_size == file.size and file.matches_path(path):
            return candidates.pop(key)
    return None


def _has_grown(file: Fingerprint, path: Path) -> bool:
    """Return whether `path` has more data than `file`. Raise if it has other data."""
    if not file.matches_path(path):
        raise _create_change_error(path)
    return path.stat().st_size > file.size


def _report_growth(path: Path) -> None:
    log.warning(f"{path} has grown since it was read, and its new data is skipped")


def _create_change_error(path: Path) -> TccError:
    return TccError(
        f"{path} has changed since --state recorded it. To read it from its start, rename it or "
        "use another state directory. For a log that is rotated, use --follow"
    )
