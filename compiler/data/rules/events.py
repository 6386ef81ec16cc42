"""The fields of captured events that rules and connection tables match."""

from collections.abc import Mapping
from os.path import relpath
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.compiler.data.rules.ranges import Intervals, Keys, find_overlaps, hash_columns
from tcc.compiler.data.rules.times import MIN_TIME_NS
from tcc.runtime.traffic.extraction import Extraction
from tcc.runtime.traffic.frames import Integers, Records
from tcc.runtime.traffic.server_names import read_server_names

ENDS = {"client": "source", "server": "destination"}  # the fields of an event record


@frozen(eq=False)
class TextField:
    values: list[str]  # distinct
    indices: Integers  # of each event's value

    def get_text(self, event: int) -> str:
        return self.values[int(self.indices[event])]


@frozen(eq=False)
class CapturedEvents:
    records: Records  # the source is the client
    files: TextField  # relative to the data's directory
    server_names: TextField  # "" if there is none, or if no rule needs it


def collect_events(
    extractions: Mapping[Path, Extraction], root: Path, *, needs_names: bool, decapsulate: bool
) -> CapturedEvents:
    records = _orient_events(np.concatenate([part.events for part in extractions.values()]))
    directory = root if root.is_dir() else root.parent
    files = TextField(
        [Path(relpath(path, directory)).as_posix() for path in extractions],
        np.repeat(np.arange(len(extractions)), [len(part.events) for part in extractions.values()]),
    )
    names = TextField([""], np.zeros(len(records), np.int64))
    if needs_names and len(records):
        names = _join_names(records, *read_server_names(extractions, decapsulate=decapsulate))
    return CapturedEvents(records, files, names)


def get_address_words(records: Records, end: str) -> NDArray[np.uint64]:
    """Return the (events, 2) high and low halves of the `source` or `destination` address."""
    return np.ascontiguousarray(records[end], ">u4").view(">u8").astype(np.uint64)


def hash_endpoint(address_words: NDArray[np.uint64], ports: NDArray[Any]) -> Keys:
    return hash_columns([*address_words.T, ports], len(ports))


def hash_connections(sources: Keys, destinations: Keys, protocols: NDArray[Any]) -> Keys:
    """Return a key for each pair of endpoint hashes, which is the same in both directions."""
    ends = np.minimum(sources, destinations), np.maximum(sources, destinations)
    return hash_columns([*ends, protocols], len(sources))


def hash_event_endpoints(records: Records) -> list[Keys]:
    ends = ENDS.values()
    return [hash_endpoint(get_address_words(records, end), records[f"{end}_port"]) for end in ends]


def hash_event_connections(records: Records) -> Keys:
    """Return a key for each event's protocol and unordered endpoints."""
    sources, destinations = hash_event_endpoints(records)
    return hash_connections(sources, destinations, records["protocol"])


def _orient_events(records: Records) -> Records:
    """Give each event the client of the first event with its endpoints.

    A later window of a flow has no handshake, so its source is whichever end sends first.
    """
    order = np.argsort(records["start_ns"], kind="stable")
    sources, _ = hash_event_endpoints(records)
    keys = hash_event_connections(records)[order]
    _, first_indices, groups = np.unique(keys, return_index=True, return_inverse=True)
    indices = order[sources[order] != sources[order[first_indices]][groups]]
    for suffix in ("", "_port"):
        source, destination = records[f"source{suffix}"], records[f"destination{suffix}"]
        source[indices], destination[indices] = destination[indices], source[indices]
    return records


def _join_names(records: Records, handshakes: Records, names: list[str]) -> TextField:
    """Give each event the name in the last handshake of its endpoints that precedes its end."""
    values, name_indices = np.unique(np.array(["", *names], object), return_inverse=True)
    starts_ns = handshakes["start_ns"]
    queries = Intervals(
        hash_event_connections(records), np.full(len(records), MIN_TIME_NS), records["end_ns"]
    )
    order, lows, highs = find_overlaps(
        Intervals(hash_event_connections(handshakes), starts_ns, starts_ns), queries
    )
    sorted_indices = np.r_[0, name_indices[1:][order]]
    return TextField(values.tolist(), sorted_indices[np.where(highs > lows, highs, 0)])
