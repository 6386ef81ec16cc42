"""The layout of parsed packet headers: protocol numbers, TCP flags, records and endpoints."""

import os

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.traffic.frames import Integers, Records

TCP, UDP = 6, 17
FIN, SYN, RST, PSH, ACK, URG = 1, 2, 4, 8, 16, 32

# An endpoint is five words: four of address, then version << 24 | protocol << 16 | port.
Endpoints = NDArray[np.uint32]
SERVICE = 4
ENDPOINT_WORDS, PAIR_WORDS = 5, 10  # kernels take a packet's two endpoints as one flat array
VERSION_BITS = 0xFF000000

# Random, so that no traffic can be crafted to collide.
_MULTIPLIERS = np.frombuffer(os.urandom(8 * ENDPOINT_WORDS), np.uint64)


def uses_tcp(endpoints: Endpoints) -> NDArray[np.bool_]:
    """Return a mask of the pairs in `endpoints` whose protocol is TCP."""
    return np.asarray(endpoints[:, 0, SERVICE] >> 16 & 0xFF == TCP)


def hash_endpoints(endpoints: Endpoints) -> NDArray[np.int64]:
    """Return a 64-bit hash of each endpoint. Lookups compare these hashes, not the endpoints."""
    hashes = endpoints.reshape(-1, ENDPOINT_WORDS).astype(np.uint64) @ _MULTIPLIERS
    # Sums of linear hashes would collide for endpoints with equal sums, as in a port sweep.
    hashes ^= hashes >> 29
    hashes *= _MULTIPLIERS[0] | 1
    return hashes.view(np.int64).reshape(-1, 2)


PACKET = np.dtype(
    [
        ("status", np.int32),
        # Offsets into the frames' data:
        ("origin", np.int32),  # where the frame would start without its encapsulation
        ("ip", np.int32),
        ("transport", np.int32),
        ("payload", np.int32),
        ("end", np.int32),  # of the captured bytes, without link padding
        ("payload_bytes", np.int64),  # on the wire, however few were captured
        ("identification", np.int32),  # IPv4's, with the fragment's flags and offset
        ("sequence", np.int32),  # TCP's, like the next two
        ("ack", np.int32),
        ("flags", np.int32),
        ("tunnel", np.int32),  # an id of the enclosing tunnels; 0 if there are none
    ]
)


@frozen(eq=False)
class Packets:
    records: Records
    endpoints: Endpoints  # (n, 2, 5): source and destination; zeros where there is no IP header
    hashes: Integers  # (n, 2): of each endpoint
