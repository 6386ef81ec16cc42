"""The interface of one tier's model, and its ONNX Runtime implementation."""

import os
import sys
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, Protocol

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.runtime.artifact.manifest import Artifact, Tier
from tcc.runtime.inference.exit_rule import UNREACHABLE_THRESHOLD, Floats, Integers
from tcc.runtime.inference.unknown import (
    DETECTOR_FILE,
    Detector,
    Int8Rows,
    UnknownScores,
    compute_unknown_scores,
    deserialize_detector,
)

# The names of a graph's inputs and outputs. An exit's outputs are "NAME.logits" and so on.
INPUT, THRESHOLDS, HANDOFF = "input", "thresholds", "handoff"
LOGITS, PROBABILITIES, ROWS = "logits", "probabilities", "rows"
FEATURES = "unknown:features"  # the detector's input
BATCH_SIZE_KEY = "events_at_once"  # in its metadata: a batch size that keeps tensors small

_LOG_LEVEL_ERROR = 3


@frozen(eq=False)
class TierOutputs:
    """Holds a tier's output tensors. An event's values after its accepting exit are undefined."""

    logits: Floats  # (exits, events, classes), before calibration
    probabilities: Floats  # the same shape, calibrated
    handoff: NDArray[Any] | None  # (events, values), for the next tier
    features: Int8Rows | None = None  # of the device tier, in a build with `unknown`
    unknown_scores: UnknownScores | None = None  # likewise
    # Each event's index into the tensors, if events with equal inputs share one. See `expand_rows`.
    inverse: NDArray[np.intp] | None = None

    def expand_rows(self, values: NDArray[Any], axis: int = 0) -> NDArray[Any]:
        """Return `values`, whose `axis` follows the tensors' rows, with a row for each event."""
        return values if self.inverse is None else values.take(self.inverse, axis, mode="wrap")

    def select_handoff(self, events: NDArray[np.intp]) -> NDArray[Any]:
        assert self.handoff is not None
        return self.handoff.take(events if self.inverse is None else self.inverse[events], axis=0)

    def get_prototype_groups(self) -> NDArray[np.intp]:
        """Return each event's class at the first exit, or 0 if the tier has no exit."""
        if not len(self.probabilities):
            return np.zeros(self.probabilities.shape[1], np.intp)
        return np.asarray(self.probabilities[0].argmax(axis=1))


class TierModel(Protocol):
    def run(self, inputs: NDArray[Any], thresholds: Integers) -> TierOutputs:
        """Run the tier. It may skip later exits for events that `thresholds` accept earlier."""


class OnnxTier:
    """Runs a tier's graph with ONNX Runtime. If `threads` is 0, it uses one thread per core."""

    def __init__(self, graph: bytes, exits: Sequence[str], threads: int = 0) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # else it reports usage to Microsoft
        import onnxruntime  # a firmware build does not need it

        options = onnxruntime.SessionOptions()
        if not threads and (core_count := count_available_cores()) < (os.cpu_count() or 1):
            threads = core_count  # ONNX Runtime's default ignores the process's CPU affinity
        options.intra_op_num_threads = threads
        options.log_severity_level = _LOG_LEVEL_ERROR
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Without this, int8 sums saturate on x86 processors that lack VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._exits = tuple(exits)
        self._output_names = [output.name for output in self._session.get_outputs()]
        self._takes_thresholds = bool(self._session.get_overridable_initializers())
        self._batch_size = int(self._session.get_modelmeta().custom_metadata_map[BATCH_SIZE_KEY])

    def run(self, inputs: NDArray[Any], thresholds: Integers) -> TierOutputs:
        batches = [
            self._run_batch(inputs[rows], thresholds)
            for rows in iterate_slices(len(inputs), self._batch_size)
        ]
        outputs = batches[0]
        if len(batches) > 1:
            outputs = {name: np.concatenate([batch[name] for batch in batches]) for name in outputs}
        shape = len(self._exits), len(inputs), thresholds.shape[1]
        logits, probabilities = (
            np.array([outputs[f"{name}.{role}"] for name in self._exits], np.float32).reshape(shape)
            for role in (LOGITS, PROBABILITIES)
        )
        return TierOutputs(logits, probabilities, outputs.get(HANDOFF), outputs.get(FEATURES))

    def _run_batch(self, inputs: NDArray[Any], thresholds: Integers) -> dict[str, NDArray[Any]]:
        """Run one batch, and expand each exit's outputs from its `ROWS` to the full batch size."""
        feed = {INPUT: inputs} | ({THRESHOLDS: thresholds} if self._takes_thresholds else {})
        outputs = dict(zip(self._output_names, self._session.run(None, feed), strict=True))
        for name, values in outputs.items():
            rows = outputs.get(f"{name.partition('.')[0]}.{ROWS}")
            if rows is not None and not name.endswith(f".{ROWS}"):
                outputs[name] = np.zeros((len(inputs), *values.shape[1:]), values.dtype)
                outputs[name][rows] = values
        return outputs


@frozen(eq=False)
class DetectingTier:
    """Adds the scores of `detector` to the outputs of a device tier's `model`."""

    model: TierModel
    detector: Detector

    def run(self, inputs: NDArray[Any], thresholds: Integers) -> TierOutputs:
        outputs, detector = self.model.run(inputs, thresholds), self.detector
        assert outputs.features is not None
        distances = detector.compute_distances(outputs.features, outputs.get_prototype_groups())
        return evolve(outputs, unknown_scores=compute_unknown_scores(distances, detector.threshold))


@frozen(eq=False)
class RepeatSkippingTier:
    """Runs `model` once for each run of consecutive equal rows, as a flood produces."""

    model: TierModel

    def run(self, inputs: NDArray[Any], thresholds: Integers) -> TierOutputs:
        rows = view_opaque_rows(inputs)
        is_new = np.concatenate([[True], rows[1:] != rows[:-1]])
        if is_new.all():
            return self.model.run(inputs, thresholds)
        outputs = self.model.run(inputs.compress(is_new, axis=0), thresholds)
        return evolve(outputs, inverse=is_new.cumsum() - 1)


def load_detector(artifact: Artifact) -> Detector | None:
    has_detector = artifact.manifest.unknown is not None
    return deserialize_detector(artifact.read_file(DETECTOR_FILE)) if has_detector else None


def load_onnx_tier(artifact: Artifact, tier: Tier, threads: int = 0) -> TierModel:
    """Load the graph of `tier`. A machine needs only the files of the tiers that it runs."""
    model = OnnxTier(artifact.read_file(tier.model), tier.exits, threads)
    detector = load_detector(artifact) if tier.name == "device" else None
    return DetectingTier(model, detector) if detector else model


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def create_unreachable_thresholds(exit_count: int, class_count: int) -> Integers:
    return np.full((exit_count, class_count), UNREACHABLE_THRESHOLD, np.int32)


def view_opaque_rows(matrix: NDArray[Any]) -> NDArray[np.void]:
    """Return each row of `matrix` as one value, which NumPy compares bytewise."""
    return np.ascontiguousarray(matrix).view(f"V{prod(matrix.shape[1:]) * matrix.itemsize}")[:, 0]


def iterate_slices(row_count: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, row_count, step))
