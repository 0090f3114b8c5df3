"""Fold scales and offsets, batch normalisation among them, into the convolution or dense layer beside them."""

from __future__ import annotations

import numpy as np

from padconv.converters import dims
from padconv.converters.passes.rewriter import Rewriter, Rule, with_constant
from padconv.schemas.graph import ABSENT, FLOAT, Array, Node, Tensor

_LAYERS = ("Conv", "ConvTranspose", "Gemm")


def _channel_axis(layer: Node) -> int:
    return layer.output.rank - 1 if layer.op == "Gemm" else 1


def _affine(node: Node | None, axis: int) -> tuple[Tensor, Array | None, Array | None] | None:
    """(x, scale, offset) for a node that scales or shifts x, by one finite value for each index of `axis`."""
    found = with_constant(node, "Mul", "Div", "Add", "Sub")
    if node is None or found is None or found[0].dtype != FLOAT or found[0].quant is not None:
        return None
    x, value = found
    shape = (1,) * (x.rank - value.ndim) + value.shape
    if any(n != 1 for a, n in enumerate(shape) if a != axis) or not isinstance(x.shape[axis], int):
        return None
    with np.errstate(all="ignore"):
        value = np.broadcast_to(
            (1 / value if node.op == "Div" else -value if node.op == "Sub" else value).reshape(-1),
            dims.fixed(x.shape[axis]),
        )
    if not np.isfinite(value).all():
        return None
    return (x, value, None) if node.op in ("Mul", "Div") else (x, None, value)


def _operands(b: Rewriter, layer: Node) -> tuple[Tensor, Array] | None:
    weights, bias = layer.inputs[1], layer.input(2)
    if (
        weights.data is None
        or weights.dtype != FLOAT
        or (bias is not ABSENT and bias.data is None)
        or layer.inputs[0].quant
    ):
        return None
    return weights, np.zeros(
        dims.fixed(layer.output.shape[_channel_axis(layer)]), FLOAT
    ) if bias is ABSENT else bias.value


def _may_scale(b: Rewriter, weights: Tensor) -> bool:
    """Scaling would unshare, widen or, beyond 64 MB, copy weights that cost more than the operator saves."""
    return (
        b.uses[weights] == 1 and weights.quant is None and (weights.size or 0) <= 2**24 and not b.context.half_weights
    )


def _scaled(weights: Tensor, factors: Array) -> Tensor:
    return Tensor.constant(
        weights.value * factors.reshape(factors.shape + (1,) * (weights.rank - factors.ndim)), name=weights.name
    )


def _after(b: Rewriter, node: Node) -> Tensor | None:
    source = next((t for t in node.inputs if t.data is None), ABSENT)
    layer = b.only(source, *_LAYERS)
    if layer is None or not (found := _affine(node, _channel_axis(layer))) or not (operands := _operands(b, layer)):
        return None
    (_, scale, offset), (weights, bias) = found, operands
    if scale is None:
        return b.copy(layer, layer.inputs[0], weights, bias + offset)[0]
    if not _may_scale(b, weights):
        return None
    return b.copy(
        layer, layer.inputs[0], _scaled(weights, scale[None] if layer.op == "ConvTranspose" else scale), bias * scale
    )[0]


def _for_each_weight(layer: Node, values: Array) -> Array:
    """One value for each input channel, laid out as the weights' first two axes."""
    groups = layer.attrs.get("group", 1)
    return np.repeat(values.reshape(groups, -1), dims.fixed(layer.inputs[1].shape[0]) // groups, axis=0)


def _before(b: Rewriter, layer: Node) -> Tensor | None:
    """An offset can move into the bias only where no padding is read: padding would not have been shifted."""
    axis, x = _channel_axis(layer), layer.inputs[0]
    found, operands = _affine(b.only(x, "Mul", "Div", "Add", "Sub"), axis), _operands(b, layer)
    if found is None or operands is None or layer.output.quant or not _may_scale(b, layer.inputs[1]):
        return None
    (x, scale, offset), (weights, bias) = found, operands
    if scale is not None:
        return b.copy(layer, x, _scaled(weights, _for_each_weight(layer, scale)))[0]
    assert offset is not None
    if not ("window" in layer.attrs and layer.attrs["window"].padded):
        if np.abs(offset).max() > 1e3:  # the sums would cancel, and lose what the subtraction kept
            return None
        shift = (
            _scaled(weights, _for_each_weight(layer, offset)).value.reshape(len(bias), -1).sum(axis=1, dtype=np.float64)
        )
        return b.copy(layer, x, weights, (bias + shift).astype(FLOAT))[0]
    earlier = _affine(b.only(x, "Mul", "Div"), axis)
    if earlier is None or earlier[1] is None or np.abs(earlier[1]).min() < 1e-6:
        return None
    shifted = b.add(earlier[0], b.along(Tensor.constant(offset / earlier[1]), axis, x.rank))  # a*x + c = a*(x + c/a)
    return b.copy(layer, shifted, _scaled(weights, _for_each_weight(layer, earlier[1])))[0]


def _shuffled_filters(b: Rewriter, node: Node) -> Tensor | None:
    """Reordering a convolution's output channels is reordering its filters."""
    layer, order = b.only(node.inputs[0], "Conv"), node.inputs[1]
    if layer is None or node.attrs["axis"] != 1 or order.data is None or order.rank != 1 or layer.attrs["group"] != 1:
        return None
    if (
        not _operands(b, layer)
        or layer.inputs[1].quant
        or b.uses[layer.inputs[1]] != 1
        or node.output.quant
        or order.shape[0] != layer.output.shape[1]
    ):
        return None
    return b.copy(layer, layer.inputs[0], *(b.gather(t, order) for t in layer.inputs[1:]))[0]


RULES: dict[str, Rule] = {"Mul Div Add Sub": _after, "Conv Gemm": _before, "Gather": _shuffled_filters}
