"""Read data files as shards, and encode them as a model's inputs, for training and inference."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from attrs import evolve

from tcc.runtime.errors import TccError
from tcc.runtime.inputs.arrays import read_arrays
from tcc.runtime.inputs.batch import InputBatch, check_data_files, get_extractor
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.flow_statistics import PACKET_COUNT_COLUMN, describe_bound_mismatch
from tcc.runtime.inputs.format_detection import DataFiles, find_data_files
from tcc.runtime.inputs.frames import add_omitted_columns, describe_respellings, has_fractions
from tcc.runtime.inputs.packet_layouts import LIST_KEYS
from tcc.runtime.inputs.packet_sequences import PacketFeatures
from tcc.runtime.inputs.packet_tables import create_sequence_shard, suggest_packets
from tcc.runtime.inputs.shards import Shard, parse_saved_options
from tcc.runtime.tables.read import ParsedTable, read_table
from tcc.runtime.traffic.capture import is_capture
from tcc.runtime.traffic.extraction import Extraction
from tcc.runtime.traffic.options import FlowOptions
from tcc.runtime.traffic.read import read_captures

_NO_HEADER = ". It has no header row: to follow a log, start at its top with `tail -n +1 -F`"


def read_inputs(features: Features, *paths: Path, raw: bool = False) -> Iterator[InputBatch]:
    for files in _group_paths(paths):
        warnings = check_data_files(features, files)
        for shard in read_shards(features, files):
            yield encode_batch(features, evolve(shard, notes=warnings + shard.notes), raw=raw)
            warnings = ()


def _group_paths(paths: Iterable[Path]) -> Iterator[DataFiles]:
    """Group consecutive capture files, since they may be one rotated capture."""
    for are_captures, group in groupby(paths, is_capture):
        if are_captures:
            captures = tuple(group)
            yield DataFiles(captures[0], "captures", captures)
        else:
            yield from map(find_data_files, group)


def read_shards(features: Features, files: DataFiles) -> Iterator[Shard]:
    if files.format == "captures":
        extractions = read_captures(files.paths, get_extractor(features))
        for path, extraction in zip(files.paths, extractions, strict=True):
            yield create_capture_shard(features, path, extraction)
    elif files.format == "arrays":
        yield from (shard for path in files.paths for shard in read_arrays(path))
    elif isinstance(features, PacketFeatures):
        for path in files.paths:
            yield create_sequence_shard(features, path, read_table(path, LIST_KEYS))
    else:
        yield from (create_table_shard(path, read_table(path)) for path in files.paths)


def create_capture_shard(features: Features, path: Path, extraction: Extraction) -> Shard:
    return Shard(
        path=path,
        rows=features.convert_samples(extraction.samples),
        times=extraction.events["start_ns"] / 1e9,
        extractor=features.extractor,
        extraction=extraction,
        damage=extraction.events["damage"],
        packet_counts=extraction.events["packets"],
        notes=extraction.tally.warnings,
    )


def create_table_shard(path: Path, table: ParsedTable) -> Shard:
    if (hint := suggest_packets(table)) and table.extractor:
        raise TccError(f"{path}: {hint}")
    # Fractional packet counts show that another tool has rescaled the flows that tcc extracted.
    is_rescaled = table.extractor is not None and has_fractions(table.frame, PACKET_COUNT_COLUMN)
    return Shard(
        path=path,
        rows=table.frame,
        has_header=table.has_header,
        omits_nulls=table.omits_nulls,
        extractor=None if is_rescaled else parse_saved_options(table.extractor, FlowOptions, path),
        notes=tuple(f"{path.name}: {note}" for note in (*table.notes, hint) if note),
        dropped_columns_note=table.dropped_columns_note,
    )


def encode_batch(features: Features, shard: Shard, *, raw: bool = False) -> InputBatch:
    """Check and encode `shard`. Set `raw` for a model that includes its own scaling."""
    shard = add_omitted_columns(shard, [column.name for column in features.columns])
    try:
        features.check_shard(shard)
        rows = shard.sequences.samples if shard.sequences else shard.rows
        inputs = features.encode_rows(rows, raw=raw)
    except TccError as error:
        hint = "" if shard.has_header else _NO_HEADER
        note = shard.dropped_columns_note and f" ({shard.path.name}: {shard.dropped_columns_note})"
        raise TccError(f"{shard.path}: {error}{hint}{note}") from None
    warnings = shard.notes + describe_respellings(features.columns, shard.rows)
    warnings += describe_bound_mismatch(shard, features.extractor)
    return InputBatch(shard.path, inputs, shard.rows, shard.extraction, warnings, shard.damage)
