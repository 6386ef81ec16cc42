"""Lists the sections, layers, values and units that an editor can complete in a spec."""

from collections.abc import Iterable, Iterator
from inspect import cleandoc
from pathlib import Path
from typing import Any, Literal

import attrs

from tcc.dsl import annotations
from tcc.dsl.diagnostic import Span
from tcc.dsl.layers import INPUT_DESCRIPTIONS, LAYERS, find_layer_type
from tcc.dsl.printer import format_name, format_setting
from tcc.dsl.sections import get_setting_types
from tcc.dsl.settings import SECTIONS
from tcc.dsl.spec import ResolvedSpec
from tcc.dsl.syntax import Parameter
from tcc.dsl.syntax_errors import LAYER_KEYWORDS
from tcc.dsl.units import SCALES, Dimension, format_quantity, get_dimension

SymbolKind = Literal["keyword", "section", "setting", "call", "value", "variable", "unit", "file"]

_KEYWORD_HELP = {  # the usage and the documentation
    "concat": (
        "concat { branch, branch }",
        "Joins the channels of its branches, or flattens them first if their positions differ.",
    ),
    "input": ("input name { layers }", "Applies its layers to one named input of the source."),
}


@attrs.frozen
class Symbol:
    text: str
    kind: SymbolKind
    usage: str = ""  # its signature, in spec syntax
    documentation: str = ""  # Markdown
    suffix: str = ""  # the text that completion inserts after it
    definition: Span | None = None
    annotation: Any = None  # of a setting or an argument
    parameters: tuple["Symbol", ...] = ()  # a section's settings, or a call's arguments


def list_sections() -> Iterator[Symbol]:
    for name, record_type in SECTIONS.items():
        names = get_setting_types(name)
        settings = tuple(field for field in _list_fields(record_type) if field.text in names)
        yield Symbol(name, "section", f"{name} {{ {', '.join(names)} }}", parameters=settings)


def list_layers(spec: ResolvedSpec) -> Iterator[Symbol]:
    for name in LAYERS:
        if layer_type := find_layer_type(name, spec.blocks):
            yield _create_record_symbol(name, layer_type)
    for name, block in spec.blocks.items():
        parameters = tuple(map(_create_parameter_symbol, block.parameters))
        yield _create_call_symbol(name, parameters, definition=block.name.span)


def list_layer_keywords() -> Iterator[Symbol]:
    for name in LAYER_KEYWORDS:
        usage, documentation = _KEYWORD_HELP.get(name, ("", ""))
        yield Symbol(name, "keyword", usage, documentation)


def list_inputs(names: Iterable[str]) -> Iterator[Symbol]:
    return (Symbol(name, "value", f"input {name}", INPUT_DESCRIPTIONS[name]) for name in names)


def list_models(spec: ResolvedSpec) -> Iterator[Symbol]:
    for name, model in spec.models.items():
        text = format_name(name)
        yield Symbol(text, "value", f"model {text}", definition=model.name.span)


def list_targets(spec: ResolvedSpec) -> Iterator[Symbol]:
    for name, target in spec.targets.items():
        text, clock = format_name(name), format_quantity(target.clock, Dimension.FREQUENCY)
        sizes = [pair for pair in ((target.flash, "flash"), (target.ram, "RAM")) if pair[0]]
        memory = (f"{format_quantity(size, Dimension.SIZE)} of {region}" for size, region in sizes)
        summary = f"A {target.cpu} at {clock}, with {' and '.join(memory)}."
        yield Symbol(text, "value", f"target {text}", summary, definition=spec.target_spans[name])


def list_values(annotation: Any) -> Iterator[Symbol]:
    record_types = annotations.get_record_types(annotation)
    yield from map(_create_record_symbol, record_types, record_types.values())
    yield from (Symbol(name, "value") for name in annotations.get_literal_values(annotation))


def list_units(annotation: Any) -> Iterator[Symbol]:
    dimensions = filter(None, map(get_dimension, annotations.get_union_members(annotation)))
    for dimension in dict.fromkeys(dimensions):
        for unit in filter(None, SCALES[dimension]):
            yield Symbol(unit, "unit", documentation=dimension.value)


def _list_fields(record_type: type) -> Iterator[Symbol]:
    for field in attrs.fields(record_type):
        limit_type = annotations.get_limit_type(field.type)
        annotation = limit_type | None if limit_type else field.type
        is_constant = field.default is not attrs.NOTHING and not hasattr(field.default, "factory")
        usage = format_setting(field, field.default, Path()) if is_constant else field.name
        prefix, suffix = ("A limit:", " <= ") if limit_type else ("Takes", " = ")
        documentation = f"{prefix} {annotations.describe_type(annotation)}."
        yield Symbol(field.name, "setting", usage, documentation, suffix, annotation=annotation)


def _create_record_symbol(name: str, record_type: type) -> Symbol:
    documentation = cleandoc(record_type.__doc__ or "")
    return _create_call_symbol(name, tuple(_list_fields(record_type)), documentation=documentation)


def _create_call_symbol(name: str, parameters: tuple[Symbol, ...], **details: Any) -> Symbol:
    arguments = ", ".join(parameter.usage for parameter in parameters)
    usage = f"{name}({arguments})" if parameters else name
    return Symbol(name, "call", usage, parameters=parameters, **details)


def _create_parameter_symbol(parameter: Parameter) -> Symbol:
    name, default = parameter.name, parameter.default
    usage = f"{name.text} = {default.span.marked_text}" if default else name.text
    return Symbol(name.text, "setting", usage, suffix=" = ", definition=name.span)
