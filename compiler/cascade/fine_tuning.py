"""Fine-tunes a trained cascade on events that it rejected, after they have been labelled."""

from math import ceil

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tcc.compiler.cascade.record import FineTuningResult
from tcc.compiler.data.dataset import Examples, SplitDataset, concatenate_examples
from tcc.compiler.data.split import split_examples
from tcc.compiler.ir.weights import FloatModel
from tcc.compiler.metrics import Rate, compute_rate, is_large_accuracy_drop
from tcc.compiler.training.config import TrainingConfig
from tcc.compiler.training.forward import compute_logits
from tcc.compiler.training.train import EpochCallback, fit_model

HELD_OUT_FRACTION = 0.25
STEP_COUNT = 600
RATE_FACTOR = 0.3  # relative to the learning rate of training


def fine_tune_model(
    model: FloatModel,
    config: TrainingConfig,
    data: SplitDataset,
    events: Examples,
    on_progress: EpochCallback,
) -> tuple[FloatModel, FineTuningResult]:
    """Return `model` fine-tuned on `events`, and its error rates before and after.

    `kept` is true if accuracy rises on held-out events and has no large drop on `data.validation`.
    """
    training, held_out_rows = split_examples(events, HELD_OUT_FRACTION)
    # The original rows are mixed with the events, to prevent catastrophic forgetting.
    copy_count = max(len(data.train) // (4 * len(training)), 1)
    mixed_rows = concatenate_examples([data.train, *[training] * copy_count])
    epochs = min(ceil(STEP_COUNT / (len(mixed_rows) // config.batch)), config.epochs)
    config = evolve(config, decay="one_cycle", rate=config.rate * RATE_FACTOR, epochs=epochs)
    result = fit_model(model, mixed_rows, data.validation, config, on_progress, validation_count=1)

    def find_correct_rows(rows: Examples) -> list[NDArray[np.bool_]]:
        logits = (compute_logits(candidate, rows.inputs)[-1] for candidate in (model, result.model))
        return [values.argmax(axis=1) == rows.labels for values in logits]

    def compute_errors(is_correct: list[NDArray[np.bool_]]) -> tuple[Rate, Rate]:
        old_rate, new_rate = filter(None, (compute_rate(~flags) for flags in is_correct))
        return old_rate, new_rate

    new_hits, old_hits = find_correct_rows(held_out_rows), find_correct_rows(data.validation)
    return result.model, FineTuningResult(
        rows=len(events),
        on_labelled=compute_errors(new_hits),
        on_original=compute_errors(old_hits),
        kept=bool(new_hits[1].sum() > new_hits[0].sum()) and not is_large_accuracy_drop(*old_hits),
    )
