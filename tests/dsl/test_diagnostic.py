import pytest

from tcc.dsl.diagnostic import Diagnostic, Span, SpecError, suggest_name
from tcc.dsl.load import load_spec
from tests.specs import write_spec


def test_error_shows_location_excerpt_and_hint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_spec(tmp_path, "model m {\r\n\tcnov(8, 3)\r\n}\r\nbudget { ram < 96 ms }")
    with pytest.raises(SpecError) as raised:
        load_spec("spec.tcspec")
    assert str(raised.value).splitlines() == [
        "spec.tcspec:2:2: error: unknown layer `cnov`",
        "  2 |     cnov(8, 3)",
        "    |     ^^^^",
        "  hint: did you mean `conv`?",
        "",
        "spec.tcspec:4:16: error: expected a size, got a time",
        "  4 | budget { ram < 96 ms }",
        "    |                ^^^^^",
        "  hint: use `B`, `KiB`, `MiB` or `GiB`",
        "",
        "2 errors",
    ]


def test_carets_align_under_wide_characters():
    _, line, carets = str(Diagnostic("wrong", Span("f", 1, 4, 1, "模型 x"))).splitlines()
    assert (line, carets) == ("  1 | 模型 x", "    |      ^")


def test_excerpt_truncates_long_line_around_error():
    text = str(Diagnostic("wrong", Span("f", 1, 5001, 1, "a" * 5000 + "X" + "b" * 5000)))
    _, line, carets = text.splitlines()
    assert len(line) < 220
    assert line.index("X") == carets.index("^")


def test_diagnostic_strips_control_codes():
    assert "\x1b" not in str(Diagnostic("no `\x1b[2J`", Span("f", 1, 1, 1, "\x1b[2J"), "\x1b"))


def test_ambiguous_suggestion_lists_all_names():
    cores = ["cortex-m0plus", "cortex-m3", "cortex-m4", "cortex-m7"]
    assert suggest_name("cortex-m0", cores).startswith("use `cortex-m0plus`, `cortex-m3`")
    assert suggest_name("cortex-m4f", cores) == "did you mean `cortex-m4`?"
