"""Tests `tcc edge` on concatenated tables, and on input that yields no rows."""

import gzip
import json
import signal
import time
from subprocess import PIPE

import psutil
import pytest

from tcc.cli import main
from tests.cli.harness import create_traffic, get_cli_error
from tests.compressors import COMPRESSORS
from tests.data import save_csv
from tests.runtime.agent.harness import assert_matches_classify, run_edge, start_agent
from tests.runtime.offload.harness import run_command

FLOWS = create_traffic(30)
FIRST_FILE = FLOWS.write_csv().encode()


def test_columns_follow_latest_header(artifact, tmp_path, capsys):
    reordered_frames = FLOWS[FLOWS.columns[::-1]], FLOWS.with_row_index("vlan")
    data = FIRST_FILE + "".join(frame.write_csv() for frame in reordered_frames).encode()
    (joined_path := tmp_path / "joined.csv").write_bytes(data)
    (plain_path := tmp_path / "plain.csv").write_bytes(FIRST_FILE * 3)
    with start_agent(artifact.folder, "-") as agent:
        agent.write_stdin(data)
        agent.process.stdin.close()
        agent.wait_for_exit()
    for path in (plain_path, joined_path):
        assert_matches_classify(capsys, agent.lines, artifact.folder, path, ignored_fields=["file"])


def test_rows_without_required_column_get_no_verdict(artifact, tmp_path, capsys):
    path = tmp_path / "joined.csv"
    path.write_bytes(FIRST_FILE + FLOWS.drop("y").write_csv().encode() + FIRST_FILE)
    assert "some headers lack: ['y']" in get_cli_error(capsys, "classify", artifact.folder, path)
    assert main(["edge", str(artifact.folder), str(path)]) == 1
    output = capsys.readouterr()
    assert len(list(map(json.loads, output.out.splitlines()))) == 60
    assert "(1 so far): the row lacks the column 'y'" in output.err


@pytest.mark.parametrize("blank_line", [b"\n", b"\r\n", b" \n"])
def test_blank_lines_are_read_quickly(artifact, tmp_path, capsys, blank_line):
    path = tmp_path / "blank.csv.gz"
    path.write_bytes(gzip.compress((blank_line * (8 << 20) + FIRST_FILE) * 2, 1))
    start_seconds = time.process_time()
    lines, _ = run_edge(capsys, artifact.folder, path)
    assert time.process_time() - start_seconds < 10
    expected = save_csv(FLOWS.vstack(FLOWS), tmp_path / "plain.csv")
    assert_matches_classify(capsys, lines, artifact.folder, expected, ignored_fields=["file"])


@pytest.mark.parametrize("is_pipe", [False, True], ids=["file", "pipe"])
@pytest.mark.parametrize(
    ("start", "line"),
    [(b"", b"\n"), (FIRST_FILE, b"\n"), (FLOWS.write_ndjson().encode(), b"{\n")],
    ids=["before the header", "after rows", "malformed"],
)
def test_sigterm_ends_input_that_yields_no_rows(artifact, tmp_path, start, line, is_pipe):
    member = COMPRESSORS[".zst"](line * (32 << 20))
    (path := tmp_path / "blank.csv.zst").write_bytes(COMPRESSORS[".zst"](start) + member * 5000)
    with (
        path.open("rb") as file,
        run_command(
            "edge", artifact.folder, "-" if is_pipe else path, stdin=file, stderr=PIPE
        ) as agent,
    ):
        process, deadline = psutil.Process(agent.pid), time.monotonic() + 60
        while not any(entry.path == str(path) and entry.position for entry in process.open_files()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        time.sleep(0.5)
        agent.send_signal(signal.SIGTERM)
        assert agent.wait(5) == (0 if is_pipe else 128 + signal.SIGTERM)
