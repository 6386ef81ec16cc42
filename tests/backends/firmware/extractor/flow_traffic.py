"""Generates seeded traffic for the flow front ends."""

from random import Random

import numpy as np

from tcc.runtime.traffic.frames import Frames
from tcc.runtime.traffic.options import FlowOptions
from tcc.runtime.traffic.packets import dissect_frames
from tcc.runtime.traffic.skips import UNKNOWN_LINK
from tests.backends.firmware.extractor.harness import create_batch
from tests.runtime.traffic import fuzz, wire

OPTIONS = {
    "connection": FlowOptions(),
    "pair": FlowOptions(
        group="pair", window_s=3, quartile_packets=7, max_open=3, trained_link=(1, 14)
    ),
    "source": FlowOptions(group="source", window_s=3600, quartile_packets=None, max_open=40),
}


def generate_long_flows(seed, count, window_s):
    """Return a batch of a few flows with late packets, extreme sizes and ties in rounding."""
    rng, time_ns, frames = Random(seed), wire.EPOCH * 10**9, []
    window_ns, hosts = round(window_s * 1e9), [wire.CLIENT, wire.SERVER, "0.0.0.0"]
    for index in range(count):
        if index % 500 == 0:
            step_ns = rng.choice([1000, window_ns // 3000, window_ns // 30])
        time_ns += rng.choice([0, step_ns, rng.randrange(step_ns)])
        ports = rng.choices([(1, 2), (1, 1), (rng.randrange(9), 2)], [9, 1, 1])[0]
        addresses = rng.choices([hosts[:2], rng.choices(hosts, k=2)], [9, 1])[0]
        if rng.random() < 0.4:
            ports, addresses = ports[::-1], addresses[::-1]
        segment = wire.build_tcp(b"", ports, flags=rng.choice([wire.ACK, rng.randrange(256)]))
        segment = rng.choices([segment, (1, rng.randbytes(rng.randrange(8)))], [20, 1])[0]
        packet = wire.build_ip(segment, *addresses, mark=index, size=rng.choice([None, 0]))
        lateness_ns = rng.choices([0, 3 * step_ns, rng.randrange(window_ns)], [30, 3, 1])[0]
        frames.append((1, wire.build_ethernet(packet), time_ns - lateness_ns))
    batch = create_batch(frames)
    extra_bytes = [0, 1000, 1460, 60_000, 2**31]
    batch.records["wire_bytes"] += rng.choices(extra_bytes, [400, 100, 300, 5, 1], k=count)
    return batch


def generate_steps(seed, window_s):
    """Return batches of corrupt frames, of TCP segments and of long flows, with flushes between."""
    steps, corrupt = [], create_batch(fuzz.generate_frames(seed, 1500))
    statuses = dissect_frames(corrupt, decapsulate=False).records["status"]
    for batch in (
        Frames(corrupt.data, corrupt.records[statuses != UNKNOWN_LINK]),  # as table_driver.c needs
        create_batch(fuzz.generate_segments(seed, 500)),
        generate_long_flows(seed, 3000, window_s),
    ):
        steps += [*(Frames(batch.data, part) for part in np.array_split(batch.records, 3)), None]
    return steps
