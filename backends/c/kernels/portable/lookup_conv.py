"""A byte embedding, a convolution and a global max pool, as lookups of 16-bit partial sums.

The table holds the dot product of each byte's embedding with each tap of each filter, minus the
smallest such product of that tap. An output is then one addition per tap, whatever the embedding's
width, and only each filter's largest sum is requantized.
"""

from collections.abc import Iterator

import numpy as np

from tcc.backends.c.kernels import kernel as base
from tcc.backends.c.kernels.kernel import (
    CODE_CACHE_BYTES,
    MAX_OFFSET,
    InputWindow,
    Kernel,
    ceil_div,
)
from tcc.backends.c.lower import LoweredOp
from tcc.backends.targets.families import CpuProfile
from tcc.compiler.quantization.fixed_point import Integers
from tcc.compiler.quantization.model import MAX_PARTIAL_SUM_RANGE, LookupTable

_ROW_COUNT = 257  # one for each byte, and one for the convolution's padding
_MAX_ASSEMBLY_TAPS = 8  # each needs a register for its row


def generate_kernels(op: LoweredOp, cpu: CpuProfile) -> Iterator[Kernel]:
    if op.bounds and np.ptp(compute_partial_sums(op), axis=0).max() > MAX_PARTIAL_SUM_RANGE:
        return
    tap_count, filter_count = op.lines.size, op.output.channels
    word_count = 4 * ceil_div(filter_count, 8)  # two filters per word, in whole flash lines
    row_bytes = 4 * tap_count * word_count
    is_assembly = cpu.has_dsp and tap_count <= _MAX_ASSEMBLY_TAPS and row_bytes <= MAX_OFFSET
    word_code_bytes = 10 * tap_count + 20
    max_unroll = (CODE_CACHE_BYTES - 100) // word_code_bytes if is_assembly else 1
    unroll = max(count for count in range(1, max_unroll + 1) if word_count % count == 0)
    if is_assembly:
        batch_count = 1 + ceil_div(max(0, 2 * tap_count - 10), 11 - tap_count)
        word_cycles = 3 * tap_count + 6 + batch_count + (tap_count + 7) / unroll
    else:
        word_cycles = (4 * tap_count + 12) * (2.4 if cpu.kernel_set == "thumb1" else 1.2)
    line_cycles = word_count * word_cycles + cpu.count_wait_cycles(row_bytes) + tap_count + 14
    constant_bytes = _ROW_COUNT * row_bytes + filter_count * base.REQUANT_PARAMS_BYTES
    yield Kernel(
        name="lookup_conv",
        band=1,
        windows=(InputWindow(0, 0, op.input.rows, is_clipped=True),),
        step_cycles=op.lines.output_length * line_cycles + 12 * op.lines.span + 30 * filter_count,
        flash_bytes=constant_bytes + unroll * word_code_bytes + 480,
        scratch_bytes=8 * word_count + 4 * op.lines.span,
        stack_bytes=120 if cpu.kernel_set == "thumb1" else 96,
        get_variables=lambda: {
            "is_assembly": is_assembly,
            "word_count": word_count,
            "unroll": unroll,
            **_pack_table(op, word_count),
        },
    )


def compute_partial_sums(op: LoweredOp) -> Integers:
    """Return the dot products as (bytes and then padding, taps, filters)."""
    table = op.embedding and op.embedding.layer.arithmetic
    assert isinstance(table, LookupTable)
    (zero_point,) = op.input_zero_points
    rows = np.pad(table.rows, ((0, 1), (0, 0)), constant_values=zero_point)
    sums: Integers = np.einsum("rc,ftc->rtf", rows, op.params.kernel[:, :, 0].astype(np.int64))
    return sums


def _pack_table(op: LoweredOp, word_count: int) -> dict[str, object]:
    sums = compute_partial_sums(op)
    minima = sums.min(axis=0)
    entries = np.pad(sums - minima, ((0, 0), (0, 0), (0, 2 * word_count - op.output.channels)))
    words = entries[..., :word_count] + (entries[..., word_count:] << 16)
    return {"table": words.ravel(), "filters": base.pack_requant_params(op, -minima.sum(axis=0))}
