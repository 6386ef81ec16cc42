import gzip
from collections import defaultdict
from fractions import Fraction
from itertools import pairwise
from random import Random

import numpy as np
import pytest

from tcc.compiler.data.column_fitting import fit_link
from tcc.runtime.traffic import flows, moore
from tcc.runtime.traffic.capture import Capture
from tcc.runtime.traffic.extraction import format_events, merge_extractions
from tcc.runtime.traffic.flows import FlowTable
from tcc.runtime.traffic.frames import Frames, create_frames
from tcc.runtime.traffic.moore import FLOW_FEATURES
from tcc.runtime.traffic.options import FlowOptions
from tcc.runtime.traffic.read import read_flows
from tests.runtime.traffic import fuzz, wire
from tests.runtime.traffic.wire import (
    ACK,
    CLIENT,
    FIN,
    PSH,
    SERVER,
    SYN,
    URG,
    build_reply,
    build_request,
)

CONNECTION = [
    (0, build_request(flags=SYN)),  # 54 bytes
    (1, build_reply(flags=SYN | ACK)),  # 54
    (3, build_request() + bytes(6)),  # 60, of which 6 are padding
    (4, build_request(b"x" * 100, flags=ACK | PSH | URG)),  # 154
    (8, build_reply(b"y" * 40, flags=ACK | FIN)),  # 94
]
EXPECTED_FEATURES = [
    *(1, 1, 1.5, 2, 2.5, 4, 1.5),  # gaps of 1, 2, 1 and 4 s
    *(1, 1.5, 2, 2, 2.5, 3, 1),  # forward: 3 and 1
    *(7, 7, 7, 7, 7, 7, 0),  # backward: 7
    *(54, 54, 60, 83.2, 94, 154, 1474.56),
    *(54, 57, 60, 268 / 3, 107, 154, 18872 / 9),
    *(54, 64, 74, 74, 84, 94, 400),
    *(3, 2),  # packets
    *(2, 2, 1, 0),  # ACKs, pure ACKs
    *(1, 0, 1, 1, 0, 1, 1, 0),  # PSH, SYN, FIN, URG
    *(100 / 8, 40 / 8),
]

pytestmark = pytest.mark.usefixtures("kernel_mode")


@pytest.fixture
def extract_flows(write_capture):
    def read_frames(frames, snap=None, **options):
        return read_flows(write_capture(wire.build_pcap(frames, snap=snap)), FlowOptions(**options))

    return read_frames


def get_packet_counts(extraction):
    index = FLOW_FEATURES.index("MOORE_total_packets_a_b")
    return extraction.samples[:, index : index + 2].tolist()


@pytest.mark.parametrize("group", ["connection", "pair"])
@pytest.mark.parametrize("snap", [None, 48])
def test_features_match_hand_computed_values(extract_flows, group, snap):
    assert extract_flows(CONNECTION, snap, group=group).samples.tolist() == [
        pytest.approx(EXPECTED_FEATURES)
    ]


def test_record_order_does_not_change_features_or_direction(extract_flows):
    extraction = extract_flows([CONNECTION[index] for index in (1, 4, 0, 3, 2)])
    assert extraction.samples.tolist() == [pytest.approx(EXPECTED_FEATURES)]
    assert format_events(extraction.events)["source"].tolist() == [CLIENT]


def test_single_packet_flow_has_zero_gaps_and_throughput(extract_flows):
    (row,) = extract_flows([build_request(b"x", flags=0)]).samples
    sizes = [55] * 6 + [0]
    assert row.tolist() == [0] * 21 + sizes * 2 + [0] * 7 + [1] + [0] * 15


def test_window_starts_at_first_packet_and_excludes_end(extract_flows):
    extraction = extract_flows(
        [(time, build_request(sequence=int(time))) for time in (2, 10, 16.999, 17, 31, 50)]
    )
    assert get_packet_counts(extraction) == [[3, 0], [2, 0], [1, 0]]


def test_grouping_selects_flow_key(extract_flows):
    ping = wire.build_ethernet(wire.build_ip((1, bytes(8)), CLIENT, "203.0.113.9"))
    frames = [build_request(), build_reply(), build_request(ports=(40001, 80)), ping]
    assert get_packet_counts(extract_flows(frames, group="connection")) == [[1, 1], [1, 0], [1, 0]]
    assert get_packet_counts(extract_flows(frames, group="pair")) == [[2, 1], [1, 0]]
    by_source = extract_flows(frames, group="source")
    assert get_packet_counts(by_source) == [[3, 1], [1, 1]]
    assert format_events(by_source.events)["source"].tolist() == [CLIENT, SERVER]


def test_later_fragment_joins_pair_flow_but_no_connection(extract_flows):
    frames = [wire.build_ethernet(wire.build_ip(wire.build_udp(b"x"), fragment=5))]
    assert get_packet_counts(extract_flows(frames, group="pair")) == [[1, 0]]
    assert extract_flows(frames).tally.skip_counts == {"IP fragments after the first": 1}


def test_flow_table_returns_flow_at_window_end():
    table = FlowTable(FlowOptions(window_s=1))
    assert (
        get_packet_counts(
            table.process_frames(create_frames([build_request(), build_reply()], [0, 5]))
        )
        == []
    )
    assert get_packet_counts(table.expire_events(10**9 - 1)) == []
    assert get_packet_counts(table.expire_events(10**9)) == [[1, 1]]


@pytest.mark.parametrize("group", ["connection", "pair", "source"])
def test_batch_size_does_not_change_flows(write_capture, monkeypatch, group):
    path, options = (
        write_capture(fuzz.encode_pcapng(fuzz.generate_frames(1, 500))),
        FlowOptions(group=group, window_s=3),
    )
    expected, (frames,) = read_flows(path, options), Capture(path)
    monkeypatch.setattr(flows, "_FLOWS_PER_CHUNK", 3)
    table, batches = (
        FlowTable(options),
        np.array_split(frames.records, Random(group).randint(9, 90)),
    )
    parts = [table.process_frames(Frames(frames.data, records)) for records in batches]
    actual = merge_extractions([*parts, *table.flush()])
    assert (actual.samples == expected.samples).all()
    assert (actual.events == expected.events).all()


def test_flow_source_is_client_without_syn(extract_flows):
    assert format_events(extract_flows(CONNECTION[1:]).events)["source"].tolist() == [CLIENT]


def test_feature_names_match_mawiflow(shared):
    with gzip.open(shared / "data/mawiflow/2016_01.csv.gz", "rt") as file:
        assert file.readline().strip().split(",") == [*FLOW_FEATURES, "class"]


def _compute_statistics(values, sample_count):
    if not values:
        return [0] * 7
    first, median, third = np.percentile(values[: max(sample_count, 0)] or [0], [25, 50, 75])
    return [min(values), first, median, np.mean(values), third, max(values), np.var(values)]


def _compute_reference_features(packets, quartile_packets):
    """Return the features of `packets`: (time_ns, sender, wire size, TCP flags, payload size)."""
    first_packet = next((packet for packet in packets if packet[3] & SYN), packets[0])
    is_client = first_packet[3] & (SYN | ACK) != SYN | ACK
    directions = [
        [packet for packet in packets if (packet[1] == first_packet[1]) == direction]
        for direction in (is_client, not is_client)
    ]
    inter_arrival_times = [
        [
            (next_packet[0] - previous_packet[0]) / 1e9
            for previous_packet, next_packet in pairwise(direction)
        ]
        for direction in (packets, *directions)
    ]
    wire_sizes = [[packet[2] for packet in direction] for direction in (packets, *directions)]
    sampled_ids = set(map(id, packets[:quartile_packets]))
    sample_counts = [len(sampled_ids & set(map(id, part))) for part in (packets, *directions)]
    duration_s = (packets[-1][0] - packets[0][0]) / 1e9
    weight_functions = [
        lambda packet: 1,
        lambda packet: packet[3] & ACK != 0,
        lambda packet: packet[3] & 0x17 == ACK and packet[4] == 0,
        *(lambda packet, flag=flag: packet[3] & flag != 0 for flag in (PSH, SYN, FIN, URG)),
        lambda packet: duration_s and packet[4] / duration_s,
    ]
    statistics = [
        value
        for series, skipped_count in ((inter_arrival_times, 1), (wire_sizes, 0))
        for values, count in zip(series, sample_counts, strict=True)
        for value in _compute_statistics(values, count - skipped_count)
    ]
    return statistics + [
        sum(map(get_weight, direction))
        for get_weight in weight_functions
        for direction in directions
    ]


@wire.needs_tshark
@pytest.mark.parametrize(
    "file_name", ["iphone.pcap", "stun.pcap", "timestamp.pcap", "kerberos_tso.pcapng"]
)
def test_features_match_tshark_fields(shared, file_name):
    path, windows = shared / "data/captures" / file_name, defaultdict(list)
    fields = (
        "frame.time_epoch frame.len icmp.type icmpv6.type ip.src ipv6.src tcp.srcport udp.srcport"
    )
    fields += " ip.dst ipv6.dst tcp.dstport udp.dstport tcp.flags tcp.len udp.length udp.payload"
    datagram_times = {}
    for time, size, *row, flags, tcp_size, udp_size, payload in wire.read_tshark_fields(
        path, *fields.split()
    ):
        if payload and float(time) - datagram_times.get((*row, payload), 0) < 0.01:
            continue  # a duplicate
        datagram_times[*row, payload] = float(time)
        if not any(row[:2]) and (tcp_size or udp_size):
            time_ns, endpoints = int(time.replace(".", "")), (tuple(row[2:6]), tuple(row[6:]))
            flow_windows = windows[frozenset(endpoints)]
            if not flow_windows or abs(time_ns - flow_windows[-1][0][0]) >= 15e9:
                flow_windows.append([])
            payload = int(tcp_size or int(udp_size) - 8)
            flow_windows[-1].append(
                (time_ns, endpoints[0], int(size), int(flags or "0", 16), payload)
            )
    expected_flows = sorted(
        (
            sorted(window, key=lambda packet: packet[0])
            for flow_windows in windows.values()
            for window in flow_windows
        ),
        key=lambda window: window[0][0],
    )

    for bound in None, 256, 3:
        extraction = read_flows(path, FlowOptions(quartile_packets=bound))
        order = np.argsort(extraction.events["start_ns"], kind="stable")
        actual = extraction.samples[order][np.isin(extraction.events["protocol"][order], (6, 17))]
        expected = [_compute_reference_features(packets, bound) for packets in expected_flows]
        np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-12)


def test_evicted_flow_is_marked_incomplete(extract_flows):
    frames = [build_request(ports=(port, 80)) for port in (1, 2, 3)]
    assert format_events(extract_flows(frames, max_open=2).events)["incomplete"].tolist() == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("link_name", ["sll2", "raw", "radiotap", "nflog"])
def test_frame_sizes_use_trained_link_header(extract_flows, write_capture, link_name):
    link, wrap = wire.LINKS[link_name]
    options = fit_link(FlowOptions(), extract_flows(CONNECTION).events)
    path = write_capture(
        wire.build_pcap([(time, wrap(frame[14:])) for time, frame in CONNECTION], link)
    )
    assert read_flows(path, options).samples.tolist() == [pytest.approx(EXPECTED_FEATURES)]


def test_late_packet_after_the_bound_takes_the_latest_time():
    times_s = [10, 12, 11, 14, 13, 19]  # 11 is sorted into the sample, and 13 counts as 14
    frames = [build_request(sequence=time) for time in times_s]
    table = FlowTable(FlowOptions(quartile_packets=3))
    table.process_frames(create_frames(frames, [time * 10**9 for time in times_s]))
    (extraction,) = table.flush()
    assert extraction.samples[0, :7].tolist() == pytest.approx([0, 1, 1, 1.8, 1, 5, 2.96])


def test_features_are_rounded_once():
    """Each throughput is so near a float32 tie that rounding its float64 would give another."""
    durations_ns, sizes = [], []
    for significand in range(2**24 + 1, 2**24 + 4000, 10):  # each is a tie
        duration_ns = -pow(significand, -1, 10**9) % 10**9 + 10**9
        for duration in duration_ns, 3 * 10**9 - duration_ns:
            durations_ns.append(duration)
            sizes.append(round(Fraction(significand * duration, 10**9)))
    times_ns = np.column_stack([np.zeros(len(sizes), int), durations_ns]).ravel()
    zeros, payloads = np.zeros_like(times_ns), np.repeat(sizes, 2) * (times_ns > 0)
    columns = times_ns, zeros != 0, zeros == 0, zeros, payloads, zeros
    packets = moore.FlowPackets(np.arange(len(sizes)).repeat(2), *columns)
    actual = moore.compute_features(packets, np.array(durations_ns))[:, -2]
    ratios = [Fraction(size * 10**9, ns) for size, ns in zip(sizes, durations_ns, strict=True)]
    expected = [2 * round(ratio / 2) for ratio in ratios]  # these floats are 2 apart
    assert actual.tolist() == expected != np.float32(list(map(float, ratios))).tolist()
