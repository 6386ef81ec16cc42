import contextlib
import csv
import gzip
import io
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcc.runtime.errors import TccError
from tcc.runtime.tables.cells import cast_to_float
from tcc.runtime.tables.read import read_table

CLEAN = "size,rate,label\n10,0.5,a\n20,1.25,b\n30,-2,a\n"
COLUMNS = {"size": [10, 20, 30], "rate": [0.5, 1.25, -2], "label": ["a", "b", "a"]}
ZEEK = "#separator \\x09\n#fields\tsize\trate\tlabel\n#types\tcount\tdouble\tstring\n"
ROWS = CLEAN.partition("\n")[2]


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "flows [1]*.csv"

    def read_as_table(content):
        path.unlink(missing_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path)

    return read_as_table


VARIANTS = {
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "padded": CLEAN.replace(",", " , "),
    "padded quotes": CLEAN.replace(",a", ', "a"'),
    "quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "blank lines": CLEAN.replace("\n", "\n\n") + "  \n,,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows only": "size,rate,label\n" + ROWS.replace("\n", ",\n"),
    "title": "Flows of 3 May\n\n" + CLEAN,
    "sep line": "sep=,\n" + CLEAN,
    "repeated header": CLEAN.replace("20,", "size,rate,label\n20,"),
    "header twice": "size,rate,label\n" + CLEAN,
    "totals": CLEAN + "Total,-0.25,\n",
    "hexadecimal": CLEAN.replace("20,", "0x14,"),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "zeek": ZEEK + ROWS.replace(",", "\t") + "#close\t2019\n",
    "zeek with spaced labels": ZEEK.replace("\tlabel", "   label")
    + ROWS.replace(",a", "   a").replace(",b", "   b").replace(",", "\t"),
    "zeek json": pl.DataFrame(COLUMNS).write_ndjson(),
    "arff": "% flows\n@relation r\n@attribute size numeric\n@ATTRIBUTE 'rate' real\n"
    "@attribute label{a,b}\n\n@data\n% none\n" + ROWS.replace("b", "'b'"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_dialect_does_not_change_table(read_content, variant):
    assert read_content(VARIANTS[variant]).frame.to_dict(as_series=False) == COLUMNS


@pytest.mark.parametrize("variant", ["title", "repeated header", "totals"])
def test_reader_reports_skipped_lines(read_content, variant):
    assert "skipped" in read_content(VARIANTS[variant]).notes[0]


@pytest.mark.parametrize("prefix", ["", "\ufeff"])
def test_headerless_table_keeps_first_row(read_content, prefix):
    table = read_content(prefix + ROWS)
    assert not table.has_header
    assert table.frame["column 1"].to_list() == COLUMNS["size"]


def test_reader_detects_header_of_column_numbers(read_content):
    assert read_content("0,1,2,label\n5,6,7,a\n8,9,3,b\n").frame.height == 2
    assert read_content("0,1,2,a\n5,6,7,a\n8,9,3,b\n").frame.height == 3


def test_reader_skips_repeated_header_with_unnamed_index(read_content):
    assert read_content(",x,y\n0,5,a\n,x,y\n0,6,b\n").frame.rows() == [(0, 5, "a"), (0, 6, "b")]


def test_reader_makes_duplicate_and_missing_names_unique(read_content):
    assert read_content(",len, Len,y\n1,2,3,a\n").frame.columns == ["column 1", "len", "Len.1", "y"]


def test_r_row_names_do_not_shift_header(read_content):
    assert read_content('size,rate,label\n"1",10,0.5,a\n"2",20,1,b\n').frame["size"].to_list() == [
        10,
        20,
    ]


def test_reader_parses_infinity_and_missing_markers(read_content):
    cells = ["1", "Infinity", "-inf", "NaN", "", "-", "?", "N/A"]
    column = read_content("x,y\n" + "".join(f"{cell},a\n" for cell in cells)).frame["x"]
    np.testing.assert_array_equal(cast_to_float(column), [1, np.inf, -np.inf, *[np.nan] * 5])


def test_reader_parses_nfdump_and_java_numbers(read_content):
    assert read_content("x,y\n5,a\n1.2 M,a\n\N{INFINITY},b\n").frame["x"].to_list() == [
        5,
        1.2e6,
        np.inf,
    ]


def test_text_column_keeps_missing_markers(read_content):
    assert read_content("x,y\n1,-\n2,None\n3,http\n").frame["y"].to_list() == ["-", "None", "http"]


def test_reader_replaces_invalid_utf8(read_content):
    assert read_content(b"x,y\n1,Web \x96 XSS\n").frame["y"].to_list() == ["Web \ufffd XSS"]


def test_to_numbers_reports_row_of_invalid_cell(read_content):
    column = read_content("x,y\n" + "1,a\n" * 2000 + "oops,b\n").frame["x"]
    with pytest.raises(TccError, match="'x' is numeric, but data row 2001 has 'oops'"):
        cast_to_float(column)


def test_to_numbers_rejects_possible_thousands_separator(read_content):
    with pytest.raises(TccError, match="has '1,234'"):
        cast_to_float(read_content("x\ty\n1,234\ta\n5\tb\n").frame["x"])


def test_parquet_types_become_numbers_or_text(read_content):
    file = io.BytesIO()
    frame = pl.DataFrame({"on": [True], "for": [timedelta(seconds=1.5)], "n": [3], "tags": [["a"]]})
    frame.with_columns(kind=pl.lit("tcp", pl.Categorical)).write_parquet(file)
    assert read_content(file.getvalue()).frame.row(0) == (1, 1.5, 3, "a", "tcp")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "the file is empty"),
        ("size,rate,label\n", "no rows"),
        ("just\nwords\n", "no columns"),
        (CLEAN + "40,b\n", "line 5 has 2 of the 3 cells"),
        (CLEAN + "40,1,1,b\n", "line 5 has 4 cells"),
        (CLEAN + '40,1,"b\n50,1,a\n', "line 5 has a stray quote"),
        (CLEAN.replace("\n", "\nB,1/s,name\n", 1), "lines 1 and 2 both look like column names"),
        ("x;y;z\n1,5;1.234;a\n2,5;12;b\n", "point of 1.234 in column 'y' is ambiguous"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("@relation r\n@attribute a real\n@data\n{0 1}\n", "sparse ARFF"),
        ("1," * 5000 + "a\n", "the limit is 4,096"),
        ('{"x": 1}\n\n{"x": 2,\n{"x": 3}\n', "line 3 is not a JSON object"),
        (b"PAR1 and then nothing", "cannot read"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_table_raises_error_with_cause(read_content, content, cause):
    with pytest.raises(TccError, match=cause):
        read_content(content)


WORDS = st.text('xyz,;"é\n ', min_size=1, max_size=6).map(lambda text: f"w{text}w")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.floats(allow_nan=False), WORDS, st.integers(-999, 999)), min_size=3),
    st.sampled_from(",;\t"),
)
def test_reader_round_trips_csv_module_output(read_content, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("a", "b", "c"), *rows])
    assert read_content(text.getvalue()).frame.rows() == rows


@pytest.mark.parametrize("variant", ["quoted", "zeek", "arff", "decimal commas", "zeek json"])
def test_corrupt_table_yields_rows_or_tcc_error(read_content, variant):
    rng, row_counts = np.random.default_rng(0), []
    for _ in range(100):
        data = bytearray(VARIANTS[variant].encode())
        for offset in rng.integers(len(data), size=2):
            data[offset : offset + 1] = rng.choice(
                list(b',;\t\n\r"#%\0\xff1'), rng.integers(2)
            ).tolist()
        with contextlib.suppress(TccError):
            row_counts.append(read_content(bytes(data)).frame.height)
    assert row_counts
    assert max(row_counts) <= 7


def test_number_with_point_and_comma_makes_other_points_ambiguous(tmp_path):
    (path := tmp_path / "table").write_text("time;size\n1.700.000,5;13.015\n1.700.001,5;82\n")
    with pytest.raises(TccError, match=r"point of 13\.015 in column 'size' is ambiguous"):
        read_table(path)
