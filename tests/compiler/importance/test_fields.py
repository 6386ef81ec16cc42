import subprocess
from itertools import chain
from xml.etree import ElementTree

import numpy as np
import pytest

from tcc.compiler.importance.fields import HEADERS, locate_fields
from tcc.runtime.traffic.options import SessionOptions
from tcc.runtime.traffic.read import read_sessions
from tests.runtime.traffic.hellos import build_client_hello
from tests.runtime.traffic.wire import Connection, build_pcap, needs_tshark

HELLO = build_client_hello("www.example.com")
REPLY = b"\x16\3\3\0\4\2\0\0\0"


def read_fields(session, has_headers=False):
    fields = locate_fields(session, has_headers=has_headers).items()
    return {name: b"".join(session[slice(*item)] for item in ranges) for name, ranges in fields}


@needs_tshark
def test_tls_ranges_match_tshark(tmp_path):
    connection = Connection()
    (path := tmp_path / "a.pcap").write_bytes(build_pcap([connection.send(HELLO)]))
    command = ["tshark", "-r", path, "-d", "tcp.port==80,tls", "-T", "pdml"]
    tree = ElementTree.fromstring(subprocess.run(command, capture_output=True, check=True).stdout)
    actual = read_fields(HELLO)
    for name, tshark_name, prefix_bytes in (
        ("client random", "tls.handshake.random", 0),
        ("session id", "tls.handshake.session_id", 1),
        ("cipher suites", "tls.handshake.ciphersuites", 2),
        ("server name", "tls.handshake.extensions_server_name", 9),
        ("ALPN", "tls.handshake.extensions_alpn_str", 7),
        ("key share", "tls.handshake.extensions_key_share_key_exchange", 10),
    ):
        field = tree.find(f".//field[@name='{tshark_name}']")
        start = int(field.get("pos")) - 54  # the frame's headers
        assert actual[f"TLS {name}"] == HELLO[start - prefix_bytes : start + int(field.get("size"))]


def test_fields_span_packet_headers(tmp_path):
    connection = Connection()
    frames = [connection.send(HELLO[:140]), connection.send(HELLO[140:]), connection.reply(REPLY)]
    (path := tmp_path / "a.pcap").write_bytes(build_pcap(frames))
    [sample] = read_sessions(path, SessionOptions(length=400, headers=True)).samples
    fields = read_fields(sample.tobytes(), has_headers=True)
    assert len(fields.pop(HEADERS)) == 3 * 40
    assert fields == read_fields((HELLO + REPLY).ljust(400 - 3 * 40, b"\0"))
    assert fields["the server's reply"].startswith(REPLY)


def test_http_fields():
    request = b"GET / HTTP/1.1\r\nAccept: */*\r\nHost: a.example\r\nUser-Agent: b\r\nX: y\r\n\r\n"
    assert read_fields(request + b"HTTP/1.1 200") == {
        "HTTP request line": b"GET / HTTP/1.1\r\n",
        "HTTP Host": b"Host: a.example\r\n",
        "HTTP User-Agent": b"User-Agent: b\r\n",
        "other HTTP headers": b"Accept: */*\r\nX: y\r\n",
        "the server's reply": b"HTTP/1.1 200",
    }


@pytest.mark.parametrize("has_headers", [False, True])
@pytest.mark.parametrize("prefix", [HELLO, b"GET / HTTP/1.1\r\nHost: a\r\n", b"\xc0\0\0\0\1", b"E"])
def test_ranges_of_corrupt_sessions_are_disjoint(prefix, has_headers):
    rng = np.random.default_rng(0)
    for size in range(1, 200):
        session = np.frombuffer(prefix.ljust(200, b"\1"), np.uint8)[:size].copy()
        session[rng.integers(size, size=2)] = rng.integers(256, size=2)
        fields = locate_fields(session.tobytes(), has_headers=has_headers).values()
        edges = [edge for item in sorted(chain(*fields)) for edge in item]
        assert [0, *edges, size] == sorted([0, *edges, size])
