"""Depthwise convolution, one channel at a time, with several lines sharing each load."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

from attrs import frozen

from tcc.backends.c.kernels.arm_dsp import assembly as asm
from tcc.backends.c.kernels.kernel import (
    CODE_CACHE_BYTES,
    MAX_OFFSET,
    REQUANT_PARAMS_BYTES,
    InputWindow,
    Kernel,
)
from tcc.backends.c.kernels.portable.kernels import count_filter_bytes, pack_filters
from tcc.backends.c.lower import LoweredOp
from tcc.backends.targets.families import CpuProfile

_FREE_REGISTERS = tuple(f"r{number}" for number in (*range(3, 13), 14))
_MAX_BAND, _MAX_DEPTH = 6, 64


class DepthwiseOperand(NamedTuple):
    """Addresses a value at `offset` from register `base`, or the zero point if `base` is None."""

    base: str | None
    offset: int = 0


@frozen
class ColumnStrip:
    """Holds adjacent output columns with the same valid `taps`, and their per-channel loads."""

    columns: range
    taps: range
    padding_batches: list[asm.LoadBatch[str, DepthwiseOperand]]
    input_batches: list[asm.LoadBatch[str, DepthwiseOperand]]


def generate_kernels(op: LoweredOp, cpu: CpuProfile) -> Iterator[Kernel]:
    channels, filter_bytes = op.input.channels, count_filter_bytes(op)
    is_supported = op.output.channels == channels and op.depth <= _MAX_DEPTH
    if not (is_supported and op.has_right_shift_only):
        return

    def get_variables(band: int, strips: list[ColumnStrip]) -> dict[str, object]:
        registers = {"sums": _FREE_REGISTERS[:band], "temp_registers": _FREE_REGISTERS[band:]}
        filters = {"filters": pack_filters(op), "filter_bytes": filter_bytes}
        return {"strips": strips, **registers, **filters}

    for band in range(1, min(_MAX_BAND, op.output.rows) + 1):
        window = InputWindow.from_axis(op.lines, band)
        window_bytes = (window.line_count - 1) * op.input_line_bytes + op.columns.size * channels
        if max(window_bytes, band * op.output_line_bytes) > MAX_OFFSET:
            return
        strips = list(_generate_strips(op, band))
        output_instructions = band * asm.count_output_instructions(op)
        fixed_cycles = output_instructions + 12 + cpu.count_wait_cycles(filter_bytes)
        step_cycles, flash_bytes = 0.0, channels * filter_bytes + 30
        for strip in strips:
            batches = strip.padding_batches + strip.input_batches
            code_bytes = asm.count_batch_code_bytes(batches) + 4 * output_instructions + 44
            if code_bytes > CODE_CACHE_BYTES:
                return
            channel_cycles = asm.count_batch_cycles(batches) + fixed_cycles
            step_cycles += len(strip.columns) * (channels * channel_cycles + 38)
            flash_bytes += code_bytes + 30
        yield Kernel(
            name="depthwise",
            band=band,
            windows=(window,),
            step_cycles=step_cycles,
            flash_bytes=flash_bytes,
            stack_bytes=64,
            get_variables=partial(get_variables, band, strips),
        )


def _generate_strips(op: LoweredOp, band: int) -> Iterator[ColumnStrip]:
    sums, registers, axis = _FREE_REGISTERS[:band], _FREE_REGISTERS[band:], op.lines
    width, line_bytes = op.columns.size, op.input_line_bytes

    def get_weight_operand(row: int, column: int) -> DepthwiseOperand:
        return DepthwiseOperand("r1", REQUANT_PARAMS_BYTES + row * width + column)

    def get_input_operand(line: int, column: int) -> DepthwiseOperand:
        return DepthwiseOperand("r0", line * line_bytes + column * op.input.channels)

    # Sorted by input line, so that each input is loaded once.
    accesses = sorted(
        (row % axis.stride, row // (3 * axis.stride), y * axis.stride + row, y, row)
        for y in range(band)
        for row in range(axis.size)
    )
    for taps, group in groupby(range(op.output.columns), op.columns.get_valid_taps):
        first_column, *other_columns = group
        padding_products = [
            (sums[0], DepthwiseOperand(None), get_weight_operand(row, column))
            for column in range(width)
            if column not in taps
            for row in range(axis.size)
        ]
        input_products = [
            (sums[y], get_input_operand(line, column - taps.start), get_weight_operand(row, column))
            for column in taps
            for *_, line, y, row in accesses
        ]
        columns = range(first_column, first_column + 1 + len(other_columns))
        batches = (asm.batch_loads(part, registers) for part in (padding_products, input_products))
        yield ColumnStrip(columns, taps, *batches)
