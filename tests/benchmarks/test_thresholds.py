"""Compares the threshold search with an exhaustive grid of 21 steps per threshold."""

import pytest

from tcc.compiler.cascade.thresholds import search_thresholds
from tcc.compiler.metrics import compute_wilson_interval
from tests.compiler.cascade.synthetic import (
    EXIT_COSTS,
    compute_hypervolume,
    create_objectives,
    evaluate_threshold_grid,
    generate_exit_outputs,
)

ROW_COUNT = 100_000
REFERENCE_POINT = 8.0, 0.25  # for the hypervolume

pytestmark = pytest.mark.benchmark(group="thresholds")


def test_nsga2_searches_two_exits(benchmark):
    front = benchmark.pedantic(
        search_thresholds,
        (generate_exit_outputs(ROW_COUNT), 2, EXIT_COSTS[:2], create_objectives()),
        rounds=5,
    )
    benchmark.extra_info["hypervolume"] = compute_hypervolume(
        [(point.energy, point.error) for point in front], REFERENCE_POINT
    )


def test_nsga2_searches_three_exits_and_twelve_classes(benchmark):
    benchmark.pedantic(
        search_thresholds,
        (generate_exit_outputs(ROW_COUNT, 3, 12), 12, EXIT_COSTS, create_objectives(12)),
        rounds=1,
    )


def test_grid_searches_two_exits(benchmark):
    max_rejection_rate = (
        max(
            count
            for count in range(ROW_COUNT // 10)
            if compute_wilson_interval(count, ROW_COUNT).high <= 0.1
        )
        / ROW_COUNT
    )
    points = benchmark.pedantic(
        evaluate_threshold_grid,
        (generate_exit_outputs(ROW_COUNT), 21, max_rejection_rate),
        rounds=1,
    )
    benchmark.extra_info["hypervolume"] = compute_hypervolume(points, REFERENCE_POINT)
