"""Small constructions that several operator families share."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from padconv.converters.backends.base import Backend
from padconv.converters.ir import op_defs, symbolic
from padconv.converters.ir.builder import Builder, Value
from padconv.converters.ir.lengths import Length, product
from padconv.converters.registry import Handler
from padconv.schemas import limits
from padconv.schemas.errors import UnsupportedError
from padconv.schemas.graph import INT32, INT64, Tensor


def requantize_to_output(b: Backend, x: Tensor) -> Tensor:
    """`x` quantised as the current node's result is, which operators that only copy values demand."""
    return b.requantize(x, b.out.quant)


def runs(keys: Sequence[object]) -> list[list[int]]:
    """Neighbouring axes with equal keys, together. An axis whose key is None stands alone."""
    groups: list[list[int]] = []
    for axis, key in enumerate(keys):
        if groups and key is not None and key == keys[axis - 1]:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def merge_axes(b: Builder, x: Tensor, groups: Sequence[Sequence[int]]) -> Tensor:
    return b.reshape(x, [product([b.dim(x, axis) for axis in group]) for group in groups])


def from_start(b: Builder, indices: Tensor, n: Length | Tensor) -> Tensor:
    """ONNX counts a negative index from the end. One that is out of range stays so, and fails the run as in ONNX.

    A tensor `n` holds the lengths of the axes that the last axis of `indices` indexes.
    """
    indices = indices if indices.dtype in (INT32, INT64) else b.cast(indices, INT32)
    if isinstance(n, Tensor):
        return coordinates_from_start(b, indices, b.lengths(n))
    return _counted_from_start(b, indices, b.scalar(n, indices.dtype))


def coordinates_from_start(b: Builder, indices: Tensor, sizes: Sequence[Length], batches: Length = 1) -> Tensor:
    """Indices into several axes at once. TFLite checks only the offset that they add up to."""
    beyond = [product([batches, *sizes[: axis + 1]]) for axis in range(len(sizes))]
    return _checked(b, indices, b.vector(sizes), b.vector(beyond))


def _checked(b: Builder, indices: Tensor, length: Tensor, beyond: Tensor) -> Tensor:
    """An index outside its axis would reach a neighbouring row. `beyond` replaces it, and leaves the whole tensor."""
    length = b.cast(length, indices.dtype)
    counted = _counted_from_start(b, indices, length)
    inside = b.op("And", b.op("GreaterOrEqual", counted, 0), b.op("Less", counted, length))
    return b.where(inside, counted, b.cast(beyond, indices.dtype))


def _counted_from_start(b: Builder, indices: Tensor, length: Tensor) -> Tensor:
    if _never_negative(indices) or (indices.data is not None and indices.data.min(initial=0) >= 0):
        return indices
    return b.sub(indices, b.mul(b.clip(indices, -1, 0), length))  # every engine has these, and not all can select


def _never_negative(indices: Tensor) -> bool:
    given = [t.scalar() for t in indices.producer.inputs] if indices.producer else []
    if indices.op == "Range":
        return given[::2] == [0, 1]
    if indices.producer is not None and indices.op == "TopK":
        return indices is indices.producer.outputs[1]
    return indices.op in ("ArgMax", "ArgMin", "NonZero") or (indices.op == "Mod" and (given[1] or 0) > 0)


def check_unroll_limit(count: int, what: str) -> int:
    if count > limits.UNROLLED_STEPS:
        raise UnsupportedError(f"it has {count} {what}; the limit is {limits.UNROLLED_STEPS}")
    return count


def one_hot(b: Builder, indices: Tensor, depth: Length, axis: int) -> Tensor:
    """True where a new axis has the position that `indices` names."""
    positions = b.along(b.cast(b.arange(0, depth), indices.dtype), axis, indices.rank + 1)
    return b.op("Equal", b.unsqueeze(indices, axis), positions)


def lowest(x: Tensor) -> float:
    """A value that wins no maximum."""
    if x.quant:
        return float(x.quant.real(np.array(np.iinfo(x.stored).min, x.stored)))
    return np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -math.inf


def linear_indices(b: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Where in flattened `x` each element of `indices` points, as GatherElements and ScatterElements mean it."""
    axis, sizes = symbolic.axis_of(axis, x.rank), b.sizes(x)
    offset: Value = 0
    for other in range(x.rank):
        if other != axis:
            steps = b.mul(b.arange(0, b.dim(indices, other)), b.scalar(product(sizes[other + 1 :])))
            offset = b.add(b.along(steps, other, x.rank), offset)
    chosen = _checked(b, b.cast(indices, INT64), b.scalar(sizes[axis]), b.scalar(product(sizes[: axis + 1])))
    return b.add(b.mul(chosen, b.scalar(product(sizes[axis + 1 :]))), offset)


def plain(op: str) -> Handler:
    """The handler of an operator that is an IR operator as it stands. Nodes are checked against its signature."""
    if op in op_defs.UNARY:
        return lambda b, x: b.op(op, x)
    if op in op_defs.BINARY:
        return lambda b, x, y: b.op(op, x, y)
    assert op == "Where"
    return lambda b, condition, x, y: b.op(op, condition, x, y)
