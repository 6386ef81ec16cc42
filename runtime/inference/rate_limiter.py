"""Limits the fraction of a stream's events that are deferred, by deferring those of lowest rank.

An event is deferred (offloaded or rejected) if its rank is below the current cutoff. After each
block of events, the cutoff moves to a quantile of the recent ranks, and a token bucket corrects
that quantile and caps bursts. One vector can be a third of real traffic, so a quota defers some of
the events that tie at the cutoff. The result depends on the events' order, but not on batching.
"""

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray

BLOCK_EVENTS = 512
TARGET_FRACTION = 0.95  # of the limit, so that a few thousand events rarely exceed it by chance
MIN_BURST_EVENTS = 16
# Rank 0 is always deferred and `MAX_RANK` never is, since the cutoff is in [1, `MAX_RANK`].
MAX_RANK = 515
INITIAL_CUTOFF = 258

_MAX_CREDIT = 0.25  # of a burst: the most that unused tokens carry over

Ranks = NDArray[np.int32]


@frozen(eq=False)
class LimiterState:
    cutoff: int = INITIAL_CUTOFF
    tie_quota: int = 0  # how many more events of the block may be deferred at a rank of `cutoff`
    balance: float = 0.0  # the bucket's tokens before the current block; negative after a burst
    block_event_count: int = 0
    block_deferred_count: int = 0
    # The count of events at or below each rank. It halves after every block, but stays an integer
    # so that batching cannot change its rounding.
    histogram: NDArray[np.int64] = field(factory=lambda: np.zeros(MAX_RANK + 1, np.int64))


def limit_rate(state: LimiterState, ranks: Ranks, limit: float) -> tuple[Ranks, LimiterState]:
    """Return the cutoff for each event of `ranks`, and the state after the last of them."""
    refill = TARGET_FRACTION * limit * BLOCK_EVENTS
    burst = max(refill, MIN_BURST_EVENTS) if limit else 0
    cutoff, tie_quota, balance = state.cutoff, state.tie_quota, state.balance
    event_count, deferred_count = state.block_event_count, state.block_deferred_count
    cutoffs, histogram, start = np.empty_like(ranks), state.histogram.copy(), 0
    while start < len(ranks):
        rows = slice(start, start := start + BLOCK_EVENTS - event_count)
        block_ranks, block_cutoffs = ranks[rows], cutoffs[rows]
        block_cutoffs.fill(cutoff)
        counts = np.add.accumulate(np.bincount(block_ranks, minlength=MAX_RANK + 1))
        new_count = counts.item(cutoff - 1)
        if tie_count := min(tie_quota, counts.item(cutoff) - new_count):
            block_cutoffs[(block_ranks == cutoff).nonzero()[0][:tie_count]] = cutoff + 1
            new_count, tie_quota = new_count + tie_count, tie_quota - tie_count
        if new_count > (quota := max(int(balance + refill + burst) - deferred_count, 0)):
            excess_rows = (block_ranks < block_cutoffs).nonzero()[0][quota:]
            block_cutoffs[excess_rows] = np.maximum(block_ranks[excess_rows], 1)
            new_count = quota + int(np.count_nonzero(block_ranks[excess_rows] == 0))
        histogram += counts
        event_count, deferred_count = event_count + len(block_ranks), deferred_count + new_count
        if event_count == BLOCK_EVENTS:
            balance = min(max(balance + refill - deferred_count, -burst), _MAX_CREDIT * burst)
            cutoff, tie_quota = _find_cutoff(histogram, refill + balance)
            event_count = deferred_count = 0
            histogram >>= 1
    return cutoffs, LimiterState(cutoff, tie_quota, balance, event_count, deferred_count, histogram)


def _find_cutoff(histogram: NDArray[np.int64], target_count: float) -> tuple[int, int]:
    """Return the cutoff and tie quota that would defer `target_count` events of a recent block."""
    event_weight = histogram.item(-1) / BLOCK_EVENTS
    index = int(histogram.searchsorted(int(target_count * event_weight), "right"))
    if index >= MAX_RANK:
        return MAX_RANK, 0
    cutoff = max(index, 1)
    return cutoff, max(int(target_count - histogram.item(cutoff - 1) / event_weight), 0)
