"""Detect identical rows and files, within a data set and against a build's training data."""

from collections.abc import Mapping
from hashlib import sha256, shake_128
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.compiler.data.audit import Audit
from tcc.compiler.data.file_names import has_test_word
from tcc.runtime.artifact.manifest import read_verified_file
from tcc.runtime.inputs.shards import Rows, Shard

_END_BYTES = 1 << 16
ROW_HASHES_FILE = "training_rows.bin"  # the sorted hashes, as little-endian uint32

Hashes = NDArray[np.uint32]


def find_first_copies(rows: "Rows | NDArray[np.float32]") -> NDArray[np.intp]:
    """Return, for each row, the index of the first row that is identical to it."""
    if isinstance(rows, np.ndarray):
        indices: dict[bytes, int] = {}
        return np.array([indices.setdefault(row.tobytes(), i) for i, row in enumerate(rows)], int)
    hashes = rows.hash_rows().to_numpy()  # 64 bits: a false match needs billions of rows
    order = np.argsort(hashes)
    starts = np.flatnonzero(np.r_[True, np.diff(hashes[order]) != 0])
    row_ids = np.empty(len(order), np.intp)
    row_ids[order] = np.minimum.reduceat(order, starts).repeat(np.diff(starts, append=len(order)))
    return row_ids


def fingerprint_file(shard: Shard) -> str:
    """Hash the file's size, test flag and first and last 64 KiB, so that a moved file matches."""
    if not shard.path.is_file():  # a pipe cannot be read twice
        return ""
    size = shard.path.stat().st_size
    is_test = shard.is_test or (not shard.extraction and has_test_word(shard.path.name))
    with shard.path.open("rb") as file:
        head = file.read(_END_BYTES)
        file.seek(max(0, size - _END_BYTES))
        return sha256(f"{size} {is_test}".encode() + head + file.read()).hexdigest()[:16]


def count_conflicts(row_ids: NDArray[np.integer], labels: NDArray[np.integer]) -> tuple[int, int]:
    """Return the number of rows with a copy in another class, and the minimum error count."""
    label_count = int(labels.max()) + 1
    pairs, counts = np.unique(row_ids * label_count + labels, return_counts=True)
    starts = np.flatnonzero(np.diff(pairs // label_count, prepend=-1))
    sizes, majority_sizes = np.add.reduceat(counts, starts), np.maximum.reduceat(counts, starts)
    return int(sizes[sizes > majority_sizes].sum()), int((sizes - majority_sizes).sum())


def compute_irreducible_error(rows: NDArray[Any], labels: NDArray[np.integer]) -> float:
    """Return the lowest possible error rate, given identical `rows` with different `labels`."""
    return count_conflicts(find_first_copies(rows), labels)[1] / len(labels)


@frozen(eq=False)
class SeenData:
    row_hashes: Hashes  # of training and validation rows; empty for a build of tcc 0.1.0
    training_files: tuple[str, ...] = ()  # fingerprints
    test_files: tuple[str, ...] = ()

    def find_repeats(self, hashes: Hashes) -> NDArray[np.bool_]:
        if not len(self.row_hashes):
            return np.zeros(len(hashes), bool)
        nearest_hashes = self.row_hashes.take(np.searchsorted(self.row_hashes, hashes), mode="clip")
        return np.asarray(nearest_hashes == hashes)


NOTHING_SEEN = SeenData(np.zeros(0, np.uint32))


def hash_rows(rows: NDArray[Any]) -> Hashes:
    """Hash each row of session bytes, or of a table's unscaled float32 numbers.

    Builds store these, so the function must never change. It is multilinear hashing, which NumPy
    computes for all rows at once. Polars' row hash differs between its versions.
    """
    words = rows if rows.dtype == np.uint8 else np.where(np.isnan(rows), np.nan, rows).view("u4")
    multipliers = np.frombuffer(shake_128(b"tcc rows").digest(8 * rows.shape[1]), "<u8")
    return np.asarray(np.einsum("ij,j->i", words, multipliers, dtype=np.uint64) >> 32, np.uint32)


def dump_row_hashes(hashes: Hashes) -> bytes:
    return hashes.astype("<u4").tobytes()


def load_seen_data(directory: Path, checksums: Mapping[str, str], audit: Audit) -> SeenData:
    """Load the build's row hashes from `directory`, and its file fingerprints from `audit`."""
    is_stored = ROW_HASHES_FILE in checksums
    data = read_verified_file(directory, ROW_HASHES_FILE, checksums) if is_stored else b""
    return SeenData(np.frombuffer(data, "<u4"), audit.training_files, audit.test_files)
