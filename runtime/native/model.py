"""Runs a device tier in a build's shared library: all of an int8 one, or a float one's scaling."""

import ctypes
from functools import partial
from threading import Lock
from typing import Any

import numpy as np
from attrs import evolve, fields, frozen
from numpy.typing import NDArray

from tcc.runtime.artifact.manifest import Artifact
from tcc.runtime.inference.exit_rule import Integers
from tcc.runtime.inference.tier_model import (
    DetectingTier,
    OnnxTier,
    TierModel,
    TierOutputs,
    load_detector,
    load_onnx_tier,
)
from tcc.runtime.inference.unknown import compute_unknown_scores
from tcc.runtime.native.kernels import select_isa
from tcc.runtime.native.library import Library
from tcc.runtime.native.pool import InstancePool

_MIN_CHUNK_MACS = 100_000_000  # a few milliseconds, which amortize a thread's overhead


@frozen(kw_only=True)
class TierProperties:
    """Describes the tier. The library exports these fields as int64, in this order."""

    raw_size: int  # the values in an event's raw inputs
    is_raw_float: int  # a table's raw inputs are float32, and others are uint8
    input_size: int
    is_cascade: int
    exit_count: int
    class_count: int
    handoff_size: int
    unknown_threshold: int  # -1 without a detector
    subgraph_count: int
    macs: int


class _TierInstance:
    """Holds a copy of the library, with the instruction set of every subgraph selected."""

    def __init__(self, library: Library) -> None:
        instance, names = library.load_instance(), [field.name for field in fields(TierProperties)]
        values = (ctypes.c_int64 * len(names)).in_dll(instance, "tcc_tier_properties")
        self.properties = TierProperties(**dict(zip(names, values, strict=True)))
        for index in range(self.properties.subgraph_count):
            self.isa = select_isa(instance, get_subgraph_symbol(index))
        self.run = instance["tcc_run_tier"]
        self.run.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
        self.run.restype = None


class NativeTier:
    """Runs the library's tier on raw inputs, from any thread. `threads` = 0 uses every core."""

    def __init__(self, library: Library, threads: int = 0) -> None:
        self._pool = InstancePool(partial(_TierInstance, library), threads)
        [instance] = self._pool.idle_instances
        self.properties, self.isa = instance.properties, instance.isa

    def run(self, inputs: NDArray[Any], thresholds: Integers) -> TierOutputs:
        raw_type = np.float32 if self.properties.is_raw_float else np.uint8
        return self._run_batch(_check_rows(inputs, raw_type, self.properties.raw_size), thresholds)

    def run_quantized(self, inputs: NDArray[np.int8], thresholds: Integers) -> TierOutputs:
        """Run the tier on the model's int8 input tensors."""
        return self._run_batch(_check_rows(inputs, np.int8, self.properties.input_size), thresholds)

    def _run_batch(self, inputs: NDArray[Any], thresholds: Integers) -> TierOutputs:
        tier, count = self.properties, len(inputs)
        thresholds = np.ascontiguousarray(thresholds, np.int32)
        thresholds = thresholds.reshape(tier.exit_count, tier.class_count)
        logits = probabilities = np.zeros((tier.exit_count, count, tier.class_count), np.float32)
        if tier.is_cascade:  # a single model's logits are internal
            logits = np.zeros(probabilities.shape, np.float32)
        handoff = np.zeros((count, tier.handoff_size), np.int8)
        distances = np.empty(count, np.uint32)
        arrays = inputs, thresholds, logits, probabilities, handoff, distances
        addresses = map(_get_address, arrays)
        batch = (ctypes.c_size_t * 8)(*addresses, count, inputs.dtype == np.int8)  # `struct batch`
        max_chunk_count = count * tier.macs // _MIN_CHUNK_MACS
        self._pool.run_chunks(
            lambda instance, start, end: instance.run(batch, start, end), count, max_chunk_count
        )
        scores = None
        if tier.unknown_threshold >= 0:
            scores = compute_unknown_scores(distances.astype(np.int64), tier.unknown_threshold)
        return TierOutputs(
            logits, probabilities, handoff if tier.handoff_size else None, None, scores
        )


class ScalingTier:
    """Scales raw columns in the library, and runs the rest of a float tier in ONNX Runtime.

    Rows that are equal after scaling, as most of a scan's flows are, run once per batch.
    """

    def __init__(self, artifact: Artifact, instance: ctypes.CDLL, threads: int) -> None:
        self._instance, self._features, self._lock = instance, artifact.features, Lock()
        pointer, size_type = ctypes.c_void_p, ctypes.c_size_t
        instance.tcc_scale_unique_rows.argtypes = [pointer, size_type, pointer, pointer]
        instance.tcc_scale_unique_rows.restype = size_type
        size = ctypes.c_size_t.in_dll(instance, "tcc_network_bytes").value
        graph = bytes((ctypes.c_uint8 * size).in_dll(instance, "tcc_network"))
        network = OnnxTier(graph, artifact.manifest.tiers[0].exits, threads)
        detector = load_detector(artifact)
        self._network: TierModel = DetectingTier(network, detector) if detector else network

    def run(self, inputs: NDArray[Any], thresholds: Integers) -> TierOutputs:
        inputs = _check_rows(inputs, np.float32, len(self._features.columns))
        scaled = np.empty((len(inputs), self._features.input_length), np.float32)
        inverse = np.empty(len(inputs), np.intp)
        arguments = _get_address(inputs), len(inputs), _get_address(scaled), _get_address(inverse)
        with self._lock:
            unique_count = self._instance.tcc_scale_unique_rows(*arguments)
        return evolve(self._network.run(scaled[:unique_count], thresholds), inverse=inverse)


def load_device_model(artifact: Artifact, library: Library, threads: int = 0) -> TierModel:
    """Return the device tier, which takes raw inputs. Only a float one needs ONNX Runtime."""
    device = artifact.manifest.tiers[0]
    if device.is_compiled:
        return NativeTier(library, threads)
    if hasattr(instance := library.load_instance(), "tcc_scale_unique_rows"):
        return ScalingTier(artifact, instance, threads)
    return load_onnx_tier(artifact, device, threads)


def get_subgraph_symbol(index: int) -> str:
    return f"tcc_subgraph{index + 1}"


def _get_address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def _check_rows(inputs: NDArray[Any], dtype: type[np.generic], size: int) -> NDArray[Any]:
    if inputs.dtype != dtype or inputs.size != len(inputs) * size:
        actual = f"{inputs.dtype} of shape {inputs.shape}"
        raise ValueError(f"`inputs` must be rows of {size} {np.dtype(dtype)}, got {actual}")
    return np.require(inputs, requirements=("C", "A"))
