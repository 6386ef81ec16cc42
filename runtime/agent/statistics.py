"""The agent's input counters, and its drift detector."""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from math import inf

from attrs import Factory, define, frozen

from tcc.runtime.artifact.manifest import TrackingRule
from tcc.runtime.traffic.skips import CaptureStats

WINDOW_EVENTS = 5000
# Traffic is bursty, so a rate counts as drift only when it is far outside its confidence interval.
LOW_FACTOR, HIGH_FACTOR, MARGIN = 0.5, 1.5, 0.01
RECOVERY_SECONDS = 60  # a warning lasts until its rate has been normal for this long

log = logging.getLogger(__name__)


@define
class InputCounts:
    tally: CaptureStats = Factory(CaptureStats)
    dropped_packets: int = 0  # by the kernel, whose ring was full
    unreadable_rows: int = 0


@frozen
class CalibratedRate:
    """A rate from the build's report, with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def is_consistent_with(self, rate: float) -> bool:
        return self.low * LOW_FACTOR - MARGIN <= rate <= self.high * HIGH_FACTOR + MARGIN


@frozen
class CalibratedRates:
    offloaded: CalibratedRate
    rejected: CalibratedRate


class DriftDetector:
    """Warns when the offload or reject rate of a window of events is far from its calibration.

    Tracking hides drift from the observed rates, so it tests those of the build's own thresholds.
    """

    def __init__(
        self, expected: Mapping[str, CalibratedRate], rule: TrackingRule | None = None
    ) -> None:
        self.expected, self._rule = expected, rule
        self.observed: dict[str, float] = {}
        self.untracked: dict[str, float] = {}
        self._drift_times: dict[str, float] = {}  # of the latest such window, until the drift ends
        self._excess_times: dict[str, float] = {}  # likewise, for a rate over its limit
        self._event_count, self._counts, self._untracked_counts = 0, Counter[str](), Counter[str]()

    def is_drifting(self, name: str) -> bool:
        return name in self._drift_times

    def count_events(
        self, event_count: int, counts: Mapping[str, int], untracked_counts: Mapping[str, int]
    ) -> None:
        self._event_count += event_count
        self._counts.update(counts)
        self._untracked_counts.update(untracked_counts)
        if self._event_count < WINDOW_EVENTS:
            return
        self.observed, self.untracked = (
            {name: totals[name] / self._event_count for name in self.expected}
            for totals in (self._counts, self._untracked_counts)
        )
        for name, rate in self.untracked.items():
            self._check_rate(name, rate, self.expected[name])
        if self._rule and self._rule.benign is not None:
            self._check_limits(self._rule)
        self._event_count, self._counts, self._untracked_counts = 0, Counter(), Counter()

    def _check_rate(self, name: str, rate: float, expected: CalibratedRate) -> None:
        outcome = f"would have been {name} without tracking" if self._rule else f"were {name}"
        description = f"{rate:.1%} of the last {self._event_count:,} events {outcome}"
        now = time.monotonic()
        if not expected.is_consistent_with(rate):
            if name not in self._drift_times:
                log.warning(
                    f"drift: {description}, and the build was calibrated to {expected.value:.1%}. "
                    "Label a sample of this traffic, and check it with `tcc eval`"
                )
            self._drift_times[name] = now
        elif now - self._drift_times.get(name, inf) >= RECOVERY_SECONDS:
            del self._drift_times[name]
            log.info(f"drift ended: {description}")

    def _check_limits(self, rule: TrackingRule) -> None:
        now = time.monotonic()
        for name, limit in sorted(rule.limits.items()):
            if (rate := self._counts[name] / self._event_count) > limit + MARGIN:
                if name not in self._excess_times:
                    log.warning(
                        f"{rate:.1%} of the last {self._event_count:,} events were {name}, over "
                        f"the limit of {limit:.1%}: the `false_alarms` limit takes priority, so "
                        "tracking does not lower the thresholds of alerts"
                    )
                self._excess_times[name] = now
            elif now - self._excess_times.get(name, inf) >= RECOVERY_SECONDS:
                del self._excess_times[name]
