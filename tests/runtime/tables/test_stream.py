"""Tests that a streamed table has the same rows as the whole file, for any read size."""

import io
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tcc.runtime.input_stream import InputStream
from tcc.runtime.tables.cells import cast_to_float
from tcc.runtime.tables.read import read_table, stream_table

TABLES = {
    "plain": "size,kind\n1,a\n2.5,b\n3,c",
    "windows": "\ufeffsize,kind\r\n1,a\r\n2.5,b\r\n\r\n3,c\r\n",
    "old mac": "size,kind\r1,a\r2.5,b\r3,c\r",
    "title": "Flows of 3 May\n\nsize,kind\n1,a\n2.5,b\n3,c\n",
    "no header": "1,2,a\n2.5,3,b\n3,4,c\n",
    "digits in names": "size,byte 1,kind\n1,2,a\n2.5,3,b\n",
    "quoted breaks": 'size,kind\n1,"a\n""b"",\nc"\n2,"d,"\n3,"e\nf"\n',
    "text like numbers": "size,kind\n1,007\n2,1.50\n3,tcp\n",
    "decimal commas": "size;kind\n0,5;a\n1,234;b\n7;c\n",
    "joined files": "size,kind\n1,a\nsize,kind\n2,b\n",
    "missing": "size,kind\n1,a\n-,b\n,c\n4,\n",
    "units": "size,kind\n-,\n1,a\n2,b\n",
    "zeek": "#separator \\x09\n#open\t2020-1\n#fields\tsize\tkind\n#types\tcount\tstring\n"
    "1\ta\n2\tb\n#close\t2020-2\n",
    "arff": "@relation r\n@attribute size numeric\n@attribute kind {a,b}\n@data\n1,a\n2,b\n",
    "json": '{"size": 1, "kind": "a"}\n{"kind": "b"}\n\n{"size": 3}\n',
}


def stream_frames(data, read_bytes, on_bad_row=pytest.fail):
    stream = io.BytesIO(data)
    input_stream = InputStream(
        lambda size: stream.read(min(size, read_bytes)), Path("-"), is_file=False
    )
    return [table.frame for table in stream_table(input_stream, ["size"], ["kind"], on_bad_row)]


@pytest.mark.parametrize("read_bytes", [1, 7, 1000])
@pytest.mark.parametrize("name", TABLES)
def test_streamed_chunks_match_whole_file(tmp_path, name, read_bytes):
    (path := tmp_path / "table").write_bytes(data := TABLES[name].encode())
    expected = read_table(path).frame
    chunks = [
        frame.select(expected.columns).cast(expected.schema, strict=False)
        for frame in stream_frames(data, read_bytes)
    ]
    assert_frame_equal(pl.concat(chunks), expected)
    assert read_bytes > 1 or len(chunks) == len(expected)


ZEEK = "#separator \\x09\n#fields\tsize\tkind\n#types\tcount\tstring\n"
FORMATS = {
    "csv": ("size,kind\n", "{},a\n"),
    "quoted": ('"size","kind"\n', '"{}","a"\n'),
    "semicolons": ("size;kind\n", "{},0;a\n"),
    "zeek": (ZEEK, "{}\ta\n"),
    "json": ("", '{{"size": {}, "kind": "a"}}\n'),
}


def get_sizes(frames):
    return [size for frame in frames for size in cast_to_float(frame["size"])]


@pytest.mark.parametrize(("index", "read_bytes"), [(1, 30), (99, 30), (50, 1 << 20)])
@pytest.mark.parametrize(
    ("format_name", "bad_row", "message"),
    [
        ("csv", "7", "line {} has 1 of the 2 cells"),
        ("csv", "7,a,8,b", "line {} has 4 cells"),
        ("csv", '7,"a', "line {} has a stray quote"),
        ("csv", "many,a", "'size' must be numeric, got 'many'"),
        ("csv", "\0\0\0\0", "has 1 of the 2 cells"),
        ("quoted", '"7","a', "line {} has a stray quote"),
        ("semicolons", "7 up;a", "got '7 up'"),
        ("semicolons", "1.234;a", "1.234 in column 'size' is ambiguous"),
        ("zeek", "7", "has 1 of the 2 cells"),
        ("json", '{"size": 7, "ki', "not a JSON object"),
        ("json", "7", "not a JSON object"),
        ("json", '{"size": "many"}', "got 'many'"),
    ],
)
def test_stream_reports_and_drops_only_malformed_row(
    format_name, bad_row, message, index, read_bytes
):
    header, row = FORMATS[format_name]
    rows, errors = [row.format(size) for size in range(100)], []
    rows.insert(index, f"{bad_row}\n")
    assert get_sizes(
        stream_frames("".join([header, *rows]).encode(), read_bytes, errors.append)
    ) == [*range(100)]
    [error] = errors
    assert message.format(index + 2) in error


def test_stream_skips_oversized_row():
    data, errors = b"size,kind\n1,a\n2," + b"b" * (9 << 20) + b"\n3,c\n4\n", []
    assert get_sizes(stream_frames(data, 1 << 20, errors.append)) == [1, 3]
    assert errors == [
        "a line exceeds the limit of 4 MiB",
        "line 5 has 1 of the 2 cells that a row needs",
    ]


@pytest.mark.parametrize("read_bytes", [1, 1000])
def test_stream_follows_changed_zeek_columns(read_bytes):
    data = f"{ZEEK}1\ta\n#close\t2\n#separator \\x09\n#fields\tnew\tkind\tsize\n9\tb\t2\n"
    assert get_sizes(stream_frames(data.encode(), read_bytes)) == [1, 2]


def test_reader_skips_row_of_only_missing_markers(tmp_path):
    (path := tmp_path / "table").write_text("a,b,c,d\n-,-,,\n1,2,x,4\n-,3,,\n")
    table = read_table(path)
    assert table.frame["b"].to_list() == [2, 3]
    assert table.notes == ("skipped 1 row(s) with only missing values",)
