"""Configures how much freed memory glibc's allocator retains."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from <malloc.h>


def tune_malloc(sizes_bytes: dict[int, int]) -> bool:
    """Set each `mallopt` parameter in `sizes_bytes`. Return False if the C library is not glibc."""
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    for parameter, size_bytes in sizes_bytes.items():
        mallopt(parameter, size_bytes)
    return True
