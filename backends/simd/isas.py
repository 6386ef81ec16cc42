"""The instruction sets that the kernels are compiled for."""

from typing import Literal

from attrs import frozen


@frozen
class Isa:
    """Describes an instruction that adds `step_size` products to each of `lane_count` sums."""

    name: str
    support_file: str
    lane_count: int
    step_size: int
    operand_type: Literal["int16", "int8", "uint8"]
    flags: tuple[str, ...] = ()
    # A faster instruction on bytes, for convolutions only, that saturates each pair of products.
    saturating_variant: "Isa | None" = None
    is_saturating: bool = False

    @property
    def has_wide_operands(self) -> bool:
        return self.operand_type == "int16"

    @property
    def weight_type(self) -> str:
        return "int16" if self.has_wide_operands else "int8"

    @property
    def operand_offset(self) -> int:
        """The value that is added to an int8 input to make it an operand."""
        return 128 if self.operand_type == "uint8" else 0


_AVX512_FLAGS = tuple(f"-mavx512{extension}" for extension in ("f", "bw", "dq", "vl", "vnni"))
_AVX2_BYTES = Isa("avx2_bytes", "x86_64.c", 8, 4, "uint8", ("-mavx2",), is_saturating=True)
_ISAS = (
    Isa("sse2", "x86_64.c", 4, 2, "int16"),
    Isa("avx2", "x86_64.c", 8, 2, "int16", ("-mavx2",), _AVX2_BYTES),
    Isa("avx512vnni", "x86_64.c", 16, 4, "uint8", _AVX512_FLAGS),
    Isa("neon", "aarch64.c", 4, 1, "int16"),
    Isa("dotprod", "aarch64.c", 4, 4, "int8", ("-march=armv8-a+dotprod",)),
    Isa("generic", "aarch64.c", 4, 1, "int16"),
)
ISAS_BY_NAME = {isa.name: isa for isa in _ISAS}
