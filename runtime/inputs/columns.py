"""Encode one table column as model inputs, each a level from 0 to 255.

The arithmetic is a float32 comparison, subtraction, multiplication and truncation. No compiler can
fuse or reorder those, so C gives the same levels as NumPy, and needs no libm.
"""

from collections.abc import Sequence

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike, NDArray

MAX_LEVEL = 255


@frozen
class NumberColumn:
    """Maps numbers to levels by non-decreasing linear interpolation, clamped at the end knots."""

    name: str
    knots: tuple[float, ...]  # float32 values, strictly ascending, at least two
    levels: tuple[int, ...]  # at each knot
    missing: int  # the level of NaN

    def __attrs_post_init__(self) -> None:
        if (count := len(self.knots)) < 2:
            raise ValueError(f"column {self.name!r} needs 2 or more knots, got {count}")
        if count != len(self.levels):
            raise ValueError(f"column {self.name!r} needs {count} levels, got {len(self.levels)}")

    @property
    def width(self) -> int:
        return 1

    @property
    def level_count(self) -> int:
        return MAX_LEVEL + 1

    def compute_slopes(self) -> NDArray[np.float32]:
        return (np.diff(self.levels) / np.diff(self.knots)).astype(np.float32)

    def encode_levels(self, numbers: ArrayLike) -> NDArray[np.uint8]:
        knots = np.array(self.knots, np.float32)
        values = _cast_to_float32(numbers)
        is_missing = np.isnan(values)
        values = np.fmin(np.fmax(values, knots[0]), knots[-1])
        segments = np.zeros(values.shape, np.uint8)
        for knot in knots[1:]:  # for so few knots, faster than a binary search
            segments += values >= knot
        indices = segments.astype(np.intp)
        slopes = np.append(self.compute_slopes(), np.float32(0))
        increments = (values - knots[indices]) * slopes[indices]
        levels: NDArray[np.uint8] = np.array(self.levels, np.uint8)[indices]
        levels += increments.astype(np.uint8)
        levels[is_missing] = self.missing
        return levels


@frozen
class BinnedColumn:
    """Maps a number to its bin, counted from level 1. The outer bins are unbounded."""

    name: str
    # Ascending float32 values: the training minimum, the start of each later bin, and the maximum.
    edges: tuple[float, ...]
    missing: int  # the level of NaN: 0, unless training had no missing value

    def __attrs_post_init__(self) -> None:
        if not 2 <= (count := len(self.edges)) <= MAX_LEVEL + 1:
            raise ValueError(f"column {self.name!r} needs 2 to {MAX_LEVEL + 1} edges, got {count}")

    @property
    def width(self) -> int:
        return 1

    @property
    def level_count(self) -> int:
        return len(self.edges)

    @property
    def knots(self) -> tuple[float, ...]:
        """The start of each bin, which is where the level changes, and then the maximum."""
        return self.edges

    def encode_levels(self, numbers: ArrayLike) -> NDArray[np.uint8]:
        values, thresholds = _cast_to_float32(numbers), np.array(self.edges[1:-1], np.float32)
        levels = np.searchsorted(thresholds, values, "right").astype(np.uint8) + np.uint8(1)
        levels[np.isnan(values)] = self.missing
        return levels


@frozen
class TextColumn:
    """Encodes the entry of `values` that a text matches. Any other text has only the level 0."""

    name: str
    values: tuple[str, ...]
    # Whether each value has an input, set to `MAX_LEVEL`. Otherwise the level is its index plus 1.
    is_one_hot: bool = True

    @property
    def width(self) -> int:
        return len(self.values) if self.is_one_hot else 1

    @property
    def level_count(self) -> int:
        return MAX_LEVEL + 1 if self.is_one_hot else len(self.values) + 1

    def encode_levels(self, texts: Sequence[str | None]) -> NDArray[np.uint8]:
        indices: dict[str | None, int] = {value: index for index, value in enumerate(self.values)}
        return self.encode_indices(np.array([indices.get(text, -1) for text in texts], np.int32))

    def encode_indices(self, indices: NDArray[np.int32]) -> NDArray[np.uint8]:
        """Return the (n, width) levels of `indices` into `values`. An index of -1 gives zeros."""
        if not self.is_one_hot:
            return (indices[:, None] + 1).astype(np.uint8)
        one_hot_rows = np.eye(self.width + 1, self.width, dtype=np.uint8) * np.uint8(MAX_LEVEL)
        return one_hot_rows.take(indices, axis=0)


NumericColumn = NumberColumn | BinnedColumn
Column = NumericColumn | TextColumn


def _cast_to_float32(numbers: ArrayLike) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return np.asarray(numbers).astype(np.float32)


def quantize_values(values: ArrayLike, scale: float, zero_point: int) -> NDArray[np.int8]:
    steps = (np.asarray(values, np.float32) / np.float32(scale)).astype(np.float64)
    integers = np.trunc(steps + np.copysign(0.5, steps))
    tensor: NDArray[np.int8] = np.clip(integers + zero_point, -128, 127).astype(np.int8)
    return tensor
