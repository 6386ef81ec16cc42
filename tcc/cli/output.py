"""Terminal output: results go to standard output, and messages to standard error.

Rich is imported lazily, because JSON and plain-text output do not need it.
"""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from tcc.runtime.escaping import escape_unprintable
from tcc.runtime.stored_names import get_converter

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table
    from rich.text import Text

Blocks = Iterator["RenderableType"]  # paragraphs and tables, in output order


def create_text(text: str, style: str = "") -> "Text":
    """Return escaped text that is never parsed as markup, since it may hold user-defined names."""
    from rich.text import Text

    return Text(escape_unprintable(text), style)


def create_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], *, is_numeric: bool = True
) -> "Table":
    from rich.box import SIMPLE_HEAD
    from rich.table import Table

    table = Table(box=SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        is_right_aligned = is_numeric and index > 0
        table.add_column(header, justify="right" if is_right_aligned else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(create_text, row))
    return table


def print_blocks(blocks: Iterable["RenderableType"]) -> None:
    """Print `blocks` in one write, escaping strings with `create_text`."""
    from rich.console import Console, Group

    escaped_blocks = (create_text(block) if isinstance(block, str) else block for block in blocks)
    Console().print(Group(*escaped_blocks), crop=False)


def print_json(value: object, indent: int | None = 2) -> None:
    """Print `value` as JSON, serializing attrs instances with their stored field names."""
    print(json.dumps(value, indent=indent, default=lambda item: get_converter().unstructure(item)))


def print_message(message: str) -> None:
    print(message, file=sys.stderr)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_message(f"warning: {warning}")
