"""Fills a block with the filters of adjacent columns, for an image's layer of few filters."""

import numpy as np
from attrs import evolve

from tcc.backends.c.lower import LoweredOp
from tcc.backends.simd.calls import BLOCK_SIZE
from tcc.compiler.ir.ops import Shape


def fold_columns(op: LoweredOp) -> LoweredOp:
    """Return an op with the same output bytes, in which several output columns are one pixel."""
    assert op.bounds
    y, columns, is_depthwise = op.output, op.columns, op.kind == "depthwise"
    counts = (count for count in range(2, BLOCK_SIZE // y.channels + 1) if y.columns % count == 0)
    count = max(counts, default=1)
    # A depthwise block reads consecutive operands, so its windows must be one pixel apart.
    if count == 1 or (is_depthwise and columns.stride > 1):
        return op
    filters, extra_taps = np.tile(np.arange(y.channels), count), (count - 1) * columns.stride
    params = op.params[filters]
    if not is_depthwise:
        kernel = np.pad(op.params.kernel, ((0, 0), (0, 0), (0, extra_taps), (0, 0)))
        kernels = [np.roll(kernel, index * columns.stride, axis=2) for index in range(count)]
        params = evolve(params, kernel=np.concatenate(kernels))
    return evolve(
        op,
        output=Shape(y.rows, y.columns // count, y.channels * count),
        columns=evolve(
            columns,
            output_length=y.columns // count,
            size=columns.size + extra_taps,
            stride=columns.stride * count,
        ),
        layer=evolve(op.layer, arithmetic=params),
        bounds=evolve(op.bounds, sums=op.bounds.sums.apply_monotonic(lambda sums: sums[filters])),
    )
