"""Formats the hover tables of a layer's shapes and costs, per use or across a search space."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from math import prod
from random import Random

from tcc.backends.estimate import estimate_on_spec_target
from tcc.compiler.analysis.cost import compute_latency_seconds
from tcc.compiler.analysis.signature import ModelSignature, list_used_models
from tcc.compiler.elaborate.expand import LayerVisit
from tcc.compiler.elaborate.graph_builder import LayerTensor
from tcc.compiler.elaborate.space import Candidate, draw_candidate
from tcc.compiler.ir.graph import Graph
from tcc.dsl.diagnostic import Span, SpecError
from tcc.dsl.spec import ResolvedSpec
from tcc.dsl.syntax import Model
from tcc.dsl.units import Dimension, format_quantity
from tcc.runtime.errors import TccError

SAMPLE_COUNT = 50
MAX_VISITS = 5_000  # summed over all samples
MAX_ROWS = 8
UNKNOWN = "?"
_HEADINGS = ["Input", "Output", "Params", "MACs"]

Sample = tuple[Candidate, list[LayerVisit]]


def describe_costs(spec: ResolvedSpec, signature: ModelSignature, cursor: Span) -> Iterator[str]:
    """Yield Markdown for the innermost layer at `cursor`, for each model that uses it."""

    def contains_cursor(span: Span) -> bool:
        is_same_line = (span.file, span.line) == (cursor.file, cursor.line)
        return is_same_line and 0 <= cursor.column - span.column < span.length

    for model in list_used_models(spec):
        samples = list(_sample_visits(spec, model, signature))
        spans = filter(contains_cursor, (visit.span for _, visits in samples for visit in visits))
        if not (innermost := min(spans, key=lambda span: span.length, default=None)):
            continue
        for _, visits in samples:
            visits[:] = [visit for visit in visits if visit.span == innermost]
        candidate, visits = samples[0]
        if candidate.decisions:
            table = _format_distribution_table(samples)
        else:
            table = _format_visit_table(spec, candidate.graph, visits)
        yield f"In model `{model.name.text}`{table}"
        if signature.unknown_reason and UNKNOWN in table:
            yield f"`{UNKNOWN}` depends on the data, and {signature.unknown_reason}."


def _sample_visits(spec: ResolvedSpec, model: Model, signature: ModelSignature) -> Iterator[Sample]:
    inputs, class_count = signature.inputs, signature.class_count
    rng, visit_count = Random(0), 0
    for _ in range(SAMPLE_COUNT):
        visits: list[LayerVisit] = []
        candidate = draw_candidate(spec, model, inputs, class_count, rng, visits=visits)
        yield candidate, visits
        visit_count += len(visits)
        if not candidate.decisions or visit_count > MAX_VISITS:
            return


def _format_visit_table(spec: ResolvedSpec, graph: Graph | None, visits: list[LayerVisit]) -> str:
    groups = [[visit] for visit in visits[:MAX_ROWS]]
    rows = [[_format_shape(visit.input), _format_shape(visit.output)] for [visit] in groups]
    if len(visits) > 1:
        groups.append(visits)
        rows.append([f"all {len(visits):,} uses", ""])
    for row, group in zip(rows, groups, strict=True):
        row += [f"{count:,}" for count in _count_params_and_macs(group)] or [UNKNOWN] * 2
    headings, intro, estimate = _HEADINGS, ":", None
    with suppress(SpecError, TccError):  # reported as a diagnostic
        estimate = estimate_on_spec_target(spec, graph) if graph else None
    if estimate:
        layers, target = estimate.footprint.layers, estimate.target
        row_names = [[node.name for visit in group for node, _ in visit.nodes] for group in groups]
        row_usages = [[layers[name] for name in names if name in layers] for names in row_names]
        if all(row_usages):  # a layer that is fused, or on another tier, has no usage
            headings, intro = [*headings, "Flash", "Latency"], f", by estimate on `{target.name}`:"
            for row, usages in zip(rows, row_usages, strict=True):
                flash_bytes = sum(usage.flash_bytes for usage in usages)
                seconds = compute_latency_seconds(sum(usage.cycles for usage in usages), target)
                row.append(format_quantity(flash_bytes, Dimension.SIZE))
                row.append(format_quantity(seconds, Dimension.TIME))
    return intro + _format_markdown_table(headings, rows)


def _format_distribution_table(samples: list[Sample]) -> str:
    """Tabulate the minimum, median and maximum of a layer's shapes and costs over `samples`.

    Invalid networks are excluded, unless no valid network contains the layer.
    """
    valid_groups = [visits for candidate, visits in samples if not candidate.diagnostics]
    groups = valid_groups if any(valid_groups) else [visits for _, visits in samples]
    visits = [visit for group in groups for visit in group]
    counts = list(filter(None, (_count_params_and_macs([visit]) for visit in visits)))
    columns = [
        _sort_shapes(visit.input for visit in visits),
        _sort_shapes(visit.output for visit in visits),
        *([f"{count:,}" for count in sorted(pair[index] for pair in counts)] for index in (0, 1)),
    ]
    columns = [column or [UNKNOWN] for column in columns]
    rows = [
        [name, *(column[round(quantile * (len(column) - 1))] for column in columns)]
        for name, quantile in (("least", 0), ("median", 0.5), ("most", 1))
    ]
    intro = f", each use in {sum(map(bool, groups))} of {len(groups)} networks drawn at random:"
    return intro + _format_markdown_table(["", *_HEADINGS], rows)


def _count_params_and_macs(visits: list[LayerVisit]) -> tuple[int, ...]:
    """Return the parameter and MAC counts of `visits`, or an empty tuple if they are unknown."""
    ops = [(node.op, x) for visit in visits for node, x in visit.nodes]
    ops = [(op, x) for op, x in ops if op.get_weight_shapes(x.shape)]
    if not all(visit.is_complete for visit in visits) or not all(x.is_exact for _, x in ops):
        return ()
    params = sum(prod(shape) for op, x in ops for shape in op.get_weight_shapes(x.shape).values())
    return params, sum(op.count_macs(x.shape) for op, x in ops)


def _sort_shapes(tensors: Iterable[LayerTensor]) -> list[str]:
    return [str(x.shape) for x in sorted(tensors, key=lambda x: x.shape.size) if x.is_exact]


def _format_shape(x: LayerTensor) -> str:
    return str(x.shape) if x.is_exact else UNKNOWN


def _format_markdown_table(headings: list[str], rows: list[list[str]]) -> str:
    """Format a table with padded cells, since some editors show Markdown unrendered."""
    widths = [max(3, *map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = [headings, ["-" * (width - 1) + ":" for width in widths], *rows]
    return "\n\n" + "\n".join(f"| {' | '.join(map(str.rjust, line, widths))} |" for line in lines)
