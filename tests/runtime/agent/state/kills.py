"""Kills an agent at random until it finishes, and checks what it wrote against a reference run."""

import subprocess
import sys
import time
from contextlib import contextmanager
from threading import Event, Thread

import polars as pl
from polars.testing import assert_frame_equal

from tests.rabbitmq import wait_until

TCC = sys.executable, "-m", "tcc"


def list_output_options(directory, alert_class):
    """Return the options that put the alerts and the rejected events in `directory`."""
    directory.mkdir(exist_ok=True)
    alerts, rejected = directory / "alerts.jsonl", directory / "rejected"
    return ["--alert", alert_class, "--alerts", alerts, "--rejected", rejected]


def run_with_kills(arguments, directory, rng, max_seconds, max_kill_count):
    """Run `tcc edge >> verdicts.jsonl` until it exits with 0, and return the number of kills.

    Each SIGKILL comes up to `max_seconds` after the run's first output, or sometimes its start.
    """
    output, log_path = directory / "verdicts.jsonl", directory / "log"
    command = [*TCC, "edge", *map(str, arguments), "--state", directory / "state"]
    for kill_count in range(max_kill_count + 1):
        with output.open("ab") as stdout, log_path.open("ab") as stderr:
            size = output.stat().st_size
            agent = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        try:
            if kill_count == max_kill_count:
                agent.wait(120)
            elif rng.random() < 0.9:
                wait_until(lambda: output.stat().st_size > size or agent.poll() is not None)  # noqa: B023
            time.sleep(rng.uniform(0, max_seconds))
        finally:
            agent.kill()
        if agent.wait() != -9:
            break
    assert agent.returncode == 0, log_path.read_text()
    return kill_count


@contextmanager
def run_unreliable_workers(build, url, rng, max_seconds, worker_count=2):
    """Run workers, and keep replacing the oldest with SIGKILL. Yield the list of killed ones."""
    command, is_finished = [*TCC, "cloud", build, "--broker", url, "--threads", "1"], Event()
    workers, killed_workers = [], []

    def replace_workers():
        while not is_finished.is_set():
            workers.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            if len(workers) == worker_count and not is_finished.wait(rng.uniform(1, max_seconds)):
                workers[0].kill()
                workers[0].wait()
                killed_workers.append(workers.pop(0))

    thread = Thread(target=replace_workers)
    thread.start()
    try:
        yield killed_workers
    finally:
        is_finished.set()
        thread.join()
        for worker in workers:
            worker.kill()
            worker.wait()


def read_lines(path):
    """Return the lines sorted by id, without the fields that depend on when they were written."""
    return pl.read_ndjson(path).drop("time", "latency").sort("id")


def read_rejected_rows(directory):
    rows = pl.read_csv(directory / "rejected/*.csv", infer_schema=False)
    return rows.sort(rows.columns)


def assert_same_outputs(directory, reference_directory):
    """Assert that each verdict, alert and rejected event of the reference is there exactly once."""
    for name in "verdicts.jsonl", "alerts.jsonl":
        lines, expected_lines = read_lines(directory / name), read_lines(reference_directory / name)
        assert_frame_equal(lines, expected_lines, abs_tol=1e-5)
    assert_frame_equal(read_rejected_rows(directory), read_rejected_rows(reference_directory))
    assert not list(directory.glob("rejected/.*"))
