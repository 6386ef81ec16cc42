"""CPU families: the toolchain flags, kernel set, cost model and emulator settings of each CPU.

Kernels are costed, and emulated code is timed, in Cortex-M4 cycles, which each family then scales.
"""

from typing import Literal

from attrs import frozen

from tcc.dsl.settings import Target

FLASH_LINE_BYTES = 16
_BASE_MODEL = "the Cortex-M4's documented instruction timings"

# Portable C costed for 16-bit Thumb or for Thumb-2; DSP assembly; or portable C on a host.
KernelSet = Literal["thumb1", "thumb2", "dsp", "host"]


@frozen(kw_only=True)
class CpuFamily:
    kernel_set: KernelSet  # for a target without the DSP extension
    emulator_model: str | None = None  # Unicorn's UC_CPU_ARM_ suffix; None if it runs no firmware
    no_dsp_suffix: str = ""  # appended to -mcpu, where the DSP extension is optional
    isa_flags: tuple[str, ...] = ("-mthumb",)
    allows_unaligned_access: bool = True
    cycle_factor: float = 1
    wait_state_divisor: float = 1
    cycle_factor_source: str | None = None  # None if the cycles are not scaled


_HOST_FAMILY = CpuFamily(kernel_set="host", isa_flags=())
_MICROCONTROLLER_FAMILIES = {
    "cortex-m0plus": CpuFamily(
        kernel_set="thumb1",
        emulator_model="CORTEX_M0",
        allows_unaligned_access=False,
        cycle_factor=1.15,
        cycle_factor_source="an allowance for the M0+'s loads and stores, which never overlap",
    ),
    "cortex-m3": CpuFamily(
        kernel_set="thumb2",
        emulator_model="CORTEX_M3",
        cycle_factor=1.2,
        cycle_factor_source="an allowance for the M3's slower multiplies",
    ),
    "cortex-m4": CpuFamily(kernel_set="thumb2", emulator_model="CORTEX_M4"),
    "cortex-m7": CpuFamily(
        kernel_set="thumb2",
        emulator_model="CORTEX_M7",
        cycle_factor=0.7,
        wait_state_divisor=7 / 2,  # the factor compares an F746 at 7 wait states with an F401 at 2
        cycle_factor_source="the ratio published for one int8 CNN "
        "(31.43 ms at 216 MHz on an STM32F746, 115.4 ms at 84 MHz on an STM32F401)",
    ),
    "cortex-m33": CpuFamily(
        kernel_set="thumb2",
        emulator_model="CORTEX_M33",
        no_dsp_suffix="+nodsp",
        cycle_factor_source="assuming that the M33's similar pipeline is no faster",
    ),
}


@frozen
class CpuProfile:
    family: CpuFamily
    kernel_set: KernelSet
    wait_states: float  # per flash line that misses the cache, before scaling
    compiler_flags: tuple[str, ...]

    @property
    def has_dsp(self) -> bool:
        return self.kernel_set == "dsp"

    @property
    def portable_slowdown(self) -> float:
        """The factor by which portable C, such as a pool, is slower than on a CPU with DSP."""
        return {"dsp": 1.0, "thumb1": 2.0}.get(self.kernel_set, 1.2)

    @property
    def basis(self) -> str:
        """The label for emulator cycle counts: "estimated" if scaled, otherwise "emulated"."""
        return "estimated" if self.family.cycle_factor_source else "emulated"

    @property
    def method(self) -> str:
        """A description of the cost model, for reports."""
        factor, source = self.family.cycle_factor, self.family.cycle_factor_source
        count = f"{self.wait_states:.3g}"
        if source is None:
            return f"{_BASE_MODEL}, with {count} wait states behind an STM32F4's flash caches"
        return f"an estimate: {factor:g} x {_BASE_MODEL} and {count} flash wait states, {source}"

    def count_wait_cycles(self, size_bytes: float) -> float:
        """Return the cycles spent waiting for `size_bytes` of uncached constants in flash."""
        return size_bytes * self.wait_states / FLASH_LINE_BYTES

    def scale_cycles(self, m4_cycles: float) -> int:
        """Convert Cortex-M4 cycles, wait states included, to this CPU's cycles."""
        return round(m4_cycles * self.family.cycle_factor)


def get_cpu_profile(target: Target) -> CpuProfile:
    family = _MICROCONTROLLER_FAMILIES[target.cpu] if target.is_microcontroller else _HOST_FAMILY
    suffix = "" if target.dsp else family.no_dsp_suffix
    return CpuProfile(
        family,
        kernel_set="dsp" if target.dsp else family.kernel_set,
        wait_states=target.wait_states / family.wait_state_divisor * target.is_microcontroller,
        compiler_flags=(f"-mcpu={target.cpu}{suffix}", *family.isa_flags),
    )
