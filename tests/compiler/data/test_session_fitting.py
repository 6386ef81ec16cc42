"""Tests that inference truncates packets only to a size that changes no training session."""

from random import Random

import pytest

from tcc.cli import main
from tcc.compiler.data.session_fitting import fit_truncation
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.encoding import read_inputs, read_shards
from tcc.runtime.inputs.format_detection import find_data_files
from tcc.runtime.inputs.session_bytes import SessionFeatures
from tcc.runtime.traffic.options import SessionOptions
from tests.runtime.traffic import wire

ETHERNET_BYTES = 14


def write_capture(directory, session_count, snap_length, payload_size):
    rng, frames = Random(0), []
    for port in range(2000, 2000 + session_count):
        connection = wire.Connection(port)
        request, reply = (rng.randbytes(payload_size) for _ in range(2))
        frames += [
            *connection.open(),
            connection.send(request),
            connection.reply(reply),
            *connection.close(),
        ]
    directory.mkdir(parents=True)
    (directory / "x.pcap").write_bytes(wire.build_pcap(frames, snap=snap_length))


@pytest.mark.parametrize("use_npz", [False, True])
@pytest.mark.parametrize(
    ("snap_length", "payload_size", "expected"),
    [
        (128, 300, 128 - ETHERNET_BYTES),
        (128, 20, 128 - ETHERNET_BYTES),  # too small for the snap length to cut
        (256, 300, 256 - ETHERNET_BYTES),
        (None, 300, None),
    ],
)
def test_packet_limit_preserves_class_with_other_snap_length(
    tmp_path, snap_length, payload_size, expected, use_npz
):
    path = tmp_path / "captures"
    write_capture(path / "majority", 12, 128, 300)
    write_capture(path / "minority", 8, snap_length, payload_size)
    if use_npz:
        assert main(["extract", str(path), "--out", str(tmp_path / "x.npz")]) == 0
        path = tmp_path / "x.npz"
    features = SessionFeatures(input_length=784, extractor=SessionOptions())
    shards = list(read_shards(features, find_data_files(path)))
    assert fit_truncation(SessionOptions(), shards).max_packet_bytes == expected


def test_packet_limit_rejects_untruncated_extract(tmp_path):
    extractor = SessionOptions(max_packet_bytes=128 - ETHERNET_BYTES)
    features = SessionFeatures(input_length=extractor.length, extractor=extractor)
    for name, snap_length in ("cut", 128), ("whole", None):
        write_capture(tmp_path / name, 4, snap_length, 300)
        assert main(["extract", str(tmp_path / name), "--out", str(tmp_path / f"{name}.npz")]) == 0
    extract_batch, capture_batch = read_inputs(features, tmp_path / "cut.npz", tmp_path / "whole")
    assert extract_batch.inputs.tolist() == capture_batch.inputs.tolist()
    with pytest.raises(TccError, match="4 of 4 sessions have IP packets over 114 bytes"):
        next(read_inputs(features, tmp_path / "whole.npz"))
