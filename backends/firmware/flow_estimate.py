"""Adds the flow front end to a microcontroller's estimate."""

from attrs import evolve

from tcc.backends.firmware.estimate import sum_usages
from tcc.backends.firmware.extractor import flow_memory
from tcc.compiler.analysis.budget import ReservedMemory, TargetEstimate, compute_available_bytes
from tcc.compiler.analysis.cost import PREPROCESSING, Usage
from tcc.compiler.data.sources import get_slot_count, is_tabular
from tcc.dsl.data_settings import Data, Flows
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.format_detection import find_data_files
from tcc.runtime.traffic.options import DEFAULT_QUARTILE_PACKETS


def reserve_requested_slots(
    reserved: ReservedMemory, data: Data | None, features: Features | None, output_bytes: int
) -> ReservedMemory:
    """Add the front end to `reserved`, if `data` sets its `slots`. The model gets the rest."""
    count = data and get_slot_count(data.source)
    if data and count and (bound := _get_quartile_bound(data, features)):
        return _add_front_end(reserved, bound, count, output_bytes)
    return reserved


def add_default_slots(
    estimate: TargetEstimate, data: Data | None, features: Features | None
) -> TargetEstimate:
    """Add the front end that fits beside the estimated model, unless `data` sets its `slots`."""
    bound, target = data and _get_quartile_bound(data, features), estimate.target
    if not (data and bound and target.is_microcontroller) or get_slot_count(data.source):
        return estimate
    available_bytes = compute_available_bytes(estimate.budget, target, estimate.reserved)
    output_bytes, model = (
        estimate.graph.shapes[estimate.graph.output].size,
        estimate.footprint.total,
    )
    if count := flow_memory.fit_flow_slots(bound, output_bytes, model, available_bytes):
        reserved = _add_front_end(estimate.reserved, bound, count, output_bytes)
        layers = {**estimate.footprint.layers, PREPROCESSING: reserved.front_end}
        footprint = evolve(estimate.footprint, layers=layers)
        return evolve(estimate, footprint=footprint, reserved=reserved)
    return estimate


def _get_quartile_bound(data: Data, features: Features | None) -> int | None:
    """Return the `quartile_packets` of the fitted `features` or else of the source, if any."""
    if features and features.columns:
        options = flow_memory.get_flow_options(features)
        return options.quartile_packets if options else None
    if isinstance(source := data.source, Flows):
        return source.quartile_packets
    if not (is_tabular(source) and source.path and source.path.exists()):
        return None
    has_captures = find_data_files(source.path).format == "captures"  # which a table's path may be
    return DEFAULT_QUARTILE_PACKETS if has_captures else None


def _add_front_end(
    reserved: ReservedMemory, quartile_packets: int, slot_count: int, output_bytes: int
) -> ReservedMemory:
    usage = flow_memory.estimate_flow_usage(quartile_packets, slot_count, output_bytes)
    buffer = Usage(ram_bytes=flow_memory.FLOW_REQUEST_BYTES if reserved.board.ram_bytes else 0)
    return ReservedMemory(
        sum_usages([reserved.front_end, usage]), sum_usages([reserved.board, buffer])
    )
