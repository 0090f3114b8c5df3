"""Dense values from TFLite's sparse weights."""

from __future__ import annotations

import numpy as np

from padconv.formats.tflite.flat_table import Table
from padconv.formats.tflite.schema import newer
from padconv.schemas.graph import Array

_INDEX_VECTORS = {1: ("Int32Vector", np.int32), 2: ("Uint16Vector", np.uint16), 3: ("Uint8Vector", np.uint8)}


def _indices(level: Table, name: str) -> Array:
    kind, dtype = _INDEX_VECTORS[level.scalar(f"{name}_type")]
    vector = level.table(name, kind)
    if vector is None:
        raise ValueError("a sparse dimension has no indices")
    return vector.copied("values", dtype).astype(np.int64)


def densify(sparsity: Table, values: Array, shape: tuple[int, ...]) -> Array:
    """Walk the levels in traversal order. Each is dense or compressed, and the last ones may be block axes."""
    order, block_map = sparsity.ints("traversal_order"), sparsity.ints("block_map")
    levels = sparsity.tables("dim_metadata", "DimensionMetadata")
    for table in (sparsity, *levels):
        table.check_known("the storage of a sparse tensor")
    rank, dense = len(shape), np.zeros(shape, values.dtype)
    if len(levels) != rank + len(block_map) or sorted(order) != list(range(len(levels))) or min([0, *block_map]):
        raise ValueError("sparse dimensions do not match the shape")
    blocks = {axis: levels[order.index(rank + i)].scalar("dense_size") for i, axis in enumerate(block_map)}
    strides = [stride // values.itemsize for stride in dense.strides]
    positions = np.zeros(1, np.int64)
    for level, axis in zip(levels, order):
        step = strides[axis] * blocks.get(axis, 1) if axis < rank else strides[block_map[axis - rank]]
        if level.scalar("format") == 0:
            count = level.scalar("dense_size")
            if not 0 <= count * len(positions) <= min(dense.size, 2 * len(sparsity.data)):
                raise ValueError("a sparse tensor has more entries than its shape or the file")
            positions = (positions[:, None] + np.arange(count) * step).reshape(-1)
        elif level.scalar("format") != 1:
            raise newer("the storage of a sparse tensor")
        else:
            counts, indices = np.diff(_indices(level, "array_segments")), _indices(level, "array_indices")
            if counts.sum() != len(indices) or counts.min(initial=0) < 0 or indices.min(initial=0) < 0:
                raise ValueError("sparse segments do not match their indices")
            positions = np.repeat(positions, counts.reshape(positions.shape)) + indices * step
    if len(values) < len(positions) or positions.min(initial=0) < 0:
        raise ValueError("a sparse tensor has too few values")
    dense.reshape(-1)[positions] = values[: len(positions)]
    return dense
