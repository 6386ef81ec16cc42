"""The build stage that fits and calibrates the detector of unknown events."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from attrs import evolve, frozen

from tcc.backends.firmware.program import FirmwareProgram
from tcc.backends.firmware.unknown_estimate import estimate_detector, shrink_plan
from tcc.compiler.analysis.budget import TargetEstimate
from tcc.compiler.data.dataset import SplitDataset
from tcc.compiler.unknown.features import (
    UNKNOWN,
    FeatureSource,
    select_chain_source,
    select_feature_tensor,
)
from tcc.compiler.unknown.plan import DetectorPlan, plan_detector
from tcc.compiler.unknown.record import UnknownSummary
from tcc.dsl.data_settings import Unknown
from tcc.pipeline.runner import ProgressCallback, StageRunner
from tcc.runtime.artifact.manifest import Files, UnknownRule
from tcc.runtime.inference.tier_model import TierModel
from tcc.runtime.inference.unknown import DETECTOR_FILE, deserialize_detector, serialize_detector

if TYPE_CHECKING:
    from tcc.backends.onnx.tier import OnnxGraphTier


@frozen(eq=False)
class DeviceFeatures:
    """Describes the device tier as the source of the detector's feature vectors."""

    source: FeatureSource
    feature_count: int
    exit_count: int
    model_files: Sequence[bytes]  # for the cache key
    load_model: Callable[[], TierModel]


@frozen(eq=False)
class FittedDetector:
    files: Files
    rule: UnknownRule
    summary: UnknownSummary


@frozen(eq=False)
class UnknownStage:
    """Fits a detector that is no larger or slower than the one in `estimate`."""

    settings: Unknown
    data: SplitDataset
    estimate: TargetEstimate
    runner: StageRunner

    def add_to_firmware(self, program: FirmwareProgram) -> tuple[FirmwareProgram, FittedDetector]:
        """Return the quantized `program` with a detector, and that detector."""
        graph, source = program.models[0].graph, FeatureSource()
        if not self.data.features.columns and program.layout:
            source = select_chain_source(program.chain)
        elif not self.data.features.columns:
            source = FeatureSource(select_feature_tensor(graph, graph.output))
        program = evolve(program, feature_source=source)
        size = program.models[source.model_index].graph.shapes[source.tensor].size
        exit_count = len(program.layout.exits) if program.layout else 1
        files = list(program.files.values())
        device = DeviceFeatures(source, size, exit_count, files, program.create_host_model)
        detector = self._fit_detector(device)
        plan = evolve(self._create_plan(device), prototype_count=detector.summary.prototype_count)
        usage = estimate_detector(plan, program.target)
        return evolve(program, files=program.files | detector.files, detector_usage=usage), detector

    def fit_to_graph(self, tier: "OnnxGraphTier", tensor: str, size: int) -> FittedDetector:
        """Return the detector of an ONNX device `tier`, which outputs `size` values of `tensor`."""
        source, exit_count = FeatureSource(tensor), len(tier.tier.exits)
        device = DeviceFeatures(source, size, exit_count, [tier.graph], lambda: tier.model)
        return self._fit_detector(device)

    def _fit_detector(self, device: DeviceFeatures) -> FittedDetector:
        data, plan, rate = self.data, self._create_plan(device), self.settings.false_reject_rate

        def compute_detector(_: ProgressCallback) -> tuple[Files, UnknownSummary]:
            from tcc.compiler.unknown.calibrate import calibrate_detector

            model = device.load_model()
            arguments = plan, device.source, model, device.exit_count, data, rate
            detector, summary = calibrate_detector(*arguments)
            return {DETECTOR_FILE: serialize_detector(detector)}, summary

        subsets = filter(None, (data.train, data.validation, data.test, data.held_out))
        arrays = (array for subset in subsets for array in (subset.inputs, subset.labels))
        labelling = data.validation_repeats, data.test_repeats, data.held_out_classes
        model = device.source, data.features.columns, *device.model_files
        key = plan, rate, data.has_independent_repeats, *model, *arrays, *labelling
        result = self.runner.run_cached("unknown", key, UnknownSummary, compute_detector)
        threshold = deserialize_detector(result.files[DETECTOR_FILE]).threshold
        rule = UnknownRule(false_reject_rate=rate, threshold=threshold)
        return FittedDetector(result.files, rule, result.record)

    def _create_plan(self, device: DeviceFeatures) -> DetectorPlan:
        columns, limits = self.data.features.columns, self.estimate.footprint.layers[UNKNOWN]
        group_count = len(self.data.classes) if device.exit_count else 1
        plan = plan_detector(self.settings, device.feature_count, columns, group_count)
        return shrink_plan(plan, self.estimate.target, limits.cycles, limits.flash_bytes)
