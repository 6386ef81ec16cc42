"""Builds a spec or an int8 .tflite file, and tunes a cascade.

The pipeline and the spec parser are imported lazily, since listing a Pareto front needs neither.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Unpack, cast

from attrs import evolve

from tcc.api.arguments import (
    AnyPath,
    QuantityArgument,
    check_choice,
    convert_label,
    convert_path,
    parse_fraction,
    parse_seconds,
)
from tcc.api.inference import open_build
from tcc.compiler.cascade.objectives import SelectionCriterion
from tcc.dsl.settings import EDGE_CLOUD, Goal, Toolchain
from tcc.pipeline.builds import Build
from tcc.runtime.artifact.manifest import CASCADE, TFLITE_FILE, check_build_kind
from tcc.runtime.artifact.publish import check_inputs_not_replaced, check_output_directory
from tcc.runtime.artifact.transaction import lock_directory
from tcc.runtime.errors import TccError

if TYPE_CHECKING:
    from tcc.api.spec import Overrides, SpecSource
    from tcc.pipeline.writer import BuildWriter


def build(
    spec: "SpecSource",
    *,
    out: AnyPath | None = None,
    name: str | None = None,
    optimize: Goal | None = None,
    toolchain: Toolchain | None = None,
    labelled: AnyPath | None = None,
    using: "SpecSource | None" = None,
    progress: bool = False,
    **overrides: "Unpack[Overrides]",
) -> Build:
    """Train, quantise, compile and verify a model, and return the `Build` in `out` (build/NAME).

    If `spec` is a search space, its best network is found first. With `target="edge-cloud"` the
    result is a cascade, which is fine-tuned on the events in `labelled`. For a .tflite file,
    `using` is a spec with the budget or the boards. `progress` prints progress on standard error.
    The other keywords are those of `load`, and of the spec's `build` section.
    """
    from tcc.api.spec import load_model
    from tcc.compiler.elaborate.space import has_choices
    from tcc.pipeline.driver import build_spec, build_tflite
    from tcc.pipeline.writer import list_input_paths

    check_choice("optimize", optimize, Goal)
    check_choice("toolchain", toolchain, Toolchain)
    tflite_path, settings = load_model(spec, using, overrides)
    section = evolve(settings.build, optimize=optimize or settings.build.optimize)
    section = evolve(section, toolchain=toolchain or section.toolchain)
    settings, labelled_path = evolve(settings, build=section), convert_path(labelled)
    if tflite_path and section.target == EDGE_CLOUD:
        raise TccError(f"target {EDGE_CLOUD} requires a spec, got the .tflite file {tflite_path}")
    if labelled and (tflite_path or not settings.is_cascade):
        actual = tflite_path or (f"target {section.target}" if section.target else "no target")
        raise TccError(f"--labelled requires a spec with `--target edge-cloud`, got {actual}")

    stem = tflite_path.stem if tflite_path else settings.name
    writer = _create_writer(Path(out or f"build/{stem}"), progress)
    # A .tflite is published unchanged, so the build's model.tflite may be the input.
    input_paths = [tflite_path, labelled_path, *list_input_paths(settings)]
    check_inputs_not_replaced(writer.directory, input_paths, [TFLITE_FILE] if tflite_path else [])
    if tflite_path:
        return build_tflite(tflite_path, settings, name or stem, writer)
    if has_choices(settings, settings.get_model()):
        from tcc.pipeline.search import SearchRun
        from tcc.report.search import render_search

        search = SearchRun(writer.runner, render_search)
        settings = search.search_before_build(settings, writer.directory)
    with _disable_jax_float64():
        return build_spec(settings, name or stem, writer, labelled_path)


def tune(
    build: Build | AnyPath,
    *,
    point: int | None = None,
    pick: SelectionCriterion | None = None,
    rejected: QuantityArgument | None = None,
    offloaded: QuantityArgument | None = None,
    false_alarms: QuantityArgument | None = None,
    latency: QuantityArgument | None = None,
    track: bool | None = None,
    profile: AnyPath | None = None,
    data: AnyPath | None = None,
    label: str | int | None = None,
    labels: AnyPath | None = None,
    out: AnyPath | None = None,
    progress: bool = False,
) -> Build:
    """Change a cascade's thresholds or recalibrate it, in place unless `out` is given.

    `point` or `pick` selects a point of `build.cascade.front`. New limits (0.05 or "5%", 0.002 or
    "2ms"), a measured `profile` or labelled `data` recompute that Pareto front. `track` sets
    whether the thresholds adapt to the traffic. The result is the tuned build, or `build` itself if
    no option changes it.
    """
    check_choice("pick", pick, SelectionCriterion)
    opened_build = open_build(build)
    check_build_kind(opened_build.folder, opened_build.manifest.kind, CASCADE)
    rates = {"rejected": rejected, "offloaded": offloaded, "false_alarms": false_alarms}
    limits = {name: parse_fraction(name, rate) for name, rate in rates.items() if rate is not None}
    if latency is not None:
        limits["latency"] = parse_seconds("latency", latency)
    if track is not None and not isinstance(track, bool):
        raise TccError(f"track must be True, False or None, got {track!r}")
    if (point, label, track) == (None,) * 3 and not (pick or limits or profile or data or labels):
        if out:
            raise TccError(f"--out {out} requires a tuning option, such as --point or --data")
        return opened_build
    from tcc.pipeline.tune import TuneOptions, tune_build

    paths = convert_path(profile), convert_path(data)
    options = TuneOptions(
        point, pick, limits, *paths, convert_label(label), convert_path(labels), track
    )
    writer = _create_writer(Path(out or opened_build.folder), progress)
    check_output_directory(writer.directory)
    with lock_directory(writer.directory, writer.runner.add_note):
        # It is reopened, since the previous holder of the lock may have changed it.
        return tune_build(open_build(build), options, writer)


def _create_writer(directory: Path, show_progress: bool) -> "BuildWriter":
    from tcc.api.progress import create_runner
    from tcc.pipeline.writer import BuildWriter
    from tcc.report.build import render_build

    return BuildWriter(directory, create_runner(show_progress), render_build)


def _disable_jax_float64() -> AbstractContextManager[object]:
    """Override a caller's 64-bit JAX mode, in which the same seed gives other weights."""
    if "jax" not in sys.modules:
        return nullcontext()
    import jax  # blocks if another thread is still importing it

    return cast(AbstractContextManager[object], jax.enable_x64(False))
