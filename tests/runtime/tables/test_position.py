"""Tests that a table's reader gives the same rows when it resumes at any reported position."""

import io
from pathlib import Path

import msgspec
import pytest

from tcc.runtime.input_stream import InputStream
from tcc.runtime.tables.position import TableCursor, TablePosition
from tcc.runtime.tables.read import stream_table
from tests.runtime.tables.test_stream import TABLES


def read_rows(data, cursor):
    """Return the rows from the position of `cursor` on. One byte arrives at a time."""
    file = io.BytesIO(data)
    stream = InputStream(lambda _: file.read(1), Path("-"), is_file=False)
    tables = stream_table(stream, ["size"], ["kind"], pytest.fail, cursor=cursor)
    return [row for table in tables for row in table.frame.iter_rows(named=True)]


def copy_position(position):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(position), type=TablePosition)


@pytest.mark.parametrize("name", [name for name in TABLES if name != "no header"])
def test_growing_table_resumes_after_any_byte(name):
    data = TABLES[name].encode()
    expected_rows = read_rows(data, TableCursor())
    for size in range(0, len(data), 3):
        rows = read_rows(data[:size], cursor := TableCursor(is_growing=True))
        rows += read_rows(data, TableCursor(copy_position(cursor.position)))
        assert rows == expected_rows, size
