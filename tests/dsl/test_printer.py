import pytest

from tcc.dsl.printer import format_section
from tests.specs import load_spec_text

SETTINGS = """
data {
  source = sessions('a "b"/ü', length = 300 B, timeout = none, labels = { "a b" = ["x*", y] })
  crop = 100 B, test = "elsewhere", validation = 12.5%, classes = { "none" = [1, 2], "3" = 3 }
  scale = minmax(0, 1), accept_leaks = "bytes 24-27"
}
train { optimizer = adam(3e-5, 0), class_weights = { a = 0.25 }, seed = 4000000000 }
budget { latency <= 13 ms, ram < 33 KB, flash < 96 KiB, energy < 1.5 mJ, macs < 1_234_567 }
build { optimize = size }
target pico { cpu = cortex-m33, clock = 133 MHz, flash = 2 MiB, ram = 264 KiB, dsp = false }
"""


@pytest.mark.parametrize("heading", ["data", "train", "budget", "build", "target pico"])
def test_formatted_section_round_trips(tmp_path, heading):
    def get_section(spec):
        return spec.get_target("pico") if " " in heading else getattr(spec, heading)

    settings = get_section(load_spec_text(tmp_path, SETTINGS))
    assert (
        get_section(load_spec_text(tmp_path, format_section(heading, settings, tmp_path)))
        == settings
    )


def test_nearby_data_path_is_formatted_as_relative(tmp_path):
    data = load_spec_text(tmp_path, 'data { source = table("flows.csv") }').data
    text = format_section("data", data, tmp_path / "search" / "name")
    assert text == 'data { source = table(path = "../../flows.csv") }\n'
