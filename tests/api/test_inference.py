"""Tests that events in memory get the same verdicts as the same events read from files."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import tcc
from tcc.examples import EXAMPLES_DIRECTORY
from tests.runtime.traffic import wire

RELEASED = Path(__file__).parents[1] / "released"
FLOWS, SESSIONS = RELEASED / "flows.csv", RELEASED / "sessions.npz"


@pytest.fixture(scope="module")
def firmware():
    return tcc.open_build(RELEASED / "firmware")


@pytest.fixture(scope="module")
def cascade():
    return tcc.open_build(RELEASED / "cascade")


def get_verdict_rows(verdicts):
    return verdicts.to_frame().select("id", "class", "confidence", "tier", "rejected").rows()


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda rows: rows / 255,
        lambda rows: rows.reshape(-1, 4, 4),
        lambda rows: rows.tolist(),
        lambda rows: [row.tobytes() + b"beyond the model's length" for row in rows],
    ],
)
def test_session_arrays_match_file_verdicts(firmware, convert):
    rows = convert(np.load(SESSIONS)["sessions"])
    assert get_verdict_rows(tcc.classify(firmware, rows)) == get_verdict_rows(
        tcc.classify(firmware, SESSIONS)
    )


@pytest.mark.parametrize(
    "read_frame",
    [
        pl.read_csv,
        pd.read_csv,
        lambda path: pd.read_csv(path).convert_dtypes().rename(columns=str.upper),
        lambda path: pd.read_csv(path, dtype={"proto": "category"}).assign(extra=object()),
        lambda path: pl.read_csv(path, infer_schema=False).select(
            reversed(pl.read_csv(path).columns)
        ),
        lambda path: pl.read_csv(path).to_dict(as_series=False),
        lambda path: pd.read_csv(path).drop(columns="label").to_numpy(),
    ],
)
def test_data_frames_match_file_verdicts(cascade, read_frame):
    assert get_verdict_rows(tcc.classify(cascade, read_frame(FLOWS))) == get_verdict_rows(
        tcc.classify(cascade, FLOWS)
    )


@pytest.mark.parametrize("convert_types", [lambda frame: frame, pd.DataFrame.convert_dtypes])
def test_missing_cells_match_file_verdicts(cascade, tmp_path, convert_types):
    path = tmp_path / "gaps.csv"
    path.write_text("duration,bytes,packets,proto\n,900,4,tcp\n3.5,,9,udp\n1.5,400,,\n")
    verdicts = tcc.classify(cascade, convert_types(pd.read_csv(path)))
    assert get_verdict_rows(verdicts) == get_verdict_rows(tcc.classify(cascade, path))


def test_classify_accepts_one_or_zero_events(firmware, cascade):
    row, flows = np.load(SESSIONS)["sessions"][0], pl.read_csv(FLOWS)
    expected = get_verdict_rows(tcc.classify(firmware, SESSIONS))[:1]
    assert get_verdict_rows(tcc.classify(firmware, row)) == expected
    assert get_verdict_rows(tcc.classify(firmware, row.tobytes())) == expected
    expected = get_verdict_rows(tcc.classify(cascade, flows))[:1]
    assert get_verdict_rows(tcc.classify(cascade, flows.row(0, named=True))) == expected
    assert (
        get_verdict_rows(tcc.classify(firmware, []))
        == get_verdict_rows(tcc.classify(cascade, flows[:0]))
        == []
    )


def test_event_ids_continue_across_files(firmware):
    verdicts = tcc.classify(firmware, [SESSIONS, EXAMPLES_DIRECTORY / "captures/ssh"])
    frame = verdicts.to_frame()
    assert frame["id"].to_list() == list(range(len(verdicts)))
    assert frame["class"].to_list() == verdicts.classes.tolist()
    assert frame["source"].null_count() == 300 < len(verdicts)
    assert "assuming that they were payload bytes" in verdicts.warnings[0]


def test_threads_share_build_during_switch_to_compiled_code():
    build, rows = tcc.open_build(RELEASED / "firmware"), np.load(SESSIONS)["sessions"]
    expected = tcc.classify(build, rows).confidence.tolist()
    with ThreadPoolExecutor(4) as pool:
        confidences = pool.map(
            lambda row: tcc.classify(build, row).confidence[0], np.tile(rows, (4, 1))
        )
    assert list(confidences) == expected * 4


@pytest.mark.parametrize(("build_name", "path"), [("firmware", SESSIONS), ("cascade", FLOWS)])
def test_probabilities_match_verdicts(build_name, path):
    probabilities, verdicts = (
        tcc.probabilities(RELEASED / build_name, path),
        tcc.classify(RELEASED / build_name, path),
    )
    assert probabilities.argmax(axis=1).tolist() == verdicts.predicted.tolist()
    assert probabilities.max(axis=1) == pytest.approx(verdicts.confidence, abs=1e-6)
    assert probabilities.sum(axis=1) == pytest.approx(1, abs=0.02)


def test_probabilities_selects_named_exit(cascade):
    probabilities = tcc.probabilities(cascade, pl.read_csv(FLOWS), exit="output")
    assert probabilities.max(axis=1) == pytest.approx(
        tcc.classify(cascade, FLOWS, mode="offload").confidence
    )
    with pytest.raises(tcc.TccError, match="did you mean `output`"):
        tcc.probabilities(cascade, FLOWS, exit="outptu")


def test_offload_mode_uses_only_last_tier(cascade):
    assert set(tcc.classify(cascade, FLOWS, mode="offload").to_frame()["tier"]) == {"cloud"}
    with pytest.raises(tcc.TccError, match="did you mean `offload`"):
        tcc.classify(cascade, FLOWS, mode="ofload")


@pytest.mark.parametrize(
    ("build_name", "inputs", "message"),
    [
        ("firmware", np.full((2, 16), -5, np.int8), "are not bytes"),
        ("firmware", [[1, 2], [3]], "rows differ in length"),
        ("firmware", pl.DataFrame({"a": [1]}), "requires session bytes"),
        ("firmware", None, "must have a row of bytes"),
        ("cascade", np.zeros((5, 3)), "rows of 4 columns"),
        ("cascade", {"duration": [1]}, "lacks the column"),
        ("cascade", {"a": [1]}, "lacks the column"),
        ("cascade", {"duration": [1], "bytes": [1, 2, 3], "packets": [1, 2]}, "as a table"),
        ("cascade", {"duration": "soon", "bytes": 1, "packets": 1, "proto": "tcp"}, "'soon'"),
    ],
)
def test_classify_rejects_invalid_inputs(build_name, inputs, message):
    with pytest.raises(tcc.TccError, match=message):
        tcc.classify(RELEASED / build_name, inputs)


def test_classify_joins_rotated_files(firmware, tmp_path):
    tcp = wire.Connection()
    frames = list(enumerate([*tcp.open(), tcp.send(b"request"), tcp.reply(b"reply"), *tcp.close()]))
    paths = [tmp_path / "trace.pcap", tmp_path / "trace.pcap1"]
    for path, records in zip(paths, (frames[:4], frames[4:]), strict=True):
        path.write_bytes(wire.build_pcap(records))
    assert get_verdict_rows(tcc.classify(firmware, paths)) == get_verdict_rows(
        tcc.classify(firmware, b"requestreply")
    )
