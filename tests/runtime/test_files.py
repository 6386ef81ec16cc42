import tracemalloc

import numpy as np
import pytest

from tcc.runtime import files
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.arrays import read_arrays
from tcc.runtime.tables.read import read_table
from tests.compressors import COMPRESSORS
from tests.data import encode_idx

TABLE = b"size,kind\n" + b"1,a\n" * 10_000_000
IMAGES = encode_idx(np.zeros((40_000, 1000), np.uint8))
parametrize_readers = pytest.mark.parametrize(
    ("read", "content"), [(read_table, TABLE), (read_arrays, IMAGES)], ids=["table", "idx"]
)


@parametrize_readers
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_truncated_compressed_file_is_rejected(tmp_path, read, content, suffix):
    (path := tmp_path / "data").write_bytes(COMPRESSORS[suffix](content[:50_002])[:-9])
    with pytest.raises(TccError, match="data has truncated"):
        read(path)


@parametrize_readers
@pytest.mark.parametrize("suffix", [".gz", ".zst", ".lz4"])
def test_oversized_file_is_rejected_before_loading(tmp_path, monkeypatch, read, content, suffix):
    monkeypatch.setattr(files, "MAX_INPUT_BYTES", len(content) - 1)
    (path := tmp_path / "data").write_bytes(COMPRESSORS[suffix](content))
    tracemalloc.start()
    try:
        with pytest.raises(TccError, match="is larger than"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < len(content) / 3
    finally:
        tracemalloc.stop()


@parametrize_readers
def test_file_over_memory_limit_is_rejected(tmp_path, monkeypatch, read, content):
    monkeypatch.setattr(files, "get_memory_limit", lambda: 10**7)
    (path := tmp_path / "data").write_bytes(content)
    with pytest.raises(TccError, match="needs over half of the"):
        read(path)
