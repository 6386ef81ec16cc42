import numpy as np
import pytest

from tcc.compiler.ir import ops
from tcc.compiler.ir.weights import decode_weights, encode_weights
from tcc.runtime.errors import TccError
from tests.compiler.training.models import build_1d_graph, create_1d_window, create_float_model

MODEL = create_float_model(
    build_1d_graph(8, ops.Conv(3, create_1d_window(2)), ops.BatchNorm(), ops.Dense(2))
)
DATA = encode_weights(MODEL)


def test_safetensors_round_trip_preserves_weights():
    np.testing.assert_equal(decode_weights(MODEL.graph, DATA).weights, MODEL.weights)


@pytest.mark.parametrize(
    ("graph", "data", "message"),
    [
        (MODEL.graph, DATA[:-9], "cannot load the weights"),
        (
            MODEL.graph,
            DATA.replace(b'version":"1"', b'version":"9"'),
            "format_version must be 1, got 9",
        ),
        (build_1d_graph(8, ops.Dense(2)), DATA, "weights have shapes"),
    ],
    ids=["truncated", "newer format", "different graph"],
)
def test_incompatible_weights_are_rejected(graph, data, message):
    with pytest.raises(TccError, match=message):
        decode_weights(graph, data)
