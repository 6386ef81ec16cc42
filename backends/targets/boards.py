"""The boards that get flashable firmware, and the chip data that their start-up code needs."""

from math import ceil
from typing import Literal

from attrs import frozen

from tcc.dsl.settings import Board, Cpu, Target, compute_min_wait_states
from tcc.runtime.errors import TccError

_VCO_MHZ = range(192, 433)  # the F401 also needs N in this range, so the PLL's input is 1 MHz
_UART_REGISTER_OFFSETS = {
    "F4": {"STATUS": 0x00, "RECEIVE": 0x04, "TRANSMIT": 0x04, "BRR": 0x08, "CR1": 0x0C},
    "F7": {"STATUS": 0x1C, "RECEIVE": 0x24, "TRANSMIT": 0x28, "BRR": 0x0C, "CR1": 0x0, "CR3": 0x8},
}


@frozen
class Uart:
    """The UART wired to the ST-LINK's virtual COM port."""

    name: str
    base_address: int
    bus: int  # APB1 or APB2
    enable_bit: int  # in that bus's clock-enable register
    tx_pin: tuple[str, int]  # GPIO port and pin number
    rx_pin: tuple[str, int]


@frozen
class Chip:
    name: str
    cpu: Cpu
    series: Literal["F4", "F7"]  # selects the register layouts and the cache set-up
    flash_bytes: int
    ram_bytes: int
    max_mhz: int
    max_bus_mhz: tuple[int, int]  # of APB1 and APB2
    max_vos: int  # PWR_CR's code for the highest core voltage
    uart: Uart
    dtcm_bytes: int = 0  # at the start of RAM

    @property
    def uart_registers(self) -> dict[str, int]:
        offsets = _UART_REGISTER_OFFSETS[self.series]
        return {name: self.uart.base_address + offset for name, offset in offsets.items()}


CHIPS: dict[Board, Chip] = {
    "nucleo-f401re": Chip(
        "STM32F401RE",
        "cortex-m4",
        series="F4",
        flash_bytes=512 << 10,
        ram_bytes=96 << 10,
        max_mhz=84,
        max_bus_mhz=(42, 84),
        max_vos=2,
        uart=Uart("USART2", 0x4000_4400, bus=1, enable_bit=17, tx_pin=("A", 2), rx_pin=("A", 3)),
    ),
    "stm32f746g-disco": Chip(
        "STM32F746NG",
        "cortex-m7",
        series="F7",
        flash_bytes=1 << 20,
        ram_bytes=320 << 10,
        max_mhz=216,
        max_bus_mhz=(54, 108),
        max_vos=3,
        uart=Uart("USART1", 0x4001_1000, bus=2, enable_bit=4, tx_pin=("A", 9), rx_pin=("B", 7)),
        dtcm_bytes=64 << 10,
    ),
}


@frozen
class ClockConfig:
    """Holds PLL settings. The VCO runs at `n` MHz; `p` divides it for the core, `q` for USB."""

    mhz: int
    n: int
    p: int
    q: int
    bus_dividers: tuple[int, ...]
    wait_states: int


def get_chip(target: Target) -> Chip | None:
    """Return the chip of `target.board` or None. Raise `TccError` if `target` does not fit it."""
    if target.board is None:
        return None
    chip = CHIPS[target.board]
    if target.cpu != chip.cpu or target.flash > chip.flash_bytes or target.ram > chip.ram_bytes:
        raise TccError(
            f"target {target.name} does not match its board {target.board}, which has a {chip.cpu} "
            f"with {chip.flash_bytes >> 10} KiB of flash and {chip.ram_bytes >> 10} KiB of RAM; "
            f"got a {target.cpu} with {target.flash >> 10} and {target.ram >> 10} KiB. "
            "Correct the target, or set `board = none`"
        )
    return chip


def compute_clock_config(chip: Chip, target: Target) -> ClockConfig:
    mhz = round(target.clock / 1e6)
    p = next((p for p in (2, 4, 6, 8) if mhz * p in _VCO_MHZ), None)
    if p is None or mhz > chip.max_mhz or mhz * 1e6 != target.clock:
        raise TccError(
            f"firmware for the {chip.name} runs at a whole number of MHz from 24 to "
            f"{chip.max_mhz}, but target {target.name} sets `clock` to {target.clock / 1e6:g} MHz"
        )
    min_wait_states = compute_min_wait_states(target)
    if target.wait_states < min_wait_states:
        raise TccError(
            f"`wait_states` must be at least {min_wait_states} for the {chip.name}'s flash at "
            f"{mhz} MHz, and target {target.name} sets {target.wait_states}: "
            "increase or remove `wait_states`, or lower `clock`"
        )
    dividers = [next(d for d in (1, 2, 4) if mhz <= limit * d) for limit in chip.max_bus_mhz]
    return ClockConfig(mhz, mhz * p, p, ceil(mhz * p / 48), tuple(dividers), target.wait_states)


def check_target(target: Target) -> None:
    """Raise `TccError` unless the board's firmware can run with all of `target`'s settings."""
    if chip := get_chip(target):
        compute_clock_config(chip, target)
