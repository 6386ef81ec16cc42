"""Encodes and decodes the serial frames and cascade outputs of the firmware's `board/link.c`."""

from binascii import crc_hqx
from collections.abc import Sequence
from enum import IntEnum
from itertools import compress
from typing import NamedTuple

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.inference.exit_rule import MAX_SCORE, Integers

VERSION = 1
BAUD_RATE = 115_200
END, _ESCAPE = b"\xc0", b"\xdb"
_ESCAPED_END, _ESCAPED_ESCAPE = b"\xdb\xdc", b"\xdb\xdd"


class FrameKind(IntEnum):
    HELLO = 1
    CLASSIFY = 2
    ADDON = 16  # the first kind that the extractor or the preprocessing handles
    REPLY = 128
    DONE = 129


class RequestStatus(IntEnum):
    OK = 0
    UNKNOWN = 1
    BAD_SIZE = 2


@frozen
class SerialFrame:
    kind: int
    sequence: int
    body: bytes = b""


def encode_frame(frame: SerialFrame) -> bytes:
    """Return `frame` and its CRC, SLIP-encoded. A leading END byte flushes any line noise."""
    data = bytes([frame.kind, frame.sequence]) + frame.body
    data += crc_hqx(data, 0xFFFF).to_bytes(2, "big")
    return END + data.replace(_ESCAPE, _ESCAPED_ESCAPE).replace(END, _ESCAPED_END) + END


def decode_frame(escaped_frame: bytes) -> SerialFrame | None:
    """Decode the bytes between two END markers. Return None if they are not a valid frame."""
    data = escaped_frame.replace(_ESCAPED_END, END).replace(_ESCAPED_ESCAPE, _ESCAPE)
    if len(data) < 4 or crc_hqx(data, 0xFFFF):
        return None
    return SerialFrame(data[0], data[1], data[2:-2])


FIXED_POINT_ONE = 1 << 15  # exp(0) in an exit's table of exponentials
UNDECIDED = -1  # the exit index when no exit is confident


class CascadeOutputs(NamedTuple):
    logits: NDArray[np.int8]
    exit_indices: Integers  # the exit that produced each row of logits
    is_undecided: NDArray[np.bool_]
    activations: NDArray[np.int8]  # of the undecided events only


def parse_outputs(
    outputs: Sequence[NDArray[np.int8]], class_count: int, exit_count: int
) -> CascadeOutputs:
    headers = np.array([output[: class_count + 1] for output in outputs], np.int8)
    is_undecided = headers[:, -1] == UNDECIDED
    undecided_outputs = compress(outputs, is_undecided)
    activations = np.array([output[class_count + 1 :] for output in undecided_outputs], np.int8)
    exit_indices = np.where(is_undecided, max(exit_count - 1, 0), headers[:, -1]).astype(np.int32)
    return CascadeOutputs(headers[:, :-1], exit_indices, is_undecided, activations)


def compute_confidences(
    logits: NDArray[np.int8], exponentials: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return each row's confidence, from 0 to `MAX_SCORE`."""
    offsets = logits.max(axis=1, keepdims=True).astype(np.int64) - logits
    return np.asarray(MAX_SCORE * FIXED_POINT_ONE // exponentials[offsets].sum(axis=1))
