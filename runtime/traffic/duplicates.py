"""Finds packets that were captured twice, as on a mirror port or on both sides of a router.

The firmware's duplicates.c implements the same rules.
"""

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.traffic.frames import Frames, Integers, Records
from tcc.runtime.traffic.headers import Packets, uses_tcp
from tcc.runtime.traffic.jit import compute_crc, select_kernel

# The IPv4 id distinguishes a resent packet from a copy. Without one, the window is shorter and more
# of the datagram is compared, since checksums may be absent. The TCP header is sufficient.
WINDOW_NS, DATAGRAM_BYTES = 100_000_000, 64
WINDOW_WITHOUT_ID_NS, DATAGRAM_BYTES_WITHOUT_ID = 10_000_000, 256
MAX_COPIES = 32  # any further copies are a flood rather than duplicates, and are kept
HISTORY_SIZE = 1 << 14

_ENTRY = np.dtype(
    [(name, np.int64) for name in ("fingerprint", "time_ns", "previous", "copy_count")]
)
TCP_CHECKSUM_OFFSET = 16  # a network card may fill the checksum in between two captures
_BUCKET_COUNT = 1 << 15
_MULTIPLIER = 0x5851F42D4C957F2D


class DuplicateFilter:
    """Detects copies of the last `history_size` distinct packets, which must be a power of two."""

    def __init__(self, history_size: int = HISTORY_SIZE) -> None:
        self._history = np.zeros(history_size, _ENTRY)
        self._buckets = np.zeros(_BUCKET_COUNT, np.int64)  # the latest entry's number
        self._count = history_size  # so that number 0 is too old

    def clear(self) -> None:
        self._count += len(self._history)  # every entry is now too old

    def find_duplicates(self, frames: Frames, packets: Packets, rows: Integers) -> Integers:
        """Add `rows` to the history and return the duplicates, ignoring fields routers change."""
        if len(rows) == 0:
            return rows
        records = packets.records
        keys = packets.hashes[:, 0][rows] * _MULTIPLIER + packets.hashes[:, 1][rows]
        for name in "tunnel", "identification", "payload_bytes":
            keys += records[name][rows]
            keys *= _MULTIPLIER
        is_tcp = uses_tcp(packets.endpoints)[rows]
        is_duplicate = np.zeros(len(rows), np.bool_)
        self._count = select_kernel(_mark_duplicates, len(rows))(
            (self._history, self._buckets, self._count),
            (frames.data, records, keys, is_tcp, frames.records["time_ns"][rows]),
            rows,
            is_duplicate,
        )
        return rows[is_duplicate]


def _mark_duplicates(
    table: tuple[Records, Integers, int],
    batch: tuple[memoryview, Records, Integers, NDArray[np.bool_], Integers],
    rows: Integers,
    is_duplicate: NDArray[np.bool_],
) -> int:
    history, buckets, count = table
    data, packets, keys, is_tcp, times_ns = batch
    size = len(history)
    for index, row in enumerate(rows):
        packet = packets[row]
        start, end, has_id = packet.transport, packet.end, packet.identification >> 16 != 0
        limit = start + (DATAGRAM_BYTES if has_id else DATAGRAM_BYTES_WITHOUT_ID)
        if is_tcp[index]:
            limit = start + TCP_CHECKSUM_OFFSET if has_id else packet.payload
        fingerprint = keys[index] ^ compute_crc(data[start : end if end < limit else limit])
        bucket = (fingerprint ^ fingerprint >> 48) & _BUCKET_COUNT - 1
        number, copy_count = buckets[bucket], 0
        while number > count - size:
            entry = history[number & size - 1]
            if entry.fingerprint == fingerprint:
                window_ns = WINDOW_NS if has_id or is_tcp[index] else WINDOW_WITHOUT_ID_NS
                if abs(times_ns[index] - entry.time_ns) < window_ns:
                    copy_count = entry.copy_count = min(entry.copy_count + 1, MAX_COPIES)
                break
            number = entry.previous
        if 0 < copy_count < MAX_COPIES:
            is_duplicate[index] = True
        else:
            count += 1
            entry = history[count & size - 1]
            entry.fingerprint, entry.time_ns = fingerprint, times_ns[index]
            entry.copy_count = copy_count
            entry.previous, buckets[bucket] = buckets[bucket], count
    return count
