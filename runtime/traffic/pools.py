"""Preallocated storage for kernels, which cannot allocate. Each batch reserves its capacity."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.traffic.frames import Integers
from tcc.runtime.traffic.jit import copy_array, jitable

HEAD_BYTES, BLOCK_BYTES = 64, 256
_ROW_STEP, _MAX_DOUBLED_ROWS = 256, 1 << 17


class RowPool:
    """A growable array with a stack of free row indices. The initial `rows` are never allocated."""

    def __init__(self, rows: NDArray[Any]) -> None:
        self.rows = rows
        self.stack = np.zeros(1, np.int64)  # the number of free indices, then the indices

    def reserve_rows(self, count: int) -> tuple[NDArray[Any], Integers]:
        """Grow the array until `count` rows are free. Return it and the stack of free indices."""
        free_rows, size = self.stack[1 : self.stack[0] + 1], len(self.rows)
        if len(free_rows) < count:
            growth = max(count, min(size, _MAX_DOUBLED_ROWS), size // 3)
            # Few sizes recur, so the interpreter can reuse its array types.
            new_size = -(-(size + growth) // _ROW_STEP) * _ROW_STEP
            self.rows, self.stack = grow_array(self.rows, new_size), np.zeros(new_size, np.int64)
            self.release_rows(np.concatenate([np.arange(size, new_size)[::-1], free_rows]))
        return self.rows, self.stack

    def release_rows(self, indices: Integers) -> None:
        self.stack[1 + self.stack[0] :][: len(indices)] = indices
        self.stack[0] += len(indices)


@jitable
def allocate_index(stack: Integers) -> int:
    index: int = stack[stack[0]]
    stack[0] -= 1
    return index


@jitable
def release_index(stack: Integers, index: int) -> None:
    stack[0] += 1
    stack[stack[0]] = index


class RowStore(NamedTuple):  # the arrays of a `ByteRows`, passed to kernels
    heads: NDArray[np.uint8]
    blocks: NDArray[np.uint8]
    block_indices: NDArray[np.int32]  # by row and position; 0 for a block that was never written
    free_blocks: Integers


class ByteRows:
    """Stores rows of `length` bytes as a fixed head plus blocks that are allocated on first write.

    This saves memory: a port scan opens a million short sessions, and finished ones need no row.
    """

    def __init__(self, length: int) -> None:
        self._length, self._heads = length, np.zeros((1, HEAD_BYTES), np.uint8)
        self._blocks = RowPool(np.zeros((1, BLOCK_BYTES), np.uint8))  # the first stays zero
        self.blocks_per_row = max(-((HEAD_BYTES - length) // BLOCK_BYTES), 1)
        self._indices = np.zeros((1, self.blocks_per_row), np.int32)

    def reserve_rows(self, row_count: int, free_block_count: int) -> RowStore:
        blocks, free_blocks = self._blocks.reserve_rows(free_block_count)
        self._heads = grow_array(self._heads, row_count)
        self._indices = grow_array(self._indices, row_count)
        return RowStore(self._heads.reshape(-1), blocks.reshape(-1), self._indices, free_blocks)

    def pop_rows(self, rows: Integers) -> NDArray[np.uint8]:
        """Return the contents of `rows`, and clear them."""
        indices = self._indices[rows]
        tails = self._blocks.rows.take(indices.ravel(), axis=0)
        tails = tails.reshape(len(rows), self.blocks_per_row * BLOCK_BYTES)
        data = np.concatenate([self._heads.take(rows, axis=0), tails], axis=1)
        used_blocks = indices[indices != 0]
        self._heads[rows], self._blocks.rows[used_blocks], self._indices[rows] = 0, 0, 0
        self._blocks.release_rows(used_blocks)
        return data[:, : self._length]


@jitable
def write_bytes(store: RowStore, row: int, offset: int, data: Any) -> None:
    copied_bytes, size = 0, len(data)
    while copied_bytes < size:
        memory = store.heads if offset + copied_bytes < HEAD_BYTES else store.blocks
        start, count = _reserve_span(store, row, offset + copied_bytes, size - copied_bytes)
        copy_array(memory[start : start + count], data[copied_bytes : copied_bytes + count])
        copied_bytes += count


@jitable
def extract_bytes(store: RowStore, row: int, offset: int, output: Any) -> None:
    """Copy `len(output)` bytes at `offset` of `row` into `output`, and zero them in the row."""
    position, size = 0, len(output)
    while position < size:
        memory = store.heads if offset + position < HEAD_BYTES else store.blocks
        start, count = _reserve_span(store, row, offset + position, size - position)
        copy_array(output[position : position + count], memory[start : start + count])
        copy_array(memory[start : start + count], store.blocks[:count])  # the first block is zero
        position += count


@jitable
def _reserve_span(store: RowStore, row: int, offset: int, count: int) -> tuple[int, int]:
    """Return the index and size of up to `count` contiguous bytes, allocating a missing block."""
    if offset < HEAD_BYTES:
        return row * HEAD_BYTES + offset, min(count, HEAD_BYTES - offset)
    position = (offset - HEAD_BYTES) // BLOCK_BYTES
    block_offset = (offset - HEAD_BYTES) % BLOCK_BYTES
    block = store.block_indices[row, position] + 0
    if block == 0:
        store.block_indices[row, position] = block = allocate_index(store.free_blocks)
    return block * BLOCK_BYTES + block_offset, min(count, BLOCK_BYTES - block_offset)


def grow_array(array: NDArray[Any], row_count: int) -> NDArray[Any]:
    """Return `array`, padded with zeros to at least `row_count` rows."""
    if row_count <= len(array):
        return array
    padded_array = np.zeros((row_count, *array.shape[1:]), array.dtype)
    padded_array[: len(array)] = array
    return padded_array
