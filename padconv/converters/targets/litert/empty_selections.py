"""Pad layers with a spare row where the model itself may make their input empty, as a list of detections may be.

On an empty batch, XNNPACK's convolutions and pools leave their output shape unset, and report no error. They are padded
after any operator that may leave no rows. Its product of two run-time matrices stops with an error if either is empty.
LiteRT's softmax crashes on an empty axis. Those two are padded only after a selection by value, because transformers
slice by size in every layer.
"""

from __future__ import annotations

import math

from padconv.converters.ir import symbolic
from padconv.converters.ir.context import Context
from padconv.converters.rewriting.rewriter import Rewriter, rewrite
from padconv.schemas.graph import Graph, Node, Tensor, name_set

_WINDOWS = name_set("Conv ConvTranspose MaxPool AveragePool")
_SELECTING_BY_VALUE = name_set("NonZero Unique")
_SHORTENING = _SELECTING_BY_VALUE | name_set("Slice TopK Range Loop If")


def _nodes_after(graph: Graph, ops: frozenset[str]) -> set[Node]:
    """Return the nodes that read a tensor whose size may depend on a dynamic size that one of `ops` decides."""
    selected, nodes = set[Tensor](), set[Node]()
    for node in graph.walk():
        if not selected.isdisjoint(node.reads()):
            nodes.add(node)
            selected.update(x for inner in node.subgraphs() for x in inner.inputs if x.size is None)
        if node in nodes or (node.op in ops and any(y.size is None for y in node.outputs)):
            selected.update(y for y in node.outputs if y.size is None or y.dtype.kind in "iu")
    return nodes


def _with_spare(b: Rewriter, x: Tensor, axes: list[int]) -> Tensor:
    return b.pad_axes(x, dict.fromkeys(axes, (0, 1)))


def _window(b: Rewriter, node: Node) -> Tensor | None:
    [y] = b.copy(node, _with_spare(b, node.inputs[0], [0]), out_quant=node.output.quant)
    return b.slice(y, 0, 0, -1)


def _product(b: Rewriter, node: Node) -> Tensor | None:
    """Pad each dynamic axis of a MatMul by one, then slice the result. Zeros on the inner axis change no sum."""
    x, y = node.inputs
    rows, inner, columns = (
        symbolic.dynamic_count(dims) == len(dims) for dims in ([x.shape[-2]], [x.shape[-1], y.shape[-2]], [y.shape[-1]])
    )
    if not (rows or inner or columns):
        return None
    x = _with_spare(b, x, [x.rank - 2] * rows + [x.rank - 1] * inner)
    y = _with_spare(b, y, [y.rank - 2] * inner + [y.rank - 1] * columns)
    [result] = b.copy(node, x, y, out_quant=node.output.quant)
    for axis in [-2] * rows + [-1] * columns:
        result = b.slice(result, axis, 0, -1)
    return result


def _softmax(b: Rewriter, node: Node) -> Tensor | None:
    """Append a score of -inf, which changes no other probability, and slice it off the result."""
    x, axis = node.inputs[0], node.attrs["axis"]
    if isinstance(x.shape[axis], int):
        return None
    [result] = b.copy(node, b.pad_axes(b.requantize(x, None), {axis: (0, 1)}, fill=-math.inf))
    return b.requantize(b.slice(result, axis, 0, -1), node.output.quant)


_AFTER_A_SELECTION = {"MatMul": _product, "Softmax": _softmax, "LogSoftmax": _softmax}


def guard_empty_selections(graph: Graph, context: Context) -> None:
    given = {n for x in graph.inputs for n in x.shape}  # the caller decides these sizes
    exposed = {node for node in _nodes_after(graph, _SELECTING_BY_VALUE) if node.op in _AFTER_A_SELECTION}
    for node in _nodes_after(graph, _SHORTENING):
        if node.op in _WINDOWS and not isinstance(batch := node.inputs[0].shape[0], int) and batch not in given:
            exposed.add(node)

    def add_spare_row(b: Rewriter, node: Node) -> Tensor | None:
        if node not in exposed:
            return None
        return _AFTER_A_SELECTION.get(node.op, _window)(b, node)

    if exposed:
        rewrite(graph, context, {" ".join([*sorted(_WINDOWS), *_AFTER_A_SELECTION]): add_spare_row}, again=False)
