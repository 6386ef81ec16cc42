"""Compares the library's capture parsers with Python's."""

import os
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from tcc.backends.firmware.shared_library import compile_library
from tcc.backends.linux.capture import generate_capture_units
from tcc.backends.templating import write_files
from tcc.runtime.native.containers import load_record_kernels
from tcc.runtime.native.library import Library, get_host_platform
from tcc.runtime.traffic import capture
from tcc.runtime.traffic.buffers import NativeParsing
from tcc.runtime.traffic.capture import Capture
from tests.runtime.traffic import wire

FUZZ_CASE_COUNT = int(os.environ.get("TCC_FUZZ_CASES", "1500"))
GCC_FLAGS = "-std=c99 -Wall -Wextra -Werror -O1 -shared -fPIC -fsanitize=address,undefined"


@pytest.fixture(scope="module")
def parsing():
    library = Library(compile_library(generate_capture_units(), get_host_platform()))
    return NativeParsing(load_record_kernels(library.load_instance()))


def list_frames(batches):
    return [
        (bytes(frames.data[start:end]), *fields)
        for frames in batches
        for start, end, *fields in frames.records.tolist()
    ]


def test_corrupt_captures_and_rings_match_python_under_sanitizers(tmp_path):
    units = generate_capture_units()
    for unit in units:
        write_files(tmp_path, unit.files)
    command = ["gcc", *GCC_FLAGS.split(), "-fno-sanitize-recover=all", "-o", "capture.so"]
    subprocess.run([*command, *(unit.source for unit in units)], cwd=tmp_path, check=True)
    sanitizer = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    arguments = "tests.runtime.native.fuzz_capture", tmp_path / "capture.so", str(FUZZ_CASE_COUNT)
    subprocess.run(
        [sys.executable, "-m", *arguments],
        env=os.environ | {"LD_PRELOAD": sanitizer, "ASAN_OPTIONS": "detect_leaks=0"},
        cwd=Path(__file__).parents[3],
        check=True,
    )


@pytest.mark.parametrize("chunk_bytes", [50, 300, 5000])
def test_reused_buffers_keep_unsorted_frames_intact(parsing, tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(capture, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr("tcc.runtime.traffic.buffers._MIN_BUFFER_BYTES", 2 * chunk_bytes)
    rng = Random(chunk_bytes)
    times = [index / 10 - rng.choices([0, 0.35, 5, 500], [40, 6, 1, 1])[0] for index in range(400)]
    frames = [(seconds, rng.randbytes(rng.randrange(40))) for seconds in times]
    frames[200] = times[200], rng.randbytes(20_000)
    (path := tmp_path / "unsorted.pcap").write_bytes(wire.build_pcap(frames)[:-1])
    native, reference = Capture(path, native=parsing), Capture(path)
    actual = list_frames(native)
    assert (actual, native.warnings) == (list_frames(reference), reference.warnings)
    assert sorted(data for data, *_ in actual) == sorted(data for _, data in frames[:-1])


def test_file_that_shrinks_while_read_is_reported_as_truncated(parsing, tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "CHUNK_BYTES", 1 << 16)
    (path := tmp_path / "shrinking.pcap").write_bytes(wire.build_pcap([b"x" * 1001] * 1000))
    reader, frame_count = Capture(path, native=parsing), 0
    for frames in reader:
        os.truncate(path, 0)
        frame_count += len(frames)
    assert 0 < frame_count < 1000
    assert reader.warnings == [f"{path} is truncated: read the preceding {frame_count} packets"]
