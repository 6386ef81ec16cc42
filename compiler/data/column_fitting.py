"""Fit table columns or flow statistics: join the files, exclude leaks, and scale the rest."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import polars as pl
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.compiler.data.labels import find_column
from tcc.compiler.data.leakage.identifiers import find_identifier, parse_times
from tcc.compiler.data.leakage.label_proxies import compute_codes, find_label_proxy
from tcc.compiler.data.leakage.value_patterns import sample_indices
from tcc.compiler.data.reading import UNLABELLED, SelectedInputs, SourceData
from tcc.compiler.data.scaling import fit_columns
from tcc.compiler.data.split import Mask
from tcc.dsl.data_settings import Data, Table, list_names
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.flow_statistics import FlowFeatures
from tcc.runtime.inputs.frames import add_omitted_columns, get_frame, select_columns
from tcc.runtime.inputs.shards import Shard
from tcc.runtime.inputs.table_columns import TableFeatures
from tcc.runtime.tables.cells import cast_to_float, cast_to_text, is_numeric
from tcc.runtime.tables.names import normalize_name
from tcc.runtime.traffic.frames import Records
from tcc.runtime.traffic.moore import FLOW_FEATURES
from tcc.runtime.traffic.options import FlowOptions

_SAMPLE_ROWS = 20_000


@frozen(eq=False)
class ColumnFitter:
    data: SourceData
    settings: Data

    def select_inputs(self, labels: NDArray[np.int32], names: tuple[str, ...]) -> SelectedInputs:
        """Select the model's input columns, excluding each leak that is not in `accept_leaks`."""
        frame = _concatenate_tables(self.data.unsplit_shards)
        try:
            selection = self._select_columns(frame, labels, names)
        except TccError as error:
            raise TccError(f"{self.data.source.path}: {error}") from None
        rows = _append_tables(get_frame(selection.rows), self.data.held_out_shards)
        return evolve(selection, rows=rows)

    def fit_features(self, selection: SelectedInputs, is_training: Mask) -> Features:
        training_rows, scale = get_frame(selection.rows).filter(is_training), self.settings.scale
        columns = fit_columns(training_rows, scale)
        low, high, labelling = scale.low, scale.high, self.data.labelling
        if not isinstance(extractor := self.data.get_extractor(), FlowOptions):
            return TableFeatures(columns=columns, low=low, high=high, labelling=labelling)
        if (events := self.data.concatenate_events()) is not None:
            extractor = fit_link(extractor, events)
        return FlowFeatures(
            columns=columns, low=low, high=high, extractor=extractor, labelling=labelling
        )

    def _select_columns(
        self, frame: pl.DataFrame, labels: NDArray[np.int32], names: tuple[str, ...]
    ) -> SelectedInputs:
        first_file, accepted = self.data.unsplit[0], list_names(self.settings.accept_leaks)
        accepted_leaks = [find_column(first_file.header, name, "accept_leaks") for name in accepted]
        exclusions = self._find_exclusions(frame, accepted_leaks)
        labelled_rows = np.flatnonzero(labels != UNLABELLED)
        indices = labelled_rows[sample_indices(len(labelled_rows), _SAMPLE_ROWS)]
        files, times = self.data.index_files(), self.data.concatenate_times()
        is_from_captures = times is not None  # then the columns are tcc's own statistics
        leaks, columns, has_header, is_address = [], [], first_file.shard.has_header, False
        for column, sample in zip(frame, frame[indices], strict=True):
            leak = None
            if not is_from_captures:
                leak = find_identifier(
                    column, sample, has_header=has_header, follows_address=is_address
                )
                leak = leak or find_label_proxy(sample, labels[indices], names, first_file.column)
            is_address = leak is not None and leak.kind == "address" and column.dtype == pl.String
            is_used = column.name not in exclusions and (not leak or column.name in accepted_leaks)
            if leak:
                leaks.append(evolve(leak, action="accepted" if is_used else "left out"))
                exclusions.pop(column.name, None)
                if leak.kind == "time" and times is None:
                    times = parse_times(column)
                if leak.kind == "file":
                    files = compute_codes(column)
            if is_used:
                columns.append(_cast_column(column, is_numeric(column)))
        if not columns:
            raise TccError("no input columns: every column is the label, an identifier or ignored")
        rows = pl.DataFrame(columns)
        return SelectedInputs(rows, tuple(leaks), files, times, rows.columns, exclusions)

    def _find_exclusions(self, frame: pl.DataFrame, leaks: Sequence[str]) -> dict[str, str]:
        """Return the reason for each column excluded regardless of values. `leaks` are accepted."""
        source, first_file = self.data.source, self.data.unsplit[0]
        header, label, exclusions = first_file.header, first_file.column, {}
        if first_file.shard.extractor:
            other_names = (name for name in header if name not in (*FLOW_FEATURES, label))
            exclusions = dict.fromkeys(other_names, "it is not one of the flow statistics")
        elif not first_file.shard.has_header and len(header) > 10 and header[-2] == label:
            # Such as NSL-KDD's difficulty, which counts the models that classified the row right.
            exclusions = {header[-1]: "it comes after the label, in a file with no header"}
        exclusions = {name: reason for name, reason in exclusions.items() if name not in leaks}
        ignored_names = list_names(source.ignore) if isinstance(source, Table) else ()
        ignored_columns = (find_column(header, name, "ignore") for name in ignored_names)
        exclusions |= dict.fromkeys(ignored_columns, "the spec ignores it")
        keys = set(map(normalize_name, frame.columns))
        headers = (get_frame(shard.rows).columns for shard in self.data.unsplit_shards)
        partial_names = (name for name in chain(*headers) if normalize_name(name) not in keys)
        return exclusions | dict.fromkeys(partial_names, "some files lack it")


def fit_link(options: FlowOptions, events: Records) -> FlowOptions:
    """Return `options` with `trained_link` set, if all training `events` share one link type."""
    if len(links := np.unique(events["link"])) != 1:
        return options
    header_bytes = int(np.bincount(events["link_bytes"]).argmax())
    return evolve(options, trained_link=(int(links[0]), header_bytes))


def _concatenate_tables(shards: Sequence[Shard]) -> pl.DataFrame:
    headers = (get_frame(shard.rows).columns for shard in shards)
    all_names = list({normalize_name(name): name for header in headers for name in header}.values())
    frames = {shard.path: get_frame(add_omitted_columns(shard, all_names).rows) for shard in shards}
    sorted_paths = sorted(frames, key=lambda path: frames[path].width)
    # A few columns may be in only some of the files, as in CSE-CIC-IDS2018.
    has_few_extra = frames[sorted_paths[0]].width >= 0.75 * frames[sorted_paths[-1]].width
    reference_path = sorted_paths[0 if has_few_extra else -1]
    names, tables = frames[reference_path].columns, []
    for path, frame in frames.items():
        try:
            tables.append(select_columns(frame, names))
        except TccError as error:
            raise TccError(f"{path} does not match {reference_path}: {error}") from None
    by_column = zip(names, zip(*tables, strict=True), strict=True)
    return pl.DataFrame([_concatenate_column(chunks).alias(name) for name, chunks in by_column])


def _concatenate_column(chunks: Sequence[pl.Series]) -> pl.Series:
    """Concatenate `chunks`, whose types differ if one file has only dashes or only digits."""
    if len({chunk.dtype for chunk in chunks}) == 1:
        return pl.concat(chunks)
    text = pl.concat(map(cast_to_text, chunks))
    try:
        return pl.Series(cast_to_float(text)) if is_numeric(text) else text
    except TccError:
        return text  # the unreadable cell matters only if the model reads this column


def _append_tables(frame: pl.DataFrame, shards: Sequence[Shard]) -> pl.DataFrame:
    """Append the rows of `shards`, with the columns and types of `frame`."""
    frames = [frame]
    for shard in shards:
        try:
            columns = select_columns(add_omitted_columns(shard, frame.columns).rows, frame.columns)
            pairs = zip(columns, frame, strict=True)
            cast = [_cast_column(new, old.dtype != pl.String).alias(old.name) for new, old in pairs]
        except TccError as error:
            raise TccError(f"{shard.path}: {error}") from None
        frames.append(pl.DataFrame(cast))
    return pl.concat(frames)


def _cast_column(column: pl.Series, is_number: bool) -> pl.Series:
    """Cast to text or float32, so that rows are identical if the model cannot distinguish them."""
    if not is_number:
        return cast_to_text(column)
    return pl.Series(column.name, cast_to_float(column)).cast(pl.Float32)
