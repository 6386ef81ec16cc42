"""The first convolution of a sequence model, where rescaling costs more than the products.

A whole filter stays in registers. Its 16-bit weights are scaled up by a power of two, the gain, so
that all filters share one final shift and the rescale takes two instructions.
"""

from collections.abc import Iterator

import numpy as np

from tcc.backends.c.kernels.kernel import (
    MAX_OFFSET,
    InputWindow,
    Kernel,
    ceil_div,
    compute_raw_bias,
)
from tcc.backends.c.lower import LoweredOp
from tcc.backends.targets.families import CpuProfile
from tcc.compiler.quantization.bounds import INT32_MAX
from tcc.compiler.quantization.fixed_point import Integers, wrap_int32
from tcc.compiler.quantization.model import FULL_RANGE

_MAX_BAND, _MAX_DEPTH, _MAX_GAIN_BITS, _MAX_SHIFT = 8, 8, 8, 22


def generate_kernels(op: LoweredOp, cpu: CpuProfile) -> Iterator[Kernel]:
    y, band = op.output, min(_MAX_BAND, op.output.rows)
    is_sequence = y.columns == 1 and op.has_contiguous_window and y.rows > 1
    is_small = op.depth <= _MAX_DEPTH and band * y.channels <= MAX_OFFSET
    if not (is_sequence and is_small and _is_exact(op)):
        return
    word_count = ceil_div(op.depth, 2)
    lines_per_batch = (_MAX_DEPTH - word_count) // word_count  # limited by the free registers
    filter_bytes, band_instructions = 4 * word_count + 12, band * (2 * word_count + 3)
    filter_cycles = band_instructions + ceil_div(band, lines_per_batch) + word_count + 11
    filters_cycles = y.channels * (filter_cycles + cpu.count_wait_cycles(filter_bytes))
    variables = {"word_count": word_count, "lines_per_batch": lines_per_batch}
    yield Kernel(
        name="conv_first_layer",
        band=band,
        windows=(InputWindow.from_axis(op.lines, band),),
        step_cycles=filters_cycles + band * (2 * op.depth + 5) + 45,
        flash_bytes=y.channels * filter_bytes + 4 * band_instructions + 8 * band * word_count + 140,
        scratch_bytes=4 * band * word_count,
        stack_bytes=56,
        get_variables=lambda: {**variables, **_pack_filters(op)},
    )


def _compute_shifts(op: LoweredOp) -> tuple[int, Integers]:
    """Return the shared right shift, and each filter's gain in bits."""
    shift = 1 - int(op.params.rescale.shift.min())
    return shift, shift + 1 + op.params.rescale.shift


def _is_exact(op: LoweredOp) -> bool:
    """Return whether no sum overflows and a ReLU makes one rounding equal TFLite's two."""
    if not op.is_rectified or op.layer.limits != FULL_RANGE:
        return False
    if op.bounds is None:
        return True
    shift, gain_bits = _compute_shifts(op)
    if not op.has_right_shift_only or gain_bits.max() > _MAX_GAIN_BITS or shift > _MAX_SHIFT:
        return False
    return bool((op.bounds.sums.magnitude << gain_bits).max() < INT32_MAX)


def _pack_filters(op: LoweredOp) -> dict[str, object]:
    params, (shift, gain_bits) = op.params, _compute_shifts(op)
    scaled_kernel = params.kernel.reshape(len(gain_bits), -1).astype(np.int64) << gain_bits[:, None]
    weights = np.pad(scaled_kernel, ((0, 0), (0, op.depth % 2)))
    bias = wrap_int32(compute_raw_bias(op) << gain_bits)
    addend = (1 << (gain_bits - 2)) + (1 << (shift - 1)) + (op.zero_point << shift)
    filters = list(zip(bias, weights, params.rescale.multiplier, addend, strict=True))
    return {"shift": shift, "filters": filters}
