"""Computes Community IDs, version 1. This is the reference for the agent's community_id.c."""

from binascii import b2a_base64
from hashlib import sha1

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.errors import TccError
from tcc.runtime.traffic.extraction import (
    DESTINATION_OPENER,
    ICMP,
    ICMPV6,
    NO_OPENER,
    SCTP,
    get_transport_ports,
)
from tcc.runtime.traffic.frames import Records
from tcc.runtime.traffic.headers import TCP, UDP

MAX_SEED = 0xFFFF
# A request's type and its reply's type replace the ports, so that both messages have one ID.
ICMP_TYPE_PAIRS = {
    ICMP: ((8, 0), (10, 9), (13, 14), (15, 16), (17, 18)),
    ICMPV6: ((128, 129), (130, 131), (133, 134), (135, 136), (139, 140), (144, 145)),
}
_ID_PREFIX, _BASE64_LENGTH = b"1:", 28


def check_seed(seed: int) -> None:
    if not 0 <= seed <= MAX_SEED:
        raise TccError(f"the Community ID seed must be in [0, {MAX_SEED}], got {seed}")


def has_community_id(events: Records) -> NDArray[np.bool_]:
    """Return a mask of the events that are one connection, and whose ports or type are known."""
    protocols = events["protocol"]
    needs_header = (protocols == ICMP) | (protocols == ICMPV6) | (protocols == SCTP)
    return np.asarray(np.where(needs_header, events["opener"] != NO_OPENER, protocols != 0))


def compute_community_ids(events: Records, seed: int = 0) -> NDArray[np.bytes_]:
    """Return each event's ID in ASCII. It is meaningful only where `has_community_id` is true."""
    addresses, ports = _order_endpoints(events)
    has_ports = np.isin(events["protocol"], (TCP, UDP, SCTP, *ICMP_TYPE_PAIRS))
    digests = np.zeros((len(events), 21), np.uint8)  # the last byte aligns each to base64's groups
    for is_ipv4, word_count in (True, 1), (False, 4):
        for port_count in 2, 0:
            rows = ((events["version"] == 4) == is_ipv4) & (has_ports == bool(port_count))
            layout = [("seed", ">u2"), ("addresses", ">u4", (2, word_count)), ("protocol", "<u2")]
            messages = np.empty(rows.sum(), [*layout, ("ports", ">u2", (port_count,))])
            messages["seed"], messages["protocol"] = seed, events["protocol"][rows]
            messages["addresses"] = addresses[rows, :, :word_count]
            messages["ports"] = ports[rows, :port_count]
            digests[rows, :-1] = _hash_messages(messages)
    encoded = np.frombuffer(b2a_base64(digests.tobytes(), newline=False), np.uint8)
    ids = np.empty((len(events), len(_ID_PREFIX) + _BASE64_LENGTH), np.uint8)
    ids[:, -_BASE64_LENGTH:] = encoded.reshape(-1, _BASE64_LENGTH)
    ids[:, :-_BASE64_LENGTH], ids[:, -1] = list(_ID_PREFIX), ord("=")
    return ids.view(f"S{ids.shape[1]}").ravel()


def _order_endpoints(events: Records) -> tuple[NDArray[np.uint32], NDArray[np.uint16]]:
    """Return the addresses (events, 2, 4) and the ports (events, 2), in the order of the hash."""
    addresses = np.stack([events["source"], events["destination"]], axis=1, dtype=">u4")
    ports = np.stack(get_transport_ports(events), axis=1)
    is_one_way = np.zeros(len(events), np.bool_)
    for protocol, pairs in ICMP_TYPE_PAIRS.items():
        rows = np.flatnonzero(events["protocol"] == protocol)
        counterparts = np.full(256, -1)
        counterparts[np.ravel(pairs)] = np.flip(pairs, axis=1).ravel()
        types, codes = events["opening_header"][rows, :2].T
        is_one_way[rows] = counterparts[types] < 0
        ports[rows, 0] = types
        ports[rows, 1] = np.where(is_one_way[rows], codes, counterparts[types])
        reversed_rows = rows[events["opener"][rows] == DESTINATION_OPENER]
        addresses[reversed_rows] = addresses[reversed_rows, ::-1]
    first, second = addresses.view("S16")[:, :, 0].T  # these compare in network byte order
    is_swapped = ~is_one_way & np.where(first == second, ports[:, 0] > ports[:, 1], first > second)
    addresses[is_swapped], ports[is_swapped] = addresses[is_swapped, ::-1], ports[is_swapped, ::-1]
    return addresses, ports


def _hash_messages(messages: Records) -> NDArray[np.uint8]:
    digests = [
        sha1(message).digest() for message in messages.view(f"V{messages.itemsize}").tolist()
    ]
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 20)
