"""Divide a model's input rows into named parts, and shuffle one part between rows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import ceil
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.compiler.importance.fields import Ranges, locate_fields
from tcc.compiler.importance.record import PartKind
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.representation import NamedInput
from tcc.runtime.traffic.options import SessionOptions

# Beyond these counts, consecutive ones are shuffled together.
MAX_COLUMN_PARTS, MAX_PACKET_PARTS = 256, 16

Rows = NDArray[Any]
Indices = NDArray[np.intp]


@frozen
class FixedPart:
    """A range that has the same offsets in every row."""

    name: str
    kind: PartKind
    start: int
    end: int

    def shuffle_rows(self, rows: Rows, rng: np.random.Generator) -> tuple[Indices, Rows]:
        """Return the indices of the rows that have this part, and their shuffled copies."""
        shuffled_rows, sources = rows.copy(), _sample_derangement(len(rows), rng)
        shuffled_rows[:, self.start : self.end] = rows[sources, self.start : self.end]
        return np.arange(len(rows)), shuffled_rows


@frozen(eq=False)
class FieldPart:
    """A protocol field, whose offset and length differ between the rows that have it."""

    name: str
    source: NamedInput
    ranges: dict[int, Ranges]  # by row, within `source`
    kind: PartKind = "bytes"

    def shuffle_rows(self, rows: Rows, rng: np.random.Generator) -> tuple[Indices, Rows]:
        """As `FixedPart.shuffle_rows`. Truncated fields are exchanged only with each other."""
        indices = np.array([index for index in self.ranges if index < len(rows)], np.intp)
        ranges = [self.ranges[index] for index in indices.tolist()]
        shuffled_rows, columns = rows[indices], slice(self.source.start, self.source.end)
        sessions = [session.tobytes() for session in shuffled_rows[:, columns]]
        is_truncated = np.array([items[-1][1] == self.source.length for items in ranges], bool)
        for group in (np.flatnonzero(is_truncated), np.flatnonzero(~is_truncated)):
            for row, other_row in zip(
                group, group[_sample_derangement(len(group), rng)], strict=True
            ):
                values = [sessions[other_row][start:end] for start, end in ranges[other_row]]
                session = replace_ranges(sessions[row], ranges[row], values)
                shuffled_rows[row, columns] = np.frombuffer(session, np.uint8)
        return indices, shuffled_rows


Part = FixedPart | FieldPart


def list_parts(features: Features, rows: Rows) -> Iterator[Part]:
    """Yield each column of `rows`, or each named input with its packets or its fields."""
    if columns := features.columns:
        edges = [0, *accumulate(column.width for column in columns)]
        for first, last in _split_runs(len(columns), MAX_COLUMN_PARTS):
            name = " to ".join(dict.fromkeys([columns[first].name, columns[last].name]))
            yield FixedPart(name, "column", edges[first], edges[last + 1])
        return
    for source in features.named_inputs:
        if len(features.named_inputs) > 1:
            yield FixedPart(f"input {source.name}", "input", source.start, source.end)
        if source.name == "bytes":
            has_headers = (
                isinstance(options := features.extractor, SessionOptions) and options.headers
            )
            yield from _list_fields(source, rows, has_headers)
        elif source.name == "sizes":
            for first, last in _split_runs(source.length, MAX_PACKET_PARTS):
                name = f"size of packet {first + 1}" + (f" to {last + 1}" if last > first else "")
                start, end = (source.start + index * source.channels for index in (first, last + 1))
                yield FixedPart(name, "packet", start, end)


def replace_ranges(session: bytes, ranges: Ranges, values: Sequence[bytes]) -> bytes:
    """Replace `ranges` with `values`, moving the later bytes, and keep the length of `session`.

    If their counts differ, the last range takes the last value and any others that are left.
    """
    paired_count = min(len(ranges), len(values)) - 1
    padding = [b""] * (len(ranges) - 1 - paired_count)
    values = [*values[:paired_count], *padding, b"".join(values[paired_count:])]
    result, offset = b"", 0
    for (start, end), value in zip(ranges, values, strict=True):
        result, offset = result + session[offset:start] + value, end
    result += session[offset:]
    # The bytes past the row's end are unknown. Zeros there would read as the end of the session.
    result += session[max(len(result), offset) :]
    return result[: len(session)].ljust(len(session), b"\0")


def _list_fields(source: NamedInput, rows: Rows, has_headers: bool) -> Iterator[FieldPart]:
    ranges_by_name: dict[str, dict[int, Ranges]] = defaultdict(dict)
    for index, session in enumerate(rows[:, source.start : source.end]):
        for name, ranges in locate_fields(session.tobytes(), has_headers=has_headers).items():
            ranges_by_name[name][index] = ranges
    yield from (FieldPart(name, source, ranges) for name, ranges in ranges_by_name.items())


def _split_runs(count: int, max_runs: int) -> list[tuple[int, int]]:
    """Return the first and last index of at most `max_runs` runs that cover `count` items."""
    step = ceil(count / max_runs)
    return [(first, min(first + step, count) - 1) for first in range(0, count, step)]


def _sample_derangement(count: int, rng: np.random.Generator) -> Indices:
    """Return a random cyclic permutation, which has no fixed point if `count` exceeds 1."""
    order, sources = rng.permutation(count), np.empty(count, np.intp)
    sources[order] = np.roll(order, 1)
    return sources
