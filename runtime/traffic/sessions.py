"""Groups packets into sessions, and keeps the first bytes or the packet sequence of each."""

from collections.abc import Iterator

import numpy as np
from attrs import evolve

from tcc.runtime.traffic import lifecycle, skips
from tcc.runtime.traffic.clock import MAX_ELAPSED_NS, Clock
from tcc.runtime.traffic.connections import PacketBatch, process_packets
from tcc.runtime.traffic.duplicates import HISTORY_SIZE, DuplicateFilter
from tcc.runtime.traffic.extraction import COALESCED, INTACT, Extraction, create_events
from tcc.runtime.traffic.frames import Frames, Integers, Records
from tcc.runtime.traffic.headers import ENDPOINT_WORDS, PACKET, SERVICE, TCP, UDP, Packets, uses_tcp
from tcc.runtime.traffic.jit import select_kernel
from tcc.runtime.traffic.options import SequenceOptions, SessionTableOptions
from tcc.runtime.traffic.packets import dissect_frames
from tcc.runtime.traffic.pools import ByteRows, RowPool, grow_array
from tcc.runtime.traffic.reassembly import MAX_PENDING
from tcc.runtime.traffic.samples import NO_LIMIT, SEGMENT, SESSION, ReassemblyState
from tcc.runtime.traffic.sequence_rows import SEQUENCE_ENTRY, encode_sequences
from tcc.runtime.traffic.sequences import GAP_UNIT_NS, MAX_GAP_MS
from tcc.runtime.traffic.server_name_mask import mask_server_names
from tcc.runtime.traffic.skips import CaptureStats
from tcc.runtime.traffic.tcp import COVERAGE, GAP, STREAM
from tcc.runtime.traffic.tracker import MAX_TIME_NS, Tracker, convert_to_ns

# Matched against both ports, so that responses are skipped with their requests.
HOUSEKEEPING_PORTS: dict[int, dict[str, tuple[int, ...]]] = {
    TCP: {"DNS": (53,), "LLMNR": (5355,)},
    UDP: {
        "DNS": (53,),
        "DHCP": (67, 68, 546, 547),
        "NTP": (123,),
        "NetBIOS": (137, 138),
        "SSDP": (1900,),
        "WS-Discovery": (3702,),
        "mDNS": (5353,),
        "LLMNR": (5355,),
        "Dropbox LAN sync": (17500,),
    },
}
_IS_HOUSEKEEPING = np.zeros((UDP + 1, 1 << 16), np.bool_)
for _protocol, _services in HOUSEKEEPING_PORTS.items():
    _IS_HOUSEKEEPING[_protocol, sum(_services.values(), ())] = True
_FLUSH_CHUNK_SESSIONS = 1 << 14


class SessionTable:
    """Groups batches of frames into sessions, and returns each when its sample fills or it ends.

    Smaller `max_pending` and `history_size` values reproduce the firmware's limits.
    """

    def __init__(
        self,
        options: SessionTableOptions,
        max_pending: int = MAX_PENDING,
        history_size: int = HISTORY_SIZE,
    ) -> None:
        self._options, self._max_pending, self._history_size = options, max_pending, history_size
        self._counters = np.zeros(1, lifecycle.COUNTERS)
        self._scratch, self._emitted_count = np.zeros(options.length, np.uint8), 0
        self._sequence_length = options.count if isinstance(options, SequenceOptions) else 0
        self._reset_connections()

    @property
    def event_count(self) -> int:
        """The number of sessions opened so far, which is also the next session's number."""
        return int(self._counters["session_count"][0])

    def process_frames(self, frames: Frames, packets: Packets | None = None) -> Extraction:
        if self._is_flushed:
            self._reset_connections()
        packets = packets or dissect_frames(frames, decapsulate=self._options.decapsulate)
        records, counters = packets.records, self._counters[0]
        if max_bytes := self._options.max_packet_bytes:
            np.minimum(records["end"], records["ip"] + max_bytes, out=records["end"])
        is_tcp = uses_tcp(packets.endpoints)
        is_tracked = records["status"] == skips.KEPT
        statuses = np.where(is_tracked, self._compute_statuses(packets), records["status"])
        is_tracked &= (statuses != skips.HOUSEKEEPING) & (is_tcp | (records["payload_bytes"] > 0))
        # TCP's sequence numbers show its duplicates, however late they come.
        datagrams = np.flatnonzero(is_tracked & ~is_tcp)
        duplicates = self._duplicates.find_duplicates(frames, packets, datagrams)
        statuses[duplicates], is_tracked[duplicates] = skips.DUPLICATE, False
        captured_sizes = np.maximum(records["end"] - records["payload"], 0)
        counters["duplicate_bytes"], counters["evicted_count"] = captured_sizes[duplicates].sum(), 0
        counters["file_index"] = frames.file_index

        timestamps_ns = np.ascontiguousarray(frames.records["time_ns"])
        buckets = np.where(is_tracked, self._tracker.compute_buckets(packets.hashes), -1)
        times_ns = self._clock.convert_timestamps(timestamps_ns)
        keys = packets.endpoints.reshape(-1), packets.hashes.reshape(-1), is_tcp
        batch = PacketBatch(frames.data, records, *keys, statuses, buckets, times_ns, timestamps_ns)
        self._process_batch(batch)

        is_counted = (statuses == skips.KEPT) | (statuses == skips.DUPLICATE)
        captured_bytes = captured_sizes.sum(where=is_counted, dtype=np.int64)
        counts = captured_bytes, counters["duplicate_bytes"], counters["evicted_count"]
        return self._pop_sessions(skips.compute_stats(frames, statuses, *counts))

    def expire_events(self, timestamp_ns: int) -> Extraction:
        """Return the sessions that have timed out by `timestamp_ns` while the input was idle."""
        self._process_batch(_create_tick(self._clock.convert_idle_timestamp(timestamp_ns)))
        return self._pop_sessions(CaptureStats())

    def flush(self) -> Iterator[Extraction]:
        """End every session, and yield extractions of at most `_FLUSH_CHUNK_SESSIONS` each."""
        self._tracker.drain_queues((lifecycle.OPEN, lifecycle.WAITING))
        self._is_flushed, is_done = True, False
        while not is_done:
            is_done = self._process_batch(_create_tick(MAX_ELAPSED_NS), _FLUSH_CHUNK_SESSIONS)
            yield self._pop_sessions(CaptureStats())

    def _reset_connections(self) -> None:
        """Discard every connection. Session numbering continues."""
        options, self._is_flushed = self._options, False
        timeout_ns = convert_to_ns(options.timeout_s)
        timeouts_ns = [timeout_ns] * (lifecycle.CLOSED + 1)
        timeouts_ns[lifecycle.WAITING] = min(lifecycle.WAIT_NS, timeout_ns)
        self._tracker: Tracker = Tracker(timeouts_ns, options.max_open)
        self._clock = Clock(get_max_step_ns(options))
        self._duplicates = DuplicateFilter(self._history_size)
        self._segments, self._gaps = RowPool(np.zeros(1, SEGMENT)), RowPool(np.zeros(1, GAP))
        self._rows, self._sessions = ByteRows(options.length), np.zeros(0, SESSION)
        self._streams, self._coverages = np.zeros(0, STREAM), np.zeros(0, COVERAGE)
        self._finished_slots = np.zeros(0, np.int64)
        self._sequence_entries = np.zeros((0, self._sequence_length), SEQUENCE_ENTRY)
        self._endpoints = np.zeros((0, 2, ENDPOINT_WORDS), np.uint32)
        self._evicted_digests = np.zeros(lifecycle.MAX_EVICTED_DIGESTS, np.int64)
        self._counters["max_open"], self._counters["digest_count"] = options.max_open, 0
        self._counters["blocks_per_row"] = self._rows.blocks_per_row

    def _compute_statuses(self, packets: Packets) -> Integers:
        """Return each packet's skip code or `KEPT`, assuming that it is valid TCP or UDP."""
        records, services = packets.records, packets.endpoints[:, :, SERVICE]
        has_payload = records["end"] > records["payload"]
        has_payload |= self._sequence_length > 0  # sizes come from the headers
        statuses = np.where(has_payload, skips.KEPT, skips.PAYLOAD_TRUNCATED)
        statuses[records["payload_bytes"] == 0] = skips.NO_PAYLOAD
        if not self._options.keep_housekeeping:
            matches = _IS_HOUSEKEEPING.take(services & 0xFFFFFF, mode="clip")
            statuses[matches[:, 0] | matches[:, 1]] = skips.HOUSEKEEPING
        return statuses

    def _process_batch(self, batch: PacketBatch, max_finished: int = MAX_TIME_NS) -> bool:
        """Process `batch` until `max_finished` sessions finish. Return whether all of it ran."""
        counters, index, count = self._counters[0], 0, len(batch.times_ns)
        counters["max_finished"] = max_finished
        kernel = select_kernel(process_packets, count)
        while index < count and counters["finished_count"] < max_finished:
            index = kernel(self._reserve_capacity(count - index), batch, index)
        return index == count

    def _reserve_capacity(self, packet_count: int) -> lifecycle.SessionState:
        connections = self._tracker.reserve_slots(packet_count)
        slot_count, options = self._tracker.slot_count, self._options
        self._sessions = grow_array(self._sessions, slot_count)
        self._finished_slots = grow_array(self._finished_slots, slot_count)
        self._endpoints = grow_array(self._endpoints, slot_count)
        self._streams = grow_array(self._streams, 2 * slot_count)
        self._coverages = grow_array(self._coverages, 2 * slot_count)
        self._sequence_entries = grow_array(self._sequence_entries, slot_count)
        samples = ReassemblyState(
            self._sessions,
            self._streams,
            *self._segments.reserve_rows(self._max_pending + packet_count // 8),
            self._rows.reserve_rows(slot_count, 3 * self._rows.blocks_per_row + packet_count // 4),
            self._scratch,
            options.headers,
            options.headers and not options.keep_identifiers,
            self._max_pending,
            NO_LIMIT if self._sequence_length else options.length,
            self._sequence_length or NO_LIMIT,
            self._sequence_length,
            self._sequence_entries.reshape(-1),
        )
        return lifecycle.SessionState(
            self._counters,
            connections,
            samples,
            self._coverages,
            *self._gaps.reserve_rows(packet_count),
            self._finished_slots,
            self._evicted_digests,
            self._endpoints.reshape(-1),
        )

    def _pop_sessions(self, stats: CaptureStats) -> Extraction:
        slots = self._finished_slots[: self._counters["finished_count"][0]]
        finish_order = np.argsort(self._sessions["number"][slots])
        slots = slots[finish_order]
        self._counters["finished_count"] = 0
        self._tracker.release_slots()
        sessions, endpoints = self._sessions.take(slots), self._endpoints.take(slots, axis=0)
        is_reversed = sessions["source_side"] == 1
        endpoints[is_reversed] = endpoints[is_reversed, ::-1]
        events = create_events(sessions["number"], endpoints)
        for name in "start_ns", "end_ns", "damage", "file_index", "payload_bytes":
            events[name] = sessions[name]
        events["packets"] = sessions["packet_count"]
        events["finish_index"] = self._emitted_count + finish_order
        self._emitted_count += len(slots)
        options, samples = self._options, self._rows.pop_rows(slots)
        if isinstance(options, SequenceOptions):
            samples = encode_sequences(self._sequence_entries[slots], samples, sessions, options)
            stats = _record_offload(events, sessions, stats)
        if options.mask_server_name:
            mask_server_names(samples[:, options.row_bytes - options.length :])
        stats = evolve(stats, incomplete_count=int(np.count_nonzero(events["damage"])))
        return Extraction(samples, events, stats)


def get_max_step_ns(options: SessionTableOptions) -> int:
    """Return the most that one forward step of the timestamps advances the table's clock."""
    if options.timeout_s:
        return convert_to_ns(options.timeout_s)
    return MAX_GAP_MS * GAP_UNIT_NS if isinstance(options, SequenceOptions) else lifecycle.WAIT_NS


def _record_offload(events: Records, sessions: Records, stats: CaptureStats) -> CaptureStats:
    """Set `COALESCED` in `events`, over a snap length's damage only, and count it in `stats`."""
    has_no_loss = events["damage"] >= INTACT
    is_coalesced = (sessions["is_coalesced"] != 0) & has_no_loss
    events["damage"][is_coalesced] = COALESCED
    split_count = int(np.count_nonzero(sessions["is_split"][has_no_loss]))
    return evolve(stats, split_count=split_count, coalesced_count=int(is_coalesced.sum()))


def _create_tick(time_ns: int) -> PacketBatch:
    """Return a batch that only advances the clock to `time_ns`."""
    data, words, is_tcp = np.zeros(1, np.uint8).data, np.zeros(1, np.uint32), np.zeros(1, np.bool_)
    unused, buckets, times_ns = np.zeros(1, np.int64), np.full(1, -1), np.full(1, time_ns)
    return PacketBatch(
        data, np.zeros(1, PACKET), words, unused, is_tcp, unused, buckets, times_ns, unused
    )
