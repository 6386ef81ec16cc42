import pytest

from tcc.runtime.traffic.options import SessionOptions
from tcc.runtime.traffic.read import read_sessions
from tests.runtime.traffic import fuzz, wire
from tests.runtime.traffic.wire import (
    CLIENT6,
    SERVER6,
    build_ethernet,
    build_extension,
    build_ip,
    build_tcp,
    build_udp,
)

PACKETS = [build_ip(build_tcp(b"over four")), build_ip(build_udp(b"over six"), CLIENT6, SERVER6)]

pytestmark = pytest.mark.usefixtures("kernel_mode")


def read_payloads(path):
    return [bytes(sample).rstrip(b"\0") for sample in read_sessions(path).samples]


def build_ipv6_frame(segment, **fields):
    return build_ethernet(build_ip(segment, CLIENT6, SERVER6, **fields))


@pytest.mark.parametrize("name", wire.LINKS)
def test_link_type_does_not_change_sample(write_capture, name):
    link, wrap = wire.LINKS[name]
    path, options = (
        write_capture(wire.build_pcap(map(wrap, PACKETS), link)),
        SessionOptions(headers=True),
    )
    expected = read_sessions(write_capture(wire.build_pcap(PACKETS, 101)), options)
    assert read_payloads(path) == [b"over four", b"over six"]
    assert (read_sessions(path, options).samples == expected.samples).all()


@wire.needs_tshark
def test_tshark_parses_same_payload_for_each_link_type(write_capture):
    frames = [(link, wrap(PACKETS[0]), 0) for link, wrap in wire.LINKS.values()]
    rows = wire.read_tshark_fields(write_capture(fuzz.encode_pcapng(frames)), "tcp.payload")
    assert dict(zip(wire.LINKS, rows, strict=True)) == {
        name: [b"over four".hex()] for name in wire.LINKS
    }


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(
            build_ethernet(build_ip(build_tcp(b"data"), options=b"\1" * 8)), id="IPv4 options"
        ),
        pytest.param(
            build_ethernet(build_ip(build_tcp(b"data"), size=0)), id="segmentation offload"
        ),
        pytest.param(build_ipv6_frame(build_tcp(b"data"), size=0), id="IPv6 offload"),
        pytest.param(
            build_ethernet(build_ip(build_udp(b"data"), fragment=0x2000)), id="first fragment"
        ),
        pytest.param(
            build_ethernet(build_ip((17, build_udp(b"data")[1] + b"junk"))),
            id="UDP shorter than IP",
        ),
        pytest.param(
            build_ethernet(build_ip(build_extension(51, build_tcp(b"data"), bytes(22)))),
            id="authenticated",
        ),
        pytest.param(
            build_ipv6_frame(
                build_extension(
                    0, build_extension(43, build_extension(44, build_udp(b"data")), bytes(22))
                )
            ),
            id="IPv6 extensions",
        ),
    ],
)
def test_dissector_finds_payload(write_capture, frame):
    assert read_payloads(write_capture(wire.build_pcap([frame]))) == [b"data"]


def test_dissector_reads_big_endian_nflog(write_capture):
    link, wrap = wire.BIG_ENDIAN_NFLOG
    assert read_payloads(write_capture(wire.build_pcap(map(wrap, PACKETS), link, ">"))) == [
        b"over four",
        b"over six",
    ]


@pytest.mark.parametrize(
    ("capture", "reason"),
    [
        (wire.build_pcap([wire.MACS + b"\x08\x06" + bytes(28)]), "not IP"),
        (wire.build_pcap([wire.build_request(b"x")], link=147), "of the unsupported link type 147"),
        (wire.build_pcap([b"tiny"]), "cut short inside the headers"),
        (
            wire.build_pcap([wire.build_request(b"x")], snap=54),
            "with all payload cut by the snap length",
        ),
        (wire.build_pcap([wire.build_request() + bytes(6)]), "without payload"),
        (
            wire.build_pcap([build_ethernet(build_ip(build_tcp(b"x"), size=19))]),
            "with malformed headers",
        ),
        (
            wire.build_pcap([build_ethernet(build_ip(build_udp(b"x"), fragment=5))]),
            "IP fragments after the first",
        ),
        (
            wire.build_pcap([build_ipv6_frame(build_extension(44, build_udp(b"x"), b"\0\10abcd"))]),
            "IP fragments after the first",
        ),
        (wire.build_pcap([build_ethernet(build_ip((50, PACKETS[0])))]), "neither TCP nor UDP"),
        (
            wire.build_pcap([wire.build_wifi(PACKETS[0], flags=0x41)], link=105),
            "encrypted by 802.11",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_skipped_packets_are_counted_by_reason(write_capture, capture, reason):
    sessions = read_sessions(write_capture(capture))
    assert (len(sessions.samples), sessions.tally.skip_counts) == (0, {reason: 1})
