"""A compression function for each supported file suffix."""

import bz2
import gzip
import lzma

import lz4.frame
from backports import zstd

COMPRESSORS = {
    ".gz": gzip.compress,
    ".xz": lzma.compress,
    ".zst": zstd.compress,
    ".bz2": bz2.compress,
    ".lz4": lambda data: lz4.frame.compress(data, content_checksum=True),
}
