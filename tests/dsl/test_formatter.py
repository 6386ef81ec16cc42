import re
from pathlib import Path

import attrs
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tcc.dsl.diagnostic import ErrorCollector, SourceText, Span
from tcc.dsl.formatter import format_source
from tcc.dsl.parser import MAX_SPEC_CHARACTERS, parse_source, read_source
from tests.specs import collect_diagnostics

ROOT = Path(__file__).parents[2]


def format_spec(text):
    return format_source(SourceText("spec", text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ""),
        ("\n\n# only this \n\n", "# only this\n"),
        ("budget{ram<32KiB,params<=120 K,}", "budget { ram < 32 KiB, params <= 120K }\n"),
        ("model{f (a=- 1,2 .. 8 by 2,x-1,-2)}", "model { f(a = -1, 2..8 by 2, x - 1, -2) }\n"),
        ("model{repeat(n*2){a,(b,c)|d}}", "model { repeat (n * 2) { a, (b, c) | d } }\n"),
        ("use a,use b", "use a\nuse b\n"),
        ("train {\n}", "train {}\n"),
        ("model a\n{ relu,\n\tskip }", "model a {\n  relu\n  skip\n}\n"),
        ("model {\n\na\n\n\n\nb\n\n}", "model {\n  a\n\n  b\n}\n"),
        ("model {\na |\nb\n}", "model {\n  a\n  | b\n}\n"),
        ("model {\nf(1\n| 2)\n}", "model {\n  f(1\n    | 2)\n}\n"),
        (
            "model {\nresidual {\na\n}\nshortcut { b }\n}",
            "model {\n  residual {\n    a\n  } shortcut { b }\n}\n",
        ),
        ("data { s = f(a\nb = 1,) }", "data {\n  s = f(\n    a,\n    b = 1\n  )\n}\n"),
        ("data { s = f(a, {\nb = 1}) }", "data {\n  s = f(a, {\n    b = 1\n  })\n}\n"),
        (
            "data {}\nbudget {}\nblock b {}\n\nbuild {}",
            "data   {}\nbudget {}\nblock b {}\n\nbuild {}\n",
        ),
        (
            "model { # a\nrelu # b\n模型, skip,# c\n# d\n}",
            "model {  # a\n  relu        # b\n  模型, skip  # c\n  # d\n}\n",
        ),
        ("data { a = 'x  #y' }", "data { a = 'x  #y' }\n"),
    ],
)
def test_formatter_applies_canonical_style(text, expected):
    assert format_spec(text) == expected


@pytest.mark.parametrize(
    "path", [*ROOT.glob("specs/*.tcspec"), *ROOT.glob("examples/*.tcspec")], ids=lambda p: p.name
)
def test_shipped_specs_are_formatted(path):
    source = read_source(path)
    assert format_source(source) == source.text


def test_formatter_reports_all_syntax_errors():
    assert [
        marked for marked, *_ in collect_diagnostics(format_spec, "train { a: 1 }\nmodel { ; }")
    ] == [":", ";"]


def test_formatter_rejects_output_over_size_limit():
    text = "model {\n" + "#\n" * (MAX_SPEC_CHARACTERS // 3) + "}"
    assert "at most" in collect_diagnostics(format_spec, text)[0][1]


class SpecGenerator:
    """Generates random specs, with comments and line breaks wherever the grammar allows them."""

    def __init__(self, random):
        self.random, self.comment_count = random, 0

    def choose_option(self, *options):
        option = self.random.choice(options)
        return option() if callable(option) else option

    def generate_whitespace(self):
        return self.choose_option("", " ", " ", " \t ")

    def generate_comment(self):
        self.comment_count += 1
        text = self.choose_option("", " ", " }, | ", '"')
        return f"{self.generate_whitespace()}#{text}{self.comment_count} \n"

    def generate_line_breaks(self):
        count = self.choose_option(1, 1, 2, 4)
        return (
            "".join(self.choose_option("\n", " \n", self.generate_comment) for _ in range(count))
            + self.generate_whitespace()
        )

    def generate_trivia(self):
        return self.choose_option(
            self.generate_whitespace,
            self.generate_whitespace,
            self.generate_whitespace,
            self.generate_line_breaks,
        )

    def generate_list(self, generate_element, depth):
        list_text = self.choose_option("", "", "", ",", self.generate_line_breaks)
        for remaining_count in reversed(range(self.random.randrange(4) if depth else 0)):
            element = generate_element(depth - 1)
            if (
                element.startswith("{")
                and list_text.strip()
                and not list_text.rstrip(" \t").endswith(",")
            ):
                list_text += "x,"  # after a line break alone, `{` would continue the previous line
            generate_comma = lambda: f"{self.generate_trivia()},{self.generate_trivia()}"  # noqa: E731
            list_text += element + self.choose_option(
                ", ",
                ",",
                generate_comma,
                self.generate_line_breaks,
                *([] if remaining_count else [""] * 4),
            )
        return list_text

    def generate_choice(self, generate_option, depth):
        text = generate_option(depth)
        while self.random.random() < 0.15:
            text += f"{self.generate_trivia()}|{self.choose_option(self.generate_trivia, ',')}"
            text += generate_option(depth)
        return text

    def generate_number(self):
        return self.choose_option(
            "1", "- 2", ".5", "0x1F B", "1e-3", "5 %", "3 K", "20Mbit/s", "0 xa"
        )

    def generate_value(self, depth):
        return self.generate_choice(self.generate_literal, depth)

    def generate_literal(self, depth):
        return self.choose_option(
            self.generate_number,
            lambda: f"{self.generate_number()} .. {self.generate_number()} by 2",
            lambda: self.choose_option("cortex-m0+", "none", "'a, #b'", '"{"', "é"),
            lambda: f"[{self.generate_list(self.generate_value, depth)}]",
            lambda: self.generate_call("f", self.generate_setting_argument, depth),
            lambda: self.generate_mapping(depth),
        )

    def generate_call(self, name, generate_argument, depth):
        return f"{name}{self.generate_whitespace()}({self.generate_list(generate_argument, depth)})"

    def generate_setting_argument(self, depth):
        return self.choose_option("", "k=", "k = ") + self.generate_value(depth)

    def generate_mapping(self, depth):
        def generate_setting(depth):
            key = self.choose_option("a", "-1", "'b c'")
            relation = f"{self.generate_whitespace()}{self.choose_option('=', '<', '<=')}"
            return f"{key}{relation}{self.generate_whitespace()}{self.generate_value(depth)}"

        return f"{{{self.generate_list(generate_setting, depth)}}}"

    def generate_expression(self, depth):
        def generate_atom():
            return self.choose_option(
                self.generate_number,
                "channels",
                "3x5",
                lambda: f"({self.generate_expression(depth - 1)})" if depth else "n",
                lambda: f"[{self.generate_list(self.generate_expression, depth)}]",
            )

        def generate_option(_):
            operator = self.choose_option("+", "-", "*", "//", "..")
            return self.choose_option(
                generate_atom,
                generate_atom,
                lambda: (
                    f"{generate_atom()} {operator}{self.generate_whitespace()}{generate_atom()}"
                ),
            )

        return self.generate_choice(generate_option, depth)

    def generate_body(self, depth):
        return f"{self.generate_trivia()}{{{self.generate_list(self.generate_statement, depth)}}}"

    def generate_statement(self, depth):
        return self.generate_choice(self.generate_layer, depth)

    def generate_layer(self, depth):
        generate_shortcut = lambda: f"{self.generate_trivia()}shortcut{self.generate_body(depth)}"  # noqa: E731
        return self.choose_option(
            "relu",
            lambda: self.generate_call("my-block", self.generate_expression, depth),
            lambda: f"repeat {self.generate_expression(depth)}{self.generate_body(depth)}",
            lambda: (
                f"residual{self.generate_body(depth)}{self.choose_option('', generate_shortcut)}"
            ),
            lambda: f"{self.choose_option('exit a', 'on edge')}{self.generate_body(depth)}",
            lambda: f"({self.generate_list(self.generate_statement, depth)})",
        )

    def generate_item(self, depth):
        def generate_parameter(depth):
            return self.choose_option("n", lambda: f"n={self.generate_expression(depth)}")

        return self.choose_option(
            "use a",
            lambda: f"{self.choose_option('model', 'model m')}{self.generate_body(depth)}",
            lambda: (
                f"block b({self.generate_list(generate_parameter, 1)}){self.generate_body(depth)}"
            ),
            lambda: (
                self.choose_option("data", "budget", "target t")
                + self.generate_trivia()
                + self.generate_mapping(depth)
            ),
        )


def parse_without_spans(text):
    """Return the syntax tree of `text` with its spans removed, or None if it has errors."""
    errors = ErrorCollector()
    items = parse_source(SourceText("spec", text), errors)

    def strip_spans(node):
        if attrs.has(type(node)):
            children = attrs.astuple(node, recurse=False)
            return None if isinstance(node, Span) else (type(node), *map(strip_spans, children))
        return tuple(map(strip_spans, node)) if isinstance(node, tuple) else node

    return None if errors.diagnostics else strip_spans(items)


def extract_comments(text):
    lexemes = re.findall(r""""[^"\n]*"|'[^'\n]*'|#.*""", text)
    return [lexeme.rstrip() for lexeme in lexemes if lexeme.startswith("#")]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=True))
def test_formatting_preserves_tree_and_comments_and_is_idempotent(random):
    generator = SpecGenerator(random)
    text = generator.generate_list(generator.generate_item, depth=4)
    assume((expected_tree := parse_without_spans(text)) is not None)
    formatted = format_spec(text)
    assert parse_without_spans(formatted) == expected_tree
    assert extract_comments(formatted) == extract_comments(text)
    assert format_spec(formatted) == formatted
