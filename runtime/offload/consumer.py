"""A worker's side of one broker: receives requests, and sends replies and heartbeats."""

from collections.abc import Callable
from functools import partial
from threading import Event
from time import monotonic

from attrs import frozen
from pika.channel import Channel
from pika.spec import Basic, BasicProperties

from tcc.runtime.offload import queues
from tcc.runtime.offload.address import BrokerAddress
from tcc.runtime.offload.amqp_connection import AmqpConnection
from tcc.runtime.offload.tiers import RemoteTiers
from tcc.runtime.offload.wire import MessageCodec, create_heartbeat

PREFETCH = 32  # unacknowledged requests for each tier
HEARTBEAT_SECONDS = 1.0
RETRY_SECONDS = 0.2
READY_POLL_SECONDS = 0.01

Outgoing = tuple[str, bytes, BasicProperties | None]  # a key, a body and its properties


@frozen(eq=False)
class Delivery:
    consumer: "Consumer"
    channel: Channel
    tag: int
    tier: int
    properties: BasicProperties
    body: bytes
    receive_time: float

    @property
    def has_expired(self) -> bool:
        """Whether the TTL has passed, so that the device has fallen back or resent the request."""
        ttl_ms = self.properties.expiration
        return ttl_ms is not None and monotonic() - self.receive_time > int(ttl_ms) / 1000

    def acknowledge_after(self, messages: list[Outgoing]) -> None:
        """Publish `messages` on this request's broker, and then acknowledge the request."""
        self.consumer.connection.post_callback(
            partial(self.consumer.publish_and_ack, self, messages)
        )


class Consumer:
    """Passes each request to `on_delivery`, and sends heartbeats while `is_responsive()`."""

    def __init__(
        self,
        tiers: RemoteTiers,
        address: BrokerAddress,
        on_delivery: Callable[[Delivery], None],
        is_responsive: Callable[[], bool],
    ) -> None:
        self.connection = AmqpConnection(address, self._on_open)
        self._tiers, self._manifest = tiers, tiers.manifest
        self._on_delivery, self._is_responsive = on_delivery, is_responsive
        self._unacked: set[Delivery] = set()  # changed only on the connection's thread
        self._cancelled = Event()

    @property
    def unacked_count(self) -> int:
        return len(self._unacked)

    def start_consuming(self) -> None:
        self.connection.call_later(HEARTBEAT_SECONDS, self._send_heartbeats)
        self.connection.start_thread()

    def stop_consuming(self, timeout_seconds: float) -> None:
        self.connection.post_callback(self._cancel_consumers)
        self._cancelled.wait(timeout_seconds)

    # The remaining methods run on the connection's thread.

    def _on_open(self, channel: Channel) -> None:
        self._unacked.clear()
        queues.declare_dead_letter_queue(channel)
        channel.basic_qos(prefetch_count=PREFETCH)
        for tier in range(min(self._tiers.models), len(self._manifest.tiers)):
            name = queues.declare_request_queue(channel, self._manifest, tier)
            if tier in self._tiers.models and not self._cancelled.is_set():
                channel.basic_consume(name, partial(self._on_message, tier))

    def _on_message(
        self,
        tier: int,
        channel: Channel,
        method: Basic.Deliver,
        properties: BasicProperties,
        body: bytes,
    ) -> None:
        tag = method.delivery_tag or 0
        delivery = Delivery(self, channel, tag, tier, properties, body, monotonic())
        self._unacked.add(delivery)
        self._on_delivery(delivery)

    def publish_and_ack(self, delivery: Delivery, messages: list[Outgoing]) -> None:
        """Publish each message, retrying after a nack, and then acknowledge `delivery`."""
        if not delivery.channel.is_open:
            return
        if self.connection.channel is None:  # deliveries can arrive before it is ready
            retry = partial(self.publish_and_ack, delivery, messages)
            self.connection.call_later(READY_POLL_SECONDS, retry)
        elif messages:
            on_confirm = partial(self._on_confirm, delivery, messages)
            self.connection.publish_message(*messages[0], on_confirm)
        else:
            delivery.channel.basic_ack(delivery.tag)
            self._unacked.discard(delivery)

    def _on_confirm(self, delivery: Delivery, messages: list[Outgoing], is_acked: bool) -> None:
        if is_acked or delivery.has_expired:
            self.publish_and_ack(delivery, messages[1:])
        else:
            retry = partial(self.publish_and_ack, delivery, messages)
            self.connection.call_later(RETRY_SECONDS, retry)

    def _send_heartbeats(self) -> None:
        if self.connection.is_ready and self._is_responsive():
            for tier in self._tiers.models:
                body = MessageCodec(self._manifest).encode_reply(create_heartbeat(tier))
                self.connection.publish_message(queues.get_heartbeat_key(self._manifest), body)
        self.connection.call_later(HEARTBEAT_SECONDS, self._send_heartbeats)

    def _cancel_consumers(self) -> None:
        if channel := self.connection.channel:
            for tag in channel.consumer_tags:
                channel.basic_cancel(tag)
        self._cancelled.set()
