"""Tests curves, alerts, comparisons and validation through the commands, on the shared builds."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

import tcc
from tests.cli.harness import get_cli_error, run_cli, run_cli_json
from tests.data import save_csv
from tests.report.conftest import DATA, FIRMWARE_MODEL, create_renamed_flows
from tests.report.names import CLASSES, COLUMNS
from tests.specs import write_spec

BUILD_NAMES = "firmware", "cascade"
BENIGN, LABEL = CLASSES["normal"], COLUMNS.get("label", "label")


@pytest.fixture(scope="module")
def rows():
    return create_renamed_flows(500, 9)


@pytest.fixture(scope="module")
def data_path(rows, tmp_path_factory):
    return save_csv(rows, tmp_path_factory.mktemp("metrics") / "later.csv")


@pytest.mark.parametrize("build_name", BUILD_NAMES)
def test_eval_curves_and_alerts_match_classify(project, rows, data_path, build_name, capsys):
    build, is_attack = tcc.open_build(project / build_name), (rows[LABEL] != BENIGN).to_numpy()
    options = "--benign", BENIGN, "--prevalence", "1%", "--events-per-day", "1e5"
    result = run_cli_json(capsys, "eval", build.folder, data_path, *options)
    scores = -tcc.probabilities(build, rows)[:, build.classes.index(BENIGN)]
    curve = result["total"]["curves"]["attack"]
    expected = roc_auc_score(is_attack, scores), average_precision_score(is_attack, scores)
    assert (curve["auroc"], curve["average_precision"]) == pytest.approx(expected, abs=1e-6)
    verdicts = tcc.classify(build, rows)
    false_alerts = ((verdicts.classes != BENIGN) & ~verdicts.rejected)[~is_attack]
    assert result["alerts"]["false_alerts"] == false_alerts.sum() > 0
    expected_count = 99_000 * false_alerts.mean()
    assert result["alerts"]["false_alerts_per_day"]["value"] == pytest.approx(expected_count)
    assert "false alerts per day" in run_cli(capsys, "eval", build.folder, data_path, *options).out
    assert next(iter(build.scores.values())).curves.macro_auroc > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prevalence", "1%"], "requires a benign class"),
        (["--prevalence", "0%"], "must be above 0% and below 100%"),
        (["--events-per-day", "5"], "requires --prevalence"),
        (["--prevalence", "1%", "--events-per-day", "nan"], "must be above 0"),
        (["--benign", "absent"], "must name a class"),
    ],
)
def test_eval_rejects_invalid_alert_options(project, data_path, options, message, capsys):
    assert message in get_cli_error(capsys, "eval", project / "firmware", data_path, *options)


def test_comparison_matches_classify_and_omits_training_rows(project, rows, data_path, capsys):
    builds, labels = [project / name for name in BUILD_NAMES], rows[LABEL].to_numpy()
    result = run_cli_json(capsys, "compare", *builds, data_path)
    predictions = [tcc.classify(build, rows).classes for build in builds]
    first, second = (predicted == labels for predicted in predictions)
    assert result["accuracy"]["value"] == pytest.approx(second.mean() - first.mean())
    expected = binomtest(int(np.sum(second & ~first)), int(np.sum(second != first))).pvalue
    assert result["mcnemar"]["p_value"] == pytest.approx(expected)
    for change in result["classes"]:
        expected = f1_score(labels == change["name"], predictions[1] == change["name"])
        assert change["second_f1"] == pytest.approx(expected)
    assert result["first"]["costs"]["cycles"] == tcc.open_build(builds[0]).measured.cycles
    test_rows = tcc.open_build(builds[0]).scores["int8"].scored_row_count
    assert tcc.compare(*builds, project / "flows.csv").rows == test_rows


def test_build_is_not_distinguishable_from_itself(project, capsys):
    build = project / "firmware"
    output = run_cli(capsys, "compare", build, build, project / "new").out
    assert "The accuracies are not distinguishable" in output


def test_validation_reports_each_fold_and_their_spread(project, data_path, tmp_path, capsys):
    spec = write_spec(tmp_path, DATA + FIRMWARE_MODEL)
    options = "--data", project / "flows.csv", "--out", tmp_path / "runs", "--eval", data_path
    report = tmp_path / "runs.html"
    result = run_cli_json(capsys, "validate", spec, "--folds", 2, "--report", report, *options)
    builds = [tcc.open_build(run["directory"]) for run in result["runs"]]
    assert sum(run["rows"] for run in result["runs"]) == len(pl.read_csv(project / "flows.csv"))
    metrics = {
        "accuracy": [build.accuracy for build in builds],
        "baseline_accuracy": [build.scores["gradient boosting"].accuracy.value for build in builds],
        "cycles": [build.measured.cycles for build in builds],
        f"accuracy:{data_path}": [tcc.evaluate(build, data_path).accuracy for build in builds],
    }
    for name, values in metrics.items():
        spread = result["summary"][name]
        expected = np.mean(values), np.std(values, ddof=1)
        assert (spread["mean"], spread["standard_deviation"]) == pytest.approx(expected)
    assert "seed 0, fold 2" in report.read_text("utf-8")
    assert "must be an integer from 2" in get_cli_error(capsys, "validate", spec, "--folds", 1)
