"""Edits docs/results.md, where each table is between two marker comments."""

import os
import platform
import re
from pathlib import Path

from cpuinfo import get_cpu_info

PAGE = Path(__file__).parents[2] / "docs/results.md"
_TABLE_PATTERN = r"(?<=<!-- table: {name} -->\n).*?(?=<!-- end -->)"
_NUMERIC_CELL = re.compile(r"(Over |\+|-)?\d|$")


def list_table_names(page):
    return re.findall(r"<!-- table: (\S+) -->", page.read_text(encoding="utf-8"))


def replace_table(page, name, rows):
    """Replace the table `name` with `rows`, headings first, and record the command and machine."""
    table = (
        f"{format_markdown_table(rows)}\n\n`make results ONLY={name}`, on {describe_machine()}.\n"
    )
    text = page.read_text(encoding="utf-8")
    text = re.sub(_TABLE_PATTERN.format(name=name), lambda _: table, text, count=1, flags=re.S)
    page.write_text(text, encoding="utf-8")


def format_markdown_table(rows):
    headings, *body = ([str(cell) for cell in row] for row in rows)
    numeric_flags = (all(map(_NUMERIC_CELL.match, column)) for column in zip(*body, strict=True))
    rule = "|" + "".join("--:|" if is_numeric else "---|" for is_numeric in numeric_flags)
    heading_line, *body_lines = (f"| {' | '.join(row)} |" for row in (headings, *body))
    return "\n".join([heading_line, rule, *body_lines])


def describe_machine():
    core_count = len(os.sched_getaffinity(0))
    processor = f"{core_count} core{'s' * (core_count > 1)} of an {get_cpu_info()['brand_raw']}"
    return f"{processor} with Python {platform.python_version()}"
