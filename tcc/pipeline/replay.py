"""Compares the firmware's verdicts on a capture with the host's, event by event."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.backends.firmware.client import connect
from tcc.backends.firmware.extractor.replay import ReplayResult, find_mismatches, replay_capture
from tcc.pipeline.builds import Build, load_build
from tcc.runtime.artifact.manifest import FEATURES_FILE
from tcc.runtime.board.protocol import UNDECIDED
from tcc.runtime.errors import TccError
from tcc.runtime.inference.unknown import Distances
from tcc.runtime.inputs.batch import find_unusable_events
from tcc.runtime.inputs.flow_statistics import FlowFeatures
from tcc.runtime.traffic.capture import group_series
from tcc.runtime.traffic.discovery import collect_captures
from tcc.runtime.traffic.extraction import format_events
from tcc.runtime.traffic.options import FlowOptions

SessionRow = dict[str, Any]  # both predictions for a session, whether they agree, and its endpoints
_OUTDATED_FRONT_END = (
    "has the front end of an earlier tcc, which does not reassemble TCP, drop duplicates or open "
    "tunnels as the host does: build it again"
)


@frozen
class ReplayComparison:
    """Holds the firmware's and the host's verdicts on one capture, or a series of rotated files."""

    event_name: str  # "session" or "flow"
    packet_count: int
    rows: list[SessionRow]
    warnings: list[str]


def compare_captures(
    directory: Path, capture: Path, port: str | None, on_packets_sent: Callable[[int], None]
) -> Iterator[ReplayComparison]:
    """Compare firmware and host verdicts per capture. If `port` is None, emulate the board."""
    build = load_build(directory)
    device = build.load_device_firmware()
    if not device or not device.record.target.is_microcontroller:
        raise TccError(
            f"{directory} has no firmware: its device is not a microcontroller. `tcc edge` runs a "
            "Linux build on a capture"
        )
    features = device.program.features
    if not features or not (options := features.extractor):
        raise TccError(
            f"{directory} cannot replay packets: replay requires a build trained on sessions, "
            "packet sequences or flows from captures"
        )
    is_flow = isinstance(options, FlowOptions)
    if is_flow and "board/flow_commands.c" not in build.manifest.files:
        raise TccError(
            f"{directory} cannot replay packets: its firmware has no flow front end. Build it "
            "again, with `slots` in `flows(...)` if memory is short"
        )
    event_name = "flow" if is_flow else "session"
    files = collect_captures([capture])
    # The `decapsulate` option was added together with reassembly and duplicate detection.
    session_options = json.loads(build.read_file(FEATURES_FILE)).get("extractor")
    is_outdated = session_options is not None and "decapsulate" not in session_options
    warnings, thresholds = list(files.warnings), build.manifest.get_threshold_array()
    with connect(directory, device.record.target, port) as client:
        for group in group_series(files.paths, keep_order=True):
            paths = [files.paths[index] for index in group]
            result = replay_capture(client, paths, options, on_packets_sent)
            warnings += _list_warnings(result, paths, event_name)
            inputs = result.sessions.samples
            if isinstance(features, FlowFeatures):
                inputs = features.scale_inputs(features.encode_samples(inputs))
            expected = device.compute_outputs(inputs, thresholds)
            distances = device.compute_distances(inputs)
            rows = list(_compare_sessions(build, result, expected, distances, paths, event_name))
            if is_outdated and not all(row["agrees"] for row in rows):
                warnings.append(f"{directory} {_OUTDATED_FRONT_END}")
                is_outdated = False  # one warning is enough
            yield ReplayComparison(event_name, result.sessions.tally.packet_count, rows, warnings)
            warnings = []


def _list_warnings(result: ReplayResult, paths: Sequence[Path], event_name: str) -> Iterator[str]:
    path = f"{paths[0]} to {paths[-1].name}" if len(paths) > 1 else paths[0]
    yield from result.warnings
    if not len(result.sessions.events):
        yield f"{path} has no {event_name} in {result.sessions.tally.describe()}"
    if result.altered_count:
        yield (
            f"{path} overflows the firmware's {result.slot_count} slots: {result.altered_count:,} "
            f"of its {event_name}s were cut or split, and differ from those of `tcc classify`. "
            "Raise `slots` in the spec"
        )


def _compare_sessions(
    build: Build,
    result: ReplayResult,
    expected: NDArray[np.int8],
    distances: Distances | None,
    paths: Sequence[Path],
    event_name: str,
) -> Iterator[SessionRow]:
    classes, events = build.classes, result.sessions.events

    def get_class(output: Sequence[int]) -> str | None:
        """Return the class that `output` predicts, or None if no device exit accepted it."""
        logits, exit_byte = output[: len(classes)], output[len(classes) :][:1]
        return None if UNDECIDED in exit_byte else classes[int(np.argmax(logits))]

    verdicts = {verdict.number: verdict for verdict in result.verdicts}
    mismatches = set(find_mismatches(result.verdicts, expected, len(classes)))
    is_rejected = find_unusable_events(build.features, events["damage"], len(events))
    rule, host_distances = build.manifest.unknown, [None] * len(events)
    if rule and distances is not None:
        is_rejected, host_distances = is_rejected | (distances > rule.threshold), distances.tolist()
    for number, rejection in enumerate(zip(is_rejected.tolist(), host_distances, strict=True)):
        if (item := verdicts.get(number)) and (item.is_rejected, item.distance) != rejection:
            mismatches.add(number)
    columns = {name: values.tolist() for name, values in format_events(events).items()}
    file_indices = events["file_index"].copy()
    for number in sorted(mismatches | set(range(len(events)))):
        verdict, is_on_host = verdicts.get(number), number < len(events)
        file_index = int(file_indices[number]) if is_on_host else len(paths) - 1
        yield {
            "file": str(paths[file_index]),
            event_name: number - int(np.searchsorted(file_indices, file_index)),
            "class": verdict and get_class(verdict.scores) and classes[verdict.label],
            "host_class": get_class(expected[number].tolist()) if is_on_host else None,
            "rejected": verdict and verdict.is_rejected,
            **({"unknown": verdict and (verdict.distance or 0) > rule.threshold} if rule else {}),
            "agrees": number not in mismatches,
            "cause": verdict and verdict.cause,
            **{name: values[number] for name, values in columns.items() if is_on_host},
        }
