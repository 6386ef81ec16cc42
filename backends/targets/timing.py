"""The Cortex-M4's instruction timings, from section 3.3 of its Technical Reference Manual.

Where the manual gives a range, the midpoint is used. An instruction that IT skips is counted as
executed. Flash wait states and unaligned accesses depend on addresses, so emulator hooks count
them.
"""

from collections.abc import Sequence

from capstone import CS_ARCH_ARM, CS_MODE_MCLASS, CS_MODE_THUMB, Cs, CsInsn
from capstone.arm import ARM_OP_MEM, ARM_OP_REG, ARM_REG_PC

REFILL_CYCLES = 2  # after every taken branch
_CYCLES = {"sdiv": 7, "udiv": 7, "tbb": 4, "tbh": 4, "ldrd": 3, "strd": 3}

DISASSEMBLER = Cs(CS_ARCH_ARM, CS_MODE_THUMB | CS_MODE_MCLASS)
DISASSEMBLER.detail = True


def count_block_cycles(instructions: Sequence[CsInsn]) -> int:
    """Return the cycles of a basic block, excluding the pipeline refill that may follow it."""
    return sum(map(_count_instruction_cycles, instructions, [None, *instructions]))


def is_unconditional_branch(instruction: CsInsn) -> bool:
    return instruction.mnemonic.partition(".")[0] in ("b", "bl", "bx", "blx")


def _count_instruction_cycles(instruction: CsInsn, predecessor: CsInsn | None) -> int:
    mnemonic = instruction.insn_name()
    if mnemonic in _CYCLES:
        return _CYCLES[mnemonic]
    if mnemonic == "it":  # folded into a preceding 16-bit instruction
        return 0 if predecessor is not None and predecessor.size == 2 else 1
    registers = [operand.reg for operand in instruction.operands if operand.type == ARM_OP_REG]
    if mnemonic in ("push", "pop") or mnemonic.startswith(("ldm", "stm")):
        transferred_registers = registers if mnemonic in ("push", "pop") else registers[1:]
        return 1 + len(transferred_registers) + (ARM_REG_PC in transferred_registers)
    if not mnemonic.startswith(("ldr", "str")):
        return 1

    address = next(operand.mem for operand in instruction.operands if operand.type == ARM_OP_MEM)
    is_pipelined = _get_loaded_register(predecessor) not in (None, address.base, address.index)
    if mnemonic.startswith("str"):
        return 2 if address.index and not is_pipelined else 1  # the write buffer hides the rest
    if registers[0] == ARM_REG_PC:
        return 3
    return 1 if is_pipelined else 2


def _get_loaded_register(instruction: CsInsn | None) -> int | None:
    """Return the destination register of a load that the next access can overlap, or None."""
    if instruction is None or instruction.writeback:
        return None
    opcode = instruction.insn_name()
    return instruction.operands[0].reg if opcode.startswith("ldr") and opcode != "ldrd" else None
