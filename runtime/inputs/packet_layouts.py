"""The layouts in which tables store packet sequences, and their detection from column names."""

import re
from collections.abc import Sequence
from typing import Literal

from attrs import evolve, frozen

from tcc.runtime.tables.names import normalize_name

PAYLOAD_COLUMN = "payload"
# NFStream's:
PROTOCOL_COLUMN, IP_VERSION_COLUMN = "protocol", "ip_version"
TOTAL_PACKETS_COLUMN = "bidirectional_packets"
IPFIXPROBE_PACKET_COUNT = 30  # the length limit of its lists, and so of CESNET's


@frozen(kw_only=True)
class Layout:
    """Names the columns of a layout: the accepted names, or once detected, those of a table."""

    name: str  # stored in builds
    description: str
    storage: Literal["lists", "matrix", "columns"] = "lists"  # matrix: a list of all the lists
    sizes: tuple[str, ...]
    directions: tuple[str, ...]
    gaps: tuple[str, ...]
    gap_unit_s: float | None = 1e-3  # None if the list has timestamps
    direction_codes: tuple[int, int] = (1, -1)  # from the client, and from the server
    padding: int = 0  # the size in a position that has no packet
    stored_count: int | None = None  # the exporter's limit on a list's length


LISTS = Layout(
    name="lists",
    description="`sizes` lists",
    sizes=("sizes", "signed_sizes", "packet_sizes", "payload_sizes", "lengths", "packet_lengths"),
    directions=("directions", "packet_directions", "dirs"),
    gaps=("gaps",),
    gap_unit_s=1.0,
)
NFSTREAM = Layout(
    name="nfstream",
    description="NFStream's `splt_ps`",
    sizes=("splt_ps",),
    directions=("splt_direction",),
    gaps=("splt_piat_ms",),
    direction_codes=(0, 1),
    padding=-1,
)
_CESNET = Layout(
    name="cesnet",
    description="CESNET's `PPI`",
    storage="matrix",
    sizes=("PPI",),
    directions=("PPI",),
    gaps=("PPI",),
    stored_count=IPFIXPROBE_PACKET_COUNT,
)
_IPFIXPROBE = Layout(
    name="ipfixprobe",
    description="ipfixprobe's `PPI_PKT_LENGTHS`",
    # The header of NEMEA's logger has each field's type before its name.
    sizes=("PPI_PKT_LENGTHS", "uint16* PPI_PKT_LENGTHS"),
    directions=("PPI_PKT_DIRECTIONS", "int8* PPI_PKT_DIRECTIONS"),
    gaps=("PPI_PKT_TIMES", "time* PPI_PKT_TIMES"),
    gap_unit_s=None,
    stored_count=IPFIXPROBE_PACKET_COUNT,
)
_NUMBERED_COLUMNS = Layout(  # DataZoo's `flatten_ppi`
    name="columns",
    description="numbered `SIZE_1`, `DIR_1` and `IPT_1` columns",
    storage="columns",
    sizes=("SIZE",),
    directions=("DIR",),
    gaps=("IPT",),
)
LAYOUTS = {
    layout.name: layout for layout in (LISTS, _CESNET, _IPFIXPROBE, NFSTREAM, _NUMBERED_COLUMNS)
}
# The normalized names of the columns that the table reader must keep whole.
LIST_KEYS = frozenset(
    normalize_name(name)
    for layout in LAYOUTS.values()
    if layout.storage != "columns"
    for name in (*layout.sizes, *layout.directions, *layout.gaps, PAYLOAD_COLUMN)
)


def find_layout(header: Sequence[str]) -> Layout | None:
    """Return the first layout whose sizes are in `header`, with the column names of `header`."""
    names = {normalize_name(name): name for name in header}
    for layout in LAYOUTS.values():
        find = _find_numbered_columns if layout.storage == "columns" else _find_first_column
        if sizes := find(layout.sizes, names):
            directions, gaps = find(layout.directions, names), find(layout.gaps, names)
            stored_count = len(sizes) if layout.storage == "columns" else layout.stored_count
            return evolve(
                layout, sizes=sizes, directions=directions, gaps=gaps, stored_count=stored_count
            )
    return None


def list_required_columns(header: Sequence[str]) -> list[str]:
    """Return the names in `header` that encoding its packet lists may read."""
    layout = find_layout(header)
    names = {*layout.sizes, *layout.directions, *layout.gaps} if layout else set()
    names |= {PROTOCOL_COLUMN, IP_VERSION_COLUMN, TOTAL_PACKETS_COLUMN}
    return [name for name in header if name in names or normalize_name(name) == PAYLOAD_COLUMN]


def _find_first_column(aliases: Sequence[str], names: dict[str, str]) -> tuple[str, ...]:
    return tuple(names[key] for key in map(normalize_name, aliases) if key in names)[:1]


def _find_numbered_columns(prefixes: Sequence[str], names: dict[str, str]) -> tuple[str, ...]:
    """Return the columns numbered consecutively from 0 or 1, if there are at least two."""
    pattern = re.compile(normalize_name(prefixes[0]) + r"([0-9]{1,4})")
    matches = ((pattern.fullmatch(key), name) for key, name in names.items())
    columns = {int(match[1]): name for match, name in matches if match}
    numbers = range(first_number := int(0 not in columns), first_number + len(columns))
    return (
        tuple(map(columns.__getitem__, numbers))
        if len(columns) > 1 and {*numbers} == {*columns}
        else ()
    )
