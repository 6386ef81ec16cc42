"""Runs per-packet kernels as plain Python on small inputs, and compiled by Numba on large ones.

Importing Numba and loading its cache takes longer than interpreting a small capture does. Kernels
use only what behaves the same in both modes: integers within 63 bits, and arrays that the caller
owns. They read a record's fields as attributes, and slice only one-dimensional arrays.
"""

import struct
import threading
import zlib
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

COMPILE_THRESHOLD_PACKETS = 250_000  # summed over kernels: about a second of interpreting
# Kernels allocate nothing, so they run without Numba's runtime and its reference counting.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


class _KernelDispatcher:
    def __init__(self) -> None:
        self._packet_count = 0
        self._lock = threading.Lock()

    def select_kernel(self, kernel: F, packet_count: int) -> F:
        """Return `kernel`, compiled if the cumulative `packet_count` reaches the threshold."""
        with self._lock:
            self._packet_count += packet_count
            if self._packet_count < COMPILE_THRESHOLD_PACKETS:
                return cast(F, lambda *arguments: kernel(*_get_native_view(arguments)))
            return cast(F, _compile_kernel(kernel))

    def request_compilation(self) -> None:
        with self._lock:
            self._packet_count += COMPILE_THRESHOLD_PACKETS


@cache
def _compile_kernel(kernel: Callable[..., Any]) -> Any:
    from numba import njit
    from numba.extending import overload

    while _unregistered:
        function, implementation = _unregistered.popitem()
        register = overload(function, jit_options=_OPTIONS | {"forceinline": True}, strict=False)
        register(lambda *_, result=implementation: result)
    # Numba caches by qualified name, and detects changes only in the kernel's own file. A checksum
    # in the name extends that to the functions and constants of the other modules.
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
    kernel.__qualname__ += f"_{zlib.crc32(sources):08x}"
    dispatcher = njit(kernel, cache=True, nogil=True, **_OPTIONS)
    # Numba initializes its compiler and imports SciPy even on a cache hit, which would double the
    # start-up time. It has no public option for that, so pyproject.toml pins its minor version.
    dispatcher._cache.load_overload = dispatcher._cache._load_overload
    return dispatcher


def _get_native_view(value: Any) -> Any:
    """Return a view of `value` that yields Python integers, which are faster than NumPy scalars."""
    if type(value) is np.ndarray:
        if value.dtype.kind == "V":
            return _get_array_type(value.dtype, len(value)).from_buffer(value)
        return value.data
    if isinstance(value, tuple):  # a named tuple keeps its type
        return tuple.__new__(type(value), map(_get_native_view, value))
    return value


@lru_cache(256)
def _get_array_type(dtype: np.dtype[Any], length: int) -> Any:
    return _get_structure_type(dtype) * length


_get_structure_type = cache(np.ctypeslib.as_ctypes_type)
_unregistered: dict[Any, Any] = {}  # functions that kernels call, and what Numba compiles for each
_dispatcher = _KernelDispatcher()
select_kernel = _dispatcher.select_kernel
request_compilation = _dispatcher.request_compilation


def jitable(function: F) -> F:
    """Mark `function` as callable from kernels."""
    _unregistered[function] = function
    return function


def copy_array(destination: Any, source: Any) -> None:
    destination[:] = source


def read_u8(data: memoryview, offset: int) -> int:
    return data[offset]


def read_be16(data: memoryview, offset: int) -> int:
    return data[offset] << 8 | data[offset + 1]


def read_le16(data: memoryview, offset: int) -> int:
    return data[offset + 1] << 8 | data[offset]


@jitable
def read_be32(data: memoryview, offset: int) -> int:
    return read_be16(data, offset) << 16 | read_be16(data, offset + 2)


@jitable
def read_le32(data: memoryview, offset: int) -> int:
    return read_le16(data, offset + 2) << 16 | read_le16(data, offset)


def _copy_array_jit(destination: Any, source: Any) -> None:
    """Copy `source` element by element, since Numba's slice assignment would allocate."""
    for index in range(len(source)):
        destination[index] = source[index]


def _read_u8_jit(data: Any, offset: int) -> Any:
    """Return a byte as a signed integer, since Numba promotes mixed signedness to float.

    The unsigned index avoids the check for negative indices, and lets adjacent loads merge.
    """
    return np.int64(data[np.uint64(offset)])


def _read_be16_jit(data: memoryview, offset: int) -> int:
    return read_u8(data, offset) << 8 | read_u8(data, offset + 1)


def _read_le16_jit(data: memoryview, offset: int) -> int:
    return read_u8(data, offset + 1) << 8 | read_u8(data, offset)


# The interpreter reads a whole header in one call, several times as fast as field by field.
read_be_words = struct.Struct(">5I").unpack_from
read_le_words = struct.Struct("<4I").unpack_from
read_tcp_header = struct.Struct(">2H2I2B").unpack_from  # as far as the flags


def _read_be_words_jit(data: memoryview, offset: int) -> tuple[int, int, int, int, int]:
    word0, word1 = read_be32(data, offset), read_be32(data, offset + 4)
    word2, word3 = read_be32(data, offset + 8), read_be32(data, offset + 12)
    return word0, word1, word2, word3, read_be32(data, offset + 16)


def _read_le_words_jit(data: memoryview, offset: int) -> tuple[int, int, int, int]:
    word0, word1 = read_le32(data, offset), read_le32(data, offset + 4)
    return word0, word1, read_le32(data, offset + 8), read_le32(data, offset + 12)


def _read_tcp_header_jit(data: memoryview, offset: int) -> tuple[int, int, int, int, int, int]:
    source_port, destination_port = read_be16(data, offset), read_be16(data, offset + 2)
    sequence, ack = read_be32(data, offset + 4), read_be32(data, offset + 8)
    size, flags = read_u8(data, offset + 12), read_u8(data, offset + 13)
    return source_port, destination_port, sequence, ack, size, flags


def compute_crc(data: memoryview) -> int:
    return zlib.crc32(data)


# Slicing-by-4 table, indexed by the number of following bytes and then by the byte.
_CRC_TABLE = np.array(
    [
        [zlib.crc32(bytes([byte]) + bytes(count), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)]
        for count in range(4)
    ],
    np.uint32,
)


def _compute_crc_jit(data: memoryview) -> int:
    crc, word_count = 0xFFFFFFFF, len(data) // 4
    for index in range(word_count):
        crc ^= read_le32(data, 4 * index)
        low = _CRC_TABLE[3, crc & 0xFF] ^ _CRC_TABLE[2, crc >> 8 & 0xFF]
        crc = (low ^ _CRC_TABLE[1, crc >> 16 & 0xFF] ^ _CRC_TABLE[0, crc >> 24 & 0xFF]) & 0xFFFFFFFF
    for index in range(4 * word_count, len(data)):
        crc = _CRC_TABLE[0, (crc ^ data[index]) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


_unregistered |= {
    copy_array: _copy_array_jit,
    read_u8: _read_u8_jit,
    read_be16: _read_be16_jit,
    read_le16: _read_le16_jit,
    read_be_words: _read_be_words_jit,
    read_le_words: _read_le_words_jit,
    read_tcp_header: _read_tcp_header_jit,
    compute_crc: _compute_crc_jit,
}
