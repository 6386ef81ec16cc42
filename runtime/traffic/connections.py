"""The kernel that applies each packet to its connection and its session.

The C front end's lifecycle.c implements the same rules.
"""

from typing import Any, NamedTuple

from tcc.runtime.traffic import lifecycle, reassembly, segmentation, skips, tcp, tracker
from tcc.runtime.traffic.extraction import LOST_SEGMENT
from tcc.runtime.traffic.frames import SECOND_NS, Integers, Records
from tcc.runtime.traffic.headers import ACK, FIN, PAIR_WORDS, RST, SYN, Endpoints
from tcc.runtime.traffic.jit import copy_array, jitable, read_be16
from tcc.runtime.traffic.lifecycle import CLOSED, FINISHED, HANDSHAKE, OPEN, WAITING, SessionState
from tcc.runtime.traffic.samples import record_damage

REUSE_NS = 2 * SECOND_NS  # after a close, the same SYN again is a new connection
_CONTROL_FLAGS = SYN | FIN | RST


class PacketBatch(NamedTuple):
    data: memoryview
    packets: Records
    words: Endpoints
    hashes: Integers
    is_tcp: Any
    statuses: Any  # updated by the kernel for the packets that it skips
    buckets: Integers  # negative for a packet that only advances the clock
    times_ns: Integers  # elapsed
    timestamps_ns: Integers


def process_packets(table: SessionState, batch: PacketBatch, index: int) -> int:
    """Process `batch` from `index` until it ends or capacity runs out. Return the next index."""
    connections, packets, hashes = table.connections, batch.packets, batch.hashes
    state, times_ns, buckets = connections.states[0], batch.times_ns, batch.buckets
    count, is_tcp, has_capacity = len(times_ns), batch.is_tcp, True
    while index < count and has_capacity:
        now_ns, bucket = times_ns[index], buckets[index]
        if now_ns > state.now_ns:
            state.now_ns = now_ns
        if now_ns >= state.deadline_ns:
            slot = tracker.poll_timeouts(connections)
            if slot:
                lifecycle.expire_session(table, slot)
                has_capacity = lifecycle.has_free_capacity(table)
                continue
        if bucket >= 0:
            packet = packets[index]
            key = bucket, hashes[2 * index], hashes[2 * index + 1], is_tcp[index]
            slot, side = tracker.match_entry(connections, key, packet)
            if slot == tracker.TENANT_OVERFLOW:
                batch.statuses[index] = skips.TOO_MANY_TENANTS
            elif not _try_fast_path(table, slot, side, packet, is_tcp[index]):
                has_capacity = _process_packet(table, batch, index, key, slot, side)
        index += 1
    return index


@jitable
def _try_fast_path(table: SessionState, slot: int, side: int, packet: Any, is_tcp: bool) -> bool:
    """Process the packet if it adds no bytes to a sample, and return whether it was processed."""
    length, index = packet.payload_bytes, 2 * slot + side
    if packet.flags & _CONTROL_FLAGS:
        return False
    if not slot:
        return not length
    queue = table.connections.entries[slot].queue
    if not length:  # a bare ACK matters only if it shows that bytes are missing
        if queue >= FINISHED:
            return True
        sender, peer = table.samples.streams[index], table.samples.streams[index ^ 1]
        return bool(sender.is_seen and sender.end == packet.sequence and peer.end == packet.ack)
    if queue != FINISHED:
        return False
    if is_tcp:
        coverage, stream = table.coverages[index], table.samples.streams[index]
        start = packet.sequence
        if stream.end != start or stream.has_fin or not stream.is_seen:
            return False
        if coverage.low == coverage.high:  # these are its first bytes
            coverage.low = start
        elif coverage.high != start:
            return False
        coverage.high = stream.end = start + length
        peer = table.samples.streams[index ^ 1]
        is_acknowledged = peer.end != packet.ack and packet.flags & ACK and peer.is_seen
        if is_acknowledged and table.samples.sessions[slot].has_handshake:
            tcp.extend_stream(peer, packet.ack)
    tracker.move_entry(table.connections, slot, FINISHED)
    return True


@jitable
def _process_packet(
    table: SessionState, batch: PacketBatch, index: int, key: tracker.Key, slot: int, side: int
) -> bool:
    """Apply packet `index` to its connection, and return whether the table has capacity left."""
    connections, samples, packet = table.connections, table.samples, batch.packets[index]
    flags, length, captured_bytes = packet.flags, packet.payload_bytes, packet.end - packet.payload
    is_tcp, is_sequence = batch.is_tcp[index], samples.sequence_length != 0
    has_payload = length > 0 if is_sequence else captured_bytes > 0
    sequence, ack = packet.sequence + (1 if flags & SYN else 0), packet.ack + 0
    may_be_new = is_tcp and slot != 0 and (length != 0 or flags & SYN != 0)
    is_new = may_be_new and _is_new_connection(table, slot, side, packet, sequence, ack)
    if is_new:
        slot = lifecycle.end_connection(table, slot)
    if not slot and not has_payload and not flags & SYN:
        return lifecycle.has_free_capacity(table)
    if length == 1 and flags == ACK and _is_keep_alive(table, slot, side, batch.data, packet):
        table.counters[0].duplicate_bytes += max(captured_bytes, 0)
        batch.statuses[index] = skips.DUPLICATE
        return lifecycle.has_free_capacity(table)
    if not slot:
        slot, side = lifecycle.add_connection(table, key, packet), 0
        endpoints = batch.words[index * PAIR_WORDS : (index + 1) * PAIR_WORDS]
        copy_array(table.words[slot * PAIR_WORDS : (slot + 1) * PAIR_WORDS], endpoints)
    session, queue = samples.sessions[slot], connections.entries[slot].queue + 0
    is_in_window = not is_tcp or _update_streams(table, slot, side, packet, sequence, ack)
    if is_sequence and flags & SYN:
        segmentation.record_mss(samples.streams[2 * slot + side], batch.data, packet)

    if has_payload and queue == HANDSHAKE:
        lifecycle.open_session(table, slot, batch.timestamps_ns[index])
        queue = OPEN
    elif queue == FINISHED and flags & (FIN | RST) and lifecycle.has_ended(table, slot):
        tracker.move_entry(connections, slot, CLOSED)
    elif queue != WAITING and (length or (flags & SYN and queue == HANDSHAKE)):
        tracker.move_entry(connections, slot, queue)
    if is_tcp and length and is_in_window:
        coverage = table.coverages[2 * slot + side]
        new_bytes = tcp.update_coverage(coverage, table.gaps, table.free_gaps, sequence, length)
        if new_bytes != length and has_payload:
            table.counters[0].duplicate_bytes += min(length - new_bytes, max(captured_bytes, 0))
            if new_bytes == 0:
                batch.statuses[index] = skips.DUPLICATE
    if queue != OPEN and queue != WAITING:
        return not is_new or lifecycle.has_free_capacity(table)

    is_added, session.arrival_ns = not is_tcp, batch.times_ns[index]
    if not is_tcp:  # the UDP length of a first fragment covers the whole datagram
        datagram_bytes = max(read_be16(batch.data, packet.transport + 4) - 8, length)
        reassembly.append_packet(samples, slot, side, batch.data, packet, datagram_bytes)
    elif length and is_in_window:
        header = sequence, ack, flags & ACK != 0
        is_added = reassembly.add_segment(samples, slot, side, batch.data, packet, header)
    elif length:  # spurious if its stream has bytes; otherwise the only sign of a loss
        stream = samples.streams[2 * slot + side]
        if not session.has_handshake or stream.next == stream.start:
            record_damage(session, LOST_SEGMENT)
    if is_added:
        session.start_ns = min(session.start_ns, batch.timestamps_ns[index])
        session.end_ns = max(session.end_ns, batch.timestamps_ns[index])
    lifecycle.finish_if_complete(table, slot, queue)
    return lifecycle.has_free_capacity(table)


@jitable
def _is_keep_alive(
    table: SessionState, slot: int, side: int, data: memoryview, packet: Any
) -> bool:
    """Return whether a one-byte segment is a keep-alive probe that repeats no captured byte."""
    may_be_zero: bool = packet.end <= packet.payload or data[packet.payload] == 0
    if not table.samples.sequence_length:
        return not slot and may_be_zero and lifecycle.has_timeout(table)
    if slot and table.connections.entries[slot].queue >= FINISHED:
        return False
    stream = table.samples.streams[2 * slot + side]
    if not slot or not stream.is_seen:
        return may_be_zero
    distance = tcp.measure_distance(stream.start, packet.sequence)
    return bool(distance == -1 or (distance == 0 and may_be_zero and not stream.is_anchored))


@jitable
def _is_new_connection(
    table: SessionState, slot: int, side: int, packet: Any, sequence: int, ack: int
) -> bool:
    """Return whether the packet reuses the endpoints of an earlier connection."""
    streams, entry = table.samples.streams, table.connections.entries[slot]
    stream, peer = streams[2 * slot + side], streams[2 * slot + 1 - side]
    if packet.flags & SYN:
        if packet.flags & ACK:  # a client with a fixed first sequence number has reconnected
            is_stale = stream.has_syn != 0 and tcp.measure_distance(stream.start, sequence) != 0
        else:
            idle_ns = table.connections.states[0].now_ns - entry.time_ns
            is_stale = entry.queue == HANDSHAKE or idle_ns >= REUSE_NS or not stream.is_seen
        if is_stale and lifecycle.is_connection_closed(table.samples, slot):
            return True
        return tcp.is_new_handshake(stream, peer, packet.flags, sequence, ack)
    is_past_fin = stream.has_fin != 0 and tcp.measure_distance(stream.end, sequence) > 1
    if not is_past_fin and not tcp.is_outside_window(stream, sequence):
        return False
    return entry.queue == HANDSHAKE or lifecycle.is_connection_closed(table.samples, slot)


@jitable
def _update_streams(
    table: SessionState, slot: int, side: int, packet: Any, sequence: int, ack: int
) -> bool:
    """Record the segment in both streams, and return whether it is inside its stream's window."""
    session, streams, flags = table.samples.sessions[slot], table.samples.streams, packet.flags
    stream, peer = streams[2 * slot + side], streams[2 * slot + 1 - side]
    if flags & SYN:
        queue = table.connections.entries[slot].queue
        tcp.anchor_stream(stream, sequence, queue == HANDSHAKE)
        if flags & ACK:
            tcp.anchor_stream(peer, ack, False)
        if not session.has_handshake and queue < FINISHED:
            session.source_side = 1 - side if flags & ACK else side
        stream.has_syn = session.has_handshake = 1
    if tcp.is_outside_window(stream, sequence):
        return False
    if flags & RST:
        session.is_reset = 1
    tcp.record_segment(stream, flags, sequence, packet.payload_bytes)
    if flags & ACK and peer.is_seen and (session.has_handshake or flags & (FIN | RST)):
        tcp.extend_stream(peer, ack)
    return True
