"""The weights and biases of convolutions and dense layers, as TFLite's integer kernels demand them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from padconv.converters.ir import symbolic
from padconv.converters.ir.builder import Builder
from padconv.schemas.graph import ABSENT, FLOAT, INT32, INT64, Dim, Node, Tensor
from padconv.schemas.quantization import Quantization

_LARGEST_RESCALE = 255  # from 256, XNNPACK fails to prepare the model


def has_integer_kernel(node: Node, channel_axis: int = 0) -> bool:
    x, weights, bias, y = node.inputs[0], node.inputs[1], node.input(2), node.output
    if not (x.quant and weights.quant and y.quant) or x.quant.dtype != y.quant.dtype or x.quant.axis is not None:
        return False
    if weights.data is None or weights.quant.dtype.itemsize != 1 or weights.quant.axis not in (None, channel_axis):
        return False
    if x.quant.step * weights.quant.step >= _LARGEST_RESCALE * y.quant.step:
        return False
    if x.stored == np.uint8:
        suits = weights.quant.axis is None and not weights.quant.packed
    else:
        suits = weights.quant.symmetric and (x.stored == np.int8 or (x.quant.symmetric and y.quant.symmetric))
    if not suits or bias is ABSENT:
        return suits
    if bias.data is None:
        return False
    # The bias has to survive at the scale of the products: it may overflow there, or be rounded too coarsely.
    quant = bias_quant(x, weights)
    return bool((np.abs(quant.real(quant.stored(bias.value)) - bias.value) <= y.quant.step / 4).all())


def takes_four_bits(node: Node) -> bool:
    """A transposed convolution refuses such weights, and a depthwise one on int16 misreads them."""
    return node.op == "Conv" and (node.attrs["group"] == 1 or node.inputs[0].stored != np.int16)


def bias_quant(x: Tensor, weights: Tensor) -> Quantization:
    """Integer kernels add the bias straight to their sums, so its scale is that of the products."""
    assert x.quant is not None and weights.quant is not None
    return Quantization.of(INT64 if x.stored == np.int16 else INT32, x.quant.scale * weights.quant.scale)


def bias_from_tflite(x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    if bias is None or bias.size == 0:
        return None
    if bias.data is not None and bias.stored.kind == "i" and x.quant and weights.quant:
        quant = replace(bias_quant(x, weights), dtype=bias.stored)
        return Tensor.constant(bias.data.reshape(-1), quant=quant, name=bias.name)
    return bias


def bias_to_tflite(b: Builder, x: Tensor, weights: Tensor, bias: Tensor | None, channels: Dim) -> Tensor:
    """A convolution's bias is mandatory."""
    if bias is None:
        bias = b.full([symbolic.fixed(channels)], 0, FLOAT)
    if x.quant is None:
        return bias
    quant = bias_quant(x, weights)
    same_scale = (
        bias.quant and not bias.quant.zero_point.any() and np.allclose(bias.quant.scale, quant.scale, rtol=1e-6, atol=0)
    )
    if same_scale and bias.data is not None:
        return Tensor.constant(bias.data.astype(quant.dtype), quant=quant, name=bias.name)
    return b.requantize(bias, quant)
