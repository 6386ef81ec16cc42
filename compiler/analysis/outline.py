"""Serializable records of a network's layers and budget, so that reports need only a manifest."""

from attrs import frozen

from tcc.compiler.analysis.budget import (
    TargetEstimate,
    iterate_graph_resources,
    iterate_target_resources,
)
from tcc.compiler.analysis.cost import compute_graph_cost
from tcc.compiler.ir import ops
from tcc.compiler.ir.graph import INPUT, Graph


@frozen(kw_only=True)
class LayerRecord:
    name: str
    op: str  # such as "conv 5, stride 2"
    inputs: tuple[str, ...]
    shape: tuple[int, ...]  # rows, columns and channels
    params: int = 0
    macs: int = 0
    tier: str = "device"
    exit: str | None = None  # the exit whose logits it outputs


@frozen
class BudgetUsage:
    """A resource's `limit` and used `amount`, which includes front end, board code and margin."""

    name: str
    amount: float
    limit: float
    set_by: str


def describe_layers(graph: Graph) -> tuple[LayerRecord, ...]:
    exits = {point.tensor: point.name for point in graph.exits}
    layers = (
        LayerRecord(
            name=layer.node.name,
            op=_describe_op(layer.node.op),
            inputs=layer.node.inputs,
            shape=layer.shape[:],
            params=layer.params,
            macs=layer.macs,
            tier=layer.node.tier,
            exit=exits.get(layer.node.name),
        )
        for layer in compute_graph_cost(graph).layers
    )
    return LayerRecord(name=INPUT, op=INPUT, inputs=(), shape=graph.input[:]), *layers


def compute_budget_usage(estimate: TargetEstimate) -> tuple[BudgetUsage, ...]:
    budget, usage = estimate.budget, (estimate.footprint, estimate.reserved)
    resources = [*iterate_target_resources(budget, estimate.target, *usage)]
    resources += iterate_graph_resources(estimate.graph, budget)
    return tuple(
        BudgetUsage(item.name, float(item.amount), float(item.limit.value), item.limited_by)
        for item in resources
    )


def _describe_op(op: ops.Op) -> str:
    match op:
        case ops.Conv(window=window) | ops.Depthwise(window=window) | ops.Pool(window=window):
            size, stride = (
                f"{rows}x{columns}" if window.size[0] > 1 else str(columns)
                for rows, columns in (window.size, window.stride)
            )
            kind = f"pool {op.kind}" if isinstance(op, ops.Pool) else type(op).__name__.lower()
            return f"{kind} {size}" + (f", stride {stride}" if max(window.stride) > 1 else "")
        case ops.GlobalPool(kind=kind):
            return f"pool {kind}, global"
        case ops.LookupActivation(kind=activation):
            return activation
        case ops.Clamp():
            return "relu" if op.low == 0 else "clamp"
        case _:
            return type(op).__name__.lower()
