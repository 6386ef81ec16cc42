"""Implements the exit rule in integers, so that a microcontroller and a server decide identically.

An event is accepted at the first exit where its score reaches that exit's threshold for the
predicted class. An event that no exit accepts is rejected.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.artifact.manifest import MAX_THRESHOLD, Manifest

UNREACHABLE_THRESHOLD = MAX_THRESHOLD
MAX_SCORE = UNREACHABLE_THRESHOLD - 1  # 65,536: the score of a confidence of 1

Mode = Literal["local", "cascade", "offload"]
Floats = NDArray[np.float32]
Integers = NDArray[np.int32]


def get_mode_thresholds(manifest: Manifest, mode: Mode) -> Integers:
    """Return the thresholds for `mode`. In `offload` mode, only the last tier accepts events."""
    thresholds = manifest.get_threshold_array()
    if mode == "offload":
        thresholds[: len(thresholds) - len(manifest.tiers[-1].exits)] = UNREACHABLE_THRESHOLD
        if manifest.offload_minimum_thresholds:
            np.maximum(thresholds, manifest.offload_minimum_thresholds, out=thresholds)
    return thresholds


def compute_scores(confidence: Floats) -> Integers:
    """Return floor(confidence * MAX_SCORE). An imported model may have no softmax, so it clips."""
    return (np.fmin(np.fmax(confidence, 0), 1) * MAX_SCORE).astype(np.int32)


def find_top_classes(probabilities: Floats) -> tuple[Integers, Floats]:
    """Return the argmax over the last axis, and its probability."""
    predicted = probabilities.argmax(axis=-1)
    offsets = np.arange(0, probabilities.size, probabilities.shape[-1]).reshape(predicted.shape)
    return predicted.astype(np.int32), probabilities.take(offsets + predicted)


def compute_predictions(probabilities: Floats) -> tuple[Integers, Integers]:
    """Return the argmax over the last axis, and its score."""
    predicted, confidence = find_top_classes(probabilities)
    return predicted, compute_scores(confidence)


def find_accepting_exits(predicted: Integers, scores: Integers, thresholds: Integers) -> Integers:
    """Return the index of the first exit that accepts each event, or the exit count if none does.

    `predicted` and `scores` have the shape (exits, events).
    """
    exit_indices = np.full(predicted.shape[1], len(thresholds), np.int32)
    for index in reversed(range(len(thresholds))):
        exit_indices[scores[index] >= thresholds[index][predicted[index]]] = index
    return exit_indices
