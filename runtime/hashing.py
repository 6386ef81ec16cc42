"""Content hashes, for cache keys and for the identity of a search."""

import hashlib

import numpy as np


def compute_digest(*parts: object) -> str:
    """Hash arrays and bytes by their content, and any other value by its `repr`."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(repr((part.dtype, part.shape)).encode())
            hasher.update(hashlib.sha256(np.ascontiguousarray(part).reshape(-1).data).digest())
        else:
            data = part if isinstance(part, bytes) else ascii(part).encode()
            hasher.update(hashlib.sha256(data).digest())
    return hasher.hexdigest()
