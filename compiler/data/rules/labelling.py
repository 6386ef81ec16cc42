"""Label the events of captures by rules or a connection table, keeping what matched."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl
from attrs import frozen
from numpy.typing import NDArray

from tcc.compiler.data.classes import choose_spellings
from tcc.compiler.data.rules.conditions import parse_rule
from tcc.compiler.data.rules.connections import (
    ConnectionTable,
    match_connections,
    read_connection_table,
)
from tcc.compiler.data.rules.events import CapturedEvents, collect_events
from tcc.compiler.data.rules.matching import match_rules
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.label_rules import CaptureRules
from tcc.runtime.traffic.extraction import Extraction
from tcc.runtime.traffic.frames import Integers
from tcc.runtime.traffic.options import FlowOptions, Options

# The conditions that each grouping of flows can test.
_GROUP_CONDITIONS = {"source": {"client"}, "pair": {"client", "server", "address"}}
_GENERAL_CONDITIONS = {"file", "date", "start", "end", "time_zone"}


@frozen(eq=False)
class LabelMatches:
    """The result of matching events. A connection table's rows count as rules."""

    settings: CaptureRules
    table: ConnectionTable | None
    event_name: str
    events: CapturedEvents
    classes: list[str]
    rule_classes: Integers  # indices in `classes`
    is_rule_used: NDArray[np.bool_]
    event_rules: Integers  # (2, events): matches of the lowest and the highest class, or -1

    @property
    def is_unmatched(self) -> NDArray[np.bool_]:
        return np.asarray(self.event_rules[0] < 0)

    @property
    def is_conflict(self) -> NDArray[np.bool_]:
        lowest, highest = self.rule_classes[self.event_rules]
        return np.asarray(lowest != highest)

    def compute_labels(self) -> pl.Series:
        """Return each event's label: null if two classes match it, or none and no default."""
        indices = self.rule_classes[self.event_rules[0]]
        indices[self.is_unmatched], indices[self.is_conflict] = -2, -1
        labels = [*self.classes, self.settings.default, None]
        return pl.Series(labels, dtype=pl.String).gather(indices)


def match_events(
    extractions: Mapping[Path, Extraction], root: Path, settings: CaptureRules, options: Options
) -> LabelMatches:
    """Match the events of the captures under `root`, in the order of `extractions`."""
    _check_grouping(settings, options)
    needs_names = any("server_name" in rule.conditions for rule in settings.rules)
    events = collect_events(
        extractions, root, needs_names=needs_names, decapsulate=options.decapsulate
    )
    table = read_connection_table(settings) if settings.table_path else None
    classes, rule_classes = _index_classes(
        table.labels if table else [rule.label for rule in settings.rules]
    )
    if table:
        matches = match_connections(events.records, table, rule_classes)
    else:
        rules = [parse_rule(rule, settings) for rule in settings.rules]
        matches = match_rules(events, rules, rule_classes)
    results = matches.is_rule_used, matches.get_event_rules()
    return LabelMatches(
        settings, table, options.event_name, events, classes, rule_classes, *results
    )


def _index_classes(labels: pl.Series | Sequence[str]) -> tuple[list[str], Integers]:
    """Return the distinct classes and each label's index. Spellings of one label are one class."""
    texts = pl.Series("label", labels, pl.String)
    spellings = choose_spellings(dict(texts.value_counts().iter_rows()))
    classes = {name: index for index, name in enumerate(sorted(set(spellings.values())))}
    indices = {text: classes[name] for text, name in spellings.items()}
    return list(classes), texts.replace_strict(indices, return_dtype=pl.Int64).to_numpy()


def _check_grouping(settings: CaptureRules, options: Options) -> None:
    if not isinstance(options, FlowOptions) or options.group == "connection":
        return
    names = {name for rule in settings.rules for name in rule.conditions}
    names -= _GROUP_CONDITIONS[options.group] | _GENERAL_CONDITIONS
    if names or settings.table_path:
        subject = f"labelling by `{min(names)}`" if names else "a connection table"
        raise TccError(f"{subject} requires `group = connection`, got `group = {options.group}`")
