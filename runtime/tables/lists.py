"""Parses list columns, whether nested or written as text, to flat arrays."""

import re

import numpy as np
import polars as pl
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.errors import TccError

_PADDING = "[](){}, \t\n"
_ITEM = r"[^\s\[\](){},;|]+"
_SEPARATOR = re.compile(r", |[,|; ]")
_SAMPLE_CELLS = 20


@frozen(eq=False)
class FlatLists:
    values: NDArray[np.float64]  # every row's items, with NaN for a null or non-numeric item
    lengths: NDArray[np.int64]  # of each row; a null list is empty

    def index_rows(self) -> NDArray[np.intp]:
        """Return the row index of each value."""
        return np.arange(len(self.lengths)).repeat(self.lengths)


def has_lists(column: pl.Series) -> bool:
    """Return whether `column` is nested, or starts with lists in square brackets."""
    is_text = column.dtype == pl.String
    return column.head(100).str.starts_with("[").any() if is_text else column.dtype.is_nested()


def parse_number_lists(column: pl.Series) -> FlatLists:
    """Parse nested lists, or text such as `[1, 2]`, `[1|2]` or `1 2`. A number is a list of one."""
    if column.dtype == pl.String:
        return _flatten_lists(_parse_text(column))
    if not isinstance(column.dtype, pl.List):
        lengths = column.is_not_null().to_numpy().astype(np.int64)
        return FlatLists(column.drop_nulls().cast(pl.Float64, strict=False).to_numpy(), lengths)
    if column.dtype.inner.is_nested():
        raise TccError(f"column {column.name!r} must have lists of numbers, got {column.dtype}")
    return _flatten_lists(column)


def parse_time_lists(column: pl.Series) -> FlatLists:
    """Parse lists of ISO 8601 times, or of Unix times, as seconds."""
    lists = column.str.extract_all(_ITEM) if column.dtype == pl.String else column
    if lists.dtype == pl.List(pl.String):
        text = pl.element().str.strip_suffix("Z")
        times = text.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f", time_unit="us", strict=False)
        seconds = pl.coalesce(times.dt.epoch("us") / 1e6, text.cast(pl.Float64, strict=False))
        lists = lists.list.eval(seconds)
    elif lists.dtype == pl.List(pl.Datetime):
        lists = lists.list.eval(pl.element().dt.epoch("us") / 1e6)
    return parse_number_lists(lists)


def select_inner_lists(column: pl.Series, index: int) -> pl.Series:
    """Return list number `index` of each cell that has a list of lists, or null if it has none."""
    lists = column.str.split("]") if column.dtype == pl.String else column
    if not column.count():
        return column
    if not isinstance(lists.dtype, pl.List) or lists.dtype.inner.is_numeric():
        raise TccError(f"column {column.name!r} must have lists of lists, got {column.dtype}")
    inner = lists.list.get(index, null_on_oob=True)
    return inner.arr.to_list() if isinstance(inner.dtype, pl.Array) else inner


def format_lists(column: pl.Series) -> pl.Series:
    """Return a column of lists as text such as `[1, 2]`, and one of bytes as hexadecimal."""
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if not column.dtype.is_nested():
        return column
    texts = [None if items is None else str(items) for items in column.to_list()]
    return pl.Series(column.name, texts, pl.String)


def _parse_text(column: pl.Series) -> pl.Series:
    texts = column.str.strip_chars(_PADDING).replace("", None)
    separator = _SEPARATOR.search("".join(texts.head(_SAMPLE_CELLS).drop_nulls()))
    lists = texts.str.split(separator[0] if separator else ", ")
    numbers = lists.cast(pl.List(pl.Float64), strict=False)
    if not numbers.explode(empty_as_null=False, keep_nulls=False).has_nulls():
        return numbers
    # The pattern is slower, but takes any mix of separators, and the padding that NumPy prints.
    items = texts.str.replace_all(r"[,;|]\s*[,;|]", ",null,").str.extract_all(_ITEM)
    return items.cast(pl.List(pl.Float64), strict=False)


def _flatten_lists(lists: pl.Series) -> FlatLists:
    items = lists.explode(empty_as_null=False, keep_nulls=False).cast(pl.Float64, strict=False)
    return FlatLists(items.to_numpy(), lists.list.len().fill_null(0).to_numpy().astype(np.int64))
