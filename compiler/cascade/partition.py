"""Partitions a graph by tier, and the device's partition into compilable subgraphs."""

from collections.abc import Callable, Collection
from itertools import groupby

from attrs import frozen

from tcc.compiler.ir.graph import INPUT, ExitPoint, Graph, Node, Tier, find_dependencies
from tcc.compiler.ir.ops import Embed, Reshape, Slice, Trait
from tcc.dsl.diagnostic import SpecError


@frozen
class Partition:
    """The nodes that one tier runs to compute its exits and `handoff` from the tensor `source`.

    `segments` holds the nodes that each exit adds, followed by those that only `handoff` needs.
    """

    tier: Tier
    source: str
    exits: tuple[ExitPoint, ...]
    handoff: str | None
    segments: tuple[tuple[Node, ...], ...]

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(node for segment in self.segments for node in segment)


def partition_graph(graph: Graph, input_tiers: Collection[str] = ()) -> tuple[Partition, ...]:
    """Return a partition per tier, starting with the device's, even if the device has no layer.

    A tier in `input_tiers` receives the raw input, and recomputes the layers that it needs.
    """
    by_tier = {tier: list(nodes) for tier, nodes in groupby(graph.nodes, lambda node: node.tier)}
    tiers = list(dict.fromkeys(["device", *by_tier]))
    node_tiers = {INPUT: "device"} | {node.name: node.tier for node in graph.nodes}
    if any(point.name == "handoff" for point in graph.exits):
        raise SpecError("the exit name `handoff` is reserved", hint="rename the exit")
    partitions: list[Partition] = []
    handoff = None
    for tier in reversed(tiers):
        exits = tuple(point for point in graph.exits if node_tiers[point.tensor] == tier)
        outputs = [*(point.tensor for point in exits), handoff]
        if tier == "device" or tier in input_tiers:
            source = INPUT
        else:
            source = _find_boundary_tensor(graph, by_tier[tier], handoff)
        segments, known_tensors = [], {source}
        for output in outputs:
            segments.append(find_dependencies(graph, output, known_tensors) if output else ())
            known_tensors |= {node.name for node in segments[-1]}
        partitions.append(Partition(tier, source, exits, handoff, tuple(segments)))
        handoff = source
    return tuple(reversed(partitions))


def _find_boundary_tensor(graph: Graph, nodes: list[Node], handoff: str | None) -> str:
    """Return the single tensor that `nodes` read from the previous tier."""
    tier, outputs = nodes[0].tier, {node.name for node in nodes}
    inputs = {name for node in nodes for name in node.inputs} | ({handoff} if handoff else set())
    sources = inputs - outputs
    if sources & _trace_input(graph, lambda node: Trait.EXPOSES_INPUT in node.op.traits):
        message = f"the device would send the raw input to the {tier}"
        hint = f"put a layer before the cut, or allow it with `{tier} {{ send = input }}`"
        raise SpecError(message, nodes[0].span, hint)
    (source,) = sources  # `on` is allowed only on the trunk, which is a single tensor
    return source


def _trace_input(graph: Graph, predicate: Callable[[Node], bool]) -> set[str]:
    """Return the tensors that the input reaches through nodes that satisfy `predicate`."""
    tensors = {INPUT}
    for node in graph.nodes:
        if predicate(node) and not tensors.isdisjoint(node.inputs):
            tensors.add(node.name)
    return tensors


@frozen
class Subgraph:
    """A single-input, single-output graph that computes `output` from the tensor `source`."""

    source: str
    graph: Graph

    @property
    def output(self) -> str:
        return self.graph.output


def split_subgraphs(graph: Graph, partition: Partition) -> tuple[Subgraph, ...]:
    """Split a partition of a folded graph into trunk and head subgraphs, in execution order.

    Each subgraph that reads a slice or an embedding of the input repeats it, because storing its
    output would fill the RAM and hide a short session's padding.
    """
    outputs = [*(point.tensor for point in partition.exits), *filter(None, [partition.handoff])]
    recomputed = _trace_input(graph, lambda node: isinstance(node.op, Slice | Reshape | Embed))
    paths = [[node.name for node in find_dependencies(graph, name, ())] for name in outputs]
    known_tensors, subgraphs = [INPUT], []
    for index, final_tensor in enumerate(outputs):
        trunk = [name for name in paths[index] if any(name in path for path in paths[index + 1 :])]
        fork = {skip_reshapes(graph, tensor) for tensor in trunk[-1:]} - recomputed
        for output in (*fork, skip_reshapes(graph, final_tensor)):
            if nodes := find_dependencies(graph, output, known_tensors):
                source, exits = nodes[0].inputs[0], (ExitPoint("output", output),)
                nodes = tuple(node.replace_input(source, INPUT) for node in nodes)
                subgraphs.append(Subgraph(source, Graph(graph.shapes[source], nodes, exits)))
                known_tensors.append(output)
    return tuple(subgraphs)


def skip_reshapes(graph: Graph, tensor: str) -> str:
    """Return the tensor that holds the same values as `tensor`, before any reshapes."""
    for node in reversed(graph.nodes):
        if node.name == tensor and isinstance(node.op, Reshape):
            (tensor,) = node.inputs
    return tensor
