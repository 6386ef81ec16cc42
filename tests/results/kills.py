"""Classifies a million events while the agent, its workers and the broker are killed at random."""

import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from threading import Event, Thread

import polars as pl

from tcc.runtime.inference.exit_rule import MAX_SCORE
from tests.cli.harness import create_traffic
from tests.cli.test_cascade import SPEC as TABLE_SPEC
from tests.data import CAPTURES, save_csv
from tests.rabbitmq import Broker
from tests.results.runs import WORK_DIRECTORY, run_build
from tests.runtime.agent.harness import copy_with_threshold
from tests.runtime.agent.state.kills import (
    TCC,
    assert_same_outputs,
    list_output_options,
    run_unreliable_workers,
    run_with_kills,
)
from tests.runtime.traffic.synthetic import write_scan_capture

EVENT_COUNT, MAX_AGENT_KILLS = 1_000_000, 10
CAPTURE_OFFLOAD_RATE = 0.04
CAPTURE_SPEC = """
data { source = flows("captures", window = 2 s) }
model m { dense(8), exit early { dense(classes) }, on cloud { dense(16), relu, dense(classes) } }
train { epochs = 3 }
cloud { target = server }
thresholds { using = nsga2(10, generations = 2) }
"""


def measure_kills(seed=0):
    """Return a row for each input. Raise unless its outputs equal an uninterrupted run's."""
    rows = [["Input", "Events", "Offloaded", "Alerts", "Agent kills", "Worker kills"]]
    rows[0] += ["Broker kills", "Lost", "Repeated"]
    with TemporaryDirectory() as name:
        (directory := Path(name, "broker")).mkdir()
        with Broker(directory) as broker:
            for title, prepare_input in (
                ("A table", _prepare_table),
                ("A capture", _prepare_capture),
            ):
                (directory := Path(name, title)).mkdir()
                counts = _run_input(*prepare_input(directory), broker, Random(seed))
                rows.append([title, *(f"{count:,}" for count in counts)])
    return rows


def _prepare_table(directory):
    data = save_csv(create_traffic(), WORK_DIRECTORY / "kills.csv")
    build = _build_spec("kills-table", TABLE_SPEC.replace("pick =", "track = true, pick ="), data)
    rows = create_traffic(EVENT_COUNT, seed=1).drop("label").with_row_index("flow")
    return build, save_csv(rows, directory / "flows.csv")


def _prepare_capture(directory):
    write_scan_capture(path := directory / "scan.pcap", EVENT_COUNT, max_payload_bytes=300)
    build = _build_spec("kills-capture", CAPTURE_SPEC, CAPTURES)
    # The build has seen no scan, so its own thresholds could offload everything or nothing.
    lines = _read_first_lines(copy_with_threshold(build, directory / "accepting", 0), path)
    threshold = int(lines["confidence"].quantile(CAPTURE_OFFLOAD_RATE) * MAX_SCORE)
    return copy_with_threshold(build, directory, threshold), path


def _build_spec(name, text, data):
    (spec := WORK_DIRECTORY / f"{name}.tcspec").write_text(text, encoding="utf-8")
    run_build(name, spec, "--data", data)
    return WORK_DIRECTORY / name


def _run_input(build, data, broker, rng):
    reference, directory = data.with_name("reference"), data.with_name("killed")
    alert_class = _read_first_lines(build, data).filter(~pl.col("rejected"))["class"].mode()[0]
    options = *list_output_options(reference, alert_class), "--output", reference / "verdicts.jsonl"
    subprocess.run([*TCC, "edge", build, data, *options], check=True)
    arguments = build, data, "--broker", broker.url, *list_output_options(directory, alert_class)
    with (
        run_unreliable_workers(build, broker.url, Random(rng.random()), 5) as killed_workers,
        _kill_broker(broker, directory / "verdicts.jsonl", reference, rng) as broker_kills,
    ):
        agent_kill_count = run_with_kills(arguments, directory, rng, 0.15, MAX_AGENT_KILLS)
    assert_same_outputs(directory, reference)
    lines = pl.read_ndjson(directory / "verdicts.jsonl", schema={"id": pl.Int64, "tier": pl.String})
    event_counts = len(lines), (lines["tier"] != "device").sum()
    alert_count = (directory / "alerts.jsonl").read_bytes().count(b"\n")
    kill_counts = agent_kill_count, len(killed_workers), len(broker_kills)
    unique_count = lines["id"].n_unique()
    errors = EVENT_COUNT - unique_count, len(lines) - unique_count
    return *event_counts, alert_count, *kill_counts, *errors


def _read_first_lines(build, data):
    with subprocess.Popen([*TCC, "edge", build, data], stdout=subprocess.PIPE) as agent:
        lines = pl.read_ndjson(b"".join(agent.stdout.readlines(1 << 20)))
        agent.kill()
    return lines


@contextmanager
def _kill_broker(broker, output, reference, rng):
    """Kill and restart `broker` once `output` has a random fraction of its final size."""
    size_bytes = rng.uniform(0.1, 0.6) * (reference / output.name).stat().st_size
    kill_times, is_finished = [], Event()

    def restart_broker():
        while not is_finished.wait(0.01):
            if output.exists() and output.stat().st_size > size_bytes:
                broker.kill()
                kill_times.append(time.monotonic())
                broker.start()
                return

    thread = Thread(target=restart_broker)
    thread.start()
    try:
        yield kill_times
    finally:
        is_finished.set()
        thread.join()


if __name__ == "__main__":
    print(*measure_kills(), sep="\n")
