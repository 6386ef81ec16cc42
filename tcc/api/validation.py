"""Builds a spec for several seeds or folds, and summarizes the builds' metrics."""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from os import PathLike, fspath
from pathlib import Path
from typing import Unpack

from tcc.api.arguments import AnyPath, check_range
from tcc.api.build import build
from tcc.api.evaluation import check_report_path, evaluate, write_report
from tcc.api.progress import create_runner
from tcc.api.spec import MAX_SEED, Overrides, SpecSource, load
from tcc.compiler.evaluation.runs import Run, Validation, summarize_runs
from tcc.dsl.data_settings import MAX_FOLDS
from tcc.pipeline.builds import Build
from tcc.pipeline.metrics import (
    collect_cost_metrics,
    collect_evaluation_metrics,
    collect_score_metrics,
    count_scored_rows,
)
from tcc.pipeline.writer import list_input_paths
from tcc.runtime.errors import TccError

DEFAULT_SEED_COUNT, MAX_SEED_COUNT = 3, 100


def validate(
    spec: SpecSource,
    *,
    seeds: int | None = None,
    folds: int | None = None,
    eval: AnyPath | Sequence[AnyPath] = (),
    out: AnyPath | None = None,
    report: AnyPath | None = None,
    progress: bool = False,
    **overrides: Unpack[Overrides],
) -> Validation:
    """Build `spec` for each of `seeds` seeds and `folds` folds, in subdirectories of `out`.

    The default is three seeds, or one seed with `folds`. Each build is also scored on each labelled
    path in `eval`. `report` is an .html file to write. The other keywords are those of `load`.
    """
    check_range("seeds", seeds, 1, MAX_SEED_COUNT)
    check_range("folds", folds, 2, MAX_FOLDS)
    if isinstance(spec, str | PathLike) and fspath(spec).lower().endswith(".tflite"):
        raise TccError(f"validation trains a model, so it requires a spec, got {spec}")
    loaded_spec = load(spec, **overrides)
    settings = loaded_spec.settings
    folds = folds or (settings.data.folds if settings.data else None)
    seed_count = seeds or (1 if folds else DEFAULT_SEED_COUNT)
    seed_values = [(settings.train.seed + index) % (MAX_SEED + 1) for index in range(seed_count)]
    eval_paths = [Path(eval)] if isinstance(eval, str | PathLike) else list(map(Path, eval))
    for path in eval_paths:
        path.stat()  # a missing file fails before any training
    if report:
        check_report_path(Path(report), [], [*eval_paths, *list_input_paths(settings)])

    directory, runner = Path(out or f"build/{settings.name}-runs"), create_runner(progress)
    plans = list(product(seed_values, range(1, folds + 1) if folds else [None]))
    runs, findings, warnings = [], list[str](), list[str]()
    for number, (seed, fold) in enumerate(plans, 1):
        run_directory = directory / (f"seed-{seed}" + (f"-fold-{fold}" if fold else ""))
        runner.add_note(f"run {number} of {len(plans)}: {run_directory}")
        fold_settings = {"data.folds": folds, "data.fold": fold} if fold else {}
        run = build(loaded_spec, out=run_directory, progress=progress, seed=seed, set=fold_settings)
        metrics = collect_score_metrics(run)
        for path in eval_paths:
            evaluation = evaluate(run, path)
            new_metrics = collect_evaluation_metrics(evaluation.accuracy, evaluation.details)
            metrics |= {f"{name}:{path}": value for name, value in new_metrics.items()}
            runner.add_warnings(*(text for text in evaluation.warnings if text not in warnings))
            warnings += evaluation.warnings
        metrics |= collect_cost_metrics(run)
        row_count = count_scored_rows(run)
        runs.append(
            Run(seed=seed, fold=fold, directory=run_directory, rows=row_count, metrics=metrics)
        )
        findings += (*run.findings, *_describe_split(run, fold))
        warnings += run.warnings
    validation = Validation(
        name=settings.name,
        runs=tuple(runs),
        summary=summarize_runs(runs),
        findings=tuple(_merge_findings(findings, len(runs))),
        warnings=tuple(dict.fromkeys(warnings)),
    )
    if report:
        from tcc.report.validation import render_validation

        write_report(Path(report), render_validation(validation))
    return validation


def _merge_findings(findings: Sequence[str], run_count: int) -> Iterator[str]:
    """Yield one line for each group of `findings` that differ only in their numbers."""
    groups: dict[str, list[str]] = {}
    for text in findings:
        groups.setdefault(re.sub(r"(?<!\S)\d[\d,.]*", "0", text), []).append(text)
    for texts in groups.values():
        example = "" if len(set(texts)) == 1 else ", for example"
        prefix = f"In {min(len(texts), run_count)} of {run_count} runs{example}: "
        yield texts[0] if len(texts) == run_count and not example else prefix + texts[0]


def _describe_split(run: Build, fold: int | None) -> Iterator[str]:
    method = run.manifest.audit.split_by["test"] if run.manifest.audit else ""
    if fold:
        yield f"The folds are divided {method.partition(', ')[2]}."
    elif "at random" not in method:
        yield "The seed does not choose the test rows, so the spread omits their sampling error."
