"""Tests that incomplete sessions are rejected, unless training used the same truncation."""

import json
from random import Random

import numpy as np
import pytest

import tcc
from tcc.cli import main
from tests.cli.harness import run_cli
from tests.runtime.traffic import wire
from tests.specs import write_spec

SPEC = """
data { source = sessions("captures", length = 200 B) }
model m { conv(8, 4, 2), relu, global_maxpool, dense(classes) }
train { epochs = 150 }
"""


def create_frames(marker, count, seed=0):
    rng, frames = Random(seed), []
    for port in range(2000, 2000 + count):
        tcp = wire.Connection(port)
        request, reply = (marker * 8 + rng.randbytes(20).hex().encode() * 3 for _ in range(2))
        frames += [*tcp.open(), tcp.send(request), tcp.reply(reply), *tcp.close()]
    return frames


def build_from_captures(directory, snap_length, through_npz=False):
    for seed, name in enumerate(["aa", "~~"]):
        (directory / "captures" / name).mkdir(parents=True)
        capture = wire.build_pcap(create_frames(name.encode(), 40, seed), snap=snap_length)
        (directory / "captures" / name / "x.pcap").write_bytes(capture)
    data = directory / ("sessions.npz" if through_npz else "captures")
    if through_npz:
        assert main(["extract", str(directory / "captures"), "--out", str(data)]) == 0
    arguments = write_spec(directory, SPEC), "--data", data, "--out", directory / "build"
    assert main(["build", *map(str, arguments)]) == 0
    return directory / "build"


@pytest.fixture(scope="module")
def untruncated_build(tmp_path_factory):
    return build_from_captures(tmp_path_factory.mktemp("whole"), None)


@pytest.fixture
def write_capture(tmp_path):
    def write_capture(snap=None, lost_index=None):
        frames = [
            frame
            for index, frame in enumerate(create_frames(b"aa", 2, seed=9))
            if index != lost_index
        ]
        (path := tmp_path / "aa" / f"{snap}-{lost_index}.pcap").parent.mkdir(exist_ok=True)
        path.write_bytes(wire.build_pcap(frames, snap=snap))
        return path

    return write_capture


def test_classify_marks_and_rejects_incomplete_session(untruncated_build, write_capture, capsys):
    output = run_cli(capsys, "classify", untruncated_build, write_capture(lost_index=3), "--json")
    verdicts = [json.loads(line) for line in output.out.splitlines()]
    assert [(verdict["incomplete"], verdict["rejected"]) for verdict in verdicts] == [
        (True, True),
        (False, False),
    ]
    assert "a TCP segment" in output.err

    output = run_cli(capsys, "classify", untruncated_build, write_capture(snap=128))
    assert [line.split("\t")[1] for line in output.out.splitlines()] == ["(incomplete)"] * 2
    assert "snap length" in output.err
    assert (tcc.probabilities(untruncated_build, write_capture(snap=128)) == 0.5).all()


def test_extract_stores_incomplete_flag(untruncated_build, write_capture, tmp_path):
    assert (
        main(
            [
                "extract",
                str(write_capture(lost_index=3)),
                "--out",
                str(tmp_path / "x.npz"),
                "--length",
                "200",
            ]
        )
        == 0
    )
    assert np.load(tmp_path / "x.npz")["incomplete"].tolist() == [True, False]
    assert tcc.classify(untruncated_build, tmp_path / "x.npz").rejected.tolist() == [True, False]


def test_firmware_rejects_incomplete_sessions(untruncated_build, write_capture, capsys):
    for path, expected in (
        (write_capture(lost_index=3), [True, False]),
        (write_capture(128), [True] * 2),
    ):
        replay = json.loads(run_cli(capsys, "replay", untruncated_build, path, "--json").out)
        assert [verdict["rejected"] for verdict in replay["verdicts"]] == expected


def test_eval_excludes_incomplete_sessions(untruncated_build, write_capture, capsys):
    output = run_cli(capsys, "eval", untruncated_build, write_capture(lost_index=3), "--json")
    assert "1 incomplete event" in output.out + output.err


@pytest.mark.parametrize("through_npz", [False, True])
def test_model_accepts_training_snap_length(tmp_path, write_capture, capsys, through_npz):
    build = build_from_captures(tmp_path / "training", 128, through_npz)
    expected = tcc.classify(build, write_capture(snap=128))
    assert (expected.classes.tolist(), expected.rejected.any()) == (["aa", "aa"], False)
    assert tcc.classify(build, write_capture(snap=96)).rejected.all()
    # Full packets are truncated to the same length, on the host and in the firmware.
    untruncated_verdicts = tcc.classify(build, write_capture())
    assert (untruncated_verdicts.confidence.tolist(), untruncated_verdicts.rejected.any()) == (
        expected.confidence.tolist(),
        False,
    )
    run_cli(capsys, "replay", build, write_capture())
