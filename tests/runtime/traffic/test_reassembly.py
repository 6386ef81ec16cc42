"""TCP reassembly with duplicates, retransmissions, reordering and missing segments."""

from itertools import chain, pairwise, permutations
from random import Random

import pytest

from tcc.runtime.traffic.extraction import INTACT, LOST_SEGMENT, format_events
from tcc.runtime.traffic.frames import create_frames
from tcc.runtime.traffic.options import FlowOptions, SessionOptions
from tcc.runtime.traffic.read import read_flows, read_sessions
from tcc.runtime.traffic.sessions import SessionTable
from tests.runtime.traffic import wire
from tests.runtime.traffic.wire import (
    CLIENT,
    Connection,
    build_ethernet,
    build_ip,
    build_udp,
    get_unpadded_samples,
)

SECOND_NS = 10**9

pytestmark = pytest.mark.usefixtures("kernel_mode")


@pytest.fixture
def extract_sessions(write_capture):
    def read_frames(frames, snap=None, **options):
        return read_sessions(
            write_capture(wire.build_pcap(frames, snap=snap)), SessionOptions(**options)
        )

    return read_frames


def build_exchange(starts=(1000, 2**32 - 3)):
    """Return the frames of a TCP handshake, four data segments and the connection teardown."""
    tcp = Connection(starts=starts)
    handshake = tcp.open()
    segments = [tcp.send(b"ask"), tcp.reply(b"one"), tcp.reply(b"two"), tcp.send(b"bye")]
    return handshake, segments, tcp.close()


@pytest.mark.parametrize("length", [7, 12, 20])
def test_segment_and_fin_order_does_not_change_sample(extract_sessions, length):
    handshake, segments, close = build_exchange()
    for order in permutations([*segments, close[0]]):
        sessions = extract_sessions([*handshake, *order, *close[1:]], length=length)
        assert get_unpadded_samples(sessions) == [b"askonetwobye"[:length]]
        assert sessions.events["damage"].tolist() == [INTACT]
        assert (sessions.tally.payload_bytes, sessions.tally.duplicate_bytes) == (12, 0)


def test_reassembly_orders_segments_without_handshake(extract_sessions):
    _, segments, _ = build_exchange()
    for order in permutations(segments):
        sessions = extract_sessions(order)
        assert get_unpadded_samples(sessions) == [b"askonetwobye"]
        assert format_events(sessions.events)["source"].tolist() == [CLIENT]


@pytest.mark.parametrize("headers", [False, True])
def test_duplicate_packets_do_not_change_session(extract_sessions, headers):
    frames = list(chain(*build_exchange()))
    sessions = extract_sessions([frame for frame in frames for _ in range(2)], headers=headers)
    assert (sessions.samples == extract_sessions(frames, headers=headers).samples).all()
    assert (sessions.tally.payload_bytes, sessions.tally.duplicate_bytes) == (12, 12)


@pytest.mark.parametrize("seed", range(20))
def test_reassembly_counts_overlapping_bytes_once(extract_sessions, seed):
    rng = Random(seed)
    stream, start = rng.randbytes(600), rng.choice([5, 2**31 - 300, 2**32 - 300])
    offsets = sorted({0, 600, *rng.sample(range(600), 12)})
    ranges = [*pairwise(offsets)]
    ranges += [sorted(rng.sample(range(601), 2)) for _ in range(8)]
    rng.shuffle(ranges)
    frames = [
        wire.build_request(stream[low:high], sequence=start + 1 + low, ack=8)
        for low, high in ranges
    ]
    sessions = extract_sessions([*Connection(starts=(start, 7)).open(), *frames], length=500)
    assert [bytes(sample) for sample in sessions.samples] == [stream[:500]]
    assert sessions.tally.payload_bytes == 600
    assert sessions.tally.duplicate_bytes == sum(high - low for low, high in ranges) - 600


def test_retransmission_after_close_opens_no_session(extract_sessions):
    handshake, segments, close = build_exchange()
    frames = [(0, frame) for frame in handshake + segments + close] + [(30, segments[3])]
    assert get_unpadded_samples(extract_sessions(frames)) == [b"askonetwobye"]


@pytest.mark.parametrize("lost_index", range(4))
def test_lost_segment_is_zero_filled_and_marked(extract_sessions, lost_index):
    handshake, segments, close = build_exchange()
    del segments[lost_index]
    sessions, expected = (
        extract_sessions(handshake + segments + close, length=12),
        bytearray(b"askonetwobye"),
    )
    expected[3 * lost_index : 3 * lost_index + 3] = bytes(3)
    assert [bytes(sample) for sample in sessions.samples] == [expected]
    assert (sessions.events["damage"].tolist(), sessions.tally.incomplete_count) == (
        [LOST_SEGMENT],
        1,
    )


def test_loss_after_sample_or_of_fin_keeps_session_complete(extract_sessions):
    handshake, segments, close = build_exchange()
    assert (
        extract_sessions(
            [*handshake, *segments[:2], segments[3], *close], length=6
        ).tally.incomplete_count
        == 0
    )
    assert extract_sessions([*handshake, *segments, *close[1:]]).tally.incomplete_count == 0


def test_uncaptured_direction_is_zero_filled(extract_sessions):
    handshake, segments, _ = build_exchange()
    sessions = extract_sessions([handshake[0], handshake[2], segments[0], segments[3]])
    assert get_unpadded_samples(sessions) == [b"ask\0\0\0\0\0\0bye"]
    assert sessions.events["damage"].tolist() == [LOST_SEGMENT]


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_snap_length_preserves_byte_offsets(extract_sessions, protocol):
    send = (
        Connection().send
        if protocol == "tcp"
        else lambda data: build_ethernet(build_ip(build_udp(data)))
    )
    snap = len(send(b"")) + 3
    sessions = extract_sessions([send(b"abcdef"), send(b"gh"), send(b"ijklm")], snap=snap)
    assert get_unpadded_samples(sessions) == [b"abc\0\0\0ghijk"]
    assert sessions.events["damage"].tolist() == [snap - 14]
    assert extract_sessions([send(b"abcdef")], snap=snap, length=3).tally.incomplete_count == 0


def test_first_fragment_is_padded_to_datagram_length(extract_sessions):
    protocol, datagram = build_udp(b"12345678 and the rest")
    frames = [
        build_ethernet(build_ip((protocol, datagram[:16]), fragment=0x2000)),
        build_ethernet(build_ip(build_udp(b"next"))),
    ]
    sessions = extract_sessions(frames)
    assert (get_unpadded_samples(sessions), sessions.tally.incomplete_count) == (
        [b"12345678" + bytes(13) + b"next"],
        1,
    )


def test_session_source_is_client_when_server_sends_first(extract_sessions):
    tcp = Connection()
    handshake, greeting = tcp.open(), tcp.reply(b"220")
    for frames in [*handshake, greeting], [handshake[1], greeting]:
        assert format_events(extract_sessions(frames).events)["source"].tolist() == [CLIENT]


@pytest.mark.parametrize("is_reset", [False, True])
def test_session_ends_on_fin_or_reset(is_reset):
    tcp, table = Connection(), SessionTable(SessionOptions())
    frames = [
        *tcp.open(),
        tcp.send(b"ask"),
        tcp.send(flags=wire.FIN | wire.ACK),
        tcp.reply(b"late"),
    ]
    assert (
        get_unpadded_samples(table.process_frames(create_frames(frames, [0] * len(frames)))) == []
    )
    closing_frame = tcp.reply(flags=wire.RST if is_reset else wire.FIN | wire.ACK)
    assert get_unpadded_samples(table.process_frames(create_frames([closing_frame], [1]))) == [
        b"asklate"
    ]


def test_closed_session_waits_ten_seconds_for_missing_segment():
    (handshake, segments, close), table = build_exchange(), SessionTable(SessionOptions())
    frames = [*handshake, *segments[1:], *close]
    assert (
        get_unpadded_samples(table.process_frames(create_frames(frames, [0] * len(frames)))) == []
    )
    assert get_unpadded_samples(table.expire_events(10 * SECOND_NS - 1)) == []
    assert get_unpadded_samples(table.expire_events(10 * SECOND_NS)) == [b"\0\0\0onetwobye"]


@pytest.mark.parametrize("second_start", [1000, 7000])
def test_port_reuse_opens_new_session(extract_sessions, second_start):
    frames = [(0, frame) for frame in chain(*build_exchange())]
    frames += [(5, frame) for frame in chain(*build_exchange((second_start, 9)))]
    assert get_unpadded_samples(extract_sessions(frames)) == [b"askonetwobye"] * 2
    assert get_unpadded_samples(extract_sessions(frames, timeout_s=None)) == [b"askonetwobye" * 2]


@pytest.mark.parametrize(
    ("identifications", "delay_s", "count"),
    [
        ((7, 7), 0.09, 1),
        ((7, 8), 0.001, 2),
        ((7, 7), 0.2, 2),
        ((0, 0), 0.009, 1),
        ((0, 0), 0.02, 2),
    ],
)
def test_duplicate_filter_distinguishes_copied_from_resent_datagram(
    extract_sessions, write_capture, identifications, delay_s, count
):
    first_frame, second_frame = (
        build_ethernet(build_ip(build_udp(b"ping"), mark=mark)) for mark in identifications
    )
    frames = [(0, first_frame), (delay_s, second_frame)]
    assert get_unpadded_samples(extract_sessions(frames)) == [b"ping" * count]
    flows = read_flows(write_capture(wire.build_pcap(frames)), FlowOptions())
    assert flows.events["packets"].tolist() == [count]
    assert (flows.tally.payload_bytes, flows.tally.duplicate_bytes) == (4 * count, 8 - 4 * count)


@wire.needs_tshark
@pytest.mark.parametrize(
    "file_name", ["iso-download.pcap.gz", "kerberos_tso.pcapng", "iphone.pcap"]
)
def test_tcp_sessions_match_tshark_streams(shared, file_name):
    path = shared / "data/captures" / file_name
    sessions = read_sessions(path, SessionOptions(length=6000))
    is_tcp = sessions.events["protocol"] == 6
    streams = wire.follow_tcp_streams(path)
    expected = sorted(stream[:6000].ljust(6000, b"\0") for stream in streams if stream)
    assert sorted(map(bytes, sessions.samples[is_tcp])) == expected


def test_duplicate_filter_keeps_flood_of_identical_packets(write_capture):
    frames = [
        (number / 1e5, build_ethernet(build_ip(build_udp(b"flood")))) for number in range(5000)
    ]
    assert read_flows(write_capture(wire.build_pcap(frames))).events["packets"].tolist() == [
        5000 - 31
    ]


def test_out_of_window_reset_is_ignored(extract_sessions):
    handshake, segments, _ = build_exchange()
    reset = wire.build_request(flags=wire.RST, sequence=2_000_000_000)
    assert get_unpadded_samples(
        extract_sessions([*handshake, segments[0], reset, *segments[1:]])
    ) == [b"askonetwobye"]


def test_early_reset_waits_for_reply_without_handshake(extract_sessions):
    tcp = Connection()
    frames = [tcp.send(b"ask"), tcp.reply(b"one"), tcp.reply(b"two")]
    frames.insert(2, tcp.send(flags=wire.RST | wire.ACK))
    assert get_unpadded_samples(extract_sessions(frames)) == [b"askonetwo"]


def test_keep_alive_probe_opens_no_session(extract_sessions):
    frames = [
        (0, wire.build_request(b"ask", sequence=1)),
        (300, wire.build_request(b"\0", sequence=3)),
    ]
    assert get_unpadded_samples(extract_sessions(frames)) == [b"ask"]


def test_reconnect_with_same_sequence_number_opens_new_session(extract_sessions):
    frames = [*chain(*build_exchange((1000, 9))), *chain(*build_exchange((1000, 77777)))]
    assert get_unpadded_samples(extract_sessions(frames)) == [b"askonetwobye"] * 2


def test_handshake_ends_stale_session(extract_sessions):
    stale_frame = Connection(starts=(1 << 30, 1 << 31)).reply(b"stale")
    assert get_unpadded_samples(extract_sessions([stale_frame, *chain(*build_exchange())])) == [
        b"stale",
        b"askonetwobye",
    ]
