"""Join events to a labelled Zeek or NFStream table, by endpoints and overlapping times."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from socket import AF_INET, AF_INET6, inet_pton
from typing import Any

import numpy as np
import polars as pl
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.compiler.data.classes import MAX_CLASSES, format_names
from tcc.compiler.data.rules import times
from tcc.compiler.data.rules.conditions import PROTOCOLS
from tcc.compiler.data.rules.events import hash_connections, hash_endpoint, hash_event_endpoints
from tcc.compiler.data.rules.ranges import Intervals, MatchAccumulator, find_overlaps
from tcc.dsl.diagnostic import suggest_name
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.label_rules import CaptureRules
from tcc.runtime.tables.cells import cast_to_float, cast_to_text, is_missing
from tcc.runtime.tables.names import normalize_name
from tcc.runtime.tables.read import read_table
from tcc.runtime.traffic.frames import SECOND_NS, Integers, Records
from tcc.runtime.traffic.headers import TCP, UDP

# Tables round times to milliseconds. Only an event that overlaps no row gets the second tolerance,
# so that a connection is not matched to the one that reuses its ports.
TOLERANCES_NS = SECOND_NS // 1000, SECOND_NS
# The columns of the source, its port, the destination, its port, the protocol, the start and the
# end or duration, and the unit of those times in ns.
_LAYOUTS = {
    "id.orig_h id.orig_p id.resp_h id.resp_p proto ts duration": SECOND_NS,
    "src_ip src_port dst_ip dst_port protocol bidirectional_first_seen_ms "
    "bidirectional_last_seen_ms": SECOND_NS // 1000,
}
_LABEL_COLUMNS = "label", "class", "attack", "category", "application_name"
_QUARTER_HOUR_S = 900


@frozen(eq=False)
class ConnectionTable:
    name: str
    labels: pl.Series  # of the rows that have one
    row_numbers: Integers  # from 1
    rows: Intervals  # on the captures' clock


def is_connection_table(header: Iterable[str]) -> bool:
    """Return whether `header` has the start time of a Zeek or NFStream table."""
    keys = set(map(normalize_name, header))
    return any(normalize_name(layout.split()[5]) in keys for layout in _LAYOUTS)


def read_connection_table(settings: CaptureRules) -> ConnectionTable:
    path = Path(settings.table_path or "")
    frame = read_table(path).frame
    try:
        labels = cast_to_text(_find_label_column(frame, settings.column))
        if not len(indices := np.flatnonzero(~is_missing(labels).to_numpy())):
            raise TccError(f"the column {labels.name!r} has no label")
        if (label_count := labels.n_unique()) > MAX_CLASSES:
            limit = f"the limit is {MAX_CLASSES:,} classes"
            raise TccError(f"the column {labels.name!r} has {label_count:,} values; {limit}")
        rows = _parse_connections(frame[indices], settings)
    except TccError as error:
        raise TccError(f"{path}: {error}") from None
    return ConnectionTable(path.name, labels[indices], indices + 1, rows)


def match_connections(
    records: Records, table: ConnectionTable, row_classes: Integers
) -> MatchAccumulator:
    events, rows = _convert_events(records), table.rows
    matches = MatchAccumulator.create_empty(row_classes, len(records))
    for tolerance_ns in TOLERANCES_NS:
        indices = np.flatnonzero(~matches.is_event_matched)
        queries = Intervals(rows.keys, rows.starts_ns - tolerance_ns, rows.ends_ns + tolerance_ns)
        row_indices = np.arange(len(row_classes))
        matches.add_matches(events.select_rows(indices), indices, queries, row_indices)
    return matches


def diagnose_join(records: Records, table: ConnectionTable, settings: CaptureRules) -> str:
    """Explain why `table` has no row for `records`, the events that it did not match."""
    events, rows = _convert_events(records), table.rows
    unbounded = np.full(len(records), times.MAX_TIME_NS)
    order, lows, highs = find_overlaps(rows, Intervals(events.keys, -unbounded, unbounded))
    has_row = highs > lows
    spans = (
        f"The table spans {times.format_time(rows.starts_ns.min())} to "
        f"{times.format_time(rows.ends_ns.max())} UTC, and those events "
        f"{times.format_time(events.starts_ns.min())} to {times.format_time(events.ends_ns.max())}"
    )
    if 2 * has_row.sum() < len(records):
        cause = "it may describe another capture, or addresses after NAT or anonymisation"
        return f"{table.name} has the endpoints of only {has_row.sum():,} of them: {cause}. {spans}"
    # Each connection's first event and first row start at about the same time.
    by_time = np.flatnonzero(has_row)[np.argsort(events.starts_ns[has_row], kind="stable")]
    first_events = by_time[np.unique(events.keys[by_time], return_index=True)[1]]
    delays_s = (events.starts_ns[first_events] - rows.starts_ns[order[lows[first_events]]]) / 1e9
    delay_s = float(np.quantile(delays_s, 0.5, method="lower"))
    if np.mean(np.abs(delays_s - delay_s) <= 2) < 0.5:
        return f"{table.name} has their endpoints at other times, with no constant offset. {spans}"
    offset_s = delay_s + settings.offset_s
    quarter_hours = round(offset_s / _QUARTER_HOUR_S)
    cause, offset = "the clocks differ", f"{offset_s:.1f} s"
    if quarter_hours and abs(offset_s - quarter_hours * _QUARTER_HOUR_S) <= 1:
        cause, offset = "its times may be in another time zone", f"{quarter_hours / 4:g} h"
    return (
        f"{table.name} has their endpoints {abs(delay_s):,.1f} s "
        f"{'earlier' if delay_s > 0 else 'later'}, so {cause}: set `offset = {offset}` in `rules`"
    )


def _convert_events(records: Records) -> Intervals:
    sources, destinations = hash_event_endpoints(records)
    keys = hash_connections(sources, destinations, _merge_protocols(records["protocol"]))
    return Intervals(keys, records["start_ns"], records["end_ns"])


def _merge_protocols(protocols: NDArray[Any]) -> NDArray[Any]:
    """Return 0 for protocols without ports. Zeek names no others but ICMP, for both versions."""
    return np.where(np.isin(protocols, (TCP, UDP)), protocols, 0)


def _find_label_column(frame: pl.DataFrame, name: str | None) -> pl.Series:
    columns = {normalize_name(column.name): column for column in frame}
    for key in map(normalize_name, [name] if name else _LABEL_COLUMNS):
        if key in columns:
            return columns[key]
    hint = f"the columns are {format_names(frame.columns, 100)}"
    if name:
        raise TccError(f"there is no column {name!r}; {suggest_name(name, frame.columns, hint)}")
    raise TccError(
        f"there is no label column: name it with --label, or `column` in `rules`; {hint}"
    )


def _parse_connections(frame: pl.DataFrame, settings: CaptureRules) -> Intervals:
    columns = {normalize_name(column.name): column for column in frame}
    layout = next(layout for layout in _LAYOUTS if normalize_name(layout.split()[5]) in columns)
    if missing_names := [name for name in layout.split() if normalize_name(name) not in columns]:
        raise TccError(f"a connection table needs the columns {', '.join(missing_names)}")
    *endpoints, protocol, start, end = (columns[normalize_name(name)] for name in layout.split())
    protocols = _merge_protocols(_convert_cells(protocol, _parse_protocol))
    sources, destinations = (
        hash_endpoint(
            _convert_cells(address, _parse_address, "V16").view(">u8").reshape(-1, 2),
            np.where(protocols, np.nan_to_num(cast_to_float(port)), 0),  # Zeek has ICMP types there
        )
        for address, port in (endpoints[:2], endpoints[2:])
    )
    parse_time = partial(times.parse_time, zone=times.parse_time_zone(settings.time_zone))

    def convert_times(column: pl.Series) -> Integers:
        if column.dtype == pl.String or column.has_nulls():
            return _convert_cells(column, parse_time)
        return (
            (cast_to_float(column) * _LAYOUTS[layout]).clip(0, times.MAX_TIME_NS).astype(np.int64)
        )

    starts_ns = convert_times(start)
    if layout.endswith("duration"):
        durations_s = np.nan_to_num(cast_to_float(end)).clip(0, 1e9)
        ends_ns = starts_ns + (durations_s * SECOND_NS).astype(np.int64)
    else:
        ends_ns = convert_times(end)
    rows = Intervals(hash_connections(sources, destinations, protocols), starts_ns, ends_ns)
    offset_ns = round(settings.offset_s * SECOND_NS)
    return evolve(rows, starts_ns=starts_ns + offset_ns, ends_ns=ends_ns + offset_ns)


def _convert_cells(
    column: pl.Series, parse: Callable[[str], object], dtype: str = "i8"
) -> NDArray[Any]:
    """Apply `parse` to each distinct cell, and return the result for every cell."""
    texts = cast_to_text(column).fill_null("")
    try:
        values = np.array(list(map(parse, texts.unique().sort())), dtype)
    except TccError as error:
        raise TccError(f"column {column.name!r}: {error}") from None
    return np.asarray(values[texts.rank("dense").to_numpy() - 1])


def _parse_protocol(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) <= 3 else PROTOCOLS.get(text.lower(), 0)


def _parse_address(text: str) -> bytes:
    with suppress(OSError, ValueError):
        return inet_pton(AF_INET6 if ":" in text else AF_INET, text).ljust(16, b"\0")
    raise TccError(f"invalid address {text!r}")
