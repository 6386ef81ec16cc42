"""Merges the definitions of a spec's files, and converts each section to its settings class."""

from collections.abc import Iterable
from typing import Any

from attrs import Factory, define, fields

from tcc.dsl import diagnostic, syntax
from tcc.dsl.annotations import get_field_types, get_limit_type, get_required_fields
from tcc.dsl.convert import RecordT, construct_record, convert_value, require_equals
from tcc.dsl.diagnostic import AlreadyReportedError, ErrorCollector, Span, SpecError
from tcc.dsl.files import ParsedFile
from tcc.dsl.settings import SECTIONS
from tcc.dsl.syntax import Identifier, Section, Setting
from tcc.dsl.units import Limit


@define
class MergedSection:
    heading: Identifier
    settings: dict[str, Setting] = Factory(dict)
    is_complete: bool = True  # False if any setting was discarded


@define
class Definitions:
    sections: dict[str, MergedSection] = Factory(dict)
    targets: dict[str, MergedSection] = Factory(dict)
    models: dict[str, syntax.Model] = Factory(dict)
    blocks: dict[str, syntax.Block] = Factory(dict)


def get_setting_types(section_name: str) -> dict[str, Any]:
    """Return the type of each setting of a section. A target's `name` comes from its heading."""
    record_type = SECTIONS[section_name]
    excluded = {"name", *(item.name for item in fields(record_type) if "derived" in item.metadata)}
    field_types = get_field_types(record_type)
    return {name: annotation for name, annotation in field_types.items() if name not in excluded}


def merge_definitions(files: Iterable[ParsedFile], errors: ErrorCollector) -> Definitions:
    """Merge the items of `files`. A later file overrides earlier ones, setting by setting."""
    definitions = Definitions()
    for file in files:
        defined_spans: dict[str, Span] = {}
        models = {}
        for item in file.items:
            with errors.catch_error():
                match item:
                    case syntax.Model(name=name):
                        _register_name(f"model {name.text}", name.span, defined_spans)
                        models[name.text] = item
                    case syntax.Block(name=name):
                        _register_name(f"block {name.text}", name.span, defined_spans)
                        definitions.blocks[name.text] = item
                    case Section():
                        _merge_section(item, definitions, defined_spans, errors)
        definitions.models = models | definitions.models | models  # this file's come first
    return definitions


def convert_section(
    record_type: type[RecordT], section: MergedSection, errors: ErrorCollector, **fixed_values: str
) -> RecordT:
    """Convert `section` to `record_type`. An invalid setting is reported and takes its default."""
    values: dict[str, Any] = dict(fixed_values)
    for name, setting in section.settings.items():
        with errors.catch_error():
            values[name] = _convert_setting(setting, get_field_types(record_type)[name])
    heading, names = section.heading, {*fixed_values, *section.settings}
    if missing_names := [name for name in get_required_fields(record_type) if name not in names]:
        if section.is_complete:
            message = f"`{heading.text}` needs {diagnostic.format_name_list(missing_names, 'and')}"
            errors.add(message, heading.span, f"add `{missing_names[0]} = ...`")
        raise AlreadyReportedError
    spans = {name: setting.value.span for name, setting in section.settings.items()}
    # A default that replaces an invalid value may fail a validator: suppress that misleading error.
    is_valid = section.is_complete and names == values.keys()
    validation = ErrorCollector()
    try:
        return construct_record(record_type, values, spans, heading.span, validation)
    finally:
        errors.diagnostics += (
            error for error in validation.diagnostics if is_valid or error.at in spans.values()
        )


def _register_name(title: str, span: Span, defined_spans: dict[str, Span]) -> None:
    if title in defined_spans:
        hint = f"it is first defined on line {defined_spans[title].line}: keep one"
        raise SpecError(f"`{title}` is defined twice", span, hint)
    defined_spans[title] = span


def _merge_section(
    node: Section, definitions: Definitions, defined_spans: dict[str, Span], errors: ErrorCollector
) -> None:
    title, name = node.kind, node.name
    if title.text not in SECTIONS:
        hint = diagnostic.suggest_name(title.text, [*SECTIONS, "model", "block"])
        raise SpecError(f"unknown section `{title.text}`", title.span, hint)
    settings = _collect_settings(node, errors)
    if title.text == "target":
        if not name:
            raise SpecError("`target` needs a name", title.span, "write `target my-board { ... }`")
        _register_name(f"target {name.text}", name.span, defined_spans)
        sections, key = definitions.targets, name.text
    else:
        if name:
            message = f"`{title.text}` takes no name, got `{name.text}`"
            errors.add(message, name.span, f"write `{title.text} {{ ... }}`")
        _register_name(title.text, title.span, defined_spans)
        sections, key = definitions.sections, title.text
    base = sections.get(key, MergedSection(title))
    is_complete = base.is_complete and len(settings) == len(node.table.settings)
    sections[key] = MergedSection(title, base.settings | settings, is_complete)


def _collect_settings(node: Section, errors: ErrorCollector) -> dict[str, Setting]:
    title, settings = node.kind.text, {}
    known_names = get_setting_types(title)
    for setting in node.table.settings:
        if isinstance(setting, syntax.ErrorNode) or isinstance(setting.key, syntax.ErrorNode):
            continue
        key = setting.key
        name = str(key.value) if isinstance(key, syntax.Number) else key.text
        if name in settings:
            errors.add(f"`{name}` is set twice", key.span, "remove one")
        with errors.catch_error():
            diagnostic.require_known_name(name, known_names, f"`{title}` has no setting", key.span)
            settings[name] = setting
    return settings


def _convert_setting(setting: Setting, annotation: Any) -> Any:
    relation, value = setting.relation, setting.value
    if not (limit_type := get_limit_type(annotation)):
        require_equals(relation)
        return convert_value(value, annotation)
    if relation.text.startswith(">"):
        message = f"a limit must be an upper bound, got `{relation.text}`"
        raise SpecError(message, relation.span, "use `<` or `<=`")
    amount = convert_value(value, limit_type | None)
    if amount is None:
        return None
    if amount < 0:
        message = f"a limit cannot be negative, got {value.span.marked_text}"
        raise SpecError(message, value.span, "remove the minus sign")
    return Limit(amount, inclusive=relation.text != "<", span=value.span)
