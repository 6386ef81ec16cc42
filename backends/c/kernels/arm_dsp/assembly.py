"""Limits, register allocation and loop unrolling that the assembly kernels share."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

import numpy as np
from attrs import frozen

from tcc.backends.c.kernels.kernel import MAX_OFFSET, ceil_div
from tcc.backends.c.lower import LoweredOp
from tcc.compiler.quantization.fixed_point import Integers
from tcc.compiler.quantization.model import FULL_RANGE

Operand = TypeVar("Operand", bound=Hashable)
Sum = TypeVar("Sum")


@frozen
class LoadBatch(Generic[Sum, Operand]):
    """Holds consecutive loads (register, operand) and their products (sum, register, register)."""

    loads: tuple[tuple[str, Operand], ...]
    products: tuple[tuple[Sum, str, str], ...]


@frozen
class UnrolledLoop:
    """Describes a loop over `unit_count` units, `unroll` per pass. The first pass may be short."""

    unit_count: int
    unroll: int
    input_bytes: int
    weight_bytes: int

    @property
    def pass_count(self) -> int:
        return ceil_div(self.unit_count, self.unroll)

    @property
    def skipped_units(self) -> int:
        return -self.unit_count % self.unroll

    @property
    def overhead_cycles(self) -> int:
        return 2 if self.pass_count == 1 else 8 * self.pass_count + 5 * bool(self.skipped_units)


def unroll_loop(
    unit_count: int, input_bytes: int, weight_bytes: int, max_unroll: int
) -> UnrolledLoop:
    """Return the loop with the fewest passes of at most `max_unroll` units."""
    max_unroll = max(1, min(max_unroll, MAX_OFFSET // max(input_bytes, weight_bytes)))
    unroll = ceil_div(unit_count, ceil_div(unit_count, max_unroll))
    return UnrolledLoop(unit_count, unroll, input_bytes, weight_bytes)


def batch_loads(
    products: Sequence[tuple[Sum, Operand, Operand]], registers: Sequence[str]
) -> list[LoadBatch[Sum, Operand]]:
    """Group loads into the longest batches that fit `registers`, as n loads take n + 1 cycles."""
    groups: list[tuple[dict[Operand, None], list[tuple[Sum, Operand, Operand]]]] = []
    for product in products:
        if not groups or len(groups[-1][0].keys() | product[1:]) > len(registers):
            groups.append(({}, []))
        groups[-1][0].update(dict.fromkeys(product[1:]))
        groups[-1][1].append(product)
    bindings, batches = dict[Operand, str](), []
    for operands, group in groups:
        bindings = {operand: bindings[operand] for operand in operands if operand in bindings}
        free_registers = (register for register in registers if register not in bindings.values())
        loads = tuple((next(free_registers), key) for key in operands if key not in bindings)
        bindings |= {operand: register for register, operand in loads}
        register_products = tuple((acc, bindings[a], bindings[b]) for acc, a, b in group)
        batches.append(LoadBatch(loads, register_products))
    return batches


def count_batch_cycles(batches: Sequence[LoadBatch[Sum, Operand]]) -> int:
    return sum(len(batch.loads) + 1 + len(batch.products) for batch in batches)


def count_batch_code_bytes(batches: Sequence[LoadBatch[Sum, Operand]]) -> int:
    return 4 * sum(len(batch.loads) + len(batch.products) for batch in batches)


def count_output_instructions(op: LoweredOp) -> int:
    """Count the instructions that rescale, saturate and store one output."""
    clamp_count = sum(a != b for a, b in zip(op.layer.limits, FULL_RANGE, strict=True))
    is_relu = FULL_RANGE[0] < op.layer.limits[0] == op.zero_point  # a clamp of one instruction
    return 6 + (not op.is_rectified) + 3 * clamp_count - 2 * is_relu


def group_filters(filter_count: int, group_size: int) -> Integers:
    """Return rows of `group_size` filter indices. The last row may overlap the one before."""
    starts = np.minimum(np.arange(0, filter_count, group_size), filter_count - group_size)
    return starts[:, None] + np.arange(group_size)
