import json
from pathlib import Path

import pytest

import tcc
from tcc.api.arguments import parse_fraction, parse_seconds
from tcc.cli import main

RELEASED = Path(__file__).parents[1] / "released"
TEXT = 'data { source = sessions("rows") }\nmodel m { flatten, dense(classes) }'


def test_text_paths_resolve_relative_to_spec_name(tmp_path):
    assert tcc.load(text=TEXT).settings.data.source.path == Path("rows").absolute()
    assert tcc.load(tmp_path / "mine", text=TEXT).settings.data.source.path == tmp_path / "rows"


def test_set_converts_python_values(tmp_path):
    settings = {
        "train.optimizer.rate": 1e-5,
        "train.class_weights": {"web mail": 2, "chat": 0.5},
        "budget.ram": "32 KiB",
        "budget.latency": None,
        "data.source.headers": True,
        "data.classes": ["web mail", "chat"],
        "data.test": tmp_path / "held out #1",
    }
    spec = tcc.load(text=TEXT, set=settings).settings
    assert (spec.train.optimizer.rate, spec.budget.ram.value) == (1e-5, 32_768)
    assert spec.train.class_weights == settings["train.class_weights"]
    assert (spec.data.classes, spec.data.test) == (("web mail", "chat"), settings["data.test"])
    assert spec.data.source.headers


def test_reloading_spec_merges_overrides():
    original_spec = tcc.load(text=TEXT, seed=3, set={"train.epochs": 5, "train.batch": 8})
    train = tcc.load(original_spec, set=["train.epochs=7"]).settings.train
    assert (train.seed, train.epochs, train.batch, original_spec.settings.train.epochs) == (
        3,
        7,
        8,
        5,
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tcc.load(TEXT), tcc.TccError, "text=..."),
        (lambda: tcc.load(text="model {"), tcc.SpecError, "spec:1:"),
        (lambda: tcc.build("session-cnn", epochs=5), TypeError, "'epochs'"),
        (lambda: tcc.build("session-cnn", seed=-1), tcc.TccError, "--seed must be an integer"),
        (lambda: tcc.build("session-cnn", seed=0.5), tcc.TccError, "--seed must be an integer"),
        (lambda: tcc.build("session-cnn", optimize="sped"), tcc.TccError, "`speed`"),
        (lambda: tcc.build("a.tflite", seed=0), tcc.TccError, "--seed does not apply"),
        (lambda: tcc.search("session-search", workers=0), tcc.TccError, "from 1 to 1,024"),
        (lambda: tcc.check("session-cnn", target="nucleo"), tcc.SpecError, "unknown target"),
        (lambda: tcc.tune(RELEASED / "firmware", point=0), tcc.TccError, "expected a cascade"),
        (lambda: tcc.tune(RELEASED / "firmware"), tcc.TccError, "with `--target edge-cloud`"),
    ],
)
def test_invalid_argument_raises_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("command", ["check", "analyze", "data", "search", "build"])
def test_spec_commands_accept_set_option(command, capsys):
    assert main([command, str(RELEASED / "sessions.tcspec"), "--set", "train.epoch=1"]) == 1
    assert "did you mean `epochs`" in capsys.readouterr().err


def test_set_applies_to_data_path(capsys):
    arguments = ["data", str(RELEASED / "sessions.npz"), "--set", "data.test=50%", "--json"]
    assert main(arguments) == 0
    test_row_count = sum(
        counts["test"] for counts in json.loads(capsys.readouterr().out)["split"].values()
    )
    assert test_row_count == pytest.approx(150, abs=2)


def test_quantities_parse_with_and_without_units():
    assert [
        parse_seconds("time", value) for value in (90, "90s", "1.5m", "1.5 MIN", "90000ms")
    ] == [90] * 5
    assert [parse_fraction("rejected", value) for value in (0.05, "5%", ".05")] == [0.05] * 3
    for invalid_value in ("90", "5%", "-1s", float("nan"), float("inf")):
        with pytest.raises(tcc.TccError, match="--time must be a number and a unit"):
            parse_seconds("time", invalid_value)
