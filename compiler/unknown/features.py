"""Selects the tensor that the detector reads, and exposes it as an output of an int8 model."""

from attrs import frozen

from tcc.compiler.cascade.partition import Partition, skip_reshapes
from tcc.compiler.ir.graph import (
    INPUT,
    ExitPoint,
    Graph,
    Node,
    build_sequential_graph,
    find_dependencies,
)
from tcc.compiler.ir.ops import Concat, Dense, Reshape, Shape, Trait
from tcc.compiler.quantization.chain import Int8Chain
from tcc.compiler.quantization.model import Int8Layer, Int8Model

UNKNOWN = "unknown"  # the key of the detector in `Footprint.layers`
MAX_LAYER_FEATURES = 1024  # a larger tensor costs too much RAM, and its projection too much flash
MIN_CLASSES_FOR_LAST_LAYER = 16  # with fewer, that layer keeps little but the class


@frozen
class FeatureSource:
    """Names a tensor of the device's model at `model_index`. A cascade has one per subgraph."""

    tensor: str = INPUT
    model_index: int = 0


def select_feature_tensor(graph: Graph, output: str, is_input_learned: bool = False) -> str:
    """Return the input of a dense layer before the exit `output`, or else `output` itself.

    It is the last such layer if there are many classes, and otherwise the first. A layer that is
    on only one of several branches does not count.
    """
    nodes = find_dependencies(graph, output, ())
    tensors = (node.inputs[0] for node in nodes if isinstance(node.op, Dense))
    candidates = [name for name in tensors if _is_candidate(graph, name, output, is_input_learned)]
    candidates = candidates or [output]
    has_many_classes = graph.shapes[output].size >= MIN_CLASSES_FOR_LAST_LAYER
    return skip_reshapes(graph, candidates[-1 if has_many_classes else 0])


def select_device_tensor(graph: Graph, partition: Partition | None, is_table: bool) -> str:
    """Return a table's row, or a tensor before the device's first exit, or else its hand-off.

    A table's hidden layers discard whatever does not separate the known classes.
    """
    if is_table:
        return INPUT
    if not partition or partition.exits:
        return select_feature_tensor(graph, graph.exits[0].tensor)
    return skip_reshapes(graph, partition.handoff or INPUT)


def select_chain_source(chain: Int8Chain) -> FeatureSource:
    """Return a tensor of the subgraph that computes the first exit, or else the hand-off."""
    output = next(iter(chain.exits.values()), chain.handoff)
    for index, subgraph in enumerate(chain.subgraphs):
        if subgraph.output == output:
            graph = subgraph.model.graph
            if not chain.exits:
                return FeatureSource(graph.output, index)
            is_learned = subgraph.source != INPUT
            return FeatureSource(select_feature_tensor(graph, graph.output, is_learned), index)
    return FeatureSource()


def _is_candidate(graph: Graph, tensor: str, output: str, is_input_learned: bool) -> bool:
    is_learned = is_input_learned or any(
        Trait.EXPOSES_INPUT not in node.op.traits for node in find_dependencies(graph, tensor, ())
    )
    later_nodes = find_dependencies(graph, output, {tensor})
    is_bypassed = tensor != INPUT and any(INPUT in node.inputs for node in later_nodes)
    return is_learned and not is_bypassed and graph.shapes[tensor].size <= MAX_LAYER_FEATURES


def create_constant_graph(graph: Graph) -> Graph:
    """Return the smallest network with the input of `graph` and one class."""
    return build_sequential_graph(graph.input, [Dense(1)])


def is_internal_tensor(model: Int8Model, tensor: str) -> bool:
    return tensor not in (INPUT, model.graph.output)


def append_features(model: Int8Model, tensor: str) -> Int8Model:
    """Return `model` with the int8 values of `tensor` after those of its output."""
    graph = model.graph
    sources = {f"{UNKNOWN} output": graph.output, f"{UNKNOWN} features": tensor}
    nodes = [
        Node(name, Reshape(Shape(1, 1, graph.shapes[source].size)), (source,))
        for name, source in sources.items()
    ]
    nodes.append(Node(UNKNOWN, Concat(), tuple(sources)))
    layers = {name: Int8Layer(model.layers[source].output) for name, source in sources.items()}
    layers[UNKNOWN] = Int8Layer(model.output)
    new_graph = Graph(graph.input, (*graph.nodes, *nodes), (ExitPoint("output", UNKNOWN),))
    return Int8Model(new_graph, {**model.layers, **layers})
