"""Create the shard of a table that is read for its packet sequences."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
from attrs import evolve
from numpy.typing import NDArray

from tcc.runtime.errors import TccError
from tcc.runtime.input_stream import InputStream
from tcc.runtime.inputs.packet_evidence import MAX_UNSPLIT_SIZE, is_header_inclusive
from tcc.runtime.inputs.packet_layouts import (
    LIST_KEYS,
    NFSTREAM,
    find_layout,
    list_required_columns,
)
from tcc.runtime.inputs.packet_lists import (
    EncodedLists,
    encode_lists,
)
from tcc.runtime.inputs.packet_sequences import PacketFeatures, narrow_options
from tcc.runtime.inputs.shards import Shard, parse_saved_options
from tcc.runtime.tables.lists import has_lists
from tcc.runtime.tables.position import SequenceState, TableCursor
from tcc.runtime.tables.read import ParsedTable, read_first_chunk
from tcc.runtime.traffic.options import SequenceOptions


def create_sequence_shard(
    features: PacketFeatures,
    path: Path,
    table: ParsedTable,
    on_bad_row: Callable[[str], None] | None = None,
) -> Shard:
    """Return `table` with its lists encoded. A malformed row raises, or goes to `on_bad_row`."""
    try:
        encoded = encode_lists(
            table.frame, features.options, features.get_known_headers(), on_bad_row
        )
    except TccError as error:
        raise TccError(f"{path}: {error}") from None
    if saved_options := parse_saved_options(table.extractor, SequenceOptions, path):
        assert isinstance(saved_options, SequenceOptions)
        saved_options = narrow_options(saved_options, features.options)
        _check_saved_options(path, saved_options, features.options)
    frame = table.frame if encoded.is_valid.all() else table.frame.filter(encoded.is_valid)
    damage = _read_saved_damage(frame, features.options) if saved_options else 0
    notes = *table.notes, *_describe_conversions(encoded, features)
    return Shard(
        path=path,
        rows=frame,
        extractor=saved_options,
        damage=np.where(encoded.damage == 0, damage, encoded.damage),
        sequences=encoded.sequences,
        notes=tuple(f"{path.name}: {note}" for note in notes),
    )


def stream_sequence_shards(
    features: PacketFeatures,
    stream: InputStream,
    tables: Iterable[ParsedTable],
    on_bad_row: Callable[[str], None],
    cursor: TableCursor | None = None,
) -> Iterator[Shard]:
    """Yield a shard for each chunk of a stream. What one chunk shows applies to the later ones."""
    cursor = cursor or TableCursor()
    for table in tables:
        frame, state = table.frame, cursor.sequences
        if table.omits_nulls or not find_layout(frame.columns):
            missing_names = (name for name in state.columns if name not in frame.columns)
            frame = frame.with_columns(
                pl.lit(None, pl.String).alias(name) for name in missing_names
            )
        shard = create_sequence_shard(features, stream.path, evolve(table, frame=frame), on_bad_row)
        assert shard.sequences
        # Once NFStream has written a size of 0, a chunk of long TCP flows need not have one.
        has_headers = (
            shard.sequences.has_headers if state.has_headers is None else state.has_headers
        )
        notes = shard.notes[: len(table.notes)] if state.has_reported_conversions else shard.notes
        is_reported = state.has_reported_conversions or len(notes) > len(table.notes)
        columns = tuple(list_required_columns(frame.columns))
        cursor.sequences = SequenceState(columns, has_headers, is_reported)
        sequences = evolve(shard.sequences, has_headers=has_headers)
        if has_headers is None and not stream.is_file and features.needs_size_evidence(sequences):
            for _ in range(len(shard.rows)):
                on_bad_row("no size so far is 0, so NFStream's sizes may include headers")
        elif len(shard.rows):
            yield evolve(shard, sequences=sequences, notes=notes)


def is_sequence_table(path: Path) -> bool:
    """Return whether the table at `path` has packet lists and is not NFStream's, a flow table."""
    frame = read_first_chunk(path, LIST_KEYS)
    layout = find_layout(frame.columns)
    return bool(layout and layout.name != NFSTREAM.name and has_lists(frame[layout.sizes[0]]))


def suggest_packets(table: ParsedTable) -> str | None:
    """Return a hint if `table`, which was read for its columns, has packet lists."""
    if not (layout := find_layout(table.frame.columns)):
        return None
    name = layout.sizes[0]
    was_flattened = any(note.endswith(f"list(s) in column {name!r}") for note in table.notes)
    has_numbered_columns = layout.storage == "columns" and layout.directions
    if not (was_flattened or has_numbered_columns or has_lists(table.frame[name])):
        return None
    return (
        f"column {name!r} has packet sizes: to read them as sequences, use a spec whose source "
        "is packets(...), such as packet-cnn"
    )


def _check_saved_options(path: Path, saved: SequenceOptions, expected: SequenceOptions) -> None:
    """Raise if an extract has less of each session than `expected`."""
    for name in ("count", "length", "gaps"):
        if (actual := getattr(saved, name)) != (required := getattr(expected, name)):
            raise TccError(
                f"the model reads packets with `{name}` = {required}, but {path} was extracted "
                f"with {actual}: extract it again, or pass the captures"
            )


def _read_saved_damage(frame: pl.DataFrame, options: SequenceOptions) -> NDArray[np.int32] | int:
    if "damage" not in frame.columns:
        return 0
    damage = frame["damage"].cast(pl.Int32, strict=False).fill_null(0).to_numpy()
    return damage if options.length else np.minimum(damage, 0)  # a snap length cuts only bytes


def _describe_conversions(encoded: EncodedLists, features: PacketFeatures) -> Iterator[str]:
    counts, sequences = encoded.counts, encoded.sequences
    if features.has_headers or is_header_inclusive(sequences.has_headers, sequences.layout):
        return
    if counts["split"]:
        yield (
            f"{counts['split']:,} of {counts['packets']:,} sizes "
            f"({counts['split'] / counts['packets']:.1%}) exceed {MAX_UNSPLIT_SIZE:,} B. They are "
            "assumed to be TCP segments that offloading merged, and are split as in a capture"
        )
    if counts["empty"]:
        yield f"skipped {counts['empty']:,} packet(s) without payload"
    if sequences.stored_count and sequences.stored_count < features.options.count:
        yield (
            f"its lists appear to be truncated to {sequences.stored_count} packets, but the model "
            f"reads {features.options.count}"
        )
