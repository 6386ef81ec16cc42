"""Checks names and arguments in every layer, including unselected options and unused blocks."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import chain, zip_longest
from typing import assert_never, get_args

from tcc.dsl import syntax
from tcc.dsl.convert import bind_arguments, bind_fields, convert_arguments, convert_value
from tcc.dsl.diagnostic import ErrorCollector, SpecError, require_known_name, suggest_name
from tcc.dsl.expressions import LITERAL_NAMES, Variables, list_boundary_values
from tcc.dsl.layers import LAYERS, Tier, find_layer_type
from tcc.dsl.syntax import Block, Body, Call, ErrorNode, Model, Value
from tcc.dsl.syntax_errors import KEYWORD_HINTS

MAX_REPEAT_COUNT = 1000
BUILTIN_VARIABLES = {
    "classes": "The number of classes in the data.",
    "channels": "The number of channels in this layer's input.",
}

Blocks = Mapping[str, Block]

_MAX_REPORTED_CYCLES = 10
_HINTS = {
    "softmax": "remove it: a model ends in logits, and tcc applies the softmax",
    **KEYWORD_HINTS,
}


def check_definition(definition: Model | Block, blocks: Blocks, errors: ErrorCollector) -> None:
    """Add the errors of a model or a block to `errors`, treating every variable as unknown."""
    name = definition.name
    variables = dict.fromkeys(BUILTIN_VARIABLES, ErrorNode(name.span))
    if isinstance(definition, Block):
        if find_layer_type(name.text, blocks):
            errors.add(f"`{name.text}` is a built-in layer", name.span, "rename the block")
        for parameter in definition.parameters:
            name = parameter.name
            if parameter.default:
                _list_boundaries(parameter.default, variables, errors)
            if name.text in (*variables, *LITERAL_NAMES):
                errors.add(f"`{name.text}` is already defined", name.span, "rename the parameter")
            variables[name.text] = ErrorNode(name.span)
    for layer in _walk_layers(definition.body):
        with errors.catch_error():
            match layer:
                case Call():
                    _check_call(layer, variables, blocks, errors)
                case syntax.Repeat():
                    for count in _list_boundaries(layer.count, variables, errors):
                        convert_repeat_count(count)
                case syntax.Concat(branches=(ErrorNode(),)):
                    pass  # the syntax error may have hidden other branches
                case syntax.Concat(branches=() | (_,)):
                    message = f"`concat` needs 2 or more branches, got {len(layer.branches)}"
                    errors.add(message, layer.span, "each statement in its braces is a branch")
                case syntax.On(tier=tier):
                    require_known_name(tier.text, get_args(Tier), "unknown tier", tier.span)


def find_recursive_blocks(blocks: Blocks, errors: ErrorCollector) -> set[str]:
    """Add each cycle of blocks to `errors`, and return the names of the blocks not to expand."""
    calls = {
        name: {call.name.text: call for call in _walk_layers(block.body) if isinstance(call, Call)}
        for name, block in blocks.items()
    }
    for _ in range(_MAX_REPORTED_CYCLES):
        try:
            TopologicalSorter(calls).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            message = f"block `{cycle[0]}` is recursive: {' -> '.join(cycle)}"
            hint = "a block cannot call itself: use `repeat` instead"
            errors.add(message, calls[cycle[-2]][cycle[-1]].name.span, hint)
            del calls[cycle[0]]
        else:
            return blocks.keys() - calls.keys()
    return set(blocks)


def bind_layer_arguments(call: Call, blocks: Blocks, errors: ErrorCollector) -> dict[str, Value]:
    """Map the parameter names of a built-in layer or a block to the arguments of `call`."""
    name = call.name.text
    if layer_type := find_layer_type(name, blocks):
        return bind_fields(call, layer_type, errors)
    if name not in blocks:
        hint = _HINTS.get(name) or suggest_name(name, chain(LAYERS, blocks))
        raise SpecError(f"unknown layer `{name}`", call.name.span, hint)
    parameters = blocks[name].parameters
    required_names = [parameter.name.text for parameter in parameters if not parameter.default]
    return bind_arguments(call, [item.name.text for item in parameters], required_names, errors)


def convert_repeat_count(value: Value) -> int:
    count: int = convert_value(value, int)
    if not 0 <= count <= MAX_REPEAT_COUNT:
        message = f"the `repeat` count must be from 0 to {MAX_REPEAT_COUNT:,}, got {count:,}"
        raise SpecError(message, value.span, "use a count within that range")
    return count


def _walk_layers(body: Body) -> Iterator[syntax.Layer]:
    for layer in body:
        yield layer
        match layer:
            case syntax.Repeat() | syntax.Exit() | syntax.On() | syntax.Group() | syntax.Input():
                yield from _walk_layers(layer.body)
            case syntax.Residual():
                yield from _walk_layers(layer.body + layer.shortcut)
            case syntax.Concat():
                yield from _walk_layers(layer.branches)
            case syntax.LayerChoice():
                yield from _walk_layers(layer.options)
            case Call() | ErrorNode():
                pass
            case _:
                assert_never(layer)


def _check_call(call: Call, variables: Variables, blocks: Blocks, errors: ErrorCollector) -> None:
    arguments = bind_layer_arguments(call, blocks, errors)
    columns = [_list_boundaries(value, variables, errors) for value in arguments.values()]
    if layer_type := find_layer_type(call.name.text, blocks):
        for row in zip_longest(*columns):
            values = [value or column[0] for value, column in zip(row, columns, strict=True)]
            convert_arguments(layer_type, dict(zip(arguments, values, strict=True)), call.span)


def _list_boundaries(value: Value, variables: Variables, errors: ErrorCollector) -> list[Value]:
    """Return the boundary values of `value`, or an `ErrorNode` if it cannot be evaluated."""
    with errors.catch_error():
        return list_boundary_values(value, variables)
    return [ErrorNode(value.span)]
