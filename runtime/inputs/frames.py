"""Select the columns of a Polars frame by name, and convert them to raw inputs."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
from attrs import evolve
from numpy.typing import NDArray

from tcc.runtime.errors import TccError
from tcc.runtime.escaping import escape_formula
from tcc.runtime.inputs.columns import Column, TextColumn
from tcc.runtime.inputs.label_normalization import normalize_label
from tcc.runtime.inputs.shards import Rows, Shard
from tcc.runtime.tables.cells import cast_to_float, cast_to_text
from tcc.runtime.tables.names import normalize_name


def get_frame(rows: Rows) -> pl.DataFrame:
    assert isinstance(rows, pl.DataFrame)
    return rows


def select_columns(rows: Rows, names: Iterable[str]) -> list[pl.Series]:
    """Return the columns of `rows` that match `names` when normalized. Raise if any is absent."""
    frame = get_frame(rows)
    actual_names = {normalize_name(name): name for name in frame.columns}
    matches = {name: actual_names.get(normalize_name(name)) for name in names}
    if missing := [repr(name) for name, match in matches.items() if match is None]:
        suffix = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise TccError(f"the table lacks the column(s) {', '.join(missing[:5])}{suffix}")
    return [frame.get_column(match) for match in matches.values() if match is not None]


def add_omitted_columns(shard: Shard, names: Sequence[str]) -> Shard:
    """Add a null column for each of `names` that a JSON `shard` omits, unless it omits them all."""
    if not shard.omits_nulls:
        return shard
    frame = get_frame(shard.rows)
    keys = set(map(normalize_name, frame.columns))
    new_names = [name for name in names if normalize_name(name) not in keys]
    if not 0 < len(new_names) < len(names):
        return shard
    rows = frame.with_columns(pl.lit(None, pl.String).alias(name) for name in new_names)
    note = f"{shard.path.name}: no record sets {', '.join(map(repr, new_names))}: read as missing"
    return evolve(shard, rows=rows, notes=(*shard.notes, note))


def has_fractions(rows: Rows, name: str) -> bool:
    key = normalize_name(name)
    matches = (cells for cells in get_frame(rows) if normalize_name(cells.name) == key)
    return any(np.any(cast_to_float(cells) % 1 > 0) for cells in matches)


def iterate_raw_inputs(columns: Sequence[Column], rows: Rows) -> Iterator[NDArray[Any]]:
    """Yield each column's unscaled numbers. Text becomes its index in `column.values`, or -1."""
    series = select_columns(rows, [column.name for column in columns])
    for column, cells in zip(columns, series, strict=True):
        yield _find_codes(column, cells) if isinstance(column, TextColumn) else cast_to_float(cells)


def describe_respellings(columns: Sequence[Column], rows: Rows) -> tuple[str, ...]:
    """Return up to five notes on cells that were matched to a known value, as 'TCP' to 'tcp'."""
    if not (text_columns := [column for column in columns if isinstance(column, TextColumn)]):
        return ()
    series = select_columns(rows, [column.name for column in text_columns])
    return tuple(
        f"in column {column.name!r}, read {text!r} as {value!r}"
        for column, cells in zip(text_columns, series, strict=True)
        for text, value in _find_respellings(column, cast_to_text(cells.unique())).items()
        if text != escape_formula(value)
    )[:5]


def _find_codes(column: TextColumn, cells: pl.Series) -> NDArray[np.int32]:
    texts = cast_to_text(cells)
    indices = texts.cast(pl.Enum(column.values), strict=False)
    if indices.null_count() > texts.null_count() and (
        respellings := _find_respellings(column, texts.filter(indices.is_null()).unique())
    ):
        indices = texts.replace(respellings).cast(pl.Enum(column.values), strict=False)
    return indices.to_physical().cast(pl.Int32).fill_null(-1).to_numpy()


def _find_respellings(column: TextColumn, texts: pl.Series) -> dict[str, str]:
    """Map each of `texts` that is another spelling of one of the column's values to that value."""
    if not (unknown_texts := sorted({*texts.drop_nulls()} - {*column.values})):
        return {}
    key_counts = Counter(map(normalize_label, column.values))
    # Letter case carries meaning in Zeek's history, and in flags such as Argus's `e s`.
    words = {
        normalize_label(value): value
        for value in column.values
        if column.name != "history"
        and key_counts[normalize_label(value)] == 1
        and re.search(r"[^\W\d]{2}", value)
    }
    aliases = {escape_formula(value): value for value in column.values}
    # A file that has only numbers in this column loses their spelling: 02 is read as 2.
    numbers = (value for value in column.values if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value))
    aliases |= {str(float(value)).removesuffix(".0"): value for value in numbers}
    return {
        text: value
        for text in unknown_texts
        if (value := aliases.get(text) or words.get(normalize_label(text)))
    }
