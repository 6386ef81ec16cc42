"""Cycle and RAM regression tests. Emulation is deterministic: update the baselines after a gain."""

import json

import pytest

from tcc.backends.importers.tflite.read import read_tflite
from tests.backends import random_models
from tests.backends.c.parity import compile_emulated_model, make_edge_case_inputs
from tests.backends.models import run_tflite_micro

TOLERANCE = 0.01  # allows for another release of the C compiler

# Worst-case cycles with two wait states, and bytes of RAM.
RANDOM_BASELINES = {
    ("make_session_model", 1): (326_789, 5_296),
    ("make_session_model", 2): (4_567_649, 7_708),
    ("make_embedding_model", 1): (1_937_362, 2_232),
    ("make_embedding_model", 2): (221_700, 1_252),
    ("make_image_model", 1): (8_342_158, 12_592),
    ("make_image_model", 2): (3_400_715, 10_944),
    ("make_dense_model", 1): (97_286, 796),
    ("make_dense_model", 2): (25_229, 780),
}
PUBLISHED_BASELINES = {
    "session_cnn": (3_898_897, 6_668),
    "space_a": (161_480, 1_180),
    "space_b": (3_319_197, 5_608),
    "space_c": (2_374_559, 10_276),
    "space_d": (2_361_544, 8_496),
    "space_e": (938_062, 6_692),
    "mlperf_kws": (4_024_334, 15_636),
    "mlperf_ic": (14_728_450, 36_592),
    "mlperf_vww": (6_700_974, 25_824),
    "mlperf_ad": (394_075, 1_472),
}


def measure_model(data):
    model = read_tflite(data)
    emulator = compile_emulated_model(model)
    inputs = make_edge_case_inputs(model.graph.input.size)[5:6]
    measurement = emulator.measure_call(inputs[0])
    assert measurement.output.tolist() == run_tflite_micro(data, inputs)[0].tolist()
    assert measurement.code_bytes_read <= measurement.cycles, "a hot loop overflows the code cache"
    return (measurement.cycles, emulator.ram_bytes), emulator.flash_bytes


@pytest.mark.parametrize(("family", "seed"), RANDOM_BASELINES)
def test_random_models_match_baselines(family, seed):
    usage, _ = measure_model(getattr(random_models, family)(seed))
    assert usage == pytest.approx(RANDOM_BASELINES[family, seed], rel=TOLERANCE)


@pytest.mark.parametrize("name", PUBLISHED_BASELINES)
def test_published_models_match_baselines_within_twice_cmsis_nn_flash(name, shared):
    cmsis_nn = json.loads((shared / "models/cmsis_nn.json").read_text())["models"][name]
    usage, flash_bytes = measure_model((shared / f"models/{name}.tflite").read_bytes())
    assert usage == pytest.approx(PUBLISHED_BASELINES[name], rel=TOLERANCE)
    assert flash_bytes <= 2 * cmsis_nn["flash_bytes"]
