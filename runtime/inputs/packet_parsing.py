"""Parse and validate the packet lists in a table's rows, in any layout."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.errors import TccError
from tcc.runtime.inputs.packet_layouts import (
    LISTS,
    NFSTREAM,
    PAYLOAD_COLUMN,
    TOTAL_PACKETS_COLUMN,
    Layout,
)
from tcc.runtime.tables.cells import is_missing
from tcc.runtime.tables.lists import (
    FlatLists,
    parse_number_lists,
    parse_time_lists,
    select_inner_lists,
)
from tcc.runtime.tables.names import normalize_name

MAX_LISTED_SIZE = 1 << 20  # above any offloaded segment
_MAX_GAP_S = 1e6
_MATRIX_ROWS = {"gaps": 0, "directions": 1, "sizes": 2}  # of a PPI, before any push flags

RowErrors = dict[int, str]  # the reason for each malformed row, by index


@frozen(eq=False)
class PacketLists:
    """The packets of a chunk of rows, concatenated."""

    rows: NDArray[np.intp]  # each packet's row index, sorted
    sizes: NDArray[np.int32]  # negative from the server
    times_us: NDArray[np.int64] | None  # from an origin that differs between rows
    is_full: NDArray[np.bool_]  # for each row: its list ends at the table's limit

    def count_packets(self) -> NDArray[np.intp]:
        """Return the number of packets in each row."""
        return np.diff(np.searchsorted(self.rows, np.arange(len(self.is_full) + 1)))

    def select_packets(self, selection: NDArray[Any]) -> "PacketLists":
        if selection.dtype == bool and selection.all():
            return self
        times_us = None if self.times_us is None else self.times_us[selection]
        return PacketLists(self.rows[selection], self.sizes[selection], times_us, self.is_full)


def parse_packets(
    frame: pl.DataFrame, layout: Layout, *, with_times: bool
) -> tuple[PacketLists, RowErrors]:
    """Return the packets in `frame` without padding, and its malformed rows, which get none."""
    columns = _select_columns(layout, with_times=with_times)
    lists = {role: _parse_role(frame, layout, role, names) for role, names in columns.items()}
    lengths, errors = lists["sizes"].lengths, RowErrors()
    for role, other in lists.items():
        for row in np.flatnonzero(other.lengths != lengths).tolist():
            counts = f"{lengths[row]} sizes but {other.lengths[row]} {role}"
            errors.setdefault(row, f"the lists must be equally long, got {counts}")
    if errors:
        is_valid = ~np.isin(np.arange(frame.height), list(errors))
        lists = {
            role: FlatLists(other.values[is_valid.repeat(other.lengths)], other.lengths * is_valid)
            for role, other in lists.items()
        }
    rows, sizes = lists["sizes"].index_rows(), lists["sizes"].values
    is_packet = sizes != layout.padding if layout.padding else np.ones(len(sizes), bool)
    has_payload = is_packet & (sizes != 0)

    def report_items(role: str, is_invalid: NDArray[np.bool_], expected: str) -> None:
        indices = np.flatnonzero(is_invalid)
        for index in indices[np.unique(rows[indices], return_index=True)[1]].tolist():
            value = lists[role].values[index]
            actual = "an item that is not a number" if np.isnan(value) else f"{value:g}"
            subject = f"the {role} in column {columns[role][0]!r}"
            errors.setdefault(int(rows[index]), f"{subject} must be {expected}, got {actual}")

    is_size = (np.abs(sizes) <= MAX_LISTED_SIZE) & (sizes == np.rint(sizes))
    report_items("sizes", ~is_size, f"unscaled integers of at most {MAX_LISTED_SIZE:,} bytes")
    if "directions" in lists:
        directions, (client, server) = lists["directions"].values, layout.direction_codes
        is_server = directions == server
        expected = f"{client} (from the client) or {server} (from the server)"
        report_items("directions", has_payload & ~is_server & (directions != client), expected)
        report_items("sizes", has_payload & (sizes < 0) & ~is_server, "positive from the client")
        sizes = np.copysign(sizes, 0.5 - is_server)
        if not layout.padding:
            is_packet = has_payload | (directions != 0)
    else:
        is_packet = has_payload
    times_us = None
    if with_times:
        report_items("gaps", is_packet & ~np.isfinite(lists["gaps"].values), "finite numbers")
        times_us = _compute_times(lists["gaps"].values, layout.gap_unit_s)
    if errors:
        is_packet = is_packet & ~np.isin(rows, list(errors))
        sizes = np.where(is_packet, sizes, 0)
    is_full = _find_full_lists(frame, layout, lists["sizes"].lengths, is_packet)
    packets = PacketLists(rows, sizes.astype(np.int32), times_us, is_full)
    return packets.select_packets(is_packet), errors


def read_payloads(frame: pl.DataFrame, length: int) -> NDArray[np.uint8]:
    """Return the first `length` bytes of each row's payload, which is binary or hexadecimal."""
    names = [name for name in frame.columns if normalize_name(name) == PAYLOAD_COLUMN]
    if not names:
        raise TccError(
            f"the model reads {length:,} payload bytes, but the table has no `{PAYLOAD_COLUMN}` "
            "column: pass captures, or use a model that reads only sizes, such as packet-cnn"
        )
    column = frame[names[0]]
    payloads = column.str.decode("hex", strict=False) if column.dtype == pl.String else column
    if payloads.count() < column.count() or (payloads.count() and payloads.dtype != pl.Binary):
        raise TccError(f"column {column.name!r} must have bytes, or their hexadecimal digits")
    data = b"".join((cell or b"")[:length].ljust(length, b"\0") for cell in payloads.to_list())
    return np.frombuffer(data, np.uint8).reshape(-1, length)


def _select_columns(layout: Layout, *, with_times: bool) -> dict[str, Sequence[str]]:
    """Return the column names of each list that is read: sizes, directions and gaps."""
    columns: dict[str, Sequence[str]] = {"sizes": layout.sizes}
    if layout.directions:
        columns["directions"] = layout.directions
    elif layout.name != LISTS.name and layout.storage != "columns":  # whose sizes may be signed
        raise TccError(f"the table has {layout.description}, but no column of directions")
    if with_times and not layout.gaps:
        raise TccError(
            f"the model reads gaps, but the table has only {layout.description} and no column of "
            "gaps: add one, or train with `gaps = false`"
        )
    return columns | ({"gaps": layout.gaps} if with_times else {})


def _parse_role(frame: pl.DataFrame, layout: Layout, role: str, names: Sequence[str]) -> FlatLists:
    if layout.storage == "columns":
        values = np.column_stack([_parse_padded_column(frame[name]) for name in names]).ravel()
        return FlatLists(values, np.full(frame.height, len(names)))
    if layout.storage == "matrix":
        return parse_number_lists(select_inner_lists(frame[names[0]], _MATRIX_ROWS[role]))
    has_timestamps = role == "gaps" and layout.gap_unit_s is None
    return (parse_time_lists if has_timestamps else parse_number_lists)(frame[names[0]])


def _parse_padded_column(column: pl.Series) -> NDArray[np.float64]:
    """Return `column` as numbers, with 0 for a missing cell and NaN for other text."""
    numbers = column.cast(pl.Float64, strict=False).fill_nan(0).to_numpy()
    return np.where(is_missing(column).to_numpy(), 0, numbers)


def _compute_times(values: NDArray[np.float64], gap_unit_s: float | None) -> NDArray[np.int64]:
    """Return integer microseconds, so that a row's gaps do not depend on the rows before it."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    if gap_unit_s is None:
        return np.rint(np.clip(values, 0, 2**32) * 1e6).astype(np.int64)
    return np.cumsum(np.rint(np.clip(values * gap_unit_s, 0, _MAX_GAP_S) * 1e6).astype(np.int64))


def _find_full_lists(
    frame: pl.DataFrame, layout: Layout, lengths: NDArray[np.int64], is_packet: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return a mask of the rows whose session may have more packets than the table stores."""
    is_full = lengths > 0
    is_full[is_full] = is_packet[np.cumsum(lengths)[is_full] - 1]
    if layout.name != NFSTREAM.name:
        return is_full & (lengths >= (layout.stored_count or np.inf))
    if TOTAL_PACKETS_COLUMN in frame.columns:
        totals = frame[TOTAL_PACKETS_COLUMN].cast(pl.Float64, strict=False).to_numpy()
        is_full &= totals != lengths
    return is_full
