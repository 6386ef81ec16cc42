"""Counts a call's basic blocks and STM32F4 cache misses with native hooks, and sums its cycles."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from attrs import frozen
from capstone import CsInsn
from capstone.arm import ARM_OP_MEM, ARM_REG_PC
from numba import carray, njit
from numpy.typing import NDArray
from unicorn import UC_HOOK_BLOCK, UC_HOOK_CODE
from unicorn.unicorn_py3.unicorn import Uc

from tcc.backends.firmware import hooks
from tcc.backends.firmware.hooks import uc_reg_read
from tcc.backends.firmware.image import FLASH_START, RAM_START, ElfImage
from tcc.backends.targets import timing
from tcc.backends.targets.families import CpuProfile
from tcc.runtime.errors import TccError


@frozen
class CallMeasurement:
    """Holds one call's output and its cold-cache cycles, with wait states and CPU scaling."""

    output: NDArray[np.int8]
    cycles: int
    cycles_by_function: Mapping[str, int]
    wait_cycles: int  # the part of `cycles` spent waiting for flash
    unaligned_cycles: int  # the part spent on unaligned accesses
    code_bytes_read: int  # from flash; far above the code size if a loop overflows the cache


@frozen
class _BasicBlock:
    function: str
    cycles: int
    ends_in_unconditional_branch: bool


class MemoryAccess(NamedTuple):
    """Describes `value_count` accesses of `width_bytes`, from base + (index << shift) + offset.

    Registers are Unicorn's register numbers, where 0 is none, and are read before the instruction.
    """

    value_count: int
    width_bytes: int
    base_register: int
    offset: int = 0
    index_register: int = 0
    shift: int = 0


LINE_BYTES, CODE_LINES, DATA_LINES = 16, 64, 8
MAX_CODE_BYTES = 1 << 23

# `counts` and `accesses` have a row per halfword of code. These are the columns of `counts`, whose
# row describes the basic block that starts at that halfword.
SIZE, EXECUTIONS, BRANCHES_IN, FALLS_THROUGH, MISSES, UNALIGNED_CYCLES = range(6)
_COUNTER_STATE = np.dtype(
    [
        ("register", np.int64),  # first, so that the state's address is also this field's
        ("block", np.int64),
        ("clock", np.int64),
        ("code_lines_read", np.int64),
        ("data_cache", np.int64, (DATA_LINES,)),  # most recently used first
        ("code_cache", np.int64, (CODE_LINES,)),
        ("last_used", np.int64, (MAX_CODE_BYTES // LINE_BYTES + 1,)),  # 0 if not in the cache
        ("counts", np.int64, (MAX_CODE_BYTES // 2, 6)),
        ("accesses", np.int32, (MAX_CODE_BYTES // 2, len(MemoryAccess._fields))),
    ]
)

_inlined: hooks.NumbaDecorator = njit(inline="always")


@_inlined
def _fetch_code_line(state: Any, line: int) -> None:
    """Mark `line` as used in the code cache. On a miss, evict the least recently used line."""
    if not state.last_used[line]:
        lru_way = 0
        for way in range(CODE_LINES):
            if state.last_used[state.code_cache[way]] < state.last_used[state.code_cache[lru_way]]:
                lru_way = way
        state.last_used[state.code_cache[lru_way]] = 0
        state.code_cache[lru_way] = line
        state.code_lines_read += 1
    state.clock += 1
    state.last_used[line] = state.clock


@_inlined
def _access_data_cache(state: Any, line: int) -> bool:
    """Move `line` to the front of the data cache, and return whether it was a miss."""
    displaced_line = line
    for way in range(DATA_LINES):
        state.data_cache[way], displaced_line = displaced_line, state.data_cache[way]
        if displaced_line == line:
            return False
    return True


@hooks.native_hook
def _count_block(_engine: Any, address: int, size: int, state_pointer: Any) -> None:
    state = carray(state_pointer, 1, _COUNTER_STATE)[0]
    offset = address - FLASH_START
    block_index, last_block, counters = offset // 2, state.block, state.counts
    counters[block_index, SIZE] = size
    counters[block_index, EXECUTIONS] += 1
    if last_block >= 0 and 2 * last_block + counters[last_block, SIZE] == offset:
        counters[last_block, FALLS_THROUGH] += 1
    elif last_block >= 0:
        counters[block_index, BRANCHES_IN] += 1
        # Straight-line code is prefetched, so only the target of a branch can stall.
        counters[block_index, MISSES] += not state.last_used[offset // LINE_BYTES]
    if block_index != last_block:
        for line in range(offset // LINE_BYTES, (offset + size - 1) // LINE_BYTES + 1):
            _fetch_code_line(state, line)
    state.block = block_index


@hooks.native_hook
def _count_memory_access(engine: Any, address: int, _size: int, pointer: Any) -> None:
    state = carray(pointer, 1, _COUNTER_STATE)[0]
    row, accesses = (address - FLASH_START) // 2, state.accesses
    count, width = accesses[row, 0], accesses[row, 1]
    if not count:
        return
    target = np.int64(accesses[row, 3])
    for register, shift in ((accesses[row, 2], 0), (accesses[row, 4], np.int64(accesses[row, 5]))):
        if register:
            uc_reg_read(engine, register, pointer)
            target = (target + (state.register << shift)) & 0xFFFF_FFFF
    if target & (width - 1):
        state.counts[state.block, UNALIGNED_CYCLES] += 2 if width == 4 and target & 1 else 1
    if FLASH_START <= target < RAM_START:
        for line in range(target // LINE_BYTES, (target + (count - 1) * width) // LINE_BYTES + 1):
            state.counts[state.block, MISSES] += _access_data_cache(state, line)


class CycleCounter:
    """Counts the cycles of calls on one engine, decoding basic blocks as they first execute."""

    def __init__(self, engine: Uc, image: ElfImage, cpu: CpuProfile) -> None:
        code_end = max(section.end for section in image.sections if section.is_executable)
        code_bytes, max_bytes = code_end - FLASH_START, MAX_CODE_BYTES
        if code_bytes > max_bytes:
            raise TccError(f"emulated code must be at most {max_bytes} bytes, got {code_bytes}")
        self.engine, self._image, self._cpu = engine, image, cpu
        self._memory = np.zeros(1, _COUNTER_STATE)  # untouched pages are never allocated
        self._state, self._code_bytes = self._memory[0], code_bytes
        pointer, addresses = self._memory.ctypes.data, range(FLASH_START, code_end)
        hooks.add_native_hook(engine, UC_HOOK_BLOCK, _count_block, pointer, addresses)
        hooks.add_native_hook(engine, UC_HOOK_CODE, _count_memory_access, pointer, addresses)
        self._blocks: dict[int, _BasicBlock] = {}

    def measure_call(self, call: Callable[[], NDArray[np.int8]], entry: str) -> CallMeasurement:
        """Return the cost of `call`, repeating it until every executed block has been decoded."""
        counters = self._state["counts"][: self._code_bytes // 2]
        while True:
            counters[:] = 0
            self._invalidate_caches()
            output = call()
            rows = np.flatnonzero(counters[:, EXECUTIONS]).tolist()
            new_blocks = {row: self._decode_block(row) for row in rows if row not in self._blocks}
            if not new_blocks:
                break
            self._blocks |= new_blocks

        scale, wait_states = self._cpu.scale_cycles, self._cpu.wait_states
        cycles = Counter({entry: timing.REFILL_CYCLES})  # for the final return
        for row in rows:
            block, block_counts = self._blocks[row], counters[row].tolist()
            _, executions, branches_in, falls_through, misses, unaligned_cycles = block_counts
            refills = branches_in + falls_through * block.ends_in_unconditional_branch
            pipeline_cycles = executions * block.cycles + refills * timing.REFILL_CYCLES
            cycles[block.function] += pipeline_cycles + misses * wait_states + unaligned_cycles
        return CallMeasurement(
            output,
            cycles=scale(cycles.total()),
            cycles_by_function={name: scale(total) for name, total in cycles.most_common()},
            wait_cycles=scale(int(counters[:, MISSES].sum()) * wait_states),
            unaligned_cycles=scale(int(counters[:, UNALIGNED_CYCLES].sum())),
            code_bytes_read=int(self._state["code_lines_read"]) * LINE_BYTES,
        )

    def _invalidate_caches(self) -> None:
        state = self._state
        state["block"], state["code_lines_read"] = -1, 0
        state["data_cache"][:] = 0
        state["code_cache"][:] = MAX_CODE_BYTES // LINE_BYTES  # a line that is never fetched
        state["last_used"][: self._code_bytes // LINE_BYTES + 1] = 0

    def _decode_block(self, row: int) -> _BasicBlock:
        code = self._image.flash[2 * row : 2 * row + self._state["counts"][row, SIZE]]
        address = FLASH_START + 2 * row
        instructions = list(timing.DISASSEMBLER.disasm(code, address))
        for instruction in instructions:
            if access := _decode_memory_access(instruction):
                self._state["accesses"][(instruction.address - FLASH_START) // 2] = access
        function = self._image.find_function(address)
        cycles = timing.count_block_cycles(instructions)
        return _BasicBlock(function, cycles, timing.is_unconditional_branch(instructions[-1]))


def _decode_memory_access(instruction: CsInsn) -> MemoryAccess | None:
    """Return a load's or store's `MemoryAccess`, or None for any other instruction."""
    get_register = partial(hooks.get_unicorn_register, instruction)
    mnemonic, operands = instruction.insn_name(), instruction.operands
    if mnemonic.startswith(("ldm", "stm")):
        count, base = len(operands) - 1, get_register(operands[0].reg)
        return MemoryAccess(count, 4, base, offset=-4 * count * mnemonic.endswith("db"))
    if not mnemonic.startswith(("ldr", "str", "tbb", "tbh")):
        return None  # including push and pop, because the stack is aligned and in RAM

    operand = next(operand for operand in operands if operand.type == ARM_OP_MEM)
    base, offset = operand.mem.base, 0 if instruction.post_index else operand.mem.disp
    if base == ARM_REG_PC:
        pc = instruction.address + 4
        base, offset = 0, offset + (pc if mnemonic.startswith("tb") else pc & ~3)
    count, width = 2 if mnemonic.endswith("d") else 1, {"b": 1, "h": 2}.get(mnemonic[-1], 4)
    index, shift = get_register(operand.mem.index), operand.shift.value
    return MemoryAccess(count, width, get_register(base), offset, index, shift)
