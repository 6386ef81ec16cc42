"""Lowers the partitions of a trained model to ONNX tiers."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import zip_longest

from attrs import asdict, evolve, field, frozen

from tcc.backends.onnx.write import apply_calibrations, write_onnx
from tcc.compiler.cascade.calibration import Calibration
from tcc.compiler.cascade.cost_model import get_placement, get_remote_placement
from tcc.compiler.cascade.partition import Partition
from tcc.compiler.ir.graph import INPUT
from tcc.compiler.ir.weights import FloatModel
from tcc.compiler.quantization.model import Quantization
from tcc.dsl.spec import ResolvedSpec
from tcc.runtime.artifact.manifest import BoundaryTensor, Files, Tier
from tcc.runtime.inference.exit_rule import Integers
from tcc.runtime.inference.tier_model import OnnxTier
from tcc.runtime.inputs.features import Features


@frozen(eq=False)
class OnnxGraphTier:
    """Holds a tier's ONNX `graph`, and a `scaled_graph` for table rows that are already scaled."""

    tier: Tier
    graph: bytes = field(repr=False)
    scaled_graph: bytes | None = field(default=None, repr=False)

    @cached_property
    def model(self) -> OnnxTier:
        return OnnxTier(self.scaled_graph or self.graph, self.tier.exits)

    def calibrate_exits(self, calibrations: Sequence[Calibration]) -> "OnnxGraphTier":
        by_exit = dict(zip(self.tier.exits, calibrations, strict=True))
        scaled_graph = self.scaled_graph and apply_calibrations(self.scaled_graph, by_exit)
        return OnnxGraphTier(self.tier, apply_calibrations(self.graph, by_exit), scaled_graph)

    def generate_files(self, thresholds: Integers) -> Files:
        return {self.tier.model: self.graph}


def lower_partitions(
    spec: ResolvedSpec,
    model: FloatModel,
    partitions: Sequence[Partition],
    source: Features | BoundaryTensor,
    quantization: dict[str, Quantization],
    feature_tensor: str | None = None,
) -> Iterator[OnnxGraphTier]:
    """Yield a tier for each of `partitions`. `source` describes the input of the first.

    The device tier also outputs `feature_tensor`.
    """
    for partition, receiver in zip_longest(partitions, partitions[1:]):
        boundary = None
        if receiver:
            size, is_input = model.graph.shapes[receiver.source].size, receiver.source == INPUT
            boundary = BoundaryTensor(values=size, dtype="float32")
            if get_remote_placement(spec, receiver.tier).send != "float32":
                parameters = asdict(quantization[receiver.source])
                boundary = evolve(boundary, dtype="int8", is_input=is_input, **parameters)
        is_int8 = get_placement(spec, partition.tier).precision == "int8"
        arguments = model, partition, source, boundary, quantization if is_int8 else None
        is_table = not isinstance(source, BoundaryTensor) and source.columns
        write_graph = partial(write_onnx, *arguments)
        if feature_tensor and partition.tier == "device":
            features = feature_tensor, quantization[feature_tensor]
            write_graph = partial(write_graph, feature_tensor=features)
        scaled_graph = write_graph(is_raw=False) if is_table else None
        name, exits = partition.tier, tuple(point.name for point in partition.exits)
        tier = Tier(name=name, model=f"{name}.onnx", exits=exits, sends=boundary)
        yield OnnxGraphTier(tier, write_graph(), scaled_graph)
        source = boundary or source
