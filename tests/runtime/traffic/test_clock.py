"""Tests the handling of out-of-order frames and of clock steps."""

from random import Random

import numpy as np
import pytest

from tcc.runtime.traffic import capture
from tcc.runtime.traffic.capture import Capture
from tcc.runtime.traffic.clock import Clock
from tcc.runtime.traffic.frames import SECOND_NS, create_frames
from tcc.runtime.traffic.options import FlowOptions, SessionOptions
from tcc.runtime.traffic.read import create_table, read_sessions
from tests.runtime.traffic import wire
from tests.runtime.traffic.wire import create_datagram

pytestmark = pytest.mark.usefixtures("kernel_mode")


@pytest.mark.parametrize(
    ("timestamps", "expected"),
    [
        pytest.param([50, 51, 3, 4, 9], [0, 1, 1, 2, 7], id="step back"),
        pytest.param([50, 51, 50.5, 52], [0, 1, 0.5, 2], id="late packet"),
        pytest.param([50, 10, 51, 11, 52], [0, 0, 1, 1, 2], id="two clocks"),
        pytest.param([5000, 0, 5001], [0, 0, 1], id="one bad timestamp"),
        pytest.param([1, 2, 3, 0, 1, 2, 3, 0, 1], [0, 1, 2, 2, 3, 3, 4, 4, 5], id="wrap"),
    ],
)
def test_clock_converts_timestamps_to_elapsed_time(timestamps, expected):
    times_ns = Clock(120 * SECOND_NS).convert_timestamps(
        (np.array(timestamps) * SECOND_NS).astype(np.int64)
    )
    assert ((times_ns - times_ns[0]) / SECOND_NS).tolist() == expected


@pytest.mark.parametrize("options", [SessionOptions(), FlowOptions(window_s=120)])
def test_timeouts_expire_after_backward_clock_step(options):
    table, frames = create_table(options), [create_datagram(b"a", 1), create_datagram(b"b", 2)]
    assert (
        len(table.process_frames(create_frames(frames, [9000 * SECOND_NS, 5 * SECOND_NS])).events)
        == 0
    )
    assert len(table.expire_events(124 * SECOND_NS).events) == 0
    assert table.expire_events(125 * SECOND_NS).events["start_ns"].tolist() == [9000e9, 5e9]


@pytest.mark.parametrize("step_s", [5, 3600])
def test_backward_clock_step_preserves_session(write_capture, step_s):
    frames = [
        (9000 + number / 10 - step_s * (number > 1), create_datagram(b"%d" % number))
        for number in range(5)
    ]
    sessions = read_sessions(write_capture(wire.build_pcap(frames)), SessionOptions(length=5))
    assert [bytes(sample) for sample in sessions.samples] == [b"01234"]


def test_frames_are_sorted_across_chunks(write_capture, monkeypatch):
    monkeypatch.setattr(capture, "CHUNK_BYTES", 2000)
    rng = Random(0)
    numbers = sorted(range(500), key=lambda number: number + rng.uniform(0, 20))
    path = write_capture(
        wire.build_pcap([(number / 1000, create_datagram(b"%d" % number)) for number in numbers])
    )
    payloads = [
        int(frames.data[start + 42 : end])
        for frames in Capture(path)
        for start, end, *_ in frames.records.tolist()
    ]
    assert payloads == list(range(500))


@pytest.mark.parametrize("options", [SessionOptions(), FlowOptions(window_s=120)])
def test_timeouts_expire_after_backward_clock_step_while_idle(options):
    table = create_table(options)
    table.process_frames(create_frames([create_datagram(b"a", 1)], [9000 * SECOND_NS]))
    assert len(table.expire_events(12_000 * SECOND_NS).events) == 1
    table.process_frames(create_frames([create_datagram(b"b", 2)], [5 * SECOND_NS]))
    assert [len(table.expire_events(time * SECOND_NS).events) for time in (124, 125)] == [0, 1]
