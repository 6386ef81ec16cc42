from ipaddress import ip_address

import numpy as np
import pytest

from tcc.compiler.data.leakage.byte_ranges import find_byte_leaks
from tcc.compiler.data.load import prepare_data
from tcc.dsl.data_settings import Data, Sessions
from tests.data import create_session_arrays
from tests.runtime.traffic import wire

INPUTS, LABELS = create_session_arrays(900)
RANDOM = np.random.default_rng(1)
NOISE = RANDOM.integers(1 << 30, size=len(LABELS))
SECONDS = 1_700_000_000 + 86_400 * LABELS + NOISE % 3600
MACS = np.frombuffer(
    bytes.fromhex("b0c5541f8ae2 b0c554c73d90 50c7bf00d4a1 50c7bf9b6217 ec1a5983f14e ec1a59e5a9bb"),
    np.uint8,
).reshape(-1, 6)


def pack_integers(numbers, dtype):
    return np.asarray(numbers).astype(dtype).view(np.uint8).reshape(len(LABELS), -1)


def select_class_bytes(*texts):
    return np.array([list(text) for text in texts], np.uint8)[LABELS]


def encode_texts(texts):
    return np.array([list(str(text).encode()) for text in texts], np.uint8)


def detect_injected_leaks(field, offset, base_inputs=INPUTS):
    inputs = base_inputs.copy()
    inputs[:, offset : offset + field.shape[1]] = field
    return [(leak.name, leak.kind) for leak in find_byte_leaks(inputs, LABELS, ("a", "b", "c"))]


LEAKS = {
    "seconds": (pack_integers(SECONDS, ">u4"), "time"),
    "little-endian seconds": (pack_integers(SECONDS, "<u4"), "time"),
    "seconds a minute apart": (
        pack_integers(1_500_000_000 + 100 * LABELS + NOISE % 60, "<u4"),
        "time",
    ),
    "seconds months apart": (
        pack_integers(1_400_000_000 + 10**7 * LABELS + NOISE % 10**6, ">u4"),
        "time",
    ),
    "seconds years apart": (
        pack_integers(1_200_000_000 + 2 * 10**8 * LABELS + NOISE % 10**6, ">u4"),
        "time",
    ),
    "milliseconds": (pack_integers(SECONDS * 1000 + NOISE % 1000, ">u8"), "time"),
    "nanoseconds": (pack_integers(SECONDS * 10**9 + NOISE, "<u8"), "time"),
    "written seconds": (encode_texts(SECONDS), "time"),
    "written dates": (encode_texts(SECONDS.astype("datetime64[s]")), "time"),
    "one host per class": (pack_integers(0xC0A80110 + LABELS, ">u4"), "address"),
    "one subnet per class": (
        pack_integers(0x0A000000 + 256 * LABELS + NOISE % 256, ">u4"),
        "address",
    ),
    "a MAC address per device": (MACS[2 * LABELS + NOISE % 2], "address"),
    "one vendor's MAC addresses": (np.hstack([MACS[0 * LABELS, :3], MACS[LABELS, 3:]]), "address"),
    "written MAC addresses": (encode_texts(bytes(MACS[k]).hex(":") for k in LABELS), "address"),
    "row numbers": (pack_integers(np.arange(len(LABELS)), ">u4"), "index"),
    "label numbers": (pack_integers(LABELS, "u1"), "label"),
}


@pytest.mark.parametrize("offset", [9, 61])
@pytest.mark.parametrize("name", LEAKS)
def test_leak_is_detected_at_its_offset(name, offset):
    field, leak_kind = LEAKS[name]
    assert detect_injected_leaks(field, offset) == [
        (f"bytes {offset}-{offset + field.shape[1] - 1}", leak_kind)
    ]


@pytest.mark.parametrize("name", LEAKS)
def test_leak_in_zero_padding_is_reported_once(name):
    field, leak_kind = LEAKS[name]
    assert [actual for _, actual in detect_injected_leaks(field, 40, 0 * INPUTS)] == [leak_kind]


def test_ip_header_reveals_public_addresses():
    frame = INPUTS[:, :38].copy()
    frame[:, [12, 13, 14, 20, 23]] = 8, 0, 0x45, 0x40, 6
    frame[:, 6:12] = select_class_bytes(b"\x02abcde", b"\x02fghij", b"\x02klmno")
    frame[:, 30:34] = select_class_bytes([203, 0, 113, 1], [198, 51, 100, 2], [192, 0, 2, 3])
    assert detect_injected_leaks(frame, 0) == [
        ("bytes 6-11", "address"),
        ("bytes 30-33", "address"),
    ]


LEGITIMATE_FIELDS = {
    "first words": select_class_bytes(b"GET ", b"SSH-", b"HELO"),
    "first words that read as the same year": select_class_bytes(b"PUT ", b"POST", b"PRI "),
    "a binary tag": select_class_bytes(b"\x5a\x01", b"\x5a\x82", b"\x5a\xf3"),
    "a longer tag": select_class_bytes(b"\x5a\x01\x90", b"\x5a\x82\x11", b"\x5a\xf3\xc8"),
    "a tag and a length": np.hstack(
        [
            select_class_bytes(b"\x5a\x01", b"\x5a\x02", b"\x5a\x03"),
            pack_integers(40 + NOISE % 1400, ">u2"),
        ]
    ),
    "a query's id and counts": np.hstack(
        [
            pack_integers(NOISE, "<u2"),
            select_class_bytes(b"\0\0\0\1\0\0", b"\0\0\4\1\0\0", b"\0\0\7\1\0\0"),
        ]
    ),
    "hexadecimal text": encode_texts(
        f"{k}{n % 4096:03x}"[::-1] + "k" for k, n in zip(LABELS, NOISE, strict=True)
    ),
    "a cipher suite list per client": select_class_bytes(
        *map(
            bytes.fromhex,
            ("c02bc02fc00ac009c013c014", "cca9cca8c02cc030009c009d", "130113021303c024c028003d"),
        )
    ),
    "a class's random constant that is longer than a MAC address": select_class_bytes(
        *map(bytes.fromhex, ("8a1ce29274d6b09e", "42e8a61cf8309a5c", "d4769c8a22eac4b8"))
    ),
    "MAC addresses independent of the class": MACS[NOISE % 6],
    "a length": pack_integers(100 + 400 * LABELS + NOISE % 300, ">u4"),
    "a header after a line feed": select_class_bytes(b"\r\nCookie", b"\r\nCache-", b"\r\nConnec"),
    "a protocol buffer": select_class_bytes(b"\n\x05hello", b"\n\x03abc\0\0", b"\n\x04ping\0"),
    "times independent of the class": pack_integers(1_700_000_000 + NOISE % 10**6, ">u4"),
    "addresses independent of the class": pack_integers(0xC0A80100 + NOISE % 20, ">u4"),
}


@pytest.mark.parametrize("base_inputs", [INPUTS, 0 * INPUTS], ids=["random", "zeros"])
@pytest.mark.parametrize("offset", [0, 30])
@pytest.mark.parametrize("name", LEGITIMATE_FIELDS)
def test_legitimate_field_is_not_reported(name, offset, base_inputs):
    assert detect_injected_leaks(LEGITIMATE_FIELDS[name], offset, base_inputs) == []


@pytest.mark.parametrize("fraction", [1, 0.2])
def test_dhcp_address_is_detected_if_only_last_byte_varies(fraction):
    requests = np.zeros_like(INPUTS)
    requests[:, :3], requests[:, 4:8] = (1, 1, 6), pack_integers(NOISE, ">u4")
    requests[:, 28:33], requests[:, 33] = (0, 0, 0x5E, 0, 0x53), 2 * LABELS + NOISE % 2
    inputs = np.where((100 * fraction > NOISE % 100)[:, None], requests, INPUTS)
    assert detect_injected_leaks(inputs, 0) == [("bytes 28-33", "address")]


def test_text_ip_address_is_detected_unless_constant():
    hosts = encode_texts(f" 93.184.216.{30 + label} " for label in LABELS)
    assert detect_injected_leaks(hosts, 20) == [("bytes 21-33", "address")]
    multicast_field = np.where((LABELS > 0)[:, None], list(b" 239.255.255.250 "), 0).astype(
        np.uint8
    )
    assert detect_injected_leaks(multicast_field, 20) == []


def test_endpoint_address_is_detected_in_payload():
    addresses = pack_integers(0x5DB8D800 + LABELS, ">u4")
    inputs = INPUTS.copy()
    inputs[:, 40:44] = addresses
    endpoints = np.stack([pack_integers(NOISE, ">u4"), addresses], axis=1)
    (leak,) = find_byte_leaks(inputs, LABELS, ("a", "b", "c"), endpoints)
    assert (leak.name, leak.kind) == ("bytes 40-43", "address")


def test_leading_message_type_is_not_reported():
    assert detect_injected_leaks(pack_integers(LABELS, "u1"), 0) == []


@pytest.mark.parametrize("length", [1, 3, 7])
def test_short_sessions_have_no_leaks(length):
    assert find_byte_leaks(INPUTS[:, :length], LABELS, ("a", "b", "c")) == []


@pytest.mark.parametrize(
    ("ports", "expected"), [((68, 67), "bytes 28-33"), ((40000, 9999), "bytes 4-7")]
)
def test_capture_audit_detects_payload_addresses(tmp_path, ports, expected):
    for label, name in enumerate(("camera", "plug", "speaker")):
        frames, source = [], f"93.184.216.{label + 1}"
        for index in range(30):
            mac = bytes([0, 0, 0x5E, 0, 0x53, 2 * label + index % 2])
            dhcp = b"\1\1\6\0" + RANDOM.bytes(4) + bytes(20) + mac + bytes(200)
            hello = b"HELO" + ip_address(source).packed + RANDOM.bytes(20)
            segment = wire.build_udp(dhcp if ports == (68, 67) else hello, ports)
            frames.append((1000 * index, wire.build_ethernet(wire.build_ip(segment, source))))
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.pcap").write_bytes(wire.build_pcap(frames))
    leaks = prepare_data(Data(source=Sessions(tmp_path, keep_housekeeping=True)), 0).audit.leaks
    assert [(leak.name, leak.kind) for leak in leaks] == [(expected, "address")]
