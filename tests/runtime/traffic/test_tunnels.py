import pytest

from tcc.runtime.traffic import tracker
from tcc.runtime.traffic.options import MAX_TUNNEL_DEPTH, FlowOptions, SessionOptions
from tcc.runtime.traffic.read import read_flows, read_sessions
from tests.runtime.traffic import wire
from tests.runtime.traffic.wire import (
    CLIENT6,
    SERVER6,
    Connection,
    build_ethernet,
    build_ip,
    build_udp,
    encapsulate_frame,
    get_unpadded_samples,
)

pytestmark = pytest.mark.usefixtures("kernel_mode")


def build_connection(text=b"", **fields):
    tcp = Connection(**fields)
    return [*tcp.open(), tcp.send(b"ask" + text), tcp.reply(b"answer" + text), *tcp.close()]


def read_texts(path, **options):
    return get_unpadded_samples(read_sessions(path, SessionOptions(**options)))


@pytest.mark.parametrize("name", wire.TUNNELS)
def test_encapsulation_does_not_change_sessions_or_flows(write_capture, name):
    frames = build_connection() + build_connection(hosts=(CLIENT6, SERVER6))
    plain_path, tunnel_path = (
        write_capture(wire.build_pcap(frames)),
        write_capture(wire.build_pcap(encapsulate_frame(name, frame) for frame in frames)),
    )
    options = SessionOptions(headers=True)
    for read in read_flows, lambda path: read_sessions(path, options):
        actual, expected = read(tunnel_path), read(plain_path)
        assert actual.samples.tolist() == expected.samples.tolist()
        assert (actual.events == expected.events).all()
        assert len(actual.events) == 2


@wire.needs_tshark
def test_tshark_parses_same_payload_for_each_tunnel(write_capture):
    frames = [
        encapsulate_frame(name, wire.build_request(b"inside", ports=(port, 9)))
        for port, name in enumerate(wire.TUNNELS, 1000)
    ]
    payloads = wire.read_tshark_fields(write_capture(wire.build_pcap(frames)), "tcp.payload")
    assert dict(zip(wire.TUNNELS, payloads, strict=True)) == {
        name: [b"inside".hex()] for name in wire.TUNNELS
    }


@pytest.mark.parametrize("name", [*wire.TUNNELS, "802.1ah"])
def test_tenants_with_same_addresses_have_separate_sessions(write_capture, name):
    def wrap_frame(frame, tenant):
        if name == "802.1ah":
            return wire.build_backbone_frame(frame, tenant)
        if name in wire.KEYLESS_TUNNELS:
            return encapsulate_frame(name, frame, hosts=(f"203.0.113.{tenant}", "203.0.113.9"))
        return encapsulate_frame(name, frame, tenant)

    first_frames = [wrap_frame(frame, 1) for frame in build_connection(b"1")]
    second_frames = [wrap_frame(frame, 2) for frame in build_connection(b"2")]
    # The second tenant's reply arrives before the first's.
    path = write_capture(
        wire.build_pcap(
            [
                first_frames[0],
                second_frames[0],
                second_frames[1],
                first_frames[1],
                *first_frames[2:],
                *second_frames[2:],
            ]
        )
    )
    assert read_texts(path) == [b"ask1answer1", b"ask2answer2"]
    assert read_flows(path).events["packets"].tolist() == [8, 8]


@pytest.mark.parametrize("name", ["gtp-u", "vxlan"])
def test_session_joins_directions_with_different_tunnel_keys(write_capture, name):
    def wrap_frame(frame, tenant):
        is_reply = frame[34:36] == (80).to_bytes(2)
        return encapsulate_frame(name, frame, 10 * tenant + is_reply)

    pairs = zip(build_connection(b"1"), build_connection(b"2"), strict=True)
    frames = [wrap_frame(frame, tenant) for pair in pairs for tenant, frame in enumerate(pair, 1)]
    assert read_texts(write_capture(wire.build_pcap(frames))) == [b"ask1answer1", b"ask2answer2"]


def test_disabled_decapsulation_keeps_outer_header(write_capture):
    path = write_capture(
        wire.build_pcap(encapsulate_frame("vxlan", frame) for frame in build_connection())
    )
    assert read_sessions(path, SessionOptions(decapsulate=False)).events[
        "destination_port"
    ].tolist() == [4789]
    assert read_flows(path, FlowOptions(decapsulate=False)).events["destination_port"].tolist() == [
        4789
    ]


@pytest.mark.parametrize("port", [4789, 6081, 2152])
def test_invalid_tunnel_header_is_parsed_as_udp(write_capture, port):
    frame = build_ethernet(
        build_ip(build_udp(b"just some datagram of thirty bytes or more", (9, port)))
    )
    assert read_texts(write_capture(wire.build_pcap([frame]))) == [
        b"just some datagram of thirty bytes or more"
    ]


def test_decapsulation_stops_at_max_tunnel_depth(write_capture):
    frame = wire.build_request(b"deep")
    for name in ["gtp-u", "vxlan", "gre", "geneve"][:MAX_TUNNEL_DEPTH]:
        frame = encapsulate_frame(name, frame)
    assert read_texts(write_capture(wire.build_pcap([frame]))) == [b"deep"]
    sessions = read_sessions(write_capture(wire.build_pcap([encapsulate_frame("ip-in-ip", frame)])))
    assert sessions.tally.skip_counts == {"in more than 4 nested tunnels": 1}


def test_tracker_limits_tenants_per_endpoint_pair(write_capture):
    count = tracker.MAX_TENANTS
    frames = [
        encapsulate_frame("vxlan", build_ethernet(build_ip(build_udp(b"x"))), key)
        for key in range(count + 2)
    ]
    sessions = read_sessions(write_capture(wire.build_pcap(frames)))
    assert (len(sessions.events), sum(sessions.tally.skip_counts.values())) == (count, 2)


def test_reply_joins_tenant_by_acknowledgement_number(write_capture):
    first_frames, second_frames = (
        [
            encapsulate_frame("gtp-u", frame, 10 * tenant + (frame[34:36] == (80).to_bytes(2)))
            for frame in build_connection(b"%d" % tenant, starts=(tenant << 28, 5))
        ]
        for tenant in (1, 2)
    )
    path = write_capture(
        wire.build_pcap(
            [
                first_frames[0],
                second_frames[0],
                second_frames[1],
                first_frames[1],
                *first_frames[2:],
                *second_frames[2:],
            ]
        )
    )
    assert read_texts(path) == [b"ask1answer1", b"ask2answer2"]


def test_different_vnis_have_separate_sessions(write_capture):
    request, reply = (
        build_ip(build_udp(b"there", (5, 6))),
        build_ip(build_udp(b"back", (6, 5)), wire.SERVER, wire.CLIENT),
    )
    frames = [
        encapsulate_frame("vxlan", build_ethernet(request), 1),
        encapsulate_frame("vxlan", build_ethernet(reply), 2),
    ]
    assert read_texts(write_capture(wire.build_pcap(frames))) == [b"there", b"back"]


def test_source_grouping_ignores_directional_tunnel_keys(write_capture):
    packets = (build_ip(build_udp(b"x"), wire.SERVER, f"10.0.0.{key}") for key in range(1, 9))
    frames = [
        encapsulate_frame("gtp-u", build_ethernet(packet), key)
        for key, packet in enumerate(packets)
    ]
    assert read_flows(write_capture(wire.build_pcap(frames)), FlowOptions(group="source")).events[
        "packets"
    ] == [8]
