"""The state of a TCP connection's two byte streams: their bounds, and which bytes were seen.

Sequence numbers are stored in 32 bits, and compared only through `measure_distance`. The firmware's
tcp.c implements the same rules for the bounds.
"""

from typing import Any

import numpy as np

from tcc.runtime.traffic.frames import Integers, Records
from tcc.runtime.traffic.headers import ACK, FIN
from tcc.runtime.traffic.jit import jitable
from tcc.runtime.traffic.pools import allocate_index, release_index

MAX_WINDOW = 1 << 26  # the largest distance of a valid sequence number from a stream's end
MAX_SYN_DISTANCE = 0xFFFF  # from a stream's start to a segment that overtook its SYN
MAX_GAPS = 64  # per stream; the bytes of an older gap count as seen

STREAM = np.dtype(
    [
        ("start", np.int32),  # the first byte's sequence number, or else the first one seen
        ("next", np.int32),  # of the first byte that is not committed to the sample
        ("end", np.int32),  # after the last byte that is known to have been sent
        ("mss", np.uint16),  # that its sender advertised, or 0; only sequences record it
        ("send_mss", np.uint16),  # the same, or a larger one that its sender has used
        ("is_seen", np.uint8),
        ("is_anchored", np.uint8),  # no byte before `next` can still be added
        ("has_syn", np.uint8),
        ("has_fin", np.uint8),
    ]
)
# A stream has been seen from `low` to `high`, except for a list of gaps, the newest first.
COVERAGE = np.dtype([(name, np.int32) for name in ("low", "high", "first_gap", "gap_count")])
GAP = np.dtype([(name, np.int32) for name in ("start", "end", "next")])


@jitable
def measure_distance(origin: int, sequence: int) -> int:
    """Return `sequence - origin` as a signed 32-bit integer, which allows for wraparound."""
    return (sequence - origin + 0x80000000 & 0xFFFFFFFF) - 0x80000000


@jitable
def reset_stream(stream: Any) -> None:
    stream.is_seen = stream.is_anchored = stream.has_syn = stream.has_fin = stream.mss = 0


@jitable
def begin_stream(stream: Any, sequence: int) -> None:
    stream.start = stream.next = stream.end = sequence
    stream.is_seen, stream.has_fin = 1, 0


@jitable
def is_new_handshake(stream: Any, peer: Any, flags: int, sequence: int, ack: int) -> bool:
    """Return whether a SYN or SYN-ACK whose data starts at `sequence` opens a new connection."""
    if flags & ACK and not stream.has_syn and is_outside_window(stream, sequence):
        return True
    client = peer if flags & ACK else stream
    if not client.is_seen:
        return False
    distance = measure_distance(ack if flags & ACK else sequence, client.start)
    if flags & ACK:  # it may acknowledge data that came with the SYN
        return abs(distance) > MAX_SYN_DISTANCE
    return distance != 0 if client.has_syn else not 0 <= distance <= MAX_SYN_DISTANCE


@jitable
def anchor_stream(stream: Any, sequence: int, may_replace: bool) -> None:
    """Set the stream's start to a handshake's `sequence`; if fixed, only with `may_replace`."""
    distance = measure_distance(sequence, stream.start)
    if stream.is_seen and not stream.is_anchored and 0 <= distance <= MAX_SYN_DISTANCE:
        stream.start = stream.next = sequence
    elif not stream.is_seen or (may_replace and distance != 0):
        begin_stream(stream, sequence)
    else:
        return
    stream.is_anchored = 1


@jitable
def is_outside_window(stream: Any, sequence: int) -> bool:
    return stream.is_seen != 0 and abs(measure_distance(stream.end, sequence)) > MAX_WINDOW


@jitable
def extend_stream(stream: Any, sequence: int) -> None:
    """Record that the bytes before `sequence` have been sent."""
    if not stream.has_fin and 0 < measure_distance(stream.end, sequence) <= MAX_WINDOW:
        stream.end = sequence


@jitable
def record_segment(stream: Any, flags: int, sequence: int, length: int) -> None:
    if not stream.is_seen:
        begin_stream(stream, sequence)
    if flags & FIN:
        stream.end, stream.has_fin = sequence + length, 1
    else:
        extend_stream(stream, sequence + length)


@jitable
def count_outstanding_bytes(stream: Any) -> int:
    """Return the number of bytes that were sent but are not yet committed to the sample."""
    count = measure_distance(stream.next, stream.end) if stream.is_anchored else 0
    # A FIN takes a sequence number too, so a single one may be a FIN that was not captured.
    return count if count > 1 - stream.has_fin else 0


@jitable
def update_coverage(
    coverage: Any, gaps: Records, free_gaps: Integers, start: int, size: int
) -> int:
    """Mark `size` bytes from sequence number `start` as seen, and return how many were new.

    This may allocate one gap record from `free_gaps`.
    """
    if coverage.low == coverage.high:
        coverage.low = coverage.high = start
    distance = measure_distance(coverage.high, start)
    if distance >= 0:
        if distance:
            _add_gap(coverage, gaps, free_gaps, coverage.high, start)
        coverage.high = start + size
        return size
    # The stream may be longer than 2^31 bytes, so `low` can lie behind and appear ahead.
    is_short = measure_distance(coverage.low, coverage.high) > 0
    prefix_bytes = max(measure_distance(start, coverage.low), 0) if is_short else 0
    count = _fill_gaps(coverage, gaps, free_gaps, start, size)
    if prefix_bytes:
        if prefix_bytes > size:
            _add_gap(coverage, gaps, free_gaps, start + size, coverage.low)
        coverage.low = start
        count += min(prefix_bytes, size)
    if distance + size > 0:
        coverage.high = start + size
        count += distance + size
    return count


@jitable
def reset_coverage(coverage: Any, gaps: Records, free_gaps: Integers) -> None:
    while coverage.first_gap:
        release_index(free_gaps, coverage.first_gap)
        coverage.first_gap = gaps[coverage.first_gap].next
    coverage.low = coverage.high = coverage.gap_count = 0


@jitable
def _add_gap(coverage: Any, gaps: Records, free_gaps: Integers, start: int, end: int) -> None:
    index = allocate_index(free_gaps)
    gap = gaps[index]
    gap.start, gap.end, gap.next, coverage.first_gap = start, end, coverage.first_gap, index
    coverage.gap_count += 1
    if coverage.gap_count == 2 * MAX_GAPS:  # dropping many at once keeps the cost per gap constant
        for _ in range(MAX_GAPS - 1):
            gap = gaps[gap.next]
        index, gap.next, coverage.gap_count = gap.next, 0, MAX_GAPS
        while index:
            release_index(free_gaps, index)
            index = gaps[index].next


@jitable
def _fill_gaps(coverage: Any, gaps: Records, free_gaps: Integers, start: int, size: int) -> int:
    count, previous_index, index = 0, 0, coverage.first_gap + 0
    while index:
        gap = gaps[index]
        next_index = gap.next + 0
        gap_start, gap_end = measure_distance(start, gap.start), measure_distance(start, gap.end)
        if gap_start < size and gap_end > 0:
            count += min(gap_end, size) - max(gap_start, 0)
            if gap_start < 0:
                end, gap.end = gap.end, start
                if gap_end > size:  # the segment lies inside this gap, so it touches no other
                    _add_gap(coverage, gaps, free_gaps, start + size, end)
                    break
            elif gap_end > size:
                gap.start = start + size
            else:
                if previous_index:
                    gaps[previous_index].next = next_index
                else:
                    coverage.first_gap = next_index
                release_index(free_gaps, index)
                coverage.gap_count -= 1
                index = previous_index
        previous_index, index = index, next_index
    return count
