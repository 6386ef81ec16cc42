"""The structure of a graph's int8 model, without parameters, for estimates before training."""

from attrs import evolve

from tcc.compiler.ir.graph import INPUT, ExitPoint, Graph, Node, find_sole_consumer
from tcc.compiler.ir.ops import Clamp, Dense, Reshape, Softmax, Trait
from tcc.compiler.passes.fold import fold_graph
from tcc.compiler.quantization.model import Int8Layer, Int8Model, Quantization

DENSE_SUFFIX = " as a dense layer"  # in the name of the Dense node that implements a Resize
_NONNEGATIVE, _SIGNED = Int8Layer(Quantization(1, -128)), Int8Layer(Quantization(1, 0))


def create_skeleton(graph: Graph, softmax: bool = True) -> Int8Model:
    """Return an int8 model with batch norms folded, activations fused and no `arithmetic`."""
    graph = fold_graph(graph)
    ops = {node.name: node.op for node in graph.nodes}
    nodes, layers = list[Node](), {INPUT: _NONNEGATIVE}
    for node in graph.nodes:
        source = node.inputs[0]
        layers[node.name] = _SIGNED
        is_fusable = source in ops and Trait.FUSES_CLAMP in ops[source].traits
        if isinstance(node.op, Clamp) and is_fusable and find_sole_consumer(graph, source):
            layers[source] = layers[node.name] = _NONNEGATIVE
            nodes.append(evolve(node, op=Reshape(graph.shapes[source])))
        elif Trait.LOWERS_TO_DENSE in node.op.traits:
            shape, dense_name = graph.shapes[node.name], f"{node.name}{DENSE_SUFFIX}"
            layers[dense_name] = _SIGNED
            nodes.append(evolve(node, name=dense_name, op=Dense(shape.size)))
            nodes.append(Node(node.name, Reshape(shape), (dense_name,)))
        else:
            nodes.append(node)
    output = graph.output
    if softmax and not isinstance(ops.get(output), Softmax):
        nodes.append(Node("final softmax", Softmax(), (output,)))
        output, layers["final softmax"] = "final softmax", _NONNEGATIVE
    return Int8Model(Graph(graph.input, tuple(nodes), (ExitPoint("output", output),)), layers)
