"""Infer how a table's exporter measured packets, which no layout records."""

from collections import Counter

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tcc.runtime.inputs.packet_layouts import IP_VERSION_COLUMN, NFSTREAM, PROTOCOL_COLUMN, Layout
from tcc.runtime.inputs.packet_parsing import PacketLists
from tcc.runtime.traffic.headers import TCP

MAX_UNSPLIT_SIZE = 1472  # a full UDP datagram on Ethernet
_FULL_PACKET_SIZES = (1500, 1514)  # on Ethernet, with the IP header and with the link header
_MIN_PACKET_BYTES = 28  # IPv4 and UDP headers
_MIN_FULL_PACKETS, _MIN_FULL_FRACTION = 20, 0.02
_MIN_TCP_PACKETS = 4  # for a connection to have an empty one
_MIN_TCP_ROWS = 20  # for one of those to be a plain ACK, of 20 or 32 bytes
# An IPv4 ACK is smaller than this if its size starts at that header.
_ACK_SIZE_LIMITS = {"transport": 40, "IP": 54}
_EXTRA_IPV6_BYTES = 20
# For the longest list to count as the table's limit:
_MIN_LIMIT, _MIN_ROWS_AT_LIMIT, _MIN_FRACTION_AT_LIMIT = 5, 20, 0.1


def count_evidence(packets: PacketLists, frame: pl.DataFrame, layout: Layout) -> Counter[str]:
    """Count the packets and rows of each kind that the other functions infer from."""
    sizes = np.abs(packets.sizes)
    masks = {
        "empty": sizes == 0,
        "small": sizes < _MIN_PACKET_BYTES,
        "full": (sizes == _FULL_PACKET_SIZES[0]) | (sizes == _FULL_PACKET_SIZES[1]),
        "split": sizes > MAX_UNSPLIT_SIZE,
    }
    if layout.name == NFSTREAM.name:
        is_tcp = _match_rows(frame, PROTOCOL_COLUMN, TCP)
        masks["tcp"] = is_tcp & (packets.count_packets() >= _MIN_TCP_PACKETS)
        extra_bytes = _EXTRA_IPV6_BYTES * _match_rows(frame, IP_VERSION_COLUMN, 6)[packets.rows]
        masks["transport"] = is_tcp[packets.rows] & (sizes < _ACK_SIZE_LIMITS["transport"])
        masks["IP"] = is_tcp[packets.rows] & (sizes - extra_bytes < _ACK_SIZE_LIMITS["IP"])
    counts = {name: int(np.count_nonzero(mask)) for name, mask in masks.items()}
    return Counter({"packets": len(sizes), **counts})


def detect_headers(counts: Counter[str], layout: Layout) -> bool | None:
    """Return whether the sizes include headers, or None if the `counts` do not show it."""
    if layout.name == NFSTREAM.name and (counts["empty"] or counts["tcp"]):
        return not counts["empty"]  # it lists empty packets, whose size is 0 only as payload
    if counts["small"] and layout.name != NFSTREAM.name:
        return False
    min_count = max(_MIN_FULL_PACKETS, _MIN_FULL_FRACTION * counts["packets"])
    return True if counts["full"] >= min_count else None


def detect_first_header(counts: Counter[str]) -> str | None:
    """Return the outermost header in NFStream's sizes, or None if the `counts` do not show it."""
    if counts["empty"] or counts["tcp"] < _MIN_TCP_ROWS:
        return None
    return next((header for header in _ACK_SIZE_LIMITS if counts[header]), "link")


def is_header_inclusive(detected_headers: bool | None, layout_name: str) -> bool:
    """Return `detected_headers`, or if it is None, the default of the layout's exporter."""
    return layout_name == NFSTREAM.name if detected_headers is None else detected_headers


def infer_stored_count(lengths: NDArray[np.int64]) -> int | None:
    """Return the longest of `lengths` if so many lists have it that longer ones were truncated."""
    limit = int(lengths.max(initial=0))
    min_rows = max(_MIN_ROWS_AT_LIMIT, _MIN_FRACTION_AT_LIMIT * len(lengths))
    return limit if limit >= _MIN_LIMIT and (lengths == limit).sum() >= min_rows else None


def _match_rows(frame: pl.DataFrame, name: str, value: int) -> NDArray[np.bool_]:
    if name not in frame.columns:
        return np.zeros(frame.height, bool)
    return np.asarray(frame[name].cast(pl.Float64, strict=False).to_numpy() == value)
