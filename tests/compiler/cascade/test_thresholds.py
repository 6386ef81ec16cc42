import numpy as np
import pytest
from attrs import evolve

from tcc.compiler.cascade.cost_model import ExitCost
from tcc.compiler.cascade.metrics import (
    ExitOutputs,
    OperatingPoint,
    apply_thresholds,
    compute_cascade_metrics,
    finalize_thresholds,
    select_point,
)
from tcc.compiler.cascade.objectives import resolve_objectives
from tcc.compiler.cascade.thresholds import search_thresholds
from tcc.compiler.metrics import compute_wilson_interval
from tcc.dsl.settings import Nsga2, Thresholds
from tcc.dsl.units import Limit
from tcc.runtime.errors import TccError
from tcc.runtime.inference.exit_rule import UNREACHABLE_THRESHOLD
from tests.compiler.cascade.synthetic import (
    EXIT_COSTS,
    compute_hypervolume,
    create_objectives,
    evaluate_threshold_grid,
    generate_exit_outputs,
)

SMALL_NSGA2 = Nsga2(40, 20)


def create_point(energy, error, thresholds=((0, 0),)):
    other_metrics = dict.fromkeys(("latency", "offloaded", "rejected", "false_alarms"), 0.0)
    return OperatingPoint(thresholds=thresholds, energy=energy, error=error, **other_metrics)


def test_front_hypervolume_matches_grid_search():
    outputs = generate_exit_outputs(5000)
    front = search_thresholds(outputs, 2, EXIT_COSTS[:2], create_objectives())
    max_rejected = (
        max(count for count in range(500) if compute_wilson_interval(count, 5000).high <= 0.1)
        / 5000
    )
    points, reference = [(point.energy, point.error) for point in front], (8.0, 0.25)
    assert compute_hypervolume(points, reference) >= compute_hypervolume(
        evaluate_threshold_grid(outputs, 31, max_rejected), reference
    )


@pytest.mark.parametrize(("exit_count", "class_count"), [(1, 2), (2, 2), (3, 12)])
def test_points_meet_limits_and_match_exit_rule(exit_count, class_count):
    outputs, exit_costs = (
        generate_exit_outputs(1999, exit_count, class_count),
        EXIT_COSTS[:exit_count],
    )
    limits = {"rejected": 0.05, "offloaded": 0.3, "false_alarms": 0.75}
    settings = {name: Limit(value) for name, value in limits.items()} | {"latency": Limit(0.02)}
    front = search_thresholds(
        outputs,
        class_count,
        exit_costs,
        create_objectives(class_count, using=SMALL_NSGA2, benign=0, **settings),
    )
    for point in front:
        metrics = compute_cascade_metrics(
            outputs, finalize_thresholds(point, outputs), exit_costs, 0
        )
        assert (metrics.error.value, metrics.joules) == pytest.approx((point.error, point.energy))
        assert metrics.seconds == pytest.approx(point.latency)
        assert metrics.seconds <= 0.02
        for name, limit in limits.items():
            assert getattr(metrics, name).value == pytest.approx(getattr(point, name))
            assert getattr(metrics, name).high <= limit
    errors = [point.error for point in front]
    assert errors == sorted(set(errors), reverse=True)
    assert errors[-1] < np.mean(outputs.predicted[0] != outputs.labels)


def test_search_is_deterministic_for_seed():
    first_front, second_front = (
        search_thresholds(
            generate_exit_outputs(500), 2, EXIT_COSTS[:2], create_objectives(using=SMALL_NSGA2)
        )
        for _ in "12"
    )
    assert first_front == second_front


def test_search_satisfies_zero_limit():
    front = search_thresholds(
        generate_exit_outputs(300),
        2,
        EXIT_COSTS[:2],
        create_objectives(using=SMALL_NSGA2, rejected=Limit(0.0)),
    )
    assert {point.rejected for point in front} == {0}


def test_unpredicted_class_gets_zero_threshold():
    front = search_thresholds(
        generate_exit_outputs(300), 3, EXIT_COSTS[:2], create_objectives(3, using=SMALL_NSGA2)
    )
    assert {row[2] for point in front for row in point.thresholds} == {0}


def test_infeasible_limit_error_reports_closest_value():
    exit_costs = ExitCost(0.03, 1, True), ExitCost(0.05, 1, True)
    with pytest.raises(TccError, match=r"latency 30 ms \(limit 10 ms\)"):
        search_thresholds(
            generate_exit_outputs(300),
            2,
            exit_costs,
            create_objectives(using=SMALL_NSGA2, latency=Limit(0.01)),
        )


def test_error_names_only_limit_with_insufficient_rows():
    limits = {"rejected": Limit(0.01), "false_alarms": Limit(0.02)}
    outputs = generate_exit_outputs(1000)
    accurate_outputs = evolve(outputs, predicted=np.stack([outputs.labels] * 2))
    accurate_outputs.predicted[:, np.flatnonzero(outputs.labels == 0)[:7]] = 1
    accurate_outputs.scores[:] = 60_000
    with pytest.raises(TccError, match=r"have false_alarms 1\.\d+% \(limit 2%, but this row"):
        search_thresholds(
            accurate_outputs, 2, EXIT_COSTS[:2], create_objectives(using=SMALL_NSGA2, **limits)
        )


@pytest.mark.parametrize(("criterion", "expected"), [("knee", 1), ("energy", 0), ("error", 3)])
def test_criterion_selects_expected_point(criterion, expected):
    front = [
        create_point(1, 0.3),
        create_point(2, 0.12),
        create_point(5, 0.11),
        create_point(9, 0.1),
    ]
    assert select_point(front, evolve(create_objectives(), pick=criterion)) == expected


def test_finalize_lowers_last_exit_thresholds():
    scores = np.array([[40_000, 60_000], [41_000, 61_000]], np.int32)
    outputs = ExitOutputs(np.zeros((2, 2), np.int32), scores, np.zeros(2, np.int32))
    thresholds = finalize_thresholds(
        create_point(0, 0, ((50_000, 0), (UNREACHABLE_THRESHOLD, UNREACHABLE_THRESHOLD))), outputs
    )
    assert thresholds.tolist() == [[50_000, 0], [51_000, 0]]
    assert apply_thresholds(outputs, thresholds)[2].tolist() == [True, False]


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(["0", "1"], 0), (["DDoS", "BENIGN"], 1), (["a", "b", "normal."], 2), (["0", "1", "2"], None)],
)
def test_benign_class_is_inferred_from_name(classes, expected):
    assert resolve_objectives(Thresholds(), classes).benign == expected


def test_false_alarm_limit_requires_benign_class():
    with pytest.raises(TccError, match="benign = CLASS"):
        resolve_objectives(Thresholds(false_alarms=Limit(0.1)), ["chat", "voip"])
