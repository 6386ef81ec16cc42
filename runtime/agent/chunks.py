"""What the agent's sources of rows and of packets share: their output, and the reader's state."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
from attrs import Factory, define, frozen
from numpy.typing import NDArray

from tcc.runtime.agent.statistics import InputCounts
from tcc.runtime.inputs.batch import InputBatch
from tcc.runtime.inputs.features import Features
from tcc.runtime.native.library import Library

T = TypeVar("T")

log = logging.getLogger(__name__)


@frozen(eq=False)
class Chunk:
    features: Features  # which encoded `batch`
    batch: InputBatch
    read_time: float  # by the monotonic clock
    flows: NDArray[np.object_] | None = None  # the flow identifiers in a table


Chunks = Iterator[Chunk | None]  # None lets the agent's timers run


@define(eq=False)
class ReaderState:
    """Holds the build that encodes the next chunk, the input's counts, and any stop request."""

    features: Features
    library: Library
    is_order_kept: bool = False  # of events from different files, which makes chunks smaller
    counts: InputCounts = Factory(InputCounts)
    is_stopped: bool = False
    has_unread_input: bool = False  # only files can be left unread
    warning_time: float = 0.0  # of the last warning about a skipped row

    def iterate_until_stopped(self, items: Iterable[T], path: Path) -> Iterator[T]:
        for item in items:
            if self.is_stopped:
                self.report_unread_input(path)
                return
            yield item

    def report_unread_input(self, path: Path) -> None:
        if not self.has_unread_input:
            log.warning(f"stopped before the end of {path}")
        self.has_unread_input = True
