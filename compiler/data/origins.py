"""Find the classes whose rows come from one capture or one host."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tcc.compiler.data.audit import SingleOrigin
from tcc.compiler.data.classes import format_names
from tcc.compiler.data.rules.events import get_address_words
from tcc.compiler.data.rules.ranges import hash_columns
from tcc.runtime.inputs.shards import Shard
from tcc.runtime.tables.names import normalize_name
from tcc.runtime.traffic.extraction import format_events

MIN_HOST_ROWS = 10  # fewer rows share a host by chance
MIN_HOST_FRACTION = 0.95  # of a class's rows
_MAX_LISTED_CLASSES = 8
# The normalized names of a table's client and server columns.
_ADDRESS_COLUMNS = (
    ("id.origh", "id.resph"),
    ("srcip", "dstip"),
    ("srcip", "destip"),
    ("sourceip", "destinationip"),
    ("source", "destination"),
    ("srcaddr", "dstaddr"),
    ("saddr", "daddr"),
    ("ipv4srcaddr", "ipv4dstaddr"),
    ("ip.src", "ip.dst"),
)


def find_single_origins(
    shards: Sequence[Shard], labels: NDArray[np.int32], classes: Sequence[str]
) -> tuple[SingleOrigin, ...]:
    """Return the origins that `shards` show. `labels` index `classes`, or are negative."""
    return (*_find_captures(shards, labels, classes), *_find_hosts(shards, labels, classes))


def describe_origins(origins: Sequence[SingleOrigin], class_count: int) -> Iterator[str]:
    for kind in ("capture", "client", "server"):
        if not (items := [origin for origin in origins if origin.kind == kind]):
            continue
        if len(items) == class_count > 1 and len({item.name for item in items}) == 1:
            yield f"every class comes from one {kind}, {items[0].name}: run `tcc eval` on another"
            continue
        names = [f"{item.label} ({item.name})" for item in items]
        subject = "1 class comes" if len(items) == 1 else f"{len(items):,} classes each come"
        yield (
            f"{subject} from one {kind}, so the model may recognise the {kind} instead of the "
            f"class: {format_names(names, _MAX_LISTED_CLASSES)}"
        )


def _find_captures(
    shards: Sequence[Shard], labels: NDArray[np.int32], classes: Sequence[str]
) -> Iterator[SingleOrigin]:
    chunks = []
    for shard in shards:
        if shard.extraction:
            chunks.append(pl.repeat(ascii(str(shard.path)), len(shard.rows), eager=True))
        elif shard.files is not None:
            chunks.append(pl.Series(shard.files).cast(pl.String))
        elif shard.extractor and isinstance(shard.rows, pl.DataFrame) and "file" in shard.rows:
            chunks.append(shard.rows["file"].cast(pl.String))
        else:
            return
    paths = {ascii(str(shard.path)): shard.path.name for shard in shards}
    rows = pl.DataFrame({"label": labels, "path": pl.concat(chunks)}).filter(labels >= 0)
    pairs = rows.unique().drop_nulls()
    for label, path in pairs.filter(pairs["label"].is_unique()).sort("label").iter_rows():
        yield SingleOrigin(classes[label], "capture", paths.get(path, path.rpartition("/")[2]))


def _find_hosts(
    shards: Sequence[Shard], labels: NDArray[np.int32], classes: Sequence[str]
) -> Iterator[SingleOrigin]:
    """Yield each host that is at either end of a class's rows, and of under half of the others."""
    if not (addresses := _collect_addresses(shards)):
        return
    clients, servers, format_address = addresses
    rows = pl.DataFrame({"label": labels, "client": clients, "server": servers}).with_row_index()
    rows = rows.filter(labels >= 0)
    ends = pl.concat(
        [
            rows.select("index", "label", host="client", is_client=True),
            rows.filter(pl.col("client") != pl.col("server")).select(
                "index", "label", host="server", is_client=False
            ),
        ]
    )
    is_client, index = pl.col("is_client"), pl.col("index")
    hosts = ends.drop_nulls().group_by("label", "host")
    counts = hosts.agg(pl.len(), index.first(), is_client.first(), clients=is_client.mean())
    class_sizes = np.bincount(labels[labels >= 0], minlength=len(classes))
    sizes, row_count = pl.Series(class_sizes[counts["label"].to_numpy()]), pl.col("len")
    counts = counts.filter(
        row_count >= MIN_HOST_ROWS,
        row_count >= MIN_HOST_FRACTION * sizes,
        2 * (row_count.sum().over("host") - row_count) < len(rows) - sizes,
    )
    for row in counts.sort("label", "is_client").iter_rows(named=True):
        name = format_address(row["index"], row["is_client"])
        yield SingleOrigin(
            classes[row["label"]], "client" if row["clients"] >= 0.5 else "server", name
        )


def _collect_addresses(
    shards: Sequence[Shard],
) -> tuple[pl.Series, pl.Series, Callable[[int, bool], str]] | None:
    """Return each row's client and server, and a function that formats one of them, if known."""
    if all(shard.extraction for shard in shards):
        events = np.concatenate([shard.extraction.events for shard in shards if shard.extraction])
        clients, servers = (
            pl.Series(hash_columns(words.T, len(words))).scatter(
                np.flatnonzero(~words.any(1)), None
            )
            for words in (get_address_words(events, end) for end in ("source", "destination"))
        )

        def format_address(row: int, is_client: bool) -> str:
            return str(format_events(events[[row]])["source" if is_client else "destination"][0])

        return clients, servers, format_address
    pairs = [pair for shard in shards if (pair := _find_address_columns(shard))]
    if len(pairs) < len(shards):
        return None
    clients, servers = (pl.concat(columns) for columns in zip(*pairs, strict=True))
    return clients, servers, lambda row, is_client: (clients if is_client else servers)[row]


def _find_address_columns(shard: Shard) -> tuple[pl.Series, pl.Series] | None:
    if isinstance(shard.rows, pl.DataFrame):
        columns = {
            normalize_name(item.name): item for item in shard.rows if item.dtype == pl.String
        }
        for client, server in _ADDRESS_COLUMNS:
            if client in columns and server in columns:
                return columns[client], columns[server]
    return None
