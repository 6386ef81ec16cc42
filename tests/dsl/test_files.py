import pytest

from tcc.dsl.diagnostic import SpecError
from tcc.dsl.files import MAX_FILES, find_spec
from tcc.dsl.load import load_spec
from tests.specs import DATA, collect_diagnostics, load_spec_text, write_spec


def test_spec_overrides_individual_settings_of_used_file(tmp_path):
    spec = load_spec_text(
        tmp_path, "use session-cnn-paper\ntrain { epochs = 7 }\nbudget { flops = none }"
    )
    assert (spec.train.epochs, spec.train.decay) == (7, "plateau")
    assert (spec.budget.flops, spec.budget.params.value) == (None, 120_000)


def test_spec_overrides_one_setting_of_shipped_target(tmp_path):
    target = load_spec_text(
        tmp_path, "use targets\ntarget nucleo-f401re { margin = 1.1 }"
    ).get_target()
    assert (target.margin, target.clock) == (1.1, 84e6)


def test_path_resolves_relative_to_defining_file(tmp_path):
    write_spec(tmp_path / "lib", DATA, "base")
    assert (
        load_spec_text(tmp_path, r'use "lib\base.tcspec"').data.source.path
        == tmp_path / "lib/captures"
    )


def test_local_file_shadows_shipped_spec(tmp_path):
    write_spec(tmp_path, "target mine { cpu = x86-64, clock = 1 GHz, ram = 1 GiB }", "targets")
    assert {"mine", "nucleo-f401re"} <= load_spec_text(tmp_path, "use targets").targets.keys()


def test_file_extends_shipped_spec_of_same_name(tmp_path):
    spec = load_spec(write_spec(tmp_path, "use session-cnn\ntrain { seed = 3 }", "session-cnn"))
    assert (spec.train.seed, list(spec.models)) == (3, ["session-cnn"])


def test_file_used_twice_is_read_once(tmp_path):
    write_spec(tmp_path, "train { epochs = 1 }", "base")
    write_spec(tmp_path, "use base\ntrain { epochs = 2 }", "left")
    write_spec(tmp_path, "use base", "right")
    assert load_spec_text(tmp_path, "use left\nuse right").train.epochs == 2


@pytest.mark.parametrize(
    ("text", "expected_name"),
    [
        ("use session-cnn\nmodel mine { }", "mine"),
        ("model a { }\nmodel b { }", "a"),
        ("model a { }\nmodel b { }\nsearch { model = a }", "b"),
        ("model a { }\nmodel b { }\nbuild { model = b }", "b"),
        ("model { }", "spec"),
    ],
)
def test_get_model_selects_default_model(tmp_path, text, expected_name):
    assert load_spec_text(tmp_path, text).get_model().name.text == expected_name


def test_use_cycle_is_rejected(tmp_path):
    write_spec(tmp_path, "use spec", "other")
    [(marked_text, message, _)] = collect_diagnostics(load_spec_text, tmp_path, "use other")
    assert marked_text == "spec"
    assert message.endswith("spec.tcspec -> other.tcspec -> spec.tcspec")


def test_self_use_is_rejected(tmp_path):
    assert "cycle" in collect_diagnostics(load_spec_text, tmp_path, "use spec")[0][1]


def test_use_chain_over_file_limit_is_rejected(tmp_path):
    for number in range(MAX_FILES):
        write_spec(tmp_path, f"use f{number + 1}", f"f{number}")
    assert "at most 64 files" in collect_diagnostics(load_spec_text, tmp_path, "use f0")[0][1]


def test_use_rejects_non_spec_file(tmp_path):
    (tmp_path / "notes.txt").write_text("private words")
    [(_, message, _)] = collect_diagnostics(load_spec_text, tmp_path, 'use "notes.txt"')
    assert message == "cannot find the spec `notes.txt`"


@pytest.mark.parametrize("name", ["x" * 5000, "", "/"])
def test_invalid_file_name_reports_not_found(tmp_path, name):
    assert "cannot find" in collect_diagnostics(load_spec_text, tmp_path, f'use "{name}"')[0][1]


def test_misspelt_spec_name_gets_suggestion():
    assert collect_diagnostics(load_spec, "sesion-cnn")[0][2] == "did you mean `session-cnn`?"


def test_directory_resolves_to_its_only_spec(tmp_path):
    path = write_spec(tmp_path, DATA)
    assert load_spec(tmp_path).path == path
    write_spec(tmp_path, DATA, "second")
    assert "exactly 1 spec, got 2" in collect_diagnostics(load_spec, tmp_path)[0][1]


def test_keras_file_gets_conversion_hint(tmp_path):
    (tmp_path / "m.keras").write_bytes(b"PK\3\4\0")
    with pytest.raises(SpecError, match="convert it to a full-int8"):
        find_spec(tmp_path / "m.keras")
