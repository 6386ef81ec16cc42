"""Runs an int8 model on the host, as the only tier of a firmware build."""

from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import define, frozen
from numpy.typing import NDArray

from tcc.compiler.ir.graph import INPUT
from tcc.compiler.quantization.model import Int8Model, Quantization
from tcc.compiler.quantization.reference import run_reference
from tcc.compiler.unknown.features import append_features
from tcc.runtime.inference.exit_rule import Integers
from tcc.runtime.inference.tier_model import TierOutputs
from tcc.runtime.inference.unknown import Int8Rows
from tcc.runtime.native.model import NativeTier

if TYPE_CHECKING:
    from tcc.backends.firmware.host import HostModel

# The reference's run time, in multiply-accumulates:
HOST_COMPILE_MACS = 1e9  # equal to compiling the C
VALUE_MACS = 50  # for each value of a tensor
LAYER_MACS = 500_000  # for each call of a layer


def quantize_inputs(inputs: NDArray[Any], quantization: Quantization) -> NDArray[np.int8]:
    """Subtract 128 from session bytes, or quantize a table's scaled features."""
    if inputs.dtype == np.uint8:
        return np.asarray(inputs ^ 0x80).view(np.int8)
    return quantization.quantize_array(inputs)


@frozen(eq=False)
class ScaledInputTier:
    """Runs a library's `tier` on the inputs that `Int8Tier` takes: a table's are already scaled."""

    tier: NativeTier
    quantization: Quantization

    def run(self, inputs: NDArray[Any], thresholds: Integers) -> TierOutputs:
        if inputs.dtype == np.uint8:
            return self.tier.run(inputs, thresholds)
        return self.tier.run_quantized(quantize_inputs(inputs, self.quantization), thresholds)


@define
class Int8Tier:
    """Runs the integer reference until total work justifies compiling the bit-identical C."""

    model: Int8Model
    feature_tensor: str | None = None  # which `run` also returns
    _host_model: "HostModel | None" = None
    _total_macs: int = 0
    _extended_tier: "Int8Tier | None" = None

    def run(self, inputs: NDArray[Any], thresholds: Integers) -> TierOutputs:
        outputs, features = self.run_with_features(quantize_inputs(inputs, self.model.input))
        probabilities = self.model.output.dequantize_array(outputs)[None]
        return TierOutputs(probabilities, probabilities, None, features)  # the logits are internal

    def run_with_features(self, inputs: Int8Rows) -> tuple[Int8Rows, Int8Rows | None]:
        if self.feature_tensor in (None, INPUT):
            return self.run_int8(inputs), inputs if self.feature_tensor else None
        assert self.feature_tensor
        if not self._extended_tier:
            self._extended_tier = Int8Tier(append_features(self.model, self.feature_tensor))
        graph, outputs = self.model.graph, self._extended_tier.run_int8(inputs)
        class_count = graph.shapes[graph.output].size
        return outputs[:, :class_count], outputs[:, class_count:]

    def run_int8(self, inputs: NDArray[np.int8]) -> NDArray[np.int8]:
        if self._host_model is None:
            graph = self.model.graph
            value_count = sum(graph.shapes[node.name].size for node in graph.nodes)
            row_macs = sum(map(graph.count_macs, graph.nodes)) + value_count * VALUE_MACS
            self._total_macs += len(inputs) * row_macs + len(graph.nodes) * LAYER_MACS
            if self._total_macs < HOST_COMPILE_MACS:
                return run_reference(self.model, inputs)
        return self.compile_for_host()(inputs)

    def compile_for_host(self) -> "HostModel":
        from tcc.backends.firmware.host import compile_host_model

        self._host_model = self._host_model or compile_host_model(self.model)
        return self._host_model
