"""Finds the capture files in a directory, and assigns their class labels."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from attrs import frozen

from tcc.runtime import directories
from tcc.runtime.directories import is_hidden, strip_compression
from tcc.runtime.errors import TccError
from tcc.runtime.traffic.capture import is_capture

_CAPTURE_NAME = re.compile(r"(.*\.p?cap(?:ng)?)\.?(\d*)", re.IGNORECASE)  # then a rotation's number


@frozen
class CaptureFiles:
    paths: list[Path]
    labels: dict[Path, str]  # empty unless every capture lies in a subdirectory
    warnings: tuple[str, ...]  # about the files that are not captures


def _list_captures(root: Path) -> tuple[list[Path], dict[Path, str]]:
    """Return the captures under `root` and each skipped entry's reason. Raise if it has none."""
    if not root.is_dir():
        return [root], {}
    files, skip_reasons = directories.list_files(root)
    captures, other_files = select_captures(files)
    if not captures:
        reasons = directories.describe_skipped_entries(skip_reasons | other_files, root)
        raise TccError("; ".join([f"{root} contains no pcap or pcapng capture", *reasons]))
    return captures, skip_reasons | other_files


def select_captures(files: Sequence[Path]) -> tuple[list[Path], dict[Path, str]]:
    """Return the sorted captures among `files`, and a skip reason for each other file.

    Any file with a capture's extension is included, so that reading an invalid one reports it.
    """
    captures = {file for file in files if has_capture_name(file) or is_capture(file)}
    other_files = {file: "is not a capture" for file in files if file not in captures}
    return sorted(captures, key=_get_sort_key), other_files


def has_capture_name(path: Path) -> bool:
    return _CAPTURE_NAME.fullmatch(strip_compression(path).name) is not None


def collect_captures(roots: Sequence[Path]) -> CaptureFiles:
    """Return the captures under `roots`, labelled by subdirectory if every capture is in one."""
    root_by_path: dict[Path, Path] = {}
    warnings: list[str] = []
    for root in roots:
        paths, skip_reasons = _list_captures(root)
        root_by_path |= dict.fromkeys(paths, root)
        warnings += directories.describe_skipped_entries(skip_reasons, root)
    is_labelled = all(path != root != path.parent for path, root in root_by_path.items())
    labels = {path: _get_class(path, root) for path, root in root_by_path.items() if is_labelled}
    return CaptureFiles(list(root_by_path), labels, tuple(warnings))


def label_captures(
    root: Path, patterns: Mapping[str, str | Sequence[str]] | None = None
) -> dict[Path, str]:
    """Map each capture under `root` to a class, by `patterns` if given or else by subdirectory."""
    captures, _ = _list_captures(root)
    if patterns:
        directory = root if root.is_dir() else root.parent
        labels = {path: _match_class(path.relative_to(directory), patterns) for path in captures}
        classes = set(patterns)
    else:
        labels = {path: _get_class(path, root) for path in captures}
        directory_paths = filter(Path.is_dir, root.iterdir())
        classes = {path.name for path in directory_paths if not is_hidden(path)}
    if empty_classes := sorted(classes - set(labels.values())):
        raise TccError(f"{root} contains no capture of the class `{'`, `'.join(empty_classes)}`")
    return labels


def _match_class(path: Path, patterns: Mapping[str, str | Sequence[str]]) -> str:
    """Return the class whose glob matches `path` or its name. Raise unless exactly one does."""
    texts, matches = (path.name.casefold(), path.as_posix().casefold()), []
    for name, globs in patterns.items():
        globs = [globs] if isinstance(globs, str) else globs
        if any(fnmatchcase(text, glob.casefold()) for glob in globs for text in texts):
            matches.append(name)
    if not matches:
        hint = f"add a pattern, or remove the file. The patterns are {dict(patterns)}"
        raise TccError(f"{path} matches no class's pattern: {hint}")
    if len(matches) > 1:
        raise TccError(f"{path} matches the patterns of both `{matches[0]}` and `{matches[1]}`")
    return matches[0]


def _get_class(path: Path, root: Path) -> str:
    """Return the name of the subdirectory of `root` that contains `path`."""
    parts = path.relative_to(root).parts
    if len(parts) < 2:
        hint = "put it in a directory named for its class, or give patterns in the spec"
        raise TccError(f"{path} has no class: {hint}")
    return parts[0]


def _get_sort_key(path: Path) -> tuple[Path, int, Path]:
    """Return a key that sorts by name, except that `x.pcap2` precedes `x.pcap10`."""
    if (match := _CAPTURE_NAME.fullmatch(strip_compression(path).name)) and match[2]:
        return path.with_name(match[1]), int(match[2]), path
    return path, -1, path
