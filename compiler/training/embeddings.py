"""Trains an embedding of ordinal codes as a sum of tables at several resolutions.

Close values share the rows of the coarse tables, so a rare value starts from what its neighbours
learned. Dropout on the fine tables forces the coarse ones to be useful alone. The sum folds into
one table, so no other stage sees more than that.
"""

from functools import cached_property

import numpy as np
from attrs import asdict, evolve, frozen
from numpy.typing import NDArray

from tcc.compiler.ir.graph import Graph
from tcc.compiler.ir.ops import Embed, Shape, WeightShapes
from tcc.compiler.ir.weights import FloatModel, Floats
from tcc.compiler.training.column_embeddings import CumulativeEmbed
from tcc.compiler.training.config import has_column_tables

BIN_WIDTHS = (1, 4, 16, 64, 256)
DROPOUT_RATES = (0.3, 0.2, 0.0, 0.0, 0.0)  # of each resolution's term


@frozen(slots=False)
class MultiResolutionEmbed(Embed):
    """An `Embed` whose weight `table` concatenates a table for each of `BIN_WIDTHS`."""

    @cached_property
    def term_rows(self) -> NDArray[np.int32]:
        """The rows of `table` that sum to each folded row, as (folded rows, resolutions)."""
        columns, offset = [], 0
        for bin_width in BIN_WIDTHS:
            bins = []
            for row_count in self.row_counts:
                bins.append(offset + np.arange(row_count) // bin_width)
                offset = bins[-1][-1] + 1
            columns.append(np.concatenate(bins))
        return np.stack(columns, axis=1).astype(np.int32)

    def get_weight_shapes(self, x: Shape) -> WeightShapes:
        return {"table": (int(self.term_rows.max()) + 1, self.width)}

    def fold_table(self, terms: Floats) -> Floats:
        return np.asarray(terms[self.term_rows].sum(axis=1))

    def unfold_table(self, table: Floats) -> Floats:
        """Return `table`, followed by coarse tables of zeros."""
        return np.pad(table, [(0, self.term_rows.max() + 1 - len(table)), (0, 0)])


def unfold_embeddings(model: FloatModel) -> FloatModel:
    """Return an equivalent model whose ordinal embeddings are in their trainable form."""
    nodes, weights = [], dict(model.weights)
    for node in model.graph.nodes:
        if isinstance(node.op, Embed) and node.op.is_ordinal:
            op_type = CumulativeEmbed if has_column_tables(node.op) else MultiResolutionEmbed
            op = op_type(**asdict(node.op, recurse=False))
            weights[node.name] = {"table": op.unfold_table(weights[node.name]["table"])}
            nodes.append(evolve(node, op=op))
        else:
            nodes.append(node)
    return FloatModel(evolve(model.graph, nodes=tuple(nodes)), weights)


def fold_embeddings(model: FloatModel, graph: Graph) -> FloatModel:
    """Return `model` as a model of `graph`, from which `unfold_embeddings` derived it."""
    tables = {
        node.name: {"table": node.op.fold_table(model.weights[node.name]["table"])}
        for node in model.graph.nodes
        if isinstance(node.op, MultiResolutionEmbed | CumulativeEmbed)
    }
    return FloatModel(graph, model.weights | tables)
