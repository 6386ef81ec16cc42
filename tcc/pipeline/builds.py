"""Opens a firmware or cascade build. Its models are imported and loaded on first use."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from attrs import field, frozen

from tcc.backends.firmware.int8_tier import Int8Tier, ScaledInputTier
from tcc.backends.firmware.record import Measurements
from tcc.compiler.metrics import Scores
from tcc.dsl.units import Dimension, format_quantity
from tcc.pipeline.manifest import CONVERTER, BuildManifest, CascadeView, FirmwareView
from tcc.runtime.artifact.manifest import (
    CASCADE,
    FEATURES_FILE,
    FIRMWARE,
    REPORT_FILE,
    TFLITE_FILE,
    Artifact,
    check_build_kind,
    read_manifest,
)
from tcc.runtime.errors import TccError
from tcc.runtime.inference.tier_model import DetectingTier, TierModel, load_detector, load_onnx_tier
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.session_bytes import SessionFeatures
from tcc.runtime.native.library import read_stored_library
from tcc.runtime.native.model import NativeTier, load_device_model

if TYPE_CHECKING:
    from tcc.backends.firmware.program import FirmwareProgram
    from tcc.backends.firmware.tier import FirmwareTier
    from tcc.runtime.inference.classifier import Classifier


@frozen(eq=False, repr=False)
class Build(Artifact):
    """Gives access to the manifest, the scores and the models in a build directory.

    It loads its models once, so reuse it for repeated calls of `classify`, from any thread.
    """

    manifest: BuildManifest
    warnings: tuple[str, ...] = field(default=(), kw_only=True)  # from the call that built it

    @property
    def firmware(self) -> FirmwareView:
        """The manifest of a firmware build. A cascade raises `TccError`."""
        check_build_kind(self.folder, self.manifest.kind, FIRMWARE)
        return cast(FirmwareView, self.manifest)

    @property
    def cascade(self) -> CascadeView:
        """The manifest of a cascade. A firmware build raises `TccError`."""
        check_build_kind(self.folder, self.manifest.kind, CASCADE)
        return cast(CascadeView, self.manifest)

    @property
    def is_cascade(self) -> bool:
        return self.manifest.is_cascade

    @property
    def classes(self) -> tuple[str, ...]:
        return self.manifest.classes

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the model's input columns, in the order required for an array."""
        return tuple(column.name for column in self.input_features.columns)

    @property
    def accuracy(self) -> float | None:
        """The held-out accuracy (int8, or on a cascade's accepted events). None for a .tflite."""
        if len(self.classes) == 1:  # an anomaly detector
            return None
        if cascade := self.manifest.cascade:
            return 1 - cascade.outcome.error.value if cascade.outcome.error else None
        return self.scores["int8"].accuracy.value if self.scores else None

    @property
    def scores(self) -> dict[str, Scores]:
        """The held-out scores by name: `int8` and `float` or each exit, then the baselines."""
        return self.manifest.scores

    @property
    def findings(self) -> tuple[str, ...]:
        """The warnings about the scores, as `tcc build` and the report show them."""
        if self.manifest.findings or self.manifest.unknown or not self.manifest.learned:
            return self.manifest.all_findings
        from tcc.compiler.cascade.findings import list_model_findings

        return tuple(list_model_findings(self.manifest.learned))  # earlier versions stored none

    @property
    def measured(self) -> Measurements:
        """The latency, energy and memory usage of the int8 device tier on its target."""
        if not self.manifest.firmware:
            raise TccError(f"{self.folder} has no compiled tier: use `cascade.outcome`")
        return self.manifest.firmware.measured

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE

    @cached_property
    def input_features(self) -> Features:
        """The stored input encoding, or `SessionFeatures` for a .tflite that takes raw bytes."""
        if self.manifest.audit:
            return self.features
        model = self.firmware
        if model.input.zero_point == -128 and np.isclose(model.input.scale, 1 / 255):
            return SessionFeatures(input_length=model.input_bytes, origin="arrays", extractor=None)
        raise TccError(
            f"{self.folder} was built from a .tflite, so its input encoding is unknown: "
            f"call {model.entry}() from your own code, or build from a spec"
        )

    @cached_property
    def int8_tier(self) -> Int8Tier:
        from tcc.backends.importers.tflite.read import read_tflite  # its schema is slow to import

        return Int8Tier(read_tflite(self.read_file(TFLITE_FILE), validate=False))

    @cached_property
    def classifier(self) -> "Classifier":
        from tcc.runtime.inference.classifier import Classifier

        _, *later_tiers = self.manifest.tiers
        models = [self._load_device_model(), *(load_onnx_tier(self, tier) for tier in later_tiers)]
        return Classifier(self.manifest, self.input_features, models)

    def _load_device_model(self) -> TierModel:
        """Return the device tier, in the stored library if this machine can run it."""
        library = read_stored_library(self)
        if self.is_cascade and library:
            return load_device_model(self, library)
        if self.is_cascade:
            return load_onnx_tier(self, self.manifest.tiers[0])
        if library:
            return ScaledInputTier(NativeTier(library), self.firmware.input)
        if not (detector := load_detector(self)):
            return self.int8_tier
        return DetectingTier(Int8Tier(self.int8_tier.model, detector.tensor), detector)

    def load_device_firmware(self) -> "FirmwareTier | None":
        """Return the compiled device tier, if there is one. A cascade's takes raw inputs."""
        from tcc.backends.firmware.tier import FirmwareTier

        features = self.features if FEATURES_FILE in self.manifest.files else None
        program = load_device_program(self.manifest, features, self.read_file)
        record = self.manifest.firmware
        return FirmwareTier(program, record, takes_raw_inputs=True) if program and record else None

    def __repr__(self) -> str:
        summary = [f"{len(self.classes)} classes"]
        if self.accuracy is not None:
            summary.append(f"{self.accuracy:.1%} accurate")
        if self.is_cascade:
            summary.append(" > ".join(tier.name for tier in self.manifest.tiers))
        else:
            latency = format_quantity(self.measured.latency_seconds, Dimension.TIME)
            summary.append(f"{latency} on {self.firmware.target.name} ({self.measured.basis})")
        return f"<Build in {self.folder}: {', '.join(summary)}>"


def load_build(folder: Path) -> Build:
    return Build(folder, read_manifest(folder, BuildManifest, None, CONVERTER))


def load_device_program(
    manifest: BuildManifest, features: Features | None, read_file: Callable[[str], bytes]
) -> "FirmwareProgram | None":
    """Return the device tier's int8 models, or None if it is only an ONNX graph."""
    from tcc.backends.firmware.tier import load_program

    record, cascade = manifest.firmware, manifest.cascade
    exits = cascade.calibrated.exits[: len(manifest.tiers[0].exits)] if cascade else ()
    temperatures = tuple(item.calibration.temperatures[0] for item in exits)
    return load_program(manifest, record, features, temperatures, read_file) if record else None
