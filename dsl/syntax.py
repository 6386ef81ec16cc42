"""The nodes of the syntax tree, each with its source span.

`stored_name` is a class's name in the hashes that identify a search.
"""

from __future__ import annotations

from fractions import Fraction

from attrs import frozen

from tcc.dsl.diagnostic import Span


@frozen
class ErrorNode:
    """A placeholder for text whose error is already reported. Later stages skip it."""

    span: Span


@frozen
class Number:
    value: Fraction
    unit: str
    span: Span


@frozen
class Identifier:
    stored_name = "Word"
    text: str
    span: Span


@frozen
class String:
    """A quoted string. It has no escape sequences, so a Windows path is read literally."""

    stored_name = "Text"
    text: str
    span: Span


@frozen
class ListLiteral:
    stored_name = "Items"
    values: tuple[Value, ...]
    span: Span


@frozen
class Setting:
    key: Identifier | String | Number | ErrorNode  # an out-of-range number is an ErrorNode
    relation: Identifier
    value: Value


@frozen
class MappingLiteral:
    stored_name = "Table"
    settings: tuple[Setting | ErrorNode, ...]
    span: Span


@frozen
class Argument:
    name: Identifier | None
    value: Value


@frozen
class Call:
    """A call of a layer, a block or a settings class. Its span includes the arguments."""

    name: Identifier
    arguments: tuple[Argument, ...]
    span: Span


@frozen
class Range:
    low: Value
    high: Value
    step: Value | None
    span: Span


@frozen
class Choice:
    options: tuple[Value, ...]
    span: Span


@frozen
class Arithmetic:
    """A left-associative chain of operators of equal precedence."""

    operands: tuple[Value, ...]
    operators: tuple[str, ...]
    span: Span


LiteralValue = Number | Identifier | String | ListLiteral | MappingLiteral
Value = LiteralValue | Call | Range | Choice | Arithmetic | ErrorNode


@frozen
class Repeat:
    count: Value
    body: Body
    span: Span


@frozen
class Residual:
    body: Body
    shortcut: Body
    span: Span


@frozen
class Concat:
    branches: Body
    span: Span


@frozen
class Input:
    name: Identifier | String
    body: Body
    span: Span


@frozen
class Exit:
    name: Identifier | String
    body: Body
    span: Span


@frozen
class On:
    tier: Identifier
    body: Body
    span: Span


@frozen
class Group:
    body: Body
    span: Span


@frozen
class LayerChoice:
    stored_name = "OneOf"
    options: Body
    span: Span


Layer = Call | Repeat | Residual | Concat | Input | Exit | On | Group | LayerChoice | ErrorNode
Body = tuple[Layer, ...]


@frozen
class Use:
    name: Identifier | String


@frozen
class Section:
    kind: Identifier
    name: Identifier | String | None
    table: MappingLiteral


@frozen
class Model:
    name: Identifier | String
    body: Body


@frozen
class Parameter:
    name: Identifier
    default: Value | None


@frozen
class Block:
    name: Identifier
    parameters: tuple[Parameter, ...]
    body: Body


Item = Use | Section | Model | Block | ErrorNode
