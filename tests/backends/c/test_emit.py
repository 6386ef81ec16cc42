import re
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tcc.backends.c.emit import generate_sources
from tcc.backends.importers.tflite.read import read_tflite
from tests.backends.c.parity import (
    assert_outputs_match,
    compile_emulated_model,
    make_edge_case_inputs,
    make_target,
)
from tests.backends.models import ModelBuilder, run_tflite_micro
from tests.backends.random_models import FAMILIES, draw_choice, make_edge_case_model


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_match_tflite_micro(seed):
    assert_outputs_match(make_edge_case_model(seed))


@pytest.mark.parametrize("seed", range(100, 124))
def test_random_kernel_choices_match_tflite_micro(seed):
    rng = np.random.default_rng(seed)
    assert_outputs_match(
        make_edge_case_model(seed), select_kernel=lambda kernels: draw_choice(rng, *kernels)
    )


@pytest.mark.parametrize("cpu", ["cortex-m0plus", "cortex-m3", "cortex-m7", "cortex-m33"])
@pytest.mark.parametrize("seed", [300, 301, 302])
def test_other_cpus_match_tflite_micro(cpu, seed):
    data = make_edge_case_model(seed)
    model = read_tflite(data)
    inputs = make_edge_case_inputs(model.graph.input.size)
    emulator = compile_emulated_model(model, cpu)
    assert_array_equal(emulator.run_batch(inputs), run_tflite_micro(data, inputs))


@pytest.mark.parametrize("family", FAMILIES)
def test_model_families_match_tflite_micro(family):
    assert_outputs_match(family(0))


def make_small_model():
    model = ModelBuilder((1, 8))
    return read_tflite(model.serialize(model.add_dense(model.input, 4)))


def test_emitter_escapes_names_and_labels(tmp_path):
    labels = ['a"b\\', "*/ x /*", "??/ é\n7", "%s"]
    sources = generate_sources(make_small_model(), make_target(), name="2 */ näme", classes=labels)
    for name, text in sources.files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "main.c").write_text(
        f'#include <stdio.h>\n#include "{sources.prefix}.h"\n'
        "int main(void) { for (int i = 0; i < 4; i++)"
        f' printf("%s|", {sources.prefix}_labels[i]); }}'
    )
    command = ["gcc", "-std=c99", "-Wall", "-Werror", *tmp_path.glob("*.c"), "-o", tmp_path / "run"]
    subprocess.run(command, check=True)
    assert subprocess.check_output([tmp_path / "run"]).decode().split("|")[:-1] == labels


def test_generated_c_includes_only_stdint():
    text = "".join(generate_sources(make_small_model(), make_target(), name="model").files.values())
    assert set(re.findall(r"#include (\S+)", text)) == {'"model.h"', "<stdint.h>"}
