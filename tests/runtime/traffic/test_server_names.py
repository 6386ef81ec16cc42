import gzip
import subprocess

import numpy as np
import pytest

from tcc.runtime.traffic.quic import INITIAL_PACKET
from tcc.runtime.traffic.server_name_mask import mask_server_names
from tcc.runtime.traffic.server_names import find_server_name, read_server_names
from tests.runtime.traffic.hellos import build_client_hello
from tests.runtime.traffic.wire import Connection, build_pcap, needs_tshark


def read_tshark_names(path):
    fields = "tcp.srcport", "udp.srcport", "tls.handshake.extensions_server_name", "http.host"
    command = ["tshark", "-r", path, "-d", "tcp.port==80,tls", "-T", "fields"]
    command += ["-Y", " or ".join(fields[2:]), *(f"-e{field}" for field in fields)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return {(int(line.split()[0]), line.split()[1].lower()) for line in lines}


def read_names(path):
    events, names = read_server_names([path], decapsulate=True)
    pairs = zip(events["source_port"].tolist(), names, strict=True)
    return events, {(port, name) for port, name in pairs if name}


@needs_tshark
def test_names_in_split_segments_and_records_match_tshark(tmp_path):
    frames = []
    for port, record_bytes in enumerate((16384, 700, 1330), 40000):
        hello = build_client_hello(
            f"Host{port}.example", key_share=b"k" * 1216, record_bytes=record_bytes
        )
        connection = Connection(port)
        frames += [*connection.open(), connection.send(hello[:1325]), connection.send(hello[1325:])]
    (path := tmp_path / "a.pcap").write_bytes(build_pcap(frames))
    assert read_names(path)[1] == read_tshark_names(path)
    assert len(read_names(path)[1]) == 3


@needs_tshark
def test_quic_and_tls_names_match_tshark(shared, tmp_path):
    paths = sorted(shared.glob("data/mobile-apps/test/*/*.gz"))
    captures = [gzip.decompress(path.read_bytes()) for path in paths]
    (path := tmp_path / "a.pcap").write_bytes(
        max(captures, key=lambda data: len(INITIAL_PACKET.findall(data)))
    )
    events, names = read_names(path)
    assert set(events["protocol"]) == {6, 17}
    assert names == read_tshark_names(path)


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (b"GET / HTTP/1.1\r\nAccept: */*\r\nhOST:  Example.COM.:8080\r\n\r\n", "example.com"),
        (b"PROPFIND / HTTP/1.1\nHost: [2001:db8::1]:80\n\n", "2001:db8::1"),
        (b"GET / HTTP/1.1\r\nHost: exam", ""),
        (b"POST / HTTP/1.0\r\n\r\nHost: body.example\r\n", ""),
        (b"220 ready\r\nSTARTTLS\r\n220 go\r\n" + build_client_hello("mx.example"), "mx.example"),
        (build_client_hello(None), ""),
        (b"SSH-2.0-OpenSSH\r\n", None),
    ],
)
def test_find_server_name(payload, expected):
    assert find_server_name(payload, is_datagram=False) == expected


def test_truncated_or_masked_hello_gives_no_partial_name():
    hello = build_client_hello("www.example.com")
    names = {find_server_name(hello[:size], is_datagram=False) for size in range(len(hello))}
    assert names == {None, "", "www.example.com"}
    mask_server_names(rows := np.frombuffer(hello, np.uint8)[None].copy())
    assert find_server_name(rows.tobytes(), is_datagram=False) == ""


def test_corrupt_quic_initial_has_no_name():
    rng = np.random.default_rng(0)
    for size in range(80):
        payload = b"\xc3\0\0\0\1" + rng.integers(24, size=size, dtype=np.uint8).tobytes()
        assert find_server_name(payload, is_datagram=True) == ""
