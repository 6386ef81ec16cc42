"""The byte layout of a packet sequence: size codes, then gap levels, then payload bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.traffic.options import SequenceOptions

MAX_PACKET_SIZE = 1460  # a full TCP segment on Ethernet; a larger payload is clipped to it
# Code 0 is "no packet". A server's codes start at a multiple of 256, so that no embedding bin of
# up to that width holds both directions.
SERVER_CODE_OFFSET = 1536
SIZE_CODE_COUNT = SERVER_CODE_OFFSET + MAX_PACKET_SIZE + 1

# A gap is rounded to milliseconds, the resolution of published tables, and stored as a float with
# a 4-bit mantissa: exact below 32 ms, then 16 levels per octave.
GAP_UNIT_NS = 1_000_000
GAP_LEVELS_PER_OCTAVE = 16
GAP_LEVEL_COUNT = 256
_LEVELS = np.arange(GAP_LEVEL_COUNT)
_EXPONENTS = np.maximum(_LEVELS // GAP_LEVELS_PER_OCTAVE - 1, 0)
_LEVEL_START_MS = _LEVELS - GAP_LEVELS_PER_OCTAVE * _EXPONENTS << _EXPONENTS
MAX_GAP_MS = int(_LEVEL_START_MS[-1])  # about 508 s; a longer gap is clipped to it


def encode_sizes(signed_sizes: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the little-endian codes of (events, packets) sizes, negative from the server."""
    sizes = np.clip(signed_sizes, -MAX_PACKET_SIZE, MAX_PACKET_SIZE)
    codes = np.where(sizes < 0, SERVER_CODE_OFFSET - sizes, sizes)
    return np.ascontiguousarray(codes, "<u2").view(np.uint8)


def decode_sizes(code_bytes: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Return the signed sizes that `encode_sizes` encoded as `code_bytes`."""
    codes = np.ascontiguousarray(code_bytes).view("<u2").astype(np.int32)
    return np.where(codes > SERVER_CODE_OFFSET, SERVER_CODE_OFFSET - codes, codes)


def encode_gaps(gaps_s: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the level of each gap in seconds. Negative and NaN gaps count as 0."""
    gaps_s = np.clip(np.nan_to_num(np.asarray(gaps_s, np.float64)), 0, MAX_GAP_MS / 1e3)
    gaps_us = np.rint(gaps_s * 1e6).astype(np.int64)  # removes float32's rounding error
    return encode_gaps_ms((gaps_us + 500) // 1000)


def encode_gaps_ms(gaps_ms: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the level of each non-negative gap in whole milliseconds."""
    return (np.searchsorted(_LEVEL_START_MS, gaps_ms, side="right") - 1).astype(np.uint8)


def decode_gaps(levels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the shortest whole number of milliseconds that has each level, in seconds."""
    return np.asarray(_LEVEL_START_MS[levels] / 1e3, np.float32)


def decode_lists(
    rows: NDArray[np.uint8], options: SequenceOptions
) -> tuple[dict[str, NDArray[Any]], NDArray[np.intp]]:
    """Return the zero-padded `sizes`, `directions` and any `gaps`, and each row's packet count."""
    size_codes, gap_levels, _ = split_rows(rows, options)
    sizes = decode_sizes(size_codes)
    arrays: dict[str, NDArray[Any]] = {
        "sizes": np.abs(sizes),
        "directions": np.sign(sizes).astype(np.int8),
    }
    arrays |= {"gaps": decode_gaps(gap_levels)} if options.gaps else {}
    return arrays, np.count_nonzero(sizes, axis=1)


def split_rows(
    rows: NDArray[np.uint8], options: SequenceOptions
) -> tuple[NDArray[np.uint8], NDArray[np.uint8], NDArray[np.uint8]]:
    """Return views of the size codes, gap levels and payload bytes. An absent part has width 0."""
    gaps_start, bytes_start = options.gaps_start, options.bytes_start
    return rows[:, :gaps_start], rows[:, gaps_start:bytes_start], rows[:, bytes_start:]
