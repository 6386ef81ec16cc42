"""Write extracted packet sequences as CSV without Polars, which an agent on packets avoids."""

import csv
from collections.abc import Mapping
from pathlib import Path

from tcc.runtime.escaping import escape_formula
from tcc.runtime.inputs.packet_layouts import PAYLOAD_COLUMN
from tcc.runtime.stored_names import get_converter
from tcc.runtime.tables.names import EXTRACTOR_COLUMN
from tcc.runtime.traffic.extraction import Extraction, format_events
from tcc.runtime.traffic.options import SequenceOptions
from tcc.runtime.traffic.sequences import decode_lists


def write_sequences_csv(
    path: Path, extractions: Mapping[Path, Extraction], options: SequenceOptions
) -> None:
    """Write a row for each sequence, with its lists as text and an empty `label`."""
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        for index, (capture, extraction) in enumerate(extractions.items()):
            columns = _format_columns(capture, extraction, options)
            writer.writerows([list(columns)] if index == 0 else [])
            writer.writerows(zip(*columns.values(), strict=True))


def _format_columns(
    capture: Path, extraction: Extraction, options: SequenceOptions
) -> dict[str, list[object]]:
    arrays, packet_counts = decode_lists(extraction.samples, options)
    if options.gaps:
        arrays["gaps"] = arrays["gaps"].astype(float).round(3)
    columns: dict[str, list[object]] = {"label": [None] * len(packet_counts)}
    columns["file"] = [escape_formula(str(capture))] * len(packet_counts)
    columns |= {name: cells.tolist() for name, cells in format_events(extraction.events).items()}
    for name, array in arrays.items():
        pairs = zip(array.tolist(), packet_counts.tolist(), strict=True)
        columns[name] = [row[:count] for row, count in pairs]
    if options.length:
        payloads = extraction.samples[:, options.bytes_start :]
        columns[PAYLOAD_COLUMN] = [row.tobytes().hex() for row in payloads]
    columns["damage"] = extraction.events["damage"].tolist()
    return columns | {EXTRACTOR_COLUMN: [get_converter().dumps(options)] * len(packet_counts)}
