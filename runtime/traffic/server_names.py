"""Reads the server name of each TLS, QUIC and HTTP connection in captures."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tcc.runtime.errors import TccError
from tcc.runtime.traffic import handshake, quic
from tcc.runtime.traffic.extraction import EVENT
from tcc.runtime.traffic.frames import Records
from tcc.runtime.traffic.headers import UDP
from tcc.runtime.traffic.options import SessionOptions
from tcc.runtime.traffic.read import stream_capture

SEARCHED_BYTES = 8192  # of each session: several times a post-quantum ClientHello


def read_server_names(paths: Iterable[Path], *, decapsulate: bool) -> tuple[Records, list[str]]:
    """Return the sessions that have a ClientHello or an HTTP request, and the name in each.

    The captures are read with their own options, so a model's length and masks have no effect.
    """
    options = SessionOptions(length=SEARCHED_BYTES, decapsulate=decapsulate)
    chunks, names = [np.zeros(0, EVENT)], list[str]()
    for path in paths:
        if not path.is_file():
            raise TccError(f"`server_name` rules read a capture twice, so {path} must be a file")
        for part in stream_capture(path, options):
            sizes = part.events["payload_bytes"].tolist()
            is_datagram = (part.events["protocol"] == UDP).tolist()
            part_names = [
                find_server_name(sample[:size].tobytes(), is_datagram=is_udp)
                for sample, size, is_udp in zip(part.samples, sizes, is_datagram, strict=True)
            ]
            chunks.append(part.events[np.array([name is not None for name in part_names], bool)])
            names += (name for name in part_names if name is not None)
    return np.concatenate(chunks), names


def find_server_name(payload: bytes, *, is_datagram: bool) -> str | None:
    """Return the lower-case name, "" for a handshake without one, or None for no handshake."""
    if is_datagram:
        is_quic = quic.INITIAL_PACKET.match(payload)
        return handshake.read_hello_name(quic.read_client_hello(payload)) if is_quic else None
    if handshake.HTTP_REQUEST.match(payload) and (host := handshake.read_http_host(payload)):
        return host
    if match := handshake.CLIENT_HELLO.search(payload):  # STARTTLS and proxies precede it
        return handshake.read_hello_name(handshake.join_handshake_records(payload, match.start()))
    return "" if handshake.HTTP_REQUEST.match(payload) else None
