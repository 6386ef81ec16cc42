"""Runs a build's tiers in sequence, in one process."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tcc.runtime.artifact.manifest import Manifest, Tier
from tcc.runtime.inference.exit_rule import (
    Floats,
    Integers,
    Mode,
    compute_scores,
    find_accepting_exits,
    find_top_classes,
)
from tcc.runtime.inference.tier_model import (
    TierModel,
    create_unreachable_thresholds,
    iterate_slices,
)
from tcc.runtime.inference.tracking import ThresholdTracker, TrackedBatch
from tcc.runtime.inference.verdicts import Verdicts

MAX_BATCH_EVENTS = 1 << 13  # bounds the memory of the hand-off tensors


def run_tiers(
    manifest: Manifest,
    models: Mapping[int, TierModel],
    tensor: NDArray[Any],
    thresholds: Integers,
    find_exits: Callable[[Integers, Integers], Integers] | None = None,
) -> tuple[Verdicts, NDArray[Any] | None]:
    """Run the consecutive tiers in `models`, keyed by index. `thresholds` covers all exits.

    Return the verdicts, in which events that no tier accepts are rejected, and the hand-off tensor
    of those events. The tensor is None if there are none, or if no later tier exists.
    Unknown events are scored, but only `reject_unknown_events` rejects them.
    `find_exits` replaces the first tier's `find_accepting_exits`, and must accept all that it does.
    """
    (tier_index, model), *later_models = models.items()
    exit_indices = manifest.get_exit_indices(manifest.tiers[tier_index])
    tier_thresholds = thresholds[exit_indices]
    outputs, verdicts = model.run(tensor, tier_thresholds), Verdicts.allocate_rows(len(tensor))
    verdicts.tier[:], verdicts.rejected[:] = tier_index, True  # a tier may have no exit
    if outputs.unknown_scores is not None:
        verdicts.unknown_score[:] = outputs.expand_rows(outputs.unknown_scores)
    if exit_indices:
        top_classes = find_top_classes(outputs.probabilities)
        predicted, confidence = (outputs.expand_rows(values, axis=1) for values in top_classes)
        find_exits = find_exits or partial(find_accepting_exits, thresholds=tier_thresholds)
        exits = find_exits(predicted, compute_scores(confidence))
        verdicts.rejected[:] = exits == len(exit_indices)
        for index, exit_index in enumerate(exit_indices):
            has_reached = exits >= index if index else True
            np.copyto(verdicts.predicted, predicted[index], where=has_reached)
            np.copyto(verdicts.confidence, confidence[index], where=has_reached)
            np.copyto(verdicts.exit, exit_index, where=has_reached)
    if outputs.handoff is None or not len(rows := np.flatnonzero(verdicts.rejected)):
        return verdicts, None
    tensor = outputs.select_handoff(rows)
    if not later_models:
        return verdicts, tensor
    later_verdicts, handoff = run_tiers(manifest, dict(later_models), tensor, thresholds)
    assign_later_verdicts(verdicts, rows, later_verdicts)
    return verdicts, handoff


def run_device_tier(
    manifest: Manifest,
    model: TierModel,
    inputs: NDArray[Any],
    tracker: ThresholdTracker,
    batch: TrackedBatch,
) -> tuple[Verdicts, NDArray[Any] | None]:
    """Return the result of `run_tiers` for the first tier, at the thresholds of `tracker`."""
    find_exits = partial(tracker.find_device_exits, batch) if tracker.tracks_offloads else None
    return run_tiers(manifest, {0: model}, inputs, tracker.device_thresholds, find_exits)


def reject_unknown_events(manifest: Manifest, verdicts: Verdicts) -> Verdicts:
    """Return `verdicts` with unknown events rejected.

    With one class, the softmax is constant, so the confidence is derived from the unknown score.
    """
    if not manifest.unknown:
        return verdicts
    if len(manifest.classes) == 1:
        confidence = 1 / (1 + verdicts.unknown_score)
        verdicts = evolve(verdicts, confidence=confidence.astype(np.float32))
    return evolve(verdicts, rejected=verdicts.rejected | verdicts.unknown)


def predict_verdicts(
    manifest: Manifest, models: Sequence[TierModel], inputs: NDArray[Any], mode: Mode = "cascade"
) -> Verdicts:
    """Return the verdicts for `inputs`, as a stream of its own with no incomplete event."""
    tracker, is_unusable = ThresholdTracker(manifest, mode), np.zeros(len(inputs), np.bool_)
    verdicts = apply_exit_rule(manifest, models, tracker, inputs, is_unusable)
    return reject_unknown_events(manifest, verdicts)


def apply_exit_rule(
    manifest: Manifest,
    models: Sequence[TierModel],
    tracker: ThresholdTracker,
    inputs: NDArray[Any],
    is_unusable: NDArray[np.bool_],
) -> Verdicts:
    """Return verdicts that reject only for low confidence, continuing the stream of `tracker`.

    In `local` mode, all are attributed to the device tier.
    """
    verdicts = Verdicts.allocate_rows(len(inputs), manifest)
    if not manifest.is_cascade:  # its one exit accepts every event
        outputs = models[0].run(inputs, tracker.thresholds)
        predicted, confidence = map(outputs.expand_rows, find_top_classes(outputs.probabilities[0]))
        verdicts.predicted[:], verdicts.confidence[:] = predicted, confidence
        if outputs.unknown_scores is not None:
            verdicts.unknown_score[:] = outputs.expand_rows(outputs.unknown_scores)
        return verdicts
    later_models = dict(enumerate(models[1:], 1))
    for rows in iterate_slices(len(inputs), MAX_BATCH_EVENTS):
        batch = tracker.start_batch(is_unusable[rows])
        batch_verdicts, handoff = run_device_tier(manifest, models[0], inputs[rows], tracker, batch)
        if handoff is not None:
            later_verdicts, _ = run_tiers(manifest, later_models, handoff, tracker.thresholds)
            assign_later_verdicts(
                batch_verdicts, np.flatnonzero(batch_verdicts.rejected), later_verdicts
            )
        tracker.decide_rejections(batch, batch_verdicts)
        verdicts.assign_rows(rows, batch_verdicts)
    if tracker.mode == "local":
        verdicts.tier[:] = 0
    return verdicts


def assign_later_verdicts(verdicts: Verdicts, rows: NDArray[Any], later_verdicts: Verdicts) -> None:
    """Replace the device's verdicts at `rows`, but keep its unknown scores."""
    verdicts.assign_rows(rows, evolve(later_verdicts, unknown_score=verdicts.unknown_score[rows]))


def predict_all_exits(
    tiers: Sequence[Tier], models: Sequence[TierModel], inputs: NDArray[Any], class_count: int
) -> tuple[Floats, Floats]:
    """Return the logits and probabilities of every exit, each (exits, events, classes)."""
    shape = sum(len(tier.exits) for tier in tiers), len(inputs), class_count
    logits, probabilities = np.zeros((2, *shape), np.float32)
    for rows in iterate_slices(len(inputs), MAX_BATCH_EVENTS):
        tensor, first_exit = inputs[rows], 0
        for tier, model in zip(tiers, models, strict=True):
            outputs = model.run(tensor, create_unreachable_thresholds(len(tier.exits), class_count))
            exits = slice(first_exit, first_exit := first_exit + len(tier.exits))
            logits[exits, rows] = outputs.expand_rows(outputs.logits, axis=1)
            probabilities[exits, rows] = outputs.expand_rows(outputs.probabilities, axis=1)
            if outputs.handoff is not None:
                tensor = outputs.expand_rows(outputs.handoff)
    return logits, probabilities
