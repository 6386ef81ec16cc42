"""Runs the device's tier on a microcontroller, at the other end of a serial port."""

import logging
import re
import time
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.artifact.manifest import Artifact
from tcc.runtime.board.client import ClassifyResponse, Client, open_port
from tcc.runtime.board.protocol import compute_confidences, parse_outputs
from tcc.runtime.errors import TccError
from tcc.runtime.inference.exit_rule import MAX_SCORE
from tcc.runtime.inference.unknown import compute_unknown_scores
from tcc.runtime.inference.verdicts import Verdicts

FIRMWARE_FILE = "firmware.bin"
RETRY_SECONDS = 10.0
BASE_TIMEOUT_SECONDS = 1.0
MAX_SLOWDOWN = 20  # of a board that fell back to its internal oscillator

_TierResult = tuple[Verdicts, NDArray[Any] | None]  # with the tensor to offload

log = logging.getLogger(__name__)


class SerialGateway:
    """Runs the device tier on the board at `port`. The constructor raises if it cannot connect."""

    def __init__(self, artifact: Artifact, port: str) -> None:
        manifest, self._port = artifact.manifest, port
        if FIRMWARE_FILE not in manifest.files:
            raise TccError(f"--port needs a build with firmware, and {artifact.folder} has none")
        if not manifest.is_cascade:
            raise TccError("--port needs a cascade: for a single model, use `tcc replay --port`")
        self.event_count = 0
        self._firmware_image, self._features = artifact.read_file(FIRMWARE_FILE), artifact.features
        self._firmware = manifest.tiers[0].details["firmware"]
        self._class_count, self._exit_count = len(manifest.classes), len(manifest.tiers[0].exits)
        self._has_later_tier, self._unknown_rule = len(manifest.tiers) > 1, manifest.unknown
        self._exponential_tables = _read_exponential_tables(artifact)
        self._resources, self._disconnect_time = ExitStack(), 0.0
        self._client: Client | None = self._connect_board()

    def run_tier(self, inputs: NDArray[Any]) -> _TierResult | None:
        """Return the board's verdicts and the tensor to offload, or None while disconnected."""
        if not self._client and time.monotonic() - self._disconnect_time < RETRY_SECONDS:
            return None
        try:
            client = self._client or self._connect_board()
            rows = self._features.quantize_inputs(inputs, **self._firmware["input"])
            responses = [client.classify(row) for row in rows]
        except (TccError, OSError) as error:
            if self._client:
                log.warning(
                    f"board on {self._port} disconnected, so the host runs its tier: {error}"
                )
            self.close()
            self._client, self._disconnect_time = None, time.monotonic()
            return None
        if not self._client:
            log.info(f"board on {self._port} reconnected")
        self._client, self.event_count = client, self.event_count + len(inputs)
        return self._decode_verdicts(responses)

    def close(self) -> None:
        self._resources.close()

    def _connect_board(self) -> Client:
        latency_seconds = self._firmware["measured"]["latency_seconds"]
        timeout_seconds = BASE_TIMEOUT_SECONDS + MAX_SLOWDOWN * latency_seconds
        with ExitStack() as stack:
            transport = stack.enter_context(open_port(self._port))
            client = Client(transport, self._firmware_image, timeout_seconds)
            self._resources = stack.pop_all()
        return client

    def _decode_verdicts(self, responses: list[ClassifyResponse]) -> _TierResult:
        outputs = [response.output for response in responses]
        result = parse_outputs(outputs, self._class_count, self._exit_count)
        verdicts = Verdicts.allocate_rows(len(outputs))
        verdicts.predicted[:] = result.logits.argmax(axis=1)
        verdicts.exit[:], verdicts.rejected[:] = result.exit_indices, result.is_undecided
        for index, table in enumerate(self._exponential_tables):
            rows = result.exit_indices == index
            verdicts.confidence[rows] = compute_confidences(result.logits[rows], table) / MAX_SCORE
        if rule := self._unknown_rule:
            distances = np.array([response.distance for response in responses])
            verdicts.unknown_score[:] = compute_unknown_scores(distances, rule.threshold)
        has_handoff = self._has_later_tier and result.is_undecided.any()
        return verdicts, result.activations if has_handoff else None


def _read_exponential_tables(artifact: Artifact) -> NDArray[np.int64]:
    """Return each exit's table of exponentials, parsed from the firmware's C source."""
    path = next(path for path in artifact.manifest.files if path.endswith("_thresholds.c"))
    match = re.search(rb"_exponentials\[\w+\]\[256\] = ([\s\d{},]+);", artifact.read_file(path))
    return np.array(re.findall(rb"\d+", match[1]) if match else [], np.int64).reshape(-1, 256)
