"""Tests that a live flow with an oversized frame is rejected, unless training had such frames."""

import time

import pytest

import tcc
from tests.runtime.agent.conftest import SPEC
from tests.runtime.agent.harness import copy_with_threshold, start_agent
from tests.runtime.traffic import wire
from tests.specs import write_spec


def build_frames(payload_sizes, start_seconds=0.0):
    return [
        (start_seconds + index / 1000, wire.build_request(bytes(size), ports=(40000 + index, 80)))
        for index, size in enumerate(payload_sizes)
    ]


@pytest.mark.parametrize(("max_training_bytes", "expected"), [(1460, True), (9000, False)])
def test_oversized_live_frame_rejects_flow(tmp_path, max_training_bytes, expected):
    for name, first_size in ("small", 100), ("large", max_training_bytes - 60):
        (directory := tmp_path / "captures" / name).mkdir(parents=True)
        frames = build_frames(range(first_size, first_size + 60))
        (directory / "flows.pcap").write_bytes(wire.build_pcap(frames))
    spec = write_spec(
        tmp_path, SPEC.replace("SOURCE", 'flows("captures")').replace("LAYERS", "dense(8)")
    )
    build = tcc.build(spec, out=tmp_path / "out").folder
    with start_agent(copy_with_threshold(build, tmp_path, 0), "-") as agent:
        agent.write_stdin(wire.build_pcap(build_frames([1460, 4380], time.time() - wire.EPOCH)))
        agent.process.stdin.close()
        agent.wait_for_exit()
    is_rejected_by_port = {line["source_port"]: line["rejected"] for line in agent.lines}
    assert is_rejected_by_port == {40000: False, 40001: expected}
    assert ("ethtool -K" in agent.log) == expected
