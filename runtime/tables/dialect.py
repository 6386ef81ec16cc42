"""Finds the delimiter and the header of delimited text in its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from statistics import median_high

from attrs import frozen

from tcc.runtime.errors import TccError

_DELIMITERS = "\t;|,"  # on a tie the first wins: commas also occur inside numbers
_SAMPLE_ROWS = 50
_NUMBER = re.compile(r"[-+]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|inf(inity)?|nan)", re.IGNORECASE)
_NUMBER_LIST = re.compile(r"\s*\[[\s\[]*-?\d[\d.e+-]*[\s,|;]+-?\d")

_Sample = list[tuple[int, list[str]]]  # rows, each after the number of its last line


@frozen(kw_only=True)
class Dialect:
    delimiter: str
    quote: str | None = '"'
    directive_prefixes: tuple[str, ...] = ("```",)  # of lines that are never rows
    header: tuple[str, ...] = ()  # empty if there is none, or if directives name the columns
    padding: tuple[int, int] = (0, 0)  # unnamed columns before and after the header's
    first_row_line: int = 0
    title_line_count: int = 0


def detect_dialect(head: str, delimiters: str = _DELIMITERS) -> Dialect:
    if "#fields" in head and re.search(r"(?m)^#fields\s", head):
        return Dialect(delimiter="\t", quote=None, directive_prefixes=("#", "```"))
    if "@" in head and re.search(r"(?im)^[ \t]*@(relation|attribute)\s", head):
        body = re.sub(r"(?m)^[ \t]*[%@].*", "", head)
        if body.lstrip().startswith("{"):
            raise TccError("sparse ARFF is not supported: use Weka's SparseToNonSparse filter")
        quote = '"' if body.count('"') > body.count("'") else "'"
        return Dialect(delimiter=",", quote=quote, directive_prefixes=("%", "@", "```"))
    lines = head.split("\n")
    samples = {char: _sample_rows(lines, char) for char in delimiters if char in head}
    delimiter = max(samples, key=lambda key: _find_common_width(samples[key])[0], default="")
    rows = _truncate_at_next_table(samples.get(delimiter, []))
    if not (width := _find_common_width(rows)[1]):
        raise TccError("the file has no columns separated by commas, semicolons, tabs or '|'")
    start = _find_first_data_row(rows, width)
    headers = [row for row in rows[:start] if count_nonblank_cells(row[1]) > max(1, width // 2)]
    if len({tuple(row) for _, row in headers}) > 1:
        raise TccError(
            f"lines {headers[-2][0]} and {headers[-1][0]} both look like column names: "
            "keep one header row, with no row of units or groups"
        )
    if not headers and start and len(rows[start - 1][1]) == width == 2:
        headers = [rows[start - 1]]  # an unnamed index and one named column
    line, header = headers[0] if headers else (rows[start - 1][0] if start else 0, [])
    padding = (0, 0) if header else (0, width)
    if header and len(header) == width - 1:
        # Rows start with a row name, as R writes them, or end in a delimiter.
        padding = (1, 0) if rows[-1][1][-1].strip() else (0, 1)
    return Dialect(
        delimiter=delimiter,
        header=tuple(cell.strip() for cell in header),
        padding=padding,
        first_row_line=line,
        title_line_count=rows.index(headers[0]) if headers else start,
    )


def split_cells(lines: Iterable[str], delimiter: str, quote: str | None) -> Iterator[list[str]]:
    escape = "\\" if quote == "'" else None
    return csv.reader(
        (f"{line}\n" for line in lines),
        delimiter=delimiter,
        quotechar=quote,
        escapechar=escape,
        skipinitialspace=True,
        strict=True,
    )


def count_nonblank_cells(row: list[str]) -> int:
    return sum(map(bool, map(str.strip, row)))


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number or a list of several, and so no column name."""
    return bool(_NUMBER.fullmatch(cell.strip()) or _NUMBER_LIST.match(cell))


def _sample_rows(lines: list[str], delimiter: str) -> _Sample:
    reader, rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), _Sample()
    with suppress(csv.Error):  # an unterminated quote, which the parser will report
        for row in islice(filter(lambda row: "".join(row).strip(), reader), _SAMPLE_ROWS):
            rows.append((reader.line_num, row))
    return rows


def _truncate_at_next_table(rows: _Sample) -> _Sample:
    """Return the rows before nfdump's footer or a later header, whose widths may differ."""
    names, has_data = set[str](), False
    for index, (_, row) in enumerate(rows):
        if any(map(is_number, row)):
            has_data = len(names) > 1
        elif has_data and (row[0] == "Summary" or len(names.intersection(row)) > 1):
            return rows[:index]
        elif not has_data:
            names.update(filter(None, row))
    return rows


def _find_common_width(rows: _Sample) -> tuple[int, int]:
    """Return (row count, width) for the most common row width above 1."""
    widths = Counter(len(row) for _, row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _find_first_data_row(rows: _Sample, width: int) -> int:
    """Return the index of the first wide row with over a quarter of the median numeric cells."""
    median_count = median_high(sum(map(is_number, row)) for _, row in rows[-9:])
    for index, (_, row) in enumerate(rows):
        if 2 * len(row) <= width or count_nonblank_cells(row) < 2 or _is_numbered_header(row, rows):
            continue
        if not median_count:
            return index + 1  # in a table of text, only its position marks the header
        if 4 * sum(map(is_number, row)) > median_count:
            return index
    return len(rows)


def _is_numbered_header(row: list[str], rows: _Sample) -> bool:
    """Return whether `row` is a header of column numbers, such as pandas' 0,1,2,label."""
    digits = [int(cell) for cell in row if cell.isascii() and cell.isdigit() and len(cell) < 6]
    if len(digits) < max(3, len(row) - 3) or digits != list(range(len(digits))):
        return False
    return all(other == row for _, other in rows if other[-1] == row[-1])  # a label would recur
