"""Fits the columns of an anomaly detector, with levels for values outside the training range."""

import numpy as np
import polars as pl

from tcc.compiler.data.leakage.column_names import has_label_word, is_label_name
from tcc.compiler.data.scaling import MAX_TEXT_VALUES, fit_column, list_frequent_texts
from tcc.dsl.data_settings import Bins
from tcc.runtime.inputs.columns import BinnedColumn, Column, TextColumn

BIN_COUNT = 120  # with the outer bins, the C's search takes 7 steps
# The outer edges extend the training range by these multiples of its bounds.
_MARGIN_FACTORS = np.array([0.001, 1.0, 30.0])
_MAX_MAGNITUDE = 1e37


def fit_anomaly_columns(rows: pl.DataFrame) -> tuple[Column, ...]:
    """Return an encoding of each column of the one-class `rows`, even if it is constant.

    A constant column that is named like a label is omitted, since it would identify other classes.
    """
    columns: list[Column | None] = []
    for cells in rows:
        is_label = is_label_name(cells.name) or has_label_word(cells.name)
        if not is_label or cells.n_unique() > 1:
            columns.append(_fit_text(cells) if cells.dtype == pl.String else _fit_numbers(cells))
    return tuple(filter(None, columns))


def _fit_text(cells: pl.Series) -> TextColumn | None:
    values = list_frequent_texts(cells, MAX_TEXT_VALUES)
    return TextColumn(cells.name, values, is_one_hot=False) if values else None


def _fit_numbers(cells: pl.Series) -> BinnedColumn | None:
    """Return bins that continue beyond the range of `cells`, and a level for missing values."""
    if not isinstance(column := fit_column(cells, Bins(count=BIN_COUNT)), BinnedColumn):
        return None
    low, *thresholds, high = column.edges
    magnitudes = np.abs([edge for edge in column.edges if edge] or [1.0])
    below = low - max(abs(low), magnitudes.min()) * _MARGIN_FACTORS[::-1]
    above = high + max(abs(high), magnitudes.min()) * _MARGIN_FACTORS
    edges = np.r_[below, thresholds, above].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    return BinnedColumn(cells.name, tuple(np.unique(edges.astype(np.float32)).tolist()), missing=0)
