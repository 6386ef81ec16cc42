"""Opens a build, and runs or evaluates it on this machine."""

from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from tcc.api.arguments import AnyPath, check_choice, convert_path
from tcc.dsl.diagnostic import suggest_name
from tcc.pipeline.builds import Build, load_build
from tcc.runtime.errors import TccError
from tcc.runtime.inference.exit_rule import Floats, Mode
from tcc.runtime.inference.verdicts import Verdicts

if TYPE_CHECKING:  # these import Polars, which opening a build does not need
    from tcc.runtime.inputs.in_memory import Events


def open_build(build: Build | AnyPath) -> Build:
    """Return the `Build` in a directory that `tcc.build` or `tcc.tune` wrote."""
    return build if isinstance(build, Build) else load_build(Path(build))


def classify(
    build: Build | AnyPath,
    inputs: "AnyPath | Sequence[AnyPath] | Events",
    *,
    mode: Mode = "cascade",
) -> Verdicts:
    """Classify each session, flow or row, as the firmware or the whole cascade would.

    `inputs` are paths of files or directories, or events in memory. Sessions are bytes, or an array
    with one row of bytes per session. A table is a data frame, a dict of columns, or an array in
    the order of `build.columns`. Packet sequences are lists of signed sizes, or a table with list
    columns. For a cascade, `mode="local"` runs all tiers as if on the device, and `mode="offload"`
    uses only the last tier. Tracked thresholds start from the build's in every call.
    """
    if paths := _get_paths(inputs):
        return Verdicts.join_batches(list(classify_files(build, *paths, mode=mode)))
    check_choice("mode", mode, Mode)
    return open_build(build).classifier.classify_events(cast("Events", inputs), mode)


def classify_files(
    build: Build | AnyPath, *paths: AnyPath, mode: Mode = "cascade", rejected: AnyPath | None = None
) -> Iterator[Verdicts]:
    """Yield the verdicts of one file at a time, so that memory use does not grow with `paths`.

    After the last file, any rejected events are saved in the new file `rejected`, for labelling.
    """
    check_choice("mode", mode, Mode)
    classifier = open_build(build).classifier
    yield from classifier.classify_files(list(map(Path, paths)), mode, convert_path(rejected))


def probabilities(
    build: Build | AnyPath,
    inputs: "AnyPath | Sequence[AnyPath] | Events",
    *,
    exit: str | None = None,
) -> Floats:
    """Return class probabilities of shape (events, classes), for any `inputs` of `classify`.

    A cascade's probabilities are calibrated, and come from the exit that gave each verdict unless
    `exit` names another. A session that is rejected as incomplete gets a uniform distribution.
    """
    build = open_build(build)
    if exit is not None and exit not in (exits := build.cascade.exits):
        raise TccError(f"{build.folder} has no exit {exit!r}: {suggest_name(exit, exits)}")
    classifier = build.classifier
    paths = _get_paths(inputs)
    events = cast("Events", inputs)
    batches = classifier.read_batches(paths) if paths else [classifier.encode_events(events)]
    return np.concatenate(list(classifier.predict_batches(batches, exit)))


def _get_paths(inputs: object) -> list[Path]:
    """Return `inputs` as paths, or an empty list unless all of them are paths."""
    items = inputs if isinstance(inputs, list | tuple) else [inputs]
    are_paths = all(isinstance(item, str | PathLike) for item in items)
    return [Path(cast(AnyPath, item)) for item in items] if are_paths else []
