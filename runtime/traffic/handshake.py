"""Locates the fields of a TLS ClientHello or an HTTP request, and reads the server name."""

import re
from collections.abc import Iterator
from typing import NamedTuple

SERVER_NAME, HTTP_HOST = "TLS server name", "HTTP Host"
TLS_HEADERS = "TLS record and handshake headers"
RECORD_HEADER_BYTES = 5

CLIENT_HELLO = re.compile(rb"\x16\x03[\x00-\x04]..\x01\x00..\x03", re.DOTALL)
HTTP_REQUEST = re.compile(
    rb"(?:GET|HEAD|POST|PUT|DELETE|CONNECT|OPTIONS|TRACE|PATCH) [^\r\n]*(?:\r?\n|\Z)"
    rb"|[A-Z-]{3,20} \S+ HTTP/1\.[01]\r?\n"
)
_HTTP_HEADER = re.compile(rb"([^\s:]+)(?::[^\r\n]*(?:\r?\n|\r?\Z)|\Z)")
_HTTP_FIELDS = {b"host": HTTP_HOST, b"user-agent": "HTTP User-Agent"}
_EXTENSIONS = {0: SERVER_NAME, 16: "TLS ALPN", 51: "TLS key share"}
_HOST_NAME = re.compile(rb"[!-~]{1,255}")
_NAME_OFFSET = 9  # in its extension: after the type, two lengths, the name's type and its length


class Field(NamedTuple):
    """A named byte range, with its own length prefix. `end` exceeds the data if it is truncated."""

    name: str
    start: int
    end: int


def iterate_hello_fields(data: bytes, start: int = 0) -> Iterator[Field]:
    """Yield the consecutive fields of the ClientHello message at `start`, as far as `data` goes."""

    def read_integer(offset: int, size: int) -> int:
        return int.from_bytes(data[offset : offset + size].ljust(size, b"\0"))

    end = min(start + 4 + read_integer(start + 1, 3), len(data))
    for name, fixed_bytes, prefix_bytes in (
        (TLS_HEADERS, 6, 0),  # the message's type and length, and the version
        ("TLS client random", 32, 0),
        ("TLS session id", 0, 1),
        ("TLS cipher suites", 0, 2),
        (TLS_HEADERS, 2, 1),  # the compression methods, and the length of the extensions
    ):
        if start >= end:
            return
        size = fixed_bytes + prefix_bytes + read_integer(start, prefix_bytes)
        yield Field(name, start, start := start + size)
    while start < end:
        size = read_integer(start + 2, 2)
        # Zeros that pad a session or fill a gap would read as an empty server name.
        extension = _EXTENSIONS.get(read_integer(start, 2)) if size else None
        yield Field(extension or "other TLS extensions", start, start := start + 4 + size)


def iterate_http_fields(data: bytes) -> Iterator[Field]:
    """Yield the request line and each header line, if `data` starts with an HTTP/1 request."""
    if match := HTTP_REQUEST.match(data):
        yield Field("HTTP request line", *match.span())
        while match := _HTTP_HEADER.match(data, match.end()):
            yield Field(_HTTP_FIELDS.get(match[1].lower(), "other HTTP headers"), *match.span())


def read_hello_name(message: bytes) -> str:
    """Return the server name in a ClientHello `message`, or "" if it is absent or truncated."""
    for name, start, end in iterate_hello_fields(message):
        if name == SERVER_NAME and end <= len(message):
            return _decode_name(message[start + _NAME_OFFSET : end])
    return ""


def read_http_host(data: bytes) -> str:
    """Return the Host of the request that `data` starts with, without its port, or ""."""
    for name, start, end in iterate_http_fields(data):
        if name == HTTP_HOST and data[end - 1 : end] == b"\n":
            host = data[start:end].partition(b":")[2].strip()
            return _decode_name(re.sub(rb":\d*$", b"", host).strip(b"[]"))
    return ""


def join_handshake_records(data: bytes, start: int) -> bytes:
    """Return the contents of the consecutive TLS handshake records at `start`."""
    fragments = []
    while data[start : start + 2] == b"\x16\x03":
        size, start = int.from_bytes(data[start + 3 : start + 5]), start + RECORD_HEADER_BYTES
        fragments.append(data[start : start + size])
        start += size
    return b"".join(fragments)


def _decode_name(name: bytes) -> str:
    return name.decode().lower().removesuffix(".") if _HOST_NAME.fullmatch(name) else ""
