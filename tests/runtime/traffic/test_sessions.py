from collections import OrderedDict
from random import Random

import pytest

from tcc.runtime.traffic.extraction import EVICTED, INTACT, format_events, merge_extractions
from tcc.runtime.traffic.frames import create_frames
from tcc.runtime.traffic.options import SessionOptions
from tcc.runtime.traffic.packets import dissect_frames
from tcc.runtime.traffic.read import read_sessions
from tcc.runtime.traffic.sessions import SessionTable
from tcc.runtime.traffic.tracker import Tracker
from tests.runtime.traffic import wire
from tests.runtime.traffic.wire import (
    CLIENT,
    SERVER,
    Connection,
    build_ethernet,
    build_ip,
    build_reply,
    build_request,
    build_udp,
    create_datagram,
    get_unpadded_samples,
)

SECOND_NS = 10**9

pytestmark = pytest.mark.usefixtures("kernel_mode")


@pytest.fixture
def extract_sessions(write_capture):
    return lambda frames, **options: read_sessions(
        write_capture(wire.build_pcap(frames)), SessionOptions(**options)
    )


def test_sample_joins_both_directions_and_has_fixed_length(extract_sessions):
    frames = [
        build_request(b"ask"),
        build_request(b"other", ports=(40001, 80)),
        build_reply(),
        build_reply(b"answer"),
    ]
    assert [bytes(sample) for sample in extract_sessions(frames, length=7).samples] == [
        b"askansw",
        b"other\0\0",
    ]


def test_event_records_endpoints_and_timestamps(extract_sessions):
    columns = format_events(
        extract_sessions([(1, build_reply(b"hello")), (3, build_request(b"hi"))]).events
    )
    assert {name: values.item() for name, values in columns.items()} == {
        "start": wire.EPOCH + 1,
        "end": wire.EPOCH + 3,
        "protocol": "tcp",
        "packets": 2,
        "source": SERVER,
        "source_port": 80,
        "destination": CLIENT,
        "destination_port": 40000,
        "bytes": 7,
        "incomplete": False,
    }


def test_protocols_and_ip_versions_have_separate_sessions(extract_sessions):
    ipv6_packet = build_ip(
        wire.build_tcp(b"six"), "c000:201::", "c633:6402::"
    )  # the IPv4 addresses, then zeros
    frames = [
        build_request(b"tcp"),
        build_ethernet(build_ip(build_udp(b"udp", (40000, 80)))),
        build_ethernet(ipv6_packet),
    ]
    assert get_unpadded_samples(extract_sessions(frames)) == [b"tcp", b"udp", b"six"]


def test_only_idle_session_times_out(extract_sessions):
    tcp = Connection()
    frames = [(0, tcp.send(b"a")), (9, tcp.send(b"b")), (18, tcp.reply(b"c")), (28, tcp.send(b"d"))]
    assert get_unpadded_samples(extract_sessions(frames, timeout_s=10)) == [b"abc", b"d"]
    assert get_unpadded_samples(extract_sessions(frames, timeout_s=None)) == [b"abcd"]


def test_packets_after_full_session_open_no_session(extract_sessions):
    tcp = Connection()
    sessions = extract_sessions([tcp.send(b"1234") for _ in range(5)], length=6)
    assert (get_unpadded_samples(sessions), sessions.tally.payload_bytes) == ([b"123412"], 20)


def test_full_table_evicts_least_recent_session_as_incomplete(extract_sessions):
    frames = [(time, create_datagram(bytes([port]), port)) for time, port in enumerate(b"abacab")]
    sessions = extract_sessions(frames, max_open=2)
    assert (get_unpadded_samples(sessions), sessions.tally.evicted_count) == (
        [b"aaa", b"b", b"c"],
        1,
    )
    assert sessions.events["damage"].tolist() == [INTACT, EVICTED, INTACT]
    assert "1 were closed early" in sessions.tally.warnings[0]


def test_full_sessions_and_handshakes_evict_no_open_session(extract_sessions):
    tcp = Connection()
    frames = [*tcp.open(), tcp.send(b"a")]
    for port in range(1000, 1050):
        frames += [Connection(port).open()[0], create_datagram(b"full", port)]
    sessions = extract_sessions([*frames, tcp.reply(b"b")], length=4, max_open=2)
    assert (
        get_unpadded_samples(sessions)[0],
        len(sessions.events),
        sessions.tally.evicted_count,
    ) == (
        b"ab",
        51,
        0,
    )


@pytest.mark.parametrize("port", [53, 67, 123, 137, 547, 1900, 5353, 5355])
def test_housekeeping_is_dropped_in_both_directions(extract_sessions, port):
    request, response = build_udp(b"?", (40000, port)), build_udp(b"!", (port, 40000))
    frames = [build_ethernet(build_ip(request)), build_ethernet(build_ip(response, SERVER, CLIENT))]
    assert get_unpadded_samples(extract_sessions(frames)) == []
    assert get_unpadded_samples(extract_sessions(frames, keep_housekeeping=True)) == [b"?!"]


def test_tcp_housekeeping_covers_only_name_resolution(extract_sessions):
    assert get_unpadded_samples(
        extract_sessions(
            [build_request(b"dns", ports=(9, 53)), build_request(b"web", ports=(1900, 80))]
        )
    ) == [b"web"]


def test_session_table_returns_session_when_full_or_expired():
    table = SessionTable(SessionOptions(length=4, timeout_s=10))
    tcp = Connection()
    assert (
        get_unpadded_samples(
            table.process_frames(
                create_frames([tcp.send(b"ab"), create_datagram(b"x")], [0, SECOND_NS])
            )
        )
        == []
    )
    assert get_unpadded_samples(
        table.process_frames(create_frames([tcp.reply(b"cdef")], [2 * SECOND_NS]))
    ) == [b"abcd"]
    assert get_unpadded_samples(table.expire_events(11 * SECOND_NS - 1)) == []
    assert get_unpadded_samples(table.expire_events(11 * SECOND_NS)) == [b"x"]
    assert get_unpadded_samples(merge_extractions(list(table.flush()))) == []
    assert get_unpadded_samples(
        table.process_frames(create_frames([build_request(b"anew")], [12 * SECOND_NS]))
    ) == [b"anew"]


@pytest.mark.parametrize("seed", range(6))
def test_batched_table_matches_dictionary_reference(seed):
    rng = Random(seed)
    options = SessionOptions(length=rng.randint(1, 200), timeout_s=40, max_open=40)
    packets = [(rng.randrange(1000, 1040), rng.randbytes(rng.randint(1, 90))) for _ in range(600)]
    expected, table = [], OrderedDict()
    for tick, (port, payload) in enumerate(packets):
        table = OrderedDict((key, entry) for key, entry in table.items() if tick - entry[0] < 40)
        if port not in table:
            expected.append(bytearray())
        table[port] = tick, table.pop(port)[1] if port in table else expected[-1]
        table[port][1].extend(payload)

    session_table, parts, start = SessionTable(options), [], 0
    while start < len(packets):
        batch = packets[start : start + rng.choice([0, 1, 5, 100])]
        frames = [create_datagram(payload, port) for port, payload in batch]
        parts.append(
            session_table.process_frames(
                create_frames(frames, [(start + index) * SECOND_NS for index in range(len(batch))])
            )
        )
        start += len(batch)
    actual = [
        bytes(sample) for sample in merge_extractions([*parts, *session_table.flush()]).samples
    ]
    assert actual == [sample[: options.length].ljust(options.length, b"\0") for sample in expected]


def test_hash_distributes_endpoints_with_equal_sums():
    frames = [
        build_ethernet(build_ip(build_udp(b"x", (port, 9000 - port)))) for port in range(1000, 2000)
    ]
    hashes = dissect_frames(create_frames(frames, [0] * len(frames)), decapsulate=True).hashes
    assert len(set(Tracker([1], 1 << 20).compute_buckets(hashes))) > 950


def test_full_table_evicts_closed_connections_first(extract_sessions):
    download, frames = Connection(), []
    for port in range(1000, 1030):
        tcp = Connection(port)
        frames += [*tcp.open(), tcp.send(b"x"), *tcp.close()]
        frames += [download.reply(b"data")] if port % 10 == 0 else []
    assert get_unpadded_samples(extract_sessions(frames, length=4, max_open=2)).count(b"data") == 1


def test_continuation_of_evicted_session_is_marked_incomplete(extract_sessions):
    frames = [create_datagram(b"full", port) for port in range(1000, 1010)] + [
        create_datagram(b"rest", 1000)
    ]
    assert extract_sessions(frames, length=4, max_open=2).events["damage"].tolist() == [
        INTACT
    ] * 10 + [EVICTED]
