"""Fits a detector's encoder and prototypes, and computes its threshold."""

import warnings
from collections.abc import Sequence
from fractions import Fraction
from math import ceil

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from tcc.compiler.unknown.columns import fit_lookup_encoder
from tcc.compiler.unknown.features import FeatureSource
from tcc.compiler.unknown.plan import DetectorPlan
from tcc.runtime.inference.tier_model import iterate_slices, view_opaque_rows
from tcc.runtime.inference.unknown import (
    Detector,
    Distances,
    Encoder,
    Int8Rows,
    ProjectionEncoder,
    multiply_rows,
)
from tcc.runtime.inputs.columns import Column

_ROWS_PER_PROTOTYPE = 24  # the sample that k-means reads
_MAX_PROJECTION_VALUES = 1 << 23  # the sample that the principal components come from
_QUANTIZATION_NOISE = 1.0  # whitening must not amplify a component with less deviation
_MAGNITUDE_WEIGHT, _ONE_GROUP_MAGNITUDE_WEIGHT = 0.5, 1.0
_KMEANS_ITERATIONS = 8
_MAX_DISTANCE_COUNT = 1 << 22  # in memory at once
_NEIGHBOUR_COUNT = 5
_PENALTY_WEIGHT = 0.2


def sample_training_rows(labels: NDArray[np.int32], max_count: int) -> NDArray[np.intp]:
    """Return at most `max_count` row indices, omitting rows of the largest classes first."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[np.argsort(ranks, kind="stable")[:max_count]])


def fit_detector(
    plan: DetectorPlan,
    source: FeatureSource,
    columns: Sequence[Column],
    features: Int8Rows,
    groups: NDArray[np.integer],
) -> Detector:
    """Return a detector whose threshold is 0. `columns` is empty unless `features` is a table."""
    encoder: Encoder
    if columns:
        encoder = fit_lookup_encoder(columns, features, plan.code_width)
    else:
        weight = _ONE_GROUP_MAGNITUDE_WEIGHT if plan.group_count == 1 else _MAGNITUDE_WEIGHT
        encoder = _keep_magnitude(_fit_projection(features, plan.code_width), features, weight)
    codes = encoder.encode_features(features)
    members = [_drop_duplicates(codes[groups == index]) for index in range(plan.group_count)]
    members = [rows if len(rows) else codes[:1] for rows in members]
    counts = _allocate_prototypes(plan, np.array([len(rows) for rows in members]))
    group_prototypes = list(map(_select_prototypes, members, counts))
    prototypes = np.concatenate(group_prototypes)
    biases = np.square(prototypes, dtype=np.int64).sum(axis=1)
    if columns:  # for a hidden layer, penalties lower the detection rate
        biases += np.concatenate(list(map(_compute_penalties, group_prototypes, members)))
    return Detector(
        tensor=source.tensor,
        model_index=source.model_index,
        encoder=encoder,
        prototypes=prototypes,
        biases=biases,
        group_starts=np.cumsum([0, *counts], dtype=np.int64),
        threshold=0,
    )


def count_required_rows(false_reject_rate: float) -> int:
    """Return the fewest validation rows that can bound the rate at `false_reject_rate`."""
    return ceil(1 / Fraction(str(false_reject_rate))) - 1


def calibrate_threshold(distances: Distances, false_reject_rate: float) -> int:
    """Return the split-conformal quantile of `distances`, or their maximum if they are too few.

    A new event from the same distribution exceeds it with probability at most `false_reject_rate`.
    Ties lower that probability, since an event at the threshold is accepted.
    """
    rank = ceil((len(distances) + 1) * (1 - Fraction(str(false_reject_rate))))
    return int(np.sort(distances)[min(rank, len(distances)) - 1])


def _fit_projection(features: Int8Rows, width: int) -> ProjectionEncoder:
    """Return the projection onto the first `width` principal components, partly whitened."""
    from sklearn.utils.extmath import randomized_svd

    sample = features[:: features.size // _MAX_PROJECTION_VALUES + 1].astype(np.float32)
    mean = sample.mean(axis=0)
    with threadpool_limits(1):  # the order of the sums would depend on the number of cores
        rank = min(width, *sample.shape)
        _, norms, components = randomized_svd(sample - mean, rank, random_state=0)
    deviations = norms / np.sqrt(len(sample))
    components /= np.sqrt(deviations + _QUANTIZATION_NOISE)[:, None]
    kernel = np.zeros((width, features.shape[1]), np.int8)
    kernel[: len(components)] = np.rint(components * (127 / np.abs(components).max()))
    return ProjectionEncoder(kernel, -np.rint(kernel @ mean.astype(float)).astype(np.int64))


def _keep_magnitude(
    encoder: ProjectionEncoder, features: Int8Rows, weight: float
) -> ProjectionEncoder:
    """Return `encoder` with a constant last component, of `weight` times the typical norm.

    Normalizing would otherwise discard the distance from the mean, which a single class surrounds.
    """
    kernel, offsets = encoder.kernel.copy(), encoder.offsets.copy()
    sums = multiply_rows(features, kernel) + offsets
    kernel[-1], offsets[-1] = 0, max(weight * np.linalg.norm(sums) / np.sqrt(len(sums)), 1)
    return ProjectionEncoder(kernel, offsets)


def _drop_duplicates(codes: Int8Rows) -> Int8Rows:
    """Return the distinct rows of `codes`, in random order."""
    _, rows = np.unique(view_opaque_rows(codes), return_index=True)
    return np.asarray(codes[np.random.default_rng(0).permutation(rows)])


def _allocate_prototypes(plan: DetectorPlan, row_counts: NDArray[np.int64]) -> list[int]:
    """Return each group's prototype count, in proportion to the square root of its row count."""
    counts, limits = np.ones_like(row_counts), np.minimum(row_counts, plan.max_group_size)
    for _ in range(min(plan.prototype_count, int(limits.sum())) - len(counts)):
        counts[np.argmax(np.sqrt(row_counts) / counts * (counts < limits))] += 1
    return list(map(int, counts))


def _select_prototypes(codes: Int8Rows, count: int) -> Int8Rows:
    """Return `count` k-means centres of the distinct, shuffled `codes`."""
    if count == len(codes):
        return codes
    from sklearn.cluster import KMeans, kmeans_plusplus

    points = codes[: count * _ROWS_PER_PROTOTYPE].astype(np.float32)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):  # of coinciding clusters
        centres, _ = kmeans_plusplus(points, count, n_local_trials=1, random_state=0)
        clustering = KMeans(count, init=centres, max_iter=_KMEANS_ITERATIONS)
        return np.asarray(np.rint(clustering.fit(points).cluster_centers_), np.int8)


def _compute_penalties(prototypes: Int8Rows, codes: Int8Rows) -> Distances:
    """Return a fraction of each prototype's mean distance to its nearest `codes`, but the first.

    An event is then not known just because it resembles one isolated training row.
    """
    codes = codes[: len(prototypes) * _ROWS_PER_PROTOTYPE]
    norms, code_norms = (np.square(x, dtype=np.int64).sum(axis=1) for x in (prototypes, codes))
    means, last_rank = np.zeros(len(prototypes)), min(_NEIGHBOUR_COUNT, len(codes) - 1)
    for rows in iterate_slices(len(prototypes), _MAX_DISTANCE_COUNT // len(codes) + 1):
        distances = norms[rows, None] - 2 * multiply_rows(prototypes[rows], codes) + code_norms
        nearest = np.partition(distances, last_rank, axis=1)[:, : last_rank + 1]
        means[rows] = (nearest.sum(axis=1) - nearest.min(axis=1)) / max(last_rank, 1)
    return np.rint(_PENALTY_WEIGHT * means).astype(np.int64)
