"""Compares ONNX graphs, run by ONNX Runtime, with JAX, TFLite Micro and the runtime's features."""

import numpy as np
import onnx
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy.special import softmax

from tcc.backends.importers.tflite.read import read_tflite
from tcc.backends.onnx.write import apply_calibrations, write_bit_exact_onnx, write_onnx
from tcc.compiler.cascade.calibration import Calibration
from tcc.compiler.cascade.partition import partition_graph
from tcc.compiler.data.scaling import fit_column
from tcc.compiler.elaborate.expand import elaborate_model
from tcc.compiler.ir import ops
from tcc.compiler.ir.graph import INPUT, ExitPoint, Graph
from tcc.compiler.ir.ops import Softmax
from tcc.compiler.ir.weights import FloatModel
from tcc.compiler.passes.fold import fold_model
from tcc.compiler.quantization.chain import Int8Chain, Int8Subgraph, build_exponential_table
from tcc.compiler.quantization.model import Int8Layer, Int8Model, Quantization
from tcc.compiler.quantization.ranges import calibrate_ranges
from tcc.compiler.training.forward import compute_logits
from tcc.dsl.data_settings import Bins, Log, MinMax, Quantile
from tcc.runtime.artifact.manifest import BoundaryTensor, Tier
from tcc.runtime.board.protocol import compute_confidences
from tcc.runtime.inference.exit_rule import compute_predictions, find_accepting_exits
from tcc.runtime.inference.predictor import predict_all_exits
from tcc.runtime.inference.tier_model import OnnxTier, create_unreachable_thresholds
from tcc.runtime.inputs.session_bytes import SessionFeatures
from tcc.runtime.inputs.table_columns import TableFeatures
from tests.backends.c.parity import make_edge_case_inputs
from tests.backends.models import ModelBuilder, run_tflite_micro
from tests.backends.random_models import make_edge_case_model
from tests.compiler.training.models import (
    build_1d_graph,
    create_float_model,
    generate_float_model,
    generate_sessions,
)
from tests.specs import DATA, load_spec_text


def run_bit_exact_onnx(model, inputs, exits=None, exp_tables=()):
    """Run `model` in ONNX Runtime on `inputs` as int8 values, ignoring its input scale."""
    identity_graph = Graph(model.graph.input, (), (ExitPoint("output", INPUT),))
    identity_model = Int8Model(identity_graph, {INPUT: Int8Layer(Quantization(1 / 255, -128))})
    input_subgraph = Int8Subgraph(INPUT, "requantized", identity_model)
    chain = Int8Chain(
        (input_subgraph, Int8Subgraph("requantized", "end", model)), exits or {}, "end"
    )
    features = SessionFeatures(input_length=inputs.shape[1], extractor=None)
    tier = OnnxTier(write_bit_exact_onnx(chain, exp_tables, features), list(chain.exits), threads=1)
    return tier.run(
        inputs.view(np.uint8) ^ 0x80,
        create_unreachable_thresholds(len(chain.exits), chain.get_tensor_size("end")),
    )


def test_bit_exact_graph_matches_tflite_micro():
    files = [make_edge_case_model(seed) for seed in range(60)]
    files = [data for data in files if read_tflite(data).graph.nodes[-1].op != Softmax()]
    assert len(files) > 30
    for data in files:
        model = read_tflite(data)
        inputs = make_edge_case_inputs(model.graph.input.size)
        assert_array_equal(
            run_bit_exact_onnx(model, inputs).handoff, run_tflite_micro(data, inputs)
        )


@pytest.mark.parametrize("temperature", [0.05, 1, 20, 1e6])
def test_bit_exact_exit_matches_firmware_score_and_approximates_softmax(temperature):
    builder = ModelBuilder((1, 1, 24, 1))
    model = read_tflite(
        builder.serialize(builder.add_dense(builder.add_flatten(builder.input), 12))
    )
    inputs = np.random.default_rng(0).integers(-128, 128, (500, 24), np.int8)
    table = build_exponential_table(model.output.scale, temperature)
    outputs = run_bit_exact_onnx(model, inputs, {"only": "end"}, [table])
    predicted_classes, confidence = compute_predictions(outputs.probabilities[0])
    assert_array_equal(predicted_classes, outputs.handoff.argmax(axis=1))
    assert_array_equal(confidence, compute_confidences(outputs.handoff, table))
    expected = softmax(outputs.logits[0].astype(float) / temperature, axis=1)
    assert np.abs(outputs.probabilities[0] - expected).max() < 3e-4


CASCADE = """model m {
  on device {
    conv(4, 3, 2), batchnorm, relu, exit a { dense(classes) }
    conv(5, 3), relu, exit b { global_maxpool, dense(classes) }
    maxpool(2)
  }
  on edge { residual { conv(channels, 3), relu } }
  on cloud { dense(8), relu, exit c { dense(classes) }, dense(7), relu, dense(classes) }
}"""


def make_session_features(length):
    return SessionFeatures(input_length=length, extractor=None)


def write_single_tier(model, quantization_params=None):
    features = make_session_features(model.graph.input.size)
    return write_onnx(model, partition_graph(model.graph)[0], features, None, quantization_params)


def run_graph(graph, inputs, class_count):
    return OnnxTier(graph, ["output"]).run(inputs, create_unreachable_thresholds(1, class_count))


@pytest.fixture(scope="module")
def cascade(tmp_path_factory):
    """Return a three-tier float model, and each of its tiers with its ONNX graph."""
    spec = load_spec_text(tmp_path_factory.mktemp("spec"), DATA + CASCADE)
    model = create_float_model(elaborate_model(spec, 24, "xyz"))
    folded_model, input_format, tiers = fold_model(model), make_session_features(24), []
    for partition in partition_graph(folded_model.graph):
        size = partition.handoff and folded_model.graph.shapes[partition.handoff].size
        handoff_format = size and BoundaryTensor(values=size, dtype="float32")
        exits = tuple(point.name for point in partition.exits)
        tier = Tier(name=partition.tier, model="", exits=exits, sends=handoff_format)
        tiers.append((tier, write_onnx(folded_model, partition, input_format, handoff_format)))
        input_format = handoff_format
    return model, tiers


@pytest.mark.parametrize("seed", range(8))
def test_float_graph_matches_jax_logits(seed):
    model = generate_float_model(seed)
    inputs = generate_sessions(64, model.graph.input.size, seed)
    expected, graph = compute_logits(model, inputs), write_single_tier(fold_model(model))
    onnx.checker.check_model(graph, full_check=True)
    np.testing.assert_allclose(
        run_graph(graph, inputs, expected.shape[2]).logits, expected, atol=1e-3
    )


@pytest.mark.parametrize("seed", range(3))
def test_int8_graph_approximates_float_logits(seed):
    model = fold_model(generate_float_model(seed))
    inputs = generate_sessions(64, model.graph.input.size, seed)
    ranges = calibrate_ranges(model, inputs, (0.0, 1.0))
    graph = write_single_tier(
        model, {name: Quantization.from_range(*bounds) for name, bounds in ranges.items()}
    )
    kernels = [
        tensor for tensor in onnx.load_from_string(graph).graph.initializer if len(tensor.dims) == 4
    ]
    assert {kernel.data_type for kernel in kernels} == {onnx.TensorProto.INT8}
    expected = compute_logits(model, inputs)
    assert np.abs(run_graph(graph, inputs, expected.shape[2]).logits - expected).mean() < 0.15


def test_int8_graph_preserves_large_bias_with_tiny_weights():
    model = create_float_model(_make_dense_graph())
    model.weights[model.graph.output]["kernel"][:, 0] = 1e-8
    model.weights[model.graph.output]["bias"][0] = 5
    graph = write_single_tier(model, {INPUT: Quantization.from_range(0, 1)})
    np.testing.assert_allclose(
        run_graph(graph, generate_sessions(8, 6), 2).logits[0, :, 0], 5, atol=1e-3
    )


def test_graph_has_pinned_versions_and_dynamic_batch(cascade):
    for _, graph in cascade[1]:
        onnx.checker.check_model(graph, full_check=True)
        model = onnx.load_from_string(graph)
        assert (model.ir_version, [opset.version for opset in model.opset_import]) == (8, [17])
        assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param


@pytest.mark.parametrize("event_count", [3, 1500])
def test_tiers_match_unpartitioned_model(cascade, event_count):
    model, tiers = cascade
    models = [OnnxTier(graph, tier.exits) for tier, graph in tiers]
    actual, _ = predict_all_exits(
        [tier for tier, _ in tiers], models, generate_sessions(event_count, 24), 3
    )
    np.testing.assert_allclose(
        actual, compute_logits(model, generate_sessions(event_count, 24)), atol=1e-4
    )


@pytest.mark.parametrize("quantile", [0.0, 0.5, 1.0])
def test_graph_skips_rows_after_early_exit(cascade, quantile):
    tier, graph = cascade[1][0]
    device, inputs = OnnxTier(graph, tier.exits), generate_sessions(200, 24)
    expected = device.run(inputs, create_unreachable_thresholds(2, 3))
    predicted_classes, scores = compute_predictions(expected.probabilities)
    thresholds = np.quantile(scores, quantile, axis=1).astype(np.int32)[:, None].repeat(3, axis=1)
    exit_indices = find_accepting_exits(predicted_classes, scores, thresholds)
    actual = device.run(inputs, thresholds)
    np.testing.assert_allclose(
        actual.logits[1, exit_indices > 0], expected.logits[1, exit_indices > 0], atol=1e-5
    )
    np.testing.assert_allclose(
        actual.handoff[exit_indices == 2], expected.handoff[exit_indices == 2], atol=1e-5
    )
    assert not actual.logits[1, 1:][exit_indices[1:] == 0].any()


@pytest.mark.parametrize("temperatures", [(2.0,), (1.0, 1.0, 0.5, 3.0, 0.7, 2.0)])
def test_graph_probabilities_match_calibration(temperatures):
    calibration, inputs = Calibration(temperatures), generate_sessions(300, 6)
    graph = write_single_tier(create_float_model(_make_dense_graph()))
    outputs = run_graph(apply_calibrations(graph, {"output": calibration}), inputs, 2)
    expected = calibration.compute_probabilities(outputs.logits[0])
    np.testing.assert_allclose(outputs.probabilities[0], expected, atol=1e-6)
    assert np.abs(expected - Calibration().compute_probabilities(outputs.logits[0])).max() > 0.05


@pytest.mark.parametrize("scale", [Quantile(), Log(0, 1), MinMax(-3, 2), Bins()])
def test_graph_scales_table_exactly_as_training(scale):
    rng = np.random.default_rng(0)
    lognormal_values = np.exp(rng.normal(0, 8, 3000))
    frame = pl.DataFrame(
        {
            "heavy": lognormal_values,
            "proto": rng.choice(["tcp", "udp", "icmp"], 3000),
            "gaps": np.where(lognormal_values > 50, np.nan, rng.normal(size=3000)),
            "few": rng.integers(4, size=3000).astype(float),
            "flat": np.ones(3000),
        }
    )
    columns = tuple(fit_column(column, scale) for column in frame.head(500))
    features = TableFeatures(columns=columns, low=scale.low, high=scale.high)
    edge_values = [np.nan, np.inf, -np.inf, 1e300, -0.0, *columns[0].knots]
    edge_rows = dict.fromkeys(frame.columns, edge_values) | {
        "proto": ["sctp", None] + ["tcp"] * (len(edge_values) - 2)
    }
    frame = pl.concat([frame, pl.DataFrame(edge_rows)])

    identity_graph = Graph(
        ops.Shape(1, features.input_length, 1), (), (ExitPoint("output", INPUT),)
    )
    graph = write_onnx(
        FloatModel(identity_graph, {}), partition_graph(identity_graph)[0], features, None
    )
    actual = run_graph(graph, features.encode_rows(frame, raw=True), features.input_length).logits[
        0
    ]
    np.testing.assert_array_equal(actual, features.encode_rows(frame))


def _make_dense_graph():
    return build_1d_graph(6, ops.Dense(2))
