"""Measures the edge agent's start-up time, throughput and memory on tables."""

import gzip
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.rabbitmq import Broker
from tests.results.formatting import format_duration, format_memory
from tests.results.runs import WORK_DIRECTORY, run_build
from tests.results.sources import list_mawiflow_months
from tests.runtime.agent.test_light import PEAK_RSS_SCRIPT

COPY_COUNT, START_COUNT = 10, 5


def measure_agent():
    months, rows = list_mawiflow_months(), [["Input", "First verdict", "Rate", "Peak memory"]]
    run_build("agent-table", "flow-cascade", "--data", months[0])
    table_build = WORK_DIRECTORY / "agent-table"
    subprocess.run(_build_command(table_build, "install"), check=True)

    with TemporaryDirectory() as temporary_directory:
        flow_count = _write_table(table := Path(temporary_directory, "flows.csv"), months)

        def measure_table_input(title, *arguments, stdin_path=None):
            startup_seconds = _time_first_verdict(table_build, *arguments, stdin_path=stdin_path)
            seconds, peak_bytes = _measure_full_run(table_build, *arguments, stdin_path=stdin_path)
            rate = f"{round(flow_count / seconds, -3):,.0f} events/s"
            rows.append([title, format_duration(startup_seconds), rate, format_memory(peak_bytes)])

        measure_table_input("A table", table)
        measure_table_input("The same, piped", "-", stdin_path=table)
        with _run_worker(table_build, Path(temporary_directory)) as url:
            measure_table_input("The same file, with a broker and a worker", table, "--broker", url)
    return rows


def _write_table(path, months):
    files = [gzip.decompress(month.read_bytes()).partition(b"\n") for month in months]
    body = b"".join(rows for *_, rows in files)
    path.write_bytes(files[0][0] + b"\n" + body * COPY_COUNT)
    return body.count(b"\n") * COPY_COUNT


def _build_command(build_directory, name, *arguments):
    return ["sh", build_directory / "run.sh", name, *arguments]


@contextmanager
def _run_worker(build_directory, temporary_directory):
    with Broker(temporary_directory) as broker:
        command = _build_command(build_directory, "cloud", "--broker", broker.url)
        with subprocess.Popen(command, stderr=subprocess.PIPE) as worker:
            try:
                worker.stderr.readline()
                yield broker.url
            finally:
                worker.kill()


@contextmanager
def _run_with_piped_input(command, stdin_path):
    """Start `command` with the content of `stdin_path` piped to its standard input."""
    with (
        subprocess.Popen(["cat", stdin_path or os.devnull], stdout=subprocess.PIPE) as cat,
        subprocess.Popen(command, stdin=cat.stdout, stdout=subprocess.PIPE) as process,
    ):
        yield process


def _time_first_verdict(build_directory, *arguments, stdin_path):
    def time_run():
        start = time.perf_counter()
        with _run_with_piped_input(
            _build_command(build_directory, "edge", *arguments), stdin_path
        ) as process:
            assert process.stdout.readline()
            seconds = time.perf_counter() - start
            process.kill()
        return seconds

    return median(time_run() for _ in range(START_COUNT))


def _measure_full_run(build_directory, *arguments, stdin_path):
    """Return the wall time in seconds and the peak RSS of an agent that reads all of its input."""
    command = [
        sys.executable,
        "-c",
        PEAK_RSS_SCRIPT,
        *_build_command(build_directory, "edge", *arguments),
    ]
    start = time.perf_counter()
    with _run_with_piped_input(command, stdin_path) as process:
        output = process.stdout.read()
    seconds = time.perf_counter() - start
    assert process.returncode == 0
    assert b'"fallback":true' not in output
    return seconds, int(output[-40:].split()[-1])
