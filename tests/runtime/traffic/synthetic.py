"""Generates large synthetic captures."""

import struct

import numpy as np

_HEADERS = np.dtype(
    [
        *[(name, "<u4") for name in ("seconds", "micros", "captured", "wire")],
        *[("macs", "V12"), ("ethertype", ">u2")],
        *[("version", ">u2"), ("size", ">u2"), ("id", ">u4"), ("ttl", "u1"), ("protocol", "u1")],
        *[("checksum", ">u2"), ("addresses", ">u4", 2), ("ports", ">u2", 2)],
        *[("sequence", ">u4"), ("ack", ">u4"), ("offset", "u1"), ("flags", "u1"), ("rest", "V6")],
    ]
)
_BATCH_PACKETS = 20_000


def write_mixed_capture(path, size_bytes, seed=0):
    """Write office-like traffic at 20,000 packets a second, and return the packet count.

    Thousands of connections are open at once, most short and a few long. 85% are TCP, with bare
    ACKs, small messages and full frames.
    """
    rng, count = np.random.default_rng(seed), 0
    sent_bytes = np.zeros((int(size_bytes) // 100 + 16 * _BATCH_PACKETS, 2), np.int64)
    with _open_pcap(path) as file:
        while file.tell() < size_bytes:
            numbers = count + np.arange(_BATCH_PACKETS)
            # A connection in lane k lasts for 2^k turns of all the lanes.
            lanes = rng.integers(0, 4096, _BATCH_PACKETS)
            connections = (numbers >> 13 + lanes % 8) * 4096 + lanes
            sizes = [0, rng.integers(1, 600, _BATCH_PACKETS), 1460]
            payloads = np.choose(rng.choice(3, _BATCH_PACKETS, p=[0.35, 0.3, 0.35]), sizes)
            sides = rng.integers(0, 2, _BATCH_PACKETS)
            offsets = _advance_streams(sent_bytes, connections, sides, payloads)
            file.write(_build_records(rng, numbers * 50, connections, payloads, sides, offsets))
            count += _BATCH_PACKETS
    return count


def write_scan_capture(path, packet_count, gap_us=10, max_payload_bytes=8):
    """Write a port scan, in which every packet opens a new flow."""
    rng = np.random.default_rng(0)
    with _open_pcap(path) as file:
        for first_index in range(0, packet_count, _BATCH_PACKETS):
            numbers = np.arange(first_index, min(first_index + _BATCH_PACKETS, packet_count))
            payloads = 8 + numbers * 37 % (max_payload_bytes - 7)
            sides, offsets = np.zeros(len(numbers), int), np.zeros((len(numbers), 2), int)
            file.write(_build_records(rng, numbers * gap_us, numbers, payloads, sides, offsets))


def _open_pcap(path):
    file = path.open("wb")
    file.write(struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, 1))
    return file


def _advance_streams(sent_bytes, connections, sides, payloads):
    """Add `payloads` to `sent_bytes`. Return both streams' byte offsets before each packet."""
    sizes = payloads[:, None] * (sides[:, None] == [0, 1])
    order = np.argsort(connections, kind="stable")
    totals = sizes[order].cumsum(axis=0) - sizes[order]
    offsets = sent_bytes[connections]
    offsets[order] += totals - totals[np.searchsorted(connections[order], connections[order])]
    np.add.at(sent_bytes, connections, sizes)
    return offsets


def _build_records(rng, times_us, connections, payloads, sides, offsets):
    headers = np.zeros(len(payloads), _HEADERS)
    headers["seconds"], headers["micros"] = np.divmod(1_700_000_000 * 10**6 + times_us, 10**6)
    headers["captured"] = headers["wire"] = 54 + payloads
    headers["ethertype"], headers["version"], headers["ttl"] = 0x0800, 0x4500, 64
    is_tcp, is_reply = connections % 20 < 17, sides[:, None] == 1
    headers["size"], headers["protocol"] = 40 + payloads, np.where(is_tcp, 6, 17)
    headers["id"] = rng.integers(1 << 16, size=len(payloads)) << 16
    sequences, headers["ack"] = np.where(is_reply, offsets[:, ::-1], offsets).T
    headers["sequence"] = np.where(is_tcp, sequences, 20 + payloads << 16)  # UDP's length is there
    headers["offset"], headers["flags"] = 0x50, np.where(payloads, 0x18, 0x10)
    addresses = np.column_stack([0x0A000000 + connections // 1000, 0xC6336400 + connections % 251])
    ports = np.column_stack([40_000 + connections % 1000, np.full(len(payloads), 443)])
    headers["addresses"] = np.where(is_reply, addresses[:, ::-1], addresses)
    headers["ports"] = np.where(is_reply, ports[:, ::-1], ports)
    sizes = _HEADERS.itemsize + payloads
    data = np.frombuffer(bytearray(rng.bytes(sizes.sum())), np.uint8)
    indices = (np.cumsum(sizes) - sizes)[:, None] + np.arange(_HEADERS.itemsize)
    data[indices] = headers.view(np.uint8).reshape(len(headers), -1)
    return data
