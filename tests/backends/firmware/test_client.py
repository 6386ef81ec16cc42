import os
import threading
from select import select

import numpy as np
import pytest

from tcc.backends.firmware.board_emulator import BoardEmulator
from tcc.backends.firmware.client import connect
from tcc.backends.firmware.image import read_image
from tcc.runtime.board import client as client_module
from tcc.runtime.board.client import Client
from tcc.runtime.board.protocol import END, FrameKind, SerialFrame, decode_frame, encode_frame
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.session_bytes import SessionFeatures
from tcc.runtime.traffic.options import SessionOptions
from tests.backends.firmware.builds import INPUT_BYTES, INPUTS, build_tiny_firmware, make_tflite
from tests.backends.firmware.programs import F401, F746, make_custom_target
from tests.backends.models import run_tflite_micro

EXPECTED = run_tflite_micro(make_tflite(), INPUTS)


class FaultyTransport(BoardEmulator):
    """Corrupts each request with the next fault in `sent`, and each response from `received`."""

    def __init__(self, directory):
        self.image, self.sent, self.received = read_image(directory / "firmware.elf"), [], []
        super().__init__(self.image, F401)

    def write(self, data):
        super().write(self.sent.pop(0)(data) if self.sent else data)

    def read(self, timeout_seconds=0):
        data = super().read()
        return self.received.pop(0)(data) if data and self.received else data


def make_bit_flip(offset):
    return lambda data: data[:offset] + bytes([data[offset] ^ 4]) + data[offset:][1:]


def test_encode_frame_matches_known_crc():
    assert encode_frame(SerialFrame(ord("1"), ord("2"), b"3456789")) == b"\xc0123456789\x29\xb1\xc0"


def test_frame_round_trips_all_byte_values():
    frame = SerialFrame(0xC0, 0xDB, bytes(range(256)) + INPUTS[0].tobytes())
    assert encode_frame(frame).count(END) == 2
    assert decode_frame(encode_frame(frame).strip(END)) == frame


@pytest.mark.parametrize("target", [F401, F746])
def test_emulated_firmware_matches_tflite_micro(build_directories, target):
    with connect(build_directories[target], target) as client:
        responses = [client.classify(INPUTS[i % 6]) for i in range(300)]  # sequence numbers wrap
    assert np.array_equal([response.output for response in responses], np.tile(EXPECTED, (50, 1)))
    assert responses[0].cycles is None


def test_leading_noise_causes_no_retry(build_directories):
    transport, rng = FaultyTransport(build_directories[F401]), np.random.default_rng(0)
    client = Client(transport, transport.image.flash)
    for noise in [b"\xdb", b"\xc0\xdb", b"a" * 5000, *map(rng.bytes, range(0, 2000, 40))]:
        transport.received = [lambda data, noise=noise: noise + data]
        transport.sent = [*transport.received, lambda _: pytest.fail("unexpected request retry")]
        assert np.array_equal(client.classify(INPUTS[0]).output, EXPECTED[0])


@pytest.mark.parametrize("direction", ["sent", "received"])
@pytest.mark.parametrize(
    "fault", [make_bit_flip(5), make_bit_flip(-3), lambda data: data[:6], lambda _: b""]
)
def test_client_retries_corrupted_frames(build_directories, direction, fault):
    transport = FaultyTransport(build_directories[F401])
    client = Client(transport, transport.image.flash)
    setattr(transport, direction, [fault, fault])
    assert np.array_equal(client.classify(INPUTS[3]).output, EXPECTED[3])


def test_retry_does_not_rerun_addon_request(tmp_path):
    features = SessionFeatures(
        input_length=INPUT_BYTES, extractor=SessionOptions(length=INPUT_BYTES)
    )
    build_tiny_firmware(tmp_path, features=features)
    transport = FaultyTransport(tmp_path)
    client = Client(transport, transport.image.flash)
    transport.received = [make_bit_flip(-3)]  # corrupts DONE: the retry must not repeat the reply
    assert len(client.send_request(FrameKind.ADDON)) == 1
    transport.received = [make_bit_flip(4)]
    with pytest.raises(TccError, match="a reply was corrupted"):
        client.send_request(FrameKind.ADDON)


@pytest.mark.parametrize(
    ("kind", "size", "reason"),
    [
        (FrameKind.CLASSIFY, 95, "size"),
        (FrameKind.CLASSIFY, 9000, "size"),
        (9, 0, "unknown"),
        (16, 0, "unknown"),
    ],
)
def test_firmware_rejects_invalid_request_and_recovers(build_directories, kind, size, reason):
    with connect(build_directories[F401], F401) as client:
        with pytest.raises(TccError, match=f"rejected .*{reason}"):
            client.send_request(kind, bytes(size))
        assert np.array_equal(client.classify(INPUTS[0]).output, EXPECTED[0])


def test_client_rejects_mismatched_firmware(build_directories, tmp_path):
    build_tiny_firmware(tmp_path, tflite=make_tflite(seed=1))
    with pytest.raises(TccError, match="another build's firmware"):
        Client(
            FaultyTransport(build_directories[F401]), read_image(tmp_path / "firmware.elf").flash
        )


def test_client_classifies_over_serial_device(build_directories):
    master_fd, slave_fd = os.openpty()
    board, stop_event = FaultyTransport(build_directories[F401]), threading.Event()

    def serve_requests():
        while not stop_event.is_set():
            if select([master_fd], [], [], 0.05)[0]:
                board.write(os.read(master_fd, 4096))
                os.write(master_fd, board.read())

    thread = threading.Thread(target=serve_requests)
    thread.start()
    try:
        with connect(build_directories[F401], F401, os.ttyname(slave_fd)) as client:
            assert np.array_equal([client.classify(row).output for row in INPUTS], EXPECTED)
    finally:
        stop_event.set()
        thread.join()
        os.close(master_fd)
        os.close(slave_fd)


def test_connect_times_out_on_loopback_port(build_directories, monkeypatch):
    monkeypatch.setattr(client_module, "HELLO_TIMEOUT_SECONDS", 0.05)
    with (
        pytest.raises(TccError, match="did not respond"),
        connect(build_directories[F401], F401, "loop://"),
    ):
        pass


def test_connect_reports_missing_port(build_directories, tmp_path):
    port = str(tmp_path / "ttyNone")
    with (
        pytest.raises(TccError, match=r"cannot open .*ttyNone: No such file or directory$"),
        connect(build_directories[F401], F401, port),
    ):
        pass


def test_connect_rejects_build_without_firmware(tmp_path):
    with (
        pytest.raises(TccError, match="no firmware"),
        connect(tmp_path, make_custom_target("cortex-m3")),
    ):
        pass
