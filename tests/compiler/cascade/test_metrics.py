import numpy as np

from tcc.compiler.cascade.metrics import ExitOutputs, find_offload_minimums
from tcc.compiler.cascade.objectives import resolve_objectives
from tcc.dsl.settings import Thresholds
from tcc.dsl.units import Limit

ROW_COUNT = 1000
THRESHOLDS = np.zeros((2, 2), np.int32)


def compute_offload_minimums(limit, alert_count):
    """Return the offload minimums if exit 0 predicts benign and exit 1 has `alert_count` alerts."""
    predicted = np.int32([np.zeros(ROW_COUNT), np.arange(ROW_COUNT) < alert_count])
    scores = np.tile(40_000 + np.arange(ROW_COUNT, dtype=np.int32), (2, 1))
    outputs = ExitOutputs(predicted, scores, np.zeros(ROW_COUNT, np.int32))
    objectives = resolve_objectives(Thresholds(false_alarms=limit), ["benign", "attack"])
    return find_offload_minimums(THRESHOLDS, outputs, 1, objectives)


def test_offload_minimum_is_lowest_threshold_within_limit():
    # Of 1,000 rows, 11 alerts have a Wilson interval that ends at 1.96%, and 12 at 2.09%.
    assert compute_offload_minimums(Limit(0.02), alert_count=100) == (0, 40_000 + 100 - 11)


def test_offload_minimums_are_empty_when_limit_holds():
    assert compute_offload_minimums(Limit(0.02), alert_count=11) == ()
    assert compute_offload_minimums(None, alert_count=100) == ()
