"""Classifies and converts table cells: numbers, missing values and text."""

import re

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tcc.runtime.errors import TccError

MISSING_MARKERS = ("", "-", "?", "na", "n/a", "#n/a", "null", "none", "(empty)")
_NUMBER_LIKE = r"^[-+($€£]?[\d.,][\d.,\s']*([eE][-+]?\d+)?[-)%]?$"
_NUMBER_FRAGMENT = re.compile(r"(?i)\d|inf|nan|\N{INFINITY}")
_ADDRESS_OR_LIST = r"^\d{1,3}(\.\d{1,3}){3}(,|$)|,.*,(\d{0,2}|\d{4,})$"
_ZEROS = ("0", "0.0")  # placeholders for missing text in a zero-filled table
_NUMBER_WITH_UNIT = r"^[-+]?\d[\d.,]*\s(\D+)$"
# Editors write a Unicode minus, Java an infinity sign, and nfdump SI suffixes.
_REPLACEMENTS = {"\N{MINUS SIGN}": "-", "\N{INFINITY}": "inf", " M": "e6", " G": "e9", " T": "e12"}


def has_match(cells: pl.Series, pattern: str) -> bool:
    has_few_values = len(cells) > 50_000 and cells.head(1000).n_unique() < 200
    return (cells.unique() if has_few_values else cells).str.contains(pattern).any()


def normalize_text(cells: pl.Series) -> pl.Series:
    """Strip padding and apply Unicode NFC. Empty cells become null."""
    if not has_match(cells, r"^$|^ | $|[^ -~]"):
        return cells
    cells = cells.str.strip_chars("\0\ufeff").str.replace_all("\xa0", " ", literal=True)
    return cells.str.strip_chars().str.normalize("NFC").replace("", None)


def infer_column_type(cells: pl.Series) -> pl.Series:
    """Return `cells` as numbers if all are numeric or missing, and at least one is numeric."""
    # Each Polars call has a fixed cost, which on a small table outweighs its work.
    words = (cell for cell in cells.head(8) if cell and not _NUMBER_FRAGMENT.search(cell))
    has_text = any(word.lower() not in MISSING_MARKERS for word in words)
    if not has_text and not is_invalid_number(cells.head(256)).any():
        numbers, is_invalid = _parse_numbers(cells)
        if not (is_invalid.any() or numbers.is_null().all()):
            return numbers
    return normalize_zeros(cells)


def normalize_zeros(cells: pl.Series) -> pl.Series:
    """Replace the text "0.0" with "0", since the spelling would reveal a row's source file."""
    return cells.replace("0.0", "0") if (cells == "0.0").any() else cells


def is_numeric(column: pl.Series) -> bool:
    """Return whether a column is meant to hold numbers, even if some fail to parse."""
    if column.dtype != pl.String:
        return True
    values = column.filter(~is_missing(column))
    is_zero = values.is_in(_ZEROS)
    if is_zero.any() and not is_zero.all():  # they may be placeholders, so the other values decide
        values = values.filter(~is_zero).unique()
    # Suricata writes flags as 02 and 1b: codes of one width, some of which look like numbers.
    is_hexadecimal = values.str.contains(r"^[[:xdigit:]]{2,}$").all()
    is_code = is_hexadecimal and values.str.len_bytes().n_unique() == 1
    if is_code and is_invalid_number(values).any():
        return False
    is_number_like = values.str.contains(_NUMBER_LIKE) & ~values.str.contains(_ADDRESS_OR_LIST)
    if 2 * is_number_like.sum() > len(values):
        return True
    # '3 ms' and '7 ms' are numbers with a unit; '200 OK' and '404 Not Found' are text.
    units = values.head(256).unique().str.extract(_NUMBER_WITH_UNIT)
    return len(units) > 1 and units.n_unique() == 1 and not units.has_nulls()


def cast_to_float(column: pl.Series) -> NDArray[np.float64]:
    """Return `column` as floats, with NaN for missing values."""
    if isinstance(column.dtype, pl.String):
        numbers, is_invalid = _parse_numbers(column)
        if is_invalid.any():
            row = is_invalid.arg_true()[0]
            raise TccError(
                f"column {column.name!r} is numeric, but data row {row + 1} has "
                f"{describe_invalid_number(column[row])}. Write a number like -1234.5, or "
                "leave the cell empty"
            )
        column = numbers
    return np.asarray(column.to_numpy(), np.float64)


def describe_invalid_number(cell: str) -> str:
    reason = ", whose comma could be a decimal mark, group thousands or separate repeated values"
    return repr(cell[:40]) + (reason if re.fullmatch(r"[-+]?\d+,[\d,.]+", cell) else "")


def is_invalid_number(cells: pl.Series) -> pl.Series:
    """Return a mask of the text cells that are neither a number nor missing."""
    return _parse_numbers(cells)[1]


def cast_to_text(column: pl.Series) -> pl.Series:
    """Return `column` as text. Integers have no decimal point, so 1 and 1.0 are the same label."""
    if column.dtype == pl.String:
        return column
    return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")


def is_missing(cells: pl.Series) -> pl.Series:
    if cells.dtype != pl.String:
        return cells.is_null()
    return cells.str.to_lowercase().is_in(MISSING_MARKERS).fill_null(True)


def _parse_numbers(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the numbers, and a mask of the cells that are neither a number nor missing."""
    numbers = cells.cast(pl.Float64, strict=False)
    is_parsed = numbers.null_count() == cells.null_count()
    if is_parsed or is_missing(cells.filter(numbers.is_null()).unique()).all():
        return numbers, pl.repeat(False, len(cells), eager=True)
    # Argus writes some ports in hexadecimal.
    hex_numbers = cells.str.extract("^0[xX]([0-9a-fA-F]{1,8})$").str.to_integer(base=16)
    texts = cells.str.normalize("NFKC").str.replace_many(_REPLACEMENTS)
    numbers = texts.cast(pl.Float64, strict=False).fill_null(hex_numbers.cast(pl.Float64))
    return numbers, numbers.is_null() & ~is_missing(cells)
