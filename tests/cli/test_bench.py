import json
import re

import numpy as np
import pytest

from tcc.cli import main
from tcc.pipeline import benchmark
from tests.backends.firmware.builds import INPUTS, make_tflite, run_qemu
from tests.backends.models import run_tflite_micro


@pytest.fixture(scope="module")
def build_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("bench")
    (root / "tiny.tflite").write_bytes(make_tflite())
    assert main(["build", str(root / "tiny.tflite"), "--out", str(root / "my build")]) == 0
    return root / "my build"


@pytest.fixture(autouse=True)
def _limit_round_count(monkeypatch):
    monkeypatch.setattr(benchmark, "ROUND_COUNT", 1)


def run_bench(capsys, *arguments):
    capsys.readouterr()
    assert main(["bench", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_bench_reports_manifest_worst_case_and_host_times(build_directory, capsys):
    result = json.loads(run_bench(capsys, build_directory, "--json"))
    measured = json.loads((build_directory / "manifest.json").read_text())["measured"]
    assert result["emulated"]["max_cycles"] == measured["cycles"]
    assert result["emulated"]["layers"].keys() == measured["layers"].keys()
    assert all(0 < seconds < 1 for seconds in result["host"].values())
    assert result["board"] is None


def test_short_sessions_take_fewer_cycles(build_directory, tmp_path, capsys):
    np.savez(tmp_path / "short.npz", sessions=(INPUTS[1:3].view(np.uint8) ^ 0x80))
    full_cycles, short_cycles = (
        json.loads(run_bench(capsys, build_directory, *input_arguments, "--json"))["emulated"][
            "mean_cycles"
        ]
        for input_arguments in ([], [tmp_path / "short.npz"])
    )
    assert short_cycles < full_cycles


def test_missing_litert_prints_install_command(build_directory, capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "find_spec", lambda _: None)
    text = run_bench(capsys, build_directory)
    assert "Cycles (emulated)" in text
    assert re.search("pip install .*'ai-edge-litert[<>].*'", text)


def test_bench_verifies_and_times_board(build_directory, capsys):
    with run_qemu(build_directory / "firmware.bin") as port:
        text = " ".join(run_bench(capsys, build_directory, "--port", port).split())
    assert "runs at 16 MHz, and its outputs are exact. Its cycle counter does not run" in text


def test_litert_matches_tflite_micro():
    outputs = benchmark.load_litert(make_tflite())(INPUTS)
    assert np.abs(outputs.astype(int) - run_tflite_micro(make_tflite(), INPUTS)).max() <= 2


def test_bench_rejects_non_build_directory(tmp_path, capsys):
    assert main(["bench", str(tmp_path)]) == 1
    assert "is not a build" in capsys.readouterr().err
