"""Measure permutation importance on a bounded sample of held-out rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tcc.compiler.data.dataset import Examples, SplitDataset
from tcc.compiler.importance.parts import list_parts
from tcc.compiler.importance.record import Importance, PartImportance
from tcc.compiler.metrics import compute_paired_loss, select_scored_rows
from tcc.runtime.traffic.options import FlowOptions

MIN_ROWS, MAX_ROWS = 50, 2000
MAX_TOTAL_MACS = 4 * 10**10  # of all shuffles: about a second of the generated C
_MIN_ROW_MACS = 200_000  # the equivalent of copying and quantizing a row


def sample_held_out_rows(data: SplitDataset) -> Examples:
    """Return at most `MAX_ROWS` of the rows that the build's scores include, in random order."""
    examples, is_repeat = data.get_scored_rows()
    indices = np.arange(len(examples))[select_scored_rows(is_repeat)]
    indices = np.random.default_rng(0).permutation(indices)[:MAX_ROWS]
    return Examples(examples.inputs[indices], examples.labels[indices])


def measure_importance(
    predict_classes: Callable[[NDArray[Any]], NDArray[Any]],
    data: SplitDataset,
    sample: Examples,
    model_macs: int,
) -> Importance:
    """Shuffle each part of the first rows of `sample`, as many as `MAX_TOTAL_MACS` allows."""
    parts, rng = list(list_parts(data.features, sample.inputs)), np.random.default_rng(0)
    row_macs = (len(parts) + 1) * max(model_macs, _MIN_ROW_MACS)
    sample = sample.select_rows(slice(max(MAX_TOTAL_MACS // row_macs, MIN_ROWS)))
    was_correct = predict_classes(sample.inputs) == sample.labels
    results = []
    for part in parts:
        indices, rows = part.shuffle_rows(sample.inputs, rng)
        if len(indices) > 1:
            is_correct = was_correct.copy()
            is_correct[indices] = predict_classes(rows) == sample.labels[indices]
            loss = compute_paired_loss(was_correct, is_correct)
            results.append(PartImportance(part.name, part.kind, len(indices), loss))
    options = data.features.extractor
    return Importance(
        split="test" if data.has_usable_test() else "validation",
        row_count=len(sample),
        accuracy=float(was_correct.mean()),
        parts=tuple(sorted(results, key=lambda part: -part.loss.value)),
        masks_server_name=bool(
            options and not isinstance(options, FlowOptions) and options.mask_server_name
        ),
    )
