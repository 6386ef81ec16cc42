"""Runs the kernels on corrupt input, with bounds checks, both interpreted and compiled."""

import gzip
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
from numpy.lib.recfunctions import repack_fields

from tcc.runtime.errors import TccError
from tcc.runtime.traffic import jit
from tcc.runtime.traffic.frames import create_frames
from tcc.runtime.traffic.options import FlowOptions, SessionOptions
from tcc.runtime.traffic.read import read_capture
from tcc.runtime.traffic.sessions import SessionTable
from tests.runtime.traffic import fuzz, wire

OPTIONS = [
    SessionOptions(length=100, timeout_s=2, max_open=5),
    SessionOptions(length=300, headers=True, keep_housekeeping=True),
    FlowOptions(window_s=2, max_open=5),
    FlowOptions(group="source"),
]


def read_corrupt_files(path, count):
    """Read `count` corrupted captures, and return how many produced a warning."""
    rng, warning_count = Random(0), 0
    for seed in range(count):
        frames = list(fuzz.generate_frames(seed, 6))
        data = rng.choice(
            [fuzz.encode_pcapng(frames), wire.build_pcap([record[1] for record in frames])]
        )
        data = fuzz.mutate_bytes(rng, gzip.compress(data, mtime=0) if seed % 10 == 0 else data)
        path.write_bytes(fuzz.mutate_bytes(rng, data, 100) if data else data)
        try:
            warning_count += bool(read_capture(path, rng.choice(OPTIONS)).tally.warnings)
        except TccError as error:
            assert "not a pcap" in str(error)  # noqa: PT017
    return warning_count


def test_parsers_stay_within_frame_bounds(monkeypatch):
    monkeypatch.setattr(jit, "COMPILE_THRESHOLD_PACKETS", math.inf)
    table, kept_count = SessionTable(SessionOptions(headers=True, timeout_s=1e-9)), 0
    for link, frame, time_ns in fuzz.generate_frames(
        0, 4000
    ):  # one frame per buffer, so Python checks its bounds
        kept_count += not table.process_frames(
            create_frames([frame], [time_ns], link)
        ).tally.skip_counts
    assert 500 < kept_count < 3000


def test_corrupt_files_yield_result_or_tcc_error(monkeypatch, tmp_path):
    monkeypatch.setattr(jit, "COMPILE_THRESHOLD_PACKETS", math.inf)
    assert read_corrupt_files(tmp_path / "corrupt", 500) > 100


def test_compiled_kernels_stay_in_bounds(tmp_path):
    (tmp_path / "frames").write_bytes(
        fuzz.encode_pcapng([*fuzz.generate_frames(1, 20_000), *fuzz.generate_segments(1, 20_000)])
    )
    script = (
        "from tests.runtime.traffic.test_jit import *; jit.request_compilation();"
        "directory = Path(sys.argv[1]); read_corrupt_files(directory / 'corrupt', 1500);"
        "[read_capture(directory / 'frames', options) for options in OPTIONS]"
    )
    environment = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    root = Path(__file__).parents[3]
    subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=root, env=os.environ | environment, check=True
    )


@pytest.mark.parametrize("options", OPTIONS)
def test_compiled_kernels_match_interpreted_kernels(write_capture, monkeypatch, options):
    path, outputs_by_mode = (
        write_capture(
            fuzz.encode_pcapng([*fuzz.generate_frames(2, 3000), *fuzz.generate_segments(2, 3000)])
        ),
        [],
    )
    for threshold in (math.inf, 0):
        monkeypatch.setattr(jit, "COMPILE_THRESHOLD_PACKETS", threshold)
        extraction = read_capture(path, options)
        outputs_by_mode.append(
            (
                extraction.samples.tobytes(),
                repack_fields(extraction.events).tobytes(),
                extraction.tally,
            )
        )
    assert outputs_by_mode[0] == outputs_by_mode[1]
    assert (
        outputs_by_mode[0][2].packet_count == 6000 > sum(outputs_by_mode[0][2].skip_counts.values())
    )


def test_small_capture_does_not_import_numba(write_capture):
    script = (
        "import sys; from tcc.runtime.traffic.read import *;"
        "print(len(read_sessions(sys.argv[1]).events), 'numba' in sys.modules)"
    )
    command = [
        sys.executable,
        "-c",
        script,
        write_capture(wire.build_pcap([wire.build_request(b"x")] * 1000)),
    ]
    assert subprocess.check_output(command, text=True) == "1 False\n"


def test_kernel_cache_is_invalidated_by_change_in_other_module(write_capture, tmp_path):
    package = tmp_path / "tcc/runtime"
    shutil.copytree(Path(jit.__file__).parents[1], package, ignore=shutil.ignore_patterns("*.nb?"))
    (package.parent / "__init__.py").touch()
    script = (
        "import sys; from tcc.runtime.traffic.capture import *; jit.request_compilation();"
        "print(read_first_timestamp(Path(sys.argv[1])))"
    )
    command = [sys.executable, "-c", script, write_capture(wire.build_pcap([b"frame"]))]
    assert int(subprocess.check_output(command, cwd=tmp_path)) == wire.EPOCH * 10**9
    with (package / "traffic/frames.py").open("a") as file:
        file.write("SECOND_NS = 1000\n")
    assert int(subprocess.check_output(command, cwd=tmp_path)) == wire.EPOCH * 1000


def test_cached_kernel_loads_without_importing_scipy_linalg(write_capture):
    script = (
        "import sys; from tcc.runtime.traffic.capture import *; jit.request_compilation();"
        "read_first_timestamp(Path(sys.argv[1])); print('scipy.linalg' in sys.modules)"
    )
    command = [sys.executable, "-c", script, write_capture(wire.build_pcap([b"frame"]))]
    subprocess.check_output(command)  # fills the cache
    assert subprocess.check_output(command, text=True) == "False\n"
