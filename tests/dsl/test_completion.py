import random
from pathlib import Path

import pytest

from tcc.dsl.completion import find_completions
from tcc.dsl.diagnostic import ErrorCollector
from tcc.dsl.layers import LAYERS
from tcc.dsl.load import read_spec
from tcc.dsl.sections import get_setting_types
from tcc.dsl.settings import SECTIONS
from tcc.specs import SPECS_DIRECTORY

PREAMBLE = """
target pico { cpu = cortex-m3, clock = 1 MHz, flash = 1 MiB, ram = 1 MiB }
block make-up(width, kernel = 3) { conv(width, kernel) }
model first { relu }
"""


def complete_text(text):
    """Return the completions at the `^` in `text`, or at its end if it has none."""
    prefix, _, suffix = (PREAMBLE + text).partition("^")
    spec = read_spec(Path("/nowhere/spec.tcspec"), ErrorCollector(), text=prefix + suffix)
    return find_completions(prefix + suffix, len(prefix), spec)


def list_completion_names(text):
    return {symbol.text for symbol in complete_text(text).symbols}


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("", {"use", "model", "block", *SECTIONS}),
        ("train { epochs = 5\nbudget { }\ntr", {"use", "model", "block", *SECTIONS}),
        ("model m { concat { input ", {"sizes", "gaps", "bytes", "columns"}),
        ("build { optimize = ", {"speed", "size"}),
        ("build { model = f^ }", {"first", "none"}),
        ("build { optimize = size, toolchain = zig\n  ^\n}", {"model", "target"}),
        ("data { source = flows('a', labels = { x = ", {"match"}),
        ("data { source = flows('a', labels = rules({ x = [", {"match"}),
        ("budget { ram < 32 ", {"B", "KiB", "MiB", "GiB"}),
        ("budget { energy < 0.5m", {"nJ", "uJ", "mJ", "J"}),
        ("cloud { link = 20 Mbit/", {"bit/s", "kbit/s", "Mbit/s", "Gbit/s"}),
        ("data { source = ", {"sessions", "packets", "flows", "table", "dataset"}),
        (
            "data { source = dataset(",
            {
                "iscx-12",
                "mawiflow-2016",
                "cesnet-tls-year22",
                "count",
                "gaps",
                "name",
                "path",
                "length",
                "label",
            },
        ),
        ('data { source = table("a, (b", ', {"label", "ignore", "none"}),
        ('data { source = flows("a",\n group = c', {"source", "pair", "connection"}),
        ("data { scale = min_max(", {"low", "high"}),
        ("data { classes = { ", set()),
        ("thresholds { minimize = [error, ", {"energy", "error", "latency", "offloaded"}),
        ("model { on ", {"device", "edge", "cloud"}),
        ("model { residual { relu } ", {"shortcut"}),
        ("model { repeat (", {"classes", "channels"}),
        ("model { dense(", {"units", "classes", "channels"}),
        ("model { conv(8, 3, 1, same | ", {"same", "valid", "classes", "channels"}),
        ("model { make-up(8, ", {"kernel", "same", "valid", "classes", "channels"}),
        ("block b(n) { dense(n * (2 + ^)) }", {"n", "classes", "channels"}),
        ("model { exit ", set()),
        ("nonsense { ", set()),
    ],
)
def test_completion_lists_expected_names(text, expected_names):
    assert list_completion_names(text) == expected_names


@pytest.mark.parametrize(
    "text",
    [
        "model { ",
        "model { conv(8, 3), re",
        "model {\n  conv(8, 3)  # (\n  glo^\n}",
        "model { repeat 1 | 2 { relu |\n (skip, ",
        "model { on cloud { exit a { ",
        "model a { conv(8,\nmodel b\n{ ",
    ],
)
def test_layer_position_completes_layers_and_blocks(text):
    assert list_completion_names(text) == {
        *LAYERS,
        "make-up",
        "repeat",
        "residual",
        "concat",
        "input",
        "exit",
        "on",
    }


@pytest.mark.parametrize("section_name", SECTIONS)
def test_section_completes_all_settings(section_name):
    assert list_completion_names(
        f"{section_name} {'mine' * (section_name == 'target')} {{ "
    ) == set(get_setting_types(section_name))


def test_completion_includes_targets_and_specs():
    assert {"pico", "server", "edge-cloud"} < list_completion_names("build { target = ")
    assert {"pico", "edge-cloud"} & list_completion_names("device { target = nucleo-") == {"pico"}
    assert "session-cnn" in list_completion_names("use ses")


@pytest.mark.parametrize(
    ("text", "expected_word"),
    [("build { target = nucleo-^f4 }", "nucleo-f4"), ("model { dense(classes-cha^n-1)", "chan")],
)
def test_hyphen_joins_name_except_in_arithmetic(text, expected_word):
    completions = complete_text(text)
    assert (PREAMBLE + text.replace("^", ""))[completions.start : completions.end] == expected_word


def test_comment_has_no_completions():
    assert complete_text("model { # con") is None


def test_completion_handles_any_offset_in_corrupted_spec():
    rng = random.Random(0)
    for path in sorted(SPECS_DIRECTORY.glob("*.tcspec")):
        text = "".join(c for c in path.read_text("utf-8") if rng.random() > 0.03)
        spec = read_spec(path, ErrorCollector(), text=text)
        for offset in rng.sample(range(len(text)), 40):
            if completions := find_completions(text, offset, spec):
                assert completions.start <= offset <= completions.end
