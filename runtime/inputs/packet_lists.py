"""Convert a table's packet lists to the rows that the extractor writes for the same packets.

The lists of a chunk of rows are concatenated, so that every step is one NumPy call.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np
import polars as pl
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.runtime.errors import TccError
from tcc.runtime.inputs.packet_evidence import (
    MAX_UNSPLIT_SIZE,
    count_evidence,
    detect_first_header,
    detect_headers,
    infer_stored_count,
    is_header_inclusive,
)
from tcc.runtime.inputs.packet_layouts import (
    LAYOUTS,
    Layout,
    find_layout,
)
from tcc.runtime.inputs.packet_parsing import PacketLists, parse_packets, read_payloads
from tcc.runtime.inputs.shards import NO_PAYLOAD, TRUNCATED_LIST, TableSequences
from tcc.runtime.traffic.extraction import INTACT
from tcc.runtime.traffic.options import SequenceOptions
from tcc.runtime.traffic.sequences import MAX_PACKET_SIZE, encode_gaps, encode_sizes
from tcc.runtime.traffic.server_name_mask import mask_server_names

MIN_SEGMENT_SIZE = 1200  # of a full segment
DEFAULT_SEGMENT_SIZE = 1448  # a full TCP segment with timestamps
_CHUNK_ROWS = 1 << 13


@frozen(eq=False)
class EncodedLists:
    sequences: TableSequences  # of the valid rows
    damage: NDArray[np.int32]  # likewise
    is_valid: NDArray[np.bool_]  # for each row of the table
    counts: Counter[str]  # of "packets", and of those that were "empty" or "split"


def encode_lists(
    frame: pl.DataFrame,
    options: SequenceOptions,
    has_headers: bool | None,
    on_bad_row: Callable[[str], None] | None = None,
) -> EncodedLists:
    """Encode the lists in `frame`. A malformed row raises, unless `on_bad_row` is given.

    `has_headers` is whether to read the sizes as including headers, or None to detect it.
    """
    layout, counts = get_layout(frame), Counter[str]()
    samples = np.zeros((frame.height, options.row_bytes), np.uint8)
    damage, lengths = np.zeros(frame.height, np.int32), np.zeros(frame.height, np.int64)
    is_valid = np.ones(frame.height, bool)
    for start in range(0, frame.height, _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        packets, errors = parse_packets(frame[rows], layout, with_times=options.gaps)
        for index, reason in sorted(errors.items()):
            if on_bad_row is None:
                raise TccError(f"data row {start + index + 1:,}: {reason}")
            on_bad_row(reason)
            is_valid[start + index] = False
        counts += count_evidence(packets, frame[rows], layout)
        lengths[rows] = packets.count_packets()
        packets = packets.select_packets(packets.sizes != 0)
        if not has_headers:
            packets = _split_segments(packets, options.count)
        _write_samples(samples[rows], packets, frame[rows], options)
        packet_counts = packets.count_packets()
        is_truncated = packets.is_full & (packet_counts < options.count)
        damage[rows] = np.select(
            [is_truncated, packet_counts == 0], [TRUNCATED_LIST, NO_PAYLOAD], INTACT
        )
    detected_headers = detect_headers(counts, layout)
    if (
        has_headers is None
        and counts["split"]
        and is_header_inclusive(detected_headers, layout.name)
    ):
        return encode_lists(frame, options, True, on_bad_row and (lambda _: None))
    if not is_valid.all():
        samples, damage = samples[is_valid], damage[is_valid]
    sequences = TableSequences(
        samples,
        layout.name,
        detected_headers,
        infer_stored_count(lengths),
        detect_first_header(counts),
    )
    return EncodedLists(sequences, damage, is_valid, counts)


def get_layout(frame: pl.DataFrame) -> Layout:
    if layout := find_layout(frame.columns):
        return layout
    *others, last = (layout.description for layout in LAYOUTS.values())
    raise TccError(f"the table has no packet sequences: expected {', '.join(others)} or {last}")


def _split_segments(packets: PacketLists, max_count: int) -> PacketLists:
    """Split each packet that offloading merged into up to `max_count` simultaneous segments."""
    sizes = np.abs(packets.sizes)
    if not len(merged := np.flatnonzero(sizes > MAX_UNSPLIT_SIZE)):
        return packets
    segment_sizes = _infer_segment_sizes(packets, merged)
    part_counts = np.minimum(-(-sizes[merged] // segment_sizes), max_count)
    repeats = np.ones(len(sizes), np.intp)
    repeats[merged] = part_counts
    parts = packets.select_packets(np.arange(len(sizes)).repeat(repeats))
    merged_indices = np.arange(len(merged)).repeat(part_counts)
    offsets = _index_within_groups(merged_indices, part_counts) * segment_sizes[merged_indices]
    part_sizes = np.minimum(sizes[merged][merged_indices] - offsets, segment_sizes[merged_indices])
    signed_sizes = parts.sizes.copy()
    signed_sizes[np.abs(signed_sizes) > MAX_UNSPLIT_SIZE] = (
        part_sizes * np.sign(packets.sizes[merged])[merged_indices]
    )
    return evolve(parts, sizes=signed_sizes)


def _infer_segment_sizes(packets: PacketLists, merged: NDArray[np.intp]) -> NDArray[np.int32]:
    """Return the segment size of each `merged` packet, from its own row only.

    A table has no handshake. A packet of 2 to 4 equal full segments shows their size; any other
    gets the largest full segment in its row, or else `DEFAULT_SEGMENT_SIZE`.
    """
    sizes = np.abs(packets.sizes)
    part_counts = -(-sizes[merged] // MAX_PACKET_SIZE)
    quotients, remainders = np.divmod(sizes[merged], part_counts)
    is_multiple = (remainders == 0) & (quotients >= MIN_SEGMENT_SIZE) & (part_counts <= 4)
    sizes[merged] = np.where(is_multiple, quotients, 0)
    is_segment = (sizes >= MIN_SEGMENT_SIZE) & (sizes <= MAX_PACKET_SIZE)
    row_sizes = np.zeros(len(packets.is_full), np.int32)
    np.maximum.at(row_sizes, packets.rows[is_segment], sizes[is_segment])
    row_sizes[row_sizes == 0] = DEFAULT_SEGMENT_SIZE
    return np.where(is_multiple, quotients, row_sizes[packets.rows[merged]])


def _write_samples(
    samples: NDArray[np.uint8], packets: PacketLists, frame: pl.DataFrame, options: SequenceOptions
) -> None:
    positions = _index_within_groups(packets.rows, packets.count_packets())
    is_kept = positions < options.count
    cells = (packets.rows * options.count + positions)[is_kept]
    sizes = np.zeros((len(samples), options.count), np.int32)
    sizes.ravel()[cells] = packets.sizes[is_kept]
    samples[:, : options.gaps_start] = encode_sizes(sizes)
    if packets.times_us is not None:
        gaps_us = np.where(positions > 0, np.diff(packets.times_us, prepend=0), 0)[is_kept]
        levels = np.zeros(sizes.shape, np.uint8)
        levels.ravel()[cells] = encode_gaps(gaps_us / 1e6)
        samples[:, options.gaps_start : options.bytes_start] = levels
    if options.length:
        # The extractor keeps only the bytes of the first `count` packets.
        has_more = packets.count_packets() > options.count
        limits = np.where(has_more, np.abs(sizes).sum(axis=1), options.length)
        is_within = np.arange(options.length) < limits[:, None]
        payloads = read_payloads(frame, options.length) * is_within
        if options.mask_server_name:
            mask_server_names(payloads)
        samples[:, options.bytes_start :] = payloads


def _index_within_groups(groups: NDArray[np.intp], sizes: NDArray[np.integer]) -> NDArray[np.intp]:
    """Return each item's index in its group, given the sorted `groups` and each group's size."""
    return np.asarray(np.arange(len(groups)) - (np.cumsum(sizes) - sizes)[groups], np.intp)
