"""Formats specs in the canonical style, keeping the author's line breaks and the file encoding."""

import os
import re
from collections.abc import Callable, Iterator
from difflib import diff_bytes, unified_diff
from io import BytesIO
from itertools import groupby, pairwise
from pathlib import Path
from typing import BinaryIO

from attrs import Factory, define, frozen

from tcc.dsl.diagnostic import SourceText, get_display_width
from tcc.dsl.files import SUFFIX
from tcc.dsl.parser import BOM, LINE_END, MAX_SPEC_CHARACTERS, normalize_source, tokenize_source
from tcc.dsl.syntax_errors import CLOSING_BRACKETS
from tcc.dsl.units import UNITS, Dimension

_INDENT = "  "
_OPENERS, _CLOSERS = tuple(CLOSING_BRACKETS), tuple(CLOSING_BRACKETS.values())
_OPERAND_KINDS = ("NUMBER", "UNIT", "VARIABLE", "PAIR", "RPAR", "RSQB")
_UNSPACED_UNITS = [unit for unit in UNITS if UNITS[unit][0] in (Dimension.COUNT, Dimension.RATIO)]
_COMMENT = re.compile("#.*")
_MAX_CHARACTER_BYTES = 4
_DECODING_ERRORS = "surrogateescape"  # preserves invalid UTF-8 in comments


@frozen
class FormattedFile:
    name: str
    original: bytes
    formatted: bytes

    @property
    def is_changed(self) -> bool:
        return self.original != self.formatted

    def format_diff(self) -> bytes:
        """Return a unified diff that `patch` accepts."""
        old_file, new_file = BytesIO(self.original), BytesIO(self.formatted)
        name = os.fsencode(self.name)
        lines = diff_bytes(unified_diff, list(old_file), list(new_file), name, name)
        marker = b"\n\\ No newline at end of file\n"
        return b"".join(line if line.endswith(b"\n") else line + marker for line in lines)


@define
class _LayoutToken:
    """A token and its `trivia`: the whitespace, commas and comments that precede it."""

    kind: str
    text: str
    trivia: str
    starts_element: bool
    starts_line: bool = False
    is_multiline: bool = False  # a bracket whose contents are on separate lines


@define
class _LayoutBracket:
    depth: int  # the indentation level of the line that opens it
    is_multiline: bool
    keeps_commas: bool
    is_in_value: bool = False  # after the `=` of the current element


@define
class _OutputLine:
    depth: int
    code: list[str] = Factory(list)
    comment: str = ""
    is_section: bool = False  # a complete, unnamed section

    @property
    def text(self) -> str:
        return _INDENT * self.depth + "".join(self.code)


def find_spec_files(path: Path) -> Iterator[Path]:
    """Yield every non-hidden spec under the directory `path`, or `path` itself if it is a file."""
    if not path.is_dir():
        yield path
    for directory, subdirectories, names in os.walk(path):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        spec_names = (name for name in names if name.endswith(SUFFIX) and not name.startswith("."))
        yield from (Path(directory, name) for name in sorted(spec_names))


def format_file(name: str, file: BinaryIO) -> FormattedFile:
    content = file.read(_MAX_CHARACTER_BYTES * (MAX_SPEC_CHARACTERS + 2))  # detects oversized files
    text = format_text(name, content.decode(errors=_DECODING_ERRORS))
    return FormattedFile(name, content, text.encode(errors=_DECODING_ERRORS))


def format_text(name: str, text: str) -> str:
    """Format `text`, keeping its BOM and using its first line ending for all lines."""
    line_end = match[0] if (match := LINE_END.search(text)) else "\n"
    formatted_text = format_source(normalize_source(name, text)).replace("\n", line_end)
    return BOM + formatted_text if text.startswith(BOM) else formatted_text


def format_source(source: SourceText) -> str:
    """Format `source`, preserving its tokens and comments. A syntax error raises `SpecError`."""
    tokens = _create_layout_tokens(source)
    _choose_line_breaks(tokens)
    lines = _build_lines(tokens)
    for group in _group_lines(lines, lambda line: line.is_section):
        width = max(get_display_width(line.code[0]) for line in group)
        for line in group:
            line.code[0] += " " * (width - get_display_width(line.code[0]))
    for group in _group_lines(lines, lambda line: bool(line.code and line.comment)):
        width = max(get_display_width(line.text) for line in group) + 2
        for line in group:
            line.code.append(" " * (width - get_display_width(line.text)))
    text = "\n".join((line.text + line.comment).rstrip() for line in lines).strip("\n")
    return normalize_source(source.file, text and f"{text}\n").text  # rechecks the size limit


def _group_lines(
    lines: list[_OutputLine], predicate: Callable[[_OutputLine], bool]
) -> list[list[_OutputLine]]:
    """Return the runs of consecutive lines that satisfy `predicate` and have equal depth."""
    groups = groupby(lines, lambda line: (predicate(line), line.depth))
    return [list(group) for (is_selected, _), group in groups if is_selected]


def _create_layout_tokens(source: SourceText) -> list[_LayoutToken]:
    """Tokenize `source` between two empty sentinels, so that every token has two neighbours."""
    tokens, end, is_separated = [_LayoutToken("START", "", "", False)], 0, True
    for raw_token in tokenize_source(source):
        if raw_token.type == "_SEPARATOR":
            is_separated = True
            continue
        trivia = source.text[end : raw_token.start_pos]
        token = _LayoutToken(raw_token.type, str(raw_token), trivia, is_separated)
        if tokens[-1].text == "|":  # `|` starts its line, so a break after it moves before it
            tokens[-1].trivia += trivia.lstrip(" \t,")
            token.trivia, token.starts_element = "", False
        tokens.append(token)
        end, is_separated = raw_token.end_pos or 0, False
    return [*tokens, _LayoutToken("END", "", source.text[end:], True)]


def _choose_line_breaks(tokens: list[_LayoutToken]) -> None:
    brackets: list[_LayoutToken] = []
    for prev_token, token in pairwise(tokens):
        is_joined = (
            (token.text == "{" and not token.starts_element and prev_token.text not in _OPENERS)
            or (token.kind == "SHORTCUT" and prev_token.is_multiline)
            or (prev_token.text in _OPENERS and token.text in _CLOSERS)
        )
        has_break = "#" in token.trivia or ("\n" in token.trivia and not is_joined)
        token.starts_line = has_break or (token.starts_element and not brackets)
        if token.starts_line:
            for bracket in brackets:
                # The `(` of `f(a = {` may stay inline, and `(a | b)` cannot break at its ends.
                is_between_elements = token.starts_element or prev_token is bracket
                is_direct = bracket is brackets[-1] and is_between_elements
                bracket.is_multiline |= bracket.text == "{" or is_direct
        if token.text in _OPENERS:
            brackets.append(token)
        elif token.text in _CLOSERS:
            token.starts_line = token.is_multiline = brackets.pop().is_multiline
    for prev_token, token in pairwise(tokens):
        token.starts_line |= prev_token.is_multiline and prev_token.text in _OPENERS


def _build_lines(tokens: list[_LayoutToken]) -> list[_OutputLine]:
    lines, brackets = [_OutputLine(0)], [_LayoutBracket(-1, is_multiline=True, keeps_commas=False)]
    is_sign = False
    for prev_token, token in pairwise(tokens):
        bracket, is_closer = brackets[-1], token.text in _CLOSERS
        follows_element = token.starts_element and not is_closer and prev_token.text not in _OPENERS
        bracket.is_in_value &= not token.starts_element
        if token.starts_line:
            lines[-1].code += [","] * (follows_element and bracket.keeps_commas)
            is_continuation = bracket.is_in_value and bracket.is_multiline and not is_closer
            depth = bracket.depth + 1 + is_continuation
            _append_trivia(lines, prev_token, token, depth)
            lines.append(_OutputLine(bracket.depth if is_closer else depth))
        elif follows_element:
            lines[-1].code.append(", ")
        elif not is_sign and _needs_space(prev_token, token):
            lines[-1].code.append(" ")
        line = lines[-1]
        line.code += filter(None, [token.text])

        follows_operand = not token.starts_element and prev_token.kind in _OPERAND_KINDS
        is_sign = token.kind == "MINUS" and not follows_operand
        bracket.is_in_value |= token.kind in ("EQUALS", "COMPARISON")
        if token.text in _OPENERS:
            is_list = token.text == "[" or _is_call(prev_token, token)
            brackets.append(_LayoutBracket(line.depth, token.is_multiline, keeps_commas=is_list))
            if len(brackets) == 2 and prev_token.kind == "IDENTIFIER" and len(line.code) == 3:
                line.is_section = not token.is_multiline
        elif is_closer:
            brackets.pop()
    return lines


def _append_trivia(
    lines: list[_OutputLine], prev_token: _LayoutToken, token: _LayoutToken, depth: int
) -> None:
    """Append the comments before `token`, collapsing blank lines between elements to one."""
    lines[-1].comment, *comments = (
        match[0].rstrip() if (match := _COMMENT.search(line)) else ""
        for line in token.trivia.split("\n")
    )
    if comments and not comments[-1]:
        comments.pop()  # the line of `token` itself
    comments = [text for previous_text, text in pairwise(["#", *comments]) if text or previous_text]
    if not token.starts_element and prev_token.text not in _OPENERS:
        comments = list(filter(None, comments))
    if comments and prev_token.text in _OPENERS and not comments[0]:
        del comments[0]
    if comments and token.text in _CLOSERS and not comments[-1]:
        comments.pop()
    lines += (_OutputLine(depth, comment=text) for text in comments)


def _is_call(prev_token: _LayoutToken, token: _LayoutToken) -> bool:
    return token.text == "(" and prev_token.kind == "IDENTIFIER" and not token.starts_element


def _needs_space(prev_token: _LayoutToken, token: _LayoutToken) -> bool:
    return not (
        prev_token.text in ("(", "[", "..")
        or token.text in (")", "]", "..")
        or (prev_token.text, token.text) == ("{", "}")
        or (token.kind == "UNIT" and token.text in _UNSPACED_UNITS)
        or _is_call(prev_token, token)
    )
