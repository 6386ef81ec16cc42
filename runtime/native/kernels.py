"""Selects the instruction set of a model's kernels."""

import ctypes
import os
import sys

from tcc.runtime.errors import TccError
from tcc.runtime.native.library import get_host_platform

# By architecture, from the baseline up. The C identifies an instruction set by its index here.
ISAS = {"x86_64": ("sse2", "avx2", "avx512vnni"), "aarch64": ("neon", "dotprod")}
ISA_VARIABLE = "TCC_ISA"
_AT_HWCAP = 16


def select_isa(instance: ctypes.CDLL, symbol: str) -> str:
    """Make `symbol` use the CPU's best instruction set up to `TCC_ISA`, and return its name."""
    isas = list_isas(get_host_platform())
    if (max_isa := os.environ.get(ISA_VARIABLE) or isas[-1]) not in isas:
        raise TccError(f"{ISA_VARIABLE} must be one of {', '.join(isas)}, got {max_isa!r}")
    index: int = instance[f"{symbol}_select_isa"](isas.index(max_isa), _read_hwcap())
    return isas[index]


def list_isas(platform: str) -> tuple[str, ...]:
    """Return the instruction sets of `platform`, such as "x86_64-linux", from the baseline up."""
    return ISAS.get(platform.partition("-")[0], ("generic",))


def _read_hwcap() -> ctypes.c_ulong:
    """Return the CPU's feature bits, which an AArch64 program can only get from the kernel."""
    return ctypes.c_ulong(ctypes.CDLL(None).getauxval(_AT_HWCAP) if sys.platform == "linux" else 0)
