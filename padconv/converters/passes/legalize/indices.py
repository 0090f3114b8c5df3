"""Index arithmetic in int32, for engines that have no int64. Every valid index fits."""

from __future__ import annotations

import numpy as np

from padconv.converters.ir import op_defs
from padconv.converters.passes.manager import rule_pass
from padconv.converters.passes.rewriter import Rewriter, Rule
from padconv.schemas.graph import BOOL, INT32, INT64, Node, Tensor, name_set

_INT32 = np.iinfo(INT32)
# Not Mod or Div, which make a small index of a large number, as a hash does.
_INDEX_ARITHMETIC = (
    op_defs.MOVES - {"Split"} | op_defs.COMPARISONS | name_set("Add Sub Mul Neg Max Min Where And ReduceSum CumSum")
)
_DEEPEST = 32


def _fits(x: Tensor) -> bool:
    return x.data is None or bool(((_INT32.min <= x.data) & (x.data <= _INT32.max)).all())


def _narrowed(b: Rewriter, x: Tensor, done: dict[Tensor, Tensor], depth: int = 0) -> Tensor:
    """An index, or a condition on indices, computed anew from int32 forms of the values that it comes from."""
    if x.dtype not in (INT64, BOOL):
        return x
    if x not in done:
        node = x.producer
        if node is None or node.op not in _INDEX_ARITHMETIC or depth > _DEEPEST or not all(map(_fits, node.inputs)):
            done[x] = b.cast(x, INT32) if x.dtype == INT64 else x
        else:
            data = range(len(node.inputs)) if node.op == "Where" else op_defs.data_positions(node)
            inputs = [_narrowed(b, t, done, depth + 1) if i in data else t for i, t in enumerate(node.inputs)]
            [done[x]] = b.copy(node, *inputs)
    return done[x]


def _gather(b: Rewriter, node: Node) -> Tensor | None:
    x, indices = node.inputs
    if indices.dtype != INT64 or indices.data is not None:
        return None
    return b.copy(node, x, _narrowed(b, indices, {}), out_quant=node.output.quant)[0]


def _cast_first(b: Rewriter, node: Node) -> Tensor | None:
    """A mask that comes as int64 is cast before it is moved, which leaves one operator to the processor."""
    move = node.inputs[0].producer
    if move is None or move.output.dtype != INT64 or move.op not in op_defs.MOVES - {"Split", "Concat", "Pad"}:
        return None
    return b.copy(move, b.cast(move.inputs[0], node.attrs["to"]))[0]


def _widened_in_vain(b: Rewriter, node: Node) -> Tensor | None:
    widening = node.inputs[0].producer
    if widening is None or widening.op != "Cast" or widening.output.dtype != INT64 or node.output.dtype != INT32:
        return None
    return b.cast(widening.inputs[0], INT32)


_RULES: dict[str, Rule] = {"Gather GatherND": _gather, "Cast": _cast_first}
NARROW_INDICES = rule_pass("narrow indices", _RULES, {"Cast": _widened_in_vain})
