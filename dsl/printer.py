"""Serializes settings as spec text that parses to the same settings. `formatter` lays it out."""

import os
import re
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import attrs

from tcc.dsl.annotations import get_limit_type, get_union_members
from tcc.dsl.units import SCALES, Dimension, Limit, get_dimension

_MAX_LINE_LENGTH = 100
_IDENTIFIER = re.compile(r"[^\W\d]\w*(-\w+)*")


def format_section(heading: str, settings: Any, directory: Path) -> str:
    """Format the non-default `settings` for a file in `directory`. Return "" if there are none."""
    lines = [line for line in _format_fields(settings, directory) if not line.startswith("name =")]
    separator = ", " if len(f"{heading} {{ {', '.join(lines)} }}") <= _MAX_LINE_LENGTH else "\n"
    return f"{heading} {{ {separator.join(lines)} }}\n" if lines else ""


def format_setting(field: Any, value: Any, directory: Path) -> str:
    annotation, relation = get_limit_type(field.type) or field.type, "="
    if isinstance(value, Limit):
        relation, value = "<=" if value.inclusive else "<", value.value
    return f"{field.name} {relation} {_format_value(value, directory, annotation)}"


def format_name(name: str) -> str:
    return name if _IDENTIFIER.fullmatch(name) and name != "none" else _quote_string(name)


def get_non_default_fields(record: Any) -> list[tuple[Any, Any]]:
    """Return a (field, value) pair for each field of `record` that differs from its default."""
    pairs = ((field, getattr(record, field.name)) for field in attrs.fields(type(record)))
    return [(field, value) for field, value in pairs if value != _get_default(field, record)]


def _format_fields(record: Any, directory: Path) -> list[str]:
    return [format_setting(*pair, directory) for pair in get_non_default_fields(record)]


def _get_default(field: Any, record: Any) -> Any:
    default = field.default
    if not hasattr(default, "factory"):
        return default
    return default.factory(record) if default.takes_self else default.factory()


def _format_value(value: Any, directory: Path, annotation: Any = None) -> str:
    match value:
        case None | bool():
            return str(value).lower()
        case int() | float():
            dimensions = filter(None, map(get_dimension, get_union_members(annotation)))
            return _format_exact_quantity(value, next(dimensions, Dimension.COUNT))
        case str():
            return format_name(value)
        case Path():
            return _quote_string(_relativize_path(value, directory).as_posix())
        case tuple():
            return f"[{', '.join(_format_value(item, directory) for item in value)}]"
        case Mapping():
            pairs = ([_format_value(item, directory) for item in pair] for pair in value.items())
            return f"{{ {', '.join(map(' = '.join, pairs))} }}"
    name, arguments = type(value).__name__.lower(), ", ".join(_format_fields(value, directory))
    return f"{name}({arguments})" if arguments else name


def _format_exact_quantity(value: float, dimension: Dimension) -> str:
    """Format `value` in the unit that gives the shortest exact text."""
    exact_value = Fraction(str(value))
    if dimension is Dimension.RATIO and (exact_value * 100).denominator > 1:
        return str(value)
    separator = "" if dimension in (Dimension.COUNT, Dimension.RATIO) else " "
    candidates = []
    for unit, unit_size in SCALES[dimension].items():
        digits = str(float(exact_value / unit_size)).removesuffix(".0")
        if Fraction(digits) * unit_size == exact_value:
            candidates.append(f"{digits}{separator}{unit}")
    return min(candidates, key=len)


def _relativize_path(path: Path, directory: Path) -> Path:
    """Return `path` relative to `directory` if they share an ancestor at most two levels up."""
    directory, path = directory.resolve(), path.resolve()
    is_near = any(map(path.is_relative_to, (directory, *directory.parents[:-1][:2])))
    return Path(os.path.relpath(path, directory)) if is_near else path  # so a project can move


def _quote_string(text: str) -> str:
    return f"'{text}'" if '"' in text else f'"{text}"'
