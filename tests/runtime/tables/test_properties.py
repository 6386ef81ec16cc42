"""Property tests on seeded random tables: chunk size independence, and corrupt input."""

import contextlib
import csv
import io
import json
from pathlib import Path
from random import Random

import polars as pl
import pytest

from tcc.runtime.errors import TccError
from tcc.runtime.input_stream import InputStream
from tcc.runtime.tables import delimited, read
from tcc.runtime.tables.cells import cast_to_float
from tests.runtime.tables.test_formats import ENCODINGS, NFDUMP_FOOTER

TEXTS = ["tcp", "007", "1.50", "0", "x^a", "a b", 'say "hi"', "two\nlines", "a,b;c\td|e", "é", None]
NAMES = ["size", "rate", "kind"]


def create_table(rng):
    """Return the text of several joined files, and the rows that they hold."""
    delimiter, line_ending = rng.choice(",;\t|"), rng.choice(["\n", "\r\n", "\r"])
    quoting, is_json = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.random() < 0.2
    text, rows = io.StringIO(), []
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    for _ in range(rng.randint(1, 3)):
        names, texts = rng.sample(NAMES, 3), rng.sample(TEXTS, 3)
        if not is_json:
            writer.writerow(names)
        for index in range(rng.randint(1, 25)):
            rate = rng.choice([0.125, -3.0, 1e9, None]) if index else 2.0
            rows.append((rng.randrange(999), rate, rng.choice(texts) if index else "udp"))
            record = dict(zip(NAMES, rows[-1], strict=True))
            if is_json:
                text.write(
                    json.dumps({name: record[name] for name in names if record[name] is not None})
                    + "\n"
                )
            else:
                missing_marker = rng.choice(["", "", "-"])
                writer.writerow({**record, "rate": rate or missing_marker}[name] for name in names)
            text.write("\n" * (rng.random() < 0.1))
        if not is_json and rng.random() < 0.3:
            text.write(NFDUMP_FOOTER.replace(",", delimiter))
    return text.getvalue().replace("\n", line_ending).encode(), rows


def read_file(path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(read, "FILE_CHUNK_BYTES", chunk_bytes)
    frame = read.read_table(path).frame
    return frame.select(sorted(frame.columns))


def stream_frames(data, read_bytes, on_bad_row):
    stream = io.BytesIO(data)
    input_stream = InputStream(
        lambda size: stream.read(min(size, read_bytes)), Path("-"), is_file=False
    )
    return [
        table.frame for table in read.stream_table(input_stream, NAMES[:2], NAMES[2:], on_bad_row)
    ]


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    """Lower the size thresholds, so that small tables are split and reach Polars."""
    monkeypatch.setattr(delimited, "_SCHEMA_BYTES", 1)
    monkeypatch.setattr(delimited, "_MIN_SPLIT_BYTES", 40)


@pytest.mark.parametrize("seed", range(30))
def test_chunk_size_does_not_change_rows(tmp_path, monkeypatch, seed):
    data, expected = create_table(Random(seed))
    (path := tmp_path / "table").write_bytes(data)
    for size in (3, 100, 1 << 20):
        assert read_file(path, monkeypatch, size)[NAMES].rows() == expected
        frames = [frame[NAMES] for frame in stream_frames(data, size, pytest.fail) if frame.height]
        numbers = (frame.with_columns(rate=cast_to_float(frame["rate"])) for frame in frames)
        assert pl.concat(numbers).fill_nan(None).rows() == expected


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data))
        data[start : start + rng.randrange(3)] = rng.choices(
            b',;\t\n\r""#{}[\0\xff1. ', k=rng.randrange(3)
        )
    return bytes(data)


@pytest.mark.parametrize("seed", range(100))
def test_polars_and_csv_parsers_agree_on_corrupt_table(tmp_path, monkeypatch, seed):
    rng = Random(seed)
    (path := tmp_path / "table").write_bytes(data := mutate_bytes(rng, create_table(rng)[0]))
    with contextlib.suppress(TccError):
        stream_frames(data, 200, lambda reason: None)
    outcomes = []
    for schema_bytes in (1, len(data) - 1):  # the second leaves every line to the csv module
        monkeypatch.setattr(delimited, "_SCHEMA_BYTES", schema_bytes)
        try:
            outcomes.append(read_file(path, monkeypatch, 1 << 20).fill_nan(None).rows())
        except TccError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


# Not Parquet: Polars aborts the process on some damaged lengths.
@pytest.mark.parametrize("encoding", ["json array", "xlsx"])
def test_corrupt_document_yields_table_or_tcc_error(tmp_path, encoding):
    rng, error_count = Random(0), 0
    for _ in range(60):
        (path := tmp_path / "table").write_bytes(mutate_bytes(rng, ENCODINGS[encoding]))
        try:
            read.read_table(path)
        except TccError:
            error_count += 1
    assert error_count > 10
