"""Precomputes the output lines that depend only on a short session's zero padding."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
from attrs import frozen

from tcc.backends.c.lower import LoweredOp, count_line_bytes
from tcc.compiler.ir.graph import INPUT
from tcc.compiler.quantization.fixed_point import Integers
from tcc.compiler.quantization.model import Int8Model
from tcc.compiler.quantization.reference import is_runnable, trace_tensors

PADDING_VALUE = -128  # a zero byte, as int8
_TYPICAL_ROW_COUNT = 2
_SKIPPED_KINDS = ("conv", "depthwise", "pool", "add", "multiply")  # a lookup is as fast as a copy


@frozen(eq=False)
class ConstantRows:
    """Holds the output lines that an op computes from zero padding, so that they can be skipped.

    Line `y` reads no input before byte `y * stride - lookbehind`. If the rest is padding and `y >=
    first_constant_line`, the line is `values[0]`. `values[1:]` are the tensor's last lines.
    """

    stride: int
    lookbehind: int
    first_constant_line: int
    values: Integers

    @property
    def min_unpadded_bytes(self) -> int:
        """The unpadded input size at which every line before `first_constant_line` is computed."""
        return max(1, (self.first_constant_line - 1) * self.stride - self.lookbehind + 1)


def find_constant_rows(
    model: Int8Model, lowered_ops: Sequence[LoweredOp]
) -> Mapping[str, ConstantRows]:
    """Return each op's `ConstantRows` by name, or {} unless the input is a byte sequence."""
    shape, is_trained = model.graph.input, is_runnable(model)
    has_embedding = any(op.row_counts for op in lowered_ops)
    if max(shape.rows, shape.columns) < shape.size and not has_embedding:
        return {}
    padding = np.full((1, shape.size), PADDING_VALUE, np.int8)
    tensors = trace_tensors(model, padding) if is_trained else {}
    spans, constant_rows = dict[str, tuple[int, int]](), {}
    for op in lowered_ops:
        y = op.output
        stride, lookbehind = spans[op.name] = _get_receptive_field(op, spans)
        if op.kind in _SKIPPED_KINDS and stride and y.columns == 1 and y.rows > 1:
            first_line, values = 0, np.zeros((_TYPICAL_ROW_COUNT, y.channels), np.int64)
            if is_trained:
                # After a partial fusion, a convolution computes only its node's first filters.
                lines = tensors[op.node_name].reshape(y.rows, -1)[:, : y.channels]
                first_line, values = _find_constant_run(lines)
            constant_rows[op.name] = ConstantRows(stride, lookbehind, first_line, values)
    return constant_rows


def _get_receptive_field(op: LoweredOp, spans: Mapping[str, tuple[int, int]]) -> tuple[int, int]:
    """Return the `stride` and `lookbehind` of `ConstantRows`, or zeros if lines are reordered."""
    if op.kind == "reshape" or any(offset.rows for offset in op.offsets[1:]):
        return 0, 0
    pad = op.offsets[0].rows if op.kind == "copy" else op.lines.pad
    input_fields = [
        (count_line_bytes(shape), -offset) if producer == INPUT else spans[producer]
        for producer, shape, offset in zip(op.producers, op.inputs, op.view_offsets, strict=True)
    ]
    lookbehind = max(pad * stride + lookbehind for stride, lookbehind in input_fields)
    return min(stride for stride, _ in input_fields) * op.lines.stride, lookbehind


def _find_constant_run(lines: Integers) -> tuple[int, Integers]:
    """Return the first index of the longest run of equal lines, and `lines` from its last index."""
    runs = (list(run) for _, run in groupby(range(len(lines)), lambda y: lines[y].tobytes()))
    longest_run = max(runs, key=len)
    return longest_run[0], lines[longest_run[-1] :]
