"""Collects the nodes and constants of an ONNX graph, and serializes it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import Factory, define
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tcc.compiler.quantization.model import Quantization
from tcc.runtime.inference.tier_model import BATCH_SIZE_KEY

BATCH_AXIS = "events"
# Pinned, so that a newer `onnx` never writes a file that an older runtime rejects.
IR_VERSION, OPSET = 8, 17
MAX_BATCH_VALUES = 1 << 21  # in the largest tensor of a batch
MAX_BATCH_SIZE = 1024

Operand = str | NDArray[Any] | np.generic


@define
class OnnxBuilder:
    nodes: list[NodeProto] = Factory(list)
    constants: list[TensorProto] = Factory(list)
    inputs: list[ValueInfoProto] = Factory(list)
    outputs: list[ValueInfoProto] = Factory(list)

    def add_op(self, op: str, *operands: Operand, name: str = "", **attributes: Any) -> str:
        """Add a node whose operands are tensor names or constants. Return its output's name."""
        name = name or f"{op.lower()}:{len(self.nodes)}"
        inputs = [x if isinstance(x, str) else self.add_constant(x) for x in operands]
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def add_constant(self, value: ArrayLike, name: str = "") -> str:
        name = name or f"constant:{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add_input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, _get_onnx_type(dtype), shape))
        return name

    def add_output(self, name: str, x: str, dtype: DTypeLike, shape: Sequence[int | str]) -> None:
        self.add_op("Identity", x, name=name)
        self.outputs.append(helper.make_tensor_value_info(name, _get_onnx_type(dtype), shape))

    def add_cast(self, x: str, dtype: DTypeLike) -> str:
        return self.add_op("Cast", x, to=_get_onnx_type(dtype))

    def add_quantize(self, x: str, params: Quantization) -> str:
        return self.add_op("QuantizeLinear", x, *_make_operands(params))

    def add_dequantize(self, x: str, params: Quantization) -> str:
        return self.add_op("DequantizeLinear", x, *_make_operands(params))

    def serialize_model(self, name: str, max_tensor_size: int) -> bytes:
        """Return the ONNX bytes, recording a batch size derived from `max_tensor_size`."""
        graph = helper.make_graph(self.nodes, name, self.inputs, self.outputs, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
        model.ir_version, model.producer_name = IR_VERSION, "tcc"
        batch_size = min(max(MAX_BATCH_VALUES // max_tensor_size, 1), MAX_BATCH_SIZE)
        helper.set_model_props(model, {BATCH_SIZE_KEY: str(batch_size)})
        return bytes(model.SerializeToString())


def pack_ints(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)


def _make_operands(params: Quantization) -> tuple[np.float32, np.int8]:
    return np.float32(params.scale), np.int8(params.zero_point)


def _get_onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
