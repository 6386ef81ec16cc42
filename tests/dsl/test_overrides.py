from pathlib import Path

import pytest
from attrs import evolve

from tcc.dsl.diagnostic import SpecError
from tcc.dsl.load import load_spec
from tests.specs import collect_diagnostics, write_spec

SPEC = """
data { source = sessions("captures", 128 B, headers = true) }
train { epochs = 30, batch = 64 }
budget { ram < 96 KiB }
device { target = raspberry-pi-3 }
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_spec(tmp_path / "project", SPEC, "base")


@pytest.mark.parametrize(
    ("override", "spec_text"),
    [
        ("train.epochs=5", "train { epochs = 5 }"),
        (" train.epochs = 5 ", "train { epochs = 5 }"),
        ("train.optimizer.rate=1e-3", "train { optimizer = adam(1e-3) }"),
        ("train.class_weights={a=1,b=2}", "train { class_weights = { a = 1, b = 2 } }"),
        ("budget.ram=32KiB", "budget { ram <= 32 KiB }"),
        ("budget.ram<32KiB", "budget { ram < 32 KiB }"),
        ("budget.ram=none", "budget { ram = none }"),
        ("thresholds.rejected=5%", "thresholds { rejected <= 5% }"),
        ("thresholds.benign=Not an attack", 'thresholds { benign = "Not an attack" }'),
        ("thresholds.benign=C#", 'thresholds { benign = "C#" }'),
        ("data.test=10%", "data { test = 10% }"),
        ("device.target=nucleo-f401re", "device { target = nucleo-f401re }"),
        ("target.server.clock=2GHz", "target server { clock = 2 GHz }"),
        ("data.source.length=64B", 'data { source = sessions("captures", 64 B, true) }'),
        ("data.source.slots=4", 'data { source = sessions("captures", 128 B, true, slots = 4) }'),
    ],
)
def test_override_equals_same_setting_in_spec(path, override, spec_text):
    def strip_origin(spec):
        return evolve(spec, path=Path(), overrides=(), source_span=None)

    expected = load_spec(write_spec(path.parent, f"use base\n{spec_text}"))
    assert (
        strip_origin(load_spec(path, [override]))
        == strip_origin(expected)
        != strip_origin(load_spec(path))
    )


def test_last_override_wins_and_all_are_recorded(path):
    overrides = ("train.epochs=5", "train.seed=1", "train.epochs=6")
    spec = load_spec(path, overrides)
    assert (spec.train.epochs, spec.train.seed, spec.train.batch) == (6, 1, 64)
    assert spec.overrides == overrides


@pytest.mark.parametrize("name", ["held", "held out/2016.csv", "../é#1", "a(1)", "2016/03"])
@pytest.mark.parametrize("quote", ["", '"'])
def test_override_path_resolves_from_working_directory(path, name, quote):
    data = load_spec(path, [f"data.test={quote}{name}{quote}"]).data
    assert (data.test, data.source.path) == (Path.cwd() / name, path.parent / "captures")


def test_override_accepts_numeric_path(path):
    assert load_spec(path, ["data.source.path=2016"]).data.source.path == Path.cwd() / "2016"


def test_overrides_replace_source_and_set_length_choice(path):
    spec = load_spec(path, ['data.source=sessions("mine")', "data.source.length=64B|99B"])
    assert (spec.data.source.path, spec.data.source.length) == (Path.cwd() / "mine", 99)
    assert spec.lengths


@pytest.mark.parametrize(
    ("override", "marked_text", "hint"),
    [
        ("trian.epochs=5", "trian", "did you mean `train`?"),
        ("train.epoch=5", "epoch", "did you mean `epochs`?"),
        ("epochs=5", "epochs", "did you mean `train.epochs`?"),
        ("train.epochs", "train.epochs", "write `section.setting=value`"),
        ("train.epochs=", "train.epochs=", "write `section.setting=value`"),
        ("", "", "write `section.setting=value`"),
        ("train.epochs=0", "0", "correct the value"),
        ("train.epochs<5", "<", "use `=`"),
        ("train.epochs.most=5", "epochs", "set the whole value"),
        ("train.optimizer=adam(1", "(", "add `)`"),
        ("train.epochs=5 } build { optimize = size", "}", "it has no matching opening"),
        ("budget.ram=32KiBs", "32KiBs", "did you mean `KiB`?"),
        ("data.source.lenght=5", "lenght", "did you mean `length`?"),
        ("data.source.length.x=5", "x", "set the whole value"),
        ("device.target=nucleo-f401", "nucleo-f401", "did you mean `nucleo-f401re`?"),
        ("target.servr.clock=1GHz", "servr", "did you mean `server`?"),
        ("target.margin=2", "margin", "write `target.NAME.setting=value`"),
    ],
)
def test_invalid_override_reports_span_and_hint(path, override, marked_text, hint):
    [diagnostic] = collect_diagnostics(load_spec, path, [override])
    assert diagnostic[0] == marked_text
    assert diagnostic[2].startswith(hint)


def test_invalid_overrides_report_their_position(path):
    with pytest.raises(SpecError) as raised:
        load_spec(path, ["train.epoch=5", "train.seed=1", "budget.ram=3ms"])
    assert [str(diagnostic.at) for diagnostic in raised.value.diagnostics] == [
        "--set:1:7",
        "--set:3:12",
    ]
