"""Assign rows to the folds of a cross-validation, by the same methods as the split.

Each label is divided by file, or else into blocks of time, or else at random. Identical rows are
never on both sides of a fold.
"""

from collections import Counter
from collections.abc import Collection

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tcc.compiler.data import split
from tcc.compiler.data.reading import SourceData
from tcc.compiler.data.split import Integers, Method, SplitKeys, Subset
from tcc.dsl.data_settings import Data
from tcc.runtime.errors import TccError

NO_FOLD = -1  # of a row that is never a test row
_MAX_FOLD_RATIO = 2  # of a label's largest fold of whole files to its mean fold


def drop_predefined_test(data: SourceData) -> SourceData:
    """Return `data` without its test files, which stay unseen until a final build."""
    notes = ["the test files are not used, since `folds` is set"] if data.test else []
    return evolve(data, test=[], notes=data.notes + notes)


def assign_fold_subsets(
    keys: SplitKeys,
    classes: NDArray[np.int32],
    settings: Data,
    seed: int,
    predefined: Collection[Subset],
) -> tuple[NDArray[np.uint8], dict[str, str]]:
    """Return the result of `assign_subsets`, but with fold `settings.fold` as the test rows."""
    assert settings.folds
    rng = np.random.default_rng(seed if settings.seed is None else settings.seed)
    methods = split.choose_methods(keys, settings.split)
    fold_keys = split.separate_copies(keys, settings)
    folds, label_counts = assign_folds(fold_keys, settings.folds, methods, rng)
    is_other, name = folds != settings.fold - 1, f"fold {settings.fold} of {settings.folds}"
    if is_other.all():
        raise TccError(f"{name} is empty, since the data has too few distinct rows: lower `folds`")
    other_keys = keys.select_rows(is_other)
    if settings.split == "file" and np.ptp(other_keys.files) == 0:
        settings = evolve(settings, split="auto")  # validation rows must share the remaining file
    subsets = np.full(len(folds), Subset.TEST, np.uint8)
    subsets[is_other], descriptions = split.assign_subsets(
        other_keys, classes[is_other], settings, seed, {*predefined, Subset.TEST}
    )
    return subsets, descriptions | {"test": f"as {name}, {split.describe_methods(label_counts)}"}


def assign_folds(
    keys: SplitKeys, fold_count: int, methods: tuple[Method, ...], rng: np.random.Generator
) -> tuple[NDArray[np.intp], dict[Method, int]]:
    """Return each row's fold from 0 or `NO_FOLD`, and the number of labels by method."""
    folds = np.full(len(keys.labels), NO_FOLD, np.intp)
    file_folds = _assign_file_folds(keys, fold_count) if "file" in methods else None
    label_counts: Counter[Method] = Counter()
    _, group_labels = keys.summarize_groups()
    for rows in split.group_indices(group_labels[keys.row_ids]):
        if file_folds is not None and _is_balanced(file_folds[rows], fold_count):
            folds[rows] = file_folds[rows]
            label_counts["file"] += 1
            continue
        times = keys.times[rows] if keys.times is not None and methods[-1] == "time" else None
        folds[rows] = _assign_blocks(keys.row_ids[rows], times, fold_count, rng)
        label_counts[methods[-1]] += 1
    return folds, dict(label_counts)


def _assign_file_folds(keys: SplitKeys, fold_count: int) -> NDArray[np.intp]:
    """Return each row's fold, which is its file's, unless it has a copy in another fold."""
    file_folds, total_sizes = np.zeros(keys.files.max() + 1, np.intp), np.zeros(fold_count, np.intp)
    for rows in split.group_whole_files(keys):
        files, sizes = np.unique(keys.files[rows], return_counts=True)
        fold_sizes = np.zeros(fold_count, np.intp)
        for index in np.argsort(-sizes, kind="stable"):
            file_folds[files[index]] = fold = np.lexsort((total_sizes, fold_sizes))[0]
            fold_sizes[fold] += sizes[index]
        total_sizes += fold_sizes
    folds, group_folds = file_folds[keys.files], np.zeros(keys.row_ids.max() + 1, np.intp)
    group_folds[keys.row_ids] = folds
    is_shared = np.isin(keys.row_ids, keys.row_ids[folds != group_folds[keys.row_ids]])
    return np.where(is_shared, NO_FOLD, folds)


def _is_balanced(folds: NDArray[np.intp], fold_count: int) -> bool:
    sizes = np.bincount(folds[folds != NO_FOLD], minlength=fold_count)
    return bool(sizes.min() > 0 and sizes.max() <= _MAX_FOLD_RATIO * sizes.mean())


def _assign_blocks(
    row_ids: Integers, times: NDArray[np.float64] | None, fold_count: int, rng: np.random.Generator
) -> NDArray[np.intp]:
    """Divide one label's groups of identical rows into equal blocks, by time or at random."""
    _, groups, sizes = np.unique(row_ids, return_inverse=True, return_counts=True)
    order = rng.permutation(len(sizes))
    if times is not None:
        start_times = np.full(len(sizes), np.inf)
        np.minimum.at(start_times, groups, np.nan_to_num(times, nan=-np.inf))
        order = order[np.argsort(start_times[order], kind="stable")]
    # As in the split, a row with enough copies to dominate a fold's score stays in training.
    order = order[sizes[order] <= max(len(row_ids) / fold_count / 4, np.median(sizes))]
    folds = np.full(len(sizes), NO_FOLD, np.intp)
    if len(sizes) > 1:
        ends = np.cumsum(sizes[order])
        # The random offset spreads labels with fewer rows than folds over all the folds.
        positions = ends - sizes[order] * (1 - rng.random())
        folds[order] = positions * fold_count // ends[-1]
    return folds[groups]
