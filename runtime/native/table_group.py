"""Divides conversations between several tables, each of which runs on a thread.

The kernel's fan-out hash cannot choose the table. It reads a tunnel's outer header, whose ports
differ by direction, and omits a fragment's ports. Frames are divided here instead, once parsed.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t, c_uint32, c_uint64, c_void_p

import numpy as np
from attrs import evolve

from tcc.runtime.native.front_end import NativeTable, get_memory_limit
from tcc.runtime.native.library import Library, get_address
from tcc.runtime.traffic.extraction import Extraction, concatenate_extractions
from tcc.runtime.traffic.frames import Frames
from tcc.runtime.traffic.options import Options
from tcc.runtime.traffic.skips import CaptureStats


class TableGroup:
    """Has the methods of `NativeTable`, but numbers events in the order in which it yields them.

    Each of the `table_count` tables has an equal fraction of `options.max_open`, and of its memory.
    """

    def __init__(self, library: Library, options: Options, table_count: int) -> None:
        memory_bytes = get_memory_limit(options.max_open) // table_count
        options = evolve(options, max_open=max(options.max_open // table_count, 1))
        self._tables = [NativeTable(library, options, memory_bytes) for _ in range(table_count)]
        self._assign_tables = library.load_instance()["tcc_assign_tables"]
        self._assign_tables.argtypes = [c_void_p, c_void_p, c_size_t, c_uint32, c_uint64, c_void_p]
        self._assign_tables.restype, self._key = None, int.from_bytes(os.urandom(8))
        self._pool = ThreadPoolExecutor(table_count - 1, "table")  # the caller's thread runs one
        self._started_tables: set[NativeTable] = set()  # whose clocks have had a timestamp
        self.event_count = 0

    def exclude_endpoints(self, endpoints: Iterable[tuple[str, int]]) -> None:
        endpoints = list(endpoints)
        for table in self._tables:
            table.exclude_endpoints(endpoints)

    def process_frames(self, frames: Frames) -> Iterator[Extraction]:
        records = np.ascontiguousarray(frames.records)
        indices = np.empty(len(records), np.uint8)
        batch = get_address(frames.data), get_address(records), len(records)
        self._assign_tables(*batch, len(self._tables), self._key, get_address(indices))

        def process_partition(index: int) -> Iterator[Extraction]:
            self._started_tables.add(table := self._tables[index])
            partition = records.compress(indices == index)
            yield from table.process_frames(evolve(frames, records=partition))

        used_indices = np.flatnonzero(np.bincount(indices)).tolist()
        return self._run_iterators([process_partition(index) for index in used_indices])

    def expire_events(self, timestamp_ns: int) -> Iterator[Extraction]:
        tables = self._started_tables
        return self._run_iterators([table.expire_events(timestamp_ns) for table in tables])

    def flush(self) -> Iterator[Extraction]:
        tables, self._started_tables = self._started_tables, set()
        return self._run_iterators([table.flush() for table in tables])

    def _run_iterators(self, iterators: Sequence[Iterator[Extraction]]) -> Iterator[Extraction]:
        """Advance `iterators` in parallel, one step at a time, so that memory use is bounded."""
        while iterators:
            futures = [self._pool.submit(next, iterator, None) for iterator in iterators[1:]]
            results = [next(iterators[0], None), *(future.result() for future in futures)]
            iterators = [item for item, result in zip(iterators, results, strict=True) if result]
            if parts := list(filter(None, results)):
                joined = concatenate_extractions(parts)
                numbers = self.event_count + np.arange(len(joined.events))
                joined.events["number"] = joined.events["finish_index"] = numbers
                self.event_count += len(joined.events)
                yield evolve(joined, tally=sum((part.tally for part in parts), CaptureStats()))
