"""Tests `tcc edge`, `classify` and `eval` with a build that reads packet sequences."""

import json
import subprocess
import sys

import polars as pl
import pytest

import tcc
from tcc.runtime.inference.exit_rule import UNREACHABLE_THRESHOLD
from tests.cli.harness import run_cli
from tests.data import CAPTURES
from tests.runtime.agent.harness import (
    assert_matches_classify,
    copy_with_threshold,
    run_edge,
    start_agent,
)
from tests.sequences import convert_to_nfstream, create_sequence_table, save_table

TABLE = create_sequence_table()


def wait_for_rows(agent, row_count):
    agent.wait_until(lambda: len(agent.lines) + agent.log.count("skipped a row") >= row_count)


def test_edge_matches_classify(packet_build, tmp_path, capsys):
    nfstream_rows = list(map(convert_to_nfstream, TABLE.to_dicts()))
    tables = {"a.parquet": TABLE, "b.jsonl": TABLE, "c.csv": nfstream_rows}
    paths = [save_table(rows, tmp_path / name) for name, rows in tables.items()]
    for path in (CAPTURES / "ssh", *paths):
        assert_matches_classify(capsys, run_edge(capsys, packet_build, path)[0], packet_build, path)
    expected = tcc.probabilities(packet_build, TABLE).tolist()
    assert all(tcc.probabilities(packet_build, path).tolist() == expected for path in paths)


def test_agent_on_packets_does_not_import_polars(packet_build, tmp_path):
    script = (
        "import sys; from tcc.cli import main;"
        "sys.exit(main(sys.argv[1:]) or 'polars' in sys.modules)"
    )
    build = copy_with_threshold(packet_build, tmp_path, UNREACHABLE_THRESHOLD)
    arguments = "edge", build, CAPTURES / "ssh/ssh-1.pcap", "--rejected", tmp_path / "rejected"
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True)
    assert list((tmp_path / "rejected").glob("*.csv"))


def test_stream_skips_malformed_rows_and_rejects_empty_ones(packet_build):
    row = TABLE.row(0, named=True)
    records = row, row | {"directions": [1]}, {"sizes": [5], "gaps": [0]}, {"time": 1}
    with start_agent(packet_build, "-") as agent:
        for index, record in enumerate(records):
            agent.write_stdin(json.dumps(record).encode() + b"\n")
            wait_for_rows(agent, index + 1)
        agent.process.stdin.close()
        agent.wait_for_exit(1)
    assert agent.log.count("equally long") == 2
    assert [line["id"] for line in agent.lines] == [0, 1]
    assert agent.lines[1]["rejected"]


@pytest.mark.parametrize("source", ["captures", "table"])
def test_rejected_events_are_read_back(packet_build, tmp_path, capsys, source):
    rejecting_build = copy_with_threshold(packet_build, tmp_path, UNREACHABLE_THRESHOLD)
    path = CAPTURES / "ssh" if source == "captures" else save_table(TABLE, tmp_path / "a.parquet")
    run_edge(capsys, rejecting_build, path, "--rejected", tmp_path / "agent")
    exports = [tmp_path / "rejected.csv", tmp_path / "rejected.parquet"]
    for export in exports:
        run_cli(capsys, "classify", rejecting_build, path, "--rejected", export)
    expected = sorted(tcc.probabilities(packet_build, path).tolist())
    for export in (tmp_path / "agent", *exports):
        assert sorted(tcc.probabilities(packet_build, export).tolist()) == expected
    labelled = pl.read_csv(exports[0]).with_columns(label=pl.lit("ssh"))
    assert tcc.evaluate(packet_build, save_table(labelled, tmp_path / "labelled.csv")).rows > 0
