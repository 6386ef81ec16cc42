import math
from itertools import count

import pytest

from tcc.runtime.traffic import jit


@pytest.fixture(params=["interpreted", "compiled"])
def kernel_mode(request, monkeypatch):
    """Run the test with interpreted kernels, and again with compiled ones."""
    monkeypatch.setattr(
        jit, "COMPILE_THRESHOLD_PACKETS", 0 if request.param == "compiled" else math.inf
    )
    monkeypatch.setattr(jit, "request_compilation", lambda: None)


@pytest.fixture
def write_capture(tmp_path):
    """Return a function that writes bytes to a new file and returns its path."""
    numbers = count()

    def write_file(data):
        path = tmp_path / f"{next(numbers)}.pcap"
        path.write_bytes(data)
        return path

    return write_file
