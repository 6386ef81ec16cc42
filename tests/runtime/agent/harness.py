"""Runs `tcc edge` in process or as a subprocess, and compares it with `tcc classify`."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from threading import Thread

import pytest

from tests.cli.harness import read_manifest, run_classify, run_cli
from tests.rabbitmq import wait_until


def run_edge(capsys, *arguments):
    """Return the verdict lines, sorted by id, and the log."""
    output = run_cli(capsys, "edge", *arguments)
    return sort_by_id(map(json.loads, output.out.splitlines())), output.err


def sort_by_id(lines):
    return sorted(lines, key=lambda line: line["id"])


def assert_matches_classify(capsys, lines, *arguments, ignored_fields=()):
    expected_lines = run_classify(capsys, *arguments)
    assert len(lines) == len(expected_lines) > 0
    for line, expected_line in zip(sort_by_id(lines), expected_lines, strict=True):
        expected_line["confidence"] = pytest.approx(expected_line["confidence"], abs=1e-5)
        assert {
            **line,
            **{key: value for key, value in expected_line.items() if key not in ignored_fields},
        } == line


def copy_with_threshold(build, directory, threshold):
    """Return a copy of `build` in which every exit has `threshold`."""
    copy_directory = shutil.copytree(build, directory / "retuned")
    update_manifest(
        copy_directory,
        thresholds=[[threshold] * len(row) for row in read_manifest(copy_directory)["thresholds"]],
    )
    return copy_directory


def update_manifest(build, **changes):
    (build / "manifest.tmp").write_text(json.dumps(read_manifest(build) | changes))
    (build / "manifest.tmp").replace(build / "manifest.json")


class AgentProcess:
    def __init__(self, process):
        self.process, self.lines, self._log = process, [], []
        self._readers = [
            Thread(target=lambda: [self.lines.append(json.loads(line)) for line in process.stdout]),
            Thread(target=lambda: [self._log.append(line.decode()) for line in process.stderr]),
        ]
        for reader in self._readers:
            reader.start()

    @property
    def log(self):
        return "".join(self._log)

    def write_stdin(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert condition(), self.log

    def wait_for_lines(self, count):
        self.wait_until(lambda: len(self.lines) >= count)

    def wait_for_log(self, text):
        self.wait_until(lambda: text in self.log)

    def wait_for_exit(self, status=0):
        assert self.process.wait(120) == status, self.log
        for reader in self._readers:
            reader.join()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        self.wait_for_exit()


@contextmanager
def start_agent(*arguments, command_prefix=()):
    command = [*command_prefix, sys.executable, "-m", "tcc", "edge", *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        agent = AgentProcess(process)
        try:
            yield agent
        finally:
            process.kill()
            agent.wait_for_exit(process.wait())
