"""Estimates the cost of the board code, a cascade's wrapper and table preprocessing.

`tcc analyze` imports this module, so it must not import Unicorn, Capstone or Jinja.
"""

from collections.abc import Iterable, Sequence

from attrs import astuple

from tcc.backends.c.estimate import estimate_footprint
from tcc.backends.targets.families import get_cpu_profile
from tcc.compiler.analysis.cost import Footprint, Usage
from tcc.compiler.cascade.partition import Partition, skip_reshapes, split_subgraphs
from tcc.compiler.ir.graph import Graph
from tcc.compiler.quantization.model import Int8Model
from tcc.dsl.data_settings import Bins, MinMax, Scale
from tcc.dsl.settings import Goal, Target
from tcc.runtime.inputs.columns import BinnedColumn, Column, NumberColumn, TextColumn

BOARD_FLASH_BYTES = 2048
BOARD_RAM_BYTES = 48  # excluding the request and reply buffers
BOARD_STACK_BYTES = 160  # from reset down to the model's entry, and for replies
ADDON_STACK_BYTES = 512

MemoryLimits = tuple[int, int]  # bytes of flash and of RAM

_WRAPPER_CODE_BYTES, _EXIT_TABLE_BYTES, _WRAPPER_STACK_BYTES = 320, 512, 48
_CLASS_CYCLES = 32  # for each score at each exit

_MAX_KNOTS = 17  # of a column that is scaled by rank or by logarithm
_PREPROCESSING_CODE_BYTES = 1024
_NUMBER_BYTES, _SEGMENT_BYTES, _TEXT_BYTES, _POINTER_BYTES = 16, 8, 24, 4
_BINNED_COLUMN_BYTES, _BIN_BYTES = 4, 4

# Preprocessing, in the base cycles of `CpuProfile`, without wait states.
_CALL_CYCLES = 30
_NUMBER_CYCLES, _SEARCH_STEP_CYCLES, _NEGATIVE_KNOT_CYCLES = 48, 4, 10
_PORTABLE_NUMBER_CYCLES, _PORTABLE_SEARCH_STEP_CYCLES = 228, 10
_TEXT_CYCLES, _CHARACTER_CYCLES, _FILL_CYCLES, _COPY_CYCLES = 55, 18, 1.6, 11
_PORTABLE_CHARACTER_CYCLES = 28
_BINNED_CYCLES, _BIN_STEP_CYCLES, _PORTABLE_BIN_STEP_CYCLES = 24, 10, 19
# Flash lines that miss the data cache.
_NUMBER_LINES, _SEARCH_STEP_LINES, _TEXT_LINES = 1.75, 0.8, 4
_BIN_STEP_LINES = 1


def get_board_stack_bytes(has_addon: bool) -> int:
    return BOARD_STACK_BYTES + ADDON_STACK_BYTES * has_addon


def estimate_board_memory(
    target: Target, input_bytes: int, output_bytes: int, request_bytes: int = 0
) -> Usage:
    """Return an upper bound on the firmware's memory, excluding the model's and the add-on's.

    `request_bytes` is the add-on's, if there is one. A target without a board gets no firmware.
    """
    if target.board is None:
        return Usage()
    buffer_bytes = max(input_bytes, request_bytes) + output_bytes
    ram_bytes = buffer_bytes + BOARD_RAM_BYTES + get_board_stack_bytes(request_bytes > 0)
    return Usage(flash_bytes=BOARD_FLASH_BYTES, ram_bytes=ram_bytes)


def estimate_wrapper_usage(graph: Graph, partition: Partition) -> Usage:
    buffered_tensors = {subgraph.output for subgraph in split_subgraphs(graph, partition)}
    if partition.handoff:  # written directly to the caller's output
        buffered_tensors.discard(skip_reshapes(graph, partition.handoff))
    ram_bytes = sum(graph.shapes[name].size for name in buffered_tensors) + _WRAPPER_STACK_BYTES
    exit_count, class_count = len(partition.exits), graph.shapes[graph.output].size
    flash_bytes = _WRAPPER_CODE_BYTES + exit_count * (_EXIT_TABLE_BYTES + 4 * class_count)
    return Usage(exit_count * class_count * _CLASS_CYCLES, flash_bytes, ram_bytes)


def allocate_cascade_memory(
    models: Sequence[Int8Model], wrapper: Usage, target: Target, goal: Goal, available: MemoryLimits
) -> tuple[list[MemoryLimits], Footprint]:
    """Return each subgraph's memory limits, and the cascade's footprint.

    If `available` is too small, every subgraph's limits shrink by the same fraction.
    """

    def estimate_subgraph(model: Int8Model, limits: MemoryLimits) -> Footprint:
        return estimate_footprint(model, target, goal, *limits)

    flash = max(available[0] - wrapper.flash_bytes, 0)
    ram = max(available[1] - wrapper.ram_bytes, 0)
    limits = [(flash, ram)] * len(models)
    footprints = list(map(estimate_subgraph, models, limits))
    usages = [footprint.total for footprint in footprints]
    required_usage = sum_usages(usages)
    if required_usage.flash_bytes > flash or required_usage.ram_bytes > ram:
        flash_limits = [flash * usage.flash_bytes // required_usage.flash_bytes for usage in usages]
        ram_limits = [ram * usage.ram_bytes // required_usage.ram_bytes for usage in usages]
        limits = list(zip(flash_limits, ram_limits, strict=True))
        footprints = list(map(estimate_subgraph, models, limits))
    return limits, combine_footprints(footprints, wrapper)


def combine_footprints(footprints: Sequence[Footprint], wrapper: Usage) -> Footprint:
    """Sum the subgraphs' footprints and `wrapper`. RAM adds up, as each has a separate arena."""
    names = dict.fromkeys(name for footprint in footprints for name in footprint.layers)
    layers = {
        name: sum_usages(footprint.layers.get(name, Usage()) for footprint in footprints)
        for name in names
    }
    return Footprint(sum_usages([wrapper, *(footprint.total for footprint in footprints)]), layers)


def sum_usages(usages: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*map(astuple, usages), strict=True)))


def get_search_depth(knot_count: int) -> int:
    """Return the number of binary search steps that select a segment."""
    return (knot_count - 2).bit_length()


def count_hash_buckets(value_count: int) -> int:
    """Return a power-of-two bucket count for which about 1 multiplier in 200 or more is perfect."""
    return 1 << max(value_count, value_count**2 // 10).bit_length()


def make_typical_columns(column_count: int, scale: Scale) -> list[Column]:
    """Return non-negative number columns, as placeholders for a table that has not been read."""
    if isinstance(scale, Bins):
        edges = tuple(range(scale.get_count(column_count) + 1))
        return [BinnedColumn("", edges, missing=0)] * column_count
    knot_count = 2 if isinstance(scale, MinMax) else _MAX_KNOTS
    column = NumberColumn("", tuple(range(knot_count)), tuple(range(knot_count)), missing=0)
    return [column] * column_count


def estimate_preprocessing(columns: Sequence[Column], target: Target) -> tuple[Usage, int]:
    """Return the usage (worst-case cycles, memory bounds) and a serial request's size in bytes."""
    numbers = [column for column in columns if isinstance(column, NumberColumn)]
    bin_counts = [column.level_count - 1 for column in columns if isinstance(column, BinnedColumn)]
    number_count = len(numbers) + len(bin_counts)
    texts = [
        [len(value.encode()) for value in column.values]
        for column in columns
        if isinstance(column, TextColumn) and column.values
    ]
    input_count = sum(column.width for column in columns)
    depth = get_search_depth(max((len(column.knots) for column in numbers), default=2))
    cpu = get_cpu_profile(target)

    character_cycles, bin_step_cycles = _CHARACTER_CYCLES, _BIN_STEP_CYCLES
    if cpu.kernel_set == "thumb1":
        character_cycles, bin_step_cycles = _PORTABLE_CHARACTER_CYCLES, _PORTABLE_BIN_STEP_CYCLES
        number_cycles = _PORTABLE_NUMBER_CYCLES + depth * _PORTABLE_SEARCH_STEP_CYCLES
    else:
        number_cycles = _NUMBER_CYCLES + depth * _SEARCH_STEP_CYCLES
        number_cycles += _NEGATIVE_KNOT_CYCLES * any(column.knots[0] < 0 for column in numbers)
    line_count = len(numbers) * (_NUMBER_LINES + depth * _SEARCH_STEP_LINES)
    bin_step_count = sum((count - 1).bit_length() for count in bin_counts)
    line_count += len(texts) * _TEXT_LINES + bin_step_count * _BIN_STEP_LINES
    cycles = _CALL_CYCLES + len(numbers) * number_cycles + line_count * cpu.wait_states
    cycles += len(bin_counts) * _BINNED_CYCLES + bin_step_count * bin_step_cycles
    if texts:
        cycles += sum(_TEXT_CYCLES + max(lengths) * character_cycles for lengths in texts)
        cycles += input_count * _FILL_CYCLES + number_count * _COPY_CYCLES

    flash_bytes = _PREPROCESSING_CODE_BYTES + len(numbers) * (_NUMBER_BYTES + 4 * 2**depth)
    flash_bytes += sum(_SEGMENT_BYTES * (len(column.knots) - 1) for column in numbers)
    flash_bytes += sum(_BINNED_COLUMN_BYTES + _BIN_BYTES * count for count in bin_counts)
    for lengths in texts:
        flash_bytes += _TEXT_BYTES + 2 * count_hash_buckets(len(lengths))
        flash_bytes += sum(_POINTER_BYTES + length + 4 for length in lengths)  # NUL and padding
    ram_bytes = input_count + 4 * len(columns) + 8
    request_bytes = 4 * number_count + sum(max(lengths) + 1 for lengths in texts)
    return Usage(cpu.scale_cycles(cycles), flash_bytes, ram_bytes), request_bytes
