"""Declares tcc's exchange and queues. Every queue is bounded, and durable or exclusive."""

from secrets import token_hex
from typing import Any

from pika.channel import Channel
from pika.spec import BasicProperties

from tcc.runtime.artifact.manifest import Manifest
from tcc.runtime.offload.wire import VERSION

EXCHANGE = "tcc"
DEAD_LETTER_QUEUE = "tcc.set-aside"

REQUEST_LIMITS = {
    "x-max-length": 100_000,
    "x-max-length-bytes": 256 << 20,
    "x-overflow": "reject-publish",
    "x-expires": 3_600_000,  # milliseconds with no worker, after which it is deleted
}
_REPLY_LIMITS = {"x-max-length": 10_000}
_DEAD_LETTER_LIMITS = {"x-max-length": 1000, "x-max-length-bytes": 64 << 20}


def get_request_key(manifest: Manifest, tier: int) -> str:
    """Return a routing key that includes the format and build, so that versions can coexist."""
    return f"tcc.{VERSION}.{manifest.build_id}.{manifest.tiers[tier].name}"


def get_heartbeat_key(manifest: Manifest) -> str:
    return f"tcc.{VERSION}.{manifest.build_id}.alive"


def generate_reply_key() -> str:
    return f"tcc.replies.{token_hex(8)}"


def build_request_properties(reply_key: str, ttl_seconds: float) -> BasicProperties:
    """Return non-persistent properties: the device retains each event until it has a verdict."""
    milliseconds = max(1, int(ttl_seconds * 1000))
    return BasicProperties(reply_to=reply_key, expiration=str(milliseconds))


def declare_request_queue(channel: Channel, manifest: Manifest, tier: int) -> str:
    key = get_request_key(manifest, tier)
    return _declare_queue(channel, key, [key], REQUEST_LIMITS)


def declare_reply_queue(channel: Channel, manifest: Manifest, key: str) -> str:
    """Declare a reply queue and return its name, which is new since the old one may still exist."""
    keys = [key, get_heartbeat_key(manifest)]
    return _declare_queue(channel, generate_reply_key(), keys, _REPLY_LIMITS, exclusive=True)


def declare_dead_letter_queue(channel: Channel) -> str:
    return _declare_queue(channel, DEAD_LETTER_QUEUE, [DEAD_LETTER_QUEUE], _DEAD_LETTER_LIMITS)


def _declare_queue(
    channel: Channel, name: str, keys: list[str], limits: dict[str, Any], *, exclusive: bool = False
) -> str:
    call_options: dict[str, Any] = {"callback": lambda _: None}  # makes pika await each reply
    channel.exchange_declare(EXCHANGE, durable=True, **call_options)
    arguments = {"x-queue-type": "classic", **limits}
    channel.queue_declare(
        name, durable=not exclusive, exclusive=exclusive, arguments=arguments, **call_options
    )
    for key in keys:
        channel.queue_bind(name, EXCHANGE, key, **call_options)
    return name
