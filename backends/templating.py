"""Renders C templates, and formats values and user text as C."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

_MAX_LINE_LENGTH = 100


def create_renderer(*directories: Path) -> Callable[..., str]:
    """Return a function `render(template, **variables)` for the templates in `directories`."""
    environment = Environment(
        loader=FileSystemLoader([*directories, Path(__file__).parent / "templates"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        extensions=["jinja2.ext.do"],
    )
    environment.filters |= {"comment": _escape_comment, "string_literal": _format_string_literal}
    environment.filters |= {"assembly": _format_assembly, "initializer": _format_initializer}
    environment.globals |= {"format_linear": format_linear, "zip": zip}
    return lambda template, /, **variables: environment.get_template(template).render(variables)


def write_files(directory: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="\n")


def format_snake_case(text: str) -> str:
    """Join the runs of ASCII letters and digits in `text` with underscores, in lower case."""
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[a-z0-9]+", ascii_text.lower()))


def make_identifier(text: str) -> str:
    """Return a lower-case C identifier, prefixed with `model` unless it starts with a letter."""
    name = format_snake_case(text)[:40].rstrip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def format_linear(variable: str, coefficient: int, constant: int) -> str:
    """Return `variable * coefficient + constant` in C, omitting terms that have no effect."""
    if not coefficient:
        return str(constant)
    product = variable if coefficient == 1 else f"{variable} * {coefficient}"
    return f"{product} {'+' if constant > 0 else '-'} {abs(constant)}" if constant else product


def _format_string_literal(text: str) -> str:
    """Return `text` as a C string literal, with octal escapes for special and non-ASCII bytes."""
    data = text.encode(errors="replace")  # hex escapes absorb the next digit; `??` is a trigraph
    escaped_bytes = re.sub(rb'[^ -~]|["\\?]', lambda match: b"\\%03o" % match[0][0], data)
    return f'"{escaped_bytes.decode()}"'


def _escape_comment(text: str) -> str:
    """Return `text` as one line that is safe inside a C comment."""
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)|\\", r"\g<0> ", " ".join(printable_text.split()))


def _format_assembly(text: str) -> str:
    """Return `text` as an `__asm__` statement, with labels outdented and operands aligned."""
    statement = "    __asm__(\n"
    for mnemonic, *operands in filter(None, map(str.split, text.splitlines())):
        width, indent = 1 if mnemonic == "@" else 7, "" if mnemonic.endswith(":") else "    "
        line = f"{indent}{mnemonic:<{width}} {' '.join(operands)}".rstrip().replace("\\", "\\\\")
        statement += f'        "{line}\\n"\n'
    return statement + "    );\n"


def _format_initializer(value: object, indent: int = 0) -> str:
    """Return a C initializer for a literal, an array or nested lists, on one line if it fits."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return str(value)
    if isinstance(value, np.ndarray) and value.ndim == 1:
        items = list(map(str, value.tolist()))
    else:
        items = [_format_initializer(item, indent + 4) for item in value]
    text = ", ".join(items)
    if len(text) + 2 + indent < _MAX_LINE_LENGTH and "\n" not in text:
        return f"{{{text}}}"
    has_only_numbers, item_width = "{" not in text and '"' not in text, max(map(len, items)) + 2
    row_length = (_MAX_LINE_LENGTH - indent - 4) // item_width if has_only_numbers else 1
    rows = (", ".join(items[i : i + row_length]) for i in range(0, len(items), row_length))
    return "{\n" + "".join(f"{' ' * (indent + 4)}{row},\n" for row in rows) + " " * indent + "}"
