"""Lists the files of an input directory, and reports the entries that are not read."""

import re
from collections.abc import Mapping
from pathlib import Path

from tcc.runtime.compression import COMPRESSION_SUFFIXES

_MAX_LISTED_FILES = 10  # for each reason


def list_files(directory: Path) -> tuple[list[Path], dict[Path, str]]:
    """Return the regular files at any depth, and every other entry with a reason to skip it."""
    files, reasons, directories, visited = [], {}, [directory], {directory.resolve()}
    while directories:
        for path in sorted(directories.pop().iterdir()):
            if is_hidden(path):
                reasons[path] = "is hidden"
            elif path.is_file():
                files.append(path)
            elif not path.is_dir():
                reasons[path] = "is not a regular file"
            elif path.resolve() in visited or (
                path.is_symlink() and path.resolve().is_relative_to(directory.resolve())
            ):
                reasons[path] = "links to a directory that is read already"
            else:
                visited.add(path.resolve())
                directories.append(path)
    return sorted(files, key=get_natural_sort_key), reasons


def describe_skipped_entries(reasons: Mapping[Path, str], root: Path) -> tuple[str, ...]:
    """Return a warning per path in `reasons`, up to `_MAX_LISTED_FILES` for each reason."""
    paths_by_reason: dict[str, list[Path]] = {}
    for path, reason in reasons.items():
        paths_by_reason.setdefault(reason, []).append(path)
    warnings = []
    for reason, paths in paths_by_reason.items():
        warnings += [f"{path} {reason}: not read" for path in paths[:_MAX_LISTED_FILES]]
        if (omitted_count := len(paths) - _MAX_LISTED_FILES) > 0:
            warnings[-1] += f", like {omitted_count:,} more file(s) in {root}"
    return tuple(warnings)


def is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "__MACOSX", "~$"))


def get_natural_sort_key(name: Path | str) -> list[str | int]:
    parts = re.split(r"([0-9]{1,18})", str(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def strip_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path
