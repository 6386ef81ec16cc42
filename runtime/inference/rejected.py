"""Exports rejected events to a file that tcc can read back after it is labelled."""

from pathlib import Path

import numpy as np
import polars as pl
from attrs import Factory, define
from numpy.typing import NDArray

from tcc.runtime.atomic import write_atomically
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.batch import InputBatch
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.packet_export import write_sequences_csv
from tcc.runtime.tables.lists import format_lists
from tcc.runtime.tables.names import normalize_name
from tcc.runtime.traffic.export import check_destination, save_extractions, write_csv, write_parquet
from tcc.runtime.traffic.extraction import Extraction, concatenate_extractions
from tcc.runtime.traffic.options import SequenceOptions


@define
class RejectedExport:
    """Collects rejected events, with all columns of a table or the endpoints of a capture."""

    path: Path
    features: Features
    event_count: int = 0
    _captured: dict[Path, list[Extraction]] = Factory(dict)
    _tables: list[pl.DataFrame] = Factory(list)
    _sessions: list[NDArray[np.generic]] = Factory(list)

    def __attrs_post_init__(self) -> None:
        check_destination(self.path)
        suffixes = self.features.export_suffixes
        if self.path.suffix.lower() not in suffixes:
            expected = " or ".join(suffixes)
            raise TccError(f"cannot write {self.path}: its name must end in {expected}")
        if self.path.exists():
            raise TccError(f"{self.path} exists and may contain labels: choose another file name")

    @property
    def _is_csv(self) -> bool:
        return self.path.suffix.lower() == ".csv"

    def add_batch(self, batch: InputBatch, is_rejected: NDArray[np.bool_]) -> None:
        self.event_count += int(is_rejected.sum())
        if extraction := batch.extraction:
            rejects = Extraction(extraction.samples[is_rejected], extraction.events[is_rejected])
            self._captured.setdefault(batch.path, []).append(rejects)
        elif isinstance(batch.rows, pl.DataFrame):
            table = batch.rows.filter(is_rejected)
            self._tables.append(
                pl.DataFrame(list(map(format_lists, table))) if self._is_csv else table
            )
        else:
            self._sessions.append(batch.inputs[is_rejected])

    def write_file(self) -> None:
        if not self.event_count:  # no empty file is written
            return
        if self._captured and self.features.extractor:
            parts_by_path = self._captured.items()
            extractions = {path: concatenate_extractions(parts) for path, parts in parts_by_path}
            if isinstance(options := self.features.extractor, SequenceOptions) and self._is_csv:
                with write_atomically(self.path) as temporary_path:
                    write_sequences_csv(temporary_path, extractions, options)
            else:
                save_extractions(self.path, extractions, {}, options)
            return
        with write_atomically(self.path) as temporary_path:
            if self._sessions:
                np.savez(temporary_path, sessions=np.concatenate(self._sessions))
            elif temporary_path.suffix == ".csv":
                write_csv(self._build_table(), temporary_path)
            else:
                write_parquet(self._build_table(), temporary_path)

    def _build_table(self) -> pl.DataFrame:
        """Concatenate the rows, and add an empty label column if they have none."""
        table = pl.concat(self._tables, how="diagonal_relaxed")
        integral_columns = (column.cast(pl.Int64) for column in table if _is_integral(column))
        table = table.with_columns(integral_columns)
        label = self.features.labelling.column or "label"
        if normalize_name(label) in map(normalize_name, table.columns):
            return table
        return table.with_columns(pl.lit(None, pl.String).alias(label))


def _is_integral(column: pl.Series) -> bool:
    """Return whether a float column holds only integers, so that port 80 is not written as 80.0."""
    return column.dtype.is_float() and bool(((column % 1 == 0) & (column.abs() < 2**53)).all())
