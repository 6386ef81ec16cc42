"""Evaluates a build on labelled data, or compares two builds on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from attrs import field, frozen

from tcc.api.arguments import AnyPath, QuantityArgument, convert_label, convert_path, parse_fraction
from tcc.api.inference import open_build
from tcc.compiler.cascade.objectives import find_benign_index
from tcc.compiler.data.duplicates import NOTHING_SEEN, load_seen_data
from tcc.compiler.data.label_overrides import override_build_labels
from tcc.compiler.data.scoring import LabelledFiles, describe_unscored, read_examples
from tcc.compiler.evaluation.new_data import BuildEvaluation, TrafficRates, evaluate_build
from tcc.pipeline.builds import Build
from tcc.runtime.artifact.manifest import MANIFEST_FILE
from tcc.runtime.atomic import check_not_input, write_atomically
from tcc.runtime.errors import TccError

if TYPE_CHECKING:
    from tcc.compiler.evaluation.comparison import Comparison

MAX_EVENTS_PER_DAY = 1e15


@frozen(kw_only=True)
class Evaluation:
    """Holds a build's scores on new labelled data, in total and for each file."""

    rows: int
    accuracy: float | None  # for a cascade, on accepted events; None if no event is scored
    warnings: tuple[str, ...] = field(repr=False)
    details: BuildEvaluation = field(repr=False)  # per file, as in `tcc eval --json`


def evaluate(
    build: Build | AnyPath,
    *data: AnyPath,
    label: str | int | None = None,
    labels: AnyPath | None = None,
    benign: str | int | None = None,
    prevalence: QuantityArgument | None = None,
    events_per_day: float | None = None,
    report: AnyPath | None = None,
) -> Evaluation:
    """Return a build's scores on the labelled paths `data`. `report` is an .html file to write.

    With `prevalence`, the fraction of real events that are attacks, `details.alerts` forecasts the
    precision, and with `events_per_day` the daily alerts. `benign` names the class without alerts.
    `labels` replaces the rules or the connection table that labelled the build's captures.
    """
    build, paths = open_build(build), _convert_data_paths(data)
    benign_index, traffic = (
        _resolve_benign_index(build, benign),
        _parse_traffic_rates(prevalence, events_per_day),
    )
    if traffic and benign_index is None:
        raise TccError(f"--prevalence requires a benign class in {build.folder}: pass --benign")
    if report:
        check_report_path(Path(report), [build], paths)
    manifest, classifier = build.manifest, build.classifier
    rows = _read_labelled_rows(build, paths, label, labels, keep_unknown=bool(manifest.unknown))
    details = evaluate_build(classifier, manifest.cascade, rows, benign_index, traffic)
    row_count, accuracy = 0, None
    if details.total and manifest.cascade:
        row_count, error = details.total.outcome.rows, details.total.outcome.error
        accuracy = 1 - error.value if error else None
    elif details.total:
        row_count, accuracy = details.total.rows, details.total.accuracy.value
    warnings = *details.warnings, *describe_unscored(details.get_unused_counts())
    if report:
        from tcc.report.evaluation import render_evaluation

        write_report(Path(report), render_evaluation(manifest, details))
    accuracy = accuracy if len(build.classes) > 1 else None
    return Evaluation(rows=row_count, accuracy=accuracy, warnings=warnings, details=details)


def compare(
    first: Build | AnyPath,
    second: Build | AnyPath,
    *data: AnyPath,
    label: str | int | None = None,
    labels: AnyPath | None = None,
    report: AnyPath | None = None,
) -> "Comparison":
    """Compare two builds, event by event, on the labelled paths `data`."""
    from tcc.compiler.evaluation.comparison import ComparisonInput, compare_builds
    from tcc.pipeline.metrics import collect_cost_metrics

    builds, paths = (open_build(first), open_build(second)), _convert_data_paths(data)
    if report:
        check_report_path(Path(report), builds, paths)

    def create_input(build: Build) -> ComparisonInput:
        if len(build.classes) < 2:
            hint = "compare anomaly detectors by the AUROC of `tcc eval`"
            raise TccError(f"{build.folder} has one class, so it has no accuracy: {hint}")
        try:
            rows = _read_labelled_rows(build, paths, label, labels, keep_events=True)
        except TccError as error:
            raise TccError(f"{build.folder}: {error}") from None
        return ComparisonInput(
            str(build.folder), build.classifier, rows, collect_cost_metrics(build)
        )

    comparison = compare_builds(*map(create_input, builds))
    if report:
        from tcc.report.comparison import render_comparison

        write_report(Path(report), render_comparison(comparison))
    return comparison


def check_report_path(path: Path, builds: Sequence[Build], input_paths: Sequence[Path]) -> None:
    if path.suffix.lower() != ".html":
        raise TccError(f"cannot write {path}: --report must end in .html")
    if not path.parent.is_dir():
        raise TccError(f"--report must be in an existing directory, but {path.parent} is not one")
    build_files = (build.folder / name for build in builds for name in build.manifest.files)
    if path.resolve() in {file.resolve() for file in build_files}:
        raise TccError(f"--report {path} would overwrite a file of the build: choose another path")
    check_not_input(path, [*input_paths, *(build.folder / MANIFEST_FILE for build in builds)])


def write_report(path: Path, page: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")


def _convert_data_paths(data: Sequence[AnyPath]) -> list[Path]:
    if not data:
        raise TccError("`data` needs at least one labelled path after the build, got none")
    return list(map(Path, data))


def _read_labelled_rows(
    build: Build,
    paths: Sequence[Path],
    label: str | int | None,
    labels: AnyPath | None,
    *,
    keep_unknown: bool = False,
    keep_events: bool = False,
) -> LabelledFiles:
    manifest, column = build.manifest, convert_label(label)
    features = override_build_labels(build.input_features, convert_path(labels), column)
    seen_data = NOTHING_SEEN
    if manifest.audit:
        seen_data = load_seen_data(build.folder, manifest.files, manifest.audit)
    source = features, build.classes, paths, column, seen_data
    return read_examples(
        *source,
        raw=build.is_cascade,
        keep_unknown=keep_unknown,
        keep_events=keep_events,
        keep_stream=bool(manifest.tracking),
    )


def _resolve_benign_index(build: Build, name: str | int | None) -> int | None:
    """Return the index of the class `name`, or else of the benign class that the build records."""
    manifest = build.manifest
    if name is None and len(build.classes) == 1:
        return 0
    if name is None and manifest.cascade:
        return manifest.cascade.goals.benign
    if name is None and manifest.learned and (curves := manifest.learned.metrics.int8.curves):
        name = curves.benign
    return find_benign_index(name, build.classes)


def _parse_traffic_rates(
    prevalence: QuantityArgument | None, events_per_day: float | None
) -> TrafficRates | None:
    if prevalence is None:
        if events_per_day is not None:
            raise TccError("--events-per-day requires --prevalence, the fraction that are attacks")
        return None
    if not 0 < (fraction := parse_fraction("prevalence", prevalence)) < 1:
        raise TccError(f"--prevalence must be above 0% and below 100%, got {prevalence!r}")
    if events_per_day is not None and not 0 < events_per_day <= MAX_EVENTS_PER_DAY:
        limits = f"above 0 and at most {MAX_EVENTS_PER_DAY:g}"
        raise TccError(f"--events-per-day must be {limits}, got {events_per_day:g}")
    return TrafficRates(fraction, events_per_day)
