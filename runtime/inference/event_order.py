"""Classifies the events of files in the order in which `tcc edge` sees them.

A capture's events are listed by their start, but an agent sees each one when it finishes, which
may be in a later file of a rotated capture. Tracked thresholds depend on that order.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from attrs import define, frozen
from numpy.typing import NDArray

from tcc.runtime.inference.verdicts import Verdicts
from tcc.runtime.inputs.batch import InputBatch

Mask = NDArray[np.bool_]
Predictor = Callable[[NDArray[Any], Mask], Verdicts]  # takes inputs, and a mask of unusable ones


@frozen(eq=False)
class FileVerdicts:
    batch: InputBatch
    is_unusable: Mask
    verdicts: Verdicts


@define(eq=False)
class _PendingFile:
    file: FileVerdicts
    rows: NDArray[np.intp]  # that have no verdict yet, in finishing order
    finish_indices: NDArray[np.int64]  # of those rows


def fill_verdicts(files: Iterable[FileVerdicts], predict: Predictor) -> Iterator[FileVerdicts]:
    """Fill in the `verdicts` of `files`, and yield each file, in order, once it is complete."""
    queue: deque[_PendingFile] = deque()
    incomplete: list[_PendingFile] = []
    next_index, file_indices = 0, set[int]()  # both restart with each capture series
    for file in files:
        batch = file.batch
        events = batch.extraction.events if batch.extraction else None
        if events is None or not len(events):
            file.verdicts.assign_rows(slice(None), predict(batch.inputs, file.is_unusable))
            queue.append(_PendingFile(file, np.zeros(0, np.intp), np.zeros(0, np.int64)))
        else:
            rows, file_index = np.argsort(events["finish_index"]), int(events["file_index"][0])
            queue.append(pending := _PendingFile(file, rows, events["finish_index"][rows]))
            if file_index in file_indices or pending.finish_indices[0] < next_index:
                _classify_events(incomplete, np.inf, predict)
                next_index, file_indices = 0, set()
            file_indices.add(file_index)
            incomplete = [item for item in (*incomplete, pending) if len(item.rows)]
            indices = np.sort(np.concatenate([item.finish_indices for item in incomplete]))
            next_index += int(np.count_nonzero(indices == next_index + np.arange(len(indices))))
            _classify_events(incomplete, next_index, predict)
        while queue and not len(queue[0].rows):
            yield queue.popleft().file
    _classify_events(incomplete, np.inf, predict)
    yield from (item.file for item in queue)


def _classify_events(files: list[_PendingFile], end_index: float, predict: Predictor) -> None:
    """Classify the pending events of `files` whose finish index is below `end_index`."""
    parts, index_parts = [], []
    for item in files:
        if count := int(item.finish_indices.searchsorted(end_index)):
            parts.append((item.file, item.rows[:count]))
            index_parts.append(item.finish_indices[:count])
            item.rows, item.finish_indices = item.rows[count:], item.finish_indices[count:]
    if not parts:
        return
    order = np.argsort(np.concatenate(index_parts), kind="stable")
    inputs = np.concatenate([file.batch.inputs[rows] for file, rows in parts])[order]
    is_unusable = np.concatenate([file.is_unusable[rows] for file, rows in parts])[order]
    verdicts, start = predict(inputs, is_unusable).select_rows(np.argsort(order)), 0
    for file, rows in parts:
        span = slice(start, start := start + len(rows))
        file.verdicts.assign_rows(rows, verdicts.select_rows(span))
