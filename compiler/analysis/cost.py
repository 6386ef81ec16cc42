"""Computes a graph's parameter and MAC counts, and estimates its footprint on a target."""

from collections.abc import Mapping
from math import prod

from attrs import evolve, frozen

from tcc.compiler.ir.graph import Graph, Node
from tcc.compiler.ir.ops import Shape
from tcc.dsl.settings import Target

PREPROCESSING = "preprocessing"  # the key of a table's preprocessing in `Footprint.layers`
FLOPS_PER_MAC = 2
FLOAT_BYTES = 4
HOSTED_PREPROCESSING_CYCLES = 44  # the elementwise ONNX ops that scale one input of a table
HOSTED_METHOD = "a rough estimate: float32 on one core, at one multiply-accumulate per cycle"


@frozen
class Usage:
    """A cycle count and memory sizes. `cycles` is the worst case, including flash wait states."""

    cycles: int = 0
    flash_bytes: int = 0
    ram_bytes: int = 0


@frozen
class Footprint:
    """A model's estimated or measured usage, in total and by node name.

    A folded or fused node has no entry. A layer's RAM is everything that is live while it runs, so
    the layers do not sum to the total.
    """

    total: Usage
    layers: Mapping[str, Usage]

    def add_preprocessing(self, preprocessing: Usage) -> "Footprint":
        """Add the cycles of `preprocessing` to the total, but not its flash or RAM."""
        if not preprocessing.cycles:
            return self
        total = evolve(self.total, cycles=self.total.cycles + preprocessing.cycles)
        return Footprint(total, {PREPROCESSING: preprocessing, **self.layers})


@frozen
class Buffer:
    """A region of an arena. `spans` are the half-open ranges of steps in which it is live."""

    owner: int
    role: str
    offset: int
    size_bytes: int
    spans: tuple[tuple[int, int], ...]


@frozen
class Arena:
    """The layout of the buffers in a model's working memory."""

    steps: tuple[str, ...]  # the layer name of each execution step
    buffers: tuple[Buffer, ...]


@frozen
class LayerCost:
    node: Node
    shape: Shape
    params: int
    macs: int

    @property
    def flops(self) -> int:
        return FLOPS_PER_MAC * self.macs


@frozen
class GraphCost:
    layers: tuple[LayerCost, ...]
    peak_tensor: int  # the element count of the largest tensor, including the input

    @property
    def params(self) -> int:
        return sum(layer.params for layer in self.layers)

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)

    @property
    def flops(self) -> int:
        return FLOPS_PER_MAC * self.macs


def compute_graph_cost(graph: Graph) -> GraphCost:
    layers = []
    for node in graph.nodes:
        params = sum(map(prod, graph.get_weight_shapes(node).values()))
        layers.append(LayerCost(node, graph.shapes[node.name], params, graph.count_macs(node)))
    return GraphCost(tuple(layers), graph.peak_tensor_size)


def compute_latency_seconds(cycles: int, target: Target) -> float:
    """Return the duration of `cycles` at the target's clock rate, without `target.margin`."""
    return cycles / target.clock


def compute_energy_joules(cycles: int, target: Target) -> float | None:
    """Return the energy above idle, without `target.margin`, or None without `target.power`."""
    return target.power * compute_latency_seconds(cycles, target) if target.power else None


def estimate_hosted_footprint(graph: Graph, is_table: bool = False) -> Footprint:
    """Estimate the footprint under an operating system, where the weights also occupy RAM."""
    layers = {}
    for layer in compute_graph_cost(graph).layers:
        tensors = layer.node.name, *layer.node.inputs
        live_bytes = FLOAT_BYTES * sum(graph.shapes[name].size for name in tensors)
        cycles = max(layer.macs, layer.shape.size)
        layers[layer.node.name] = Usage(cycles, FLOAT_BYTES * layer.params, live_bytes)
    weight_bytes = sum(usage.flash_bytes for usage in layers.values())
    cycles = sum(usage.cycles for usage in layers.values())
    activation_bytes = max((usage.ram_bytes for usage in layers.values()), default=0)
    preprocessing = Usage(HOSTED_PREPROCESSING_CYCLES * graph.input.size * is_table)
    footprint = Footprint(Usage(cycles, weight_bytes, weight_bytes + activation_bytes), layers)
    return footprint.add_preprocessing(preprocessing)
