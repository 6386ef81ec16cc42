"""Arranges verdicts in the layout of Suricata's EVE records."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.escaping import escape_unprintable
from tcc.runtime.inference.verdicts import Verdicts
from tcc.runtime.native.lines import JsonField, JsonObject, OptionalField, TimestampField
from tcc.runtime.traffic.community_id import has_community_id
from tcc.runtime.traffic.extraction import ICMP, ICMPV6, NO_OPENER, SCTP, get_transport_ports
from tcc.runtime.traffic.fields import CategoricalField, ConstantField
from tcc.runtime.traffic.frames import Records
from tcc.runtime.traffic.headers import TCP, UDP
from tcc.runtime.traffic.interface import is_interface

FIRST_SIGNATURE_ID = SIGNATURE_ID_COUNT = 1_000_000  # the range that is reserved for local rules
_PROTOCOLS = {ICMP: "ICMP", 2: "IGMP", TCP: "TCP", UDP: "UDP", 41: "IPv6", 47: "GRE", 50: "ESP"}
_PROTOCOLS |= {ICMPV6: "IPv6-ICMP", 89: "OSPF", 103: "PIM", 112: "VRRP", SCTP: "SCTP"}
_PROTOCOL_NAMES = tuple(_PROTOCOLS.get(number, str(number)) for number in range(256))
# The classes `bad-unknown` and `unknown` of Suricata's classification.config, and their priorities.
_CATEGORIES, _KNOWN_SEVERITY = ("Potentially Bad Traffic", "Unknown Traffic"), 2
_ENDPOINT_FIELDS = frozenset(
    ("protocol", "source", "source_port", "destination", "destination_port", "community_id")
)


def build_eve_fields(
    fields: JsonObject,
    events: Records | None,
    path: Path,
    alerts: OptionalField,
    time_ns: int,
) -> JsonObject:
    """Return the EVE records of tcc's own `fields`. `time_ns` is the time of a table's rows."""
    ids, is_alert = fields["id"], alerts.is_present
    assert isinstance(ids, np.ndarray)
    start_ns = np.full(len(ids), time_ns) if events is None else events["start_ns"]
    return {
        "timestamp": TimestampField(start_ns if events is None else events["end_ns"]),
        # The start second separates the ids of different runs. 52 bits are exact in JavaScript.
        "flow_id": (start_ns // 10**9 & 0xFFFFF) << 32 | ids & 0xFFFFFFFF,
        **_build_interface_field(path),
        "event_type": CategoricalField(("flow", "alert"), is_alert),
        **({} if events is None else _build_flow_fields(fields, events, is_alert)),
        "alert": alerts,
        "tcc": {name: field for name, field in fields.items() if name not in _ENDPOINT_FIELDS},
    }


def build_alert_field(
    classes: Sequence[str], verdicts: Verdicts, is_alert: NDArray[np.bool_] | None
) -> OptionalField:
    """Return the `alert` object of the verdicts in `is_alert`."""
    if is_alert is None:
        return OptionalField({}, np.zeros(len(verdicts), np.bool_))
    signatures, signature_ids = _create_signatures(tuple(classes))
    is_unknown = verdicts.unknown
    indices = np.where(is_unknown, len(classes), verdicts.predicted)
    alert: JsonObject = {
        "action": ConstantField("allowed"),
        "gid": ConstantField(1),
        "signature_id": signature_ids[indices],
        "rev": ConstantField(1),
        "signature": CategoricalField(signatures, indices),
        "category": CategoricalField(_CATEGORIES, is_unknown),
        "severity": _KNOWN_SEVERITY + is_unknown,
    }
    return OptionalField(alert, is_alert)


@lru_cache(maxsize=4)
def _create_signatures(classes: tuple[str, ...]) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    """Return each class's signature and id, then those of unknown events.

    An id depends only on the name, so that a rule that suppresses it holds for the next build.
    """
    signatures = (*(f"tcc class {name}" for name in classes), "tcc unknown traffic")
    checksums = np.array([crc32(text.encode(errors="replace")) for text in signatures], np.int64)
    return signatures, FIRST_SIGNATURE_ID + checksums % SIGNATURE_ID_COUNT


@lru_cache(maxsize=64)
def _build_interface_field(path: Path) -> JsonObject:
    if path.exists() or not all(map(is_interface, str(path).split(","))):
        return {}
    return {"in_iface": ConstantField(escape_unprintable(str(path)))}


def _build_flow_fields(
    fields: JsonObject, events: Records, is_alert: NDArray[np.bool_]
) -> dict[str, JsonField]:
    protocols, has_header = events["protocol"], events["opener"] != NO_OPENER
    has_protocol = protocols != 0  # false in a flow of a pair of addresses, or of one source
    has_ports = (protocols == TCP) | (protocols == UDP) | (protocols == SCTP) & has_header
    has_type = ((protocols == ICMP) | (protocols == ICMPV6)) & has_header
    has_destination = has_protocol if has_protocol.all() else events["destination"].any(axis=1)
    source_ports, destination_ports = get_transport_ports(events)
    return {
        "src_ip": fields["source"],
        "src_port": OptionalField(source_ports, has_ports),
        "dest_ip": OptionalField(fields["destination"], has_protocol | has_destination),
        "dest_port": OptionalField(destination_ports, has_ports),
        "ip_v": events["version"],
        "proto": OptionalField(CategoricalField(_PROTOCOL_NAMES, protocols), has_protocol),
        "icmp_type": OptionalField(events["opening_header"][:, 0], has_type),
        "icmp_code": OptionalField(events["opening_header"][:, 1], has_type),
        "community_id": OptionalField(fields["community_id"], has_community_id(events)),
        "flow": {
            "start": TimestampField(events["start_ns"]),
            "end": TimestampField(events["end_ns"]),
            "age": events["end_ns"] // 10**9 - events["start_ns"] // 10**9,
            "alerted": is_alert,
        },
    }
