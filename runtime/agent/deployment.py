"""Classifies events with one build: on the device, and then in this process or on its workers."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tcc.runtime.agent.events import MAX_BATCH_EVENTS, EventBatch
from tcc.runtime.agent.manifest_watcher import TunedManifest
from tcc.runtime.agent.outputs import AgentOutputs
from tcc.runtime.agent.pending_batches import OffloadContext, PendingBatches
from tcc.runtime.agent.settings import AgentSettings
from tcc.runtime.agent.statistics import DriftDetector
from tcc.runtime.artifact.manifest import Artifact
from tcc.runtime.inference.predictor import assign_later_verdicts, run_device_tier
from tcc.runtime.inference.tier_model import RepeatSkippingTier
from tcc.runtime.inference.tracking import ThresholdTracker, TrackedBatch
from tcc.runtime.inference.verdicts import Verdicts
from tcc.runtime.native.library import Library
from tcc.runtime.native.model import load_device_model
from tcc.runtime.offload.address import BrokerAddress
from tcc.runtime.offload.tiers import load_remote_tiers

if TYPE_CHECKING:  # imported only with --port or --broker
    from tcc.runtime.agent.gateway import SerialGateway
    from tcc.runtime.offload.offloader import Offloader

MAX_HANDOFF_BYTES = 4 << 20  # from one run of the device's graph
MAX_BOARD_BATCH_EVENTS = 16  # about a second of sessions on the serial line


class Deployment:
    """Holds a build's models, thresholds and connections. Close it after its last batch."""

    def __init__(
        self,
        artifact: Artifact,
        library: Library,
        settings: AgentSettings,
        brokers: Sequence[BrokerAddress],
        outputs: AgentOutputs,
    ) -> None:
        self.artifact, self.library, self._settings = artifact, library, settings
        self.board: SerialGateway | None = None
        self.offloader: Offloader[OffloadContext] | None = None
        self._manifest, self._resources, self._drift_lock = artifact.manifest, ExitStack(), Lock()
        boundary = self._manifest.tiers[0].sends
        self._brokers, self._is_shutting_down = brokers if boundary else (), False
        self._outputs = outputs.bind_build(artifact, library)
        model = load_device_model(artifact, library, settings.threads)
        self._model = RepeatSkippingTier(model) if self._manifest.tiers[0].is_compiled else model
        self._local_tiers = (
            None if self._brokers else load_remote_tiers(artifact, None, settings.threads)
        )
        event_bytes = boundary.size_bytes if boundary else 1
        self._batch_size = min(MAX_BATCH_EVENTS, MAX_HANDOFF_BYTES // event_bytes + 1)
        assert isinstance(self._manifest, TunedManifest)
        self.apply_thresholds(self._manifest)
        if settings.port:
            from tcc.runtime.agent import gateway

            board = gateway.SerialGateway(artifact, settings.port)
            self.board = self._resources.enter_context(closing(board))

    def start_offloading(self, is_live: bool) -> None:
        """Connect to any brokers. Unless `is_live`, input waits for the workers."""
        settings = self._settings
        policy = settings.get_batch_policy(is_blocking=not (self._brokers and is_live))
        if self._brokers:
            from tcc.runtime.offload import offloader, rabbit

            self._pending = PendingBatches(self._finish_batch, is_ordered=policy.blocking)
            transport = rabbit.RabbitTransport(self._manifest, self._brokers)
            arguments = self._manifest, transport, policy, self._deliver_verdicts
            self.offloader = self._resources.enter_context(offloader.Offloader(*arguments))

    @property
    def has_workers(self) -> bool:
        """Whether every later tier runs in this process, or has a worker."""
        return self.offloader is None or self.offloader.transport.has_workers

    def apply_thresholds(self, manifest: TunedManifest) -> None:
        self.manifest, mode = manifest, self._settings.mode
        self.tracker = ThresholdTracker(manifest, mode)
        expected_rates = {} if mode == "offload" else manifest.get_expected_rates()
        self.drift = DriftDetector(expected_rates, manifest.tracking)

    def get_tracking_state(self) -> dict[str, Any] | None:
        """Return the tracker's state after the batches whose verdicts have all been decided."""
        return self.tracker.export_state()

    def restore_tracking_state(self, state: dict[str, Any] | None) -> None:
        self.tracker.restore_state(state)

    def classify_events(self, events: EventBatch) -> None:
        offset = 0
        while offset < len(events):
            size = MAX_BOARD_BATCH_EVENTS if self._uses_board else self._batch_size
            rows = np.arange(offset, min(offset := offset + size, len(events)))
            self._classify_batch(events.select_rows(rows))

    def begin_shutdown(self) -> None:
        """Stop using the slow serial port, and limit the wait for the workers. Signal-safe."""
        self._is_shutting_down = True
        if self.offloader:
            self.offloader.begin_shutdown()

    def close(self, error: BaseException | None = None) -> None:
        """Wait for the pending verdicts, unless `error` is given, and close the connections."""
        self._resources.__exit__(type(error) if error else None, error, None)

    @property
    def _uses_board(self) -> bool:
        return self.board is not None and not self._is_shutting_down

    def _classify_batch(self, events: EventBatch) -> None:
        assert events.batch
        inputs, tracker = events.batch.inputs, self.tracker
        batch = tracker.start_batch(events.is_unusable)
        output = self.board.run_tier(inputs) if self.board and self._uses_board else None
        verdicts, handoff = output or run_device_tier(
            self._manifest, self._model, inputs, tracker, batch
        )
        events = events if self._outputs.needs_inputs else evolve(events, batch=None)
        rows = np.zeros(0, np.intp) if handoff is None else np.flatnonzero(verdicts.rejected)
        self._outputs.shared.counts.offloaded += len(rows)
        if self.offloader:
            if len(accepted := np.flatnonzero(~verdicts.rejected)):
                arguments = events.select_rows(accepted), verdicts.select_rows(accepted)
                self._outputs.emit_verdicts(*arguments, is_fallback=False)
            if self._pending.is_full:
                self.offloader.drain_backlog()
            context = OffloadContext(tracker, batch, verdicts, rows, events.select_rows(rows))
            self._pending.add_batch(context)
            if handoff is not None:
                fallbacks = verdicts.select_rows(rows)
                self.offloader.submit_events(context, handoff, fallbacks, tracker.thresholds)
            return
        if handoff is not None:
            assert self._local_tiers
            later_verdicts, _ = self._local_tiers.run_events(handoff, tracker.thresholds)
            assign_later_verdicts(verdicts, rows, later_verdicts)
        tracker.decide_rejections(batch, verdicts)
        if self._settings.mode == "local":
            verdicts.tier[:] = 0
        self._outputs.emit_verdicts(events, verdicts, is_fallback=False)
        self._count_rates(batch, verdicts, len(rows))

    def _deliver_verdicts(
        self, context: OffloadContext, rows: NDArray[Any], verdicts: Verdicts, is_fallback: bool
    ) -> None:
        assign_later_verdicts(context.verdicts, context.rows[rows], verdicts)
        context.has_fallback |= is_fallback
        if context.tracker.tracks_rejections and not is_fallback:
            context.is_held[rows] = verdicts.exit == len(context.tracker.thresholds) - 1
        self._emit_offloaded(context, rows[~context.is_held[rows]], is_fallback)
        self._pending.count_replies(context, len(rows))

    def _finish_batch(self, context: OffloadContext) -> None:
        batch, verdicts = context.batch, context.verdicts
        context.tracker.decide_rejections(batch, verdicts, has_fallback=context.has_fallback)
        self._emit_offloaded(context, np.flatnonzero(context.is_held), is_fallback=False)
        if not context.has_fallback:
            self._count_rates(batch, verdicts, len(context.rows))

    def _emit_offloaded(
        self, context: OffloadContext, rows: NDArray[Any], is_fallback: bool
    ) -> None:
        if len(rows):
            verdicts = context.verdicts.select_rows(context.rows[rows])
            self._outputs.emit_verdicts(context.events.select_rows(rows), verdicts, is_fallback)

    def _count_rates(self, batch: TrackedBatch, verdicts: Verdicts, offloaded_count: int) -> None:
        counts = {
            "offloaded": offloaded_count,
            "rejected": int(np.count_nonzero(verdicts.rejected)),
        }
        untracked_counts = batch.count_untracked_events(offloaded_count, verdicts.rejected)
        with self._drift_lock:
            self.drift.count_events(len(verdicts), counts, untracked_counts)
