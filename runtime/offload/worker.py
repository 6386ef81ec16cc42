"""Serves a build's later tiers to every device on its brokers."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from queue import Empty, SimpleQueue
from time import monotonic, sleep

from attrs import define, frozen
from pika.spec import BasicProperties
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tcc.runtime.errors import TccError
from tcc.runtime.offload import queues
from tcc.runtime.offload.address import BrokerAddress
from tcc.runtime.offload.amqp_connection import close_connections
from tcc.runtime.offload.consumer import Consumer, Delivery, Outgoing
from tcc.runtime.offload.tiers import RemoteTiers
from tcc.runtime.offload.wire import InvalidMessageError, MessageCodec, Request

BATCH_BYTES = 512 << 10  # a batch is closed once it reaches this size
BATCH_TIMEOUT_SECONDS = 300.0  # after which the worker stops sending heartbeats
POLL_SECONDS = 0.1
DRAIN_TIMEOUT_SECONDS = 5.0  # for the confirms of the last replies
MAX_DEAD_LETTER_BYTES = 1 << 20
MAX_WARNINGS = 10  # about invalid messages; after that, one whenever their count doubles

log = logging.getLogger(__name__)


@define
class WorkerCounters:
    events: int = 0
    forwarded_events: int = 0
    requests: int = 0
    batches: int = 0
    busy_seconds: float = 0.0
    expired_requests: int = 0
    dead_letters: int = 0


class Worker:
    """Runs the requests from all of `addresses`, so that a device may use any of those brokers."""

    def __init__(self, tiers: RemoteTiers, addresses: Sequence[BrokerAddress]) -> None:
        self.counters = WorkerCounters()
        self._tiers, self._manifest = tiers, tiers.manifest
        self._codec = MessageCodec(tiers.manifest)
        self._inbox: SimpleQueue[Delivery] = SimpleQueue()
        self._busy_since, self._is_stopping = inf, False
        self._consumers = [
            Consumer(tiers, address, self._inbox.put, self._is_responsive) for address in addresses
        ]
        self.connections = [consumer.connection for consumer in self._consumers]

    @property
    def unacked_count(self) -> int:
        return sum(consumer.unacked_count for consumer in self._consumers)

    def stop(self) -> None:
        """Make `run` stop consuming, finish its unacknowledged requests and return. Signal-safe."""
        self._is_stopping = True

    def run(self) -> None:
        for consumer in self._consumers:
            consumer.start_consuming()
        try:
            while not self._is_stopping:
                self._check_connections()
                self._process_deliveries(self._collect_batch())
            self._drain_inbox()
        finally:
            close_connections(self.connections)

    def _is_responsive(self) -> bool:
        return monotonic() - self._busy_since < BATCH_TIMEOUT_SECONDS

    def _check_connections(self) -> None:
        """Raise if a connection's thread failed, or every broker refuses this worker's settings."""
        for connection in self.connections:
            connection.raise_if_failed()
        if all(item.permanent_error and not item.connection_count for item in self.connections):
            raise TccError(self.connections[0].permanent_error)

    def _drain_inbox(self) -> None:
        for consumer in self._consumers:
            consumer.stop_consuming(DRAIN_TIMEOUT_SECONDS)
        while not self._inbox.empty():
            self._process_deliveries(self._collect_batch())
        deadline = monotonic() + DRAIN_TIMEOUT_SECONDS
        for consumer in self._consumers:
            while consumer.unacked_count and consumer.connection.channel and monotonic() < deadline:
                sleep(POLL_SECONDS / 10)

    def _collect_batch(self) -> list[Delivery]:
        """Dequeue deliveries until they total `BATCH_BYTES`, waiting only for the first one."""
        try:
            deliveries = [self._inbox.get(timeout=POLL_SECONDS)]
        except Empty:
            return []
        size_bytes = len(deliveries[0].body)
        while size_bytes < BATCH_BYTES and not self._inbox.empty():
            deliveries.append(self._inbox.get())
            size_bytes += len(deliveries[-1].body)
        return deliveries

    def _process_deliveries(self, deliveries: list[Delivery]) -> None:
        batches: dict[tuple[int, bytes], dict[Delivery, Request]] = defaultdict(dict)
        for delivery in deliveries:
            if not delivery.channel.is_open:
                continue  # the broker has requeued it
            try:
                request = self._decode_delivery(delivery)
            except InvalidMessageError as error:
                self._publish_dead_letter(delivery, str(error))
                continue
            if delivery.has_expired:
                self.counters.expired_requests += 1
                delivery.acknowledge_after([])
            else:
                batches[request.tier, request.thresholds.tobytes()][delivery] = request
        for batch in batches.values():
            self._run_batch(batch)

    def _decode_delivery(self, delivery: Delivery) -> Request:
        request = self._codec.decode_request(delivery.body)
        if request.tier != delivery.tier:
            raise InvalidMessageError(f"it is for tier {request.tier}, expected {delivery.tier}")
        if not isinstance(delivery.properties.reply_to, str):
            raise InvalidMessageError("it has no reply_to property")
        return request

    def _run_batch(self, batch: dict[Delivery, Request]) -> None:
        self._busy_since = start_time = monotonic()
        try:
            outputs = self._tiers.run_requests(list(batch.values()))
        except Exception as error:  # ONNX Runtime's errors share no narrower class
            for delivery, request in batch.items():
                if len(batch) > 1:
                    self._run_batch({delivery: request})
                else:
                    self._publish_dead_letter(delivery, f"the model failed on it: {error}")
            return
        finally:
            self._busy_since = inf
        self.counters.batches += 1
        self.counters.busy_seconds += monotonic() - start_time
        for (delivery, request), (reply, next_request) in zip(batch.items(), outputs, strict=True):
            self.counters.requests += 1
            self.counters.events += len(request.rows)
            reply_to, expiration = delivery.properties.reply_to, delivery.properties.expiration
            messages: list[Outgoing] = [(str(reply_to), self._codec.encode_reply(reply), None)]
            if next_request:
                self.counters.forwarded_events += len(next_request.rows)
                key = queues.get_request_key(self._manifest, next_request.tier)
                properties = BasicProperties(reply_to=reply_to, expiration=expiration)
                messages.append((key, self._codec.encode_request(next_request), properties))
            delivery.acknowledge_after(messages)

    def _publish_dead_letter(self, delivery: Delivery, reason: str) -> None:
        self.counters.dead_letters += 1
        if (count := self.counters.dead_letters) <= MAX_WARNINGS or count.bit_count() == 1:
            log.warning(f"moved invalid message {count:,} to {queues.DEAD_LETTER_QUEUE}: {reason}")
        origin = queues.get_request_key(self._manifest, delivery.tier)
        properties = BasicProperties(headers={"reason": reason[:500], "queue": origin})
        message = queues.DEAD_LETTER_QUEUE, delivery.body[:MAX_DEAD_LETTER_BYTES], properties
        delivery.acknowledge_after([message])


@frozen
class WorkerMetrics(Collector):
    worker: Worker
    build_id: str

    def collect(self) -> Iterator[Metric]:
        counters, connections = self.worker.counters, self.worker.connections
        reconnect_count = sum(connection.reconnect_count for connection in connections)
        ready_count = sum(connection.is_ready for connection in connections)
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        for family, name, description, value in (
            (counter, "events", "Events classified.", counters.events),
            (counter, "passed_on", "Events sent to the next tier.", counters.forwarded_events),
            (counter, "requests", "Requests run.", counters.requests),
            (counter, "batches", "Batches run, each of one request or more.", counters.batches),
            (counter, "busy_seconds", "Time spent in inference.", counters.busy_seconds),
            (counter, "expired", "Requests dropped after their TTL.", counters.expired_requests),
            (counter, "set_aside", "Invalid messages.", counters.dead_letters),
            (counter, "reconnects", "Connections after the first.", reconnect_count),
            (gauge, "held", "Unacknowledged requests.", self.worker.unacked_count),
            (gauge, "connected", "Brokers that accept messages.", ready_count),
        ):
            metric = family(f"tcc_worker_{name}", description, labels=["build"])
            metric.add_metric([self.build_id], value)
            yield metric
