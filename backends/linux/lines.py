"""Generates the parts of the shared library that format the agent's JSON lines."""

from pathlib import Path

from tcc.backends.firmware.host import create_cpu_unit
from tcc.backends.firmware.shared_library import TranslationUnit
from tcc.backends.templating import create_renderer
from tcc.runtime.native import lines
from tcc.runtime.native.kernels import ISAS
from tcc.runtime.traffic import extraction, headers
from tcc.runtime.traffic.community_id import ICMP_TYPE_PAIRS
from tcc.runtime.traffic.extraction import EVENT

_INCLUDES = {"lines.c": ("event.h", "numbers.h"), "community_id.c": ("event.h",)}

_render = create_renderer(Path(__file__).parent / "templates" / "lines")


def generate_line_units() -> list[TranslationUnit]:
    assert EVENT.fields
    variables = {
        "ISAS": ISAS,
        "lines": lines,
        "extraction": extraction,
        "headers": headers,
        "event_bytes": EVENT.itemsize,
        "event_offsets": {name: field[1] for name, field in EVENT.fields.items()},
        "icmp_type_pairs": ICMP_TYPE_PAIRS,
        "powers_of_10": [10**exponent for exponent in range(19)],
        "octet_texts": [int.from_bytes(b"%d." % octet, "little") for octet in range(256)],
    }
    units = (
        TranslationUnit(source, {name: _render(name, **variables) for name in (source, *includes)})
        for source, includes in _INCLUDES.items()
    )
    return [*units, create_cpu_unit()]
