import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcc.compiler.data.scaling import MAX_TEXT_VALUES, fit_column, fit_columns
from tcc.dsl.data_settings import Bins, Log, MinMax, Quantile

HEAVY_TAILED = np.exp(np.random.default_rng(0).normal(0, 6, 5000))


def fit_numbers(numbers, scale):
    return fit_column(pl.Series("x", numbers, pl.Float64), scale)


def test_min_max_matches_scikit_learn_within_one_level():
    from sklearn.preprocessing import minmax_scale

    numbers = np.random.default_rng(0).normal(50, 20, 500)
    levels = fit_numbers(numbers, MinMax()).encode_levels(numbers)
    np.testing.assert_allclose(levels, minmax_scale(numbers, (0, 255)), atol=1.001)


def test_log_scale_spaces_decades_equally():
    levels = fit_numbers(np.logspace(0, 9, 1000), Log()).encode_levels(np.logspace(1, 9, 9))
    np.testing.assert_allclose(np.diff(levels), 255 / 9, atol=5)


@pytest.mark.parametrize("scale", [Quantile(), Log()])
@pytest.mark.parametrize("unit", [1e-15, 1, -1e9])
def test_heavy_tail_spans_levels_in_any_unit(scale, unit):
    levels = fit_numbers(HEAVY_TAILED * unit, scale).encode_levels(HEAVY_TAILED * unit)
    assert np.bincount(levels).max() < 0.05 * len(HEAVY_TAILED)


def test_dominant_value_preserves_resolution_of_other_values():
    column = fit_numbers(np.r_[np.zeros(95_000), HEAVY_TAILED], Quantile())
    assert len(np.unique(column.encode_levels(HEAVY_TAILED))) > 200


def test_missing_value_gets_separate_level_if_seen_in_training():
    column = fit_numbers([1, 2, 3, None], Quantile())
    assert column.missing < min(column.levels)


def test_missing_value_maps_to_median_if_unseen_in_training():
    column = fit_numbers([1, 2, 3, 4, 100], Quantile())
    assert column.missing == column.encode_levels([3])[0]


def test_constant_column_maps_every_value_to_one_level():
    assert len(set(fit_numbers([7, 7], Quantile()).encode_levels([-1e9, 7, 1e9, np.nan]))) == 1


def test_text_column_keeps_most_frequent_values():
    texts = [f"t{n}" for n in range(40) for _ in range(n)]
    column = fit_column(pl.Series("x", texts), Quantile())
    assert column.values == tuple(f"t{39 - n}" for n in range(MAX_TEXT_VALUES))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(), max_size=60), st.sampled_from([Quantile(), Log(), MinMax()]))
def test_fitted_map_is_monotonic_with_finite_slopes(numbers, scale):
    column = fit_numbers([0.0, *numbers], scale)
    assert np.isfinite(column.compute_slopes()).all()
    assert (np.diff(np.float32(column.knots)) > 0).all()
    probes = np.sort([*column.knots, *(number for number in numbers if number == number)])
    assert (np.diff(column.encode_levels(probes).astype(int)) >= 0).all()


def test_bins_separate_adjacent_floats():
    numbers = [-1e30, 0, 1, np.nextafter(np.float32(1), np.float32(2)), 1460, 1461]
    assert fit_numbers(numbers, Bins()).encode_levels(numbers).tolist() == [1, 2, 3, 4, 5, 6]


def test_frequent_values_get_bins_to_themselves():
    frequent_values = [100, 101, 1460]
    column = fit_numbers(np.r_[np.arange(5000), np.repeat(frequent_values, 2000)], Bins())
    levels = column.encode_levels(np.arange(5000))
    assert np.bincount(levels)[levels[frequent_values]].tolist() == [1, 1, 1]
    assert 250 <= levels.max() == column.level_count - 1
    assert np.bincount(levels).max() < 25


def test_bins_reserve_level_zero_for_missing_values_seen_in_training():
    probes = [np.nan, -np.inf, np.inf]
    assert fit_numbers([1, 2, 3, None], Bins()).encode_levels(probes).tolist() == [0, 1, 3]
    assert fit_numbers([1, 2, 3], Bins()).encode_levels(probes).tolist() == [2, 1, 3]


def test_bins_encode_text_as_one_index():
    column = fit_column(pl.Series("x", ["udp"] * 2 + ["tcp"] * 3 + ["gre"]), Bins())
    assert column.encode_levels(["tcp", "udp", "gre", None]).tolist() == [[1], [2], [0], [0]]


def test_wide_table_gets_fewer_bins():
    rows = pl.DataFrame(np.random.default_rng(0).normal(size=(300, 512)))
    assert {column.level_count - 1 for column in fit_columns(rows, Bins())} == {40}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(), st.integers(1, 200)), max_size=30), st.integers(4, 12))
def test_bins_are_ordered_nonempty_and_within_count(values_and_counts, bin_count):
    numbers = np.array([0.0, *(value for value, count in values_and_counts for _ in range(count))])
    column = fit_numbers(numbers, Bins(bin_count))
    levels = column.encode_levels(np.sort(numbers[np.isfinite(numbers)]))
    assert (np.diff(levels.astype(int)) >= 0).all()
    assert set(levels) == set(range(1, column.level_count))
    assert levels.max() <= bin_count
