import json

import numpy as np

import tcc
from tcc.cli import main
from tests.cli.harness import run_cli_json


def test_starter_project_passes_check_from_any_directory(tmp_path, monkeypatch, capsys):
    project = tmp_path / "new" / "my проект"
    assert main(["init", str(project)]) == 0
    [spec] = project.glob("*.tcspec")
    assert f"tcc build '{spec}'" in capsys.readouterr().out
    monkeypatch.chdir("/")
    assert main(["check", str(spec)]) == 0
    assert capsys.readouterr().err == ""
    assert main(["analyze", str(spec), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["layers"][-1]["tensor"] == 6


def test_init_preserves_existing_files(tmp_path, capsys):
    (tmp_path / "protocols.tcspec").write_text("mine")
    assert main(["init", str(tmp_path)]) == 1
    assert "already exists" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_starter_project_builds_from_another_directory(tmp_path, monkeypatch, capsys):
    project, working_directory = tmp_path / "my проект", tmp_path / "elsewhere"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    assert main(["init", str(project)]) == 0
    assert main(["build", str(project / "protocols.tcspec")]) == 0
    assert (working_directory / "build/protocols/firmware.bin").is_file()
    capsys.readouterr()
    capture = project / "captures/ssh/ssh-1.pcap"
    assert main(["classify", "build/protocols", str(capture), "--json"]) == 0
    verdicts = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert sum(row["class"] == "ssh" for row in verdicts) > 0.9 * len(verdicts) > 0
    assert sum(row["rejected"] for row in verdicts) < 0.3 * len(verdicts)
    replayed = run_cli_json(capsys, "replay", "build/protocols", capture)["verdicts"]
    assert [row["unknown"] for row in replayed] == [row["unknown"] for row in verdicts]
    noise = np.random.default_rng(0).integers(256, size=(100, 128), dtype=np.uint8)
    noise[:, 40:] = 0
    assert tcc.classify("build/protocols", noise).rejected.mean() > 0.8
