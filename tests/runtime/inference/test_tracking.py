"""Tests tracked thresholds on synthetic exit outputs, for a cascade with two device exits."""

import json

import numpy as np
import pytest
from attrs import evolve

from tcc.runtime.artifact.manifest import BoundaryTensor, Manifest, Tier, TrackingRule
from tcc.runtime.inference.exit_rule import MAX_SCORE, find_accepting_exits
from tcc.runtime.inference.rate_limiter import BLOCK_EVENTS
from tcc.runtime.inference.tracking import ThresholdTracker
from tcc.runtime.inference.verdicts import Verdicts

MAX_THRESHOLD = 62_000
MANIFEST = Manifest(
    tcc_version="0",
    name="m",
    build_id="0123456789abcdef",
    classes=("benign", "scan", "flood"),
    thresholds=((50_000, 46_000, 48_000), (45_000, 47_000, 0), (44_000, 40_000, 46_000)),
    tiers=(
        Tier(
            name="device", model="", exits=("x", "y"), sends=BoundaryTensor(values=3, dtype="int8")
        ),
        Tier(name="cloud", model="", exits=("z",), sends=None),
    ),
    tracking=TrackingRule(offloaded=0.2, rejected=0.05, max_threshold=MAX_THRESHOLD),
    files={},
)


def generate_outputs(event_count, min_score, max_score=MAX_SCORE, seed=0):
    """Return the predicted classes and scores of the three exits."""
    rng, shape = np.random.default_rng(seed), (3, event_count)
    scores = rng.integers(min_score, max_score + 1, shape, np.int32)
    return np.stack([rng.integers(3, size=shape, dtype=np.int32), scores])


def decide_events(tracker, outputs, is_unusable=None, unknown_scores=0, has_fallback=False):
    (predicted, scores), rows = outputs, np.arange(outputs.shape[2])
    batch = tracker.start_batch(rows < 0 if is_unusable is None else is_unusable)
    verdicts = Verdicts.allocate_rows(len(rows))
    verdicts.exit[:] = exits = tracker.find_device_exits(batch, predicted[:2], scores[:2])
    verdicts.predicted[:] = predicted[exits, rows]
    verdicts.confidence[:] = scores[exits, rows] / MAX_SCORE
    verdicts.rejected[:] = (exits == 2) & (scores[2] < tracker.thresholds[2, predicted[2]])
    verdicts.unknown_score[:] = unknown_scores
    tracker.decide_rejections(batch, verdicts, has_fallback=has_fallback)
    return verdicts


def get_accepting_exits(verdicts):
    return verdicts.exit + verdicts.rejected


@pytest.mark.parametrize("score_range", [(22_000, 45_000), (40_000, 65_536), (52_000, 65_536)])
def test_rates_follow_limits_as_confidence_falls_or_rises(score_range):
    verdicts = decide_events(ThresholdTracker(MANIFEST), generate_outputs(30_000, *score_range))
    assert 0.18 < np.mean(verdicts.exit == 2) <= 0.2
    assert 0.044 < verdicts.rejected.mean() <= 0.05


def test_confident_events_do_not_fill_allowance():
    verdicts = decide_events(ThresholdTracker(MANIFEST), generate_outputs(9000, MAX_THRESHOLD))
    assert not get_accepting_exits(verdicts).any()


def test_first_block_has_build_thresholds():
    outputs = generate_outputs(BLOCK_EVENTS, 38_000)
    expected = find_accepting_exits(*outputs, MANIFEST.get_threshold_array())
    assert set(expected) == {0, 1, 2, 3}
    verdicts = decide_events(ThresholdTracker(MANIFEST), outputs)
    assert np.array_equal(get_accepting_exits(verdicts), expected)


@pytest.mark.parametrize("score_range", [(22_000, 45_000), (52_000, 65_536)])
def test_current_thresholds_explain_next_verdicts(score_range):
    tracker = ThresholdTracker(MANIFEST)
    decide_events(tracker, generate_outputs(20 * BLOCK_EVENTS, *score_range))
    thresholds = tracker.compute_current_thresholds()
    outputs = generate_outputs(BLOCK_EVENTS, *score_range, seed=1)
    exits = get_accepting_exits(decide_events(tracker, outputs))
    assert np.mean(exits == find_accepting_exits(*outputs, thresholds)) > 0.98  # but for ties


@pytest.mark.parametrize("score_range", [(22_000, 50_000), (44_000, 65_536)])
def test_false_alarm_limit_prevents_any_new_alert(score_range):
    outputs, rows = generate_outputs(20_000, *score_range), np.arange(20_000)
    exits = find_accepting_exits(*outputs, MANIFEST.get_threshold_array())
    is_fixed_alert = (exits < 3) & (outputs[0][exits.clip(max=2), rows] != 0)
    for benign in None, 0:
        manifest = evolve(MANIFEST, tracking=evolve(MANIFEST.tracking, benign=benign))
        verdicts = decide_events(ThresholdTracker(manifest), outputs)
        is_new_alert = ~verdicts.rejected & (verdicts.predicted != 0) & ~is_fixed_alert
        assert is_new_alert.any() == (benign is None)


def test_incomplete_events_are_neither_offloaded_nor_counted():
    outputs, is_unusable = generate_outputs(9000, 30_000), np.arange(9000) % 3 == 0
    exits = get_accepting_exits(decide_events(ThresholdTracker(MANIFEST), outputs, is_unusable))
    expected = decide_events(ThresholdTracker(MANIFEST), outputs[:, :, ~is_unusable])
    assert np.array_equal(exits[~is_unusable], get_accepting_exits(expected))
    assert not exits[is_unusable].any()


@pytest.mark.parametrize("options", [{"has_fallback": True}, {"unknown_scores": 2}])
def test_outage_or_unknown_events_leave_last_thresholds_unchanged(options):
    tracker = ThresholdTracker(MANIFEST)
    decide_events(tracker, generate_outputs(5000, 50_000))
    expected = tracker.export_state()["rejections"]
    decide_events(tracker, generate_outputs(5000, 22_000, 30_000), **options)
    assert tracker.export_state()["rejections"] == expected


def test_state_resumes_same_verdicts_only_for_same_thresholds():
    outputs, tracker = generate_outputs(6000, 25_000), ThresholdTracker(MANIFEST)
    decide_events(tracker, outputs[:, :, :2777])
    state = json.loads(json.dumps(tracker.export_state()))
    resumed, other = ThresholdTracker(MANIFEST), ThresholdTracker(MANIFEST, "offload")
    for item in resumed, other:
        item.restore_state(state)
    actual, expected = (decide_events(item, outputs[:, :, 2777:]) for item in (resumed, tracker))
    assert np.array_equal(get_accepting_exits(actual), get_accepting_exits(expected))
    assert (resumed.export_state()["event_count"], other.export_state()["event_count"]) == (6000, 0)
