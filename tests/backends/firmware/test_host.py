from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tcc.backends.firmware.host import compile_host_model, detect_host_isa
from tcc.backends.importers.tflite.read import read_tflite
from tcc.runtime.errors import TccError
from tcc.runtime.native.kernels import list_isas
from tcc.runtime.native.library import get_host_platform
from tests.backends.firmware.programs import make_random_inputs
from tests.backends.models import ModelBuilder


@pytest.fixture(scope="module")
def model():
    builder = ModelBuilder((1, 1, 64, 1))
    x = builder.add_conv(builder.add_conv(builder.input, 32, (1, 3)), 16, (1, 7))
    return read_tflite(builder.serialize(builder.add_reduction(x, "MEAN")))


@pytest.fixture(scope="module")
def host_model(model):
    return compile_host_model(model, thread_count=1)


def test_threads_use_separate_arenas(model, host_model):
    inputs = make_random_inputs(10_000, 64)
    assert_array_equal(compile_host_model(model, thread_count=4)(inputs), host_model(inputs))


def test_host_model_supports_concurrent_calls(host_model):
    inputs = make_random_inputs(3_000, 64)
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(host_model, [inputs] * 4):
            assert_array_equal(actual, host_model(inputs))


def test_host_model_accepts_empty_and_strided_inputs(host_model):
    inputs = make_random_inputs(6, 128)[::2, ::2]
    assert host_model(inputs[:0]).shape == (0, 16)
    assert np.array_equal(host_model(inputs), host_model(inputs.copy()))


def test_host_model_rejects_wrong_row_size(host_model):
    with pytest.raises(ValueError, match="rows of 64 int8"):
        host_model(make_random_inputs(2, 63))


def test_environment_variable_caps_instruction_set(model, host_model, monkeypatch):
    baseline, inputs = list_isas(get_host_platform())[0], make_random_inputs(5, 64)
    assert host_model.isa == detect_host_isa()
    monkeypatch.setenv("TCC_ISA", baseline)
    capped_model = compile_host_model(model)
    assert capped_model.isa == baseline
    assert_array_equal(capped_model(inputs), host_model(inputs))


def test_unknown_instruction_set_is_rejected(monkeypatch):
    monkeypatch.setenv("TCC_ISA", "mmx")
    with pytest.raises(TccError, match=r"TCC_ISA must be one of .*, got 'mmx'"):
        detect_host_isa()
