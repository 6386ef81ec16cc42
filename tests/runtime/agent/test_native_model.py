"""Tests the libraries that builds on captures carry, and a float tier on flows."""

from io import BytesIO

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from tcc.pipeline.builds import load_build
from tcc.runtime.artifact.manifest import load_artifact
from tcc.runtime.inference.predictor import run_tiers
from tcc.runtime.inference.tier_model import RepeatSkippingTier, load_onnx_tier
from tcc.runtime.native.library import read_library
from tcc.runtime.native.model import ScalingTier, load_device_model


@pytest.mark.parametrize("fixture", ["flow_build", "session_build", "packet_build"])
def test_libraries_need_only_memory_functions(fixture, request):
    artifact, machines = load_artifact(request.getfixturevalue(fixture)), {}
    for platform, library in artifact.manifest.libraries.items():
        elf = ELFFile(BytesIO(artifact.read_file(library.file)))
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        undefined_names = {item.name for item in symbols if item["st_shndx"] == "SHN_UNDEF"}
        assert undefined_names <= {"", "memcmp", "memcpy", "memmove", "memset"}
        machines[platform] = elf["e_machine"]
    assert machines == {"x86_64-linux": "EM_X86_64", "aarch64-linux": "EM_AARCH64"}


def test_scaling_in_the_library_gives_the_outputs_of_device_onnx(flow_build):
    artifact = load_artifact(flow_build)
    model = load_device_model(artifact, read_library(artifact))
    assert isinstance(model, ScalingTier)
    rng, thresholds = np.random.default_rng(0), artifact.manifest.get_threshold_array()[:1]
    inputs = artifact.features.generate_inputs(500, rng)
    inputs *= rng.choice([1, 0.9, -1, np.nan], inputs.shape).astype(np.float32)
    inputs = inputs[rng.integers(len(inputs), size=1500)]
    actual = model.run(inputs, thresholds)
    expected = load_onnx_tier(artifact, artifact.manifest.tiers[0]).run(inputs, thresholds)
    assert len(actual.handoff) < len(inputs) / 2
    assert np.array_equal(actual.expand_rows(actual.probabilities, 1), expected.probabilities)
    assert np.array_equal(actual.select_handoff(np.arange(len(inputs))), expected.handoff)
    single_row = model.run(inputs[:1].repeat(9, axis=0), thresholds)
    assert np.array_equal(single_row.probabilities, expected.probabilities[:, :1])


def test_consecutive_equal_rows_run_once_with_the_same_verdicts(server_build):
    artifact, rng = load_build(server_build), np.random.default_rng(0)
    manifest, model = artifact.manifest, load_device_model(artifact, read_library(artifact))
    inputs = artifact.features.generate_inputs(100, rng).repeat(rng.integers(1, 5, 100), axis=0)
    thresholds, skipping_model = manifest.get_threshold_array(), RepeatSkippingTier(model)
    assert skipping_model.run(inputs, thresholds).probabilities.shape[1] == 100
    (actual, _), (expected, _) = (
        run_tiers(manifest, {0: item}, inputs, thresholds) for item in (skipping_model, model)
    )
    for name in "predicted", "confidence", "unknown_score":
        assert np.array_equal(getattr(actual, name), getattr(expected, name))
