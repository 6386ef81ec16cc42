"""Assigns packets to flows, each of which ends a fixed time after its first packet."""

from typing import NamedTuple

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.traffic import tracker
from tcc.runtime.traffic.frames import Integers, Records
from tcc.runtime.traffic.headers import PACKET
from tcc.runtime.traffic.jit import select_kernel
from tcc.runtime.traffic.pools import grow_array
from tcc.runtime.traffic.tracker import Tracker, TrackerState

IGNORE, JOIN, OPEN_OR_JOIN = 0, 1, 2  # the action that a lookup may take on a flow
_CLOSED, _QUEUE = -1, 0
_COUNTERS = np.dtype([(name, np.int64) for name in ("max_open", "opened_count", "evicted_count")])


class Lookups(NamedTuple):
    """Holds a batch of tracker lookups as parallel arrays. A packet may have several lookups."""

    packets: Records
    rows: Integers  # of `packets`
    hashes: Integers  # two for each lookup
    is_tcp: NDArray[np.bool_]  # whether those are of a TCP connection's endpoints
    times_ns: Integers
    actions: Integers


@frozen(eq=False)
class FlowAssignments:
    """Holds the flow assigned to each lookup of a batch. No slot is reused within a batch."""

    slots: Integers  # 0 if there is no flow, or TENANT_OVERFLOW
    numbers: Integers  # flows are numbered from 0, as they open
    is_backward: NDArray[np.bool_]  # sent to the endpoint that opened its flow
    first_indices: Integers  # the lookups that opened a flow


class WindowTracker:
    def __init__(self, window_ns: int, max_open: int) -> None:
        self._tracker, self._counters = Tracker([window_ns], max_open), np.zeros(1, _COUNTERS)
        self._counters["max_open"], self._window_ns = max_open, window_ns
        self._numbers = np.zeros(0, np.int64)  # by slot
        self._evicted_numbers = [np.zeros(0, np.int64)]

    @property
    def opened_count(self) -> int:
        return int(self._counters["opened_count"][0])

    @property
    def evicted_count(self) -> int:
        return int(self._counters["evicted_count"][0])

    def is_open(self, slots: Integers, numbers: Integers) -> NDArray[np.bool_]:
        return np.asarray(self._numbers[slots] == numbers)

    def assign_flows(self, lookups: Lookups) -> FlowAssignments:
        count, first_number = len(lookups.rows), self.opened_count
        table = self._tracker.reserve_slots(count)
        self._numbers = grow_array(self._numbers, self._tracker.slot_count)
        slots, is_backward = np.zeros(count, np.int64), np.zeros(count, np.bool_)
        (first_indices, victims), evicted_count = np.empty((2, count), np.int64), self.evicted_count
        select_kernel(_track_packets, count)(
            (table, self._counters, self._numbers),
            (lookups, self._tracker.compute_buckets(lookups.hashes.reshape(-1, 2))),
            (slots, is_backward, first_indices, victims),
        )
        if self.evicted_count > evicted_count:
            self._evicted_numbers.append(victims[: self.evicted_count - evicted_count].copy())
        numbers = self._numbers[slots]
        self._numbers[self._tracker.release_slots()] = _CLOSED
        first_indices = first_indices[: self.opened_count - first_number]
        return FlowAssignments(slots, numbers, is_backward, first_indices)

    def expire_flows(self, time_ns: int) -> None:
        hashes, rows, is_tcp = np.zeros(2, np.int64), np.zeros(1, np.int64), np.zeros(1, np.bool_)
        actions, times_ns = np.full(1, IGNORE), np.full(1, time_ns)
        self.assign_flows(Lookups(np.zeros(1, PACKET), rows, hashes, is_tcp, times_ns, actions))

    def close_flows(self) -> None:
        self._tracker = Tracker([self._window_ns], int(self._counters["max_open"][0]))
        self._numbers[:] = _CLOSED

    def pop_evicted_numbers(self) -> Integers:
        """Return the numbers of the flows that were closed early since the last call."""
        numbers = np.concatenate(self._evicted_numbers)
        del self._evicted_numbers[1:]
        return numbers


def _track_packets(
    flows: tuple[TrackerState, Records, Integers],
    batch: tuple[Lookups, Integers],
    output_arrays: tuple[Integers, NDArray[np.bool_], Integers, Integers],
) -> None:
    table, all_counters, numbers = flows
    (packets, rows, hashes, is_tcp, times_ns, actions), buckets = batch
    slots, is_backward, first_indices, victims = output_arrays
    state, counters = table.states[0], all_counters[0]
    first_number, first_evicted = counters.opened_count, counters.evicted_count
    for index in range(len(actions)):
        now_ns = times_ns[index]
        if now_ns > state.now_ns:
            state.now_ns = now_ns
        while now_ns >= state.deadline_ns:
            slot = tracker.poll_timeouts(table)
            if not slot:
                break
            tracker.remove_entry(table, slot)
        if actions[index] == IGNORE:
            continue
        key = buckets[index], hashes[2 * index], hashes[2 * index + 1], is_tcp[index]
        packet = packets[rows[index]]
        slot, side = tracker.match_entry(table, key, packet)
        if not slot and actions[index] == OPEN_OR_JOIN:
            if state.size == counters.max_open:
                slot = tracker.get_oldest_slot(table, _QUEUE)
                tracker.remove_entry(table, slot)
                victims[counters.evicted_count - first_evicted] = numbers[slot]
                counters.evicted_count += 1
            slot = tracker.add_entry(table, key, packet, _QUEUE)
            numbers[slot] = counters.opened_count
            first_indices[counters.opened_count - first_number] = index
            counters.opened_count += 1
        slots[index], is_backward[index] = slot, side == 1
