"""Finds the symbols that are valid at a cursor, for completion, hover and go-to-definition.

The text may be incomplete, so this module tracks brackets and does not use the parser.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, Literal

from attrs import Factory, define, evolve, frozen

from tcc.dsl import symbols
from tcc.dsl.annotations import find_type_arguments
from tcc.dsl.expressions import LITERAL_NAMES
from tcc.dsl.files import list_visible_specs
from tcc.dsl.layers import INPUT_DESCRIPTIONS, Tier
from tcc.dsl.printer import format_name
from tcc.dsl.scopes import BUILTIN_VARIABLES
from tcc.dsl.settings import EDGE_CLOUD, SECTIONS
from tcc.dsl.spec import ResolvedSpec
from tcc.dsl.symbols import Symbol
from tcc.dsl.syntax_errors import CLOSING_BRACKETS, KEYWORDS

_NAME = r"[^\W\d]\w*(?:-\w*)*(?:(?<=bit)/s?)?"
_LEXEME = re.compile(rf"""#.*|"[^"\n]*"?|'[^'\n]*'?|{_NAME}|\d[\d_]*(?:\.\d+)?|[<>]=|\.\.|\S|\n""")
_DEFINITION = re.compile(rf"(?<=\n)(?:use|model|block|{'|'.join(SECTIONS)})[ \t]+[\w{{\"']")
_CONTINUATIONS = ("|", "{", "shortcut")
_RELATIONS = ("=", "<", "<=", ">", ">=")
_VALUE_PREFIXES = (*_RELATIONS, "|", "..", "by", "+", "-", "*", "/", "repeat")


@frozen
class Completions:
    """Holds the `symbols` that can replace `word`, which spans offsets `start` to `end`."""

    symbols: list[Symbol]
    word: str
    start: int
    end: int
    precedes_relation: bool  # whether `=` or `<` follows, which makes `word` a key
    call: Symbol | None = None  # the enclosing call
    active_parameter: Symbol | None = None

    def find_current_symbol(self) -> Symbol | None:
        """Return the symbol named `word`, or None. Before `=` or `<`, prefer a setting."""
        name, is_key = self.word.strip("\"'"), self.precedes_relation
        matches = [symbol for symbol in self.symbols if symbol.text.strip("\"'") == name]
        return min(matches, key=lambda symbol: (symbol.kind == "setting") != is_key, default=None)


@define
class _OpenBracket:
    """An open bracket, or the file itself, with the lexemes of each element so far.

    A closed bracket inside it is collapsed to one lexeme, such as `()`.
    """

    opener: str
    elements: list[list[str]] = Factory(list)  # those before `current`
    current: list[str] = Factory(list)

    def end_element(self) -> None:
        if self.current and self.current[-1] != "|":
            self.elements.append(self.current)
            self.current = []


@frozen
class _CompletionScope:
    content: Literal["items", "layers", "parameters", "values"]
    variables: tuple[Symbol, ...] = ()  # empty except in layers and their arguments
    owner: Symbol | None = None  # the section or call that has the parameters
    annotation: Any = None  # the type of the values


def find_completions(
    text: str, offset: int, spec: ResolvedSpec, input_names: Iterable[str] = INPUT_DESCRIPTIONS
) -> Completions | None:
    """Return the completions at `offset` in `text`, or None inside a comment."""
    if not (context := _scan_to_cursor(text, offset)):
        return None
    brackets, start, word = context
    scope, bracket = _CompletionScope("items"), brackets[-1]
    for parent, child in pairwise(brackets):
        scope = _enter_bracket(scope, parent, child.opener, spec)
    end, call, parameter = start + len(word), None, None
    if scope.content == "items":
        candidates = _complete_item(bracket.current, spec)
    elif scope.content == "layers" and not _is_in_repeat_count(bracket.current):
        candidates = _complete_layer(bracket.current, spec, input_names)
    elif scope.variables and "-" in word:  # here, `-` is subtraction
        end = offset + len(word[offset - start :].partition("-")[0])
        start += word.rfind("-", 0, offset - start) + 1
        candidates = list(scope.variables)
    else:
        call = scope.owner if scope.owner and scope.owner.kind == "call" else None
        parameter = _find_active_parameter(scope, bracket)
        candidates = _complete_argument(scope, bracket, spec)
    precedes_relation = text[end:].lstrip(" \t").startswith(("=", "<"))
    return Completions(candidates, text[start:end], start, end, precedes_relation, call, parameter)


def _scan_to_cursor(text: str, offset: int) -> tuple[list[_OpenBracket], int, str] | None:
    """Return (open brackets, word start, word) at `offset`, or None inside a comment."""
    brackets, follows_newline = [_OpenBracket("")], False
    start, word = offset, ""
    for match in _LEXEME.finditer(text):
        lexeme = match[0]
        if match.start() <= offset <= match.end() and re.match(r"""[^\W\d]|["']""", lexeme):
            start, word = match.start(), lexeme
            break
        if match.start() >= offset:
            break
        if lexeme[0] == "#" and offset <= match.end():
            return None
        if lexeme[0] in "#\n":
            follows_newline = True
            continue
        if _DEFINITION.match(text, match.start()):
            del brackets[1:]  # an unindented definition ends any unclosed brackets
        if follows_newline and lexeme not in _CONTINUATIONS:
            brackets[-1].end_element()
        follows_newline = False
        _consume_lexeme(brackets, lexeme)
    if follows_newline:
        brackets[-1].end_element()
    return brackets, start, word


def _consume_lexeme(brackets: list[_OpenBracket], lexeme: str) -> None:
    if lexeme in CLOSING_BRACKETS:
        brackets.append(_OpenBracket(lexeme))
    elif lexeme == ",":
        brackets[-1].end_element()
    elif lexeme not in CLOSING_BRACKETS.values():
        brackets[-1].current.append(lexeme)
    else:
        while len(brackets) > 1:
            opener = brackets.pop().opener
            if CLOSING_BRACKETS[opener] == lexeme or lexeme != "}":  # `}` closes inner brackets too
                brackets[-1].current.append(opener + CLOSING_BRACKETS[opener])
                break


def _enter_bracket(
    scope: _CompletionScope, parent: _OpenBracket, opener: str, spec: ResolvedSpec
) -> _CompletionScope:
    head, tail = (parent.current[0], parent.current[-1]) if parent.current else ("", "")
    if scope.content == "items":
        if head not in ("model", "block"):
            return _CompletionScope("parameters", (), _find_symbol(head, symbols.list_sections()))
        block = _find_symbol("".join(parent.current[1:2]), symbols.list_layers(spec))
        parameters = block.parameters if block and head == "block" else ()
        variables = (
            *(evolve(parameter, kind="variable", suffix="") for parameter in parameters),
            *(Symbol(name, "variable", name, text) for name, text in BUILTIN_VARIABLES.items()),
        )
        return _CompletionScope("layers" if opener == "{" else "values", variables)
    if scope.content == "layers":
        if opener != "{" and _is_in_repeat_count(parent.current):
            return _CompletionScope("values", scope.variables)
        is_call = opener == "(" and tail not in ("", "|")
        layer = _find_symbol(tail, symbols.list_layers(spec))
        return _CompletionScope("parameters", scope.variables, layer) if is_call else scope
    parameter = _find_active_parameter(scope, parent)
    annotation = parameter.annotation if parameter else scope.annotation
    if opener == "(" and not scope.variables:
        callee = _find_symbol(tail.replace("_", ""), symbols.list_values(annotation))
        return _CompletionScope("parameters", (), callee)
    lists, mappings = (find_type_arguments(annotation, origin) for origin in (tuple, Mapping))
    item_type = next(iter({"[": lists, "{": mappings[1:]}.get(opener, ())), None)
    return _CompletionScope("values", scope.variables, annotation=item_type)


def _complete_item(lexemes: list[str], spec: ResolvedSpec) -> list[Symbol]:
    match lexemes:
        case []:
            return [*(Symbol(name, "keyword") for name in KEYWORDS), *symbols.list_sections()]
        case ["use"]:
            names = list_visible_specs(spec.path.parent)
            return [Symbol(format_name(name), "file") for name in names]
    return list(symbols.list_targets(spec)) if lexemes == ["target"] else []


def _complete_layer(
    lexemes: list[str], spec: ResolvedSpec, input_names: Iterable[str]
) -> list[Symbol]:
    match lexemes:
        case [] | [*_, "|"]:
            return [*symbols.list_layers(spec), *symbols.list_layer_keywords()]
        case ["input"] | [*_, "|", "input"]:
            return list(symbols.list_inputs(input_names))
        case [*_, "on"]:
            return list(symbols.list_values(Tier))
    return [Symbol("shortcut", "keyword")] if lexemes[-2:] == ["residual", "{}"] else []


def _complete_argument(
    scope: _CompletionScope, bracket: _OpenBracket, spec: ResolvedSpec
) -> list[Symbol]:
    lexemes, owner, parameter = bracket.current, scope.owner, _find_active_parameter(scope, bracket)
    annotation = parameter.annotation if parameter else scope.annotation
    if lexemes and lexemes[-1] not in _VALUE_PREFIXES:
        units = list(symbols.list_units(annotation)) if re.match(r"\d", lexemes[-1]) else []
        return [*units, Symbol("by", "keyword")] if ".." in lexemes[-3:] else units
    candidates = [*scope.variables, *symbols.list_values(annotation)]
    if parameter and annotation is None:  # a block's parameters are untyped
        candidates += [Symbol(name, "value") for name in LITERAL_NAMES]
    if parameter and owner and owner.kind == "section":
        if parameter.text == "model":
            candidates += symbols.list_models(spec)
        elif parameter.text == "target":
            candidates += symbols.list_targets(spec)
            candidates += [Symbol(EDGE_CLOUD, "value")] if owner.text == "build" else []
    if owner and not lexemes:
        bindings = {_find_parameter(owner, *element) for element in enumerate(bracket.elements)}
        candidates += [symbol for symbol in owner.parameters if symbol not in bindings]
    return candidates


def _is_in_repeat_count(lexemes: list[str]) -> bool:
    return [lexeme for lexeme in lexemes if lexeme in ("repeat", "{}")][-1:] == ["repeat"]


def _find_active_parameter(scope: _CompletionScope, bracket: _OpenBracket) -> Symbol | None:
    return scope.owner and _find_parameter(scope.owner, len(bracket.elements), bracket.current)


def _find_parameter(owner: Symbol, index: int, lexemes: list[str]) -> Symbol | None:
    if lexemes[1:] and lexemes[1] in _RELATIONS:
        return _find_symbol(lexemes[0], owner.parameters)
    is_positional = owner.kind == "call" and index < len(owner.parameters)
    return owner.parameters[index] if is_positional else None


def _find_symbol(text: str, candidates: Iterable[Symbol]) -> Symbol | None:
    return next((symbol for symbol in candidates if symbol.text == text), None)
