"""Selects the accepted verdicts of chosen classes, and sends them to a file or to syslog.

A rejected event never alerts as its class, regardless of the cause. The `false_alarms` limit counts
accepted verdicts, so this keeps the alert rate within it during an outage too. In a build with
`unknown`, the pseudo-class `unknown` selects the events of no known class.
"""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from threading import Lock, Timer

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.agent.destinations import (
    Destination,
    FileDestination,
    LineQueue,
    SyslogDestination,
    get_syslog_socket,
)
from tcc.runtime.errors import TccError
from tcc.runtime.inference.verdicts import Verdicts
from tcc.runtime.inputs.label_normalization import normalize_label

UNKNOWN_CLASS = "unknown"
RETRY_SECONDS = 1.0
CLOSE_TIMEOUT_SECONDS = 2.0
MAX_QUEUED_ALERTS = 50_000  # about 20 MB

log = logging.getLogger(__name__)


@frozen(eq=False)
class AlertRule:
    """Decides which of one build's verdicts alert."""

    is_alert_class: NDArray[np.bool_]  # by class index
    includes_unknown: bool

    def find_alerts(self, verdicts: Verdicts) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return masks of the verdicts that alert, and of those that a rejection suppresses."""
        has_alert_class = self.is_alert_class[verdicts.predicted]
        is_alert = has_alert_class & ~verdicts.rejected | verdicts.unknown & self.includes_unknown
        return is_alert, has_alert_class & ~is_alert


def create_alert_rule(
    alert_classes: Sequence[str], classes: Sequence[str], detects_unknown: bool = False
) -> AlertRule:
    names = [*classes, UNKNOWN_CLASS] if detects_unknown else classes
    is_alert_class = np.zeros(len(names), np.bool_)
    is_alert_class[[_find_class_index(name, names) for name in alert_classes]] = True
    return AlertRule(is_alert_class, UNKNOWN_CLASS in map(normalize_label, alert_classes))


class AlertSender:
    """Sends alerts to `destination`: a file, `syslog` or `syslog:SOCKET`. Close it after use.

    A destination that fails never stops the agent: its alerts are queued and retried in order.
    """

    def __init__(self, destination: str) -> None:
        self.lost_count = self.suppressed_count = 0
        self.destination = _open_destination(destination)
        self.queue, self._lock = LineQueue(self.destination), Lock()
        self._retry_timer: Timer | None = None

    @property
    def sent_count(self) -> int:
        return self.queue.sent_count

    def limit_alerts(self, alerts: Sequence[bytes]) -> bytes:
        """Return those of `alerts` that fit in the queue, and count the others as lost."""
        with self._lock:
            # Only a failing destination has a queue, so a large batch alone loses nothing.
            capacity = max(MAX_QUEUED_ALERTS - self.queue.queued_count, 0)
            capacity = capacity if self.queue.queued_count else len(alerts)
            self._count_losses(len(alerts[capacity:]), f"{MAX_QUEUED_ALERTS:,} are already queued")
            return b"".join(alerts[:capacity])

    def send_lines(self, lines: bytes) -> None:
        with self._lock:
            self.queue.add_lines(lines)
            if not self._retry_timer and (error := self._flush_queue()):
                name = self.destination.name
                log.warning(f"cannot send alerts to {name}, so they are queued: {error}")
                self._schedule_retry()

    def close(self, is_queue_saved: bool = False) -> None:
        """Retry queued alerts for `CLOSE_TIMEOUT_SECONDS`. Unless saved, the rest are lost."""
        with self._lock:
            if self._retry_timer:
                self._retry_timer.cancel()
            self._retry_timer = None
            deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
            while (error := self._flush_queue()) and time.monotonic() < deadline:
                time.sleep(CLOSE_TIMEOUT_SECONDS / 10)
            if error and is_queue_saved:
                log.warning(f"{self.queue.queued_count:,} alerts stay queued for the next run")
            elif error:
                self._count_losses(self.queue.queued_count, str(error))

    def _count_losses(self, alert_count: int, reason: str) -> None:
        if alert_count and not self.lost_count:
            log.warning(f"alerts to {self.destination.name} are being lost: {reason}")
        self.lost_count += alert_count

    def _schedule_retry(self) -> None:
        self._retry_timer = Timer(RETRY_SECONDS, self._retry_queue)
        self._retry_timer.daemon = True
        self._retry_timer.start()

    def _retry_queue(self) -> None:
        with self._lock:
            if self._retry_timer and self._flush_queue():  # `close` removes the timer
                self._schedule_retry()
            else:
                self._retry_timer = None

    def _flush_queue(self) -> OSError | None:
        try:
            self.queue.flush()
        except OSError as error:
            return error
        return None


def _open_destination(destination: str) -> Destination:
    socket_path = get_syslog_socket(destination)
    try:
        if socket_path:
            return SyslogDestination(socket_path)
        return FileDestination(destination, Path(destination))
    except OSError as error:
        name = socket_path or destination
        raise TccError(f"cannot send alerts to {name}: {error.strerror}") from None


def _find_class_index(name: str, classes: Sequence[str]) -> int:
    indices = {normalize_label(class_name): index for index, class_name in enumerate(classes)}
    if normalize_label(name) not in indices:
        raise TccError(f"--alert must be one of the classes ({', '.join(classes)}), got {name!r}")
    return classes.index(name) if name in classes else indices[normalize_label(name)]
