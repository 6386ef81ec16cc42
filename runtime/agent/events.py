"""A batch of events that await verdicts, and their JSON output."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.runtime.agent.settings import AgentSettings
from tcc.runtime.artifact.manifest import Manifest
from tcc.runtime.inference.verdicts import Verdicts, build_origin_fields, build_verdict_fields
from tcc.runtime.inputs.batch import InputBatch
from tcc.runtime.inputs.features import Features
from tcc.runtime.native.library import Library
from tcc.runtime.native.lines import FlowNameField, JsonField, JsonObject, LineFormatter, Lines
from tcc.runtime.traffic.fields import ConstantField
from tcc.runtime.traffic.frames import Records

MAX_BATCH_EVENTS = 8192


@frozen(eq=False)
class EventBatch:
    ids: NDArray[np.int64]  # as `tcc classify` counts them
    path: Path
    read_time: float  # by the monotonic clock
    captured: Records | None  # endpoints and times
    flows: NDArray[np.object_] | None  # the flow identifiers in a table
    batch: InputBatch | None  # the features, until they are no longer needed
    is_unusable: NDArray[np.bool_]  # incomplete, so rejected regardless of the prediction
    features: Features | None = None  # of the build that encoded `batch`

    def __len__(self) -> int:
        return len(self.ids)

    def select_rows(self, rows: NDArray[Any]) -> "EventBatch":
        """Return the events at the indices `rows`, which must be sorted."""
        if len(rows) == len(self):
            return self
        return evolve(
            self,
            ids=self.ids[rows],
            captured=None if self.captured is None else self.captured.take(rows),
            flows=None if self.flows is None else self.flows[rows],
            is_unusable=self.is_unusable[rows],
            batch=self.batch and self.batch.select_rows(rows),
        )


class VerdictFormatter:
    """Formats verdicts as JSON lines, in one reused buffer. It is not thread-safe."""

    def __init__(self, library: Library, settings: AgentSettings) -> None:
        self._formatter, self._settings = LineFormatter(library), settings

    def format_verdicts(
        self,
        manifest: Manifest,
        events: EventBatch,
        verdicts: Verdicts,
        is_fallback: bool,
        is_alert: NDArray[np.bool_] | None = None,
    ) -> Lines:
        """Return a line per event: the `tcc classify` fields, flow, time, latency and fallback."""
        origin = build_origin_fields(events.path, events.captured, self._settings.community_id_seed)
        time_ns = time.time_ns()
        fields: JsonObject = {
            "id": events.ids,
            **build_verdict_fields(manifest, verdicts),
            **origin,
            "flow": _build_flow_field(events),
            "time": ConstantField(round(time_ns / 1e9, 6)),
            "latency": ConstantField(round(time.monotonic() - events.read_time, 6)),
            "fallback": ConstantField(is_fallback),
        }
        if self._settings.format == "eve":
            from tcc.runtime.agent import eve

            alerts = eve.build_alert_field(manifest.classes, verdicts, is_alert)
            fields = eve.build_eve_fields(fields, events.captured, events.path, alerts, time_ns)
        return self._formatter.format_lines(fields, len(events))


def _build_flow_field(events: EventBatch) -> JsonField:
    if events.captured is not None:
        return FlowNameField(events.captured)
    return ConstantField(None) if events.flows is None else events.flows
