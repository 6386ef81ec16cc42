"""Verifies a model's Arm code against the integer reference, and measures its cost."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.backends.c.constant_rows import PADDING_VALUE
from tcc.backends.firmware.board_emulator import BoardEmulator
from tcc.backends.firmware.emulator import Emulator
from tcc.backends.firmware.image import FLASH_START
from tcc.backends.firmware.link import LinkedFirmware
from tcc.backends.firmware.unknown import compute_reference_distances, create_worst_case_ranges
from tcc.backends.targets.families import get_cpu_profile
from tcc.compiler.quantization.chain import Int8Cascade, run_cascade
from tcc.compiler.quantization.model import Int8Model
from tcc.compiler.quantization.reference import run_reference
from tcc.dsl.settings import Target
from tcc.runtime.board.client import Client
from tcc.runtime.errors import TccError
from tcc.runtime.inference.exit_rule import UNREACHABLE_THRESHOLD
from tcc.runtime.inference.unknown import Detector

if TYPE_CHECKING:
    from tcc.backends.firmware.cycle_counter import CallMeasurement

Int8Rows = NDArray[np.int8]
TIMED_INPUT_COUNT = 32


@frozen
class VerifiedModel:
    inputs: Int8Rows
    outputs: Int8Rows
    worst: "CallMeasurement"
    mean_cycles: int | None
    exit_cycles: tuple[int, ...]  # a cascade's mean to each exit, and then past all exits


def verify_model(
    model: Int8Model | Int8Cascade,
    emulator: Emulator,
    typical_inputs: Int8Rows,
    detector: Detector | None = None,
) -> VerifiedModel:
    """Verify the Arm code on `typical_inputs` and on boundary inputs, and time it.

    A cascade is also verified and timed at each exit, regardless of its thresholds. Its worst-case
    cycles and peak stack are those of an input that no exit decides. With a `detector`, each
    output is followed by the 4 bytes of its distance.
    """
    boundary_inputs = make_boundary_inputs(typical_inputs.shape[1])
    inputs = np.concatenate([typical_inputs, boundary_inputs])
    if isinstance(model, Int8Model):
        expected = run_reference(model, inputs)
    else:
        expected = run_cascade(model, inputs)
    if detector:
        network = model if isinstance(model, Int8Model) else model.chain
        distances = compute_reference_distances(network, detector, inputs)
        expected = np.hstack([expected, distances.astype("<u4")[:, None].view(np.int8)])
    check_outputs("the Arm code", emulator.run_batch(inputs), expected)
    # An int8_t pointer may have any alignment.
    misaligned_emulator = evolve(emulator, misalignment=1)
    subject = "the Arm code, at odd addresses,"
    check_outputs(subject, misaligned_emulator.run_batch(inputs[-2:]), expected[-2:])
    if isinstance(model, Int8Model):
        return VerifiedModel(inputs, expected, *_time_model(emulator, typical_inputs, detector), ())

    timings = []
    for thresholds, patched_emulator in _force_each_exit(model, emulator):
        forced_outputs = run_cascade(evolve(model, thresholds=thresholds), boundary_inputs)
        distance_bytes = expected[-len(boundary_inputs) :, forced_outputs.shape[1] :]
        forced_outputs = np.hstack([forced_outputs, distance_bytes])
        check_outputs("the Arm code", patched_emulator.run_batch(boundary_inputs), forced_outputs)
        timings.append(_time_model(patched_emulator, typical_inputs, detector))
        emulator.stack_bytes = max(emulator.stack_bytes, patched_emulator.stack_bytes)
    exit_cycles = tuple(mean_cycles or worst_call.cycles for worst_call, mean_cycles in timings)
    worst_call = max((worst_call for worst_call, _ in timings), key=lambda call: call.cycles)
    return VerifiedModel(inputs, expected, worst_call, None, exit_cycles)


def make_unpadded_inputs(input_bytes: int) -> Int8Rows:
    """Return three rows without trailing padding: uniform, random extremes, and all 127."""
    rng = np.random.default_rng(0)
    uniform_row = rng.integers(-128, 128, input_bytes)
    extreme_row = rng.choice([-128, 127], input_bytes)
    inputs = np.array([uniform_row, extreme_row, np.full(input_bytes, 127)], np.int8)
    inputs[:, -1] = 127
    return inputs


def make_boundary_inputs(input_bytes: int) -> Int8Rows:
    """Return `make_unpadded_inputs`, plus its first row padded from 4 different byte offsets."""
    full_rows = make_unpadded_inputs(input_bytes)
    lengths = np.array([0, 1, input_bytes // 2, input_bytes - 1])[:, None]
    padded_rows = np.where(np.arange(input_bytes) < lengths, full_rows[0], np.int8(PADDING_VALUE))
    return np.concatenate([full_rows, padded_rows])


def check_outputs(subject: str, actual: NDArray[Any], expected: NDArray[Any]) -> None:
    differences = np.argwhere(actual != expected)
    if len(differences):
        row, column = differences[0]
        raise TccError(
            f"{subject} differs from the integer reference on {len(set(differences[:, 0]))} of "
            f"{len(actual)} inputs: value {column} of input {row} is {actual[row, column]}, not "
            f"{expected[row, column]}. This is a bug in tcc or in the C compiler"
        )


def _time_model(
    emulator: Emulator, inputs: Int8Rows, detector: Detector | None
) -> tuple["CallMeasurement", int | None]:
    """Return the slowest call, and the mean cycles on a sample of `inputs` (None if empty)."""
    calls = [emulator.measure_call(row) for row in sample_by_length(inputs, TIMED_INPUT_COUNT)]
    if detector and detector.group_count > 1:
        emulator = _patch_table(emulator, "prototype_ranges", create_worst_case_ranges(detector))
    unpadded_calls = [emulator.measure_call(row) for row in make_unpadded_inputs(inputs.shape[1])]
    family = get_cpu_profile(emulator.target).family
    if not family.allows_unaligned_access and any(call.unaligned_cycles for call in unpadded_calls):
        cause = f"{emulator.entry} makes unaligned memory accesses, which fault on `cpu`"
        raise TccError(f"{cause} {emulator.target.cpu}. This is a bug in tcc or in the C compiler")
    mean_cycles = round(np.mean([call.cycles for call in calls])) if calls else None
    return max(unpadded_calls + calls, key=lambda call: call.cycles), mean_cycles


def sample_by_length(inputs: Int8Rows, count: int) -> Int8Rows:
    """Return `count` inputs at even quantiles of unpadded length, which determines latency."""
    if len(inputs) <= count:
        return inputs
    is_padding = np.cumprod(inputs[:, ::-1] == PADDING_VALUE, axis=1, dtype=np.uint8)
    ranks = (2 * np.arange(count) + 1) * len(inputs) // (2 * count)
    return inputs[np.argsort(is_padding.sum(axis=1), kind="stable")[ranks]]


def sum_cycles_by_layer(call: "CallMeasurement", layers: Mapping[str, str]) -> Counter[str]:
    """Return each layer's cycles. `layers` maps C functions to layers; others are omitted."""
    cycles: Counter[str] = Counter()
    for function, function_cycles in call.cycles_by_function.items():
        # gcc names its specialised copies with a suffix, such as `function.constprop.0`.
        if layer := layers.get(function.partition(".")[0]):
            cycles[layer] += function_cycles
    return cycles


def verify_firmware(
    firmware: LinkedFirmware, target: Target, inputs: Int8Rows, expected: Int8Rows
) -> None:
    """Boot the flash image in the board emulator, and check its outputs and its stack usage."""
    board = BoardEmulator(firmware.image, target)
    client = Client(board, firmware.image.flash)
    outputs = np.zeros_like(expected)  # a cascade does not send the zeros that follow a verdict
    for output, response in zip(outputs, map(client.classify, inputs), strict=True):
        output[: len(response.output)] = response.output
        if response.distance is not None:
            output[-4:] = np.array([response.distance], "<u4").view(np.int8)
    check_outputs("the firmware", outputs, expected)
    if (used_bytes := board.stack_bytes) > (limit := firmware.stack_bytes):
        raise TccError(f"firmware stack usage must be at most {limit} bytes, got {used_bytes}")


def _force_each_exit(
    cascade: Int8Cascade, emulator: Emulator
) -> Iterator[tuple[NDArray[np.int64], Emulator]]:
    """Yield (thresholds, patched emulator) pairs that force each exit in turn, then no exit."""
    if not (exit_count := len(cascade.thresholds)):
        yield cascade.thresholds, emulator
        return
    for exit_index in range(exit_count + 1):
        thresholds = np.full_like(cascade.thresholds, UNREACHABLE_THRESHOLD)
        thresholds[exit_index : exit_index + 1] = 0
        yield thresholds, _patch_table(emulator, "thresholds", thresholds.astype("<u4").tobytes())


def _patch_table(emulator: Emulator, name: str, table: bytes) -> Emulator:
    """Return an emulator whose flash has `table` at the model's symbol that ends in `name`."""
    image = emulator.image
    start = image.symbols[emulator.entry.removesuffix("run") + name] - FLASH_START
    flash = image.flash[:start] + table + image.flash[start + len(table) :]
    return evolve(emulator, image=evolve(image, flash=flash))
