"""Records each session's packets in the order that reassembly commits them, as a packet sequence.

The firmware's sequence.c implements the same rules.
"""

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.traffic.frames import Records
from tcc.runtime.traffic.jit import jitable
from tcc.runtime.traffic.options import SequenceOptions
from tcc.runtime.traffic.samples import ReassemblyState
from tcc.runtime.traffic.segmentation import infer_segment_size
from tcc.runtime.traffic.sequences import (
    GAP_UNIT_NS,
    MAX_GAP_MS,
    MAX_PACKET_SIZE,
    encode_gaps_ms,
    encode_sizes,
)

# `size` is negative for side 1, since a late handshake can still change which side is the client.
SEQUENCE_ENTRY = np.dtype([("size", np.int32), ("gap_ms", np.int32)])


@jitable
def append_to_sequence(
    samples: ReassemblyState, slot: int, side: int, length: int, transport_bytes: int, time_ns: int
) -> int:
    """Append `length` bytes of payload as wire packets, and return how many of the bytes fit.

    `transport_bytes` includes the transport header.
    """
    session, count = samples.sessions[slot], samples.sequence_length
    if not length or session.packet_count == count:
        return 0
    stream, peer = samples.streams[2 * slot + side], samples.streams[2 * slot + 1 - side]
    segment_size = infer_segment_size(stream, peer, length, transport_bytes)
    if not segment_size:
        segment_size, session.is_coalesced = length, 1
    elif segment_size < length:
        session.is_split = 1
    gap_ms = 0
    if not session.packet_count:
        session.latest_ns = time_ns
    elif time_ns > session.latest_ns:
        gap_ms = min((time_ns - session.latest_ns + GAP_UNIT_NS // 2) // GAP_UNIT_NS, MAX_GAP_MS)
        session.latest_ns = time_ns
    appended_bytes = 0
    while appended_bytes < length and session.packet_count < count:
        entry = samples.sequence_entries[slot * count + session.packet_count]
        size = min(segment_size, length - appended_bytes)
        entry.size, entry.gap_ms = min(size, MAX_PACKET_SIZE) * (1 - 2 * side), gap_ms
        appended_bytes, gap_ms = appended_bytes + size, 0
        session.packet_count += 1
    return appended_bytes


def encode_sequences(
    entries: Records, payloads: NDArray[np.uint8], sessions: Records, options: SequenceOptions
) -> NDArray[np.uint8]:
    """Return the rows of finished `sessions`, from their (n, count) `entries` and `payloads`."""
    is_packet = np.arange(options.count) < sessions["packet_count"][:, None]
    signs = np.where(sessions["source_side"] == 1, -1, 1)[:, None]
    parts = [encode_sizes(entries["size"] * signs * is_packet)]
    if options.gaps:
        parts.append(encode_gaps_ms(entries["gap_ms"] * is_packet))
    # Bytes after the committed ones belong to packets past the end of the sequence.
    parts.append(payloads * (np.arange(options.length) < sessions["committed"][:, None]))
    return np.concatenate(parts, axis=1)
