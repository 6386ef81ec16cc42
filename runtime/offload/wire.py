"""The messages between devices and workers. docs/offloading.md gives their layout."""

import struct
from enum import IntEnum
from hashlib import sha256
from math import prod
from typing import Any
from zlib import crc32

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.artifact.manifest import BoundaryTensor, Manifest
from tcc.runtime.inference.exit_rule import UNREACHABLE_THRESHOLD, Integers
from tcc.runtime.inference.verdicts import Verdicts

MAGIC, VERSION = b"TCCO", 1
MAX_EVENTS = 1 << 14
MAX_TENSOR_BYTES = 8 << 20  # half of RabbitMQ 4's default message size limit

_HEADER = struct.Struct("<4sBBBx8sQI")  # magic, version, kind, tier, build, ticket, events
_CHECKSUM = struct.Struct("<I")
_ROW, _THRESHOLD = np.dtype("<u2"), np.dtype("<i4")
_VERDICT = np.dtype(
    [("row", _ROW), ("class", "<u2"), ("confidence", "<f4"), ("exit", "u1"), ("rejected", "u1")]
)


class InvalidMessageError(Exception):
    """Raised for an invalid message. The error text never quotes the message's content."""


class _MessageType(IntEnum):
    REQUEST = 1
    REPLY = 2


@frozen(eq=False)
class Request:
    ticket: int  # the device's number for the batch
    tier: int  # the index of the tier that must run it
    thresholds: Integers  # the whole cascade's, as the device applied them to these events
    rows: NDArray[np.integer]  # each event's index in the device's batch
    tensor: NDArray[Any]


@frozen(eq=False)
class Reply:
    """The verdicts for a request. A reply with no events and ticket 0 is a heartbeat."""

    ticket: int
    tier: int  # the worker's last tier; omitted events were forwarded to the next
    rows: NDArray[np.integer]
    verdicts: Verdicts


def create_heartbeat(tier: int) -> Reply:
    return Reply(0, tier, np.zeros(0, _ROW), Verdicts.allocate_rows(0))


def compute_max_events(manifest: Manifest) -> int:
    """Return the maximum number of events in a request to any tier."""
    event_sizes = (tier.sends.size_bytes for tier in manifest.tiers if tier.sends)
    return min(MAX_EVENTS, max(1, MAX_TENSOR_BYTES // max(event_sizes, default=1)))


class MessageCodec:
    """Encodes and decodes one build's messages, and rejects those of other builds."""

    def __init__(self, manifest: Manifest) -> None:
        self._build_hash = sha256(manifest.build_id.encode()).digest()[:8]
        self._max_events = compute_max_events(manifest)
        self._threshold_shape = len(manifest.exits), len(manifest.classes)
        self._tier_inputs: dict[int, BoundaryTensor] = {
            index + 1: tier.sends for index, tier in enumerate(manifest.tiers) if tier.sends
        }
        exit_counts = [len(tier.exits) for tier in manifest.tiers]
        self._tier_by_exit = np.repeat(np.arange(len(exit_counts), dtype=np.int32), exit_counts)

    def encode_request(self, request: Request) -> bytes:
        thresholds, rows = request.thresholds.astype(_THRESHOLD), request.rows.astype(_ROW)
        tensor = np.ascontiguousarray(request.tensor, self._get_tensor_dtype(request.tier))
        return self._pack_message(_MessageType.REQUEST, request, thresholds, rows, tensor)

    def decode_request(self, body: bytes) -> Request:
        ticket, tier, count, payload = self._unpack_message(_MessageType.REQUEST, body)
        if not count:
            raise InvalidMessageError("its event count is 0, and a request needs at least 1")
        tensor_layout = self._get_tensor_dtype(tier), (count, self._tier_inputs[tier].values)
        layouts = (_THRESHOLD, self._threshold_shape), (_ROW, (count,)), tensor_layout
        thresholds, rows, tensor = _unpack_arrays(payload, *layouts)
        if len(values := thresholds[(thresholds < 0) | (thresholds > UNREACHABLE_THRESHOLD)]):
            raise InvalidMessageError(f"threshold {values[0]} not in [0, {UNREACHABLE_THRESHOLD}]")
        return Request(ticket, tier, thresholds, rows, tensor)

    def encode_reply(self, reply: Reply) -> bytes:
        verdicts, table = reply.verdicts, np.empty(len(reply.rows), _VERDICT)
        table["row"], table["class"], table["exit"] = reply.rows, verdicts.predicted, verdicts.exit
        table["confidence"], table["rejected"] = verdicts.confidence, verdicts.rejected
        return self._pack_message(_MessageType.REPLY, reply, table)

    def decode_reply(self, body: bytes) -> Reply:
        ticket, tier, count, payload = self._unpack_message(_MessageType.REPLY, body)
        [table] = _unpack_arrays(payload, (_VERDICT, (count,)))
        rows, predicted, exits = (table[name].astype(np.int32) for name in ("row", "class", "exit"))
        checks = zip(("exit", "class"), (exits, predicted), self._threshold_shape, strict=True)
        for name, indices, limit in checks:
            if (index := indices.max(initial=0)) >= limit:
                raise InvalidMessageError(f"{name} index must be below {limit}, got {index}")
        if len(offsets := np.flatnonzero(rows[1:] <= rows[:-1])):
            pair = f"{rows[offsets[0] + 1]} follows {rows[offsets[0]]}"
            raise InvalidMessageError(f"its row indices are repeated or not ascending: {pair}")
        confidence, rejected = table["confidence"].astype(np.float32), table["rejected"] != 0
        verdicts = Verdicts(predicted, confidence, exits, self._tier_by_exit[exits], rejected)
        return Reply(ticket, tier, rows, verdicts)

    def _get_tensor_dtype(self, tier: int) -> np.dtype[Any]:
        return np.dtype(self._tier_inputs[tier].dtype).newbyteorder("<")

    def _pack_message(
        self, message_type: _MessageType, message: Request | Reply, *arrays: NDArray[Any]
    ) -> bytes:
        fields = message_type, message.tier, self._build_hash, message.ticket, len(message.rows)
        body = b"".join([_HEADER.pack(MAGIC, VERSION, *fields), *map(np.ndarray.tobytes, arrays)])
        return body + _CHECKSUM.pack(crc32(body))

    def _unpack_message(
        self, expected_type: _MessageType, body: bytes
    ) -> tuple[int, int, int, memoryview]:
        if len(body) < _HEADER.size + _CHECKSUM.size or not body.startswith(MAGIC):
            expected = f"at least {_HEADER.size + _CHECKSUM.size} bytes starting with {MAGIC!r}"
            actual = f"{len(body):,} bytes starting with {body[: len(MAGIC)]!r}"
            raise InvalidMessageError(f"it is not a tcc message: expected {expected}, got {actual}")
        _, version, actual_type, tier, build_hash, ticket, count = _HEADER.unpack_from(body)
        if version != VERSION:
            raise InvalidMessageError(f"it has format version {version}, expected {VERSION}")
        content = memoryview(body)[: -_CHECKSUM.size]
        if _CHECKSUM.pack(crc32(content)) != body[-_CHECKSUM.size :]:
            raise InvalidMessageError("its CRC-32 does not match")
        if build_hash != self._build_hash:
            hashes = f"build hash {build_hash.hex()}, expected {self._build_hash.hex()}"
            raise InvalidMessageError(f"the message is for another build: {hashes}")
        if actual_type != expected_type:
            raise InvalidMessageError(f"its type is {actual_type}, expected {expected_type:d}")
        if tier not in self._tier_inputs:
            raise InvalidMessageError(f"remote tier must be in {[*self._tier_inputs]}, got {tier}")
        if count > self._max_events:
            raise InvalidMessageError(f"it has {count:,} events; the limit is {self._max_events:,}")
        return ticket, tier, count, content[_HEADER.size :]


def _unpack_arrays(
    data: memoryview, *layout: tuple[np.dtype[Any], tuple[int, ...]]
) -> list[NDArray[Any]]:
    """Return views of `data`, whose size must match `layout` exactly."""
    sizes = [dtype.itemsize * prod(shape) for dtype, shape in layout]
    if len(data) != sum(sizes):
        raise InvalidMessageError(f"its payload has {len(data):,} bytes, expected {sum(sizes):,}")
    arrays = []
    for (dtype, shape), size in zip(layout, sizes, strict=True):
        arrays.append(np.frombuffer(data[:size], dtype).reshape(shape))
        data = data[size:]
    return arrays
