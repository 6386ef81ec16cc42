"""Compares the capture C of a library with Python on seeded inputs: `MODULE LIBRARY CASE_COUNT`.

It runs in a process of its own, since AddressSanitizer must be loaded before Python.
"""

import ctypes
import struct
import sys
import time
from random import Random

import numpy as np

from tcc.runtime.native.containers import load_record_kernels
from tcc.runtime.native.frame_filter import FrameFilter
from tcc.runtime.native.ring import RingReader
from tcc.runtime.traffic.containers import create_capture_parser
from tcc.runtime.traffic.frames import SECOND_NS
from tcc.runtime.traffic.interface import BLOCK_BYTES
from tests.runtime.traffic import wire

BOUNDARY_WORDS = 0, 1, 2, 3, 6, 11, 12, 13, 16, 31, 32, 1 << 24, (1 << 24) + 1, 1 << 31, 2**32 - 1
BOUNDARY_WORDS += 0x0A0D0D0A, 0xA1B2C3D4
STATUS_OFFSET, FIRST_FRAME_OFFSET, LINK_OFFSET = 8, 48, 82


def generate_pcap(rng, order):
    frames = [
        (rng.uniform(0, 3), rng.randbytes(rng.choice([0, 0, 1, 14, 61])))
        for _ in range(rng.randrange(12))
    ]
    if rng.random() < 0.1:  # the patched format, whose records have 8 more bytes
        records = (struct.pack(order + "4I8x", 1, 2, len(data), 9) + data for _, data in frames)
        return struct.pack(order + "IHH8xII", 0xA1B2CD34, 2, 4, 99, 1) + b"".join(records)
    link, snap_bytes = rng.choice([1, 101]), rng.choice([None, 20])
    return wire.build_pcap(frames, link, order, rng.random() < 0.5, snap_bytes)


def generate_pcapng(rng, order):
    blocks, interface_count = [wire.build_section_block(order)], rng.choice([0, 1, 1, 1, 2, 3])
    for _ in range(interface_count):
        resolution = rng.choice([0, 3, 6, 9, 18, 0x80, 0x8A, 0xBE])
        offset_s = rng.choice([0, 0, 100, -100, 2**32 - 1, 1 - 2**32])
        blocks.append(wire.build_interface_block(rng.choice([1, 101]), resolution, offset_s, order))
    for _ in range(rng.randrange(12)):
        data, index = rng.randbytes(rng.choice([0, 1, 14, 61])), rng.randrange(interface_count or 1)
        old_header = struct.pack(order + "HH4I", index, 0, 1, 2, len(data), 70)
        choices = (
            wire.build_packet_block(data, rng.getrandbits(rng.choice([20, 51, 64])), index, order),
            wire.build_block(
                3, struct.pack(order + "I", rng.choice([len(data), 99])) + data, order
            ),
            wire.build_block(2, old_header + data, order),
            wire.build_block(5, data, order),
        )
        blocks += rng.choices(choices, [4, 1, 1, 1])
    return b"".join(blocks)


def generate_capture(rng):
    """Return one to three concatenated captures, with some words corrupted or the end cut off."""
    generate = rng.choice([generate_pcap, generate_pcapng])
    data = bytearray().join(generate(rng, rng.choice("<>")) for _ in range(rng.randint(1, 3)))
    for _ in range(rng.choice([0, 0, 1, 1, 3])):
        word = rng.choice([*BOUNDARY_WORDS, *[rng.randrange(130)] * 8, rng.getrandbits(32)])
        struct.pack_into(rng.choice("<>") + "I", data, rng.randrange(1, len(data) // 4) * 4, word)
    return bytes(data[: rng.randint(4, len(data))] if rng.random() < 0.2 else data)


def parse_in_chunks(data, chunk_bytes, kernels):
    """Yield the result for each chunk, whose allocation has no spare byte."""
    parser, start = create_capture_parser(data[:4], kernels), 0
    for end in range(chunk_bytes, len(data) + chunk_bytes, chunk_bytes):
        chunk = np.frombuffer(data[start:end], np.uint8).copy()
        frames, parsed_bytes, is_corrupt = parser.parse_frames(chunk.data)
        yield frames, parsed_bytes, is_corrupt
        if is_corrupt:
            return
        start += parsed_bytes


def compare_parsers(instance, case_count):
    kernels, frame_filter = load_record_kernels(instance), FrameFilter(instance, "len > 14")
    frame_count = corrupt_count = 0
    for seed in range(case_count):
        data = generate_capture(rng := Random(seed))
        chunk_bytes = rng.choice([37, 100, len(data)])
        results = (
            parse_in_chunks(data, chunk_bytes, parser_kernels) for parser_kernels in (kernels, None)
        )
        for (frames, *status), (expected_frames, *expected_status) in zip(*results, strict=True):
            rows = frames.records.tolist()
            assert (rows, status) == (expected_frames.records.tolist(), expected_status), seed
            assert frames.is_sorted == expected_frames.is_sorted, seed
            assert all(0 <= start <= end <= len(frames.data) for start, end, *_ in rows), seed
            if {row[-1] for row in rows} <= {1, 101}:
                matches = frame_filter.select_frames(frames).records.tolist()
                assert matches == [row for row in rows if row[2] > 14], seed
            frame_count, corrupt_count = frame_count + len(rows), corrupt_count + status[1]
    assert frame_count > 3 * case_count
    assert corrupt_count > case_count / 10


def write_ring_block(ring, block_index, frames):
    """Write a released TPACKET_V3 block of (time in ns, bytes, whether a VLAN tag was stripped)."""
    start, offset = block_index * BLOCK_BYTES, FIRST_FRAME_OFFSET
    struct.pack_into("3I", ring, start + STATUS_OFFSET, 1, len(frames), offset)
    for time_ns, data, is_tagged in frames:
        size = -(-(LINK_OFFSET + len(data)) // 8) * 8
        fields = size, *divmod(time_ns, SECOND_NS), len(data), len(data) + 7, 1 | is_tagged << 4
        layout = f"6IH{LINK_OFFSET - 26}x{len(data)}s"
        struct.pack_into(layout, ring, start + offset, *fields, LINK_OFFSET, data)
        offset += size


def list_ring_frames(reader, delay_ns):
    rows = []
    while frames := reader.read_frames(delay_ns):
        for start, end, wire_bytes, time_ns, link in frames.records.tolist():
            rows.append((time_ns, link, bytes(frames.data[start:end]), wire_bytes - (end - start)))
    return rows


def check_ring_merging(instance, case_count):
    """Fill the rings twice, with frames both older and newer than the merge delay."""
    hour_ns = 3600 * SECOND_NS
    for seed in range(case_count):
        rng, links = Random(seed), range(seed % 3 + 1)
        rings = [np.zeros(3 * BLOCK_BYTES, np.uint8) for _ in links]
        reader, now_ns = RingReader(instance, rings, list(links)), time.time_ns()
        for block_indices in (0, 1), (2, 0):
            expected = []
            for link, ring in enumerate(rings):
                ages_ns = sorted(
                    rng.randrange(hour_ns) + hour_ns * rng.choice([0, 2]) for _ in "abcdef"
                )
                frames = [
                    (now_ns - age_ns, rng.randbytes(rng.choice([0, 60, 9001])), rng.random() < 0.5)
                    for age_ns in reversed(ages_ns)
                ]
                first_count = rng.randint(0, len(frames))
                write_ring_block(ring, block_indices[0], frames[:first_count])
                write_ring_block(ring, block_indices[1], frames[first_count:])
                expected += [(ns, link, data, 7 + 4 * is_tagged) for ns, data, is_tagged in frames]
            expected.sort()
            # Until a ring runs empty, the order is certain however recent the frames are.
            last_times_ns = (max(row[0] for row in expected if row[1] == link) for link in links)
            limit_ns = max(min(last_times_ns), now_ns - 2 * hour_ns)
            early_rows = list_ring_frames(reader, 3 * hour_ns // 2)
            assert early_rows == [row for row in expected if row[0] <= limit_ns], seed
            assert early_rows + list_ring_frames(reader, 0) == expected, seed
            assert not any(ring[STATUS_OFFSET::BLOCK_BYTES].any() for ring in rings), seed


if __name__ == "__main__":
    library, count = ctypes.CDLL(sys.argv[1]), int(sys.argv[2])
    compare_parsers(library, count)
    check_ring_merging(library, count // 50)
