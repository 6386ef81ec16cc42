"""Escapes users' text, so that no terminal or spreadsheet interprets it."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

_FORMULA = r'^(["\s]*[=+\-@]|[\t\r])'
_PLAIN_NUMBER = r"[-+]?[\d.]*"  # the label -1, or Zeek's `-` for no value


def escape_unprintable(text: str) -> str:
    """Escape control characters, and the bytes of a file name that are not UTF-8."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = re.match(_FORMULA, text) and not re.fullmatch(_PLAIN_NUMBER, text)
    return f"'{text}" if is_formula else text


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and re.match(_FORMULA, text[1:]) else text


def escape_formula_cells(cells: "pl.Series") -> "pl.Series":
    formulas = cells.filter(cells.str.contains(_FORMULA)).unique()
    replacements = {text: escape_formula(text) for text in formulas}
    return cells.replace(replacements) if replacements else cells
