"""Infer from a graph which range an input expects."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from padconv.formats import op_roles
from padconv.schemas.graph import Node, Tensor
from padconv.schemas.quantization import Quantization
from padconv.verification.inputs import operands

Range = tuple[float, float]


def expected_range(
    tensor: Tensor, users: Mapping[Tensor, Sequence[Node]], quants: Mapping[Tensor, Quantization]
) -> Range | None:
    """Return the input range that the first operators map to -1..1, or to a quantiser's range.

    For example, `x / 127.5 - 1` gives 0..255. Returns None if the graph gives no hint.
    """
    gain, offset, low, high = 1.0, 0.0, -1.0, 1.0
    while len(readers := _readers(tensor, users)) == 1:
        node = readers[0]
        if node.op in op_roles.QUANTIZERS and node.output in quants:
            low, high = quants[node.output].range
            break
        if step := _affine(node, tensor):
            gain, offset = gain * step[0], offset * step[0] + step[1]
        elif node.op not in op_roles.COPIES or op_roles.data_input(node) is not tensor:
            break
        tensor = node.output
    if not gain or (gain, offset, low, high) == (1, 0, -1, 1):
        return None
    first, second = (low - offset) / gain, (high - offset) / gain
    return (min(first, second), max(first, second)) if math.isfinite(first * second) else None


def first_quantization(
    tensor: Tensor, users: Mapping[Tensor, Sequence[Node]], quants: Mapping[Tensor, Quantization]
) -> Quantization | None:
    """Return the parameters with which a model quantises a float input before any arithmetic, or None."""
    while len(readers := _readers(tensor, users)) == 1 and readers[0].op in op_roles.COPIES:
        tensor = readers[0].output
        if readers[0].op in op_roles.QUANTIZERS:
            return quants.get(tensor)
    return None


def _readers(tensor: Tensor, users: Mapping[Tensor, Sequence[Node]]) -> list[Node]:
    return [node for node in users.get(tensor, ()) if node.op not in op_roles.SHAPE_READERS]


def _affine(node: Node, tensor: Tensor) -> tuple[float, float] | None:
    """Return the gain and offset of arithmetic with a constant. A per-channel constant is averaged."""
    if node.op.upper() not in ("ADD", "SUB", "MUL", "DIV") or len(node.inputs) != 2:
        return None
    first = node.inputs[0] is tensor
    constant = operands.constant_of(node.inputs[1] if first else node.inputs[0])
    if constant is None or not constant.size:
        return None
    mean, size = float(np.mean(constant, dtype=np.float64)), float(np.mean(np.abs(constant), dtype=np.float64))
    match node.op.upper():
        case "ADD":
            return 1, mean
        case "SUB":
            return (1, -mean) if first else (-1, mean)
        case "MUL":
            return math.copysign(size, mean), 0
    return (math.copysign(1 / size, mean), 0) if first and size else None
