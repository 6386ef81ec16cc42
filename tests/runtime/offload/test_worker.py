"""Tests workers on a real broker, without injected faults."""

import signal
import subprocess
from contextlib import ExitStack
from hashlib import sha256
from urllib.request import urlopen

import numpy as np
import pika
import pytest
from attrs import evolve

from tcc.runtime.inference.exit_rule import UNREACHABLE_THRESHOLD
from tcc.runtime.offload.queues import DEAD_LETTER_QUEUE, EXCHANGE, get_request_key
from tcc.runtime.offload.wire import MessageCodec, Request
from tests.cli.harness import get_cli_error
from tests.rabbitmq import PASSWORD, find_free_port, wait_until
from tests.runtime.offload.harness import (
    BlockingModel,
    Device,
    run_command,
    run_worker,
    run_worker_process,
)

LAST_EXIT_THRESHOLDS = (
    (UNREACHABLE_THRESHOLD, UNREACHABLE_THRESHOLD),
    (UNREACHABLE_THRESHOLD, UNREACHABLE_THRESHOLD),
    (0, 0),
)


def test_one_worker_runs_all_remote_tiers(artifact, broker):
    with run_worker(artifact, broker.url) as worker, Device(artifact, broker.url) as device:
        submission = device.submit_events(20_000)
        device.assert_verdicts()
    assert set(submission.actual.tier) == {1, 2}
    assert (worker.counters.events, worker.counters.forwarded_events) == (
        len(submission.delivery_counts),
        0,
    )
    assert broker.get_queue_counts(get_request_key(artifact.manifest, 1)) == (0, 0)


def test_edge_worker_forwards_unaccepted_events(artifact, broker):
    with (
        run_worker(artifact, broker.url, "edge") as edge,
        run_worker(artifact, broker.url, "cloud") as cloud,
        Device(artifact, broker.url, batch_events=50) as device,
    ):
        submission, cloud_submission = (
            device.submit_events(5000),
            device.submit_events(500, LAST_EXIT_THRESHOLDS),
        )
        device.assert_verdicts()
    assert set(cloud_submission.actual.tier) == {2}
    assert (
        edge.counters.forwarded_events
        == cloud.counters.events
        == (submission.actual.tier == 2).sum() + 500
    )


def test_edge_worker_replies_without_cloud_worker(artifact, broker):
    with (
        run_worker(artifact, broker.url, "edge"),
        Device(artifact, broker.url, deadline_seconds=3) as device,
    ):
        submission = device.submit_events()
        device.assert_verdicts(has_fallbacks=True)
    assert (submission.has_fallback == (submission.expected.tier == 2)).all()


def test_workers_share_one_queue(artifact, broker):
    with (
        run_worker(artifact, broker.url) as first_worker,
        run_worker(artifact, broker.url) as second_worker,
        Device(artifact, broker.url, batch_events=100) as device,
    ):
        device.submit_events(5000)
        device.assert_verdicts()
    assert (
        0
        < first_worker.counters.events
        == device.counters.remote_verdicts - second_worker.counters.events
    )
    assert second_worker.counters.events


def test_worker_batches_requests_with_equal_thresholds(artifact, broker):
    model = BlockingModel()
    with run_worker(artifact, broker.url, wrap=model) as worker, ExitStack() as stack:
        first_device, *other_devices = (
            stack.enter_context(Device(artifact, broker.url)) for _ in range(6)
        )
        first_device.submit_events()
        model.entered.wait()
        for device, thresholds in zip(
            other_devices, [None] * 3 + [LAST_EXIT_THRESHOLDS] * 2, strict=True
        ):
            device.submit_events(thresholds=thresholds)
        wait_until(lambda: worker.unacked_count == 6)
        model.released.set()
        for device in first_device, *other_devices:
            device.assert_verdicts()
    assert (worker.counters.requests, worker.counters.batches) == (6, 3)


def test_two_builds_share_one_broker(create_artifact, broker):
    old_artifact, new_artifact = create_artifact(), create_artifact()
    with (
        run_worker(old_artifact, broker.url) as old_worker,
        run_worker(new_artifact, broker.url) as new_worker,
        Device(old_artifact, broker.url) as old_device,
        Device(new_artifact, broker.url) as new_device,
    ):
        old_device.submit_events(1000), new_device.submit_events(3000)
        old_device.assert_verdicts(), new_device.assert_verdicts()
    assert old_worker.counters.events == old_device.counters.remote_verdicts
    assert new_worker.counters.events == new_device.counters.remote_verdicts


def test_invalid_messages_go_to_dead_letter_queue(artifact, broker):
    class FailingModel(BlockingModel):
        def run(self, inputs, thresholds):
            if (inputs == 77).all(axis=1).any():
                raise RuntimeError("invalid input value 77")
            return self.model.run(inputs, thresholds)

    manifest, reply_properties = artifact.manifest, pika.BasicProperties(reply_to="tcc.nobody")
    tensor = np.full((1, manifest.tiers[0].sends.values), 77, np.int8)
    request = Request(1, 1, manifest.get_threshold_array(), np.arange(1), tensor)
    valid_body, other_build_body = (
        MessageCodec(candidate).encode_request(request)
        for candidate in (manifest, evolve(manifest, build_id="old"))
    )
    old_hash, build_hash = (
        sha256(build_id.encode()).hexdigest()[:16] for build_id in ("old", manifest.build_id)
    )
    build_reason = f"the message is for another build: build hash {old_hash}, expected {build_hash}"
    magic_reason = (
        "it is not a tcc message: expected at least 32 bytes starting with b'TCCO', "
        r"got 7,000 bytes starting with b'\x80\x04he'"
    )
    invalid_messages = {
        magic_reason: (b"\x80\x04hello" * 1000, reply_properties),
        "its CRC-32 does not match": (valid_body[:-1], reply_properties),
        build_reason: (other_build_body, reply_properties),
        "it has no reply_to property": (valid_body, None),
        "the model failed on it: invalid input value 77": (valid_body, reply_properties),
    }
    with (
        run_worker(artifact, broker.url, wrap=FailingModel()),
        Device(artifact, broker.url) as device,
    ):
        with broker.open_channel() as channel:
            channel.queue_purge(DEAD_LETTER_QUEUE)
            for body, properties in invalid_messages.values():
                channel.basic_publish(EXCHANGE, get_request_key(manifest, 1), body, properties)
        device.submit_events()
        device.assert_verdicts()
        wait_until(lambda: broker.get_queue_counts(DEAD_LETTER_QUEUE)[0] == len(invalid_messages))
    with broker.open_channel() as channel:
        dead_letters = [
            channel.basic_get(DEAD_LETTER_QUEUE, auto_ack=True) for _ in invalid_messages
        ]
    assert {properties.headers["reason"]: body for _, properties, body in dead_letters} == {
        reason: body for reason, (body, _) in invalid_messages.items()
    }
    assert broker.get_queue_counts(get_request_key(manifest, 1)) == (0, 0)


def test_shutdown_drains_unacknowledged_requests(artifact, broker):
    model = BlockingModel()
    with Device(artifact, broker.url, batch_events=100) as device:
        with run_worker(artifact, broker.url, wrap=model) as worker:
            device.submit_events(1000, LAST_EXIT_THRESHOLDS)
            wait_until(lambda: worker.unacked_count == 10)
            worker.stop()
            model.released.set()
        device.assert_verdicts()
    assert broker.get_queue_counts(get_request_key(artifact.manifest, 1)) == (0, 0)


def test_command_serves_metrics_and_exits_on_sigterm(artifact, broker):
    port = find_free_port()
    with run_worker_process(artifact, broker, "--metrics", port) as process:
        with Device(artifact, broker.url) as device:
            device.submit_events(1000, LAST_EXIT_THRESHOLDS)
            device.assert_verdicts()
        with urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            metrics = page.read().decode()
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    assert f'tcc_worker_events_total{{build="{artifact.manifest.build_id}"}} 1000.0' in metrics


def test_command_reads_broker_and_password_from_environment(artifact, broker, monkeypatch):
    monkeypatch.setenv("TCC_BROKER", broker.format_url(broker.port, login="sensor"))
    monkeypatch.setenv("TCC_BROKER_PASSWORD", PASSWORD)
    with run_command("cloud", artifact.folder, stderr=subprocess.PIPE) as process:
        with Device(artifact, broker.url) as device:
            device.submit_events()
            device.assert_verdicts()
        process.terminate()
        log = process.stderr.read()
    assert f"connected to the broker at 127.0.0.1:{broker.port}" in log
    assert PASSWORD not in log


@pytest.mark.parametrize(
    ("login", "path", "hint"),
    [("sensor:wrong-secret", "", "refused the user"), (f"sensor:{PASSWORD}", "/x", "virtual host")],
)
def test_worker_exits_on_access_refusal(artifact, broker, capsys, login, path, hint):
    message = get_cli_error(
        capsys, "cloud", artifact.folder, "--broker", broker.format_url(broker.port, login) + path
    )
    assert hint in message
    assert "secret" not in message


def test_rabbitmq_4_denies_transient_shared_queues(broker):
    with broker.open_channel() as channel:
        version = channel.connection._impl.server_properties["version"]
        try:
            channel.queue_declare("tcc.transient", auto_delete=True)
        except pika.exceptions.AMQPError as error:
            is_denied = "transient_nonexcl_queues" in str(error)
        else:
            is_denied = False
    assert is_denied == (tuple(map(int, version.split(".")[:2])) >= (3, 13))
