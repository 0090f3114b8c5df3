"""Tests for the quantised nodes that LiteRT's integer kernels accept and compute correctly."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from padconv.converters import weight_kernels
from padconv.converters.backends.tflite_weights import bias_quant
from padconv.converters.ir import layout, op_defs
from padconv.schemas.graph import ABSENT, Node

_LARGEST_RESCALE = 255  # from 256, XNNPACK fails to prepare the model
_MATMUL_RANK = 5


def per_tensor_quantized(node: Node) -> bool:
    """Whether a node's data and results are all quantised per tensor, in one integer type that TFLite computes in."""
    quants = [t.quant for t in op_defs.data_inputs(node) + node.outputs]
    first = quants[0]
    if first is None or first.dtype.name not in ("int8", "uint8", "int16"):
        return False
    return all(g and g.axis is None and g.bits != 4 and g.dtype == first.dtype for g in quants) and not any(
        g and g.dtype.itemsize == 2 and not g.symmetric for g in quants
    )


def on_bytes(node: Node) -> bool:
    return per_tensor_quantized(node) and node.output.stored.itemsize == 1


def on_int8(node: Node) -> bool:
    return per_tensor_quantized(node) and node.output.stored == np.int8


def _reads_bytes(node: Node) -> bool:
    quant = node.inputs[0].quant
    return quant is not None and quant.bits == 8 and quant.axis is None


def _on_positive_int8(node: Node) -> bool:
    """These kernels fail on a negative input, so the quantised range must hold none."""
    quant = node.inputs[0].quant
    return quant is not None and on_int8(node) and bool((quant.zero_point == -128).all())


def _integer_sum(node: Node) -> bool:
    """Whether ADD or SUB accepts these scales. They scale both inputs down, and cannot scale up by 2**19 or more.

    Without XNNPACK, an 8-bit result passes through int16 before it is clipped, and wraps around there.
    """
    steps = [t.quant.step for t in (*node.inputs, node.output) if t.quant]
    if not per_tensor_quantized(node) or any(step / steps[2] >= 2**8 for step in steps[:2]):
        return False
    largest = sum(np.abs(t.quant.range if t.data is None else t.value).max(initial=0) for t in node.inputs if t.quant)
    return not on_bytes(node) or bool(largest / steps[2] < 2**15 - 2**8)


def _integer_product(node: Node) -> bool:
    steps = [t.quant.step for t in (*node.inputs, node.output) if t.quant]
    return per_tensor_quantized(node) and 2**-16 <= steps[0] * steps[1] / steps[2] < 2**8


def _integer_layer(node: Node, channel_axis: int = 0) -> bool:
    x, weights, bias, y = node.inputs[0], node.inputs[1], node.input(2), node.output
    if not (x.quant and weights.quant and y.quant) or x.quant.dtype != y.quant.dtype or x.quant.axis is not None:
        return False
    if weights.data is None or weights.quant.dtype.itemsize != 1 or not weights.quant.is_per_channel(channel_axis):
        return False
    if x.quant.step * weights.quant.step >= _LARGEST_RESCALE * y.quant.step:
        return False
    if x.stored == np.uint8:
        suits = weights.quant.axis is None and weights.quant.bits == 8
    else:
        suits = weights.quant.symmetric and (x.stored == np.int8 or (x.quant.symmetric and y.quant.symmetric))
    if not suits or bias is ABSENT:
        return suits
    if bias.data is None:
        return False
    # The bias is stored at the input scale times the weight scale, where it may overflow or round too coarsely.
    quant = bias_quant(x, weights)
    return bool((np.abs(quant.real(quant.stored(bias.value)) - bias.value) <= y.quant.step / 4).all())


def _dynamic_range_convolution(node: Node) -> bool:
    """Whether this is an ungrouped 2-D convolution with dynamic-range weights. Other kinds gain nothing from them."""
    weights, others = node.inputs[1], [node.inputs[0], *node.inputs[2:], node.output]
    quant = weights.quant
    if quant is None or weights.data is None or any(t.quant for t in others):
        return False
    is_dense = node.attrs["window"].rank == 2 and node.attrs["group"] == 1
    by_filter = quant.axis == 0 and quant.is_per_channel(0) and quant.symmetric
    return is_dense and by_filter and quant.dynamic_range and quant.dtype == np.int8 and quant.bits == 8


def _integer_average(node: Node) -> bool:
    x, window, nhwc = node.inputs[0], node.attrs["window"], node.attrs.get("nhwc", False)
    padding = window.tflite_padding(layout.spatial_sizes(x, nhwc))
    rescales = padding == "VALID" and isinstance(x.shape[-1 if nhwc else 1], int)
    return (
        per_tensor_quantized(node)
        and window.is_plain_2d
        and (rescales or (padding is not None and x.quant == node.output.quant))
    )


def _integer_resize(node: Node) -> bool:
    if node.attrs["mode"] == "nearest":
        return per_tensor_quantized(node)
    # At dynamic sizes LiteRT's own kernel runs. It keeps its ratio in 10 bits, and drifts by many steps on a long axis.
    sizes = [layout.spatial_sizes(x, node.attrs.get("nhwc", False)) for x in (node.inputs[0], node.output)]
    is_static = all(isinstance(size, int) for each in sizes for size in each)
    return is_static and on_bytes(node) and node.inputs[0].quant == node.output.quant


# On quantised activations.
STATIC_KERNELS: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys(op_defs.MOVES, per_tensor_quantized),
    **dict.fromkeys(["Max", "Min", "Sigmoid", "Tanh", "LeakyRelu", "Clip"], per_tensor_quantized),
    **dict.fromkeys(["ReduceMean", "ReduceMax", "ReduceMin"], per_tensor_quantized),
    **dict.fromkeys(["Softmax", "HardSwish", "Gelu", "ReduceSum"], on_bytes),
    **dict.fromkeys(["Elu", "Exp"], on_int8),
    **dict.fromkeys(["Log", "Sqrt", "Rsqrt"], _on_positive_int8),
    **dict.fromkeys(["Add", "Sub"], _integer_sum),
    "Mul": _integer_product,
    "Abs": lambda node: per_tensor_quantized(node) and node.output.stored != np.uint8,
    "PRelu": lambda node: on_bytes(node) and node.inputs[0].shape == node.output.shape,
    "Gemm": _integer_layer,
    "MatMul": lambda node: (
        per_tensor_quantized(node) and node.output.stored != np.uint8 and node.output.rank <= _MATMUL_RANK
    ),
    "Conv": lambda node: node.attrs["window"].rank == 2 and _integer_layer(node),
    "ConvTranspose": lambda node: _integer_layer(node, channel_axis=1),
    "MaxPool": lambda node: per_tensor_quantized(node) and node.attrs["window"].is_plain_2d,
    "AveragePool": _integer_average,
    "Resize": _integer_resize,
    "SequenceLSTM": on_int8,
    **dict.fromkeys(["ArgMax", "ArgMin"], _reads_bytes),
}
# Only LiteRT on the CPU also runs quantised weights with float activations.
INTEGER_KERNELS: dict[str, Callable[[Node], bool]] = {
    **STATIC_KERNELS,
    "Gemm": lambda node: (
        _integer_layer(node) or weight_kernels.is_dynamic_range_layer(node) or weight_kernels.is_blockwise_layer(node)
    ),
    "Conv": lambda node: STATIC_KERNELS["Conv"](node) or _dynamic_range_convolution(node),
    "Gather": lambda node: per_tensor_quantized(node) or weight_kernels.is_row_lookup(node),
}
