import numpy as np
import pytest

from tcc.backends.quantize import predict_int8_classes, quantize_model
from tcc.compiler.data.dataset import Examples
from tcc.compiler.ir import ops
from tcc.compiler.metrics import is_large_accuracy_drop
from tcc.runtime.errors import TccError
from tests.compiler.training.models import (
    build_1d_graph,
    create_float_model,
    create_training_config,
)

INPUT_RANGE = (-128 / 127.5, 127 / 127.5)


def create_examples(seed, row_count=1000):
    """Return examples whose class is the sign of the first column. The second column is noise."""
    inputs = (np.random.default_rng(seed).integers(-128, 128, (row_count, 2)) + 0.0) / 127.5
    return Examples(inputs.astype(np.float32), (inputs[:, 0] >= 0).astype(np.int32))


def create_model(amplitude):
    """Return an exact float model whose hidden layer has a signal of `amplitude` and unit noise."""
    model = create_float_model(build_1d_graph(2, ops.Dense(2), ops.Clamp(), ops.Dense(2)))
    hidden_weights, output_weights = model.weights["dense1"], model.weights["dense3"]
    hidden_weights["kernel"][:], hidden_weights["bias"][:] = (
        [[amplitude, 0], [0, 1]],
        [amplitude, 1],
    )
    output_weights["kernel"][:], output_weights["bias"][:] = (
        [[0, 4 / amplitude], [0, 0]],
        [0, -3.99],
    )
    return model


def run_quantization(model, training=None, validation=None, input_range=INPUT_RANGE):
    training, validation = training or create_examples(0), validation or create_examples(1)
    config = create_training_config(model.graph, training)
    [tflite], _, result = quantize_model(model, (), (training, validation), config, input_range)
    return tflite, result


def test_accurate_int8_model_skips_fine_tuning():
    data, record = run_quantization(create_model(1))
    assert not record.fine_tuned
    assert record.float_accuracy == 1
    assert record.int8_accuracy == np.mean(
        predict_int8_classes(data, create_examples(1).inputs) == create_examples(1).labels
    )


def test_fine_tuning_recovers_rounding_loss():
    data, record = run_quantization(create_model(0.015))
    assert record.fine_tuned
    assert (
        np.mean(predict_int8_classes(data, create_examples(2).inputs) == create_examples(2).labels)
        > 0.99
    )


def test_remaining_loss_raises_error_with_both_accuracies():
    """No weights can recover a signal that is smaller than the input's quantization step."""
    training, validation = (
        Examples(e.inputs / 1000, e.labels) for e in (create_examples(0), create_examples(1))
    )
    model = create_float_model(build_1d_graph(2, ops.Dense(2)))
    model.weights["dense1"]["kernel"][:] = [[0, 4000], [0, 0]]
    model.weights["dense1"]["bias"][:] = [0, 0.01]
    with pytest.raises(TccError, match=r"falls from 100.0% to [45]\d\.\d%"):
        run_quantization(model, training, validation)


@pytest.mark.parametrize(
    ("row_count", "lost_count", "gained_count", "expected"),
    [
        (40, 2, 0, False),
        (40, 8, 0, True),
        (200, 15, 9, False),
        (9000, 90, 0, False),
        (9000, 200, 0, True),
    ],
)
def test_large_drop_exceeds_two_points_and_chance(row_count, lost_count, gained_count, expected):
    float_correct, int8_correct = np.ones((2, row_count), bool)
    int8_correct[:lost_count], float_correct[row_count - gained_count :] = False, False
    assert is_large_accuracy_drop(float_correct, int8_correct) == expected
