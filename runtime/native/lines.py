"""Formats a batch of records as JSON lines, in the shared library.

Python describes the line as a list of segments, each a literal followed by a column's value.
"""

import ctypes
import json
from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache
from json.encoder import encode_basestring
from typing import Any, TypeAlias

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.native.library import Library
from tcc.runtime.traffic.extraction import EVENT, PROTOCOL_NAMES
from tcc.runtime.traffic.fields import (
    SIDES,
    AddressField,
    CategoricalField,
    CommunityIdField,
    ConstantField,
    Field,
)
from tcc.runtime.traffic.frames import Records

BLOCK_ROWS = 32  # the lines that the library formats together
COPY_BYTES = 32  # the library copies in blocks of this size, so every buffer has as much padding
COMMUNITY_ID_BYTES = 32  # with its quotes
MAX_VALUE_BYTES = 48  # of any value but a text; the longest is an IPv6 address with a port

_NATIVE_INTEGERS = frozenset(map(np.dtype, (np.bool_, np.uint8, np.uint16, np.int32, np.int64)))


class ColumnKind(IntEnum):
    NONE, INTEGER, FLOAT, TEXT, ADDRESS, ENDPOINT, TIMESTAMP, COMMUNITY_ID = range(8)


@frozen(eq=False)
class FlowNameField:
    """Each event's protocol and endpoints, as in `tcp 192.0.2.1:40000 > [2001:db8::1]:80`."""

    events: Records


@frozen(eq=False)
class TimestampField:
    """Times in UTC, as in `2017-04-07T21:24:37.251547+0000`."""

    times_ns: NDArray[np.int64]


@frozen(eq=False)
class OptionalField:
    """A field that has no key in the lines where `is_present` is false. It cannot come first."""

    field: "JsonField"
    is_present: NDArray[np.bool_]


JsonObject: TypeAlias = Mapping[str, "JsonField"]
JsonField: TypeAlias = Field | FlowNameField | TimestampField | OptionalField | JsonObject


@frozen(eq=False)
class Lines:
    """Holds a batch's lines in its formatter's buffer, which the next batch overwrites."""

    data: memoryview  # UTF-8, with a newline after each line
    ends: NDArray[np.int64]  # each line's end offset

    def __len__(self) -> int:
        return len(self.ends)

    def select_rows(self, rows: NDArray[Any]) -> list[bytes]:
        """Return a copy of each line at `rows`, which are indices or a mask."""
        starts = np.concatenate([[0], self.ends[:-1]])
        bounds = zip(starts[rows].tolist(), self.ends[rows].tolist(), strict=True)
        return [self.data[start:end].tobytes() for start, end in bounds]


class LineFormatter:
    """Formats batches into one reused buffer. It is not thread-safe."""

    def __init__(self, library: Library) -> None:
        self._instance = instance = library.load_instance()
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        instance.tcc_format_lines.argtypes = (pointer, size) * 3 + (pointer, pointer)
        instance.tcc_format_community_ids.argtypes = pointer, size, ctypes.c_uint16, pointer
        instance.tcc_format_community_ids.restype = None
        self._buffer = np.empty(0, np.uint8)

    def format_lines(self, fields: JsonObject, row_count: int) -> Lines:
        """Return a JSON object for each of the `row_count` rows of `fields`."""
        layout = _LineLayout(self._instance, row_count)
        layout.add_field(fields)
        segments, literals = layout.serialize_segments()
        line_bytes = layout.max_value_bytes + len(literals) + COPY_BYTES
        scratch = np.empty((BLOCK_ROWS + 1, line_bytes), np.uint8)
        capacity = layout.value_capacity + row_count * len(literals)
        if len(self._buffer) < capacity:  # only the pages that lines reach become resident
            self._buffer = np.empty(2 * capacity, np.uint8)
        ends = np.empty(row_count, np.int64)
        inputs = segments.ctypes.data, len(segments), literals + bytes(COPY_BYTES), row_count
        outputs = scratch.ctypes.data, line_bytes, self._buffer.ctypes.data, ends.ctypes.data
        if not self._instance.tcc_format_lines(*inputs, *outputs):
            raise IndexError("a categorical field has an index outside its names")
        return Lines(self._buffer.data[: ends[-1] if row_count else 0], ends)


class _LineLayout:
    """Flattens fields into the `segment` records of lines.c, and keeps their arrays alive."""

    def __init__(self, instance: ctypes.CDLL, row_count: int) -> None:
        self.value_capacity = self.max_value_bytes = 0  # bounds for all lines, and for one
        self._instance, self._row_count = instance, row_count
        self._segments: list[int] = []
        self._literals: list[bytes] = []
        self._arrays: list[NDArray[Any]] = []
        self._pending_literal, self._mask_address = "", 0

    def add_field(self, field: JsonField) -> None:
        match field:
            case np.ndarray():
                self._add_array(field)
            case ConstantField():
                self._pending_literal += _encode_constant(field.value)
            case CategoricalField():
                self._add_categories(_encode_names(field.names), field.indices)
            case AddressField():
                self._pending_literal += '"'
                self._add_column(ColumnKind.ADDRESS, field.events, SIDES.index(field.side))
                self._pending_literal += '"'
            case FlowNameField():
                self._pending_literal += '"'
                self._add_categories(_PROTOCOL_PREFIXES, field.events["protocol"])
                for side, suffix in enumerate((" > ", '"')):
                    self._add_column(ColumnKind.ENDPOINT, field.events, side)
                    self._pending_literal += suffix
            case TimestampField():
                self._add_column(ColumnKind.TIMESTAMP, _convert_integers(field.times_ns))
            case CommunityIdField():
                cells = np.empty((self._row_count, COMMUNITY_ID_BYTES), np.uint8)
                events = np.ascontiguousarray(field.events, EVENT)
                arguments = self._retain_column(events), len(cells), field.seed
                self._instance.tcc_format_community_ids(*arguments, cells.ctypes.data)
                self._add_column(ColumnKind.COMMUNITY_ID, cells)
            case OptionalField():
                raise ValueError("an optional field must follow another member of an object")
            case _:
                self._add_object(field)

    def serialize_segments(self) -> tuple[NDArray[np.int64], bytes]:
        """End the line, and return its segments and their concatenated literals."""
        self._pending_literal += "\n"
        self._add_segment(ColumnKind.NONE)
        segments = np.array(self._segments, np.int64).reshape(len(self._literals), -1)
        return segments, b"".join(self._literals)

    def _add_object(self, members: JsonObject) -> None:
        separator = "{"
        for name, member in members.items():
            if isinstance(member, OptionalField) and separator == "," and not self._mask_address:
                self._add_optional_member(name, member)
            else:
                self._pending_literal += f"{separator}{encode_basestring(name)}:"
                self.add_field(member)
            separator = ","
        self._pending_literal += "}"

    def _add_optional_member(self, name: str, member: OptionalField) -> None:
        if not (present_count := np.count_nonzero(member.is_present)):
            return
        if is_masked := present_count < self._row_count:
            self._add_segment(ColumnKind.NONE)
            self._mask_address = self._retain_column(np.ascontiguousarray(member.is_present, bool))
        self._pending_literal += f",{encode_basestring(name)}:"
        self.add_field(member.field)
        if is_masked:
            self._add_segment(ColumnKind.NONE)
            self._mask_address = 0

    def _add_array(self, values: NDArray[Any]) -> None:
        match values.dtype.kind:
            case "b":
                self._add_categories(_BOOLEANS, values)
            case "i" | "u":
                self._add_column(ColumnKind.INTEGER, _convert_integers(values))
            case "f":
                self._add_column(ColumnKind.FLOAT, np.asarray(values, np.float64))
            case _:
                texts = values.tolist()
                table = _TextTable(["null" if x is None else encode_basestring(x) for x in texts])
                self._add_texts(table, np.arange(len(texts)), len(table.data))

    def _add_categories(self, table: "_TextTable", indices: NDArray[Any]) -> None:
        self._add_texts(table, indices, self._row_count * table.max_text_bytes)

    def _add_texts(self, table: "_TextTable", indices: NDArray[Any], max_bytes: int) -> None:
        self._arrays += table.data, table.offsets
        self.value_capacity += max_bytes
        self.max_value_bytes += table.max_text_bytes
        indices, text_count = _convert_integers(indices), len(table.offsets) - 1
        self._add_segment(ColumnKind.TEXT, indices, text_count, table.addresses)

    def _add_column(self, kind: ColumnKind, values: NDArray[Any], side: int = 0) -> None:
        self.value_capacity += self._row_count * MAX_VALUE_BYTES
        self.max_value_bytes += MAX_VALUE_BYTES
        self._add_segment(kind, values, side)

    def _add_segment(
        self,
        kind: ColumnKind,
        values: NDArray[Any] | None = None,
        parameter: int = 0,
        table_addresses: tuple[int, int] = (0, 0),
    ) -> None:
        literal, self._pending_literal = _encode_text(self._pending_literal), ""
        if values is not None:
            column = self._retain_column(values), values.strides[0], values.itemsize
        elif literal:
            column = 0, 0, 0
        else:
            return
        self._literals.append(literal)
        self._segments += (
            len(literal),
            kind,
            self._mask_address,
            *column,
            parameter,
            *table_addresses,
        )

    def _retain_column(self, values: NDArray[Any]) -> int:
        """Keep `values` alive, and return their address."""
        if len(values) != self._row_count:
            raise ValueError(f"a field must have {self._row_count} rows, got {len(values)}")
        self._arrays.append(values)
        return values.ctypes.data


class _TextTable:
    """Holds JSON texts, concatenated, with the offset of each and of their end."""

    def __init__(self, texts: list[str]) -> None:
        encoded_texts = list(map(_encode_text, texts))
        sizes = np.fromiter(map(len, [b"", *encoded_texts]), np.int64)
        self.data = np.frombuffer(b"".join([*encoded_texts, bytes(COPY_BYTES)]), np.uint8)
        self.offsets, self.max_text_bytes = sizes.cumsum(), int(sizes.max())
        self.addresses = self.data.ctypes.data, self.offsets.ctypes.data


@lru_cache(maxsize=32)
def _encode_names(names: tuple[str, ...]) -> _TextTable:
    return _TextTable(list(map(encode_basestring, names)))


def _convert_integers(values: NDArray[Any]) -> NDArray[Any]:
    return values if values.dtype in _NATIVE_INTEGERS else values.astype(np.int64)


def _encode_constant(value: str | float | None) -> str:
    return encode_basestring(value) if isinstance(value, str) else json.dumps(value)


def _encode_text(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


_BOOLEANS = _TextTable(["false", "true"])
_PROTOCOL_PREFIXES = _TextTable([f"{name} ".lstrip() for name in PROTOCOL_NAMES])
