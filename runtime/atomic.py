"""Writes output files atomically and durably, and never over a command's own inputs."""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from tcc.runtime.errors import TccError
from tcc.runtime.files import STANDARD_INPUT

TEMPORARY_PREFIX = ".tcc-"
# Polars wraps I/O errors in its own exception types, and keeps the errno only in the message.
_RUST_ERRNO = re.compile(r"\(os error (\d+)\)")
_DESCRIPTOR_PATH = re.compile(r"/(?:dev|proc/self)/fd/(\d+)")
_STANDARD_DESCRIPTORS = {"/dev/stdout": 1, "/dev/stderr": 2}


class WriteError(TccError, OSError):
    """An output could not be written. Callers may catch it as either base class."""

    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds.

    The temporary path has the suffix of `path`, in lower case. A symbolic link is followed, and
    an existing file keeps its mode and owner. A device, pipe or descriptor such as /dev/stdout
    cannot be replaced, so the finished content is copied to it. I/O errors become `WriteError`.
    """
    with report_write_errors(path):
        descriptor = _parse_descriptor(path)
        is_stream = descriptor is not None or (path.exists() and not path.is_file())
        target = Path(os.path.realpath(path))
        if not is_stream and target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        parent = None if is_stream else target.parent
        with _create_temporary_directory(parent) as temporary_directory:
            temporary_path = Path(temporary_directory, "output" + path.suffix.lower())
            yield temporary_path
            if is_stream:
                _copy_content(temporary_path, path if descriptor is None else os.dup(descriptor))
            else:
                _replace_file(temporary_path, target)


@contextmanager
def report_write_errors(path: Path | str) -> Iterator[None]:
    """Convert an I/O error in the block to a `WriteError` that names `path`."""
    try:
        yield
    except Exception as error:
        cause = find_os_error(error)
        if cause is None or isinstance(cause, BrokenPipeError):
            raise
        raise WriteError(cause.errno, cause.strerror or str(cause), str(path)) from error


def check_writable_directory(directory: Path) -> None:
    """Raise `OSError` unless `write_atomically` can create its temporary files in `directory`."""
    with _create_temporary_directory(directory):
        pass


def _create_temporary_directory(parent: Path | None) -> AbstractContextManager[str]:
    from tempfile import TemporaryDirectory  # with shutil, it would delay the agent's start

    return TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=parent)


def find_os_error(error: Exception) -> OSError | None:
    """Return `error` if it is an `OSError`, an `OSError` for a Polars I/O error, or else None."""
    if not isinstance(error, TccError) and (match := _RUST_ERRNO.search(str(error))):
        return OSError(int(match[1]), os.strerror(int(match[1])))
    return error if isinstance(error, OSError) else None


def check_not_input(output_path: Path, input_paths: Iterable[Path | str | None]) -> None:
    """Raise `TccError` if replacing `output_path` would destroy one of `input_paths`.

    Files are compared by inode, so links do not hide a match. An input directory stands for every
    file in it, and `-` for standard input. None and paths that do not exist are ignored.
    """
    if not (output_path.is_file() or output_path.is_dir()):
        return
    output_status, output_ancestors = output_path.stat(), _stat_ancestors(output_path)
    for input_path in map(Path, filter(None, input_paths)):
        is_standard_input = input_path == STANDARD_INPUT
        try:
            input_status = os.fstat(0) if is_standard_input else input_path.stat()
        except OSError:
            continue
        if os.path.samestat(input_status, output_status):
            relation = "is"
        elif _includes_inode(output_ancestors, input_status) and output_path.is_file():
            relation = "is a file of"
        elif output_path.is_dir() and _includes_inode(_stat_ancestors(input_path), output_status):
            relation = "contains"
        else:
            continue
        label = "standard input" if is_standard_input else f"the input {input_path}"
        raise TccError(f"cannot write {output_path}: it {relation} {label}. Choose another output")


def sync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the storage device."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode and owner of `source` to `destination`, ignoring permission errors."""
    status = source.stat()
    with suppress(PermissionError):
        os.chown(destination, status.st_uid, status.st_gid)
    with suppress(PermissionError):  # FAT has no modes
        destination.chmod(stat.S_IMODE(status.st_mode))


def _replace_file(source: Path, target: Path) -> None:
    sync_path(source)
    if target.exists():
        _copy_permissions(target, source)
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        _copy_content(source, target)  # a file that is bind-mounted into a container
    sync_path(target.parent)


def _copy_content(source: Path, destination: Path | int) -> None:
    import shutil

    with source.open("rb") as reader, open(destination, "wb") as writer:  # noqa: PTH123
        shutil.copyfileobj(reader, writer)


def _parse_descriptor(path: Path) -> int | None:
    """Return the file descriptor that a path such as /dev/stdout or /dev/fd/3 names, or None."""
    match = _DESCRIPTOR_PATH.fullmatch(str(path))
    return int(match[1]) if match else _STANDARD_DESCRIPTORS.get(str(path))


def _stat_ancestors(path: Path) -> list[os.stat_result]:
    return [ancestor.stat() for ancestor in path.resolve().parents]


def _includes_inode(statuses: Iterable[os.stat_result], status: os.stat_result) -> bool:
    return any(os.path.samestat(candidate, status) for candidate in statuses)
