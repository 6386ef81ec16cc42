"""Writes to a pipe or a socket, and counts the write in the same system call.

A kill between a write and its count would repeat lines. But `sendfile` stores the new source offset
before it returns, even to a process that is being killed, and here it stores it in the state.

Each write's source is at its own page, which enters a pipe whole: the offset is the write's
position times `_STRIDE_BYTES`, plus the bytes sent.
"""

import ctypes
import errno
import os
import sys
import weakref
from select import PIPE_BUF

from tcc.runtime.agent.state.store import Counter, StateStore

_STRIDE_BYTES = 2 * PIPE_BUF


class CountedPipe:
    def __init__(self, store: StateStore) -> None:
        self._store, self._source = store, -1
        self._is_supported = sys.platform == "linux"

    def write(self, descriptor: int, data: bytes | bytearray | memoryview, position: int) -> int:
        """Write `data`, which is at `position`. Return the size written, or 0 if unsupported."""
        if not self._is_supported or len(data) > PIPE_BUF:
            return 0
        try:
            self._load_source(data, position * _STRIDE_BYTES)
        except OSError:
            self._is_supported = False
            return 0
        while (size := self._send_file(descriptor, self._source, self._offset, len(data))) < 0:
            if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS):  # as for a terminal
                self._is_supported = False
                return 0
            if code != errno.EINTR:
                raise OSError(code, os.strerror(code))
        return int(size)

    def _load_source(self, data: bytes | bytearray | memoryview, offset: int) -> None:
        if self._source < 0:
            self._offset = self._store.map_counter(Counter.SENDFILE_OFFSET)
            self._send_file = ctypes.CDLL(None, use_errno=True).sendfile
            self._send_file.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t
            self._send_file.restype = ctypes.c_ssize_t
            self._source = os.memfd_create("tcc-lines")
            weakref.finalize(self, os.close, self._source)
        os.ftruncate(self._source, 0)  # the pipe keeps its reference to the last page
        os.pwrite(self._source, data, offset)
        if not self._store.write_counter(Counter.SENDFILE_OFFSET, offset):
            raise OSError


def read_pipe_position(store: StateStore) -> int:
    """Return the position after the last byte that a `CountedPipe` wrote."""
    return sum(divmod(store.read_counter(Counter.SENDFILE_OFFSET), _STRIDE_BYTES))
