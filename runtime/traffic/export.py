"""Saves extracted sessions, packet sequences or flows as npz, CSV or Parquet."""

import json
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, assert_never
from zipfile import ZipFile

import numpy as np
from attrs import asdict
from numpy.typing import NDArray

from tcc.runtime.atomic import write_atomically
from tcc.runtime.errors import TccError
from tcc.runtime.escaping import escape_formula, escape_formula_cells
from tcc.runtime.tables.names import EXTRACTOR_COLUMN
from tcc.runtime.traffic.extraction import Extraction, concatenate_extractions, format_events
from tcc.runtime.traffic.moore import FLOW_FEATURES
from tcc.runtime.traffic.options import FlowOptions, Options, SequenceOptions, SessionOptions
from tcc.runtime.traffic.sequences import decode_lists

if TYPE_CHECKING:
    import polars as pl

FORMAT_VERSION = 1
_SESSION_COLUMNS = ("packets", "bytes", "incomplete")

_Columns = dict[str, NDArray[Any]]
_Classes = NDArray[np.str_] | None
_FlatOptions = SessionOptions | FlowOptions  # whose samples need no list columns


def check_destination(path: Path, options: Options | None = None) -> None:
    """Raise `TccError` unless `path` has a supported suffix and its directory exists."""
    if isinstance(options, SequenceOptions) and path.suffix.lower() != ".parquet":
        raise TccError(f"cannot write packet sequences to {path}: its name must end in .parquet")
    if path.suffix.lower() not in (".npz", ".csv", ".parquet"):
        raise TccError(f"cannot write {path}: its name must end in .npz, .csv or .parquet")
    if not path.parent.is_dir():
        raise TccError(f"cannot write {path}: there is no directory {path.parent}")


def save_extractions(
    path: Path,
    extractions: Mapping[Path, Extraction],
    labels: Mapping[Path, str] | NDArray[np.str_],
    options: Options,
) -> None:
    """Write one row per sample to `path`, with its file, endpoints, times and optional label."""
    check_destination(path, options)
    parts = list(extractions.values())
    sizes = [len(part.events) for part in parts]
    extraction = parts[0] if len(parts) == 1 else concatenate_extractions(parts)
    columns = {"file": np.repeat(list(map(str, extractions)), sizes)}
    columns |= format_events(extraction.events)
    classes = labels if isinstance(labels, np.ndarray) else None
    if isinstance(labels, Mapping) and labels:  # by file, and not by sample
        classes = np.repeat([labels[capture] for capture in extractions], sizes)
    with write_atomically(path) as temporary_path:
        if isinstance(options, SequenceOptions):
            _write_sequences(temporary_path, extraction, columns, classes, options)
        else:
            write = _write_arrays if temporary_path.suffix == ".npz" else _write_table
            write(temporary_path, extraction, columns, classes, options)


def write_csv(table: "pl.DataFrame", path: Path) -> None:
    import polars as pl

    texts = (escape_formula_cells(column) for column in table if column.dtype == pl.String)
    table.with_columns(texts).rename(escape_formula).write_csv(path)


def write_parquet(
    table: "pl.DataFrame", path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Write `table` through a buffer: Polars reports a failed footer write without its errno."""
    buffer = BytesIO()
    table.write_parquet(buffer, metadata=metadata)
    path.write_bytes(buffer.getbuffer())


def _write_arrays(
    path: Path, extraction: Extraction, columns: _Columns, classes: _Classes, options: _FlatOptions
) -> None:
    arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, "extractor": _dump_json(options)}
    match options:
        case SessionOptions():
            arrays["sessions"] = extraction.samples
        case FlowOptions():
            arrays |= {"flows": extraction.samples, "columns": FLOW_FEATURES}
        case _:
            assert_never(options)
    if classes is not None:
        arrays["labels"] = classes
    with ZipFile(path, "w") as archive:  # np.savez cannot name an array `file`
        for name, array in (arrays | columns | {"damage": extraction.events["damage"]}).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _write_table(
    path: Path, extraction: Extraction, columns: _Columns, classes: _Classes, options: _FlatOptions
) -> None:
    import polars as pl

    match options:
        case SessionOptions():
            names = [f"byte_{index}" for index in range(options.length)]
        case FlowOptions():  # the features already include packet and byte counts
            names = list(FLOW_FEATURES)
            columns = {name: columns[name] for name in columns if name not in _SESSION_COLUMNS}
        case _:
            assert_never(options)
    table = pl.DataFrame(columns).hstack(pl.DataFrame(extraction.samples, names, orient="row"))
    if classes is not None:
        table = table.with_columns(pl.Series("class", classes))
    if path.suffix == ".parquet":
        if isinstance(options, FlowOptions):
            table.insert_column(len(columns), pl.lit(_dump_json(options)).alias(EXTRACTOR_COLUMN))
        write_parquet(table, path, _create_metadata(options))
    else:
        write_csv(table, path)


def _write_sequences(
    path: Path,
    extraction: Extraction,
    columns: _Columns,
    classes: _Classes,
    options: SequenceOptions,
) -> None:
    import polars as pl

    arrays, packet_counts = decode_lists(extraction.samples, options)
    padded = pl.DataFrame(pl.Series(name, array) for name, array in arrays.items())
    lengths = pl.lit(pl.Series(packet_counts))
    series = [] if classes is None else [pl.Series("label", classes)]
    series.append(pl.Series("time", columns["start"]))
    series += padded.select(pl.all().arr.to_list().list.head(lengths)).get_columns()
    if options.length:
        payloads = extraction.samples[:, options.bytes_start :]
        series.append(pl.Series("payload", list(map(bytes, payloads)), pl.Binary))
    series += [pl.Series(name, column) for name, column in columns.items() if name != "start"]
    series.append(pl.Series("damage", extraction.events["damage"]))
    write_parquet(pl.DataFrame(series), path, _create_metadata(options))


def _create_metadata(options: Options) -> dict[str, str]:
    return {"tcc.format_version": str(FORMAT_VERSION), "tcc.extractor": _dump_json(options)}


def _dump_json(options: Options) -> str:
    return json.dumps(asdict(options, filter=lambda field, _: bool(field.eq)))
