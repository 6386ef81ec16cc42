"""Defines source spans and spec errors, and collects and renders diagnostics."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher, get_close_matches
from functools import cached_property
from itertools import accumulate, islice
from unicodedata import combining, east_asian_width

from attrs import frozen

_EXCERPT_CHARACTERS = 100  # of a long line, shown on each side of the error
_MAX_SUGGESTION_CANDIDATES = 200  # avoids quadratic time with many errors and many names


@frozen
class Span:
    """A range within one line. `line` and `column` are 1-based; `text` is the whole line."""

    file: str
    line: int
    column: int
    length: int
    text: str

    @property
    def marked_text(self) -> str:
        return self.text[self.column - 1 :][: self.length]

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


@frozen
class SourceText:
    file: str
    text: str

    @cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def _line_offsets(self) -> list[int]:
        return list(accumulate((len(line) + 1 for line in self._lines), initial=0))

    def get_span(self, start: int, end: int) -> Span:
        """Return the span between two character offsets, truncated to its first line."""
        line = bisect_right(self._line_offsets, start) - 1
        column = start - self._line_offsets[line]
        text = self._lines[line]
        return Span(self.file, line + 1, column + 1, min(end - start, len(text) - column), text)


@frozen
class Diagnostic:
    message: str
    at: Span | None = None
    hint: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.at}: error: {self.message}" if self.at else f"error: {self.message}"]
        if self.at:
            lines += _format_excerpt(self.at)
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(map(_replace_unprintable, lines))


class SpecError(Exception):
    """One or more errors in a spec. `str()` renders all of its `diagnostics`."""

    def __init__(self, message: str, span: Span | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.diagnostics: tuple[Diagnostic, ...] = (Diagnostic(message, span, hint),)

    def __str__(self) -> str:
        summary = [f"{len(self.diagnostics)} errors"] if len(self.diagnostics) > 1 else []
        return "\n\n".join([*map(str, self.diagnostics), *summary])


class AlreadyReportedError(SpecError):
    """Aborts work that depends on an earlier error or an unknown value, adding no diagnostic."""

    def __init__(self) -> None:
        super().__init__("")
        self.diagnostics = ()


class ErrorCollector:
    """Accumulates diagnostics, so that one run reports all errors."""

    def __init__(self, diagnostics: Iterable[Diagnostic] = ()) -> None:
        self.diagnostics = list(diagnostics)
        self.failed = False  # also set by an error that has no diagnostic

    def add(self, message: str, span: Span | None, hint: str | None = None) -> None:
        self.diagnostics.append(Diagnostic(message, span, hint))

    @contextmanager
    def catch_error(self) -> Iterator[None]:
        """Record a `SpecError` raised in the block, and continue after the block."""
        try:
            yield
        except SpecError as error:
            self.diagnostics += error.diagnostics
            self.failed = True

    def raise_if_errors(self) -> None:
        if self.diagnostics:
            error = SpecError(self.diagnostics[0].message)
            error.diagnostics = tuple(sorted(dict.fromkeys(self.diagnostics), key=_get_position))
            raise error


@contextmanager
def collect_errors() -> Iterator[ErrorCollector]:
    """Yield a collector, and raise its errors as one `SpecError` when the block ends."""
    errors = ErrorCollector()
    with errors.catch_error():
        yield errors
    errors.raise_if_errors()
    if errors.failed:
        raise AlreadyReportedError


def require_known_name(
    name: str, names: Collection[str], prefix: str, span: Span | None = None
) -> None:
    """Raise `SpecError`, with a message that starts with `prefix`, if `name` is not in `names`."""
    if name not in names:
        raise SpecError(f"{prefix} `{name}`", span, suggest_name(name, names))


def suggest_name(name: str, known_names: Iterable[str], default_hint: str | None = None) -> str:
    """Return a hint with the closest of `known_names`, else `default_hint`, else all the names."""
    names = {known.casefold(): known for known in islice(known_names, _MAX_SUGGESTION_CANDIDATES)}
    matches = get_close_matches(name.casefold(), names, n=3)
    similarities = {SequenceMatcher(None, match, name.casefold()).ratio() for match in matches}
    if matches and (len(matches) < 3 or len(similarities) > 1):  # a three-way tie is ambiguous
        return f"did you mean `{names[matches[0]]}`?"
    hint = f"use {format_name_list(names.values())}" if names else "none is defined"
    return default_hint or hint


def format_name_list(names: Iterable[str], conjunction: str = "or") -> str:
    *head, tail = (f"`{name}`" for name in names)
    return f"{', '.join(head)} {conjunction} {tail}" if head else tail


def get_display_width(text: str) -> int:
    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)


def _get_position(diagnostic: Diagnostic) -> tuple[str, int, int]:
    span = diagnostic.at
    return (span.file, span.line, span.column) if span else ("", 0, 0)


def _format_excerpt(span: Span) -> list[str]:
    start = span.column - 1
    prefix = _replace_unprintable(span.text[max(0, start - _EXCERPT_CHARACTERS) : start])
    marked_text = _replace_unprintable(span.marked_text[:_EXCERPT_CHARACTERS])
    suffix = _replace_unprintable(span.text[start : start + _EXCERPT_CHARACTERS])
    gutter = f"  {span.line} | "
    carets = " " * get_display_width(prefix) + "^" * max(1, get_display_width(marked_text))
    return [f"{gutter}{prefix}{suffix}".rstrip(), f"{'| ':>{len(gutter)}}{carets}"]


def _replace_unprintable(text: str) -> str:
    """Replace unprintable characters, so that a spec cannot send control codes to a terminal."""
    return "".join(c if c.isprintable() else " " for c in text.replace("\t", "    "))
