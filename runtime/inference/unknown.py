"""Detects unknown events in integers, so that a microcontroller and a server decide identically.

An encoder maps an int8 feature vector to a short int8 code. The event's distance is the minimum,
over the prototypes of its predicted class, of the squared Euclidean distance plus that prototype's
penalty. The event is unknown if its distance exceeds the threshold.
"""

from io import BytesIO
from typing import Any

import numpy as np
from attrs import asdict, fields_dict, frozen
from numpy.typing import NDArray

DETECTOR_FILE = "unknown.npz"
CODE_NORM = 127  # the Euclidean norm of a projected code
MAX_COMPONENT = 2047  # of a projection before it is normalized, so that its squares sum in 32 bits
_BATCH_ROWS = 1024
_MAX_FLOAT32_WIDTH = (1 << 24) // 128**2  # float32 holds a longer int8 dot product inexactly

Int8Rows = NDArray[np.int8]
Distances = NDArray[np.int64]
UnknownScores = NDArray[np.float64]


@frozen(eq=False)
class LookupEncoder:
    """Looks up each code element in its own table, by the level of one of a table row's inputs."""

    positions: NDArray[np.int64]  # the input of each code element
    table_starts: NDArray[np.int64]  # one more than `positions`; a level past the end is clamped
    tables: NDArray[np.int8]

    def encode_features(self, features: Int8Rows) -> Int8Rows:
        starts, ends = self.table_starts[:-1], self.table_starts[1:]
        indices = np.minimum(features[:, self.positions] + (starts + 128), ends - 1)
        return np.asarray(self.tables[indices])


@frozen(eq=False)
class ProjectionEncoder:
    """Projects a hidden layer's output, and scales the result to the norm `CODE_NORM`."""

    kernel: Int8Rows  # (code width, features)
    offsets: NDArray[np.int64]

    def encode_features(self, features: Int8Rows) -> Int8Rows:
        sums = multiply_rows(features, self.kernel) + self.offsets
        magnitudes = np.abs(sums)  # C's division truncates toward zero
        magnitudes //= magnitudes.max(axis=1, keepdims=True) // MAX_COMPONENT + 1
        norms = np.sqrt((magnitudes**2).sum(axis=1, keepdims=True)).astype(np.int64)
        codes = np.sign(sums) * (magnitudes * CODE_NORM // np.maximum(norms, 1))
        return np.asarray(codes, np.int8)


Encoder = LookupEncoder | ProjectionEncoder


@frozen(eq=False, kw_only=True)
class Detector:
    """Holds the prototypes, in a group for each class, or in one if the device has no exit."""

    tensor: str  # the name of the feature vector, in the device's model at `model_index`
    model_index: int
    encoder: Encoder
    prototypes: Int8Rows
    biases: Distances  # each prototype's squared norm plus its penalty
    group_starts: NDArray[np.int64]  # one more than the groups
    threshold: int

    @property
    def group_count(self) -> int:
        return len(self.group_starts) - 1

    def compute_distances(self, features: Int8Rows, predicted: NDArray[np.integer]) -> Distances:
        distances = np.empty(len(features), np.int64)
        for group in set(predicted.tolist()):  # `np.unique` imports numpy.ma, in 10 ms
            members = slice(*self.group_starts[group : group + 2])
            group_rows = np.flatnonzero(predicted == group)
            for rows in np.split(group_rows, range(_BATCH_ROWS, len(group_rows), _BATCH_ROWS)):
                codes = self.encoder.encode_features(features[rows])
                terms = self.biases[members] - 2 * multiply_rows(codes, self.prototypes[members])
                distances[rows] = terms.min(axis=1) + np.square(codes, dtype=np.int64).sum(axis=1)
        return distances


def compute_unknown_scores(distances: NDArray[np.integer], threshold: int) -> UnknownScores:
    """Return scores that exceed 1 exactly where `distances` exceed `threshold`."""
    return np.asarray((distances + 1) / (threshold + 1), np.float64)


def multiply_rows(left: Int8Rows, right: Int8Rows) -> NDArray[np.int64]:
    """Return the exact dot product of each pair of rows. BLAS has only floating-point products."""
    dtype = np.float32 if left.shape[1] <= _MAX_FLOAT32_WIDTH else np.float64
    return np.asarray(np.dot(left.astype(dtype), right.astype(dtype).T), np.int64)


def serialize_detector(detector: Detector) -> bytes:
    arrays: dict[str, Any] = asdict(detector, recurse=False)
    arrays |= asdict(arrays.pop("encoder"), recurse=False)
    np.savez(buffer := BytesIO(), allow_pickle=False, **arrays)
    return buffer.getvalue()


def deserialize_detector(data: bytes) -> Detector:
    with np.load(BytesIO(data)) as archive:
        arrays = {name: array if array.ndim else array.item() for name, array in archive.items()}
    encoder_type = LookupEncoder if "tables" in arrays else ProjectionEncoder
    encoder = encoder_type(**{name: arrays.pop(name) for name in fields_dict(encoder_type)})
    return Detector(encoder=encoder, **arrays)
