import pytest

from tcc.compiler.cascade.evaluation import diagnose_error
from tcc.compiler.metrics import compute_wilson_interval


@pytest.mark.parametrize(
    ("error_count", "irreducible_error", "expected"),
    [(90, 0.04, "steady"), (200, 0.04, "stale"), (200, 0.15, "conflicts"), (200, 0.1, "both")],
)
def test_diagnosis_identifies_cause_of_error_increase(error_count, irreducible_error, expected):
    assert (
        diagnose_error(
            compute_wilson_interval(error_count, 1000),
            irreducible_error,
            compute_wilson_interval(80, 1000),
            0.04,
        )
        == expected
    )
