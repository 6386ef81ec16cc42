import numpy as np
import pytest
from scipy.special import softmax
from sklearn.calibration import calibration_curve

from tcc.compiler.cascade.calibration import Calibration, compute_reliability, fit_calibration
from tcc.dsl.settings import Calibrate


def generate_calibrated_logits(row_count=6000, class_count=3, seed=0):
    """Return random logits, and labels sampled from their softmax."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 1.5, (row_count, class_count)).astype(np.float32)
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize("logit_scale", [0.3, 3.0])
def test_temperature_recovers_known_scale_factor(logit_scale):
    logits, labels = generate_calibrated_logits()
    [temperature] = fit_calibration(logits * logit_scale, labels, Calibrate()).temperatures
    assert temperature == pytest.approx(logit_scale, rel=0.06)


def test_calibrated_logits_usually_keep_identity_calibration():
    calibrations = [
        fit_calibration(*generate_calibrated_logits(1000, seed=seed), Calibrate())
        for seed in range(10)
    ]
    assert calibrations.count(Calibration()) >= 8


def test_per_bin_temperatures_correct_nonuniform_distortion():
    def generate_distorted_logits(seed):
        logits, labels = generate_calibrated_logits(12_000, 2, seed)
        return logits * np.where(np.ptp(logits, axis=1) > 1.5, 2.5, 0.4)[:, None], labels

    (logits, labels), errors = generate_distorted_logits(1), {}
    for method in ("temperature", "per_bin"):
        calibration = fit_calibration(*generate_distorted_logits(0), Calibrate(method=method))
        errors[method] = compute_reliability(
            calibration.compute_probabilities(logits), labels, 10
        ).ece
        assert (
            calibration.compute_probabilities(logits).argmax(axis=1) == logits.argmax(axis=1)
        ).all()
    assert errors["per_bin"] < errors["temperature"] / 2


@pytest.mark.parametrize(("row_count", "method"), [(10, "temperature"), (1000, None)])
def test_calibration_is_identity_when_disabled_or_rows_are_few(row_count, method):
    logits, labels = generate_calibrated_logits(row_count)
    assert fit_calibration(logits * 5, labels, Calibrate(method=method)) == Calibration()


def test_reliability_bins_match_scikit_learn():
    logits, labels = generate_calibrated_logits()
    probabilities = softmax(2 * logits, axis=1)
    expected = calibration_curve(
        logits.argmax(axis=1) == labels, probabilities.max(axis=1), n_bins=10
    )
    bins = compute_reliability(probabilities, labels, 10).bins
    actual = [entry.accuracy for entry in bins], [entry.confidence for entry in bins]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_ece_matches_manual_calculation():
    probabilities = np.array([[0.65, 0.35], [0.35, 0.65], [1, 0], [0.9, 0.1]], np.float32)
    actual = compute_reliability(probabilities, np.array([0, 0, 0, 0]), 5)
    assert actual.ece == pytest.approx((2 * 0.15 + 2 * 0.05) / 4)
