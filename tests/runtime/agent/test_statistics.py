"""Tests the hysteresis of the drift detector's warnings."""

import logging

from tcc.runtime.agent.statistics import (
    RECOVERY_SECONDS,
    WINDOW_EVENTS,
    CalibratedRate,
    DriftDetector,
)


def test_alternating_rates_give_one_warning(caplog, monkeypatch):
    detector = DriftDetector({"rejected": CalibratedRate(0.1, 0.09, 0.11)})
    monkeypatch.setattr(logging.getLogger("tcc"), "propagate", True)
    caplog.set_level(logging.INFO, "tcc")

    def count_window(rate, time_seconds):
        monkeypatch.setattr("tcc.runtime.agent.statistics.time.monotonic", lambda: time_seconds)
        counts = {"rejected": round(rate * WINDOW_EVENTS)}
        detector.count_events(WINDOW_EVENTS, counts, counts)
        return detector.is_drifting("rejected")

    assert not count_window(0.1, 0)
    for time_seconds in range(0, 200, 2):
        assert count_window(0.5, time_seconds)
        assert count_window(0.1, time_seconds + 1)
    assert not count_window(0.1, 198 + RECOVERY_SECONDS)
    assert count_window(0.5, 199 + RECOVERY_SECONDS)
    prefixes = [message.partition(":")[0] for message in caplog.messages]
    assert prefixes == ["drift", "drift ended", "drift"]
