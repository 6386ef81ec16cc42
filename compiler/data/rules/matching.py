"""Match rules to events by tuple-space search: one sorted join for each set of tested bits."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import translate
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tcc.compiler.data.rules.conditions import ParsedRule, PrefixTest
from tcc.compiler.data.rules.events import ENDS, CapturedEvents, TextField, get_address_words
from tcc.compiler.data.rules.ranges import Intervals, MatchAccumulator, hash_columns
from tcc.runtime.errors import TccError
from tcc.runtime.traffic.frames import Integers

MAX_COMBINATIONS = 5_000_000  # of the rules' alternatives, in total
_WILDCARD = re.compile(r"[*?\[]")
_WORD_MASK = (1 << 64) - 1


class _PatternIndex:
    """Converts the glob patterns of a text field to tests on integers.

    A test with a shift of n > 0 compares a text's last n dot-separated parts, which makes
    `*.example.com` one test. Any other pattern becomes a test for each text that it matches.
    """

    def __init__(self, name: str, field: TextField) -> None:
        self._name, self._field = name, field
        self._suffix_ids: dict[str, int] = {}
        self._tests: dict[str, list[PrefixTest]] = {}
        self._indices: dict[str, list[int]] = defaultdict(list)
        for index, value in enumerate(field.values):
            for text in {value.casefold(), value.casefold().rpartition("/")[2]} - {""}:
                self._indices[text].append(index)

    def create_tests(self, pattern: str) -> list[PrefixTest]:
        if pattern not in self._tests:
            self._tests[pattern] = list(self._convert_pattern(pattern))
        return self._tests[pattern]

    def compute_column(self, shift: int) -> Integers:
        if not shift:
            return self._field.indices
        parts = (value.casefold().rsplit(".", shift) for value in self._field.values)
        suffixes = (".".join(texts[1:]) if len(texts) > shift else None for texts in parts)
        ids = [-1 if suffix is None else self._suffix_ids.get(suffix, -1) for suffix in suffixes]
        return np.array(ids)[self._field.indices]

    def _convert_pattern(self, pattern: str) -> Iterator[PrefixTest]:
        if pattern.startswith("*.") and not _WILDCARD.search(pattern, 1):
            suffix_id = self._suffix_ids.setdefault(pattern[2:], len(self._suffix_ids))
            yield PrefixTest(self._name, pattern.count("."), suffix_id)
            return
        texts = [pattern]
        if _WILDCARD.search(pattern):
            texts = list(filter(re.compile(translate(pattern)).match, self._indices))
        for index in {index for text in texts for index in self._indices.get(text, ())}:
            yield PrefixTest(self._name, 0, index)


def match_rules(
    events: CapturedEvents, rules: Sequence[ParsedRule], rule_classes: Integers
) -> MatchAccumulator:
    """Match each rule to the events that meet its conditions and start within its times."""
    fields = {"server_name": events.server_names, "file": events.files}
    indexes = {name: _PatternIndex(name, field) for name, field in fields.items()}
    event_count, times_ns = len(events.records), events.records["start_ns"]
    matches = MatchAccumulator.create_empty(rule_classes, event_count)
    bounds_ns = np.array([(rule.start_ns, rule.end_ns - 1) for rule in rules], np.int64)
    for shape, rows in _group_combinations(rules, indexes).items():
        rule_indices, *value_columns = zip(*rows, strict=True)
        event_words: list[NDArray[Any]] = []
        rule_words: list[NDArray[Any]] = []
        is_candidate = np.ones(event_count, bool)
        for (name, shift), values in zip(shape, value_columns, strict=True):
            if name in indexes:
                event_words.append(indexes[name].compute_column(shift))
            else:
                event_words += _compute_prefix_words(events, name, shift)
            if name.endswith(("_ipv4", "_ipv6")):
                is_candidate &= events.records["version"] == int(name[-1])
            if name.endswith("_ipv6"):
                rule_words.append(np.array([value >> 64 for value in values], np.uint64))
            rule_words.append(np.array([value & _WORD_MASK for value in values], np.uint64))
        indices, query_rules = np.flatnonzero(is_candidate), np.array(rule_indices)
        candidates = Intervals(hash_columns(event_words, event_count), times_ns, times_ns)
        queries = Intervals(hash_columns(rule_words, len(rows)), *bounds_ns[query_rules].T)
        matches.add_matches(candidates.select_rows(indices), indices, queries, query_rules)
    return matches


def _group_combinations(
    rules: Sequence[ParsedRule], indexes: dict[str, _PatternIndex]
) -> dict[tuple[tuple[str, int], ...], list[tuple[int, ...]]]:
    """Return (rule index, *values) for each combination of tests, by their fields and shifts."""
    groups, combination_count = defaultdict(list), 0
    for rule_index, rule in enumerate(rules):
        alternatives = rule.tests + [
            [test for pattern in patterns for test in indexes[name].create_tests(pattern)]
            for name, patterns in rule.patterns.items()
        ]
        combination_count += prod(map(len, alternatives))
        if combination_count > MAX_COMBINATIONS:
            raise TccError(
                f"the label rules' lists have over {MAX_COMBINATIONS:,} combinations of values: "
                "replace lists of addresses with prefixes, such as 192.0.2.0/24"
            )
        for tests in product(*alternatives):
            shape = tuple([(test.field, test.shift) for test in tests])
            groups[shape].append((rule_index, *[test.value for test in tests]))
    return groups


def _compute_prefix_words(events: CapturedEvents, name: str, shift: int) -> list[NDArray[Any]]:
    """Return the field `name` >> `shift`, as 64-bit words: two for IPv6, and otherwise one."""
    records, (side, _, kind) = events.records, name.partition("_")
    if name == "protocol":
        return [records[name]]
    if kind != "ipv6":
        values = records[f"{ENDS[side]}_port"] if kind == "port" else records[ENDS[side]][:, 0]
        return [values.astype(np.uint64) >> shift]
    high, low = get_address_words(records, ENDS[side]).T
    if shift >= 64:  # NumPy gives 0 for a shift of 64 or more
        return [high >> 64, high >> shift - 64]
    return [high >> shift, low >> shift | high << 64 - shift]
