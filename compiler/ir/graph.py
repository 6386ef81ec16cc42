"""The graph IR. It is immutable, and can be costed and hashed without weights."""

from collections.abc import Collection, Sequence
from functools import cached_property

from attrs import evolve, field, frozen

from tcc.compiler.ir.ops import Op, Shape, WeightShapes
from tcc.dsl.diagnostic import Span
from tcc.dsl.layers import Tier as Tier

INPUT = "input"


@frozen
class Node:
    """An op and the names of its input tensors. The output tensor has the node's name."""

    name: str
    op: Op
    inputs: tuple[str, ...]
    tier: Tier = "device"
    span: Span | None = field(default=None, eq=False, repr=False)

    def replace_input(self, old: str, new: str) -> "Node":
        return evolve(self, inputs=tuple(new if name == old else name for name in self.inputs))


@frozen
class ExitPoint:
    stored_name = "Exit"

    name: str
    tensor: str  # the name of the tensor that holds the logits


@frozen
class Graph:
    """A network with topologically sorted nodes, whose last exit is the deepest.

    The constructor verifies the graph, so every instance is valid.
    """

    input: Shape
    nodes: tuple[Node, ...]
    exits: tuple[ExitPoint, ...]

    def __attrs_post_init__(self) -> None:
        if not self.exits:
            raise ValueError("`exits` must have at least 1 entry, got 0")
        if unknown_names := [tensor for tensor in self.exit_tensors if tensor not in self.shapes]:
            raise ValueError(f"`exits` must name nodes of the graph, got {unknown_names}")

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        shapes = {INPUT: self.input}
        for node in self.nodes:
            if node.name in shapes:
                raise ValueError(f"`nodes` has the duplicate name {node.name!r}")
            if missing_inputs := [name for name in node.inputs if name not in shapes]:
                raise ValueError(f"node {node.name!r} reads {missing_inputs} before any definition")
            shapes[node.name] = node.op.infer_shape(*(shapes[name] for name in node.inputs))
        return shapes

    @cached_property
    def weight_shapes(self) -> dict[str, WeightShapes]:
        """The weight shapes of each node that has weights, in the order of the nodes."""
        shapes = {node.name: self.get_weight_shapes(node) for node in self.nodes}
        return {name: roles for name, roles in shapes.items() if roles}

    @property
    def peak_tensor_size(self) -> int:
        return max(shape.size for shape in self.shapes.values())

    @property
    def exit_tensors(self) -> tuple[str, ...]:
        return tuple(point.tensor for point in self.exits)

    @property
    def output(self) -> str:
        return self.exits[-1].tensor

    def get_input_shape(self, node: Node) -> Shape:
        return self.shapes[node.inputs[0]]

    def get_weight_shapes(self, node: Node) -> WeightShapes:
        return node.op.get_weight_shapes(self.get_input_shape(node))

    def count_macs(self, node: Node) -> int:
        return node.op.count_macs(self.get_input_shape(node))

    def find_consumers(self, tensor: str) -> list[Node]:
        return [node for node in self.nodes if tensor in node.inputs]


def build_sequential_graph(input_shape: Shape, ops: Sequence[Op]) -> Graph:
    names = [INPUT, *(f"{type(op).__name__.lower()}{i}" for i, op in enumerate(ops, 1))]
    nodes = tuple(Node(names[i + 1], op, (names[i],)) for i, op in enumerate(ops))
    return Graph(input_shape, nodes, (ExitPoint("output", names[-1]),))


def find_sole_consumer(graph: Graph, tensor: str) -> Node | None:
    """Return the only consumer of `tensor`, or None if another node, exit or tier needs it."""
    consumers = graph.find_consumers(tensor)
    tiers = {node.tier for node in graph.nodes if tensor in (node.name, *node.inputs)}
    is_sole = len(consumers) == len(tiers) == 1 and tensor not in graph.exit_tensors
    return consumers[0] if is_sole else None


def find_dependencies(graph: Graph, tensor: str, sources: Collection[str]) -> tuple[Node, ...]:
    """Return the nodes needed to compute `tensor` from the tensors `sources`, in order."""
    required_tensors, dependencies = {tensor}, []
    for node in reversed(graph.nodes):
        if node.name in required_tensors and node.name not in sources:
            dependencies.append(node)
            required_tensors.update(node.inputs)
    return tuple(reversed(dependencies))
