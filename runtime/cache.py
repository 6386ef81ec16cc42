"""Locates the cache directory, and caches files in it."""

import os
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from platformdirs import user_cache_path

from tcc.runtime.atomic import write_atomically

_CHECKSUM_BYTES = 32


def get_cache_directory() -> Path:
    return Path(os.environ.get("TCC_CACHE") or user_cache_path("tcc"))


def load_cached_bytes(name: str, compute: Callable[[], bytes]) -> bytes:
    """Return the cache entry `name`, or else cache and return the result of `compute`.

    A corrupt entry is replaced. If the cache is not writable, every call computes.
    """
    path = get_cache_directory() / name
    with suppress(OSError):
        entry = path.read_bytes()
        if sha256(data := entry[_CHECKSUM_BYTES:]).digest() == entry[:_CHECKSUM_BYTES]:
            return data
    data = compute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(sha256(data).digest() + data)
    return data
