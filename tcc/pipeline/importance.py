"""The cached stage that measures which parts of its input a deployed model depends on."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve
from numpy.typing import NDArray

from tcc.compiler.cascade.tiers import LoweredTier
from tcc.compiler.data.dataset import SplitDataset
from tcc.compiler.importance.measure import measure_importance, sample_held_out_rows
from tcc.compiler.importance.record import Importance, list_importance_findings
from tcc.pipeline.manifest import BuildManifest
from tcc.pipeline.runner import ProgressCallback, StageRunner
from tcc.runtime.artifact.manifest import Files
from tcc.runtime.inference.predictor import predict_verdicts


def run_importance_stage(
    manifest: BuildManifest,
    tiers: Sequence[LoweredTier],
    files: Files,
    data: SplitDataset,
    runner: StageRunner,
) -> BuildManifest:
    """Return `manifest` with the importances of `tiers`, whose models are among `files`."""
    if len(data.classes) < 2:  # an anomaly detector has no accuracy
        return manifest
    sample = sample_held_out_rows(data)

    def predict_classes(inputs: NDArray[Any]) -> NDArray[Any]:
        return predict_verdicts(manifest, [tier.model for tier in tiers], inputs).predicted

    def shuffle_parts(_: ProgressCallback) -> tuple[Files, Importance]:
        return {}, measure_importance(predict_classes, data, sample, manifest.macs)

    models = (files[tier.model] for tier in manifest.tiers)
    rows = sample.inputs, sample.labels, data.features, data.has_usable_test()
    key = *models, manifest.thresholds, *rows
    importance = runner.run_cached("shuffle", key, Importance, shuffle_parts).record
    findings = *manifest.findings, *list_importance_findings(importance)
    return evolve(manifest, importance=importance, findings=findings)
