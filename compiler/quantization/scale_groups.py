"""Finds the tensors to which TFLite requires a common scale and zero point."""

from tcc.compiler.ir.graph import INPUT, Graph, Node, find_sole_consumer
from tcc.compiler.ir.ops import Clamp, Concat, Trait


def find_scale_groups(graph: Graph) -> list[list[str]]:
    """Return the int8 model's tensors in groups, omitting those with a fused activation.

    A concatenation's input that has a fixed range stays in its own group, and is requantized.
    """
    groups, fixed_tensors = {INPUT: [INPUT]}, {INPUT}
    for node in graph.nodes:
        if has_fused_clamp(graph, node):
            continue
        keeps_scale = Trait.KEEPS_SCALE in node.op.traits or isinstance(node.op, Clamp)
        sources = [name for name in node.inputs if keeps_scale and name in groups]
        if isinstance(node.op, Concat) and any(groups[x] != groups[sources[0]] for x in sources):
            sources = [name for name in sources if name not in fixed_tensors]
        if Trait.PROBABILITIES in node.op.traits or fixed_tensors.intersection(sources):
            fixed_tensors.add(node.name)
        members = {node.name, *(name for source in sources for name in groups[source])}
        groups |= dict.fromkeys(members, sorted(members))
    return [members for name, members in groups.items() if name == members[0]]


def has_fused_clamp(graph: Graph, node: Node) -> bool:
    """Return whether the output of `node` is read only by a Clamp that int8 fuses into it."""
    consumer = find_sole_consumer(graph, node.name)
    return Trait.FUSES_CLAMP in node.op.traits and bool(consumer and isinstance(consumer.op, Clamp))
