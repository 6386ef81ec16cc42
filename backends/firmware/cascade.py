"""Generates the C function that runs a cascade's subgraphs until an exit is confident."""

from collections.abc import Iterator, Mapping, Sequence

from tcc.backends.c.emit import CSources
from tcc.backends.firmware.project import render_template
from tcc.backends.firmware.unknown import render_detector
from tcc.backends.templating import make_identifier
from tcc.compiler.analysis.cost import Footprint
from tcc.compiler.ir.graph import INPUT
from tcc.compiler.quantization.chain import Int8Cascade, Int8Chain
from tcc.compiler.unknown.features import is_internal_tensor
from tcc.runtime.board.protocol import FIXED_POINT_ONE, UNDECIDED
from tcc.runtime.inference.exit_rule import MAX_SCORE
from tcc.runtime.inference.unknown import Detector

_TEMPLATES = {".h": "cascade.h", ".c": "cascade.c", "_thresholds.c": "thresholds.c"}


def get_subgraph_names(name: str, count: int) -> list[str]:
    """Return `count` numbered C prefixes, truncating `name` so that the number always fits."""
    stem = make_identifier(name)[:30]
    return [make_identifier(f"{stem} piece{number}") for number in range(1, count + 1)]


def generate_cascade(
    cascade: Int8Cascade,
    name: str,
    classes: Sequence[str],
    subgraph_files: Mapping[str, str],
    estimate: Footprint,
    detector: Detector | None = None,
) -> CSources:
    """Return the cascade's C and `subgraph_files`. Only NAME_thresholds.c has the thresholds."""
    chain, prefix = cascade.chain, make_identifier(name)
    names = get_subgraph_names(name, len(chain.subgraphs))
    outputs = [subgraph.output for subgraph in chain.subgraphs]
    # The handoff tensor is written directly into the caller's output.
    buffers = {tensor: f"subgraph{index + 1}" for index, tensor in enumerate(outputs)}
    buffers.pop(chain.handoff or INPUT, None)
    pointers = {tensor: f"{prefix}_arena.{buffer}" for tensor, buffer in buffers.items()}
    pointers |= {chain.handoff or INPUT: "activations", INPUT: "input"}
    buffer_sizes = {tensor: chain.get_tensor_size(tensor) for tensor in buffers}
    detector_variables = {}
    if detector:
        subgraph = chain.subgraphs[detector.model_index]
        pointer = pointers[subgraph.source if detector.tensor == INPUT else subgraph.output]
        if is_internal_tensor(subgraph.model, detector.tensor):  # it follows the subgraph's output
            pointer += f" + {buffer_sizes[subgraph.output]}"
            buffer_sizes[subgraph.output] += subgraph.model.graph.shapes[detector.tensor].size
        detector_variables = render_detector(detector, prefix) | {"feature_pointer": pointer}
    variables = {
        **detector_variables,
        "detector": detector,
        "name": name,
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "chain": chain,
        "cascade": cascade,
        "classes": classes,
        "subgraph_names": names,
        "buffers": buffers,
        "pointers": pointers,
        "buffer_sizes": buffer_sizes,
        "steps": list(order_steps(chain, names)),
        "fixed_point_one": FIXED_POINT_ONE,
        "max_score": MAX_SCORE,
        "undecided": UNDECIDED,
    }
    files = {
        prefix + suffix: render_template(f"cascade/{template}", **variables)
        for suffix, template in _TEMPLATES.items()
    }
    output_bytes = len(classes) + 1 + chain.get_tensor_size(chain.handoff)
    input_bytes = chain.get_tensor_size(INPUT)
    return CSources(prefix, {**files, **subgraph_files}, input_bytes, output_bytes, {}, estimate)


def order_steps(chain: Int8Chain, names: Sequence[str]) -> Iterator[tuple[str, str, str] | int]:
    """Yield (name, input, output) per subgraph, and each exit's index after its logits."""
    pending_exits, computed_tensors = list(enumerate(chain.exits.values())), {INPUT}
    for subgraph, name in zip(chain.subgraphs, names, strict=True):
        yield name, subgraph.source, subgraph.output
        computed_tensors.add(subgraph.output)
        while pending_exits and pending_exits[0][1] in computed_tensors:
            yield pending_exits.pop(0)[0]
