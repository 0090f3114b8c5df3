"""Drop operators that do nothing, and merge neighbours that can be one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from padconv.converters import core, dims
from padconv.converters.passes.rewriter import Rewriter, Rule, keeps_grid, with_constant
from padconv.schemas.graph import FLOAT, Node, Shape, Tensor


def _does_nothing(b: Rewriter, node: Node) -> Tensor | None:
    x = node.inputs[0]
    forward = node.op != "Slice" or min(node.attrs["steps"]) > 0
    return x if x.shape == node.output.shape and keeps_grid(node) and forward else None


def _neutral_operand(b: Rewriter, node: Node) -> Tensor | None:
    found = with_constant(node, node.op)
    if found is None or found[0].quant is not None or found[1].size > 4096:
        return None
    return found[0] if (found[1] == int(node.op in ("Mul", "Div"))).all() else None


def _transposes(b: Rewriter, node: Node) -> Tensor | None:
    earlier = node.inputs[0].producer
    if earlier is None or earlier.op != "Transpose" or not (keeps_grid(node) and keeps_grid(earlier)):
        return None
    return b.transpose(earlier.inputs[0], [earlier.attrs["perm"][axis] for axis in node.attrs["perm"]])


def moves_no_data(x: Tensor, perm: Sequence[int]) -> bool:
    order = [axis for axis in perm if x.shape[axis] != 1]
    return order == sorted(order)


def _as_constant_shape(shape: Shape) -> list[int] | None:
    count = dims.open_count(shape)
    return [n if isinstance(n, int) else -1 for n in shape] if count == 0 or (count == 1 and 0 not in shape) else None


def _reshapes(b: Rewriter, node: Node) -> Tensor | None:
    """A chain of reshapes is its last one. A target with at most one open length needs no arithmetic."""
    x, y = node.inputs[0], node.output
    while (earlier := x.producer) is not None and keeps_grid(earlier):
        trivial = earlier.op == "Transpose" and moves_no_data(earlier.inputs[0], earlier.attrs["perm"])
        if earlier.op not in core.RESHAPES and not trivial:
            break
        x = earlier.inputs[0]
    if x.quant != y.quant or x.shape == y.shape:
        return x if x.quant == y.quant else None
    computed, target = node.op == "Reshape" and node.inputs[1].data is None, _as_constant_shape(y.shape)
    if target is not None and (computed or x is not node.inputs[0]):
        return b.reshape(x, target)
    return b.op("Reshape", x, node.inputs[1]) if computed and x is not node.inputs[0] else None


def _transpose_as_reshape(b: Rewriter, node: Node) -> Tensor | None:
    target = _as_constant_shape(node.output.shape)
    if target is None or not keeps_grid(node) or not moves_no_data(node.inputs[0], node.attrs["perm"]):
        return None
    return b.reshape(node.inputs[0], target)


def _casts(b: Rewriter, node: Node) -> Tensor | None:
    """A cast through a type that holds every value is one cast."""
    middle = node.inputs[0]
    if middle.producer is None or middle.op != "Cast" or middle.quant or node.output.quant:
        return None
    x = middle.producer.inputs[0]
    exact = np.can_cast(x.dtype, middle.dtype) and (
        x.dtype.kind == middle.dtype.kind or x.dtype.itemsize < middle.dtype.itemsize
    )
    sizes = x.items is not None and x.dtype.kind == middle.dtype.kind == "i"
    return b.cast(x, node.output.dtype) if (exact or sizes or _whole_bytes(x, middle)) and not x.quant else None


def _whole_bytes(x: Tensor, middle: Tensor) -> bool:
    """Whether `x` is a rounded value plus a rounded offset, clipped to a byte, as dynamic quantisation makes it."""
    if (
        middle.dtype != np.uint8
        or x.producer is None
        or x.op != "Clip"
        or (x.producer.attrs["low"], x.producer.attrs["high"]) != (0, 255)
    ):
        return False
    total = x.producer.inputs[0].producer
    return total is not None and total.op == "Add" and all(t.op == "Round" for t in total.inputs)


def _clips(b: Rewriter, node: Node) -> Tensor | None:
    x, y, low, high = node.inputs[0], node.output, node.attrs["low"], node.attrs["high"]
    if y.quant is not None:  # a grid clips too
        bounds = np.iinfo(y.stored)
        if y.quant.stored([low, high]).tolist() == [bounds.min, bounds.max]:
            return b.requantize(x, y.quant)
    earlier = b.only(x, "Clip")
    if earlier is None or not earlier.attrs["low"] <= earlier.attrs["high"] or not low <= high:
        return None
    least, most = (min(max(earlier.attrs[key], low), high) for key in ("low", "high"))
    return b.op("Clip", earlier.inputs[0], low=least, high=most, grid=y.quant)


def _bound_as_clip(b: Rewriter, node: Node) -> Tensor | None:
    """Only where TFLite can fuse the clip: a bound of 0 from below, or one from above on such a clip."""
    found = with_constant(node, node.op)
    if found is None or found[1].size != 1 or found[0].dtype != FLOAT:
        return None
    x, bound = found[0], found[1].item()
    if node.op == "Max":
        return b.clip(x, low=0) if bound == 0 else None
    return b.clip(x, high=bound) if bound == 6 or x.op == "Clip" else None


def _slices(b: Rewriter, node: Node) -> Tensor | None:
    earlier = b.only(node.inputs[0], "Slice")
    if (
        earlier is None
        or set(earlier.attrs["axes"]) & set(node.attrs["axes"])
        or node.inputs[0].items
        or node.output.quant
    ):
        return None
    starts, ends = (b.concat([earlier.inputs[i], node.inputs[i]], 0) for i in (1, 2))
    return b.op(
        "Slice",
        earlier.inputs[0],
        starts,
        ends,
        **{key: earlier.attrs[key] + node.attrs[key] for key in ("axes", "steps")},
    )


def _needless_expand(b: Rewriter, node: Node) -> Tensor | None:
    """An operator that broadcasts needs no Expand before it."""
    for index, tensor in enumerate(node.inputs):
        if tensor.producer is not None and tensor.op == "Expand" and keeps_grid(tensor.producer):
            inputs = [*node.inputs[:index], tensor.producer.inputs[0], *node.inputs[index + 1 :]]
            if dims.broadcast(*(t.shape for t in inputs)) == node.output.shape:
                return b.copy(node, *inputs, grid=node.output.quant)[0]
    return None


def _mean_then_flatten(b: Rewriter, node: Node) -> Tensor | None:
    x, mean = node.inputs[0], node.inputs[0].producer
    if (
        mean is None
        or mean.op not in core.REDUCTIONS
        or b.uses[x] != 1
        or not mean.attrs["keepdims"]
        or not keeps_grid(node)
    ):
        return None
    rest = tuple(n for axis, n in enumerate(x.shape) if axis not in mean.attrs["axes"])
    return b.copy(mean, keepdims=False, grid=x.quant)[0] if rest == node.output.shape else None


RULES: dict[str, Rule] = {
    "Slice Tile Expand": _does_nothing,
    "Add Sub Mul Div": _neutral_operand,
    "Transpose": _transposes,
    "Reshape Squeeze Unsqueeze": _reshapes,
    "Cast": _casts,
    "Clip": _clips,
    "Max Min": _bound_as_clip,
    "Slice": _slices,
    "Add Sub Mul Div Where Equal": _needless_expand,
}
# Only after transposes have sunk, since these hide a layout from that pass.
LATE_RULES: dict[str, Rule] = {"Transpose": _transpose_as_reshape}
TFLITE_RULES: dict[str, Rule] = {"Reshape Squeeze": _mean_then_flatten}
