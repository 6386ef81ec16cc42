"""Checks the Arm code of each cascade topology against the integer reference."""

import shutil
import subprocess

import numpy as np
import pytest
from attrs import evolve

from tcc.backends.c.emit import generate_sources
from tcc.backends.firmware import cascade
from tcc.backends.firmware.build import build_firmware
from tcc.backends.firmware.estimate import combine_footprints
from tcc.backends.firmware.toolchain import GCC
from tcc.backends.importers.tflite.read import read_tflite
from tcc.compiler.analysis.cost import Usage
from tcc.compiler.ir.graph import INPUT
from tcc.compiler.quantization.chain import (
    Int8Cascade,
    Int8Chain,
    Int8Subgraph,
    build_exponential_table,
    run_cascade,
    trace_chain,
)
from tcc.runtime.board.protocol import compute_confidences
from tcc.runtime.errors import TccError
from tests.backends.firmware.programs import F401, make_custom_target, make_random_inputs
from tests.backends.models import ModelBuilder

CLASSES = ("a", '*/ "b', "\N{EN DASH}")
INPUTS = make_random_inputs(40, 16)
SUBGRAPH_SHAPES = {"trunk": (INPUT, 16, 7), "first": ("trunk", 7, 3), "last": ("trunk", 7, 3)}


def make_subgraph(output):
    source, size, units = SUBGRAPH_SHAPES[output]
    builder = ModelBuilder((1, size), seed=len(output))
    return Int8Subgraph(
        source, output, read_tflite(builder.serialize(builder.add_dense(builder.input, units)))
    )


def make_median_cascade(exits, handoff):
    """Return a cascade whose thresholds are the median scores, so one input equals a threshold."""
    chain = Int8Chain(
        tuple(map(make_subgraph, ["trunk", *exits])), {name: name for name in exits}, handoff
    )
    tables = np.array([build_exponential_table(0.05, 1)] * len(exits), np.int64).reshape(-1, 256)
    medians = [
        np.sort(compute_confidences(trace_chain(chain, INPUTS)[name], tables[0]))[20]
        for name in exits
    ]
    return Int8Cascade(chain, tables, np.repeat(np.int64(medians), 3).reshape(-1, 3))


def generate_cascade_sources(model, target, name="a name that is long enough to be truncated in C"):
    names = cascade.get_subgraph_names(name, len(model.chain.subgraphs))
    pairs = zip(model.chain.subgraphs, names, strict=True)
    subgraph_sources = [
        generate_sources(subgraph.model, target, name=prefix) for subgraph, prefix in pairs
    ]
    files = {name: text for sources in subgraph_sources for name, text in sources.files.items()}
    estimate = combine_footprints([sources.estimate for sources in subgraph_sources], Usage())
    return cascade.generate_cascade(model, name, CLASSES, files, estimate)


@pytest.mark.parametrize(
    ("exits", "handoff", "target"),
    [
        (["first", "last"], None, make_custom_target("cortex-m0plus")),
        (["first"], INPUT, make_custom_target("cortex-m4")),
        (["first"], "first", make_custom_target("cortex-m4")),
        ([], "trunk", F401),
    ],
    ids=["no later tier", "sends the input", "sends its logits", "no exit"],
)
def test_cascade_matches_reference_at_each_exit(tmp_path, exits, handoff, target):
    model = make_median_cascade(exits, handoff)
    measurements, exit_cycles = build_firmware(
        tmp_path, model, generate_cascade_sources(model, target), target, inputs=INPUTS
    )
    assert set(run_cascade(model, INPUTS)[:, 3]) == {-1, *range(len(exits))}
    assert len(exit_cycles) == len(exits) + 1
    if len(exits) > 1:
        assert exit_cycles[0] < exit_cycles[1] <= measurements.footprint.total.cycles


def test_verification_detects_bug_in_unreached_exit(tmp_path):
    model = make_median_cascade(["first", "last"], None)
    model = evolve(model, thresholds=model.thresholds * 0)
    sources = generate_cascade_sources(model, F401, "m")
    faulty_source = sources.files["m.c"].replace("(1, m_arena.subgraph3", "(1, m_arena.subgraph2")
    sources = evolve(sources, files={**sources.files, "m.c": faulty_source})
    with pytest.raises(TccError, match="differs from the integer reference"):
        build_firmware(tmp_path, model, sources, F401, inputs=INPUTS)


@pytest.mark.skipif(not shutil.which(GCC), reason=f"needs {GCC}")
def test_gcc_and_makefile_build_cascade(tmp_path):
    model = make_median_cascade(["first"], "trunk")
    build_firmware(
        tmp_path, model, generate_cascade_sources(model, F401), F401, inputs=INPUTS, toolchain="gcc"
    )
    subprocess.run(["make", "-C", tmp_path], check=True, capture_output=True)
    assert (tmp_path / "out/firmware.bin").stat().st_size
