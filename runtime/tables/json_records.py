"""Parses JSON records, and flattens nested values to columns."""

import re
from collections.abc import Iterator

import polars as pl

from tcc.runtime.tables.context import ReadContext
from tcc.runtime.tables.names import check_column_count, make_unique_names, normalize_name

_ORDER_BYTES = 1 << 15
# Suricata logs hundreds of its own counters in each of these, and no traffic.
_STATS_RECORD = re.compile(rb'(?m)^\{"timestamp":"[^"]*","event_type":"stats",.*')
_BULK_ACTION = re.compile(rb'(?m)^\{"index": ?\{"_index":[^{}\n]*\}\}$')  # as `tshark -T ek` writes
_NUMBER_TEXT = r"^(-?\d+(\.\d+)?|0x[[:xdigit:]]+)$"


def parse_json_lines(
    blocks: Iterator[bytes], context: ReadContext, line_count: int
) -> Iterator[pl.DataFrame]:
    for block in blocks:
        if b'"event_type":"stats"' in block:
            block, count = _STATS_RECORD.subn(b"", block)
            context.notes["skipped {} of Suricata's stats record(s)"] += count
        if b'"_index":' in block:
            block, count = _BULK_ACTION.subn(b"", block)
            context.notes["skipped {} Elasticsearch index line(s)"] += count
        if not block.isascii():
            block = block.decode(errors="replace").replace("\n\ufeff", "\n").encode()
        yield from _parse_block(block, context, line_count)
        line_count += block.count(b"\n")
        context.report_position("json", line_count)


def _parse_block(block: bytes, context: ReadContext, line_count: int) -> Iterator[pl.DataFrame]:
    """Parse JSON lines, bisecting if Polars rejects a malformed line or a field of mixed types."""
    if not block.strip():
        return
    try:
        frame = flatten_frame(pl.read_ndjson(block, infer_schema_length=None), context)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        middle = len(block) // 2
        if offset := block.find(b"\n", middle, -1) + 1 or block.rfind(b"\n", 0, middle) + 1:
            yield from _parse_block(block[:offset], context, line_count)
            line_count += block.count(b"\n", 0, offset)
            yield from _parse_block(block[offset:], context, line_count)
        else:
            prefix = block[:40].decode(errors="replace").strip()
            context.on_bad_row(f"line {line_count + 1} is not a JSON object: {prefix!r}")
    else:
        # Polars returns the fields of a large object in an order that changes from run to run.
        keys = re.findall(r'"([^"]*)"\s*:', block[:_ORDER_BYTES].decode(errors="replace"))
        order = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        paths = {name: [name] if name in order else name.split(".") for name in frame.columns}
        ranks = {name: [(order.get(key, len(order)), key) for key in paths[name]] for name in paths}
        yield frame[sorted(ranks, key=ranks.__getitem__)]


def flatten_frame(frame: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    """Return Float64 and String columns, with dotted names for the fields of a struct."""
    check_column_count(frame.width)
    columns = [leaf for column in frame for leaf in _flatten_column(column, context)]
    names = make_unique_names(tuple(column.name for column in columns))
    return pl.DataFrame([column.alias(name) for column, name in zip(columns, names, strict=True)])


def _flatten_column(column: pl.Series, context: ReadContext) -> Iterator[pl.Series]:
    dtype = column.dtype
    is_kept_whole = isinstance(dtype, pl.List | pl.Array | pl.Binary) and context.list_keys
    if is_kept_whole and normalize_name(column.name) in context.list_keys:
        yield column.arr.to_list() if isinstance(dtype, pl.Array) else column
    elif isinstance(dtype, pl.Struct):
        for field in dtype.fields:
            member = column.struct.field(field.name)
            yield from _flatten_column(member.alias(f"{column.name}.{field.name}"), context)
    elif isinstance(dtype, pl.List | pl.Array):
        lists = column if isinstance(dtype, pl.List) else column.arr.to_list()
        is_truncated = lists.list.len() > 1
        if dtype.inner in (pl.String, pl.Categorical, pl.Enum):
            lists = lists.cast(pl.List(pl.String))
            are_numbers = lists.list.eval(pl.element().str.contains(_NUMBER_TEXT)).list.all()
            is_truncated = (is_truncated & are_numbers).fill_null(False)
            yield lists.list.first().zip_with(is_truncated, lists.list.join(","))
        else:
            yield from _flatten_column(lists.list.first(), context)
        note = f"took the first item of {{}} list(s) in column {column.name!r}"
        context.notes[note] += int(is_truncated.sum())
    elif isinstance(dtype, pl.Duration):
        yield column.dt.total_nanoseconds() / 1e9
    else:
        yield column.cast(pl.Float64 if dtype.is_numeric() or dtype == pl.Boolean else pl.String)
