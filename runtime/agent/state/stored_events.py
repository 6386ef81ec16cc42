"""Converts batches of events to records of the store, and back for the running build."""

import os
import time
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.agent.events import EventBatch
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.batch import InputBatch, encode_extraction
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.packet_sequences import PacketFeatures
from tcc.runtime.inputs.shards import Shard
from tcc.runtime.traffic.extraction import EVENT, Extraction
from tcc.runtime.traffic.options import describe_extraction


@frozen(kw_only=True)
class StoredInputs:
    """Holds rows before their encoding, which depends on the build. Arrays are in NPY format."""

    path: bytes
    event_count: int
    extractor: str  # as `describe_extraction` gives it
    is_table: bool
    rows: bytes  # a table's are in Arrow's IPC format
    events: bytes | None = None  # of a capture


@frozen(kw_only=True)
class StoredEvents:
    inputs: StoredInputs
    ids: bytes
    is_unusable: bytes
    flows: list[str | None] | None
    read_time: float  # in seconds since the Unix epoch


def store_inputs(batch: InputBatch, features: Features) -> StoredInputs:
    rows = batch.extraction.samples if batch.extraction else batch.rows
    is_array = isinstance(rows, np.ndarray)
    return StoredInputs(
        path=os.fsencode(batch.path),
        event_count=len(batch.inputs),
        extractor=describe_extraction(features.extractor),
        is_table=not is_array,
        rows=encode_array(rows) if isinstance(rows, np.ndarray) else _encode_table(rows),
        events=encode_array(batch.extraction.events) if batch.extraction else None,
    )


def load_inputs(stored: StoredInputs, features: Features) -> InputBatch:
    """Encode `stored` with `features`. Raise `TccError` if they read other events."""
    path = Path(os.fsdecode(stored.path))
    if stored.events is not None:
        if stored.extractor != describe_extraction(features.extractor):
            raise TccError("they were extracted with other options")
        stored_events = decode_array(stored.events)
        events = np.zeros(len(stored_events), EVENT)
        for name in set(EVENT.names or ()).intersection(stored_events.dtype.names or ()):
            events[name] = stored_events[name]
        return encode_extraction(features, path, Extraction(decode_array(stored.rows), events))
    if stored.is_table == (features.data_format == "arrays"):
        raise TccError("they are in another format")
    import polars as pl  # packets need no Polars

    from tcc.runtime.inputs.encoding import create_table_shard, encode_batch
    from tcc.runtime.inputs.packet_tables import create_sequence_shard
    from tcc.runtime.tables.read import ParsedTable

    if not stored.is_table:
        shard = Shard(path=path, rows=decode_array(stored.rows))
    elif isinstance(features, PacketFeatures):
        shard = create_sequence_shard(features, path, ParsedTable(pl.read_ipc(stored.rows)))
        # The rows passed this check when they were read, perhaps on evidence from other rows.
        assert shard.sequences
        inputs = features.encode_rows(shard.sequences.samples, raw=True)
        return InputBatch(path, inputs, shard.rows, None, ())
    else:
        shard = create_table_shard(path, ParsedTable(pl.read_ipc(stored.rows)))
    return encode_batch(features, shard, raw=True)


def store_events(events: EventBatch) -> StoredEvents:
    assert events.batch
    assert events.features
    return StoredEvents(
        inputs=store_inputs(events.batch, events.features),
        ids=encode_array(events.ids),
        is_unusable=encode_array(events.is_unusable),
        flows=None if events.flows is None else events.flows.tolist(),
        read_time=events.read_time - time.monotonic() + time.time(),
    )


def load_events(stored: StoredEvents, features: Features) -> EventBatch:
    batch = load_inputs(stored.inputs, features)
    return EventBatch(
        ids=decode_array(stored.ids),
        path=batch.path,
        read_time=time.monotonic() - max(time.time() - stored.read_time, 0),
        captured=batch.extraction.events if batch.extraction else None,
        flows=None if stored.flows is None else np.array(stored.flows, object),
        batch=batch,
        is_unusable=decode_array(stored.is_unusable),
        features=features,
    )


def encode_array(array: NDArray[Any]) -> bytes:
    np.save(buffer := BytesIO(), array, allow_pickle=False)
    return buffer.getvalue()


def decode_array(data: bytes) -> NDArray[Any]:
    array: NDArray[Any] = np.load(BytesIO(data), allow_pickle=False)
    return array


def _encode_table(table: Any) -> bytes:
    table.write_ipc(buffer := BytesIO())
    return buffer.getvalue()
