"""Defines the full schema of manifest.json, and serializes stored records as JSON."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from attrs import asdict, frozen
from cattrs import gen

from tcc.backends.firmware.record import FirmwareRecord
from tcc.compiler.analysis.outline import BudgetUsage, LayerRecord
from tcc.compiler.data.audit import Audit
from tcc.compiler.importance.record import Importance
from tcc.compiler.metrics import ConfusionMatrix, Scores, SparseConfusion
from tcc.compiler.quantization.model import Quantization
from tcc.compiler.training.config import TrainingSummary
from tcc.compiler.unknown.record import UnknownSummary
from tcc.runtime.artifact.manifest import CASCADE, FIRMWARE, Manifest
from tcc.runtime.stored_names import create_converter

if TYPE_CHECKING:
    from tcc.compiler.cascade.record import CascadeRecord
else:
    CascadeRecord = Any  # imported only to read a cascade, which keeps other builds fast to open

MAX_EXPANDED_ITEMS = 32  # each item of a longer list or object takes a single line
_ORIGIN_KEYS = "network", "allowances", "overrides"
_UNSTORED_FIRMWARE_KEYS = {
    FIRMWARE: ("slots", "pieces", "seconds"),
    CASCADE: ("prefix", "output", "optimize", "functions"),
}

StoredT = TypeVar("StoredT")


@frozen(kw_only=True)
class BuildManifest(Manifest):
    """Extends the runtime's `Manifest` with the fields that reports and `tcc tune` need.

    The file has the keys of `firmware` and `cascade` at its top level, so they are attributes of
    the manifest too. A cascade stores `firmware` in the `details` of its first tier instead.
    """

    params: int
    macs: int
    network: tuple[LayerRecord, ...] = ()
    allowances: tuple[BudgetUsage, ...] = ()  # of the device tier
    overrides: tuple[str, ...] = ()  # the settings that `--set` changed
    findings: tuple[str, ...] = ()
    importance: Importance | None = None  # of the parts of the input
    firmware: FirmwareRecord | None = None  # if the device is a microcontroller
    learned: TrainingSummary | None = None  # if it is a firmware build from a spec
    cascade: CascadeRecord | None = None
    unknown_summary: UnknownSummary | None = None

    @property
    def audit(self) -> Audit | None:
        training = self.cascade.origin if self.cascade else self.learned
        return training.audit if training else None

    @property
    def all_findings(self) -> tuple[str, ...]:
        return self.findings + (self.unknown_summary.findings if self.unknown_summary else ())

    @property
    def scores(self) -> dict[str, Scores]:
        """The held-out scores by name: `int8` and `float` or each exit, then the baselines."""
        if self.cascade:
            summary = self.cascade.calibrated
            return {record.name: record.alone for record in summary.exits} | summary.baselines
        if not self.learned:
            return {}
        metrics = self.learned.metrics
        return {"int8": metrics.int8, "float": metrics.float32, **metrics.baselines}

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            for section in ("firmware", "cascade"):
                record = object.__getattribute__(self, section)
                if not name.startswith("_") and hasattr(record, name):
                    return getattr(record, name)
            raise AttributeError(f"the manifest of a {self.kind} build has no key {name!r}")

        def __dir__(self):
            return {*object.__dir__(self), *dir(self.firmware), *dir(self.cascade)}


if TYPE_CHECKING:  # the static types of a manifest that is known to have that section

    class FirmwareView(BuildManifest, FirmwareRecord):
        output: Quantization

    class CascadeView(BuildManifest, CascadeRecord): ...

else:
    FirmwareView = CascadeView = BuildManifest


def dump_json(record: object) -> bytes:
    """Serialize `record` as JSON that stays small with thousands of classes."""
    return format_json(CONVERTER.unstructure(record)).encode() + b"\n"


def parse_json(data: bytes, record_type: type[StoredT]) -> StoredT:
    return CONVERTER.loads(data, record_type)


def format_json(value: Any, indent: str = "") -> str:
    """Return `value` as indented JSON. Scalar lists and items of long collections take one line."""
    is_object, is_array = isinstance(value, dict), isinstance(value, list | tuple)
    is_nested_array = is_array and any(isinstance(item, dict | list | tuple) for item in value)
    if not value or not (is_object or is_nested_array):
        return _format_line(value)
    inner_indent, is_long = indent + "  ", len(value) > MAX_EXPANDED_ITEMS
    items = [
        _format_line(item) if is_long else format_json(item, inner_indent)
        for item in (value.values() if is_object else value)
    ]
    if is_object:
        items = [f"{json.dumps(str(key))}: {item}" for key, item in zip(value, items, strict=True)]
    opening, closing = "{}" if is_object else "[]"
    body = ",\n".join(inner_indent + item for item in items)
    return f"{opening}\n{body}\n{indent}{closing}"


def _format_line(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _structure_manifest(data: dict[str, Any], _: object) -> BuildManifest:
    sections: dict[str, Any] = {"firmware": data}
    if data["kind"] == CASCADE:
        from tcc.compiler.cascade.record import CascadeRecord

        origin = data["origin"]
        sections = {key: origin[key] for key in _ORIGIN_KEYS if key in origin}
        sections |= {key: data.get(key, sum(origin[key])) for key in ("params", "macs")}
        sections["firmware"] = data["tiers"][0].get("details", {}).get("firmware")
        sections["cascade"] = CONVERTER.structure(data, CascadeRecord)
    return gen.make_dict_structure_fn(BuildManifest, CONVERTER)(data | sections, BuildManifest)


def _unstructure_manifest(manifest: BuildManifest) -> dict[str, Any]:
    fields = asdict(manifest, recurse=False)
    data = {name: CONVERTER.unstructure(value) for name, value in fields.items()}
    if not manifest.unknown:
        del data["unknown"], data["unknown_summary"]
    firmware, cascade = data.pop("firmware") or {}, data.pop("cascade")
    for key in _UNSTORED_FIRMWARE_KEYS[manifest.kind]:
        firmware.pop(key, None)
    if not cascade:
        return data | firmware
    del data["learned"]
    cascade["origin"] |= {key: data.pop(key) for key in _ORIGIN_KEYS}
    if firmware:
        data["tiers"][0]["details"] = {"firmware": firmware}
    return dict(data, **cascade)


def _unstructure_confusion(matrix: ConfusionMatrix) -> object:
    return asdict(matrix, recurse=False) if isinstance(matrix, SparseConfusion) else matrix


def _structure_confusion(data: Any, _: object) -> ConfusionMatrix:
    if isinstance(data, Mapping):
        return CONVERTER.structure(data, SparseConfusion)
    return tuple(map(tuple, data))


CONVERTER = create_converter()
CONVERTER.register_structure_hook(BuildManifest, _structure_manifest)
CONVERTER.register_unstructure_hook(BuildManifest, _unstructure_manifest)
CONVERTER.register_structure_hook_func(lambda hint: hint == ConfusionMatrix, _structure_confusion)
CONVERTER.register_unstructure_hook_func(
    lambda hint: hint == ConfusionMatrix, _unstructure_confusion
)
