"""Predicts a network's score after full training, from short and full runs of other networks.

The model is a Gaussian process with two correlated outputs, one for each fidelity. It also shrinks
each measured score towards those of similar networks, which counters selection on noise.
"""

from collections.abc import Sequence
from math import log, pi, sqrt

import numpy as np
from attrs import frozen
from scipy.special import ndtr

from tcc.compiler.search.features import Features, Floats, standardize_features
from tcc.compiler.search.trials import History

FIDELITY_CORRELATION = 0.65  # between the scores of short and full runs
FULL_RUN_SPREAD = 0.7  # the standard deviation of full scores, relative to that of short scores
LINEAR_VARIANCE, SMOOTH_VARIANCE, NETWORK_VARIANCE, NOISE_VARIANCE = 1.0, 0.5, 0.08, 0.08
OFFSET_VARIANCE = 100.0  # of each fidelity's mean, which is unknown
CYCLES_PRIOR = 0.4  # the expected gain from one standard deviation of log cycles
CLIPPED_QUANTILE = 0.3  # lower scores are raised to it, so that outliers do not dominate
EPOCHS_PRIOR, EPOCHS_VARIANCE = 0.05, 0.02  # of the gain from e times the default epochs
MIN_Z_SCORE = -6.0  # keeps an expected improvement positive


@frozen
class Prediction:
    """Each candidate's full-training score minus the incumbent's, as a normal distribution.

    The incumbent is the measured network with the highest posterior mean. The unit is arbitrary.
    """

    means: Floats
    deviations: Floats

    @property
    def expected_gains(self) -> Floats:
        """The expected improvement, which is small for a close variation of the incumbent."""
        z = np.maximum(self.means / self.deviations, MIN_Z_SCORE)
        density = np.exp(-(z**2) / 2) / sqrt(2 * pi)
        return np.asarray(self.deviations * (z * ndtr(z) + density))


def predict_scores(
    records: History,
    record_features: Sequence[Features],
    candidates: Sequence[Features],
    epoch_ratios: Sequence[float] | None = None,
) -> Prediction:
    """Predict the `candidates` from the successful `records`, which have `record_features`.

    Each candidate trains for its multiple of the default epochs in `epoch_ratios`, by default 1.
    """
    rows, count = standardize_features([*record_features, *candidates]), len(records)
    products = rows @ rows.T
    distances = np.maximum(products.diagonal()[:, None] + products.diagonal() - 2 * products, 0)
    kernel = LINEAR_VARIANCE * products + SMOOTH_VARIANCE * np.exp(-distances)
    kernel += NETWORK_VARIANCE * (distances < 1e-9)
    prior_means = CYCLES_PRIOR * rows[:, 0] * sqrt(rows.shape[1])
    ratios = [record.epoch_ratio for record in records]
    log_ratios = np.log([*ratios, *(epoch_ratios or [1.0] * len(candidates))])
    kernel += EPOCHS_VARIANCE * np.outer(log_ratios, log_ratios)
    prior_means += EPOCHS_PRIOR * log_ratios

    is_full = np.array([not record.is_partial for record in records])
    spreads, is_same_fidelity = np.where(is_full, FULL_RUN_SPREAD, 1), is_full[:, None] == is_full
    covariance = kernel[:count, :count] * np.where(is_same_fidelity, 1, FIDELITY_CORRELATION)
    covariance = covariance * np.outer(spreads, spreads) + NOISE_VARIANCE * np.eye(count)
    inverse = np.linalg.inv(covariance + OFFSET_VARIANCE * is_same_fidelity)
    cross = kernel[:, :count] * spreads * np.where(is_full, 1, FIDELITY_CORRELATION)
    residuals = _normalize_scores(records) - prior_means[:count] * spreads
    means = prior_means + cross @ (inverse @ residuals)

    best = int(np.argmax(np.where(is_full | ~is_full.any(), means[:count], -np.inf)))
    differences = cross - cross[best]
    variances = kernel.diagonal() + kernel[best, best] - 2 * kernel[best]
    variances -= ((differences @ inverse) * differences).sum(axis=1)
    return Prediction(means[count:] - means[best], np.sqrt(np.maximum(variances[count:], 1e-6)))


def _normalize_scores(records: History) -> Floats:
    """Return negative log errors, with the unit deviation of the fidelity that has the most."""
    scores = np.array([-log(max(1.001 - record.score, 1e-3)) for record in records])
    is_short = np.array([record.is_partial for record in records])
    for mask in (is_short, ~is_short):
        if mask.any():
            values = np.maximum(scores[mask], np.quantile(scores[mask], CLIPPED_QUANTILE))
            scores[mask] = values - values.mean()
    is_mostly_short = is_short.mean() >= 0.5
    deviation = scores[is_short].std() if is_mostly_short else scores.std() / FULL_RUN_SPREAD
    return np.asarray(scores / max(deviation, 1e-3))
