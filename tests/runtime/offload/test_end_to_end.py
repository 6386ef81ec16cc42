"""Runs `tcc edge` and `tcc cloud` as processes, and compares them with `tcc classify`."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import polars as pl
import psutil
from polars.testing import assert_frame_equal

from tcc.cli import main
from tcc.runtime.artifact.manifest import load_artifact
from tcc.runtime.offload.queues import EXCHANGE, get_request_key
from tests.cli.harness import create_traffic, run_cli
from tests.data import save_csv
from tests.rabbitmq import PASSWORD, wait_until
from tests.relay import Relay
from tests.runtime.offload.harness import run_command, run_worker_process

FIELDS = ["id", "class", "confidence", "tier", "rejected", "exit"]
MILLION = 1_000_000


def assert_matches_classify(capsys, lines, *arguments):
    expected = pl.read_ndjson(run_cli(capsys, "classify", *arguments, "--json").out.encode())
    actual = pl.read_ndjson(lines.encode()).sort("id")
    assert not actual["fallback"].any()
    assert_frame_equal(actual[FIELDS], expected[FIELDS], abs_tol=1e-6)
    return actual


def test_mawiflow_verdicts_match_classify(shared, broker, capsys, tmp_path):
    data_directory, build = shared / "data/mawiflow", tmp_path / "out"
    training_path = min(data_directory.glob("2016_*"))
    assert main(["build", "flow-cascade", "--data", str(training_path), "--out", str(build)]) == 0
    with run_worker_process(load_artifact(build), broker):
        for mode, tiers in ("cascade", {"device", "cloud"}), ("offload", {"cloud"}):
            arguments = build, data_directory, "--mode", mode
            lines = run_cli(capsys, "edge", *arguments, "--broker", broker.url).out
            actual = assert_matches_classify(capsys, lines, *arguments)
            assert (actual.height, set(actual["tier"])) == (60_000, tiers)


def test_faults_lose_no_event_and_memory_stays_constant(artifact, broker, capsys, tmp_path):
    # The worker is suspended before each fault, so that requests are always in flight.
    table, key = (
        save_csv(create_traffic(MILLION), tmp_path / "flows.csv"),
        get_request_key(artifact.manifest, 1),
    )
    with ExitStack() as stack:
        reader = stack.enter_context(ThreadPoolExecutor(1))
        relay = stack.enter_context(Relay(broker.port))
        worker = stack.enter_context(run_worker_process(artifact, broker))
        options = "--broker", broker.format_url(relay.port), "--batch", 200, "--deadline", 120
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        edge = stack.enter_context(run_command("edge", artifact.folder, table, *options, **pipes))

        def replace_worker(signal_number):
            nonlocal worker
            worker.send_signal(signal_number)
            worker.send_signal(signal.SIGCONT)
            worker.wait()
            worker = stack.enter_context(run_worker_process(artifact, broker))

        def crash_broker():
            broker.kill()
            broker.start()

        def stall_connection():
            relay.pause_forwarding()
            worker.send_signal(signal.SIGCONT)
            wait_until(lambda: broker.get_queue_counts(key)[0] == 0)  # the relay holds the replies
            relay.drop_connections()

        def raise_alarm():
            with broker.trigger_disk_alarm():
                worker.send_signal(signal.SIGCONT)

        def send_invalid_message():
            with broker.open_channel() as channel:
                channel.basic_publish(EXCHANGE, key, b"invalid")

        faults = [
            lambda: replace_worker(signal.SIGKILL),
            lambda: replace_worker(signal.SIGTERM),
            send_invalid_message,
            stall_connection,
            crash_broker,
            raise_alarm,
            relay.drop_connections,
        ]
        lines, rss_samples = list(islice(edge.stdout, MILLION // 10)), []
        for fault in faults:
            worker.send_signal(signal.SIGSTOP)
            read_future = reader.submit(list, islice(edge.stdout, MILLION // 10))
            wait_until(lambda: broker.get_queue_counts(key)[0])
            fault()
            worker.send_signal(signal.SIGCONT)
            lines += read_future.result()
            rss_samples.append(
                [psutil.Process(process.pid).memory_info().rss for process in (edge, worker)]
            )
        lines += edge.stdout
        log = edge.stderr.read()
        assert edge.wait() == 0, log
    actual = assert_matches_classify(capsys, "".join(lines), artifact.folder, table)
    assert actual.height == MILLION
    assert log.count("connected to the broker") >= 4
    assert PASSWORD not in log
    for sizes in zip(*rss_samples, strict=True):
        assert max(sizes[-2:]) - max(sizes[:2]) < 20e6, sizes
