"""The state of each session's sample, and the operations on its bytes.

A session's sample ends after a number of bytes, and a packet sequence's after a number of packets.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.traffic import pools
from tcc.runtime.traffic.extraction import INTACT
from tcc.runtime.traffic.frames import Integers, Records
from tcc.runtime.traffic.jit import copy_array, jitable
from tcc.runtime.traffic.masks import mask_identifiers

UNKNOWN_SIDE = -1
NO_LIMIT = 1 << 62

SESSION = np.dtype(
    [
        ("number", np.int64),
        ("start_ns", np.int64),
        ("end_ns", np.int64),
        ("arrival_ns", np.int64),  # the elapsed time at the packet that is being added
        ("latest_ns", np.int64),  # the highest such time among a sequence's packets
        ("payload_bytes", np.int64),
        ("packet_count", np.int32),
        ("size", np.int32),  # of the sample, with the pending segments
        ("committed", np.int32),
        ("first_pending", np.int32),
        ("damage", np.int32),
        ("cut_size", np.int32),  # of the latest packet that the snap length cut
        ("file_index", np.int32),
        ("header_size", np.int32),  # in the sample, of the latest packet
        ("pending_count", np.int16),
        ("source_side", np.int8),
        ("has_handshake", np.uint8),
        ("is_reset", np.uint8),
        ("is_split", np.uint8),  # a merged packet of its sequence was split into wire segments
        ("is_coalesced", np.uint8),  # one could not be split
    ],
    align=True,
)
# `length` counts bytes of the stream, and `size` bytes of the sample, with any headers.
SEGMENT = np.dtype(
    [("arrival_ns", np.int64)]
    + [(name, np.int32) for name in ("start", "length", "ack", "size", "captured", "next")]
    + [(name, np.uint8) for name in ("side", "has_ack", "transport_header_bytes")],
    align=True,
)


class ReassemblyState(NamedTuple):  # the arrays and options of reassembly, passed to kernels
    sessions: Records
    streams: Records  # at 2 * slot + side
    segments: Records
    free_segments: Integers
    store: pools.RowStore
    scratch: NDArray[np.uint8]  # as long as a sample
    has_headers: bool
    is_masked: bool
    max_pending: int
    byte_limit: int  # a sample ends at one of these two, and the other is `NO_LIMIT`
    packet_limit: int
    sequence_length: int  # in packets; 0 unless the samples are packet sequences
    sequence_entries: Records  # at slot * sequence_length + position


@jitable
def is_past_end(samples: ReassemblyState, byte_count: int, packet_count: int) -> bool:
    """Return whether a sample with these counts has no capacity for another segment."""
    return byte_count >= samples.byte_limit or packet_count >= samples.packet_limit


@jitable
def is_full(samples: ReassemblyState, session: Any) -> bool:
    return bool(
        session.committed >= samples.byte_limit or session.packet_count >= samples.packet_limit
    )


@jitable
def is_full_with_pending(samples: ReassemblyState, session: Any) -> bool:
    packet_count = session.packet_count + session.pending_count
    return bool(session.size >= samples.byte_limit or packet_count >= samples.packet_limit)


@jitable
def record_damage(session: Any, damage: int) -> None:
    if session.damage == INTACT or damage < session.damage:
        session.damage = damage


@jitable
def insert_packet(
    samples: ReassemblyState,
    slot: int,
    offset: int,
    data: memoryview,
    packet: Any,
    skip: int,
    length: int,
) -> tuple[int, int]:
    """Insert the headers, if enabled, and `length` payload bytes from `skip` at sample `offset`.

    Return the number of bytes inserted, and how many of those were captured.
    """
    session, free_bytes = samples.sessions[slot], len(samples.scratch) - offset
    header_size = packet.payload - packet.ip if samples.has_headers else 0
    size, start = min(header_size + length, free_bytes), packet.payload + skip
    insert_zeros(samples, slot, offset, size)
    captured_bytes = 0
    if packet.end > packet.payload:  # otherwise even the headers may be cut
        captured_bytes = min(header_size + max(packet.end - start, 0), size)
        if header_size:
            headers = samples.scratch[: min(header_size, size)]
            copy_array(headers, data[packet.ip : packet.ip + len(headers)])
            if samples.is_masked:
                mask_identifiers(headers, data, packet.ip, packet.transport, packet.payload)
            pools.write_bytes(samples.store, slot, offset, headers)
        if captured_bytes > header_size:
            payload = data[start : start + captured_bytes - header_size]
            pools.write_bytes(samples.store, slot, offset + header_size, payload)
    if captured_bytes < size:
        session.cut_size = packet.end - packet.ip
    session.header_size = header_size
    return size, captured_bytes


@jitable
def insert_zeros(samples: ReassemblyState, slot: int, offset: int, count: int) -> None:
    session, sample_length = samples.sessions[slot], len(samples.scratch)
    if offset < session.size:
        tail = samples.scratch[: session.size - offset]
        pools.extract_bytes(samples.store, slot, offset, tail)
        kept_size = max(sample_length - offset - count, 0)
        pools.write_bytes(samples.store, slot, offset + count, tail[:kept_size])
    session.size = min(session.size + count, sample_length)


@jitable
def commit_bytes(
    samples: ReassemblyState, session: Any, side: int, size: int, captured_bytes: int, length: int
) -> None:
    if samples.sequence_length:  # `length` excludes any bytes past the sequence's last packet
        size = min(size, length)
    else:
        session.packet_count += 1
    size = min(size, len(samples.scratch) - session.committed)
    if captured_bytes < size:
        record_damage(session, session.cut_size)
    if session.source_side == UNKNOWN_SIDE:
        session.source_side = side
    session.committed += size
    session.payload_bytes += length
