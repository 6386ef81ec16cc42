"""Rewrites the operator sequences that Keras emits for some layers as the equivalent operators.

With an unknown batch size, a file declares 1 for every size that depends on it, so the shapes
inside a sequence that uses the batch axis are wrong. Only its input and output shapes are used.
"""

from collections.abc import Iterator
from math import prod

import numpy as np
from attrs import evolve

from tcc.backends.importers.tflite.flatbuffer import Operator, ProducerMap, Tensor, TfliteGraph


def rewrite_keras_patterns(graph: TfliteGraph) -> TfliteGraph:
    producers, inputs = ProducerMap(), graph.inputs
    for operator in graph.operators:
        match operator.kind:
            case "BATCH_TO_SPACE_ND":
                replacements = list(_rewrite_dilated_conv(operator, producers))
            case "FULLY_CONNECTED":
                replacements = list(_rewrite_positionwise_dense(operator, producers))
            case "GATHER" if _is_byte_embedding(operator, graph, producers):
                replacements = list(_rewrite_byte_embedding(operator))
                inputs = replacements[0].inputs
            case _:
                replacements = []
        producers |= {replacement.output: replacement for replacement in replacements or [operator]}
    return evolve(graph, inputs=inputs, operators=tuple(producers.values()))


def _rewrite_dilated_conv(batch_to_space: Operator, producers: ProducerMap) -> Iterator[Operator]:
    """Yield a dilated convolution to replace SPACE_TO_BATCH_ND, convolution, BATCH_TO_SPACE_ND."""
    conv = producers.find_producer(batch_to_space.inputs[0], "CONV_2D", "DEPTHWISE_CONV_2D")
    if not conv or not (to_batch := producers.find_producer(conv.inputs[0], "SPACE_TO_BATCH_ND")):
        return
    x, options = to_batch.inputs[0], conv.options
    constants = to_batch.inputs[1:] + batch_to_space.inputs[1:]
    block, pads, output_block, crops = (tensor.values for tensor in constants)
    if block is None or pads is None or crops is None or output_block is None:
        return
    strides = {options.StrideH(), options.StrideW(), *conv.dilation}
    is_match = strides == {1} and options.Padding() and np.array_equal(block, output_block)
    if not is_match or len(x.dims) != len(block) + 2 or (pads < crops).any():
        return
    if len(block) == 1 and conv.inputs[0].dims[1] != 1:
        return
    padding = np.pad(pads - crops, ((1, 1), (0, 0)))
    dims = (1, *(x.dims + padding.sum(axis=1)).tolist())[-4:]
    if padding.any():
        constant = evolve(to_batch.inputs[2], dims=padding.shape, values=padding)
        yield Operator("PAD", (x, constant), x := evolve(x, dims=dims))
    yield Operator("RESHAPE", (x,), x := evolve(x, dims=dims))
    y = evolve(conv.output, dims=batch_to_space.output.dims)
    yield evolve(conv, inputs=(x, *conv.inputs[1:]), output=y, dilation=(1, *block.tolist())[-2:])
    yield Operator("RESHAPE", (y,), batch_to_space.output)


def _rewrite_positionwise_dense(dense: Operator, producers: ProducerMap) -> Iterator[Operator]:
    """Yield `dense` between RESHAPE ops that make each position a separate input row.

    Yield nothing if the declared input size of `dense` equals the size that its producer outputs.
    """
    x, weights, *bias = dense.inputs
    size, (units, depth) = prod(producers.skip_reshapes(x).dims), weights.dims
    if size != prod(x.dims):
        yield Operator("RESHAPE", (x,), x := evolve(x, dims=(size // depth, depth)))
        y = evolve(dense.output, dims=(size // depth, units))
        yield evolve(dense, inputs=(x, weights, *bias), output=y)
        yield Operator("RESHAPE", (y,), dense.output)


def _is_byte_embedding(gather: Operator, graph: TfliteGraph, producers: ProducerMap) -> bool:
    """Return whether `gather` is an `Embedding` of the input with exactly 256 rows."""
    table, indices = gather.inputs
    if select := producers.find_producer(indices, "SELECT_V2"):  # Keras wraps negative indices
        less_op, x = producers.get(select.inputs[0]), select.inputs[2]
        if less_op and less_op.kind == "LESS" and less_op.inputs[0] is x:
            limit = less_op.inputs[1].values
            indices = x if limit is not None and not limit.any() else indices
    cast = producers.find_producer(indices, "CAST")
    source = producers.skip_reshapes(cast.inputs[0] if cast else indices)
    return table.dims[:1] == (256,) and graph.inputs == (source,) and source.type != "int8"


def _rewrite_byte_embedding(gather: Operator) -> Iterator[Operator]:
    """Yield operators that run `gather` on a new int8 input, which holds each byte minus 128."""
    table, indices = gather.inputs
    scales, zero_points = np.ones(1, np.float32), np.array([-128])
    source = Tensor("int8", indices.dims, scales, zero_points, None)
    offset = evolve(indices, dims=(), values=np.array(128))
    yield Operator("CAST", (source,), cast_indices := evolve(indices))
    yield Operator("ADD", (cast_indices, offset), rows := evolve(indices))
    yield evolve(gather, inputs=(table, rows))
