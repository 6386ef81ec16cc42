"""Checks and calibrates a model's lowered tiers, by running them as they will be deployed."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from attrs import asdict, fields_dict, frozen
from numpy.typing import NDArray
from safetensors.numpy import load, save

from tcc.compiler.cascade.calibration import Calibration, compute_reliability, fit_calibration
from tcc.compiler.cascade.metrics import ExitOutputs, create_exit_outputs
from tcc.compiler.cascade.record import CalibrationSummary, ExitRecord
from tcc.compiler.data.dataset import Examples, SplitDataset
from tcc.compiler.data.duplicates import compute_irreducible_error
from tcc.compiler.ir.graph import INPUT
from tcc.compiler.ir.weights import FloatModel
from tcc.compiler.metrics import Scores, is_large_accuracy_drop, score_probabilities
from tcc.compiler.quantization.model import Quantization
from tcc.dsl.settings import Calibrate
from tcc.runtime.artifact.manifest import Files, Tier
from tcc.runtime.errors import TccError
from tcc.runtime.inference.exit_rule import Floats, Integers
from tcc.runtime.inference.predictor import predict_all_exits
from tcc.runtime.inference.tier_model import TierModel

PREDICTIONS_FILE = "answers.safetensors"
_STORED_PREFIXES = "choosing", "reporting"  # of the validation and the test outputs


class LoweredTier(Protocol):
    """A backend's quantized model of one tier, whose calibration and thresholds can change."""

    @property
    def tier(self) -> Tier: ...

    @property
    def model(self) -> TierModel: ...

    def calibrate_exits(self, calibrations: Sequence[Calibration]) -> "LoweredTier":
        """Return a copy of the tier whose exits use `calibrations` instead of any earlier ones."""

    def generate_files(self, thresholds: Integers) -> Files:
        """Return the tier's files, including `tier.model`. `thresholds` is (exits, classes)."""


@frozen
class FloatReference:
    """The tensor quantizations and predictions of a folded float model, computed with JAX."""

    quantization: dict[str, Quantization]  # by tensor
    predicted: list[list[int]]  # [exit][validation row]


@frozen(eq=False)
class HeldOutRows:
    """Validation rows, for fitting temperatures and thresholds, and test rows, for scoring them."""

    validation: Examples
    test: Examples
    test_repeats: NDArray[np.bool_]  # which test rows repeat a training row
    source: str


@frozen(eq=False)
class ExitPredictions:
    """The exits' outputs on held-out rows, from which `tcc tune` selects new thresholds."""

    validation: ExitOutputs
    test: ExitOutputs
    test_repeats: NDArray[np.bool_] | None

    def to_safetensors(self) -> bytes:
        arrays = {
            f"{prefix}/{name}": np.ascontiguousarray(array)
            for prefix, outputs in zip(_STORED_PREFIXES, (self.validation, self.test), strict=True)
            for name, array in asdict(outputs).items()
        }
        arrays |= {} if self.test_repeats is None else {"repeats": self.test_repeats}
        return save(arrays, metadata={"format_version": "1"})

    @classmethod
    def from_safetensors(cls, data: bytes) -> "ExitPredictions":
        arrays = load(data)
        validation, test = (
            ExitOutputs(*(arrays[f"{prefix}/{name}"] for name in fields_dict(ExitOutputs)))
            for prefix in _STORED_PREFIXES
        )
        return cls(validation, test, arrays.get("repeats"))


@frozen(eq=False)
class CalibratedTiers:
    tiers: Sequence[LoweredTier]
    summary: CalibrationSummary
    predictions: ExitPredictions


def predict_exits(
    tiers: Sequence[LoweredTier], examples: Examples, class_count: int
) -> tuple[Floats, Floats]:
    """Return the logits and probabilities of every exit, each (exits, examples, classes)."""
    records, models = [item.tier for item in tiers], [item.model for item in tiers]
    return predict_all_exits(records, models, examples.inputs, class_count)


def compute_float_reference(
    model: FloatModel,
    data: SplitDataset,
    boundaries: tuple[str, ...],
    has_int8_tier: bool,
    seed: int,
) -> FloatReference:
    """Return the validation predictions of `model`, and quantizations fitted to training rows.

    The input and `boundaries` tensors are quantized, or all tensors if `has_int8_tier`.
    """
    from tcc.compiler.quantization import ranges as calibration  # these import JAX
    from tcc.compiler.training.forward import compute_logits

    sample = calibration.sample_calibration_inputs(data.train.inputs, seed)
    ranges = {INPUT: data.features.input_range}
    ranges |= calibration.compute_unclipped_ranges(model, boundaries, sample)
    if has_int8_tier:
        ranges |= calibration.calibrate_ranges(model, sample, data.features.input_range)
    quantization = {name: Quantization.from_range(*bounds) for name, bounds in ranges.items()}
    predicted = compute_logits(model, data.validation.inputs).argmax(axis=2)
    return FloatReference(quantization, predicted.tolist())


def measure_agreement(
    tiers: Sequence[LoweredTier], reference: FloatReference, data: SplitDataset
) -> float:
    """Return the fraction of predictions that equal the float model's, on validation rows.

    Raise `TccError` if an exit is significantly less accurate than in the float model.
    """
    labels, expected = data.validation.labels, np.array(reference.predicted)
    actual = predict_exits(tiers, data.validation, len(data.classes))[0].argmax(axis=2)
    names = (name for tier_model in tiers for name in tier_model.tier.exits)
    for name, old_hits, new_hits in zip(names, expected == labels, actual == labels, strict=True):
        if is_large_accuracy_drop(old_hits, new_hits):
            raise TccError(
                f"int8 loses accuracy at the exit `{name}`: validation accuracy falls from "
                f"{old_hits.mean():.1%} to {new_hits.mean():.1%}. Use `precision = float32` "
                "or `send = float32`, or add `batchnorm` before the split point"
            )
    return float(np.mean(expected == actual))


def calibrate_tiers(
    tiers: Sequence[LoweredTier],
    rows: HeldOutRows,
    classes: Sequence[str],
    settings: Calibrate,
    baselines: dict[str, Scores],
    benign: int | None,
) -> CalibratedTiers:
    """Fit a calibration to each exit of the uncalibrated `tiers`, and score the result."""
    names = [name for tier_model in tiers for name in tier_model.tier.exits]
    logits, _ = predict_exits(tiers, rows.validation, len(classes))
    calibrations = {
        name: fit_calibration(exit_logits, rows.validation.labels, settings)
        for name, exit_logits in zip(names, logits, strict=True)
    }
    new_tiers = [
        model.calibrate_exits([calibrations[name] for name in model.tier.exits]) for model in tiers
    ]
    _, old_scores = predict_exits(tiers, rows.test, len(classes))
    _, new_scores = predict_exits(new_tiers, rows.test, len(classes))
    _, probabilities = predict_exits(new_tiers, rows.validation, len(classes))
    labels = rows.test.labels
    exits = tuple(
        ExitRecord(
            name=name,
            calibration=calibrations[name],
            before=compute_reliability(old_scores[index], labels, settings.bins),
            after=compute_reliability(new_scores[index], labels, settings.bins),
            alone=score_probabilities(
                labels, new_scores[index], classes, rows.test_repeats, benign=benign
            ),
        )
        for index, name in enumerate(names)
    )
    summary = CalibrationSummary(
        settings=settings,
        source=rows.source,
        choosing_rows=len(rows.validation),
        floor=compute_irreducible_error(rows.test.inputs, labels),
        exits=exits,
        baselines=baselines,
    )
    validation = create_exit_outputs(probabilities, rows.validation.labels)
    test = create_exit_outputs(new_scores, labels)
    predictions = ExitPredictions(validation, test, rows.test_repeats)
    return CalibratedTiers(new_tiers, summary, predictions)
