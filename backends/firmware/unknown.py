"""Generates the C of the detector of unknown events, and joins it to a model's C."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tcc.backends.c.emit import CSources
from tcc.backends.firmware.int8_tier import Int8Tier
from tcc.backends.firmware.project import render_template
from tcc.backends.firmware.unknown_estimate import add_detector_usage
from tcc.backends.templating import make_identifier
from tcc.compiler.analysis.cost import Usage
from tcc.compiler.ir.graph import INPUT
from tcc.compiler.quantization.chain import Int8Chain, trace_chain
from tcc.compiler.quantization.model import Int8Model
from tcc.compiler.unknown.features import UNKNOWN
from tcc.compiler.unknown.plan import align_width
from tcc.runtime.inference.unknown import (
    CODE_NORM,
    MAX_COMPONENT,
    Detector,
    Distances,
    Int8Rows,
    ProjectionEncoder,
)

_FUNCTION_LAYERS = dict.fromkeys(("unknown_measure_distance", "unknown_multiply_row"), UNKNOWN)


def get_network_name(name: str) -> str:
    """Return the C prefix of the network alone, truncating `name` so that the suffix fits."""
    return make_identifier(f"{make_identifier(name)[:30]} network")


def render_detector(detector: Detector, prefix: str, is_vectorized: bool = False) -> dict[str, str]:
    """Return the detector's header `declarations` and its `detector_code`.

    If `is_vectorized`, the code is for a little-endian CPU with SIMD.
    """
    encoder, starts = detector.encoder, detector.group_starts.tolist()
    kernel = encoder.kernel if isinstance(encoder, ProjectionEncoder) else None
    feature_count = 0 if kernel is None else kernel.shape[1]
    variables = {
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "detector": detector,
        "is_vectorized": is_vectorized,
        "feature_count": feature_count,
        "operand_count": max(align_width(feature_count), detector.prototypes.shape[1]),
        "kernel_words": None if kernel is None else _pack_words(kernel),
        "prototype_words": _pack_words(detector.prototypes),
        "ranges": list(pairwise(starts)),
        "code_norm": CODE_NORM,
        "max_component": MAX_COMPONENT,
    }
    return {
        "declarations": render_template("unknown/declarations.h", **variables),
        "detector_code": render_template("unknown/detector.c", **variables),
    }


def wrap_network(
    network: CSources,
    model: Int8Model,
    detector: Detector,
    usage: Usage,
    name: str,
    classes: Sequence[str],
) -> CSources:
    """Return the C that runs `network` and then `detector`, with the interface of `model` alone."""
    prefix, files = make_identifier(name), dict(network.files)
    variables = {
        "name": name,
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "model": model,
        "classes": classes,
        "input_bytes": network.input_bytes,
        "network": network.prefix,
        "network_code": files.pop(f"{network.prefix}.c"),
        "external_features": {INPUT: "input", model.graph.output: "output"}.get(detector.tensor),
        **render_detector(detector, prefix),
    }
    for suffix in ".h", ".c":
        files[prefix + suffix] = render_template(f"unknown/model{suffix}", **variables)
    return evolve(
        network,
        prefix=prefix,
        files=files,
        output_bytes=len(classes),
        layers={**network.layers, **_FUNCTION_LAYERS},
        estimate=add_detector_usage(network.estimate, usage),
    )


def compute_reference_distances(
    model: Int8Model | Int8Chain, detector: Detector, inputs: Int8Rows
) -> Distances:
    """Return the distances that the C must compute for `inputs`."""
    if isinstance(model, Int8Chain):
        subgraph, tensors = model.subgraphs[detector.model_index], trace_chain(model, inputs)
        logits = [tensors[name] for name in model.exits.values()]
        tier = Int8Tier(subgraph.model, detector.tensor)
        _, features = tier.run_with_features(tensors[subgraph.source])
        groups = logits[0].argmax(axis=1) if logits else np.zeros(len(inputs), np.intp)
    else:
        scores, features = Int8Tier(model, detector.tensor).run_with_features(inputs)
        groups = scores.argmax(axis=1)
    assert features is not None
    return detector.compute_distances(features, groups)


def create_worst_case_ranges(detector: Detector) -> bytes:
    """Return the C's `prototype_ranges` with the largest range for every class."""
    group = int(np.diff(detector.group_starts).argmax())
    return detector.group_starts[group : group + 2].astype("<u2").tobytes() * detector.group_count


def _pack_words(rows: NDArray[np.int8]) -> list[str]:
    """Return the little-endian words of `rows`, each padded with zeros to a whole word."""
    padded_rows = np.pad(rows, [(0, 0), (0, align_width(rows.shape[1]) - rows.shape[1])])
    return [f"{word:#010x}" for word in np.frombuffer(padded_rows.tobytes(), "<u4").tolist()]
