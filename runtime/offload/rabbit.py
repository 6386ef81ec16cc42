"""Sends a device's requests to workers through RabbitMQ, and fails over between brokers."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from threading import Lock

from pika.channel import Channel

from tcc.runtime.artifact.manifest import Manifest
from tcc.runtime.offload import queues
from tcc.runtime.offload.address import BrokerAddress
from tcc.runtime.offload.amqp_connection import AmqpConnection, close_connections
from tcc.runtime.offload.batching import FIRST_REMOTE_TIER
from tcc.runtime.offload.transport import TransportListener
from tcc.runtime.offload.wire import InvalidMessageError, MessageCodec, Request

MAX_UNCONFIRMED_BYTES = 1 << 20  # bounds the send buffer when the link is slow
TICK_SECONDS = 0.25
FAILOVER_SECONDS = 2.5  # without a worker's heartbeat, which is sent every second

log = logging.getLogger(__name__)


class RabbitTransport:
    """Stays connected to every broker, and sends through one until it fails or has no workers."""

    def __init__(self, manifest: Manifest, addresses: Sequence[BrokerAddress]) -> None:
        self._links = [BrokerLink(manifest, address) for address in addresses]
        self._active_link = self._links[0]

    @property
    def is_connected(self) -> bool:
        return self._active_link.connection.is_ready

    @property
    def has_workers(self) -> bool:
        return any(link.has_workers for link in self._links)

    @property
    def reconnect_count(self) -> int:
        return sum(link.connection.reconnect_count for link in self._links)

    def start_listening(self, listener: TransportListener) -> None:
        self._listener = listener
        for link in self._links:
            link.start_listening(listener, partial(self._on_reconnect, link))

    def select_route(self) -> None:
        current = self._active_link
        for link in self._links:
            link.connection.raise_if_failed()
        # A broker that merely accepts messages is still better than one that does not.
        best = max((current, *self._links), key=lambda x: (x.has_workers, x.connection.is_ready))
        if best is not current:
            if current.connection.connection_count:
                addresses = current.connection.address, best.connection.address
                log.warning("failing over from the broker at {} to {}".format(*addresses))
            self._active_link = best
            self._listener.on_loss(None)

    def send_request(self, request: Request, ttl_seconds: float) -> int | None:
        return self._active_link.send_request(request, ttl_seconds)

    def get_heartbeat_age(self, tier: int) -> float:
        return min(link.heartbeat_ages[tier] for link in self._links)

    def close(self) -> None:
        close_connections([link.connection for link in self._links])

    def _on_reconnect(self, link: "BrokerLink") -> None:
        if link is self._active_link:
            self._listener.on_loss(None)


class BrokerLink:
    """A device's connection to one broker."""

    def __init__(self, manifest: Manifest, address: BrokerAddress) -> None:
        self.connection = AmqpConnection(address, self._on_open)
        self.heartbeat_ages = [0.0] * len(manifest.tiers)
        self._manifest, self._codec = manifest, MessageCodec(manifest)
        self._reply_key = queues.generate_reply_key()
        self._heard_tiers: set[int] = set()  # on this connection
        self._unconfirmed: dict[int, int] = {}  # bytes, by ticket
        self._lock = Lock()  # guards `_unconfirmed`
        self._has_warned = False

    @property
    def has_workers(self) -> bool:
        """Whether every later tier has recently been heard from, through this broker."""
        return self.connection.is_ready and all(
            tier in self._heard_tiers and self.heartbeat_ages[tier] < FAILOVER_SECONDS
            for tier in range(FIRST_REMOTE_TIER, len(self.heartbeat_ages))
        )

    def start_listening(
        self, listener: TransportListener, on_reconnect: Callable[[], None]
    ) -> None:
        self._listener, self._on_reconnect = listener, on_reconnect
        self.connection.call_later(TICK_SECONDS, self._advance_heartbeat_ages)
        self.connection.start_thread()

    def send_request(self, request: Request, ttl_seconds: float) -> int | None:
        with self._lock:
            is_full = sum(self._unconfirmed.values()) >= MAX_UNCONFIRMED_BYTES
            if is_full or not self.connection.is_ready:
                return None
            body = self._codec.encode_request(request)
            self._unconfirmed[request.ticket] = len(body)
        key = queues.get_request_key(self._manifest, request.tier)
        properties = queues.build_request_properties(self._reply_key, ttl_seconds)
        on_confirm = partial(self._on_confirm, request.ticket)
        publish = partial(self.connection.publish_message, mandatory=True)
        self.connection.post_callback(partial(publish, key, body, properties, on_confirm))
        return len(body)

    def _advance_heartbeat_ages(self) -> None:
        """Add `TICK_SECONDS` to each heartbeat age, so that time spent suspended is excluded."""
        self.heartbeat_ages = [seconds + TICK_SECONDS for seconds in self.heartbeat_ages]
        self.connection.call_later(TICK_SECONDS, self._advance_heartbeat_ages)

    def _on_open(self, channel: Channel) -> None:
        if len(self._manifest.tiers) > FIRST_REMOTE_TIER:
            queues.declare_request_queue(channel, self._manifest, FIRST_REMOTE_TIER)
        name = queues.declare_reply_queue(channel, self._manifest, self._reply_key)
        channel.basic_consume(name, lambda *message: self._on_message(message[-1]), auto_ack=True)
        with self._lock:
            self._unconfirmed.clear()
        self._heard_tiers.clear()
        self._on_reconnect()

    def _on_confirm(self, ticket: int, is_acked: bool) -> None:
        with self._lock:
            self._unconfirmed.pop(ticket, None)
        if not is_acked:
            self._listener.on_loss(ticket)

    def _on_message(self, body: bytes) -> None:
        try:
            reply = self._codec.decode_reply(body)
        except InvalidMessageError as error:
            if not self._has_warned:
                log.warning(f"ignoring an invalid reply, and any further ones: {error}")
            self._has_warned = True
            return
        self.heartbeat_ages[reply.tier] = 0
        self._heard_tiers.add(reply.tier)
        if reply.ticket:
            self._listener.on_reply(reply)
