"""Pins the interface between a stored build's library and the runtime that loads it."""

import re
from pathlib import Path

from attrs import fields_dict

from tcc.runtime.hashing import compute_digest
from tcc.runtime.native import front_end, lines
from tcc.runtime.native.kernels import ISAS
from tcc.runtime.native.library import ABI_VERSION
from tcc.runtime.native.model import TierProperties
from tcc.runtime.native.ring import BLOCK_BYTES, RING_STATE
from tcc.runtime.traffic import containers, extraction, skips
from tcc.runtime.traffic.frames import FRAME
from tcc.runtime.traffic.moore import FLOW_FEATURES

BACKENDS = Path(__file__).parents[3] / "backends"
TEMPLATE_DIRECTORIES = "linux/templates", "simd/templates", "firmware/extractor/templates/linux"
EXPORT_PATTERN = r"^(?!static)\w[\w *]*(?:tcc_|\{\{ symbol \}\})\w*(?:\([^)]*\)(?=\n\{)|\[\]| =)"
# The records that Python fills by position. The templates generate all others from its dtypes.
RECORD_PATTERN = r"struct batch \{[^}]*\}|struct \{[^}]*\} (?:segment|endpoint|excluded_endpoint);"


def list_c_declarations():
    directories = (BACKENDS / name for name in TEMPLATE_DIRECTORIES)
    texts = (path.read_text() for directory in directories for path in directory.rglob("*.*"))
    code = re.sub(r"/\*.*?\*/", "", "\n".join(texts), flags=re.DOTALL)
    matches = re.findall(f"{EXPORT_PATTERN}|{RECORD_PATTERN}", code, re.MULTILINE)
    return sorted(" ".join(match.split()) for match in matches)


def list_python_layouts():
    dtypes = extraction.EVENT, FRAME, RING_STATE, containers.PARSER_STATE, containers.LINK_INFO
    line_sizes = {name: value for name, value in vars(lines).items() if isinstance(value, int)}
    return [
        [(dtype.descr, dtype.itemsize) for dtype in dtypes],
        (front_end.KEY_BYTES, front_end.MIN_BUCKET_COUNT, front_end.COUNTER_NAMES, skips.STATUSES),
        (extraction.LOST_SEGMENT, extraction.EVICTED, extraction.COALESCED, FLOW_FEATURES),
        (BLOCK_BYTES, containers.MIN_RECORD_BYTES),
        (line_sizes, list(lines.ColumnKind.__members__)),
        (ISAS, list(fields_dict(TierProperties))),
    ]


def test_abi_version_changes_with_exports_and_layouts():
    """If this fails, raise `ABI_VERSION` unless earlier libraries still work, and pin both."""
    digest = compute_digest(repr((list_c_declarations(), list_python_layouts())))
    assert (ABI_VERSION, digest[:16]) == (2, "15a5a6519dd7452f")
