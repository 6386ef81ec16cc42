"""Groups packets into flows, each a time window that starts with its first packet."""

from collections.abc import Iterator

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tcc.runtime.traffic import headers, moore, skips
from tcc.runtime.traffic.clock import Clock
from tcc.runtime.traffic.duplicates import HISTORY_SIZE, DuplicateFilter
from tcc.runtime.traffic.extraction import EVENT, EVICTED, SOURCE_OPENER, Extraction, create_events
from tcc.runtime.traffic.frames import Frames, Integers, Records
from tcc.runtime.traffic.headers import ACK, SERVICE, SYN, Endpoints, Packets
from tcc.runtime.traffic.links import DIRECTIONAL_BIT
from tcc.runtime.traffic.options import FlowOptions, Grouping
from tcc.runtime.traffic.packets import dissect_frames
from tcc.runtime.traffic.skips import CaptureStats
from tcc.runtime.traffic.tracker import TENANT_OVERFLOW, convert_to_ns
from tcc.runtime.traffic.windows import IGNORE, JOIN, OPEN_OR_JOIN, Lookups, WindowTracker

# These fields of each packet are kept until its flow ends, so that NumPy can reduce them at once.
_FLOW_PACKET = np.dtype(
    [(name, np.int64) for name in ("number", "time_ns")]
    + [("slot", np.int32), ("wire_bytes", np.uint32), ("payload_bytes", np.uint32)]
    + [("flags", np.uint8), ("is_backward", np.bool_)],
    align=True,
)
# `clock_offset_ns` converts elapsed time to timestamps.
_FLOW_START = np.dtype(
    [(name, np.int64) for name in ("number", "clock_offset_ns")]
    + [("slot", np.int32), ("file_index", np.int32), ("link", np.uint16), ("link_bytes", np.uint16)]
    + [("endpoints", np.uint32, (2, headers.ENDPOINT_WORDS))]
    + [("opener", np.uint8), ("opening_header", np.uint8, 4)],
    align=True,
)
_FLOWS_PER_CHUNK = min(1 << 13, moore.MAX_FLOWS)  # their columns stay in the CPU's cache


class FlowTable:
    """Groups batches of frames into flows, and returns each flow once, after its window ends."""

    def __init__(self, options: FlowOptions, history_size: int = HISTORY_SIZE) -> None:
        self._options = options
        self._tracker = WindowTracker(convert_to_ns(options.window_s), options.max_open)
        self._clock = _create_clock(options)
        self._duplicates = DuplicateFilter(history_size)
        self._packets, self._starts = [np.empty(0, _FLOW_PACKET)], [np.empty(0, _FLOW_START)]

    @property
    def event_count(self) -> int:
        """The number of flows opened so far, which is also the next flow's number."""
        return self._tracker.opened_count

    def process_frames(self, frames: Frames, packets: Packets | None = None) -> Extraction:
        """Add `frames` and return ended flows. Under load, a later call may return them."""
        packets = packets or dissect_frames(frames, decapsulate=self._options.decapsulate)
        records, group = packets.records, self._options.group
        statuses, initial_evictions = _compute_statuses(packets, group), self._tracker.evicted_count
        kept_rows = np.flatnonzero(statuses == skips.KEPT)
        statuses[self._duplicates.find_duplicates(frames, packets, kept_rows)] = skips.DUPLICATE
        rows, keys, actions = _build_keys(packets.endpoints, statuses == skips.KEPT, group)
        if group == "source":  # a server answers each subscriber in another tunnel
            records["tunnel"][records["tunnel"] & DIRECTIONAL_BIT != 0] = 0
        times_ns = self._clock.convert_timestamps(frames.records["time_ns"])
        hashes = packets.hashes if keys is packets.endpoints else headers.hash_endpoints(keys)
        is_tcp = headers.uses_tcp(keys)
        lookups = Lookups(records, rows, hashes.reshape(-1), is_tcp, times_ns[rows], actions)
        matches = self._tracker.assign_flows(lookups)
        statuses[rows[matches.slots == TENANT_OVERFLOW]] = skips.TOO_MANY_TENANTS

        indices, first_rows = matches.first_indices, rows[matches.first_indices]
        starts = np.zeros(len(indices), _FLOW_START)
        starts["number"], starts["slot"] = matches.numbers[indices], matches.slots[indices]
        starts["endpoints"], starts["file_index"] = keys[indices], frames.file_index
        starts["clock_offset_ns"] = frames.records["time_ns"][first_rows] - times_ns[first_rows]
        starts["link"] = frames.records["link"][first_rows]
        starts["link_bytes"] = records["ip"][first_rows] - records["origin"][first_rows]
        if group == "connection":
            _copy_opening_headers(starts, frames, records, first_rows)
        hits = np.flatnonzero(matches.slots > 0)
        entries, packet_rows = np.empty(len(hits), _FLOW_PACKET), rows[hits]
        entries["number"], entries["slot"] = matches.numbers[hits], matches.slots[hits]
        entries["is_backward"] = matches.is_backward[hits]
        entries["time_ns"] = times_ns[packet_rows]
        entries["wire_bytes"] = _compute_frame_sizes(frames, records, self._options)[packet_rows]
        for name in "payload_bytes", "flags":
            entries[name] = records[name][packet_rows]
        self._starts.append(starts)
        self._packets.append(entries)

        sizes = np.maximum(records["end"] - records["payload"], 0, dtype=np.int64)
        sizes[records["status"] != skips.KEPT] = 0
        duplicate_bytes = sizes.sum(where=statuses == skips.DUPLICATE)
        evictions = self._tracker.evicted_count - initial_evictions
        stats = skips.compute_stats(frames, statuses, sizes.sum(), duplicate_bytes, evictions)
        # Collecting scans every buffered packet, so it is deferred until half of them are new.
        if sum(map(len, self._packets[1:])) >= len(self._packets[0]):
            return self._collect_flows(stats)
        return _extract_flows(starts[:0], entries[:0], self._options, stats)

    def expire_events(self, timestamp_ns: int) -> Extraction:
        """Return the flows whose window has ended by `timestamp_ns`."""
        self._tracker.expire_flows(self._clock.convert_idle_timestamp(timestamp_ns))
        return self._collect_flows(CaptureStats())

    def flush(self) -> Iterator[Extraction]:
        """Close every open flow, and yield the remaining flows as one extraction."""
        self._tracker.close_flows()
        self._duplicates.clear()
        self._clock = _create_clock(self._options)
        yield self._collect_flows(CaptureStats())

    def _collect_flows(self, stats: CaptureStats) -> Extraction:
        starts, packets = self._pop_records(self._starts), self._pop_records(self._packets)
        evicted_numbers = self._tracker.pop_evicted_numbers()
        stats = evolve(stats, incomplete_count=len(evicted_numbers))
        flows = _extract_flows(starts, packets, self._options, stats)
        flows.events["damage"][np.searchsorted(flows.events["number"], evicted_numbers)] = EVICTED
        return flows

    def _pop_records(self, batches: list[Records]) -> Records:
        """Remove the records of ended flows from `batches`, and return them."""
        # NumPy copies opaque records whole, and structured ones field by field.
        dtype = batches[0].dtype
        raw_records = np.concatenate([batch.view(f"V{dtype.itemsize}") for batch in batches])
        records = raw_records.view(dtype)
        is_open = self._tracker.is_open(records["slot"], records["number"])
        batches[:] = [records.compress(is_open)]
        return records.compress(~is_open)


def _create_clock(options: FlowOptions) -> Clock:
    window_ns = convert_to_ns(options.window_s)
    return Clock(window_ns, jitter_ns=window_ns)  # each flow sorts its late packets


def _compute_statuses(packets: Packets, group: Grouping) -> Integers:
    """Return each packet's status. Only grouping by connection needs valid TCP or UDP headers."""
    statuses = packets.records["status"]
    if group == "connection":
        return np.where(statuses == skips.OTHER_PROTOCOL, skips.KEPT, statuses)
    return np.where(packets.endpoints[:, 0, SERVICE] != 0, skips.KEPT, statuses)


def _compute_frame_sizes(frames: Frames, packets: Records, options: FlowOptions) -> Integers:
    """Return frame sizes without tunnel headers, adjusted to `options.trained_link` if set."""
    origins = packets["origin"]
    if options.trained_link:
        link, link_bytes = options.trained_link
        origins = np.where(frames.records["link"] == link, origins, packets["ip"] - link_bytes)
    sizes: Integers = frames.records["start"] + frames.records["wire_bytes"] - origins
    return sizes.clip(0, moore.MAX_FRAME_BYTES)


def _copy_opening_headers(
    starts: Records, frames: Frames, packets: Records, rows: Integers
) -> None:
    """Keep the first transport bytes of each flow in `starts` that is neither TCP nor UDP."""
    indices = np.flatnonzero(packets["status"][rows] == skips.OTHER_PROTOCOL)
    openers, size = packets[rows[indices]], starts["opening_header"].shape[1]
    is_captured = openers["transport"] + size <= openers["end"]
    indices, offsets = indices[is_captured], openers["transport"][is_captured, None]
    starts["opener"][indices] = SOURCE_OPENER
    starts["opening_header"][indices] = np.asarray(frames.data)[offsets + np.arange(size)]


def _build_keys(
    endpoints: Endpoints, is_kept: NDArray[np.bool_], group: Grouping
) -> tuple[Integers, Endpoints, Integers]:
    """Return the packet row, the endpoint key and the permitted action of each tracker lookup."""
    rows, actions = np.arange(len(endpoints)), np.where(is_kept, OPEN_OR_JOIN, IGNORE)
    if group == "connection":
        return rows, endpoints, actions
    addresses = endpoints.copy()
    addresses[:, :, SERVICE] &= headers.VERSION_BITS
    if group == "pair":
        return rows, addresses, actions
    # A packet is forward in its source's flow, and backward in its destination's, if that is open.
    keys = np.zeros((2 * len(endpoints), 2, 5), np.uint32)
    keys[0::2, 0], keys[1::2, 1] = addresses[:, 0], addresses[:, 1]
    may_reply = is_kept & (addresses[:, 0] != addresses[:, 1]).any(axis=1)
    actions = np.column_stack([actions, np.where(may_reply, JOIN, IGNORE)])
    return rows.repeat(2), keys, actions.ravel()


def _extract_flows(
    starts: Records, packets: Records, options: FlowOptions, stats: CaptureStats
) -> Extraction:
    samples = np.empty((len(starts), len(moore.FLOW_FEATURES)), np.float32)
    events = np.empty(len(starts), EVENT)
    packets = packets.take(_argsort_numbers(packets["number"]))
    offsets = np.flatnonzero(np.diff(packets["number"], prepend=-1, append=-1))
    for first_index in range(0, len(starts), _FLOWS_PER_CHUNK):
        chunk = slice(first_index, first_index + _FLOWS_PER_CHUNK)
        bounds = offsets[first_index : chunk.stop + 1]
        samples[chunk], events[chunk] = _compute_samples(
            starts[chunk], packets[bounds[0] : bounds[-1]], bounds - bounds[0], options
        )
    return Extraction(samples, events, stats)


def _argsort_numbers(numbers: Integers) -> Integers:
    # One integer of both number and index sorts several times as fast as a stable argsort.
    ranks = numbers - numbers.min(initial=np.iinfo(np.int64).max)
    index_bits = len(numbers).bit_length()
    if int(ranks.max(initial=0)).bit_length() + index_bits >= 63:
        return np.argsort(numbers, kind="stable")
    keys: Integers = np.sort(ranks << index_bits | np.arange(len(numbers)))
    return keys & (1 << index_bits) - 1


def _order_late_packets(
    packets: Records, flows: Integers, is_sampled: NDArray[np.bool_]
) -> Records:
    """Sort each flow's sampled packets by time. Other late ones take their flow's latest time."""
    times_ns = packets["time_ns"]
    if not np.any((times_ns[1:] < times_ns[:-1]) & (flows[1:] == flows[:-1])):
        return packets
    distinct_times_ns, ranks = np.unique(times_ns, return_inverse=True)
    keys = flows * len(ranks) + ranks
    keys = np.where(is_sampled, keys, np.maximum.accumulate(keys))
    packets["time_ns"] = distinct_times_ns[keys % len(ranks)]
    return packets.take(np.argsort(keys, kind="stable"))


def _compute_samples(
    starts: Records, packets: Records, bounds: Integers, options: FlowOptions
) -> tuple[NDArray[np.float32], Records]:
    first_rows, last_rows, sizes = bounds[:-1], bounds[1:] - 1, np.diff(bounds)
    flows = np.arange(len(starts)).repeat(sizes)
    sample_ends = first_rows + (options.quartile_packets or len(packets))
    is_sampled = np.arange(len(packets)) < sample_ends.repeat(sizes)
    packets = _order_late_packets(packets, flows, is_sampled)
    is_reversed = _find_reversed_flows(packets, bounds, options.group)
    endpoints = starts["endpoints"]
    endpoints = np.where(is_reversed[:, None, None], endpoints[:, ::-1], endpoints)
    columns = moore.FlowPackets(
        flows,
        packets["time_ns"].copy(),
        packets["is_backward"] ^ is_reversed.repeat(sizes),
        is_sampled,
        *(packets[name].astype(np.int64) for name in ("wire_bytes", "payload_bytes", "flags")),
    )
    events = create_events(starts["number"], endpoints)
    events["start_ns"] = columns.times_ns[first_rows] + starts["clock_offset_ns"]
    events["end_ns"] = columns.times_ns[last_rows] + starts["clock_offset_ns"]
    for name in "file_index", "link", "link_bytes", "opening_header":
        events[name] = starts[name]
    events["opener"] = starts["opener"] << is_reversed  # SOURCE_OPENER becomes DESTINATION_OPENER
    events["packets"] = sizes
    events["payload_bytes"] = np.add.reduceat(columns.payload_bytes, first_rows)
    return moore.compute_features(columns, events["end_ns"] - events["start_ns"]), events


def _find_reversed_flows(packets: Records, bounds: Integers, group: Grouping) -> NDArray[np.bool_]:
    """Return whether each flow's source is the receiver of the packet that opened it.

    The source is the client of a connection's first handshake packet, or else the earliest sender.
    """
    is_reversed: NDArray[np.bool_] = packets["is_backward"][bounds[:-1]] & (group != "source")
    if group == "connection":
        rows = np.flatnonzero(packets["flags"] & SYN)
        flows, indices = np.unique(np.searchsorted(bounds, rows, "right") - 1, return_index=True)
        handshakes = packets.take(rows[indices])
        is_reversed[flows] = handshakes["is_backward"] ^ (handshakes["flags"] & ACK != 0)
    return is_reversed
