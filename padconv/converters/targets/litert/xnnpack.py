"""Rewrites that give the same result and run faster on TFLite's kernels, or avoid a fault of XNNPACK."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from padconv.converters.ir import symbolic
from padconv.converters.rewriting.rewriter import Rewriter, Rule, with_constant
from padconv.converters.rewriting.tables import checked
from padconv.converters.targets.litert.integer_kernels import STATIC_KERNELS
from padconv.schemas.graph import ABSENT, FLOAT, INT32, INT64, Node, Tensor

_LONG_FILTER = 16


def _monotonic_input(node: Node) -> Tensor | None:
    """Return the input of a non-decreasing activation with scalar parameters. Clip is excluded, because it fuses."""
    if node.op in ("Sigmoid", "Tanh", "Elu") or (node.op == "LeakyRelu" and node.attrs["alpha"] >= 0):
        return node.inputs[0]
    found = with_constant(node, "Max", "Min")
    return found[0] if found and found[1].size == 1 else None


def _pool_first(b: Rewriter, node: Node) -> Tensor | None:
    """Move a strided MaxPool before non-decreasing activations, so that they process fewer values."""
    x, chain = node.inputs[0], []
    while (maker := b.only(x, x.op)) and (earlier := _monotonic_input(maker)) and earlier.quant is None:
        chain.append(maker)
        x = earlier
    if not chain or node.output.quant or max(node.attrs["window"].strides) == 1:
        return None
    [y] = b.copy(node, x)
    for step in reversed(chain):
        [y] = b.copy(step, *(y if t.data is None else t for t in step.inputs))
    return y


def _gated_residual(b: Rewriter, node: Node) -> Tensor | None:
    """Rewrite x + x*gate as x*(gate + 1) if the gate is the smaller tensor."""
    for x, other in (node.inputs, node.inputs[::-1]):
        product = b.only(other, "Mul")
        if product is None or x not in product.inputs or x.dtype != FLOAT or x.quant or node.output.quant:
            continue
        gate = product.inputs[1] if product.inputs[0] is x else product.inputs[0]
        if x.shape == node.output.shape != gate.shape:
            return b.mul(x, b.add(gate, 1))
    return None


def _has_positive_floor(x: Tensor) -> bool:
    """Whether `x` has a positive epsilon added or as its lower bound. XNNPACK's RSQRT returns NaN for zero."""
    if x.quant is not None:  # the epsilon may have been rounded to zero
        return False
    if x.producer is not None and x.op == "Clip":
        return bool(x.producer.attrs["low"] > 0)
    found = with_constant(x, "Add", "Max")
    return found is not None and bool((found[1] > 0).all())


def _inverse_root(b: Rewriter, node: Node) -> Tensor | None:
    """Rewrite x / sqrt(y) with Rsqrt, if x is 1 or y is a smaller tensor that broadcasts."""
    (x, y), root = node.inputs, b.only(node.inputs[1], "Sqrt")
    if root is None or node.output.dtype != FLOAT:
        return None
    # The int8 kernel gives its largest value for zero, which is what the quantised infinity would be.
    on_integers = x.scalar() == 1 and STATIC_KERNELS["Rsqrt"](Node("Rsqrt", root.inputs, [node.output.like()]))
    if not (on_integers or _has_positive_floor(root.inputs[0])):
        return None
    if x.scalar() == 1 and y.shape == node.output.shape:
        return b.op("Rsqrt", root.inputs[0], out_quant=node.output.quant)
    if node.output.quant or y.shape == x.shape:
        return None
    return b.mul(x, b.op("Rsqrt", root.inputs[0]))


def _samples_as_channels(b: Rewriter, node: Node) -> Tensor | None:
    """Fold consecutive samples of a single-channel waveform into channels, over which the kernels vectorise."""
    x, weights, window = node.inputs[0], node.inputs[1], node.attrs["window"]
    if (
        window.rank != 2
        or x.shape[3] != 1
        or weights.data is None
        or weights.quant
        or symbolic.dynamic_count(x.shape[1:])
    ):
        return None
    (height, taps), window = window.kernel, window.resolved(x.shape[1:3])
    count = math.gcd(taps, window.strides[1])
    if count == 1 or taps < _LONG_FILTER or window.dilations[1] != 1:
        return None
    # Pad or crop the input to exactly what the windows cover, which is a multiple of `count`.
    covered, before = (symbolic.fixed(node.output.shape[2]) - 1) * window.strides[1] + taps, window.pads[1][0]
    x = b.pad_axes(x, {2: (before, covered - before - symbolic.fixed(x.shape[2]))})
    runs = b.reshape(x, [*b.sizes(x)[:2], covered // count, count])
    filters = np.moveaxis(weights.data.reshape(-1, height, taps // count, count), 3, 1)
    window = replace(window, kernel=(height, taps // count), strides=(window.strides[0], window.strides[1] // count))
    window = window.with_pads([window.pads[0], (0, 0)])
    [y] = b.copy(node, runs, Tensor.constant(filters, name=weights.name), window=window, out_quant=node.output.quant)
    return y


def _one_hot_product(b: Rewriter, node: Node) -> Tensor | None:
    """Replace a dense layer on a one-hot vector by a Gather. An index out of range gives the bias alone."""
    weights, bias, cast = node.inputs[1], node.input(2), b.only(node.inputs[0], "Cast")
    equal = cast and b.only(cast.inputs[0], "Equal")
    if equal is None or weights.data is None or weights.stored != FLOAT or node.output.quant:
        return None
    index, code = sorted(equal.inputs, key=lambda t: t.data is not None)
    count = weights.data.shape[1]
    counts_up = code.data is not None and code.shape[-1:] == (count,) and np.array_equal(code.data.flat, range(count))
    if not counts_up or index.dtype not in (INT32, INT64) or index.shape != (*node.output.shape[:-1], 1):
        return None
    if not np.isfinite(weights.data).all() or (bias is not ABSENT and bias.data is None):
        return None
    table = np.pad(weights.data.T, [(1, 1), (0, 0)]) + (0 if bias is ABSENT else bias.value)
    row = b.add(b.op("Min", b.op("Max", b.squeeze(index, index.rank - 1), -1), count), 1)
    return b.gather(Tensor.constant(table, FLOAT, name=weights.name), row)


def _product_with_zero(b: Rewriter, node: Node) -> Tensor | None:
    """Rewrite x * 0 as x - x. XNNPACK takes the product for a single zero, and a later Max then broadcasts wrongly."""
    found = with_constant(node, "Mul")
    if found is None or found[1].size != 1 or found[1].any() or found[0].shape != node.output.shape:
        return None
    return b.op("Sub", found[0], found[0], out_quant=node.output.quant) if found[0].stored == FLOAT else None


RULES: dict[str, Rule] = checked(
    {
        "MaxPool": _pool_first,
        "Add": _gated_residual,
        "Mul": _product_with_zero,
        "Div": _inverse_root,
        "Gemm": _one_hot_product,
        "Conv": _samples_as_channels,
    }
)
