"""Reassembles each session's sample from its packets, regardless of their order of arrival.

A sample holds committed bytes, whose offsets are final, and then the bytes of a list of pending TCP
segments. A segment follows the earlier bytes of its own stream and the bytes that it acknowledges;
segments that crossed in flight keep their order of arrival. The first pending segment is committed
once nothing that precedes it is missing, or else by force, with zeros for the missing bytes. The
firmware's reassembly.c implements the same rules.
"""

from typing import Any

from tcc.runtime.traffic import pools, tcp
from tcc.runtime.traffic.extraction import LOST_SEGMENT
from tcc.runtime.traffic.frames import Records
from tcc.runtime.traffic.jit import jitable
from tcc.runtime.traffic.samples import (
    ReassemblyState,
    commit_bytes,
    insert_packet,
    insert_zeros,
    is_full,
    is_full_with_pending,
    is_past_end,
    record_damage,
)
from tcc.runtime.traffic.sequence_rows import append_to_sequence
from tcc.runtime.traffic.tcp import MAX_WINDOW, measure_distance

MAX_PENDING = 64  # segments of one session; with that many, the first is committed by force


@jitable
def append_packet(
    samples: ReassemblyState, slot: int, side: int, data: memoryview, packet: Any, length: int
) -> None:
    session = samples.sessions[slot]
    size, captured_bytes = insert_packet(samples, slot, session.size, data, packet, 0, length)
    if samples.sequence_length:
        transport_bytes = packet.payload - packet.transport + packet.payload_bytes
        length = append_to_sequence(
            samples, slot, side, length, transport_bytes, session.arrival_ns
        )
    commit_bytes(samples, session, side, size, captured_bytes, length)


@jitable
def add_segment(
    samples: ReassemblyState,
    slot: int,
    side: int,
    data: memoryview,
    packet: Any,
    header: tuple[int, int, bool],
) -> bool:
    """Insert the segment's new bytes into the session's sample, and return whether there were any.

    `header` is (the payload's sequence number, the acknowledgement number, whether ACK is set).
    """
    session, stream = samples.sessions[slot], samples.streams[2 * slot + side]
    segments = samples.segments
    (sequence, ack, has_ack), length = header, packet.payload_bytes
    peer = samples.streams[2 * slot + 1 - side]
    is_in_order = stream.next == sequence and peer.next == ack and not session.pending_count
    if is_in_order and stream.is_anchored and peer.is_anchored:  # as most segments are
        append_packet(samples, slot, side, data, packet, length)
        stream.next += length
        return True
    is_added, skip = False, 0
    while not is_full(samples, session):
        if stream.is_anchored:
            skip = max(skip, measure_distance(sequence, stream.next))
        skip, end = _find_missing_range(segments, session, side, sequence, skip, length)
        if skip >= end:
            break
        predecessor, offset, position = _find_position(
            segments, session, side, sequence + skip, ack, has_ack
        )
        if is_past_end(samples, offset, position):
            break
        offset = min(offset, len(samples.scratch))  # a sequence continues after its last byte
        index = pools.allocate_index(samples.free_segments)
        segment = segments[index]
        segment.start, segment.length, segment.side = sequence + skip, end - skip, side
        segment.ack, segment.has_ack, segment.arrival_ns = ack, has_ack, session.arrival_ns
        segment.transport_header_bytes = packet.payload - packet.transport
        segment.size, segment.captured = insert_packet(
            samples, slot, offset, data, packet, skip, end - skip
        )
        if predecessor:
            segment.next, segments[predecessor].next = segments[predecessor].next, index
        else:
            segment.next, session.first_pending = session.first_pending, index
        session.pending_count += 1
        if segment.next:
            _drop_excess_segments(samples, session, index, offset + segment.size, position + 1)
        if session.pending_count == samples.max_pending:
            _commit_first_segment(samples, slot)
        is_added, skip = True, end
        if skip == length:
            break
    return is_added


@jitable
def commit_ready_segments(samples: ReassemblyState, slot: int, is_closed: bool) -> None:
    """Commit the pending segments that have no missing bytes before them."""
    session = samples.sessions[slot]
    while session.pending_count:
        segment = samples.segments[session.first_pending]
        stream = samples.streams[2 * slot + segment.side]
        peer = samples.streams[2 * slot + 1 - segment.side]
        # Without a handshake an earlier segment may yet come, so wait while that delays nothing.
        is_due = is_closed or is_full_with_pending(samples, session)
        if not is_due and not (stream.is_anchored and peer.is_anchored):
            break
        if 0 < measure_distance(stream.next, segment.start) <= MAX_WINDOW:
            break
        if peer.is_anchored and _count_acknowledged_gap(segment, peer):
            break
        _commit_first_segment(samples, slot)


@jitable
def commit_all_segments(samples: ReassemblyState, slot: int) -> None:
    """Commit all pending segments, zero-filling gaps, and record `LOST_SEGMENT` for any loss."""
    session = samples.sessions[slot]
    while session.pending_count:
        _commit_first_segment(samples, slot)
    if not is_full(samples, session) and has_outstanding_bytes(samples, slot):
        record_damage(session, LOST_SEGMENT)


@jitable
def has_outstanding_bytes(samples: ReassemblyState, slot: int) -> bool:
    stream, peer = samples.streams[2 * slot], samples.streams[2 * slot + 1]
    return tcp.count_outstanding_bytes(stream) + tcp.count_outstanding_bytes(peer) > 0


@jitable
def _find_missing_range(
    segments: Records, session: Any, side: int, sequence: int, skip: int, length: int
) -> tuple[int, int]:
    """Return the first payload range (start, end) from `skip` that no pending segment covers."""
    index = session.first_pending
    while index:
        segment = segments[index]
        if segment.side == side:
            start = measure_distance(sequence, segment.start)
            if start > skip:
                return skip, min(start, length)
            skip = max(skip, start + segment.length)
        index = segment.next
    return skip, length


@jitable
def _find_position(
    segments: Records, session: Any, side: int, start: int, ack: int, has_ack: bool
) -> tuple[int, int, int]:
    """Return a new segment's predecessor (0 if none), and the byte and packet counts before it."""
    predecessor, offset, is_found = 0, session.committed + 0, False
    index, end = session.first_pending + 0, offset
    position = packet_count = session.packet_count + 0
    while index:
        segment = segments[index]
        end, packet_count = end + segment.size, packet_count + 1
        if segment.side == side:
            is_found = measure_distance(start, segment.start) > 0
        elif segment.has_ack and 0 < measure_distance(start, segment.ack) <= MAX_WINDOW:
            # Two segments that acknowledge each other come from a retransmission or a generator.
            is_mutual = has_ack and measure_distance(segment.start, ack) > 0
            is_found = is_found or session.has_handshake != 0 or not is_mutual
        if not is_found:
            predecessor, offset, position = index, end, packet_count
        index = segment.next + 0
    return predecessor, offset, position


@jitable
def _drop_excess_segments(
    samples: ReassemblyState, session: Any, index: int, byte_count: int, packet_count: int
) -> None:
    """Drop the pending segments past the sample's end. The counts include segment `index`."""
    segment = samples.segments[index]
    while segment.next and not is_past_end(samples, byte_count, packet_count):
        segment = samples.segments[segment.next]
        byte_count, packet_count = byte_count + segment.size, packet_count + 1
    index, segment.next = segment.next + 0, 0
    while index:
        pools.release_index(samples.free_segments, index)
        session.pending_count -= 1
        index = samples.segments[index].next + 0


@jitable
def _count_acknowledged_gap(segment: Any, peer: Any) -> int:
    """Return the number of uncommitted bytes of the `peer` stream that `segment` acknowledges."""
    gap = measure_distance(peer.next, segment.ack)
    if not segment.has_ack or not 0 < gap <= MAX_WINDOW:
        return 0
    return max(min(gap, measure_distance(peer.next, peer.end)), 0) if peer.has_fin else gap


@jitable
def _commit_first_segment(samples: ReassemblyState, slot: int) -> None:
    session = samples.sessions[slot]
    index = session.first_pending + 0
    segment = samples.segments[index]
    stream = samples.streams[2 * slot + segment.side]
    peer = samples.streams[2 * slot + 1 - segment.side]
    if segment.has_ack and not peer.is_anchored:
        if not peer.is_seen and session.has_handshake:
            tcp.begin_stream(peer, segment.ack)
        peer.next, peer.is_anchored = segment.ack, session.has_handshake
    if segment.has_ack and session.has_handshake:
        tcp.extend_stream(peer, segment.ack)
    stream_gap = max(measure_distance(stream.next, segment.start), 0) if stream.is_anchored else 0
    peer_gap = _count_acknowledged_gap(segment, peer)
    if peer_gap:
        peer_gap = min(peer_gap, tcp.count_outstanding_bytes(peer))
    if stream_gap or peer_gap:
        # Each gap counts as one packet, with the latest packet's header size.
        size = stream_gap + peer_gap + session.header_size * ((stream_gap > 0) + (peer_gap > 0))
        size = min(size, len(samples.scratch) - session.committed)
        insert_zeros(samples, slot, session.committed, size)
        session.committed += size
        peer.next += peer_gap
        record_damage(session, LOST_SEGMENT)
    stream.next, stream.is_anchored = segment.start + segment.length, 1
    length = segment.length + 0
    if samples.sequence_length:
        length = _append_segment(samples, slot, segment, stream_gap, peer_gap)
    commit_bytes(samples, session, segment.side, segment.size, segment.captured, length)
    if stream_gap or peer_gap or session.is_split:
        _drop_excess_segments(samples, session, index, session.committed, session.packet_count)
    session.first_pending = segment.next
    session.pending_count -= 1
    pools.release_index(samples.free_segments, index)


@jitable
def _append_segment(
    samples: ReassemblyState, slot: int, segment: Any, stream_gap: int, peer_gap: int
) -> int:
    """Append a segment to the sequence, after the packets that the missing bytes would fill."""
    appended_bytes = 0
    for side, length in (
        (1 - segment.side, peer_gap),
        (segment.side + 0, stream_gap),
        (segment.side + 0, segment.length + 0),
    ):
        appended_bytes = append_to_sequence(
            samples, slot, side, length, length + segment.transport_header_bytes, segment.arrival_ns
        )
    return appended_bytes
