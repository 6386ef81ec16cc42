"""Evaluates arithmetic, variables and choices to literal values."""

import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from itertools import chain
from typing import get_args

from tcc.dsl import syntax
from tcc.dsl.diagnostic import AlreadyReportedError, Span, SpecError, suggest_name
from tcc.dsl.layers import Padding
from tcc.dsl.syntax import ErrorNode, Identifier, ListLiteral, Number, Value
from tcc.dsl.units import SCALES, UNITS, Dimension

MAX_RANGE_OPTIONS = 1_000_000
MAX_RESULT = 10**30

# Takes a choice's path in the spec, its option count and its span. Returns an option's index.
OptionSelector = Callable[[str, int, Span], int]
Variables = Mapping[str, Value]

LITERAL_NAMES = get_args(Padding)  # identifiers in layer arguments that are not variables
_OPERATORS: dict[str, Callable[[Fraction, Fraction], Fraction | int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
}


def evaluate_expression(
    value: Value, variables: Variables, select_option: OptionSelector, path: str
) -> Value:
    """Evaluate `value` to a literal. Raise `AlreadyReportedError` if it uses an `ErrorNode`."""

    def evaluate_child(child: Value, segment: object) -> Value:
        return evaluate_expression(child, variables, select_option, f"{path}/{segment}")

    match value:
        case ErrorNode():
            raise AlreadyReportedError
        case Identifier(text=name) if isinstance(variables.get(name), ErrorNode):
            raise AlreadyReportedError
        case Identifier(text=name) if name in variables:
            return variables[name]
        case Identifier(text=name) if name not in LITERAL_NAMES:
            hint = suggest_name(name, [*variables, *LITERAL_NAMES])
            raise SpecError(f"unknown name `{name}`", value.span, hint)
        case ListLiteral():
            items = tuple(evaluate_child(item, index) for index, item in enumerate(value.values))
            if any(isinstance(item, ListLiteral) for item in items):
                raise SpecError("a list cannot contain a list", value.span, "write `[3, 5]`")
            return ListLiteral(items, value.span)
        case syntax.Choice(options=options):
            index = select_option(path, len(options), value.span)
            return evaluate_child(options[index], index)
        case syntax.Range():
            step = evaluate_child(value.step or Number(Fraction(1), "", value.span), "step")
            low, high = evaluate_child(value.low, "low"), evaluate_child(value.high, "high")
            return _select_from_range(value, (low, high, step), select_option, path)
        case syntax.Arithmetic():
            operands = [evaluate_child(item, index) for index, item in enumerate(value.operands)]
            return _apply_operators(value, operands)
    return value


def list_boundary_values(value: Value, variables: Variables) -> list[Value]:
    """Return the values to validate for `value`: all options, and a range's first two and last."""
    if isinstance(value, syntax.Choice):
        option_values = (list_boundary_values(option, variables) for option in value.options)
        return list(chain.from_iterable(option_values))
    selectors: list[OptionSelector] = [
        lambda _path, _count, _span: 0,
        lambda _path, count, _span: min(1, count - 1),  # detects a fractional step
        lambda _path, count, _span: count - 1,
    ]
    values = (evaluate_expression(value, variables, selector, "") for selector in selectors)
    return list(dict.fromkeys(values))


def normalize_unit(value: Value) -> tuple[Fraction, Dimension]:
    if not isinstance(value, Number):
        message = f"expected a number, got `{value.span.marked_text[:40]}`"
        raise SpecError(message, value.span, "ranges and arithmetic accept only numbers")
    if value.unit not in UNITS:
        hint = suggest_name(value.unit, filter(None, UNITS), "is a comma missing before it?")
        raise SpecError(f"unknown unit `{value.unit}`", value.span, hint)
    dimension, unit_size = UNITS[value.unit]
    return value.value * unit_size if value.unit else value.value, dimension


def _select_from_range(
    node: syntax.Range, operands: tuple[Value, ...], select_option: OptionSelector, path: str
) -> Number:
    (low, high, step), dimensions = zip(*map(normalize_unit, operands), strict=True)
    dimension, *other_dimensions = set(dimensions) - {Dimension.COUNT} or {Dimension.COUNT}
    subject = f"the range `{node.span.marked_text[:40]}`"
    if other_dimensions:
        names = " and ".join(sorted(item.value for item in (dimension, *other_dimensions)))
        raise SpecError(f"{subject} mixes dimensions: {names}", node.span, "use one unit")
    if low > high:
        raise SpecError(f"{subject} is empty", node.span, "put the lower bound first")
    if step <= 0:
        message = f"a range's step must be above 0, got {float(step):g}"
        raise SpecError(message, operands[2].span, "ranges are ascending")
    if node.step is None and (low.denominator > 1 or high.denominator > 1):
        raise SpecError(f"{subject} is fractional and needs a step", node.span, "add one: `by 0.1`")
    count = (high - low) // step + 1
    if count > MAX_RANGE_OPTIONS:
        message = f"{subject} has {count:,} values, and the limit is {MAX_RANGE_OPTIONS:,}"
        raise SpecError(message, node.span, "narrow it, or add a step with `by`")
    unit, scale = next(iter(SCALES[dimension].items()))
    return Number((low + step * select_option(path, count, node.span)) / scale, unit, node.span)


def _apply_operators(node: syntax.Arithmetic, operands: list[Value]) -> Number:
    result, *right_operands = map(_convert_operand, operands)
    for symbol, operand in zip(node.operators, right_operands, strict=True):
        if operand == 0 and symbol.startswith("/"):
            raise SpecError("division by zero", node.span, "use a nonzero divisor")
        result = Fraction(_OPERATORS[symbol](result, operand))
        if max(abs(result.numerator), result.denominator) > MAX_RESULT:
            message = f"the result {float(result):g} is out of range"
            raise SpecError(message, node.span, "keep its numerator and denominator within 1e30")
    return Number(result, "", node.span)


def _convert_operand(value: Value) -> Fraction:
    amount, dimension = normalize_unit(value)
    if dimension not in (Dimension.COUNT, Dimension.RATIO):
        raise SpecError(f"expected a number, got {dimension.value}", value.span, "remove the unit")
    return amount
