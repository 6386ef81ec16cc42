"""Batches of captured frames, from files or live interfaces, and their sorting by timestamp."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Records = NDArray[np.void]

SECOND_NS = 1_000_000_000
JITTER_NS = SECOND_NS  # a timestamp up to this far behind is a late packet, not a step of the clock

# `start` and `end` bound the captured bytes; `wire_bytes` is the size before any snap length.
FRAME = np.dtype([(name, np.int64) for name in ("start", "end", "wire_bytes", "time_ns", "link")])

ETHERNET = 1


@frozen(eq=False)
class Frames:
    data: memoryview
    records: Records
    file_index: int = 0  # among the files of a rotated capture
    is_restart: bool = False  # no conversation continues from earlier batches
    is_sorted: bool = False  # the timestamps are known never to decrease

    def __len__(self) -> int:
        return len(self.records)


def create_frames(
    packets: Sequence[bytes], times_ns: Sequence[int], link: int = ETHERNET
) -> Frames:
    """Return a batch of untruncated frames of one link type."""
    records = np.zeros(len(packets), FRAME)
    records["wire_bytes"] = [len(packet) for packet in packets]
    records["end"] = np.cumsum(records["wire_bytes"])
    records["start"] = records["end"] - records["wire_bytes"]
    records["time_ns"], records["link"] = times_ns, link
    return Frames(memoryview(bytearray().join(packets)), records)


# A frame that is more than JITTER_NS late is out of order, rather than the first after a step of
# the clock, if time catches up within a few frames.
MAX_LATENESS_NS, CATCH_UP_FRAMES = 120 * SECOND_NS, 8
_MAX_CARRIED_BYTES = 8 << 20
_OPAQUE_FRAME = np.dtype(f"V{FRAME.itemsize}")


def sort_batch(frames: Frames) -> Frames:
    """Sort the records of `frames` in place, and return the frames."""
    if frames.is_sorted:
        return frames
    order, has_step = _argsort_times(frames.records["time_ns"])
    if order is not None:
        # NumPy copies opaque records whole, and structured ones field by field.
        records, rows = frames.records.view(_OPAQUE_FRAME), _find_moved_rows(order)
        records[rows] = records.take(order[rows])
    return Frames(frames.data, frames.records, is_sorted=not has_step)


def sort_batches(batches: Iterable[Frames]) -> Iterator[Frames]:
    """Yield `batches` sorted by timestamp across adjacent batches, with a delay of one batch."""
    pending_batch = None
    for frames in batches:
        if pending_batch is None:
            pending_batch = sort_batch(frames)
        else:
            sorted_batch, pending_batch = _sort_pair(pending_batch, frames)
            yield sorted_batch
    if pending_batch is not None:
        yield pending_batch


def _sort_pair(head: Frames, tail: Frames) -> tuple[Frames, Frames]:
    """Return both batches sorted, moving frames of the sorted `head` to `tail` as needed."""
    if len(head) == 0 or len(tail) == 0:
        return head, sort_batch(tail)
    head_ns, tail_ns = head.records["time_ns"], tail.records["time_ns"]
    first_row = 0  # of `head`; no earlier frame can move
    if head.is_sorted:
        earliest_ns = tail_ns[0] if tail.is_sorted else tail_ns.min()
        if earliest_ns >= head_ns[-1]:
            return head, sort_batch(tail)
        first_row = bisect_right(head_ns, earliest_ns)
    overlap_count = len(head) - first_row
    order, has_step = _argsort_times(np.concatenate([head_ns[first_row:], tail_ns]))
    if order is None:
        return head, tail
    kept_count = int(np.argmax(order >= overlap_count))
    # Not always the last rows, since `tail` can show that a step in `head` was a late frame.
    carried = head.records.take(first_row + order[order < overlap_count][kept_count:])
    start, end = (
        int(carried["start"].min(initial=len(head.data))),
        int(carried["end"].max(initial=0)),
    )
    if len(carried) == 0 or end - start > _MAX_CARRIED_BYTES:
        return head, sort_batch(tail)
    parts = head.records[first_row:].view(_OPAQUE_FRAME), tail.records.view(_OPAQUE_FRAME)
    records = np.concatenate(parts).view(FRAME)
    for name in "start", "end":
        records[name][:overlap_count] += len(tail.data) - start
    kept_records = head.records[: first_row + kept_count]
    kept_records[first_row:] = head.records.take(first_row + order[:kept_count])
    data, records = _append_bytes(tail.data, head.data[start:end]), records.take(order[kept_count:])
    return Frames(head.data, kept_records), Frames(data, records, is_sorted=not has_step)


def _append_bytes(data: memoryview, suffix: memoryview) -> memoryview:
    """Return `data` and then `suffix`, with no copy of `data` if its buffer has capacity for both.

    `data` must be at the start of that buffer.
    """
    buffer, size = memoryview(data.obj), len(data) + len(suffix)
    if size > len(buffer):
        return np.concatenate([data, suffix]).data
    buffer[len(data) : size] = suffix
    return buffer[:size]


def _find_moved_rows(order: Integers) -> Integers:
    return np.flatnonzero(order != np.arange(len(order)))


def _argsort_times(timestamps_ns: Integers) -> tuple[Integers | None, bool]:
    """Return indices that stably sort `timestamps_ns` between clock steps, or None if sorted.

    Also return whether there is a clock step.
    """
    drops_ns = timestamps_ns[:-1] - timestamps_ns[1:]
    if (max_drop_ns := drops_ns.max(initial=0)) <= JITTER_NS:
        return np.argsort(timestamps_ns, kind="stable") if max_drop_ns else None, False
    indices, last_index = np.flatnonzero(drops_ns > JITTER_NS) + 1, len(timestamps_ns) - 1
    next_indices = np.minimum(indices[:, None] + np.arange(1, CATCH_UP_FRAMES + 1), last_index)
    is_recovered = timestamps_ns[next_indices].max(axis=1) >= timestamps_ns[indices - 1]
    is_late = (is_recovered | (indices == last_index)) & (drops_ns[indices - 1] < MAX_LATENESS_NS)
    is_step = np.zeros(len(timestamps_ns), np.bool_)
    is_step[indices[~is_late]] = True
    return np.lexsort((timestamps_ns, is_step.cumsum())), not is_late.all()
