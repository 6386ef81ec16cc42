"""Tests that invalid operators are rejected, and in most cases that LiteRT agrees."""

import json
from hashlib import sha256

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tcc
from tcc.backends.importers.tflite.read import read_tflite
from tcc.runtime.errors import TccError
from tests.backends.models import ModelBuilder, run_litert_reference, run_tflite_micro

INPUTS = np.random.default_rng(0).integers(-128, 128, (4, 64), np.int8)
UINT8_QUANTIZATION = schema.QuantizationParametersT(scale=[1 / 255], zeroPoint=[0])
OPS = {
    "conv": lambda m: m.add_conv(m.input, 4, (4, 4)),
    "depthwise": lambda m: m.add_conv(m.input, 1, (3, 3), depthwise=True),
    "dense": lambda m: m.add_dense(m.input, 4),
    "per-tensor dense": lambda m: m.add_dense(m.input, 4, per_channel=False),
    "pool": lambda m: m.add_pool(m.input, "average", (2, 2), (2, 2)),
    "concatenation": lambda m: m.add_concatenation([m.input, m.input], 3),
    "softmax": lambda m: m.add_softmax(m.input),
    "logistic": lambda m: m.add_logistic(m.input),
    "add": lambda m: m.add_sum(m.input, m.input),
    "mean": lambda m: m.add_reduction(m.input, "MEAN"),
    "embedding": lambda m: m.add_embedding(m.input, 2),
}


def make_model(op, target=None, **changes):
    """Return a model of `op`, with `changes` applied to its last operator's `target` part."""
    model = ModelBuilder((1, 4, 4, 4))
    output = OPS[op](model)
    operator = model.graph.operators[-1]
    tensors = [model.graph.tensors[index] for index in (*operator.inputs, output.index)]
    targets = {
        "operator": lambda: operator,
        "options": lambda: operator.builtinOptions,
        "input": lambda: tensors[0],
        "axes": lambda: model.file.buffers[tensors[1].buffer],
        "weight quantization": lambda: tensors[1].quantization,
        "bias": lambda: tensors[2],
        "bias quantization": lambda: tensors[2].quantization,
        "output quantization": lambda: tensors[-1].quantization,
    }
    for name, value in changes.items():
        setattr(targets[target](), name, value)
    return model.serialize(output)


def assert_import_fails(data, message):
    with pytest.raises(TccError, match=message):
        read_tflite(data)


@pytest.mark.parametrize(
    ("op", "target", "changes", "message"),
    [
        ("concatenation", "options", {"fusedActivationFunction": 1}, "activation is unsupported"),
        ("concatenation", "options", {"axis": 7}, r"axis must be in \[-4, 4\), got 7"),
        ("softmax", "output quantization", {"scale": [1 / 128]}, "1/256.* got .0.0078125,"),
        ("softmax", "output quantization", {"zeroPoint": [0]}, r"-128\), got \(.*, 0\)"),
        ("softmax", "operator", {"inputs": [0, 0]}, "SOFTMAX: input count .* got 2"),
        ("logistic", "output quantization", {"scale": [1 / 128]}, "LOGISTIC: .* must be .1/256"),
        ("conv", "weight quantization", {"quantizedDimension": 7}, "dimension must be 0, got 7"),
        ("depthwise", "weight quantization", {"quantizedDimension": 0}, "must be 3, got 0"),
        ("dense", "weight quantization", {"quantizedDimension": 1}, "dimension must be 0, got 1"),
        ("per-tensor dense", "bias quantization", {"scale": [0.1]}, "bias scale must .* got 0.1"),
        ("conv", "bias", {"type": schema.TensorType.FLOAT32}, "bias must be int32, got float32"),
        (
            "conv",
            "input",
            {"type": schema.TensorType.UINT8, "quantization": UINT8_QUANTIZATION},
            "a uint8 input",
        ),
        ("mean", "axes", {"data": np.int32([5, 6]).view("u1")}, "axis must be in .* got 5"),
        ("embedding", "options", {"batchDims": 1}, "batch_dims must be 0, got 1"),
    ],
)
def test_importer_rejects_operators_that_litert_rejects(op, target, changes, message):
    read_tflite(make_model(op))
    data = make_model(op, target, **changes)
    assert_import_fails(data, message)
    with pytest.raises((RuntimeError, ValueError)):
        run_litert_reference(data, INPUTS)


@pytest.mark.parametrize("changes", [{"scale": [0.5]}, {"zeroPoint": [0]}])
def test_importer_rejects_rescaling_pool_as_tflite_micro(changes):
    data = make_model("pool", "output quantization", **changes)
    assert_import_fails(data, "output quantization must equal the input's")
    with pytest.raises(RuntimeError):
        run_tflite_micro(data, INPUTS)


def test_importer_rejects_scales_on_wrong_axis_of_equal_length():
    """The runtimes would ignore `quantizedDimension` and scale the output channels instead."""
    assert_import_fails(make_model("conv", "weight quantization", quantizedDimension=3), "0, got 3")


def test_importer_rejects_overflowing_add():
    """TFLite Micro and LiteRT both abort on this model."""
    assert_import_fails(
        make_model("add", "output quantization", scale=[1e-9]), "input scale must be below"
    )


def test_stored_build_skips_validation(tmp_path):
    (tmp_path / "model.tflite").write_bytes(make_model("conv"))
    directory = tmp_path / "build"
    tcc.build(tmp_path / "model.tflite", out=directory)
    expected = tcc.classify(directory, INPUTS.view(np.uint8)).confidence
    invalid_model = make_model("conv", "weight quantization", quantizedDimension=3)
    manifest = json.loads((directory / "manifest.json").read_bytes())
    manifest["files"]["model.tflite"] = sha256(invalid_model).hexdigest()
    (directory / "model.tflite").write_bytes(invalid_model)
    (directory / "manifest.json").write_text(json.dumps(manifest))
    assert np.array_equal(tcc.classify(directory, INPUTS.view(np.uint8)).confidence, expected)
