import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcc.dsl.units import Dimension
from tcc.report.charts import create_percent_axis, create_quantity_axis
from tcc.report.formatting import format_percent


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 10**6).map(lambda n: n / 10**6), min_size=1))
def test_percent_axis_spans_values_within_unit_interval(values):
    axis = create_percent_axis("", values)
    assert 0 <= axis.low <= min(values) + 1e-12
    assert max(values) - 1e-12 <= axis.high <= 1 + 1e-12
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 7


def test_wide_range_uses_log_scale_and_suitable_unit():
    axis = create_quantity_axis("latency", [0.0002, 0.05], Dimension.TIME)
    assert axis.title == "latency (ms, log scale)"
    assert list(axis.ticks.values()) == ["0.1", "0.3", "1", "3", "10", "30", "100"]
    assert axis.to_percent(0.001) == pytest.approx(33.3)


def test_percent_never_rounds_to_0_or_100():
    assert list(map(format_percent, (0, 1e-5, 0.5, 0.99999, 1))) == [
        "0.0%",
        "<0.1%",
        "50.0%",
        ">99.9%",
        "100.0%",
    ]
