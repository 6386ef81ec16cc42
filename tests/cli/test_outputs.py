"""Tests how each command handles existing output files and a full disk."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tcc as api
from tcc.runtime.artifact.transaction import lock_directory
from tcc.runtime.errors import TccError
from tests.cli.harness import get_cli_error, read_files, read_manifest, run_cli, run_in_namespaces
from tests.data import CAPTURES
from tests.disk import limit_file_size

TCC = [sys.executable, "-m", "tcc"]
RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with the builds and the search of tcc 0.1.0, and a new cascade build in out/."""
    directory = shutil.copytree(RELEASED, tmp_path_factory.mktemp("outputs") / "project")
    api.build(directory / "flows.tcspec", out=directory / "out")
    return directory


@pytest.fixture(autouse=True)
def _enter_project_copy(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))


@pytest.mark.parametrize(
    "command",
    [
        "build flows.tcspec --data out/answers.safetensors --out out",
        "build flows.tcspec --labelled link.csv --out out",
        "tune out --data link.csv",
        "bench out --profile out/manifest.json",
        "bench out flows.csv --profile flows.csv",
        "edge out flows.csv --alert 1 --alerts flows.csv",
        "edge out flows.csv --alert 1 --alerts link.csv",
        "eval out flows.csv --report link.html",
        "search sessions.tcspec --out search",
    ],
)
def test_output_cannot_overwrite_input(capsys, command):
    Path("link.csv").symlink_to("out/features.json")
    Path("link.html").symlink_to("flows.csv")
    Path("search/report.html").symlink_to("../sessions.tcspec")
    original_files = read_files(Path())
    assert "it is the input" in get_cli_error(capsys, *command.split())
    assert read_files(Path()) == original_files


def test_build_preserves_tflite_in_output_directory():
    Path("mine").mkdir()
    model_path = Path(shutil.copy("firmware/model.tflite", "mine"))
    original_stat = model_path.stat()
    assert not any("replaced" in warning for warning in api.build(model_path, out="mine").warnings)
    assert (model_path.stat().st_ino, model_path.stat().st_mtime_ns) == (
        original_stat.st_ino,
        original_stat.st_mtime_ns,
    )
    cascade_build = api.build("flows.tcspec", out="mine")
    assert cascade_build.is_cascade
    assert model_path.read_bytes() == Path("firmware/model.tflite").read_bytes()


def test_rebuild_backs_up_tuned_build(capsys):
    assert "warning" not in run_cli(capsys, "build", "flows.tcspec", "--out", "out").err
    assert "warning" not in run_cli(capsys, "tune", "out", "--offloaded", "0%").err
    assert "replaced the tuning" in run_cli(capsys, "tune", "out", "--rejected", "9%").err
    tuned_files = read_files(Path("out"))
    log = run_cli(capsys, "build", "flows.tcspec", "--out", "out").err
    [backup] = Path("out").glob("backup-*")
    assert "replaced the tuning from an earlier `tcc tune`" in log
    assert f"offloaded <= 0): a copy is in {backup}" in log
    assert read_files(backup) == tuned_files


@pytest.mark.parametrize("command", ["tune out --offloaded 0%", "build flows.tcspec --out out"])
@pytest.mark.parametrize("name", ["manifest.json", "run.sh"])
def test_edited_file_is_reported_and_backed_up(capsys, command, name):
    edited_text = json.dumps(read_manifest(Path("out")) | {"name": "edited"})
    Path("out", name).write_text(edited_text)
    assert f"replaced your version of out/{name}" in run_cli(capsys, *command.split()).err
    assert [path.read_text() for path in Path("out").glob(f"backup-*/{name}")] == [edited_text]


def test_resumed_search_backs_up_only_edited_spec():
    Path("search/best.tcspec").unlink()
    for _ in range(2):
        assert not any(
            "replaced" in warning for warning in api.search("sessions", out="search").warnings
        )
    edited_text = Path("search/best.tcspec").read_text() + "# edited\n"
    Path("search/best.tcspec").write_text(edited_text)
    warnings = api.search("sessions", out="search").warnings
    assert any("replaced your version of search/best.tcspec" in warning for warning in warnings)
    assert [path.read_text() for path in Path("search").glob("backup-*/*")] == [edited_text]


def test_concurrent_tunes_wait_for_lock_and_both_apply():
    with lock_directory(Path("out"), print):
        processes = [
            subprocess.Popen([*TCC, "tune", "out", option], stderr=subprocess.PIPE, text=True)
            for option in ("--offloaded=50%", "--latency=1s")
        ]
        for process in processes:
            assert "waiting for another process" in process.stderr.readline()
    for process in processes:
        process.communicate()
        assert process.returncode == 0
    limits = read_manifest(Path("out"))["goals"]["limits"]
    assert (limits["offloaded"], limits["latency"]) == (0.5, 1)


def test_build_replaced_after_opening_raises_error():
    build = api.open_build("out")
    api.build("flows.tcspec", out="out", seed=5)
    with pytest.raises(TccError, match="was rebuilt or tuned after it was opened"):
        api.classify(build, "flows.csv")


@pytest.mark.parametrize(
    "command",
    [
        "build flows.tcspec --out cascade",
        "tune out --offloaded 0%",
        "init new",
        "bench out --profile new.json",
        "eval out flows.csv --report new.html",
        f"extract {shlex.quote(str(CAPTURES / 'ssh'))} --flows --out new.parquet",
    ],
)
def test_failed_write_reports_error_and_preserves_files(capsys, command):
    original_files = read_files(Path())
    with limit_file_size(50):
        message = get_cli_error(capsys, *shlex.split(command))
    assert "error: cannot write" in message
    assert "File too large" in message
    assert read_files(Path()) == original_files


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".npz"])
def test_write_failure_at_any_offset_reports_error(capsys, suffix):
    path = Path("new" + suffix)
    command = "extract", CAPTURES / "ssh" / "ssh-1.pcap", "--flows", "--out", path
    run_cli(capsys, *command)
    size_bytes = path.stat().st_size
    path.unlink()
    for limit_bytes in range(size_bytes - 1, 0, -size_bytes // 12):
        with limit_file_size(limit_bytes):
            assert f"cannot write {path}: File too large" in get_cli_error(capsys, *command)
        assert not path.exists()


def test_agent_continues_after_rejected_write_failure(capsys):
    run_cli(capsys, "tune", "out", "--rejected", "50%", "--pick", "error")
    row_count = len(api.classify("out", "flows.csv").classes)
    with limit_file_size(50):
        captured = run_cli(capsys, "edge", "out", "flows.csv", "--rejected", "kept")
    assert len(captured.out.splitlines()) == row_count
    assert "cannot write in kept (File too large)" in captured.err
    assert not list(Path("kept").iterdir())


@pytest.mark.parametrize("command", ["tune out", "classify out flows.csv", "edge out flows.csv"])
def test_full_stdout_reports_one_error(command):
    with Path("/dev/full").open("w") as full_device:
        process = subprocess.run(
            [*TCC, *command.split()], stdout=full_device, stderr=subprocess.PIPE
        )
    assert process.returncode == 1
    assert process.stderr == b"error: cannot write standard output: No space left on device\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("flows.csv >&-", 1, "error: cannot write standard output: Bad file descriptor\n"),
        ("- --output verdicts.jsonl <&- >&-", 0, "0 events: "),
    ],
)
def test_agent_handles_closed_standard_streams(arguments, status, message):
    command = f"{shlex.join(TCC)} edge out {arguments}"
    process = subprocess.run(["sh", "-c", command], capture_output=True, text=True)
    assert (process.returncode, process.stderr[: len(message)]) == (status, message)


def test_agent_rejects_a_hyphen_as_output_file(capsys):
    assert "need a file, got -" in get_cli_error(capsys, "edge", "out", "flows.csv", "--output=-")
    assert not Path("-").exists()


def test_agent_with_state_refuses_rejected_directory_in_its_input(capsys):
    Path("logs").mkdir()
    shutil.copy("flows.csv", "logs")
    options = "--state", "state", "--rejected", "logs/rejected"
    assert "outside the input logs" in get_cli_error(capsys, "edge", "out", "logs", *options)


def test_tune_on_full_mount_point_preserves_build():
    Path("disk").mkdir()
    tune = shlex.join([*TCC, "tune", "disk"])
    script = (
        f"mount -t tmpfs -o size=2m none disk && cp -r out/. disk && {tune} --offloaded 0% && "
        f"cp -r disk before && ! cat /dev/zero >disk/filler && ! {tune} --rejected 9% && "
        "rm disk/filler && diff -r before disk"
    )
    process = run_in_namespaces("-rm", script)
    assert process.returncode == 0, process.stderr
    assert process.stderr.endswith("error: cannot write disk: No space left on device\n")


def test_disk_full_error_names_temporary_directory():
    Path("disk").mkdir()
    script = (
        "mount -t tmpfs -o size=4k none disk && "
        f"TMPDIR=$PWD/disk TCC_CACHE=disk {shlex.join([*TCC, 'bench', 'firmware'])}"
    )
    process = run_in_namespaces("-rm", script)
    assert process.returncode == 1
    assert process.stderr.endswith("free some space in the cache ($TCC_CACHE) or in $TMPDIR\n")
