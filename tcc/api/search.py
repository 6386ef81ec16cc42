"""Searches a space for the most accurate network that fits the budget."""

from pathlib import Path
from typing import Unpack

from attrs import evolve

from tcc.api.arguments import AnyPath, QuantityArgument, check_choice, check_range, parse_seconds
from tcc.api.progress import create_runner
from tcc.api.spec import Overrides, SpecSource, load
from tcc.dsl.settings import MAX_GENERATIONS, MAX_SEARCH_SECONDS, Strategy
from tcc.dsl.spec import ResolvedSpec
from tcc.pipeline.search import Search, SearchRun, write_network_spec
from tcc.report.search import render_search
from tcc.runtime.errors import TccError

MAX_WORKERS = 1024


def search(
    spec: SpecSource,
    *,
    time: QuantityArgument | None = None,
    generations: int | None = None,
    out: AnyPath | None = None,
    strategy: Strategy | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    **overrides: Unpack[Overrides],
) -> Search:
    """Find the most accurate network of a space that fits the budget. Call it again to resume.

    The search stops after `time` (seconds, or text such as "30m") or `generations`, and writes to
    `out` (search/NAME). Trials run in `workers` processes, or on the Ray cluster at `ray`.
    `progress` prints progress on standard error. The other keywords are those of `load`.
    """
    check_range("generations", generations, 1, MAX_GENERATIONS)
    check_range("workers", workers, 1, MAX_WORKERS)
    if workers and ray:
        raise TccError("--workers cannot be combined with --ray, which uses every cluster CPU")
    seconds = None if time is None else parse_seconds("time", time)
    if seconds is not None and not 0 < seconds <= MAX_SEARCH_SECONDS:
        raise TccError(f"--time must be in (0, {MAX_SEARCH_SECONDS:,}] s, got {seconds:g} s")
    settings, directory = _load_search_spec(spec, out, strategy, overrides)
    if seconds or generations:
        limits = evolve(settings.search, time=seconds, generations=generations)
        settings = evolve(settings, search=limits)
    run = SearchRun(create_runner(progress), render_search, workers, ray)
    return run.search_spec(settings, directory)


def pick(
    spec: SpecSource,
    network: str,
    *,
    out: AnyPath | None = None,
    strategy: Strategy | None = None,
    progress: bool = False,
    **overrides: Unpack[Overrides],
) -> Path:
    """Write the spec of one network from an existing search, and return the file's path.

    `network` is a trial's id or `key`. The other arguments must match those given to `search`.
    """
    settings, directory = _load_search_spec(spec, out, strategy, overrides)
    return write_network_spec(settings, directory, network, create_runner(progress))


def _load_search_spec(
    source: SpecSource, out: AnyPath | None, strategy: Strategy | None, overrides: Overrides
) -> tuple[ResolvedSpec, Path]:
    check_choice("strategy", strategy, Strategy)
    spec = load(source, **overrides).settings
    spec = evolve(spec, search=evolve(spec.search, strategy=strategy or spec.search.strategy))
    return spec, Path(out or f"search/{spec.name}")
