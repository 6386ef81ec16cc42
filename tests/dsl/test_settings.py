import pytest

from tcc.backends.targets.families import get_cpu_profile
from tcc.dsl.diagnostic import SpecError
from tcc.dsl.load import load_spec

F401 = "cpu = cortex-m4, clock = 84 MHz, flash = 512 KiB, ram = 96 KiB"


def load_target(tmp_path, name, settings):
    path = tmp_path / "board.tcspec"
    path.write_text(f"target {name} {{ {settings} }}\n")
    return load_spec(str(path)).get_target(name)


def test_known_board_gets_default_settings(tmp_path):
    target = load_target(tmp_path, "nucleo-f401re", F401 + ", power = 0.25 W")
    assert (target.wait_states, target.margin, target.dsp) == (2, 1.3, True)
    assert target.board == "nucleo-f401re"


def test_custom_target_has_no_board_unless_set(tmp_path):
    assert load_target(tmp_path, "mine", F401).board is None
    assert load_target(tmp_path, "mine", F401 + ", board = nucleo-f401re").board == "nucleo-f401re"


@pytest.mark.parametrize("cpu", ["cortex-m0+", "cortex-m3", "cortex-m7", "cortex-m33"])
def test_estimated_core_timing_describes_method(tmp_path, cpu):
    core = get_cpu_profile(load_target(tmp_path, "mine", F401.replace("cortex-m4", cpu)))
    assert core.basis == "estimated"
    assert f"{core.family.cycle_factor:g} x the Cortex-M4's" in core.method


def test_only_shipped_boards_are_microcontrollers():
    targets = load_spec("targets").targets
    assert {name: target.is_microcontroller for name, target in targets.items()} == {
        "nucleo-f401re": True,
        "stm32f746g-disco": True,
        "raspberry-pi-3": False,
        "server": False,
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("cpu = cortex-m4, clock = 84 MHz, ram = 96 KiB", "needs `flash`"),
        (F401.replace("m4", "m3") + ", dsp = true", "no DSP"),
        (F401.replace("84", "0"), "clock"),
        (F401 + ", margin = 0.5", "margin"),
    ],
)
def test_invalid_target_raises_error(tmp_path, settings, message):
    with pytest.raises(SpecError, match=message):
        load_target(tmp_path, "mine", settings)


@pytest.mark.parametrize(
    ("spec", "name", "value"),
    [("packet-cnn", "length", "320 B"), ("session-fast", "count", 8), ("flow-mlp", "gaps", "true")],
)
def test_dataset_rejects_inapplicable_argument(spec, name, value):
    with pytest.raises(SpecError, match=f"`{name}` does not apply to"):
        load_spec(spec, [f"data.source.{name}={value}"])
