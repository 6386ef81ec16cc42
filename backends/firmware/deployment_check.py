"""Runs a cascade as it will be deployed: the emulated firmware, and then the ONNX graphs."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tcc.backends.firmware.client import connect
from tcc.backends.firmware.emulator import Emulator
from tcc.backends.firmware.image import read_image
from tcc.backends.firmware.int8_tier import quantize_inputs
from tcc.backends.firmware.record import FirmwareRecord
from tcc.compiler.cascade.metrics import ExitOutputs, apply_thresholds
from tcc.runtime.artifact.manifest import Files, Manifest
from tcc.runtime.board.protocol import parse_outputs
from tcc.runtime.errors import TccError
from tcc.runtime.inference.predictor import run_tiers
from tcc.runtime.inference.tier_model import OnnxTier

CHECKED_EVENT_COUNT = 256


def check_deployment(
    manifest: Manifest,
    firmware: FirmwareRecord,
    files: Files,
    inputs: NDArray[Any],
    expected: ExitOutputs,
) -> None:
    """Raise `TccError` unless the deployed tiers match `expected` on a sample of `inputs`."""
    rows = np.random.default_rng(0).permutation(len(inputs))[:CHECKED_EVENT_COUNT]
    outputs = _run_firmware(firmware, files, quantize_inputs(inputs[rows], firmware.input))
    device, *remote_tiers = manifest.tiers
    class_count, exit_count = len(manifest.classes), len(device.exits)
    logits, exits, rejected, handoff = parse_outputs(outputs, class_count, exit_count)
    decisions = np.array([exits, logits.argmax(axis=1), rejected])
    thresholds = manifest.get_threshold_array()
    if remote_tiers and rejected.any():
        models = [OnnxTier(files[tier.model], tier.exits) for tier in remote_tiers]
        verdicts, _ = run_tiers(manifest, dict(enumerate(models, 1)), handoff, thresholds)
        decisions[:, rejected] = verdicts.exit, verdicts.predicted, verdicts.rejected
    is_different = decisions != apply_thresholds(expected.select_rows(rows), thresholds)
    if mismatch_count := is_different.any(axis=0).sum():
        message = "internal error: the firmware and ONNX graphs differ from the build's verdicts"
        row = rows[is_different.any(axis=0)].min()
        raise TccError(f"{message} on {mismatch_count} of {len(rows)} events, first at row {row}")


def _run_firmware(
    firmware: FirmwareRecord, files: Files, inputs: NDArray[np.int8]
) -> list[NDArray[np.int8]]:
    """Emulate the firmware on `inputs`, through its serial port if the target has a board."""
    name = "firmware.elf" if firmware.target.board else "model.elf"
    with TemporaryDirectory(prefix="tcc-") as directory:
        Path(directory, name).write_bytes(files[name])
        if firmware.target.board:
            with connect(Path(directory), firmware.target) as client:
                return [client.classify(row).output for row in inputs]
        image = read_image(Path(directory, name))
        sizes = firmware.input_bytes, firmware.output_bytes
        return list(Emulator(image, firmware.entry, *sizes, firmware.target).run_batch(inputs))
