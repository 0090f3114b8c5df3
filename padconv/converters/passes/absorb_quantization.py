"""Turn quantise and dequantise nodes into the grids of the tensors around them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from padconv.converters import core
from padconv.converters.builder import Builder, Context
from padconv.converters.passes.rewriter import Rewriter, Rule
from padconv.schemas.graph import ABSENT, FLOAT, Graph, Node, Tensor


def _requantize(b: Rewriter, node: Node) -> Tensor | None:
    x, grid = node.inputs[0], node.output.quant
    if x.quant == grid:
        return x
    if x.producer is not None and x.op == "Requantize" and x.quant is None:
        return b.requantize(x.producer.inputs[0], grid)
    if grid is None or not _may_take_grid(b, x):
        return None
    # Rounding commutes with an operator that only selects values, so the grid moves up to what computes them.
    pending = [x]
    while pending:
        tensor = pending.pop()
        tensor.quant = grid
        assert tensor.producer is not None
        if tensor.op in core.SELECTIONS and len(tensor.producer.outputs) == 1:
            pending += [t for t in core.data_inputs(tensor.producer) if _may_take_grid(b, t)]
    return x


def _may_take_grid(b: Rewriter, x: Tensor) -> bool:
    takes = x.op in core.SPATIAL | core.MOVES | core.ELEMENTWISE | core.REDUCTIONS or x.op in (
        "Gemm",
        "MatMul",
        "Softmax",
        "LogSoftmax",
    )
    return takes and x.op not in core.CONVERSIONS and x.quant is None and x.dtype == FLOAT and b.uses[x] == 1


def _real(b: Rewriter, node: Node) -> Tensor | None:
    """Stored integers that were only moved or pooled since they were made never stopped being real values."""
    grid, maker = node.attrs["quant"], node.inputs[0].producer
    if maker is None:
        return None
    if maker.op == "Raw":
        return b.requantize(maker.inputs[0], grid) if maker.attrs["quant"] == grid else None
    nearest = maker.op == "Resize" and maker.attrs["mode"] == "nearest"
    if (
        not (nearest or maker.op in core.MOVES | {"MaxPool", "Max", "Min"})
        or maker.input(2) is not ABSENT
        and maker.op == "Pad"
    ):
        return None
    positions, changes = core.data_positions(maker), {}
    inputs = [b.op("Real", t, quant=grid) if i in positions else t for i, t in enumerate(maker.inputs)]
    if maker.op == "Pad" and (spec := maker.attrs["spec"]).mode == "constant":
        changes["spec"] = replace(spec, fill=float(grid.real(np.array(spec.fill, grid.dtype))))
    return b.copy(maker, *inputs, grid=grid, **changes)[maker.outputs.index(node.inputs[0])]


def _raw(b: Rewriter, node: Node) -> Tensor | None:
    maker = node.inputs[0].producer
    return maker.inputs[0] if maker and maker.op == "Real" and maker.attrs["quant"] == node.attrs["quant"] else None


RULES: dict[str, Rule] = {"Requantize": _requantize, "Real": _real, "Raw": _raw}


def absorb_interface(graph: Graph) -> None:
    """An integer input or output with a single meaning becomes a quantised one, as TFLite declares them."""
    users = graph.users()
    for tensor in graph.inputs:
        readers = users.get(tensor, [])
        grids = {node.attrs["quant"] if node.op == "Real" else None for node in readers}
        if len(grids) == 1 and (grid := grids.pop()) is not None and tensor not in graph.outputs:
            tensor.dtype, tensor.quant = FLOAT, grid
            for node in readers:
                node.op = "Requantize"
    for tensor in graph.outputs:
        if tensor.producer is not None and tensor.op == "Raw" and tensor not in users:
            tensor.dtype, tensor.quant, tensor.producer.op = FLOAT, tensor.producer.attrs["quant"], "Requantize"


def dequantize(graph: Graph, context: Context) -> None:
    """Take every grid away but those of the interface. A grid's clipping stays: it may stand for an activation."""
    interface = [tensor.quant for tensor in graph.outputs]
    for inner in graph.graphs():
        builder = Builder(context)
        for node in inner.nodes:
            builder.label = node.name
            node.inputs = [builder.requantize(t, None) if t.data is not None else t for t in node.inputs]
            builder.nodes.append(node)
            if node.op == "Requantize":
                node.attrs = {"quant": None}
            for index, tensor in enumerate(node.outputs):
                grid = tensor.quant
                if grid is None or node.op == "Real":
                    continue
                # Later nodes and subgraphs keep reading `tensor`, which becomes the clipped result.
                node.outputs[index] = free = Tensor(FLOAT, tensor.shape, producer=node)
                low, high = grid.real(
                    np.array([np.iinfo(grid.dtype).min, np.iinfo(grid.dtype).max], grid.dtype)
                ).tolist()
                selects = node.op in core.MOVES | {"MaxPool", "Sigmoid", "Tanh", "Softmax", "AveragePool", "Resize"}
                op, attrs = ("Requantize", {"quant": None}) if selects else ("Clip", {"low": low, "high": high})
                builder.nodes.append(Node(op, [free], [tensor], attrs, node.name))
                tensor.quant = None
        inner.nodes = builder.nodes
    ends = Builder(context)
    graph.outputs = [ends.requantize(tensor, grid) for tensor, grid in zip(graph.outputs, interface)]
    graph.nodes += ends.nodes
