"""Locate the named byte ranges of a session, whose offsets differ from row to row."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from tcc.runtime.traffic import handshake, quic
from tcc.runtime.traffic.handshake import Field
from tcc.runtime.traffic.headers import TCP, UDP

Ranges = list[tuple[int, int]]

HEADERS = "IP and transport headers"
_BLOCK_STARTS = 0, 8, 32, 128, 512  # of a session whose protocol is not recognized
_SERVER_REPLIES = b"\x16\x03", b"\x15\x03", b"HTTP/1."  # a handshake, an alert or a response


def locate_fields(session: bytes, *, has_headers: bool) -> dict[str, Ranges]:
    """Return the ascending ranges of each field within `session`. No two ranges overlap."""
    headers = list(_iterate_headers(session)) if has_headers else []
    edges = [0, *(offset for header in headers for offset in header), len(session)]
    segments = list(zip(edges[::2], edges[1::2], strict=True))
    payload = b"".join(session[start:end] for start, end in segments)
    fields: dict[str, Ranges] = defaultdict(list, {HEADERS: headers} if headers else {})
    for name, start, end in _iterate_payload_fields(payload):
        ranges, offset = fields[name], 0
        for segment_start, segment_end in segments:  # `offset` is the segment's, in `payload`
            low = segment_start + max(start - offset, 0)
            high = min(segment_start + end - offset, segment_end)
            if low < high:
                is_adjacent = bool(ranges) and ranges[-1][1] == low
                ranges.append((ranges.pop()[0] if is_adjacent else low, high))
            if (offset := offset + segment_end - segment_start) >= end:
                break
    return {name: ranges for name, ranges in fields.items() if ranges}


def _iterate_payload_fields(payload: bytes) -> Iterator[Field]:
    unpadded = payload.rstrip(b"\0")
    if handshake.CLIENT_HELLO.match(payload):
        start = handshake.RECORD_HEADER_BYTES
        record = payload[: start + int.from_bytes(payload[3:start])]
        yield Field(handshake.TLS_HEADERS, 0, start)
        for name, field_start, end in handshake.iterate_hello_fields(record, start):
            yield Field(name, field_start, min(end, len(record)))
        yield from _locate_remainder(payload, len(record), "after the TLS ClientHello")
    elif fields := list(handshake.iterate_http_fields(unpadded)):
        yield from fields
        end = fields[-1].end + 2 * payload.startswith(b"\r\n", fields[-1].end)
        yield from _locate_remainder(payload, end, "after the HTTP request's headers")
    elif quic.INITIAL_PACKET.match(payload):
        start = quic.parse_initial_header(payload, 0).protected_start
        yield from (Field("QUIC header", 0, start), Field("QUIC ciphertext", start, len(payload)))
    elif unpadded:
        for start, end in pairwise([*_BLOCK_STARTS, 1 << 16]):
            yield Field(f"other protocols, bytes {start}-{min(end, len(payload)) - 1}", start, end)


def _locate_remainder(payload: bytes, start: int, name: str) -> Iterator[Field]:
    if payload[start:].strip(b"\0"):
        is_reply = payload.startswith(_SERVER_REPLIES, start)
        yield Field("the server's reply" if is_reply else name, start, len(payload))


def _iterate_headers(session: bytes) -> Iterator[tuple[int, int]]:
    """Yield the range of each packet's headers, up to the first that is not plain TCP or UDP."""
    start = 0
    while start < len(session):
        header = session[start : start + 80].ljust(80, b"\0")
        if header[0] >> 4 == 4:
            size, protocol, ip_size = int.from_bytes(header[2:4]), header[9], (header[0] & 15) * 4
        elif header[0] >> 4 == 6:
            size, protocol, ip_size = 40 + int.from_bytes(header[4:6]), header[6], 40
        else:
            return
        header_size = ip_size + (8 if protocol == UDP else (header[ip_size + 12] >> 4) * 4)
        if protocol not in (TCP, UDP) or not header_size:
            return
        yield start, min(start + header_size, len(session))
        if size < header_size:  # segmentation offload leaves the length unset
            return
        start += size
