"""Reads the rows of tables and arrays as chunks, from a file or a pipe."""

import signal
from collections.abc import Iterator
from pathlib import Path
from queue import Empty, Queue
from threading import Thread
from typing import TYPE_CHECKING, TypeVar

from tcc.runtime.agent.chunks import Chunks, ReaderState
from tcc.runtime.errors import TccError
from tcc.runtime.input_stream import InputStoppedError, InputStream, open_input
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.format_detection import DataFormat
from tcc.runtime.inputs.packet_sequences import PacketFeatures
from tcc.runtime.traffic.capture import IDLE_SECONDS

if TYPE_CHECKING:
    from tcc.runtime.tables.position import TableCursor

T = TypeVar("T")


def read_row_file(
    state: ReaderState, path: Path, data_format: DataFormat, cursor: "TableCursor | None" = None
) -> Chunks:
    try:
        with open_input(path, lambda: state.is_stopped) as stream:
            chunks = read_stream_rows(state, stream, data_format, cursor)
            yield from state.iterate_until_stopped(chunks, path)
    except InputStoppedError:
        state.report_unread_input(path)


def read_row_pipe(state: ReaderState, stream: InputStream, data_format: DataFormat) -> Chunks:
    return _prefetch_items(read_stream_rows(state, stream, data_format))


def check_same_parsing(parsed: Features, features: Features) -> None:
    """Raise unless `features` can encode rows that were parsed for the features `parsed`."""
    parsed_columns = {(column.name, type(column)) for column in parsed.columns}
    for column in features.columns:
        if (column.name, type(column)) not in parsed_columns:
            raise TccError(f"the open table was not parsed for the column {column.name!r}")
    if _get_sequence_layout(parsed) != _get_sequence_layout(features):
        raise TccError("the open table was parsed for other packet sequence options")


def _get_sequence_layout(features: Features) -> object:
    is_sequence = isinstance(features, PacketFeatures)
    return (features.extractor, features.named_inputs) if is_sequence else None


def read_stream_rows(
    state: ReaderState,
    stream: InputStream,
    data_format: DataFormat,
    cursor: "TableCursor | None" = None,
) -> Chunks:
    from tcc.runtime.agent.rows import read_rows  # packets need no Polars

    # Importing Polars adds a SIGINT handler that aborts its work, which would lose verdicts.
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
    return read_rows(state, stream, data_format, cursor)


def _prefetch_items(items: Iterator[T]) -> Iterator[T | None]:
    """Read `items` on a thread, and yield None at each idle tick, so that timers still run."""
    queue: Queue[T | BaseException] = Queue(1)

    def fill_queue() -> None:
        try:
            while True:
                queue.put(next(items))
        except BaseException as error:
            queue.put(error)

    Thread(target=fill_queue, name="reader", daemon=True).start()
    while True:
        try:
            item = queue.get(timeout=IDLE_SECONDS)
        except Empty:
            yield None
            continue
        if isinstance(item, StopIteration):
            return
        if isinstance(item, BaseException):
            raise item
        yield item
