"""Push Squeeze below elementwise operators, so that one-dimensional convolutions stay four-dimensional between layers."""

from __future__ import annotations

from typing import Any

from padconv.converters import core
from padconv.converters.passes.rewriter import Rewriter, Rule, keeps_grid
from padconv.schemas.graph import ABSENT, Node, Tensor
from padconv.schemas.pad import with_pairs


def _below(b: Rewriter, node: Node) -> Tensor | None:
    live = [
        t
        for t in (node.inputs if node.op in core.ELEMENTWISE or node.op == "Concat" else node.inputs[:1])
        if t.data is None
    ]
    squeezes = [
        t.producer
        for t in live
        if t.producer and t.op == "Squeeze" and keeps_grid(t.producer) and t.rank == node.output.rank
    ]
    if (
        not live
        or len(squeezes) < len(live)
        or any(s.attrs != squeezes[0].attrs or s.inputs[0].rank != 4 for s in squeezes)
    ):
        return None
    axes, changes = squeezes[0].attrs["axes"], dict[str, Any]()
    if not all(_from_window(s.inputs[0]) for s in squeezes) or (node.op == "Pad" and len(node.inputs) > 1):
        return None
    if node.op == "Pad":
        pairs = node.attrs["spec"].to_tflite()
        for axis in axes:
            pairs.insert(axis, [0, 0])
        changes["spec"] = with_pairs(node.attrs["spec"], pairs)
    if node.op == "Concat":
        changes["axis"] = [axis for axis in range(4) if axis not in axes][node.attrs["axis"]]
    inputs = [
        t.producer.inputs[0]
        if t.producer
        else t
        if t.rank == 0
        else b.unsqueeze(b.with_rank(t, node.output.rank), *axes)
        for t in node.inputs
    ]
    return b.squeeze(b.copy(node, *inputs, grid=node.output.quant, **changes)[0], *axes)


def _from_window(x: Tensor) -> bool:
    for _ in range(8):
        if x.op in core.SPATIAL or x.producer is None:
            break
        x = next((t for t in x.producer.inputs if t.rank == 4 and t.data is None), ABSENT)
    return x.op in core.SPATIAL


RULES: dict[str, Rule] = {" ".join(sorted(core.ELEMENTWISE | {"Pad", "Concat"})): _below}
