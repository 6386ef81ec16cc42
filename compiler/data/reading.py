"""Read a source and its predefined held-out data as labelled shards, and index their labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
from attrs import Factory, evolve, frozen
from numpy.typing import NDArray

from tcc.compiler.data.audit import LabelReport, Leak
from tcc.compiler.data.classes import (
    MAX_CLASSES,
    Patterns,
    choose_spellings,
    find_class,
    sort_labels,
)
from tcc.compiler.data.file_names import find_published_split, find_test_files
from tcc.compiler.data.labels import LabelledShard, read_labelled_shards
from tcc.compiler.data.rules.summary import describe_report, summarize_matches
from tcc.compiler.data.sources import LocalSource, create_labelling, find_source_files
from tcc.dsl.data_settings import Data
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.flow_statistics import describe_bound_mismatch, replace_bound
from tcc.runtime.inputs.label_normalization import normalize_label
from tcc.runtime.inputs.representation import Labelling
from tcc.runtime.inputs.shards import Rows, Shard
from tcc.runtime.traffic.frames import Records
from tcc.runtime.traffic.options import Options
from tcc.runtime.traffic.skips import CaptureStats

UNLABELLED = -1
NO_LABEL = "(no label)"


@frozen(eq=False)
class SourceData:
    source: LocalSource
    unsplit: list[LabelledShard]  # which tcc splits
    validation: list[LabelledShard]  # held out by the data's publisher
    test: list[LabelledShard]  # likewise, or by the spec
    labelling: Labelling
    notes: list[str]
    label_report: LabelReport | None = None

    @property
    def unsplit_shards(self) -> list[Shard]:
        return [labelled.shard for labelled in self.unsplit]

    @property
    def held_out_shards(self) -> list[Shard]:
        return [labelled.shard for labelled in self.validation + self.test]

    def get_extractor(self) -> Options | None:
        """Return the extraction options of the shards. Raise unless they are compatible."""
        head, *other_shards = self.unsplit_shards + self.held_out_shards
        for shard in other_shards:
            if (
                shard.extractor and replace_bound(shard.extractor, head.extractor)
            ) != head.extractor:
                raise TccError(
                    f"{head.path} and {shard.path} have different extraction options: "
                    f"{head.extractor or 'none'} and {shard.extractor or 'none'}"
                )
        return head.extractor

    def concatenate_events(self) -> Records | None:
        """Return the event records of the unsplit rows, or None if no shard is from a capture."""
        events = [shard.extraction.events for shard in self.unsplit_shards if shard.extraction]
        return np.concatenate(events) if events else None

    def concatenate_times(self) -> NDArray[np.float64] | None:
        times = [shard.times for shard in self.unsplit_shards if shard.times is not None]
        return np.concatenate(times) if len(times) == len(self.unsplit) else None

    def index_files(self) -> NDArray[np.intp]:
        """Return the index of each unsplit row's file, or of its capture within an .npz."""
        chunks, file_count = [], 0
        for shard in self.unsplit_shards:
            indices = np.zeros(len(shard.rows), np.intp)
            if shard.files is not None:
                indices = np.unique(shard.files, return_inverse=True)[1]
            chunks.append(indices + file_count)
            file_count += int(indices.max(initial=0)) + 1
        return np.concatenate(chunks)


@frozen(eq=False)
class SelectedInputs:
    """Holds the model's input rows, the detected leaks, and the files and times to split by."""

    rows: Rows  # the unsplit rows, then the held-out ones
    leaks: tuple[Leak, ...]
    files: NDArray[np.intp]  # of the unsplit rows
    times: NDArray[np.float64] | None  # likewise
    column_names: Sequence[str] = ()
    excluded: dict[str, str] = Factory(dict)  # columns that are not leaks, each with the reason


def read_source(settings: Data, source: LocalSource, features: Features) -> SourceData:
    notes: list[str] = []
    labelling, use_file_names = create_labelling(settings), False

    def read_path(path: Path) -> list[LabelledShard]:
        files = find_source_files(source, path)
        notes.extend(files.describe_skipped())
        return list(read_labelled_shards(features, files, labelling, use_file_names=use_file_names))

    given_split = find_published_split(source.path)
    test_path = settings.test if isinstance(settings.test, Path) else given_split.test
    files = read_path(given_split.train)
    if use_file_names := _check_file_name_labels(files):
        notes.append("no column holds labels, so each file's name is its class")
    refuse_uncertain = not test_path and settings.split == "auto"
    unsplit, test = _separate_test_files(files, refuse_uncertain=refuse_uncertain)
    labelling = _fit_labelling(labelling, unsplit, source.path)
    if labelling.assumed_label:
        notes.append(f"the data has no labels, so all of it is `{labelling.assumed_label}`")
    validation = read_path(given_split.validation) if given_split.validation else []
    if test_path:
        named_as_test, test = test, read_path(test_path)
        test_paths = {file.shard.path.resolve() for file in test}  # may be inside the source
        unsplit = [file for file in unsplit if file.shard.path.resolve() not in test_paths]
        notes.extend(
            f"the test data in {file.shard.path} is not used, since the test data is {test_path}"
            for file in named_as_test
            if file.shard.path.resolve() not in test_paths
        )
        if not unsplit:
            raise TccError(f"`test` ({test_path}) is the training data itself")
    shards = [file.shard for file in unsplit + validation + test]
    if stats := [shard.extraction.tally for shard in shards if shard.extraction]:
        notes.append(f"{len(stats):,} captures hold {sum(stats, CaptureStats()).describe()}")
    notes += (note for shard in shards for note in shard.notes)
    notes += (
        note for item in shards for note in describe_bound_mismatch(item, shards[0].extractor)
    )
    report = None
    if labelling.rules:
        report = summarize_matches(
            [file.matches for file in files + validation + test if file.matches]
        )
        notes += describe_report(report)
        labelling = evolve(labelling, rules=evolve(labelling.rules, table_path=None))
    return SourceData(source, unsplit, validation, test, labelling, notes, report)


def _fit_labelling(labelling: Labelling, files: list[LabelledShard], path: Path) -> Labelling:
    """Return `labelling` with what the training `files` showed, for labelling other data."""
    if labelling.rules and not files[0].matches:
        raise TccError(f"the rules in `labels` apply to captures, but {path} has none")
    assumed_files = [file for file in files if file.is_assumed]
    if 0 < len(assumed_files) < len(files):
        raise TccError(f"{assumed_files[0].shard.path} has no labels, but other files of {path} do")
    assumed_label = labelling.assumed_label if assumed_files else None
    return evolve(labelling, column=files[0].column, assumed_label=assumed_label)


def _check_file_name_labels(files: list[LabelledShard]) -> bool:
    """Return whether `files` are labelled by file name. Raise if only some of them are."""
    name_labelled = [file for file in files if file.is_labelled_by_file_name]
    other_files = [file for file in files if not file.is_labelled_by_file_name]
    if name_labelled and other_files:
        raise TccError(
            f"{name_labelled[0].shard.path} has no label column, but "
            f"{other_files[0].shard.path} has labels: name the column with --label, or put the "
            "file in a directory named for its class"
        )
    return bool(name_labelled)


def _separate_test_files(
    files: list[LabelledShard], *, refuse_uncertain: bool
) -> tuple[list[LabelledShard], list[LabelledShard]]:
    """Return the training files and the test files. A capture's name never marks it as a test."""
    paths = {file.shard.path for file in files if not file.shard.extraction}
    paths -= {file.shard.path for file in files if file.shard.is_test}
    test_paths = find_test_files(paths, refuse_uncertain=refuse_uncertain)
    test = [file for file in files if file.shard.is_test or file.shard.path in test_paths]
    training = [file for file in files if file not in test]
    return (training, test) if training else (files, [])


def index_labels(
    shards: Sequence[LabelledShard],
) -> tuple[tuple[str, ...], NDArray[np.int32], list[str]]:
    """Return the label names, each row's label index, and notes on merged spellings."""
    texts = pl.concat(shard.labels for shard in shards)
    spellings = choose_spellings(dict(texts.drop_nulls().alias("label").value_counts().iter_rows()))
    names = sort_labels(spellings.values())
    if len(names) > MAX_CLASSES:
        raise TccError(f"the data has {len(names):,} classes; the limit is {MAX_CLASSES:,}")
    indices = {text: names.index(name) for text, name in spellings.items()}
    labels = texts.replace_strict(indices, default=UNLABELLED, return_dtype=pl.Int32)
    notes = [f"read the label {old!r} as {new!r}" for old, new in spellings.items() if old != new]
    return names, labels.to_numpy(), notes


def map_to_classes(
    names: Sequence[str], labels: NDArray[np.int32], classes: Sequence[str], patterns: Patterns
) -> NDArray[np.int32]:
    """Map `labels`, which index `names`, to indices in `classes`, or to UNLABELLED."""
    get_key = str if patterns else normalize_label
    by_key = {get_key(name): index for index, name in enumerate(classes)}
    indices = [by_key.get(get_key(find_class(name, patterns) or ""), UNLABELLED) for name in names]
    return np.array([*indices, UNLABELLED], np.int32)[labels]
