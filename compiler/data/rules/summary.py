"""Summarize which events and rules did not match, and which events two classes matched."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from attrs import evolve

from tcc.compiler.data.audit import LabelConflict, LabelReport, UnusedRule
from tcc.compiler.data.rules import times
from tcc.compiler.data.rules.conditions import ParsedRule, describe_rule, parse_rule
from tcc.compiler.data.rules.connections import diagnose_join
from tcc.compiler.data.rules.labelling import LabelMatches
from tcc.compiler.data.rules.matching import match_rules
from tcc.runtime.errors import TccError
from tcc.runtime.traffic.extraction import format_events
from tcc.runtime.traffic.frames import Integers

MAX_EXAMPLES, MAX_LISTED_CONFLICTS, MAX_LISTED_RULES = 3, 20, 100
MAX_NOTED_ITEMS = 3  # conflicts or rules that get a note of their own
_MAX_DESTINATIONS = 10
_MIN_JOINED_FRACTION = 0.9  # of events; below it, a join is diagnosed


def summarize_matches(results: Sequence[LabelMatches]) -> LabelReport:
    """Summarize `results`, which apply the same rules to different captures."""
    first_result = results[0]
    unused_rules = np.flatnonzero(~np.any([result.is_rule_used for result in results], axis=0))
    unmatched = [(result, np.flatnonzero(result.is_unmatched)) for result in results]
    destinations = sum((_count_destinations(*pair) for pair in unmatched), Counter[str]())
    examples = [text for pair in unmatched for text in _describe_examples(*pair)]
    listed_rules = [] if first_result.table else unused_rules[:MAX_LISTED_RULES].tolist()
    return LabelReport(
        table=first_result.table.name if first_result.table else None,
        event_name=first_result.event_name,
        event_count=sum(len(result.events.records) for result in results),
        rule_count=len(first_result.rule_classes),
        default=first_result.settings.default,
        unmatched_count=sum(len(indices) for _, indices in unmatched),
        unmatched_destinations=dict(destinations.most_common(_MAX_DESTINATIONS)),
        unmatched_examples=tuple(examples[:MAX_EXAMPLES]),
        conflict_count=sum(int(result.is_conflict.sum()) for result in results),
        conflicts=_list_conflicts(results),
        unused_rule_count=len(unused_rules),
        unused_rules=tuple(
            UnusedRule(*_describe_rule(first_result, index)) for index in listed_rules
        ),
        diagnoses=tuple(
            _diagnose_table(results) if first_result.table else _diagnose_times(results)
        ),
    )


def check_labelled(matches: LabelMatches, root: Path) -> None:
    """Raise `TccError`, with the likely causes, if no event of the captures has a label."""
    if not matches.compute_labels().count():
        notes = describe_report(summarize_matches([matches]))
        raise TccError("\n  ".join([f"no {matches.event_name} of {root} has a label", *notes]))


def describe_report(report: LabelReport) -> Iterator[str]:
    """Yield a note for each kind of mismatch in `report`."""
    noun, total = f"{report.event_name}s", report.event_count
    rule = f"labelled row of {report.table}" if report.table else "rule"
    if report.unmatched_count:
        action = f"have the default class `{report.default}`" if report.default else "are dropped"
        destinations = list(report.unmatched_destinations.items())[:MAX_NOTED_ITEMS]
        examples = ", ".join(f"{name} ({count:,})" for name, count in destinations)
        yield (
            f"{report.unmatched_count:,} of {total:,} {noun} match no {rule}, and {action}. "
            f"Their most frequent servers: {examples}"
        )
    if report.conflict_count:
        yield f"{report.conflict_count:,} of {total:,} {noun} match two classes, and are dropped"
    for conflict in report.conflicts[:MAX_NOTED_ITEMS]:
        pairs = zip(conflict.labels, conflict.rules, strict=True)
        rules = " and ".join(f"`{label}` ({text})" for label, text in pairs)
        yield f"{conflict.event_count:,} match both {rules}, such as {conflict.examples[0]}"
    if report.unused_rules:
        listed_rules = report.unused_rules[:MAX_NOTED_ITEMS]
        rules = ", ".join(f"`{item.label}` ({item.rule})" for item in listed_rules)
        suffix = ", ..." if report.unused_rule_count > len(listed_rules) else ""
        counts = f"{report.unused_rule_count:,} of {report.rule_count:,}"
        yield f"{counts} rules match no {report.event_name}: {rules}{suffix}"
    yield from report.diagnoses


def _describe_rule(result: LabelMatches, index: int) -> tuple[str, str]:
    """Return the label and the text of the rule at `index`."""
    label = result.classes[int(result.rule_classes[index])]
    if result.table:
        return label, f"{result.table.name} row {result.table.row_numbers[index]}"
    return label, describe_rule(result.settings.rules[index])


def _describe_examples(result: LabelMatches, indices: Integers) -> Iterator[str]:
    events, indices = result.events, indices[:MAX_EXAMPLES]
    columns = format_events(events.records[indices])
    for row, index in enumerate(indices.tolist()):
        client, server = (
            f"{columns[end][row]} port {columns[f'{end}_port'][row]}".removesuffix(" port 0")
            for end in ("source", "destination")
        )
        name, time_ns = events.server_names.get_text(index), events.records["start_ns"][index]
        yield (
            f"{columns['protocol'][row]} {client} to {server}{f' ({name})' if name else ''} at "
            f"{times.format_time(time_ns)} UTC in {events.files.get_text(index)}"
        ).lstrip()


def _count_destinations(result: LabelMatches, indices: Integers) -> Counter[str]:
    """Count the events at `indices` by server name or, without one, by server address."""
    names, records = result.events.server_names, result.events.records
    has_name = names.indices[indices] > 0
    name_indices, counts = np.unique_counts(names.indices[indices[has_name]])
    counter = Counter({names.values[i]: int(n) for i, n in zip(name_indices, counts, strict=True)})
    unnamed = records[indices[~has_name]]
    addresses = np.ascontiguousarray(unnamed["destination"]).view("V16").ravel()
    _, first_indices, counts = np.unique(addresses, return_index=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:_MAX_DESTINATIONS]
    texts = format_events(unnamed[first_indices[order]])["destination"]
    return counter + Counter(dict(zip(texts.tolist(), counts[order].tolist(), strict=True)))


def _list_conflicts(results: Sequence[LabelMatches]) -> tuple[LabelConflict, ...]:
    """Return the pairs of rules that conflict most often."""
    pair_counts: Counter[tuple[int, int]] = Counter()
    for result in results:
        pair_counts.update(map(tuple, result.event_rules[:, result.is_conflict].T.tolist()))
    conflicts = []
    for pair, count in pair_counts.most_common(MAX_LISTED_CONFLICTS):
        labels, rules = zip(*(_describe_rule(results[0], index) for index in pair), strict=True)
        examples: list[str] = []
        for result in results:
            indices = np.flatnonzero(np.equal(result.event_rules.T, pair).all(axis=1))
            examples += _describe_examples(result, indices)
        conflicts.append(LabelConflict(labels, rules, count, tuple(examples[:MAX_EXAMPLES])))
    return tuple(conflicts)


def _diagnose_table(results: Sequence[LabelMatches]) -> Iterator[str]:
    first_result = results[0]
    records = np.concatenate([result.events.records[result.is_unmatched] for result in results])
    event_count = sum(len(result.events.records) for result in results)
    if first_result.table and len(records) > (1 - _MIN_JOINED_FRACTION) * event_count:
        yield diagnose_join(records, first_result.table, first_result.settings)


def _diagnose_times(results: Sequence[LabelMatches]) -> Iterator[str]:
    """Yield how times are read, and when unused rules would match without their times."""
    settings = results[0].settings
    rules = [parse_rule(rule, settings) for rule in settings.rules]
    if any(rule.assumes_zone for rule in rules):
        yield "times without a zone are read as UTC: `time_zone` changes that"
    is_used = np.any([result.is_rule_used for result in results], axis=0)
    indices = [index for index, rule in enumerate(rules) if rule.has_times and not is_used[index]]
    for index in indices[:MAX_NOTED_ITEMS]:
        if len(times_ns := _find_untimed_matches(results, rules[index])):
            label, text = _describe_rule(results[0], index)
            yield (
                f"without its times, the rule for `{label}` ({text}) would match {len(times_ns):,} "
                f"{results[0].event_name}s, from {times.format_time(times_ns.min())} to "
                f"{times.format_time(times_ns.max())} UTC: check its date and time zone"
            )


def _find_untimed_matches(results: Sequence[LabelMatches], rule: ParsedRule) -> Integers:
    """Return the start times of the events that meet the other conditions of `rule`."""
    rule = evolve(rule, start_ns=times.MIN_TIME_NS, end_ns=times.MAX_TIME_NS)
    chunks = []
    for result in results:
        is_matched = match_rules(result.events, [rule], np.zeros(1, np.int64)).is_event_matched
        chunks.append(result.events.records["start_ns"][is_matched])
    return np.concatenate(chunks)
