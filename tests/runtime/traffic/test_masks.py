from ipaddress import ip_address

import pytest

from tcc.runtime.traffic.options import SessionOptions
from tcc.runtime.traffic.read import read_sessions
from tests.runtime.traffic import wire

pytestmark = pytest.mark.usefixtures("kernel_mode")


def build_conversation(mark, version, transport):
    """Build a pcap file of two packets, in which every identifying field depends on `mark`."""
    hosts = [
        f"10.{mark}.{mark}.{host}" if version == 4 else f"{mark}::{mark}:{host}" for host in (1, 2)
    ]
    ports, marker = (4000 + mark, 5000 + mark), bytes([mark] * 8)
    options = b"\2\4\5\xb4\1\1\x08\x0a" + marker + b"\1\1\5\x0a" + marker  # timestamps, SACK
    frames = []
    for step in (1, -1):
        segment = wire.build_udp(b"hello", ports[::step], checksum=mark)
        if transport == "tcp":
            segment = wire.build_tcp(
                b"hello", ports[::step], 24, mark * 999, options, checksum=mark
            )
        if version == 6:
            segment = wire.build_extension(
                43, wire.build_extension(44, segment, b"\0\0" + marker[:4]), marker[:6]
            )
        route_option = b"\7\7\4" + marker[:5]
        frames.append(
            wire.build_ethernet(
                wire.build_ip(segment, *hosts[::step], mark=mark * 257, options=route_option)
            )
        )
    return wire.build_pcap(frames)


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize("transport", ["tcp", "udp"])
@pytest.mark.parametrize("length", [2, 30, 130, 784])
def test_masked_sample_is_independent_of_identifiers(write_capture, version, transport, length):
    first_path, second_path = (
        write_capture(build_conversation(mark, version, transport)) for mark in (17, 99)
    )
    options = SessionOptions(headers=True, length=length)
    assert (
        read_sessions(first_path, options).samples == read_sessions(second_path, options).samples
    ).all()


def test_mask_preserves_other_header_fields(write_capture):
    options = b"\2\4\5\xb4\x08\x0a12345678\1\1"
    frame = wire.build_ethernet(
        wire.build_ip(wire.build_tcp(b"hi", options=options, checksum=9), mark=7)
    )
    sessions = read_sessions(
        write_capture(wire.build_pcap([frame])), SessionOptions(headers=True, length=58)
    )
    assert bytes(sessions.samples[0]) == bytes.fromhex(
        "4500003a 00000000 40060000 00000000 00000000"
        "00000000 00000000 00000000 90100200 00000000 020405b4 080a 0000000000000000 0101 6869"
    )


def test_keep_identifiers_disables_mask(write_capture):
    options = SessionOptions(headers=True, keep_identifiers=True, length=41)
    sessions = read_sessions(write_capture(wire.build_pcap([wire.build_request(b"x")])), options)
    assert bytes(sessions.samples[0]) == wire.build_request(b"x")[14:]


def test_mask_removes_all_addresses_of_real_capture(shared):
    path = shared / "data/captures/four_ipv6_http_streams.pcap"
    masked_sessions = read_sessions(path, SessionOptions(headers=True))
    unmasked_sessions = read_sessions(path, SessionOptions(headers=True, keep_identifiers=True))
    for address in {
        ip_address(bytes(words))
        for side in ("source", "destination")
        for words in masked_sessions.events[side]
    }:
        assert address.packed in unmasked_sessions.samples.tobytes()
        assert address.packed not in masked_sessions.samples.tobytes()
