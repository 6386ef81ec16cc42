"""The inputs of a firmware build: its int8 models, their layout and its detector."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from attrs import evolve, field, frozen
from numpy.typing import NDArray

from tcc.backends.firmware.cascade import get_subgraph_names
from tcc.backends.firmware.estimate import (
    MemoryLimits,
    estimate_wrapper_usage,
)
from tcc.backends.firmware.int8_tier import Int8Tier
from tcc.backends.firmware.record import SubgraphLayout
from tcc.backends.importers.tflite.read import read_tflite
from tcc.compiler.analysis.budget import TargetEstimate, compute_available_bytes
from tcc.compiler.analysis.cost import Usage
from tcc.compiler.cascade.partition import Partition, Subgraph, skip_reshapes
from tcc.compiler.data.sources import get_slot_count
from tcc.compiler.ir.graph import Graph
from tcc.compiler.quantization.chain import (
    Int8Cascade,
    Int8Chain,
    Int8Subgraph,
    build_exponential_table,
)
from tcc.compiler.quantization.model import Int8Model
from tcc.compiler.unknown.features import FeatureSource
from tcc.dsl.settings import Goal, Target, Toolchain
from tcc.dsl.spec import ResolvedSpec
from tcc.runtime.artifact.manifest import (
    TFLITE_FILE,
    Files,
)
from tcc.runtime.inference.exit_rule import Integers
from tcc.runtime.inference.tier_model import OnnxTier, TierModel
from tcc.runtime.inference.unknown import DETECTOR_FILE, Detector, deserialize_detector
from tcc.runtime.inputs.features import Features

_NO_LIMITS = 1 << 40, 1 << 40


@frozen(eq=False, kw_only=True)
class FirmwareProgram:
    """Holds a firmware build's inputs. A cascade has a `layout` and a .tflite per subgraph."""

    name: str
    classes: tuple[str, ...] = ()
    target: Target
    toolchain: Toolchain
    features: Features | None = None
    slot_count: int | None = 0  # None: as many flows as fit beside the model
    layout: SubgraphLayout | None = None
    temperatures: tuple[float, ...] = ()  # of each exit
    files: Files = field(factory=dict, repr=False)  # the .tflite files, and the generated ones
    # Only code generation needs these:
    goal: Goal = "speed"
    available_bytes: MemoryLimits = (0, 0)
    source_graphs: tuple[Graph | None, ...] = (None,)  # of each model; the C quotes their lines
    wrapper: Usage = field(factory=Usage)  # of the function that calls the subgraphs
    detector_usage: Usage = field(factory=Usage)  # estimated
    feature_source: FeatureSource | None = None  # with `unknown`; `files` then gets the detector

    @property
    def model_names(self) -> list[str]:
        """The C prefix of each int8 model."""
        return get_subgraph_names(self.name, len(self.layout.ends)) if self.layout else [self.name]

    @property
    def tflite_names(self) -> list[str]:
        return [f"{name}.tflite" for name in self.model_names] if self.layout else [TFLITE_FILE]

    @cached_property
    def models(self) -> list[Int8Model]:
        return [read_tflite(self.files[name]) for name in self.tflite_names]

    @cached_property
    def detector(self) -> Detector | None:
        data = self.files.get(DETECTOR_FILE)
        return deserialize_detector(data) if data else None

    @cached_property
    def chain(self) -> Int8Chain:
        assert self.layout
        pairs = zip(self.layout.ends, self.models, strict=True)
        subgraphs = tuple(Int8Subgraph(*tensors, model) for tensors, model in pairs)
        return Int8Chain(subgraphs, self.layout.exits, self.layout.handoff)

    @cached_property
    def exponential_tables(self) -> NDArray[np.int64]:
        scales = (self.chain.get_quantization(name).scale for name in self.chain.exits.values())
        tables = list(map(build_exponential_table, scales, self.temperatures))
        return np.array(tables, np.int64).reshape(-1, 256)

    def create_cascade(self, thresholds: Integers) -> Int8Cascade:
        return Int8Cascade(self.chain, self.exponential_tables, thresholds.astype(np.int64))

    def create_host_model(self, takes_raw_inputs: bool = False) -> TierModel:
        if self.layout:
            return OnnxTier(self.write_onnx(takes_raw_inputs), tuple(self.layout.exits))
        return Int8Tier(self.models[0], self.feature_source.tensor if self.feature_source else None)

    def write_onnx(self, is_raw: bool) -> bytes:
        from tcc.backends.onnx.write import write_bit_exact_onnx

        assert self.features
        arguments = self.chain, self.exponential_tables, self.features
        return write_bit_exact_onnx(*arguments, is_raw=is_raw, feature_source=self.feature_source)


def create_program(spec: ResolvedSpec, name: str, estimate: TargetEstimate) -> FirmwareProgram:
    available_bytes = compute_available_bytes(spec.budget, estimate.target, estimate.reserved)
    return FirmwareProgram(
        name=name,
        target=estimate.target,
        toolchain=spec.build.toolchain,
        slot_count=get_slot_count(spec.data.source) if spec.data else 0,
        goal=spec.build.optimize,
        available_bytes=available_bytes if estimate.target.is_microcontroller else _NO_LIMITS,
    )


def add_subgraphs(
    program: FirmwareProgram, graph: Graph, partition: Partition, subgraphs: Sequence[Subgraph]
) -> FirmwareProgram:
    """Return `program` with the layout of `subgraphs`, which split the device's `partition`."""
    layout = SubgraphLayout(
        ends=tuple((subgraph.source, subgraph.output) for subgraph in subgraphs),
        exits={point.name: skip_reshapes(graph, point.tensor) for point in partition.exits},
        handoff=partition.handoff and skip_reshapes(graph, partition.handoff),
    )
    program = evolve(program, layout=layout, temperatures=(1.0,) * len(layout.exits))
    graphs = tuple(subgraph.graph for subgraph in subgraphs)
    return evolve(program, source_graphs=graphs, wrapper=estimate_wrapper_usage(graph, partition))
