"""Fit the packet-sequence representation, from captures or from tables of packet lists."""

import numpy as np
import polars as pl
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.compiler.data.labels import LabelledShard
from tcc.compiler.data.leakage.identifiers import parse_times
from tcc.compiler.data.reading import SelectedInputs, SourceData
from tcc.compiler.data.session_fitting import audit_bytes, fit_truncation
from tcc.compiler.data.split import Mask
from tcc.dsl.data_settings import Data
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.frames import get_frame
from tcc.runtime.inputs.packet_evidence import is_header_inclusive
from tcc.runtime.inputs.packet_layouts import NFSTREAM
from tcc.runtime.inputs.packet_sequences import PacketFeatures
from tcc.runtime.inputs.shards import NO_PAYLOAD, TRUNCATED_LIST, Shard
from tcc.runtime.tables.cells import cast_to_text
from tcc.runtime.tables.names import normalize_name
from tcc.runtime.traffic.options import SequenceOptions
from tcc.runtime.traffic.sequences import decode_sizes

MAX_TRUNCATED_FRACTION = 0.1  # of the rows, whose lists end before `count` packets
# In order of precedence. The last ones are CESNET's, NEMEA's and NFStream's.
_TIME_COLUMNS = (
    *("time", "timestamp", "ts", "start", "start_time"),
    *("TIME_FIRST", "time TIME_FIRST", "bidirectional_first_seen_ms"),
)
_FILE_COLUMNS = ("file", "capture")


@frozen(eq=False)
class PacketFitter:
    unfitted: PacketFeatures
    data: SourceData
    settings: Data

    def select_inputs(self, labels: NDArray[np.int32], names: tuple[str, ...]) -> SelectedInputs:
        """Select whole rows, and report the leaking ranges of the `bytes` input."""
        data, options = self.data, self.unfitted.options
        rows = np.vstack(list(map(_get_samples, data.unsplit_shards + data.held_out_shards)))
        payloads = rows[:, options.bytes_start :]
        leaks = audit_bytes(payloads, labels, names, data, self.settings) if options.length else ()
        files, times = data.index_files(), data.concatenate_times()
        if (column := _concatenate_column(data, _TIME_COLUMNS)) is not None:
            times = parse_times(column)
        if (column := _concatenate_column(data, _FILE_COLUMNS)) is not None:
            files = column.rank("dense").fill_null(0).to_numpy().astype(np.intp)
        return SelectedInputs(rows, leaks, files, times)

    def fit_features(self, selection: SelectedInputs, is_training: Mask) -> PacketFeatures:
        features = evolve(self.unfitted, labelling=self.data.labelling)
        shards = self.data.unsplit_shards
        if all(shard.extractor for shard in shards + self.data.held_out_shards):
            options = self.data.get_extractor()
            assert isinstance(options, SequenceOptions)
            start = options.bytes_start
            payloads = [evolve(shard, rows=_get_samples(shard)[:, start:]) for shard in shards]
            return evolve(features, options=fit_truncation(options, payloads))
        tables = [shard.sequences for shard in shards if shard.sequences and not shard.extractor]
        if tables:
            layout, has_headers = tables[0].layout, _detect_headers(self.data)
            features = evolve(features, origin="table", layout=layout, has_headers=has_headers)
            first_headers = filter(None, (table.first_header for table in tables))
            features = evolve(features, first_header=next(first_headers, None))
        for shard in shards + self.data.held_out_shards:
            try:
                if features.has_headers and not shard.sequences:
                    raise TccError(features.describe_headers())
                features.check_shard(shard)
            except TccError as error:
                raise TccError(f"{shard.path} does not match {shards[0].path}: {error}") from None
        return features


def prepare_sequences(data: SourceData, options: SequenceOptions) -> SourceData:
    """Return `data` with notes on its tables, and with no label on a row that has no payload.

    Raise if the tables store too few packets for `options.count`.
    """
    shards = [shard for shard in data.unsplit_shards + data.held_out_shards if shard.sequences]
    if not shards:
        return data
    for shard in shards:
        _check_stored_count(shard, options)
    damage = np.concatenate([shard.damage for shard in shards if shard.damage is not None])
    notes = []
    if row_count := np.count_nonzero(damage == NO_PAYLOAD):
        notes.append(f"{row_count:,} rows have no packet with payload, and count as unlabelled")
    if row_count := np.count_nonzero(damage == TRUNCATED_LIST):
        notes.append(f"{row_count:,} rows are truncated before packet {options.count}")
    if _detect_headers(data):
        notes.append(
            "the sizes include headers, which cannot be subtracted exactly, so a build takes only "
            "tables from the same tool with the same settings, and no captures. NFStream writes "
            "payload sizes with accounting_mode=3"
        )
    elif not any((_decode_sizes(shard, options) < 0).any() for shard in shards):
        notes.append(
            "no packet is from a server, so a build will not match captures of both directions: "
            "add a `directions` column, or make the server's sizes negative"
        )
    unsplit, validation, test = (
        list(map(_unlabel_empty_rows, files))
        for files in (data.unsplit, data.validation, data.test)
    )
    return evolve(data, unsplit=unsplit, validation=validation, test=test, notes=data.notes + notes)


def _check_stored_count(shard: Shard, options: SequenceOptions) -> None:
    assert shard.sequences
    is_truncated, limit = np.asarray(shard.damage) == TRUNCATED_LIST, shard.sequences.stored_count
    if is_truncated.mean() > MAX_TRUNCATED_FRACTION:
        packet_counts = np.count_nonzero(_decode_sizes(shard, options)[is_truncated], axis=1)
        limit = int(np.sort(packet_counts)[int(MAX_TRUNCATED_FRACTION * len(is_truncated))])
    elif shard.extractor or is_truncated.any() or not limit or limit >= options.count:
        return
    is_nfstream = shard.sequences.layout == NFSTREAM.name
    alternative = ", or raise NFStream's splt_analysis" if is_nfstream else ""
    raise TccError(
        f"the spec reads {options.count} packets, but {shard.path} stores only {limit} for many of "
        f"its longer sessions: use --set data.source.count={max(limit, 1)}{alternative}"
    )


def _detect_headers(data: SourceData) -> bool:
    """Return whether the training sizes include headers, by the first table that shows it."""
    tables = [shard.sequences for shard in data.unsplit_shards if shard.sequences]
    detected = next((table.has_headers for table in tables if table.has_headers is not None), None)
    return bool(tables) and is_header_inclusive(detected, tables[0].layout)


def _unlabel_empty_rows(file: LabelledShard) -> LabelledShard:
    if file.shard.damage is None or not len(
        rows := np.flatnonzero(file.shard.damage == NO_PAYLOAD)
    ):
        return file
    return evolve(file, labels=file.labels.clone().scatter(rows, None))


def _get_samples(shard: Shard) -> NDArray[np.uint8]:
    return shard.sequences.samples if shard.sequences else np.asarray(shard.rows)


def _decode_sizes(shard: Shard, options: SequenceOptions) -> NDArray[np.int32]:
    return decode_sizes(_get_samples(shard)[:, : options.gaps_start])


def _concatenate_column(data: SourceData, aliases: tuple[str, ...]) -> pl.Series | None:
    """Return the column that has one of `aliases` in every unsplit table, or None."""
    chunks = []
    for shard in data.unsplit_shards:
        frame = get_frame(shard.rows) if shard.sequences else pl.DataFrame()
        names = {normalize_name(name): name for name in frame.columns}
        if not (key := next((key for key in map(normalize_name, aliases) if key in names), None)):
            return None
        chunks.append(frame[names[key]])
    return pl.concat(
        chunks if len({chunk.dtype for chunk in chunks}) == 1 else map(cast_to_text, chunks)
    )
