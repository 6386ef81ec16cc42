"""Bounds the flow front end's memory, and sizes its table. `tcc analyze` imports this module."""

from tcc.backends.firmware.extractor.memory import HEADER_BYTES, HISTORY_SIZE, RECORD_BYTES
from tcc.compiler.analysis.cost import Usage
from tcc.runtime.inputs.features import Features
from tcc.runtime.traffic.duplicates import DATAGRAM_BYTES_WITHOUT_ID
from tcc.runtime.traffic.moore import FLOW_FEATURES
from tcc.runtime.traffic.options import FlowOptions

DEFAULT_FLOW_SLOTS = 32
FLOW_RECORD_BYTES = RECORD_BYTES + 4  # the frame's size on the wire follows
FLOW_REQUEST_BYTES = FLOW_RECORD_BYTES + HEADER_BYTES + DATAGRAM_BYTES_WITHOUT_ID

_SAMPLE_BYTES, _SUMMARY_BYTES, _ENTRY_BYTES = 8, 368, 176  # as flows.c defines them
_STATE_BYTES = 13 * HISTORY_SIZE + _SUMMARY_BYTES + 13 * len(FLOW_FEATURES) + 320
_STACK_BYTES = 384
_CODE_BYTES = 17_408
_MODEL_FLASH_ERROR = 0.02  # of the model's estimate, which is all that is known before linking


def get_flow_options(features: Features) -> FlowOptions | None:
    """Return the options of `features`, if all of their columns can be computed from packets."""
    is_computable = all(column.name in FLOW_FEATURES for column in features.columns)
    options = features.extractor
    return options if isinstance(options, FlowOptions) and is_computable else None


def estimate_flow_usage(quartile_packets: int, slot_count: int, output_bytes: int) -> Usage:
    """Return upper bounds on the front end's memory with its stack, but without preprocessing."""
    sample_bytes = _SAMPLE_BYTES * quartile_packets
    table_bytes = slot_count * (_ENTRY_BYTES + max(sample_bytes, _SUMMARY_BYTES))
    ram_bytes = table_bytes + 2 * sample_bytes + output_bytes + _STATE_BYTES + _STACK_BYTES
    return Usage(flash_bytes=_CODE_BYTES, ram_bytes=ram_bytes)


def fit_flow_slots(
    quartile_packets: int, output_bytes: int, model: Usage, available_bytes: tuple[int, int]
) -> int:
    """Return the most slots, up to the default, that fit in the flash and RAM that `model` leaves.

    The model is planned first, so that a front end never makes it slower or too large.
    """
    flash_bytes = available_bytes[0] - model.flash_bytes * (1 + _MODEL_FLASH_ERROR)
    ram_bytes = available_bytes[1] - model.ram_bytes - FLOW_REQUEST_BYTES
    for slot_count in range(DEFAULT_FLOW_SLOTS, 0, -1):
        usage = estimate_flow_usage(quartile_packets, slot_count, output_bytes)
        if usage.flash_bytes <= flash_bytes and usage.ram_bytes <= ram_bytes:
            return slot_count
    return 0


def select_slots(
    features: Features | None,
    requested_count: int | None,
    output_bytes: int,
    model: Usage,
    available_bytes: tuple[int, int],
) -> tuple[int, tuple[str, ...]]:
    """Return the slot count, which is 0 for no flow front end, and notes on any shortfall."""
    if not features or not (options := get_flow_options(features)):
        return requested_count or 0, ()
    if not (bound := options.quartile_packets):
        return 0, (
            "the firmware has no flow front end, since quartiles of all packets need unbounded "
            "memory: set `quartile_packets`, or extract the training flows again",
        )
    count = requested_count or fit_flow_slots(bound, output_bytes, model, available_bytes)
    if requested_count or count == DEFAULT_FLOW_SLOTS:
        return count, ()
    usage = estimate_flow_usage(bound, DEFAULT_FLOW_SLOTS, output_bytes)
    result = f"has only {count} of them" if count else "has none, and takes only rows"
    return count, (
        f"a flow front end with {DEFAULT_FLOW_SLOTS} slots needs {usage.flash_bytes:,} B of flash "
        f"and {usage.ram_bytes:,} B of RAM beside the model, so the firmware {result}. In "
        "`flows(...)`, lower `quartile_packets`, or set `slots` to reserve their memory",
    )
