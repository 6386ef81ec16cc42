import numpy as np
import pytest
from attrs import evolve

from tcc.backends.c.emit import generate_sources
from tcc.backends.firmware.build import build_firmware
from tcc.backends.firmware.int8_tier import Int8Tier
from tcc.backends.firmware.unknown import get_network_name, wrap_network
from tcc.backends.firmware.unknown_estimate import estimate_detector, shrink_plan
from tcc.backends.importers.tflite.read import read_tflite
from tcc.compiler.unknown.features import FeatureSource, append_features, select_feature_tensor
from tcc.compiler.unknown.fit import fit_detector
from tcc.compiler.unknown.plan import plan_detector
from tcc.dsl.data_settings import Unknown
from tests.backends.firmware.builds import GCC, INPUT_BYTES, INPUTS, make_tflite
from tests.backends.firmware.programs import F401, make_random_inputs

M0 = evolve(F401, name="m0", cpu="cortex-m0plus", dsp=False, board=None)


@pytest.mark.parametrize(
    ("target", "toolchain"), [(M0, "zig"), pytest.param(F401, "gcc", marks=GCC.marks)]
)
def test_arm_code_is_exact_and_within_its_estimate(tmp_path, target, toolchain):
    model = read_tflite(make_tflite())
    tensor = select_feature_tensor(model.graph, model.graph.output)
    _, features = Int8Tier(model, tensor).run_with_features(make_random_inputs(600, INPUT_BYTES))
    plan = plan_detector(Unknown(prototypes=250), features.shape[1], (), group_count=5)
    labels = np.minimum(np.arange(600, dtype=np.int32) % 50, 4)  # only the last class is large
    detector = fit_detector(plan, FeatureSource(tensor), (), features, labels)
    usage = estimate_detector(evolve(plan, prototype_count=len(detector.prototypes)), target)

    network = generate_sources(append_features(model, tensor), target, name=get_network_name("t"))
    sources = wrap_network(network, model, detector, usage, "t", tuple("abcde"))
    options = {"inputs": INPUTS, "toolchain": toolchain, "detector": detector}
    measured, _ = build_firmware(tmp_path, model, sources, target, **options)  # verifies distances
    expected = estimate_detector(plan, target).cycles
    assert measured.layers["unknown"].cycles == pytest.approx(expected, rel=0.25)


def test_plan_shrinks_to_each_limit():
    plan = plan_detector(Unknown(), 256, (), group_count=42)
    assert shrink_plan(plan, F401, 1e9, 1e9) == plan
    assert 99_900 < estimate_detector(shrink_plan(plan, F401, 1e9, 1e5), F401).flash_bytes <= 1e5
    assert 39_000 < estimate_detector(shrink_plan(plan, F401, 4e4, 1e9), F401).cycles <= 4e4
    assert shrink_plan(plan, F401, 0, 0).prototype_count == 42
