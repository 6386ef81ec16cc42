"""Reads the flash and RAM contents and the symbols of a linked ELF file."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from attrs import frozen
from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import Symbol, SymbolTableSection

from tcc.runtime.errors import TccError

FLASH_START = 0x0800_0000
RAM_START = 0x2000_0000


@frozen
class ElfSection:
    address: int
    contents: bytes
    is_writable: bool
    is_executable: bool
    is_in_flash: bool  # true for all but zero-filled RAM

    @property
    def end(self) -> int:
        return self.address + len(self.contents)


@frozen
class ElfImage:
    """Holds a linked program. `flash` is the binary image that is written at `FLASH_START`."""

    sections: tuple[ElfSection, ...]
    functions: Mapping[str, int]
    symbols: Mapping[str, int]
    flash: bytes
    code_ranges: tuple[range, ...]  # the addresses of instructions, without literal pools

    @property
    def flash_bytes(self) -> int:
        return sum(len(section.contents) for section in self.sections if section.is_in_flash)

    @property
    def static_ram_bytes(self) -> int:
        return sum(len(section.contents) for section in self.sections if section.is_writable)

    def find_function(self, address: int) -> str:
        candidates = [(start, name) for name, start in self.functions.items() if start <= address]
        return max(candidates)[1] if candidates else f"{address:#x}"


def read_image(path: Path) -> ElfImage:
    with path.open("rb") as file:
        try:
            return _parse_elf(ELFFile(file))
        except ELFError as error:
            raise TccError(f"{path} is not a usable ELF file: {error}") from None


def _parse_elf(elf: ELFFile) -> ElfImage:
    symbol_table = elf.get_section_by_name(".symtab")
    if elf["e_machine"] != "EM_ARM":
        raise ELFError(f"e_machine must be EM_ARM, got {elf['e_machine']}")
    if not isinstance(symbol_table, SymbolTableSection):
        raise ELFError("the .symtab symbol table is missing")
    symbols = list(symbol_table.iter_symbols())
    sections = tuple(
        ElfSection(
            section["sh_addr"],
            section.data(),
            is_writable=bool(section["sh_flags"] & SH_FLAGS.SHF_WRITE),
            is_executable=bool(section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR),
            is_in_flash=section["sh_type"] != "SHT_NOBITS",
        )
        for section in elf.iter_sections()
        if section["sh_flags"] & SH_FLAGS.SHF_ALLOC and section["sh_size"]
    )
    flash = b""
    for segment in elf.iter_segments("PT_LOAD"):
        if segment["p_filesz"] and FLASH_START <= segment["p_paddr"] < RAM_START:
            flash = flash.ljust(segment["p_paddr"] - FLASH_START, b"\xff") + segment.data()
    addresses = {s.name: s["st_value"] for s in symbols}
    functions = {s.name: s["st_value"] & ~1 for s in symbols if s["st_info"]["type"] == "STT_FUNC"}
    code_ranges = tuple(_find_code_ranges(symbols, sections))
    return ElfImage(sections, functions, addresses, flash, code_ranges)


def _find_code_ranges(symbols: Sequence[Symbol], sections: Sequence[ElfSection]) -> Iterator[range]:
    """Yield the code ranges, from Arm's mapping symbols, which start code ($t) and data ($d)."""
    markers = {s["st_value"] & ~1: "$d" for s in symbols if s.name.startswith("$d")}
    markers |= {s["st_value"] & ~1: "$t" for s in symbols if s.name.startswith("$t")}
    for section in sections:
        if section.is_executable:
            starts = sorted(start for start in markers if section.address <= start < section.end)
            for start, stop in pairwise([*starts, section.end]):
                if markers[start] == "$t":
                    yield range(start, stop)
