"""Attention masks such as -1e4 and -1e9 both mean "never", but only for scores that are far smaller than either."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from padconv.formats import op_roles
from padconv.schemas.graph import Graph, Node, name_set
from padconv.verification.inputs import operands

_MASKED = name_set("Softmax Sigmoid SOFTMAX LOGISTIC")
_MASKING = operands.SELECTS | name_set("Add Sub Mul ADD SUB MUL")
_LEAST_MASK = 1e4


def ceiling(a: Sequence[Node], b: Sequence[Node]) -> float:
    """Return the largest value to feed these nodes of the two models. It is infinite unless their masks differ."""
    sides = [list(Graph(nodes=list(nodes)).walk()) for nodes in (a, b)]
    ops = {node.op for nodes in sides for node in nodes}
    a_masks, b_masks = (set() if ops.isdisjoint(_MASKED) else _masks(nodes) for nodes in sides)
    if a_masks == b_masks or len(a_masks | b_masks) < 2:
        return math.inf
    least = min(a_masks | b_masks)
    return least / 10 if ops.isdisjoint(op_roles.WEIGHTED) else math.sqrt(least) / 8


def _masks(nodes: Sequence[Node]) -> set[float]:
    constants = (operands.constant_of(tensor) for node in nodes if node.op in _MASKING for tensor in node.inputs)
    sizes = (float(np.abs(x).max(initial=0)) for x in constants if x is not None and x.dtype.kind == "f")
    return {size for size in sizes if size >= _LEAST_MASK}
