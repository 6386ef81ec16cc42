"""Find columns that identify a row, its time or its endpoints, by their values or names."""

import re

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tcc.compiler.data.audit import Leak, LeakKind
from tcc.compiler.data.leakage import column_names
from tcc.compiler.data.leakage.value_patterns import (
    MIN_ROWS,
    describe_times,
    find_unix_times,
    has_port_distribution,
    has_typical_ports,
    is_collision_free,
    is_integral,
    is_monotonic,
    is_private_address,
)
from tcc.runtime.tables.cells import MISSING_MARKERS, cast_to_text, is_numeric

Floats = NDArray[np.float64]
Detection = tuple[LeakKind, str]  # with the evidence

_DATE = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NAMED_DATE = rf"\d\d?[- /]{_MONTH}[- /]\d\d(\d\d)?|{_MONTH} +\d\d?,? \d{{4}}"
_COMPACT_DATE = r"^20[0-3]\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])?([0-5]\d){0,2}$"
_ISO_DATE, _CLOCK_TIME = r"^\d{4}-\d\d-\d\dT", r"\b\d\d?:\d\d(:\d\d)?\b"
_YEARS = np.arange(1995, 2040)
_HEX = "[0-9A-Fa-f]"
_TEXT_PATTERNS: tuple[tuple[LeakKind, str, str], ...] = (
    ("file", r"(?i)\.(pcap|pcapng|cap|csv|log)(\.gz)?$", "file names"),
    ("address", r"\b\d{1,3}(\.\d{1,3}){3}\b", "IP addresses"),
    ("address", rf"\b{_HEX}{{2}}([:-]{_HEX}{{2}}){{5}}\b", "MAC addresses"),
    ("address", rf"^{_HEX}{{4}}(\.{_HEX}{{4}}){{2}}$", "MAC addresses"),
    ("address", rf"{_HEX}::|::{_HEX}|({_HEX}{{1,4}}:){{7}}", "IPv6 addresses"),
    ("time", rf"^({_DATE}|{_NAMED_DATE})\b|{_ISO_DATE}|{_CLOCK_TIME}", "dates or times"),
    ("id", rf"^{_HEX}{{8}}-?{_HEX}{{4}}[-0-9A-Fa-f]{{4,}}$", "hashes or UUIDs"),
)
_NOUNS = {"index": "a row number", "id": "an id", "address": "an address or port", "time": "a time"}
_PLACEHOLDERS = (*MISSING_MARKERS, "0")  # some exporters write 0 for absent text
_CLOCK_FORMATS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p")
# A date such as 01/02 is read day first, as CICFlowMeter writes it.
_TIME_FORMATS = [day + clock for day in ("%d/%m/%Y ", "%m/%d/%Y ") for clock in _CLOCK_FORMATS]


def find_identifier(
    column: pl.Series, sample: pl.Series, *, has_header: bool, follows_address: bool
) -> Leak | None:
    """Return a `Leak` if `column` is an identifier. `sample` is an ordered subset of its rows."""
    sample = sample.drop_nulls()
    if sample.dtype == pl.String:
        detection = find_text_identifier(sample)
    else:
        numbers = sample.filter(sample.is_finite()).to_numpy()
        detection = _detect_by_values(column, numbers)
        if not detection and re.fullmatch(r"column \d+", column.name):
            detection = _detect_unnamed_id(numbers, has_header, follows_address)
    if not detection and (leak_kind := column_names.get_identifier_kind(column.name)):
        detection = leak_kind, f"it is named like {_NOUNS[leak_kind]}"
    return Leak(column.name, *detection) if detection else None


def parse_times(column: pl.Series) -> Floats | None:
    """Return sortable times, or None if `column` is unparsable or has under 3 distinct values."""
    if column.n_unique() < 3:
        return None
    if column.dtype != pl.String:
        return np.asarray(column.to_numpy(), np.float64)
    for time_format in (None, *_TIME_FORMATS):  # None lets Polars infer it
        try:
            times = column.str.to_datetime(time_format, strict=False, time_zone="UTC")
        except pl.exceptions.PolarsError:
            continue
        if times.null_count() - column.null_count() <= len(column) // 100:
            return np.asarray(times.dt.epoch().to_numpy(), np.float64)
    return None


def find_text_identifier(cells: pl.Series) -> Detection | None:
    """Return the kind of identifier that a text column's `cells` hold, and the evidence."""
    values = cells.filter(~cells.is_in(_PLACEHOLDERS))
    for leak_kind, pattern, description in _TEXT_PATTERNS:
        if 2 * values.str.contains(pattern).sum() > len(values):
            return leak_kind, f"it holds {description}"
    cells = cells.filter(~cells.is_in(MISSING_MARKERS))
    if len(cells) >= MIN_ROWS and cells.n_unique() > 0.8 * len(cells) and not is_numeric(cells):
        return "id", "nearly every row has a unique text"
    return None


def _describe_time_values(sample: Floats, *, is_property: bool) -> str | None:
    """Describe the times in `sample`, or return None if it has none. Values <= 0 are ignored."""
    values = sample[sample > 0]
    distinct_count = len(np.unique(values))
    is_sparse = 2 * len(values) < len(sample)
    if distinct_count < (MIN_ROWS if is_property or is_sparse else 2):
        return None
    if detection := find_unix_times(values, 0.95, require_clusters=is_property):
        return describe_times(values[detection[0]] / detection[1])
    if not is_property and np.isin(values, _YEARS).all():
        return "years"
    if is_property or values.min() < 2e7:
        return None
    is_date = cast_to_text(pl.Series(values)).str.contains(_COMPACT_DATE).to_numpy()
    return "dates, written as digits" if is_date.mean() >= 0.95 else None


def _detect_by_values(column: pl.Series, sample: Floats) -> Detection | None:
    distinct_count = len(np.unique(sample))
    if distinct_count < 2:
        return None
    is_integer = is_integral(sample)
    is_property = column_names.is_traffic_property(column.name)
    if times := _describe_time_values(sample, is_property=is_property):
        return "time", f"it holds {times}"
    if not is_property and is_integer and is_private_address(sample).mean() >= 0.8:
        return "address", "it holds private IP addresses, as numbers"
    if column_names.may_name_port(column.name) and has_typical_ports(sample):
        return "address", "it is named like a port, and holds port numbers"
    if not column_names.is_quantity(column.name) and has_port_distribution(sample):
        return "address", "it holds well-known or ephemeral port numbers"
    if distinct_count < 0.9 * len(sample) and not is_monotonic(sample):
        return None
    numbers = column.filter(column.is_finite()).to_numpy()
    if is_integer and is_collision_free(numbers):
        return "index", "every row has a unique integer"
    if not is_property and is_monotonic(numbers):
        return "index" if is_integer else "time", "it is monotonic in the row order"
    return None


def _detect_unnamed_id(sample: Floats, has_header: bool, follows_address: bool) -> Detection | None:
    """Detect an unnamed column of ports, or of pandas' row index, which restarts in each file."""
    if has_header and len(sample) >= MIN_ROWS and is_integral(sample) and sample.min() >= 0:
        return "index", "it holds integers, and the header has no name for it"
    if not has_header and follows_address and has_typical_ports(sample):
        return "address", "it follows a column of addresses, and holds port numbers"
    return None
