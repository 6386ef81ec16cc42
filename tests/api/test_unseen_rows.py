"""Tests that scores exclude training rows. Labels are random, so a leak would exceed chance."""

import json
from hashlib import shake_128

import numpy as np
import polars as pl
import pytest

import tcc
from tcc.cli import main
from tcc.compiler.data.duplicates import hash_rows
from tcc.runtime.errors import TccError
from tests.data import save_csv

FIRMWARE = "model m { dense(96), relu, dense(classes) }\n"
CASCADE = """
model m { dense(96), relu, exit early { dense(classes) }, on cloud { dense(classes) } }
build { target = edge-cloud }
thresholds { rejected <= 5%, false_alarms <= 30% }
"""
TRAINING = "train { epochs = 60, optimizer = adam(0.01) }\n"
CHANCE = pytest.approx(0.5, abs=0.15)


def create_random_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    columns = {f"f{index}": rng.normal(size=row_count).round(2) for index in range(12)}
    return pl.DataFrame(columns | {"label": rng.choice(["benign", "attack"], row_count)})


def write_spec(directory, model, settings=""):
    path = directory / "noise.tcspec"
    path.write_text(f'data {{ source = table("noise.csv"), {settings} }}\n{model}{TRAINING}')
    return path


@pytest.fixture(scope="module", params=[FIRMWARE, CASCADE], ids=["firmware", "cascade"])
def build(request, tmp_path_factory):
    """A build with 400 distinct training rows (100 repeated 20 times) and 1,200 test rows."""
    directory, rows = tmp_path_factory.mktemp("noise"), create_random_table(400)
    save_csv(pl.concat([rows, *[rows.head(100)] * 19]), directory / "noise.csv")
    save_csv(
        pl.concat([create_random_table(300, seed=1), *[rows.head(100)] * 9]),
        directory / "given.csv",
    )
    spec = write_spec(directory, request.param, 'test = "given.csv", repeats = spread')
    return tcc.build(spec, out=directory / "out")


def test_reported_scores_exclude_repeated_test_rows(build):
    assert build.accuracy == CHANCE
    for scores in build.scores.values():
        assert (scores.rows, scores.scored_row_count, scores.accuracy.value) == (1200, 300, CHANCE)
    assert build.scores["gradient boosting"].accuracy_with_repeats.value > 0.8
    assert "900 of the 1,200 rows are identical" in build.findings[0]
    assert f"<b>{build.accuracy:.1%}</b>" in build.report.read_text()


def test_split_separates_scored_and_repeated_rows(build):
    split = tcc.split(build.folder.parent / "noise.tcspec")
    assert (len(split.test), len(split.repeated)) == (300, 900)


def test_eval_excludes_copied_training_rows(build, tmp_path):
    frame = pl.concat([create_random_table(400), create_random_table(300, seed=1)]).reverse()
    evaluation = tcc.evaluate(build, save_csv(frame[:, ::-1], tmp_path / "copied.csv"))
    assert evaluation.accuracy == build.accuracy
    assert "those 400 rows do not count" in evaluation.warnings[0]


def test_eval_counts_repeats_in_new_traffic_and_scores_unseen_rows_separately(build, tmp_path):
    traffic = pl.concat(
        [create_random_table(300, seed=2), *[create_random_table(400).head(10)] * 90]
    )
    evaluation = tcc.evaluate(build, save_csv(traffic, tmp_path / "traffic.csv"))
    total = evaluation.details.total
    assert (evaluation.warnings, evaluation.accuracy > 0.75) == ((), True)
    assert (
        total.repeats.unseen.error if build.is_cascade else total.accuracy_on_new
    ).value == CHANCE


@pytest.mark.parametrize("build", [CASCADE], ids=["cascade"], indirect=True)
def test_tune_keeps_reported_scores_on_unseen_rows(build, tmp_path):
    tuned_build = tcc.tune(build, rejected=0.1, out=tmp_path / "tuned")
    assert (tuned_build.accuracy, tuned_build.cascade.repeats.unseen.rows) == (CHANCE, 300)
    recalibrated_build = tcc.tune(
        tuned_build, data=build.folder.parent / "given.csv", out=tmp_path / "recalibrated"
    )
    assert recalibrated_build.accuracy == CHANCE
    with pytest.raises(TccError, match="identical to training rows"):
        tcc.tune(tuned_build, data=build.folder.parent / "noise.csv", out=tmp_path / "invalid")


@pytest.mark.parametrize("build", [CASCADE], ids=["cascade"], indirect=True)
def test_findings_report_limit_met_only_with_repeats(build):
    assert any("`false_alarms` is within its limit of 30% only" in text for text in build.findings)
    assert "on unseen rows" in build.report.read_text()


@pytest.mark.parametrize("settings", ["test = 20%", "test = 0%"])
def test_cascade_reports_chance_on_duplicated_random_labels(tmp_path, capsys, settings):
    save_csv(pl.concat([create_random_table(600)] * 10), tmp_path / "noise.csv")
    spec = write_spec(tmp_path, CASCADE.replace(", false_alarms <= 30%", ""), settings)
    assert main(["build", str(spec), "--out", str(tmp_path / "out"), "--json"]) == 0
    manifest = json.loads(capsys.readouterr().out)
    assert manifest["outcome"]["error"]["value"] == CHANCE
    assert manifest["front"][manifest["point"]]["error"] == CHANCE


@pytest.mark.parametrize("model", [FIRMWARE, CASCADE], ids=["firmware", "cascade"])
def test_validation_rows_replace_fully_repeated_test_data(tmp_path, model):
    save_csv(create_random_table(1000), tmp_path / "noise.csv")
    save_csv(create_random_table(1000).head(500), tmp_path / "given.csv")
    model = model.replace(", false_alarms <= 30%", "")
    spec = write_spec(tmp_path, model, 'test = "given.csv"')
    assert tcc.build(spec, out=tmp_path / "out").accuracy == CHANCE


@pytest.mark.parametrize("values", [("closed", "open"), (0, 1)])
def test_split_keeps_fully_duplicated_value_in_training(tmp_path, values):
    labels = ["normal"] * 300 + ["attack"] * 100
    frame = pl.DataFrame({"door_state": [values[0]] * 360 + [values[1]] * 40, "label": labels})
    split = tcc.split(save_csv(frame, tmp_path / "door.csv"))
    assert split.audit.left_out == {}
    assert split.train.inputs["door_state"].n_unique() == 2
    assert len(split.validation) > 0 < len(split.test)


def test_row_hashes_match_reference_and_ignore_nan_sign():
    key = shake_128(b"tcc rows").digest(16)
    first_key, second_key = (
        int.from_bytes(key[offset : offset + 8], "little") for offset in (0, 8)
    )
    expected = (200 * first_key + 7 * second_key) % 2**64 >> 32
    assert hash_rows(np.array([[200, 7]], np.uint8)).tolist() == [expected]
    assert len(set(hash_rows(np.array([[np.nan, 1], [-np.nan, 1]], np.float32)))) == 1
