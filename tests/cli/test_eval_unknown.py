"""Evaluates builds that reject unknown traffic, on data with labels that they lack."""

import pytest
from sklearn.metrics import roc_auc_score

import tcc
from tests.cli.harness import run_cli, run_cli_json
from tests.cli.test_unknown import TABLE_CASCADE, create_flows
from tests.data import save_csv
from tests.specs import write_spec


def assert_rejections_match(build, path, is_unknown, result):
    verdicts = tcc.classify(build, path)
    assert result["known_rejected"]["value"] == verdicts.unknown[~is_unknown].mean()
    assert result["unknown_rejected"]["value"] == verdicts.unknown[is_unknown].mean()
    expected = roc_auc_score(is_unknown, verdicts.unknown_score)
    assert result["auroc"] == pytest.approx(expected, abs=1e-6)


def test_anomaly_detector_is_scored_on_attacks(tmp_path, capsys):
    benign_path = save_csv(create_flows(0).filter(label="benign"), tmp_path / "monday.csv")
    path, report = save_csv(create_flows(1), tmp_path / "today.csv"), tmp_path / "eval.html"
    settings = {"unknown.false_reject_rate": "10%"}
    [run] = tcc.validate(
        "flow-mlp", data=benign_path, set=settings, seeds=1, eval=path, out=tmp_path / "runs"
    ).runs
    arguments = "eval", run.directory, path, "--prevalence", "1%", "--report", report
    result = run_cli_json(capsys, *arguments)
    is_attack = (create_flows(1)["label"] != "benign").to_numpy()
    assert_rejections_match(run.directory, path, is_attack, result["unknown"])
    assert run.metrics[f"unknown_auroc:{path}"] == result["unknown"]["auroc"]
    assert 0 < run.metrics["known_rejected"] < 0.25
    assert "accuracy" not in run.metrics
    false_alarm_rate = result["alerts"]["false_alarm_rate"]["value"]
    assert false_alarm_rate == result["unknown"]["known_rejected"]["value"]
    for text in (run_cli(capsys, *arguments).out, report.read_text("utf-8")):
        assert "AUROC of unknown against known" in text
        assert "ccuracy" not in text.rpartition("</style>")[2]


def test_cascade_is_scored_with_or_without_known_rows(tmp_path, capsys):
    save_csv(create_flows(0), tmp_path / "flows.csv")
    build = tcc.build(write_spec(tmp_path, TABLE_CASCADE), out=tmp_path / "out").folder
    path = save_csv(create_flows(1), tmp_path / "today.csv")
    result = run_cli_json(capsys, "eval", build, path)
    assert_rejections_match(
        build, path, (create_flows(1)["label"] == "scan").to_numpy(), result["unknown"]
    )
    assert result["total"]["outcome"]["rows"] == 2000

    scan_path = save_csv(create_flows(1).filter(label="scan"), tmp_path / "scan.csv")
    evaluation = tcc.evaluate(build, scan_path, report=tmp_path / "eval.html")
    assert (evaluation.rows, evaluation.accuracy, evaluation.warnings) == (0, None, ())
    expected = result["unknown"]["unknown_rejected"]["value"]
    assert evaluation.details.unknown.unknown_rejected.value == expected
    assert "requires rows with known labels" in run_cli(capsys, "eval", build, scan_path).out
