"""The session state machine, from a handshake or first payload to completion and removal.

The C front end's lifecycle.c implements the same rules.
"""

from typing import Any, NamedTuple

import numpy as np

from tcc.runtime.traffic import reassembly, tracker
from tcc.runtime.traffic.extraction import EVICTED, INTACT
from tcc.runtime.traffic.frames import SECOND_NS, Integers, Records
from tcc.runtime.traffic.headers import ENDPOINT_WORDS, PAIR_WORDS, SERVICE, Endpoints
from tcc.runtime.traffic.jit import jitable
from tcc.runtime.traffic.links import HASH_MULTIPLIER
from tcc.runtime.traffic.samples import (
    UNKNOWN_SIDE,
    ReassemblyState,
    is_full,
    is_full_with_pending,
    record_damage,
)
from tcc.runtime.traffic.tcp import reset_coverage, reset_stream

# The tracker's queues. Only OPEN and WAITING sessions hold a sample, and count against `max_open`.
HANDSHAKE = 0  # no payload yet
OPEN = 1
WAITING = 2  # full or closed, but a segment is missing
FINISHED = 3  # kept so that its later packets do not look like a new session
CLOSED = 4  # the same, once its connection has closed

WAIT_NS = 10 * SECOND_NS  # for a missing segment: three retransmission timeouts, from 1 s
MAX_EVICTED_DIGESTS = 64  # of finished sessions that were evicted from a full table

# `max_finished` limits the sessions that one call of the kernel may finish.
COUNTERS = np.dtype(
    [(name, np.int64) for name in ("max_open", "max_finished", "blocks_per_row", "file_index")]
    + [(name, np.int64) for name in ("session_count", "finished_count", "evicted_count")]
    + [(name, np.int64) for name in ("duplicate_bytes", "digest_count")]
)


class SessionState(NamedTuple):
    counters: Records
    connections: tracker.TrackerState
    samples: ReassemblyState
    coverages: Records  # at 2 * slot + side
    gaps: Records
    free_gaps: Integers
    finished_slots: Integers
    evicted_digests: Integers
    words: Endpoints  # the endpoints of each connection's first packet


@jitable
def has_free_capacity(table: SessionState) -> bool:
    """Return whether the table has the blocks, segments and output slots for one more packet."""
    counters, samples = table.counters[0], table.samples  # a packet can affect three sessions
    return bool(
        samples.store.free_blocks[0] >= 3 * counters.blocks_per_row
        and samples.free_segments[0] >= samples.max_pending
        and counters.finished_count < counters.max_finished
    )


@jitable
def is_connection_closed(samples: ReassemblyState, slot: int) -> bool:
    has_both_fins = samples.streams[2 * slot].has_fin and samples.streams[2 * slot + 1].has_fin
    return bool(has_both_fins or samples.sessions[slot].is_reset)


@jitable
def has_timeout(table: SessionState) -> bool:
    return bool(table.connections.queues[OPEN].timeout_ns != tracker.NO_TIMEOUT_NS)


@jitable
def has_ended(table: SessionState, slot: int) -> bool:
    """Return whether the connection is closed and a timeout is set; with none, sessions go on."""
    return is_connection_closed(table.samples, slot) and has_timeout(table)


@jitable
def add_connection(table: SessionState, key: tracker.Key, packet: Any) -> int:
    connections, max_open = table.connections, table.counters[0].max_open
    if connections.states[0].size == 2 * max_open:
        victim = tracker.get_oldest_slot(connections, CLOSED)
        # A SYN flood can take only half of the entries that hold no sample.
        if connections.queues[HANDSHAKE].size > max_open // 2:
            victim = tracker.get_oldest_slot(connections, HANDSHAKE)
        elif not victim:
            victim, counters = tracker.get_oldest_slot(connections, FINISHED), table.counters[0]
            index = counters.digest_count % MAX_EVICTED_DIGESTS
            table.evicted_digests[index] = _compute_digest(table, victim)
            counters.digest_count += 1
        _remove_connection(table, victim)
    slot = tracker.add_entry(connections, key, packet, HANDSHAKE)
    session = table.samples.sessions[slot]
    session.source_side, session.has_handshake = UNKNOWN_SIDE, 0
    return slot


@jitable
def open_session(table: SessionState, slot: int, timestamp_ns: int) -> None:
    counters, connections = table.counters[0], table.connections
    if connections.queues[OPEN].size + connections.queues[WAITING].size == counters.max_open:
        victim = tracker.get_oldest_slot(connections, WAITING)
        if not victim:
            victim = tracker.get_oldest_slot(connections, OPEN)
            record_damage(table.samples.sessions[victim], EVICTED)
        _finish_session(table, victim)
        counters.evicted_count += 1
    tracker.move_entry(connections, slot, OPEN)
    session = table.samples.sessions[slot]
    session.number, session.file_index = counters.session_count, counters.file_index
    session.size = session.committed = session.packet_count = session.payload_bytes = 0
    session.start_ns, session.end_ns, session.damage = timestamp_ns, timestamp_ns, INTACT
    session.is_split = session.is_coalesced = 0
    counters.session_count += 1
    if counters.digest_count and not session.has_handshake:
        digest = _compute_digest(table, slot)
        for index in range(min(counters.digest_count, MAX_EVICTED_DIGESTS)):
            if table.evicted_digests[index] == digest:  # the rest of an earlier session
                session.damage = EVICTED


@jitable
def _compute_digest(table: SessionState, slot: int) -> int:
    """Return a 16-bit hash of a connection's endpoints, the same in both directions."""
    digest = 0
    for start in range(slot * PAIR_WORDS, (slot + 1) * PAIR_WORDS, ENDPOINT_WORDS):
        value = table.words[start + SERVICE] & 0xFFFF
        for index in range(start, start + SERVICE):
            value = (value ^ table.words[index]) * HASH_MULTIPLIER & 0xFFFFFFFF
        digest += value >> 16
    return digest & 0xFFFF


@jitable
def finish_if_complete(table: SessionState, slot: int, queue: int) -> None:
    samples, session = table.samples, table.samples.sessions[slot]
    is_closed = has_ended(table, slot)
    if session.pending_count:
        reassembly.commit_ready_segments(samples, slot, is_closed)
    if not is_closed and not is_full_with_pending(samples, session):
        return
    if is_full(samples, session) or not (
        session.pending_count or reassembly.has_outstanding_bytes(samples, slot)
    ):
        _finish_session(table, slot)
    elif queue == OPEN:
        tracker.move_entry(table.connections, slot, WAITING)


@jitable
def _finish_session(table: SessionState, slot: int) -> None:
    _emit_session(table, slot)
    tracker.move_entry(table.connections, slot, CLOSED if has_ended(table, slot) else FINISHED)


@jitable
def _emit_session(table: SessionState, slot: int) -> None:
    counters = table.counters[0]
    reassembly.commit_all_segments(table.samples, slot)
    table.finished_slots[counters.finished_count] = slot
    counters.finished_count += 1


@jitable
def expire_session(table: SessionState, slot: int) -> None:
    connections = table.connections
    idle_ns = connections.states[0].now_ns - connections.entries[slot].time_ns
    if idle_ns < connections.queues[OPEN].timeout_ns:  # only its wait for a segment is over
        _finish_session(table, slot)
    else:
        _remove_connection(table, slot)


@jitable
def end_connection(table: SessionState, slot: int) -> int:
    """End the connection. Return `slot` if no timeout is set and it has a session, or else 0."""
    queue = table.connections.entries[slot].queue
    if has_timeout(table) or queue == HANDSHAKE:
        _remove_connection(table, slot)
        return 0
    if queue < FINISHED:
        reassembly.commit_all_segments(table.samples, slot)
        if is_full(table.samples, table.samples.sessions[slot]):
            _finish_session(table, slot)
    _reset_streams(table, slot)
    return slot


@jitable
def _remove_connection(table: SessionState, slot: int) -> None:
    queue = table.connections.entries[slot].queue
    if queue in (OPEN, WAITING):
        _emit_session(table, slot)
    _reset_streams(table, slot)
    tracker.remove_entry(table.connections, slot)


@jitable
def _reset_streams(table: SessionState, slot: int) -> None:
    table.samples.sessions[slot].is_reset = 0
    for index in range(2 * slot, 2 * slot + 2):
        reset_stream(table.samples.streams[index])
        reset_coverage(table.coverages[index], table.gaps, table.free_gaps)
