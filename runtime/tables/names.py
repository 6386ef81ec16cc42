"""Normalizes column names for comparison, and makes them unique."""

import re
import unicodedata
from functools import lru_cache

from tcc.runtime.errors import TccError
from tcc.runtime.escaping import unescape_formula

MAX_COLUMNS = 4096
# Holds an extract's options in every row, since other tools drop Parquet's file metadata.
EXTRACTOR_COLUMN = "tcc_extractor"


@lru_cache(2 * MAX_COLUMNS)
def normalize_name(name: str) -> str:
    """Return `name` case-folded and without separators: ' Flow Duration' gives 'flowduration'."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", unescape_formula(name)).casefold())


@lru_cache(1)
def make_unique_names(header: tuple[str, ...]) -> tuple[str, ...]:
    """Name the unnamed columns, and number duplicates as pandas does."""
    check_column_count(len(header))
    names: dict[str, str] = {}
    for number, text in enumerate(header, 1):
        stem = " ".join(text.split()) or f"column {number}"
        name = stem = re.sub(r"^(\*|\^.*\$)$", r"\1_", stem)  # Polars reads these as patterns
        suffix = 0
        while normalize_name(name) in names:
            suffix += 1
            name = f"{stem}.{suffix}"
        names[normalize_name(name)] = name
    return tuple(names.values())


def check_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise TccError(f"the table has {column_count:,} columns; the limit is {MAX_COLUMNS:,}")
