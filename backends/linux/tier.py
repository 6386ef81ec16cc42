"""Generates the library's int8 device tier, from raw inputs to probabilities and the hand-off."""

from collections.abc import Iterator, Sequence

import numpy as np
from attrs import asdict, frozen

from tcc.backends.firmware.cascade import order_steps
from tcc.backends.firmware.host import generate_model_units
from tcc.backends.firmware.program import FirmwareProgram
from tcc.backends.firmware.shared_library import TranslationUnit
from tcc.backends.firmware.unknown import render_detector
from tcc.backends.linux.inputs import (
    PREFIX,
    format_floats,
    generate_input_conversion,
    render_template,
)
from tcc.compiler.ir.graph import INPUT
from tcc.compiler.quantization.chain import Int8Chain, Int8Subgraph
from tcc.compiler.quantization.model import Int8Model
from tcc.compiler.unknown.features import append_features, is_internal_tensor
from tcc.runtime.board.protocol import FIXED_POINT_ONE
from tcc.runtime.inference.exit_rule import MAX_SCORE
from tcc.runtime.native.model import TierProperties, get_subgraph_symbol

_BLOCK_BYTES = 64 << 10  # of a block's tensors, which then stay in the cache
_MAX_BLOCK_EVENTS = 256
_ALL_SCORES = np.arange(-128, 128)


@frozen
class Buffer:
    """Holds one tensor for each event of a block."""

    name: str
    size: int


@frozen(eq=False)
class SubgraphStep:
    symbol: str
    model: Int8Model
    source: Buffer
    output: Buffer
    extended: Buffer | None  # the output and then the detector's features, if `model` has both


@frozen
class ExitStep:
    index: int
    name: str
    scores: Buffer
    live_buffers: Sequence[Buffer]  # those that a later step reads


def generate_tier_units(program: FirmwareProgram, platform: str) -> list[TranslationUnit]:
    """Return the units that export `tcc_run_tier`, for `NativeTier`."""
    chain, detector = get_program_chain(program), program.detector
    tensors = [INPUT, *(subgraph.output for subgraph in chain.subgraphs)]
    buffers = {
        tensor: Buffer(f"output{index}" if index else "input", chain.get_tensor_size(tensor))
        for index, tensor in enumerate(tensors)
    }
    subgraphs = list(_create_subgraph_steps(program, chain, buffers))
    all_buffers = [*buffers.values(), *(step.extended for step in subgraphs if step.extended)]
    event_bytes = sum(buffer.size for buffer in all_buffers)
    files, variables = generate_input_conversion(program.features, chain.input, buffers[INPUT].size)
    properties = TierProperties(
        raw_size=variables["raw_size"],
        is_raw_float=bool(files),
        input_size=buffers[INPUT].size,
        is_cascade=bool(program.layout),
        exit_count=len(chain.exits),
        class_count=len(program.classes),
        handoff_size=chain.get_tensor_size(chain.handoff),
        unknown_threshold=detector.threshold if detector else -1,
        subgraph_count=len(subgraphs),
        macs=sum(sum(map(model.graph.count_macs, model.graph.nodes)) for model in program.models),
    )
    if detector:
        step = subgraphs[detector.model_index]
        buffer = step.extended or (step.source if detector.tensor == INPUT else step.output)
        variables |= render_detector(detector, PREFIX, is_vectorized=True)
        variables["feature_buffer"] = buffer.name
        variables["feature_offset"] = step.output.size if step.extended else 0
    quantizations = map(chain.get_quantization, chain.exits.values())
    files["tier.c"] = render_template(
        "tier.c",
        **variables,
        properties={name: int(value) for name, value in asdict(properties).items()},
        class_count=len(program.classes),
        block_events=min(max(_BLOCK_BYTES // event_bytes, 1), _MAX_BLOCK_EVENTS),
        detector=detector,
        subgraphs=subgraphs,
        buffers=all_buffers,
        exits=chain.exits,
        steps=list(_order_steps(chain, subgraphs, buffers)),
        handoff=chain.handoff and buffers[chain.handoff],
        real_scores=[format_floats(item.dequantize_array(_ALL_SCORES)) for item in quantizations],
        exponentials=program.exponential_tables if program.layout else (),
        fixed_point_one=FIXED_POINT_ONE,
        max_score=MAX_SCORE,
    )
    units = (generate_model_units(step.model, step.symbol, platform) for step in subgraphs)
    return [TranslationUnit("tier.c", files), *(unit for group in units for unit in group)]


def get_program_chain(program: FirmwareProgram) -> Int8Chain:
    """Return a cascade's subgraphs, or a single model as a chain with one exit."""
    if program.layout:
        return program.chain
    subgraph = Int8Subgraph(INPUT, "output", program.models[0])
    return Int8Chain((subgraph,), {"output": "output"}, None)


def _create_subgraph_steps(
    program: FirmwareProgram, chain: Int8Chain, buffers: dict[str, Buffer]
) -> Iterator[SubgraphStep]:
    detector = program.detector
    for index, subgraph in enumerate(chain.subgraphs):
        model, output, extended = subgraph.model, buffers[subgraph.output], None
        tensor = detector.tensor if detector and detector.model_index == index else INPUT
        if is_internal_tensor(model, tensor):
            extended = Buffer("extended", output.size + model.graph.shapes[tensor].size)
            model = append_features(model, tensor)
        source = buffers[subgraph.source]
        yield SubgraphStep(get_subgraph_symbol(index), model, source, output, extended)


def _order_steps(
    chain: Int8Chain, subgraphs: Sequence[SubgraphStep], buffers: dict[str, Buffer]
) -> Iterator[SubgraphStep | ExitStep]:
    by_symbol, exits = {step.symbol: step for step in subgraphs}, list(chain.exits.items())
    steps = list(order_steps(chain, list(by_symbol)))
    reads = [exits[step][1] if isinstance(step, int) else step[1] for step in steps]
    computed_tensors = [INPUT]
    for position, step in enumerate(steps):
        if isinstance(step, int):
            later_reads = {*reads[position + 1 :], chain.handoff}
            live_buffers = [buffers[name] for name in computed_tensors if name in later_reads]
            yield ExitStep(step, exits[step][0], buffers[exits[step][1]], live_buffers)
        else:
            computed_tensors.append(step[2])
            yield by_symbol[step[0]]
