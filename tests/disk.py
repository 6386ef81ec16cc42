"""Simulation of a full disk, through the file size limit."""

import resource
from contextlib import contextmanager
from unittest.mock import patch

from tcc.runtime.native.library import Library


@contextmanager
def limit_file_size(size_bytes):
    """Fail each write past `size_bytes` with EFBIG, in this process and in its children.

    The limit simulates a full disk, so it is lifted for the memory file that holds a library.
    """
    load_instance = Library.load_instance

    def load_without_limit(library):
        with _set_file_size_limit(resource.RLIM_INFINITY):
            return load_instance(library)

    with (
        _set_file_size_limit(size_bytes),
        patch.object(Library, "load_instance", load_without_limit),
    ):
        yield


@contextmanager
def _set_file_size_limit(size_bytes):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
