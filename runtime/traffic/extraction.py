"""The result of extraction: samples, the event that describes each one, and packet statistics."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray

from tcc.runtime.traffic.fields import AddressField, CategoricalField, convert_to_array
from tcc.runtime.traffic.frames import Records
from tcc.runtime.traffic.headers import SERVICE, TCP, UDP, Endpoints
from tcc.runtime.traffic.skips import CaptureStats

# An event's `damage` says why its sample is incomplete. A positive value is the size, from
# the IP header on, to which the snap length cut a packet.
INTACT, LOST_SEGMENT, EVICTED = 0, -1, -2
COALESCED = -3  # a sequence has a packet that offload may have merged, and that cannot be split

# ICMP's type and code and SCTP's ports are no part of a flow's key, but a Community ID needs them.
# So a connection's flow that is neither TCP nor UDP has the first 4 transport bytes of the packet
# that opened it, if they were captured, in `opening_header`. `opener` is that packet's sender.
NO_OPENER, SOURCE_OPENER, DESTINATION_OPENER = 0, 1, 2

# The source is the client, or else the first sender. `packets`, `payload_bytes` and the times cover
# only the sample's packets. A protocol, port or address that a grouping lacks is zero.
EVENT = np.dtype(
    [(name, np.int64) for name in ("number", "start_ns", "end_ns", "packets", "payload_bytes")]
    + [("source", ">u4", 4), ("destination", ">u4", 4)]
    + [("source_port", np.uint16), ("destination_port", np.uint16)]
    + [("damage", np.int32), ("file_index", np.int32)]
    + [("link", np.uint16), ("link_bytes", np.uint16)]  # a flow's link type and header size
    + [("version", np.uint8), ("protocol", np.uint8)]
    + [("opener", np.uint8), ("opening_header", np.uint8, 4)]
    + [("finish_index", np.int64)],  # a session's rank in the order in which sessions finish
    align=True,
)
ICMP, ICMPV6, SCTP = 1, 58, 132
_PROTOCOLS = {0: "", ICMP: "icmp", TCP: "tcp", UDP: "udp", ICMPV6: "icmpv6"}
PROTOCOL_NAMES = tuple(_PROTOCOLS.get(number, str(number)) for number in range(256))


@frozen(eq=False)
class Extraction:
    samples: NDArray[Any]  # (n, length) uint8 for sessions, (n, 58) float32 for flows
    events: Records  # (n,) of EVENT
    tally: CaptureStats = field(factory=CaptureStats)


def merge_extractions(parts: list[Extraction]) -> Extraction:
    """Merge `parts` in event-number order, emptying the list so that no sample is held twice."""
    count = sum(len(part.events) for part in parts)
    stats = sum((part.tally for part in parts), CaptureStats())
    samples = np.empty((count, parts[0].samples.shape[1]), parts[0].samples.dtype)
    events = np.empty(count, EVENT)
    numbers = (part.events["number"].min() for part in parts if len(part.events))
    first_number = min(numbers, default=0)
    while parts:
        part = parts.pop()
        rows = part.events["number"] - first_number
        samples[rows], events[rows] = part.samples, part.events
    events["number"] -= first_number
    return Extraction(samples, events, stats)


def split_by_file(part: Extraction, current_index: int) -> Iterator[tuple[int, Extraction]]:
    """Split `part` into (file index, extraction) pairs. File `current_index` gets `part.tally`."""
    file_indices = part.events["file_index"]
    is_current = file_indices == current_index
    if not is_current.all():
        for index in sorted(set(file_indices[~is_current].tolist())):
            rows = file_indices == index
            yield index, Extraction(part.samples[rows], part.events[rows])
        part = Extraction(part.samples[is_current], part.events[is_current], part.tally)
    yield current_index, part


def concatenate_extractions(parts: list[Extraction]) -> Extraction:
    samples = np.concatenate([part.samples for part in parts])
    # NumPy copies opaque records whole, and structured ones field by field.
    events = np.concatenate([part.events.view(f"V{EVENT.itemsize}") for part in parts])
    return Extraction(samples, events.view(EVENT))


def create_events(numbers: NDArray[np.int64], endpoints: Endpoints) -> Records:
    events = np.zeros(len(numbers), EVENT)
    events["number"] = numbers
    for side, name in enumerate(("source", "destination")):
        events[name] = endpoints[:, side, :SERVICE]
        events[f"{name}_port"] = endpoints[:, side, SERVICE] & 0xFFFF
    events["version"] = endpoints[:, 0, SERVICE] >> 24
    events["protocol"] = endpoints[:, 0, SERVICE] >> 16 & 0xFF
    return events


def get_transport_ports(events: Records) -> tuple[NDArray[np.uint16], NDArray[np.uint16]]:
    """Return the source and destination ports, including SCTP's from `opening_header`."""
    ports = np.stack([events["source_port"], events["destination_port"]])
    if len(rows := np.flatnonzero(events["protocol"] == SCTP)):
        header_ports = events["opening_header"][rows].view(">u2").T
        is_reversed = events["opener"][rows] == DESTINATION_OPENER
        ports[:, rows] = np.where(is_reversed, header_ports[::-1], header_ports)
    return ports[0], ports[1]


def build_event_fields(
    events: Records,
) -> dict[str, CategoricalField | AddressField | NDArray[Any]]:
    """Return the fields that describe each event, with times in seconds since the Unix epoch."""
    return {
        "start": events["start_ns"] / 1e9,
        "end": events["end_ns"] / 1e9,
        "protocol": CategoricalField(PROTOCOL_NAMES, events["protocol"]),
        "source": AddressField(events, "source"),
        "source_port": events["source_port"],
        "destination": AddressField(events, "destination"),
        "destination_port": events["destination_port"],
        "packets": events["packets"],
        "bytes": events["payload_bytes"],
        "incomplete": events["damage"] != INTACT,
    }


def format_events(events: Records) -> dict[str, NDArray[Any]]:
    """Return the events as readable columns."""
    return {name: convert_to_array(field) for name, field in build_event_fields(events).items()}
