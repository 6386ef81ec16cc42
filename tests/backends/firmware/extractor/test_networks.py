"""Checks that reordered, duplicated and tunnelled captures give the original sessions."""

from random import Random

import numpy as np
import pytest

from tcc.backends.firmware.client import connect
from tcc.backends.firmware.extractor.replay import replay_capture
from tcc.backends.firmware.int8_tier import quantize_inputs
from tcc.cli import main
from tcc.pipeline.builds import load_build
from tcc.runtime.traffic.extraction import concatenate_extractions
from tcc.runtime.traffic.read import read_captures, read_flows
from tests.data import CAPTURES
from tests.runtime.traffic import network
from tests.runtime.traffic.network import find_captures
from tests.specs import write_spec

# With random weights and no pooling, the scores change with any byte of a session.
SPEC = """
data { source = sessions("captures", slots = 64) }
model m { flatten, dense(32), dense(classes) }
train { epochs = 1 }
"""
PACKET_SPEC = """
data { source = packets("captures", length = 200 B, gaps = true, mask_server_name = true) }
model m {
  concat {
    input sizes { embed(4) }
    input gaps { flatten }
    input bytes { flatten }
  }
  dense(classes)
}
train { epochs = 1 }
"""
TRANSFORMATIONS = [
    network.reorder_segments,
    network.retransmit_segments,
    network.duplicate_packets,
    network.encapsulate_packets,
    network.swap_records,
]


@pytest.fixture(scope="module")
def build_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("networks")
    arguments = write_spec(directory, SPEC), "--data", CAPTURES, "--out", directory / "build"
    assert main(["build", *map(str, arguments)]) == 0
    return directory / "build"


@pytest.fixture(scope="module")
def capture_paths(shared):
    paths = find_captures(shared / "data/iot-devices")[::5]
    return paths + find_captures(shared / "data/mobile-apps/train")[::6]


def list_sessions(paths, options):
    """Return the sessions sorted by content, since reordering can change which one opens first."""
    sessions = concatenate_extractions(list(read_captures(paths, options)))
    identities = sessions.events[["source_port", "destination_port", "protocol", "damage"]].tolist()
    return sorted(zip(identities, map(bytes, sessions.samples), strict=True))


@pytest.mark.parametrize("transform", TRANSFORMATIONS)
def test_transformation_preserves_python_sessions(
    build_directory, capture_paths, tmp_path, transform
):
    options, changed_count = load_build(build_directory).features.extractor, 0
    for seed, path in enumerate(capture_paths):
        original_capture = network.load_capture(path)
        transformed_capture = transform(Random(seed), original_capture)
        expected = list_sessions(
            [network.write_capture(tmp_path / "clean", original_capture)], options
        )
        assert (
            list_sessions(
                [network.write_capture(tmp_path / "changed", transformed_capture)], options
            )
            == expected
        )
        changed_count += transformed_capture != original_capture
    assert changed_count > len(capture_paths) / 2


@pytest.mark.parametrize("transform", [network.duplicate_packets, network.swap_records])
def test_transformation_preserves_flow_features(capture_paths, tmp_path, transform):
    for seed, path in enumerate(capture_paths):
        original_capture = network.load_capture(path)
        expected = read_flows(network.write_capture(tmp_path / "clean", original_capture))
        transformed_capture = network.write_capture(
            tmp_path / "changed", transform(Random(seed), original_capture)
        )
        np.testing.assert_array_equal(read_flows(transformed_capture).samples, expected.samples)


@pytest.mark.parametrize("seed", range(6))
def test_transformations_preserve_firmware_scores(build_directory, capture_paths, tmp_path, seed):
    build, rng = load_build(build_directory), Random(seed)
    options = build.features.extractor
    capture = network.load_capture(capture_paths[-1 - 8 * seed])[:400]
    expected = list_sessions([network.write_capture(tmp_path / "clean", capture)], options)
    for transform in TRANSFORMATIONS[:-1]:
        capture = transform(rng, capture)
    paths = find_captures(network.write_rotated_capture(rng, capture, tmp_path / "rotated"))
    assert list_sessions(paths, options) == expected

    with connect(build_directory, build.manifest.target, None) as client:
        replay = replay_capture(client, paths, options, lambda count: None)
    samples = np.array([list(sample) for _, sample in expected], np.uint8)
    expected_scores = sorted(
        map(
            tuple, build.int8_tier.run_int8(quantize_inputs(samples, build.manifest.input)).tolist()
        )
    )
    assert sorted(verdict.scores for verdict in replay.verdicts) == expected_scores
    assert expected_scores


def test_replay_of_offloaded_packet_sequences_agrees_with_host(capture_paths, tmp_path, capsys):
    arguments = write_spec(tmp_path, PACKET_SPEC), "--data", CAPTURES, "--out", tmp_path / "build"
    assert main(["build", *map(str, arguments)]) == 0
    capture = network.coalesce_segments(network.load_capture(capture_paths[-1]))
    # Offload can leave the IPv4 length at zero, and replay truncates these frames.
    capture = [
        (time_ns, frame[:16] + bytes(2) + frame[18:] if len(frame) > 1514 else frame)
        for time_ns, frame in capture
    ]
    assert max(len(frame) for _, frame in capture) > 1514
    path = network.write_capture(tmp_path / "offloaded.pcap", capture)
    assert main(["replay", str(tmp_path / "build"), str(path)]) == 0, capsys.readouterr()
