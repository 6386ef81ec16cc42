"""Fits the lookup tables that map a table row's input levels to the detector's code.

A number's coordinate is its logarithm, whatever `scale` the network uses, since ranks hide how far
a value is from the others. A text is one-hot.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import assert_never

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.inference.unknown import Int8Rows, LookupEncoder
from tcc.runtime.inputs.columns import MAX_LEVEL, BinnedColumn, Column, NumberColumn, TextColumn

Floats = NDArray[np.float64]

# A column's training range has length 1.
_OUTLIER_MARGIN = 0.5  # beyond that range
_HALF_MARGIN_ROWS = 200  # a range from few rows is often exceeded, so its margin is smaller
_MISSING_COORDINATE = -0.25
_ONE_HOT_COORDINATE = 0.5
_MAX_TEXT_ELEMENTS = 16
_MIN_DEVIATION = 0.15  # added to each standard deviation, so that no rare value dominates
_STEPS_PER_DEVIATION = 24


@frozen(eq=False)
class CodeElement:
    """Gives a value for each level of the input at `position`. The last applies to higher levels.

    A number's values are unscaled, and NaN at the level of a missing value.
    """

    position: int
    values: Floats
    is_number: bool


def list_code_elements(columns: Sequence[Column]) -> list[CodeElement]:
    positions = accumulate((column.width for column in columns), initial=0)
    pairs = zip(columns, positions, strict=False)
    return [element for pair in pairs for element in _iterate_column_elements(*pair)]


def _iterate_column_elements(column: Column, position: int) -> Iterator[CodeElement]:
    match column:
        case NumberColumn():
            values = np.interp(np.arange(MAX_LEVEL + 1), column.levels, column.knots)
            values[: column.levels[0]] = np.nan
            yield CodeElement(position, values, is_number=True)
        case BinnedColumn():
            low, high = np.array(column.edges[:-1]), np.array(column.edges[1:])
            is_positive = low > 0  # a bin's geometric centre suits a logarithm
            centres = np.where(is_positive, np.sqrt(np.abs(low * high)), (low + high) / 2)
            yield CodeElement(position, np.r_[np.nan, low[0], centres[1:]], is_number=True)
        case TextColumn(is_one_hot=True):
            for index in range(column.width):
                yield CodeElement(position + index, np.array([0.0, 1.0]), is_number=False)
        case TextColumn():  # level 0 is unseen text, and the rarest values share an element
            count = min(column.level_count, _MAX_TEXT_ELEMENTS)
            for values in np.eye(count):
                yield CodeElement(position, values, is_number=False)
        case _:
            assert_never(column)


def fit_lookup_encoder(columns: Sequence[Column], inputs: Int8Rows, width: int) -> LookupEncoder:
    """Return an encoder that standardizes the training `inputs`, padded to `width` elements."""
    elements, tables = list_code_elements(columns), []
    for element in elements:
        levels = np.minimum(inputs[:, element.position].astype(int) + 128, len(element.values) - 1)
        coordinates = element.values * _ONE_HOT_COORDINATE
        if element.is_number:
            coordinates = _compute_log_coordinates(element.values, element.values[levels])
        training = coordinates[levels]
        centred = coordinates - (training.min() + training.max()) / 2
        steps = centred / (training.std() + _MIN_DEVIATION) * _STEPS_PER_DEVIATION
        tables.append(np.rint(steps).clip(-127, 127).astype(np.int8))
    padding_count = width - len(elements)
    tables += [np.zeros(1, np.int8)] * padding_count
    positions = [element.position for element in elements] + [0] * padding_count
    starts = np.cumsum([0, *map(len, tables)], dtype=np.int64)
    return LookupEncoder(np.array(positions, np.int64), starts, np.concatenate(tables))


def _compute_log_coordinates(values: Floats, training_values: Floats) -> Floats:
    """Map `values` to logarithms, with the range of `training_values` scaled to [0, 1]."""
    numbers = training_values[np.isfinite(training_values)]
    magnitudes = np.abs(numbers[numbers != 0])
    unit = np.quantile(magnitudes, 0.01) if len(magnitudes) else 1.0
    low, high = np.arcsinh(np.quantile(numbers, [0, 1]) / unit) if len(numbers) else (0, 0)
    coordinates = (np.arcsinh(values / unit) - low) / (high - low or 1)
    margin = _OUTLIER_MARGIN * len(numbers) / (len(numbers) + _HALF_MARGIN_ROWS)
    if low == high:  # any other value of a constant column is an outlier
        coordinates = np.sign(coordinates) * margin
    bounded = coordinates.clip(-margin, 1 + margin)
    return np.asarray(np.nan_to_num(bounded, nan=_MISSING_COORDINATE))
