"""Describes networks as numeric vectors, in which similar networks are close."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import log1p
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from tcc.compiler.search.space import Architecture

CHOICE_SCALE = 0.5  # of a choice's value, whose range is 1
MIN_SCALE = 0.1  # of a logarithm that hardly varies

Features = Mapping[str, float]
Floats = NDArray[np.float64]


def extract_features(network: Architecture) -> Features:
    """Return a network's choices, and the logarithms of its costs and of its totals by layer type.

    The uses of a block and the iterations of a `repeat` share a feature for each of their choices.
    """
    graph, usage = network.graph, network.usage
    totals = defaultdict(int, cycles=usage.cycles, flash=usage.flash_bytes, input=graph.input.size)
    for node in graph.nodes:
        layer_type, shape = node.name.rpartition("_")[0], graph.shapes[node.name]
        totals[f"{layer_type} count"] += 1
        totals[f"{layer_type} macs"] += graph.count_macs(node)
        totals[f"{layer_type} channels"] += shape.channels
        totals[f"{layer_type} positions"] += shape.position_count
    options = defaultdict(list)
    for decision in network.candidate.decisions.values():
        name = f"/{decision.span}+{decision.span.length}"
        options[name].append(decision.option_index / (decision.option_count - 1))
    features = {name: log1p(total) for name, total in totals.items()}
    return features | {name: fmean(values) for name, values in options.items()}


def standardize_features(features: Sequence[Features]) -> Floats:
    """Return a row for each network, with log cycles first and a mean squared norm of about 1.

    A network without a layer type or a choice gets the mean of the others' values, except for the
    layer count. A zero would dominate the differences among the networks that have the layer.
    """
    names = list(dict.fromkeys(name for row in features for name in row))
    defaults = [0.0 if name.endswith(" count") else np.nan for name in names]
    rows = np.array([list(map(row.get, names, defaults)) for row in features])
    is_choice = [name.startswith("/") for name in names]
    scales = np.where(is_choice, CHOICE_SCALE, np.maximum(np.nanstd(rows, axis=0), MIN_SCALE))
    offsets = np.nan_to_num(rows - np.nanmean(rows, axis=0))
    return np.asarray(offsets / scales / len(names) ** 0.5)
