import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcc.compiler.elaborate.expand import elaborate_model
from tcc.dsl.diagnostic import ErrorCollector, SourceText
from tcc.dsl.parser import MAX_SPEC_CHARACTERS, parse_source
from tests.specs import DATA, HEAD, collect_diagnostics, load_spec_text

VALID_SPEC = f"""\
# a comment
{DATA}block stage(n, pad = valid) {{ conv(n, 3, 2, pad), relu }}
model m {{
  stage(8)  # café
  residual {{ conv(4, 3) }} shortcut {{ conv(4, 1) }}
  {HEAD}
}}
budget {{ ram < 96 KiB, latency <= 10 ms }}
"""
ENCODED_VARIANTS = {
    "bom": ("\ufeff" + VALID_SPEC).encode(),
    "crlf": VALID_SPEC.replace("\n", "\r\n").encode(),
    "cr": VALID_SPEC.replace("\n", "\r").encode(),
    "tabs": VALID_SPEC.replace(" ", "\t").encode(),
    "no-break spaces": VALID_SPEC.replace(" ", "\xa0").encode(),
    "latin-1 comment": VALID_SPEC.encode("latin-1"),
    "no last line break": VALID_SPEC.rstrip().encode(),
    "blank lines": VALID_SPEC.replace("\n", "  \n\n").encode(),
    "line breaks for commas": VALID_SPEC.replace(",", "\n").encode(),
    "trailing commas": VALID_SPEC.replace(" }", ", }").encode(),
    "braces on their own lines": VALID_SPEC.replace(" {", "\n{\n").replace(" sh", "\nsh").encode(),
    "unspaced units": VALID_SPEC.replace(" KiB", "KiB").replace(" ms", "ms").encode(),
    "single quotes": VALID_SPEC.replace('"', "'").encode(),
}


@pytest.mark.parametrize("variant", ENCODED_VARIANTS)
def test_encoding_and_whitespace_variants_parse_identically(tmp_path, variant):
    expected, actual = (
        load_spec_text(tmp_path, VALID_SPEC),
        load_spec_text(tmp_path, ENCODED_VARIANTS[variant]),
    )
    assert (actual.data, actual.budget) == (expected.data, expected.budget)
    assert elaborate_model(actual, 64, "abc") == elaborate_model(expected, 64, "abc")


@pytest.mark.parametrize(
    "content",
    [VALID_SPEC.encode("utf-16"), b'data { source = table("caf\xe9") }', b"model \xe9 { }"],
)
def test_non_utf8_spec_gets_encoding_hint(tmp_path, content):
    assert [hint for _, _, hint in collect_diagnostics(load_spec_text, tmp_path, content)] == [
        "save the spec as UTF-8"
    ]


@pytest.mark.parametrize(
    ("text", "expected_span", "expected_text"),
    [
        ("model m { relu relu }", "relu", "put a comma or a line break"),
        ("model m { relu; relu }", ";", "separate with a comma"),
        ("model m { conv(8, 3, 1, 'same') }", "'same'", "write `valid` unquoted"),
        ("model m { conv(8,, 3) }", ",", "remove the comma"),
        ("model m { conv(8, 3\n relu }", "(", "`(` is never closed"),
        ("model m { conv(8, [3, 3) }", "[", "`[` is never closed"),
        ("model m { relu", "{", "`{` is never closed"),
        ("model m { relu\n\ntrain { epochs = 3 }", "{", "`{` is never closed"),
        ("train { epochs = 3\nmodel m { relu }", "{", "`{` is never closed"),
        ("train { epochs = 3 } fast one\nbudget { }", "fast", "put a comma or a line break"),
        ("model m { repeat 2 { relu } relu\n relu }", "relu", "put a comma or a line break"),
        ("model m { (relu) relu\n relu }", "relu", "put a comma or a line break"),
        ("model m\n conv(8, 3)\n dense(2)\n}\ntrain { }", "", "expected `{`"),
        ("model m { (relu, relu }\ntrain { }", "(", "`(` is never closed"),
        ("model m { relu }\n on cloud { dense(2), dense(2) }\n}", "on", "outside any model"),
        ("model m { relu } }", "}", "no matching opening bracket"),
        ("modle m { conv(8, 3), relu }", "modle", "did you mean `model`?"),
        ("blok b(n) { conv(n, 3) }", "blok", "did you mean `block`?"),
        ("model m { repaet 2 { relu } }", "repaet", "did you mean `repeat`?"),
        ("model m { residul { relu } }", "residul", "did you mean `residual`?"),
        ("train { epochs: 3 }", ":", "write `name = value`"),
        ("train { epochs =\n batch = 8 }", "", "expected a value"),
        ("budget { params < 120,000 }", "}", "`120_000`"),
        ("data { source = sessions(./captures) }", ".", "a path goes in quotes"),
        ('data { source = sessions("captures) }', '"', "close the string"),
        ("data { source = sessions(\u201ccaptures\u201d) }", "\u201c", "straight quotes"),
        ("// a comment", "/", "a comment starts with `#`"),
        ("model m { relu\u200b }", "\u200b", "U+200B"),
        ("model m { dense(1e999999999) }", "1e999999999", "out of range"),
        ("model m {" + "(" * 5000 + "relu" + ")" * 5000 + "}", "(", "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_syntax_error_yields_one_located_diagnostic(tmp_path, text, expected_span, expected_text):
    [(marked_text, message, hint)] = collect_diagnostics(load_spec_text, tmp_path, text)
    assert marked_text == expected_span
    assert expected_text in f"{message} {hint}"


def test_one_run_reports_syntax_and_semantic_errors(tmp_path):
    text = "model m {\n conv(8 3), rleu\n dense(=)\n}\ntrain { batch = , epochs = 0 }\n}"
    assert [
        expected_span for expected_span, *_ in collect_diagnostics(load_spec_text, tmp_path, text)
    ] == [
        *("3", "rleu", "="),
        *(",", "0", "}"),
    ]


def test_parser_stops_at_error_limit(tmp_path):
    assert (
        "after 50 syntax errors"
        in collect_diagnostics(load_spec_text, tmp_path, "model m {\n" + "1,2,3\n" * 10_000)[0][1]
    )


def test_oversized_file_is_rejected(tmp_path):
    [(_, message, _)] = collect_diagnostics(
        load_spec_text, tmp_path, "#" * (MAX_SPEC_CHARACTERS + 1)
    )
    assert "at most 262,144 characters" in message


FRAGMENTS = [*'{}()[],\n|="#.-*3 ', "..", "model ", "block ", "use ", "data", "repeat ", "x", "by"]


@settings(max_examples=400, deadline=None, derandomize=True)
@given(
    st.integers(0, len(VALID_SPEC)),
    st.integers(0, 6),
    st.lists(st.sampled_from(FRAGMENTS), max_size=8),
)
def test_parser_recovers_from_any_edit(start, removed_count, fragments):
    text = VALID_SPEC[:start] + "".join(fragments) + VALID_SPEC[start + removed_count :]
    errors = ErrorCollector()
    parse_source(SourceText("spec", text), errors)
    assert len(errors.diagnostics) <= 8
    assert all(
        diagnostic.hint and diagnostic.at.text == text.split("\n")[diagnostic.at.line - 1]
        for diagnostic in errors.diagnostics
    )
