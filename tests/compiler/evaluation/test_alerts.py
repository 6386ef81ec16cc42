import numpy as np
import pytest
from scipy.stats import binomtest

from tcc.compiler.evaluation.alerts import forecast_alerts
from tcc.runtime.errors import TccError

ROWS = np.arange(1200)
IS_ATTACK = ROWS >= 1000


def test_forecast_applies_bayes_rule_with_exact_intervals():
    forecast = forecast_alerts(IS_ATTACK, (ROWS < 10) | (ROWS >= 1020), ROWS, 0.001, 1e6)
    assert forecast.precision.value == pytest.approx(900 / (900 + 9990))
    assert forecast.true_alerts_per_day.value == pytest.approx(900)
    false_alerts, (low, high) = forecast.false_alerts_per_day, binomtest(10, 1000).proportion_ci()
    expected = [9990, 999_000 * low, 999_000 * high]
    assert [false_alerts.value, false_alerts.low, false_alerts.high] == pytest.approx(expected)
    assert forecast.precision.low < 900 / (900 + false_alerts.high)
    assert forecast.precision.high > 900 / (900 + false_alerts.low)


def test_no_false_alert_gives_only_bounds():
    forecast = forecast_alerts(IS_ATTACK, IS_ATTACK, ROWS, 0.001, 1e6)
    assert forecast.precision.value is None
    assert forecast.false_alerts_per_day.value is None
    assert forecast.false_alarm_rate.high == pytest.approx(1 - 0.025 ** (1 / 1000))
    assert forecast.precision.low < 0.2


def test_identical_rows_count_as_one_trial():
    forecast = forecast_alerts(IS_ATTACK, IS_ATTACK, ROWS // 100, 0.001)
    assert forecast.false_alarm_rate.high == pytest.approx(1 - 0.025 ** (1 / 10))


def test_forecast_needs_benign_rows_but_no_attacks():
    forecast = forecast_alerts(ROWS < 0, ROWS < 12, ROWS, 0.5, 1000)
    assert (forecast.false_alerts_per_day.value, forecast.precision) == (5, None)
    with pytest.raises(TccError, match="requires benign rows"):
        forecast_alerts(ROWS >= 0, ROWS < 12, ROWS, 0.5)
