"""Estimates the latency and device energy of an event for each exit at which it can end."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from attrs import evolve, frozen

from tcc.compiler.analysis.cost import (
    PREPROCESSING,
    Usage,
    compute_latency_seconds,
    estimate_hosted_footprint,
)
from tcc.compiler.cascade.partition import Partition, partition_graph
from tcc.compiler.data.sources import is_tabular
from tcc.compiler.ir.graph import INPUT, Graph, Node, Tier, find_dependencies
from tcc.dsl.diagnostic import suggest_name
from tcc.dsl.settings import DevicePlacement, Placement, RemotePlacement, Target
from tcc.dsl.spec import ResolvedSpec
from tcc.runtime.errors import TccError

if TYPE_CHECKING:  # `tcc analyze` does not need its imports
    from tcc.runtime.inference.profile import Profile

ENVELOPE_BYTES = 100  # nominal: an offloaded event's headers, and its verdict
_DEFAULT_DEVICE = DevicePlacement(target="raspberry-pi-3")
_DEFAULT_REMOTE = RemotePlacement(target="server")


@frozen(kw_only=True)
class TierCost:
    """The execution time of each segment of one tier's `Partition`, and the tier's link times."""

    tier: Tier
    target: str
    exits: tuple[str, ...]
    seconds: tuple[float, ...]  # one entry per exit, then one for the handoff tensor's segment
    seconds_on_device: tuple[float, ...]  # the same segments, if the device ran them
    basis: str = "estimated"
    sending_seconds: float = 0.0  # on the link from the tier before
    delay_seconds: float = 0.0  # one way


@frozen(kw_only=True)
class CascadeCosts:
    legs: tuple[TierCost, ...]
    power_watts: float
    radio_watts: float
    seconds_without_exits: float  # of the trunk and the last exit, all on the device
    includes_preprocessing: bool = False  # version 0.1.0 omitted a table's preprocessing


@frozen
class ExitCost:
    seconds: float
    joules: float
    offloaded: bool


def get_device_placement(spec: ResolvedSpec) -> DevicePlacement:
    placement = spec.tiers.get("device")
    return placement if isinstance(placement, DevicePlacement) else _DEFAULT_DEVICE


def get_remote_placement(spec: ResolvedSpec, tier: str) -> RemotePlacement:
    placement = spec.tiers.get(tier)
    return placement if isinstance(placement, RemotePlacement) else _DEFAULT_REMOTE


def get_placement(spec: ResolvedSpec, tier: str) -> Placement:
    return get_device_placement(spec) if tier == "device" else get_remote_placement(spec, tier)


def partition_by_placement(spec: ResolvedSpec, graph: Graph) -> tuple[Partition, ...]:
    tiers = [tier for tier in ("edge", "cloud") if get_remote_placement(spec, tier).send == "input"]
    return partition_graph(graph, input_tiers=tiers)


def count_sent_bytes(spec: ResolvedSpec, graph: Graph, partition: Partition) -> int:
    value_bytes = 4 if get_remote_placement(spec, partition.tier).send == "float32" else 1
    return graph.shapes[partition.source].size * value_bytes


def count_offload_bytes(spec: ResolvedSpec, graph: Graph) -> int:
    """Return the bytes that the device sends per offloaded event, or 0 without a remote tier."""
    partitions = partition_by_placement(spec, graph)[1:]
    return count_sent_bytes(spec, graph, partitions[0]) + ENVELOPE_BYTES if partitions else 0


def estimate_cascade_costs(
    spec: ResolvedSpec,
    graph: Graph,
    partitions: Sequence[Partition],
    device_seconds: tuple[float, ...] = (),
    device_layers: Mapping[str, Usage] | None = None,
) -> CascadeCosts:
    """Estimate each tier's segment times. A nonempty `device_seconds` replaces the device's.

    `device_layers` maps the layers of every tier to their usage on a microcontroller.
    """
    is_table = spec.data is not None and is_tabular(spec.data.source)
    layers, device = estimate_hosted_footprint(graph, is_table).layers, get_device_placement(spec)
    local_layers, local_target = {**layers, **(device_layers or {})}, spec.get_target(device.target)
    if local_target.power is None:
        raise TccError(f"target {device.target} needs a `power` to estimate a cascade's energy")
    preprocessing_cycles = local_layers.get(PREPROCESSING, Usage()).cycles
    preprocessing_seconds = compute_latency_seconds(preprocessing_cycles, local_target)

    def compute_seconds(nodes: Sequence[Node], usage: Mapping[str, Usage], target: Target) -> float:
        return compute_latency_seconds(sum(usage[node.name].cycles for node in nodes), target)

    def estimate_tier_cost(partition: Partition) -> TierCost:
        tier, segments, is_remote = partition.tier, partition.segments, partition.tier != "device"
        target, remote = get_placement(spec, tier).target, get_remote_placement(spec, tier)
        seconds = [compute_seconds(nodes, layers, spec.get_target(target)) for nodes in segments]
        seconds[0] += 0.0 if is_remote else preprocessing_seconds
        is_emulated = bool(device_seconds) and not is_remote
        segment_seconds = device_seconds if is_emulated else tuple(seconds)
        local_seconds = (compute_seconds(nodes, local_layers, local_target) for nodes in segments)
        bits = 8 * (count_sent_bytes(spec, graph, partition) + ENVELOPE_BYTES)
        return TierCost(
            tier=tier,
            target=target,
            exits=tuple(point.name for point in partition.exits),
            seconds=segment_seconds,
            seconds_on_device=tuple(local_seconds) if is_remote else segment_seconds,
            basis="emulated" if is_emulated else "estimated",
            sending_seconds=bits / remote.link if is_remote else 0.0,
            delay_seconds=remote.delay if is_remote else 0.0,
        )

    trunk = find_dependencies(graph, graph.output, {INPUT})
    trunk_seconds = compute_seconds(trunk, local_layers, local_target)
    return CascadeCosts(
        legs=tuple(map(estimate_tier_cost, partitions)),
        power_watts=local_target.power,
        radio_watts=device.radio,
        seconds_without_exits=preprocessing_seconds + trunk_seconds,
        includes_preprocessing=True,
    )


def compute_exit_costs(costs: CascadeCosts) -> tuple[ExitCost, ...]:
    """Return each exit's latency and energy. Energy counts only the device's layers and radio."""
    exit_costs, elapsed_seconds, joules = [], 0.0, 0.0
    for index, tier_cost in enumerate(costs.legs):
        elapsed_seconds += tier_cost.sending_seconds + 2 * tier_cost.delay_seconds
        joules += costs.radio_watts * tier_cost.sending_seconds if index == 1 else 0.0
        watts = 0.0 if index else costs.power_watts
        *exit_seconds, tier_seconds = accumulate(tier_cost.seconds)
        for time in exit_seconds:
            exit_costs.append(ExitCost(elapsed_seconds + time, joules + watts * time, index > 0))
        elapsed_seconds, joules = elapsed_seconds + tier_seconds, joules + watts * tier_seconds
    return tuple(exit_costs)


def compute_local_exit_costs(costs: CascadeCosts) -> tuple[ExitCost, ...]:
    """Return each exit's latency and energy if the device ran the layers of every tier."""
    exit_costs, elapsed_seconds = [], 0.0
    for tier_cost in costs.legs:
        times = accumulate(tier_cost.seconds_on_device, initial=elapsed_seconds)
        _, *exit_seconds, elapsed_seconds = times
        exit_costs += [ExitCost(time, costs.power_watts * time, False) for time in exit_seconds]
    return tuple(exit_costs)


def apply_profile(costs: CascadeCosts, profile: "Profile | None") -> CascadeCosts:
    """Return `costs` with its estimates replaced by the measurements in `profile`, if given."""
    if profile is None:
        return costs
    exits = [name for tier in costs.legs for name in tier.exits]
    for name in profile.seconds.keys() - exits:
        raise TccError(f"the profile has the unknown exit {name!r}; {suggest_name(name, exits)}")
    device_cost, *remote_costs = (_apply_measured_times(leg, profile.seconds) for leg in costs.legs)
    # No profile times other tiers' layers on the device, so they scale like the device's layers.
    previous_seconds = sum(costs.legs[0].seconds)
    ratio = sum(device_cost.seconds) / previous_seconds if previous_seconds else 1.0
    remote_costs = [
        evolve(tier, seconds_on_device=tuple(ratio * seconds for seconds in tier.seconds_on_device))
        for tier in remote_costs
    ]
    return evolve(
        costs,
        legs=(device_cost, *remote_costs),
        seconds_without_exits=ratio * costs.seconds_without_exits,
        power_watts=costs.power_watts if profile.power_watts is None else profile.power_watts,
        radio_watts=costs.radio_watts if profile.radio_watts is None else profile.radio_watts,
    )


def _apply_measured_times(tier: TierCost, seconds_by_exit: Mapping[str, float]) -> TierCost:
    if not (measured_exits := seconds_by_exit.keys() & tier.exits):
        return tier
    seconds = (*map(seconds_by_exit.get, tier.exits, tier.seconds), tier.seconds[-1])
    return evolve(
        tier,
        seconds=seconds,
        seconds_on_device=seconds if tier.tier == "device" else tier.seconds_on_device,
        basis="measured" if len(measured_exits) == len(tier.exits) else "partly measured",
    )
