"""Reads a table in chunks, from a file or a pipe, and infers its column types."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl
from attrs import evolve, frozen

from tcc.runtime.compression import DecompressionError
from tcc.runtime.errors import TccError
from tcc.runtime.files import SizeLimitError, check_memory
from tcc.runtime.input_stream import InputStream, open_input
from tcc.runtime.tables import cells
from tcc.runtime.tables.commas import CommaResolver
from tcc.runtime.tables.context import ReadContext
from tcc.runtime.tables.formats import read_chunks
from tcc.runtime.tables.json_records import flatten_frame
from tcc.runtime.tables.names import check_column_count, normalize_name
from tcc.runtime.tables.position import TableCursor, TablePosition

FILE_CHUNK_BYTES, STREAM_CHUNK_BYTES, STREAM_CHUNK_ROWS = 4 << 20, 1 << 18, 1 << 12
_FILE_CHUNK_CELLS = 1 << 25  # each slice of a Parquet file decodes its row groups again


class TableReadError(TccError):
    """Raised for a table that cannot be parsed. `args` are the input's name and the cause."""

    @property
    def cause(self) -> str:
        return str(self.args[1])

    def __str__(self) -> str:
        return f"cannot read {self.args[0]} as a table: {self.cause}"


@frozen(eq=False)
class ParsedTable:
    frame: pl.DataFrame  # uniquely named columns: Float64, String, or the requested lists
    has_header: bool = True
    extractor: str | None = None  # the options that `tcc extract` saved in the file, as JSON
    notes: tuple[str, ...] = ()
    omits_nulls: bool = False  # JSON has no column for a field that none of its records sets
    dropped_columns_note: str = ""  # the entry of `notes` that names the columns not in `frame`


def read_table(path: Path, list_keys: frozenset[str] = frozenset()) -> ParsedTable:
    """Read the whole table at `path`. Raise `TableReadError` on a malformed row.

    A column whose normalized name is in `list_keys` keeps its lists, whether nested or as text.
    """
    text_keys: frozenset[str] = frozenset()
    while True:
        chunk_sizes = FILE_CHUNK_BYTES, _FILE_CHUNK_CELLS
        context = ReadContext(_raise_row_error, text_keys, *chunk_sizes, list_keys)
        with open_input(path, limit_size=True) as stream, _wrap_errors(stream):
            frame, mixed_names = _concat_chunks(stream, context)
            frame = _drop_trailing_column(_convert_columns(frame, CommaResolver(context)))
        # Text such as 007 was parsed as a number in the chunks where its column was all numeric.
        keys = {normalize_name(name) for name in mixed_names if frame.schema.get(name) == pl.String}
        if text_keys or not keys or not context.delimiter:
            return _create_table(frame, context)
        text_keys = frozenset(keys)


def stream_table(
    stream: InputStream,
    number_columns: Collection[str],
    text_columns: Collection[str],
    on_bad_row: Callable[[str], None],
    list_keys: frozenset[str] = frozenset(),
    cursor: TableCursor | None = None,
) -> Iterator[ParsedTable]:
    """Yield rows as they arrive, in constant memory. A malformed row is reported and dropped.

    One chunk may not show a column's type, so the caller names the columns that it needs. The last
    table has no rows if only notes are left. With a `cursor`, reading starts at its position.
    """
    required_names = {normalize_name(name): name for name in (*number_columns, *text_columns)}
    number_keys = frozenset(map(normalize_name, number_columns))
    text_keys = frozenset(map(normalize_name, text_columns))
    context = ReadContext(on_bad_row, text_keys, STREAM_CHUNK_BYTES, list_keys=list_keys)
    start = context.start = cursor.position if cursor else context.start
    resolver = CommaResolver(context, start.has_decimal_commas, start.has_comma_lists)
    context.extractor, seen_keys = start.extractor, start.seen_keys

    def move_cursor(position: TablePosition) -> None:
        assert cursor
        cursor.position = evolve(
            position,
            seen_keys=seen_keys,
            has_decimal_commas=resolver.has_decimals,
            has_comma_lists=resolver.has_lists,
            sequences=cursor.sequences,
        )

    if cursor:
        cursor.sequences = start.sequences
        context.is_growing, context.on_position = cursor.is_growing, move_cursor
    with _wrap_errors(stream):
        for frame in read_chunks(stream, context):
            names = {normalize_name(name): name for name in frame.columns}
            missing_names = [name for key, name in required_names.items() if key not in names]
            is_first = not seen_keys
            seen_keys = seen_keys.union(names.keys() & required_names.keys())
            if context.omits_nulls and seen_keys:
                null = pl.lit(None, pl.String)
                frame = frame.with_columns(map(null.alias, missing_names))
                for key in required_names.keys() - seen_keys:
                    note = f"no row so far has {required_names[key]!r}: it counts as missing"
                    context.notes[note] = 1
            elif missing_names and (not is_first or (context.omits_nulls and not stream.is_file)):
                for _ in range(frame.height):
                    on_bad_row(f"the row lacks the column {missing_names[0]!r}")
                continue
            numbers = [name for key, name in names.items() if key in number_keys]
            frame = _drop_invalid_rows(_convert_columns(frame, resolver, numbers), numbers, context)
            if normalize_name(frame.columns[-1]) not in required_names:
                frame = _drop_trailing_column(frame)
            for rows in frame.iter_slices(STREAM_CHUNK_ROWS):
                yield _create_table(rows, context)
        if notes := context.pop_notes():
            yield ParsedTable(pl.DataFrame(), notes=notes)


def read_first_chunk(path: Path, list_keys: frozenset[str] = frozenset()) -> pl.DataFrame:
    context = ReadContext(_raise_row_error, list_keys=list_keys)
    with open_input(path) as stream, _wrap_errors(stream):
        return next(read_chunks(stream, context), pl.DataFrame())


def convert_frame(frame: pl.DataFrame, list_keys: frozenset[str] = frozenset()) -> pl.DataFrame:
    """Convert a frame in memory as if it had been read from a Parquet file."""
    context = ReadContext(_raise_row_error, list_keys=list_keys)
    return _convert_columns(flatten_frame(frame, context), CommaResolver(context))


def _create_table(frame: pl.DataFrame, context: ReadContext) -> ParsedTable:
    metadata = context.has_header, context.extractor, context.pop_notes(), context.omits_nulls
    return ParsedTable(frame, *metadata, context.dropped_columns_note)


def _raise_row_error(reason: str) -> None:
    raise TccError(reason)


@contextmanager
def _wrap_errors(stream: InputStream) -> Iterator[None]:
    try:
        yield
    except (DecompressionError, SizeLimitError):
        raise
    except (TccError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        cause = str(error).partition("\n")[0]
        raise TableReadError(stream.name, cause) from None


def _concat_chunks(stream: InputStream, context: ReadContext) -> tuple[pl.DataFrame, list[str]]:
    """Return all chunks concatenated by column name, and the names of mixed-type columns."""
    names: dict[str, str] = {}
    chunks, size_bytes, row_count = [], 0, 0
    for frame in read_chunks(stream, context):
        frame.columns = [names.setdefault(normalize_name(name), name) for name in frame.columns]
        check_column_count(len(names))
        chunks.append(frame)
        size_bytes, row_count = size_bytes + int(frame.estimated_size()), row_count + frame.height
        check_memory(stream.path, max(size_bytes, 8 * len(names) * row_count))
    if not chunks:
        raise TccError("the table has no rows")
    schemas = [chunk.schema for chunk in chunks]
    text_names = {
        name for schema in schemas for name, dtype in schema.items() if type(dtype) is pl.String
    }
    mixed_names = set()
    for index, schema in enumerate(schemas):
        columns = [chunks[index][name] for name in text_names if schema.get(name) == pl.Float64]
        if columns:
            mixed_names |= {column.name for column in columns if (column != 0).any()}
            chunks[index] = chunks[index].with_columns(map(cells.cast_to_text, columns))
    # The item type of a JSON list depends on the chunk's values.
    frame = pl.concat(chunks, how="diagonal_relaxed" if context.list_keys else "diagonal")
    if partial_names := [name for key, name in names.items() if key in context.partial_keys]:
        note = f"left out the column(s) that some headers lack: {partial_names}"
        context.dropped_columns_note, context.notes[note] = note, 1
        if not (frame := frame.drop(partial_names)).width:
            columns_text = f"each of {partial_names[:5]} is missing from some header"
            raise TccError(f"the table's header rows have no column in common: {columns_text}")
    return frame, list(mixed_names)


def _convert_columns(
    frame: pl.DataFrame, resolver: CommaResolver, number_names: Collection[str] | None = None
) -> pl.DataFrame:
    """Normalize text, resolve its commas, and convert the columns that hold only numbers."""

    def convert_column(column: pl.Series) -> pl.Series:
        is_text = normalize_name(column.name) in resolver.context.text_keys
        return cells.normalize_zeros(column) if is_text else cells.infer_column_type(column)

    list_keys = resolver.context.list_keys
    frame = _map_strings(frame, cells.normalize_text, list_keys)
    return _map_strings(resolver.resolve_commas(frame, number_names), convert_column, list_keys)


def _map_strings(
    frame: pl.DataFrame, convert: Callable[[pl.Series], pl.Series], skipped_keys: Collection[str]
) -> pl.DataFrame:
    """Apply `convert` to each text column, without the query planning cost of `with_columns`."""
    frame = frame.clone()
    for index, (name, dtype) in enumerate(zip(frame.columns, frame.dtypes, strict=True)):
        if type(dtype) is pl.String and normalize_name(name) not in skipped_keys:
            frame.replace_column(index, convert(frame.to_series(index)))
    return frame


def _drop_invalid_rows(
    frame: pl.DataFrame, number_names: Collection[str], context: ReadContext
) -> pl.DataFrame:
    schema = frame.schema
    for name in number_names:
        if type(schema[name]) is pl.String:
            is_invalid = cells.is_invalid_number(frame[name])
            for cell in frame[name].filter(is_invalid):
                value = cells.describe_invalid_number(cell)
                context.on_bad_row(f"column {name!r} must be numeric, got {value}")
            frame = frame.filter(~is_invalid)
    return frame


def _drop_trailing_column(frame: pl.DataFrame) -> pl.DataFrame:
    """Drop the unnamed, empty last column that a delimiter at the end of each line makes."""
    column = frame.to_series(-1)
    return frame[:, :-1] if column.name == f"column {frame.width}" and not column.count() else frame
