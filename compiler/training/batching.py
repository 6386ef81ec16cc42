"""Samples batches, and removes their redundant work without changing outputs or gradients.

Sessions: the stem is the leading layers that read only nearby bytes of one example. A batch is cut
into overlapping tiles and the stem runs once per distinct tile, which skips the zero padding.

Tables: most rows of real traffic are duplicates. The network runs once per distinct row, up to the
first dropout, and batch norm weights each row by its copy count.

Both run on the host, so they pay only on a CPU.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import islice
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from attrs import frozen
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator
from numpy.typing import NDArray

from tcc.compiler.data.duplicates import find_first_copies
from tcc.compiler.ir import ops
from tcc.compiler.ir.graph import INPUT, Graph, Node, build_sequential_graph
from tcc.compiler.ir.window import POINT_WINDOW, WindowAxis
from tcc.compiler.training.device import is_cpu
from tcc.compiler.training.lookups import find_convolved_embedding
from tcc.compiler.training.maximum_lookups import is_max_pooled_lookup

MIN_SAVED_MACS = 100_000  # per row; a smaller saving does not cover the cost of deduplication
MIN_SAVED_FRACTION = 0.15  # of the network's work
TILE_POSITIONS = (1, 4, 16)  # the sizes to try, in positions of the stem's output
TILE_MACS = 2000  # the cost of cutting one tile and scattering its result
VALUE_MACS = 30  # the cost of writing and reading one tensor value
LOOKUP_MACS = 5  # the cost of one term of `convolve_embedding`
SAMPLE_BATCH_COUNT = 12
CAPACITY_DEVIATIONS = 5  # a batch over the capacity costs a second compilation
RowIndices = NDArray[np.intp]
Inputs = NDArray[Any]  # session bytes as uint8, or table features as float32


class DeduplicatedBatch(NamedTuple):
    """A batch of table rows, stored as `distinct[indices]`."""

    distinct: Any
    indices: Any


class TiledBatch(NamedTuple):
    """A batch of sessions. `distinct[indices[example, i]]` is tile i of `sessions[example]`."""

    distinct: Any
    indices: Any
    sessions: Any


Batch = TiledBatch | DeduplicatedBatch | Inputs


@frozen
class Tiling:
    """Cuts each example into `count` tiles, each `width` bytes wide and `stride` bytes apart."""

    width: int
    stride: int
    count: int

    @cached_property
    def _multipliers(self) -> NDArray[np.uint64]:
        """The coefficients of a hash whose collision probability is at most 2^-57."""
        return np.random.default_rng(0).integers(2**64, size=self.width, dtype=np.uint64)

    def cut_tiles(self, inputs: Inputs) -> TiledBatch:
        padding = max(0, (self.count - 1) * self.stride + self.width - inputs.shape[1])
        windows = sliding_window_view(np.pad(inputs, [(0, 0), (0, padding)]), self.width, axis=1)
        tiles = windows[:, :: self.stride][:, : self.count].reshape(-1, self.width)
        hashes, indices = np.unique(tiles @ self._multipliers, return_inverse=True)
        representatives = np.empty(len(hashes), np.intp)
        representatives[indices] = np.arange(len(indices))
        indices = indices.reshape(-1, self.count)
        return TiledBatch(tiles.take(representatives, axis=0), indices, inputs)


def find_stem(graph: Graph) -> list[Node]:
    nodes, tensor = list[Node](), INPUT
    while tensor not in graph.exit_tensors:
        consumers = graph.find_consumers(tensor)
        consumers = [node for node in consumers if not is_mean_embedding(graph, node)]
        if len(consumers) != 1 or not _is_tileable(graph, consumers[0]):
            break
        nodes += consumers
        tensor = consumers[0].name
    return nodes


def is_mean_embedding(graph: Graph, node: Node) -> bool:
    """Return whether `node` averages a session's embeddings, which needs only byte counts."""
    embeddings = [
        consumer.name
        for consumer in graph.find_consumers(INPUT)
        if isinstance(op := consumer.op, ops.Embed) and op == ops.Embed(op.width)
    ]
    return node.op == ops.GlobalPool("average") and node.inputs[0] in embeddings


def compute_strata(graph: Graph, inputs: Inputs) -> RowIndices:
    """Return each example's stratum for `sample_batches`: its copy count or its nonzero count."""
    # These counts determine how much work deduplication or tiling skips.
    if inputs.dtype != np.uint8 and estimate_work(graph, graph.nodes) > MIN_SAVED_MACS:
        row_ids = find_first_copies(inputs)
        return np.bincount(row_ids)[row_ids]
    return np.asarray(np.count_nonzero(inputs, axis=1))


def create_batch_encoder(graph: Graph, batches: Iterable[Inputs]) -> Callable[[Inputs], Batch]:
    """Return a function that tiles or deduplicates a batch, if that saves enough work.

    The decision uses the first few of `batches`, which must be representative.
    """
    if not is_cpu():
        return np.asarray
    nodes, samples = find_stem(graph), list(islice(batches, SAMPLE_BATCH_COUNT))
    batch_size = len(samples[0])
    if samples[0].dtype != np.uint8:
        return _create_deduplicator(samples, estimate_work(graph, graph.nodes))
    if not any(map(graph.count_macs, nodes)):
        return np.asarray
    options = []
    for position_count in TILE_POSITIONS:
        tiling = _create_tiling(graph, nodes, position_count)
        capacity = _choose_capacity([len(tiling.cut_tiles(rows).distinct) for rows in samples])
        tile = build_sequential_graph(ops.Shape(1, tiling.width, 1), [node.op for node in nodes])
        macs = capacity * estimate_work(tile, tile.nodes) + batch_size * tiling.count * TILE_MACS
        options.append((macs, capacity, tiling))
    macs, capacity, tiling = min(options, key=lambda option: option[0])
    scatter_macs = graph.shapes[nodes[-1].name].size * VALUE_MACS
    saved_macs = estimate_work(graph, nodes) - macs / batch_size - scatter_macs
    if saved_macs <= MIN_SAVED_FRACTION * estimate_work(graph, graph.nodes):
        return np.asarray

    def encode_batch(inputs: Inputs) -> Batch:
        distinct, indices, sessions = tiling.cut_tiles(inputs)
        size = capacity if len(distinct) <= capacity else indices.size
        return TiledBatch(np.pad(distinct, [(0, size - len(distinct)), (0, 0)]), indices, sessions)

    return encode_batch


def _create_deduplicator(samples: Sequence[Inputs], macs: int) -> Callable[[Inputs], Batch]:
    """Return a batch deduplicator, or `np.asarray` if it would save too few MACs on `samples`."""
    capacity = _choose_capacity([len(np.unique(find_first_copies(rows))) for rows in samples])
    saved_fraction = 1 - capacity / len(samples[0])
    if saved_fraction <= MIN_SAVED_FRACTION or saved_fraction * macs <= MIN_SAVED_MACS:
        return np.asarray

    def deduplicate_batch(rows: Inputs) -> Batch:
        first_rows, indices = np.unique(find_first_copies(rows), return_inverse=True)
        if len(first_rows) > capacity:
            return rows
        return DeduplicatedBatch(rows[np.resize(first_rows, capacity)], indices)

    return deduplicate_batch


def _choose_capacity(sizes: Sequence[int]) -> int:
    """Return a padded size that nearly all batches fit, since JAX compiles once per shape."""
    return ceil(float(np.mean(sizes) + CAPACITY_DEVIATIONS * np.std(sizes)))


def estimate_work(graph: Graph, nodes: Sequence[Node]) -> int:
    """Return the cost of `nodes` for one row in MACs, memory traffic included."""
    sources = {node.name: find_convolved_embedding(graph, node) for node in nodes}
    work = 0
    for node in nodes:
        value_count = graph.shapes[node.name].size
        if is_max_pooled_lookup(graph, node):
            work += value_count * _get_window_axis(node).size
        elif sources[node.name]:
            work += value_count * (_get_window_axis(node).size * LOOKUP_MACS + VALUE_MACS)
        elif node not in sources.values():
            value_count += _count_patch_values(graph, node)
            work += graph.count_macs(node) + value_count * VALUE_MACS
    return work


def _count_patch_values(graph: Graph, node: Node) -> int:
    """Return the number of values that a convolution copies before its matrix product."""
    op, position_count = node.op, graph.shapes[node.name].position_count
    if not isinstance(op, ops.Conv) or 1 in (op.window.cell_count, position_count):
        return 0
    return graph.count_macs(node) // op.filters


def _get_window_axis(node: Node) -> WindowAxis:
    return getattr(node.op, "window", POINT_WINDOW).columns


def _is_tileable(graph: Graph, node: Node) -> bool:
    padding = _get_window_axis(node).compute_padding(graph.get_input_shape(node).columns)
    is_local = ops.Trait.TILEABLE in node.op.traits and not any(padding)
    return is_local and not is_max_pooled_lookup(graph, node)  # which skips the padding itself


def _create_tiling(graph: Graph, stem: list[Node], position_count: int) -> Tiling:
    width = stride = position_count
    for axis in map(_get_window_axis, reversed(stem)):
        width, stride = (width - 1) * axis.stride + axis.size, stride * axis.stride
    return Tiling(width, stride, ceil(graph.shapes[stem[-1].name].columns / position_count))


def sample_batches(strata: NDArray[np.intp], batch_size: int, rng: Generator) -> RowIndices:
    """Return the row indices of an epoch's batches, each with the same mix of `strata`."""
    rows = rng.permutation(len(strata))[: len(strata) // batch_size * batch_size]
    keys = np.minimum(strata[rows], 0xFFFF).astype(np.uint16)  # NumPy radix-sorts 16 bits
    row_groups = rows[np.argsort(keys, kind="stable")].reshape(batch_size, -1)
    return rng.permuted(row_groups, axis=1).T
