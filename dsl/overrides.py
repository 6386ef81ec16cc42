"""Applies settings given outside a spec, such as `--set train.epochs=5`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attrs import evolve, fields_dict

from tcc.dsl.annotations import find_record_type, get_field_types, get_union_members
from tcc.dsl.convert import require_equals
from tcc.dsl.diagnostic import ErrorCollector, SourceText, SpecError, require_known_name
from tcc.dsl.parser import parse_value
from tcc.dsl.sections import Definitions, MergedSection, get_setting_types
from tcc.dsl.settings import SECTIONS
from tcc.dsl.syntax import (
    Argument,
    Call,
    Identifier,
    MappingLiteral,
    Number,
    Setting,
    String,
    Value,
)
from tcc.dsl.units import get_dimension

_FILE_NAME = "--set"  # a virtual file in the working directory, with one override per line
_OVERRIDE = re.compile(r"(?P<key>[^=<>]*)(?P<relation>[<>]=?|=|)\s*(?P<value>.*?)\s*$")
_KEY_SEGMENT = re.compile(r""""[^"]*"|'[^']*'|[^.\s]+""")
_USAGE = "write `section.setting=value`, as in `train.epochs=5`"


def apply_overrides(definitions: Definitions, texts: Sequence[str], errors: ErrorCollector) -> None:
    """Apply each override in `texts` to `definitions`. The last one for a setting wins."""
    source = SourceText(_FILE_NAME, "\n".join(text.replace("\n", ",") for text in texts))
    start = 0
    for text in texts:
        match = _OVERRIDE.match(source.text, start, start + len(text))
        assert match
        with errors.catch_error():
            _apply_override(definitions, source, match)
        start += len(text) + 1


def find_argument(call: Call, name: str, position: int) -> Argument | None:
    """Return the argument of `call` that has the keyword `name`, or is unnamed at `position`."""
    for index, argument in enumerate(call.arguments):
        if argument.name.text == name if argument.name else index == position:
            return argument
    return None


def replace_argument(call: Call, argument: Argument, value: Value) -> Call:
    arguments = (evolve(old, value=value) if old is argument else old for old in call.arguments)
    return evolve(call, arguments=tuple(arguments))


def _apply_override(definitions: Definitions, source: SourceText, match: re.Match[str]) -> None:
    segments = [
        Identifier(segment[0].strip("\"'"), source.get_span(*segment.span()))
        for segment in _KEY_SEGMENT.finditer(source.text, *match.span("key"))
    ]
    if not segments or not match["value"]:
        message = f"an override needs a setting and a value, got `{match[0]}`"
        raise SpecError(message, source.get_span(*match.span()), _USAGE)
    heading, *segments = segments
    if not segments:
        candidates = [name for name in SECTIONS if heading.text in get_setting_types(name)]
        hint = f"did you mean `{candidates[0]}.{heading.text}`?" if candidates else _USAGE
        raise SpecError(f"expected `section.setting`, got `{heading.text}`", heading.span, hint)
    require_known_name(heading.text, SECTIONS, "unknown section", heading.span)
    sections, name = definitions.sections, heading
    if heading.text == "target":
        sections, name = definitions.targets, segments.pop(0)
        if not segments:
            hint = "write `target.NAME.setting=value`, or choose one with `build.target=NAME`"
            raise SpecError(f"`target.{name.text}` has no setting name", name.span, hint)
        require_known_name(name.text, sections, "unknown target", name.span)

    (key, *subkeys), setting_types = segments, get_setting_types(heading.text)
    require_known_name(key.text, setting_types, f"`{heading.text}` has no setting", key.span)
    section = sections.get(name.text, MergedSection(heading))
    relation = Identifier(match["relation"], source.get_span(*match.span("relation")))
    if subkeys:
        require_equals(relation)
        call, record_type = _get_current_call(section, key)
        subkey, types = subkeys[0], get_field_types(record_type)
        require_known_name(subkey.text, types, f"`{call.name.text}` has no argument", subkey.span)
        if subkeys[1:]:
            message = f"`{subkey.text}` has no field `{subkeys[1].text}`"
            raise SpecError(message, subkeys[1].span, "set the whole value")
        value = _parse_override_value(source, match, types[subkey.text])
        if argument := find_argument(call, subkey.text, list(types).index(subkey.text)):
            value = replace_argument(call, argument, value)
        else:
            value = evolve(call, arguments=(*call.arguments, Argument(subkey, value)))
    else:
        value = _parse_override_value(source, match, setting_types[key.text])
    sections.setdefault(name.text, section).settings[key.text] = Setting(key, relation, value)


def _parse_override_value(source: SourceText, match: re.Match[str], annotation: Any) -> Value:
    """Parse an override's value. A path or a name may be unquoted, since shells strip quotes."""
    members = get_union_members(annotation)
    string = String(match["value"], source.get_span(*match.span("value")))
    try:
        value = parse_value(source, *match.span("value"))
    except SpecError:
        if string.text[0] in "\"'[{" or not (Path in members or str in members):
            raise
        return string
    is_truncated = "#" in string.text and isinstance(value, Identifier)  # `#` began a comment
    is_number = isinstance(value, Number) and any(map(get_dimension, members))
    is_call = isinstance(value, Call) and bool(find_record_type(value.name.text, annotation))
    is_literal = is_number or is_call or isinstance(value, String | MappingLiteral)
    is_literal = is_literal or string.text == "none"
    return string if is_truncated or (Path in members and not is_literal) else value


def _get_current_call(section: MergedSection, key: Identifier) -> tuple[Call, type]:
    """Return the explicit or default call of the setting `key`, and the class that it names."""
    field = fields_dict(SECTIONS[section.heading.text])[key.text]
    default = Identifier(type(field.default).__name__.lower(), key.span)
    value = section.settings[key.text].value if key.text in section.settings else default
    call = Call(value, (), value.span) if isinstance(value, Identifier) else value
    if isinstance(call, Call) and (record_type := find_record_type(call.name.text, field.type)):
        return call, record_type
    hint = f"set the whole value: `{section.heading.text}.{key.text}=...`"
    raise SpecError(f"`{key.text}` has no arguments to set", key.span, hint)
