"""Packs weights for three or four products per SMLAL, and proves that no lane overflows.

With X = 2**21, (a + bX)(u + vX) = au + (av + bu)X + bvX^2, so a 64-bit sum holds three lanes.
An input word packs the values of two lines a stride apart. Weights have two layouts:

- By taps: u and v are a filter's taps a stride apart. The middle lane is a complete output, and the
  outer lanes are added to the adjacent sum's, so all four products count. Four lines, two filters.
- By filters: u and v are the same tap of two filters. Two sums over three lines give six outputs,
  after the outer lanes are subtracted from the middle lanes. Three lines, four filters.

A lane must stay within 21 bits for every input. The weights and input ranges bound it, its initial
value keeps it non-negative, and a long dot product is split into runs.
"""

from collections.abc import Iterator
from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np
from attrs import frozen

from tcc.backends.c.kernels.arm_dsp.assembly import group_filters
from tcc.backends.c.kernels.kernel import pack_requant_params
from tcc.backends.c.lower import LoweredOp
from tcc.compiler.quantization.bounds import Bounds, compute_product_bounds
from tcc.compiler.quantization.fixed_point import Integers

LANE_BITS = 21
# For untrained layers: the largest filter's mean weight magnitude falls from 64 to about 30.
_TYPICAL_PRODUCT_RANGE = 46 * 255


class PackedOperand(NamedTuple):
    """An operand of the inner loop: `size` bytes at `offset` in a unit's inputs or weights."""

    is_weight: bool
    offset: int
    size: int = 4


@frozen
class PackingLayout:
    """Describes how a unit, one byte column of the window, is packed for 4 SMLALs per tap."""

    by_taps: bool
    taps: tuple[int, ...]
    stride: int

    @property
    def lines_per_tile(self) -> int:
        return 4 if self.by_taps else 3

    @property
    def group_size(self) -> int:
        return 2 if self.by_taps else 4

    @cached_property
    def word_lines(self) -> list[int]:
        """The index of the input line in the low half of each packed input word."""
        return sorted({line for tap in self.taps for line in self.get_word_lines(tap)})

    @cached_property
    def input_lines(self) -> list[int]:
        return sorted({line + step for line in self.word_lines for step in (0, self.stride)})

    def get_word_lines(self, tap: int) -> tuple[int, int]:
        """Return the `word_lines` of the two words that `tap` reads, relative to the window."""
        return tap - self.stride * self.by_taps, tap + self.stride

    def is_unpaired(self, tap: int) -> bool:
        """Return whether `tap` is packed alone, so that it needs only a halfword."""
        return self.by_taps and tap < self.stride

    def iterate_steps(self) -> Iterator[tuple[list[PackedOperand], list[PackedOperand]]]:
        """Yield the two input operands and the two weight operands of each tap."""
        offset = 0
        for tap in self.taps:
            size = 2 if self.is_unpaired(tap) else 4
            indices = map(self.word_lines.index, self.get_word_lines(tap))
            inputs = [PackedOperand(False, 4 * index) for index in indices]
            yield inputs, [PackedOperand(True, offset + half * size, size) for half in (0, 1)]
            offset += 2 * size


def count_runs(op: LoweredOp, layout: PackingLayout) -> int:
    """Return the fewest equal runs of a dot product for which the widest lane cannot overflow."""
    unit_count, lane_filters = op.columns.size * op.input.channels, layout.group_size // 2
    if op.bounds is None:
        typical_range = lane_filters * op.depth * _TYPICAL_PRODUCT_RANGE
        return min(unit_count, ceil(typical_range / 2**LANE_BITS))
    products = _compute_input_product_bounds(op)
    ranges = (products.high - products.low).sum(axis=1, keepdims=True)
    indices = group_filters(len(ranges), layout.group_size)
    lane_ranges = ranges[indices.reshape(-1, lane_filters)].sum(axis=1)
    min_run_count = 1 + int(lane_ranges.sum(axis=(1, 2, 3)).max() >> LANE_BITS)
    return next(
        run_count
        for run_count in range(min(min_run_count, unit_count), unit_count + 1)
        if _split_into_runs(lane_ranges, run_count).sum(axis=(2, 3)).max() < 2**LANE_BITS
    )


def pack_weights(op: LoweredOp, layout: PackingLayout, run_count: int) -> list[object]:
    """Return each filter group's runs (initial lane values, weights) and `requant_params`."""
    indices = group_filters(op.output.channels, layout.group_size)
    weights = _split_into_runs(op.params.kernel.astype(np.int64), run_count)[indices]
    # The offsets that keep each lane non-negative, with shape (filters, runs, taps).
    offsets = -_split_into_runs(_compute_input_product_bounds(op).low, run_count).sum(axis=2)
    if layout.by_taps:
        low = offsets[..., list(layout.taps)].sum(axis=2)[indices]
        high = offsets.sum(axis=2)[indices] - low
    else:
        low, high = (offsets.sum(axis=2)[indices[:, parity::2]] for parity in (0, 1))
    start_sums = low + ((low + high) << LANE_BITS) + (high << 2 * LANE_BITS)  # (groups, 2, runs)
    initial_words = np.ascontiguousarray(start_sums.swapaxes(1, 2)).view("<u4")

    words = []
    for tap in layout.taps:
        tap_weights = weights[..., tap].swapaxes(0, 1)  # (filters, groups, runs, units)
        if layout.is_unpaired(tap):
            words.append((tap_weights[0] & 0xFFFF) + (tap_weights[1] << 16))
        elif layout.by_taps:
            previous_tap = weights[..., tap - layout.stride].swapaxes(0, 1)
            words.extend(tap_weights + (previous_tap << LANE_BITS))
        else:
            words.extend(tap_weights[::2] + (tap_weights[1::2] << LANE_BITS))
    run_words = np.stack(words, axis=-1).reshape(len(indices), run_count, -1)
    params = pack_requant_params(op, offsets.sum(axis=(1, 2)))
    runs = [list(zip(*group, strict=True)) for group in zip(initial_words, run_words, strict=True)]
    return list(zip(runs, params[indices], strict=True))


def _split_into_runs(values: Integers, run_count: int) -> Integers:
    """Zero-pad and reshape (filters, lines, columns, channels) to (filters, runs, units, lines)."""
    units = values.reshape(*values.shape[:2], -1).swapaxes(1, 2)
    padded_units = np.pad(units, ((0, 0), (0, -units.shape[1] % run_count), (0, 0)))
    return padded_units.reshape(len(values), run_count, -1, values.shape[1])


def _compute_input_product_bounds(op: LoweredOp) -> Bounds:
    assert op.bounds is not None
    # A step that extends past the end of the tensor reads padding.
    inputs = op.bounds.inputs.include_value(op.input_zero_points[0])
    return compute_product_bounds(op.params.kernel.astype(np.int64), inputs)
