"""Embedding lookups, and the layers after one that are cheaper to compute from its table."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tcc.compiler.ir import ops
from tcc.compiler.ir.graph import Graph, Node
from tcc.compiler.training.device import is_cpu
from tcc.compiler.training.sums import materialize_array, multiply_matrices, scale_channels
from tcc.compiler.training.windows import MAX_UNROLLED_TERMS, PADDING, map_window

MIN_CONVOLVED_WIDTH = 8  # multiplying a narrower embedding costs less than a lookup
MAX_CONVOLVED_ROWS = 256  # each step computes the products of every row
# XLA compiles the loop of a scatter for rows of up to 64 values, and interprets it for wider ones.
SCATTER_WIDTHS = range(64, 7, -1)
IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def compute_table_indices(op: ops.Embed, x: Array) -> Array:
    """Return the row of the weight `table` for each position of `x`, as (batch, rows, columns)."""
    low, high = op.input_range
    codes = decode_codes((x - low) / (high - low))
    indices = jnp.clip(codes.reshape(len(x), -1), 0, np.array(op.row_counts) - 1)
    return (indices + np.array(op.row_offsets)).reshape(codes.shape)


def decode_codes(x: Array) -> Array:
    """Return the code at each position of `x`, whose channels are its bytes divided by 255."""
    levels = _restore_bytes(x)
    return levels[..., 0] + 256 * levels[..., 1] if x.shape[-1] == 2 else levels[..., 0]


def count_indices(indices: Array, bin_count: int) -> Array:
    """Return how often each index below `bin_count` occurs in each row of `indices`."""
    offsets = bin_count * np.arange(len(indices), dtype=np.int32)[:, None]
    flat_indices = materialize_array((indices + offsets).ravel())
    counts = jnp.zeros(len(indices) * bin_count, jnp.int32).at[flat_indices].add(1, **IN_BOUNDS)
    return counts.reshape(-1, bin_count)


def _restore_bytes(levels: Array) -> Array:
    return jnp.round(levels * 255).astype(jnp.int32)


def look_up_rows(table: Array, indices: Array) -> Array:
    """Return `table[indices]` for `indices` that are in bounds."""
    rows = _sum_rows(table.reshape(len(table), -1), indices.reshape(1, -1), len(table))
    return rows.reshape(*indices.shape, *table.shape[1:])


def sum_table_rows(table: Array, indices: Array) -> Array:
    """Return `table[indices].sum(axis=0)`, to which an index of `PADDING` adds nothing."""
    padded_table = materialize_array(jnp.pad(table, [(1, 0), (0, 0)]))
    rows = _sum_rows(padded_table, indices.reshape(len(indices), -1) - PADDING, len(padded_table))
    return rows.reshape(*indices.shape[1:], -1)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _sum_rows(table: Array, indices: Array, row_count: int) -> Array:
    terms = table.at[materialize_array(indices)].get(**IN_BOUNDS)
    return materialize_array(reduce(lax.add, jnp.unstack(terms)))


def _sum_backward(row_count: int, indices: Array, dy: Array) -> tuple[Array, None]:
    width = dy.shape[1]
    divisors = (size for size in SCATTER_WIDTHS if width % size == 0)
    part_count = width // next(divisors, width)
    parts = materialize_array(dy).reshape(len(dy) * part_count, -1)

    def add_term(gradient: Array, rows: Array) -> tuple[Array, None]:
        part_indices = (rows[:, None] * part_count + np.arange(part_count)).ravel()
        return gradient.at[part_indices].add(parts, **IN_BOUNDS), None

    gradient, _ = lax.scan(add_term, jnp.zeros((row_count * part_count, parts.shape[1])), indices)
    return gradient.reshape(row_count, width), None


_sum_rows.defvjp(lambda table, indices, n: (_sum_rows(table, indices, n), indices), _sum_backward)


def compute_mean_embedding(levels: Array, table: Array) -> Array:
    """Return the mean of the rows of `table` for `levels`, which are (batch, bytes) / 255."""
    counts = count_indices(_restore_bytes(levels), len(table))
    return multiply_matrices(counts / levels.shape[1], table)[:, None, None]


def find_convolved_embedding(graph: Graph, node: Node) -> Node | None:
    """Return the embedding that `node` reads, if `convolve_embedding` is the faster form."""
    if not isinstance(node.op, ops.Conv | ops.Depthwise) or not is_cpu():
        return None
    source = next((other for other in graph.nodes if other.name == node.inputs[0]), None)
    if not source or not isinstance(op := source.op, ops.Embed) or op.is_ordinal:
        return None
    is_faster = (
        op.width >= MIN_CONVOLVED_WIDTH
        and node.op.window.cell_count <= MAX_UNROLLED_TERMS
        and sum(op.row_counts) <= MAX_CONVOLVED_ROWS
    )
    return source if is_faster else None


def convolve_embedding(op: ops.Op, kernel: Array, table: Array, indices: Array) -> Array:
    """Apply `op` to `table[indices]`, as a sum of one precomputed product for each window cell."""
    assert isinstance(op, ops.Conv | ops.Depthwise)
    cell_count, window = op.window.cell_count, map_window(op.window, *indices.shape[1:])
    covered_rows = materialize_array(indices.reshape(len(indices), -1))[:, window.sources]
    rows = covered_rows * cell_count + np.arange(cell_count)
    rows = jnp.where(window.sources == PADDING, PADDING, rows).transpose(2, 0, 1)
    y = sum_table_rows(compute_cell_products(op, kernel, table).reshape(-1, kernel.shape[-1]), rows)
    return y.reshape(len(y), *window.output_shape, -1)


def compute_cell_products(op: ops.Conv | ops.Depthwise, kernel: Array, table: Array) -> Array:
    """Return each row's term of the convolution at each window cell, as (rows, cells, filters)."""
    cell_count, filters = op.window.cell_count, kernel.shape[-1]
    if isinstance(op, ops.Conv):
        matrix = kernel.reshape(cell_count, -1, filters).swapaxes(0, 1).reshape(table.shape[1], -1)
        products = multiply_matrices(table, matrix)
    else:
        columns = jnp.repeat(table, filters // table.shape[1], axis=1)
        products = scale_channels(jnp.tile(columns, cell_count), kernel.ravel())
    return products.reshape(len(table), cell_count, filters)
