"""Files written by version 0.1.0 must stay readable. Never regenerate the files in released/.

They came from its two specs and their generated data, by `tcc build`, `search` and `classify`. The
C sources and the reports, which tcc never reads back, are omitted.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tcc
from tcc.cli import main
from tcc.compiler.elaborate.expand import elaborate_model
from tcc.compiler.ir.weights import decode_weights
from tcc.compiler.training.config import TrainingRun
from tcc.compiler.training.forward import compute_logits
from tcc.pipeline.manifest import dump_json, parse_json
from tcc.pipeline.runner import RECORD_FILE, load_entry
from tcc.pipeline.stages import WEIGHTS_FILE
from tests.runtime.traffic import wire

DATA = {"firmware": "sessions.npz", "cascade": "flows.csv"}
CONFIDENCE = 2  # the column whose last digit may depend on the processor


@pytest.fixture(autouse=True)
def _working_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("released"), tmp_path / "copy"))


def is_superset(actual, expected):
    """Return whether `new` contains all of `old`, at any depth. It may have additional keys."""
    if isinstance(expected, dict):
        return all(
            key in actual and is_superset(actual[key], value) for key, value in expected.items()
        )
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_superset, actual, expected))
    return actual == expected


@pytest.mark.parametrize("build_name", DATA)
def test_manifest_round_trip_keeps_every_key(build_name):
    stored_json = json.loads(Path(build_name, "manifest.json").read_bytes())
    assert is_superset(json.loads(dump_json(tcc.open_build(build_name).manifest)), stored_json)


@pytest.mark.parametrize("build_name", DATA)
def test_build_reproduces_stored_verdicts(build_name, capsys):
    assert main(["classify", build_name, DATA[build_name]]) == 0
    actual, expected = (
        np.loadtxt(text.splitlines(), str, delimiter="\t")
        for text in (capsys.readouterr().out, Path(f"{build_name}.tsv").read_text())
    )
    assert np.array_equal(np.delete(actual, CONFIDENCE, 1), np.delete(expected, CONFIDENCE, 1))
    assert np.allclose(
        *(table[:, CONFIDENCE].astype(float) for table in (actual, expected)), atol=0.0015
    )


@pytest.mark.parametrize("build_name", DATA)
def test_evaluate_scores_build_and_writes_report(build_name):
    assert tcc.evaluate(build_name, DATA[build_name], report="scores.html").accuracy > 0.8
    assert "<svg" in Path("scores.html").read_text(encoding="utf-8")


def test_tune_updates_cascade():
    original_manifest = tcc.open_build("cascade").cascade
    tuned_manifest = tcc.tune("cascade", offloaded=0).cascade
    assert tuned_manifest.build_id == original_manifest.build_id
    assert tuned_manifest.front[tuned_manifest.point].offloaded == 0


def test_tflite_build_replaces_released_build():
    shutil.copy("firmware/model.tflite", "sessions.tflite")
    sessions = np.load("sessions.npz")["sessions"]
    original_verdicts = tcc.classify("firmware", sessions)
    rebuilt_verdicts = tcc.classify(tcc.build("sessions.tflite", out="firmware"), sessions)
    assert np.array_equal(rebuilt_verdicts.confidence, original_verdicts.confidence)
    assert not Path("firmware", WEIGHTS_FILE).exists()


def test_cached_weights_match_build_and_classify(monkeypatch):
    monkeypatch.setenv("TCC_CACHE", "cache")
    [entry] = Path("cache").rglob("*.zip")
    files = load_entry(*entry.stem.split("-"))
    assert files[WEIGHTS_FILE] == Path("firmware", WEIGHTS_FILE).read_bytes()
    assert len(parse_json(files[RECORD_FILE], TrainingRun).history) > 1
    model = decode_weights(
        elaborate_model(tcc.load("sessions").settings, 16, "012"), files[WEIGHTS_FILE]
    )
    with np.load("sessions.npz") as data:
        assert (
            np.mean(compute_logits(model, data["sessions"])[-1].argmax(axis=1) == data["labels"])
            > 0.95
        )


def test_search_resumes_with_all_trials():
    lines = map(json.loads, Path("search/journal.jsonl").read_text().splitlines()[1:])
    stored_trials = [line["trial"] for line in lines if line["trial"]]
    search = tcc.search("sessions", out="search")
    assert is_superset(json.loads(dump_json(search.trials)), stored_trials)
    assert search.best.key == "e403d1523c79a5c5"
    assert tcc.check(search.spec).models == ("space",)


@pytest.mark.parametrize(("copy_count", "exit_code"), [(1, 0), (2, 1)])
def test_replay_advises_rebuilding_outdated_front_end(copy_count, exit_code, capsys):
    tcp = wire.Connection()
    frames = [*tcp.open(), *[tcp.send(b"\xff" * 8)] * copy_count, tcp.reply(b"\1" * 8)]
    Path("x.pcap").write_bytes(wire.build_pcap(frames))
    assert main(["replay", "firmware", "x.pcap"]) == exit_code
    assert capsys.readouterr().err.count("earlier tcc") == exit_code
