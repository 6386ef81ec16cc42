"""The kernels, with a directory for each instruction set, and the table that selects among them.

A kernel module estimates the kernel's cost and packs the constants for its template.
"""

from collections.abc import Iterable
from typing import Protocol

from tcc.backends.c.kernels.arm_dsp import (
    conv_first_layer,
    conv_smlad,
    conv_smlal_packed,
    conv_winograd,
    depthwise,
)
from tcc.backends.c.kernels.kernel import Kernel
from tcc.backends.c.kernels.portable import kernels as portable
from tcc.backends.c.lower import KernelKind, LoweredOp
from tcc.backends.targets.families import CpuProfile, KernelSet


class KernelModule(Protocol):
    def generate_kernels(self, op: LoweredOp, cpu: CpuProfile) -> Iterable[Kernel]: ...


# A kind of op that a kernel set does not list uses the portable kernels.
KERNEL_SETS: dict[KernelSet, dict[KernelKind, list[KernelModule]]] = {
    "thumb1": {},
    "thumb2": {},
    "dsp": {
        "conv": [portable, conv_smlad, conv_smlal_packed, conv_first_layer, conv_winograd],
        "depthwise": [portable, depthwise],
    },
    "host": {},
}


def list_kernels(op: LoweredOp, cpu: CpuProfile) -> list[Kernel]:
    """Return every kernel that computes `op` exactly on `cpu`."""
    modules = KERNEL_SETS[cpu.kernel_set].get(op.kind, [portable])
    return [kernel for module in modules for kernel in module.generate_kernels(op, cpu)]
