"""Tests that `mask_server_name` zeroes server names and no other byte."""

import ssl

import pytest
from attrs import evolve

from tcc.runtime.errors import TccError
from tcc.runtime.traffic.options import SequenceOptions, SessionOptions
from tcc.runtime.traffic.read import read_capture
from tests.runtime.traffic import network, wire

NAME = b"secret.example.org"


def create_client_hello():
    output = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), output, server_hostname=NAME.decode()).do_handshake()
    return output.read()


@pytest.mark.parametrize("options", [SessionOptions(), SequenceOptions(count=255, gaps=True)])
@pytest.mark.parametrize("protocol", ["tls", "starttls", "http"])
def test_name_is_zeroed_across_segments_and_when_cut(write_capture, options, protocol):
    message = {
        "tls": create_client_hello(),
        "starttls": b"STARTTLS\r\n" + create_client_hello(),
        "http": b"GET / HTTP/1.1\r\nX-Host: kept\r\nhost: " + NAME + b"\r\nAccept: */*\r\n\r\n",
    }[protocol]
    connection = wire.Connection()
    frames = connection.open()
    frames += [connection.send(message[start : start + 9]) for start in range(0, len(message), 9)]
    path = write_capture(wire.build_pcap(frames))
    expected = message.replace(NAME, bytes(len(NAME)))
    for length in 3, message.index(NAME) + 1, len(message):
        samples = read_capture(path, evolve(options, length=length, mask_server_name=True)).samples
        assert bytes(samples[0, -length:]) == expected[:length]


@wire.needs_tshark
def test_mask_zeroes_exactly_the_names_that_tshark_finds(shared, tmp_path):
    paths = network.find_captures(shared / "data/mobile-apps/test")[::9]
    records = [record for path in paths for record in network.load_capture(path)]
    path = network.write_capture(tmp_path / "apps.pcap", sorted(records))
    rows = wire.read_tshark_fields(path, "tcp.srcport", "tls.handshake.extensions_server_name")
    names = {int(port): name.encode() for port, name in rows if port and name}
    assert len(names) > 50
    original, masked = (
        read_capture(path, SessionOptions(length=2000, mask_server_name=is_masked))
        for is_masked in (False, True)
    )
    ports = original.events["source_port"].tolist()
    for port, sample, masked_sample in zip(ports, original.samples, masked.samples, strict=True):
        name = names.get(port, b"")
        extension = wire.build_server_name_extension(name)
        masked_extension = wire.build_server_name_extension(bytes(len(name)))
        assert bytes(masked_sample) == bytes(sample).replace(extension, masked_extension)


def test_mask_with_headers_is_rejected():
    with pytest.raises(TccError, match="cannot be combined with `headers`"):
        SessionOptions(headers=True, mask_server_name=True)
