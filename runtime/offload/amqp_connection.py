"""A RabbitMQ connection that reconnects automatically.

It runs on a dedicated thread, so that neither slow inference nor idleness delays heartbeats.
"""

import logging
import ssl
from collections.abc import Callable, Sequence
from random import uniform
from threading import Thread
from typing import Any

import pika
from pika.adapters.select_connection import IOLoop
from pika.channel import Channel
from pika.spec import Basic, BasicProperties

from tcc.runtime.errors import TccError
from tcc.runtime.offload.address import BrokerAddress, TlsFiles
from tcc.runtime.offload.queues import EXCHANGE

MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.1, 3.0
CONNECT_TIMEOUT_SECONDS = 10.0
CLOSE_TIMEOUT_SECONDS = 1.0  # a stalled connection or an alarm blocks a graceful close

_PERMANENT_ERRORS = {  # errors that a retry cannot fix
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not trusted",
    "ACCESS_REFUSED": "it refused the user, the password or their permissions",
    "NOT_ALLOWED": "the virtual host does not exist, or is closed to this user",
}
_TRANSIENT_ERRORS = {
    "HeartbeatTimeout": "its heartbeat timed out",
    "Timeout": "the connection timed out",
    "FrameTooLarge": "that port does not accept plain AMQP. A TLS port needs amqps://",
    "WRONG_VERSION_NUMBER": "that port does not accept TLS",
}

log = logging.getLogger(__name__)


class AmqpConnection:
    """Maintains a broker connection, and calls `on_open` to set up each new channel.

    `call_later` and `publish_message` are only for the connection's own thread.
    """

    def __init__(self, address: BrokerAddress, on_open: Callable[[Channel], None]) -> None:
        self.channel: Channel | None = None
        self.is_blocked = False
        self.connection_count = 0
        self.permanent_error: str | None = None
        self.address, self._on_open = address, on_open
        self._parameters = _build_parameters(address)
        self._loop = IOLoop()
        self._connection: pika.SelectConnection | None = None
        self._unconfirmed: dict[int, Callable[[bool], None]] = {}
        self._publish_count = 0
        self._backoff_seconds = MIN_BACKOFF_SECONDS
        self._last_error: str | None = None  # as last logged
        self._cause: str | None = None  # of a close that this client initiated
        self._is_closing = False
        self._failure: BaseException | None = None
        self._thread = Thread(target=self._run_loop, name="AMQP connection", daemon=True)

    @property
    def is_ready(self) -> bool:
        return self.channel is not None and not self.is_blocked

    @property
    def reconnect_count(self) -> int:
        return max(0, self.connection_count - 1)

    def start_thread(self) -> None:
        self.post_callback(self._open_connection)
        self._thread.start()

    def post_callback(self, callback: Callable[[], None]) -> None:
        self._loop.add_callback_threadsafe(callback)

    def raise_if_failed(self) -> None:
        """Raise the exception that terminated the connection's thread, if any."""
        if self._failure:
            raise self._failure

    def begin_closing(self) -> None:
        self.post_callback(self._close_connection)

    def wait_until_closed(self) -> None:
        self._thread.join()

    def call_later(self, delay_seconds: float, callback: Callable[[], None]) -> None:
        self._loop.call_later(delay_seconds, callback)

    def publish_message(
        self,
        routing_key: str,
        body: bytes,
        properties: BasicProperties | None = None,
        on_confirm: Callable[[bool], None] = lambda is_acked: None,
        *,
        mandatory: bool = False,
    ) -> None:
        """Publish a message. `on_confirm` gets the ack or nack, unless the connection fails."""
        if self.channel is not None:
            self.channel.basic_publish(EXCHANGE, routing_key, body, properties, mandatory)
            self._publish_count += 1
            self._unconfirmed[self._publish_count] = on_confirm

    def _run_loop(self) -> None:
        try:
            self._loop.start()
        except BaseException as error:
            self._failure = error
        finally:
            self.channel = None
            self._loop.close()

    def _open_connection(self) -> None:
        self._connection = pika.SelectConnection(
            self._parameters, self._on_connection, self._on_close, self._on_close, self._loop
        )

    def _on_connection(self, connection: Any) -> None:
        connection.add_on_connection_blocked_callback(lambda *_: self._on_alarm(is_blocked=True))
        connection.add_on_connection_unblocked_callback(lambda *_: self._on_alarm(is_blocked=False))
        connection.channel(on_open_callback=self._on_channel)

    def _on_channel(self, channel: Channel) -> None:
        channel.add_on_close_callback(
            lambda _, error: self._reset_connection(_describe_error(error))
        )
        channel.add_on_cancel_callback(lambda _: self._reset_connection("a queue was deleted"))
        channel.add_on_return_callback(lambda *_: self._reset_connection("a queue was deleted"))
        self._on_open(channel)
        # The broker answers in order, so this succeeds only once all the declarations have.
        channel.confirm_delivery(self._on_confirm, lambda _: self._on_ready(channel))

    def _on_ready(self, channel: Channel) -> None:
        log.info(f"connected to the broker at {self.address}")
        self.channel, self.permanent_error, self._last_error = channel, None, None
        self._backoff_seconds = MIN_BACKOFF_SECONDS
        self.connection_count += 1

    def _on_confirm(self, frame: Any) -> None:
        last_tag, is_acked = frame.method.delivery_tag, isinstance(frame.method, Basic.Ack)
        tags = list(self._unconfirmed) if frame.method.multiple else [last_tag]
        for tag in tags:
            if tag <= last_tag and (on_confirm := self._unconfirmed.pop(tag, None)):
                on_confirm(is_acked)

    def _on_alarm(self, *, is_blocked: bool) -> None:
        self.is_blocked = is_blocked
        if is_blocked:
            log.warning("the broker has a memory or disk alarm, and blocks publishing")
        else:
            log.info("the broker's alarm has cleared")

    def _reset_connection(self, cause: str) -> None:
        self.channel = None
        if self._connection and self._connection.is_open:
            self._cause = cause
            self._connection.close()

    def _on_close(self, _: object, error: BaseException) -> None:
        self.channel, self.is_blocked, self._publish_count, self._unconfirmed = None, False, 0, {}
        if self._is_closing:
            self._loop.stop()
            return
        cause, self._cause = self._cause or _describe_error(error), None
        message = f"no connection to the broker at {self.address}: {cause}"
        if cause.startswith(tuple(_PERMANENT_ERRORS.values())):
            self.permanent_error = message
        if message != self._last_error:
            self._last_error = message
            log.warning(message)
        self.call_later(self._backoff_seconds * uniform(0.5, 1), self._open_connection)
        self._backoff_seconds = min(2 * self._backoff_seconds, MAX_BACKOFF_SECONDS)

    def _close_connection(self) -> None:
        self._is_closing, self.channel = True, None
        if self._connection and self._connection.is_open:
            self._connection.close()
            self.call_later(CLOSE_TIMEOUT_SECONDS, self._loop.stop)
        else:
            self._loop.stop()


def close_connections(connections: Sequence[AmqpConnection]) -> None:
    """Close `connections` concurrently, so that stalled ones share one timeout."""
    for connection in connections:
        connection.begin_closing()
    for connection in connections:
        connection.wait_until_closed()


def _build_parameters(address: BrokerAddress) -> pika.ConnectionParameters:
    ssl_context = _create_ssl_context(address.tls) if address.tls else None
    return pika.ConnectionParameters(
        host=address.host,
        port=address.port,
        virtual_host=address.virtual_host,
        credentials=pika.PlainCredentials(address.user, address.password),
        heartbeat=address.heartbeat_seconds,
        ssl_options=pika.SSLOptions(ssl_context, address.host) if ssl_context else None,
        socket_timeout=CONNECT_TIMEOUT_SECONDS / 2,
        stack_timeout=CONNECT_TIMEOUT_SECONDS,
    )


def _create_ssl_context(tls: TlsFiles) -> ssl.SSLContext:
    """Return a context that verifies the certificate and its host name."""
    try:
        context = ssl.create_default_context(cafile=tls.cacertfile)
        if tls.certfile:
            context.load_cert_chain(tls.certfile, tls.keyfile, password="")
    except OSError as error:
        paths = " or ".join(filter(None, (tls.cacertfile, tls.certfile, tls.keyfile)))
        reason = "it is not unencrypted PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise TccError(f"cannot load {paths}: {reason}") from None
    return context


def _describe_error(error: BaseException) -> str:
    """Describe the root cause of `error`, which pika wraps once for each connection step."""
    causes = [*getattr(error, "exceptions", ()), getattr(error, "exception", None), *error.args]
    causes.append(error.__cause__)
    if inner_error := next((cause for cause in causes if isinstance(cause, BaseException)), None):
        return _describe_error(inner_error)
    for marker, description in (_PERMANENT_ERRORS | _TRANSIENT_ERRORS).items():
        if marker in repr(error):
            detail = getattr(error, "verify_message", None) or getattr(error, "reply_text", None)
            return f"{description} ({detail})" if detail else description
    text = getattr(error, "strerror", None) or getattr(error, "reply_text", None)
    return text or str(error) or type(error).__name__
