"""Locates spec files, and reads a spec with all the files that it imports with `use`."""

import os
from collections.abc import Mapping
from pathlib import Path

from attrs import frozen

from tcc.dsl.diagnostic import ErrorCollector, Span, SpecError, suggest_name
from tcc.dsl.parser import normalize_source, parse_source, read_source
from tcc.dsl.syntax import Item, Use
from tcc.specs import SPECS_DIRECTORY

SUFFIX = ".tcspec"
MAX_FILES = 64
_UNSUPPORTED_MODEL_SUFFIXES = (".keras", ".h5", ".hdf5", ".pb", ".onnx", ".pt", ".pth")
_TARGETS_PATH = SPECS_DIRECTORY / f"targets{SUFFIX}"  # implicitly used by every spec

UnsavedTexts = Mapping[Path, str]  # text that replaces a file's content, by resolved path


@frozen
class ParsedFile:
    path: Path
    items: tuple[Item, ...]
    use_span: Span | None  # the `use` in the root file that imports this one, directly or not


def list_shipped_specs() -> list[str]:
    return sorted(path.stem for path in SPECS_DIRECTORY.glob(f"*{SUFFIX}"))


def list_visible_specs(directory: Path) -> list[str]:
    """Return the names that `use` accepts in `directory`: its specs, then the shipped ones."""
    local_names = sorted(path.stem for path in directory.glob(f"*{SUFFIX}"))
    return list(dict.fromkeys([*local_names, *list_shipped_specs()]))


def find_spec(name: str | Path) -> Path:
    """Return the spec path for `name`: a file, a shipped spec, or a directory with one spec."""
    path = Path(name)  # a file's suffix is optional
    if path.suffix in _UNSUPPORTED_MODEL_SUFFIXES and _find_first_file([path]):
        hint = "convert it to a full-int8 .tflite, as docs/kernels.md shows"
        raise SpecError(f"{path} is neither a spec nor a .tflite file", hint=hint)
    if spec_path := _find_first_file([*_list_candidate_paths(str(name), Path()), path]):
        return spec_path
    if not path.is_dir():
        raise _create_not_found_error(str(name), Path(), None)
    spec_paths = list(path.glob(f"*{SUFFIX}"))
    if len(spec_paths) != 1:
        message = f"the directory {path} must contain exactly 1 spec, got {len(spec_paths)}"
        raise SpecError(message, hint=f"name a {SUFFIX} file")
    return spec_paths[0]


def find_used_spec(name: str, importing_path: Path, span: Span | None = None) -> Path:
    """Return the path of the spec that `use name` imports in the file `importing_path`."""
    name = name.replace("\\", "/")
    candidates = _list_candidate_paths(name, importing_path.parent)
    # The importing file comes last, so that it can extend the shipped spec of the same name.
    candidates.sort(key=lambda path: os.path.realpath(path) == os.path.realpath(importing_path))
    if used_path := _find_first_file(candidates):
        return used_path
    raise _create_not_found_error(name, importing_path.parent, span)


def read_files(root: Path, errors: ErrorCollector, unsaved_texts: UnsavedTexts) -> list[ParsedFile]:
    """Parse `root` and its imports. Each file is listed after the files that it uses."""
    files: list[ParsedFile] = []
    visited_paths: set[Path] = set()

    def visit_file(use_chain: list[Path], use_span: Span | None) -> None:
        path = use_chain[-1]
        visited_paths.add(path.resolve())
        text = unsaved_texts.get(path.resolve())
        source = read_source(path) if text is None else normalize_source(str(path), text)
        items = parse_source(source, errors)
        for name in (item.name for item in items if isinstance(item, Use)):
            with errors.catch_error():
                used_path = find_used_spec(name.text, path, name.span)
                _check_import(used_path, use_chain, len(visited_paths), name.span)
                if used_path.resolve() not in visited_paths:
                    visit_file([*use_chain, used_path], use_span or name.span)
        files.append(ParsedFile(path, items, use_span))

    if root.resolve() != _TARGETS_PATH.resolve():
        visit_file([_TARGETS_PATH], None)
    visit_file([root], None)
    return files


def _check_import(used_path: Path, use_chain: list[Path], file_count: int, span: Span) -> None:
    if any(used_path.resolve() == path.resolve() for path in use_chain):
        cycle = " -> ".join(path.name for path in [*use_chain, used_path])
        raise SpecError(f"`use` forms a cycle: {cycle}", span, "move shared parts to a third file")
    if not os.access(used_path, os.R_OK):
        raise SpecError(f"cannot read {used_path}", span, "check its permissions")
    if file_count >= MAX_FILES:
        message = f"a spec may use at most {MAX_FILES} files: {used_path} is file {file_count + 1}"
        raise SpecError(message, span, "merge some of the files")


def _list_candidate_paths(name: str, directory: Path) -> list[Path]:
    directories = [directory, SPECS_DIRECTORY] if name in list_shipped_specs() else [directory]
    return [parent / (name.removesuffix(SUFFIX) + SUFFIX) for parent in directories]


def _find_first_file(paths: list[Path]) -> Path | None:
    """Return the first existing file in `paths`, or None. Invalid file names are skipped."""
    return next(filter(os.path.isfile, paths), None)


def _create_not_found_error(name: str, directory: Path, span: Span | None) -> SpecError:
    default_hint = f"give a path, or a shipped spec: {', '.join(list_shipped_specs())}"
    hint = suggest_name(Path(name).stem, list_visible_specs(directory), default_hint)
    return SpecError(f"cannot find the spec `{name}`", span, hint)
