"""Verifies a library's int8 tier against the integer reference."""

import numpy as np

from tcc.backends.firmware.program import FirmwareProgram
from tcc.backends.firmware.unknown import compute_reference_distances
from tcc.backends.firmware.verify import check_outputs, make_boundary_inputs
from tcc.backends.linux.tier import get_program_chain
from tcc.compiler.quantization.chain import trace_chain
from tcc.runtime.board.protocol import compute_confidences
from tcc.runtime.inference.exit_rule import compute_predictions
from tcc.runtime.inference.tier_model import TierOutputs, create_unreachable_thresholds
from tcc.runtime.inference.unknown import Int8Rows, compute_unknown_scores
from tcc.runtime.native.library import Library
from tcc.runtime.native.model import NativeTier

RANDOM_INPUT_COUNT = 57  # which makes 64 with the boundary inputs


def verify_library(library: Library, program: FirmwareProgram) -> int:
    """Raise `TccError` unless `library` is exact on this machine. Return the number of inputs."""
    tier, rng = NativeTier(library, threads=1), np.random.default_rng(0)
    thresholds = create_unreachable_thresholds(tier.properties.exit_count, len(program.classes))
    boundary_inputs = make_boundary_inputs(input_size := tier.properties.input_size)
    _check_tier_outputs(program, boundary_inputs, tier.run_quantized(boundary_inputs, thresholds))
    if features := program.features:
        raw_inputs = features.generate_inputs(RANDOM_INPUT_COUNT, rng)
        quantization = program.models[0].input
        inputs = features.quantize_inputs(raw_inputs, quantization.scale, quantization.zero_point)
        _check_tier_outputs(program, inputs, tier.run(raw_inputs, thresholds))
    else:
        inputs = rng.integers(-128, 128, (RANDOM_INPUT_COUNT, input_size), np.int8)
        _check_tier_outputs(program, inputs, tier.run_quantized(inputs, thresholds))
    return len(boundary_inputs) + len(inputs)


def _check_tier_outputs(program: FirmwareProgram, inputs: Int8Rows, outputs: TierOutputs) -> None:
    chain = get_program_chain(program)
    tensors = trace_chain(chain, inputs)
    for index, tensor in enumerate(chain.exits.values()):
        expected_logits = chain.get_quantization(tensor).dequantize_array(tensors[tensor])
        check_outputs("the library", outputs.logits[index], expected_logits)
        if program.layout:
            _, scores = compute_predictions(outputs.probabilities[index])
            expected = compute_confidences(tensors[tensor], program.exponential_tables[index])
            check_outputs("the library's confidence", scores[:, None], expected[:, None])
    if chain.handoff:
        assert outputs.handoff is not None
        check_outputs("the library's hand-off", outputs.handoff, tensors[chain.handoff])
    if detector := program.detector:
        assert outputs.unknown_scores is not None
        model = chain if program.layout else program.models[0]
        distances = compute_reference_distances(model, detector, inputs)
        expected_scores = compute_unknown_scores(distances, detector.threshold)[:, None]
        check_outputs("the library's detector", outputs.unknown_scores[:, None], expected_scores)
