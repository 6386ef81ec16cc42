"""Checks a model's estimated or measured footprint against its budget and its target."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter

from attrs import Factory, frozen

from tcc.compiler.analysis.cost import (
    Footprint,
    Usage,
    compute_energy_joules,
    compute_graph_cost,
    compute_latency_seconds,
)
from tcc.compiler.ir.graph import Graph
from tcc.compiler.ir.ops import Embed
from tcc.dsl.diagnostic import Diagnostic, ErrorCollector
from tcc.dsl.settings import Budget, Target
from tcc.dsl.units import Dimension, Limit, format_quantity

_MEMORY_TRADEOFF_NOTE = ", with speed given up to save memory"
_DEFAULT_HINT = "use fewer filters, a larger stride or a shorter input"
_HINTS = {
    "params": "use fewer filters or units",
    "flash": "use fewer filters or units",
    "ram": "use fewer filters, a shorter input or fewer session `slots`",
}


@frozen
class ReservedMemory:
    """The flash and RAM that the firmware uses in addition to the model's."""

    front_end: Usage = Factory(Usage)  # counts against the budget and the target's capacity
    board: Usage = Factory(Usage)  # counts only against the target's capacity


@frozen
class ResourceUsage:
    """The amount of one resource that a model uses, in total and per layer, and its limit."""

    name: str
    dimension: Dimension
    amount: float
    limit: Limit[float]
    layer_amounts: Mapping[str, float]
    note: str = ""
    limited_by: str = "the budget"

    @property
    def fits(self) -> bool:
        return self.limit.is_satisfied_by(self.amount)


@frozen
class TargetEstimate:
    """Holds a model's estimated footprint on a target, and checks it against the budget."""

    graph: Graph
    target: Target
    budget: Budget
    footprint: Footprint  # the flash and RAM of the model alone; cycles include preprocessing
    reserved: ReservedMemory
    method: str  # describes how the cycles were estimated
    is_compiled: bool = True  # to int8 C; otherwise the tier is only an ONNX graph

    def find_overruns(self, *, measured: bool = False) -> list[Diagnostic]:
        graph, budget, target = self.graph, self.budget, self.target
        context = f" on {target.name} {'as built' if measured else 'by estimate'}"
        diagnostics = find_graph_overruns(graph, budget)
        is_over_memory = False
        for resource in iterate_target_resources(budget, target, self.footprint, self.reserved):
            if not resource.fits:
                is_memory = resource.dimension is Dimension.SIZE
                tradeoff_note = _MEMORY_TRADEOFF_NOTE if is_over_memory and not is_memory else ""
                diagnostics.append(_describe_overrun(resource, graph, context + tradeoff_note))
                is_over_memory |= is_memory
        if budget.energy and not target.power:
            message = f"`budget.energy` requires the power draw of target `{target.name}`"
            diagnostics.append(Diagnostic(message, budget.energy.span, "set the target's `power`"))
        return diagnostics

    def check_budget(self, *, measured: bool = False) -> None:
        """Raise a `SpecError` that reports each exceeded limit and the most expensive layer."""
        ErrorCollector(self.find_overruns(measured=measured)).raise_if_errors()


def find_graph_overruns(graph: Graph, budget: Budget) -> list[Diagnostic]:
    resources = iterate_graph_resources(graph, budget)
    return [_describe_overrun(resource, graph, "") for resource in resources if not resource.fits]


def compute_available_bytes(
    budget: Budget, target: Target, reserved: ReservedMemory
) -> tuple[int, int]:
    """Return the bytes of flash and of RAM that are available to the model."""
    available_bytes = []
    for limit, capacity, get_bytes in _get_memory_limits(budget, target).values():
        size = capacity - get_bytes(reserved.board)
        if limit:
            size = min(size, limit.value - (not limit.inclusive))
        available_bytes.append(max(0, size - get_bytes(reserved.front_end)))
    return available_bytes[0], available_bytes[1]


def iterate_graph_resources(graph: Graph, budget: Budget) -> Iterator[ResourceUsage]:
    """Yield the usage of each budgeted resource that is independent of the target."""
    cost = compute_graph_cost(graph)
    for name in ("params", "macs", "flops"):
        if limit := getattr(budget, name):
            layer_amounts = {layer.node.name: getattr(layer, name) for layer in cost.layers}
            yield ResourceUsage(name, Dimension.COUNT, getattr(cost, name), limit, layer_amounts)
    if budget.tensor:
        sizes = {name: shape.size for name, shape in graph.shapes.items()}
        yield ResourceUsage("tensor", Dimension.COUNT, cost.peak_tensor, budget.tensor, sizes)


def iterate_target_resources(
    budget: Budget, target: Target, footprint: Footprint, reserved: ReservedMemory
) -> Iterator[ResourceUsage]:
    layers = footprint.layers.items()
    for name, (limit, capacity, get_bytes) in _get_memory_limits(budget, target).items():
        model_bytes, front_end = get_bytes(footprint.total), get_bytes(reserved.front_end)
        sizes = {layer: get_bytes(usage) for layer, usage in layers}
        if limit:
            note = f", with {front_end:,} B for the front end" if front_end else ""
            yield ResourceUsage(name, Dimension.SIZE, model_bytes + front_end, limit, sizes, note)
        if capacity:
            overhead = front_end + get_bytes(reserved.board)
            note = f", with {overhead:,} B for the rest of the firmware" if overhead else ""
            amount, source = model_bytes + overhead, f"the target's {name}"
            yield ResourceUsage(name, Dimension.SIZE, amount, Limit(capacity), sizes, note, source)

    for name, maximum, dimension, convert in (
        ("latency", budget.latency, Dimension.TIME, compute_latency_seconds),
        ("energy", budget.energy, Dimension.ENERGY, compute_energy_joules),
    ):
        base_cost, margin = convert(footprint.total.cycles, target), target.margin
        if maximum and base_cost is not None:
            costs = {key: (convert(usage.cycles, target) or 0) * margin for key, usage in layers}
            note = f" ({format_quantity(base_cost, dimension)} with a margin of {margin:g}x)"
            padded_cost = round(base_cost * margin, 15)  # otherwise 10 ms x 1.3 would exceed 13 ms
            yield ResourceUsage(name, dimension, padded_cost, maximum, costs, note)


def _get_memory_limits(
    budget: Budget, target: Target
) -> dict[str, tuple[Limit[int] | None, int, Callable[[Usage], int]]]:
    """Return the budget limit, target capacity and `Usage` getter for "flash" and for "ram"."""
    return {
        "flash": (budget.flash, target.flash, attrgetter("flash_bytes")),
        "ram": (budget.ram, target.ram, attrgetter("ram_bytes")),
    }


def _describe_overrun(resource: ResourceUsage, graph: Graph, context: str) -> Diagnostic:
    def format_amount(amount: float) -> str:
        if resource.dimension not in (Dimension.COUNT, Dimension.SIZE):
            return format_quantity(amount, resource.dimension)
        return f"{amount:,}{' B' if resource.dimension is Dimension.SIZE else ''}"

    limit, amounts = resource.limit, resource.layer_amounts
    bound = f"{'at most' if limit.inclusive else 'under'} {format_amount(limit.value)}"
    message = f"over budget: `{resource.name}` is {format_amount(resource.amount)}{context}"
    message += f"{resource.note}, but {resource.limited_by} allows {bound}"
    if layer := max(amounts, key=amounts.__getitem__, default=None):
        message += f"; layer `{layer}` takes the most, {format_amount(amounts[layer])}"
    node = next((node for node in graph.nodes if node.name == layer), None)
    remedy = _HINTS.get(resource.name, _DEFAULT_HINT)
    if node and isinstance(node.op, Embed):
        remedy = "use a smaller `embed` width"
    alternative = f"raise the limit at {limit.span}" if limit.span else "choose a larger target"
    return Diagnostic(message, (node and node.span) or limit.span, f"{remedy}, or {alternative}")
