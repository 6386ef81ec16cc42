"""Tests `--state` in process: resuming each kind of file, and refusing what is unsafe."""

import gzip
import json
import os
import shutil
import signal
import sqlite3
import stat
import subprocess
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest

from tcc.cli import main
from tcc.runtime.agent.deployment import Deployment
from tcc.runtime.agent.state import journal
from tcc.runtime.agent.state.store import StateStore
from tcc.runtime.input_stream import InputStream
from tests.cli.harness import create_traffic, get_cli_error, run_cli
from tests.data import CAPTURES, save_csv
from tests.disk import limit_file_size
from tests.runtime.agent.harness import run_edge, sort_by_id
from tests.runtime.traffic.synthetic import write_scan_capture


@pytest.fixture
def options(tmp_path):
    return "--state", tmp_path / "state", "--output", tmp_path / "verdicts.jsonl"


@pytest.fixture
def table(tmp_path):
    return save_csv(create_traffic(3000), tmp_path / "in/flows.csv")


@pytest.fixture(autouse=True)
def _use_small_batches(monkeypatch):
    monkeypatch.setattr("tcc.runtime.tables.read.STREAM_CHUNK_BYTES", 8000)
    monkeypatch.setattr("tcc.runtime.tables.read.STREAM_CHUNK_ROWS", 250)
    monkeypatch.setattr("tcc.runtime.agent.state.file_progress.MIN_CHECKPOINT_SECONDS", 0)


def run_one_batch(*arguments):
    """Run the agent until its first new events, stop it with SIGTERM, and return its status."""
    classify_events = Deployment.classify_events

    def classify_and_stop(deployment, events):
        classify_events(deployment, events)
        signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Deployment, "classify_events", classify_and_stop)
        return main(["edge", *map(str, arguments)])


@contextmanager
def fill_disk(limit_bytes):
    """Limit the size of files once the agent has loaded its library, which needs a larger one."""
    open_journal = journal.open_journal

    def limit_and_open(*arguments):
        stack.enter_context(limit_file_size(limit_bytes))
        return open_journal(*arguments)

    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal, "open_journal", limit_and_open)
        yield


def read_verdicts(options):
    return remove_times(sort_by_id(map(json.loads, options[-1].read_text().splitlines())))


def remove_times(lines):
    return [{**line, "time": 0, "latency": 0} for line in lines]


def assert_resumes(capsys, build, data, options):
    expected_lines, run_count = remove_times(run_edge(capsys, build, data)[0]), 0
    while status := run_one_batch(build, data, *options):
        assert (status, (run_count := run_count + 1) < 100) == (128 + signal.SIGTERM, True)
    run_cli(capsys, "edge", build, data, *options)
    assert read_verdicts(options) == expected_lines
    assert run_count > 1


def test_directory_of_tables_resumes(artifact, tmp_path, capsys, options):
    directory = save_csv(create_traffic(900, seed=1), tmp_path / "in/1.csv").parent
    create_traffic(600, seed=2).write_parquet(directory / "2.parquet")
    create_traffic(400, seed=3).write_ndjson(directory / "3.jsonl")
    (directory / "4.csv.gz").write_bytes(gzip.compress(create_traffic(700).write_csv().encode()))
    assert_resumes(capsys, artifact.folder, directory, options)


def test_directory_of_captures_resumes(flow_build, capsys, options):
    assert_resumes(capsys, flow_build, CAPTURES / "ssh", options)


def test_directory_of_arrays_resumes(session_build, tmp_path, capsys, options):
    (directory := tmp_path / "in").mkdir()
    for seed in range(3):
        sessions = np.random.default_rng(seed).integers(0, 256, (50, 48), np.uint8)
        np.savez(directory / f"{seed}.npz", sessions=sessions)
    assert_resumes(capsys, session_build, directory, options)


def test_only_new_rows_and_files_are_read(artifact, table, capsys, options, monkeypatch):
    run_cli(capsys, "edge", artifact.folder, table.parent, *options)
    with table.open("a") as file:
        file.write(create_traffic(10).write_csv(include_header=False))
    offsets, skip_to = [], InputStream.skip_to
    monkeypatch.setattr(
        InputStream, "skip_to", lambda self, offset: [offsets.append(offset), skip_to(self, offset)]
    )
    assert "10 events" in run_cli(capsys, "edge", artifact.folder, table.parent, *options).err
    assert max(offsets) > 0.99 * table.stat().st_size
    save_csv(create_traffic(20, seed=1), table.with_name("earlier.csv"))
    assert "20 events" in run_cli(capsys, "edge", artifact.folder, table.parent, *options).err
    moved_directory = table.parent.rename(table.parent.with_name("moved"))
    log = run_cli(capsys, "edge", artifact.folder, moved_directory, *options).err
    assert "already answered" in log
    assert [line["id"] for line in read_verdicts(options)] == list(range(3030))


def test_replaced_or_other_input_is_refused(artifact, table, capsys, options):
    assert run_one_batch(artifact.folder, table, *options)
    other_table = save_csv(create_traffic(3000, seed=1), table.with_name("other.csv"))

    def get_error(*arguments):
        return get_cli_error(capsys, "edge", artifact.folder, *arguments, *options)

    assert f"has not finished {table}" in get_error(other_table)
    assert "reads files, not a log" in get_error(table, "--follow")
    shutil.copy(other_table, table)
    assert "has changed since --state recorded it" in get_error(table)


def test_other_build_continues_only_with_same_events(
    create_artifact, flow_build, session_build, table, tmp_path, capsys, options
):
    assert run_one_batch(create_artifact().folder, table, *options)
    log = run_cli(capsys, "edge", create_artifact().folder, table, *options).err
    assert "the last run started with build" in log
    assert [line["id"] for line in read_verdicts(options)] == list(range(3000))
    arguments = tmp_path / "scan.pcap", "--state", tmp_path / "other", *options[2:]
    write_scan_capture(arguments[0], 40_000, gap_us=1000)
    assert run_one_batch(flow_build, *arguments)
    assert "gives other events" in get_cli_error(capsys, "edge", session_build, *arguments)


def test_output_must_be_no_other_file(artifact, table, capsys, options):
    def get_error(*arguments):
        return get_cli_error(capsys, "edge", artifact.folder, table.parent, *arguments)

    assert "is a file of the input" in get_error("--output", table)
    alert_options = "--alert", "normal", "--alerts", options[-1]
    assert "must be different files" in get_error(*options, *alert_options)


def test_unusable_state_is_refused(artifact, table, capsys, options, monkeypatch):
    monkeypatch.setattr("tcc.runtime.agent.state.store.LOCK_TIMEOUT_SECONDS", 0.05)
    arguments, directory = ("edge", artifact.folder, table, *options), options[1]
    with closing(StateStore(directory)):
        assert "another agent is using" in get_cli_error(capsys, *arguments)
        modes = {stat.S_IMODE(path.stat().st_mode) for path in [directory, *directory.iterdir()]}
        assert modes == {0o700, 0o600}
    with closing(sqlite3.connect(directory / "state.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "format version 99" in get_cli_error(capsys, *arguments)
    (directory / "state.sqlite").write_bytes(b"x" * 5000)
    assert "is corrupt" in get_cli_error(capsys, *arguments)


@pytest.mark.parametrize("limit_bytes", [40_000, 300_000])  # for the state, or for the verdicts
def test_file_resumes_after_full_disk(artifact, table, capsys, options, limit_bytes):
    expected_lines = remove_times(run_edge(capsys, artifact.folder, table)[0])
    with fill_disk(limit_bytes):
        assert "cannot write" in get_cli_error(capsys, "edge", artifact.folder, table, *options)
    run_cli(capsys, "edge", artifact.folder, table, *options)
    assert read_verdicts(options) == expected_lines


def test_pipe_continues_on_full_disk_and_reuses_no_id(artifact, table, tmp_path, capsys, options):
    os.mkfifo(pipe := tmp_path / "pipe")

    def run_on_pipe(*arguments):
        with subprocess.Popen(["timeout", "60", "cp", table, pipe]):
            return run_cli(capsys, "edge", artifact.folder, pipe, *arguments).err

    with fill_disk(40_000):
        log = run_on_pipe(*options[:2], "--output", os.devnull)
    assert "cannot write the state" in log
    assert "3,000 events" in log
    run_on_pipe(*options)
    assert [line["id"] for line in read_verdicts(options)] == list(range(3000, 6000))
