import json
import subprocess
import sys

import numpy as np
import pytest
from attrs import evolve

from tcc.backends.firmware import emulator as emulator_module
from tcc.backends.firmware.image import read_image
from tcc.backends.firmware.toolchain import Compiler
from tcc.runtime.errors import TccError
from tests.backends.c.parity import link_model
from tests.backends.firmware.builds import GCC
from tests.backends.firmware.programs import (
    F401,
    F746,
    load_stress_program,
    make_program,
    make_random_inputs,
)

ROW = np.zeros(8, np.int8)


def run_reference_counter(shared, elf_path, sources, row):
    """Measure one call with the independent cycle counter, and return its report."""
    input_path = elf_path.with_suffix(".input")
    input_path.write_bytes(row.tobytes())
    sizes = f"--input-size={sources.input_bytes}", f"--output-size={sources.output_bytes}"
    arguments = elf_path, sources.entry, input_path, *sizes
    command = [sys.executable, shared / "tools/m4meter.py", *arguments]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def measure_assembly_cycles(assembly, target=evolve(F401, wait_states=0)):  # noqa: B008
    def measure_total_cycles(code):
        body = f'__asm__ volatile("{code}" ::: "r2", "r3", "r12", "cc", "memory");'
        return link_model(make_program(body), Compiler(target)).measure_call(ROW).cycles

    return measure_total_cycles(assembly) - measure_total_cycles("")


@pytest.mark.parametrize(
    ("toolchain", "level"), [("zig", "2"), ("zig", "0"), pytest.param("gcc", "s", marks=GCC.marks)]
)
def test_emulator_matches_reference_cycle_counter(shared, tmp_path, toolchain, level):
    elf, row = tmp_path / "model.elf", make_random_inputs(1, 64)[0]
    emulator = link_model(load_stress_program(), Compiler(F401, toolchain, level), elf)
    actual = emulator.measure_call(row)
    expected = run_reference_counter(shared, elf, load_stress_program(), row)
    assert actual.cycles == pytest.approx(expected["cycles_with_wait_states"]["max"], rel=0.01)
    assert actual.cycles - actual.wait_cycles == pytest.approx(expected["cycles"]["max"], rel=0.01)
    assert actual.code_bytes_read == pytest.approx(
        expected["flash_code_miss_bytes"]["max"], rel=0.02
    )
    assert emulator.flash_bytes == expected["flash_bytes"]
    assert emulator.ram_bytes == expected["static_ram_bytes"] + expected["stack_bytes"]


@pytest.mark.parametrize(
    ("assembly", "cycles"),
    [
        ("smlad r2, r2, r3, r2; smlal r2, r3, r0, r1", 2),
        ("ldr r2, [r0]", 2),
        ("ldr r2, [r0]; ldr r3, [r0, #4]; ldr r12, [r0]", 4),
        ("mov r2, r0; ldr r3, [r2], #4; ldr r3, [r2]", 5),
        ("ldr r2, [r0, #2]", 3),
        ("ldr r2, [r0, #1]", 4),
        ("ldm r0, {r2, r3}", 3),
        ("str r2, [r1]", 1),
        ("movs r2, #0; str r3, [r1, r2]", 3),
        ("cmp r0, r0; it eq; addeq r2, r3", 2),
        ("cmp r0, r0; it eq; ldreq r2, [r0, #1]", 5),
        ("cmp r0, r0; it ne; ldrne r2, [r0, #1]", 3),
        ("movs r2, #1; ldr r3, [r0, r2, lsl #1]", 4),
        ("mov r2, r0; ldrh r3, [r2], #1; ldrh r3, [r2, #-1]; ldrh r3, [r2]", 7),
        ("movs r2, #3; 1: subs r2, #1; bne 1b", 11),
        ("movs r2, #1; udiv r2, r2, r2", 8),
    ],
)
def test_instructions_take_documented_cycles(assembly, cycles):
    assert measure_assembly_cycles(assembly) == cycles


@pytest.mark.parametrize(("lines", "misses"), [(8, 8), (9, 90)])
def test_data_cache_holds_eight_lines(lines, misses):
    table = 'static const volatile uint8_t t[256] __attribute__((aligned(16), section(".rodata")))'

    def measure_wait_cycles(iteration_count):
        body = (
            f"for (volatile int i = 0; i < {iteration_count}; i++) *output = t[i % {lines} * 16];"
        )
        emulator = link_model(make_program(body, table + " = {1};"), Compiler(F401))
        return emulator.measure_call(ROW).wait_cycles

    assert measure_wait_cycles(10 * lines) - measure_wait_cycles(1) == pytest.approx(
        2 * (misses - 1), abs=2
    )


def test_measurement_preserves_outputs():
    """Unicorn's memory hooks corrupt IT blocks, so the cycle counter must not use them."""
    emulator, inputs = link_model(load_stress_program(), Compiler(F401)), make_random_inputs(20, 64)
    measured_outputs = [emulator.measure_call(row).output for row in inputs]
    assert np.array_equal(measured_outputs, emulator.run_batch(inputs))


def test_measurement_resets_caches():
    emulator, row = link_model(load_stress_program(), Compiler(F401)), make_random_inputs(1, 64)[0]
    assert emulator.measure_call(row).cycles == emulator.measure_call(row).cycles


def test_function_cycles_sum_to_total():
    emulator = link_model(load_stress_program(), Compiler(F401))
    measurement = emulator.measure_call(make_random_inputs(1, 64)[0])
    expected_functions = {"run_conditionals", "run_wide_arithmetic", "memset", "stress_run"}
    assert expected_functions <= measurement.cycles_by_function.keys()
    assert sum(measurement.cycles_by_function.values()) == measurement.cycles


def test_m7_scales_m4_cycles():
    assert measure_assembly_cycles("nop;" * 100, F746) == pytest.approx(70, abs=1)


def test_emulator_measures_stack_usage():
    emulator = link_model(
        make_program("volatile char buffer[1000]; buffer[*input] = 1;"), Compiler(F401)
    )
    emulator.run_batch(ROW[None])
    assert 1000 <= emulator.stack_bytes <= 1024


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("f_arena[*input + 16] = 1;", "wrote outside its working memory"),
        ("f_arena[*input - 1] = 1;", "wrote outside its working memory"),
        ("output[8] = 1;", "wrote outside its output"),
        ("*output = input[8];", "faulted .* in f"),
        ("*(int8_t *)input = 1;", "faulted .* in f"),
    ],
)
def test_emulator_detects_out_of_bounds_access(body, message):
    sources = make_program(body + "count++;", "volatile int8_t f_arena[16], count;")
    with pytest.raises(TccError, match=message):
        link_model(sources, Compiler(F401)).run_batch(ROW[None])


@pytest.mark.parametrize("toolchain", ["zig", GCC])
@pytest.mark.parametrize(
    ("instruction", "unaligned_offset"),
    [
        ("ldrd r2, r3, [r4]", 2),
        ("strd r2, r3, [r4, #-8]!", 1),
        ("ldm r4!, {r2, r3}", 2),
        ("ldmdb r4, {r2, r3}", 2),
        ("stm r4, {r2, r12}", 3),
        ("cmp r0, r0; it eq; ldrdeq r2, r3, [r4], #8", 2),
        ("b 1f; .p2align 2; .word 0xF000F000; .short 0xF000; 1: stm r4!, {r2, r3}", 2),
        ("ldrex r2, [r4]", 2),
        ("strexh r2, r3, [r4]", 1),
        (".fpu fpv4-sp-d16; vldr s0, [r4]", 2),
        (".fpu fpv4-sp-d16; vstmia r4, {s0, s1}", 2),
    ],
)
def test_emulator_detects_alignment_fault(toolchain, instruction, unaligned_offset):
    code = f"ldrb r4, [r0]; add r4, r1; adds r4, #8; {instruction}".replace("; ", "\\n")
    body = f'__asm__ volatile("{code}" ::: "r2", "r3", "r4", "cc", "memory");'
    emulator = link_model(make_program(body, output_bytes=32), Compiler(F401, toolchain))
    emulator.run_batch(ROW[None] + 4)
    with pytest.raises(TccError, match=r"faulted.* in f"):
        emulator.run_batch(ROW[None] + unaligned_offset)


@pytest.mark.parametrize(
    "assembly", ["ldr r2, [r3]; strh r2, [r3]", "cmp r0, r0; it ne; ldrdne r2, r3, [r3]"]
)
def test_emulator_allows_legal_unaligned_access(assembly):
    body = f'__asm__ volatile("adds r3, r1, #1; {assembly}" ::: "r2", "r3", "cc", "memory");'
    emulator = link_model(make_program(body + "*output = 7;"), Compiler(F401))
    assert emulator.run_batch(ROW[None])[0, 0] == 7


def test_emulator_times_out_on_infinite_loop(monkeypatch):
    monkeypatch.setattr(emulator_module, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(TccError, match=r"timed out after 0.2 s in f"):
        link_model(make_program("for (;;) {}"), Compiler(F401)).run_batch(ROW[None])


def test_read_image_rejects_non_elf_file(tmp_path):
    (tmp_path / "model.elf").write_text("hello")
    with pytest.raises(TccError, match="not a usable ELF file"):
        read_image(tmp_path / "model.elf")
