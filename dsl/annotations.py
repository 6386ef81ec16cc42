"""Introspects the annotations of settings classes to find the values that a spec may write."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import attrs

from tcc.dsl.diagnostic import format_name_list
from tcc.dsl.units import Limit, get_dimension


def get_field_types(record_type: type) -> dict[str, Any]:
    """Return the annotation of each field, in the order of positional arguments."""
    return {field.name: field.type for field in attrs.fields(record_type)}


def get_required_fields(record_type: type) -> list[str]:
    return [field.name for field in attrs.fields(record_type) if field.default is attrs.NOTHING]


def get_union_members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def find_type_arguments(annotation: Any, origin: Any) -> tuple[Any, ...]:
    """Return the type arguments of each member of `annotation` whose origin is `origin`."""
    members = (member for member in get_union_members(annotation) if get_origin(member) is origin)
    return tuple(argument for member in members for argument in get_args(member))


def get_limit_type(annotation: Any) -> Any:
    """Return `T` for a `Limit[T]` setting, or None for any other."""
    return next(iter(find_type_arguments(annotation, Limit)), None)


@cache
def get_literal_values(annotation: Any) -> dict[str, object]:
    """Map each identifier that is a literal of `annotation` to its value."""
    members = get_union_members(annotation)
    literals: dict[str, object] = {name: name for name in find_type_arguments(annotation, Literal)}
    literals |= {"true": True, "false": False} if bool in members else {}
    return literals | ({"none": None} if NoneType in members else {})


def get_record_types(annotation: Any) -> dict[str, type]:
    return {cls.__name__.lower(): cls for cls in get_union_members(annotation) if attrs.has(cls)}


def find_record_type(name: str, annotation: Any) -> type | None:
    """Return the attrs class called `name` in `annotation`, or None. Underscores are ignored."""
    return get_record_types(annotation).get(name.replace("_", ""))


def describe_type(annotation: Any) -> str:
    """Describe the values that `annotation` accepts, such as "a size or `none`"."""
    names = [*get_literal_values(annotation), *get_record_types(annotation)]
    forms = dict.fromkeys(filter(None, map(_describe_form, get_union_members(annotation))))
    return " or ".join([*forms, format_name_list(names)] if names else forms)


def _describe_form(annotation: Any) -> str | None:
    if dimension := get_dimension(annotation):
        return dimension.value
    forms = {str: "a name", Path: "a path in quotes", tuple: "a `[list]`", Mapping: "`{ a = b }`"}
    return forms.get(get_origin(annotation) or annotation)
