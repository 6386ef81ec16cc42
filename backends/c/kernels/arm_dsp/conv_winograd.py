"""Convolution of a sequence by Winograd's F(4, 3): four outputs of three taps in six products.

A tile's six input lines and each filter's three taps are transformed to six 16-bit values, one per
interpolation point. SMLAD sums their products over the channels, and a last transform gives each
output times `_SUM_FACTOR`. All of it is integer arithmetic modulo 2**32, so the result is exact.

The transformed weights take four times the flash of int8 weights. A slower variant stores the int8
weights, and transforms one group of filters at a time into RAM.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from tcc.backends.c.kernels import kernel as base
from tcc.backends.c.kernels.arm_dsp import assembly as asm
from tcc.backends.c.kernels.kernel import InputWindow, Kernel, ceil_div
from tcc.backends.c.lower import LoweredOp
from tcc.backends.targets.families import CpuProfile
from tcc.compiler.quantization.bounds import INT32_MAX

_TILE_LINES, _POINT_COUNT, _GROUP_SIZE = 4, 6, 2
_TILE_COUNTS = (4, 3)  # per step: 14 registers hold the sums of at most 4 tiles
_SUM_FACTOR = 24  # makes the transform of the inputs an integer matrix
# Evaluates a filter's polynomial at the points 0, 1, -1, 2, -2 and infinity.
_WEIGHT_TRANSFORM = np.array([[1, 0, 0], [1, 1, 1], [1, -1, 1], [1, 2, 4], [1, -2, 4], [0, 0, 1]])
_INPUT_TRANSFORM_CYCLES, _WEIGHT_TRANSFORM_CYCLES = 112, 46  # for 4 channels of a tile or a filter


def generate_kernels(op: LoweredOp, cpu: CpuProfile) -> Iterator[Kernel]:
    is_sequence = op.input.columns == op.output.columns == op.columns.size == 1
    has_window = (op.lines.size, op.lines.stride) == (3, 1) and op.output.rows > _TILE_LINES
    max_filters = (base.MAX_OFFSET - _GROUP_SIZE) // _TILE_LINES
    has_channels = op.input.channels % 4 == 0 and _GROUP_SIZE <= op.output.channels <= max_filters
    fits_int32 = op.depth * 128 * 255 * _SUM_FACTOR <= INT32_MAX  # the sum has no bias yet
    if is_sequence and has_window and has_channels and fits_int32 and op.has_right_shift_only:
        for tile_count, is_compact in product(_TILE_COUNTS, (False, True)):
            yield _create_kernel(op, cpu, tile_count, is_compact)


def _create_kernel(op: LoweredOp, cpu: CpuProfile, tile_count: int, is_compact: bool) -> Kernel:
    unit_count, sum_count = op.input.channels // 2, _GROUP_SIZE * tile_count  # 2 channels per unit
    products = [
        (index * tile_count + tile, ("r1", 4 * index), ("r0", 4 * tile))
        for tile in range(tile_count)
        for index in range(_GROUP_SIZE)
    ]
    batches = asm.batch_loads(products, [f"r{index}" for index in range(2, 14 - sum_count)])
    output_instructions = 24 + _TILE_LINES * asm.count_output_instructions(op)
    fixed_code_bytes = 150 + 4 * output_instructions
    unit_code_bytes = asm.count_batch_code_bytes(batches)
    max_unroll = (base.CODE_CACHE_BYTES - fixed_code_bytes) // (unit_code_bytes - 6)
    loop = asm.unroll_loop(unit_count, 4 * tile_count, 4 * _GROUP_SIZE, max_unroll)

    group_count = ceil_div(op.output.channels, _GROUP_SIZE)
    params_bytes = _GROUP_SIZE * base.REQUANT_PARAMS_BYTES
    transformed_bytes = _POINT_COUNT * unit_count * loop.weight_bytes + params_bytes
    group_bytes = _GROUP_SIZE * op.depth + params_bytes if is_compact else transformed_bytes
    loop_cycles = unit_count * asm.count_batch_cycles(batches) + loop.overhead_cycles
    group_cycles = _POINT_COUNT * (loop_cycles + 2 * sum_count + 10) + 40
    group_cycles += sum_count * output_instructions
    group_cycles += is_compact * (unit_count * _WEIGHT_TRANSFORM_CYCLES + 80)
    groups_cycles = group_count * (group_cycles + cpu.count_wait_cycles(group_bytes))
    code_bytes = fixed_code_bytes + unit_code_bytes * loop.unroll + 400 + 360 * is_compact
    band = tile_count * _TILE_LINES
    return Kernel(
        name="conv_winograd",
        band=band,
        windows=(InputWindow.from_axis(op.lines, band),),
        step_cycles=groups_cycles + tile_count * unit_count / 2 * _INPUT_TRANSFORM_CYCLES,
        flash_bytes=group_count * group_bytes + code_bytes,
        scratch_bytes=_POINT_COUNT * unit_count * loop.input_bytes + is_compact * transformed_bytes,
        stack_bytes=104 + 4 * _POINT_COUNT * sum_count,
        get_variables=lambda: {
            "unit_loop": loop,
            "batches": batches,
            "groups": _pack_groups(op, is_compact),
            "is_compact": is_compact,
            "sum_factor": _SUM_FACTOR,
        },
    )


def _pack_groups(op: LoweredOp, is_compact: bool) -> list[object]:
    """Return each filter group's weights, in the order of the C struct, and `requant_params`."""
    indices = asm.group_filters(op.output.channels, _GROUP_SIZE)
    taps = op.params.kernel[:, :, 0].astype(np.int64)  # (filters, taps, channels)
    if is_compact:
        weights = taps.reshape(len(taps), 3, -1, 4)[indices].transpose(0, 3, 1, 2, 4)
    else:
        # Of every four channels, the even ones are one unit and the odd ones the next.
        halves = (_WEIGHT_TRANSFORM @ taps).reshape(len(taps), -1, 2, 2)
        words = (halves[:, :, 0] & 0xFFFF) + (halves[:, :, 1] << 16)
        weights = words.reshape(len(taps), -1)[indices].swapaxes(1, 2)
    params = base.pack_requant_params(op, 128 * taps.sum(axis=(1, 2)))  # inputs are offset by 128
    return list(zip(weights.reshape(len(indices), -1), params[indices], strict=True))
