"""Parses a .tflite flatbuffer into records. As in TFLite Micro, the first subgraph is the model."""

import struct
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import tflite
from attrs import field, frozen
from numpy.typing import NDArray

from tcc.runtime.errors import TccError

MAX_FILE_BYTES = 64 << 20
MAX_OPERATORS = 2000
MAX_TENSOR_VALUES = 1 << 24


def _map_enum_names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if isinstance(code, int)}


_OPERATORS = _map_enum_names(tflite.BuiltinOperator)
_OPTIONS = _map_enum_names(tflite.BuiltinOptions)
_TYPES = {code: name.lower() for code, name in _map_enum_names(tflite.TensorType).items()}


@frozen(eq=False)
class Tensor:
    """A TFLite tensor. `values` is set for a constant whose type NumPy supports."""

    type: str
    dims: tuple[int, ...]
    scales: NDArray[np.float32]
    zero_points: NDArray[np.int64]
    values: NDArray[Any] | None
    quantized_dimension: int = 0

    def __attrs_post_init__(self) -> None:
        if (size := prod(self.dims)) > MAX_TENSOR_VALUES:
            reason = f"a tensor has {size:,} values, and the limit is {MAX_TENSOR_VALUES:,}"
            raise TccError(f"the model is too large: {reason}")


@frozen(eq=False)
class Operator:
    """Holds a TFLite operator. `inputs` omits absent inputs; `options` is a flatbuffer table."""

    kind: str
    inputs: tuple[Tensor, ...]
    output: Tensor
    options: Any = None
    dilation: tuple[int, ...] = field()

    @dilation.default
    def _read_dilation(self) -> tuple[int, ...]:
        if not hasattr(self.options, "DilationHFactor"):
            return 1, 1
        return self.options.DilationHFactor(), self.options.DilationWFactor()


@frozen
class TfliteGraph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]


# Their other inputs only compute the output shape, which the file also declares.
RESHAPE_KINDS = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE")

# Raised by reads through an invalid offset, length or index.
PARSE_ERRORS = (struct.error, AttributeError, LookupError, OverflowError, TypeError, ValueError)


class ProducerMap(dict[Tensor, Operator]):
    """Maps each tensor to the operator that computes it."""

    def skip_reshapes(self, tensor: Tensor) -> Tensor:
        """Return the tensor that holds the same bytes as `tensor`, before any reshapes."""
        for _ in range(len(self)):  # bounded, because a corrupt file can contain a cycle
            if tensor not in self or self[tensor].kind not in RESHAPE_KINDS:
                break
            tensor = self[tensor].inputs[0]
        return tensor

    def find_producer(self, tensor: Tensor, *kinds: str) -> Operator | None:
        """Return the producer of `tensor`, skipping reshapes, if it is in `kinds`, else None."""
        producer = self.get(self.skip_reshapes(tensor))
        return producer if producer and producer.kind in kinds else None


def read_model_file(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise TccError(f"{path} is too large: the limit for a model is {MAX_FILE_BYTES >> 20} MiB")
    return data


def parse_graph(data: bytes) -> TfliteGraph:
    if data[4:8] != b"TFL3":
        raise TccError(f"not a TFLite model: the file identifier is {data[4:8]!r}, not b'TFL3'")
    model = tflite.Model.GetRootAs(data)
    subgraph = model.Subgraphs(0)
    if (count := subgraph.OperatorsLength()) > MAX_OPERATORS:
        raise TccError(f"the model is too large: {count:,} ops, and the limit is {MAX_OPERATORS:,}")
    tensor_cache, tensor_count = dict[int, Tensor](), subgraph.TensorsLength()

    def read_tensors(indices: NDArray[np.int32] | int) -> tuple[Tensor, ...]:
        present_indices = [int(index) for index in _get_array(indices) if index != -1]
        for index in set(present_indices) - tensor_cache.keys():
            if not 0 <= index < tensor_count:
                raise IndexError(f"tensor index must be in [0, {tensor_count}), got {index}")
            tensor_cache[index] = _parse_tensor(data, model, subgraph.Tensors(index))
        return tuple(tensor_cache[index] for index in present_indices)

    operators = tuple(
        Operator(
            _get_operator_name(model.OperatorCodes(operator.OpcodeIndex())),
            read_tensors(operator.InputsAsNumpy()),
            read_tensors(operator.OutputsAsNumpy())[0],
            _parse_options(operator),
        )
        for operator in map(subgraph.Operators, range(count))
        if operator.OutputsLength()
    )
    inputs, outputs = map(read_tensors, (subgraph.InputsAsNumpy(), subgraph.OutputsAsNumpy()))
    for index in _get_array(subgraph.InputsAsNumpy()):
        sizes = _get_array(subgraph.Tensors(index).ShapeSignatureAsNumpy()).tolist()
        if -1 in sizes[1:]:
            hint = "only the batch dimension may be dynamic (-1): export it with a fixed length"
            raise TccError(f"the model's input has the shape {sizes}, and {hint}")
    return TfliteGraph(inputs, outputs, operators)


def _get_array(vector: NDArray[Any] | int) -> NDArray[Any]:
    """Return `vector`, or an empty array if it is 0, the schema's value for an absent vector."""
    return np.empty(0, np.uint8) if isinstance(vector, int) else vector


def _parse_tensor(data: bytes, model: Any, tensor: Any) -> Tensor:
    dtype = _TYPES.get(tensor.Type(), "unknown")
    dims = tuple(_get_array(tensor.ShapeAsNumpy())[:16].tolist())
    if min(dims, default=0) < 0:
        raise ValueError(f"dimensions must not be negative, got {dims}")
    buffer = _read_buffer(data, model.Buffers(tensor.Buffer()))
    is_readable = buffer.size and dtype in np.sctypeDict and tensor.Sparsity() is None
    quantization = tensor.Quantization()
    return Tensor(
        dtype,
        dims,
        _get_array(quantization.ScaleAsNumpy() if quantization else 0),
        _get_array(quantization.ZeroPointAsNumpy() if quantization else 0),
        buffer.view(dtype).reshape(dims) if is_readable else None,
        quantization.QuantizedDimension() if quantization else 0,
    )


def _read_buffer(data: bytes, buffer: Any) -> NDArray[Any]:
    """Return the bytes of `buffer`, from its file offset if that is above 1, else inline."""
    if buffer.Offset() > 1:
        return np.frombuffer(data, np.uint8, buffer.Size(), buffer.Offset())
    return _get_array(buffer.DataAsNumpy())


def _get_operator_name(code: Any) -> str:
    name = _OPERATORS.get(code.BuiltinCode(), f"op number {code.BuiltinCode()}")
    return f"custom op {code.CustomCode()!r}" if name == "CUSTOM" else name


def _parse_options(operator: Any) -> Any:
    table, name = operator.BuiltinOptions(), _OPTIONS.get(operator.BuiltinOptionsType(), "")
    if table is None or not hasattr(tflite, name):
        return None
    options = getattr(tflite, name)()
    options.Init(table.Bytes, table.Pos)
    return options
