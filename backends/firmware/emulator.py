"""Runs a model's Arm code in Unicorn, to get its outputs or to measure it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from threading import Timer
from typing import TYPE_CHECKING

import numpy as np
from attrs import define, field
from numpy.typing import NDArray
from unicorn import UC_ARCH_ARM, UC_MODE_THUMB, UC_PROT_EXEC, UC_PROT_READ, UC_PROT_WRITE, arm_const
from unicorn.arm_const import UC_ARM_REG_LR, UC_ARM_REG_R0, UC_ARM_REG_R1, UC_ARM_REG_SP
from unicorn.unicorn_py3.unicorn import Uc, UcError

from tcc.backends.firmware.image import FLASH_START, RAM_START, ElfImage
from tcc.backends.targets.families import get_cpu_profile
from tcc.dsl.settings import Target
from tcc.runtime.errors import TccError

if TYPE_CHECKING:
    from tcc.backends.firmware.cycle_counter import CallMeasurement, CycleCounter
    from tcc.backends.firmware.hooks import AlignmentChecker


PAGE_BYTES = 4096
FILL_BYTE = b"\xa5"  # marks guard bytes and unused stack
TIMEOUT_SECONDS = 300
READ_EXECUTE, _READ_WRITE = UC_PROT_READ | UC_PROT_EXEC, UC_PROT_READ | UC_PROT_WRITE
_INPUT, _OUTPUT, _STACK, _CALLER = 0x6000_0000, 0x7000_0000, 0x8000_0000, 0x0400_0000
_STACK_BYTES = 1 << 16


def create_engine(target: Target) -> Uc:
    """Create an engine for the target's CPU model, so that an unsupported instruction faults."""
    engine, model = Uc(UC_ARCH_ARM, UC_MODE_THUMB), get_cpu_profile(target).family.emulator_model
    engine.ctl_set_cpu_model(getattr(arm_const, f"UC_CPU_ARM_{model}"))
    return engine


def map_memory(engine: Uc, address: int, contents: bytes, permissions: int = _READ_WRITE) -> None:
    size = _round_up_to_pages(len(contents))
    engine.mem_map(address, size, permissions)
    engine.mem_write(address, contents.ljust(size, FILL_BYTE))


def _round_up_to_pages(size_bytes: int) -> int:
    return -(-size_bytes // PAGE_BYTES) * PAGE_BYTES


@contextmanager
def report_failures(engine: Uc, image: ElfImage) -> Iterator[None]:
    """Convert a fault or a timeout into a `TccError` that names the running function."""

    def create_error(event: str) -> TccError:
        function = image.find_function(engine.reg_read(arm_const.UC_ARM_REG_PC))
        return TccError(f"the emulated code {event} in {function}")

    watchdog = Timer(TIMEOUT_SECONDS, engine.emu_stop)  # Unicorn's timeout busy-waits
    watchdog.start()
    try:
        yield
        if watchdog.finished.is_set():
            raise create_error(f"timed out after {TIMEOUT_SECONDS} s")
    except UcError as error:
        raise create_error(f"faulted ({error})") from None
    finally:
        watchdog.cancel()


@define(slots=False, eq=False)
class Emulator:
    """Calls `void entry(const int8_t *input, int8_t *output)`. RAM persists between calls.

    Every unallocated byte of RAM is a guard, checked after each `run_batch` or `measure_call`. Both
    pointers are `misalignment` bytes past a multiple of 4. If `result_symbol` names a uint32_t,
    `run_batch` appends its 4 bytes to each output.
    """

    image: ElfImage
    entry: str
    input_bytes: int
    output_bytes: int
    target: Target
    misalignment: int = 0
    result_symbol: str | None = None
    stack_bytes: int = field(default=0, init=False)  # the peak over all calls

    def __attrs_post_init__(self) -> None:
        if self.entry not in self.image.functions:
            raise TccError(f"the Arm code has no function named {self.entry}")

    @property
    def flash_bytes(self) -> int:
        return self.image.flash_bytes

    @property
    def ram_bytes(self) -> int:
        """Static memory, plus the peak stack usage of the calls so far."""
        return self.image.static_ram_bytes + self.stack_bytes

    def run_batch(self, inputs: NDArray[np.int8]) -> NDArray[np.int8]:
        """Return the outputs for a batch of inputs, without counting cycles."""
        outputs = np.empty((len(inputs), self.output_bytes + 4 * bool(self.result_symbol)), np.int8)
        engine, alignment = self._checked_engine
        for output, row in zip(outputs, inputs, strict=True):
            output[: self.output_bytes] = self._call_entry(engine, row)
            if self.result_symbol:
                result = engine.mem_read(self.image.symbols[self.result_symbol], 4)
                output[self.output_bytes :] = np.frombuffer(result, np.int8)
        alignment.raise_on_fault()
        self._check_memory(engine)
        return outputs

    def measure_call(self, row: NDArray[np.int8]) -> "CallMeasurement":
        counter, engine = self._cycle_counter, self._cycle_counter.engine
        measurement = counter.measure_call(lambda: self._call_entry(engine, row), self.entry)
        self._check_memory(engine)
        return measurement

    @cached_property
    def _checked_engine(self) -> tuple[Uc, "AlignmentChecker"]:
        from tcc.backends.firmware.hooks import AlignmentChecker  # Numba is slow to import

        engine = self._load_engine()
        return engine, AlignmentChecker(engine, self.image)

    @cached_property
    def _cycle_counter(self) -> "CycleCounter":
        from tcc.backends.firmware.cycle_counter import CycleCounter  # imports Numba

        return CycleCounter(self._load_engine(), self.image, get_cpu_profile(self.target))

    @cached_property
    def _guards(self) -> dict[str, tuple[int, NDArray[np.bool_]]]:
        """For each writable region, its start address and a mask of its guard bytes."""
        ram = [section for section in self.image.sections if section.is_writable]
        ram_bytes = max((section.end for section in ram), default=RAM_START) - RAM_START
        ram_start, ram_mask = RAM_START - PAGE_BYTES, np.ones(ram_bytes + 2 * PAGE_BYTES, bool)
        for section in ram:
            ram_mask[section.address - ram_start : section.end - ram_start] = False
        output_mask = np.ones(self.output_bytes + PAGE_BYTES, bool)
        output_mask[self.misalignment : self.misalignment + self.output_bytes] = False
        return {"its working memory": (ram_start, ram_mask), "its output": (_OUTPUT, output_mask)}

    def _load_engine(self) -> Uc:
        engine, input_bytes = create_engine(self.target), self.misalignment + self.input_bytes
        map_memory(engine, FLASH_START, self.image.flash, READ_EXECUTE)
        map_memory(engine, _CALLER, FILL_BYTE, READ_EXECUTE)
        map_memory(engine, _INPUT, FILL_BYTE * input_bytes, UC_PROT_READ)
        map_memory(engine, _STACK, FILL_BYTE * _STACK_BYTES)
        for start, is_guard in self._guards.values():
            map_memory(engine, start, FILL_BYTE * len(is_guard))
        for section in self.image.sections:
            if section.is_writable:
                engine.mem_write(section.address, section.contents)
        return engine

    def _call_entry(self, engine: Uc, row: NDArray[np.int8]) -> NDArray[np.int8]:
        if row.dtype != np.int8 or row.size != self.input_bytes:
            raise ValueError(f"`row` must be int8[{self.input_bytes}], got {row.dtype}[{row.size}]")
        # The input ends at a page boundary, so that reading past its last word faults.
        size, output_address = self.misalignment + row.size, _OUTPUT + self.misalignment
        address = ((_INPUT + _round_up_to_pages(size) - size) & ~3) + self.misalignment
        engine.mem_write(address, row.tobytes())
        engine.mem_write(output_address, FILL_BYTE * self.output_bytes)
        engine.reg_write(UC_ARM_REG_R0, address)
        engine.reg_write(UC_ARM_REG_R1, output_address)
        engine.reg_write(UC_ARM_REG_SP, _STACK + _STACK_BYTES)
        engine.reg_write(UC_ARM_REG_LR, _CALLER | 1)
        with report_failures(engine, self.image):
            engine.emu_start(self.image.functions[self.entry] | 1, _CALLER)
        return np.frombuffer(engine.mem_read(output_address, self.output_bytes), np.int8)

    def _check_memory(self, engine: Uc) -> None:
        used_bytes = len(engine.mem_read(_STACK, _STACK_BYTES).lstrip(FILL_BYTE))
        self.stack_bytes = max(self.stack_bytes, -(-used_bytes // 4) * 4)
        for name, (start, is_guard) in self._guards.items():
            memory = np.frombuffer(engine.mem_read(start, len(is_guard)), np.uint8)
            offsets = np.flatnonzero(is_guard & (memory != FILL_BYTE[0]))
            if len(offsets):
                raise TccError(f"{self.entry} wrote outside {name}, at {start + offsets[0]:#x}")
