"""Seeded transformations of a capture that model networks and capture tools.

A capture is a list of (time in nanoseconds, Ethernet frame). dpkt parses the frames, so that the
transformations do not rely on the code under test.
"""

import struct
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import dpkt

from tcc.runtime.traffic.capture import Capture
from tcc.runtime.traffic.discovery import (
    collect_captures,
)
from tests.runtime.traffic import wire

MICROSECOND_NS, MILLISECOND_NS = 1000, 1_000_000


def load_capture(path):
    return [
        (time_ns, bytes(frames.data[start:end]))
        for frames in Capture(path)
        for start, end, _, time_ns, link in frames.records.tolist()
        if link == 1 and bytes(frames.data[start + 12 : start + 14]) in (b"\x08\x00", b"\x86\xdd")
    ]


def write_capture(path, capture):
    records = (
        struct.pack("<4I", *divmod(time_ns, 10**9), len(frame), len(frame)) + frame
        for time_ns, frame in capture
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(wire.build_pcap([], nanoseconds=True) + b"".join(records))
    return path


def duplicate_packets(rng, capture):
    """Duplicate most packets once or twice, some with the header changes that a router makes."""
    copies = []
    for time_ns, frame in capture:
        for _ in range(rng.choice([0, 1, 1, 2])):
            copy = bytearray(frame)
            if rng.random() < 0.5:
                copy[:12] = rng.randbytes(12)
                ttl_offset = 22 if frame[14] >> 4 == 4 else 21
                copy[ttl_offset] = max(copy[ttl_offset] - 1, 0)
            copies.append((time_ns + rng.randint(1, 100) * MICROSECOND_NS, bytes(copy)))
    return _sort_by_time(capture + copies)


def retransmit_segments(rng, capture):
    """Retransmit some TCP segments: whole, in part, or coalesced with the previous segment."""
    retransmissions, previous_segments = [], {}
    for time_ns, frame in capture:
        if not (parsed_segment := _parse_segment(frame)) or not parsed_segment[1].data:
            continue
        ethernet, segment, direction = parsed_segment
        sequence, payload = previous_segments.get(direction, (None, b""))
        previous_segments[direction] = segment.seq, segment.data
        choice = rng.random()
        if choice < 0.15:
            skipped_bytes = rng.randrange(len(segment.data))
            segment.seq, segment.data = (
                (segment.seq + skipped_bytes) % 2**32,
                segment.data[skipped_bytes:],
            )
        elif choice < 0.3 and payload and sequence + len(payload) == segment.seq:
            segment.seq, segment.data = sequence, payload + segment.data
        elif choice > 0.5:
            continue
        if isinstance(ethernet.data, dpkt.ip.IP):
            ethernet.data.id, ethernet.data.sum = rng.randrange(1 << 16), 0
        else:
            ethernet.data.plen = len(segment)
        retransmissions.append((time_ns + rng.randint(1, 900) * MILLISECOND_NS, bytes(ethernet)))
    return _sort_by_time(capture + retransmissions)


def reorder_segments(rng, capture):
    """Shuffle a connection's packets on the wire, up to four at a time, after its handshake.

    Segments that crossed in flight have no order but that of their arrival, so they keep it.
    """
    indices_by_connection, reordered_capture = defaultdict(list), list(capture)
    for index, (_, frame) in enumerate(capture):
        if parsed_segment := _parse_segment(frame):
            indices_by_connection[frozenset(parsed_segment[2])].append((index, *parsed_segment[1:]))
    for packets in indices_by_connection.values():
        if len(packets) < 2 or not all(packet[1].flags & wire.SYN for packet in packets[:2]):
            continue
        for start in range(rng.randint(2, 5), len(packets), 4):
            window = packets[start : start + 4]
            indices = [index for index, *_ in window]
            duration_ns = capture[indices[-1]][0] - capture[indices[0]][0]
            if duration_ns < 10**9 and _has_causal_order(packets[: start + 8]):
                for index, source_index in zip(
                    indices, rng.sample(indices, len(indices)), strict=True
                ):
                    reordered_capture[index] = capture[index][0], capture[source_index][1]
    return reordered_capture


def coalesce_segments(capture):
    """Merge each run of full-size TCP segments with the segment that follows it, as GRO does."""
    parsed_segments = [_parse_segment(frame) for _, frame in capture]
    full_sizes = defaultdict(lambda: 1000)
    for _, segment, direction in filter(None, parsed_segments):
        full_sizes[direction] = max(full_sizes[direction], len(segment.data))
    merged_capture, runs = [], {}
    for (time_ns, frame), parsed_segment in zip(capture, parsed_segments, strict=True):
        if not parsed_segment or not parsed_segment[1].data:
            merged_capture.append((time_ns, frame))
            continue
        ethernet, segment, direction = parsed_segment
        runs.pop(direction[::-1], None)
        size, run = len(segment.data), runs.pop(direction, None)
        first = run and run.data.data
        if run and (first.seq + len(first.data), first.ack) == (segment.seq, segment.ack):
            first.data += segment.data
            first.flags |= segment.flags
            run.data.sum, run.data.plen = 0, len(first)  # dpkt then recomputes an IPv4 length
        else:
            merged_capture.append((time_ns, run := ethernet))
        if size == full_sizes[direction] and len(run) < 60_000:
            runs[direction] = run
    return [(time_ns, bytes(frame)) for time_ns, frame in merged_capture]


def swap_records(rng, capture):
    """Swap some adjacent packets in the capture, without changing their timestamps."""
    swapped_capture = list(capture)
    for index in range(0, len(swapped_capture) - 1, 3):
        if (
            0 < swapped_capture[index + 1][0] - swapped_capture[index][0] < 100e9
            and rng.random() < 0.5
        ):
            swapped_capture[index], swapped_capture[index + 1] = (
                swapped_capture[index + 1],
                swapped_capture[index],
            )
    return swapped_capture


def encapsulate_packets(rng, capture):
    for _ in range(rng.randint(1, 2)):
        tunnel_name = rng.choice(list(wire.TUNNELS))
        capture = [
            (time_ns, wire.encapsulate_frame(tunnel_name, frame)) for time_ns, frame in capture
        ]
    return capture


def write_rotated_capture(rng, capture, directory):
    """Write the capture as `tcpdump -C` would, in up to twelve files."""
    bounds = sorted({0, *(rng.randrange(len(capture)) for _ in range(11)), len(capture)})
    for number, (start, end) in enumerate(pairwise(bounds)):
        write_capture(directory / f"trace.pcap{number or ''}", capture[start:end])
    return directory


def _sort_by_time(capture):
    return sorted(capture, key=lambda record: record[0])


def _parse_segment(frame):
    ethernet = dpkt.ethernet.Ethernet(frame)
    ip = ethernet.data
    if not isinstance(getattr(ip, "data", None), dpkt.tcp.TCP):
        return None
    return ethernet, ip.data, ((ip.src, ip.data.sport), (ip.dst, ip.data.dport))


def _has_causal_order(packets):
    """Return whether each segment is new, and acknowledges all that its peer has sent."""
    ends = {}
    for _, segment, direction in packets:
        if segment.flags & wire.RST:
            return False
        expected = ends.get(direction), ends.get(direction[::-1])
        if segment.data and (segment.seq, segment.ack) != expected:
            return False
        if segment.data or segment.flags & (wire.SYN | wire.FIN):
            length = len(segment.data) + bool(segment.flags & (wire.SYN | wire.FIN))
            ends[direction] = (segment.seq + length) % 2**32
    return True


def find_captures(path: Path) -> list[Path]:
    return collect_captures([path]).paths
