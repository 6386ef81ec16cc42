"""Tests `--follow` on logs that grow and rotate, while the agent runs and while it is down."""

import gzip
import os
import shutil
from pathlib import Path
from random import Random

import pytest

from tcc.runtime.agent import follow
from tcc.runtime.agent.chunks import ReaderState
from tcc.runtime.agent.input_cursor import InputCursor
from tests.cli.harness import create_traffic, get_cli_error
from tests.data import CAPTURES
from tests.runtime.agent.harness import start_agent, update_manifest
from tests.runtime.agent.state.kills import read_lines

SEED_COUNT = 4
FORMATS = {  # a header, a row and a footer
    "csv": ("uid,x,y,proto\n", "{},0.5,1,tcp\n", ""),
    "zeek": (
        "#separator \\x09\n#fields\tuid\tx\ty\tproto\n#types\tstring\tdouble\tdouble\tenum\n",
        "{}\t0.5\t1\ttcp\n",
        "#close\t2024-01-31\n",
    ),
    "json": ("", '{{"uid": "{}", "x": 0.5, "y": 1, "proto": "tcp"}}\n', ""),
}


class RotatingLog:
    """Writes numbered rows, and rotates them as logrotate does with `delaycompress`."""

    def __init__(self, path, table_format):
        self.path, self.names = path, []
        self._header, self._row, self._footer = FORMATS[table_format]
        self._unwritten_text, self._rotation_count = self._header, 0
        path.touch()

    def write_rows(self, row_count, held_bytes=0):
        """Append rows, except for their last `held_bytes`."""
        names = [f"C{len(self.names) + index}" for index in range(row_count)]
        text = self._unwritten_text + "".join(map(self._row.format, names))
        self.names += names
        end = max(len(text) - held_bytes, 0)
        with self.path.open("a") as file:
            file.write(text[:end])
        self._unwritten_text = text[end:]

    def rotate(self, method, is_compressed=False):
        self._unwritten_text += self._footer * (method == "rename")
        self.write_rows(0)
        for index in range(self._rotation_count, 0, -1):
            self._shift_file(index, is_compressed)
        self._rotation_count += 1
        if method == "rename":
            self.path.rename(f"{self.path}.1")
            self._unwritten_text = self._header
        else:
            shutil.copy(self.path, f"{self.path}.1")
        self.path.write_text("")

    def _shift_file(self, index, is_compressed):
        old_path, new_path = (self.path.with_suffix(f".log.{i}") for i in (index, index + 1))
        if not old_path.exists():
            Path(f"{old_path}.gz").rename(f"{new_path}.gz")
        elif is_compressed:
            with gzip.open(f"{new_path}.gz", "wb") as file:
                file.write(old_path.read_bytes())
            old_path.unlink()
        else:
            old_path.rename(new_path)


class Reader:
    def __init__(self, artifact, path, pattern=None):
        self.state, self.names = ReaderState(artifact.features, None), []
        self._arguments = self.state, path, pattern, InputCursor()
        self.restart()

    def restart(self):
        self._chunks = follow.LogFollower(*self._arguments).read_chunks()

    def poll(self, poll_count=8):
        for _ in range(poll_count):
            for chunk in iter(self._chunks.__next__, None):
                self.names += chunk.flows.tolist()


@pytest.fixture(autouse=True)
def _poll_without_waiting(monkeypatch):
    monkeypatch.setattr(follow, "POLL_SECONDS", 0)
    monkeypatch.setattr(follow, "SEARCH_SECONDS", 0)


@pytest.mark.parametrize("method", ["rename", "copytruncate"])
@pytest.mark.parametrize("table_format", FORMATS)
def test_each_row_is_read_once_in_order(artifact, tmp_path, table_format, method):
    for seed in range(SEED_COUNT):
        (directory := tmp_path / str(seed)).mkdir()
        rng, log = Random(seed), RotatingLog(directory / "conn.log", table_format)
        reader, is_compressed = Reader(artifact, log.path), seed % 2
        reader.poll(1)
        for _ in range(40):
            action = rng.choices(["write", "rotate", "poll", "restart"], [4, 2, 3, 1])[0]
            if action == "write":
                log.write_rows(rng.choice([0, 1, 3, 400]), rng.choice([0, 0, 1, 7]))
            elif action == "rotate":
                log.rotate(method, is_compressed)
            elif action == "poll":
                reader.poll(rng.randint(1, 4))
            else:
                reader.restart()
        log.write_rows(1)
        reader.poll(60)
        assert (reader.names, reader.state.counts.unreadable_rows) == (log.names, 0), seed


def test_files_from_before_first_run_are_not_read(artifact, tmp_path):
    log = RotatingLog(tmp_path / "conn.log", "csv")
    log.write_rows(3)
    log.rotate("rename")
    log.write_rows(2)
    os.utime(f"{log.path}.1")
    (reader := Reader(artifact, log.path)).poll()
    assert reader.names == log.names[3:]


@pytest.mark.parametrize("has_pattern", [False, True])
def test_log_archived_in_other_directory_needs_pattern(artifact, tmp_path, caplog, has_pattern):
    log = RotatingLog(tmp_path / "conn.log", "zeek")
    log.write_rows(2)
    reader = Reader(artifact, log.path, f"{tmp_path}/*/conn.*.log.gz" if has_pattern else None)
    reader.poll()
    log.write_rows(2)
    log.rotate("rename")
    rotated, archive = tmp_path / "conn.log.1", tmp_path / "2024-01-31/conn.00:00:00.log.gz"
    archive.parent.mkdir()
    archive.write_bytes(gzip.compress(rotated.read_bytes()))
    rotated.unlink()
    log.write_rows(1)
    reader.restart()
    reader.poll()
    assert reader.names == (log.names if has_pattern else ["C0", "C1", "C4"])
    assert ("--rotated" in caplog.text) != has_pattern


def test_killed_agent_resumes_after_upgrade_and_rotations(artifact, tmp_path):
    log, output = RotatingLog(tmp_path / "conn.log", "zeek"), tmp_path / "verdicts.jsonl"
    options = "--follow", "--state", tmp_path / "state", "--output", output
    output.touch()

    def wait_for_verdicts(agent):
        agent.wait_until(lambda: output.read_bytes().count(b"\n") >= len(log.names))

    log.write_rows(100)
    with start_agent(artifact.folder, log.path, *options) as agent:
        wait_for_verdicts(agent)
        update_manifest(artifact.folder, build_id="0123456789abcdef")
        agent.wait_for_log("upgraded")
        log.rotate("rename")
        log.write_rows(100)
        wait_for_verdicts(agent)
        log.write_rows(20_000, held_bytes=5)
        agent.wait_until(lambda: output.read_bytes().count(b"\n") > 200)
    for method in "copytruncate", "rename":
        log.rotate(method, is_compressed=True)
        log.write_rows(100)
    with start_agent(artifact.folder, log.path, *options) as agent:
        wait_for_verdicts(agent)
        agent.stop()
    assert read_lines(output).select("id", "flow").rows() == list(enumerate(log.names))


def test_other_inputs_are_refused(artifact, tmp_path, capsys):
    (compressed := tmp_path / "flows.csv.gz").write_bytes(gzip.compress(b"x,y\n1,2\n"))
    for path in "-", tmp_path, compressed, CAPTURES / "ssh/ssh-1.pcap", tmp_path / "no/conn.log":
        assert "--follow needs" in get_cli_error(capsys, "edge", artifact.folder, path, "--follow")
    create_traffic(10).write_parquet(path := tmp_path / "flows.parquet")
    assert "while they grow" in get_cli_error(capsys, "edge", artifact.folder, path, "--follow")
