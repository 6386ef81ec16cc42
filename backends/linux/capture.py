"""Generates the C that reads capture files and ring buffers, and that filters their frames."""

from pathlib import Path

from tcc.backends.firmware.shared_library import TranslationUnit
from tcc.backends.templating import create_renderer
from tcc.runtime.native import ring
from tcc.runtime.traffic import containers, frames

_render = create_renderer(Path(__file__).parent / "templates" / "capture")


def generate_capture_units() -> list[TranslationUnit]:
    modules = {"containers": containers, "frames": frames, "ring": ring}
    header = {"frames.h": _render("frames.h", **modules)}
    return [
        TranslationUnit(name, header | {name: _render(name, **modules)})
        for name in ("containers.c", "filter.c", "ring.c")
    ]
