import gzip
import os
import struct
import threading

import pytest

from tcc.runtime.errors import TccError
from tcc.runtime.input_stream import open_input
from tcc.runtime.traffic import capture
from tcc.runtime.traffic.capture import Capture, is_capture
from tcc.runtime.traffic.frames import create_frames, sort_batches
from tests.runtime.traffic import wire

FRAMES = [wire.build_request(bytes([number]) * (number + 1)) for number in range(40)]
PCAP = wire.build_pcap(FRAMES)
PCAPNG = (
    wire.build_section_block()
    + wire.build_interface_block()
    + b"".join(map(wire.build_packet_block, FRAMES, range(40)))
)

pytestmark = pytest.mark.usefixtures("kernel_mode")


def read_frames(path):
    """Return the frames, the (timestamp, link type) of each, and the warnings."""
    reader = Capture(path)
    rows = [
        (bytes(frames.data[start:end]), time_ns, link)
        for frames in reader
        for start, end, _, time_ns, link in frames.records.tolist()
    ]
    return [row[0] for row in rows], [row[1:] for row in rows], reader.warnings


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("nanoseconds", [False, True])
def test_pcap_parser_reads_each_byte_order_and_resolution(write_capture, order, nanoseconds):
    path = write_capture(wire.build_pcap([(0.25, b"frame")], 113, order, nanoseconds))
    assert read_frames(path) == ([b"frame"], [(wire.EPOCH * 10**9 + 250_000_000, 113)], [])


def test_pcap_parser_ignores_fcs_bits_in_link_type(write_capture):
    assert read_frames(write_capture(wire.build_pcap([b"x"], link=0x24000001)))[1][0][1] == 1


def test_pcap_parser_reads_patched_tcpdump_format(write_capture):
    data = (
        struct.pack("<IHH8xII", 0xA1B2CD34, 2, 4, 99, 1) + struct.pack("<4I8x", 1, 2, 1, 1) + b"x"
    )
    assert read_frames(write_capture(data)) == ([b"x"], [(1_000_002_000, 1)], [])


@pytest.mark.parametrize("data", [PCAP, PCAPNG, gzip.compress(PCAPNG)], ids=len)
@pytest.mark.parametrize("chunk_bytes", [1, 37, 1000])
def test_chunk_size_does_not_change_frames(write_capture, monkeypatch, data, chunk_bytes):
    monkeypatch.setattr(capture, "CHUNK_BYTES", chunk_bytes)
    frames, _, warnings = read_frames(write_capture(data))
    assert (frames, warnings) == (FRAMES, [])


def _build_mixed_pcapng():
    ticks = wire.EPOCH * 10**6
    first_section = (
        wire.build_section_block()
        + wire.build_interface_block()
        + wire.build_interface_block(101, 9)
        + wire.build_interface_block(1, 0x8A, 100)
    )
    first_section += wire.build_packet_block(FRAMES[0], ticks + 5) + wire.build_packet_block(
        FRAMES[1][14:], ticks * 1000 + 7, 1
    )
    first_section += wire.build_block(5, bytes(12)) + wire.build_packet_block(
        FRAMES[2], wire.EPOCH * 1024 + 512, 2
    )
    second_section = wire.build_section_block(">") + wire.build_interface_block(1, 3, order=">")
    return (
        first_section
        + second_section
        + wire.build_packet_block(FRAMES[3], wire.EPOCH * 1000 + 1, order=">")
    )


def test_pcapng_parser_applies_link_type_and_resolution_per_interface(write_capture):
    _, metadata, _ = read_frames(write_capture(_build_mixed_pcapng()))
    actual = [(time_ns - wire.EPOCH * 10**9, link) for time_ns, link in metadata]
    assert actual == [(7, 101), (5000, 1), (1_000_000, 1), (100_500_000_000, 1)]


@wire.needs_tshark
def test_pcapng_timestamps_match_tshark(write_capture):
    path = write_capture(_build_mixed_pcapng())
    expected = [
        int(time.replace(".", "")) for (time,) in wire.read_tshark_fields(path, "frame.time_epoch")
    ]
    assert [time_ns for time_ns, _ in read_frames(path)[1]] == sorted(expected)


def test_pcapng_parser_reads_simple_and_obsolete_packet_blocks(write_capture):
    obsolete_block = wire.build_block(2, struct.pack("<HH4I", 0, 9, 0, 77, 3, 3) + b"old")
    simple_block = wire.build_block(3, struct.pack("<I", 5) + b"plain")
    data = wire.build_section_block() + wire.build_interface_block() + obsolete_block + simple_block
    assert read_frames(write_capture(data)) == ([b"old", b"plain"], [(77_000, 1)] * 2, [])


@pytest.mark.parametrize("data", [PCAP, PCAPNG], ids=len)
def test_truncated_capture_yields_complete_frames(write_capture, data):
    frames, _, (warning,) = read_frames(write_capture(data[:-9]))
    assert frames == FRAMES[:-1]
    assert warning.endswith("is truncated: read the preceding 39 packets")


def test_truncated_gzip_stream_yields_complete_frames(write_capture):
    frames, _, (warning,) = read_frames(write_capture(gzip.compress(PCAP, 0)[:-20]))
    assert (frames, "is truncated" in warning) == (FRAMES[:-1], True)


def test_capture_reports_gzip_checksum_mismatch(write_capture):
    _, _, (warning,) = read_frames(write_capture(gzip.compress(PCAP)[:-8] + bytes(8)))
    assert "corrupt gzip data" in warning


@pytest.mark.parametrize("data", [PCAP, PCAPNG], ids=len)
@pytest.mark.parametrize("tail", [bytes(4096), b"\xff" * 64], ids=len)
def test_capture_reports_offset_of_corruption(write_capture, data, tail):
    frames, _, (warning,) = read_frames(write_capture(data + tail))
    assert frames == FRAMES
    assert f"corrupt at byte {len(data):,}" in warning


def test_pcap_parser_reads_concatenated_files(write_capture):
    raw_ip_pcap = wire.build_pcap([(500, b"raw")], 101, ">", nanoseconds=True)
    frames, metadata, warnings = read_frames(write_capture(PCAP + raw_ip_pcap + PCAP))
    assert (frames, metadata[40][1], warnings) == ([*FRAMES, b"raw", *FRAMES], 101, [])


def test_pcapng_parser_reports_undeclared_interface(write_capture):
    assert (
        "corrupt"
        in read_frames(
            write_capture(wire.build_section_block() + wire.build_packet_block(b"x", 0))
        )[2][0]
    )


def test_pcapng_parser_stops_at_unknown_major_version(write_capture):
    frames, _, (warning,) = read_frames(write_capture(PCAPNG + PCAPNG[:12] + b"\2" + PCAPNG[13:]))
    assert frames == FRAMES
    assert f"corrupt at byte {len(PCAPNG):,}" in warning


def test_capture_warns_about_empty_file(write_capture):
    assert read_frames(write_capture(b""))[2][0].endswith("is empty")


@pytest.mark.parametrize(
    "data", [b"a,b\n1,2\n", gzip.compress(b"text", mtime=0), b"PK\3\4", b"\xd4"]
)
def test_capture_rejects_other_file_formats(write_capture, data):
    path = write_capture(data)
    assert not is_capture(path)
    with pytest.raises(TccError, match="not a pcap or pcapng capture"):
        read_frames(path)


def test_piped_capture_yields_partial_chunk(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    received_event, wait_results = threading.Event(), []

    def write_to_pipe():
        with pipe.open("wb", buffering=0) as file:
            file.write(wire.build_pcap(FRAMES[:1]))
            wait_results.append(received_event.wait(20))

    (writer := threading.Thread(target=write_to_pipe)).start()
    with open_input(pipe) as stream:
        for frames in Capture(pipe, stream):
            if len(frames):
                received_event.set()
    writer.join()
    assert wait_results == [True]


def test_sorting_keeps_bytes_when_next_batch_shows_step_to_be_late_frames():
    seconds = [10, 12, 5, 6], [11, 13]
    batches = [
        create_frames([b"%d" % second for second in times], [second * 10**9 for second in times])
        for times in seconds
    ]
    actual = [
        int(frames.data[start:end])
        for frames in sort_batches(batches)
        for start, end, *_ in frames.records.tolist()
    ]
    assert actual == [5, 6, 10, 11, 12, 13]
