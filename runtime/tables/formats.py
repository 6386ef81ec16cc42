"""Detects the format of a table from its content, and feeds the input to that format's parser."""

import csv
import io
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import TYPE_CHECKING
from zipfile import BadZipFile, ZipFile, is_zipfile

import polars as pl

from tcc.runtime.errors import TccError
from tcc.runtime.files import check_memory
from tcc.runtime.input_stream import InputStream
from tcc.runtime.tables.context import ReadContext
from tcc.runtime.tables.delimited import MAX_ROW_BYTES, parse_delimited
from tcc.runtime.tables.dialect import is_number
from tcc.runtime.tables.json_records import flatten_frame, parse_json_lines
from tcc.runtime.tables.names import EXTRACTOR_COLUMN, normalize_name

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

_BLOCK_ROWS = 1000  # of a sheet
_JSON_MEMORY_FACTOR = 8  # an array is parsed whole
_PARQUET_MAGIC, _WORKBOOK_MAGICS = b"PAR1", (b"PK\3\4", b"\xd0\xcf\x11\xe0")


def read_chunks(stream: InputStream, context: ReadContext) -> Iterator[pl.DataFrame]:
    """Yield frames of Float64 and String columns. A column's type may differ between them."""
    for frame in _select_parser(stream, context):
        if frame.height and EXTRACTOR_COLUMN in frame.columns:
            options = {*frame.drop_in_place(EXTRACTOR_COLUMN).unique().cast(pl.String)}
            if len(distinct := options | {*filter(None, [context.extractor])}) > 1:
                raise TccError(
                    f"all rows must have the same extraction options in {EXTRACTOR_COLUMN}, got "
                    + " and ".join(sorted(map(repr, distinct))[:2])
                )
            context.extractor = options.pop()
        if frame.width and frame.height:
            yield frame


def _select_parser(stream: InputStream, context: ReadContext) -> Iterator[pl.DataFrame]:
    start = context.start
    if start.format != "parquet":
        stream.skip_to(start.offset)
    if start.format == "json":
        context.omits_nulls = True
        return parse_json_lines(_read_blocks(stream, context), context, start.line_count)
    if start.format == "delimited":
        return parse_delimited(_read_blocks(stream, context), context, is_file=stream.is_file)
    if (magic := stream.peek(4)) == _PARQUET_MAGIC or magic in _WORKBOOK_MAGICS:
        _check_complete(context)
        return (_parse_parquet if magic == _PARQUET_MAGIC else _parse_workbook)(stream, context)
    return _parse_text(stream, context)


def _check_complete(context: ReadContext) -> None:
    if context.is_growing:
        raise TccError("only delimited text and JSON lines can be read while they grow")


def _parse_parquet(stream: InputStream, context: ReadContext) -> Iterator[pl.DataFrame]:
    with stream.spool_to_file() as path, path.open("rb") as file:
        context.extractor = pl.read_parquet_metadata(file).get("tcc.extractor")
        scan = pl.scan_parquet(path.absolute(), glob=False)
        row_count = context.chunk_cells // max(len(scan.collect_schema()), 1) + 1
        for offset in count(context.start.offset, row_count):
            yield flatten_frame(frame := scan.slice(offset, row_count).collect(), context)
            context.offset = offset + frame.height
            context.report_position("parquet")
            if frame.height < row_count:
                return


def _parse_text(stream: InputStream, context: ReadContext) -> Iterator[pl.DataFrame]:
    head, line_count = b"", 0
    while not head.strip(BOM_UTF8 + b"[{ \t\r\n") and len(head) < MAX_ROW_BYTES:
        if not (data := stream.read_chunk(1 << 16)):
            break
        head = (head + data).removeprefix(BOM_UTF8)
        blank_end = head.rfind(b"\n", 0, len(head) - len(head.lstrip())) + 1
        head, line_count = head[blank_end:], line_count + head.count(b"\n", 0, blank_end)
    if head.count(b"\0", 0, 1024) > 4:
        raise TccError("the file is not UTF-8 text. Save a spreadsheet as 'CSV UTF-8'")
    stream.unread_bytes(head)
    context.omits_nulls = bool(re.match(rb'((//|```).*\n)*[\s\[]*{\s*["}]', head))
    blocks = _read_blocks(stream, context)
    if context.omits_nulls and head.lstrip().startswith(b"["):
        _check_complete(context)
        with stream.spool_to_file() as path, path.open("rb") as file:
            check_memory(stream.path, _JSON_MEMORY_FACTOR * path.stat().st_size)
            text = file.read().removeprefix(BOM_UTF8)
        yield flatten_frame(pl.read_json(text, infer_schema_length=None), context)
    elif context.omits_nulls:
        yield from parse_json_lines(blocks, context, line_count)
    elif head.strip():
        yield from parse_delimited(blocks, context, is_file=stream.is_file, line_count=line_count)
    elif stream.is_file:
        raise TccError("the file is empty")


def _read_blocks(stream: InputStream, context: ReadContext) -> Iterator[bytes]:
    """Yield the input in blocks of whole lines, with CR and CRLF line endings converted to LF."""
    remainder, follows_return, is_oversized = b"", False, False
    extra_bytes = context.start.buffered_bytes
    while data := stream.read_chunk(context.chunk_bytes + extra_bytes):
        extra_bytes = 0
        data, follows_return = data.removeprefix(b"\n" * follows_return), data.endswith(b"\r")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if is_oversized:
            data = b"".join(data.partition(b"\n")[1:])
            is_oversized = not data
        end = data.rfind(b"\n") + 1
        if len(remainder) + (data.find(b"\n") if end else len(data)) > MAX_ROW_BYTES:
            context.on_bad_row(f"a line exceeds the limit of {MAX_ROW_BYTES >> 20} MiB")
            stream.unread_bytes(data)
            remainder, follows_return, is_oversized = b"", False, True
        elif end:
            context.buffered_bytes = len(data) - end
            context.offset = stream.offset - context.buffered_bytes
            yield b"".join((remainder, memoryview(data)[:end]))
            remainder = data[end:]
        else:
            remainder += data
    if context.is_growing:
        return
    if remainder.strip() and stream.is_stopped() and not stream.is_file:
        context.on_bad_row("its line was incomplete when reading stopped")
    elif remainder:
        context.offset = None  # the line may yet be completed
        yield remainder + b"\n"


def _parse_workbook(stream: InputStream, context: ReadContext) -> Iterator[pl.DataFrame]:
    """Yield frames from the visible sheets that hold numbers. Raise if their columns differ."""
    first_sheet, first_keys = "", None
    for sheet in _read_sheets(stream, context):
        context.delimiter = ","
        for frame in parse_delimited(_convert_to_csv(sheet), context, is_file=True):
            keys = set(map(normalize_name, frame.columns))
            if first_keys is None:
                first_sheet, first_keys = sheet.name, keys
            elif sheet.name != first_sheet and keys != first_keys:
                raise TccError(
                    f"the sheets {first_sheet!r} and {sheet.name!r} have different columns: "
                    "hide or delete the sheets that are not the data. Only one of them has "
                    f"the column {min(keys ^ first_keys)!r} (name normalized)"
                )
            yield frame


def _read_sheets(stream: InputStream, context: ReadContext) -> Iterator["CalamineSheet"]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with stream.spool_to_file() as path, path.open("rb") as file:
            if is_zipfile(path):
                with ZipFile(path) as archive:
                    check_memory(path, sum(member.file_size for member in archive.infolist()))
            workbook = CalamineWorkbook.from_filelike(file)
        for metadata in workbook.sheets_metadata:
            sheet = workbook.get_sheet_by_name(metadata.name)
            rows = islice(sheet.iter_rows(), _BLOCK_ROWS) if sheet.width > 1 else ()
            has_data = len(workbook.sheet_names) == 1 or any(
                is_number(str(cell)) for cell in chain.from_iterable(rows)
            )
            if sheet.width and has_data and metadata.visible == SheetVisibleEnum.Visible:
                yield sheet
            elif sheet.width:
                context.notes[f"skipped {{}} sheet, hidden or without numbers: {sheet.name!r}"] = 1
    except (CalamineError, BadZipFile, NotImplementedError, UnicodeError) as error:
        message = f"not a readable workbook ({error}). If the file is a ZIP archive, unpack it"
        raise TccError(message) from None


def _convert_to_csv(sheet: "CalamineSheet") -> Iterator[bytes]:
    """Yield `sheet` as blocks of CSV, so that the rules of delimited text apply to it."""
    rows = sheet.iter_rows()
    while block := list(islice(rows, _BLOCK_ROWS)):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_format_cell, row) for row in block)
        yield text.getvalue().replace("\r", "").encode()


def _format_cell(cell: object) -> object:
    return int(cell) if isinstance(cell, bool | float) and cell % 1 == 0 else cell
