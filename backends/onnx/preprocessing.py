"""Converts raw events to model inputs, with exactly the arithmetic of `runtime.inputs`."""

from collections.abc import Sequence
from typing import assert_never

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.backends.onnx.builder import BATCH_AXIS, OnnxBuilder, pack_ints
from tcc.runtime.inference.tier_model import INPUT
from tcc.runtime.inputs.columns import MAX_LEVEL, BinnedColumn, Column, NumberColumn, TextColumn
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.flow_statistics import FlowFeatures
from tcc.runtime.inputs.packet_sequences import PacketFeatures
from tcc.runtime.inputs.session_bytes import SessionFeatures
from tcc.runtime.inputs.table_columns import ColumnFeatures, TableFeatures


@frozen
class _Curve:
    """The level of one input, as a piecewise-linear function of a raw input."""

    knots: Sequence[float]
    levels: Sequence[int]  # at each knot
    missing: int  # the level of NaN
    slopes: NDArray[np.float32] | float = 0.0  # of the segments between the knots


def add_preprocessing(graph: OnnxBuilder, features: Features, is_raw: bool) -> str:
    """Add the input and its scaling, and return the result. Scale columns only if `is_raw`."""
    match features:
        case SessionFeatures() | PacketFeatures():
            x = graph.add_input(INPUT, np.uint8, (BATCH_AXIS, features.input_length))
            return graph.add_op("Div", graph.add_cast(x, np.float32), np.float32(MAX_LEVEL))
        case FlowFeatures() | TableFeatures():
            if not is_raw:
                return graph.add_input(INPUT, np.float32, (BATCH_AXIS, features.input_length))
            levels = _add_column_levels(graph, features)
            x = graph.add_op("Sub", levels, np.float32(features.zero_level))
            return graph.add_op("Mul", x, np.float32(features.step))
        case _:
            assert_never(features)


def _add_column_levels(graph: OnnxBuilder, features: ColumnFeatures) -> str:
    """Add nodes that compute each input level as a piecewise-linear function of one column."""
    x = graph.add_input(INPUT, np.float32, (BATCH_AXIS, len(features.columns)))
    curves, column_indices = [], []
    for index, column in enumerate(features.columns):
        curves += _create_curves(column)
        column_indices += [index] * column.width
    if len(curves) > len(features.columns):
        x = graph.add_op("Gather", x, pack_ints(*column_indices), axis=1)

    # Each curve's row is padded to a power of two, so the binary search needs no bounds check.
    depth = max(max(len(curve.knots) for curve in curves) - 1, 1).bit_length()
    knots = np.full((len(curves), 1 << depth), np.inf, np.float32)
    slopes, bases = np.zeros((2, *knots.shape), np.float32)
    for row, curve in enumerate(curves):
        knot_count = len(curve.knots)
        knots[row, :knot_count], bases[row, :knot_count] = curve.knots, curve.levels
        slopes[row, : knot_count - 1] = curve.slopes
    last_knots = np.array([curve.knots[-1] for curve in curves], np.float32)
    clamped_values = graph.add_op("Min", graph.add_op("Max", x, knots[:, 0]), last_knots)
    knot_table = graph.add_constant(knots.reshape(1, -1))
    segments = graph.add_constant(np.arange(len(curves), dtype=np.int32) << depth)

    def gather_values(table: str, indices: str) -> str:
        flat_indices = graph.add_op("Reshape", indices, pack_ints(1, -1))
        values = graph.add_op("GatherElements", table, flat_indices, axis=1)
        return graph.add_op("Reshape", values, pack_ints(-1, len(curves)))

    for bit in reversed(range(depth)):
        stride = np.int32(1 << bit)
        pivots = gather_values(knot_table, graph.add_op("Add", segments, stride))
        is_above = graph.add_cast(graph.add_op("GreaterOrEqual", clamped_values, pivots), np.int32)
        segments = graph.add_op("Add", segments, graph.add_op("Mul", is_above, stride))
    delta_x = graph.add_op("Sub", clamped_values, gather_values(knot_table, segments))
    slope = gather_values(graph.add_constant(slopes.reshape(1, -1)), segments)
    delta_y = graph.add_op("Mul", delta_x, slope)
    base = gather_values(graph.add_constant(bases.reshape(1, -1)), segments)
    levels = graph.add_op("Add", base, graph.add_op("Floor", delta_y))
    missing_levels = np.array([curve.missing for curve in curves], np.float32)
    return graph.add_op("Where", graph.add_op("IsNaN", x), missing_levels, levels)


def _create_curves(column: Column) -> list[_Curve]:
    """Return a curve for each input of `column`."""
    match column:
        case NumberColumn():
            return [_Curve(column.knots, column.levels, column.missing, column.compute_slopes())]
        case BinnedColumn():
            return [_Curve(column.edges[:-1], range(1, column.level_count), column.missing)]
        case TextColumn() if column.is_one_hot:
            return [
                _Curve((index - 1, index, index + 1), (0, MAX_LEVEL, 0), missing=0)
                for index in range(column.width)
            ]
        case TextColumn():
            indices = range(-1, len(column.values) + 1)
            return [_Curve(indices, (*range(column.level_count), 0), missing=0)]
        case _:
            assert_never(column)
