"""Match many queries to many events without listing the pairs, which may be quadratic in number.

Once events are sorted by key and time, those that a query matches are one range of them.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from attrs import define, frozen
from numpy.typing import NDArray

from tcc.runtime.traffic.frames import Integers

Keys = NDArray[np.uint64]

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_NO_RANK = np.iinfo(np.int64).max


@frozen(eq=False)
class Intervals:
    """Events or queries, each with a key and an inclusive range of times."""

    keys: Keys
    starts_ns: Integers
    ends_ns: Integers

    def select_rows(self, rows: NDArray[Any]) -> "Intervals":
        return Intervals(self.keys[rows], self.starts_ns[rows], self.ends_ns[rows])


def hash_columns(columns: Iterable[NDArray[Any]], row_count: int) -> Keys:
    """Return a 64-bit hash of each row. A false match needs billions of rows."""
    keys = np.zeros(row_count, np.uint64)
    for column in columns:
        keys += column.astype(np.uint64) + _MULTIPLIER
        for _ in range(2):
            keys ^= keys >> np.uint64(32)
            keys *= _MULTIPLIER
    return keys


def find_overlaps(events: Intervals, queries: Intervals) -> tuple[Integers, Integers, Integers]:
    """Return event indices, and each query's [low, high) range of those that it overlaps.

    A query overlaps the events with its key whose times intersect its own.
    """
    distinct_keys, query_groups = np.unique(queries.keys, return_inverse=True)
    groups = np.minimum(np.searchsorted(distinct_keys, events.keys), len(distinct_keys) - 1)
    indices = np.flatnonzero(distinct_keys[groups] == events.keys)
    groups, stride = groups[indices], len(indices) + 1
    # A time's rank is small enough to share an integer with its group.
    starts_ns, ends_ns = np.sort(events.starts_ns[indices]), np.sort(events.ends_ns[indices])
    starts = groups * stride + np.searchsorted(starts_ns, events.starts_ns[indices])
    ends = groups * stride + np.searchsorted(ends_ns, events.ends_ns[indices])
    order = np.argsort(starts, kind="stable")
    first_ends = query_groups * stride + np.searchsorted(ends_ns, queries.starts_ns)
    last_starts = query_groups * stride + np.searchsorted(starts_ns, queries.ends_ns, "right")
    lows = np.searchsorted(np.maximum.accumulate(ends[order]), first_ends)
    return indices[order], lows, np.maximum(lows, np.searchsorted(starts[order], last_starts))


@define(eq=False)
class MatchAccumulator:
    """Keeps, for each event, the matching rules of the lowest and of the highest class."""

    rule_classes: Integers
    is_rule_used: NDArray[np.bool_]
    _lowest: Integers  # a rank is class * rule count + rule
    _negated_highest: Integers

    @classmethod
    def create_empty(cls, rule_classes: Integers, event_count: int) -> "MatchAccumulator":
        lowest, negated_highest = np.full((2, event_count), _NO_RANK)
        return cls(rule_classes, np.zeros(len(rule_classes), bool), lowest, negated_highest)

    @property
    def is_event_matched(self) -> NDArray[np.bool_]:
        return np.asarray(self._lowest != _NO_RANK)

    def add_matches(
        self, events: Intervals, event_indices: Integers, queries: Intervals, rules: Integers
    ) -> None:
        """Match `events`, which are those at `event_indices`, to `queries`, each of a rule."""
        indices, lows, highs = find_overlaps(events, queries)
        indices, is_used = event_indices[indices], highs > lows
        rules, lows, highs = rules[is_used], lows[is_used], highs[is_used]
        self.is_rule_used[rules] = True
        ranks = self.rule_classes[rules] * len(self.rule_classes) + rules
        for minimums, values in ((self._lowest, ranks), (self._negated_highest, -ranks)):
            new_minimums = _compute_range_minimums(len(indices), lows, highs, values)
            minimums[indices] = np.minimum(minimums[indices], new_minimums)

    def get_event_rules(self) -> Integers:
        """Return those two rules as (2, events), with -1 for an event that no rule matches."""
        rules = np.array([self._lowest, -self._negated_highest]) % max(len(self.rule_classes), 1)
        return np.where(self.is_event_matched, rules, -1)


def _compute_range_minimums(
    size: int, lows: Integers, highs: Integers, values: Integers
) -> Integers:
    """Return, for each of `size` positions, the least value whose range covers it.

    This is a sparse table in reverse: two blocks of 2**level positions cover a range, and each
    level passes its values on to the two halves of its blocks.
    """
    minimums, levels = np.full(size, _NO_RANK), np.frexp(highs - lows)[1] - 1
    for level in range(int(levels.max(initial=-1)), -1, -1):
        width, is_selected = 1 << level, levels == level
        minimums[width:] = np.minimum(minimums[width:], minimums[: size - width])
        np.minimum.at(minimums, lows[is_selected], values[is_selected])
        np.minimum.at(minimums, highs[is_selected] - width, values[is_selected])
    return minimums
