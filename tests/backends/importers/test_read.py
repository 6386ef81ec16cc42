import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tcc.backends.importers.tflite import flatbuffer
from tcc.backends.importers.tflite.read import read_tflite
from tcc.compiler.quantization.reference import run_reference
from tcc.runtime.errors import TccError
from tests.backends.c.parity import assert_outputs_match, make_edge_case_inputs
from tests.backends.models import ModelBuilder, run_tflite_micro
from tests.backends.random_models import make_edge_case_model

ALL_INT8_VALUES = np.arange(-128, 128, dtype=np.int8)[None]


def test_error_lists_all_unsupported_ops():
    model = ModelBuilder((1, 8, 8, 4))
    x = model.add_unary("ELU", model.input, 1 / 128, 0)
    x = model.add_conv(model.add_unary("HARD_SWISH", x, 0.1, 0), 4, (3, 3), activation="tanh")
    with pytest.raises(TccError) as error_info:
        read_tflite(model.serialize(model.add_unary("ELU", x, 1 / 128, 0)))
    error_lines = [line.strip() for line in str(error_info.value).splitlines()[1:-1]]
    assert sorted(error_lines) == [
        "CONV_2D: fused activation must be none or a ReLU, got code 4 (x1)",
        "ELU (x2)",
        "HARD_SWISH (x1)",
    ]


def test_importer_rejects_float_model():
    model = ModelBuilder((1, 4), dtype="float32")
    weights = model.add_tensor((2, 4), dtype="float32", values=np.ones((2, 4)))
    y = model.add_operator(
        "FULLY_CONNECTED", [model.input, weights], model.add_tensor((1, 2), dtype="float32")
    )
    with pytest.raises(TccError, match="a float model"):
        read_tflite(model.serialize(y))


@pytest.mark.parametrize("data", [b"", b"model { dense(3) }\n" * 9])
def test_importer_rejects_other_file_formats(data):
    with pytest.raises(TccError, match="not a TFLite model"):
        read_tflite(data)


def test_importer_rejects_truncated_file():
    data = make_edge_case_model(1)
    for size in (8, 100, len(data) // 2):
        with pytest.raises(TccError, match="corrupt or truncated"):
            read_tflite(data[:size])


def test_corrupt_byte_yields_model_or_tcc_error():
    model, rng = ModelBuilder((1, 6, 6, 2)), np.random.default_rng(0)
    x = model.add_pool(model.add_conv(model.input, 2, (2, 2)), "max", (2, 2), (2, 2))
    data = model.serialize(model.add_softmax(model.add_dense(model.add_reduction(x, "MEAN"), 2)))
    error_count = 0
    for offset in rng.integers(len(data), size=400):
        try:
            int8_model = read_tflite(data[:offset] + rng.bytes(1) + data[offset + 1 :])
        except TccError:
            error_count += 1
        else:
            inputs = make_edge_case_inputs(int8_model.graph.input.size)[:1]
            assert len(run_reference(int8_model, inputs)) == 1
    assert error_count > 40


def test_importer_rejects_oversized_file_and_tensor(tmp_path):
    with (tmp_path / "huge.tflite").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(TccError, match="too large"):
        flatbuffer.read_model_file(tmp_path / "huge.tflite")
    model = ModelBuilder((1, 5000, 5000, 1))
    with pytest.raises(TccError, match="too large: a tensor has 25,000,000 values"):
        read_tflite(model.serialize(model.add_logistic(model.input)))


def test_importer_rejects_two_outputs():
    model = ModelBuilder((1, 4))
    with pytest.raises(TccError, match="1 inputs and 2 outputs"):
        read_tflite(
            model.serialize(model.add_logistic(model.input), model.add_softmax(model.input))
        )


def test_importer_rejects_dynamic_input_length():
    model = ModelBuilder((1, 1, 4))
    model.graph.tensors[0].shapeSignature = [-1, -1, 4]
    with pytest.raises(TccError, match=r"shape \[-1, -1, 4\].*fixed length"):
        read_tflite(model.serialize(model.add_logistic(model.input)))


def test_importer_reads_buffers_after_flatbuffer():
    model = ModelBuilder((1, 9))
    y = model.add_dense(model.input, 5)
    inline_data, tail, start = model.serialize(y), b"", 4096
    for buffer in model.file.buffers[1:]:
        buffer.offset, buffer.size = start + len(tail), len(buffer.data)
        tail, buffer.data = tail + buffer.data.tobytes(), None
    appended_data, inputs = model.serialize(y).ljust(start, b"\0") + tail, make_edge_case_inputs(9)
    assert_array_equal(
        run_reference(read_tflite(appended_data), inputs), run_tflite_micro(inline_data, inputs)
    )
    with pytest.raises(TccError, match="corrupt or truncated"):
        read_tflite(appended_data[:-1])


def test_per_tensor_dense_rounds_rescale_factor_as_tflite_micro():
    """Each sum is next to a rounding boundary, so the result depends on the factor's 25th bit."""
    for seed in range(5):
        model = ModelBuilder((1, 1), seed, scale=0.0137, zero_point=0)
        bias = ((np.arange(-120, 120) + 0.5) / 2e-7).round()
        y = model.add_dense(
            model.input, 240, per_channel=False, weights=1, factor=2e-7, bias=bias, zero_point=0
        )
        data = model.serialize(y)
        assert_array_equal(
            run_reference(read_tflite(data), ALL_INT8_VALUES.T),
            run_tflite_micro(data, ALL_INT8_VALUES.T),
        )


def test_importer_strips_float_input_and_output():
    model = ModelBuilder((1, 9), dtype="float32")
    y = model.add_dense(model.add_unary("QUANTIZE", model.input, 0.02, 7), 5)
    data = model.serialize(model.add_unary("DEQUANTIZE", y, None, 0, "float32"))
    int8_model, inputs = read_tflite(data), model.rng.normal(size=(20, 9)).astype(np.float32)
    assert int8_model.io_types == ("float32", "float32")
    outputs = int8_model.output.dequantize_array(
        run_reference(int8_model, int8_model.input.quantize_array(inputs))
    )
    assert_array_equal(outputs, run_tflite_micro(data, inputs))


def test_importer_reads_reshape_with_computed_batch_size():
    model = ModelBuilder((1, 3, 4, 2))
    shape = model.add_operator(
        "SHAPE", [model.input], model.add_tensor([4], dtype="int32"), "ShapeOptions", outType=2
    )
    slice_arguments = [model.add_int32_constant([n]) for n in (0, 1, 1)]
    batch = model.add_tensor([], dtype="int32")
    model.add_operator(
        "STRIDED_SLICE", [shape, *slice_arguments], batch, "StridedSliceOptions", shrinkAxisMask=1
    )
    target_shape = model.add_tensor([2], dtype="int32")
    model.add_operator(
        "PACK", [batch, model.add_int32_constant(24)], target_shape, "PackOptions", valuesCount=2
    )
    flat_tensor = model.add_operator(
        "RESHAPE", [model.input, target_shape], model.add_tensor_like(model.input, (1, 24))
    )
    assert_outputs_match(model.serialize(model.add_dense(flat_tensor, 3)))


@pytest.mark.parametrize("op_name", ["QUANTIZE", "RELU", "RELU6", "LOGISTIC", "TANH", "LEAKY_RELU"])
def test_lookup_tables_match_tflite_micro_for_every_value(op_name):
    rng = np.random.default_rng(0)
    for _ in range(30):
        model = ModelBuilder(
            (1, 256), scale=2 ** rng.uniform(-8, -1), zero_point=rng.integers(-128, 100)
        )
        ratio = rng.choice([0.8, rng.uniform(0.3, 3)])  # 0.8 puts values on rounding ties
        fixed_outputs = {"LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}
        y = model.add_tensor(
            (1, 256), *fixed_outputs.get(op_name, (model.input.scale * ratio, -20))
        )
        if op_name == "RELU6":  # TFLite Micro's cannot rescale
            y = model.add_tensor_like(model.input)
        options = "LeakyReluOptions" if op_name == "LEAKY_RELU" else None
        data = model.serialize(
            model.add_operator(op_name, [model.input], y, options, alpha=rng.uniform(-1, 1))
        )
        assert_array_equal(
            run_reference(read_tflite(data), ALL_INT8_VALUES),
            run_tflite_micro(data, ALL_INT8_VALUES),
        )
