"""Which values an integer input may take, judged by what reads it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from padconv.formats import op_roles
from padconv.schemas.graph import Graph, Node, Tensor, name_set

_DATA_OF_INDEX = {"Gather": 1, "GatherElements": 1, "GatherND": 1, "GATHER": 1, "GATHER_ND": 1, "EMBEDDING_LOOKUP": 0}
_DATA_OF_INDEX |= dict.fromkeys(["ScatterND", "ScatterElements", "Scatter"], 1)
# From this position on, an operator's inputs are sizes, counts or axes, where a large value asks for a large result.
_FIRST_SIZE = dict.fromkeys(name_set("Range ConstantOfShape Loop RANGE FILL WHILE SCATTER_ND SPARSE_TO_DENSE"), 0)
_FIRST_SIZE |= dict.fromkeys(
    op_roles.RESIZES
    | name_set(
        "Reshape Expand Tile Slice Split TopK OneHot Pow BitShift ReverseSequence LSTM GRU RNN NonMaxSuppression "
        "RESHAPE BROADCAST_TO TILE SLICE STRIDED_SLICE TOPK_V2 POW RIGHT_SHIFT REVERSE_SEQUENCE"
    ),
    1,
)
_AXES = {"Pad": 3, "Slice": 3} | dict.fromkeys(["Squeeze", "Unsqueeze", "CumSum", "SUM", "MEAN", "CUMSUM"], 1)
_DIVIDERS = ("Div", "Mod", "DIV", "FLOOR_DIV", "FLOOR_MOD")
_SMALL_TABLE = 2  # rows that a table is taken to have, where its size is unknown


@dataclass
class Domain:
    low: int
    high: int
    compared: Sequence[int] = ()  # constants that the model tests the input against
    distinct: bool = False  # as axes are, and the places that a scatter writes to

    def narrow(self, low: int, high: int) -> None:
        self.low = min(max(self.low, low), self.high)
        self.high = max(min(self.high, high), self.low)


def domain_of(tensor: Tensor, graph: Graph, users: dict[Tensor, list[Node]]) -> Domain:
    bounds = np.iinfo(tensor.stored)
    domain, indexes, values = Domain(max(bounds.min, -(2**31)), min(bounds.max, 2**31 - 1)), False, [tensor]
    seen = {tensor}
    for value in values:
        for node in users.get(value, ()):
            for position in (i for i, t in enumerate(node.inputs) if t is value):
                if _DATA_OF_INDEX.get(node.op) == position:
                    domain.narrow(0, _rows(node, node.inputs[0 if position else 1]) - 1)
                    indexes, domain.distinct = True, domain.distinct or node.op in ("ScatterElements", "Scatter")
                elif position == _AXES.get(node.op, 1 if node.op.startswith(("Reduce", "REDUCE")) else None):
                    domain.narrow(0, 0)
                    domain.distinct = True
                elif node.op in op_roles.PADS and position == 1:
                    domain.narrow(0, 2)
                elif position >= _FIRST_SIZE.get(node.op, len(node.inputs)):
                    domain.narrow(1, 3)
                elif node.op in _DIVIDERS and position == 1:
                    domain.narrow(1, 9)
                elif node.op in ("OneHot", "ONE_HOT"):
                    domain.narrow(0, int(node.input(1).scalar() or _SMALL_TABLE) - 1)
                elif node.op in ("Equal", "EQUAL") and (other := node.inputs[1 - position].data) is not None:
                    domain.compared = [*domain.compared, *np.unique(other).astype(np.int64)[:1024].tolist()]
                elif _passes_on(node) and node.output not in seen:
                    seen.update(node.outputs)
                    values += node.outputs
    if "mask" in tensor.name.lower():
        domain.narrow(0, 1)
    elif not indexes and tensor.stored.itemsize > 1:
        domain.narrow(-100, 100)
    domain.compared = [n for n in domain.compared if bounds.min <= n <= bounds.max and not indexes]
    return domain


def _passes_on(node: Node) -> bool:
    """Whether the result holds the same numbers; or nearly, as where a converter wraps negative indices."""
    return node.op in op_roles.COPIES or node.op in ("Where", "SELECT", "SELECT_V2", "FLOOR_MOD", "Mod")


def _rows(node: Node, table: Tensor) -> int:
    while not table.ranked and table.producer is not None and table.op in op_roles.DEQUANTIZERS | {"Cast", "Identity"}:
        table = table.producer.inputs[0]
    sizes = [n if isinstance(n, int) else _SMALL_TABLE for n in table.shape] or [_SMALL_TABLE]
    if "ND" not in node.op:
        return sizes[int(node.attrs.get("axis", 0)) % len(sizes)]
    depth = node.inputs[1].shape[-1] if node.inputs[1].rank else None
    return min(sizes[: depth + node.attrs.get("batch_dims", 0)] if isinstance(depth, int) and depth else sizes)
