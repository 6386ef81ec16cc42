"""A graph with its float weights, and their safetensors serialization."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from tcc.compiler.ir.graph import Graph
from tcc.compiler.ir.ops import WeightRole
from tcc.runtime.errors import TccError

FORMAT_VERSION = "1"
BATCH_NORM_EPSILON = 1e-3

Floats = NDArray[np.float32]
Weights = dict[str, dict[str, Floats]]
Range = tuple[float, float]
Ranges = Mapping[str, Range]  # the real range of each int8 tensor


@frozen
class FloatModel:
    """A graph with weights. `weights[node][role]` has the shape that the node's op declares."""

    graph: Graph
    weights: Weights = field(repr=False)

    def __attrs_post_init__(self) -> None:
        shapes = {
            name: {role: array.shape for role, array in arrays.items()}
            for name, arrays in self.weights.items()
        }
        if shapes != self.graph.weight_shapes:
            raise ValueError(f"weights have shapes {shapes}, expected {self.graph.weight_shapes}")


def create_weights(graph: Graph, factory: Callable[[WeightRole, tuple[int, ...]], Any]) -> Weights:
    """Return the weights of `graph`, calling `factory(role, shape)` for each array in order."""
    return {
        name: {role: factory(role, shape) for role, shape in shapes.items()}
        for name, shapes in graph.weight_shapes.items()
    }


def encode_weights(model: FloatModel) -> bytes:
    named_arrays = {
        f"{node}/{role}": np.ascontiguousarray(array)
        for node, arrays in model.weights.items()
        for role, array in arrays.items()
    }
    return save(named_arrays, metadata={"format_version": FORMAT_VERSION})


def decode_weights(graph: Graph, data: bytes) -> FloatModel:
    weights: Weights = {}
    try:
        for name, array in load(data).items():
            node, _, role = name.rpartition("/")
            weights.setdefault(node, {})[role] = array
        # safetensors exposes metadata only for a file on disk.
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        version = header.get("__metadata__", {}).get("format_version")
        if version != FORMAT_VERSION:
            raise ValueError(f"format_version must be {FORMAT_VERSION}, got {version}")
        return FloatModel(graph, weights)
    except (SafetensorError, ValueError) as error:
        raise TccError(f"cannot load the weights: {error}") from error


def build_averaging_matrix(input_length: int, output_length: int) -> Floats:
    """Return the (input_length, output_length) matrix of adaptive average pooling."""
    source, target = np.ogrid[:input_length, :output_length]
    is_overlap = (source + 1) * output_length > target * input_length
    is_overlap &= source * output_length < (target + 1) * input_length
    matrix: Floats = (is_overlap / is_overlap.sum(axis=0)).astype(np.float32)
    return matrix
