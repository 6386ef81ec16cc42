"""Captures from one or more network interfaces, as one stream of frames in time order."""

import ctypes
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from math import inf
from select import select

from tcc.runtime.agent.settings import AgentSettings
from tcc.runtime.agent.statistics import InputCounts
from tcc.runtime.errors import TccError
from tcc.runtime.native.ring import RingReader
from tcc.runtime.traffic.capture import IDLE_SECONDS
from tcc.runtime.traffic.frames import SECOND_NS, Frames
from tcc.runtime.traffic.interface import BLOCK_MILLISECONDS, Interface
from tcc.runtime.traffic.options import Options

HEADER_BYTES = 512  # of a frame, for all that precedes its payload
WARNING_INTERVAL_SECONDS = 10
# A block's timer can take two periods and a scheduler tick to release it.
RELEASE_SECONDS = 3 * BLOCK_MILLISECONDS / 1000
_MERGE_INTERVAL_SECONDS = 0.005
_LARGE_BATCH_FRAMES = 1000  # after which more frames are read without waiting

log = logging.getLogger(__name__)


class LiveCapture:
    """Captures from the interfaces `names`, with `socket_count` sockets each."""

    def __init__(
        self,
        names: Sequence[str],
        socket_count: int,
        settings: AgentSettings,
        instance: ctypes.CDLL,
        stack: ExitStack,
    ) -> None:
        ring_bytes, expression = round(settings.ring_mb * 1e6), settings.filter or ""
        self._interfaces = [
            Interface(name, socket_count, ring_bytes, expression, stack) for name in names
        ]
        self._sockets = [item for interface in self._interfaces for item in interface.sockets]
        rings = [ring for interface in self._interfaces for ring in interface.rings]
        links = [interface.link for interface in self._interfaces for _ in interface.rings]
        self._reader, self._snap_bytes = RingReader(instance, rings, links), 0
        self._reported_drop_count, self._last_report_time = 0, -inf
        self._is_stopped = False

    def start_capture(self, options: Options) -> None:
        """Capture enough of each frame for `options`, and for those of any earlier call."""
        self._snap_bytes = max(self._snap_bytes, HEADER_BYTES + options.payload_bytes)
        for interface in () if self._is_stopped else self._interfaces:
            interface.start_capture(self._snap_bytes)

    def read_batches(self, counts: InputCounts, is_stopped: Callable[[], bool]) -> Iterator[Frames]:
        """Yield batches, which are empty while idle, and each valid until the next is requested."""
        frame_count, last_check_time, deleted_names = 0, time.monotonic(), list[str]()
        while not is_stopped() and not deleted_names:
            if frame_count < _LARGE_BATCH_FRAMES:
                self._wait_for_frames()
            frames = self._reader.read_frames(round(RELEASE_SECONDS * SECOND_NS))
            frame_count, now = len(frames), time.monotonic()
            if frame_count == 0 or now - last_check_time > IDLE_SECONDS:
                last_check_time, deleted_names = now, self._check_links()
                self._count_drops(counts)
            yield frames
        self._is_stopped = True
        for interface in self._interfaces:
            interface.stop_capture()
        time.sleep(2 * RELEASE_SECONDS)
        self._count_drops(counts)
        while frames := self._reader.read_frames(-SECOND_NS):
            yield frames
        if deleted_names:
            raise TccError(f"the interface {deleted_names[0]} no longer exists")

    def _wait_for_frames(self) -> None:
        if self._reader.has_pending_frames:  # their socket is readable, so `select` would not wait
            time.sleep(_MERGE_INTERVAL_SECONDS)
        else:
            select(self._sockets, [], [], IDLE_SECONDS)

    def _check_links(self) -> list[str]:
        """Warn about each interface that went down, and return the names of the deleted ones."""
        for interface in self._interfaces:
            if interface.read_link_error():
                log.warning(f"{interface.name} is down: capture resumes when it is up")
        return [interface.name for interface in self._interfaces if interface.is_deleted]

    def _count_drops(self, counts: InputCounts) -> None:
        counts.dropped_packets += sum(item.read_drop_count() for item in self._interfaces)
        new_count, now = counts.dropped_packets - self._reported_drop_count, time.monotonic()
        if new_count and now - self._last_report_time > WARNING_INTERVAL_SECONDS:
            log.warning(
                f"the kernel dropped {new_count:,} packets that arrived faster than they were "
                "processed: raise --ring-mb for bursts, or use --fanout or --filter"
            )
            self._reported_drop_count, self._last_report_time = counts.dropped_packets, now
