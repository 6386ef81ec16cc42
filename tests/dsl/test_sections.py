from pathlib import Path

import pytest

from tcc.dsl.data_settings import MinMax
from tcc.dsl.units import Dimension, Limit, format_quantity
from tests.specs import collect_diagnostics, load_spec_text


@pytest.mark.parametrize(
    ("setting", "literal", "value"),
    [
        ("params", "120K", 120_000),
        ("params", "120_000", 120_000),
        ("flops", "10.08 M", 10_080_000),
        ("flops", "1e6", 1_000_000),
        ("ram", "96 KiB", 98_304),
        ("ram", "96 KB", 96_000),
        ("flash", "0.5 MiB", 524_288),
        ("flash", "0x8000 B", 32_768),
        ("latency", "120 ms", 0.12),
        ("latency", "50 \N{MICRO SIGN}s", 50e-6),
        ("energy", "30mJ", 0.03),
    ],
)
def test_quantities_convert_to_base_units(tmp_path, setting, literal, value):
    limit = getattr(load_spec_text(tmp_path, f"budget {{ {setting} < {literal} }}").budget, setting)
    assert limit == Limit(value, inclusive=False)
    assert type(limit.value) is type(value)


@pytest.mark.parametrize(("relation", "expected"), [("<", False), ("<=", True), ("=", True)])
def test_only_strict_limit_excludes_its_bound(tmp_path, relation, expected):
    assert (
        load_spec_text(tmp_path, f"budget {{ params {relation} 5 }}").budget.params.is_satisfied_by(
            5
        )
        is expected
    )


@pytest.mark.parametrize(
    ("text", "expected_span", "expected_text"),
    [
        ("budget { ram < 96 ms }", "96 ms", "expected a size, got a time"),
        ("budget { ram < 96K }", "96K", "use `B`, `KiB`"),
        ("budget { ram < 96 kib }", "96 kib", "did you mean `KiB`?"),
        ("budget { params < 96 KiB }", "96 KiB", "expected a plain number"),
        ("budget { latency < 120 }", "120", "a time needs a unit"),
        ("budget { latency > 1 s }", ">", "upper bound"),
        ("budget { latency < -1 s }", "-1 s", "cannot be negative"),
        ("budget { latncy < 1 s }", "latncy", "did you mean `latency`?"),
        ("thresholds { rejected < 10 }", "10", "a percentage needs a unit"),
        ("thresholds { rejected < 110% }", "110%", "from 0% to 100%"),
        ("thresholds { minimize = [energy, eror] }", "eror", "did you mean `error`?"),
        ("thresholds { using = nsga2(1) }", "1", "`population` must be at least 2"),
        ("train { epochs < 3 }", "<", "not a limit"),
        ("train { 1e40 = 3 }", "1e40", "out of range"),
        ("train { epochs = 2.5 }", "2.5", "expected an integer, got 2.5"),
        ("train { epochs = 1..3 }", "1..3", "not a choice"),
        ("train { epochs = 3, epochs = 4 }", "epochs", "set twice"),
        ("train { decay = platau }", "platau", "did you mean `plateau`?"),
        ("train { optimizer = adam(rat = 1) }", "rat", "did you mean `rate`?"),
        ("train { }\ntrain { }", "train", "first defined on line 1"),
        ("train fast { }", "fast", "takes no name"),
        ("trian { }", "trian", "did you mean `train`?"),
        ("data { validation = 10% }", "data", "needs `source`"),
        ('data { sourc = table("x") }', "sourc", "did you mean `source`?"),
        ("data { source = sessions }", "sessions", "needs `path`"),
        ("data { source = sessions(captures) }", "captures", "a path in quotes"),
        ('data { source = table("x"), scale = minmax(1, 0) }', "1", "must be below"),
        ('data { source = table("x"), classes = { a = 1, a = 2 } }', "a", "given twice"),
        ('data { source = sessions("x", length = 0..64 by 8) }', "0..64 by 8", "at least 1"),
        ("build { target = nucleo-f401 }", "nucleo-f401", "did you mean `nucleo-f401re`?"),
        ("cloud { target = servr }", "servr", "did you mean `server`?"),
        ("model space { }\nsearch { model = spcae }", "spcae", "did you mean `space`?"),
        ("target { }", "target", "needs a name"),
        ("target t { cpu = cortex-m4, flash = 1 MiB }", "target", "needs `clock` and `ram`"),
        ("target t { cpu = cortex-m4, clock = 1 MHz, ram = 1 KiB }", "target", "`flash`"),
        ("target t { cpu = cortex-m4, clock = 1 MHz, ram = 1 KiB, flash = 1 s }", "1 s", "a size"),
    ],
)
def test_invalid_setting_yields_one_located_diagnostic(
    tmp_path, text, expected_span, expected_text
):
    [(marked_text, message, hint)] = collect_diagnostics(load_spec_text, tmp_path, text)
    assert marked_text == expected_span
    assert expected_text in f"{message} {hint}"


def test_section_reports_every_invalid_value(tmp_path):
    diagnostics = collect_diagnostics(
        load_spec_text, tmp_path, "train { batch = 0, epochs = 0, starts = 0 }"
    )
    assert [message.split()[0] for _, message, _ in diagnostics] == [
        "`batch`",
        "`epochs`",
        "`starts`",
    ]


def test_calls_lists_and_mappings_convert_to_typed_values(tmp_path):
    text = """data {
      source = table("flows", label = 3), scale = minmax(0, high = 2), balance = none
      classes = { web-attack = ["XSS", 7], "all else" = "*" }
    }"""
    data = load_spec_text(tmp_path, text).data
    assert (data.source.label, data.scale, data.balance) == (3, MinMax(0, 2), None)
    assert data.classes == {"web-attack": ("XSS", 7), "all else": "*"}


@pytest.mark.parametrize("literal", ["new/test 数据", r"new\test 数据"])
def test_path_resolves_from_spec_without_escapes(tmp_path, literal):
    spec = load_spec_text(tmp_path, f'data {{ source = sessions("{literal}") }}')
    assert spec.data.source.path == tmp_path / "new" / "test 数据"


def test_tilde_expands_to_home_directory(tmp_path):
    assert (
        load_spec_text(tmp_path, 'data { source = table("~/x") }').data.source.path
        == Path.home() / "x"
    )


def test_length_choice_uses_maximum(tmp_path):
    spec = load_spec_text(
        tmp_path, 'data { source = sessions("x", length = 1 KiB | 64..512 B by 64) }'
    )
    assert spec.data.source.length == 1024


def test_custom_target_extends_shipped_targets(tmp_path):
    text = "target pico { cpu = cortex-m0+, clock = 133 MHz, flash = 2 MiB, ram = 264 KiB }"
    spec = load_spec_text(tmp_path, text + "\nbuild { target = pico }")
    assert (spec.get_target().cpu, spec.get_target().clock) == ("cortex-m0plus", 133e6)
    assert spec.get_target("nucleo-f401re").ram == 96 * 1024


@pytest.mark.parametrize(
    ("value", "dimension", "text"),
    [
        (98_304, Dimension.SIZE, "96 KiB"),
        (0, Dimension.SIZE, "0 B"),
        (10_018_528, Dimension.COUNT, "10.02 M"),
        (0.1154, Dimension.TIME, "115.4 ms"),
        (0.125, Dimension.RATIO, "12.5%"),
    ],
)
def test_format_quantity_uses_spec_units(value, dimension, text):
    assert format_quantity(value, dimension) == text
