"""Streams the rows of a table or an array file in batches."""

import logging
import time
from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tcc.runtime.agent.chunks import Chunk, ReaderState
from tcc.runtime.input_stream import InputStoppedError, InputStream
from tcc.runtime.inputs.arrays import stream_arrays
from tcc.runtime.inputs.columns import NumericColumn, TextColumn
from tcc.runtime.inputs.encoding import create_table_shard, encode_batch
from tcc.runtime.inputs.format_detection import DataFormat
from tcc.runtime.inputs.packet_layouts import LIST_KEYS
from tcc.runtime.inputs.packet_sequences import PacketFeatures
from tcc.runtime.inputs.packet_tables import stream_sequence_shards
from tcc.runtime.inputs.shards import Rows, Shard
from tcc.runtime.tables.cells import cast_to_text
from tcc.runtime.tables.names import normalize_name
from tcc.runtime.tables.position import TableCursor
from tcc.runtime.tables.read import ParsedTable, stream_table

MAX_INITIAL_WARNINGS, WARNING_INTERVAL_SECONDS = 20, 10
_MAX_SKIPPED_AFTER_STOP = 1000  # one chunk of malformed rows can take minutes to report
_FLOW_COLUMNS = ("flow", "flowid", "uid")  # CICFlowMeter's and Zeek's among them

log = logging.getLogger(__name__)


def read_rows(
    state: ReaderState, stream: InputStream, data_format: DataFormat, cursor: TableCursor | None
) -> Iterator[Chunk]:
    """Yield each batch, encoded for the build that is current by then."""
    is_arrays = data_format == "arrays"
    for shard in stream_arrays(stream) if is_arrays else _read_table(state, stream, cursor):
        batch = encode_batch(features := state.features, shard, raw=True)
        yield Chunk(features, batch, time.monotonic(), _get_flow_identifiers(shard.rows))


def _read_table(
    state: ReaderState, stream: InputStream, cursor: TableCursor | None
) -> Iterator[Shard]:
    features, counts = state.features, state.counts
    number_columns, text_columns = (
        [column.name for column in features.columns if isinstance(column, column_type)]
        for column_type in (NumericColumn, TextColumn)
    )
    skipped_after_stop = 0

    def report_skipped_row(reason: str) -> None:
        nonlocal skipped_after_stop
        skipped_after_stop += stream.is_stopped()
        if skipped_after_stop > _MAX_SKIPPED_AFTER_STOP:
            raise InputStoppedError
        counts.unreadable_rows += 1
        count, now = counts.unreadable_rows, time.monotonic()
        if count <= MAX_INITIAL_WARNINGS or now - state.warning_time > WARNING_INTERVAL_SECONDS:
            log.warning(f"skipped a row of {stream.name} ({count:,} so far): {reason}")
            state.warning_time = now

    def read_tables(list_keys: frozenset[str] = frozenset()) -> Iterator[ParsedTable]:
        columns = number_columns, text_columns
        for table in stream_table(stream, *columns, report_skipped_row, list_keys, cursor):
            if table.frame.height:
                yield table
            else:
                log.warning(f"{stream.path.name}: {'; '.join(table.notes)}")

    try:
        if isinstance(features, PacketFeatures):
            tables = read_tables(LIST_KEYS)
            yield from stream_sequence_shards(features, stream, tables, report_skipped_row, cursor)
        else:
            yield from (create_table_shard(stream.path, table) for table in read_tables())
    except InputStoppedError:
        if stream.is_file or cursor:
            raise
        log.warning(f"stopped reading {stream.name}, whose rows are unreadable")


def _get_flow_identifiers(rows: Rows) -> NDArray[np.object_] | None:
    if not isinstance(rows, pl.DataFrame):
        return None
    names = (name for name in rows.columns if normalize_name(name) in _FLOW_COLUMNS)
    return next((cast_to_text(rows[name]).to_numpy() for name in names), None)
