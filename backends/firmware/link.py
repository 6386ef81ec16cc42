"""Links compiled C in two ways: standalone for the emulator, and with board code for flashing."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from attrs import evolve, frozen

from tcc.backends.c.emit import CSources
from tcc.backends.firmware import project
from tcc.backends.firmware.emulator import Emulator
from tcc.backends.firmware.image import FLASH_START, RAM_START, ElfImage, read_image
from tcc.backends.firmware.project import LINKER_SCRIPT, SUPPORT_FILE, render_template
from tcc.backends.firmware.toolchain import Compiler
from tcc.backends.targets.boards import Chip
from tcc.backends.templating import write_files
from tcc.compiler.analysis.cost import Usage
from tcc.dsl.settings import Target
from tcc.runtime.errors import TccError

_SPARE_STACK_BYTES = 1024  # if RAM allows, for users who rebuild with other options
_UNLIMITED_BYTES = 1 << 28
_render_script = partial(render_template, flash_start=FLASH_START, ram_start=RAM_START)


@frozen
class LinkedFirmware:
    """Holds a flashable image. `usage` includes `stack_bytes`, but not the spare stack."""

    image: ElfImage
    script: str
    usage: Usage
    stack_bytes: int
    arena_bytes_outside_dtcm: int  # 0 on a chip without DTCM


@frozen
class ObjectFiles:
    """Links compiled object files. `paths` maps each source file's name to its object file."""

    compiler: Compiler
    directory: Path
    paths: Mapping[str, Path]

    def link_standalone_image(
        self, entry: str, elf_path: Path | None = None, kept_symbols: Sequence[str] = ()
    ) -> ElfImage:
        """Link only what `entry` and `kept_symbols` use, with guard bytes around the arena."""
        return self._link_image(_render_script("model.ld", entry=entry), elf_path, kept_symbols)

    def load_model(self, sources: CSources, elf_path: Path | None = None) -> Emulator:
        image, target = self.link_standalone_image(sources.entry, elf_path), self.compiler.target
        return Emulator(image, sources.entry, sources.input_bytes, sources.output_bytes, target)

    def measure_addon_memory(self, addon: project.Addon, model: Emulator) -> Usage:
        names = filter(project.is_library_file, sorted(self.paths.keys() & addon.files))
        symbols = [symbol for name in names for symbol in read_image(self.paths[name]).functions]
        image = self.link_standalone_image(model.entry, kept_symbols=symbols)
        ram_bytes = image.static_ram_bytes - model.image.static_ram_bytes
        return Usage(flash_bytes=image.flash_bytes - model.flash_bytes, ram_bytes=ram_bytes)

    def link_firmware(self, chip: Chip, stack_bytes: int, elf_path: Path) -> LinkedFirmware:
        """Write the flashable image to `elf_path`, and its flash contents beside it as .bin."""
        target = self.compiler.target
        stack_bytes += -stack_bytes % 8
        # A trial link without limits gives the sizes for a clearer error than the linker's.
        unlimited_chip = evolve(chip, flash_bytes=_UNLIMITED_BYTES, ram_bytes=_UNLIMITED_BYTES)
        script = _render_script(LINKER_SCRIPT, chip=unlimited_chip, stack_bytes=stack_bytes)
        trial = self._link_image(script)
        usage = Usage(flash_bytes=len(trial.flash), ram_bytes=trial.symbols["data_end"] - RAM_START)
        subject = "the firmware, with its board code and buffers,"
        check_memory_fits(subject, target, usage.flash_bytes, usage.ram_bytes)

        spare_bytes = min(_SPARE_STACK_BYTES, target.ram - usage.ram_bytes) // 32 * 32
        script = _render_script(LINKER_SCRIPT, chip=chip, stack_bytes=stack_bytes + spare_bytes)
        image = self._link_image(script, elf_path)
        elf_path.with_suffix(".bin").write_bytes(image.flash)
        excess_bytes = max(image.symbols["arena_end"] - RAM_START - chip.dtcm_bytes, 0)
        return LinkedFirmware(image, script, usage, stack_bytes, chip.dtcm_bytes and excess_bytes)

    def _link_image(
        self, script: str, elf_path: Path | None = None, kept_symbols: Sequence[str] = ()
    ) -> ElfImage:
        write_files(self.directory, {"script.ld": script})
        script_path = self.directory / "script.ld"
        elf_path = elf_path or self.directory / "linked.elf"
        self.compiler.link_objects(self.paths.values(), script_path, elf_path, kept_symbols)
        return read_image(elf_path)


@contextmanager
def compile_sources(files: Mapping[str, str], compiler: Compiler) -> Iterator[ObjectFiles]:
    """Compile the C sources in `files`, and the support routines, in a temporary directory."""
    files = {**files, SUPPORT_FILE: render_template(SUPPORT_FILE)}
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_files(directory, files)
        paths = {name: directory / f"{name[:-2]}.o" for name in files if name.endswith(".c")}

        def compile_file(name: str) -> None:
            is_speed_critical = project.is_library_file(name) or name == SUPPORT_FILE
            file_compiler = compiler if is_speed_critical else evolve(compiler, level="s")
            file_compiler.compile_file(directory, name, paths[name])

        with ThreadPoolExecutor() as pool:
            list(pool.map(compile_file, paths))
        yield ObjectFiles(compiler, directory, paths)


def check_memory_fits(subject: str, target: Target, flash_bytes: int, ram_bytes: int) -> None:
    limits = ("flash", flash_bytes, target.flash), ("RAM", ram_bytes, target.ram)
    for memory, required_bytes, available_bytes in limits:
        if required_bytes > available_bytes:
            raise TccError(
                f"{subject} needs {required_bytes:,} bytes of {memory}, and {target.name} has "
                f"{available_bytes:,}: use a smaller model or a larger target"
            )
