"""Searches for the Pareto front of exit thresholds with NSGA-II."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.problem import Problem
from pymoo.operators.crossover.sbx import SBX
from pymoo.operators.mutation.pm import PM
from pymoo.optimize import minimize
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting

from tcc.compiler.cascade.cost_model import ExitCost
from tcc.compiler.cascade.metrics import ExitOutputs, OperatingPoint
from tcc.compiler.cascade.objectives import ThresholdObjectives
from tcc.compiler.metrics import compute_wilson_interval
from tcc.dsl.units import Dimension, format_quantity
from tcc.runtime.errors import TccError
from tcc.runtime.inference.exit_rule import UNREACHABLE_THRESHOLD, Integers

MAX_CANDIDATES, MIN_CANDIDATES = 256, 16
MAX_MASK_BYTES = 128 << 20
WORDS_PER_CHUNK = 1 << 15  # so that the masks stay in the processor's cache

Bits = NDArray[np.uint64]
Choices = NDArray[np.intp]  # candidate indices, as (threshold sets, exits, classes)
MetricArrays = dict[str, NDArray[np.float64]]  # by metric name, with a value per threshold set
MAX_ROWS = 200_000
LOCAL_SEARCH_ROUNDS, NEIGHBOURS_PER_ROUND = 4, 2000
_TOLERANCE = 1e-12
Genes = NDArray[np.float64]


def compute_candidate_thresholds(outputs: ExitOutputs, class_count: int) -> Integers:
    """Return ascending thresholds from 0 to unreachable, as (exits, classes, candidates).

    They are midpoints between scores, densest among the least confident events.
    """
    exit_count = len(outputs.scores)
    max_count = 8 * MAX_MASK_BYTES // (exit_count * class_count * len(outputs))
    count = min(max(max_count, MIN_CANDIDATES), MAX_CANDIDATES)
    candidates = np.zeros((exit_count, class_count, count), np.int32)
    for exit_index, predicted in np.ndindex(exit_count, class_count):
        scores = np.sort(outputs.scores[exit_index, outputs.predicted[exit_index] == predicted])
        if len(scores):
            unique_values = np.unique(scores)
            midpoints = np.r_[0, (unique_values[:-1] + unique_values[1:] + 1) // 2]
            ranks = (np.linspace(0, 1, count - 1, endpoint=False) ** 2 * len(scores)).astype(int)
            thresholds = midpoints[np.searchsorted(unique_values, scores[ranks])]
            candidates[exit_index, predicted] = np.r_[thresholds, UNREACHABLE_THRESHOLD]
    return candidates


@frozen(eq=False)
class ThresholdEvaluator:
    """Evaluates many threshold sets at once, using bit masks that hold 64 events per word."""

    row_count: int
    stops: Bits  # (exits, classes, candidates, words)
    wrong: Bits  # (exits, words)
    benign: Bits  # (words,)

    def compute_metrics(self, choices: Choices, exit_costs: Sequence[ExitCost]) -> MetricArrays:
        chunk_size = max(WORDS_PER_CHUNK // len(self.benign), 1)
        chunks = np.split(choices, range(chunk_size, len(choices), chunk_size))
        errors, alarms, *counts = np.hstack(list(map(self._count_events, chunks)))
        accept_count = np.sum(counts, axis=0)
        reject_count = self.row_count - accept_count
        exit_fractions = np.array([*counts[:-1], counts[-1] + reject_count]) / self.row_count
        return {
            "error": np.where(accept_count, errors / np.maximum(accept_count, 1), 1.0),
            "rejected": reject_count / self.row_count,
            "false_alarms": alarms / max(_count_bits(self.benign), 1),
            "offloaded": np.dot([float(cost.offloaded) for cost in exit_costs], exit_fractions),
            "energy": np.dot([cost.joules for cost in exit_costs], exit_fractions),
            "latency": np.dot([cost.seconds for cost in exit_costs], exit_fractions),
        }

    def _count_events(self, choices: Choices) -> NDArray[np.int64]:
        """Return the counts of errors, false alarms, and events accepted at each exit."""
        accept_mask, error_mask = np.zeros((2, len(choices), len(self.benign)), np.uint64)
        exit_counts = []
        for exit_index, by_class in enumerate(self.stops):
            exit_mask = by_class[0, choices[:, exit_index, 0]]
            for predicted in range(1, len(by_class)):
                exit_mask |= by_class[predicted, choices[:, exit_index, predicted]]
            exit_mask &= ~accept_mask
            accept_mask |= exit_mask
            error_mask |= exit_mask & self.wrong[exit_index]
            exit_counts.append(_count_bits(exit_mask))
        error_counts = _count_bits(error_mask), _count_bits(error_mask & self.benign)
        return np.array([*error_counts, *exit_counts], np.int64)


def create_evaluator(
    outputs: ExitOutputs, candidates: Integers, benign: int | None
) -> ThresholdEvaluator:
    benign_mask = _pack_bits(outputs.labels == benign)
    stops = np.empty((*candidates.shape, len(benign_mask)), np.uint64)
    for index, predicted in np.ndindex(candidates.shape[:2]):
        scores = np.where(outputs.predicted[index] == predicted, outputs.scores[index], -1)
        stops[index, predicted] = _pack_bits(scores >= candidates[index, predicted, :, None])
    wrong_mask = _pack_bits(outputs.predicted != outputs.labels)
    return ThresholdEvaluator(len(outputs), stops, wrong_mask, benign_mask)


def _pack_bits(mask: NDArray[np.bool_]) -> Bits:
    packed_bytes = np.packbits(mask, axis=-1)
    padding = [(0, 0)] * (packed_bytes.ndim - 1) + [(0, -packed_bytes.shape[-1] % 8)]
    return np.ascontiguousarray(np.pad(packed_bytes, padding)).view(np.uint64)


def _count_bits(bits: Bits) -> NDArray[np.uint32]:
    return np.asarray(np.bitwise_count(bits).sum(axis=-1, dtype=np.uint32))


def search_thresholds(
    outputs: ExitOutputs,
    class_count: int,
    exit_costs: Sequence[ExitCost],
    objectives: ThresholdObjectives,
) -> tuple[OperatingPoint, ...]:
    """Return the Pareto front of the thresholds that meet the limits, by ascending energy.

    A limit on a rate must hold with 95% confidence, so that it also holds on other rows.
    """
    rng = np.random.default_rng(objectives.seed)
    if len(outputs) > MAX_ROWS:
        outputs = outputs.select_rows(rng.permutation(len(outputs))[:MAX_ROWS])
    candidates = compute_candidate_thresholds(outputs, class_count)
    shape, count = candidates.shape[:2], candidates.shape[2]
    evaluator = create_evaluator(outputs, candidates, objectives.benign)
    max_observed = _tighten_limits(objectives, outputs)
    batches: list[tuple[Choices, MetricArrays]] = []

    def evaluate_choices(choices: Choices) -> MetricArrays:
        metrics = evaluator.compute_metrics(choices, exit_costs)
        excess = [_compute_excess(metrics[name], limit) for name, limit in max_observed.items()]
        metrics["excess"] = sum(excess, np.zeros(len(choices)))
        batches.append((choices, metrics))
        return metrics

    def evaluate_genes(genes: Genes) -> MetricArrays:
        choices = np.minimum(genes * count, count - 1).astype(np.intp)
        return evaluate_choices(choices.reshape(-1, *shape))

    initial_genes = _create_initial_genes(shape, rng)
    metrics = evaluate_genes(initial_genes)
    best_rows = np.argsort(metrics["excess"], kind="stable")[: objectives.using.population]
    _run_nsga2(evaluate_genes, initial_genes[best_rows], objectives)
    for _ in range(LOCAL_SEARCH_ROUNDS):
        batches[:] = [_select_front(batches, objectives)]
        evaluate_choices(_sample_neighbours(batches[0][0], count, rng))

    choices, metrics = _select_front(batches, objectives)
    if metrics.pop("excess")[0]:
        raise TccError(_describe_infeasibility(metrics, objectives, max_observed))
    thresholds = np.take_along_axis(candidates[None], choices[..., None], axis=3)[..., 0]
    return tuple(
        OperatingPoint(
            thresholds=tuple(map(tuple, thresholds[index].tolist())),
            **{name: float(values[index]) for name, values in metrics.items()},
        )
        for index in np.lexsort((metrics["error"], metrics["energy"]))
    )


def _tighten_limits(objectives: ThresholdObjectives, outputs: ExitOutputs) -> dict[str, float]:
    """Replace each rate limit by the largest observed rate whose confidence interval meets it."""

    def compute_upper_bound(event_count: int) -> float:
        return rate.high if (rate := compute_wilson_interval(event_count, row_count)) else 0.0

    limits, benign_count = dict(objectives.limits), int(np.sum(outputs.labels == objectives.benign))
    for name in limits.keys() - {"latency"}:
        row_count = benign_count if name == "false_alarms" else len(outputs)
        max_count = bisect_right(range(row_count + 1), limits[name], key=compute_upper_bound) - 1
        limits[name] = max(max_count, 0) / max(row_count, 1)
    return limits


def _compute_excess(amounts: NDArray[np.float64], limit: float) -> NDArray[np.float64]:
    return np.maximum(amounts - limit - _TOLERANCE, 0) / (limit or 1)


def _create_initial_genes(shape: tuple[int, ...], rng: np.random.Generator) -> Genes:
    """Return a shuffled initial population of grid points and random genes.

    Random genes alone converge poorly. A grid point shares one value among all early exits.
    """
    grid_genes = []
    for early_gene, last_gene in product(np.linspace(0, 1, 21), np.linspace(0, 1, 11)):
        grid_genes.append(np.full(shape, early_gene))
        grid_genes[-1][-1] = last_gene
    random_genes = rng.random((200, *shape)) * rng.random((200, shape[0], 1))
    return rng.permutation(np.vstack([grid_genes, random_genes])).reshape(-1, shape[0] * shape[1])


def _run_nsga2(
    evaluate_genes: Callable[[Genes], MetricArrays],
    initial_genes: Genes,
    objectives: ThresholdObjectives,
) -> None:
    def evaluate_population(genes: Genes, out: dict[str, Any], *_: object, **__: object) -> None:
        metrics = evaluate_genes(genes)
        out["F"] = np.column_stack([metrics[name] for name in objectives.minimize])
        out["G"] = metrics["excess"]

    gene_count, settings = initial_genes.shape[1], objectives.using
    problem = Problem(n_var=gene_count, n_obj=len(objectives.minimize), n_ieq_constr=1, xl=0, xu=1)
    problem._evaluate = evaluate_population
    algorithm = NSGA2(
        pop_size=settings.population,
        sampling=initial_genes,
        crossover=SBX(prob=settings.crossover),
        mutation=PM(prob=1.0, prob_var=settings.mutation),
        eliminate_duplicates=False,
    )
    minimize(problem, algorithm, ("n_gen", settings.generations), seed=objectives.seed)


def _sample_neighbours(choices: Choices, count: int, rng: np.random.Generator) -> Choices:
    """Return random rows of `choices`, each with Cauchy noise added to about two thresholds."""
    parents = choices[rng.integers(len(choices), size=NEIGHBOURS_PER_ROUND)]
    offsets = np.rint(rng.standard_cauchy(parents.shape) * 3).clip(-count, count).astype(np.intp)
    is_mutated = rng.random(parents.shape) < 2 / choices[0].size
    return np.asarray((parents + offsets * is_mutated).clip(0, count - 1))


def _select_front(
    batches: Sequence[tuple[Choices, MetricArrays]], objectives: ThresholdObjectives
) -> tuple[Choices, MetricArrays]:
    """Return the Pareto front of the sets with the least `excess`. Ties go to fewer rejections."""
    choices = np.concatenate([batch for batch, _ in batches])
    names = batches[0][1]
    metrics = {name: np.concatenate([batch[name] for _, batch in batches]) for name in names}
    rows = np.flatnonzero(metrics["excess"] == metrics["excess"].min())
    rows = rows[np.lexsort((metrics["energy"][rows], metrics["rejected"][rows]))]
    values = np.column_stack([metrics[name][rows] for name in objectives.minimize])
    ratios = (values / values.max(axis=0).clip(1e-300)).round(12)  # so that near-ties are equal
    unique_values, first_rows = np.unique(ratios, axis=0, return_index=True)
    front = NonDominatedSorting().do(unique_values, only_non_dominated_front=True)
    front_rows = rows[first_rows[front]]
    return choices[front_rows], {name: values[front_rows] for name, values in metrics.items()}


def _describe_infeasibility(
    metrics: MetricArrays, objectives: ThresholdObjectives, max_observed: dict[str, float]
) -> str:
    violations = []
    for name, limit in objectives.limits.items():
        if _compute_excess(metrics[name], max_observed[name])[0]:
            unit, value = Dimension.TIME if name == "latency" else Dimension.RATIO, metrics[name][0]
            note = f"limit {format_quantity(limit, unit)}"
            if value <= limit:
                maximum = format_quantity(max_observed[name], unit)
                note += f", but this row count can confirm it only at {maximum}"
            violations.append(f"{name} {format_quantity(value, unit)} ({note})")
    return (
        "no thresholds meet all the limits with 95% confidence. The closest have "
        f"{', '.join(violations)}: "
        "loosen a limit, hold out more rows, or give the device a better exit"
    )
