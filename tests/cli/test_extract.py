import csv
import gzip
import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from tcc.cli import main
from tcc.runtime.traffic.moore import FLOW_FEATURES
from tests.runtime.traffic import wire

HTTP_CAPTURE = wire.build_pcap(
    [wire.build_request(b"GET"), wire.build_reply(b"200"), wire.build_reply()]
)


@pytest.fixture
def extract(capsys):
    def run_extract(*arguments, status=0):
        assert main(["extract", *map(str, arguments)]) == status
        return capsys.readouterr()

    return run_extract


@pytest.fixture
def labelled_captures(tmp_path):
    for name, data in {
        "web 網/a.pcap": HTTP_CAPTURE,
        "=mail/b.pcap": wire.build_pcap([wire.build_reply(b"220")]),
    }.items():
        (tmp_path / "captures" / name).parent.mkdir(parents=True)
        (tmp_path / "captures" / name).write_bytes(data)
    return tmp_path / "captures"


def test_real_capture_counts_match_tshark(extract, shared):
    with (shared / "data/captures/expected.csv").open() as file:
        rows = list(csv.DictReader(file))
    names, actual, expected = ("packets", "sessions", "payload_bytes"), {}, {}
    options = "--no-decapsulate", "--keep-housekeeping", "--no-timeout"
    for row in rows:
        path = shared / "data/captures" / row["file"]
        summary = json.loads(extract(path, *options, "--json").out)
        summary["payload_bytes"] += summary["duplicate_bytes"]
        actual[path.name] = [summary[name] for name in names]
        expected[path.name] = [int(row[name]) for name in names]
    assert rows
    assert actual == expected


def test_summary_counts_classes_and_skipped_packets(extract, labelled_captures):
    assert [line.strip() for line in extract(labelled_captures).out.splitlines()] == [
        "2 sessions from 4 packets, 9 payload bytes",
        "1 in =mail",
        "1 in web 網",
        "1 packets skipped: without payload",
    ]


def test_extract_reads_gzip_from_stdin():
    command = [sys.executable, "-m", "tcc", "extract", "-", "--json"]
    assert (
        json.loads(subprocess.check_output(command, input=gzip.compress(HTTP_CAPTURE)))["sessions"]
        == 1
    )


def test_extract_writes_sessions_to_npz(extract, labelled_captures, tmp_path):
    extract(labelled_captures, "--length", 4, "--out", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as arrays:
        assert list(map(bytes, arrays["sessions"])) == [b"220\0", b"GET2"]
        assert arrays["labels"].tolist() == ["=mail", "web 網"]
        assert arrays["source"].tolist() == [wire.SERVER, wire.CLIENT]
        assert json.loads(str(arrays["extractor"]))["length"] == 4


def test_csv_output_escapes_formulas(extract, labelled_captures, tmp_path):
    extract(labelled_captures, "--length", 1, "--out", tmp_path / "out.csv")
    table = pl.read_csv(tmp_path / "out.csv")
    assert table.select("byte_0", "class").rows() == [(ord("2"), "'=mail"), (ord("G"), "web 網")]


def test_extract_writes_flows_to_parquet(extract, labelled_captures, tmp_path):
    extract(
        labelled_captures,
        "--flows",
        "--window",
        5,
        "--out",
        output_path := tmp_path / "out.parquet",
    )
    table = pl.read_parquet(output_path)
    assert table.columns[-59:] == [*FLOW_FEATURES, "class"]
    assert table["MOORE_total_packets_b_a"].to_list() == [0, 2]
    assert json.loads(pl.read_parquet_metadata(output_path)["tcc.extractor"])["window_s"] == 5


def test_extract_writes_packet_sequences_to_parquet(extract, labelled_captures, tmp_path):
    output_path = tmp_path / "out.parquet"
    output = extract(labelled_captures, "--packets", "--length", 4, "--out", output_path).out
    assert output.startswith("2 sequences from 4 packets")
    assert pl.read_parquet(output_path).select(pl.nth(range(6))).to_dict(as_series=False) == {
        "label": ["=mail", "web 網"],
        "time": [wire.EPOCH, wire.EPOCH],
        "sizes": [[3], [3, 3]],
        "directions": [[1], [1, -1]],
        "gaps": [[0], [0, pytest.approx(0.001)]],
        "payload": [b"220\0", b"GET2"],
    }
    assert json.loads(pl.read_parquet_metadata(output_path)["tcc.extractor"])["count"] == 16


def test_capture_without_sequences_writes_empty_table(extract, tmp_path):
    (tmp_path / "acks").write_bytes(wire.build_pcap([wire.build_request()]))
    extract(tmp_path / "acks", "--packets", "--out", tmp_path / "out.parquet")
    assert pl.read_parquet(tmp_path / "out.parquet")["sizes"].to_list() == []


@pytest.mark.parametrize("suffix", ["npz", "csv", "parquet"])
def test_capture_without_sessions_prints_warning(extract, tmp_path, suffix):
    (tmp_path / "acks").write_bytes(wire.build_pcap([wire.build_request()]))
    captured = extract(tmp_path / "acks", "--json", "--out", tmp_path / f"out.{suffix}")
    assert json.loads(captured.out)["sessions"] == 0
    assert "warning: found no sessions in 1 packets; skipped 1 without payload" in captured.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out out.xlsx", "must end in .npz, .csv or .parquet"),
        ("--out nowhere/out.npz", "there is no directory nowhere"),
        ("--flows --headers", "--headers is for sessions"),
        ("--window 5", "--window needs --flows"),
        ("--keep-identifiers", "needs --headers"),
        ("--timeout 5 --no-timeout", "not both"),
        ("--packets --out out.npz", "must end in .parquet"),
        ("--packets --flows", "cannot be combined with --flows"),
        ("--packets --headers", "cannot be combined with --packets"),
        ("--packets --count 256", "--count must be <= 255"),
        ("--count 5", "--count needs --packets"),
        ("--headers --mask-server-name", "cannot be combined with `headers`"),
        ("--length 0", "--length must be >= 1"),
        ("--timeout nan", "--timeout must be > 0"),
    ],
)
def test_extract_rejects_invalid_options(extract, labelled_captures, arguments, message):
    assert message in extract(labelled_captures, *arguments.split(), status=1).err


def test_failure_preserves_existing_output(extract, labelled_captures, tmp_path):
    (labelled_captures / "=mail/notes.pcap").write_text("not a capture")
    (output_path := tmp_path / "out.npz").write_text("original")
    assert (
        "notes.pcap is not a pcap" in extract(labelled_captures, "--out", output_path, status=1).err
    )
    assert output_path.read_text() == "original"


def test_output_cannot_overwrite_input(tmp_path, capsys):
    (path := tmp_path / "capture.npz").write_bytes(HTTP_CAPTURE)
    assert main(["extract", str(path), "--out", str(path)]) == 1
    assert "it is the input" in capsys.readouterr().err
    assert path.read_bytes() == HTTP_CAPTURE
