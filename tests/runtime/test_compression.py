import io
import os
import random
import shutil
import subprocess
import zlib

import pytest

from tcc.runtime.compression import DecompressionError, TruncatedDataError, open_decompressed
from tests.compressors import COMPRESSORS

CONTENT = random.Random(0).randbytes(200_000) + bytes(2_000_000)
parametrize_format = pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)


class OneByteStream(io.BytesIO):
    """A pipe whose writer sends one byte at a time."""

    def readinto(self, buffer):
        return super().readinto(memoryview(buffer)[:1])


def open_bytes(data, stream_type=io.BytesIO):
    return open_decompressed(io.BufferedReader(stream_type(data)))


@pytest.mark.parametrize("program", ["gzip", "xz", "zstd", "pzstd", "bzip2", "lz4"])
def test_reader_decompresses_command_line_tool_output(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    assert open_bytes(subprocess.check_output([program, "-c"], input=CONTENT)).read() == CONTENT


@parametrize_format
def test_reader_decompresses_concatenated_members(compress):
    data = compress(CONTENT) + compress(b"") + bytes(4) + compress(b"end")
    assert open_bytes(data).read() == CONTENT + b"end"


def test_reader_skips_skippable_zstd_frames():
    skippable_frame, frame = b"\x5a\x2a\x4d\x18\3\0\0\0abc", COMPRESSORS[".zst"](b"text")
    assert open_bytes(2 * (skippable_frame + frame) + skippable_frame).read() == b"texttext"


@parametrize_format
def test_reader_detects_magic_from_single_byte_reads(compress):
    assert open_bytes(2 * compress(b"text"), OneByteStream).read() == b"texttext"


@pytest.mark.parametrize("data", [b"", b"B", b"BZ,b\n1,2\n", b"Proto,b\n", b"\xfd7zX"])
def test_reader_preserves_plain_data_with_partial_magic(data):
    assert open_bytes(data, OneByteStream).read() == data


def test_open_decompressed_returns_plain_stream_unwrapped():
    stream = io.BufferedReader(io.BytesIO(b"a,b\n"))
    assert open_decompressed(stream) is stream


@parametrize_format
def test_reader_returns_valid_data_before_truncation_error(compress):
    stream, buffer = open_bytes(compress(b"first") + compress(CONTENT)[:8]), bytearray(1 << 20)
    assert stream.peek(1) == b"first"
    assert stream.readinto1(memoryview(buffer)) == 5
    with pytest.raises(TruncatedDataError):
        stream.read1()


@parametrize_format
def test_reader_reports_corrupt_later_member(compress):
    corrupt_member = bytearray(compress(CONTENT[:1000]))
    corrupt_member[500] ^= 0xFF
    corrupt_member[1] ^= 0xFF
    with pytest.raises(DecompressionError, match="corrupt"):
        open_bytes(compress(b"first") + corrupt_member).read()


def test_reader_returns_flushed_pipe_data_without_blocking():
    compressor = zlib.compressobj(wbits=31)
    read_end, write_end = os.pipe()
    os.write(write_end, compressor.compress(b"row\n") + compressor.flush(zlib.Z_SYNC_FLUSH))
    with os.fdopen(read_end, "rb") as pipe, os.fdopen(write_end, "wb"):
        assert open_decompressed(pipe).read1() == b"row\n"
