"""Tests that `split` and `audit` reproduce the rows and the scores of a build."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file
from sklearn.metrics import confusion_matrix

import tcc

RELEASED = Path(__file__).parents[1] / "released"


@pytest.mark.parametrize(
    ("spec", "build_name", "exit"), [("sessions", "firmware", None), ("flows", "cascade", "early")]
)
def test_test_rows_reproduce_build_scores(spec, build_name, exit):
    build, test = tcc.open_build(RELEASED / build_name), tcc.split(RELEASED / f"{spec}.tcspec").test
    predictions = tcc.probabilities(build, test.inputs, exit=exit).argmax(axis=1)
    expected = build.scores[exit or "int8"].confusion
    assert np.array_equal(confusion_matrix(test.labels, predictions), expected)


def test_row_indices_match_source_file():
    split, frame = tcc.split(RELEASED / "flows.csv"), pl.read_csv(RELEASED / "flows.csv")
    subsets = split.train, split.validation, split.test
    assert sorted(np.concatenate([subset.places for subset in subsets])) == list(range(len(frame)))
    for subset in subsets:
        assert frame["label"][subset.places].to_list() == [
            split.classes[label] for label in subset.labels
        ]


def test_audit_uses_cascade_split(tmp_path):
    frame = pl.read_csv(RELEASED / "flows.csv")
    pl.concat([frame, *[frame[0]] * 300]).write_csv(tmp_path / "flows.csv")
    spec = shutil.copy(RELEASED / "flows.tcspec", tmp_path)
    assert tcc.audit(spec).test_repeats > tcc.audit(tmp_path / "flows.csv").test_repeats == 0


def test_float_weights_match_documented_layout():
    build, test = (
        tcc.open_build(RELEASED / "firmware"),
        tcc.split(RELEASED / "sessions.tcspec").test,
    )
    weights = load_file(build.folder / "weights.safetensors")
    windows = sliding_window_view(np.pad(test.scaled, ((0, 0), (0, 1))), 3, axis=1)[:, ::2]
    activations = windows @ weights["conv_1/kernel"][0, :, 0] + weights["conv_1/bias"]
    activations = (activations - weights["batchnorm_1/mean"]) / np.sqrt(
        weights["batchnorm_1/var"] + 0.001
    )
    activations = np.maximum(
        activations * weights["batchnorm_1/scale"] + weights["batchnorm_1/bias"], 0
    ).max(axis=1)
    predictions = (activations @ weights["dense_1/kernel"] + weights["dense_1/bias"]).argmax(axis=1)
    assert np.array_equal(
        confusion_matrix(test.labels, predictions), build.scores["float"].confusion
    )
