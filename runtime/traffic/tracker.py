"""A hash table of conversations, in which kernels look up each packet's endpoints.

Each entry is also in one of a few queues, ordered by age, through which it times out or is evicted.
Queues are circular lists, whose sentinels are the first slots. Slot 0 also means "none".
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.traffic.frames import Integers, Records
from tcc.runtime.traffic.headers import ACK
from tcc.runtime.traffic.jit import jitable
from tcc.runtime.traffic.links import DIRECTIONAL_BIT
from tcc.runtime.traffic.options import MAX_TENANTS
from tcc.runtime.traffic.pools import RowPool, allocate_index, grow_array
from tcc.runtime.traffic.tcp import MAX_WINDOW, measure_distance

NO_TIMEOUT_NS, MAX_TIME_NS = 1 << 62, (1 << 63) - 1
TENANT_OVERFLOW = -1  # returned instead of a slot
_UNSET, _MAX_REPLY_COST = -1, 2 * MAX_WINDOW
_ENTRY = np.dtype(
    [(name, np.int64) for name in ("source_hash", "destination_hash", "time_ns")]
    + [(name, np.int32) for name in ("queue", "bucket", "next", "older", "newer")]
    # GTP-U and some VXLAN fabrics use another tunnel for each direction.
    + [("forward_tunnel", np.int32), ("backward_tunnel", np.int32), ("sequence", np.int32)],
    align=True,
)
_QUEUE = np.dtype([("timeout_ns", np.int64), ("size", np.int64)])
# No entry times out before `deadline_ns`.
_STATE = np.dtype([(name, np.int64) for name in ("now_ns", "deadline_ns", "size", "removed_count")])

Key = tuple[int, int, int, bool]  # a packet's bucket and endpoint hashes; whether they are TCP's


class TrackerState(NamedTuple):  # the arrays of a `Tracker`, passed to kernels
    states: Records
    queues: Records
    buckets: NDArray[np.int32]
    entries: Records
    free_slots: Integers
    removed_slots: Integers


class Tracker:
    """Allocates the hash table's arrays. Removed slots are reused only after `release_slots`."""

    def __init__(self, timeouts_ns: Sequence[int], capacity: int) -> None:
        """Create an empty table with a queue for each of `timeouts_ns`."""
        count = len(timeouts_ns)
        queues, entries = np.zeros(count, _QUEUE), np.zeros(count, _ENTRY)
        queues["timeout_ns"] = timeouts_ns
        entries["older"] = entries["newer"] = np.arange(count)
        self._pool, self._queues, self._states = RowPool(entries), queues, np.zeros(1, _STATE)
        self._buckets = np.zeros(1 << (capacity // 4).bit_length(), np.int32)
        self._removed_slots = np.zeros(0, np.int64)

    @property
    def slot_count(self) -> int:
        return len(self._pool.rows)

    def reserve_slots(self, free_slot_count: int) -> TrackerState:
        pool = self._pool.reserve_rows(free_slot_count)
        self._removed_slots = grow_array(self._removed_slots, self.slot_count)
        return TrackerState(self._states, self._queues, self._buckets, *pool, self._removed_slots)

    def release_slots(self) -> Integers:
        """Free the slots of the entries that were removed since the last call, and return them."""
        state = self._states[0]
        slots = self._removed_slots[: state["removed_count"]]
        self._pool.release_rows(slots)
        state["removed_count"] = 0
        return slots

    def drain_queues(self, queues: Sequence[int]) -> None:
        """Set the timeout of `queues` to 0, and disable the timeout of every other queue."""
        self._queues["timeout_ns"] = NO_TIMEOUT_NS
        self._queues["timeout_ns"][list(queues)] = self._states["deadline_ns"] = 0

    def compute_buckets(self, hashes: Integers) -> Integers:
        """Return a bucket for each pair of endpoint hashes, the same in both directions."""
        return (hashes[:, 0] + hashes[:, 1]) >> 32 & len(self._buckets) - 1


def convert_to_ns(timeout_s: float | None) -> int:
    return NO_TIMEOUT_NS if timeout_s is None else max(round(timeout_s * 1e9), 1)


@jitable
def match_entry(table: TrackerState, key: Key, packet: Any) -> tuple[int, int]:
    """Return the packet's slot (0 if none, or `TENANT_OVERFLOW`) and the sender's side.

    A match with an entry's first reply also sets the entry's `backward_tunnel`.
    """
    bucket, source_hash, destination_hash, is_tcp = key
    entries, slot, tunnel = table.entries, table.buckets[bucket] + 0, packet.tunnel
    best_slot, best_cost, tenant_count = 0, _MAX_REPLY_COST, 0
    while slot:
        entry = entries[slot]
        if entry.source_hash == source_hash and entry.destination_hash == destination_hash:
            if entry.forward_tunnel == tunnel:
                return slot, 0
            tenant_count += 1
        elif entry.source_hash == destination_hash and entry.destination_hash == source_hash:
            if entry.backward_tunnel == tunnel:
                return slot, 1
            tenant_count += 1
            if entry.backward_tunnel == _UNSET:
                cost = _compute_reply_cost(entry, packet, is_tcp)
                if cost <= best_cost:  # newer entries come first, so the oldest wins a tie
                    best_slot, best_cost = slot, cost
        slot = entry.next + 0
    if best_slot:
        entries[best_slot].backward_tunnel = tunnel
        return best_slot, 1
    return TENANT_OVERFLOW if tenant_count >= MAX_TENANTS else 0, 0


@jitable
def _compute_reply_cost(entry: Any, packet: Any, is_tcp: bool) -> int:
    """Return the cost of matching `packet` as the first reply of `entry`; 0 if tunnels match."""
    difference = entry.forward_tunnel ^ packet.tunnel
    if difference == 0:
        return 0
    cost = 1 if difference >> 24 == 0 else 2
    if is_tcp and packet.flags & ACK:
        return cost + 2 * abs(measure_distance(entry.sequence, packet.ack))
    if not is_tcp and entry.forward_tunnel & packet.tunnel & DIRECTIONAL_BIT:
        return cost
    return _MAX_REPLY_COST + 1


@jitable
def add_entry(table: TrackerState, key: Key, packet: Any, queue: int) -> int:
    slot = allocate_index(table.free_slots)
    entry = table.entries[slot]
    bucket, entry.source_hash, entry.destination_hash, _ = key
    entry.bucket, entry.next, table.buckets[bucket] = bucket, table.buckets[bucket], slot
    entry.forward_tunnel, entry.backward_tunnel = packet.tunnel, _UNSET
    entry.sequence = packet.sequence
    table.states[0].size += 1
    _enqueue_entry(table, slot, entry, queue)
    return slot


@jitable
def remove_entry(table: TrackerState, slot: int) -> None:
    entries, state = table.entries, table.states[0]
    entry = entries[slot]
    previous_slot = table.buckets[entry.bucket]
    if previous_slot == slot:
        table.buckets[entry.bucket] = entry.next
    else:
        while entries[previous_slot].next != slot:
            previous_slot = entries[previous_slot].next
        entries[previous_slot].next = entry.next
    _dequeue_entry(table, entry)
    table.removed_slots[state.removed_count] = slot
    state.removed_count += 1
    state.size -= 1


@jitable
def move_entry(table: TrackerState, slot: int, queue: int) -> None:
    """Move the entry at `slot` to the tail of `queue`, which restarts its timeout."""
    entries = table.entries
    entry = entries[slot]
    if entry.queue != queue:
        _dequeue_entry(table, entry)
        _enqueue_entry(table, slot, entry, queue)
        return
    entry.time_ns = table.states[0].now_ns
    if entry.newer != queue:  # the common case, which leaves the queue's size unchanged
        sentinel, older, newer = entries[queue], entry.older, entry.newer
        entries[older].newer, entries[newer].older = newer, older
        entry.older, entry.newer = sentinel.older, queue
        entries[sentinel.older].newer = sentinel.older = slot


@jitable
def get_oldest_slot(table: TrackerState, queue: int) -> int:
    """Return the slot of the oldest entry in `queue`, or 0 if it is empty."""
    slot: int = table.entries[queue].newer + 0
    return slot if slot != queue else 0


@jitable
def poll_timeouts(table: TrackerState) -> int:
    """Return the slot of an expired entry. If there is none, update the deadline and return 0."""
    state, deadline_ns = table.states[0], MAX_TIME_NS
    for queue in range(len(table.queues)):
        slot = get_oldest_slot(table, queue)
        if slot:
            expiry_ns = table.entries[slot].time_ns + table.queues[queue].timeout_ns
            if expiry_ns <= state.now_ns:
                return slot
            deadline_ns = min(deadline_ns, expiry_ns)
    state.deadline_ns = deadline_ns
    return 0


@jitable
def _dequeue_entry(table: TrackerState, entry: Any) -> None:
    entries, older, newer = table.entries, entry.older, entry.newer
    entries[older].newer, entries[newer].older = newer, older
    table.queues[entry.queue].size -= 1


@jitable
def _enqueue_entry(table: TrackerState, slot: int, entry: Any, queue: int) -> None:
    state, sentinel, queue_state = table.states[0], table.entries[queue], table.queues[queue]
    entry.time_ns, entry.queue = state.now_ns, queue
    entry.older, entry.newer = sentinel.older, queue
    table.entries[sentinel.older].newer = slot
    sentinel.older = slot
    if queue_state.size == 0:
        state.deadline_ns = min(state.deadline_ns, state.now_ns + queue_state.timeout_ns)
    queue_state.size += 1
