"""Tests that a profile's measurements replace the estimated costs."""

from pathlib import Path

import pytest

from tcc.compiler.cascade.cost_model import apply_profile, compute_local_exit_costs
from tcc.pipeline.builds import load_build
from tcc.runtime.inference.profile import Profile

COSTS = load_build(Path(__file__).parents[2] / "released/cascade").cascade.costs


def test_profile_scales_local_time_of_every_tier():
    profile = Profile(format_version=1, seconds={"early": 100 * COSTS.legs[0].seconds[0]})
    expected = [100 * exit_cost.seconds for exit_cost in compute_local_exit_costs(COSTS)]
    for costs in (
        (profiled_costs := apply_profile(COSTS, profile)),
        apply_profile(profiled_costs, profile),
    ):
        assert [
            exit_cost.seconds for exit_cost in compute_local_exit_costs(costs)
        ] == pytest.approx(expected)
        assert costs.seconds_without_exits == pytest.approx(100 * COSTS.seconds_without_exits)
        assert costs.legs[1].seconds == COSTS.legs[1].seconds
