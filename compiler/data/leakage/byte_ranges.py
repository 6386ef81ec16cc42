"""Find byte ranges of sessions that leak the label.

A range is a leak only if it has the form of a time, an address or a counter in most sessions, and
also predicts the label. A protocol's first bytes predict the label, but have no such form.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any, Literal

import numpy as np
from attrs import frozen
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tcc.compiler.data.audit import Leak, LeakKind
from tcc.compiler.data.leakage.value_patterns import (
    MIN_ROWS,
    compute_neighbour_recall,
    describe_times,
    find_unix_times,
    is_binary_timestamp,
    is_collision_free,
    is_monotonic,
    is_private_address,
    is_text,
    is_unix_time,
    sample_indices,
)

Bytes = NDArray[np.uint8]
ByteOrder = Literal["<", ">"]
Labels = NDArray[np.integer]

_SAMPLE_ROWS = 2000
_MIN_FRACTION = 0.7  # of the sessions
_PROTOCOL_HEADER_BYTES = 8  # which identify the protocol, perhaps by a small number
_BYTE_ORDERS: tuple[ByteOrder, ...] = ("<", ">")
_MAX_HEADER_BYTES = 160
_PAYLOAD_START = re.compile(
    rb"[\x16\x17]\x03[\0-\x03]|GET /|POST /|HTTP/1\.[01] \d|SSH-[12]\.|\x13BitTorrent"
)
_TEXT_TIMESTAMP = re.compile(
    rb"20\d\d-\d\d-\d\d[T ]\d\d:\d\d(:\d\d)?|\d\d [A-Z][a-z]{2} 20\d\d \d\d:\d\d:\d\d"
    rb"|(?<!\d)1[2-9]\d{8}(?=(\d{3}){0,3}(\D|$))"
)
_MAC_BYTES = 6
_OUI_BYTES = 3
_MIN_PATTERN_FRACTION = 0.1  # of the sessions, if the bytes around an address identify it
_PREVIEW_ROWS = 128  # enough to rule out nearly every pattern and offset
_OCTET = rb"(?:25[0-5]|2[0-4]\d|1?\d?\d)"
# Group 1 is the address.
_ADDRESS_PATTERNS = {
    "DHCP clients' MAC addresses": rb"[\x01\x02]\x01\x06[\0-\x10].{24}(.{6})\0{10}",
    "MAC addresses in DHCPv6 identifiers": (
        rb"\0\x01\0(?:\x0e\0\x01\0\x01.{4}|\x0a\0\x03\0\x01)(.{6})"
    ),
    "ARP senders' MAC addresses": rb"\0\x01\x08\0\x06\x04\0[\x01\x02](.{6})",
    "link-local IPv6 addresses": rb"(\xfe\x80\0{6}.{8})",
    "MAC addresses written as text": rb"([0-9A-Fa-f]{2}(?:[:-][0-9A-Fa-f]{2}){5})",
}
_TEXT_IP_ADDRESS = rb"(?<![\d.])(%s(?:\.%s){3})(?![\d.])" % (_OCTET, _OCTET)


@frozen(eq=False)
class ByteField:
    """A candidate leak: a byte range that looks like a time, an address, a counter or a label."""

    start: int
    size: int
    description: str
    rows: NDArray[np.intp] | slice = slice(None)  # the sessions that have the field
    kind: LeakKind = "address"
    order: ByteOrder = ">"


def find_byte_leaks(
    sessions: Bytes, labels: Labels, label_names: tuple[str, ...], endpoints: Bytes | None = None
) -> list[Leak]:
    """Return the leaking byte ranges. `endpoints` has each session's two IPv4 addresses."""
    if len(sessions) < MIN_ROWS:
        return []
    indices = sample_indices(len(sessions), _SAMPLE_ROWS)
    sample, labels = sessions[indices], labels[indices]
    endpoints = None if endpoints is None else endpoints[indices]
    preview = sample[sample_indices(len(sample), _PREVIEW_ROWS)]
    candidates = (
        *_find_timestamps(preview, sample, labels),
        *_find_text_timestamps(preview),
        *_find_header_fields(preview),
        *_find_private_addresses(preview),
        *_find_payload_addresses(sample, endpoints),
        *_find_counters(preview, sessions),
        *_find_label_bytes(sample, labels, label_names),
    )
    leaks, is_reported = {}, np.zeros(sessions.shape[1], bool)
    for candidate in candidates:
        span = slice(candidate.start, candidate.start + candidate.size)
        if span.stop > len(is_reported) or is_reported[span].any():
            continue
        field = sample[candidate.rows, span][:, :: 1 if candidate.order == ">" else -1]
        keys = np.ascontiguousarray(field).view(f"S{candidate.size}").ravel()
        if (recall := compute_neighbour_recall(keys, labels[candidate.rows])) is not None:
            is_reported[span] = True
            evidence = f"{candidate.description}, which alone give a mean recall of {recall:.0%}"
            name = f"bytes {span.start}-{span.stop - 1}"
            leaks[span.start] = Leak(name, candidate.kind, evidence)
    return [leaks[start] for start in sorted(leaks)]


def starts_with_headers(sessions: Bytes) -> bool:
    """Return whether `sessions` have packet headers before their payload."""
    sample = sessions[sample_indices(len(sessions), _SAMPLE_ROWS)]
    matches = (_PAYLOAD_START.search(row[:_MAX_HEADER_BYTES].tobytes()) for row in sample)
    offset_counts = np.bincount([match.start() for match in matches if match], minlength=2)
    is_shifted = offset_counts[1:].max() >= max(MIN_ROWS, offset_counts[0])
    return bool(is_shifted or _find_ip_headers(sample[:, :_MAX_HEADER_BYTES]))


def _decode_integers(rows: Bytes, size: int, order: ByteOrder) -> NDArray[Any]:
    """Return the unsigned integer of `size` bytes at each offset, with shape (rows, offsets)."""
    if rows.shape[1] < size:
        return np.zeros((len(rows), 0), np.uint8)
    windows = np.ascontiguousarray(sliding_window_view(rows, size, axis=1))
    return windows.view(f"{order}u{size}")[..., 0].astype(f"u{size}")


def _decode_field(rows: Bytes, start: int, size: int, order: ByteOrder) -> NDArray[Any]:
    return _decode_integers(rows[:, start : start + size], size, order)[:, 0]


def _find_timestamps(preview: Bytes, sample: Bytes, labels: Labels) -> Iterator[ByteField]:
    fields = []
    ip_offsets = [start for start, _ in _find_ip_headers(preview)]  # whose first bytes read as 2006
    for size, order in product((4, 8), _BYTE_ORDERS):
        integers = _decode_integers(preview, size, order)
        time_fractions = is_unix_time(integers).mean(axis=0)
        for start in np.flatnonzero(time_fractions >= _MIN_FRACTION - 0.1).tolist():
            if start in ip_offsets or not find_unix_times(integers[:, start], _MIN_FRACTION - 0.1):
                continue
            numbers = _decode_field(sample, start, size, order)
            if not (detection := find_unix_times(numbers, _MIN_FRACTION)):
                continue
            is_time, tick_rate = detection
            times = numbers[is_time]
            is_ascii = is_text(sample[is_time, start : start + size])
            if not is_ascii and is_binary_timestamp(times, int(tick_rate), labels[is_time]):
                # Among overlapping windows, prefer the finest, unless its last byte is noise.
                distinct_fraction = len(np.unique(times)) / len(times)
                rank = -distinct_fraction if distinct_fraction < 0.95 else np.ptp(times) / tick_rate
                description = describe_times(times / tick_rate)
                fields.append((rank, ByteField(start, size, description, kind="time", order=order)))
    yield from (candidate for _, candidate in sorted(fields, key=lambda pair: pair[0]))


def _find_text_timestamps(preview: Bytes) -> Iterator[ByteField]:
    spans = [match.span() for row in preview for match in _TEXT_TIMESTAMP.finditer(row.tobytes())]
    for start, stop in sorted(set(spans)):
        if spans.count((start, stop)) >= _MIN_FRACTION * len(preview):
            yield ByteField(start, stop - start, "times written as text", kind="time")


def _find_ip_headers(preview: Bytes) -> list[tuple[int, int]]:
    """Return the offset and version of each IP header that most sessions have."""
    padded_rows = np.pad(preview, ((0, 0), (0, 10)))
    is_protocol = np.isin(padded_rows, (1, 6, 17, 58))
    is_ipv4 = (preview == 0x45) & (padded_rows[:, 6:-4] & 0x9F == 0) & is_protocol[:, 9:-1]
    is_ipv6 = (preview == 0x60) & is_protocol[:, 6:-4]
    starts = np.flatnonzero((is_ipv4 | is_ipv6).mean(axis=0) >= _MIN_FRACTION).tolist()
    return [(start, 4 if is_ipv4[:, start].mean() >= 0.5 else 6) for start in starts]


def _find_header_fields(preview: Bytes) -> Iterator[ByteField]:
    for start, version in _find_ip_headers(preview):
        offset, size = (start + 12, 4) if version == 4 else (start + 8, 16)
        yield ByteField(offset, size, "an IP header's source addresses")
        yield ByteField(offset + size, size, "an IP header's destination addresses")
        yield ByteField(offset + 2 * size, 2, "source ports")
        yield ByteField(offset + 2 * size + 2, 2, "destination ports")
        if start >= 14 and np.isin(preview[:, start - 2], (0x08, 0x86)).mean() >= _MIN_FRACTION:
            yield ByteField(start - 14, 6, "an Ethernet header's destination addresses")
            yield ByteField(start - 8, 6, "an Ethernet header's source addresses")


def _find_private_addresses(preview: Bytes) -> Iterator[ByteField]:
    numbers = _decode_integers(preview, 4, ">")
    for start in np.flatnonzero(is_private_address(numbers).mean(axis=0) >= _MIN_FRACTION).tolist():
        # A 10 is also a line feed, and the first byte of most Protocol Buffers.
        networks = np.unique(numbers[:, start] >> 16)
        is_ten = np.mean(preview[:, start] == 10) > 0.5
        if not is_ten or (len(networks) <= 16 and not is_text(preview[:, start + 2 : start + 4])):
            yield ByteField(start, 4, "private IP addresses")


def _find_counters(preview: Bytes, sessions: Bytes) -> Iterator[ByteField]:
    ranked_fields = []
    for size, order in product((4, 2), _BYTE_ORDERS):
        numbers = _decode_integers(preview, size, order)
        sorted_numbers = np.sort(numbers, axis=0)
        is_distinct = (sorted_numbers[1:] != sorted_numbers[:-1]).mean(axis=0) >= 0.98
        span = (sorted_numbers[-1] - sorted_numbers[0]).astype(float)
        is_dense = span <= 20 * len(sessions)
        is_rising = (numbers[1:] > numbers[:-1]).mean(axis=0) >= 0.8
        for start in np.flatnonzero(is_distinct & (is_dense | is_rising)).tolist():
            column = _decode_field(sessions, start, size, order)
            if is_monotonic(column) or is_collision_free(column):
                field = ByteField(start, size, "unique session numbers", kind="index", order=order)
                ranked_fields.append((span[start], field))
    # A counter also appears in the windows that overlap it, but with larger steps.
    yield from (candidate for _, candidate in sorted(ranked_fields, key=lambda pair: pair[0]))


def _find_label_bytes(sample: Bytes, labels: Labels, names: tuple[str, ...]) -> Iterator[ByteField]:
    numbers = [int(name) if name.isdecimal() else index for index, name in enumerate(names)]
    is_copy = (sample == np.minimum(numbers, 256)[labels, None]).mean(axis=0) >= 0.99
    is_copy[:_PROTOCOL_HEADER_BYTES] = False
    for start in np.flatnonzero(is_copy).tolist():
        yield ByteField(start, 1, "the label's own numbers", kind="label")


def _find_payload_addresses(sessions: Bytes, endpoints: Bytes | None) -> Iterator[ByteField]:
    """Yield fields that hold MAC or IP addresses. An IP address must occur in most sessions."""
    for description, pattern in _ADDRESS_PATTERNS.items():
        yield from _match_pattern(sessions, pattern, description, _MIN_PATTERN_FRACTION)
    yield from _match_pattern(sessions, _TEXT_IP_ADDRESS, "IP addresses as text", _MIN_FRACTION)
    if endpoints is not None:
        yield from _find_endpoint_addresses(sessions, endpoints)
    yield from _find_raw_macs(sessions)


def _match_pattern(
    sessions: Bytes, pattern: bytes, description: str, min_fraction: float
) -> Iterator[ByteField]:
    expression = re.compile(pattern, re.DOTALL)
    preview = sessions[sample_indices(len(sessions), _PREVIEW_ROWS)]
    preview_sizes = _find_match_sizes(preview, expression).values()
    if 2 * max(map(len, preview_sizes), default=0) < min_fraction * len(preview):
        return
    for start, sizes in sorted(_find_match_sizes(sessions, expression).items()):
        if len(sizes) >= max(MIN_ROWS, min_fraction * len(sessions)):
            yield ByteField(start, max(sizes.values()), description, np.array(list(sizes)))


def _find_match_sizes(sessions: Bytes, expression: re.Pattern[bytes]) -> dict[int, dict[int, int]]:
    """Return the length of each match of group 1, keyed by start offset and then session index."""
    sizes_by_start = defaultdict[int, dict[int, int]](dict)
    for index, session in enumerate(sessions):
        for match in expression.finditer(session.tobytes()):
            sizes_by_start[match.start(1)][index] = len(match[1])
    return sizes_by_start


def _find_endpoint_addresses(sessions: Bytes, endpoints: Bytes) -> Iterator[ByteField]:
    """Yield the fields in which most sessions hold the IPv4 address of one of their `endpoints`."""
    offset_count = max(sessions.shape[1] - 3, 0)
    is_match = np.zeros((len(sessions), offset_count), bool)
    for addresses in endpoints.transpose(1, 0, 2):
        is_equal = [sessions[:, i : i + offset_count] == addresses[:, i, None] for i in range(4)]
        is_match |= np.all(is_equal, axis=0) & (addresses[:, :1] != 0)
    for start in np.flatnonzero(is_match.mean(axis=0) >= _MIN_FRACTION).tolist():
        rows = np.flatnonzero(is_match[:, start])
        yield ByteField(start, 4, "the sessions' own IP addresses", rows)


def _find_raw_macs(sessions: Bytes) -> Iterator[ByteField]:
    """Yield six-byte fields of an unknown protocol that have the form of devices' MAC addresses.

    A few random unicast values recur, and the bytes on either side do not depend on them, as
    they would within a longer constant such as a list of cipher suites.
    """
    padded_rows = np.pad(sessions, ((0, 0), (1, 1)))
    preview = padded_rows[sample_indices(len(padded_rows), _PREVIEW_ROWS)]
    is_varied = (preview != np.median(preview, axis=0)).mean(axis=0) >= 0.2
    is_serial = is_varied & ((preview != 0).mean(axis=0) >= 0.5)
    is_unicast = (preview & 1).mean(axis=0) <= 0.02
    for start in np.flatnonzero(is_unicast[1:-_MAC_BYTES]) + 1:
        stop = start + _MAC_BYTES
        if not is_serial[start + _OUI_BYTES : stop].all():
            continue
        field = np.ascontiguousarray(padded_rows[:, start:stop])
        _, first_rows, codes = np.unique(field.view("V6"), return_index=True, return_inverse=True)
        if 5 * len(first_rows) > len(field) or not _are_device_addresses(field[first_rows]):
            continue
        neighbours = (padded_rows[:, offset] for offset in (start - 1, stop) if is_varied[offset])
        if not any(_is_determined(neighbour, codes.ravel()) for neighbour in neighbours):
            yield ByteField(int(start) - 1, _MAC_BYTES, "MAC addresses")


def _are_device_addresses(values: Bytes) -> bool:
    """Return whether distinct six-byte `values` are vendor prefixes with random serial numbers."""
    prefixes, serials = values[:, :_OUI_BYTES], values[:, _OUI_BYTES:]
    is_random = all(len(np.unique(byte)) >= 0.7 * min(len(values), 100) for byte in serials.T)
    has_serials = is_random and (serials >= 0x20).mean() >= 0.6 and not is_text(serials)
    has_prefixes = ((prefixes != 0).sum(axis=1) >= 2).mean() >= 0.8
    return bool(len(values) >= 3 and has_prefixes and has_serials)


def _is_determined(values: Bytes, codes: NDArray[Any]) -> bool:
    """Return whether `codes` predict `values` in at least 90% of the rows."""
    counts = np.zeros((codes.max() + 1, 256), int)
    np.add.at(counts, (codes, values), 1)
    return bool(counts.max(axis=1).sum() >= 0.9 * len(values))
