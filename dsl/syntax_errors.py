"""Diagnoses a syntax error, and advances the parser to the next statement."""

import re
from contextlib import suppress
from difflib import get_close_matches

from lark import Token, Tree, UnexpectedInput, UnexpectedToken
from lark.parsers.lalr_interactive_parser import InteractiveParser

from tcc.dsl.diagnostic import Diagnostic, SourceText, Span

KEYWORDS = ("use", "model", "block")
LAYER_KEYWORDS = ("repeat", "residual", "concat", "input", "exit", "on")
KEYWORD_HINTS = {
    "concat": "put its branches in braces: `concat { global_maxpool, global_avgpool }`",
    "input": "name the input, and put its layers in braces: `input bytes { embed(8) }`",
}
CLOSING_BRACKETS = {"{": "}", "(": ")", "[": "]"}
INVALID_UTF8 = re.compile("[\udc80-\udcff]")

_LEXEME = re.compile(r""""[^"\n]*"|'[^'\n]*'|#.*|\w[\w-]*|.|\n|$""")
_DEFINITION = re.compile(
    r"""^[ \t]*((use|model|block|target)[ \t]+[\w"']|\w+\s*\{[^{}()]*[=<])""", re.MULTILINE
)
_CHARACTER_HINTS = {
    ";": "separate with a comma or a line break",
    ":": "write `name = value`",
    "/": "a comment starts with `#`, and a path goes in quotes",
    "\\": "a path goes in quotes",
    ".": "a path goes in quotes, and a range is written `1..5`",
    ",": "remove the comma, or add the missing element before it",
    **dict.fromkeys("\"'", "close the string on the same line"),
    **dict.fromkeys("\u201c\u201d\u2018\u2019", 'use straight quotes: "'),
    **dict.fromkeys("\u2212\u2013\u2014", "use an ASCII hyphen: -"),
}


def recover_from_error(
    parser: InteractiveParser, error: UnexpectedInput, source: SourceText
) -> Diagnostic:
    """Return the diagnostic for `error`, and advance `parser` past the invalid statement."""
    text, is_at_end = source.text, _is_end_of_input(error)
    offset = len(text) if is_at_end else error.pos_in_stream or 0
    brackets = _list_open_brackets(parser)
    line_start = text.rfind("\n", 0, offset) + 1

    if brackets and (is_at_end or _is_definition_start(text, brackets[0], line_start)):
        resume_offset = offset if is_at_end else line_start
        _discard_statement(parser, offset)
        while remaining_brackets := _list_open_brackets(parser):
            token_type, closer = ("RPAR", ")") if remaining_brackets[-1] == "(" else ("RBRACE", "}")
            _insert_token(parser, token_type, closer, offset)
        _insert_token(parser, "_SEPARATOR", "\n", offset)
        diagnostic = _diagnose_unclosed(brackets[-1], source)
    else:
        diagnostic = _diagnose_keyword(parser, source) or _diagnose_token(parser, offset, source)
        if brackets and brackets[-1] != "{" and not _is_bracket_closed(text, brackets[-1]):
            diagnostic = _diagnose_unclosed(brackets[-1], source)
            while len(_list_open_brackets(parser)) == len(brackets):
                _pop_state(parser)
            brackets.pop()
        _discard_statement(parser, offset)
        if parents := _list_open_brackets(parser):
            openers = brackets[len(parents) :]
            resume_offset = _find_statement_end(text, offset, openers, parents[-1])
        else:
            definition = _DEFINITION.search(text, offset + 1)
            resume_offset = definition.start() - 1 if definition else len(text)
    assert parser.lexer_thread.state
    parser.lexer_thread.state.line_ctr.char_pos = resume_offset
    return diagnostic


def diagnose_value(
    parser: InteractiveParser, error: UnexpectedInput, source: SourceText, end: int
) -> Diagnostic:
    """Diagnose `error` in a standalone value that ends at the offset `end`, with no recovery."""
    is_at_end = _is_end_of_input(error)
    if is_at_end and (brackets := _list_open_brackets(parser)):
        return _diagnose_unclosed(brackets[-1], source)
    return _diagnose_token(parser, end if is_at_end else error.pos_in_stream or 0, source)


def get_token_span(token: Token, source: SourceText) -> Span:
    return source.get_span(token.start_pos or 0, token.end_pos or 0)


def _diagnose_unclosed(opener: Token, source: SourceText) -> Diagnostic:
    hint = f"add `{CLOSING_BRACKETS[opener]}`"
    return Diagnostic(f"this `{opener}` is never closed", get_token_span(opener, source), hint)


def _diagnose_token(parser: InteractiveParser, offset: int, source: SourceText) -> Diagnostic:
    match = _LEXEME.match(source.text, offset)
    assert match
    lexeme, span = match[0], source.get_span(*match.span())
    if INVALID_UTF8.match(lexeme):
        return Diagnostic("the text is not valid UTF-8", span, "save the spec as UTF-8")
    description = f"`{lexeme}`" if lexeme.isprintable() else f"character U+{ord(lexeme[0]):04X}"
    description = {"": "end of file", "\n": "end of line"}.get(lexeme, description)
    hint = _CHARACTER_HINTS.get(lexeme[:1]) or _describe_expected(_get_terminals(parser), lexeme)
    if len(lexeme) > 1 and lexeme[0] == lexeme[-1] in "\"'":
        hint = "a string is not allowed here: write `valid` unquoted, and `relu` as its own layer"
    if re.search(r"\d,\d+\s*$", span.text[: span.column - 1]):
        hint = "a comma is a separator: write numbers as `120_000`, `120K` or `0.5`"
    return Diagnostic(f"unexpected {description}", span, hint)


def _describe_expected(terminals: set[str], lexeme: str) -> str:
    if lexeme in CLOSING_BRACKETS.values() and not terminals & {"NUMBER", "COMPARISON"}:
        return "it has no matching opening bracket"
    if "USE" in terminals:
        return "expected `use`, `model`, `block`, or a section such as `data { ... }`"
    if "REPEAT" in terminals:
        return "expected a layer, such as `conv(32, 3)`"
    if "ERROR" in terminals or ("COMPARISON" in terminals and "_SEPARATOR" not in terminals):
        return "write a setting as `name = value`"
    if "NUMBER" in terminals:
        return "expected a value"
    if "_SEPARATOR" in terminals:
        return "put a comma or a line break before it"
    return "expected a name" if terminals & {"IDENTIFIER", "VARIABLE"} else "expected `{`"


def _diagnose_keyword(parser: InteractiveParser, source: SourceText) -> Diagnostic | None:
    """Return a diagnostic for a misspelt or misplaced keyword and rewind `parser`, or return None.

    `modle a { relu }` parses as a section, so the parser fails only at a later token.
    """
    stack = parser.parser_state.value_stack
    tokens = [x.children[0] if isinstance(x, Tree) and x.data == "identifier" else x for x in stack]
    types = [token.type if isinstance(token, Token) else "" for token in tokens]
    is_in_body = not {"MODEL", "BLOCK"}.isdisjoint(types)
    if "IDENTIFIER" not in types or "USE" in types:
        return None
    if is_in_body and types[-2:] not in (["LBRACE", "IDENTIFIER"], ["_SEPARATOR", "IDENTIFIER"]):
        return None
    index = len(types) - 1 if is_in_body else types.index("IDENTIFIER")
    token = tokens[index]
    assert isinstance(token, Token)
    keywords = LAYER_KEYWORDS if is_in_body else KEYWORDS
    if is_in_body and token in KEYWORD_HINTS:
        message, hint = f"incomplete `{token}`", KEYWORD_HINTS[token]
    elif matches := get_close_matches(token.lower(), keywords, n=1, cutoff=0.7):
        message, hint = f"unknown keyword `{token}`", f"did you mean `{matches[0]}`?"
    elif token in LAYER_KEYWORDS:
        message, hint = f"`{token}` is outside any model", "is there an extra `}` above?"
    else:
        return None
    while len(stack) > index:
        _pop_state(parser)
    return Diagnostic(message, get_token_span(token, source), hint)


def _is_end_of_input(error: UnexpectedInput) -> bool:
    return isinstance(error, UnexpectedToken) and error.token.type == "$END"


def _insert_token(parser: InteractiveParser, token_type: str, text: str, offset: int) -> None:
    parser.feed_token(Token(token_type, text, offset, 1, 1, 1, 1, offset))


def _list_open_brackets(parser: InteractiveParser) -> list[Token]:
    brackets: list[Token] = []
    for value in parser.parser_state.value_stack:
        if isinstance(value, Token) and value in CLOSING_BRACKETS:
            brackets.append(value)
        elif isinstance(value, Token) and value in CLOSING_BRACKETS.values():
            brackets.pop()
    return brackets


def _get_terminals(parser: InteractiveParser) -> set[str]:
    """Return the names of the symbols that the parser accepts in its current state."""
    return set(parser.parser_state.parse_conf.states[parser.parser_state.position])


def _pop_state(parser: InteractiveParser) -> None:
    parser.parser_state.state_stack.pop()
    parser.parser_state.value_stack.pop()


def _discard_statement(parser: InteractiveParser, offset: int) -> None:
    if parser.parser_state.value_stack[-1:] in (["}"], [")"]):
        # Reduce the complete construct first, so that unwinding does not reopen it.
        with suppress(UnexpectedToken):
            _insert_token(parser, "_SEPARATOR", "\n", offset)
    while "ERROR" not in _get_terminals(parser):
        _pop_state(parser)
    _insert_token(parser, "ERROR", "", offset)


def _is_definition_start(text: str, opener: Token, line_start: int) -> bool:
    """Return whether the line starts a top-level definition that follows a missing `}`."""
    if line_start <= (opener.start_pos or 0) or not _DEFINITION.match(text, line_start):
        return False
    lexemes = _LEXEME.findall(text, opener.start_pos or 0)
    return lexemes.count("{") > lexemes.count("}")


def _is_bracket_closed(text: str, opener: Token) -> bool:
    """Return whether the `(` or `[` in `opener` closes before its enclosing braces do."""
    depths = {"{": 0, str(opener): 0}
    for match in _LEXEME.finditer(text, opener.start_pos or 0):
        for bracket in depths:
            depths[bracket] += (match[0] == bracket) - (match[0] == CLOSING_BRACKETS[bracket])
        if depths["{"] < 0 or depths[opener] == 0:
            break
    return depths[opener] == 0


def _find_statement_end(text: str, start: int, openers: list[Token], parent: Token) -> int:
    """Return the offset of the statement's separator, or of the bracket that closes `parent`."""
    closers = [CLOSING_BRACKETS[opener] for opener in openers]
    for match in _LEXEME.finditer(text, start):
        lexeme = match[0]
        if lexeme in CLOSING_BRACKETS:
            closers.append(CLOSING_BRACKETS[lexeme])
        elif lexeme in closers:
            while closers.pop() != lexeme:
                pass
        elif lexeme == CLOSING_BRACKETS[parent] or (lexeme in (",", "\n") and not closers):
            return match.start()
    return len(text)
