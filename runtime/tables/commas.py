"""Decides whether the comma in a cell like 64,1 is a decimal mark or separates repeated values.

tshark joins the values of a field that occurs twice in a packet, as in a tunnel or an ICMP error.
A cell that stays ambiguous is left as it is, and is an error wherever a number is needed.
"""

import re
from collections.abc import Collection
from typing import Literal

import polars as pl
from attrs import define

from tcc.runtime.tables.cells import has_match, is_numeric
from tcc.runtime.tables.context import ReadContext
from tcc.runtime.tables.names import normalize_name

_VALUE = r"(-?[\d.]+([eE][-+]?\d+)?|0x[[:xdigit:]]+|[[:xdigit:]]*:[[:xdigit:]:.]+|True|False)"
_PAIR = r"^[-+]?\d+,\d+([eE][-+]?\d+)?$"
_GROUPED = r"^[-+]?[1-9]\d{0,2}(,\d\d\d?)*,\d{3}(\.\d+)?$"
_ONLY_DECIMAL = r"^[-+]?(\d+,(0\d+|\d+[eE].*)|[1-9]\d{0,2}(\.\d{3})+,\d+)$|^-\d+,\d+$"
_TSHARK_FIELD = re.compile(
    r"(?i)(^|\.)(arp|coap|dhcp|dns|eth|geneve|gre|gtp|http2?|icmp(v6)?|ip(v6)?|mbtcp|modbus|mpls|mqtt"
    r"|ntp|quic|radiotap|rtp|sctp|sip|smb2?|ssl|tcp|tls|udp|vlan|vxlan|wlan|wpan)\.[a-z\d_.]+$"
)
_FRACTIONAL_NAME = re.compile(r"(?i)time|delta|dur|rtt|rate|ratio|mean|avg|std")
_SAMPLE_CELLS = 10_000

_Names = Collection[str]
_CommaUsage = Literal["decimal", "likely decimal", "list", "grouped", "unclear"]


@define
class CommaResolver:
    """Interprets commas in cells, using the evidence from all columns and chunks of a table."""

    context: ReadContext
    has_decimals: bool = False
    has_lists: bool = False

    def resolve_commas(self, frame: pl.DataFrame, number_names: _Names | None) -> pl.DataFrame:
        """Return `frame` with decimal commas converted, and lists reduced to their first value.

        `number_names` are the columns that must hold numbers, or None if any column may.
        """
        usages = {
            column.name: usage
            for column in frame
            if type(column.dtype) is pl.String
            and normalize_name(column.name) not in self.context.list_keys
            and (usage := self._classify_commas(column))
        }
        self.has_lists |= "list" in usages.values()
        self.has_decimals |= self.context.delimiter in ("\t", ";", "|") and (
            "decimal" in usages.values()
            or ("likely decimal" in usages.values() and not self.has_lists)
        )
        if self.has_decimals:
            frame = self._drop_ambiguous_points(frame, usages, number_names)
        for name, usage in usages.items():
            if usage == "list" or (
                self.has_lists and not self.has_decimals and _may_be_list(name, usage)
            ):
                cells = frame[name].str.replace(rf"^({_VALUE})(,{_VALUE})+$", "$1")
                note = f"took the first value of {{}} repeated field(s) in column {name!r}"
            elif self.has_decimals and (usage == "decimal" or not self.has_lists):
                cells, note = _replace_decimal_commas(frame[name]), ""
            else:
                continue
            if number_names is None:
                is_number = is_numeric(cells.drop_nulls().head(_SAMPLE_CELLS))
            else:
                is_number = name in number_names
            if is_number or _is_tshark_field(name):
                self.context.notes[note] += int((cells != frame[name]).sum()) if note else 0
                frame = frame.with_columns(cells)
        return frame

    def _classify_commas(self, column: pl.Series) -> _CommaUsage | None:
        if "ja3" in column.name or not has_match(column, ","):  # commas are a part of a JA3 string
            return None
        has_comma = column.str.contains(",", literal=True)
        sample = column.filter(has_comma).head(_SAMPLE_CELLS)
        cells = sample.filter(sample.str.contains(rf"^\+?{_VALUE}(,{_VALUE})+$"))
        if 2 * len(cells) <= len(sample):
            return None
        is_pair, is_grouped = cells.str.contains(_PAIR), cells.str.contains(_GROUPED)
        if (cells.str.contains(_ONLY_DECIMAL) & ~is_grouped).any():
            return "decimal"
        if _is_tshark_field(column.name) and not (
            cells.str.contains(r"^\d,\d{3}$").all() or cells.str.contains(r",0\d\d$").any()
        ):
            return "list"
        if is_grouped.all():
            return "grouped"
        if self.context.delimiter == ";" and is_pair.any():
            return "likely decimal"
        heads, tails = (cells.str.extract(r"^(\d\d+),(\d+)$", group) for group in (1, 2))
        if (~is_pair & ~is_grouped).any() or (heads == tails).sum() >= max(2, len(cells) / 3):
            return "list"
        is_frequent = cells.n_unique() > 2 and 2 * int(has_comma.sum()) > column.count()
        has_fraction = cells.str.contains(r"^0,([2-9]|\d\d)").any()
        return "likely decimal" if is_frequent or has_fraction else "unclear"

    def _drop_ambiguous_points(
        self, frame: pl.DataFrame, comma_names: _Names, number_names: _Names | None
    ) -> pl.DataFrame:
        """Reject rows with a value like 1.234, whose point may be a thousands separator."""
        for name in frame.columns if number_names is None else number_names:
            if frame[name].dtype == pl.Float64 or (
                name in comma_names and has_match(frame[name], r"\.")
            ):
                numbers = frame[name].cast(pl.Float64, strict=False).abs()
                has_point = (numbers.is_finite() & (numbers != numbers.floor())).fill_null(False)
                decimals = numbers.filter(has_point)
                if (decimals.is_between(1, 1000) & (decimals == decimals.round(3))).all():
                    for number in decimals:
                        self.context.on_bad_row(
                            f"it has decimal commas, so the point of {number} in column {name!r} "
                            "is ambiguous: use one decimal mark and no thousands separator"
                        )
                    frame = frame.filter(~has_point) if len(decimals) else frame
        return frame


def _replace_decimal_commas(cells: pl.Series) -> pl.Series:
    if has_match(cells, r"\."):  # 1.234,5 must stay unreadable
        return cells.str.replace(r"^([^.,]*),([^.,]*)$", "$1.$2")
    return cells.str.replace(",", ".", literal=True)


def _is_tshark_field(name: str) -> bool:
    return bool(_TSHARK_FIELD.search(name)) and not _FRACTIONAL_NAME.search(name)


def _may_be_list(name: str, usage: _CommaUsage) -> bool:
    if usage == "grouped":
        return _is_tshark_field(name)
    return usage in ("likely decimal", "unclear") and not _FRACTIONAL_NAME.search(name)
