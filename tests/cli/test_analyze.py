import json
import subprocess
import sys

import pytest

from tcc.cli import main
from tests.cli.test_check import PUBLISHED_AND_SPACE, TABLE
from tests.specs import write_spec

CASCADE = f"""{TABLE}
model alexnet {{
  on device {{
    pad_to(64), reshape(8, 8, 1), resize(48, 48)
    conv(64, 11, 4), relu, maxpool(3, 2)
    exit early {{ flatten, dense(classes) }}
  }}
  on cloud {{ conv(192, 3), relu, flatten, dense(4096), relu, dense(classes) }}
}}
device {{ target = raspberry-pi-3 }}
"""


@pytest.fixture
def analyze(capsys):
    def run_analyze(*arguments):
        assert main(["analyze", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run_analyze


def test_session_cnn_matches_published_counts(analyze, shared):
    analysis = analyze("session-cnn", "--data", shared / "data/iscx/12class-payload")
    assert (analysis["params"], analysis["peak_tensor"]) == (88_260, 20_124)
    assert analysis["flops"] == pytest.approx(10.08e6, rel=0.01)


@pytest.mark.parametrize(
    ("task", "class_count"),
    {"vpn-nonvpn": 12, "vpn-diff": 2, "vpn-type": 6, "nonvpn-type": 6, "traffic-cat": 6}.items(),
)
def test_paper_tasks_select_their_classes(analyze, task, class_count):
    assert analyze(task)["layers"][-1]["shape"] == [1, 1, class_count]


def test_targets_report_per_layer_and_total_costs(analyze):
    analysis = analyze("session-cnn")
    assert list(analysis["targets"]) == [
        "nucleo-f401re",
        "stm32f746g-disco",
        "raspberry-pi-3",
        "server",
    ]
    board = analysis["targets"]["nucleo-f401re"]
    assert board["fits"]
    assert board["flash_bytes"] > 87_000
    assert board["latency_s"] == pytest.approx(board["cycles"] / 84e6)
    assert board["energy_j"] == pytest.approx(board["latency_s"] * 0.25)
    assert board["front_end"]["ram_bytes"] >= 16 * 784
    assert {"conv_1", "conv_2", "conv_3", "dense_1"} <= board["layers"].keys()
    assert analysis["targets"]["stm32f746g-disco"]["latency_s"] < board["latency_s"]


def test_table_marks_estimates(capsys):
    assert main(["analyze", "session-cnn", "--target", "stm32f746g-disco"]) == 0
    stdout = " ".join(capsys.readouterr().out.split())
    assert all(
        text in stdout for text in ("88,260", "peak 20,124", "156x129", "an estimate: 0.7 x")
    )
    assert "nucleo" not in stdout


def test_microcontroller_budget_does_not_apply_to_server(capsys):
    assert main(["analyze", "session-cnn", "--set", "budget.ram=64KiB"]) == 0
    stdout = capsys.readouterr().out
    assert "does not fit" not in stdout
    assert "--target also takes: raspberry-pi-3, server" in stdout


def test_undersized_board_reports_overrun(analyze, tmp_path):
    board = "target tiny { cpu = cortex-m0plus, clock = 48 MHz, flash = 64 KiB, ram = 32 KiB }"
    summary = analyze(write_spec(tmp_path, f"use session-cnn\n{board}"))["targets"]["tiny"]
    assert (summary["fits"], summary["energy_j"]) == (False, None)
    assert "at most 65,536 B" in summary["problems"][0]


def test_search_space_reports_range_and_median_network(analyze, tmp_path):
    path = write_spec(tmp_path, PUBLISHED_AND_SPACE)
    assert analyze(path, "--classes", 12)["space"] is None
    analysis = analyze(path, "--classes", 12, "--model", "space")
    space = analysis["space"]
    assert 0 < space["within_budget"] < space["valid"] < space["drawn"] == 100
    assert space["flops"]["least"] < space["flops"]["median"] == analysis["flops"]


def test_cascade_reports_exits_and_tiers(analyze, tmp_path, capsys):
    arguments = [str(write_spec(tmp_path, CASCADE)), "--classes", "2", "--length", "58"]
    analysis = analyze(*arguments)
    layers = {layer["name"]: layer for layer in analysis["layers"]}
    assert layers[analysis["exits"]["early"]]["params"] == 1600 * 2 + 2
    assert layers[analysis["exits"]["output"]]["tier"] == "cloud"
    assert [name for name, summary in analysis["targets"].items() if summary["fits"]] == [
        "raspberry-pi-3",
        "server",
    ]
    assert main(["analyze", *arguments]) == 0
    assert "Exits: early at dense_1, output at dense_3" in capsys.readouterr().out


def test_missing_data_error_lists_options(tmp_path, capsys):
    assert main(["analyze", str(write_spec(tmp_path, CASCADE))]) == 1
    assert "pass --data PATH, or --classes N and --length N" in capsys.readouterr().err


def test_tflite_cost_matches_spec_cost(analyze, shared):
    tflite_analysis, spec_analysis = (
        analyze(shared / "models/session_cnn.tflite"),
        analyze("session-cnn"),
    )
    assert (tflite_analysis["macs"], tflite_analysis["peak_tensor"]) == (
        spec_analysis["macs"],
        spec_analysis["peak_tensor"],
    )
    cycles = [
        analysis["targets"]["nucleo-f401re"]["cycles"]
        for analysis in (tflite_analysis, spec_analysis)
    ]
    assert cycles[0] == pytest.approx(cycles[1], rel=0.15)


def test_analyze_avoids_heavy_imports():
    script = "import sys, tcc.cli; tcc.cli.main(['analyze', 'session-cnn']); print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    heavy_packages = {"jax", "tensorflow", "numba", "polars", "sklearn", "unicorn"}
    assert "88,260" in process.stdout
    assert heavy_packages & set(process.stdout.split()) == set()
