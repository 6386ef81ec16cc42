"""Emulates a board in Unicorn: the firmware boots from its flash image and serves its UART.

Peripherals are plain registers, except for the UART and the ready bits that start-up code polls.
"""

import struct
from collections import defaultdict, deque
from collections.abc import Callable

from unicorn.arm_const import UC_ARM_REG_PC, UC_ARM_REG_SP
from unicorn.unicorn_py3.unicorn import Uc

from tcc.backends.firmware import emulator
from tcc.backends.firmware.image import FLASH_START, RAM_START, ElfImage
from tcc.backends.targets.boards import CHIPS
from tcc.dsl.settings import Target

RCC_CR, RCC_CFGR, PWR_CR, PWR_CSR = 0x4002_3800, 0x4002_3808, 0x4000_7000, 0x4000_7004
_PERIPHERALS = ((0x4000_0000, 0x3_0000), (0xE000_0000, 0x1_0000))
_RXNE, _TXE = 1 << 5, 1 << 7
_MAX_IDLE_POLLS = 3


class BoardEmulator:
    """Emulates a board as a `ByteStream`. `read` runs the firmware until it waits for input."""

    def __init__(self, image: ElfImage, target: Target) -> None:
        from tcc.backends.firmware.hooks import AlignmentChecker  # Numba is slow to import

        assert target.board is not None
        chip = CHIPS[target.board]
        self._image, self._transmit_address = image, chip.uart_registers["TRANSMIT"]
        self._incoming: deque[int] = deque()
        self._outgoing = bytearray()
        self._poll_count = 0  # of the UART's status, since the last byte transferred

        registers: dict[int, int] = defaultdict(int)
        self.registers = registers  # the last value written to each address
        self.read_handlers: dict[int, Callable[[], int]] = {
            RCC_CR: lambda: registers[RCC_CR] | (registers[RCC_CR] & 1 << 24) << 1,  # PLLRDY
            RCC_CFGR: lambda: registers[RCC_CFGR] | (registers[RCC_CFGR] & 3) << 2,  # SWS
            PWR_CSR: lambda: registers[PWR_CR] & 3 << 16,  # ODRDY, ODSWRDY
            chip.uart_registers["STATUS"]: self._read_uart_status,
            chip.uart_registers["RECEIVE"]: self._incoming.popleft,
        }

        engine = self._engine = emulator.create_engine(target)
        emulator.map_memory(engine, FLASH_START, image.flash, emulator.READ_EXECUTE)
        emulator.map_memory(engine, RAM_START, emulator.FILL_BYTE * chip.ram_bytes)
        for start, size in _PERIPHERALS:
            engine.mmio_map(start, size, self._read_register, start, self._write_register, start)
        self._alignment = AlignmentChecker(engine, image)
        self._stack_top, reset = struct.unpack_from("<2I", image.flash)
        engine.reg_write(UC_ARM_REG_SP, self._stack_top)
        engine.reg_write(UC_ARM_REG_PC, reset)

    def write(self, data: bytes) -> None:
        self._incoming.extend(data)

    def read(self, timeout_seconds: float = 0) -> bytes:
        self._poll_count = 0
        with emulator.report_failures(self._engine, self._image):
            self._engine.emu_start(self._engine.reg_read(UC_ARM_REG_PC) | 1, 0)
        self._alignment.raise_on_fault()
        data = bytes(self._outgoing)
        self._outgoing.clear()
        return data

    @property
    def stack_bytes(self) -> int:
        """The peak stack usage so far."""
        stack = self._engine.mem_read(RAM_START, self._stack_top - RAM_START)
        return len(stack.lstrip(emulator.FILL_BYTE))

    def _read_uart_status(self) -> int:
        if self._incoming:
            return _RXNE | _TXE
        self._poll_count += 1
        if self._poll_count >= _MAX_IDLE_POLLS:
            self._engine.emu_stop()
        return _TXE

    def _read_register(self, _engine: Uc, offset: int, _size: int, start: int) -> int:
        handler = self.read_handlers.get(start + offset)
        return handler() if handler else self.registers[start + offset]

    def _write_register(self, _engine: Uc, offset: int, _size: int, value: int, start: int) -> None:
        if start + offset == self._transmit_address:
            self._outgoing.append(value & 0xFF)
            self._poll_count = 0
        else:
            self.registers[start + offset] = value
