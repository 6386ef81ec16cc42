"""Builds with `unknown`. The starter project's, on sessions, is tested in test_init.py."""

import json

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import tcc
from tcc.examples import EXAMPLES_DIRECTORY
from tests.cli.harness import get_cli_error, read_manifest, run_classify, run_cli, run_cli_json
from tests.runtime.agent.harness import run_edge
from tests.runtime.agent.test_gateway import attach_emulated_board

CAPTURES = EXAMPLES_DIRECTORY / "captures"
TABLE_CASCADE = """
data { source = table("flows.csv") }
model tiers {
  on device { dense(4), relu, exit early { dense(classes) } }
  on cloud { dense(8), relu, dense(classes) }
}
cloud { target = server }
train { epochs = 3 }
thresholds { using = nsga2(10, 3), pick = error }
unknown { hold_out = [scan] }
"""
SESSION_CASCADE = f"""
data {{ source = sessions("{CAPTURES.as_posix()}", length = 32 B) }}
model tiers {{
  embed(8), global_avgpool
  exit early {{ dense(classes) }}
  on cloud {{ dense(classes) }}
}}
device {{ target = nucleo-f401re }}
cloud {{ target = server }}
train {{ epochs = 3 }}
thresholds {{ using = nsga2(10, 3) }}
unknown {{ hold_out = [ssh], prototypes = 100 }}
"""


def create_flows(seed):
    """Return flows whose scans differ from benign ones only in a column that no class needs."""
    rng, labels = np.random.default_rng(seed), np.repeat(["benign", "web", "scan"], 1000)
    sizes = rng.lognormal(np.where(labels == "web", 8, 5), 0.5)
    durations = rng.lognormal(np.where(labels == "scan", -9, 0), 1)
    durations[np.arange(len(labels)) % 400 == 0] = 1e-4
    packets = rng.integers(2, 50, len(labels))
    return pl.DataFrame({"size": sizes, "duration": durations, "packets": packets, "label": labels})


@pytest.fixture
def project(tmp_path):
    create_flows(0).write_csv(tmp_path / "flows.csv")
    create_flows(1).write_csv(tmp_path / "today.csv")
    return tmp_path


def test_independent_repeats_count_in_false_reject_rate(project):
    flows = create_flows(0).filter(pl.col("label") == "benign")
    pl.concat([flows, *[flows.head(250)] * 4]).write_csv(project / "repeats.csv")
    settings = {"unknown.false_reject_rate": "20%", "data.repeats": "independent"}
    options = {"data": project / "repeats.csv", "set": settings}
    build = tcc.build("flow-mlp", out=project / "build", **options)
    summary = build.manifest.unknown_summary
    assert (summary.calibration_rows, summary.known.rows) == (320, 400)
    assert summary.known.rejected.value == pytest.approx(0.2, abs=0.07)


def test_anomaly_detector_needs_no_labels(project, capsys):
    create_flows(0).filter(label="benign").drop("label").write_csv(project / "monday.csv")
    options = "--data", project / "monday.csv", "--out", project / "out"
    run_cli(capsys, "build", "flow-mlp", *options, "--set", "unknown.false_reject_rate=10%")
    verdicts = pl.DataFrame(run_classify(capsys, project / "out", project / "today.csv"))
    is_benign = create_flows(1)["label"] == "benign"
    assert 0.04 < verdicts.filter(is_benign)["rejected"].mean() < 0.16
    assert verdicts.filter(~is_benign)["rejected"].mean() > 0.9
    assert roc_auc_score(is_benign, verdicts["confidence"]) > 0.97
    assert "Known events rejected" in (project / "out/report.html").read_text(encoding="utf-8")

    manifest = read_manifest(project / "out")
    assert manifest["format_version"] == 2
    (project / "out/manifest.json").write_text(json.dumps(manifest | {"unknown": None}))
    assert "format 2" in get_cli_error(capsys, "classify", project / "out", project / "today.csv")


def test_cascade_rejects_a_held_out_class_in_every_command(project, capsys):
    (project / "tiers.tcspec").write_text(TABLE_CASCADE)
    build, today = project / "out", project / "today.csv"
    assert "AUROC" in run_cli(capsys, "build", project / "tiers.tcspec", "--out", build).out
    summary = read_manifest(build)["unknown_summary"]
    assert summary["known"]["rejected"]["value"] < 0.1
    assert summary["held_out"]["rows"] == 1000
    assert summary["auroc"] > 0.9

    run_cli(capsys, "tune", build, "--rejected", "0%")
    is_scan = (create_flows(1)["label"] == "scan").to_numpy()
    expected = tcc.classify(build, today, mode="offload")
    assert expected.rejected[is_scan].mean() > 0.9 > 0.1 > expected.rejected[~is_scan].mean()
    options = "--mode", "offload", "--alert", "unknown", "--alerts", project / "alerts"
    lines = run_cli(capsys, "edge", build, today, *options).out.splitlines()
    actual = pl.DataFrame(list(map(json.loads, lines))).sort("id")
    np.testing.assert_array_equal(actual["unknown_score"], expected.unknown_score)
    np.testing.assert_array_equal(actual["rejected"], expected.rejected)
    assert len((project / "alerts").read_text().splitlines()) == expected.unknown.sum()


def test_cascade_firmware_rejects_as_the_host_does(tmp_path, capsys):
    (tmp_path / "tiers.tcspec").write_text(SESSION_CASCADE)
    build, capture = tmp_path / "out", CAPTURES / "ssh/ssh-1.pcap"
    run_cli(capsys, "build", tmp_path / "tiers.tcspec", "--out", build)
    assert read_manifest(build)["unknown_summary"]["auroc"] > 0.9  # although the exit is inaccurate
    actual = [row["unknown"] for row in run_cli_json(capsys, "replay", build, capture)["verdicts"]]
    assert actual == [row["unknown"] for row in run_classify(capsys, build, capture)]
    assert any(actual)
    with attach_emulated_board(build) as port:
        lines, _ = run_edge(capsys, build, capture, "--port", port)
    expected = tcc.classify(build, capture).unknown_score
    assert sorted(line["unknown_score"] for line in lines) == sorted(expected)
