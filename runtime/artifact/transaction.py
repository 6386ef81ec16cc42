"""Replaces several files of one directory in a single atomic step, under a lock.

Swapping the directory itself would fail on a mount point and strand a shell that is inside it.
Instead, each file to change temporarily becomes a symbolic link through `.tcc-transaction/current`,
which points at the old contents. One rename points `current` at the new contents, and the links
then become regular files again. So wherever a process is killed, the names resolve either all to
the old contents or all to the new. The next holder of the lock removes any links that remain.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from tcc.runtime.atomic import TEMPORARY_PREFIX, report_write_errors, sync_path

STAGING_DIRECTORY = f"{TEMPORARY_PREFIX}transaction"
_OLD, _NEW, _CURRENT, _PENDING = "old", "new", "current", "pending"
_NO_SYMLINK_ERRNOS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)

_locked_directories: ContextVar[frozenset[Path]] = ContextVar("locked", default=frozenset())


@contextmanager
def lock_directory(directory: Path, notify: Callable[[str], None]) -> Iterator[None]:
    """Hold an exclusive, reentrant lock on `directory`, which is created if it is missing.

    `notify` gets a message before any wait. The kernel releases the lock if the process dies.
    """
    real_directory, locked_paths = directory.resolve(), _locked_directories.get()
    if real_directory in locked_paths:
        yield
        return
    is_new = not real_directory.exists()
    with report_write_errors(directory):
        descriptor = _acquire_lock(real_directory, notify)
    token = _locked_directories.set(locked_paths | {real_directory})
    try:
        with report_write_errors(directory):
            _finish_transaction(real_directory)
        yield
    finally:
        if is_new:
            with suppress(OSError):  # it is empty only if nothing was published
                real_directory.rmdir()
        _locked_directories.reset(token)
        os.close(descriptor)


def replace_files(directory: Path, contents: Mapping[str, bytes | None]) -> None:
    """Write each file of `contents`, and delete those that map to None. The caller holds the lock.

    On a file system without symbolic links, such as FAT, the files are renamed one by one in the
    order of `contents`, after all of them have been written.
    """
    with report_write_errors(directory):
        real_directory = directory.resolve()
        try:
            _stage_files(real_directory, contents)
            if _create_current_link(real_directory / STAGING_DIRECTORY):
                _commit_through_links(real_directory, contents)
            else:
                for name in contents:
                    _install_file(real_directory, name, _NEW)
        finally:
            _finish_transaction(real_directory)


def _acquire_lock(directory: Path, notify: Callable[[str], None]) -> int:
    while True:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                notify(f"waiting for another process to finish writing {directory}")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # The previous holder may have removed the directory.
            if directory.exists() and os.path.samestat(os.fstat(descriptor), directory.stat()):
                return os.dup(descriptor)
        finally:
            os.close(descriptor)


def _stage_files(directory: Path, contents: Mapping[str, bytes | None]) -> None:
    staging = directory / STAGING_DIRECTORY
    for name, content in contents.items():
        old_path, new_path = staging / _OLD / name, staging / _NEW / name
        for path in old_path, new_path:
            path.parent.mkdir(parents=True, exist_ok=True)
        if (directory / name).exists():
            _link_or_copy(directory / name, old_path)
        if content is not None:
            new_path.write_bytes(content)
            sync_path(new_path)
    _sync_parents(staging.rglob("*"))


def _create_current_link(staging: Path) -> bool:
    """Link `current` to the old contents. Return False if symbolic links are unsupported."""
    try:
        (staging / _CURRENT).symlink_to(_OLD)
    except OSError as error:
        if error.errno in _NO_SYMLINK_ERRNOS:
            return False
        raise
    _sync_parents([staging / _CURRENT, staging])
    return True


def _commit_through_links(directory: Path, names: Iterable[str]) -> None:
    staging, paths = directory / STAGING_DIRECTORY, {name: directory / name for name in names}
    for name, path in paths.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        (staging / _PENDING).symlink_to(_get_link_target(directory, name))
        (staging / _PENDING).replace(path)
    _sync_parents([staging, *paths.values()])
    (staging / _PENDING).symlink_to(_NEW)
    (staging / _PENDING).replace(staging / _CURRENT)  # the commit point
    sync_path(staging)


def _finish_transaction(directory: Path) -> None:
    """Replace links with regular files: the old contents before the commit, or the new after it."""
    staging = directory / STAGING_DIRECTORY
    if not staging.exists():
        return
    linked_names = {
        name
        for version in (staging / _OLD, staging / _NEW)
        for name in (path.relative_to(version).as_posix() for path in version.rglob("*"))
        if (directory / name).is_symlink()
        and (directory / name).readlink() == _get_link_target(directory, name)
    }
    for name in sorted(linked_names):
        _install_file(directory, name, _CURRENT)
    _sync_parents([staging, *(directory / name for name in linked_names)])
    shutil.rmtree(staging)


def _install_file(directory: Path, name: str, version: str) -> None:
    """Replace `name` with its staged file in `version`, or delete it if none is staged."""
    staging, path = directory / STAGING_DIRECTORY, directory / name
    if (staging / version / name).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # A move would break the link for a reader that is resolving it at this moment.
        (staging / _PENDING).unlink(missing_ok=True)
        _link_or_copy(staging / version / name, staging / _PENDING)
        (staging / _PENDING).replace(path)
        return
    path.unlink(missing_ok=True)
    with suppress(OSError):  # stops at the first directory that is not empty
        for parent in Path(name).parents[:-1]:
            (directory / parent).rmdir()


def _get_link_target(directory: Path, name: str) -> Path:
    """Return the link's target as a relative path, which stays valid in a copy of `directory`."""
    target = directory / STAGING_DIRECTORY / _CURRENT / name
    return Path(os.path.relpath(target, (directory / name).parent.resolve()))


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        destination.hardlink_to(source.resolve())
    except OSError:  # the file system has no hard links, or the file is another user's
        shutil.copy2(source, destination)
        sync_path(destination)


def _sync_parents(paths: Iterable[Path]) -> None:
    for parent in filter(Path.exists, {path.parent for path in paths}):
        sync_path(parent)
