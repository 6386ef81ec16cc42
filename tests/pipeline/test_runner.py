import numpy as np
import pytest

from tcc.pipeline.runner import STAGE_SOURCES, StageRunner, hash_source_files
from tcc.runtime.hashing import compute_digest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TCC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run_stage(runner, key, data):
    result = runner.run_cached("train", [key], int, lambda _: ({"board/file": data}, len(data)))
    return result.files, result.record


def test_stage_runs_once_per_key():
    calls = ("a", b"1"), ("a", b"22"), ("b", b"333")
    stage_outputs = [run_stage(StageRunner(), key, data) for key, data in calls]
    assert stage_outputs == [({"board/file": b"1"}, 1)] * 2 + [({"board/file": b"333"}, 3)]


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda data: data[:-9], lambda data: data[:45] + b"??" + data[47:]]
)
def test_corrupt_entry_is_recomputed(cache, corrupt_bytes):
    run_stage(StageRunner(), "a", bytes(range(99)))
    (entry,) = cache.rglob("*.zip")
    entry.write_bytes(corrupt_bytes(entry.read_bytes()))
    assert run_stage(StageRunner(), "a", b"2") == ({"board/file": b"2"}, 1)


def test_unwritable_cache_keeps_stage_result(cache):
    cache.touch()
    assert run_stage(runner := StageRunner(), "a", b"1") == ({"board/file": b"1"}, 1)
    assert "cannot cache" in runner.warnings[0]


def test_digest_covers_array_content_and_part_boundaries():
    zeros = np.zeros(9999, np.uint8)
    changed_array = zeros.copy()
    changed_array[5000] = 1
    arrays = zeros, changed_array, zeros.reshape(9, -1), zeros.view(np.int8), zeros[:0]
    assert (
        len(
            {*map(compute_digest, arrays), compute_digest(b"ab", b"c"), compute_digest(b"a", b"bc")}
        )
        == 7
    )


def test_source_hash_changes_with_source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "a_stage").mkdir()
    (tmp_path / "a_stage/__init__.py").write_text("")
    original_digest = hash_source_files("a_stage")
    assert hash_source_files("a_stage") == original_digest
    (tmp_path / "a_stage/__init__.py").write_text("x = 1")
    assert hash_source_files("a_stage") != original_digest


def test_every_stage_source_exists():
    names = {name for sources in STAGE_SOURCES.values() for name in sources}
    assert len({hash_source_files(f"tcc.{name}") for name in names}) == len(names)
    with pytest.raises(ModuleNotFoundError):
        hash_source_files("tcc.compiler.moved")
