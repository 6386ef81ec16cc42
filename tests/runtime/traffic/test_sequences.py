"""Tests packet sequences: their encoding, and their extraction from captures."""

from collections import defaultdict
from random import Random

import numpy as np
import pytest

from tcc.runtime.traffic.extraction import COALESCED, INTACT, LOST_SEGMENT
from tcc.runtime.traffic.options import SequenceOptions
from tcc.runtime.traffic.read import read_sequences
from tcc.runtime.traffic.sequences import decode_gaps, decode_sizes, encode_gaps, split_rows
from tests.runtime.traffic import network, wire

SIZES_ONLY = SequenceOptions()
WITH_BYTES = SequenceOptions(length=2000)


def list_sizes(sequences, options=SIZES_ONLY):
    sizes = decode_sizes(split_rows(sequences.samples, options)[0])
    return [row[row != 0].tolist() for row in sizes]


@pytest.fixture
def read_frames(write_capture):
    def read_file(frames, options=SIZES_ONLY, snap=None):
        return read_sequences(write_capture(wire.build_pcap(frames, snap=snap)), options)

    return read_file


@pytest.fixture(scope="module")
def app_captures(shared):
    return network.find_captures(shared / "data/mobile-apps/test")[::9]


def test_gap_levels_are_exact_then_logarithmic():
    levels = np.arange(256, dtype=np.uint8)
    assert encode_gaps(decode_gaps(levels)).tolist() == levels.tolist()
    gaps_s = np.float32([np.nan, -1, 0.0004, 0.0005, 0.027, 0.033, 0.034, 1, np.inf])
    assert encode_gaps(gaps_s).tolist() == [0, 0, 0, 1, 27, 32, 33, 111, 255]
    gaps_s = np.geomspace(0.032, 500, 1000)
    np.testing.assert_allclose(decode_gaps(encode_gaps(gaps_s)), gaps_s, rtol=1 / 16)


def test_row_has_sizes_gaps_and_bytes_of_first_packets(read_frames, kernel_mode):
    connection, options = wire.Connection(), SequenceOptions(count=3, length=8, gaps=True)
    frames = [(0, frame) for frame in connection.open()]
    frames += [(1, connection.reply(b"ab")), (1.007, connection.send(b"cde"))]
    frames += [(1.5, connection.reply()), (2.007, connection.reply(b"f"))]
    sequences = read_frames([*frames, (3, connection.send(b"later"))], options)
    assert bytes(sequences.samples[0]) == bytes([2, 6, 3, 0, 1, 6, 0, 7, 111]) + b"abcdef\0\0"
    assert sequences.events[["packets", "payload_bytes", "damage"]].tolist() == [(3, 6, INTACT)]


def test_late_handshake_sets_the_client(read_frames):
    connection = wire.Connection()
    syn, syn_ack, _ = connection.open()
    frames = [connection.reply(b"banner"), syn, syn_ack, connection.send(b"hi")]
    assert list_sizes(read_frames(frames)) == [[-6, 2]]


@pytest.mark.parametrize("snap", [None, 54])
@pytest.mark.parametrize("has_handshake", [True, False])
def test_keep_alives_are_not_packets(read_frames, has_handshake, snap):
    connection = wire.Connection(starts=(1000, 5000))
    handshake = connection.open()
    frames = [*handshake * has_handshake, wire.build_request(b"\0", sequence=1000, ack=5001)]
    frames += [connection.send(b"abc"), wire.build_reply(b"\0", sequence=5000, ack=1004)]
    frames += [wire.build_request(b"\0", sequence=1003, ack=5001), connection.reply(b"de")]
    assert list_sizes(read_frames(frames, snap=snap)) == [[3, -2]]


def test_lost_segment_keeps_later_positions(read_frames):
    connection = wire.Connection(mss=(1460, 1460))
    frames = [*connection.open(), *(connection.send(bytes(size)) for size in (5, 6, 7))]
    sequences = read_frames(frames[:4] + frames[5:])
    assert list_sizes(sequences) == [[5, 6, 7]]
    assert sequences.events["damage"].tolist() == [LOST_SEGMENT]


def test_reordering_after_the_last_byte_keeps_the_bytes(read_frames):
    connection, options = wire.Connection(), SequenceOptions(count=4, length=4)
    handshake = connection.open()
    segments = [connection.send(payload) for payload in (b"ab", b"cd", b"efgh", b"ij")]
    sequences = read_frames(handshake + [segments[index] for index in (2, 1, 3, 0)], options)
    assert bytes(sequences.samples[0]) == bytes([2, 0, 2, 0, 4, 0, 2, 0]) + b"abcd"


def test_segment_retransmitted_after_a_long_burst_completes_the_sequence(read_frames):
    connection = wire.Connection()
    handshake, segments = connection.open(), [connection.reply(b"x" * n) for n in range(2, 200)]
    sequences = read_frames([*handshake, *segments[1:], segments[0]])
    assert list_sizes(sequences) == [list(range(-2, -18, -1))]
    assert sequences.events["damage"].tolist() == [INTACT]


@pytest.mark.parametrize(
    ("mss", "tcp_options", "sent_sizes", "expected_sizes"),
    [
        ((1460, 1460), wire.TIMESTAMP_OPTION, [3000], [1448, 1448, 104]),
        ((1300, 1460), b"", [1400], [1300, 100]),
        ((1460, 536), b"", [1100], [536, 536, 28]),
        ((8960, 1460), b"", [2920], [1460, 1460]),
        ((8960, 8960), b"", [8960, 9000], [1460, 1460, 40]),
        ((1460, 1400), b"", [1452, 3000], [1452, 1452, 1452, 96]),
        ((8, 1460), wire.TIMESTAMP_OPTION, [60_000], [1] * 16),
    ],
    ids=["options", "receiver", "sender", "jumbo receiver", "jumbo", "tunnelled server", "tiny"],
)
def test_oversized_segment_is_split(read_frames, mss, tcp_options, sent_sizes, expected_sizes):
    connection = wire.Connection(mss=mss, options=tcp_options)
    sequences = read_frames([*connection.open(), *(connection.reply(bytes(n)) for n in sent_sizes)])
    assert list_sizes(sequences) == [[-size for size in expected_sizes]]
    assert sequences.events["damage"].tolist() == [INTACT]
    assert "of 1 sequences were split" in sequences.tally.warnings[0]


def test_split_segment_has_no_bytes_past_the_last_packet(read_frames):
    connection, options = wire.Connection(mss=(100, 100)), SequenceOptions(count=2, length=300)
    sequences = read_frames([*connection.open(), connection.send(b"x" * 300)], options)
    assert bytes(sequences.samples[0, options.bytes_start :]) == b"x" * 200 + bytes(100)


def test_oversized_packet_without_mss_is_marked(read_frames):
    first_fragment = wire.build_ip(wire.build_udp(bytes(4000), (7, 9)), fragment=0x2000, size=1500)
    frames = [wire.Connection(1).send(bytes(1461)), wire.Connection(2).send(bytes(1460))]
    frames += [wire.create_datagram(bytes(1473), 3), wire.create_datagram(bytes(1472), 4)]
    sequences = read_frames([*frames, wire.build_ethernet(first_fragment[:1500])])
    assert sequences.events["damage"].tolist() == [COALESCED, INTACT, COALESCED, INTACT, INTACT]
    assert "has 2 sequences with a packet that exceeds" in sequences.tally.warnings[0]


@wire.needs_tshark
def test_sizes_equal_tshark_lengths(app_captures, tmp_path):
    records = [record for path in app_captures for record in network.load_capture(path)]
    path = network.write_capture(tmp_path / "apps.pcap", sorted(records))
    fields = "tcp.srcport", "tcp.dstport", "tcp.len", "udp.srcport", "udp.dstport", "udp.length"
    lengths, unordered_ports = defaultdict(list), set()
    anomalies = (
        "tcp.analysis.lost_segment",
        "tcp.analysis.retransmission",
        "tcp.analysis.keep_alive",
    )
    for row in wire.read_tshark_fields(path, *fields, *anomalies):
        source, destination, length = map(int, row[:3] if row[0] else row[3:6])
        port, sign = max((source, 1), (destination, -1))  # the client has the higher port
        if any(row[6:]):
            unordered_ports.add(port)
        if size := min(length if row[0] else length - 8, 1460):
            lengths[port].append(sign * size)
    sequences = read_sequences(path)
    actual = dict(zip(sequences.events["source_port"].tolist(), list_sizes(sequences), strict=True))
    ports = lengths.keys() - unordered_ports
    assert len(ports) > 40
    assert {port: actual[port] for port in ports} == {port: lengths[port][:16] for port in ports}
    assert not sequences.tally.warnings


def read_row_set(path, capture, options=WITH_BYTES):
    sequences = read_sequences(network.write_capture(path, capture), options)
    identities = sequences.events[["source_port", "damage"]].tolist()
    return set(zip(identities, map(bytes, sequences.samples), strict=True))


def test_reordering_and_repeats_preserve_rows(app_captures, tmp_path):
    for seed, path in enumerate(app_captures):
        capture, rng = network.load_capture(path), Random(seed)
        expected = read_row_set(tmp_path / "capture", capture)
        capture = network.retransmit_segments(rng, network.reorder_segments(rng, capture))
        assert (
            read_row_set(tmp_path / "capture", network.duplicate_packets(rng, capture)) == expected
        )


def test_header_only_capture_preserves_sizes(app_captures, tmp_path):
    for path in app_captures:
        capture = network.load_capture(path)
        cut_capture = [(time_ns, frame[:74]) for time_ns, frame in capture]
        expected = read_row_set(tmp_path / "capture", capture, SIZES_ONLY)
        assert read_row_set(tmp_path / "capture", cut_capture, SIZES_ONLY) == expected


def test_splitting_restores_coalesced_captures(app_captures, tmp_path):
    row_count = changed_count = merged_count = 0
    for path in app_captures:
        capture = network.load_capture(path)
        coalesced_capture = network.coalesce_segments(capture)
        expected = read_row_set(tmp_path / "capture", capture)
        changed_count += len(expected - read_row_set(tmp_path / "capture", coalesced_capture))
        merged_count += len(capture) - len(coalesced_capture)
        row_count += len(expected)
    assert merged_count > row_count > 50
    assert changed_count < 0.1 * row_count  # some servers exceed the MSS that they advertise
