"""Tests the import of the operator sequences that TensorFlow's converter emits for Keras layers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tcc.backends.importers.tflite.read import read_tflite
from tcc.compiler.quantization.reference import run_reference
from tcc.runtime.errors import TccError
from tests.backends.c.parity import (
    assert_outputs_match,
    compile_emulated_model,
    make_edge_case_inputs,
)
from tests.backends.models import ModelBuilder, run_tflite_micro


def test_normalization_swish_and_unfolded_batch_norm_match_tflite_micro():
    model = ModelBuilder((1, 1, 40, 1))
    x = model.add_product(
        model.add_difference(model.input, model.add_random_constant([1])),
        model.add_random_constant([1]),
    )
    x = model.add_conv(x, 5, (1, 3))
    x = model.add_sum(
        model.add_product(model.add_random_constant([5]), x), model.add_random_constant([5])
    )
    x = model.add_product(x, model.add_logistic(x), "relu")
    assert_outputs_match(model.serialize(model.add_unary("TANH", x, 1 / 128, 0)))


def test_importer_rejects_constant_minus_tensor():
    model = ModelBuilder((1, 4))
    with pytest.raises(TccError, match="SUB: second operand must be a per-channel constant"):
        read_tflite(
            model.serialize(model.add_difference(model.add_random_constant([1, 4]), model.input))
        )


def make_dilated_model(
    input_sizes, dilation, front_padding, back_padding, depthwise, for_tflite_micro
):
    """Return a model with a 3-tap convolution, dilated by SPACE_TO_BATCH_ND as Keras exports it.

    TFLite Micro needs an explicit batch size and a PAD, because its SPACE_TO_BATCH_ND pads with
    arbitrary values.
    """
    model = ModelBuilder((1, *input_sizes, 3), zero_point=-50)
    alignment_padding = -np.add(input_sizes, front_padding + back_padding) % dilation
    source, batch_size = model.input, 1
    pads, crops = (
        [[front_padding, back_padding + n] for n in alignment_padding],
        [[0, n] for n in alignment_padding],
    )
    if for_tflite_micro:
        source, batch_size = (
            model.add_pad(source, [[0, 0], *pads, [0, 0]]),
            dilation ** len(input_sizes),
        )
        pads = np.zeros_like(pads)
    block_shape = model.add_int32_constant([dilation] * len(input_sizes))
    block_grid_sizes = (
        (input_sizes + alignment_padding + front_padding + back_padding) // dilation
    ).tolist()
    x = model.add_tensor_like(model.input, (batch_size, *block_grid_sizes, 3))
    model.add_operator(
        "SPACE_TO_BATCH_ND", [source, block_shape, model.add_int32_constant(pads)], x
    )
    x = model.add_reshape(x, (batch_size, *[1, *block_grid_sizes][-2:], 3))
    kernel_size = (3 if len(input_sizes) == 2 else 1, 3)
    x = model.add_conv(x, 2, kernel_size, padding="valid", activation=None, depthwise=depthwise)
    model.graph.tensors[x.index].shape[0] = batch_size
    x = model.add_reshape(x, (batch_size, *x.dims[-len(input_sizes) - 1 :]))
    y = model.add_tensor_like(
        x, (1, *(n + front_padding + back_padding - 2 * dilation for n in input_sizes), x.dims[-1])
    )
    return model.serialize(
        model.add_operator(
            "BATCH_TO_SPACE_ND", [x, block_shape, model.add_int32_constant(crops)], y
        )
    )


@pytest.mark.parametrize(
    ("case", "taps"),
    [
        (((64,), 8, 16, 0, False), 3),  # causal
        (((64,), 4, 4, 4, True), 3),  # same
        (((61,), 2, 0, 0, False), 5),  # valid, of a length that the dilation does not divide
        (((9, 10), 2, 2, 2, False), 25),
    ],
)
def test_dilated_convolution_matches_tflite_micro(case, taps):
    int8_model = read_tflite(make_dilated_model(*case, for_tflite_micro=False))
    inputs = make_edge_case_inputs(int8_model.graph.input.size)
    expected = run_tflite_micro(make_dilated_model(*case, for_tflite_micro=True), inputs)
    assert_array_equal(run_reference(int8_model, inputs), expected)
    emulator = compile_emulated_model(int8_model)
    assert_array_equal(emulator.run_batch(inputs), expected)
    windows = [node.op.window for node in int8_model.graph.nodes if hasattr(node.op, "window")]
    assert [window.cell_count for window in windows] == [taps]


def test_positionwise_dense_imports_with_unknown_batch():
    def make_model(rows, declared_shape):
        model = ModelBuilder((1, 7, 4))
        x = model.add_reshape(model.input, (rows, 4))
        model.graph.tensors[x.index].shape = declared_shape
        return model.serialize(
            model.add_softmax(model.add_reshape(model.add_dense(x, 5), (1, 7, 5)))
        )

    int8_model, inputs = read_tflite(make_model(1, [1, 1])), make_edge_case_inputs(28)
    assert_array_equal(
        run_reference(int8_model, inputs), run_tflite_micro(make_model(7, [7, 4]), inputs)
    )


def make_keras_embedding(dtype, rows):
    model = ModelBuilder((1, 20), dtype=dtype)
    table = model.add_random_constant([rows, 4])
    cast_input = model.add_unary("CAST", model.input, None, 0, "int32")
    is_negative, wrapped_indices, indices = (
        model.add_tensor((1, 20), dtype=t) for t in ("bool", "int32", "int32")
    )
    model.add_operator("LESS", [cast_input, model.add_int32_constant(0)], is_negative)
    model.add_operator(
        "ADD", [cast_input, model.add_int32_constant(rows)], wrapped_indices, "AddOptions"
    )
    model.add_operator("SELECT_V2", [is_negative, wrapped_indices, cast_input], indices)
    y = model.add_tensor_like(table, (1, 20, 4))
    return model.serialize(model.add_operator("GATHER", [table, indices], y, "GatherOptions"))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_keras_embedding_reads_each_byte_minus_128(dtype):
    builder, inputs = ModelBuilder((1, 20)), make_edge_case_inputs(20)
    expected = run_tflite_micro(builder.serialize(builder.add_embedding(builder.input, 4)), inputs)
    assert_array_equal(
        run_reference(read_tflite(make_keras_embedding(dtype, 256)), inputs), expected
    )
    with pytest.raises(TccError, match="with 256 rows"):
        read_tflite(make_keras_embedding(dtype, 257))
