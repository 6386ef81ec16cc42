"""Merges the frames of packet sockets' ring buffers by time, in the shared library."""

import ctypes
import mmap
import time
from collections.abc import Sequence
from ctypes import c_int64, c_void_p

import numpy as np

from tcc.runtime.native.library import get_address
from tcc.runtime.traffic.frames import FRAME, Frames
from tcc.runtime.traffic.interface import BLOCK_BYTES

RING_STATE = np.dtype(
    [(name, np.int64) for name in ("link", "block_count", "block_index")]
    + [(name, np.int64) for name in ("frame_index", "frame_offset", "next_ns")]  # in that block
)
_BATCH_BYTES, _MAX_BATCH_FRAMES = 2 << 20, 1 << 14
_NO_FRAME_NS = np.iinfo(np.int64).max


class RingReader:
    """Reads TPACKET_V3 `rings`, whose frames have the link types `links`."""

    def __init__(
        self, instance: ctypes.CDLL, rings: Sequence[mmap.mmap], links: Sequence[int]
    ) -> None:
        self._read_rings = instance["tcc_read_rings"]
        pointer, integer = c_void_p, c_int64
        self._read_rings.argtypes = (pointer,) * 2 + (integer,) * 3 + (pointer, integer) * 2
        self._read_rings.restype = c_int64
        self._rings = rings  # which must outlive their addresses
        self._addresses = (c_void_p * len(rings))(*map(get_address, rings))
        self._states = np.zeros(len(rings), RING_STATE)
        self._states["link"], self._states["next_ns"] = links, _NO_FRAME_NS
        self._states["block_count"] = [len(ring) // BLOCK_BYTES for ring in rings]
        self._data = np.empty(_BATCH_BYTES, np.uint8).data
        self._records = np.empty(_MAX_BATCH_FRAMES, FRAME)

    @property
    def has_pending_frames(self) -> bool:
        """Whether the last read left frames that the kernel had released."""
        return bool(self._states["next_ns"].min() < _NO_FRAME_NS)

    def read_frames(self, delay_ns: int) -> Frames:
        """Return the next frames, which are valid until the next call.

        The kernel takes up to `delay_ns` to release a frame. While a ring is empty, more recent
        frames of the others therefore stay in their rings.
        """
        now_ns, data, records = time.time_ns(), self._data, self._records
        rings = self._addresses, get_address(self._states), len(self._states)
        outputs = get_address(data), len(data), get_address(records), len(records)
        return Frames(
            data, records[: self._read_rings(*rings, now_ns, now_ns - delay_ns, *outputs)]
        )
