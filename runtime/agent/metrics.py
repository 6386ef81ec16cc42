"""The agent's Prometheus metrics, read from its counters at each scrape."""

from collections.abc import Iterator, Mapping

from attrs import frozen
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from tcc.runtime.agent.agent import Agent
from tcc.runtime.agent.deployment import Deployment
from tcc.runtime.agent.outputs import AgentOutputs
from tcc.runtime.agent.statistics import DriftDetector, InputCounts
from tcc.runtime.inference.exit_rule import MAX_SCORE
from tcc.runtime.offload.offloader import OffloadCounters
from tcc.runtime.service import LATENCY_BUCKETS

PREFIX = "tcc_edge_"


@frozen(eq=False)
class AgentMetrics(Collector):
    agent: Agent
    input_counts: InputCounts

    def collect(self) -> Iterator[Metric]:
        build_ids = {self.agent.deployment.manifest.build_id: 1}
        yield _create_gauge("build_info", "The running build.", build_ids, "build_id")
        for name, description, value in self._read_counters():
            yield CounterMetricFamily(PREFIX + name, description, value)
        yield from _collect_verdict_metrics(self.agent.outputs)
        yield from _collect_drift_metrics(self.agent.deployment.drift)
        yield _collect_thresholds(self.agent.deployment)
        offloader = self.agent.deployment.offloader
        backlog = offloader.counters.backlog if offloader else 0
        is_connected = offloader.transport.is_connected if offloader else True
        yield GaugeMetricFamily(f"{PREFIX}backlog", "Offloaded events without a verdict.", backlog)
        yield GaugeMetricFamily(f"{PREFIX}connected", "0 while no broker is usable.", is_connected)
        if (is_saving := self.agent.outputs.sink.is_saving) is not None:
            yield GaugeMetricFamily(f"{PREFIX}state_saved", "0 while commits fail.", is_saving)

    def _read_counters(self) -> Iterator[tuple[str, str, int]]:
        """Yield the name, description and value of each counter that has no labels."""
        agent, outputs, inputs = self.agent, self.agent.outputs, self.input_counts
        yield "reloads", "Threshold reloads.", agent.reload_count
        yield "upgrades", "Changes of the running build.", agent.upgrade_count
        yield "packets", "Packets read.", inputs.tally.packet_count
        yield "dropped_packets", "Packets that the kernel dropped.", inputs.dropped_packets
        yield "evicted", "Sessions or flows that were closed early.", inputs.tally.evicted_count
        yield "unreadable_rows", "Rows that got no verdict.", inputs.unreadable_rows
        yield "offloaded", "Events that the device offloaded.", outputs.counts.offloaded
        yield "rejected", "Events that no exit accepted.", outputs.counts.rejected
        yield "fallbacks", "Offloaded events that timed out.", outputs.counts.fallbacks
        if alerts := outputs.alerts:
            yield "alerts", "Alerts sent.", alerts.sent_count
            yield "lost_alerts", "Alerts that could not be sent.", alerts.lost_count
            yield "suppressed_alerts", "Rejected events of those classes.", alerts.suppressed_count
        if writer := outputs.rejected_writer:
            yield "kept", "Rejected events saved for labelling.", writer.saved_count
            yield "unkept", "Rejected events that could not be saved.", writer.dropped_count
        if board := agent.deployment.board:
            yield "board_events", "Events that the microcontroller ran.", board.event_count
        offloader = agent.deployment.offloader
        counters = offloader.counters if offloader else OffloadCounters()
        reconnect_count = offloader.transport.reconnect_count if offloader else 0
        yield "reconnects", "New connections after the first.", reconnect_count
        yield "messages", "Batches sent.", counters.messages
        yield "resent_messages", "Batches sent again.", counters.resent_messages
        yield "sent_bytes", "Bytes of those batches.", counters.sent_bytes


def _collect_verdict_metrics(outputs: AgentOutputs) -> Iterator[Metric]:
    counts = outputs.counts  # copied below, since an upgrade adds names
    verdicts = CounterMetricFamily(f"{PREFIX}verdicts", "Verdicts.", labels=["exit", "class"])
    for labels, count in dict(counts.by_exit_and_class).items():
        verdicts.add_metric(labels, count)
    yield verdicts
    name, bounds = f"{PREFIX}latency_seconds", [*map(str, map(float, LATENCY_BUCKETS)), "+Inf"]
    latency = HistogramMetricFamily(name, "From a complete event to its verdict.", labels=["tier"])
    for tier, histogram in dict(counts.latency_histograms).items():
        buckets = zip(bounds, histogram.cumsum().tolist(), strict=True)
        latency.add_metric([tier], list(buckets), counts.seconds_by_tier[tier])
    yield latency


def _collect_drift_metrics(drift: DriftDetector) -> Iterator[Metric]:
    expected = {name: rate.value for name, rate in drift.expected.items()}
    drift_flags = {name: float(drift.is_drifting(name)) for name in expected}
    yield _create_gauge("share", "Rate in the last complete window of events.", drift.observed)
    yield _create_gauge("untracked_share", "That rate at the build's thresholds.", drift.untracked)
    yield _create_gauge("calibrated_share", "Rate on the build's held-out rows.", expected)
    yield _create_gauge("drift", "1 while the rate is far from the calibrated one.", drift_flags)


def _collect_thresholds(deployment: Deployment) -> Metric:
    manifest, description = deployment.artifact.manifest, "The confidence that an exit requires."
    family = GaugeMetricFamily(f"{PREFIX}threshold", description, labels=["exit", "class"])
    thresholds = deployment.tracker.compute_current_thresholds().tolist()
    for exit_name, row in zip(manifest.exits, thresholds, strict=True):
        for class_name, threshold in zip(manifest.classes, row, strict=True):
            family.add_metric([exit_name, class_name], threshold / MAX_SCORE)
    return family


def _create_gauge(
    name: str, description: str, values: Mapping[str, float], label: str = "of"
) -> Metric:
    family = GaugeMetricFamily(PREFIX + name, description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
