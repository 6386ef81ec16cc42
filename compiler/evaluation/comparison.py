"""Compares two builds on the events of labelled data that both of them can score."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import polars as pl
from attrs import field, frozen

from tcc.compiler.data.dataset import concatenate_examples
from tcc.compiler.data.duplicates import find_first_copies
from tcc.compiler.data.scoring import LabelledFiles
from tcc.compiler.evaluation import paired
from tcc.compiler.evaluation.paired import Difference, McNemarTest, Predictions
from tcc.compiler.evaluation.verdicts import classify_labelled_files
from tcc.compiler.metrics import Rate, compute_rate, compute_scores
from tcc.runtime.errors import TccError
from tcc.runtime.inference.classifier import Classifier
from tcc.runtime.inference.predictor import reject_unknown_events
from tcc.runtime.inference.verdicts import Verdicts

MIN_CLUSTER_FILES = 5  # fewer cannot estimate the variance between files

Side = Literal["first", "second"]


@frozen(eq=False)
class ComparisonInput:
    """A build to compare, with the labelled data as that build reads it."""

    name: str
    classifier: Classifier
    data: LabelledFiles
    costs: dict[str, float]


@frozen(kw_only=True)
class ComparedBuild:
    name: str
    rejected: Rate | None  # of the compared rows
    unpaired_rows: int  # that only this build scores
    costs: dict[str, float]


@frozen(kw_only=True)
class ClassChange:
    """The F1 of a class that both builds have, and its rows that only one classifies correctly."""

    name: str
    rows: int
    first_f1: float
    second_f1: float
    only_first: int
    only_second: int


@frozen(kw_only=True)
class Comparison:
    """Holds a paired comparison of two builds. Each difference is `second` minus `first`."""

    first: ComparedBuild = field(repr=False)
    second: ComparedBuild = field(repr=False)
    rows: int
    distinct_rows: int = field(repr=False)
    file_count: int = field(repr=False)
    accuracy: Difference
    macro_f1: Difference
    mcnemar: McNemarTest
    more_accurate: Side | None  # None if the difference is not distinguishable from chance
    classes: tuple[ClassChange, ...] = field(repr=False)  # the largest change in F1 first
    warnings: tuple[str, ...] = field(repr=False)


def compare_builds(first: ComparisonInput, second: ComparisonInput) -> Comparison:
    frames = _classify_rows(first), _classify_rows(second)
    pairs = frames[0].join(frames[1], ["path", "event"], suffix="_second", maintain_order="left")
    if not (paired_count := len(pairs)):
        raise TccError(f"no event of the data is in a class of both {first.name} and {second.name}")
    is_copy = pairs["is_copy"] | pairs["is_copy_second"]
    pairs = pairs if is_copy.all() else pairs.filter(~is_copy)
    columns = {column.name: column.to_numpy() for column in pairs.drop("path")}
    predictions = [Predictions(columns[f"label{s}"], columns[f"class{s}"]) for s in ("", "_second")]
    row_pairs = columns["row_id"] * len(frames[1]) + columns["row_id_second"]
    row_ids = np.unique(row_pairs, return_inverse=True)[1]
    files = pairs["path"].rank("dense").to_numpy().astype(np.intp)
    clusterings = [row_ids, files] if files.max() >= MIN_CLUSTER_FILES else [row_ids]

    accuracy = paired.compare_accuracy(predictions[0], predictions[1], clusterings)
    test = paired.compute_mcnemar_test(predictions[0], predictions[1], row_ids)
    is_significant = accuracy.excludes_zero and test.p_value < paired.SIGNIFICANCE_LEVEL
    is_significant &= (accuracy.value > 0) == (test.only_second > test.only_first)
    first_build, second_build = (
        ComparedBuild(
            name=side.name,
            rejected=compute_rate(columns[f"is_rejected{suffix}"]),
            unpaired_rows=len(frame) - paired_count,
            costs=side.costs,
        )
        for side, frame, suffix in zip((first, second), frames, ("", "_second"), strict=True)
    )
    classes = first.classifier.manifest.classes, second.classifier.manifest.classes
    true_names = [np.array(names)[p.labels] for names, p in zip(classes, predictions, strict=True)]
    relabelled_count = int(np.sum(true_names[0] != true_names[1]))
    warnings = _list_warnings((first_build, second_build), is_copy, relabelled_count)
    return Comparison(
        first=first_build,
        second=second_build,
        rows=len(pairs),
        distinct_rows=int(row_ids.max()) + 1,
        file_count=int(files.max()),
        accuracy=accuracy,
        macro_f1=paired.compare_macro_f1(predictions[0], predictions[1], clusterings),
        mcnemar=test,
        more_accurate=("second" if accuracy.value > 0 else "first") if is_significant else None,
        classes=_compare_classes(classes, predictions),
        warnings=(*_merge_warnings(first, second), *warnings),
    )


def _classify_rows(side: ComparisonInput) -> pl.DataFrame:
    classifier, data = side.classifier, side.data
    examples = concatenate_examples(data.files.values())
    parts = list(classify_labelled_files(classifier, data).files.values())
    verdicts = reject_unknown_events(classifier.manifest, Verdicts.join_batches(parts))
    return pl.concat(data.events.values()).with_columns(
        pl.Series("label", examples.labels.astype(np.intp)),
        pl.Series("class", verdicts.predicted.astype(np.intp)),
        pl.Series("is_rejected", verdicts.rejected),
        pl.Series("is_copy", np.concatenate(list(data.copies.values()))),
        pl.Series("row_id", find_first_copies(examples.inputs)),
    )


def _compare_classes(
    classes: Sequence[Sequence[str]], predictions: Sequence[Predictions]
) -> tuple[ClassChange, ...]:
    first_scores, second_scores = (
        {item.name: item for item in compute_scores(side.labels, side.predicted, names).classes}
        for side, names in zip(predictions, classes, strict=True)
    )
    first, second = predictions
    losses, gains = (
        np.bincount(first.labels[side.is_correct & ~other.is_correct], minlength=len(classes[0]))
        for side, other in ((first, second), (second, first))
    )
    changes = [
        ClassChange(
            name=name,
            rows=old.rows,
            first_f1=old.f1.value,
            second_f1=new.f1.value,
            only_first=int(losses[index]),
            only_second=int(gains[index]),
        )
        for index, (name, old) in enumerate(first_scores.items())
        if (new := second_scores.get(name)) and old.rows and old.f1 and new.f1
    ]
    return tuple(sorted(changes, key=lambda change: -abs(change.second_f1 - change.first_f1)))


def _merge_warnings(*sides: ComparisonInput) -> Iterator[str]:
    """Yield each warning about the data once, after its build's name unless both have it."""
    first, second = (side.data.collect_warnings() for side in sides)
    shared = [warning for warning in first if warning in second]
    yield from shared
    for side, warnings in zip(sides, (first, second), strict=True):
        yield from (f"{side.name}: {warning}" for warning in warnings if warning not in shared)


def _list_warnings(
    builds: Sequence[ComparedBuild], is_copy: pl.Series, relabelled_count: int
) -> Iterator[str]:
    for build in builds:
        if build.unpaired_rows:
            yield (
                f"{build.unpaired_rows:,} rows that only {build.name} scores are omitted: the "
                "other build lacks their class, or does not extract those events"
            )
    if is_copy.all():
        yield "every row is a training row of one of the builds, so the comparison is biased"
    if relabelled_count:
        yield (
            f"the builds map the labels of {relabelled_count:,} rows to different classes, so "
            "their scores measure different tasks"
        )
