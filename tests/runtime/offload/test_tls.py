import pytest

from tests.cli.harness import get_cli_error
from tests.rabbitmq import PASSWORD, USER, create_certificate, wait_until
from tests.runtime.offload.harness import Device, run_worker


def format_tls_url(broker, query, host="localhost"):
    return f"amqps://{USER}:{PASSWORD}@{host}:{broker.tls_port}?{query}"


def test_tls_works_with_private_certificate_authority(artifact, broker):
    url = format_tls_url(broker, f"cacertfile={broker.authority}")
    certificate = create_certificate(broker.directory, "client", issuer="authority")
    mutual_tls_url = f"{url}&certfile={certificate}&keyfile={certificate.with_suffix('.key')}"
    with run_worker(artifact, url), Device(artifact, mutual_tls_url) as device:
        device.submit_events(20_000)
        device.assert_verdicts()


@pytest.mark.parametrize("fault", ["the system's authorities", "another authority", "another name"])
def test_untrusted_certificate_is_rejected(artifact, broker, capsys, tmp_path, fault):
    url = {
        "the system's authorities": format_tls_url(broker, ""),
        "another authority": format_tls_url(
            broker, f"cacertfile={create_certificate(tmp_path, 'other')}"
        ),
        "another name": format_tls_url(broker, f"cacertfile={broker.authority}", "127.0.0.1"),
    }[fault]
    message = get_cli_error(capsys, "cloud", artifact.folder, "--broker", url)
    assert "its certificate is not trusted" in message
    assert PASSWORD not in message


def test_device_sends_nothing_to_untrusted_broker(artifact, broker):
    with (
        run_worker(artifact, broker.url) as worker,
        Device(artifact, format_tls_url(broker, ""), blocking=False, deadline_seconds=1) as device,
    ):
        device.submit_events()
        device.assert_verdicts(has_fallbacks=True)
    assert worker.counters.events == device.counters.messages == 0


def test_scheme_mismatch_is_reported(artifact, broker, caplog):
    with Device(artifact, broker.format_url(broker.tls_port)):
        wait_until(lambda: "needs amqps://" in caplog.text)
    with Device(artifact, broker.url.replace("amqp", "amqps")):
        wait_until(lambda: "does not accept TLS" in caplog.text)


@pytest.mark.parametrize(("name", "hint"), [("absent.pem", "No such file"), ("plugins", "PEM")])
def test_unreadable_ca_file_is_reported(artifact, broker, capsys, name, hint):
    url = format_tls_url(broker, f"cacertfile={broker.directory / name}")
    message = get_cli_error(capsys, "cloud", artifact.folder, "--broker", url)
    assert name in message
    assert hint in message
