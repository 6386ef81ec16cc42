import numpy as np
import polars as pl
import pytest
from attrs import evolve

from tcc.compiler.data.dataset import Examples
from tcc.compiler.data.load import load_dataset
from tcc.compiler.training import baseline
from tcc.compiler.training.baseline import (
    BaselineData,
    create_baseline_data,
    plan_boosting,
    score_boosting,
    score_majority_class,
)
from tests.data import create_flow_table, create_table_settings


def load_baseline_data(frame, directory, **settings):
    return create_baseline_data(load_dataset(create_table_settings(frame, directory, **settings)))


def create_clusters(class_sizes):
    """Return separable classes, with `class_sizes` training rows and 4 held-out rows each."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(len(class_sizes), 6))

    def create_examples(sizes):
        labels = np.arange(len(centers), dtype=np.int32).repeat(sizes)
        return Examples(np.float32(rng.normal(centers[labels], 0.02)), labels)

    classes = tuple(map(str, range(len(centers))))
    return BaselineData(classes, None, *map(create_examples, (class_sizes, 4, 4)), None, ())


@pytest.mark.parametrize("test_fraction", [0.2, 0.0])
def test_baselines_are_scored_on_held_out_rows(tmp_path, test_fraction):
    dataset = load_dataset(create_table_settings(create_flow_table(), tmp_path, test=test_fraction))
    labels = (dataset.test if test_fraction else dataset.validation).labels
    majority_class = np.bincount(dataset.validation.labels).argmax()
    data = create_baseline_data(dataset)
    assert score_majority_class(data).accuracy.value == np.mean(labels == majority_class)
    scores = score_boosting(data)
    assert 0.8 < scores.accuracy.value < 0.99  # the classes overlap
    assert scores.limited_to is None
    assert scores == score_boosting(data)


def test_boosting_reads_missing_values_and_every_category(tmp_path):
    rng = np.random.default_rng(0)
    services, is_missing = rng.integers(60, size=4000), rng.random(4000) < 0.3
    frame = pl.DataFrame(
        {
            "service": [f"service-{index}" for index in services],
            "rate": pl.Series(
                np.where(is_missing, np.nan, rng.normal(size=4000)), nan_to_null=True
            ),
            "load": rng.normal(size=4000),
            "label": np.where(is_missing | (services % 2 == 0), "scan", "normal"),
        }
    )
    assert score_boosting(load_baseline_data(frame, tmp_path)).accuracy.value > 0.99


def test_boosting_converges_with_many_tiny_classes():
    assert score_boosting(create_clusters([1500] + [5] * 40)).accuracy.value > 0.9


def test_scored_labels_do_not_affect_predictions():
    data = create_clusters([30] * 3)
    relabelled_rows = Examples(data.scored.inputs, (data.scored.labels + 1) % 3)
    expected = np.roll(score_boosting(data).confusion, 1, axis=0)
    assert np.array_equal(score_boosting(evolve(data, scored=relabelled_rows)).confusion, expected)


def test_subsampling_is_reported_and_keeps_rare_classes(monkeypatch):
    monkeypatch.setattr(baseline, "_BUDGET_SECONDS", 0.02)
    scores = score_boosting(create_clusters([5000, 5000, 12]))
    assert "of the 10,012 training rows" in scores.limited_to
    assert scores.classes[2].recall.value == 1


def test_plan_subsamples_only_large_data():
    assert plan_boosting(48_000, 16, 53).row_count == 48_000
    assert plan_boosting(10_000_000, 80, 15).row_count < 500_000
