"""Baselines to compare a network with: the majority class, and LightGBM on unquantized inputs."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.compiler.data.dataset import Examples, SplitDataset
from tcc.compiler.metrics import Scores, compute_scores, score_probabilities
from tcc.compiler.training.boosting import create_booster
from tcc.runtime.inputs.columns import TextColumn
from tcc.runtime.inputs.features import Features
from tcc.runtime.traffic.sequences import decode_sizes

if TYPE_CHECKING:
    from lightgbm import Booster

BOOSTING, MAJORITY = "gradient boosting", "majority class"

_MAX_INPUT_BYTES = 320
_MAX_CATEGORIES = 250
_MAX_ROUNDS, _MIN_ROUNDS = 400, 10
_EARLY_STOPPING_ROUNDS = 15
_PLANNED_ROUNDS = 80  # rows are subsampled if fewer rounds would fit in `_BUDGET_SECONDS`
_MIN_CLASS_ROWS = 20  # that subsampling keeps
_PREDICTION_TREES = 256  # per pass over the rows, so that the trees stay in the CPU's cache
# A cost model bounds the fit, since a clock would make the result nondeterministic.
_BUDGET_SECONDS = 30
_ROW_SECONDS, _CELL_SECONDS, _COLUMN_SECONDS = 85e-9, 2.5e-9, 60e-6  # per tree


@frozen(eq=False)
class BaselineData:
    """Everything that determines the baselines' scores. Its `Examples` hold unquantized inputs."""

    classes: tuple[str, ...]
    benign: int | None
    train: Examples
    validation: Examples
    scored: Examples
    is_repeat: NDArray[np.bool_] | None  # of the scored rows
    text_columns: tuple[int, ...]

    def list_cache_inputs(self) -> list[object]:
        subsets = self.train, self.validation, self.scored
        arrays = (array for subset in subsets for array in (subset.inputs, subset.labels))
        return [*arrays, self.is_repeat, self.classes, self.benign, self.text_columns]


@frozen
class BoostingPlan:
    row_count: int  # of the training rows to use
    round_count: int
    column_fraction: float  # that each tree considers


def create_baseline_data(data: SplitDataset, benign: int | None = None) -> BaselineData:
    scored_rows, is_repeat = data.get_scored_rows()
    subsets, features = (data.train, data.validation, scored_rows), data.features
    text_columns: tuple[int, ...] = ()
    if all(subset.frame is not None for subset in subsets):
        matrices, text_columns = _convert_frames(features, [subset.frame for subset in subsets])
    else:
        matrices = [_decode_rows(features, subset.inputs) for subset in subsets]
    train, validation, scored = map(Examples, matrices, (subset.labels for subset in subsets))
    return BaselineData(data.classes, benign, train, validation, scored, is_repeat, text_columns)


def score_majority_class(data: BaselineData) -> Scores:
    # Balancing and duplicates skew the training rows, so this uses the validation rows.
    predicted = np.full(len(data.scored), np.bincount(data.validation.labels).argmax())
    return compute_scores(data.scored.labels, predicted, data.classes, data.is_repeat)


def score_boosting(
    data: BaselineData, on_progress: Callable[[float, str], None] = lambda *_: None
) -> Scores:
    """Fit gradient-boosted trees to the training rows, and return their held-out scores."""
    plan = plan_boosting(len(data.train), data.train.inputs.shape[1], len(data.classes))
    train = _subsample_rows(data.train, plan.row_count)
    validation = _subsample_rows(data.validation, plan.row_count // 2)
    booster, round_count = _fit_booster(data, train, validation, plan, on_progress)
    probabilities = _predict_probabilities(booster, data.scored.inputs, round_count)
    scores = score_probabilities(
        data.scored.labels, probabilities, data.classes, data.is_repeat, benign=data.benign
    )
    limits = []
    if len(train) < len(data.train):
        limits.append(f"{len(train):,} of the {len(data.train):,} training rows")
    if round_count == plan.round_count < _PLANNED_ROUNDS:
        limits.append(f"{round_count} rounds")
    return evolve(scores, limited_to=" and ".join(limits) or None)


def plan_boosting(row_count: int, column_count: int, class_count: int) -> BoostingPlan:
    """Return the largest fit whose estimated time is within `_BUDGET_SECONDS`."""
    tree_columns = min(column_count, int(np.clip(round(0.3 * column_count), 5, 100)))
    tree_count = class_count if class_count > 2 else 1
    row_seconds = tree_count * (_ROW_SECONDS + _CELL_SECONDS * tree_columns)
    # A tree's leaves, and so its histograms, are limited by the rows of its class.
    leaf_fraction = min(1, row_count / class_count / 200)
    fixed_seconds = tree_count * tree_columns * _COLUMN_SECONDS * leaf_fraction
    round_seconds = _BUDGET_SECONDS / _PLANNED_ROUNDS
    max_rows = int(max(round_seconds - fixed_seconds, round_seconds / 2) / row_seconds)
    row_count = min(row_count, max(max_rows, _MIN_CLASS_ROWS * class_count))
    round_count = round(_BUDGET_SECONDS / (fixed_seconds + row_count * row_seconds))
    round_count = min(max(round_count, _MIN_ROUNDS), _MAX_ROUNDS)
    return BoostingPlan(row_count, round_count, tree_columns / column_count)


def _fit_booster(
    data: BaselineData,
    train: Examples,
    validation: Examples,
    plan: BoostingPlan,
    on_progress: Callable[[float, str], None],
) -> tuple["Booster", int]:
    """Return the booster, and the number of its rounds that gives the lowest validation error."""
    prefix = "binary" if len(data.classes) == 2 else "multi"
    booster = create_booster(
        train,
        validation,
        len(data.classes),
        data.text_columns,
        metric=f"{prefix}_error,{prefix}_logloss",
        learning_rate=float(np.clip(20 / plan.round_count, 0.1, 0.3)),
        feature_fraction=plan.column_fraction,
        min_data_in_leaf=int(np.clip(len(train) // 50, 1, 20)),
        lambda_l2=0.01,
        seed=0,
    )
    history: list[tuple[float, ...]] = []  # each round's error and loss
    while len(history) < plan.round_count and not booster.update():
        history.append(tuple(result[2] for result in booster.eval_valid()))
        on_progress(len(history) / plan.round_count, f"round {len(history)}")
        if len(history) - np.argmin(history, axis=0).max() > _EARLY_STOPPING_ROUNDS:
            break
    return booster, history.index(min(history)) + 1 if history else 1


def _predict_probabilities(
    booster: "Booster", inputs: NDArray[Any], round_count: int
) -> NDArray[np.float64]:
    from scipy.special import softmax

    step, rows = max(1, _PREDICTION_TREES // booster.num_model_per_iteration()), inputs.astype("f4")
    logits = sum(
        np.asarray(
            booster.predict(rows, start, min(step, round_count - start), True, num_threads=1)
        )
        for start in range(0, round_count, step)
    )
    logits = np.column_stack([np.zeros(len(rows)), logits]) if np.ndim(logits) == 1 else logits
    return np.asarray(softmax(logits, axis=1))


def _subsample_rows(examples: Examples, row_count: int) -> Examples:
    """Return about `row_count` random rows, with at least `_MIN_CLASS_ROWS` of each class."""
    if len(examples) <= row_count:
        return examples
    order = np.random.default_rng(0).permutation(len(examples))
    is_kept = np.arange(len(order)) < row_count
    labels = examples.labels[order]
    for label in np.flatnonzero(np.bincount(labels)):
        is_kept[np.flatnonzero(labels == label)[:_MIN_CLASS_ROWS]] = True
    return examples.select_rows(np.sort(order[is_kept]))


def _decode_rows(features: Features, rows: NDArray[Any]) -> NDArray[Any]:
    """Return the signed packet sizes, the gap levels and the first bytes that `rows` hold."""
    columns = []
    for named_input in features.named_inputs:
        values = rows[:, named_input.start : named_input.end]
        if named_input.name == "sizes":
            values = decode_sizes(values).astype(np.float32)
        columns.append(values[:, :_MAX_INPUT_BYTES] if named_input.name == "bytes" else values)
    return np.hstack(columns)


def _convert_frames(
    features: Features, frames: Sequence[Any]
) -> tuple[list[NDArray[Any]], tuple[int, ...]]:
    """Return each frame's unscaled numbers and category codes, and the indices of text columns.

    The categories are the most frequent values of the first frame, which may exceed the network's.
    """
    from tcc.runtime.inputs.frames import iterate_raw_inputs

    columns, text_columns = list(features.columns), []
    for index, column in enumerate(columns):
        if isinstance(column, TextColumn):
            counts = dict(frames[0][column.name].drop_nulls().value_counts().rows())
            values = sorted(counts, key=lambda value: (-counts[value], value))[:_MAX_CATEGORIES]
            columns[index] = evolve(column, values=tuple(values))
            text_columns.append(index)
    matrices = [
        np.array(list(iterate_raw_inputs(columns, frame)), np.float32).T.copy() for frame in frames
    ]
    return matrices, tuple(text_columns)
