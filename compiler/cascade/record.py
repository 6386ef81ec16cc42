"""The manifest's record of a cascade. Attribute names are the keys of manifest.json."""

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.compiler.analysis.outline import BudgetUsage, LayerRecord
from tcc.compiler.cascade.calibration import Calibration, Reliability
from tcc.compiler.cascade.cost_model import CascadeCosts, compute_exit_costs
from tcc.compiler.cascade.metrics import (
    CascadeMetrics,
    ExitOutputs,
    OperatingPoint,
    compute_cascade_metrics,
)
from tcc.compiler.cascade.objectives import ThresholdObjectives
from tcc.compiler.data.audit import Audit
from tcc.compiler.metrics import Rate, Scores
from tcc.compiler.training.config import TrainingRun
from tcc.dsl.settings import Calibrate
from tcc.runtime.inference.exit_rule import Integers


@frozen(kw_only=True)
class FineTuningResult:
    """The last exit's error rates on held-out rows, as (before, after) fine-tuning."""

    rows: int
    on_labelled: tuple[Rate, Rate]
    on_original: tuple[Rate, Rate]
    kept: bool


@frozen(kw_only=True)
class TrainingMetadata:
    """The results of training and partitioning, which `tcc tune` does not change."""

    features_origin: str
    input_bytes: int  # of an event's features, at one byte each
    precisions: tuple[str, ...]  # of each tier
    params: tuple[int, ...]
    macs: tuple[int, ...]
    agreement: float  # the fraction of the exits' predictions that equal the float model's
    training: TrainingRun
    fine_tuning: FineTuningResult | None
    audit: Audit
    # The manifest's fields of these names, which a cascade stores here:
    network: tuple[LayerRecord, ...] = ()
    allowances: tuple[BudgetUsage, ...] = ()
    overrides: tuple[str, ...] = ()


@frozen(kw_only=True)
class ExitRecord:
    name: str
    calibration: Calibration
    before: Reliability
    after: Reliability
    alone: Scores  # on the test rows, if this exit accepted every event


@frozen(kw_only=True)
class CalibrationSummary:
    settings: Calibrate
    source: str  # of the validation and test rows
    choosing_rows: int  # the number of validation rows
    floor: float  # the irreducible error on the test rows
    exits: tuple[ExitRecord, ...]
    baselines: dict[str, Scores]  # on the test rows


@frozen
class RepeatOutcomes:
    unseen: CascadeMetrics  # on the rows that repeat no training row
    with_repeats: CascadeMetrics  # on all the rows


@frozen(kw_only=True, slots=False)
class CascadeRecord:
    """The record of a cascade: its Pareto `front`, and the test `outcome` of `front[point]`."""

    outcome: CascadeMetrics
    point: int
    goals: ThresholdObjectives
    costs: CascadeCosts
    calibrated: CalibrationSummary
    origin: TrainingMetadata
    front: tuple[OperatingPoint, ...]
    repeats: RepeatOutcomes | None = None

    def get_traffic_outcome(self) -> CascadeMetrics:
        """Return the outcome on all the test rows, which is comparable with new traffic."""
        return self.repeats.with_repeats if self.repeats else self.outcome


def compute_outcome(
    outputs: ExitOutputs,
    thresholds: Integers,
    costs: CascadeCosts,
    benign: int | None,
    is_repeat: NDArray[np.bool_] | None,
    is_excluded: NDArray[np.bool_] | None = None,
) -> tuple[CascadeMetrics, RepeatOutcomes | None]:
    """Return the metrics to report, and `RepeatOutcomes` if some but not all rows are `is_repeat`.

    The reported error rates omit the rows in `is_excluded`, which defaults to `is_repeat`. The
    other metrics cover all rows, as real traffic would.
    """
    exit_costs = compute_exit_costs(costs)

    def score_other_rows(mask: NDArray[np.bool_] | None) -> CascadeMetrics | None:
        if mask is None or mask.all() or not mask.any():
            return None
        other_rows = outputs.select_rows(np.flatnonzero(~mask))
        return compute_cascade_metrics(other_rows, thresholds, exit_costs, benign)

    all_metrics = compute_cascade_metrics(outputs, thresholds, exit_costs, benign)
    unseen_metrics = score_other_rows(is_repeat)
    errors = (
        unseen_metrics if is_excluded is None else score_other_rows(is_excluded)
    ) or all_metrics
    outcome = evolve(all_metrics, error=errors.error, error_of_all=errors.error_of_all)
    return outcome, RepeatOutcomes(unseen_metrics, all_metrics) if unseen_metrics else None
