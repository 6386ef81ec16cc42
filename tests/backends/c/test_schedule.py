import pytest

from tcc.backends.c.estimate import estimate_footprint
from tcc.backends.c.schedule import (
    SPEED_EXTRA_BYTES,
    compute_unstreamed_peak_bytes,
    count_weight_bytes,
)
from tcc.backends.importers.tflite.read import read_tflite
from tests.backends.c.parity import compile_emulated_model, make_edge_case_inputs, make_target
from tests.backends.models import ModelBuilder


@pytest.fixture(scope="module")
def model():
    """Return a model whose fastest kernels need twice the flash and more RAM than the smallest."""
    model = ModelBuilder((1, 1, 200, 1))
    x = model.add_conv(model.add_conv(model.input, 64, (1, 5)), 96, (1, 5), (1, 2))
    return read_tflite(model.serialize(model.add_dense(model.add_reduction(x, "MEAN"), 4)))


def link_and_run_model(model, **limits):
    emulator = compile_emulated_model(model, **limits)
    emulator.run_batch(make_edge_case_inputs(model.graph.input.size)[-1:])
    return emulator


def test_speed_goal_uses_at_most_twice_the_weights_plus_20_kb(model):
    weight_bytes = count_weight_bytes(model.graph)
    assert (
        1.8 * weight_bytes
        < link_and_run_model(model).flash_bytes
        <= 2 * weight_bytes + SPEED_EXTRA_BYTES
    )


def test_size_goal_keeps_unpacked_weights_and_half_the_speed(model):
    assert (
        link_and_run_model(model, goal="size").flash_bytes < count_weight_bytes(model.graph) + 6000
    )
    speed_cycles, size_cycles = (
        estimate_footprint(model, make_target(), goal).total.cycles for goal in ("speed", "size")
    )
    assert speed_cycles < size_cycles < 2.2 * speed_cycles


@pytest.mark.parametrize("spare_bytes", [4500, 8000, 30_000])
def test_schedule_respects_flash_limit(model, spare_bytes):
    limit = count_weight_bytes(model.graph) + spare_bytes
    assert link_and_run_model(model, flash_bytes=limit).flash_bytes <= limit


@pytest.mark.parametrize("limit", [3000, 2400, 1900])
def test_schedule_respects_ram_limit(model, limit):
    assert (
        link_and_run_model(model).ram_bytes
        > limit
        >= link_and_run_model(model, ram_bytes=limit).ram_bytes
    )


def test_infeasible_ram_limit_selects_smallest_schedule(model):
    min_ram_bytes = estimate_footprint(model, make_target(), ram_bytes=1).total.ram_bytes
    assert min_ram_bytes <= estimate_footprint(model, make_target(), ram_bytes=1900).total.ram_bytes


def test_residual_network_uses_less_ram_than_whole_tensors():
    model = ModelBuilder((1, 14, 14, 3))
    x = model.add_conv(model.input, 32, (3, 3))
    x = model.add_sum(
        x, model.add_conv(model.add_conv(x, 32, (3, 3)), 32, (3, 3), activation=None), "relu"
    )
    residual_model = read_tflite(model.serialize(model.add_reduction(x, "MEAN")))
    assert (
        link_and_run_model(residual_model).ram_bytes
        < compute_unstreamed_peak_bytes(residual_model.graph)
        == 3 * 14 * 14 * 32
    )
