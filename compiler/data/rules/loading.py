"""Load label rules from a spec's `labels`, or from a file of rules."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from attrs import asdict, evolve

from tcc.compiler.data.rules.conditions import parse_rule
from tcc.compiler.data.rules.times import parse_time_zone
from tcc.dsl.data_settings import ClassRules, Labels, Match, Rules, list_names
from tcc.dsl.diagnostic import suggest_name
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.label_normalization import normalize_label
from tcc.runtime.inputs.label_rules import CaptureRules, LabelRule
from tcc.runtime.tables.names import normalize_name

MAX_RULES = 200_000
_SINGLE_VALUED = "label", "date", "start", "end", "time_zone", "comment"
# The other names of each column of a rules file.
_ALIASES = {
    "label": "class attack category app application",
    "address": "ip ip_address",
    "client": "client_ip source source_ip src src_ip attacker",
    "server": "server_ip destination destination_ip dst dst_ip victim",
    "port": "ports",
    "client_port": "source_port src_port",
    "server_port": "destination_port dst_port",
    "protocol": "proto",
    "server_name": "sni domain hostname",
    "file": "capture",
    "date": "day",
    "start": "start_time from",
    "end": "end_time to",
    "time_zone": "tz",
    "comment": "comments note notes remark remarks description",
}
_COLUMNS = {
    normalize_name(alias): name
    for name, aliases in _ALIASES.items()
    for alias in (name, *aliases.split())
}


def list_file_patterns(labels: Labels) -> dict[str, tuple[str, ...]] | None:
    """Return the file patterns by class, or None if `labels` has any other kind of rule."""
    if isinstance(labels, Rules | Path):
        return None
    patterns: dict[str, tuple[str, ...]] = {}
    for label, item in _iterate_items(labels):
        if isinstance(item, Match):
            return None
        patterns[label] = (*patterns.get(label, ()), item)
    return {str(label): patterns.get(str(label), ()) for label in labels}


def convert_to_rules(labels: Labels) -> Rules:
    return labels if isinstance(labels, Rules) else Rules(labels)


def load_rules(labels: Labels) -> CaptureRules:
    """Load and validate a spec's `labels`."""
    settings = convert_to_rules(labels)
    options = CaptureRules(
        default=None if settings.default is None else str(settings.default),
        time_zone=settings.time_zone,
        offset_s=settings.offset,
        column=settings.column,
    )
    if isinstance(settings.source, Path):
        return load_rules_file(settings.source, options)
    rules = tuple(_convert_item(label, item) for label, item in _iterate_items(settings.source))
    return _validate_rules(evolve(options, rules=rules))


def load_rules_file(path: Path, options: CaptureRules) -> CaptureRules:
    """Return `options` with the rules in `path`, or with `path` as its connection table."""
    from tcc.compiler.data.rules.connections import is_connection_table  # these import Polars
    from tcc.runtime.tables.read import read_first_chunk

    if not path.is_file():
        raise TccError(f"cannot read the labels in {path}: there is no such file")
    if is_connection_table(header := read_first_chunk(path).columns):
        parse_time_zone(options.time_zone)
        return evolve(options, rules=(), table_path=str(path))
    rules = tuple(_read_rules(path, header, options.column))
    if not all(rule.conditions for rule in rules):  # the file names its own default class
        options = evolve(options, default=None)
    return _validate_rules(evolve(options, rules=rules, table_path=None))


def list_rule_labels(settings: CaptureRules) -> list[str]:
    """Return the labels that `settings` can assign, or none for a connection table."""
    defaults = [settings.default] if settings.default and settings.rules else []
    return [*(rule.label for rule in settings.rules), *defaults]


def _iterate_items(rules: ClassRules) -> Iterator[tuple[str, str | Match]]:
    for label, items in rules.items():
        for item in items if isinstance(items, tuple) else (items,):
            yield str(label), item if isinstance(item, Match) else str(item)


def _convert_item(label: str, item: str | Match) -> LabelRule:
    if isinstance(item, str):
        return LabelRule(label, {} if item == "*" else {"file": (item,)})
    values = asdict(item, recurse=False).items()
    conditions = {name: list_names(value) for name, value in values if value not in ((), None)}
    if not conditions:
        hint = f'for a default class, write {label} = "*"'
        raise TccError(f"the rule for `{label}` has no condition: {hint}")
    return LabelRule(label, conditions)


def _validate_rules(settings: CaptureRules) -> CaptureRules:
    """Raise on an invalid rule. Return `settings` with any unconditional rule as its default."""
    parse_time_zone(settings.time_zone)
    rules = tuple(rule for rule in settings.rules if rule.conditions)
    for rule in rules:
        parse_rule(rule, settings)
    defaults = [rule.label for rule in settings.rules if not rule.conditions]
    defaults += [settings.default] if settings.default else []
    if len(set(map(normalize_label, defaults))) > 1:
        names = " and ".join(f"`{name}`" for name in list(dict.fromkeys(defaults))[:2])
        raise TccError(f"both {names} have a rule without conditions, but one class is the default")
    if not rules:
        raise TccError("`labels` needs at least one rule with a condition, got none")
    return evolve(settings, rules=rules, default=next(iter(defaults), None))


def _read_rules(path: Path, header: list[str], label_column: str | None) -> Iterator[LabelRule]:
    import polars as pl  # a spec without a rules file needs no Polars

    from tcc.runtime.tables.cells import MISSING_MARKERS, cast_to_text, normalize_text
    from tcc.runtime.tables.read import read_table

    def convert_cells(column: pl.Series) -> pl.Series:
        is_list = column.dtype == pl.List
        texts = column.cast(pl.List(pl.String)).list.join(",") if is_list else cast_to_text(column)
        return normalize_text(texts)

    # Every column is read as lists, so that the ports 53,123 are not one number.
    frame = read_table(path, frozenset(map(normalize_name, header))).frame
    frame = pl.DataFrame(list(map(convert_cells, frame)))
    if frame.height > MAX_RULES:
        raise TccError(f"{path} has {frame.height:,} rules; the limit is {MAX_RULES:,}")
    is_used = (column.count() or not column.name.startswith("column ") for column in frame)
    frame = frame[:, [index for index, flag in enumerate(is_used) if flag]]
    names = _map_columns(path, frame.columns, label_column)
    for number, cells in enumerate(frame.iter_rows(), 1):
        row: dict[str, str] = {name: cell or "" for name, cell in zip(names, cells, strict=True)}
        label, location = row.pop("label"), f"{path.name} row {number}"
        conditions = {
            name: values
            for name, cell in row.items()
            if name != "comment" and cell.lower() not in (*MISSING_MARKERS, "*", "any")
            if (values := _split_cell(name, cell))
        }
        conditions = {} if list(conditions) == ["time_zone"] else conditions
        if conditions and not label:
            raise TccError(f"{location} has no label")
        if label:
            yield LabelRule(label, conditions, location)


def _map_columns(path: Path, header: list[str], label_column: str | None) -> list[str]:
    """Return the meaning of each column. An unknown one is an error: it may be a condition."""
    columns: Mapping[str, str] = _COLUMNS
    if label_column and normalize_name(label_column) in map(normalize_name, header):
        columns = {key: "comment" if name == "label" else name for key, name in columns.items()}
        columns |= {normalize_name(label_column): "label"}
    names = [columns.get(normalize_name(text), "") for text in header]
    usage = (
        f"a rules file has a header row, with `label` and any of {', '.join(list(_ALIASES)[1:])}"
    )
    for text, name in zip(header, names, strict=True):
        if not name:
            hint = suggest_name(text, _ALIASES, f"{usage}. To ignore it, name it `comment`")
            raise TccError(f"{path} has the unknown column {text!r}; {hint}")
        if name != "comment" and names.count(name) > 1:
            hint = ": choose one with --label" if name == "label" else ""
            raise TccError(f"{path} has two columns for `{name}`, one of them {text!r}{hint}")
    if "label" not in names:
        raise TccError(f"{path} has no `label` column: {usage}")
    return names


def _split_cell(name: str, cell: str) -> tuple[str, ...]:
    if name in _SINGLE_VALUED:
        return (cell,)
    separator = r"\s*[,;|\n]\s*" + (
        "" if name == "file" else r"|(?<![-\N{EN DASH}\s])\s+(?=[\w*:])"
    )
    return tuple(filter(None, re.split(separator, cell)))
