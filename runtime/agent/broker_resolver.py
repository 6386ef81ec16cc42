"""Resolves the brokers' names, so that a live capture can exclude their traffic.

Each offload would otherwise create an event. The address must match as well as the port, so that
no other host can evade classification.
"""

import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from threading import Event, Lock, Thread

from tcc.runtime.offload.address import BrokerAddress

RESOLVE_INTERVAL_SECONDS = 30
RESOLVE_TIMEOUT_SECONDS = 0.5


class BrokerResolver:
    """Keeps in `endpoints` every IP address and port that one of `brokers` has resolved to."""

    def __init__(self, brokers: Sequence[BrokerAddress]) -> None:
        self.endpoints: frozenset[tuple[str, int]] = frozenset()
        self._lock, deadline = Lock(), time.monotonic() + RESOLVE_TIMEOUT_SECONDS
        first_attempts = {broker: Event() for broker in brokers}
        for arguments in first_attempts.items():
            Thread(target=self._run_resolver, args=arguments, name="resolver", daemon=True).start()
        for first_attempt in first_attempts.values():
            first_attempt.wait(deadline - time.monotonic())

    def _run_resolver(self, broker: BrokerAddress, first_attempt: Event) -> None:
        """Resolve `broker` repeatedly, since the lookup may fail at first or its result change."""
        while True:
            with suppress(OSError):
                results = socket.getaddrinfo(broker.host, broker.port, type=socket.SOCK_STREAM)
                hosts = [str(address[0]).partition("%")[0] for *_, address in results]
                with self._lock:
                    self.endpoints |= {(host, broker.port) for host in hosts}
            first_attempt.set()
            time.sleep(RESOLVE_INTERVAL_SECONDS)
