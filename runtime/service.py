"""Logging, graceful shutdown and Prometheus metrics for long-running commands."""

import logging
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tcc.runtime.errors import TccError

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

LOOPBACK = "127.0.0.1"
LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


@contextmanager
def log_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("tcc"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_LogFormatter())
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def handle_stop_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Call `stop` on SIGTERM or SIGINT, and yield the list of received signals.

    A second SIGINT raises `KeyboardInterrupt`.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _frame: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        received_signals.append(signal_number)
        stop()

    previous_handlers = [signal.signal(signal_number, handle_signal) for signal_number in _SIGNALS]
    try:
        yield received_signals
    finally:
        for signal_number, handler in zip(_SIGNALS, previous_handlers, strict=True):
            signal.signal(signal_number, handler)


@contextmanager
def serve_metrics(address: str | None) -> Iterator["CollectorRegistry"]:
    """Yield a Prometheus registry that is served at `address`, unless that is None.

    `address` is HOST:PORT, or PORT for loopback.
    """
    from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

    registry = CollectorRegistry()
    if address is None:
        yield registry
        return
    ProcessCollector(registry=registry)
    host, port = _parse_host_and_port(address)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise TccError(f"cannot serve metrics on {address}: {error}") from None
    try:
        yield registry
    finally:
        server.shutdown()
        server.server_close()


def _parse_host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 1 << 16:
        raise TccError(f"--metrics must be a port from 1 to 65535, or HOST:PORT, got {address!r}")
    return host.strip("[]") or LOOPBACK, int(port)
