"""Constructs an agent from its settings, and runs it until the input ends or a signal arrives."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from tcc.runtime.agent.agent import Agent
from tcc.runtime.agent.deployment import Deployment
from tcc.runtime.agent.manifest_watcher import ManifestWatcher, TunedManifest
from tcc.runtime.agent.outputs import AgentOutputs
from tcc.runtime.agent.settings import AgentSettings
from tcc.runtime.agent.source import EventReader
from tcc.runtime.agent.statistics import InputCounts
from tcc.runtime.artifact.manifest import Artifact
from tcc.runtime.errors import TccError
from tcc.runtime.malloc import M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, tune_malloc
from tcc.runtime.native.library import LibraryCompiler, read_library
from tcc.runtime.offload.address import parse_addresses
from tcc.runtime.service import handle_stop_signals, log_to_stderr, serve_metrics

_SIGNAL_EXIT_BASE = 128  # a shell adds the number of the signal that ended a program
# Polars reads these at import. Its threads and their heaps cost memory, and do not speed up small
# chunks of a table.
_SMALL_POLARS = {"POLARS_MAX_THREADS": "1", "_RJEM_MALLOC_CONF": "narenas:1,muzzy_decay_ms:0"}

log = logging.getLogger(__name__)


def run_agent(
    build: Path,
    inputs: Sequence[Path],
    settings: AgentSettings,
    compile_library: LibraryCompiler | None = None,
) -> int:
    """Run the agent on `inputs`. Return 0, or 128 + the signal number if a file is left unread."""
    _check_settings(settings)
    watcher = ManifestWatcher(build)
    brokers = () if settings.mode == "local" else parse_addresses(settings.broker)
    artifact = Artifact(build, watcher.read_manifest())
    library = read_library(artifact, compile_library)
    is_tracking = artifact.manifest.tracking is not None  # so verdicts depend on the events' order
    source = EventReader(artifact.features, library, brokers, settings, keep_order=is_tracking)

    def load_upgrade(manifest: TunedManifest) -> Deployment:
        new_artifact = Artifact(build, manifest)
        _ = new_artifact.features  # read now, since the directory may change again
        new_library = read_library(new_artifact, compile_library)
        return Deployment(new_artifact, new_library, settings, brokers, outputs)

    def stop_agent() -> None:
        source.stop_reading()
        agent.begin_shutdown()

    with log_to_stderr(), ExitStack() as stack:
        outputs = AgentOutputs(settings, [*inputs, *artifact.list_paths()])
        deployment = Deployment(artifact, library, settings, brokers, outputs)
        agent = Agent(watcher, source, deployment, outputs, load_upgrade)
        signals = stack.enter_context(handle_stop_signals(stop_agent))
        if settings.metrics:
            from tcc.runtime.agent.metrics import AgentMetrics

            registry = stack.enter_context(serve_metrics(settings.metrics))
            registry.register(AgentMetrics(agent, source.counts))
        if settings.state:
            from tcc.runtime.agent.state.journal import open_journal

            journal = stack.enter_context(
                closing(open_journal(outputs, artifact, inputs, settings))
            )
            batches = source.open(inputs, stack, journal.progress.cursor)
            batches = journal.progress.track_batches(batches, source, agent)
        else:
            batches = source.open(inputs, stack)
        deployment.start_offloading(source.is_live)
        if source.is_stopped:
            stop_agent()
        with closing(outputs):
            agent.run(batches)
        log.info(_format_summary(agent, source.counts))
    if source.has_unread_input:
        return _SIGNAL_EXIT_BASE + signals[0]
    unreadable_count = source.counts.unreadable_rows
    if unreadable_count and not (source.is_stopped and source.is_stream):
        raise TccError(f"{unreadable_count:,} row(s) could not be read, and got no verdict")
    return 0


def _check_settings(settings: AgentSettings) -> None:
    # An EVE record shows by itself that it is an alert.
    is_destination_missing = settings.alert and not settings.alerts and settings.format != "eve"
    if is_destination_missing or (settings.alerts and not settings.alert):
        missing_option = "--alerts DESTINATION" if settings.alert else "--alert CLASS"
        raise TccError(f"--alert and --alerts require each other: add {missing_option}")
    if settings.rotated and not settings.follow:
        raise TccError("--rotated requires --follow")
    if settings.port and settings.mode == "offload":
        reason = "the board's firmware always applies its early exits. Remove one of the options"
        raise TccError(f"--port cannot be combined with --mode offload: {reason}")


def _format_summary(agent: Agent, inputs: InputCounts) -> str:
    counts = agent.outputs.counts
    parts = [
        f"{counts.events:,} events: {counts.offloaded:,} offloaded, {counts.rejected:,} rejected, "
        f"{counts.fallbacks:,} fell back"
    ]
    if inputs.tally.packet_count or inputs.dropped_packets:
        parts.append(inputs.tally.describe())
    if inputs.dropped_packets:
        parts.append(f"The kernel dropped {inputs.dropped_packets:,} more")
    if inputs.tally.evicted_count:
        parts.append(f"{inputs.tally.evicted_count:,} conversations were closed early")
    if inputs.unreadable_rows:
        parts.append(f"{inputs.unreadable_rows:,} unreadable row(s) were skipped")
    if board := agent.deployment.board:
        parts.append(f"The board ran {board.event_count:,} events")
    if alerts := agent.outputs.alerts:
        parts.append(
            f"Alerts: {alerts.sent_count:,} sent, {alerts.lost_count:,} lost, "
            f"{alerts.suppressed_count:,} suppressed because the event was rejected"
        )
    if writer := agent.outputs.rejected_writer:
        parts.append(f"Rejected events: {writer.saved_count:,} kept, {writer.dropped_count:,} not")
    return ". ".join(parts)


def limit_memory_use() -> None:
    """Configure Polars and malloc for low memory use, unless the process has imported Polars."""
    if "polars" in sys.modules:
        return
    os.environ.update(_SMALL_POLARS | dict(os.environ))
    # Batches' arrays vary in size, which would fragment the heap.
    tune_malloc({M_MMAP_THRESHOLD: 2 << 20, M_TRIM_THRESHOLD: 8 << 20})
