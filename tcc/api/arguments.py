"""Validates and converts API arguments. Errors name each keyword as its command-line option."""

import re
from fractions import Fraction
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from tcc.dsl.diagnostic import suggest_name
from tcc.dsl.units import UNITS, Dimension
from tcc.runtime.errors import TccError

AnyPath = str | PathLike[str]
QuantityArgument = float | str  # seconds or a fraction, or a text with a unit

_QUANTITY_PATTERN = re.compile(r"(\d{1,9}(?:\.\d{1,18})?|\.\d{1,18}) ?(\S*)")
_UNITS = UNITS | {
    "m": UNITS["min"],
    "d": (Dimension.TIME, Fraction(86_400)),
    "": (Dimension.RATIO, Fraction(1)),
}


def parse_seconds(name: str, value: QuantityArgument) -> float:
    seconds = _parse_quantity(value, Dimension.TIME)
    if seconds is None or not 0 <= seconds < float("inf"):
        raise _create_option_error(name, "a number and a unit, such as 2ms, 90s, 30m or 2h", value)
    return seconds


def parse_fraction(name: str, value: QuantityArgument) -> float:
    fraction = _parse_quantity(value, Dimension.RATIO)
    if fraction is None or not 0 <= fraction <= 1:
        raise _create_option_error(name, "a fraction from 0% to 100%, such as 5%", value)
    return fraction


def check_range(name: str, value: int | None, minimum: int, maximum: int) -> None:
    if value is not None and not (isinstance(value, Integral) and minimum <= value <= maximum):
        raise _create_option_error(name, f"an integer from {minimum:,} to {maximum:,}", value)


def check_choice(name: str, value: str | None, literal_type: Any) -> None:
    if value is not None and value not in (choices := get_args(literal_type)):
        hint = suggest_name(str(value), choices)
        raise TccError(f"{format_option(name)} does not accept {value!r}: {hint}")


def convert_path(path: AnyPath | None) -> Path | None:
    return Path(path) if path else None


def convert_label(label: str | int | None) -> str | None:
    return None if label is None else str(label)


def format_option(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse_quantity(value: QuantityArgument, expected_dimension: Dimension) -> float | None:
    if not isinstance(value, str):
        return float(value)
    match = _QUANTITY_PATTERN.fullmatch(value.strip().lower())
    if not match or match[2] not in _UNITS:
        return None
    dimension, unit_size = _UNITS[match[2]]
    return float(Fraction(match[1]) * unit_size) if dimension is expected_dimension else None


def _create_option_error(name: str, expected: str, value: object) -> TccError:
    return TccError(f"{format_option(name)} must be {expected}, got {value!r}")
