"""Identifies the events of a file, so that two input representations of them can be matched."""

import numpy as np
import polars as pl

from tcc.compiler.data.rules.events import hash_event_connections
from tcc.runtime.inputs.shards import Shard
from tcc.runtime.traffic.frames import Records


def compute_event_keys(shard: Shard, first_row: int) -> pl.DataFrame:
    """Return the `path` and `event` of each row of `shard`, which starts at row `first_row`."""
    if shard.extraction:
        events = _hash_events(shard.extraction.events)
    else:
        events = pl.Series(np.arange(first_row, first_row + len(shard.rows), dtype=np.uint64))
    return events.to_frame("event").with_columns(path=pl.lit(ascii(shard.path)))


def _hash_events(events: Records) -> pl.Series:
    """Hash each event's connection, and its rank by start time among that connection's events."""
    start_ns = np.ascontiguousarray(events["start_ns"])
    frame = pl.DataFrame({"connection": hash_event_connections(events), "start_ns": start_ns})
    return frame.with_columns(pl.col("start_ns").rank("ordinal").over("connection")).hash_rows()
