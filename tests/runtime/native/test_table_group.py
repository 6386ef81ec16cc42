"""Tests that several tables give the events of one."""

from random import Random

import numpy as np
import pytest
from attrs import evolve

from tcc.backends.firmware.shared_library import compile_library
from tcc.backends.linux.library import generate_agent_units
from tcc.runtime.native.front_end import NativeTable
from tcc.runtime.native.library import Library, get_host_platform
from tcc.runtime.native.table_group import TableGroup
from tcc.runtime.traffic.extraction import concatenate_extractions
from tcc.runtime.traffic.frames import create_frames
from tcc.runtime.traffic.options import FlowOptions, SessionOptions
from tcc.runtime.traffic.skips import CaptureStats
from tests.runtime.traffic import wire


def generate_conversations(rng, count):
    """Yield frames whose two directions are tagged or tunnelled differently, and fragments."""
    for index in range(count):
        hosts = rng.choice([(f"10.0.0.{index}", wire.SERVER), (f"2001:db8::{index}", wire.SERVER6)])
        connection = wire.Connection(hosts=hosts)
        frames = [*connection.open(), connection.send(b"request"), connection.reply(b"reply")]
        tunnel, wrap = rng.choice(list(wire.TUNNELS)), wire.LINKS[rng.choice(["mpls", "qinq"])][1]
        for side, frame in zip([0, 1, 0, 0, 1], frames, strict=True):
            yield wrap(frame[14:]) if side else wire.encapsulate_frame(tunnel, frame)
        for fragment in (0, 0x2000, 3) if "." in hosts[0] else ():
            datagram = wire.build_udp(b"datagram" * 2)
            yield wire.build_ethernet(wire.build_ip(datagram, *hosts, fragment=fragment))


def extract_events(table, packets):
    times_ns, parts = wire.EPOCH * 10**9 + np.arange(len(packets)) * 10**7, []
    for start in range(0, len(packets), 50):
        rows = slice(start, start + 50)
        parts += table.process_frames(create_frames(packets[rows], times_ns[rows]))
        parts += table.expire_events(int(times_ns[rows][-1]))
    parts += table.flush()
    return concatenate_extractions(parts), sum((part.tally for part in parts), CaptureStats())


def list_unnumbered_events(extraction):
    extraction.events["number"] = extraction.events["finish_index"] = 0
    rows = zip(extraction.events.tolist(), extraction.samples.tolist(), strict=True)
    return sorted(map(repr, rows))


@pytest.mark.parametrize(
    "options", [SessionOptions(length=48, timeout_s=2), FlowOptions(group="pair", window_s=2)]
)
def test_group_matches_one_table_and_shares_its_limit(options):
    library = Library(compile_library(generate_agent_units(options), get_host_platform()))
    packets = list(generate_conversations(Random(0), 200))
    expected, expected_stats = extract_events(NativeTable(library, options), packets)
    actual, stats = extract_events(TableGroup(library, options, 3), packets)
    assert actual.events["number"].tolist() == list(range(len(expected.events)))
    assert list_unnumbered_events(actual) == list_unnumbered_events(expected)
    assert stats == expected_stats

    group = TableGroup(library, evolve(options, max_open=12), 3)
    parts = list(group.process_frames(create_frames(packets, [1] * len(packets))))
    assert sum(len(part.events) for part in group.flush()) == 12
    assert sum(part.tally.evicted_count for part in parts) > 0
