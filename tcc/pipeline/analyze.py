"""Estimates the costs of a spec's model or a .tflite file on each target."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from attrs import asdict, evolve, field, frozen

from tcc.backends.estimate import estimate_on_spec_target, estimate_on_target
from tcc.backends.firmware.flow_estimate import add_default_slots
from tcc.compiler.analysis.budget import TargetEstimate, find_graph_overruns
from tcc.compiler.analysis.cost import (
    LayerCost,
    Usage,
    compute_energy_joules,
    compute_graph_cost,
    compute_latency_seconds,
)
from tcc.compiler.analysis.signature import ModelSignature, find_valid_candidate
from tcc.compiler.elaborate.space import sample_candidates
from tcc.compiler.ir.graph import Graph
from tcc.compiler.ir.ops import Shape
from tcc.dsl.diagnostic import ErrorCollector, SpecError
from tcc.dsl.settings import Target
from tcc.dsl.spec import ResolvedSpec
from tcc.runtime.errors import TccError

SAMPLE_COUNT = 100
TOTALS = ("params", "macs", "flops", "peak_tensor")


@frozen(kw_only=True)
class LayerSummary:
    name: str
    inputs: tuple[str, ...] = field(repr=False)
    tier: str = field(repr=False)
    source: str | None = field(repr=False)  # its location in the spec
    shape: Shape
    tensor: int = field(repr=False)
    params: int
    macs: int
    flops: int = field(repr=False)


@frozen(kw_only=True)
class MemorySummary:
    flash_bytes: int
    ram_bytes: int


@frozen(kw_only=True)
class CostSummary(MemorySummary):
    cycles: int
    latency_s: float
    energy_j: float | None  # None if the target declares no power


@frozen(kw_only=True)
class TargetSummary(CostSummary):
    """Holds the worst-case costs on one target. Only time and energy include preprocessing."""

    fits: bool
    problems: tuple[str, ...] = field(repr=False)
    basis: str = "estimated"
    method: str = field(repr=False)
    margin: float = field(repr=False)
    front_end: MemorySummary = field(repr=False)
    board: MemorySummary = field(repr=False)
    layers: dict[str, CostSummary] = field(repr=False)
    target: Target = field(repr=False)


@frozen
class Distribution:
    least: int
    median: int
    most: int


@frozen(kw_only=True)
class SpaceSummary:
    drawn: int  # the number of sampled networks
    valid: int  # the number of those whose layers fit their input
    within_budget: int  # by the target-independent limits
    params: Distribution
    macs: Distribution = field(repr=False)
    flops: Distribution
    peak_tensor: Distribution


@frozen(kw_only=True)
class Analysis:
    """Holds a model's costs or, for a search space, those of the sample with median FLOPs."""

    model: str
    input: Shape = field(repr=False)
    exits: dict[str, str] = field(repr=False)  # the layer of each exit
    params: int
    macs: int = field(repr=False)
    flops: int
    peak_tensor: int
    layers: tuple[LayerSummary, ...] = field(repr=False)
    targets: dict[str, TargetSummary] = field(repr=False)
    unsupported: dict[str, str] = field(repr=False)  # why it cannot be built for other targets
    space: SpaceSummary | None = field(default=None, repr=False)
    other_models: tuple[str, ...] = field(default=(), repr=False)


def analyze_spec(spec: ResolvedSpec, signature: ModelSignature, target: str | None) -> Analysis:
    model, errors = spec.get_model(), ErrorCollector()
    first_candidate = find_valid_candidate(spec, model, signature, errors)
    errors.raise_if_errors()
    if first_candidate.graph is None:
        options = "--classes N" if signature.input_length else "--classes N and --length N"
        raise TccError(f"{signature.unknown_reason}: pass --data PATH, or {options}")
    graph, space = first_candidate.graph, None
    if first_candidate.decisions:
        sizes = signature.inputs, signature.class_count
        candidates = list(sample_candidates(spec, model, *sizes, SAMPLE_COUNT, spec.train.seed))
        if not any(candidate.graph for candidate in candidates):
            candidates.append(first_candidate)
        graphs = [candidate.graph for candidate in candidates if candidate.graph]
        graphs.sort(key=lambda sampled: compute_graph_cost(sampled).flops)
        graph, space = graphs[len(graphs) // 2], _summarize_space(spec, graphs, len(candidates))

    def estimate(cpu_target: Target) -> TargetEstimate:
        result = estimate_on_spec_target(spec, graph, signature.features, cpu_target)
        return add_default_slots(result, spec.data, signature.features)

    analysis = _analyze_graph(model.name.text, graph, spec, target, estimate)
    other_models = tuple(name for name in spec.models if name != model.name.text)
    return evolve(analysis, space=space, other_models=other_models)


def analyze_tflite(path: Path, spec: ResolvedSpec, target: str | None) -> Analysis:
    """Analyze a .tflite file. Only the targets, budget and build settings of `spec` apply."""
    from tcc.backends.importers.tflite.flatbuffer import read_model_file
    from tcc.backends.importers.tflite.read import read_tflite  # only this needs the file's schema

    model = read_tflite(read_model_file(path))
    estimate = partial(estimate_on_target, evolve(spec, data=None), model)
    return _analyze_graph(path.stem, model.graph, spec, target, estimate)


def _analyze_graph(
    name: str,
    graph: Graph,
    spec: ResolvedSpec,
    target_name: str | None,
    estimate: Callable[[Target], TargetEstimate],
) -> Analysis:
    """Analyze `graph` on `target_name`, or on all targets if None, starting with the spec's."""
    main_target = spec.get_target(target_name)
    other_targets = () if target_name else (x for x in spec.targets.values() if x != main_target)
    cost, targets, unsupported = compute_graph_cost(graph), {}, {}
    for target in (main_target, *other_targets):
        try:
            targets[target.name] = _summarize_target(estimate(target))
        except TccError as error:
            unsupported[target.name] = str(error)
        except SpecError as error:
            unsupported[target.name] = error.diagnostics[0].message
    return Analysis(
        model=name,
        input=graph.input,
        exits={point.name: point.tensor for point in graph.exits},
        **{total: getattr(cost, total) for total in TOTALS},
        layers=tuple(map(_summarize_layer, cost.layers)),
        targets=targets,
        unsupported=unsupported,
    )


def serialize_analysis(analysis: Analysis) -> dict[str, Any]:
    """Return the `--json` object, in which `unsupported` is merged into `targets`."""
    fields = asdict(analysis, filter=lambda setting, _: setting.name != "target")
    for name, reason in fields.pop("unsupported").items():
        fields["targets"][name] = {"fits": False, "problems": [reason]}
    return fields


def _summarize_layer(layer: LayerCost) -> LayerSummary:
    node = layer.node
    return LayerSummary(
        name=node.name,
        inputs=node.inputs,
        tier=node.tier,
        source=str(node.span) if node.span else None,
        shape=layer.shape,
        tensor=layer.shape.size,
        params=layer.params,
        macs=layer.macs,
        flops=layer.flops,
    )


def _summarize_target(estimate: TargetEstimate) -> TargetSummary:
    target, footprint, reserved = estimate.target, estimate.footprint, estimate.reserved
    problems = tuple(overrun.message for overrun in estimate.find_overruns())
    return TargetSummary(
        **asdict(_summarize_usage(footprint.total, target)),
        fits=not problems,
        problems=problems,
        method=estimate.method,
        margin=target.margin,
        front_end=_summarize_memory(reserved.front_end),
        board=_summarize_memory(reserved.board),
        layers={name: _summarize_usage(usage, target) for name, usage in footprint.layers.items()},
        target=target,
    )


def _summarize_memory(usage: Usage) -> MemorySummary:
    return MemorySummary(flash_bytes=usage.flash_bytes, ram_bytes=usage.ram_bytes)


def _summarize_usage(usage: Usage, target: Target) -> CostSummary:
    return CostSummary(
        **asdict(usage),
        latency_s=compute_latency_seconds(usage.cycles, target),
        energy_j=compute_energy_joules(usage.cycles, target),
    )


def _summarize_space(spec: ResolvedSpec, graphs: list[Graph], sample_count: int) -> SpaceSummary:
    costs, distributions = list(map(compute_graph_cost, graphs)), {}
    for name in TOTALS:
        values = sorted(getattr(cost, name) for cost in costs)
        distributions[name] = Distribution(values[0], values[len(values) // 2], values[-1])
    fit_count = sum(not find_graph_overruns(graph, spec.budget) for graph in graphs)
    return SpaceSummary(
        drawn=sample_count, valid=len(graphs), within_budget=fit_count, **distributions
    )
