"""Parses the pcap and pcapng file formats into the offset, size and timestamp of each frame.

File headers and metadata blocks are parsed only here. The two loops over packet records are
kernels, which the shared library's containers.c implements too.
"""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from attrs import frozen

from tcc.runtime.traffic.frames import FRAME, SECOND_NS, Frames, Records
from tcc.runtime.traffic.jit import jitable, read_be32, read_le32, read_le_words, select_kernel

MAX_RECORD_BYTES, MIN_RECORD_BYTES = 16 << 20, 16
MAX_INTERFACES = 4096
MAX_SECONDS = 0xFFFFFFFF

# magic: (nanoseconds per tick, size of a record's header). The last is from patched Linux tcpdumps.
_PCAP_MAGICS = {0xA1B2C3D4: (1000, 16), 0xA1B23C4D: (1, 16), 0xA1B2CD34: (1000, 24)}
_PCAP_LAYOUTS = {
    struct.pack(order + "I", magic): (order == ">", *layout)
    for magic, layout in _PCAP_MAGICS.items()
    for order in "<>"
}
PCAP_MAGIC_WORDS = tuple(int.from_bytes(magic, "little") for magic in _PCAP_LAYOUTS)
_PCAP_HEADER_BYTES = 24

SECTION, INTERFACE, OLD_PACKET, SIMPLE_PACKET, PACKET = 0x0A0D0D0A, 1, 2, 3, 6  # block types
_BYTE_ORDERS = {b"\x1a\x2b\x3c\x4d": ">", b"\x4d\x3c\x2b\x1a": "<"}
_MAJOR_VERSION, _RESOLUTION_OPTION, _OFFSET_OPTION = 1, 9, 14

LINK_INFO = np.dtype([(name, np.int64) for name in ("type", "snap", "ticks_per_s", "offset_s")])
PARSER_STATE = np.dtype(
    [(name, np.int64) for name in ("offset", "count", "time_ns", "is_corrupt", "is_unsorted")]
    + [(name, np.int64) for name in ("is_big_endian", "tick_ns", "header_bytes")]
)

# Takes the data, one PARSER_STATE, each interface's LINK_INFO, and the FRAME records to append to.
# It stops at a file header, a metadata block, an incomplete record or corrupt data.
RecordKernel = Callable[[memoryview, Records, Records, Records], None]


@frozen
class RecordKernels:
    parse_pcap: RecordKernel
    parse_pcapng: RecordKernel


class CaptureParser:
    """Parses consecutive chunks of one capture, each starting with the last one's unparsed rest."""

    def __init__(self, is_pcapng: bool, kernels: RecordKernels | None) -> None:
        self._is_pcapng, self._kernels = is_pcapng, kernels
        self._states, self._interfaces = np.zeros(1, PARSER_STATE), np.empty(0, LINK_INFO)

    def parse_frames(
        self, data: memoryview, records: Records | None = None
    ) -> tuple[Frames, int, bool]:
        """Return the frames, the number of bytes consumed, and whether corrupt data follows.

        `records` is their storage, with an element for every `MIN_RECORD_BYTES` of `data`.
        """
        records = np.empty(len(data) // MIN_RECORD_BYTES, FRAME) if records is None else records
        state, kernel = self._states[0], self._select_kernel()
        state["offset"] = state["count"] = state["is_unsorted"] = 0
        parse_header = self._parse_metadata_block if self._is_pcapng else self._parse_file_header
        while True:
            if self._is_pcapng or len(self._interfaces):
                kernel(data, self._states, self._interfaces, records)
            try:
                size = parse_header(data[state["offset"] :])
            except (KeyError, ValueError, struct.error):
                size, state["is_corrupt"] = 0, True
            if size == 0:
                frames = Frames(data, records[: state["count"]], is_sorted=not state["is_unsorted"])
                return frames, int(state["offset"]), bool(state["is_corrupt"])
            state["offset"] += size

    def _select_kernel(self) -> RecordKernel:
        if self._kernels:
            return self._kernels.parse_pcapng if self._is_pcapng else self._kernels.parse_pcap
        return select_kernel(_parse_pcapng if self._is_pcapng else _parse_pcap, 0)

    def _parse_file_header(self, data: memoryview) -> int:
        """Parse a pcap header, which recurs in files joined with `cat`. Return its size, or 0."""
        layout, state = _PCAP_LAYOUTS.get(bytes(data[:4])), self._states[0]
        if layout is None or len(data) < _PCAP_HEADER_BYTES:
            return 0
        state["is_big_endian"], state["tick_ns"], state["header_bytes"] = layout
        self._interfaces = np.zeros(1, LINK_INFO)
        # The upper bits of this field describe the frame check sequence.
        self._interfaces["type"] = _read_word(data, 20, layout[0]) & 0xFFFF
        return _PCAP_HEADER_BYTES

    def _parse_metadata_block(self, data: memoryview) -> int:
        """Parse a section or interface block. Return its size, or 0 if it is incomplete."""
        state = self._states[0]
        block_type = _read_word(data, 0, state["is_big_endian"]) if len(data) >= 12 else None
        if block_type not in (SECTION, INTERFACE):
            return 0
        is_section, order = block_type == SECTION, ">" if state["is_big_endian"] else "<"
        order = _BYTE_ORDERS[bytes(data[8:12])] if is_section else order
        size: int = struct.unpack_from(order + "I", data, 4)[0]
        if not 12 <= size <= MAX_RECORD_BYTES or len(self._interfaces) > MAX_INTERFACES:
            raise ValueError
        if size > len(data):
            return 0
        if is_section:
            if struct.unpack_from(order + "H", data, 12)[0] != _MAJOR_VERSION:
                raise ValueError  # other versions have another block layout
            state["is_big_endian"], self._interfaces = order == ">", self._interfaces[:0]
        else:
            interface = _parse_interface(data[8 : size - 4], order)
            self._interfaces = np.append(self._interfaces, interface)
        return size


def create_capture_parser(
    magic: bytes, kernels: RecordKernels | None = None
) -> CaptureParser | None:
    """Return the parser for a file's first four bytes, `magic`, or None if it is not a capture."""
    is_pcapng = magic == SECTION.to_bytes(4)
    return CaptureParser(is_pcapng, kernels) if is_pcapng or magic in _PCAP_LAYOUTS else None


def _parse_interface(body: memoryview, order: str) -> Records:
    link, snap_bytes = struct.unpack_from(order + "H2xI", body)
    options, offset = {}, 8
    while offset + 4 <= len(body):
        code, size = struct.unpack_from(order + "HH", body, offset)
        if code == 0:
            break
        options[code] = bytes(body[offset + 4 : offset + 4 + size])
        offset += 4 + (size + 3 & ~3)
    (resolution,) = options.get(_RESOLUTION_OPTION, b"\6")
    (offset_s,) = struct.unpack(order + "q", options.get(_OFFSET_OPTION, bytes(8)))
    ticks_per_s = (2 if resolution & 0x80 else 10) ** (resolution & 0x7F)
    if ticks_per_s >= 1 << 63 or abs(offset_s) > MAX_SECONDS:
        raise ValueError
    return np.array([(link, snap_bytes or MAX_RECORD_BYTES, ticks_per_s, offset_s)], LINK_INFO)


@jitable
def _read_word(data: memoryview, offset: int, is_big_endian: bool) -> int:
    return read_be32(data, offset) if is_big_endian else read_le32(data, offset)


@jitable
def _read_words(data: memoryview, offset: int, is_big_endian: bool) -> tuple[int, int, int, int]:
    if not is_big_endian:
        return read_le_words(data, offset)
    word0, word1 = read_be32(data, offset), read_be32(data, offset + 4)
    return word0, word1, read_be32(data, offset + 8), read_be32(data, offset + 12)


def _parse_pcap(data: memoryview, states: Records, interfaces: Records, records: Records) -> None:
    state, size, link = states[0], len(data), interfaces[0].type
    offset, count, previous_ns = state.offset, state.count, state.time_ns
    is_big_endian, tick_ns, header_bytes = state.is_big_endian, state.tick_ns, state.header_bytes
    while offset + header_bytes <= size:
        seconds, ticks, captured_bytes, wire_bytes = _read_words(data, offset, is_big_endian)
        time_ns = seconds * SECOND_NS + ticks * tick_ns
        if seconds in PCAP_MAGIC_WORDS:
            break
        # A crash can leave trailing zeros, which would parse as a run of empty frames.
        if captured_bytes > MAX_RECORD_BYTES or time_ns | captured_bytes | wire_bytes == 0:
            state.is_corrupt = 1
            break
        if offset + header_bytes + captured_bytes > size:
            break
        if time_ns < previous_ns:
            state.is_unsorted = 1
        record, start = records[count], offset + header_bytes
        count, offset, previous_ns = count + 1, start + captured_bytes, time_ns
        record.start, record.end, record.time_ns, record.link = start, offset, time_ns, link
        record.wire_bytes = wire_bytes if wire_bytes > captured_bytes else captured_bytes
    state.offset, state.count, state.time_ns = offset, count, previous_ns


def _parse_pcapng(data: memoryview, states: Records, interfaces: Records, records: Records) -> None:
    state, is_corrupt = states[0], False
    offset, count, time_ns = state.offset, state.count, state.time_ns
    is_big_endian = state.is_big_endian
    while offset + 12 <= len(data):
        block_type = _read_word(data, offset, is_big_endian)
        size = _read_word(data, offset + 4, is_big_endian)
        if block_type in (SECTION, INTERFACE):
            break
        is_corrupt = size < 12 or size > MAX_RECORD_BYTES
        size = size + 3 & ~3  # some writers leave the padding out of the length
        if is_corrupt or offset + size > len(data):
            break
        if block_type == SIMPLE_PACKET:  # it has no timestamp, so it inherits the previous frame's
            if size < 16 or len(interfaces) == 0:
                is_corrupt = True
                break
            index, start, wire_bytes = 0, offset + 12, _read_word(data, offset + 8, is_big_endian)
            captured_bytes = min(min(wire_bytes, size - 16), interfaces[0].snap)
        elif block_type in (PACKET, OLD_PACKET):
            if size < 32:
                is_corrupt = True
                break
            index, high, low, captured_bytes = _read_words(data, offset + 8, is_big_endian)
            if block_type == OLD_PACKET:  # its interface index has 16 bits
                index = index >> 16 if is_big_endian else index & 0xFFFF
            if index >= len(interfaces) or captured_bytes > size - 32:
                is_corrupt = True
                break
            previous_ns = time_ns
            time_ns = _convert_ticks_to_ns((high & 0x7FFFFFFF) << 32 | low, interfaces[index])
            if time_ns < previous_ns:
                state.is_unsorted = 1
            start, wire_bytes = offset + 28, _read_word(data, offset + 24, is_big_endian)
        else:
            offset += size
            continue
        record, count, offset = records[count], count + 1, offset + size
        record.start, record.end = start, start + captured_bytes
        record.wire_bytes = wire_bytes if wire_bytes > captured_bytes else captured_bytes
        record.time_ns, record.link = time_ns, interfaces[index].type
    state.offset, state.count, state.time_ns = offset, count, time_ns
    state.is_corrupt = int(is_corrupt)


@jitable
def _convert_ticks_to_ns(ticks: int, interface: Any) -> int:
    ticks_per_s = interface.ticks_per_s
    seconds = max(min(ticks // ticks_per_s, MAX_SECONDS) + interface.offset_s, 0)
    return seconds * SECOND_NS + int(ticks % ticks_per_s * (SECOND_NS / ticks_per_s))
