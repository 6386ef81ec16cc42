"""Removes the channels that cannot affect the output. The result is exact for every input."""

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tcc.compiler.ir.graph import Graph, Node, find_sole_consumer
from tcc.compiler.ir.ops import Conv, Dense, Op, Reshape, Trait
from tcc.compiler.quantization.bounds import Bounds, compute_tap_bounds, compute_tensor_bounds
from tcc.compiler.quantization.fixed_point import Integers, Rescale, wrap_int32
from tcc.compiler.quantization.model import ConvParams, Int8Layer, Int8Model


def prune_channels(model: Int8Model) -> Int8Model:
    """Remove each channel that is constant, or that the next Conv or Dense ignores."""
    graph, bounds = model.graph, compute_tensor_bounds(model)
    layers = {name: _fold_constants(layer, bounds[name]) for name, layer in model.layers.items()}
    ops = {node.name: node.op for node in graph.nodes}
    # Iterate backwards, since a removed filter may be an earlier channel's only consumer.
    for producer in reversed(graph.nodes):
        if not (path := _find_channel_path(graph, producer)):
            continue
        *narrowed_nodes, consumer = path
        channels = graph.shapes[producer.name].channels
        taps = compute_tap_bounds(model, consumer, bounds[consumer.inputs[0]])
        zero_point = model.get_zero_point(consumer.inputs[0])
        keep_mask, layers[consumer.name] = _remove_unused_inputs(
            layers[consumer.name], taps.low[:channels], taps.high[:channels], zero_point
        )
        for name in (node.name for node in narrowed_nodes):
            ops[name] = _resize_channels(ops[name], int(keep_mask.sum()), channels)
            if isinstance(params := layers[name].arithmetic, ConvParams):
                layers[name] = evolve(layers[name], arithmetic=params[keep_mask])
    nodes = tuple(evolve(node, op=ops[node.name]) for node in graph.nodes)
    return evolve(model, graph=evolve(graph, nodes=nodes), layers=layers)


def _fold_constants(layer: Int8Layer, bounds: Bounds) -> Int8Layer:
    """Replace each filter that has a constant output by a bias at the median scale of the others.

    Such filters often have extreme scales, which would exclude the layer from the fast kernels.
    """
    params, is_constant = layer.arithmetic, bounds.low == bounds.high
    if not isinstance(params, ConvParams) or not is_constant.any():
        return layer
    shifts = params.rescale.shift
    bits = int(np.clip(-np.median(shifts[~is_constant]), 1, 20)) if not is_constant.all() else 8
    kernel = np.where(is_constant.reshape(-1, 1, 1, 1), np.int8(0), params.kernel)
    bias = np.where(is_constant, (bounds.low - layer.output.zero_point) << (bits + 1), params.bias)
    multiplier = np.where(is_constant, 2**30, params.rescale.multiplier)
    rescale = Rescale(multiplier, np.where(is_constant, -bits, shifts))
    return evolve(layer, arithmetic=ConvParams(kernel, bias, rescale))


def _find_channel_path(graph: Graph, producer: Node) -> list[Node] | None:
    """Return the path from `producer` to the next Conv or Dense, or None if it cannot be pruned.

    Each node in between must be channelwise or a flatten, and be its input's only consumer.
    """
    if not isinstance(producer.op, Conv | Dense):
        return None
    path, channels = [producer], graph.shapes[producer.name].channels
    while consumer := find_sole_consumer(graph, path[-1].name):
        path.append(consumer)
        if isinstance(consumer.op, Conv | Dense):
            return path
        shape, next_consumer = graph.shapes[consumer.name], find_sole_consumer(graph, consumer.name)
        is_channelwise = Trait.CHANNELWISE in consumer.op.traits and shape.channels == channels
        is_flatten = isinstance(consumer.op, Reshape) and shape.position_count == 1
        feeds_dense = next_consumer and isinstance(next_consumer.op, Dense)
        if not is_channelwise and not (is_flatten and feeds_dense):
            break
    return None


def _remove_unused_inputs(
    layer: Int8Layer, low: Integers, high: Integers, zero_point: int
) -> tuple[NDArray[np.bool_], Int8Layer]:
    """Return a mask of the input channels to keep, and `layer` with the others folded into bias."""
    params = layer.arithmetic
    assert isinstance(params, ConvParams)
    kernel = params.kernel.reshape(len(params.kernel), -1, len(low))
    keep_mask = (low != high) & kernel.any(axis=(0, 1))
    keep_mask[0] |= not keep_mask.any()
    removed_sums = kernel[..., ~keep_mask].sum(axis=1, dtype=np.int64)
    bias = wrap_int32(params.bias + removed_sums @ (low[~keep_mask] - zero_point))
    new_kernel = kernel[..., keep_mask].reshape(*params.kernel.shape[:3], -1)
    return keep_mask, evolve(layer, arithmetic=ConvParams(new_kernel, bias, params.rescale))


def _resize_channels(op: Op, kept_count: int, channel_count: int) -> Op:
    match op:
        case Conv():
            return evolve(op, filters=kept_count)
        case Dense():
            return Dense(kept_count)
        case Reshape(to=shape):
            return Reshape(shape._replace(channels=shape.channels // channel_count * kept_count))
    assert Trait.CHANNELWISE in op.traits, f"{op} mixes channels"
    return op
