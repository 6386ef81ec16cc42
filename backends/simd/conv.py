"""Chooses the method of a convolution, depthwise or dense layer, and packs its weights."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from attrs import evolve, frozen

from tcc.backends.c.kernels.kernel import ceil_div
from tcc.backends.c.lower import LoweredOp
from tcc.backends.simd import calls
from tcc.backends.simd.calls import BLOCK_SIZE, Fields, KernelCall
from tcc.backends.simd.fold import fold_columns
from tcc.backends.simd.isas import Isa
from tcc.compiler.ir.ops import Shape
from tcc.compiler.quantization.fixed_point import Integers

POINT_COUNT = 6
_WINOGRAD_SCALE = 24  # clears the denominators of the interpolation
# Each finite point, and the factor of the weights' polynomial there.
_POINT_FACTORS = {0: 6, 1: -4, -1: -4, 2: 1, -2: 1}
_MAX_WINOGRAD_SUM = 2**28
_MAX_WINOGRAD_OUTPUT_BYTES = 2**28 // calls.MAX_EVENTS  # an offset shares an int32 with 3 bits
# Costs are in products of int16 operands.
_POINT_COST = 12  # Winograd's transforms, for each filter
_SATURATING_STEP_COST = 3.1
_WEIGHT_LOAD_POSITIONS = 2  # reading the weights from the L2 cache takes as long as these


@frozen(eq=False)
class ConvPlan:
    """Holds the steps of each block and point in turn. layers.h describes the arrays."""

    isa: Isa
    method: str
    tile_lines: int
    common_step_count: int
    step_counts: Integers
    steps: Integers
    weights: Integers

    def estimate_cost(self, output: Shape) -> float:
        step_cost = _SATURATING_STEP_COST if self.isa.is_saturating else self.isa.step_size
        transform_cost = _POINT_COST * len(self.step_counts) * (self.tile_lines > 1)
        tile_cost = len(self.steps) * step_cost + transform_cost
        position_count = ceil_div(output.rows, self.tile_lines) * output.columns
        return (position_count + _WEIGHT_LOAD_POSITIONS) * tile_cost


def describe_conv(op: LoweredOp, isa: Isa, constant_rows: Fields) -> KernelCall:
    # A depthwise layer has an operand for each filter.
    pixel_size = op.output.channels if op.kind == "depthwise" else op.input.channels
    op = fold_columns(op)
    line_size = max(op.columns.span, op.columns.pad + op.input.columns) * pixel_size
    plans = _generate_plans(op, isa, pixel_size, line_size)
    plan = min(plans, key=lambda plan: plan.estimate_cost(op.output))
    tile_count, padded_lines = ceil_div(op.output.rows, plan.tile_lines), op.lines.span
    biases = op.params.compute_offset_bias(op.input_zero_points[0] + plan.isa.operand_offset)
    biases = biases[calls.list_block_filters(op.output.channels)]
    if plan.tile_lines > 1:  # every line adds point 1
        biases = biases[:, None] * _WINOGRAD_SCALE * (np.arange(POINT_COUNT)[:, None] == 1)
        stride_count = tile_count * (POINT_COUNT + plan.tile_lines) + POINT_COUNT
        padded_lines = stride_count * op.lines.stride
    weight_types = {"CONV_DEPTHWISE": "int32", "CONV_DENSE": "int8"}
    fields: Fields = {
        **calls.describe_tensors(op),
        "scratch": "scratch",
        "method": plan.method,
        **calls.describe_axis("lines", op.lines),
        **calls.describe_axis("columns", op.columns),
        "input_channels": op.input.channels,
        "input_zero_point": op.input_zero_points[0],
        "filter_count": op.output.channels,
        "pixel_size": pixel_size,
        "line_size": line_size,
        "tile_lines": plan.tile_lines,
        "common_step_count": plan.common_step_count,
        "first_steps": np.cumsum([0, *plan.step_counts], dtype=np.int32),
        "steps": plan.steps.astype(np.int32),
        "weights": plan.weights.astype(weight_types.get(plan.method, plan.isa.weight_type)),
        "biases": biases.astype(np.int32),
        "rescales": calls.pack_rescale(op.params.rescale),
        "is_rectified": int(op.is_rectified and op.has_right_shift_only),
        **calls.describe_range(op, op.zero_point),
        **constant_rows,
    }
    scratch_bytes = 12 * tile_count * op.output.columns + 2 * padded_lines * line_size
    function = "bytes_run_conv" if plan.isa.is_saturating else "run_conv"
    return KernelCall(function, "conv_layer", fields, scratch_bytes)


def _generate_plans(op: LoweredOp, isa: Isa, pixel_size: int, line_size: int) -> Iterator[ConvPlan]:
    kernel = op.params.kernel.astype(np.int64)[:, None]  # with an axis of points
    create_plan = partial(_create_plan, op, pixel_size, line_size)
    if op.kind == "depthwise":
        yield create_plan(isa, "CONV_DEPTHWISE", kernel)
        return
    method = "CONV_DENSE" if op.output.position_count == 1 else "CONV_DIRECT"
    yield create_plan(isa, method, kernel)
    if variant := isa.saturating_variant:
        yield _split_saturating_steps(op, create_plan(variant, method, kernel))
    if isa.has_wide_operands and _supports_winograd(op):
        plan = create_plan(isa, "CONV_WINOGRAD", _transform_weights(op))
        yield evolve(plan, tile_lines=POINT_COUNT + 1 - ceil_div(op.lines.size, op.lines.stride))


def _create_plan(
    op: LoweredOp, pixel_size: int, line_size: int, isa: Isa, method: str, kernel: Integers
) -> ConvPlan:
    """Split `kernel`, which is (filters, points, lines, columns, channels), into steps."""
    step_size, step_stride = (1, pixel_size) if op.kind == "depthwise" else (isa.step_size,) * 2
    is_contiguous = line_size == kernel.shape[3] * pixel_size
    runs = kernel.reshape(*kernel.shape[:2], 1 if is_contiguous else kernel.shape[2], -1)
    runs = np.pad(runs, [(0, 0)] * 3 + [(0, -runs.shape[3] % step_size)])
    blocks = runs.reshape(*runs.shape[:3], -1, step_size)[calls.list_block_filters(len(runs))]
    weights = np.moveaxis(blocks, 1, 4)  # (blocks, points, runs, steps, filters, step_size)
    _, point, run, step = np.indices(weights.shape[:4])
    steps: Integers = np.asarray((point * op.lines.stride + run) * line_size + step * step_stride)
    step_counts = np.full(weights.shape[0] * weights.shape[1], steps[0, 0].size)
    weights = weights.reshape(-1, BLOCK_SIZE, step_size)
    return ConvPlan(isa, method, 1, steps[0, 0].size, step_counts, steps.ravel(), weights)


def _split_saturating_steps(op: LoweredOp, plan: ConvPlan) -> ConvPlan:
    """Replace each step in which a pair of products could exceed int16 by two of half the weights.

    A half is at most 64 in magnitude, and 2 * 64 * 255 fits.
    """
    assert op.bounds
    highs = np.maximum(op.bounds.inputs.high, op.input_zero_points[0]) + plan.isa.operand_offset
    offsets = plan.steps[:, None, None] + np.arange(plan.isa.step_size)
    products = plan.weights * highs.ravel()[offsets % highs.size]
    pairs = products.reshape(len(products), -1, 2)
    magnitudes = np.maximum(pairs.clip(min=0).sum(axis=2), -pairs.clip(max=0).sum(axis=2))
    is_split = magnitudes.max(axis=1) > np.iinfo(np.int16).max
    halves = plan.weights // 2 * is_split[:, None, None]
    blocks = np.arange(len(plan.steps)) // plan.common_step_count
    blocks = np.concatenate([blocks, blocks[is_split]])
    order = np.argsort(blocks, kind="stable")  # a block's extra steps follow its common steps
    steps = np.concatenate([plan.steps, plan.steps[is_split]])[order]
    weights = np.concatenate([plan.weights - halves, halves[is_split]])[order]
    return evolve(plan, step_counts=np.bincount(blocks), steps=steps, weights=weights)


def _supports_winograd(op: LoweredOp) -> bool:
    """Return whether it is exact, and whether the transforms and the stores have whole blocks."""
    assert op.bounds
    return bool(
        1 < ceil_div(op.lines.size, op.lines.stride) < POINT_COUNT
        and min(op.output.channels, op.lines.stride * op.input_line_bytes) >= BLOCK_SIZE
        and op.bounds.sums.magnitude.max() < _MAX_WINOGRAD_SUM
        and op.output.size < _MAX_WINOGRAD_OUTPUT_BYTES
    )


def _transform_weights(op: LoweredOp) -> Integers:
    """Return the kernel at each point. The lines of a stride count as one tap, so taps are few."""
    kernel, stride = op.params.kernel.astype(np.int64), op.lines.stride
    padded_kernel = np.pad(kernel, ((0, 0), (0, -kernel.shape[1] % stride), (0, 0), (0, 0)))
    taps = padded_kernel.reshape(len(kernel), -1, stride, *kernel.shape[2:])
    powers = np.arange(taps.shape[1])
    matrix = [factor * point**powers for point, factor in _POINT_FACTORS.items()]
    matrix.append(_WINOGRAD_SCALE * (powers == powers[-1]))  # at infinity
    points: Integers = np.einsum("pt,ftsxc->fpsxc", np.array(matrix), taps)
    return points
