"""Native Unicorn hooks: how they are compiled and added, and the hook that checks alignment.

A model makes millions of memory accesses, and a Python hook costs microseconds, so these are
Numba C functions. None is a memory hook: for each call of one, Unicorn rebuilds the CPU state,
which is slow and corrupts IT blocks. Addresses are computed from the registers instead.
"""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from capstone import CsInsn
from capstone.arm import ARM_OP_MEM, ARM_REG_PC, ARM_REG_SP
from llvmlite.binding import add_symbol
from numba import carray, cfunc, types
from unicorn import UC_HOOK_CODE, arm_const
from unicorn.unicorn_py3.unicorn import Uc, uclib

from tcc.backends.firmware.image import FLASH_START, ElfImage
from tcc.backends.targets.timing import DISASSEMBLER
from tcc.runtime.errors import TccError

# Bound by name, not by address, so that Numba can cache the code that calls it.
add_symbol("uc_reg_read", ctypes.cast(uclib.uc_reg_read, ctypes.c_void_p).value)
uc_reg_read = types.ExternalFunction(
    "uc_reg_read", types.int32(types.voidptr, types.int32, types.voidptr)
)

NumbaDecorator = Callable[[Callable[..., Any]], Any]
native_hook: NumbaDecorator = cfunc("void(voidptr, int64, uint32, voidptr)", cache=True)


def get_unicorn_register(instruction: CsInsn, capstone_register: int) -> int:
    name = instruction.reg_name(capstone_register, "invalid").upper()
    return int(getattr(arm_const, f"UC_ARM_REG_{name}"))


def add_native_hook(engine: Uc, hook_type: int, hook: Any, pointer: int, addresses: range) -> None:
    handle, start, end = ctypes.byref(ctypes.c_size_t()), addresses[0], addresses[-1]
    uclib.uc_hook_add(engine._uch, handle, hook_type, hook.address, pointer, start, end)


# Instructions that require alignment. Their immediate offsets are multiples of it, so only the base
# register matters. Armv6-M requires it for every access, which Unicorn enforces itself.
_INTEGER_MNEMONICS = "ldrd", "strd", "ldm", "stm", "ldrex", "strex", "lda", "stl"
_ALIGNED_MNEMONICS = *_INTEGER_MNEMONICS, "vldr", "vstr", "vldm", "vstm"
_ALIGNMENT_SITE = np.dtype(
    [
        ("value", np.int64),  # first, so that the site's address is also this field's
        ("base_register", np.int64),
        ("mask", np.int64),
        ("unaligned_base", np.int64),  # 0 until there is a fault
    ]
)


@native_hook
def _check_base_alignment(engine: Any, _address: int, _size: int, pointer: Any) -> None:
    site = carray(pointer, 1, _ALIGNMENT_SITE)[0]
    uc_reg_read(engine, site.base_register, pointer)
    if site.value & site.mask:
        site.unaligned_base = site.value


class AlignmentChecker:
    """Detects the unaligned accesses that fault on hardware but not in Unicorn, on one engine.

    Only the instructions that can fault get a hook, so the kernels' inner loops run at full speed.
    """

    def __init__(self, engine: Uc, image: ElfImage) -> None:
        self._image, self._instructions = image, list(_find_aligned_accesses(image))
        self._sites = np.zeros(len(self._instructions), _ALIGNMENT_SITE)
        for index, instruction in enumerate(self._instructions):
            register = get_unicorn_register(instruction, _get_base_register(instruction))
            mnemonic = instruction.insn_name()
            mask = 3 if mnemonic.endswith("db") else {"b": 0, "h": 1}.get(mnemonic[-1], 3)
            self._sites[index] = 0, register, mask, 0
            pointer = self._sites[index:].ctypes.data
            addresses = range(instruction.address, instruction.address + 1)
            add_native_hook(engine, UC_HOOK_CODE, _check_base_alignment, pointer, addresses)

    def raise_on_fault(self) -> None:
        for index in np.flatnonzero(self._sites["unaligned_base"]):
            instruction = self._instructions[index]
            raise TccError(
                f"the emulated code faulted in {self._image.find_function(instruction.address)}: "
                f"`{instruction.mnemonic} {instruction.op_str}` has the unaligned base address "
                f"{self._sites['unaligned_base'][index]:#x}"
            )


def _find_aligned_accesses(image: ElfImage) -> Iterator[CsInsn]:
    for code_range in image.code_ranges:
        code = image.flash[code_range.start - FLASH_START : code_range.stop - FLASH_START]
        # `disasm_lite` omits the operands, which makes it far faster than `disasm`.
        for address, size, mnemonic, _ in DISASSEMBLER.disasm_lite(code, code_range.start):
            if mnemonic.startswith(_ALIGNED_MNEMONICS):
                offset = address - code_range.start
                (instruction,) = DISASSEMBLER.disasm(code[offset : offset + size], address)
                # The core keeps SP aligned, and aligns PC for a literal.
                if _get_base_register(instruction) not in (ARM_REG_SP, ARM_REG_PC):
                    yield instruction


def _get_base_register(instruction: CsInsn) -> int:
    operands = instruction.operands
    bases = (operand.mem.base for operand in operands if operand.type == ARM_OP_MEM)
    return int(next(bases, operands[0].reg))
