import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from attrs import evolve
from sklearn.metrics import confusion_matrix

import tcc
from tcc.compiler.metrics import Scores, compute_scores
from tcc.pipeline.manifest import dump_json, format_json, parse_json

CLASS_COUNT = 1000
RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def verdicts():
    """The true and the predicted class of 10,000 rows, about a fifth of them wrong."""
    rng = np.random.default_rng(0)
    labels, random_labels = rng.integers(CLASS_COUNT, size=(2, 10_000))
    return labels, np.where(rng.random(len(labels)) < 0.8, labels, random_labels)


@pytest.fixture(scope="module")
def scores(verdicts):
    return compute_scores(*verdicts, [f"application {index}" for index in range(CLASS_COUNT)])


def replace_scores(build, scores):
    if build.is_cascade:
        calibration_summary = build.cascade.calibrated
        exits = tuple(evolve(record, alone=scores) for record in calibration_summary.exits)
        cascade = evolve(
            build.manifest.cascade, calibrated=evolve(calibration_summary, exits=exits)
        )
        return evolve(build.manifest, cascade=cascade)
    training_summary = build.firmware.learned
    metrics = evolve(training_summary.metrics, int8=scores, float32=scores)
    return evolve(build.firmware, learned=evolve(training_summary, metrics=metrics))


@pytest.mark.parametrize("build_name", ["firmware", "cascade"])
def test_manifest_with_1000_classes_is_small_and_round_trips(
    build_name, scores, verdicts, tmp_path
):
    directory = shutil.copytree(RELEASED / build_name, tmp_path / build_name)
    manifest = replace_scores(tcc.open_build(directory), scores)
    assert (directory / "manifest.json").write_bytes(dump_json(manifest)) < 1_000_000
    opened_build = tcc.open_build(directory)
    assert opened_build.manifest == manifest
    confusion = next(iter(opened_build.scores.values())).confusion
    assert np.array_equal(confusion, confusion_matrix(*verdicts, labels=range(CLASS_COUNT)))
    assert confusion[-2:] == (confusion[998], confusion[-1])


def test_parser_reads_dense_matrix_of_earlier_release(scores):
    stored_json = json.loads(dump_json(scores)) | {"confusion": list(scores.confusion)}
    assert parse_json(json.dumps(stored_json).encode(), Scores).confusion == tuple(scores.confusion)


def test_formatted_json_round_trips():
    value = {"empty": [[], {}], 'quote"': [None, 1.5, "é"], "long": [{"a": [1]}] * 40}
    assert json.loads(format_json(value)) == value


@pytest.mark.parametrize("build_name", ["firmware", "cascade"])
def test_every_stored_key_is_an_attribute(build_name):
    manifest = tcc.open_build(RELEASED / build_name).manifest
    stored_json = json.loads(dump_json(manifest))
    assert [key for key in stored_json if not hasattr(manifest, key)] == []
    assert not hasattr(manifest, "outcome" if build_name == "firmware" else "entry")


def test_stored_firmware_build_opens_as_one_tier_with_one_exit():
    manifest = tcc.open_build(RELEASED / "firmware").manifest
    assert [tier.model for tier in manifest.tiers] == ["model.tflite"]
    assert (manifest.exits, manifest.thresholds) == (("output",), ((0, 0, 0),))
