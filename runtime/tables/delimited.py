"""Parses CSV, TSV, ARFF and Zeek logs.

Polars parses every chunk that holds nothing but regular rows. Any other chunk is split, and
the csv module parses the few lines around each header, footer, directive or malformed row.
"""

import csv
import re
from collections.abc import Iterator
from itertools import chain, compress, count, pairwise

import numpy as np
import polars as pl

from tcc.runtime.errors import TccError
from tcc.runtime.tables.cells import MISSING_MARKERS
from tcc.runtime.tables.context import ReadContext
from tcc.runtime.tables.dialect import (
    Dialect,
    count_nonblank_cells,
    detect_dialect,
    is_number,
    split_cells,
)
from tcc.runtime.tables.names import make_unique_names, normalize_name
from tcc.runtime.tables.position import DelimitedState

MAX_ROW_BYTES = 4 << 20
_HEAD_BYTES = 1 << 18
_SCHEMA_BYTES = 1 << 12  # of the first rows, which show the columns that are plain numbers
_MIN_SPLIT_BYTES = 1 << 14
_MAX_TITLE_LINES = 20  # on a pipe
_MAX_PIPE_CELL_LINES, _MAX_FILE_CELL_LINES = 32, 10_000  # then a quote counts as unmatched
_FOOTER = (
    r"(?i)^(summary|(grand )?totals?|sum|average|mean|end of|generated|exported|no match\w*"
    r"|\(?[\d,]+ (rows?|records?|flows?|packets?|lines?))\b|^#"
)
_NUMBER_OR_LIST = r"^ *(-?\d[\d.,]* *$|\[[ \[]*-?\d)"
_TOTALS = re.compile(r"(?i)(grand )?totals?:?|sum|average|mean")
_ARFF_ATTRIBUTE = re.compile(r"""(?i)@attribute\s+(?:'([^']*)'|"([^"]*)"|([^\s{,]+))""")


def parse_delimited(
    blocks: Iterator[bytes], context: ReadContext, *, is_file: bool, line_count: int = 0
) -> Iterator[pl.DataFrame]:
    """Yield frames parsed from `blocks` of whole lines. `line_count` offsets the line numbers."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    max_cell_lines = _MAX_FILE_CELL_LINES if is_file else _MAX_PIPE_CELL_LINES
    if state := context.start.delimited:
        parser = _DelimitedParser(state.dialect, context, context.start.line_count, max_cell_lines)
        parser.restore_state(state)
        yield from parser.parse_blocks(blocks)
        return
    head = b""
    for block in blocks:
        head += block
        if len(head) > _HEAD_BYTES or (not is_file and _has_first_row(head)):
            break
    else:
        if context.is_growing:
            return
    sample = head[: head.find(b"\n", _HEAD_BYTES) + 1 or None].decode(errors="replace")
    dialect = detect_dialect(sample, *filter(None, [context.delimiter]))
    context.notes["skipped {} line(s) of text above the table"] += dialect.title_line_count
    parser = _DelimitedParser(dialect, context, line_count + dialect.first_row_line, max_cell_lines)
    # IoT-23 appended its labels to Zeek's columns with three spaces, not a tab.
    parser.has_spaced_fields = dialect.quote is None and bool(re.search(r"#fields\t.*   ", sample))
    body = head.split(b"\n", dialect.first_row_line)[-1]
    split_offset = body.find(b"\n", _SCHEMA_BYTES) + 1
    yield from parser.parse_block(parser.convert_spaces(body[:split_offset]))
    yield from parser.parse_blocks(chain([body[split_offset:]], blocks))


def _has_first_row(head: bytes) -> bool:
    """Return whether `head` includes a table's first row, or exceeds `_MAX_TITLE_LINES`."""
    text = head.decode(errors="replace")
    rows = re.findall(r"(?m)^[ \t]*[^#@%\s].*", text)
    try:
        body = text.split("\n", detect_dialect(text).first_row_line)[-1]
    except TccError:
        body = ""
    return len(rows) > _MAX_TITLE_LINES or bool(rows and body and re.search(r"\d", rows[-1]))


class _DelimitedParser:
    def __init__(
        self, dialect: Dialect, context: ReadContext, line_count: int, max_cell_lines: int
    ) -> None:
        self._dialect, self._context = dialect, context
        self._line_count, self._max_cell_lines = line_count, max_cell_lines
        self._pending_lines: list[str] = []  # from the start of a row whose quote is still open
        self._attributes: list[str] = []
        self._footer: list[list[str]] = []
        self._totals: list[list[str]] = []  # held back: they are data if data follows them
        self._data_words: set[str] = set()  # first cells such as `Total` that proved to be data
        self._has_numbers = False
        self._schema: dict[str, type[pl.DataType]] = {}
        self._set_header(list(dialect.header))
        self.has_spaced_fields = False
        context.delimiter = dialect.delimiter
        context.has_header = bool(dialect.header) or not self._schema

    def export_state(self) -> DelimitedState:
        return DelimitedState(
            dialect=self._dialect,
            has_spaced_fields=self.has_spaced_fields,
            has_header=self._context.has_header,
            header=self._header,
            text_names=[name for name, dtype in self._schema.items() if dtype is pl.String],
            has_rows=self._has_rows,
            has_numbers=self._has_numbers,
            data_words=set(self._data_words),
            attributes=list(self._attributes),
            pending_lines=list(self._pending_lines),
            footer=list(self._footer),
            totals=list(self._totals),
        )

    def restore_state(self, state: DelimitedState) -> None:
        self._set_header(state.header)
        self._schema |= dict.fromkeys(state.text_names, pl.String)
        self.has_spaced_fields, self._context.has_header = state.has_spaced_fields, state.has_header
        self._has_rows, self._has_numbers = state.has_rows, state.has_numbers
        self._data_words, self._attributes = set(state.data_words), list(state.attributes)
        self._pending_lines = list(state.pending_lines)
        self._footer, self._totals = list(state.footer), list(state.totals)

    def convert_spaces(self, block: bytes) -> bytes:
        return block.replace(b"   ", b"\t") if self.has_spaced_fields else block

    def parse_blocks(self, blocks: Iterator[bytes]) -> Iterator[pl.DataFrame]:
        """Parse the rest of the input, and report the position after each block."""
        for block in blocks:
            yield from self.parse_block(self.convert_spaces(block))
            if self._context.on_position:
                self._context.report_position("delimited", self._line_count, self.export_state())
        if not self._context.is_growing:
            yield from self.parse_lines(b"", is_final=True)

    def parse_block(self, data: bytes) -> Iterator[pl.DataFrame]:
        if not self._pending_lines and (not data or data.isspace()):
            self._line_count += data.count(b"\n")
        elif (frame := self._parse_regular_rows(data)) is not None:
            yield frame
        elif len(data) > _MIN_SPLIT_BYTES and len(parts := self._split_block(data)) > 1:
            for part in parts:
                yield from self.parse_block(part)
        else:
            yield from self.parse_lines(data)

    def _split_block(self, data: bytes) -> list[bytes]:
        """Split `data` around its directives and repeated headers if they are few, or in half."""
        prefixes = "|".join(map(re.escape, filter(None, self._special_prefixes))).encode()
        matches = re.finditer(rb"\n(?:%b).*(?:\n(?:%b).*)*" % (prefixes, prefixes), data)
        offsets = [offset + 1 for match in matches for offset in match.span()]
        if not 0 < len(offsets) < len(data) / 4096:
            offsets = [data.find(b"\n", len(data) // 2) + 1]
        return [data[start:end] for start, end in pairwise([0, *offsets, len(data)]) if start < end]

    def _parse_regular_rows(self, data: bytes) -> pl.DataFrame | None:
        """Parse `data` with Polars. Return None unless every line is blank or a regular row."""
        delimiter, quote, width = self._dialect.delimiter, self._dialect.quote, len(self._schema)
        array = np.frombuffer(data, np.uint8)
        line_count = int(np.count_nonzero(array == ord("\n")))
        has_quotes = quote is not None and quote.encode() in data
        if (
            self._pending_lines
            or self._footer
            or self._totals
            or not self._has_rows
            or line_count * width > 4 * len(data)  # Polars would fill memory with null cells
            or (has_quotes and b" " in data and f"{delimiter} {quote}".encode() in data)
            or (has_quotes and quote == "'" and b"\\" in data)
            or (self._has_numbered_header and self._special_prefixes[0].encode() in data)
        ):
            return None
        try:
            frame = pl.read_csv(
                data.lstrip(b"\n"),
                has_header=False,
                schema=self._schema,
                separator=delimiter,
                quote_char=quote,
                encoding="utf8-lossy",
            )
        except (pl.exceptions.PolarsError, OSError):  # OSError: it detected the text as zlib data
            return None
        if frame.to_series(-1).has_nulls():  # Polars pads blank lines and short rows with nulls
            if all(frame.null_count().row(0)):
                frame = frame.filter(pl.any_horizontal(pl.all().is_not_null()))
            is_delimiter = array == ord(delimiter)
            if has_quotes and quote:
                is_delimiter &= ~np.logical_xor.accumulate(array == ord(quote))
            if np.count_nonzero(is_delimiter) != frame.height * (width - 1):
                return None
        if self._may_have_non_data_rows(frame):
            return None
        self._line_count += line_count
        return frame

    def _may_have_non_data_rows(self, frame: pl.DataFrame) -> bool:
        """Return whether a row of `frame` may be a header, a footer or an empty line."""
        column = frame.to_series(0)
        pattern = "|^".join([_FOOTER, *self._dialect.directive_prefixes, "\ufeff"])
        if column.dtype == pl.String and column.str.strip_chars_start().str.contains(pattern).any():
            return True
        columns = zip(self._schema.values(), frame, strict=True)
        if any(dtype is pl.Float64 and not cells.has_nulls() for dtype, cells in columns):
            return False
        has_number = pl.any_horizontal(
            pl.col(pl.Float64).is_not_null(), pl.col(pl.String).str.contains(_NUMBER_OR_LIST)
        )
        return not frame.select(has_number.fill_null(False).all()).item()

    def parse_lines(self, data: bytes, *, is_final: bool = False) -> Iterator[pl.DataFrame]:
        """Parse `data` line by line. After a malformed row, resume on the next line."""
        delimiter, quote = self._dialect.delimiter, self._dialect.quote
        lines = self._pending_lines + data.decode(errors="replace").split("\n")[:-1]
        rows: list[list[str]] = []
        end, self._pending_lines = 0, []
        for start in filter(lambda index: index >= end, compress(count(), lines)):
            line = lines[start] = lines[start].removeprefix("\ufeff")  # of a concatenated file
            end, header, reason = start + 1, None, ""
            if line.lstrip().startswith(self._dialect.directive_prefixes):
                header = self._parse_directive(line.strip())
            else:
                cells = line.split(delimiter)
                if quote and quote in line:
                    limit = min(len(lines), start + self._max_cell_lines)
                    indices = iter(range(start, limit))
                    try:
                        cells = next(split_cells(map(lines.__getitem__, indices), delimiter, quote))
                        end = next(indices, limit)
                    except csv.Error as error:
                        may_continue = not is_final and limit - start < self._max_cell_lines
                        if may_continue and "end of data" in str(error):
                            self._pending_lines = lines[start:]
                            break
                        cells, reason = [], f"has a stray quote or an unterminated cell ({error})"
                if any(cells := list(map(str.strip, cells))):
                    header, reason = self._add_row(cells, rows)
            if reason:
                self._context.on_bad_row(f"line {self._line_count + start + 1} {reason}")
            if header and header != self._header:
                yield from self._build_frame(rows)
                self._set_header(header)
                rows = []
        self._line_count += len(lines) - len(self._pending_lines)
        if is_final:
            self._skip_totals()
        yield from self._build_frame(rows)

    def _parse_directive(self, line: str) -> list[str] | None:
        """Return the header that a Zeek or ARFF directive completes, if any."""
        if line.startswith("#fields"):
            return line.split()[1:]
        if attribute := _ARFF_ATTRIBUTE.match(line):
            self._attributes.append("".join(attribute.groups("")))
        elif line.rstrip(" \t,").lower() == "@data":
            header, self._attributes = self._attributes, []
            return header
        return None

    def _add_row(self, cells: list[str], rows: list[list[str]]) -> tuple[list[str] | None, str]:
        """Append `cells` to `rows` if they are data. Return (new header or None, error or "")."""
        width, notes = len(self._schema), self._context.notes
        footer, self._footer = self._footer, []
        if cells == self._header:
            notes["skipped {} repeated header row(s)"] += 1
            self._skip_totals()
        elif self._may_be_totals(cells):
            self._totals.append(cells)
        elif self._is_footer(cells, footer):
            self._footer = [] if cells[0][:1] == "#" else [*footer[-1:], cells]
            notes["skipped {} footer or comment line(s)"] += 1
        elif self._is_header(cells):
            notes["followed {} changed header row(s)"] += 1
            return cells, ""
        elif not width:
            return None, "precedes the #fields or @data line"
        elif any(overflow := cells[width:]):
            if self._is_header(overflow):
                names = (name for name in self._header if cells[width - 1].endswith(name))
                first_name = max(names, key=len, default="")
                return [first_name, *overflow], "runs into the next file's header"
            return None, f"has {len(cells)} cells, but the table has {width} columns"
        elif len(cells) < width:
            return None, f"has {len(cells)} of the {width} cells that a row needs"
        elif all(cell.lower() in MISSING_MARKERS for cell in cells):
            notes["skipped {} row(s) with only missing values"] += 1
        else:
            if self._totals:
                rows += self._release_totals(cells)
            rows.append(cells[:width])
            self._has_numbers = self._has_numbers or sum(map(is_number, cells)) > 1
        return None, ""

    def _may_be_totals(self, cells: list[str]) -> bool:
        """Return whether `cells` may be a totals row. A full row whose label recurs is data."""
        if not _TOTALS.fullmatch(cells[0]):
            return False
        is_data = cells[0] in self._data_words or any(row[0] == cells[0] for row in self._totals)
        return not (is_data and len(cells) == len(self._schema))

    def _release_totals(self, next_row: list[str]) -> list[list[str]]:
        """Remove and return the pending totals rows that are data: none if column 1 is numeric."""
        candidates = [] if is_number(next_row[0]) else self._totals
        data_rows = [row for row in candidates if len(row) == len(self._schema)]
        self._data_words.update(row[0] for row in data_rows)
        self._totals = [row for row in self._totals if row not in data_rows]
        self._skip_totals()
        return data_rows

    def _skip_totals(self) -> None:
        self._context.notes["skipped {} row(s) of totals"] += len(self._totals)
        self._totals = []

    def _is_footer(self, cells: list[str], footer: list[list[str]]) -> bool:
        """Return whether `cells` are a footer line, given up to two earlier lines in `footer`."""
        # nfdump follows this title with a header and one row, which may be as wide as the data.
        if footer and footer[0][0] == "Summary" and not any(map(is_number, [*footer, cells][1])):
            return True
        if not (re.match(_FOOTER, cells[0]) or (footer and cells[0][:1].isalpha())):
            return False
        is_padded = 2 * count_nonblank_cells(cells) <= len(cells) and not any(map(is_number, cells))
        return (len(cells) < len(self._schema) or is_padded) and not self._is_header(cells)

    def _is_header(self, cells: list[str]) -> bool:
        """Return whether `cells` share half the header's names, or are names in a numeric table."""
        if not self._dialect.header or any(map(is_number, cells)):
            return False
        keys = set(map(normalize_name, filter(None, cells)))
        current_keys = set(map(normalize_name, filter(None, self._header)))
        shared_count = len(keys & current_keys)
        if shared_count > 1 and 2 * shared_count >= min(len(keys), len(current_keys)):
            return True
        are_names = all(
            re.match(r"[^\W\d]", cell) and cell.lower() not in MISSING_MARKERS for cell in cells
        )
        return self._has_numbers and are_names and len(keys) == len(cells) >= len(current_keys)

    def _set_header(self, header: list[str]) -> None:
        self._skip_totals()
        left_pad, right_pad = self._dialect.padding
        names = make_unique_names(("",) * left_pad + tuple(header) + ("",) * right_pad)
        keys = list(map(normalize_name, names))
        if self._schema:
            self._context.partial_keys |= set(keys) ^ set(map(normalize_name, self._schema))
        text_keys = self._context.text_keys | self._context.list_keys
        self._schema = {
            name: pl.String if key in text_keys else pl.Float64
            for name, key in zip(names, keys, strict=True)
        }
        self._header, self._has_rows = header, False
        self._has_numbered_header = any(map(is_number, header))
        header_line = self._dialect.delimiter.join(header)
        self._special_prefixes = header_line, *self._dialect.directive_prefixes

    def _build_frame(self, rows: list[list[str]]) -> Iterator[pl.DataFrame]:
        """Yield `rows` as a frame. A column with a non-numeric cell is text from then on."""
        if rows:
            cells = [[cell or None for cell in row] for row in rows]
            texts = pl.DataFrame(cells, dict.fromkeys(self._schema, pl.String), orient="row")
            numbers = texts.cast(pl.Float64, strict=False)
            for text, number in zip(texts, numbers, strict=True):
                if number.null_count() > text.null_count():
                    self._schema[text.name] = pl.String
            self._has_rows = True
            yield pl.DataFrame(
                (texts if dtype is pl.String else numbers)[name]
                for name, dtype in self._schema.items()
            )
