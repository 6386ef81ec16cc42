"""Generates the files around the model's C: board code, a Makefile and a CMake file."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from zlib import crc32

from attrs import field, frozen

from tcc.backends.c.emit import CSources
from tcc.backends.firmware.toolchain import C_FLAGS, GCC_FLAGS
from tcc.backends.targets.boards import Chip, compute_clock_config
from tcc.backends.targets.families import get_cpu_profile
from tcc.backends.templating import create_renderer
from tcc.dsl.settings import Target
from tcc.runtime.board.protocol import BAUD_RATE, VERSION, FrameKind, RequestStatus

LINKER_SCRIPT = "board/firmware.ld"
SUPPORT_FILE = "board/support.c"

render_template = create_renderer(Path(__file__).parent / "templates")


@frozen
class Addon:
    """C that produces the model's input: the session extractor, or table preprocessing.

    Top-level files are also for the user's program. Those in `board/` are only for the firmware:
    `board/commands.c` defines `link_command`, whose request body is at most `request_bytes`.
    """

    files: Mapping[str, str] = field(factory=dict)
    request_bytes: int = 0


def is_library_file(file_name: str) -> bool:
    return not file_name.startswith("board/")


def generate_board_files(
    sources: CSources,
    addon: Addon,
    target: Target,
    chip: Chip | None,
    has_exits: bool = False,
    has_detector: bool = False,
) -> dict[str, str]:
    """Return the board code by file name. Without a `chip`, return only the portable files."""
    variables = {
        "prefix": sources.prefix,
        "entry": sources.entry,
        "version": VERSION,
        "checksum": crc32("".join([*sources.files.values(), *addon.files.values()]).encode()),
        "request_bytes": max(sources.input_bytes, addon.request_bytes),
        "has_commands": bool(addon.files),
        "has_exits": has_exits,
        "has_detector": has_detector,
        "kinds": FrameKind,
        "statuses": RequestStatus,
    }
    names = ["board/main.c", "board/link.h", "board/link.c", "board/board.h", SUPPORT_FILE]
    if chip:
        names += ["board/startup.c", "board/board.c"]
        variables |= {"chip": chip, "clocks": compute_clock_config(chip, target), "baud": BAUD_RATE}
    return {name: render_template(name, **variables) for name in names}


def generate_project_files(prefix: str, names: Iterable[str], target: Target) -> dict[str, str]:
    """Return a Makefile and CMakeLists.txt for the files `names`, with relocatable paths."""
    names = sorted(names)
    c_files = [name for name in names if name.endswith(".c")]
    variables = {
        "prefix": prefix,
        "headers": [name for name in names if name.endswith(".h")],
        "library": [name for name in c_files if is_library_file(name)],
        "board": [name for name in c_files if not is_library_file(name) and LINKER_SCRIPT in names],
        "cpu_flags": get_cpu_profile(target).compiler_flags,
        "c_flags": C_FLAGS + GCC_FLAGS,
    }
    return {name: render_template(name, **variables) for name in ("Makefile", "CMakeLists.txt")}
