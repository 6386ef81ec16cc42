"""Float models with slices, embeddings and concatenated branches."""

import numpy as np

from tcc.compiler.ir import ops
from tcc.compiler.ir.graph import INPUT, ExitPoint, Graph, Node
from tcc.compiler.ir.ops import Shape
from tcc.runtime.traffic.sequences import SIZE_CODE_COUNT, encode_sizes
from tests.compiler.training.models import create_1d_window, generate_sessions

RELU, GLOBAL_MAX = ops.Clamp(), ops.GlobalPool("max")


class GraphBuilder:
    def __init__(self, input_length):
        self.input, self.nodes = Shape(1, input_length, 1), []

    def add_layers(self, source, *layers):
        """Append `layers` in sequence after `source`, a tensor name or a tuple of them."""
        for op in layers:
            inputs = source if isinstance(source, tuple) else (source,)
            source = f"{type(op).__name__.lower()}{len(self.nodes)}"
            self.nodes.append(Node(source, op, inputs))
        return source

    def add_flat_concat(self, *branches):
        shapes = self.build_graph().shapes
        flatten_ops = [ops.Reshape(Shape(1, 1, shapes[name].size)) for name in branches]
        return self.add_layers(tuple(map(self.add_layers, branches, flatten_ops)), ops.Concat())

    def build_graph(self):
        return Graph(self.input, tuple(self.nodes), (ExitPoint("output", self.nodes[-1].name),))


def create_conv(filters, size, stride=1, padding="same"):
    return ops.Conv(filters, create_1d_window(size, stride, padding))


def build_packet_graph(width=32, filters=96, units=256, byte_count=0, byte_filters=64):
    """Return a network of 16 packet sizes and, if `byte_count` > 0, of payload bytes."""
    graph = GraphBuilder(32 + byte_count)
    sizes = graph.add_layers(INPUT, ops.Slice(0, 32)) if byte_count else INPUT
    embedding = ops.Embed(width, (SIZE_CODE_COUNT,))
    sizes = graph.add_layers(sizes, ops.Reshape(Shape(1, 16, 2)), embedding)
    conv = create_conv(filters, 3)
    pooled_sizes = graph.add_layers(sizes, conv, RELU, conv, RELU, GLOBAL_MAX)
    features = graph.add_flat_concat(pooled_sizes, graph.add_layers(sizes, ops.Slice(0, 6)))
    if byte_count:
        layers = ops.Slice(32, byte_count), ops.Embed(8), create_conv(byte_filters, 5), RELU
        features = graph.add_flat_concat(features, graph.add_layers(INPUT, *layers, GLOBAL_MAX))
    graph.add_layers(features, ops.Dense(units), RELU, ops.Dense(53))
    return graph.build_graph()


def generate_packet_rows(row_count, byte_count=0):
    """Return rows of 0 to 16 random packet sizes, followed by zero-padded random bytes."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(-1500, 1500, (row_count, 16))
    sizes[np.arange(16) >= np.arange(row_count)[:, None] % 17] = 0
    return np.hstack([encode_sizes(sizes), generate_sessions(row_count, 784)[:, :byte_count]])
