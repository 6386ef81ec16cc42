"""Connects to a build's firmware, on a board or in the board emulator."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tcc.backends.firmware.board_emulator import BoardEmulator
from tcc.backends.firmware.image import read_image
from tcc.dsl.settings import Target
from tcc.runtime.board.client import Client, open_port
from tcc.runtime.errors import TccError


@contextmanager
def connect(build_directory: Path, target: Target, port: str | None = None) -> Iterator[Client]:
    """Yield a client for `port` (a device or pyserial URL), or for the emulator if it is None."""
    flash_path = build_directory / "firmware.bin"
    if target.board is None and not (port and flash_path.is_file()):
        raise TccError(
            f"this build has no firmware: target {target.name} names no `board`. If you have "
            f"ported it, save the image that you flashed as {flash_path}, and pass --port"
        )
    if port is None:
        image = read_image(build_directory / "firmware.elf")
        yield Client(BoardEmulator(image, target), image.flash)
        return
    with open_port(port) as transport:
        yield Client(transport, flash_path.read_bytes())
