"""The description of a kernel that the scheduler uses. Costs are in Cortex-M4 cycles."""

from collections.abc import Callable, Mapping

import numpy as np
from attrs import frozen

from tcc.backends.c.lower import LoweredAxis, LoweredOp
from tcc.compiler.quantization.fixed_point import Integers, wrap_int32

REQUANT_PARAMS_BYTES = 12
MAX_OFFSET = 4095  # of a Thumb-2 load or store
CODE_CACHE_BYTES = 1024  # of an STM32F401


@frozen
class InputWindow:
    """Describes the `line_count` input lines that output line `y` reads, at `y * stride + offset`.

    If `is_clipped`, it stops at the tensor's ends. Otherwise the producer supplies padding lines.
    """

    offset: int
    stride: int
    line_count: int
    is_clipped: bool = False

    @classmethod
    def from_axis(cls, axis: LoweredAxis, band: int, is_clipped: bool = False) -> "InputWindow":
        return cls(-axis.pad, axis.stride, (band - 1) * axis.stride + axis.size, is_clipped)

    def get_first_line(self, output_line: int) -> int:
        return output_line * self.stride + self.offset


@frozen
class TailStep:
    line: int
    saved_cycles: float


@frozen(eq=False)
class Kernel:
    """Implements an op by computing `band` output lines per step, starting at `first_line`.

    If `is_clipped`, it stops at the last line. Otherwise every step writes all `band` lines.
    """

    name: str  # its template is NAME.c.j2
    band: int
    windows: tuple[InputWindow, ...]
    step_cycles: float
    flash_bytes: int
    get_variables: Callable[[], Mapping[str, object]] = dict  # called only if it is selected
    support_file: str | None = None  # C that the template needs, included once
    first_line: int = 0
    tail: TailStep | None = None
    scratch_bytes: int = 0  # live during one step
    state_bytes: int = 0  # live from the first step to the last
    stack_bytes: int = 28

    @property
    def is_clipped(self) -> bool:
        return self.windows[0].is_clipped

    @property
    def needs_line_index(self) -> bool:
        return self.is_clipped or self.tail is not None

    def count_cycles(self, line_count: int) -> float:
        full_steps = ceil_div(line_count - self.first_line, self.band)
        step_count = line_count / self.band if self.is_clipped else full_steps
        saved_cycles = self.tail.saved_cycles if self.tail and line_count > self.tail.line else 0
        return step_count * self.step_cycles - saved_cycles


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def compute_raw_bias(op: LoweredOp) -> Integers:
    """Return the bias, corrected for kernels that do not subtract the input zero point."""
    return op.params.compute_offset_bias(op.input_zero_points[0])


def pack_requant_params(op: LoweredOp, sum_offsets: Integers | int = 0) -> Integers:
    """Return a C `requant_params` row per filter, for sums that start at `sum_offsets`."""
    rescale, bias = op.params.rescale, wrap_int32(compute_raw_bias(op) - sum_offsets)
    return np.stack([bias, 2 * rescale.multiplier, -rescale.shift - 1], axis=1)
