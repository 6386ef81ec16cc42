"""Convert in-memory arrays, bytes and data frames to shards, as if read from a file."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from math import isnan
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from tcc.runtime.errors import TccError
from tcc.runtime.inputs.arrays import cast_to_bytes
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.packet_layouts import LIST_KEYS, list_required_columns
from tcc.runtime.inputs.packet_sequences import PacketFeatures
from tcc.runtime.inputs.packet_tables import create_sequence_shard
from tcc.runtime.inputs.shards import Shard
from tcc.runtime.tables.names import normalize_name
from tcc.runtime.tables.read import ParsedTable, convert_frame

_PATH = Path("the input")  # the file name in messages


class DataFrameLike(Protocol):
    @property
    def columns(self) -> Any: ...

    def __getitem__(self, column: Any, /) -> Any: ...


Events = ArrayLike | DataFrameLike | Mapping[str, Any] | Sequence[bytes]


def convert_events(events: Events, features: Features) -> Shard:
    is_table = isinstance(events, Mapping) or hasattr(events, "columns")
    if isinstance(features, PacketFeatures):
        return _convert_sequences(events, features, is_table=is_table)
    if features.data_format == "table":
        names = [column.name for column in features.columns]
        frame = events if is_table else _name_columns(events, names)
        return Shard(path=_PATH, rows=_convert_table(frame, names))
    if is_table:
        raise TccError("this build requires session bytes (`bytes` or an array), got a table")
    return Shard(path=_PATH, rows=_convert_sessions(events, features.input_length))


def _convert_sequences(events: Any, features: PacketFeatures, *, is_table: bool) -> Shard:
    """Convert a table of packet lists, lists of signed sizes, or rows that are already encoded."""
    is_encoded = isinstance(events, np.ndarray) and events.dtype == np.uint8
    if is_encoded and events.shape[-1:] == (features.input_length,):
        return Shard(path=_PATH, rows=events.reshape(-1, features.input_length))
    try:
        table = events if is_table else {"sizes": _list_sequences(events)}
        names = {str(name): name for name in getattr(table, "columns", table)}
        required_names = list_required_columns(list(names))
        columns = [_convert_lists(name, table[names[name]]) for name in required_names]
        frame = convert_frame(pl.DataFrame(columns), LIST_KEYS)
    except (pl.exceptions.PolarsError, TypeError, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0]
        raise TccError(f"cannot read the input as packet sequences: {cause}") from None
    return create_sequence_shard(features, _PATH, ParsedTable(frame))


def _list_sequences(events: Any) -> Any:
    """Return `events`, which are one list of signed sizes or several, as several."""
    first_item: object = next(iter(events), [])
    if isinstance(events, bytes | bytearray) or isinstance(first_item, bytes | bytearray):
        raise TypeError("expected lists of signed sizes or a table, got bytes")
    return [events] if np.isscalar(first_item) else events


def _convert_lists(name: str, cells: Any) -> pl.Series:
    """Convert a column whose cells may be lists or arrays, in which None or NaN is a null list."""
    if isinstance(cells, pl.Series):
        return cells.alias(name)
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "iuf":
        return pl.Series(name, cells)
    items = (cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells)
    values = [None if isinstance(item, float) and isnan(item) else item for item in items]
    sample = next((value for value in values if isinstance(value, list | tuple) and value), None)
    if sample is None or isinstance(sample[0], str | datetime):
        return pl.Series(name, values)
    number_lists = pl.List(pl.Float64)
    is_matrix = isinstance(sample[0], list | tuple)
    return pl.Series(
        name, values, pl.List(number_lists) if is_matrix else number_lists, strict=False
    )


def _convert_sessions(events: Any, length: int) -> NDArray[np.uint8]:
    events = [events] if isinstance(events, bytes | bytearray) else events
    if isinstance(events, Sequence) and all(isinstance(row, bytes | bytearray) for row in events):
        data = b"".join(session[:length].ljust(length, b"\0") for session in events)
        return np.frombuffer(data, np.uint8).reshape(-1, length)
    rows = _convert_array(events)
    return cast_to_bytes(rows, _PATH) if len(rows) else np.zeros((0, length), np.uint8)


def _name_columns(events: Any, names: list[str]) -> dict[str, NDArray[Any]]:
    rows = _convert_array(events)
    if rows.shape[1:] != (len(names),):
        expected = f"rows of {len(names)} columns, in the order of its `columns`"
        raise TccError(f"this build reads {expected}, but the array's shape is {rows.shape}")
    return dict(zip(names, rows.T, strict=True))


def _convert_array(events: Any) -> NDArray[Any]:
    try:
        return np.atleast_2d(events)
    except ValueError as error:
        raise TccError(f"the input's rows differ in length: {error}") from None


def _convert_table(frame: Any, names: list[str]) -> pl.DataFrame:
    """Convert the columns of `frame` that are in `names` to a Polars frame, ignoring the others."""
    required_keys, all_names = set(map(normalize_name, names)), getattr(frame, "columns", frame)
    input_names = [name for name in all_names if normalize_name(str(name)) in required_keys]
    try:
        columns = [_convert_column(str(name), frame[name]) for name in input_names]
        return convert_frame(pl.DataFrame(columns))
    except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
        raise TccError(f"cannot read the input as a table: {error}") from None


def _convert_column(name: str, cells: Any) -> pl.Series:
    """Convert `cells` through NumPy, since Polars needs PyArrow for pandas' extension types."""
    if isinstance(cells, pl.Series):
        return cells
    values = np.atleast_1d(cells)
    if values.dtype != object:
        return pl.Series(name, values)
    is_missing = np.asarray(cells.isna()) if hasattr(cells, "isna") else values != values
    pairs = zip(values.tolist(), is_missing.tolist(), strict=True)
    texts = [None if value is None or is_null else str(value) for value, is_null in pairs]
    return pl.Series(name, texts, pl.String)
