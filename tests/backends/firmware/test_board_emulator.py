"""Checks the registers that start-up code writes against ST's documented layouts."""

import itertools

import numpy as np
import pytest
from attrs import evolve

from tcc.backends.firmware.board_emulator import PWR_CR, PWR_CSR, RCC_CFGR, RCC_CR, BoardEmulator
from tcc.backends.firmware.client import connect
from tcc.backends.firmware.image import read_image
from tcc.backends.targets.boards import compute_clock_config, get_chip
from tcc.cli import main
from tcc.runtime.board.client import Client
from tcc.runtime.errors import TccError
from tests.backends.firmware.builds import (
    INPUTS,
    build_tiny_firmware,
    make_tflite,
    require_programs,
    run_qemu,
)
from tests.backends.firmware.programs import F401, F746
from tests.backends.models import run_tflite_micro

PLLCFGR, AHB1ENR, APB1ENR, APB2ENR = 0x40023804, 0x40023830, 0x40023840, 0x40023844
FLASH_ACR, GPIOA, GPIOB = 0x40023C00, 0x40020000, 0x40020400
CCR, CCSIDR, DCISW, CYCCNT = 0xE000ED14, 0xE000ED80, 0xE000EF60, 0xE0001004
MPU_CTRL, MPU_RNR, MPU_RBAR, MPU_RASR = range(0xE000ED94, 0xE000EDA4, 4)
BRR = {F401: 0x40004408, F746: 0x4001100C}
DIVIDERS = {0: 1, 4: 2, 5: 4}


def boot_board(directory, target, read_handlers=()):
    image = read_image(directory / "firmware.elf")
    board = BoardEmulator(image, target)
    board.read_handlers.update(read_handlers)
    return board.registers, Client(board, image.flash)


def extract_bits(value, start_bit, bit_count):
    return value >> start_bit & (1 << bit_count) - 1


def decode_clocks_mhz(registers):
    """Return the core, APB1 and APB2 frequencies in MHz that `registers` configure."""
    pll, config = registers[PLLCFGR], registers[RCC_CFGR]
    core_mhz = (
        16 / extract_bits(pll, 0, 6) * extract_bits(pll, 6, 9) / (2 * extract_bits(pll, 16, 2) + 2)
    )
    assert 192 <= extract_bits(pll, 6, 9) <= 432  # the F401's range for N is the narrower one
    assert extract_bits(pll, 22, 1) == 0  # the PLL's source is the internal oscillator
    assert extract_bits(config, 0, 2) == 2  # the core's source is the PLL
    return core_mhz, *(
        core_mhz / DIVIDERS[extract_bits(config, start_bit, 3)] for start_bit in (10, 13)
    )


def get_alternate_function(registers, port, pin):
    assert extract_bits(registers[port], 2 * pin, 2) == 2
    return extract_bits(registers[port + 0x20 + pin // 8 * 4], pin % 8 * 4, 4)


def test_f401_startup_configures_clocks_and_uart(build_directories):
    registers, client = boot_board(build_directories[F401], F401)
    assert (client.clock_hz, decode_clocks_mhz(registers)) == (84e6, (84, 42, 84))
    assert registers[FLASH_ACR] == 0x702  # both caches, prefetch, two wait states
    assert extract_bits(registers[APB1ENR], 17, 1) == 1
    assert extract_bits(registers[AHB1ENR], 0, 1) == 1
    assert [get_alternate_function(registers, GPIOA, pin) for pin in (2, 3)] == [7, 7]
    assert 42e6 / registers[BRR[F401]] == pytest.approx(115200, rel=0.005)
    assert registers[0x4000440C] == 0x200C


def test_f746_startup_configures_mpu_before_caches(build_directories):
    image = read_image(build_directories[F746] / "firmware.elf")
    board, control_values = BoardEmulator(image, F746), []
    registers = board.registers
    board.read_handlers[CCR] = lambda: control_values.append(registers[MPU_CTRL]) or 0
    Client(board, image.flash)
    assert control_values == [0b101]  # PRIVDEFENA and ENABLE
    assert (registers[MPU_RNR], registers[MPU_RBAR]) == (0, 0)
    attributes = registers[MPU_RASR]
    assert (extract_bits(attributes, 0, 1), 2 << extract_bits(attributes, 1, 5)) == (1, 1 << 32)
    assert extract_bits(attributes, 28, 1) == 1  # XN
    assert extract_bits(attributes, 24, 3) == 0  # no access
    no_access_addresses = [
        index << 29 for index in range(8) if not extract_bits(attributes, 8 + index, 1)
    ]
    assert no_access_addresses == [0x6000_0000, 0x8000_0000, 0xA000_0000, 0xC000_0000]


def test_f746_startup_configures_clocks_and_uart(build_directories):
    read_handlers = {CCSIDR: lambda: 0xF003E019}  # 32 sets of 4 ways
    registers, client = boot_board(build_directories[F746], F746, read_handlers)
    assert (client.clock_hz, decode_clocks_mhz(registers)) == (216e6, (216, 54, 108))
    assert (registers[FLASH_ACR], extract_bits(registers[PWR_CR], 14, 4)) == (7, 0b1111)
    assert (extract_bits(registers[CCR], 16, 2), registers[DCISW]) == (3, 3 << 30 | 31 << 5)
    assert extract_bits(registers[APB2ENR], 4, 1) == 1
    assert extract_bits(registers[AHB1ENR], 0, 2) == 3
    assert get_alternate_function(registers, GPIOA, 9) == 7
    assert get_alternate_function(registers, GPIOB, 7) == 7
    assert 108e6 / registers[BRR[F746]] == pytest.approx(115200, rel=0.005)
    assert (registers[0x40011000], registers[0x40011008]) == (0xD, 1 << 12)


@pytest.mark.parametrize(
    ("target", "register"), [(F401, RCC_CR), (F401, FLASH_ACR), (F401, RCC_CFGR), (F746, PWR_CSR)]
)
def test_clock_timeout_falls_back_to_16_mhz(build_directories, target, register):
    registers, client = boot_board(build_directories[target], target, {register: lambda: 0})
    assert (client.clock_hz, registers[RCC_CFGR]) == (16e6, 0)
    assert 16e6 / registers[BRR[target]] == pytest.approx(115200, rel=0.005)
    assert np.array_equal(
        client.classify(INPUTS[0]).output, run_tflite_micro(make_tflite(), INPUTS[:1])[0]
    )


def test_cycle_count_handles_counter_wraparound(build_directories):
    counter = itertools.cycle([2**32 - 100, 12245])
    _, client = boot_board(build_directories[F401], F401, {CYCCNT: lambda: next(counter)})
    assert client.classify(INPUTS[0]).cycles == 12345


def test_startup_applies_lower_target_clock(tmp_path):
    target = evolve(F401, name="slow", clock=48e6, wait_states=1)
    build_tiny_firmware(tmp_path, target)
    registers, _ = boot_board(tmp_path, target)
    assert decode_clocks_mhz(registers) == (48, 24, 48)
    assert extract_bits(registers[FLASH_ACR], 0, 4) == 1


@pytest.mark.parametrize("target", [F401, F746])
def test_wait_states_change_firmware_and_cycles(tmp_path, target):
    cycles = []
    for wait_states in (target.wait_states, target.wait_states + 1):
        modified_target = evolve(target, wait_states=wait_states)
        cycles.append(build_tiny_firmware(tmp_path, modified_target).footprint.total.cycles)
        assert (
            extract_bits(boot_board(tmp_path, modified_target)[0][FLASH_ACR], 0, 4) == wait_states
        )
    assert cycles[0] < cycles[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("clock = 84 MHz, wait_states = 1", "`wait_states` must be at least 2"),
        ("clock = 100 MHz", "whole number of MHz from 24 to 84"),
    ],
)
def test_check_rejects_unsupported_clock_settings(tmp_path, capsys, settings, message):
    spec = tmp_path / "fast.tcspec"
    spec.write_text(
        'data { source = dataset("mawiflow-2016") }\nmodel m { dense(classes) }\n'
        "target fast { board = nucleo-f401re, cpu = cortex-m4, flash = 512 KiB, ram = 96 KiB, "
        f"{settings} }}\nbuild {{ target = fast }}\n"
    )
    assert main(["check", str(spec)]) != 0
    assert message in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("target", [F401, F746])
def test_clock_config_keeps_pll_in_range(target):
    chip = get_chip(target)
    for mhz in range(24, chip.max_mhz + 1):
        clocks = compute_clock_config(chip, evolve(target, clock=mhz * 1e6))
        assert 192 <= clocks.n == mhz * clocks.p <= 432
        assert clocks.n / clocks.q <= 48


@pytest.mark.parametrize("clock_hz", [8e6, 83.5e6, 100e6])
def test_clock_config_rejects_unreachable_frequency(clock_hz):
    with pytest.raises(TccError, match="whole number of MHz from 24 to 84"):
        compute_clock_config(get_chip(F401), evolve(F401, clock=clock_hz))


@pytest.mark.parametrize("overrides", [{"ram": 1 << 20}, {"cpu": "cortex-m7"}])
def test_get_chip_rejects_mismatched_target(overrides):
    with pytest.raises(TccError, match="96 KiB of RAM"):
        get_chip(evolve(F401, **overrides))


@pytest.mark.parametrize("name", ["firmware.elf", "firmware.bin"])
@require_programs("qemu-system-arm")
def test_f401_firmware_classifies_inputs_in_qemu(build_directories, name):
    with (
        run_qemu(build_directories[F401] / name) as port,
        connect(build_directories[F401], F401, port) as client,
    ):
        outputs = [client.classify(row).output for row in INPUTS]
    assert np.array_equal(outputs, run_tflite_micro(make_tflite(), INPUTS))
