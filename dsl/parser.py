"""Reads a spec's text and parses it to a syntax tree, recovering from each syntax error."""

import re
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, TextSlice, Token, Tree, UnexpectedInput
from lark.parsers.lalr_interactive_parser import InteractiveParser

from tcc.dsl import syntax, syntax_errors
from tcc.dsl.diagnostic import ErrorCollector, SourceText, Span, SpecError, collect_errors

MAX_SPEC_CHARACTERS = 256 * 1024
MAX_SYNTAX_ERRORS = 50
MAX_STACK_DEPTH = 100  # the parser uses up to six stack entries per nesting level
MAX_NUMBER_LENGTH = 30  # in characters; also the largest exponent
BOM = "\ufeff"
LINE_END = re.compile(r"\r\n?|\n")

# The node class of each regular grammar rule. It takes the rule's children as separate arguments,
# as separate arguments and a span, or as one tuple and a span.
_NODES_WITHOUT_SPAN: dict[str, type] = {
    "use": syntax.Use,
    "section": syntax.Section,
    "parameter": syntax.Parameter,
    "argument": syntax.Argument,
}
_NODES_WITH_SPAN: dict[str, type] = {
    "repeat": syntax.Repeat,
    "concat": syntax.Concat,
    "input": syntax.Input,
    "exit": syntax.Exit,
    "on": syntax.On,
    "range": syntax.Range,
}
_SEQUENCE_NODES: dict[str, type] = {
    "mapping": syntax.MappingLiteral,
    "list": syntax.ListLiteral,
    "layer_choice": syntax.LayerChoice,
    "group": syntax.Group,
    "choice": syntax.Choice,
}


def read_source(path: Path) -> SourceText:
    # Invalid UTF-8 is accepted in a comment, and reported by the parser anywhere else.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        return normalize_source(str(path), file.read(MAX_SPEC_CHARACTERS + 1))


def normalize_source(file: str, text: str) -> SourceText:
    """Strip a BOM and normalize line endings. Reject binary or oversized text."""
    text = LINE_END.sub("\n", text.removeprefix(BOM))
    span = SourceText(file, text[:80]).get_span(0, 1)
    if "\0" in text:
        raise SpecError("the file contains a NUL character", span, "save the spec as UTF-8")
    if len(text) > MAX_SPEC_CHARACTERS:
        limit = f"a spec has at most {MAX_SPEC_CHARACTERS:,} characters"
        message = f"{file} is too long: {limit}, got {len(text):,} or more"
        raise SpecError(message, span, "replace repeated layers with `repeat` or a `block`")
    return SourceText(file, text)


def parse_source(source: SourceText, errors: ErrorCollector) -> tuple[syntax.Item, ...]:
    """Parse a file. An invalid statement is reported to `errors`, and becomes an `ErrorNode`."""
    parser = _load_grammar().parse_interactive(source.text, "start")
    for _ in range(MAX_SYNTAX_ERRORS):
        try:
            return tuple(_build_node(_run_parser(parser, source, []), source, errors))
        except UnexpectedInput as error:
            errors.diagnostics.append(syntax_errors.recover_from_error(parser, error, source))
    raise SpecError(f"stopped parsing {source.file} after {MAX_SYNTAX_ERRORS} syntax errors")


def parse_value(source: SourceText, start: int, end: int) -> syntax.Value:
    """Parse `source.text[start:end]` as the value of a setting."""
    parser = _load_grammar().parse_interactive(TextSlice(source.text, start, end), "value")
    with collect_errors() as errors:
        try:
            value: syntax.Value = _build_node(_run_parser(parser, source, []), source, errors)
        except UnexpectedInput as error:
            errors.diagnostics.append(syntax_errors.diagnose_value(parser, error, source, end))
    return value


def tokenize_source(source: SourceText) -> list[Token]:
    """Return the tokens of `source`, or raise `SpecError` with all of its syntax errors."""
    tokens: list[Token] = []
    parser = _load_grammar().parse_interactive(source.text, "start")
    parser.parser_state.parse_conf.callbacks = {}  # disables tree construction
    with collect_errors() as errors:
        try:
            _run_parser(parser, source, tokens)
        except UnexpectedInput:
            parse_source(source, errors)
    return tokens


@cache
def _load_grammar() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", start=["start", "value"], propagate_positions=True)


def _run_parser(parser: InteractiveParser, source: SourceText, tokens: list[Token]) -> Tree[Token]:
    """Parse the remaining input and return its tree, appending each token to `tokens`."""
    for token in parser.iter_parse():
        tokens.append(token)
        if len(parser.parser_state.state_stack) > MAX_STACK_DEPTH:
            message = f"nested too deeply: the parser's stack limit is {MAX_STACK_DEPTH} entries"
            span = syntax_errors.get_token_span(token, source)
            raise SpecError(message, span, "move the inner layers into a `block`")
    tree: Tree[Token] = parser.feed_token(Token("$END", ""))
    return tree


def _build_node(tree: Any, source: SourceText, errors: ErrorCollector) -> Any:
    """Convert the parse tree `tree` to syntax nodes. A token or None is returned unchanged."""
    if not isinstance(tree, Tree):
        return tree
    rule, children = str(tree.data), tuple(_build_node(x, source, errors) for x in tree.children)
    if rule in ("start", "body", "parameters"):
        return children
    if rule in _NODES_WITHOUT_SPAN:
        return _NODES_WITHOUT_SPAN[rule](*children)
    span = source.get_span(tree.meta.start_pos or 0, tree.meta.end_pos or 0)
    if rule in _NODES_WITH_SPAN:
        return _NODES_WITH_SPAN[rule](*children, span)
    if rule in _SEQUENCE_NODES:
        return _SEQUENCE_NODES[rule](children, span)
    production: tuple[Any, ...] = (rule, *children)
    match production:
        case "identifier", token:
            return syntax.Identifier(token.replace("+", "plus"), span)  # as in cortex-m0+
        case "number", minus, digits, unit:
            return _build_number(digits, -1 if minus else 1, str(unit or ""), span, errors)
        case "call", name, *arguments:
            return syntax.Call(name, tuple(arguments), span)
        case "setting", key, token, value:
            relation = syntax.Identifier(str(token), syntax_errors.get_token_span(token, source))
            return syntax.Setting(key, relation, value)
        case "model", name, body:
            return syntax.Model(name or syntax.Identifier(Path(source.file).stem, span), body)
        case "block", name, parameters, body:
            return syntax.Block(name, parameters or (), body)
        case "residual", body, shortcut:
            return syntax.Residual(body, shortcut or (), span)
        case "sum" | "product", *_:
            return syntax.Arithmetic(children[::2], tuple(map(str, children[1::2])), span)
        case "string", token:
            if syntax_errors.INVALID_UTF8.search(token):
                errors.add("the string is not valid UTF-8", span, "save the spec as UTF-8")
            return syntax.String(token[1:-1], span)
        case "pair", token:
            sizes = (_build_number(digits, 1, "", span, errors) for digits in token.split("x"))
            return syntax.ListLiteral(tuple(sizes), span)
    assert rule == "error", rule
    return syntax.ErrorNode(span)


def _build_number(digits: str, sign: int, unit: str, span: Span, errors: ErrorCollector) -> Any:
    is_hexadecimal = digits.startswith("0x")
    exponent = "" if is_hexadecimal else digits.lower().partition("e")[2]
    if len(digits) > MAX_NUMBER_LENGTH or abs(int(exponent or 0)) > MAX_NUMBER_LENGTH:
        errors.add(f"the number `{digits[:40]}` is out of range", span, "use 1e-30 to 1e30")
        return syntax.ErrorNode(span)
    value = Fraction(int(digits, 16) if is_hexadecimal else str(digits))
    return syntax.Number(sign * value, unit, span)
