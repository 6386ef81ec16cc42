"""Forecasts a detector's precision and daily alerts, at a stated prevalence of attacks."""

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.errors import TccError

Mask = NDArray[np.bool_]


@frozen
class Estimate:
    """A quantity with a 95% confidence interval. `value` is None if the data gives only a bound."""

    value: float | None
    low: float
    high: float

    def scale(self, factor: float) -> "Estimate":
        value = None if self.value is None else self.value * factor
        return Estimate(value, self.low * factor, self.high * factor)


@frozen(kw_only=True)
class AlertForecast:
    prevalence: float  # the fraction of events that are attacks
    events_per_day: float | None
    benign_rows: int
    false_alerts: int
    attack_rows: int
    true_alerts: int
    false_alarm_rate: Estimate
    detection_rate: Estimate | None  # None without attack rows
    precision: Estimate | None
    false_alerts_per_day: Estimate | None = None
    true_alerts_per_day: Estimate | None = None


def forecast_alerts(
    is_attack: Mask,
    is_alert: Mask,
    row_ids: NDArray[np.intp],
    prevalence: float,
    events_per_day: float | None = None,
) -> AlertForecast:
    """Extrapolate labelled alerts to other traffic. `row_ids` are equal for identical rows."""
    if is_attack.all():
        raise TccError("--prevalence requires benign rows to count false alerts, got none")
    benign, attacks = ((is_alert[mask], row_ids[mask]) for mask in (~is_attack, is_attack))
    false_rate, true_rate, precision = _estimate_rate(*benign), None, None
    if not false_rate.value:  # a rate of 0 would imply a precision of 100%
        false_rate = Estimate(None, false_rate.low, false_rate.high)

    def compute_precision(detected: float, false_alarms: float) -> float:
        true_fraction = prevalence * detected
        return true_fraction and true_fraction / (true_fraction + (1 - prevalence) * false_alarms)

    if is_attack.any():
        true_rate = _estimate_rate(*attacks)
        # Two 97.5% intervals hold together with a probability of at least 95%.
        true_bounds, false_bounds = (_estimate_rate(*rows, 0.975) for rows in (attacks, benign))
        precision = Estimate(
            false_rate.value and compute_precision(true_rate.value or 0.0, false_rate.value),
            compute_precision(true_bounds.low, false_bounds.high),
            compute_precision(true_bounds.high, false_bounds.low),
        )
    false_count = true_count = None
    if events_per_day is not None:
        false_count = false_rate.scale(events_per_day * (1 - prevalence))
        true_count = true_rate and true_rate.scale(events_per_day * prevalence)
    return AlertForecast(
        prevalence=prevalence,
        events_per_day=events_per_day,
        benign_rows=len(benign[0]),
        false_alerts=int(benign[0].sum()),
        attack_rows=len(attacks[0]),
        true_alerts=int(attacks[0].sum()),
        false_alarm_rate=false_rate,
        detection_rate=true_rate,
        precision=precision,
        false_alerts_per_day=false_count,
        true_alerts_per_day=true_count,
    )


def _estimate_rate(flags: Mask, row_ids: NDArray[np.intp], level: float = 0.95) -> Estimate:
    """Return the mean of `flags`, with a Clopper-Pearson interval whose trials are distinct rows.

    A Wilson interval would be too narrow for a few alerts.
    """
    from scipy.special import betaincinv

    rate, trials, tail = float(flags.mean()), len(np.unique(row_ids)), (1 - level) / 2
    hits, misses = rate * trials, (1 - rate) * trials
    low = float(betaincinv(hits, misses + 1, tail)) if hits else 0.0
    high = float(betaincinv(hits + 1, misses, 1 - tail)) if misses else 1.0
    return Estimate(rate, low, high)
