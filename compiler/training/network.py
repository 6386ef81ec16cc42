"""A graph as a JAX function, with a `case` for each op."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any, assert_never
from zlib import crc32

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from tcc.compiler.ir import ops
from tcc.compiler.ir.graph import INPUT, Graph, Node, find_sole_consumer
from tcc.compiler.ir.weights import BATCH_NORM_EPSILON, Ranges
from tcc.compiler.training import batching, counts, embeddings, layers, lookups, maximum_lookups
from tcc.compiler.training.batching import Batch, DeduplicatedBatch, TiledBatch
from tcc.compiler.training.column_embeddings import CumulativeEmbed
from tcc.compiler.training.embeddings import MultiResolutionEmbed
from tcc.compiler.training.sums import add_bias, materialize_array, multiply_matrices
from tcc.compiler.training.windows import PADDING

Parameters = Mapping[str, Mapping[str, Array]]
# Maps a batch norm's name, input and row weights to a mean and a variance.
MomentSelector = Callable[[str, Array, Array | None], tuple[Array, Array]]


def apply_network(
    graph: Graph,
    weights: Parameters,
    inputs: Array | Batch,
    ranges: Ranges | None = None,
    seed: int | None = None,
    *,
    batch_statistics: bool = False,
    select_moments: MomentSelector | None = None,
) -> dict[str, Array]:
    """Map (batch, features) to every tensor by name, as (batch, rows, columns, channels).

    With `ranges`, the weights and the tensors that it names are fake-quantized. Dropout is active
    only with a `seed`. With `batch_statistics`, batch norm uses the batch's mean and variance.
    Otherwise it uses the stored ones, or those that `select_moments` returns. For a `TiledBatch`,
    the tensors inside the stem are tiled too.
    """
    prepare_weights = partial(_prepare_weights, weights, ranges)
    is_training = batch_statistics and seed is not None and ranges is None
    rows: Any = inputs.distinct if isinstance(inputs, TiledBatch | DeduplicatedBatch) else inputs
    sessions = inputs.sessions if isinstance(inputs, TiledBatch) else rows
    indices = inputs.indices if isinstance(inputs, DeduplicatedBatch) else None
    tile_indices: Any = inputs.indices if isinstance(inputs, TiledBatch) else None
    tiled_nodes = [] if tile_indices is None else _find_tiled_nodes(graph, tile_indices.shape[1])
    tensors = {INPUT: _scale_bytes(rows)[:, None, :, None]}
    for node in graph.nodes:
        arrays = prepare_weights(node.name)
        if batching.is_mean_embedding(graph, node):
            table = prepare_weights(node.inputs[0])["table"]
            y = lookups.compute_mean_embedding(_scale_bytes(sessions), table)
        elif source := lookups.find_convolved_embedding(graph, node):
            assert isinstance(source.op, ops.Embed)
            codes = lookups.compute_table_indices(source.op, tensors[source.inputs[0]])
            table = prepare_weights(source.name)["table"]
            convolve = lookups.convolve_embedding
            if is_training and maximum_lookups.is_max_pooled_lookup(graph, node):
                convolve = maximum_lookups.maximize_convolution
            y = convolve(node.op, arrays["kernel"], table, codes)
        else:
            xs = [tensors[name] for name in node.inputs]
            applies_dropout = seed is not None and isinstance(node.op, ops.Dropout)
            if applies_dropout or len({len(x) for x in xs}) > 1:
                xs = [_expand_rows(x, indices) for x in xs]
            copies = indices if indices is not None and len(xs[0]) < len(indices) else None
            copies = tile_indices.ravel() if node in tiled_nodes else copies
            row_weights = _compute_row_weights(xs[0], copies)
            if select_moments and isinstance(node.op, ops.BatchNorm):
                mean, variance = select_moments(node.name, xs[0], row_weights)
                arrays = {**arrays, "mean": mean, "var": variance}
            y = _apply_op(node, arrays, seed, batch_statistics, row_weights, *xs)
        # In a training step, batch norm cancels a bias, whose gradient would be only noise.
        if "kernel" in arrays and not (is_training and _is_normalized(graph, node)):
            y = add_bias(y, arrays["bias"])
        if ranges is not None and node.name in ranges and not isinstance(node.op, ops.Embed):
            y = layers.fake_quantize_activations(y, *ranges[node.name])
        if node in tiled_nodes[-1:]:
            y = lookups.look_up_rows(y, tile_indices).reshape(len(sessions), 1, -1, y.shape[-1])
            y = y[:, :, : graph.shapes[node.name].columns]
        tensors[node.name] = y
    return {name: _expand_rows(y, indices) for name, y in tensors.items()}


def _find_tiled_nodes(graph: Graph, tile_count: int) -> list[Node]:
    """Return the stem. If a tile is one position, add the batch norms and clamps that follow it."""
    nodes = batching.find_stem(graph)
    while graph.shapes[nodes[-1].name].columns == tile_count > 1:
        consumer = find_sole_consumer(graph, nodes[-1].name)
        if not consumer or not isinstance(consumer.op, ops.BatchNorm | ops.Clamp):
            break
        nodes.append(consumer)
    return nodes


def _prepare_weights(
    parameters: Parameters, ranges: Ranges | None, name: str
) -> Mapping[str, Array]:
    weights = parameters.get(name, {})
    if ranges is not None and "table" in weights:  # its rows are the layer's outputs
        return {"table": layers.fake_quantize_activations(weights["table"], *ranges[name])}
    return weights if ranges is None else layers.fake_quantize_weights(weights)


def _is_normalized(graph: Graph, node: Node) -> bool:
    consumer = find_sole_consumer(graph, node.name)
    return consumer is not None and isinstance(consumer.op, ops.BatchNorm)


def _apply_op(
    node: Node,
    weights: Mapping[str, Array],
    seed: int | None,
    batch_statistics: bool,
    row_weights: Array | None,
    x: Array,
    *operands: Array,
) -> Array:
    """Return the output of `node`, without the bias that follows a kernel."""
    match op := node.op:
        case ops.Conv(window=window):
            return layers.apply_conv(x, weights["kernel"], window)
        case ops.Depthwise(window=window):
            return layers.apply_depthwise(x, weights["kernel"], window)
        case ops.Dense():
            return multiply_matrices(x.reshape(len(x), -1), weights["kernel"])[:, None, None]
        case MultiResolutionEmbed():
            rows = jnp.asarray(op.term_rows.T)[:, lookups.compute_table_indices(op, x)]
            if seed is not None:
                rates = np.reshape(embeddings.DROPOUT_RATES, (-1, 1, 1, 1))
                rows = jnp.where(
                    _sample_keep_mask(rows.shape, rates, seed, node.name), rows, PADDING
                )
            return lookups.sum_table_rows(weights["table"], rows)
        case CumulativeEmbed():
            levels = lookups.compute_table_indices(op, x) - np.array(op.row_offsets)
            table = materialize_array(op.accumulate_rows(weights["table"])).reshape(-1, op.width)
            return lookups.look_up_rows(table, op.compute_row_indices(levels))
        case ops.Embed():
            return lookups.look_up_rows(weights["table"], lookups.compute_table_indices(op, x))
        case ops.Histogram():
            return counts.compute_histogram(op, x)
        case ops.Length():
            return counts.compute_length(x)
        case ops.BatchNorm() if batch_statistics:
            return layers.normalize_batch(x, weights["scale"], weights["bias"], row_weights)
        case ops.BatchNorm():
            gain = weights["scale"] * lax.rsqrt(weights["var"] + BATCH_NORM_EPSILON)
            return (x - weights["mean"]) * gain + weights["bias"]
        case ops.Pool(kind=reduction, window=window):
            return layers.apply_pool(x, reduction, window)
        case ops.GlobalPool(kind=reduction):
            return layers.apply_global_pool(x, reduction)
        case ops.Clamp(low=low, high=high):
            return jnp.where(x <= low, low, x if np.isinf(high) else jnp.minimum(x, high))
        case ops.Dropout(rate=rate):
            return x if seed is None else _apply_dropout(x, rate, seed, node.name)
        case ops.Logistic():
            return jax.nn.sigmoid(x)
        case ops.Softmax():
            return jax.nn.softmax(x)
        case ops.Add():
            return x + operands[0]
        case ops.Concat(axis=axis):
            return jnp.concatenate([x, *operands], axis + 1)
        case ops.Reshape(to=to):
            return x.reshape(-1, *to)
        case ops.Slice():
            return x[:, :, op.start : op.end]
        case ops.Pad(front=front, back=back):
            return jnp.pad(x, [(0, 0), *zip(front, back, strict=True)])
        case ops.Resize(rows=rows, columns=columns):
            return layers.resize_axis(layers.resize_axis(x, 2, columns), 1, rows)
        case ops.LookupActivation() | ops.Multiply():
            raise ValueError(f"node {node.name} has the int8-only op {op}")
        case _:
            assert_never(op)


def _expand_rows(x: Array, indices: Array | None) -> Array:
    return x if indices is None or len(x) == len(indices) else x[indices]


def _compute_row_weights(x: Array, indices: Array | None) -> Array | None:
    if indices is None:
        return None
    return jnp.bincount(indices, length=len(x)) / len(indices)


def _scale_bytes(rows: Array) -> Array:
    return rows / 255 if rows.dtype == jnp.uint8 else rows


def _apply_dropout(x: Array, rate: float, seed: int, name: str) -> Array:
    return jnp.where(_sample_keep_mask(x.shape, rate, seed, name), x / (1 - rate), 0)


def _sample_keep_mask(shape: tuple[int, ...], rate: ArrayLike, seed: int, name: str) -> Array:
    """Return a mask that is false with probability `rate`, from `seed` and the node's `name`."""
    bits = (lax.iota(jnp.uint32, prod(shape)) + jnp.uint32(seed)) ^ np.uint32(crc32(name.encode()))
    # The MurmurHash3 finalizer replaces JAX's generator, which costs more than a small layer.
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * np.uint32(multiplier)
    mask: Array = bits.reshape(shape) >= (np.asarray(rate) * 2**32).astype(np.uint32)
    return mask
