import numpy as np
import polars as pl
import pytest
from scipy.spatial.distance import cdist

from tcc.compiler.data.anomaly_columns import fit_anomaly_columns
from tcc.compiler.data.hold_out import select_known_classes
from tcc.compiler.unknown.features import FeatureSource
from tcc.compiler.unknown.fit import calibrate_threshold, count_required_rows, fit_detector
from tcc.compiler.unknown.plan import plan_detector
from tcc.dsl.data_settings import Unknown
from tcc.runtime.errors import TccError
from tcc.runtime.inference.unknown import deserialize_detector, serialize_detector
from tcc.runtime.inputs.table_columns import TableFeatures


@pytest.mark.parametrize("row_count", [19, 30, 200])
@pytest.mark.parametrize("value_count", [5, 10**9])
def test_threshold_bounds_the_rate_on_new_rows(row_count, value_count):
    samples = np.random.default_rng(0).integers(value_count, size=(2000, row_count))
    rates = [1 - (calibrate_threshold(rows, 0.05) + 1) / value_count for rows in samples]
    assert np.mean(rates) <= 0.053
    assert np.mean(rates) > 0.03 or value_count == 5


def test_too_few_rows_give_their_maximum():
    assert [count_required_rows(rate) for rate in (0.05, 0.01, 0.3)] == [19, 99, 3]
    assert calibrate_threshold(np.arange(10), 0.05) == 9


def test_stored_detector_measures_the_nearest_prototype_of_the_predicted_class():
    features = np.random.default_rng(0).integers(-128, 128, (3000, 50), np.int8)
    labels = np.minimum(np.arange(3000, dtype=np.int32) % 10, 2)
    plan = plan_detector(Unknown(prototypes=90), 50, (), group_count=3)
    detector = fit_detector(plan, FeatureSource(), (), features, labels)
    assert len(detector.prototypes) == 90
    assert np.diff(detector.group_starts).max() <= plan.max_group_size

    prototypes = detector.prototypes.astype(int)
    penalties = detector.biases - (prototypes**2).sum(axis=1)
    distances = cdist(detector.encoder.encode_features(features), prototypes, "sqeuclidean")
    is_same_class = labels[:, None] == np.repeat(range(3), np.diff(detector.group_starts))
    expected = np.where(is_same_class, distances + penalties, np.inf).min(axis=1)
    stored_detector = deserialize_detector(serialize_detector(detector))
    np.testing.assert_array_equal(stored_detector.compute_distances(features, labels), expected)


@pytest.mark.parametrize(
    "change", [{"size": 1e7}, {"size": None}, {"urgent": 1.0}, {"proto": "icmp"}], ids=str
)
def test_value_that_training_lacks_is_farther_than_known_rows(change):
    sizes = np.random.default_rng(0).lognormal(6, 1, 600)
    frame = pl.DataFrame({"size": sizes}).with_columns(urgent=0.0, proto=pl.lit("tcp"), label=0.0)
    table = TableFeatures(columns=fit_anomaly_columns(frame[:400]))
    assert [column.name for column in table.columns] == ["size", "urgent", "proto"]
    changed_row = pl.DataFrame([frame.row(0, named=True) | change], frame.schema)
    inputs = table.encode_rows(pl.concat([frame, changed_row]))
    rows = (np.rint(inputs / table.step) + table.zero_level - 128).astype(np.int8)
    plan, labels = plan_detector(Unknown(), 3, table.columns, 1), np.zeros(601, np.int32)
    detector = fit_detector(plan, FeatureSource(), table.columns, rows[:400], labels[:400])
    *known_distances, distance = detector.compute_distances(rows[400:], labels[400:])
    assert distance > calibrate_threshold(np.array(known_distances), 0.05)


def test_hidden_layer_of_one_class_keeps_the_distance_from_its_mean():
    features = np.random.default_rng(0).normal(0, 5, (700, 6))
    features[600:] *= 6
    rows, groups = features.round().clip(-128, 127).astype(np.int8), np.zeros(700, np.int32)
    plan = plan_detector(Unknown(), 6, (), group_count=1)
    detector = fit_detector(plan, FeatureSource(), (), rows[:400], groups[:400])
    known, unknown = np.split(detector.compute_distances(rows[400:], groups[400:]), [200])
    assert (unknown > calibrate_threshold(known, 0.05)).mean() > 0.9


LABELS = ("BENIGN", "DoS Hulk", "DoS slow", "PortScan", "XSS")
BINARY = {"benign": ("BENIGN",), "attack": ("*",)}


@pytest.mark.parametrize(
    ("hold_out", "patterns", "expected"),
    [
        (("dos*",), {}, (("BENIGN", "PortScan", "XSS"), ("DoS Hulk", "DoS slow"))),
        (("PortScan",), BINARY, (("benign", "attack"), ("PortScan",))),
        (("attack",), BINARY, (("benign",), LABELS[1:])),
        (0.2, {}, (LABELS[:4], ("XSS",))),
    ],
)
def test_hold_out_selects_labels_and_classes(hold_out, patterns, expected):
    assert select_known_classes(Unknown(hold_out=hold_out), LABELS, patterns) == expected


@pytest.mark.parametrize(("name", "message"), [("PortScam", "PortScan"), ("*", "leaves no class")])
def test_invalid_hold_out_is_an_error(name, message):
    with pytest.raises(TccError, match=message):
        select_known_classes(Unknown(hold_out=(name,)), LABELS, {})
