import numpy as np
import pytest

from tcc.compiler.data.split import (
    SplitKeys,
    choose_methods,
    hold_out_rows,
    separate_common_rows,
    undersample_classes,
)
from tcc.runtime.errors import TccError

ROWS = np.arange(1000)


def create_keys(labels=ROWS % 2, row_ids=None, files=None, times=None):
    labels = np.asarray(labels)
    row_ids = np.arange(len(labels)) if row_ids is None else row_ids
    return SplitKeys(labels, row_ids, np.zeros_like(labels) if files is None else files, times)


def split_rows(keys, seed=0):
    return hold_out_rows(keys, 0.2, choose_methods(keys, "auto"), np.random.default_rng(seed))


def test_split_holds_out_fraction_of_each_label():
    labels = np.repeat([0, 1], [900, 100])
    assert np.bincount(labels[split_rows(create_keys(labels))[0]]).tolist() == [180, 20]


@pytest.mark.parametrize("labels", [ROWS // 500, ROWS % 2], ids=["one label per file", "mixed"])
def test_file_split_keeps_files_in_one_subset(labels):
    is_held_out, label_counts = split_rows(create_keys(labels, files=ROWS // 100))
    assert label_counts == {"file": 2}
    assert sorted(is_held_out.reshape(10, 100).mean(axis=1)) == [0] * 8 + [1] * 2


def test_file_split_holds_out_latest_files():
    is_held_out, _ = split_rows(create_keys(files=ROWS // 100, times=-1.0 * ROWS))
    assert is_held_out[:200].all()


def test_single_file_label_splits_by_time():
    files = np.minimum(ROWS // 100, 5)
    is_held_out, label_counts = split_rows(create_keys(ROWS // 500, files=files, times=1.0 * ROWS))
    assert label_counts == {"file": 1, "time": 1}
    assert np.flatnonzero(is_held_out).tolist() == [*range(400, 500), *range(900, 1000)]


@pytest.mark.parametrize("key_arguments", [{}, {"files": ROWS // 100}, {"times": 1.0 * ROWS}])
def test_identical_rows_share_one_subset(key_arguments):
    row_ids = np.random.default_rng(0).integers(700, size=1000)
    is_held_out, _ = split_rows(create_keys(row_ids=row_ids, **key_arguments))
    assert is_held_out.sum() > 30
    assert not set(row_ids[is_held_out]) & set(row_ids[~is_held_out])


@pytest.mark.parametrize("seed", range(10))
def test_frequent_row_stays_in_training(seed):
    row_ids = np.where(ROWS < 350, 0, ROWS)
    is_held_out, _ = split_rows(create_keys(ROWS // 500, row_ids), seed)
    assert not is_held_out[:350].any()
    assert is_held_out.sum() == 130


@pytest.mark.parametrize("seed", range(10))
def test_rare_label_stays_in_training_despite_copies_in_common_label(seed):
    labels, row_ids = (ROWS >= 5).astype(int), np.where(ROWS < 8, 0, ROWS)
    assert not split_rows(create_keys(labels, row_ids), seed)[0][:5].any()


def test_rare_label_keeps_one_training_row():
    labels = np.repeat([0, 1, 2, 3], [100, 1, 2, 3])
    assert np.bincount(labels[split_rows(create_keys(labels))[0]]).tolist() == [20, 0, 1, 1]


@pytest.mark.parametrize("copy_count", [10, 25])
def test_uniform_copies_keep_row_ids(copy_count):
    keys = create_keys(ROWS // 500, ROWS // copy_count)
    assert np.array_equal(separate_common_rows(keys).row_ids, keys.row_ids)


def test_common_rows_separate_unless_label_is_oversampled():
    row_ids = np.where(ROWS < 500, ROWS // 10, np.minimum(ROWS, 900))
    separated_ids = separate_common_rows(create_keys(ROWS // 500, row_ids)).row_ids
    assert (len(set(separated_ids[:500])), len(set(separated_ids[500:]))) == (50, 500)


def test_time_split_requires_times():
    with pytest.raises(TccError, match="`split = time`, but the data has no timestamps"):
        choose_methods(create_keys(), "time")


@pytest.mark.parametrize(
    ("class_sizes", "expected"), [([900, 20], [20, 20]), ([900, 300, 100, 1], [100, 100, 100, 1])]
)
def test_undersampling_balances_classes_ignoring_rare_ones(class_sizes, expected):
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    assert (
        np.bincount(labels[undersample_classes(labels, np.random.default_rng(0))]).tolist()
        == expected
    )
