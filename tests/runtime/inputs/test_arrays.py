import numpy as np
import pytest

from tcc.runtime.errors import TccError
from tcc.runtime.inputs.arrays import read_arrays
from tests.data import create_session_arrays, encode_idx, save_idx

INPUTS, LABELS = create_session_arrays(30, 16)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_images_are_flattened_and_labelled(tmp_path, suffix):
    save_idx(tmp_path, "t10k", INPUTS.reshape(-1, 4, 4), LABELS, suffix)
    (shard,) = read_arrays(tmp_path / f"t10k-images-idx3-ubyte{suffix}")
    np.testing.assert_array_equal(shard.rows, INPUTS)
    np.testing.assert_array_equal(shard.labels, LABELS)


def test_truncated_idx_file_raises(tmp_path):
    (tmp_path / "images").write_bytes(encode_idx(INPUTS)[:-1])
    with pytest.raises(TccError, match="declares 480 bytes, but the file contains 479"):
        read_arrays(tmp_path / "images")


@pytest.mark.parametrize(
    "arrays",
    [
        {"sessions": INPUTS, "labels": LABELS},
        {"X": INPUTS.astype(np.int64), "y": LABELS[:, None].astype(float)},
        {"x_train": (INPUTS / 255).astype(np.float32), "y_train": np.eye(3)[LABELS]},
    ],
)
def test_npz_accepts_conventional_keys_and_dtypes(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    (shard,) = read_arrays(tmp_path / "a.npz")
    np.testing.assert_array_equal(shard.rows, INPUTS)
    np.testing.assert_array_equal(shard.labels, LABELS)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": INPUTS}, "no array named 'sessions' or 'x'; it has: a"),
        ({"x": INPUTS / 7}, "not bytes"),
        ({"x": INPUTS.astype(np.int8)}, "not bytes"),
        ({"x": INPUTS, "y": LABELS[1:]}, "30 sessions but 29 labels"),
        ({"x": INPUTS, "y": LABELS / 3}, "one label per session"),
        ({"x": INPUTS, "y": LABELS.astype(object)}, "allow_pickle=False"),
    ],
)
def test_invalid_npz_raises_with_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(TccError, match=cause):
        read_arrays(tmp_path / "a.npz")
