"""Split rows into subsets, so that held-out rows resemble new data: other files or later traffic.

Each label is split by the first method that works for it: by file, by time, then at random. With
every method, a row that is identical to a training row is also assigned to training.
"""

from collections.abc import Container, Iterator
from enum import IntEnum
from pathlib import Path
from typing import Literal

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.compiler.data.audit import SubsetCounts
from tcc.compiler.data.dataset import Examples, SplitDataset, concatenate_examples
from tcc.compiler.data.duplicates import find_first_copies
from tcc.dsl.data_settings import Data
from tcc.runtime.errors import TccError

Method = Literal["file", "time", "random"]
Mask = NDArray[np.bool_]
Integers = NDArray[np.integer]

_MAX_HELD_OUT_FRACTION = 0.6  # of a label's rows: allows one of two files, but not nearly all rows
MIN_COMMON_COPIES = 10  # for a row to count as common
_MIN_DISTINCT_ROWS = 20  # for a label's own median number of copies to count
_MIN_UNDERSAMPLED_ROWS = 30  # a smaller class would leave too few rows to train on
_DESCRIPTIONS: dict[Method, str] = {"file": "by file", "time": "by time", "random": "at random"}


class Subset(IntEnum):
    """The subset that a row is assigned to, or the reason that the row is dropped."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    UNDERSAMPLED = 3
    WITHOUT_A_LABEL = 4
    NOT_AMONG_THE_CLASSES = 5


@frozen(eq=False)
class SplitKeys:
    """The per-row attributes that a split may depend on."""

    labels: Integers
    row_ids: Integers  # equal for identical rows
    files: Integers
    times: NDArray[np.float64] | None
    categories: tuple[Integers, ...] = ()  # for each column with few values, each row's code

    def select_rows(self, mask: Mask) -> "SplitKeys":
        times = None if self.times is None else self.times[mask]
        categories = tuple(codes[mask] for codes in self.categories)
        return SplitKeys(self.labels[mask], self.row_ids[mask], self.files[mask], times, categories)

    def summarize_groups(self) -> tuple[Integers, Integers]:
        """Return the size and the label of each group of identical rows, by row id."""
        sizes = np.bincount(self.row_ids)
        labels = np.zeros(len(sizes), self.labels.dtype)
        labels[self.row_ids] = self.labels
        return sizes, labels


def assign_subsets(
    keys: SplitKeys,
    classes: NDArray[np.int32],
    settings: Data,
    seed: int,
    predefined: Container[Subset],
) -> tuple[NDArray[np.uint8], dict[str, str]]:
    """Return each row's subset, and a description of how each held-out subset was chosen."""
    rng = np.random.default_rng(seed if settings.seed is None else settings.seed)
    methods = choose_methods(keys, settings.split)
    keys = separate_copies(keys, settings)
    subsets = np.full(len(classes), Subset.TRAIN, np.uint8)
    methods_by_subset = {"test": "as given", "validation": "as given"}
    fractions = {Subset.TEST: settings.test, Subset.VALIDATION: settings.validation}
    for subset, fraction in fractions.items():
        if subset in predefined or isinstance(fraction, Path):
            continue
        is_training = subsets == Subset.TRAIN
        training_keys = keys.select_rows(is_training)
        is_held_out, label_counts = _hold_out_with_fallback(training_keys, fraction, methods, rng)
        subsets[np.flatnonzero(is_training)[is_held_out]] = subset
        methods_by_subset[subset.name.lower()] = describe_methods(label_counts)
    if settings.balance == "undersample":
        indices = np.flatnonzero(subsets == Subset.TRAIN)
        subsets[indices[~undersample_classes(classes[indices], rng)]] = Subset.UNDERSAMPLED
    return subsets, methods_by_subset


def count_subsets(subsets: NDArray[np.uint8]) -> SubsetCounts:
    counts = np.bincount(subsets, minlength=len(Subset)).tolist()
    reasons = (subset for subset in Subset if subset > Subset.TEST and counts[subset])
    dropped = {reason.name.lower().replace("_", " "): counts[reason] for reason in reasons}
    train, validation, test = counts[: Subset.TEST + 1]
    return SubsetCounts(train=train, validation=validation, test=test, dropped=dropped)


def describe_methods(label_counts: dict[Method, int]) -> str:
    total = sum(label_counts.values())
    descriptions = (
        _DESCRIPTIONS[method] + (f" for {count} of {total} labels" if count < total else "")
        for method, count in label_counts.items()
    )
    return ", ".join(descriptions) or "none"


def choose_methods(keys: SplitKeys, requested: Method | Literal["auto"]) -> tuple[Method, ...]:
    """Return the methods to try for each label, in order: by file, then by time or at random."""
    has_files, has_times = keys.files.min() != keys.files.max(), keys.times is not None
    if (requested == "file" and not has_files) or (requested == "time" and not has_times):
        reason = "is a single file" if requested == "file" else "has no timestamps"
        raise TccError(f"the spec sets `split = {requested}`, but the data {reason}")
    fallback: Method = "time" if has_times and requested != "random" else "random"
    return ("file", fallback) if has_files and requested in ("auto", "file") else (fallback,)


def hold_out_rows(
    keys: SplitKeys, fraction: float, methods: tuple[Method, ...], rng: np.random.Generator
) -> tuple[Mask, dict[Method, int]]:
    """Return a mask of the held-out rows, and the number of labels that each method split."""
    is_held_out = np.zeros(len(keys.labels), bool)
    row_counts = np.bincount(keys.labels)
    is_pending = (row_counts > 0) & (fraction > 0)
    label_counts: dict[Method, int] = {}
    for method in methods:
        if not is_pending.any():
            break
        if method == "file":
            is_selected = _select_latest_files(keys, fraction)
            is_first_copy = np.zeros(len(is_selected), bool)
            is_first_copy[np.unique(keys.row_ids, return_index=True)[1]] = True
            unseen_counts = _count_labels(keys, _exclude_training_copies(is_selected, keys))
            is_valid = unseen_counts > _count_labels(keys, is_first_copy) * fraction / 4
            is_valid &= _count_labels(keys, is_selected) <= row_counts * _MAX_HELD_OUT_FRACTION
        else:
            method_keys = keys if method == "time" else evolve(keys, times=None)
            is_selected = _select_latest_groups(method_keys, fraction, rng)
            is_valid = _count_labels(keys, is_selected) > 0
        is_split = is_pending & is_valid
        is_held_out |= is_selected & is_split[keys.labels]
        is_pending &= ~is_split
        if is_split.any():
            label_counts[method] = int(is_split.sum())
    return _keep_category_values(_exclude_training_copies(is_held_out, keys), keys), label_counts


def separate_copies(keys: SplitKeys, settings: Data) -> SplitKeys:
    """Return `keys` with a unique row id for each copy that `settings.repeats` splits by itself."""
    if settings.repeats == "independent":
        return _assign_unique_ids(keys, np.ones(len(keys.row_ids), np.bool_))
    return separate_common_rows(keys) if settings.repeats == "spread" else keys


def separate_common_rows(keys: SplitKeys) -> SplitKeys:
    """Return `keys` with a unique row id for each copy of a row with `MIN_COMMON_COPIES` or more.

    Such a row will recur, so a held-out set without its copies would bias every rate. If most of a
    label's distinct rows are that common, the data was oversampled or copied, so the threshold is
    multiplied by the median copy count. Thus at least half keep their copies in one subset.
    """
    sizes, group_labels = keys.summarize_groups()
    medians = np.full(keys.labels.max() + 1, np.median(sizes[sizes > 0]))
    groups = np.flatnonzero(sizes)
    for members in group_indices(group_labels[groups]):
        if len(members) >= _MIN_DISTINCT_ROWS:
            medians[group_labels[groups[members[0]]]] = np.median(sizes[groups[members]])
    thresholds = MIN_COMMON_COPIES * np.where(medians >= MIN_COMMON_COPIES, medians, 1)
    return _assign_unique_ids(keys, (sizes >= thresholds[group_labels])[keys.row_ids])


def _assign_unique_ids(keys: SplitKeys, mask: Mask) -> SplitKeys:
    """Return `keys` with unique ids for the rows in `mask`, so that copies can be split apart."""
    unique_ids = keys.row_ids.max() + 1 + np.arange(len(mask))
    return evolve(keys, row_ids=np.where(mask, unique_ids, keys.row_ids))


def _hold_out_with_fallback(
    keys: SplitKeys, fraction: float, methods: tuple[Method, ...], rng: np.random.Generator
) -> tuple[Mask, dict[Method, int]]:
    """Call `hold_out_rows`. If it holds out nothing, retry with unique ids for common rows."""
    is_held_out, label_counts = hold_out_rows(keys, fraction, methods, rng)
    if is_held_out.any() or not fraction:
        return is_held_out, label_counts
    is_common = np.bincount(keys.row_ids)[keys.row_ids] >= MIN_COMMON_COPIES
    return hold_out_rows(_assign_unique_ids(keys, is_common), fraction, methods, rng)


def split_examples(examples: Examples, fraction: float) -> tuple[Examples, Examples]:
    """Split `examples` into (remainder, random `fraction`). Only common rows can be in both."""
    row_ids, files = find_first_copies(examples.inputs), np.zeros(len(examples), int)
    keys = separate_common_rows(SplitKeys(examples.labels, row_ids, files, None))
    is_held_out, _ = _hold_out_with_fallback(keys, fraction, ("random",), np.random.default_rng(0))
    if not is_held_out.any():
        raise TccError(
            f"cannot hold out {fraction:.0%} of {len(examples):,} rows: no class has enough "
            f"distinct rows ({len(np.unique(row_ids)):,} in total). Add labelled rows"
        )
    return examples.select_rows(~is_held_out), examples.select_rows(is_held_out)


def undersample_classes(labels: Integers, rng: np.random.Generator) -> Mask:
    """Return a random row mask that caps each class at the size of the smallest non-rare class."""
    counts = np.sort(np.bincount(labels))[:-1]
    eligible_counts = counts[counts >= _MIN_UNDERSAMPLED_ROWS]
    limit = eligible_counts[0] if len(eligible_counts) else counts.max(initial=1)
    is_kept = np.zeros(len(labels), bool)
    for rows in group_indices(labels):
        is_kept[rng.permutation(rows)[:limit]] = True
    return is_kept


def group_whole_files(keys: SplitKeys) -> Iterator[NDArray[np.intp]]:
    """Yield each label's row indices, or all of them as one group if a file has several labels."""
    file_labels = np.zeros(keys.files.max() + 1, keys.labels.dtype)
    file_labels[keys.files] = keys.labels
    has_one_label_per_file = (file_labels[keys.files] == keys.labels).all()
    return group_indices(keys.labels * has_one_label_per_file)


def _select_latest_files(keys: SplitKeys, fraction: float) -> Mask:
    is_selected = np.zeros(keys.files.max() + 1, bool)
    for rows in group_whole_files(keys):
        files, offsets, sizes = np.unique(keys.files[rows], return_index=True, return_counts=True)
        starts = files if keys.times is None else keys.times[rows[offsets]]
        held_count, max_count = 0, _MAX_HELD_OUT_FRACTION * len(rows)
        for index in np.argsort(starts, kind="stable")[::-1]:
            reduces_error = held_count + sizes[index] / 2 <= fraction * len(rows)
            if (reduces_error or not held_count) and held_count + sizes[index] <= max_count:
                held_count += sizes[index]
                is_selected[files[index]] = True
    return is_selected[keys.files]


def _select_latest_groups(keys: SplitKeys, fraction: float, rng: np.random.Generator) -> Mask:
    """Return a mask of each label's latest groups of identical rows, or random ones if untimed."""
    sizes, group_labels = keys.summarize_groups()
    order = rng.permutation(np.flatnonzero(sizes))
    if keys.times is not None:
        start_times = np.full(len(sizes), np.inf)
        np.minimum.at(start_times, keys.row_ids, np.nan_to_num(keys.times, nan=-np.inf))
        order = order[np.argsort(-start_times[order], kind="stable")]
    is_selected, is_dominant = np.zeros(len(sizes), bool), _find_dominant_groups(keys, len(sizes))
    for members in group_indices(group_labels[order]):
        groups = order[members]
        # A row with thousands of copies would dominate the score, so it stays in training.
        max_size = max(sizes[groups].sum() * fraction / 4, np.median(sizes[groups]))
        candidates = groups[(sizes[groups] <= max_size) & ~is_dominant[groups]]
        ends = np.cumsum(sizes[candidates])
        group_count = int(np.searchsorted(ends, round(sizes[candidates].sum() * fraction))) + 1
        is_selected[candidates[: min(group_count, len(groups) - 1)]] = True
    return is_selected[keys.row_ids]


def _find_dominant_groups(keys: SplitKeys, group_count: int) -> Mask:
    """Return a mask of the row groups that exceed `_MAX_HELD_OUT_FRACTION` of a label's rows."""
    is_dominant = np.zeros(group_count, bool)
    for rows in group_indices(keys.labels):
        row_ids, counts = np.unique(keys.row_ids[rows], return_counts=True)
        is_dominant[row_ids[counts > _MAX_HELD_OUT_FRACTION * len(rows)]] = True
    return is_dominant


def _count_labels(keys: SplitKeys, mask: Mask) -> NDArray[np.intp]:
    return np.bincount(keys.labels[mask], minlength=keys.labels.max() + 1)


def _exclude_training_copies(is_held_out: Mask, keys: SplitKeys) -> Mask:
    is_in_training = np.zeros(keys.row_ids.max() + 1, bool)
    is_in_training[keys.row_ids[~is_held_out]] = True
    return is_held_out & ~is_in_training[keys.row_ids]


def _keep_category_values(is_held_out: Mask, keys: SplitKeys) -> Mask:
    """Return `is_held_out` without the largest group of each frequent value that training lacks.

    Training lacks a category value if its rows are copies of a few rows, which are all held out.
    """
    for codes in keys.categories:
        counts = np.bincount(codes)
        is_all_held_out = np.bincount(codes[is_held_out], minlength=len(counts)) == counts
        for code in np.flatnonzero((counts >= MIN_COMMON_COPIES) & is_all_held_out):
            row_ids, sizes = np.unique(keys.row_ids[codes == code], return_counts=True)
            if len(row_ids) < MIN_COMMON_COPIES:
                is_held_out = is_held_out & (keys.row_ids != row_ids[sizes.argmax()])
    return is_held_out


def group_indices(keys: Integers) -> Iterator[NDArray[np.intp]]:
    order = np.argsort(keys.astype(np.int16), kind="stable")  # a radix sort
    yield from np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def ensure_test_rows(data: SplitDataset) -> SplitDataset:
    """Return `data`, with half of its validation rows as test rows if it has no usable test set."""
    if data.has_usable_test():
        return data
    validation, test = split_examples(data.validation, 0.5)
    seen_count = len(data.train) + len(validation)
    first_copies = find_first_copies(concatenate_examples([data.train, validation, test]).inputs)
    is_repeat = first_copies[seen_count:] < seen_count
    return evolve(
        data, validation=validation, test=test, test_repeats=is_repeat, validation_repeats=None
    )
