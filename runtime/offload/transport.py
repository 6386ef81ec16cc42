"""The interface between a device and the later tiers."""

from typing import Protocol

from tcc.runtime.offload.wire import Reply, Request


class TransportListener(Protocol):
    """Receives replies and loss notifications from a transport, on any thread."""

    def on_reply(self, reply: Reply) -> None: ...

    def on_loss(self, ticket: int | None) -> None:
        """Schedule a resend of the request `ticket`, or of all pending requests if it is None."""


class Transport(Protocol):
    """An unreliable channel: a request may get one reply, several or none."""

    @property
    def is_connected(self) -> bool: ...

    @property
    def has_workers(self) -> bool:
        """Whether a worker for every later tier has recently been heard from."""

    @property
    def reconnect_count(self) -> int: ...

    def start_listening(self, listener: TransportListener) -> None: ...

    def select_route(self) -> None:
        """Fail over if necessary, and report the loss of pending requests. Call it regularly."""

    def send_request(self, request: Request, ttl_seconds: float) -> int | None:
        """Send `request` without blocking. Return its size in bytes, or None if it was not sent."""

    def get_heartbeat_age(self, tier: int) -> float:
        """Return the seconds since the last message from a worker for `tier`."""

    def close(self) -> None: ...
