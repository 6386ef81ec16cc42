"""The memory plan: how the stages are split into groups, and each block's offset in the arena.

The stages of a group are interleaved: the last one whose input lines are available runs next. So a
line is discarded soon after it is computed, and a tensor is stored whole only between groups.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import inf
from typing import Literal

from attrs import define, frozen

from tcc.backends.c.kernels.kernel import InputWindow
from tcc.backends.c.stages import Stage, list_edges

BlockRole = Literal["lines", "scratch", "state"]
_LINE_RANGE_BYTES = 8  # on the stack, for each stage of a group


@define
class LineBuffer:
    """The simulated output buffer of a stage, which holds lines [first, end)."""

    first: int
    end: int
    capacity_lines: int = 0
    moved_lines: int = 0


@frozen
class ArenaBlock:
    """Describes an arena allocation. Bit `i` of `live_mask` is set if it is live in stage `i`."""

    stage: int
    role: BlockRole
    size_bytes: int
    live_mask: int


@frozen
class MemoryPlan:
    groups: Sequence[range]
    buffers: Sequence[LineBuffer]
    offsets: Mapping[ArenaBlock, int]
    stack_bytes: int

    @property
    def arena_bytes(self) -> int:
        return _count_arena_bytes(self.offsets)

    @property
    def ram_bytes(self) -> int:
        return self.arena_bytes + self.stack_bytes

    def count_live_bytes(self, stage: int) -> int:
        return sum(block.size_bytes for block in self.offsets if block.live_mask >> stage & 1)


def plan_memory(stages: Sequence[Stage]) -> MemoryPlan:
    """Return the plan with less RAM: fully streamed, or split into more groups of stages."""
    valid_cuts, free_cuts = _find_cuts(stages)
    streamed_plan = _plan_groups(stages, free_cuts)  # streaming small tensors saves little
    cut_plan = _plan_groups(stages, free_cuts | _choose_cuts(stages, streamed_plan, valid_cuts))
    return min(cut_plan, streamed_plan, key=lambda plan: plan.ram_bytes)


def _find_cuts(stages: Sequence[Stage]) -> tuple[list[int], set[int]]:
    """Return the stage boundaries that one tensor crosses, and those where it is not streamed."""
    edges = list_edges(stages)
    invalid_cuts = {cut for edge in edges for cut in range(edge.producer + 2, edge.consumer + 1)}
    valid_cuts = [index for index in range(len(stages) + 1) if index not in invalid_cuts]
    streamed_indices = {
        edge.producer + 1
        for edge in edges
        if edge.window.stride and all(stages[i].steps[1:] for i in (edge.producer, edge.consumer))
    }
    return valid_cuts, set(valid_cuts) - streamed_indices


def _choose_cuts(stages: Sequence[Stage], plan: MemoryPlan, valid_cuts: list[int]) -> set[int]:
    """Return the group boundaries that minimize peak RAM, estimated by summing block sizes."""
    sizes = (len(stage.steps) * stage.kernel.band * stage.line_bytes for stage in stages[:-1])
    cut_bytes = [0, *sizes, 0]
    best_by_end: dict[int, tuple[float, set[int]]] = {0: (0, {0})}
    for end in valid_cuts[1:]:
        group_bytes, scratch_bytes, best_peak, best_start = cut_bytes[end], 0, inf, 0
        for start in reversed(range(end)):
            stage = stages[start]
            group_bytes += stage.kernel.state_bytes + _LINE_RANGE_BYTES
            group_bytes += plan.buffers[start].capacity_lines * stage.line_bytes * (start < end - 1)
            scratch_bytes = max(scratch_bytes, stage.kernel.scratch_bytes)
            if group_bytes + scratch_bytes >= best_peak:
                break  # a longer group needs more
            if start in best_by_end:
                peak = max(best_by_end[start][0], cut_bytes[start] + group_bytes + scratch_bytes)
                if peak < best_peak:
                    best_peak, best_start = peak, start
        best_by_end[end] = best_peak, best_by_end[best_start][1] | {end}
    return best_by_end[len(stages)][1]


def _plan_groups(stages: Sequence[Stage], cuts: set[int]) -> MemoryPlan:
    groups = [range(start, end) for start, end in pairwise(sorted(cuts))]
    (buffers, buffer_masks, state_masks), blocks = _simulate_steps(stages, groups), []
    for index, stage in enumerate(stages):
        buffer_bytes = buffers[index].capacity_lines * stage.line_bytes or stage.lowered.output.size
        allocations: list[tuple[BlockRole, int, int]] = [
            ("lines", buffer_bytes * (index < len(stages) - 1), buffer_masks[index]),
            ("state", stage.kernel.state_bytes, state_masks[index]),
            ("scratch", stage.kernel.scratch_bytes, 1 << index),
        ]
        for role, size, live_mask in allocations:
            blocks += [ArenaBlock(index, role, size + -size % 4, live_mask)] if size else []
    stack_bytes = max(_count_stack_bytes(stages[group.start : group.stop]) for group in groups)
    # First fit, with the largest or the longest-lived blocks first: whichever needs less.
    by_size = sorted(blocks, key=lambda block: -block.size_bytes)
    by_lifetime = sorted(by_size, key=lambda block: -block.live_mask.bit_count())
    offsets = min(map(allocate_first_fit, (by_size, by_lifetime)), key=_count_arena_bytes)
    return MemoryPlan(groups, buffers, offsets, stack_bytes)


def _simulate_steps(
    stages: Sequence[Stage], groups: Sequence[range]
) -> tuple[list[LineBuffer], list[int], list[int]]:
    """Simulate the step order. Return each stage's buffer, and its buffer and state live masks.

    This loops over every line of every candidate schedule, so it uses plain integers for speed.
    """
    buffers = [LineBuffer(stage.start, stage.start) for stage in stages]
    limits, bands = [stage.limit for stage in stages], [stage.kernel.band for stage in stages]
    producers, consumers = ([list[tuple[int, InputWindow]]() for _ in stages] for _ in range(2))
    for edge in list_edges(stages):
        producers[edge.consumer].append((edge.producer, edge.window))
        consumers[edge.producer].append((edge.consumer, edge.window))

    def is_ready(index: int) -> bool:
        line = buffers[index].end
        for producer, window in producers[index]:
            end, first_line = buffers[producer].end, line * window.stride + window.offset
            if end < first_line + window.line_count and end < limits[producer]:
                return False
        return line < limits[index]

    def is_buffer_live(index: int) -> bool:
        for consumer, window in consumers[index]:
            line, end = buffers[consumer].end, buffers[index].end
            if line < limits[consumer] and line * window.stride + window.offset < end:
                return True
        return False

    accessed_buffers = [[index, *dict(edges)] for index, edges in enumerate(producers)]
    buffers_by_stage, states_by_stage = [0] * len(stages), [0] * len(stages)
    live_buffers = live_states = 0
    for group in groups:
        index = group[-1]
        while index in group:
            if not is_ready(index):
                index -= 1
                continue
            buffer, bit = buffers[index], 1 << index
            min_line, last_consumer = buffer.end, index
            for consumer, window in consumers[index]:
                min_line = min(min_line, window.get_first_line(buffers[consumer].end))
                last_consumer = max(last_consumer, consumer)
            if min_line > buffer.first:
                buffer.first = min_line
                buffer.moved_lines += buffer.end - min_line
            buffer.end += bands[index]
            buffer.capacity_lines = max(buffer.capacity_lines, buffer.end - buffer.first)
            buffers_by_stage[index] |= live_buffers | bit
            states_by_stage[index] |= live_states | bit
            live_states = live_states | bit if buffer.end < limits[index] else live_states & ~bit
            for owner in accessed_buffers[index]:
                live_buffers = live_buffers & ~(1 << owner) | is_buffer_live(owner) << owner
            index = min(group[-1], last_consumer)
    return buffers, _transpose_bits(buffers_by_stage), _transpose_bits(states_by_stage)


def _transpose_bits(masks: Sequence[int]) -> list[int]:
    rows = [f"{mask:0{len(masks)}b}" for mask in reversed(masks)]
    return [int("".join(column), 2) for column in zip(*rows, strict=True)][::-1]


def _count_stack_bytes(group: Sequence[Stage]) -> int:
    has_loop = len(group) > 1 or len(group[0].steps) != 1
    loop_bytes = has_loop * (32 + _LINE_RANGE_BYTES * len(group))
    return 8 + loop_bytes + max(stage.kernel.stack_bytes for stage in group)


def _count_arena_bytes(offsets: Mapping[ArenaBlock, int]) -> int:
    return max((offset + block.size_bytes for block, offset in offsets.items()), default=4)


def allocate_first_fit(blocks: Sequence[ArenaBlock]) -> dict[ArenaBlock, int]:
    offsets: dict[ArenaBlock, int] = {}
    for block in blocks:
        offset = 0
        conflicts = [item for item in offsets.items() if item[0].live_mask & block.live_mask]
        for conflict, start in sorted(conflicts, key=lambda item: (item[1], item[0].size_bytes)):
            if start < offset + block.size_bytes:
                offset = max(offset, start + conflict.size_bytes)
        offsets[block] = offset
    return offsets
