import pytest

from tcc.compiler.analysis.budget import ReservedMemory, TargetEstimate, compute_available_bytes
from tcc.compiler.analysis.cost import Footprint, Usage
from tcc.compiler.elaborate.expand import elaborate_model
from tests.specs import collect_diagnostics, load_spec_text

SPEC = """
model m { conv(8, 3), relu, dense(classes) }
target chip { cpu = cortex-m4, clock = 1 MHz, flash = 10 KB, ram = 2 KB, power = 1 W }
build { target = chip }
"""
FOOTPRINT = Footprint(
    Usage(cycles=10_000, flash_bytes=3000, ram_bytes=900),
    {"conv_1": Usage(7000, 100, 900), "dense_1": Usage(3000, 2900, 810)},
)
RESERVED = ReservedMemory(front_end=Usage(0, 400, 100), board=Usage(0, 1000, 200))


def check_limits(directory, budget, reserved=RESERVED, spec=SPEC, **options):
    spec = load_spec_text(directory, f"{spec}budget {{ {budget} }}")
    graph = elaborate_model(spec, 100, "ab")
    estimate = TargetEstimate(graph, spec.get_target(), spec.budget, FOOTPRINT, reserved, "")
    estimate.check_budget(**options)


@pytest.mark.parametrize(
    ("name", "amount", "layer", "fragments"),
    [
        ("params", "1634", "dense(classes)", ["1,634", "`dense_1` takes the most, 1,602"]),
        ("tensor", "800", "conv(8, 3)", ["800", "`conv_1`"]),
        ("macs", "4000", "conv(8, 3)", ["4,000", "2,400"]),
        ("flops", "8000", "conv(8, 3)", ["8,000", "4,800"]),
        ("flash", "3400 B", "dense(classes)", ["3,400 B", "400 B for the front end"]),
        ("ram", "1000 B", "conv(8, 3)", ["1,000 B on chip by estimate"]),
    ],
)
def test_limit_is_exact_and_reports_largest_layer(tmp_path, name, amount, layer, fragments):
    check_limits(tmp_path, f"{name} <= {amount}")
    [(source_text, message, _)] = collect_diagnostics(check_limits, tmp_path, f"{name} < {amount}")
    assert source_text == layer
    assert all(fragment in message for fragment in fragments)


@pytest.mark.parametrize(("name", "unit"), [("latency", "ms"), ("energy", "mJ")])
def test_latency_and_energy_limits_include_margin(tmp_path, name, unit):
    check_limits(tmp_path, f"{name} <= 13 {unit}")
    [(_, message, _)] = collect_diagnostics(check_limits, tmp_path, f"{name} < 12 {unit}")
    assert f"is 13 {unit} on chip by estimate (10 {unit} with a margin of 1.3x)" in message
    assert f"under 12 {unit}" in message
    check_limits(tmp_path, f"{name} < 12 {unit}", spec=SPEC.replace("1 W", "1 W, margin = 1.1"))


def test_target_capacity_applies_without_budget(tmp_path):
    check_limits(tmp_path, "", ReservedMemory(board=Usage(ram_bytes=1100)))
    [(_, message, _)] = collect_diagnostics(
        check_limits, tmp_path, "", ReservedMemory(board=Usage(0, 0, 1101)), measured=True
    )
    assert "2,001 B on chip as built" in message
    assert "the target's ram allows at most 2,000 B" in message


def test_check_reports_every_exceeded_limit(tmp_path):
    errors = collect_diagnostics(check_limits, tmp_path, "params < 1, ram < 1 B, latency < 1 ms")
    assert [message.split("`")[1] for _, message, _ in errors] == ["ram", "latency", "params"]
    assert "with speed given up to save memory" in errors[1][1]


def test_energy_budget_requires_target_power(tmp_path):
    spec = SPEC.replace(", power = 1 W", "")
    [(source_text, _, hint)] = collect_diagnostics(
        check_limits, tmp_path, "energy < 1 J", spec=spec
    )
    assert source_text == "1 J"
    assert "`power`" in hint


def test_available_bytes_follow_tighter_limit(tmp_path):
    spec = load_spec_text(tmp_path, SPEC + "budget { flash < 1 MB, ram < 1000 B }")
    assert compute_available_bytes(spec.budget, spec.get_target(), RESERVED) == (
        10_000 - 1400,
        999 - 100,
    )
