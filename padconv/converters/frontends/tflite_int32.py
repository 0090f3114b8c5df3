"""TFLite's int32 activations with a scale. Only QUANTIZE heeds that scale; to every other kernel they are integers.

They stay integers in the IR too, where a quantised value is a float32 and so has only 24 bits.
"""

from __future__ import annotations

import copy
import math

import numpy as np

from padconv.converters.ir.builder import Builder
from padconv.schemas.errors import UnsupportedError
from padconv.schemas.graph import FLOAT, INT32, Node, Tensor
from padconv.schemas.quantization import Quantization


def is_wide(tensor: Tensor) -> bool:
    return tensor.quant is not None and tensor.quant.bits > 16 and tensor.data is None


def without_wide_scales(node: Node) -> Node:
    """The node as kernels other than QUANTIZE see it."""

    def plain(tensor: Tensor) -> Tensor:
        return Tensor(tensor.stored, tensor.shape, tensor.name) if is_wide(tensor) else tensor

    seen = copy.copy(node)
    seen.inputs, seen.outputs = [plain(t) for t in node.inputs], [plain(t) for t in node.outputs]
    return seen


def rescale(b: Builder, x: Tensor, source: Tensor, result: Tensor) -> Tensor:
    """QUANTIZE from or to int32. `source` and `result` are its operands as the file declares them."""
    before, after = source.quant, result.quant
    if before is None or after is None or {before.bits, after.bits} not in ({8, 32}, {16, 32}):
        raise UnsupportedError(f"LiteRT does not quantise {source.stored} to {result.stored}")
    if before.axis is not None or after.axis is not None:
        raise UnsupportedError("its int32 tensor is quantised per channel")
    if is_wide(source):
        # DequantizeLinear takes int32, but no zero point with it.
        return b.op("Real", _offset(b, b.cast(x, INT32), -int(before.zero_point[0])), quant=_centred(before))
    ratio = before.step / after.step
    if ratio * 2**before.bits > 2**32:
        raise UnsupportedError("the ratio of its scales overflows int32")
    steps = _offset(b, b.cast(b.op("Raw", x, quant=before), INT32), -int(before.zero_point[0]))
    # QuantizeLinear cannot give int32. The ratio's whole part multiplies exactly, and its fraction fits float32.
    fraction, whole = math.modf(ratio)
    rounded = b.op("Floor", b.add(b.mul(b.cast(steps, FLOAT), fraction), 0.5))
    b.context.note(f"'{result.name}' is int32 with scale {after.step:.9g}, which ONNX has no way to record")
    return _offset(b, b.add(b.mul(steps, int(whole)), b.cast(rounded, INT32)), int(after.zero_point[0]))


def _offset(b: Builder, x: Tensor, amount: int) -> Tensor:
    return b.add(x, np.array(amount).astype(INT32)) if amount else x


def _centred(quant: Quantization) -> Quantization:
    return Quantization.of(INT32, quant.scale)
