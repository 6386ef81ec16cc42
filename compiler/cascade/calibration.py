"""Temperature scaling, applied only if cross-validation shows that it helps."""

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.compiler.training.temperature import fit_temperature
from tcc.dsl.settings import Calibrate
from tcc.runtime.inference.exit_rule import Floats

Labels = NDArray[np.integer]

TEMPERATURE_BOUNDS = (0.05, 20.0)
MIN_ROWS = 30  # a bin with fewer rows uses the exit's overall temperature
FOLD_COUNT = 5
MAX_ROWS = 20_000


@frozen
class Calibration:
    """Divides logits by a temperature, which is selected by their uncalibrated confidence bin."""

    temperatures: tuple[float, ...] = (1.0,)

    def compute_probabilities(self, logits: Floats) -> Floats:
        bins = compute_bin_indices(_compute_softmax(logits).max(axis=1), len(self.temperatures))
        return _compute_softmax(logits / np.array(self.temperatures, np.float32)[bins, None])


@frozen
class ConfidenceBin:
    rows: int
    confidence: float
    accuracy: float


@frozen
class Reliability:
    """A reliability diagram: the confidence bins that contain rows."""

    bins: tuple[ConfidenceBin, ...]

    @property
    def ece(self) -> float:
        """The expected calibration error: the mean gap between confidence and accuracy."""
        error = sum(entry.rows * abs(entry.confidence - entry.accuracy) for entry in self.bins)
        return error / sum(entry.rows for entry in self.bins)


def compute_bin_indices(confidence: Floats, bin_count: int) -> NDArray[np.intp]:
    return np.minimum((confidence * bin_count).astype(np.intp), bin_count - 1)


def compute_reliability(probabilities: Floats, labels: Labels, bin_count: int) -> Reliability:
    confidence, is_correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    indices = compute_bin_indices(confidence, bin_count)
    sums = (np.bincount(indices, weights).tolist() for weights in (None, confidence, is_correct))
    totals = (total for total in zip(*sums, strict=True) if total[0])
    bins = (ConfidenceBin(rows, score / rows, correct / rows) for rows, score, correct in totals)
    return Reliability(tuple(bins))


def fit_calibration(logits: Floats, labels: Labels, settings: Calibrate) -> Calibration:
    """Fit temperatures, or return the identity unless both ECE and log loss improve out of fold."""
    if settings.method is None or len(labels) < MIN_ROWS:
        return Calibration()
    rows = np.random.default_rng(0).permutation(len(labels))[:MAX_ROWS]
    logits, labels = logits[rows], labels[rows]
    bin_count = settings.bins if settings.method == "per_bin" else 1
    raw_probabilities, fold_probabilities = _compute_softmax(logits), np.empty_like(logits)
    for fold in range(FOLD_COUNT):
        is_held_out = np.arange(len(labels)) % FOLD_COUNT == fold
        calibration = _fit_temperatures(logits[~is_held_out], labels[~is_held_out], bin_count)
        fold_probabilities[is_held_out] = calibration.compute_probabilities(logits[is_held_out])

    def compute_errors(probabilities: Floats) -> tuple[float, float]:
        log_loss = -np.log(probabilities[np.arange(len(labels)), labels].clip(1e-30)).mean()
        return compute_reliability(probabilities, labels, settings.bins).ece, float(log_loss)

    is_better = np.less(compute_errors(fold_probabilities), compute_errors(raw_probabilities)).all()
    return _fit_temperatures(logits, labels, bin_count) if is_better else Calibration()


def _fit_temperatures(logits: Floats, labels: Labels, bin_count: int) -> Calibration:
    default_temperature = fit_temperature(logits, labels, TEMPERATURE_BOUNDS)
    bin_indices = compute_bin_indices(_compute_softmax(logits).max(axis=1), bin_count)
    temperatures = [default_temperature] * bin_count
    for index in range(bin_count):
        if (mask := bin_indices == index).sum() >= MIN_ROWS:
            temperatures[index] = fit_temperature(logits[mask], labels[mask], TEMPERATURE_BOUNDS)
    return Calibration(tuple(temperatures))


def _compute_softmax(logits: Floats) -> Floats:
    exponentials: Floats = np.exp(logits - logits.max(axis=1, keepdims=True))
    exponentials /= exponentials.sum(axis=1, keepdims=True)
    return exponentials
