"""Parses the IP, TCP and UDP headers of frames. The firmware's packets.c implements the same rules.

Conditionals replace `min` and `max`, whose calls would take a tenth of the interpreter's time.
"""

from typing import Any

import numpy as np

from tcc.runtime.traffic import headers, jit, skips
from tcc.runtime.traffic.frames import Frames, Records
from tcc.runtime.traffic.headers import ENDPOINT_WORDS, PAIR_WORDS, SERVICE, TCP, UDP, Endpoints
from tcc.runtime.traffic.jit import jitable, read_be16, read_be_words, read_tcp_header, read_u8
from tcc.runtime.traffic.links import parse_link_headers
from tcc.runtime.traffic.options import MAX_TUNNEL_DEPTH
from tcc.runtime.traffic.skips import KEPT
from tcc.runtime.traffic.tunnels import NOT_A_TUNNEL, decapsulate_packet

FRAGMENT_HEADER, AUTHENTICATION_HEADER = 44, 51
IPV6_EXTENSIONS = (0, 43, FRAGMENT_HEADER, AUTHENTICATION_HEADER, 60)

_DESTINATION_SERVICE = ENDPOINT_WORDS + SERVICE


def dissect_frames(frames: Frames, *, decapsulate: bool) -> headers.Packets:
    records = np.zeros(len(frames), headers.PACKET)
    endpoints = np.zeros((len(frames), 2, ENDPOINT_WORDS), np.uint32)
    records["origin"] = frames.records["start"]
    kernel = jit.select_kernel(_dissect_packets, len(frames))
    kernel(frames.data, frames.records, records, endpoints.reshape(-1), decapsulate)
    if not decapsulate:
        records["tunnel"] = 0  # 802.1ah is a link header, but also identifies a tenant
    return headers.Packets(records, endpoints, headers.hash_endpoints(endpoints))


def _dissect_packets(
    data: memoryview, frames: Records, packets: Records, words: Endpoints, decapsulate: bool
) -> None:
    for index in range(len(frames)):
        frame, packet = frames[index], packets[index]
        start, end, depth = frame.start, frame.end, 0
        wire_end = start + frame.wire_bytes
        status = offset = parse_link_headers(data, start, end, frame.link, packet)
        while offset >= 0:
            endpoints = words[index * PAIR_WORDS : (index + 1) * PAIR_WORDS]
            status, protocol, port = _read_ip(data, offset, end, wire_end, packet, endpoints)
            if protocol == TCP or not decapsulate or status not in (KEPT, skips.OTHER_PROTOCOL):
                break
            offset = decapsulate_packet(data, packet, protocol, port, endpoints)
            if offset == NOT_A_TUNNEL:
                break
            end, wire_end, depth = packet.end + 0, packet.payload + packet.payload_bytes, depth + 1
            status = offset = offset if depth <= MAX_TUNNEL_DEPTH else skips.TOO_DEEP
            for word in range(PAIR_WORDS):
                endpoints[word] = 0
        if status != KEPT:
            packet.status = status


@jitable
def _read_ip(
    data: memoryview, offset: int, end: int, wire_end: int, packet: Any, endpoints: Endpoints
) -> tuple[int, int, int]:
    """Parse the IP and transport headers. Return the status, protocol and destination port."""
    if offset + 20 > end:
        return skips.TRUNCATED, 0, 0
    packet.ip = offset
    word0, word1, word2, source, destination = read_be_words(data, offset)
    version = word0 >> 28
    if version == 4:
        header, size, protocol = word0 >> 22 & 0x3C, word0 & 0xFFFF, word2 >> 16 & 0xFF
        if header < 20 or 0 < size < header:
            return skips.MALFORMED, 0, 0
        endpoints[0], endpoints[ENDPOINT_WORDS], packet.identification = source, destination, word1
        is_later_fragment = word1 & 0x1FFF != 0
    elif version == 6:
        if offset + 40 > end:
            return skips.TRUNCATED, 0, 0
        header, size, protocol = 40, word1 >> 16, word1 >> 8 & 0xFF
        size += header if size else 0
        endpoints[0], endpoints[1], endpoints[2], endpoints[3], _ = read_be_words(data, offset + 8)
        _, endpoints[5], endpoints[6], endpoints[7], endpoints[8] = read_be_words(data, offset + 20)
        is_later_fragment, packet.identification = False, 0
    else:
        return skips.MALFORMED, 0, 0
    if size:  # segmentation offload and jumbograms leave it zero
        wire_end = offset + size
        end = end if end < wire_end else wire_end
    offset += header
    status = skips.LATER_FRAGMENT if is_later_fragment else KEPT
    while protocol != TCP and status == KEPT and is_extension(version, protocol):
        if offset + 8 > end:
            status = skips.TRUNCATED
            break
        if protocol == FRAGMENT_HEADER and read_be16(data, offset + 2) >> 3 != 0:
            status = skips.LATER_FRAGMENT
        extension_bytes = get_extension_size(data, offset, protocol)
        protocol, offset = read_u8(data, offset), offset + extension_bytes

    packet.transport, source_port, port = offset, 0, 0
    if status == KEPT:
        status, source_port, port, offset, wire_end = _read_transport(
            data, offset, end, wire_end, protocol, packet
        )
    else:
        protocol = 0
    service = version << 24 | protocol << 16
    endpoints[SERVICE], endpoints[_DESTINATION_SERVICE] = service | source_port, service | port
    packet.payload, packet.end = offset, end if end < wire_end else wire_end
    packet.payload_bytes = wire_end - offset if wire_end > offset else 0
    return status, protocol, port


@jitable
def _read_transport(
    data: memoryview, offset: int, end: int, wire_end: int, protocol: int, packet: Any
) -> tuple[int, int, int, int, int]:
    """Parse a TCP or UDP header. Return the status, both ports and the payload's wire offsets."""
    status = skips.OTHER_PROTOCOL if protocol != TCP and protocol != UDP else skips.TRUNCATED
    if protocol == TCP and offset + 14 <= end:  # the header up to its flags suffices for flows
        source_port, port, packet.sequence, packet.ack, size, flags = read_tcp_header(data, offset)
        payload, status = offset + (size >> 4 << 2), skips.MALFORMED
        if offset + 20 <= payload <= wire_end:
            packet.flags = flags
            return KEPT, source_port, port, payload, wire_end
    elif protocol == UDP and offset + 8 <= end:
        size, status = read_be16(data, offset + 4), skips.MALFORMED
        if not 0 < size < 8:
            wire_end = offset + size if size and offset + size < wire_end else wire_end
            return KEPT, read_be16(data, offset), read_be16(data, offset + 2), offset + 8, wire_end
    return status, 0, 0, offset, wire_end


@jitable
def is_extension(version: int, protocol: int) -> bool:
    return protocol in IPV6_EXTENSIONS if version == 6 else protocol == AUTHENTICATION_HEADER


@jitable
def get_extension_size(data: memoryview, offset: int, protocol: int) -> int:
    if protocol == FRAGMENT_HEADER:
        return 8
    return 8 + read_u8(data, offset + 1) * (4 if protocol == AUTHENTICATION_HEADER else 8)
