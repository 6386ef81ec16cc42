"""The names of input files, and the limits on their size."""

import os
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path

from tcc.runtime.errors import TccError

STANDARD_INPUT = Path("-")
MAX_INPUT_BYTES = 8 * 10**9
_CGROUP_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


class SizeLimitError(TccError):
    """Raised when an input exceeds the size limit or the memory limit."""


def get_input_name(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_INPUT_BYTES:
        sizes = f"the {MAX_INPUT_BYTES / 1e9:g} GB limit (at least {size_bytes:,} bytes)"
        raise SizeLimitError(f"{get_input_name(path)} is larger than {sizes}: use fewer rows")


def check_memory(path: Path, size_bytes: int) -> None:
    """Raise `SizeLimitError` if `size_bytes` exceeds half of the memory limit, to allow a copy."""
    if size_bytes > (limit_bytes := get_memory_limit()) / 2:
        raise SizeLimitError(
            f"{get_input_name(path)} needs over half of the {limit_bytes / 1e9:.1f} GB of "
            f"memory that this process may use ({size_bytes:,} bytes needed): use fewer rows"
        )


@cache
def get_memory_limit() -> int:
    """Return the least of the physical memory, the container's limit and `ulimit -v`, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])  # -1 if there is none
    for limit_path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # "max" if there is none
            limits.append(int(Path(limit_path).read_text()))
    return min(limit for limit in limits if limit > 0)
