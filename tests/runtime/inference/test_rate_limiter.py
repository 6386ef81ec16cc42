"""Tests the rate limiter on synthetic streams of ranks."""

import numpy as np
import pytest

from tcc.runtime.inference.rate_limiter import BLOCK_EVENTS, MAX_RANK, LimiterState, limit_rate


def generate_ranks(seed, segment_count=40):
    """Return segments of random length: wide and narrow ranges of ranks, and floods of one."""
    rng, segments = np.random.default_rng(seed), []
    for _ in range(segment_count):
        low = rng.integers(1, MAX_RANK)
        high = low + rng.choice([1, 5, 300])
        segments.append(rng.integers(low, high, rng.integers(1, 4000)).clip(max=MAX_RANK))
    return np.concatenate(segments).astype(np.int32)


def find_deferred(ranks, limit=0.1):
    ranks = np.asarray(ranks, np.int32)
    return ranks < limit_rate(LimiterState(), ranks, limit)[0]


@pytest.mark.parametrize(("limit", "max_excess"), [(0, 0), (0.01, 30), (0.1, 160), (0.5, 800)])
def test_every_window_keeps_limit(limit, max_excess):
    for seed in range(5):
        excess = np.r_[0, np.cumsum(find_deferred(generate_ranks(seed), limit) - 0.95 * limit)]
        assert (excess - np.minimum.accumulate(excess)).max() <= max_excess


def test_result_does_not_depend_on_batching():
    ranks, rng = generate_ranks(0), np.random.default_rng(0)
    ranks[rng.random(len(ranks)) < 0.03] = 0
    state, parts = LimiterState(), []
    for batch in np.split(ranks, np.sort(rng.integers(len(ranks), size=400))):
        cutoffs, state = limit_rate(state, batch, 0.1)
        parts.append(cutoffs)
    assert np.array_equal(np.concatenate(parts), limit_rate(LimiterState(), ranks, 0.1)[0])


@pytest.mark.parametrize("limit", [0.002, 0.1, 0.6])
@pytest.mark.parametrize("low", [1, 300])
def test_steady_stream_defers_lowest_ranks_up_to_limit(limit, low):
    ranks = np.random.default_rng(0).integers(low, low + 200, 200_000)
    is_deferred = find_deferred(ranks, limit)[20_000:]
    assert 0.85 * limit < is_deferred.mean() < limit
    assert np.quantile(ranks[20_000:][is_deferred], 0.95) <= low + 200 * limit + 5


def test_tie_larger_than_limit_is_partly_deferred():
    ranks = np.random.default_rng(0).choice([50, 100, 400], 50_000, p=[0.03, 0.35, 0.62])
    is_deferred = find_deferred(ranks)
    assert 0.09 < is_deferred.mean() < 0.1
    assert is_deferred[ranks == 50].mean() > 0.95
    assert not is_deferred[ranks == 400].any()


def test_extreme_ranks_override_limit():
    assert not find_deferred([MAX_RANK] * 5000).any()
    assert find_deferred([0] * 5000).all()


@pytest.mark.parametrize("flood_rank", [0, 1, MAX_RANK])
def test_rate_recovers_soon_after_flood(flood_rank):
    ranks = np.random.default_rng(0).integers(1, MAX_RANK, 12 * BLOCK_EVENTS)
    is_deferred = find_deferred(np.r_[np.full(200 * BLOCK_EVENTS, flood_rank), ranks])
    assert 0.08 < is_deferred[-6 * BLOCK_EVENTS :].mean() < 0.105
