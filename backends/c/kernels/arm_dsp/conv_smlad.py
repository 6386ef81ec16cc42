"""Convolution and dense layers with two products per SMLAD, from unpacked int8 weights.

A tile of one line, as in a dense layer, shares no sign extension between lines. It uses Winograd's
inner product instead, in which a sign extension also adds and an SMLAD covers four weights:
(x1 + w0)(x0 + w1) = x0 w0 + x1 w1 + x0 x1 + w0 w1. The last two terms are subtracted once per sum.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from tcc.backends.c.kernels import kernel as base
from tcc.backends.c.kernels.arm_dsp import assembly as asm
from tcc.backends.c.kernels.kernel import InputWindow, Kernel, ceil_div
from tcc.backends.c.lower import LoweredOp
from tcc.backends.targets.families import CpuProfile

# Lines by filters: the most that 14 registers hold.
_TILE_SHAPES = ((3, 2), (2, 3), (1, 6), (1, 5), (1, 4))
_COMPACT_UNROLL = 2


def generate_kernels(op: LoweredOp, cpu: CpuProfile) -> Iterator[Kernel]:
    if not op.has_right_shift_only:
        return
    for (band, max_group_size), is_compact in product(_TILE_SHAPES, (False, True)):
        group_size = min(max_group_size, op.output.channels)
        if (band - 1) * op.output_line_bytes + group_size <= base.MAX_OFFSET:
            yield _create_kernel(op, cpu, band, group_size, is_compact)


def _create_kernel(
    op: LoweredOp, cpu: CpuProfile, band: int, group_size: int, is_compact: bool
) -> Kernel:
    unit_count = ceil_div(op.depth, 4)  # a unit is four weights of each filter
    unit_instructions = 2 * band + 3 * group_size + 2 * band * group_size
    output_instructions = band * group_size * asm.count_output_instructions(op)
    load_batch_count = 2
    if band == 1:
        unit_instructions, output_instructions = (
            2 + 4 * group_size,
            output_instructions + group_size,
        )
        load_batch_count = ceil_div(group_size, 9 - group_size)
    fixed_code_bytes = 110 + 4 * output_instructions + 8 * group_size
    cached_units = (base.CODE_CACHE_BYTES - fixed_code_bytes) // (4 * unit_instructions)
    max_unroll = _COMPACT_UNROLL if is_compact else cached_units
    loop = asm.unroll_loop(unit_count, 8 * band, 4 * group_size, max_unroll)

    group_count = ceil_div(op.output.channels, group_size)
    group_bytes = group_size * (4 * unit_count + base.REQUANT_PARAMS_BYTES)
    loop_cycles = unit_count * (unit_instructions + load_batch_count) + loop.overhead_cycles
    tile_cycles = loop_cycles + output_instructions + 4 * group_size + 14
    tiles_cycles = group_count * (tile_cycles + cpu.count_wait_cycles(group_bytes))
    needs_gather = not op.has_contiguous_window
    gather_cycles = needs_gather * (30 * op.lines.size + 1.6 * op.depth)
    input_cycles = band * ((11 + (band == 1)) * unit_count + 16 + gather_cycles)
    code_bytes = fixed_code_bytes + 4 * unit_instructions * loop.unroll + 140 + 200 * needs_gather
    return Kernel(
        name="conv_smlad",
        band=band,
        windows=(InputWindow.from_axis(op.lines, band),),
        step_cycles=op.output.columns * (tiles_cycles + input_cycles + 40) + 10,
        flash_bytes=group_count * group_bytes + code_bytes,
        scratch_bytes=unit_count * (8 * band + 4 * needs_gather),
        stack_bytes=56 if op.output.columns == 1 else 112,
        get_variables=lambda: {"unit_loop": loop, **_pack_groups(op, band, group_size)},
    )


def _pack_groups(op: LoweredOp, band: int, group_size: int) -> dict[str, object]:
    indices = asm.group_filters(op.output.channels, group_size)
    filters = op.params.kernel.reshape(op.output.channels, -1)
    units = np.pad(filters, ((0, 0), (0, -op.depth % 4))).reshape(len(filters), -1, 4)
    weights = units[indices].swapaxes(1, 2).reshape(len(indices), -1)
    weight_products = (units[..., ::2].astype(np.int64) * units[..., 1::2]).sum(axis=(1, 2))
    params = base.pack_requant_params(op, weight_products if band == 1 else 0)[indices]
    groups = list(zip(params[..., 0], weights, params[..., 1:], strict=True))
    return {"group_size": group_size, "groups": groups}
