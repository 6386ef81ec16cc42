"""Score a trained model on new labelled data, file by file."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import polars as pl
from attrs import Factory, define, evolve, frozen
from numpy.typing import NDArray

from tcc.compiler.data.classes import find_class, format_names
from tcc.compiler.data.dataset import Examples, concatenate_examples
from tcc.compiler.data.duplicates import NOTHING_SEEN, SeenData, fingerprint_file, hash_rows
from tcc.compiler.data.event_keys import compute_event_keys
from tcc.compiler.data.file_names import find_published_split, is_test_name
from tcc.compiler.data.labels import read_labelled_shards
from tcc.compiler.data.reading import NO_LABEL, UNLABELLED, index_labels, map_to_classes
from tcc.compiler.metrics import Scores, compute_scores, score_probabilities, select_scored_rows
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.batch import (
    InputBatch,
    check_data_files,
    describe_damage,
    find_unusable_events,
)
from tcc.runtime.inputs.encoding import encode_batch
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.format_detection import DataFiles, find_data_files
from tcc.runtime.inputs.representation import Inputs, Labelling
from tcc.runtime.inputs.shards import Shard

Metrics = TypeVar("Metrics")
Mask = NDArray[np.bool_]

# Of a file's distinct rows. New traffic repeats fewer, so a file with more was copied.
_MIN_COPIED_FRACTION = 0.25


@frozen(kw_only=True)
class PerFileEvaluation(Generic[Metrics]):
    files: dict[str, Metrics]
    total: Metrics
    unscored: dict[str, int]  # row count by label, for labels in none of the model's classes
    warnings: tuple[str, ...]

    def get_table_rows(self) -> dict[str, Metrics]:
        return self.files | ({"all files": self.total} if len(self.files) > 1 else {})


@define(eq=False)
class EventStream:
    """Every event of the files, scored or not, with the indices of the rows that are kept."""

    batches: list[InputBatch] = Factory(list)
    file_rows: dict[str, list[NDArray[np.intp]]] = Factory(lambda: defaultdict(list))
    unknown_rows: dict[str, list[NDArray[np.intp]]] = Factory(lambda: defaultdict(list))
    event_count: int = 0

    def add_batch(self, batch: InputBatch) -> NDArray[np.intp]:
        """Append `batch` without its table, and return the indices of its events."""
        self.batches.append(evolve(batch, rows=pl.DataFrame()))
        self.event_count += len(batch.inputs)
        return np.arange(self.event_count - len(batch.inputs), self.event_count)


@frozen(eq=False, kw_only=True)
class LabelledFiles:
    files: dict[str, Examples]
    repeats: dict[str, Mask]  # the rows that are identical to a training row
    copies: dict[str, Mask]  # those of them that are from the build's data, and not new traffic
    unscored: dict[str, int]
    warnings: tuple[str, ...]
    unknown: dict[str, Inputs]  # by label, the rows in none of the classes, if `keep_unknown`
    events: dict[str, pl.DataFrame]  # the keys of each file's rows, if `keep_events`
    stream: EventStream | None = None  # if `keep_stream`

    def select_new_rows(self) -> Examples:
        """Return the rows of all files that count in the scores."""
        is_copy = np.concatenate(list(self.copies.values()))
        return concatenate_examples(self.files.values()).select_rows(select_scored_rows(is_copy))

    def collect_warnings(self) -> tuple[str, ...]:
        return (*self.warnings, *describe_unscored(self.unscored))

    def concatenate_files(self, purpose: str, min_row_count: int) -> Examples:
        examples = concatenate_examples(self.files.values())
        if len(examples) < min_row_count:
            raise TccError(f"{purpose} requires {min_row_count} labelled rows, got {len(examples)}")
        return examples


def describe_unscored(unscored: Mapping[str, int]) -> list[str]:
    return [
        f"{count:,} rows of {name!r} are in none of its classes" for name, count in unscored.items()
    ]


def score_files(
    predict_proba: Callable[[Inputs], NDArray[np.float32]],
    classes: Sequence[str],
    data: LabelledFiles,
    benign: int | None = None,
) -> PerFileEvaluation[Scores]:
    """Score each file of `data`, and all of them together. Only the total has curves."""
    files, outcomes = {}, []
    for name, examples in data.files.items():
        probabilities, masks = (
            predict_proba(examples.inputs),
            (data.repeats[name], data.copies[name]),
        )
        files[name] = compute_scores(examples.labels, probabilities.argmax(axis=1), classes, *masks)
        outcomes.append((examples.labels, probabilities, *masks))
    labels, probabilities, is_repeat, is_copy = map(np.concatenate, zip(*outcomes, strict=True))
    total = score_probabilities(labels, probabilities, classes, is_repeat, is_copy, benign=benign)
    return PerFileEvaluation(
        files=files, total=total, unscored=data.unscored, warnings=data.warnings
    )


def read_examples(
    features: Features,
    classes: Sequence[str],
    paths: Path | Sequence[Path],
    label: str | None = None,
    seen: SeenData = NOTHING_SEEN,
    *,
    raw: bool = False,
    keep_unknown: bool = False,
    keep_events: bool = False,
    keep_stream: bool = False,
) -> LabelledFiles:
    """Read and encode the labelled files at `paths`. `label` overrides the label column."""
    paths = [paths] if isinstance(paths, Path) else list(dict.fromkeys(paths))
    files: dict[str, list[Examples]] = {}
    unscored: Counter[str] = Counter()
    warnings: list[str] = []
    repeat_chunks: dict[str, list[Mask]] = {}
    copy_chunks: dict[str, list[Mask]] = {}
    training_names: list[str] = []
    unusable_damage: list[NDArray[Any]] = []
    unknown_chunks: dict[str, list[NDArray[Any]]] = {}
    event_chunks: dict[str, list[pl.DataFrame]] = {}
    row_counts: Counter[Path] = Counter()
    stream = EventStream() if keep_stream else None
    for path in paths:
        published = find_published_split(path)
        data_files = find_data_files(published.test or published.validation or path)
        warnings += check_data_files(features, data_files)
        labelling = _adapt_labelling(data_files, features.labelling, classes)
        labelling, earlier_names = evolve(labelling, column=label or labelling.column), set(files)
        use_file_names = features.origin == "table" and labelling.column is None
        for labelled in read_labelled_shards(
            features, data_files, labelling, use_file_names=use_file_names
        ):
            shard, (names, labels, spelling_notes) = labelled.shard, index_labels([labelled])
            warnings += (*shard.notes, *spelling_notes, *labelled.describe_labelling())
            class_indices = map_to_classes(names, labels, classes, labelling.classes)
            is_scored = class_indices != UNLABELLED
            unscored.update(np.array([*names, NO_LABEL])[labels[~is_scored]].tolist())
            is_unknown = ~is_scored & (labels != UNLABELLED) & keep_unknown
            is_unusable = find_unusable_events(features, shard.damage, len(is_scored))
            is_unusable = is_unusable & (is_scored | is_unknown)
            if shard.damage is not None and is_unusable.any():
                unusable_damage.append(shard.damage[is_unusable])
                is_scored, is_unknown = is_scored & ~is_unusable, is_unknown & ~is_unusable
            row_counts[shard.path] += len(labels)
            if not (stream or (is_scored | is_unknown).any()):
                continue
            batch = encode_batch(features, shard, raw=raw)
            warnings += batch.warnings
            if stream:
                stream_rows = stream.add_batch(batch)
            for index in np.unique(labels[is_unknown]):
                rows = is_unknown & (labels == index)
                unknown_chunks.setdefault(names[index], []).append(batch.inputs[rows])
                if stream:
                    stream.unknown_rows[names[index]].append(stream_rows[rows])
            if not is_scored.any():
                continue
            name = _get_display_name(shard, data_files)
            name = str(shard.path) if name in earlier_names else name
            examples = Examples(batch.inputs, class_indices).select_rows(is_scored)
            files.setdefault(name, []).append(examples)
            if stream:
                stream.file_rows[name].append(stream_rows[is_scored])
            if keep_events:
                keys = compute_event_keys(shard, row_counts[shard.path] - len(labels))
                event_chunks.setdefault(name, []).append(keys.filter(is_scored))
            is_raw = raw or batch.inputs.dtype == np.uint8
            raw_inputs = batch.inputs if is_raw else features.encode_rows(batch.rows, raw=True)
            is_repeat, is_copied_file = _find_repeats(shard, raw_inputs[is_scored], seen)
            repeat_chunks.setdefault(name, []).append(is_repeat)
            copy_chunks.setdefault(name, []).append(is_repeat & is_copied_file)
            if not len(seen.row_hashes) and fingerprint_file(shard) in seen.training_files:
                training_names.append(name)
    if unusable_damage:
        damage = np.concatenate(unusable_damage)
        rejection = f"{len(damage):,} incomplete event(s) are rejected, and not scored"
        causes = describe_damage(damage, np.ones(len(damage), bool))
        warnings.append(f"{rejection}, since {causes}")
        if not (files or unknown_chunks):
            raise TccError(warnings[-1])
    if not (files or unknown_chunks):
        listed_paths, listed_labels = ", ".join(map(str, paths)), format_names(list(unscored))
        raise TccError(
            f"no row of {listed_paths} is in one of the build's classes. The data's labels are "
            f"{listed_labels}, and the build's classes are {format_names(classes)}"
        )
    copy_masks = {name: np.concatenate(masks) for name, masks in copy_chunks.items()}
    warnings += _describe_training_rows(training_names, copy_masks)
    return LabelledFiles(
        files={name: concatenate_examples(chunks) for name, chunks in files.items()},
        repeats={name: np.concatenate(masks) for name, masks in repeat_chunks.items()},
        copies=copy_masks,
        unscored=dict(unscored),
        warnings=tuple(dict.fromkeys(warnings)),
        unknown={label: np.concatenate(chunks) for label, chunks in unknown_chunks.items()},
        events={name: pl.concat(chunks) for name, chunks in event_chunks.items()},
        stream=stream,
    )


def _find_repeats(shard: Shard, raw_inputs: Inputs, seen: SeenData) -> tuple[Mask, bool]:
    """Return a mask of the rows in `seen`, and whether `shard` copies the build's data."""
    hashes = hash_rows(raw_inputs)
    is_known_file = fingerprint_file(shard) in (*seen.training_files, *seen.test_files)
    seen_fraction = seen.find_repeats(np.unique(hashes)).mean()
    return seen.find_repeats(hashes), bool(is_known_file or seen_fraction >= _MIN_COPIED_FRACTION)


def _describe_training_rows(training_names: list[str], is_copy: Mapping[str, Mask]) -> list[str]:
    """Return a warning if training rows are scored. Without row hashes, use `training_names`."""
    names = training_names or [name for name, mask in is_copy.items() if mask.any()]
    if not names:
        return []
    suffix = f" and {len(names) - 1:,} more of these files" if names[1:] else ""
    prefix = f"the build was trained on rows of {names[0]}{suffix}, so"
    if training_names or all(mask.all() for mask in is_copy.values()):
        return [f"{prefix} these scores are optimistic. Its own report has the held-out scores"]
    row_count = sum(int(mask.sum()) for mask in is_copy.values())
    warning = f"{prefix} those {row_count:,} rows do not count in the score"
    if any(mask.all() for mask in is_copy.values()):
        warning += ", except in the line of a file that has no others"
    return [warning]


def _adapt_labelling(files: DataFiles, labelling: Labelling, classes: Sequence[str]) -> Labelling:
    """Return `labelling`, giving all `files` their directory's name as a label if it is a class."""
    root = files.root.absolute()
    name = (root if root.is_dir() else root.parent).name
    is_flat = all(path.absolute().parent.name == name for path in files.paths)
    if not labelling.files and is_flat and find_class(name, labelling.classes) in classes:
        return evolve(labelling, files={name: ("*",)})
    return labelling


def _get_display_name(shard: Shard, files: DataFiles) -> str:
    name = shard.path.name if shard.path == files.root else shard.path.relative_to(files.root)
    is_test = shard.is_test or (not shard.extraction and is_test_name(shard.path.name))
    return f"{name} (test)" if is_test else str(name)
