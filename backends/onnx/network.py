"""Extracts the network from a table's device graph, for inputs that the library has scaled."""

import onnx
from onnx import GraphProto, NodeProto

from tcc.runtime.inference.tier_model import INPUT

_SCALING_OPS = "IsNaN", "Where", "Sub", "Mul"  # the last of `add_preprocessing`


def extract_network(device_graph: bytes, input_length: int) -> bytes:
    """Return a graph that gives the outputs of `device_graph` from scaled inputs."""
    model = onnx.load_from_string(device_graph)
    graph, scaled_input = model.graph, INPUT
    for op in _SCALING_OPS:
        nodes = (node for node in graph.node if node.op_type == op and scaled_input in node.input)
        (scaled_input,) = next(nodes).output
    # With one temperature, the softmax that would select it is not needed.
    constants = {item.name for item in graph.initializer if list(item.dims) == [1]}
    replacements = {scaled_input: INPUT}
    for node in graph.node:
        source = node.input[0]
        if node.op_type == "Gather" and source.endswith(".temperatures") and source in constants:
            replacements[node.output[0]] = source
        node.input[:] = [replacements.get(name, name) for name in node.input]
    graph.input[0].type.tensor_type.shape.dim[1].dim_value = input_length
    _remove_unused_nodes(graph)
    return bytes(model.SerializeToString())


def _remove_unused_nodes(graph: GraphProto) -> None:
    used_names, nodes = {output.name for output in graph.output}, list[NodeProto]()
    for node in reversed(graph.node):
        if used_names.intersection(node.output):
            used_names.update(node.input)
            nodes.append(node)
    constants = [item for item in graph.initializer if item.name in used_names]
    graph.CopyFrom(
        onnx.helper.make_graph(nodes[::-1], graph.name, graph.input, graph.output, constants)
    )
