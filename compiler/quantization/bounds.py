"""Interval analysis: the bounds of each channel of each tensor over all inputs."""

from collections.abc import Callable
from typing import assert_never

import numpy as np
from attrs import frozen

from tcc.compiler.ir.graph import INPUT, Node
from tcc.compiler.ir.ops import Concat, Conv, Dense, Depthwise, Embed, Shape, Trait
from tcc.compiler.quantization.fixed_point import Integers, Rescale
from tcc.compiler.quantization.model import (
    FULL_RANGE,
    AddParams,
    ConvParams,
    Int8Model,
    LookupTable,
    MulParams,
)

INT32_MAX = 2**31 - 1


@frozen(eq=False)
class Bounds:
    low: Integers  # inclusive, with an entry per channel
    high: Integers  # inclusive, with an entry per channel

    @property
    def magnitude(self) -> Integers:
        return np.maximum(-self.low, self.high)

    def include_value(self, value: int) -> "Bounds":
        return Bounds(np.minimum(self.low, value), np.maximum(self.high, value))

    def apply_monotonic(self, function: Callable[[Integers], Integers]) -> "Bounds":
        return Bounds(function(self.low), function(self.high))


def compute_tensor_bounds(model: Int8Model) -> dict[str, Bounds]:
    bounds = {INPUT: _create_full_bounds(model.graph.input)}
    for node in model.graph.nodes:
        y = _compute_node_bounds(model, node, [bounds[name] for name in node.inputs])
        limits = model.layers[node.name].limits
        bounds[node.name] = Bounds(np.clip(y.low, *limits), np.clip(y.high, *limits))
    return bounds


def compute_tap_bounds(model: Int8Model, node: Node, input_bounds: Bounds) -> Bounds:
    """Return the bounds of the values that each weight multiplies, broadcastable to the kernel."""
    shape = model.graph.get_input_shape(node)
    if isinstance(node.op, Dense):
        return input_bounds.apply_monotonic(lambda bound: np.tile(bound, shape.position_count))
    assert isinstance(node.op, Conv | Depthwise)
    if node.op.window.has_padding(shape.rows, shape.columns):
        input_bounds = input_bounds.include_value(model.get_zero_point(node.inputs[0]))
    if isinstance(node.op, Depthwise):
        count = node.op.multiplier
        return input_bounds.apply_monotonic(lambda bound: bound.repeat(count).reshape(-1, 1, 1, 1))
    return input_bounds


def compute_product_bounds(kernel: Integers, taps: Bounds) -> Bounds:
    products = kernel * taps.low, kernel * taps.high
    return Bounds(np.minimum(*products), np.maximum(*products))


def compute_accumulator_bounds(model: Int8Model, node: Node, input_bounds: Bounds) -> Bounds:
    """Return the bounds of each filter's sum, including its bias, before rescaling."""
    params, taps = model.get_conv_params(node), compute_tap_bounds(model, node, input_bounds)
    products = compute_product_bounds(params.kernel.astype(np.int64), taps)
    bias = params.compute_offset_bias(model.get_zero_point(node.inputs[0]))
    return products.apply_monotonic(lambda bound: bias + bound.sum(axis=(1, 2, 3)))


def _compute_node_bounds(model: Int8Model, node: Node, inputs: list[Bounds]) -> Bounds:
    """Return the bounds of a node's output, from the bounds of its `inputs`."""
    shape, zero_point = model.graph.shapes[node.name], model.get_zero_point(node.name)
    x, full_bounds = inputs[0], _create_full_bounds(shape)
    match params := model.layers[node.name].arithmetic:
        case ConvParams(rescale=rescale):
            sums = compute_accumulator_bounds(model, node, x)
            fits = sums.magnitude.astype(float) * 2.0 ** np.maximum(rescale.shift, 0) < INT32_MAX
            low = np.where(fits, rescale(sums.low) + zero_point, full_bounds.low)
            return Bounds(low, np.where(fits, rescale(sums.high) + zero_point, full_bounds.high))
        case Rescale() as mean:
            count = model.graph.get_input_shape(node).position_count
            offset = model.get_zero_point(node.inputs[0])
            return x.apply_monotonic(lambda bound: mean(count * (bound - offset)) + zero_point)
        case None if Trait.KEEPS_SCALE | Trait.CHANNELWISE in node.op.traits:
            if len(x.low) == shape.channels:
                return x
            x = x.apply_monotonic(lambda bound: np.resize(bound, shape))  # a reshape
            return Bounds(x.low.min(axis=(0, 1)), x.high.max(axis=(0, 1)))
        case None if node.op == Concat(axis=2):
            return Bounds(np.hstack([y.low for y in inputs]), np.hstack([y.high for y in inputs]))
        case LookupTable(rows=rows) if isinstance(node.op, Embed):
            return Bounds(rows.min(axis=0), rows.max(axis=0))
        case AddParams() | MulParams() | LookupTable() | None:
            return full_bounds
        case _:
            assert_never(params)


def _create_full_bounds(shape: Shape) -> Bounds:
    return Bounds(*(np.full(shape.channels, limit) for limit in FULL_RANGE))
