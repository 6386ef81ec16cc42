"""Publishes a build into its output directory, and never loses a user's file, edit or tuning."""

import json
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any

from tcc.runtime.artifact.manifest import MANIFEST_FILE, Files
from tcc.runtime.artifact.transaction import lock_directory, replace_files
from tcc.runtime.atomic import (
    TEMPORARY_PREFIX,
    check_not_input,
    check_writable_directory,
    report_write_errors,
)
from tcc.runtime.errors import TccError

# Lists the files of a build that a user put there, such as the model.tflite that was compiled.
USER_FILE_LIST = f"{TEMPORARY_PREFIX}user-files"
_CHECKSUM_KEYS = "checksum", "untuned_checksum"

Fields = Mapping[str, Any]  # a manifest as parsed JSON, in any version's format


def compute_checksums(files: Files) -> dict[str, str]:
    return {name: sha256(data).hexdigest() for name, data in sorted(files.items())}


def compute_manifest_checksum(manifest: Fields) -> str:
    """Return the value for the `checksum` field, by which a later build detects an edit."""
    content = {key: value for key, value in manifest.items() if key not in _CHECKSUM_KEYS}
    return sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def check_output_directory(directory: Path) -> None:
    """Raise `TccError` if `directory` is unwritable or holds a manifest that is not tcc's."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not ancestor.is_dir():
        raise TccError(f"cannot build into {directory}: {ancestor} is not a directory")
    with report_write_errors(directory):
        check_writable_directory(ancestor)
    _read_previous_manifest(directory)


def check_inputs_not_replaced(
    directory: Path, input_paths: Iterable[Path | None], unchanged_names: Collection[str] = ()
) -> None:
    """Raise `TccError` if an input is a file of the build that is in `directory`."""
    input_files = [path for path in input_paths if path and path.is_file()]
    if directory.is_dir() and (manifest := _read_previous_manifest(directory)):
        for name in {MANIFEST_FILE, *manifest["files"]}.difference(unchanged_names):
            check_not_input(directory / name, input_files)


def publish_files(
    files: Files, directory: Path, notify: Callable[[str], None], *, tuned_in_place: bool = False
) -> list[str]:
    """Atomically replace the build in `directory` with `files`, and return any warnings.

    Edited files, and the whole of a tuned build, are first copied to a backup directory. A build
    that is `tuned_in_place` continues from its earlier tuning, which therefore needs no backup.
    """
    with lock_directory(directory, notify):
        old_manifest = _read_previous_manifest(directory)
        previous_checksums = old_manifest.get("files", {})
        old_files = _read_existing_files(directory, files, previous_checksums)
        listed_names = (_read_file(directory / USER_FILE_LIST) or b"").decode().splitlines()
        user_names = {
            name
            for name, checksum in compute_checksums(old_files).items()
            if name != MANIFEST_FILE
            and (checksum != previous_checksums.get(name) or name in listed_names)
        }
        obsolete_names = old_files.keys() - files.keys() - user_names
        changes: dict[str, bytes | None] = dict.fromkeys(obsolete_names)
        changes |= {name: data for name, data in files.items() if old_files.get(name) != data}

        backup_names = user_names & changes.keys()
        subjects = [f"your version of {directory / name}" for name in sorted(backup_names)]
        if old_manifest and MANIFEST_FILE in changes:
            new_manifest = json.loads(files[MANIFEST_FILE])
            subject = _describe_customization(old_manifest, new_manifest, directory, tuned_in_place)
            if subject:
                subjects.append(subject)
                backup_names = set(old_files)
        backup_name = choose_backup_name(directory)
        changes |= {f"{backup_name}/{name}": old_files[name] for name in backup_names}
        if (kept_names := sorted(user_names & files.keys() - changes.keys())) != listed_names:
            changes[USER_FILE_LIST] = "\n".join(kept_names).encode() or None
        if changes:
            manifest_last = sorted(changes.items(), key=lambda item: item[0] == MANIFEST_FILE)
            replace_files(directory, dict(manifest_last))
    if tuned_in_place and MANIFEST_FILE in changes and not subjects and _is_tuned(old_manifest):
        return [f"replaced {_describe_tuning(old_manifest)}"]
    return [f"replaced {subject}: a copy is in {directory / backup_name}" for subject in subjects]


def choose_backup_name(directory: Path) -> str:
    stem = time.strftime("backup-%Y%m%d-%H%M%S", time.gmtime())
    names = (f"{stem}-{index}" if index else stem for index in count())
    return next(name for name in names if not (directory / name).exists())


def _read_previous_manifest(directory: Path) -> Fields:
    """Return the parsed manifest in `directory`, or an empty mapping if there is none."""
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
        return {**manifest, "files": dict(manifest["files"]) if manifest["tcc_version"] else {}}
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        raise _create_conflict_error(directory / MANIFEST_FILE) from None


def _read_existing_files(directory: Path, files: Files, previous_names: Collection[str]) -> Files:
    """Read the existing files that either build names. Raise if a user's file conflicts."""
    existing_files = {}
    for name in sorted({*files, *previous_names}):
        path = directory / name
        if name not in files and not _is_inside(name, directory):
            continue
        if (data := _read_file(path)) is not None:
            existing_files[name] = data
        if name in files:
            is_replaceable = name == MANIFEST_FILE or name in previous_names
            if path.is_dir() or not (is_replaceable or data in (None, files[name])):
                raise _create_conflict_error(path)
            if path.parent.is_file():
                raise _create_conflict_error(path.parent)
    return existing_files


def _is_inside(name: str, directory: Path) -> bool:
    is_relative = not Path(name).is_absolute() and ".." not in Path(name).parts
    return is_relative and (directory / name).resolve().is_relative_to(directory.resolve())


def _read_file(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _describe_customization(
    old_manifest: Fields, new_manifest: Fields, directory: Path, tuned_in_place: bool
) -> str | None:
    """Describe the user's edits or tuning in `old_manifest`, or return None."""
    path = directory / MANIFEST_FILE
    if not old_manifest.get("checksum"):  # tcc 0.1.0 recorded neither edits nor tuning
        is_changed = old_manifest.get("thresholds") not in (None, new_manifest.get("thresholds"))
        description = f"the thresholds in {path}, which may have been tuned or edited"
        return description if is_changed else None
    if old_manifest["checksum"] != compute_manifest_checksum(old_manifest):
        return f"your version of {path}"
    needs_backup = _is_tuned(old_manifest) and not tuned_in_place
    return _describe_tuning(old_manifest) if needs_backup else None


def _is_tuned(manifest: Fields) -> bool:
    return manifest.get("untuned_checksum") not in (None, manifest.get("checksum"))


def _describe_tuning(manifest: Fields) -> str:
    limits = (f"{name} <= {limit:g}" for name, limit in manifest["goals"]["limits"].items())
    settings = ", ".join([f"point {manifest['point']}", *limits])
    return f"the tuning from an earlier `tcc tune` ({settings})"


def _create_conflict_error(path: Path) -> TccError:
    return TccError(f"{path} exists and was not written by tcc: move it, or change --out")
