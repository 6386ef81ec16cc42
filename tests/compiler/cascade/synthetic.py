"""Synthetic exit outputs, and an independent grid search to compare the threshold search with."""

from itertools import product

import numpy as np
from scipy.special import softmax

from tcc.compiler.cascade.cost_model import ExitCost
from tcc.compiler.cascade.metrics import create_exit_outputs
from tcc.compiler.cascade.objectives import resolve_objectives
from tcc.dsl.settings import Thresholds

EXIT_COSTS = (ExitCost(0.001, 1.0, False), ExitCost(0.03, 8.0, True), ExitCost(0.2, 9.0, True))


def generate_exit_outputs(row_count, exit_count=2, class_count=2, seed=0):
    """Return random outputs in which each exit adds evidence to that of the previous exit."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=row_count)
    evidence = 1.3 * np.eye(class_count)[labels] + rng.normal(
        size=(exit_count, row_count, class_count)
    )
    bias = np.linspace(0, 0.5, class_count)  # so that classes need different thresholds
    probabilities = softmax(1.3 * evidence.cumsum(axis=0) + bias, axis=2)
    return create_exit_outputs(probabilities.astype(np.float32), labels)


def create_objectives(class_count=2, **settings):
    return resolve_objectives(Thresholds(**settings), [str(name) for name in range(class_count)])


def evaluate_threshold_grid(outputs, step_count, max_rejected):
    """Return (energy, error) for each feasible point of a quantile grid over two exits."""
    is_correct = outputs.predicted == outputs.labels

    def compute_acceptance_mask(exit_index):
        quantiles = np.linspace(0, 1, step_count)
        candidates = [
            np.quantile(
                outputs.scores[exit_index, outputs.predicted[exit_index] == class_index], quantiles
            )
            for class_index in (0, 1)
        ]
        thresholds = np.array(list(product(*candidates)))[:, outputs.predicted[exit_index]]
        return (outputs.scores[exit_index] >= thresholds).astype(np.float32)

    first_exit_mask, last_exit_mask = compute_acceptance_mask(0), compute_acceptance_mask(1)
    accepted_counts = (
        first_exit_mask.sum(axis=1)[:, None] + (1 - first_exit_mask) @ last_exit_mask.T
    )
    error_counts = (first_exit_mask @ ~is_correct[0])[:, None] + (1 - first_exit_mask) @ (
        last_exit_mask * ~is_correct[1]
    ).T
    energy = EXIT_COSTS[0].joules + (EXIT_COSTS[1].joules - EXIT_COSTS[0].joules) * (
        1 - first_exit_mask.mean(axis=1)
    )
    is_feasible = 1 - accepted_counts / len(outputs) <= max_rejected
    return np.column_stack(
        [
            np.broadcast_to(energy[:, None], error_counts.shape)[is_feasible],
            (error_counts / accepted_counts)[is_feasible],
        ]
    )


def compute_hypervolume(points, reference):
    energy, error = np.asarray(points)[np.argsort(np.asarray(points)[:, 0])].T
    return float(
        np.diff(energy, append=reference[0]) @ (reference[1] - np.minimum.accumulate(error))
    )
