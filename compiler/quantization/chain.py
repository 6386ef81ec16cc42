"""The int8 device tier of a cascade: a chain of subgraphs with a confidence test at each exit.

Confidence is a softmax computed by table lookup, so that all backends agree bit for bit.
"""

from collections.abc import Mapping

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.compiler.ir.graph import INPUT
from tcc.compiler.quantization import reference
from tcc.compiler.quantization.fixed_point import Integers
from tcc.compiler.quantization.model import Int8Model, Quantization
from tcc.runtime.board.protocol import FIXED_POINT_ONE, UNDECIDED, compute_confidences


@frozen(eq=False)
class Int8Subgraph:
    source: str  # the name of the input tensor
    output: str  # the name of the output tensor
    model: Int8Model


@frozen(eq=False)
class Int8Chain:
    """The int8 subgraphs that the device runs, in execution order."""

    subgraphs: tuple[Int8Subgraph, ...]
    exits: Mapping[str, str]  # the logits tensor of each exit, by exit name
    handoff: str | None  # the tensor to offload

    @property
    def input(self) -> Quantization:
        return self.subgraphs[0].model.input

    def get_quantization(self, tensor: str) -> Quantization:
        return self.input if tensor == INPUT else self._find_producer(tensor).output

    def get_tensor_size(self, tensor: str | None) -> int:
        if tensor is None:
            return 0
        if tensor == INPUT:
            return self.subgraphs[0].model.graph.input.size
        graph = self._find_producer(tensor).graph
        return graph.shapes[graph.output].size

    def _find_producer(self, tensor: str) -> Int8Model:
        return next(subgraph.model for subgraph in self.subgraphs if subgraph.output == tensor)


@frozen(eq=False)
class Int8Cascade:
    """A chain with an exponential table for each exit, and `thresholds[exit][class]`.

    The output is the logits of the last exit that ran, the index of the accepting exit, and the
    handoff activations. The activations are zero unless the index is `UNDECIDED`.
    """

    chain: Int8Chain
    tables: Integers
    thresholds: Integers

    @property
    def input(self) -> Quantization:
        return self.chain.input

    @property
    def class_count(self) -> int:
        return int(self.thresholds.shape[1])


def build_exponential_table(scale: float, temperature: float) -> Integers:
    """Return exp(-i * scale / temperature) in fixed point for i < 256. Only i = 0 gives 1."""
    exponentials = np.exp(-np.arange(256) * scale / temperature)
    table = np.round(FIXED_POINT_ONE * exponentials).astype(np.int64)
    return np.concatenate([table[:1], np.minimum(table[1:], FIXED_POINT_ONE - 1)])


def trace_chain(chain: Int8Chain, inputs: NDArray[np.int8]) -> dict[str, NDArray[np.int8]]:
    """Return each subgraph's output as (examples, values), with no early exit."""
    tensors = {INPUT: inputs}
    for subgraph in chain.subgraphs:
        tensors[subgraph.output] = reference.run_reference(subgraph.model, tensors[subgraph.source])
    return tensors


def run_cascade(cascade: Int8Cascade, inputs: NDArray[np.int8]) -> NDArray[np.int8]:
    chain, example_count = cascade.chain, len(inputs)
    tensors = trace_chain(chain, inputs)
    logits = np.zeros((example_count, cascade.class_count), np.int8)
    exit_indices = np.full(example_count, UNDECIDED, np.int8)
    for index, tensor in enumerate(chain.exits.values()):
        exit_logits, is_undecided = tensors[tensor], exit_indices == UNDECIDED
        thresholds = cascade.thresholds[index, exit_logits.argmax(axis=1)]
        logits[is_undecided] = exit_logits[is_undecided]
        is_confident = compute_confidences(exit_logits, cascade.tables[index]) >= thresholds
        exit_indices[is_undecided & is_confident] = index
    is_offloaded = (exit_indices == UNDECIDED)[:, None]
    handoff = [tensors[chain.handoff] * is_offloaded] if chain.handoff else []
    return np.column_stack([logits, exit_indices, *handoff])
