"""Tests reading the tables that tshark, nfdump, Suricata, spreadsheets and `cat` produce."""

import io
import json
import re
import shutil
import subprocess
from datetime import datetime

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from tcc.runtime.errors import TccError
from tcc.runtime.tables.cells import cast_to_float, is_numeric
from tcc.runtime.tables.read import read_table
from tests.compressors import COMPRESSORS
from tests.runtime.traffic import wire

FLOWS = "size,rate,label\n10,0.5,a\n20,1.25,b\n"
ROWS = [(10, 0.5, "a"), (20, 1.25, "b")]


@pytest.fixture
def read_content(tmp_path):
    def read_as_table(content):
        (tmp_path / "table").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "table")

    return read_as_table


def create_workbook(sheets, hidden_names=()):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "yyyy-mm-dd hh:mm"}) as workbook:
        workbook.set_properties({"created": datetime(2020, 1, 1)})  # the same bytes on every run
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
            if name in hidden_names:
                sheet.hide()
    return file.getvalue()


def create_parquet(frame):
    frame.write_parquet(file := io.BytesIO())
    return file.getvalue()


SHEET = [("size", "rate", "label"), *ROWS]
FRAME = pl.read_csv(FLOWS.encode())
ENCODINGS = {
    "csv": FLOWS.encode(),
    "json lines": FRAME.write_ndjson().encode(),
    "json array": json.dumps(FRAME.to_dicts(), indent=2).encode(),
    "parquet": create_parquet(FRAME),
    "xlsx": create_workbook({"flows": SHEET}),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_reader_supports_each_format_and_compression(read_content, encoding, suffix):
    assert read_content(COMPRESSORS[suffix](ENCODINGS[encoding])).frame.rows() == ROWS


@pytest.mark.parametrize(
    "second_file",
    [
        "rate,size,label\n0.5,10,a\n1.25,20,b\n",
        "\ufeffLabel,Rate, Size\r\na,0.5,10\r\nb,1.25,20\r\n",
        '"rate","size","label"\n0.5,10,"a"\n1.25,20,"b"\n',
        "vlan,size,rate,label\n7,10,0.5,a\n7,20,1.25,b\n",
    ],
    ids=["swapped", "respelled", "quoted", "added"],
)
@pytest.mark.parametrize("copy_count", [1, 5000])
def test_reader_maps_columns_by_latest_header(read_content, second_file, copy_count):
    first_file = FLOWS + FLOWS.partition("\n")[2] * (copy_count - 1)
    table = read_content(first_file + second_file + first_file)
    assert table.frame.rows() == ROWS * (2 * copy_count + 1)
    assert "changed header" in table.notes[0]


def test_short_first_file_defines_initial_columns(read_content):
    assert read_content(FLOWS + "size,vlan,rate,label\n" + "10,7,0.5,a\n" * 9).frame.height == 11


def test_reader_drops_and_reports_column_missing_from_later_header(read_content):
    table = read_content(FLOWS + "label,size\nc,30\n")
    assert table.frame.rows() == [(10, "a"), (20, "b"), (30, "c")]
    assert "some headers lack: ['rate']" in table.notes[1]


def test_reader_follows_changed_zeek_and_arff_headers(read_content):
    zeek_text = (
        "\t#separator \\x09\n#fields\tsize\trate\n1\t2\n#close\t2020\n#fields\trate\tsize\n4\t3\n"
    )
    arff_template = "@relation r\n@attribute {} real\n@attribute {} real\n@data\n{}\n"
    assert read_content(zeek_text).frame.rows() == [(1, 2), (3, 4)]
    assert read_content(
        arff_template.format("a", "b", "1,2") + arff_template.format("b", "a", "4,3")
    ).frame.rows() == [(1, 2), (3, 4)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FLOWS + "x,y,z\n1,2,c\n", "no column in common"),
        (FLOWS.rstrip() + "rate,size,label\n1,2,c\n", "line 3 runs into the next file's header"),
    ],
)
def test_reader_rejects_incompatible_concatenated_files(read_content, text, cause):
    with pytest.raises(TccError, match=cause):
        read_content(text)


NFDUMP_FOOTER = "Summary\nflows,bytes,packets,avg_bps,avg_pps,avg_bpp\n60,462237,1216,8804,2,380\n"


@pytest.mark.parametrize("row_count", [2, 5000])
@pytest.mark.parametrize("width", [3, 6, 9])
@pytest.mark.parametrize(
    "footer",
    [
        NFDUMP_FOOTER,
        "\n" + NFDUMP_FOOTER.replace("Summary", "Summary,,"),
        "Summary: total flows: 60\nTime window: 2020 - 2021\nSys: 0.004s flows/second: 9\n",
        "(60 rows)\n",
        "# end of the export\n",
    ],
    ids=["nfdump", "padded", "nfdump text", "psql", "comment"],
)
def test_reader_skips_footer_of_each_concatenated_file(read_content, footer, width, row_count):
    names = ["pr", "bytes", "packets", "flows", "td", "sp", "dp", "tos", "in"][:width]
    text = ",".join(names) + "\n" + ("TCP" + ",7" * (width - 1) + "\n") * row_count + footer
    table = read_content(text * 2)
    assert table.frame.rows() == [("TCP", *[7] * (width - 1))] * 2 * row_count
    assert "footer" in table.notes[0]


def test_reader_rejects_truncated_last_row(read_content):
    with pytest.raises(TccError, match="line 4 has 1 of the 3 cells"):
        read_content(FLOWS + "30")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ip.ttl\tl\n64\ta\n64,64\ta\n64,1\tb\n64,128\tb\n", [64, 64, 64, 64]),
        ("ip.ttl;l\n64,1;a\n", [64]),
        ('ip.ttl,l\n"64,1","a"\n"63","b"\n', [64, 63]),
        ("ip.id\tl\n0x0010,0x0001\ta\n0x0011\tb\n", [16, 17]),
        ("ttl\tl\n64\ta\n64,64,1\ta\n64,1\tb\n", [64, 64, 64]),
        ("110,60\t64,64\ta\n120,70\t64,64\ta\n130,80\t64,64\tb\n", [110, 120, 130]),
        ("size\tl\n1,5\ta\n2,25\ta\n3,75\tb\n4\tb\n", [1.5, 2.25, 3.75, 4]),
        ("size\tl\n1,05\ta\n64,64\ta\n64,64\tb\n", [1.05, 64.64, 64.64]),
        ("size;l\n64,64;a\n7;b\n", [64.64, 7]),
        ("tcp.time_delta\tip.ttl\n0,000125\t64,1\n1,5\t64\n", [0.000125, 1.5]),
    ],
)
def test_reader_resolves_comma_as_list_separator_or_decimal_mark(read_content, text, expected):
    assert read_content(text).frame[:, 0].to_list() == expected


@pytest.mark.parametrize(
    "text", ["ttl\tl\n64\ta\n64\ta\n64,1\tb\n", "ip.len\tl\n1,500\ta\n60\tb\n", 'x,l\n"1,5",a\n']
)
def test_ambiguous_comma_raises_error_with_reason(read_content, text):
    with pytest.raises(TccError, match=r"decimal mark, group thousands or separate repeated"):
        cast_to_float(read_content(text).frame[:, 0])


def test_reader_truncates_value_lists_but_not_free_text(read_content):
    text = "ip.src\thttp.user_agent\tframe.len\n192.0.2.1,10.0.0.1\tA (KHTML, like B)\t60\n"
    assert read_content(text).frame.rows() == [("192.0.2.1", "A (KHTML, like B)", 60)]


@pytest.mark.skipif(not shutil.which("tshark"), reason="needs tshark")
@pytest.mark.parametrize("options", [[], ["-Eseparator=,", "-Equote=d"], ["-Eseparator=;"]])
def test_repeated_fields_match_tshark_first_occurrence(read_content, options):
    request = wire.build_request(b"payload")
    outer_header = bytearray(request[14:34])
    outer_header[2:4], outer_header[8], outer_header[9] = (
        (len(request) + 6).to_bytes(2),
        200,
        4,
    )  # IP in IP
    capture = wire.build_pcap([(0, request), (1, request[:14] + outer_header + request[14:])])
    fields = [f"-e{name}" for name in ("frame.len", "ip.ttl", "ip.len", "ip.src", "ip.id")]
    command = ["tshark", "-r-", "-Tfields", "-Eheader=y", *options, *fields]
    all_values, first_values = (
        subprocess.check_output([*command, f"-Eoccurrence={occurrence}"], input=capture)
        for occurrence in "af"
    )
    assert b"200," in all_values
    assert read_content(all_values).frame.equals(read_content(first_values).frame)


def test_reader_normalizes_zeros_in_text_columns(read_content):
    rows = ["0,0,0,1", "0.0,0.0,0.0,2"] * 3000 + ["GET,192.0.2.1,5,3", "POST,192.0.2.2,7,4"]
    frame = read_content("method,address,size,id\n" + "\n".join(rows)).frame
    assert [is_numeric(column) for column in frame] == [False, False, True, True]
    assert frame["method"].unique(maintain_order=True).to_list() == ["0", "GET", "POST"]


def test_text_in_sparse_numeric_column_raises_error(read_content):
    column = read_content("x,y\n" + "0,a\n" * 100 + "3,a\n4,a\noops,b\n").frame["x"]
    assert is_numeric(column)
    with pytest.raises(TccError, match="has 'oops'"):
        cast_to_float(column)


EVE = [
    {"event_type": "flow", "flow": {"age": 2, "state": "closed", "alerted": False}, "vlan": [7, 9]},
    {"event_type": "tls", "tls": {"sni": "example.com", "ja3": {}, "alpn": ["h2", "http/1.1"]}},
    {"event_type": "stats", "stats": {"uptime": 8}},
    {"event_type": "dns", "dns": {"answers": [{"ttl": 30}, {"ttl": 60}]}, "vlan": 5},
]


def test_nested_json_becomes_dotted_columns(read_content):
    lines = (json.dumps({"timestamp": "t", **event}, separators=(",", ":")) for event in EVE)
    table = read_content("\n".join(lines))
    assert table.frame.to_dict(as_series=False) == {
        "timestamp": ["t"] * 3,
        "event_type": ["flow", "tls", "dns"],
        "flow.age": [2, None, None],
        "flow.state": ["closed", None, None],
        "flow.alerted": [0, None, None],
        "vlan": [7, None, 5],
        "tls.sni": [None, "example.com", None],
        "tls.alpn": [None, "h2,http/1.1", None],
        "dns.answers.ttl": [None, None, 30],
    }
    assert "skipped 1 of Suricata's stats record(s)" in table.notes


def test_suricata_flags_and_fingerprints_are_text(read_content):
    flags, ja3 = ["00", "02", "02", "1b"], "771,49199,65281"
    events = ({"tcp": {"tcp_flags": value}, "tls": {"ja3s": {"string": ja3}}} for value in flags)
    frame = read_content("\n".join(map(json.dumps, events))).frame
    assert not any(map(is_numeric, frame))
    assert frame.rows() == [(value, ja3) for value in flags]


def test_wide_json_record_keeps_column_order(read_content):
    names = [f"field {index}" for index in np.random.default_rng(0).permutation(60)]
    assert read_content(json.dumps(dict.fromkeys(names, 1))).frame.columns == names


def test_sheet_is_parsed_like_delimited_text(read_content):
    header = ("start", "size", "ok", "label")
    rows = [(datetime(2020, 1, 2, 3), 10, True, "a;b"), (datetime(2020, 1, 2, 4), "-", False, 7)]
    table = read_content(
        create_workbook({"flows": [("Flows of May",), (), header, *rows, ("Total", 10)]})
    )
    assert table.frame.rows() == [
        ("2020-01-02 03:00:00", 10, 1, "a;b"),
        ("2020-01-02 04:00:00", None, 0, "7"),
    ]


def test_reader_joins_data_sheets_and_skips_other_sheets(read_content):
    notes, reversed_sheet = [("size", "in bytes")], [row[::-1] for row in SHEET]
    sheets = {"notes": notes, "May": SHEET, "old": [("a", "b"), (1, 2)], "June": reversed_sheet}
    table = read_content(create_workbook({**sheets, "empty": []}, hidden_names=["old"]))
    assert table.frame.rows() == ROWS * 2
    assert [note.rpartition(" ")[2] for note in table.notes] == ["'notes'", "'old'"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (create_workbook({"a": SHEET, "b": [("x", "y"), (1, 2)]}), "'a' and 'b' have different"),
        (ENCODINGS["xlsx"][:500], "not a readable workbook"),
        (re.sub(b"(PK\1\2..).", b"\\1\xff", ENCODINGS["xlsx"]), "not a readable workbook"),
    ],
    ids=["different sheets", "truncated", "unknown zip version"],
)
def test_reader_rejects_corrupt_or_inconsistent_workbook(read_content, content, cause):
    with pytest.raises(TccError, match=cause):
        read_content(content)


@pytest.mark.parametrize(
    "names", [["a", "Total", "b", "Total"], ["a", "sum", "sum"], ["Total", "Sum"] * 5000]
)
def test_reader_keeps_total_label_inside_table(read_content, names):
    rows = [(name, index, 0.5) for index, name in enumerate(names)]
    table = read_content(
        "label,size,rate\n" + "".join(f"{name},{size},{rate}\n" for name, size, rate in rows)
    )
    assert (table.frame.rows(), table.notes) == (rows, ())


def test_reader_skips_totals_at_table_end_and_in_numeric_column(read_content):
    text = "label,size,rate\na,10,0.5\nb,20,1.25\nAverage,15,0.875\nTotal,30,1.75\n"
    table = read_content(text * 2)
    assert table.frame["label"].to_list() == ["a", "b"] * 2
    assert "skipped 4 row(s) of totals" in table.notes
    assert read_content(FLOWS + "Total,1.75,\n10,0.5,a\n").frame.rows() == [*ROWS, ROWS[0]]


@pytest.mark.skipif(not shutil.which("tshark"), reason="needs tshark")
def test_tshark_elasticsearch_output_yields_row_per_packet(read_content):
    request = wire.build_request(b"payload")
    tunnel_frame = wire.build_ethernet(wire.build_ip((4, request[14:])))
    command = ["tshark", "-r-", "-Tek", "-eip.ttl", "-eip.len"]
    table = read_content(
        subprocess.check_output(command, input=wire.build_pcap([request, tunnel_frame]))
    )
    assert table.frame["layers.ip_ttl", "layers.ip_len"].rows() == [(64, 47), (64, 67)]


def test_reader_reports_truncated_lists(read_content):
    table = read_content('{"sizes": [60, 1500], "x": 1}\n{"sizes": [52], "x": 2}\n{"x": 3}\n')
    assert table.frame["sizes"].to_list() == [60, 52, None]
    assert table.notes == ("took the first item of 1 list(s) in column 'sizes'",)


def test_ambiguous_tshark_pair_is_list_if_other_columns_have_lists(read_content):
    text = "tls.record.length\tip.ttl\n1,281\t64,64\n60\t64\n"
    assert read_content(text).frame.rows() == [(1, 64), (60, 64)]
