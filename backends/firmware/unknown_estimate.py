"""Estimates the cost of the detector of unknown events, and sizes it to the remaining budget."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from math import inf

from attrs import evolve

from tcc.backends.firmware.estimate import sum_usages
from tcc.backends.targets.families import get_cpu_profile
from tcc.compiler.analysis.cost import Footprint, Usage
from tcc.compiler.unknown.features import UNKNOWN
from tcc.compiler.unknown.plan import DetectorPlan, align_width
from tcc.dsl.settings import Budget, Target

_CODE_BYTES, _BIAS_BYTES, _RANGE_BYTES, _LOOKUP_INDEX_BYTES, _STACK_BYTES = 1000, 4, 4, 6, 48
# In the base cycles of `CpuProfile`, without wait states.
_ROW_CYCLES, _WORD_CYCLES, _PORTABLE_WORD_CYCLES, _THUMB1_WORD_CYCLES = 36, 9, 20, 30
_CLASS_CYCLES, _LOOKUP_CYCLES, _FEATURE_CYCLES, _NORMALIZE_CYCLES = 10, 28, 12, 50
_FLASH_LINE_BYTES = 16
_SIMD_MACS_PER_CYCLE = 4

# The flash that the model's faster kernels leave for the detector, in order of preference.
_RESERVED_FLASH_FRACTIONS = 1 / 3, 1 / 4, 1 / 6, 1 / 8, 1 / 12
_MAX_SLOWDOWN = 1.3  # of the model, relative to its cycles with the smallest reservation
_ESTIMATE_ERROR = 0.02  # of the model's flash
_LATENCY_FRACTION = 0.85  # of the budget, which leaves a margin for the estimates' error


def estimate_detector(plan: DetectorPlan, target: Target) -> Usage:
    width, row_width = plan.code_width, align_width(plan.feature_count)
    flash_bytes = plan.prototype_count * (width + _BIAS_BYTES) + plan.group_count * _RANGE_BYTES
    flash_bytes += _CODE_BYTES
    if plan.lookup_bytes:
        flash_bytes += plan.lookup_bytes + width * _LOOKUP_INDEX_BYTES
        ram_bytes, rows = 2 * width, [(plan.max_group_size, width)]
        cycles: float = width * _LOOKUP_CYCLES
    else:
        flash_bytes += width * (row_width + _BIAS_BYTES)
        ram_bytes = 4 * (row_width + width) + 2 * plan.group_count
        rows = [(plan.max_group_size, width), (width, row_width)]
        cycles = row_width * _FEATURE_CYCLES + width * _NORMALIZE_CYCLES
    if not target.is_microcontroller:
        macs = sum(count * length for count, length in rows)
        return Usage(macs // _SIMD_MACS_PER_CYCLE, flash_bytes, flash_bytes)

    cpu = get_cpu_profile(target)
    word_cycles = _THUMB1_WORD_CYCLES if cpu.kernel_set == "thumb1" else _PORTABLE_WORD_CYCLES
    word_cycles = _WORD_CYCLES if target.dsp else word_cycles
    for count, length in rows:
        wait_cycles = (length + _BIAS_BYTES) / _FLASH_LINE_BYTES * cpu.wait_states
        cycles += count * (_ROW_CYCLES + length // 4 * word_cycles + wait_cycles)
    cycles += plan.group_count * _CLASS_CYCLES
    return Usage(cpu.scale_cycles(cycles), flash_bytes, ram_bytes + _STACK_BYTES)


def estimate_beside_detector(
    estimate_model: Callable[[int, int], Footprint],
    plan: DetectorPlan | None,
    target: Target,
    available_bytes: tuple[int, int],
) -> Footprint:
    """Return `estimate_model(flash_bytes, ram_bytes)` in the memory that the detector leaves.

    The detector gets less flash if its full reservation would force much slower kernels.
    """
    usage = estimate_detector(plan, target) if plan else Usage()
    flash_bytes, ram_bytes = available_bytes

    @cache
    def estimate_remainder(reserved_bytes: int) -> Footprint:
        return estimate_model(flash_bytes - reserved_bytes, max(ram_bytes - usage.ram_bytes, 0))

    limits = (int(flash_bytes * fraction) for fraction in _RESERVED_FLASH_FRACTIONS)
    reservations = [min(usage.flash_bytes, limit) for limit in limits]
    if plan and plan.is_count_explicit:
        return estimate_remainder(reservations[0])
    max_cycles = estimate_remainder(reservations[-1]).total.cycles * _MAX_SLOWDOWN
    footprints = map(estimate_remainder, reservations)
    return next(footprint for footprint in footprints if footprint.total.cycles <= max_cycles)


def add_detector_estimate(
    footprint: Footprint,
    plan: DetectorPlan | None,
    target: Target,
    budget: Budget,
    flash_bytes: float = inf,
) -> Footprint:
    """Add the largest detector within `plan` that fits `flash_bytes` and the latency budget."""
    if not plan:
        return footprint
    available_bytes = flash_bytes - footprint.total.flash_bytes * (1 + _ESTIMATE_ERROR)
    seconds = budget.latency.value / target.margin * _LATENCY_FRACTION if budget.latency else inf
    plan = shrink_plan(
        plan, target, seconds * target.clock - footprint.total.cycles, available_bytes
    )
    return add_detector_usage(footprint, estimate_detector(plan, target))


def shrink_plan(
    plan: DetectorPlan, target: Target, max_cycles: float, max_flash_bytes: float
) -> DetectorPlan:
    """Return `plan` with the most prototypes that fit both limits, or else with one per group."""

    def exceeds_limits(count: int) -> bool:
        usage = estimate_detector(evolve(plan, prototype_count=count), target)
        return usage.cycles > max_cycles or usage.flash_bytes > max_flash_bytes

    counts = range(plan.group_count + 1, plan.prototype_count + 1)
    extra_count = bisect_left(counts, True, key=exceeds_limits)
    return evolve(plan, prototype_count=plan.group_count + extra_count)


def add_detector_usage(footprint: Footprint, usage: Usage) -> Footprint:
    layer = sum_usages([footprint.layers.get(UNKNOWN, Usage()), usage])
    return Footprint(sum_usages([footprint.total, usage]), {**footprint.layers, UNKNOWN: layer})
