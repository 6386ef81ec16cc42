"""Fit the mapping from each column's values to 256 levels, using only the training rows."""

from typing import assert_never

import numpy as np
import polars as pl
from attrs import evolve
from numpy.typing import NDArray

from tcc.dsl.data_settings import Bins, Log, MinMax, Quantile
from tcc.runtime.inputs.columns import MAX_LEVEL, BinnedColumn, Column, NumberColumn, TextColumn

Floats = NDArray[np.float64]
CurveScale = Quantile | Log | MinMax
Scale = CurveScale | Bins

MAX_TEXT_VALUES = 24
_MAX_INDEXED_TEXT_VALUES = 63
_SEGMENT_COUNT = 16
_MISSING_GAP = 48  # levels between "missing" and the lowest number
# Within these bounds no difference or slope overflows a float32.
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-28, 1e37


def fit_columns(rows: pl.DataFrame, scale: Scale) -> tuple[Column, ...]:
    """Return the encodings of the columns of `rows` that have one."""
    if isinstance(scale, Bins):
        scale = evolve(scale, count=scale.get_count(rows.width))
    return tuple(column for cells in rows if (column := fit_column(cells, scale)))


def fit_column(cells: pl.Series, scale: Scale) -> Column | None:
    """Return the encoding of `cells`, or None if they are empty or are uninformative text."""
    if cells.dtype == pl.String:
        return _fit_text_column(cells, scale)
    numbers = np.asarray(cells.to_numpy(), np.float64)
    has_missing = bool(np.isnan(numbers).any())
    values = _clip_to_float32(numbers[np.isfinite(numbers)])
    if not len(values):
        return None
    if isinstance(scale, Bins):
        column = BinnedColumn(cells.name, _fit_bin_edges(values, scale.get_count(1)), missing=0)
        median_level = int(column.encode_levels([_estimate_median(values)])[0])
        return column if has_missing else evolve(column, missing=median_level)
    knots, heights = _fit_curve(values, scale)
    knots, indices = np.unique(_clip_to_float32(knots), return_index=True)
    # Ranks and logarithms define no position for a missing value, so it gets a separate level.
    min_level = _MISSING_GAP if has_missing and not isinstance(scale, MinMax) else 0
    if len(knots) == 1:  # constant, since training has no evidence about other values
        level = MAX_LEVEL if min_level else (MAX_LEVEL + 1) // 2
        return NumberColumn(cells.name, (0.0, 1.0), (level, level), 0 if min_level else level)
    heights = heights[indices] - heights[0]
    levels = np.rint(min_level + heights / heights[-1] * (MAX_LEVEL - min_level)).astype(int)
    median_level = np.interp(_estimate_median(values), knots, levels)
    missing_level = 0 if min_level else int(median_level)
    return NumberColumn(cells.name, tuple(knots.tolist()), tuple(levels.tolist()), missing_level)


def _estimate_median(numbers: NDArray[np.float32]) -> float:
    return float(np.median(numbers[:: len(numbers) // 4096 + 1]))


def _fit_bin_edges(numbers: NDArray[np.float32], bin_count: int) -> tuple[float, ...]:
    """Return the edges of up to `bin_count` bins of similar weight, each between two values."""
    values, counts = np.unique(numbers, return_counts=True)
    starts, target_count = np.arange(1, len(values)), bin_count
    while len(starts) >= bin_count:  # isolating a frequent value can split a bin in two
        # Damped, or the values that fill most of the rows would take most of the bins.
        starts = _find_bin_starts(np.sqrt(counts), target_count)
        target_count -= max((len(starts) - bin_count) // 2, 1)
    below, above = values[starts - 1], values[starts]
    midpoints = (below + above) / 2
    thresholds = np.where(midpoints > below, midpoints, above)  # adjacent floats have no midpoint
    return (float(values[0]), *thresholds.tolist(), float(values[-1]))


def _find_bin_starts(weights: Floats, bin_count: int) -> NDArray[np.intp]:
    """Return the first index of each bin but the first. A heavy entry gets a bin to itself."""
    heaviest = np.sort(weights)[::-1][:bin_count]
    remaining_weights = weights.sum() - np.cumsum(heaviest) + heaviest
    bin_weight = (remaining_weights / np.arange(bin_count, 0, -1)).min()
    is_heavy = weights > bin_weight
    fractions = np.where(is_heavy, 0, weights / bin_weight)
    bins = np.floor(np.cumsum(fractions) - fractions / 2)
    return np.flatnonzero((np.diff(bins) > 0) | is_heavy[1:] | is_heavy[:-1]) + 1


def list_frequent_texts(cells: pl.Series, max_count: int) -> tuple[str, ...]:
    """Return up to `max_count` texts that occur more than once, the most frequent first."""
    counts = cells.drop_nulls().alias("text").value_counts().filter(pl.col("count") > 1)
    return tuple(counts.sort(["count", "text"], descending=[True, False])["text"].head(max_count))


def _fit_text_column(cells: pl.Series, scale: Scale) -> TextColumn | None:
    max_count = MAX_TEXT_VALUES
    if isinstance(scale, Bins):
        max_count = min(scale.get_count(1), _MAX_INDEXED_TEXT_VALUES)
    if cells.n_unique() < 2 or not (values := list_frequent_texts(cells, max_count)):
        return None
    return TextColumn(cells.name, values, is_one_hot=not isinstance(scale, Bins))


def _clip_to_float32(numbers: NDArray[np.floating]) -> NDArray[np.float32]:
    values = np.asarray(np.clip(numbers, -_MAX_MAGNITUDE, _MAX_MAGNITUDE), np.float32)
    values[np.abs(values) < _MIN_MAGNITUDE] = 0
    return values


def _fit_curve(numbers: NDArray[np.float32], scale: CurveScale) -> tuple[Floats, Floats]:
    """Return the ascending knots of the `scale` curve, and its non-decreasing value at each."""
    bounds = np.array([numbers.min(), numbers.max()], np.float64)
    if bounds[0] == bounds[1]:
        return bounds, bounds
    match scale:
        case MinMax():
            return bounds, bounds
        case Log():
            unit = float(np.quantile(np.abs(numbers[numbers != 0]), 0.01))
            low, high = np.arcsinh(bounds / unit)  # a logarithm that accepts zero and negatives
            heights = np.linspace(low, high, _SEGMENT_COUNT + 1)
            return np.r_[bounds[0], np.sinh(heights[1:-1]) * unit, bounds[1]], heights
        case Quantile():
            values, counts = np.unique(numbers, return_counts=True)
            # Damped, or a value that fills most of the rows would take most of the levels.
            weights = np.sqrt(counts)
            ranks = np.cumsum(weights) - weights / 2
            ranks = (ranks - ranks[0]) / (ranks[-1] - ranks[0])
            # Stretched at both ends, which is where rare classes tend to be.
            heights = np.arccos(1 - 2 * ranks)
            steps = np.linspace(0, heights[-1], _SEGMENT_COUNT + 1)
            indices = np.searchsorted(heights, steps) if len(values) > len(steps) else slice(None)
            return values[indices].astype(np.float64), heights[indices]
        case _:
            assert_never(scale)
