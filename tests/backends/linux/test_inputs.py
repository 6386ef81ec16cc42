"""Compares the library's scaling of raw columns with Python's."""

import ctypes

import numpy as np
import pytest

from tcc.backends.firmware.shared_library import compile_library
from tcc.backends.linux.inputs import generate_scaler_unit
from tcc.runtime.inputs.columns import BinnedColumn, NumberColumn, TextColumn
from tcc.runtime.inputs.table_columns import TableFeatures
from tcc.runtime.native.library import Library, get_host_platform

CURVES = (
    NumberColumn("wide", (-(2.0**100), -1.5, 0.0, 2.0**-60, 7.0), (0, 3, 100, 101, 255), 17),
    NumberColumn("flat", (1.0, 2.0), (128, 128), 0),
    *(NumberColumn(f"c{i}", (0.0, 3.0 + i, 1000.0), (0, 200, 255), 255) for i in range(3)),
)
BINS = BinnedColumn("one", (0.0, 1.0), 0), BinnedColumn("many", tuple(map(float, range(255))), 9)
TEXT = TextColumn("text", ("a", "b", "c"))


@pytest.mark.parametrize(
    "columns",
    [CURVES, (CURVES[0], TEXT, *CURVES[1:]), (TextColumn("text", TEXT.values, False), *BINS)],
    ids=["numbers", "one-hot text", "bins"],
)
def test_scaled_inputs_match_python_at_every_boundary(columns):
    features, rng, cells = TableFeatures(columns=columns), np.random.default_rng(0), []
    for column in columns:
        if isinstance(column, TextColumn):
            values = np.arange(-1, len(column.values))
        else:
            levels = getattr(column, "levels", range(len(column.knots)))
            points = np.interp(np.arange(256), levels, column.knots).astype(np.float32)
            neighbours = [np.nextafter(points, np.float32(limit)) for limit in (-np.inf, np.inf)]
            values = np.concatenate([points, *neighbours, [np.nan, np.inf, -np.inf, -0.0, 1e-45]])
        cells.append(rng.permutation(np.resize(values, 800)))
    rows = np.column_stack(cells).astype(np.float32)

    library = compile_library([generate_scaler_unit(features, b"graph")], get_host_platform())
    instance = Library(library).load_instance()
    rows = np.concatenate([rows, rows[:50].repeat(2, axis=0), rows[::-1]])
    rows[-400::2, 0] = rows[0, 0]  # so that only some columns change between two rows
    rows[-399::2, 1:] = rows[-400::2, 1:]
    for batch in rows, rows[::-1].copy():  # the second must not reuse the first's indices
        scaled = np.empty((len(batch), features.input_length), np.float32)
        inverse, row_count = np.empty(len(batch), np.intp), ctypes.c_size_t(len(batch))
        arguments = batch.ctypes, row_count, scaled.ctypes, inverse.ctypes
        unique_count = instance.tcc_scale_unique_rows(*arguments)
        assert np.array_equal(scaled[:unique_count][inverse], features._scale_columns(batch.T))
        assert unique_count < len(batch) - 400
