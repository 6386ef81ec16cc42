import struct
from hashlib import sha256
from zlib import crc32

import numpy as np
import pytest
from attrs import evolve

from tcc.runtime.artifact.manifest import BoundaryTensor, Manifest, Tier
from tcc.runtime.inference.verdicts import Verdicts
from tcc.runtime.offload.wire import InvalidMessageError, MessageCodec, Reply, Request
from tests.runtime.offload.harness import assert_verdicts_equal

MANIFEST = Manifest(
    tcc_version="0",
    name="m",
    build_id="0123456789abcdef",
    classes=("a", "b"),
    thresholds=((1, 2), (3, 4), (5, 6)),
    tiers=(
        Tier(name="device", model="", exits=("x",), sends=BoundaryTensor(values=3, dtype="int8")),
        Tier(name="edge", model="", exits=("y",), sends=BoundaryTensor(values=2, dtype="float32")),
        Tier(name="cloud", model="", exits=("z",), sends=None),
    ),
    files={},
)
CODEC = MessageCodec(MANIFEST)
PAYLOAD = struct.pack("<6i2H6b", 1, 2, 3, 4, 5, 6, 0, 7, -128, 0, 127, 1, 2, 3)


def pack_message(
    payload=PAYLOAD, *, version=1, message_type=1, tier=1, build_id=MANIFEST.build_id, count=2
):
    """Pack a message as docs/offloading.md specifies, independently of the codec."""
    body = (
        b"TCCO" + bytes([version, message_type, tier, 0]) + sha256(build_id.encode()).digest()[:8]
    )
    body += (9).to_bytes(8, "little") + count.to_bytes(4, "little") + payload
    return body + crc32(body).to_bytes(4, "little")


def pack_reply(*verdicts):
    payload = b"".join(struct.pack("<HHfBB", *verdict) for verdict in verdicts)
    return pack_message(payload, message_type=2, tier=2, count=len(verdicts))


def test_request_has_documented_layout():
    tensor = np.array([[-128, 0, 127], [1, 2, 3]], np.int8)
    request = Request(9, 1, MANIFEST.get_threshold_array(), np.array([0, 7]), tensor)
    assert CODEC.encode_request(request) == pack_message()
    decoded = CODEC.decode_request(pack_message())
    assert (decoded.ticket, decoded.tier, decoded.rows.tolist()) == (9, 1, [0, 7])
    assert decoded.tensor.tolist() == tensor.tolist()
    assert decoded.thresholds.tolist() == [[1, 2], [3, 4], [5, 6]]


def test_reply_has_documented_layout():
    columns = [1, 0], [0.75, 0.5], [1, 2], [1, 2], [False, True]
    verdicts, body = (
        Verdicts(*map(np.array, columns)),
        pack_reply((3, 1, 0.75, 1, 0), (4, 0, 0.5, 2, 1)),
    )
    assert CODEC.encode_reply(Reply(9, 2, np.array([3, 4]), verdicts)) == body
    assert_verdicts_equal(CODEC.decode_reply(body).verdicts, verdicts)


def test_float_tensor_round_trips_exactly():
    tensor = np.array([[np.nan, -0.0], [1e-42, np.inf]], np.float32)
    request = evolve(CODEC.decode_request(pack_message()), tier=2, tensor=np.asfortranarray(tensor))
    assert CODEC.decode_request(CODEC.encode_request(request)).tensor.tobytes() == tensor.tobytes()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"", "not a tcc message"),
        (b'{"tensor": [1, 2, 3], "build": "0123456789abcdef"}', "not a tcc message"),
        (pack_message(version=2), "version 2, expected 1"),
        (pack_message(build_id="another"), "another build"),
        (pack_message(message_type=2), "type is 2, expected 1"),
        (pack_message(tier=0), "remote tier"),
        (pack_message(tier=3), "remote tier"),
        (pack_message(tier=2), "34 bytes, expected 44"),
        (pack_message(count=0), "event count is 0"),
        (pack_message(count=2**32 - 1), "limit is 16,384"),
        (pack_message(PAYLOAD + b"\0"), "35 bytes, expected 34"),
        (pack_message(b"\xff" * 4 + PAYLOAD[4:]), "threshold"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_is_rejected_with_reason(body, reason):
    with pytest.raises(InvalidMessageError, match=reason):
        CODEC.decode_request(body)


@pytest.mark.parametrize(
    ("verdicts", "reason"),
    [
        ([(0, 2, 1, 1, 0)], "class index must be below 2, got 2"),
        ([(0, 1, 1, 3, 0)], "exit index must be below 3, got 3"),
        ([(5, 1, 1, 1, 0), (5, 0, 1, 1, 0)], "repeated"),
    ],
)
def test_invalid_reply_is_rejected_with_reason(verdicts, reason):
    with pytest.raises(InvalidMessageError, match=reason):
        CODEC.decode_reply(pack_reply(*verdicts))


def test_truncation_and_corruption_are_detected():
    body = pack_message()
    for offset in range(len(body)):
        for corrupt_body in (
            body[:offset],
            body[:offset] + bytes([body[offset] ^ 0x10]) + body[offset + 1 :],
        ):
            with pytest.raises(InvalidMessageError):
                CODEC.decode_request(corrupt_body)
