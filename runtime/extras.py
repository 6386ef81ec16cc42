"""Installation commands for optional dependencies."""

import re
import shlex
import sys
from importlib.metadata import requires
from importlib.util import find_spec


def format_install_command(package: str) -> str:
    """Return a command that installs the declared versions of `package` for the running Python."""
    requirements = (entry.partition(";")[0] for entry in requires("tcspec") or ())
    requirement = next(entry for entry in requirements if re.match(rf"{package}[<>=]", entry))
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", requirement])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, requirement])
