"""Quantizes a float model to .tflite files, with fine-tuning if int8 lowers its accuracy."""

from collections.abc import Sequence
from math import ceil

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tcc.backends.firmware.int8_tier import Int8Tier, quantize_inputs
from tcc.backends.importers.tflite.read import read_tflite
from tcc.backends.tflite.write import write_tflite
from tcc.compiler.cascade.partition import Subgraph
from tcc.compiler.data.dataset import Examples
from tcc.compiler.ir.graph import INPUT
from tcc.compiler.ir.weights import FloatModel, Range
from tcc.compiler.metrics import LARGE_ACCURACY_DROP, is_large_accuracy_drop
from tcc.compiler.passes.fold import fold_model
from tcc.compiler.quantization.equalize import equalize_branches
from tcc.compiler.quantization.ranges import calibrate_ranges, sample_calibration_inputs
from tcc.compiler.training.batching import Inputs
from tcc.compiler.training.config import QuantizationResult, TrainingConfig
from tcc.compiler.training.forward import compute_logits
from tcc.compiler.training.train import DivergenceError, EpochCallback, fit_model, ignore_progress
from tcc.runtime.errors import TccError

MAX_ACCURACY_DROP = 0.005  # a larger one starts fine-tuning
FINE_TUNE_STEPS = 600
FINE_TUNE_RATES = (2e-4, 2e-3)  # the second only if the first is not enough


def quantize_model(
    model: FloatModel,
    subgraphs: Sequence[Subgraph],
    rows: tuple[Examples, Examples],
    config: TrainingConfig,
    input_range: Range,
    on_progress: EpochCallback = ignore_progress,
) -> tuple[list[bytes], FloatModel, QuantizationResult]:
    """Return the .tflite files, the folded model that they came from, and its accuracies.

    `rows` are the training and validation rows. With no `subgraphs`, the whole model becomes one
    file with a softmax, which is scored in TFLite Micro's arithmetic. A cascade's subgraphs are
    scored by simulated quantization, at every exit.
    """
    (training, validation), folded_model = rows, fold_model(model)
    exported_subgraphs = subgraphs or [Subgraph(INPUT, folded_model.graph)]
    tensors = {name for subgraph in exported_subgraphs for name in subgraph.graph.shapes}
    sample = sample_calibration_inputs(training.inputs, config.seed)
    folded_model = equalize_branches(folded_model, sample)
    ranges = calibrate_ranges(folded_model, sample, input_range)
    ranges = {name: bounds for name, bounds in ranges.items() if name in tensors}

    def write_subgraph(candidate: FloatModel, subgraph: Subgraph) -> bytes:
        graph = subgraph.graph
        weights = {name: value for name, value in candidate.weights.items() if name in graph.shapes}
        # A tensor between two subgraphs has one range, and so the same quantization in both.
        shared_ranges = {**ranges, INPUT: ranges[subgraph.source]}
        return write_tflite(FloatModel(graph, weights), shared_ranges, softmax=not subgraphs)

    def evaluate_model(candidate: FloatModel) -> tuple[list[bytes], NDArray[np.bool_]]:
        """Return the .tflite files, if any, and an (exits, rows) mask of correct predictions."""
        if subgraphs:
            logits = compute_logits(candidate, validation.inputs, ranges)
            return [], logits.argmax(axis=2) == validation.labels
        tflite = write_subgraph(candidate, exported_subgraphs[0])
        return [tflite], predict_int8_classes(tflite, validation.inputs)[None] == validation.labels

    float_correct = compute_logits(model, validation.inputs).argmax(axis=2) == validation.labels
    best_model, (tflites, int8_correct) = folded_model, evaluate_model(folded_model)
    epochs = ceil(FINE_TUNE_STEPS / (len(training) // config.batch))
    for max_lr in FINE_TUNE_RATES:
        if float_correct.mean() - int8_correct.mean() <= MAX_ACCURACY_DROP:
            break
        settings = evolve(config, decay="one_cycle", rate=max_lr, weight_decay=0.0, epochs=epochs)
        try:
            fit = fit_model(folded_model, training, validation, settings, on_progress, ranges)
        except DivergenceError:
            break
        tuned_tflites, tuned_correct = evaluate_model(fit.model)
        if tuned_correct.sum() > int8_correct.sum():
            best_model, tflites, int8_correct = fit.model, tuned_tflites, tuned_correct
    accuracies = float(float_correct.mean()), float(int8_correct.mean())
    # A cascade is checked later, with all its tiers.
    if not subgraphs and is_large_accuracy_drop(float_correct[-1], int8_correct[-1]):
        raise TccError(
            f"int8 loses accuracy, even after fine-tuning: validation accuracy falls from "
            f"{accuracies[0]:.1%} to {accuracies[1]:.1%}, and the maximum drop is "
            f"{100 * LARGE_ACCURACY_DROP:g} percentage points. Add `batchnorm` after wide or deep "
            "layers, or for a table use `scale = quantile`"
        )
    tflites = tflites or [write_subgraph(best_model, subgraph) for subgraph in subgraphs]
    result = QuantizationResult(*accuracies, fine_tuned=best_model is not folded_model)
    return tflites, best_model, result


def predict_int8_classes(tflite: bytes, inputs: Inputs) -> NDArray[np.intp]:
    model = read_tflite(tflite)
    return np.asarray(Int8Tier(model).run_int8(quantize_inputs(inputs, model.input)).argmax(axis=1))
