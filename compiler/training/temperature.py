"""Fits a softmax temperature, and folds one into a model to undo label smoothing."""

from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tcc.compiler.ir.ops import Dense
from tcc.compiler.ir.weights import FloatModel, Floats

# The lower bound applies when validation has no errors, which any temperature near 0 would fit.
SHARPENING_BOUNDS = (0.4, 1.0)


def fit_temperature(
    logits: Floats, labels: NDArray[np.integer], bounds: tuple[float, float]
) -> float:
    """Return the divisor of `logits`, within `bounds`, that minimizes the log loss."""
    from scipy.optimize import minimize_scalar
    from scipy.special import logsumexp

    margins = (logits - logits[np.arange(len(labels)), labels, None]).astype(np.float64)

    def compute_loss(log_temperature: float) -> Any:
        return logsumexp(margins / np.exp(log_temperature), axis=1).mean()

    solution = minimize_scalar(compute_loss, bounds=np.log(bounds), options={"xatol": 1e-3})
    return float(np.float32(np.exp(solution.x)))


def sharpen_exits(model: FloatModel, logits: Floats, labels: NDArray[np.integer]) -> FloatModel:
    """Divide each exit's dense layer by a temperature fitted to `logits` (exits, rows, classes).

    Label smoothing caps a model's confidence below its accuracy. This changes no prediction.
    """
    graph, weights = model.graph, dict(model.weights)
    dense_names = {node.name for node in graph.nodes if isinstance(node.op, Dense)}
    for name, exit_logits in zip(graph.exit_tensors, logits, strict=True):
        if name in dense_names and not graph.find_consumers(name):
            temperature = fit_temperature(exit_logits, labels, SHARPENING_BOUNDS)
            weights[name] = {role: array / temperature for role, array in weights[name].items()}
    return evolve(model, weights=weights)
