"""Tests the fusion of a byte embedding, a convolution and a global max pool into table lookups."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tcc.backends.c.estimate import estimate_footprint
from tcc.backends.firmware.host import compile_host_model
from tcc.backends.importers.tflite.read import read_tflite
from tests.backends.c.parity import assert_outputs_match, compile_emulated_model, make_target
from tests.backends.models import ModelBuilder, run_tflite_micro

LENGTH = 61


def make_pooled_model(filters=32, size=5, stride=1, padding="same", max_magnitude=50, **overrides):
    model = ModelBuilder((1, LENGTH))
    x = model.add_embedding(model.input, 8, max_magnitude)
    x = model.add_conv(x, filters, (1, size), (1, stride), padding, None, **overrides)
    return model.serialize(model.add_reduction(x, "REDUCE_MAX"))


def make_sessions():
    """Return a zero-padded session of each length."""
    values = np.random.default_rng(0).integers(-127, 128, (LENGTH + 1, LENGTH))
    is_payload = np.arange(LENGTH) < np.arange(LENGTH + 1)[:, None]
    return np.where(is_payload, values, -128).astype(np.int8)


def has_lookup_table(sources):
    return "partial_sums" in sources.files["model.c"]


@pytest.mark.parametrize(
    ("filters", "size", "stride", "padding"),
    [(64, 5, 1, "same"), (13, 8, 3, "valid"), (9, 1, 2, "same"), (8, 11, 4, "same")],
)
def test_lookups_match_tflite_micro_for_every_session_length(filters, size, stride, padding):
    data = make_pooled_model(filters, size, stride, padding)
    assert has_lookup_table(assert_outputs_match(data, make_sessions()))


def test_flash_limit_fuses_only_some_filters():
    data, flash_bytes = make_pooled_model(), 55_000
    assert has_lookup_table(assert_outputs_match(data, make_sessions(), flash_bytes=flash_bytes))
    unfused, partial, fused = (
        estimate_footprint(read_tflite(data), make_target(), flash_bytes=limit).total
        for limit in (20_000, flash_bytes, None)
    )
    assert partial.flash_bytes <= flash_bytes < fused.flash_bytes
    assert fused.cycles < partial.cycles < unfused.cycles


def test_partial_sums_beyond_16_bits_are_not_fused():
    data = make_pooled_model(max_magnitude=128, weights=127)
    assert not has_lookup_table(assert_outputs_match(data, make_sessions(), host=False))


def test_estimate_predicts_lookups_and_short_session_is_faster():
    model, sessions = read_tflite(make_pooled_model()), make_sessions()
    emulator = compile_emulated_model(model)
    short_cycles, cycles = (emulator.measure_call(sessions[length]).cycles for length in (10, -1))
    estimate = estimate_footprint(model, make_target()).total
    assert estimate.cycles == pytest.approx(cycles, rel=0.05)
    assert estimate.flash_bytes >= emulator.flash_bytes
    assert short_cycles < cycles / 2


def test_host_lookups_match_tflite_micro():
    data, sessions = make_pooled_model(), make_sessions()
    outputs = compile_host_model(read_tflite(data))(sessions)
    assert_array_equal(outputs, run_tflite_micro(data, sessions))
