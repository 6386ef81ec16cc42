import pytest

from tests.backends.firmware.builds import build_tiny_firmware
from tests.backends.firmware.programs import F401, F746


@pytest.fixture(scope="session")
def build_directories(tmp_path_factory):
    """Build the tiny model for each board, and return the build directories."""
    root = tmp_path_factory.mktemp("boards") / "with spaces \N{GREEK SMALL LETTER ALPHA}"
    for target in (F401, F746):
        build_tiny_firmware(root / target.name, target)
    return {target: root / target.name for target in (F401, F746)}
