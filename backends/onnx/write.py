"""Writes one tier of a cascade as the bytes of an ONNX file."""

from collections.abc import Mapping

import numpy as np
import onnx
from attrs import evolve

from tcc.backends.onnx import layers
from tcc.backends.onnx.builder import BATCH_AXIS, OnnxBuilder, pack_ints
from tcc.backends.onnx.layers import UINT8_OFFSET, OnnxTensor, flatten_tensor
from tcc.backends.onnx.preprocessing import add_preprocessing
from tcc.compiler.cascade.calibration import Calibration
from tcc.compiler.cascade.partition import Partition
from tcc.compiler.ir.graph import INPUT
from tcc.compiler.ir.weights import FloatModel
from tcc.compiler.quantization.chain import Int8Chain
from tcc.compiler.quantization.fixed_point import Integers
from tcc.compiler.quantization.model import Quantization
from tcc.compiler.unknown.features import FeatureSource
from tcc.runtime.artifact.manifest import BoundaryTensor
from tcc.runtime.board.protocol import FIXED_POINT_ONE
from tcc.runtime.inference import tier_model
from tcc.runtime.inference.exit_rule import MAX_SCORE
from tcc.runtime.inference.tier_model import (
    FEATURES,
    HANDOFF,
    LOGITS,
    PROBABILITIES,
    ROWS,
    THRESHOLDS,
    create_unreachable_thresholds,
)
from tcc.runtime.inputs.features import Features


def add_calibrated_softmax(graph: OnnxBuilder, exit_name: str, logits: str) -> str:
    """Add a softmax scaled by the constant EXIT.temperatures, which has one value per bin."""
    temperatures = graph.add_constant(np.ones(1, np.float32), f"{exit_name}.temperatures")
    bin_count = graph.add_cast(graph.add_op("Size", temperatures), np.float32)
    confidence = graph.add_op("ReduceMax", graph.add_op("Softmax", logits), axes=[1])
    bin_index = graph.add_op("Floor", graph.add_op("Mul", confidence, bin_count))
    bin_index = graph.add_op("Min", bin_index, graph.add_op("Sub", bin_count, np.float32(1)))
    temperature = graph.add_op("Gather", temperatures, graph.add_cast(bin_index, np.int32))
    return graph.add_op("Softmax", graph.add_op("Div", logits, temperature))


def add_bit_exact_softmax(graph: OnnxBuilder, logits: str, exp_table: Integers) -> str:
    """Add a softmax whose largest output equals the firmware's score divided by `MAX_SCORE`."""
    logits, scale = graph.add_cast(logits, np.int32), MAX_SCORE * FIXED_POINT_ONE
    distances = graph.add_op("Sub", graph.add_op("ReduceMax", logits, axes=[1]), logits)
    powers = graph.add_op("Gather", exp_table, distances)
    score = graph.add_op("Div", np.int64(scale), graph.add_op("ReduceSum", powers, pack_ints(1)))
    products = graph.add_cast(graph.add_op("Mul", powers, score), np.float32)
    return graph.add_op("Div", products, np.float32(scale))


def apply_calibrations(graph: bytes, calibrations: Mapping[str, Calibration]) -> bytes:
    model = onnx.load_from_string(graph)
    for constant in model.graph.initializer:
        exit_name, _, role = constant.name.partition(".")
        if role == "temperatures" and exit_name in calibrations:
            values = np.array(calibrations[exit_name].temperatures, np.float32)
            constant.CopyFrom(onnx.numpy_helper.from_array(values, constant.name))
    return bytes(model.SerializeToString())


def add_thresholds_input(graph: OnnxBuilder, exit_count: int, class_count: int) -> None:
    """Declare the optional thresholds input. With its default value no event exits early."""
    graph.add_input(THRESHOLDS, np.int32, (exit_count, class_count))
    graph.add_constant(create_unreachable_thresholds(exit_count, class_count), THRESHOLDS)


def add_exit_rule(graph: OnnxBuilder, probabilities: str, exit_index: int) -> str:
    """Add nodes that output the indices of the rows below the thresholds of exit `exit_index`."""
    predicted_class = graph.add_op("ArgMax", probabilities, axis=1, keepdims=0)
    confidence = graph.add_op("ReduceMax", probabilities, axes=[1], keepdims=0)
    scores = graph.add_cast(graph.add_op("Mul", confidence, np.float32(MAX_SCORE)), np.int32)
    thresholds = graph.add_op("Gather", THRESHOLDS, np.int64(exit_index))
    is_below = graph.add_op("Less", scores, graph.add_op("Gather", thresholds, predicted_class))
    rows = graph.add_op("Reshape", graph.add_op("NonZero", is_below), pack_ints(-1))
    # Some kernels fail on an empty batch, so row 0 is kept if every row exits.
    row_count = graph.add_op("Max", graph.add_op("Shape", rows), pack_ints(1))
    rows = graph.add_op("Concat", rows, pack_ints(0), axis=0)
    return graph.add_op("Slice", rows, pack_ints(0), row_count)


def write_onnx(
    model: FloatModel,
    partition: Partition,
    input_format: Features | BoundaryTensor,
    handoff_format: BoundaryTensor | None,
    quantization_params: Mapping[str, Quantization] | None = None,
    *,
    is_raw: bool = True,
    feature_tensor: tuple[str, Quantization] | None = None,
) -> bytes:
    """Write a partition of a folded model, with uncalibrated exits.

    The tensors in `quantization_params`, and the weights that read them, are int8. Unless `is_raw`,
    the input of a table model is already scaled. The graph also outputs `feature_tensor`, as int8.
    """
    graph, shapes, tensors = OnnxBuilder(), model.graph.shapes, dict[str, OnnxTensor]()
    class_count = shapes[model.graph.output].size
    logit_tensors = {point.tensor for point in partition.exits}

    def store_tensor(name: str, x: OnnxTensor) -> None:
        # Logits stay float, because rounding them would only make the confidence less precise.
        if name not in logit_tensors and (params := (quantization_params or {}).get(name)):
            x = evolve(x, name=layers.add_fake_quant(graph, x.name, params), quantization=params)
        tensors[name] = x

    source = _add_input(graph, input_format, is_raw)
    store_tensor(partition.source, OnnxTensor(source, shapes[partition.source]))
    rows, batch_axis, probabilities = "", BATCH_AXIS, ""
    for index, segment in enumerate(partition.segments):
        if probabilities and segment:
            if not rows:
                add_thresholds_input(graph, len(partition.exits), class_count)
                stop = graph.add_op("Squeeze", graph.add_op("Shape", source, end=1), pack_ints(0))
                rows = graph.add_op("Range", np.int64(0), stop, np.int64(1))
            remaining_rows = add_exit_rule(graph, probabilities, index - 1)
            rows, batch_axis = graph.add_op("Gather", rows, remaining_rows), f"unsure_{index}"
            for name in sorted(tensors.keys() & _find_live_tensors(partition, index)):
                x = graph.add_op("Gather", tensors[name].name, remaining_rows)
                tensors[name] = evolve(tensors[name], name=x)
        for node in segment:
            weights, inputs = model.weights.get(node.name, {}), [tensors[x] for x in node.inputs]
            store_tensor(node.name, layers.add_float_layer(graph, node.op, weights, *inputs))
        if feature_tensor and index == 0:  # no event has exited yet
            name, params = feature_tensor
            x = graph.add_quantize(flatten_tensor(graph, tensors[name]), params)
            graph.add_output(FEATURES, x, np.int8, (batch_axis, shapes[name].size))
        if index < len(partition.exits):
            name, shape = partition.exits[index].name, (batch_axis, class_count)
            logits = flatten_tensor(graph, tensors[partition.exits[index].tensor])
            probabilities = add_calibrated_softmax(graph, name, logits)
            graph.add_output(f"{name}.{LOGITS}", logits, np.float32, shape)
            graph.add_output(f"{name}.{PROBABILITIES}", probabilities, np.float32, shape)
        elif partition.handoff and handoff_format:
            name, x = HANDOFF, flatten_tensor(graph, tensors[partition.handoff])
            if handoff_format.dtype == "int8":
                params = Quantization(handoff_format.scale, handoff_format.zero_point)
                x = graph.add_quantize(x, params)
            graph.add_output(name, x, handoff_format.dtype, (batch_axis, handoff_format.values))
        else:
            break
        if rows:
            graph.add_output(f"{name}.{ROWS}", rows, np.int64, (batch_axis,))
    return graph.serialize_model(partition.tier, max(shapes[name].size for name in tensors))


def write_bit_exact_onnx(
    chain: Int8Chain,
    exp_tables: Integers,
    features: Features,
    *,
    is_raw: bool = True,
    feature_source: FeatureSource | None = None,
) -> bytes:
    """Return a device tier's ONNX bytes, with `write_onnx`'s interface and firmware's results."""
    graph = OnnxBuilder()
    x = add_preprocessing(graph, features, is_raw)
    outputs = {INPUT: graph.add_op("QuantizeLinear", x, *_get_uint8_operands(chain.input))}
    for index, subgraph in enumerate(chain.subgraphs):
        model = subgraph.model
        tensors = {INPUT: OnnxTensor(outputs[subgraph.source], model.graph.input)}
        for node in model.graph.nodes:
            inputs = (tensors[name] for name in node.inputs)
            tensors[node.name] = layers.add_bit_exact_layer(graph, model, node, *inputs)
        outputs[subgraph.output] = flatten_tensor(graph, tensors[model.graph.output])
        if feature_source and feature_source.model_index == index:
            x = flatten_tensor(graph, tensors[feature_source.tensor])
            _add_int8_output(graph, FEATURES, x, model.graph.shapes[feature_source.tensor].size)
    for (name, tensor), exp_table in zip(chain.exits.items(), exp_tables, strict=True):
        shape, x = (BATCH_AXIS, chain.get_tensor_size(tensor)), outputs[tensor]
        operands = _get_uint8_operands(chain.get_quantization(tensor))
        logits = graph.add_op("DequantizeLinear", x, *operands)
        graph.add_output(f"{name}.{LOGITS}", logits, np.float32, shape)
        probabilities = add_bit_exact_softmax(graph, x, exp_table)
        graph.add_output(f"{name}.{PROBABILITIES}", probabilities, np.float32, shape)
    if chain.handoff:
        size = chain.get_tensor_size(chain.handoff)
        _add_int8_output(graph, HANDOFF, outputs[chain.handoff], size)
    sizes = (s.size for subgraph in chain.subgraphs for s in subgraph.model.graph.shapes.values())
    return graph.serialize_model("device", 8 * max(sizes))  # sums are int64


def _add_int8_output(graph: OnnxBuilder, name: str, x: str, size: int) -> None:
    """Add the output `name`, with the int8 values of the uint8 tensor `x`."""
    x = graph.add_op("Sub", graph.add_cast(x, np.int32), np.int32(UINT8_OFFSET))
    graph.add_output(name, graph.add_cast(x, np.int8), np.int8, (BATCH_AXIS, size))


def _add_input(graph: OnnxBuilder, input_format: Features | BoundaryTensor, is_raw: bool) -> str:
    if not isinstance(input_format, BoundaryTensor):
        return add_preprocessing(graph, input_format, is_raw)
    x = graph.add_input(tier_model.INPUT, input_format.dtype, (BATCH_AXIS, input_format.values))
    params = Quantization(input_format.scale, input_format.zero_point)
    return graph.add_dequantize(x, params) if input_format.dtype == "int8" else x


def _get_uint8_operands(params: Quantization) -> tuple[np.float32, np.uint8]:
    return np.float32(params.scale), np.uint8(params.zero_point + UINT8_OFFSET)


def _find_live_tensors(partition: Partition, index: int) -> set[str | None]:
    """Return the names of the tensors that segment `index` or any later step reads."""
    nodes = (node for segment in partition.segments[index:] for node in segment)
    inputs = (name for node in nodes for name in node.inputs)
    return {*inputs, *(point.tensor for point in partition.exits[index:]), partition.handoff}
