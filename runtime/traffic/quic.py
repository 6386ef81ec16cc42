"""Decrypts a client's QUIC Initial packets, whose keys are public (RFC 9001 and RFC 9369)."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

# By version: the salt of the initial secret, and the prefix of the keys' labels.
_VERSIONS = {
    bytes.fromhex(version): (bytes.fromhex(salt), prefix)
    for version, salt, prefix in (
        ("00000001", "38762cf7f55934b34d179ae6a4c80cadccbb7f0a", b"quic"),
        ("6b3343cf", "0dede3def700a6db819381be6e269dcbf9bd2ed9", b"quicv2"),
        ("ff00001d", "afbfec289993d24c9e9786f19c6111e04390a899", b"quic"),  # draft 29
        ("faceb002", "c3eef712c72ebb5a11a7d2432bb46365bef9f502", b"quic"),  # mvfst, as draft 27
    )
}
INITIAL_PACKET = re.compile(
    rb"[\xc0-\xcf](?:\x00\x00\x00\x01|\xff\x00\x00\x1d|\xfa\xce\xb0\x02)|[\xd0-\xdf]\x6b\x33\x43\xcf"
)
_PADDING, _PING, _ACK, _ACK_ECN, _CRYPTO = 0, 1, 2, 3, 6
_SAMPLE_BYTES = 16
_NONZERO_BYTE = re.compile(rb"[^\0]|\Z")


class InitialHeader(NamedTuple):
    start: int
    version: bytes
    connection_id: bytes  # the destination's
    protected_start: int  # the offset of the packet number
    end: int


def parse_initial_header(data: bytes, start: int) -> InitialHeader:
    """Parse the Initial packet at `start`. Its offsets exceed `data` if that is truncated."""
    id_end = start + 6 + int.from_bytes(data[start + 5 : start + 6])
    token_size, offset = _read_varint(data, id_end + 1 + int.from_bytes(data[id_end : id_end + 1]))
    size, offset = _read_varint(data, offset + token_size)
    version, connection_id = data[start + 1 : start + 5], data[start + 6 : id_end]
    return InitialHeader(start, version, connection_id, offset, offset + size)


def read_client_hello(data: bytes) -> bytes:
    """Return the start of the client's CRYPTO stream, from a connection's concatenated datagrams.

    Packets that fail authentication, which include the server's, are skipped.
    """
    headers = [parse_initial_header(data, match.start()) for match in INITIAL_PACKET.finditer(data)]
    fragments: list[tuple[int, bytes]] = []
    for header in headers:
        # The keys derive from the client's first connection id, or from a new one after a Retry.
        for connection_id in dict.fromkeys((headers[0].connection_id, header.connection_id)):
            if payload := _decrypt_packet(data, header, connection_id):
                fragments += _iterate_crypto_frames(payload)
                break
    stream = b""
    for offset, fragment in sorted(fragments):
        if offset <= len(stream):
            stream += fragment[len(stream) - offset :]
    return stream


def _decrypt_packet(data: bytes, header: InitialHeader, connection_id: bytes) -> bytes:
    """Return the payload of a client's packet, or nothing if it is truncated or not authentic."""
    from cryptography.exceptions import InvalidTag  # the light runtime lacks cryptography
    from cryptography.hazmat.primitives.ciphers import Cipher, aead, algorithms, modes
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

    def encode_label(label: bytes, size: int) -> bytes:
        return size.to_bytes(2) + bytes([6 + len(label)]) + b"tls13 " + label + b"\0"

    packet, offset = data[header.start : header.end], header.protected_start - header.start
    if header.end > len(data) or len(packet) < offset + 4 + _SAMPLE_BYTES:
        return b""
    salt, prefix = _VERSIONS[header.version]
    secret = HKDF(SHA256(), 32, salt, encode_label(b"client in", 32)).derive(connection_id)
    key, iv, header_key = (
        HKDFExpand(SHA256(), size, encode_label(prefix + label, size)).derive(secret)
        for label, size in ((b" key", 16), (b" iv", 12), (b" hp", 16))
    )
    sample = packet[offset + 4 : offset + 4 + _SAMPLE_BYTES]
    mask = Cipher(algorithms.AES(header_key), modes.ECB()).encryptor().update(sample)
    flags = packet[0] ^ mask[0] & 0x0F
    size = (flags & 3) + 1
    number = int.from_bytes(packet[offset : offset + size]) ^ int.from_bytes(mask[1 : 1 + size])
    plain_header = bytes([flags]) + packet[1:offset] + number.to_bytes(size)
    nonce = (int.from_bytes(iv) ^ number).to_bytes(len(iv))
    with suppress(InvalidTag):
        return aead.AESGCM(key).decrypt(nonce, packet[offset + size :], plain_header)
    return b""


def _iterate_crypto_frames(payload: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the stream offset and the data of each CRYPTO frame."""
    offset = 0
    while offset < len(payload):
        frame_type, offset = payload[offset], offset + 1
        if frame_type == _PADDING:
            offset = next(_NONZERO_BYTE.finditer(payload, offset)).start()
        elif frame_type == _CRYPTO:
            stream_offset, offset = _read_varint(payload, offset)
            size, offset = _read_varint(payload, offset)
            yield stream_offset, payload[offset : (offset := offset + size)]
        elif frame_type in (_ACK, _ACK_ECN):
            for _ in range(3):  # the largest packet number, the delay and the range count
                range_count, offset = _read_varint(payload, offset)
            for _ in range(min(1 + 2 * range_count + 3 * (frame_type == _ACK_ECN), len(payload))):
                _, offset = _read_varint(payload, offset)
        elif frame_type != _PING:
            return


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the variable-length integer at `offset`, and the offset after it."""
    size = 1 << (int.from_bytes(data[offset : offset + 1]) >> 6)
    return int.from_bytes(data[offset : offset + size]) & (1 << 8 * size - 2) - 1, offset + size
