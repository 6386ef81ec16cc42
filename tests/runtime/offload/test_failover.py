"""Tests failover between two brokers, which are two virtual hosts behind separate relays."""

import pytest

from tests.rabbitmq import PERMISSIONS, USER, wait_until
from tests.relay import Relay
from tests.runtime.offload.harness import BlockingModel, Device, run_worker

LONG_DEADLINE_SECONDS = 600


@pytest.fixture(scope="module")
def standby_url(broker):
    """A virtual host, which shares no queue or exchange with the default one."""
    broker.run_rabbitmqctl("add_vhost", "standby")
    broker.run_rabbitmqctl("set_permissions", "-p", "standby", USER, *[PERMISSIONS] * 3)
    return f"{broker.url}/standby"


@pytest.mark.parametrize("fault", ["closed", "stalled"])
def test_pending_events_move_to_standby_broker(artifact, broker, standby_url, caplog, fault):
    model = BlockingModel()
    with Relay(broker.port) as relay:
        primary_url = f"{broker.format_url(relay.port)}?heartbeat=600"
        urls = f"{primary_url},{standby_url}"
        with (
            run_worker(artifact, primary_url, wrap=model),
            Device(artifact, urls, deadline_seconds=LONG_DEADLINE_SECONDS) as device,
        ):
            wait_until(lambda: device.transport.has_workers)
            device.submit_events(5000)
            assert model.entered.wait(60)
            with run_worker(artifact, standby_url) as standby_worker:
                relay.pause_forwarding() if fault == "stalled" else relay.__exit__()
                model.released.set()
                device.assert_verdicts()
    assert standby_worker.counters.events == device.counters.remote_verdicts
    assert f"failing over from the broker at 127.0.0.1:{relay.port}" in caplog.text


def test_one_worker_serves_devices_on_either_broker(artifact, broker, standby_url):
    with run_worker(artifact, f"{broker.url},{standby_url}"):
        for url in broker.url, standby_url:
            with Device(artifact, url, deadline_seconds=LONG_DEADLINE_SECONDS) as device:
                device.submit_events()
                device.assert_verdicts()


def test_device_skips_broker_without_workers(artifact, broker, standby_url):
    urls = f"{broker.url},{standby_url}"
    with (
        Device(artifact, urls, deadline_seconds=LONG_DEADLINE_SECONDS) as device,
        run_worker(artifact, standby_url),
    ):
        device.submit_events()
        device.assert_verdicts()
