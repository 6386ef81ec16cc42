import numpy as np
import polars as pl
import pytest
from attrs import evolve

from tcc.compiler.data.folds import NO_FOLD, assign_folds
from tcc.compiler.data.load import prepare_data
from tcc.compiler.data.split import SplitKeys, Subset
from tcc.dsl.data_settings import Data, Sessions
from tcc.runtime.errors import TccError
from tests.data import CAPTURES, create_flow_table, create_table_settings, save_csv


def list_test_masks(settings):
    folds = range(1, settings.folds + 1)
    prepared_folds = [prepare_data(evolve(settings, fold=fold), 0) for fold in folds]
    assert not any(data.test_repeats.any() for data in prepared_folds)
    return np.array([data.subsets == Subset.TEST for data in prepared_folds]), prepared_folds[0]


def test_each_row_is_tested_once_without_its_copies_in_training(tmp_path):
    frame = pl.concat([create_flow_table(), create_flow_table().head(200)])
    test_path = save_csv(create_flow_table(seed=1), tmp_path / "other/later.csv")
    masks, data = list_test_masks(create_table_settings(frame, tmp_path, folds=4, test=test_path))
    assert masks.sum(axis=0).tolist() == [1] * 800
    for label in range(3):
        assert np.ptp(masks[:, data.labels == label].sum(axis=1)) <= 3
    assert data.audit.split_by["test"] == "as fold 1 of 4, at random"
    assert "the test files are not used, since `folds` is set" in data.audit.notes


def test_captures_are_divided_by_file():
    masks, data = list_test_masks(Data(source=Sessions(CAPTURES), folds=3))
    assert data.audit.split_by["test"] == "as fold 1 of 3, by file"
    assert masks.sum(axis=0).max() == 1


def test_label_with_few_files_is_divided_into_blocks_of_time():
    rows, rng = np.arange(600), np.random.default_rng(0)
    times = rng.random(600)
    keys = SplitKeys(rows // 300, rows, np.minimum(rows // 50, 6), times)
    folds, label_counts = assign_folds(keys, 3, ("file", "time"), rng)
    assert label_counts == {"file": 1, "time": 1}
    assert not np.ptp(folds[:300].reshape(6, 50), axis=1).any()
    assert folds[300:][np.argsort(times[300:])].tolist() == np.arange(3).repeat(100).tolist()


def test_dominant_row_and_only_row_of_label_stay_in_training():
    row_ids = np.r_[np.arange(100), np.full(500, 100), 101]
    keys = SplitKeys((row_ids == 101).astype(int), row_ids, np.zeros(601, int), None)
    folds, _ = assign_folds(keys, 5, ("random",), np.random.default_rng(0))
    assert np.array_equal(folds == NO_FOLD, row_ids >= 100)


def test_empty_fold_raises(tmp_path):
    settings = create_table_settings(create_flow_table(12), tmp_path, folds=50)
    with pytest.raises(TccError, match="of 50 is empty"):
        list_test_masks(settings)
