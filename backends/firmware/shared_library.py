"""Cross-compiles C to a shared library, and caches each object file by its sources."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from attrs import frozen

from tcc.backends.firmware.toolchain import ZIG, ZIG_INCLUDE_FLAGS, run_tool
from tcc.backends.templating import write_files
from tcc.runtime.cache import load_cached_bytes
from tcc.runtime.hashing import compute_digest

# Only memcpy and its like stay undefined, so that a library loads with any C library.
_FLAGS = ("-O2", "-fPIC", "-fno-stack-protector", "-ffp-contract=off", "-Wall", "-Werror")


@frozen
class TranslationUnit:
    source: str  # the name of the file to compile
    files: Mapping[str, str]  # that file, and all that it includes
    flags: tuple[str, ...] = ()


def compile_library(units: Sequence[TranslationUnit], platform: str) -> bytes:
    """Return the shared library of `units` for `platform`, such as "aarch64-linux".

    Equal units, such as the kernels that several models need, are linked once.
    """
    units = [unit for index, unit in enumerate(units) if unit not in units[:index]]
    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(partial(_load_object, platform=platform), units))
    is_elf = platform.endswith("-linux")
    linker = ("ld.lld", "-Bsymbolic", "-z", "noexecstack") if is_elf else ("cc",)
    with TemporaryDirectory(prefix="tcc-") as directory:
        names = [f"{index}.o" for index in range(len(objects))]
        for name, data in zip(names, objects, strict=True):
            Path(directory, name).write_bytes(data)
        run_tool([ZIG, *linker, "-shared", "-s", *names, "-o", "library.so"], Path(directory))
        return Path(directory, "library.so").read_bytes()


def _load_object(unit: TranslationUnit, platform: str) -> bytes:
    flags = f"--target={platform}", *_FLAGS, *unit.flags

    def compile_object() -> bytes:
        with TemporaryDirectory(prefix="tcc-") as directory:
            write_files(Path(directory), unit.files)
            arguments = *flags, *ZIG_INCLUDE_FLAGS, "-c", f"./{unit.source}", "-o", "unit.o"
            run_tool([ZIG, "clang", *arguments], Path(directory))
            return Path(directory, "unit.o").read_bytes()

    key = compute_digest(unit.source, sorted(unit.files.items()), flags, _get_zig_version())
    return load_cached_bytes(f"objects/{key[:32]}", compile_object)


@cache
def _get_zig_version() -> str:
    return version("ziglang")
