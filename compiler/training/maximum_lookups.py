"""Trains a convolution of embedded bytes whose output only a global max pool reads.

One window per filter has a gradient. A pass without gradients finds that window, and the
convolution is then evaluated there alone.
"""

from functools import reduce
from math import ceil, gcd

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tcc.compiler.ir import ops
from tcc.compiler.ir.graph import Graph, Node, find_sole_consumer
from tcc.compiler.ir.window import WindowAxis
from tcc.compiler.training import lookups
from tcc.compiler.training.sums import materialize_array

TILE_EXAMPLES, TILE_POSITIONS = 16, 64  # a tile's outputs stay in the level 2 cache
SIGNIFICAND_BITS = 24  # of a float32, which holds an output's level and its position
MAX_POSITIONS = 1 << 12  # leaves 12 bits for the level


def is_max_pooled_lookup(graph: Graph, node: Node) -> bool:
    """Return whether `maximize_convolution` can replace `node`. A clamp preserves the maximum."""
    if not lookups.find_convolved_embedding(graph, node):
        return False
    assert isinstance(node.op, ops.Conv | ops.Depthwise)
    consumer, shape = find_sole_consumer(graph, node.name), graph.get_input_shape(node)
    if consumer and isinstance(consumer.op, ops.Clamp):
        consumer = find_sole_consumer(graph, consumer.name)
    return (
        consumer is not None
        and consumer.op == ops.GlobalPool("max")
        and shape.rows == 1
        and shape.columns <= MAX_POSITIONS
        and not node.op.window.has_padding(shape.rows, shape.columns)
    )


def maximize_convolution(op: ops.Op, kernel: Array, table: Array, indices: Array) -> Array:
    """Return the global maximum of `op` on `table[indices]`, as (examples, 1, 1, filters).

    Of outputs that differ by less than `_quantize_products` resolves, it may return either.
    """
    assert isinstance(op, ops.Conv | ops.Depthwise)
    products, axis = lookups.compute_cell_products(op, kernel, table), op.window.columns
    indices, filter_count = materialize_array(indices[:, 0]), kernel.shape[-1]
    starts = axis.stride * _find_maximum_positions(lax.stop_gradient(products), indices, axis)
    cells = np.arange(axis.size)[:, None, None]
    offsets = indices.shape[1] * np.arange(len(indices))[:, None] + cells
    rows = indices.ravel().at[materialize_array(starts + offsets)].get(**lookups.IN_BOUNDS)
    term_indices = (rows * axis.size + cells) * filter_count + np.arange(filter_count)
    return lookups.sum_table_rows(products.reshape(-1, 1), term_indices)[:, None, None, :, 0]


def _find_maximum_positions(products: Array, indices: Array, axis: WindowAxis) -> Array:
    """Return the output position of each example's maximum for each filter.

    The position is added to the low bits of the output, since a maximum is vectorized and an argmax
    is not. A tile that has only trailing padding is skipped: batches are sorted by length.
    """
    position_count, filter_count = axis.count_outputs(indices.shape[1]), products.shape[-1]
    position_bits = (position_count - 1).bit_length()
    levels = _quantize_products(products, SIGNIFICAND_BITS - position_bits)
    terms = materialize_array(levels.reshape(-1, filter_count) * (1 << position_bits))
    tile_length = min(TILE_POSITIONS, position_count)
    span = (tile_length - 1) * axis.stride + 1

    def maximize_group(group: tuple[Array, Array]) -> Array:
        examples, tile_count = group

        def maximize_tile(tile_index: Array, maxima: Array) -> Array:
            start = jnp.minimum(tile_index * tile_length, position_count - tile_length)
            tile = lax.dynamic_slice_in_dim(
                examples, start * axis.stride, span + axis.size - 1, 1, allow_negative_indices=False
            )
            cells = (lax.slice_in_dim(tile, i, i + span, axis.stride, 1) for i in range(axis.size))
            rows = jnp.stack([cell.ravel() * axis.size + i for i, cell in enumerate(cells)])
            gathered = terms.at[materialize_array(rows)].get(**lookups.IN_BOUNDS)
            outputs = reduce(lax.add, jnp.unstack(gathered)).reshape(len(tile), tile_length, -1)
            positions = (start + np.arange(tile_length)[:, None]).astype(np.float32)
            return lax.max(maxima, materialize_array(outputs + positions).max(axis=1))

        initial_maxima = jnp.full((len(examples), filter_count), -np.inf)
        return jnp.asarray(lax.fori_loop(0, tile_count, maximize_tile, initial_maxima))

    groups = indices.reshape(-1, gcd(len(indices), TILE_EXAMPLES), indices.shape[1])
    ends = np.arange(1, indices.shape[1] + 1, dtype=np.float32)
    lengths = jnp.where(groups > 0, ends, 0).max(axis=(1, 2)).astype(np.int32)
    padding_positions = (lengths + axis.stride - 1) // axis.stride  # the first window of zeros
    tile_counts = jnp.minimum(
        padding_positions // tile_length + 1, ceil(position_count / tile_length)
    )
    maxima = lax.map(maximize_group, (groups, tile_counts)).reshape(len(indices), -1)
    positions = maxima.astype(np.int32) & ((1 << position_bits) - 1)
    return jnp.minimum(positions, position_count - 1)  # in bounds even if the weights diverge


def _quantize_products(products: Array, bit_count: int) -> Array:
    """Return integers whose sum over the cells has a magnitude of at most `bit_count` bits."""
    bounds = jnp.abs(products).max(axis=0).sum(axis=0)
    max_level = (1 << bit_count) - 1 - products.shape[1]  # each cell's term may round up
    return jnp.round(products * materialize_array(max_level / jnp.maximum(bounds, 1e-20)))
