"""Generates valid frames with seeded corruption, to cover more parser paths than random bytes."""

from itertools import islice
from random import Random

from tests.runtime.traffic import wire

_BOUNDARY_BYTES = (
    0,
    1,
    2,
    4,
    5,
    6,
    8,
    17,
    0x40,
    0x45,
    0x4F,
    0x60,
    43,
    44,
    51,
    60,
    0x81,
    0x88,
    0xF0,
    0xFF,
)
_TCP_OPTIONS = (b"", bytes.fromhex("020405b4 0101080a 1111111122222222 01030307"))
_MSS_VALUES = None, 0, 8, 536, 1400, 1400, 1460, 1460, 1460, 8960
_PAYLOAD_CHUNKS = (
    *(b"\0", b"\r\nHost: ", b"\nhOST:\ta", b"\nPost: b", b"x" * 1440, b"y" * 3000),
    wire.build_server_name_extension(b"example.org"),
    wire.build_server_name_extension(b"example.org")[:9],
)


def mutate_bytes(rng, data, max_offset=None):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 2, 4])):
        offset = rng.randrange(min(len(data), max_offset or len(data)))
        data[offset] = rng.choice([rng.choice(_BOUNDARY_BYTES), rng.randrange(256)])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.2 else data)


def generate_frames(seed, count):
    """Yield (link type, frame, time in nanoseconds) for a few dozen sessions, with clock steps."""
    return islice(_generate_frame_stream(Random(seed)), count)


def _generate_frame_stream(rng):
    time_ns = wire.EPOCH * 10**9
    while True:
        link, wrap = rng.choice(list(wire.LINKS.values()))
        payload = rng.randbytes(rng.choice([0, 1, 7, 60, 300]))
        frame = wire.build_ethernet(_build_random_packet(rng, payload))
        for _ in range(rng.choices([0, 1, 2, 5], [12, 6, 1, 1])[0]):
            frame = wire.encapsulate_frame(rng.choice(list(wire.TUNNELS)), frame, rng.randrange(2))
        frame = wrap(frame[14:])
        time_ns += _draw_time_step(rng)
        frame = mutate_bytes(rng, frame, len(frame) - len(payload))
        for _ in range(rng.choices([1, 2, 40], [200, 20, 1])[0]):
            time_ns += rng.choice([0, 10**5, 10**5, 10**6])
            yield link, frame, time_ns


def generate_segments(seed, count, has_offload=False):
    """Yield valid TCP frames of a few connections, dropped, repeated, truncated and reordered."""
    rng, time_ns, queue, connections = Random(seed), wire.EPOCH * 10**9, [], {}
    for _ in range(count):
        while len(queue) < 12:
            queue += _continue_connection(
                rng, connections, rng.randrange(40000, 40006), has_offload
            )
        frame = queue[index := rng.choices([0, 1, 3, 11], [20, 2, 1, 1])[0]]
        if rng.random() > 0.05:
            del queue[index]
        time_ns += _draw_time_step(rng) // rng.choice([1, 100, 100, 100])
        if rng.random() < 0.02:
            frame = mutate_bytes(rng, frame, 54)
        yield 1, frame[: rng.choice([54, 70, *[None] * 60])], time_ns


def generate_offloaded_segments(seed, count):
    """Yield such frames with MSS options, oversized payloads and server names."""
    return generate_segments(seed, count, has_offload=True)


def generate_tenants(seed, count):
    """Yield frames of two pairs of endpoints in many tunnels, whose replies may change tunnels."""
    rng, time_ns = Random(seed), wire.EPOCH * 10**9
    numbers = [start + offset for start in (0, 2**26, 2**31) for offset in range(-3, 4)]
    for _ in range(count):
        step = rng.choice([1, 1, -1])
        hosts = rng.choice([(wire.CLIENT, wire.SERVER), (wire.CLIENT6, wire.SERVER6)])[::step]
        payload, ports = rng.randbytes(rng.choice([0, 3])), (40000, 80)[::step]
        flags = rng.choice([wire.SYN, wire.SYN | wire.ACK, wire.ACK, wire.ACK, wire.RST])
        sequence, ack = rng.choices(numbers, k=2)
        tcp = wire.build_tcp(payload, ports, flags, sequence, ack=ack)
        packet = wire.build_ip(rng.choice([tcp, tcp, wire.build_udp(payload, ports)]), *hosts)
        tunnel_name, key = rng.choice(["vxlan", "geneve", "gtp-u", "nvgre"]), rng.randrange(60)
        time_ns += rng.choices([10**7, 10**9, 10**12], [2000, 20, 1])[0]
        yield 1, wire.encapsulate_frame(tunnel_name, wire.build_ethernet(packet), key), time_ns


def _continue_connection(rng, connections, port, has_offload):
    if port not in connections:
        starts = [rng.choice([rng.randrange(2**32), 2**32 - 50, 2**31 - 50]) for _ in "ab"]
        mss = rng.choices(_MSS_VALUES, k=2) if has_offload else (None, None)
        options = rng.choice([b"", wire.TIMESTAMP_OPTION]) if has_offload else b""
        connections[port] = connection = wire.Connection(port, starts, mss=mss, options=options)
        return connection.open()[rng.choice([0, 0, 0, 1, 3]) :]
    connection = connections[port]
    if rng.random() < 0.12:
        del connections[port]
        return rng.choice([connection.close(), [connection.reply(flags=wire.RST)], []])
    send = rng.choice([connection.send, connection.reply])
    if has_offload:
        payload = b"".join(rng.choices(_PAYLOAD_CHUNKS, k=rng.choice([0, 1, 1, 3])))
    else:
        payload = rng.randbytes(rng.choice([0, 1, 1, 7, 60, 300]))
    frame = send(payload)
    return [] if rng.random() < 0.03 else [frame]


def _draw_time_step(rng):
    steps = [0, 10**7, 10**9, -(10**9), 10**10, -(10**10)]
    return rng.choices(steps, [9, 60, 9, 3, 1, 1])[0]


def _build_random_packet(rng, payload):
    hosts = rng.choice([(wire.CLIENT, wire.SERVER), (wire.CLIENT6, wire.SERVER6)])
    ports = rng.randrange(40000, 40004), rng.choice([80, 80, 53, 123])
    if rng.random() < 0.5:
        hosts, ports = hosts[::-1], ports[::-1]
    options = rng.choice(_TCP_OPTIONS)
    segment = rng.choice(
        [wire.build_udp(payload, ports), wire.build_tcp(payload, ports, options=options)]
    )
    for header_type in rng.choices(
        [0, 43, 44, 51, 60] if ":" in hosts[0] else [51], k=rng.choice([0, 0, 1, 2])
    ):
        segment = wire.build_extension(
            header_type, segment, b"\0\0mark" if header_type == 44 else rng.randbytes(14)
        )
    size, options = rng.choice([None, None, None, 0]), rng.choice([b"", b"\7\4ab"])
    return wire.build_ip(segment, *hosts, mark=rng.randrange(1 << 16), size=size, options=options)


def encode_pcapng(frames):
    links = sorted({link for link, _ in wire.LINKS.values()})
    head = wire.build_section_block() + b"".join(
        wire.build_interface_block(link, resolution=9) for link in links
    )
    return head + b"".join(
        wire.build_packet_block(data, time, links.index(link)) for link, data, time in frames
    )
