"""Moves between real values and integers, and ONNX's operators on stored integers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from padconv.converters import dims
from padconv.converters.builder import Builder, Value
from padconv.converters.export import Exporter
from padconv.converters.lift import Lifter
from padconv.converters.lower import Lowering
from padconv.converters.ops.activation import softmax
from padconv.converters.ops.conv import upgrade_conv
from padconv.converters.ops.matmul import matmul, swapped
from padconv.converters.registry import from_onnx, from_tflite, to_onnx, to_tflite
from padconv.converters.target import Target
from padconv.converters.upgrade import Upgrader
from padconv.formats.onnx_types import dtype_of
from padconv.schemas.errors import UnsupportedError
from padconv.schemas.graph import FLOAT, INT32, DType, Tensor
from padconv.schemas.quantization import Quantization

from_tflite("QUANTIZE")(lambda b, x: x)  # the result takes its declared grid, as every result does
from_tflite("DEQUANTIZE")(lambda b, x: b.cast(x, FLOAT))


@from_tflite("FAKE_QUANT")
def lift_fake_quant(b: Lifter, x: Tensor, *, min: float = 0, max: float = 0, num_bits: int = 0) -> Tensor:
    """The range is nudged so that zero lies on the grid, and halves round away from zero."""
    top = np.float32(2**num_bits - 1)
    scale = (np.float32(max) - np.float32(min)) / top
    zero = np.clip(np.floor(-np.float32(min) / scale + np.float32(0.5)), 0, top)
    low, high = float(-zero * scale), float((top - zero) * scale)
    return b.add(
        b.mul(b.op("Floor", b.add(b.div(b.sub(b.clip(x, low, high), low), float(scale)), 0.5)), float(scale)), low
    )


def _grid(x: Tensor, dtype: DType, scale: Tensor, zero: Tensor | None, axis: int) -> Quantization | None:
    """The grid that constant parameters describe, if the core can hold it: one per tensor, or per axis for weights."""
    packed = dtype.name == "int4"
    if (
        scale.data is None
        or (zero is not None and zero.data is None)
        or scale.dtype != FLOAT
        or not (scale.data > 0).all()
    ):
        return None
    if x.data is None and (scale.size != 1 or dtype.name not in ("int8", "uint8", "int16")):
        return None
    if (
        not (packed or dtype.kind in "iu")
        or (packed and x.dtype != dtype)
        or (scale.size != 1 and scale.shape != (x.shape[axis],))
    ):
        return None
    along = dims.axis_of(axis, x.rank) if scale.size != 1 else 0
    return Quantization.of(np.int8 if packed else dtype, scale.data, 0 if zero is None else zero.value, along, packed)


def _spread(b: Builder, values: Tensor | None, x: Tensor, axis: int, block: int) -> Value:
    """A scale or zero point as floats that broadcast against `x`."""
    if values is None:
        return 0
    values = b.cast(values, FLOAT)
    if block:
        return b.gather(values, b.div(b.arange(0, b.dim(x, axis)), block), axis)
    return b.reshape(values, []) if values.size == 1 else b.along(values, axis, x.rank)


@from_onnx("DequantizeLinear")
def dequantize(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    axis = 0 if x.rank == 1 else axis
    grid = None if block_size else _grid(x, x.dtype, scale, zero, axis)
    if grid is not None:
        y = b.op("Real", b.cast(x, grid.dtype), quant=grid)
    else:
        y = b.mul(
            b.sub(b.cast(x, FLOAT), _spread(b, zero, x, axis, block_size)), _spread(b, scale, x, axis, block_size)
        )
    return b.cast(y, dtype_of(output_dtype) if output_dtype else scale.dtype)


@from_onnx("QuantizeLinear")
def quantize(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    dtype, axis = zero.dtype if zero is not None else dtype_of(output_dtype or 2), 0 if x.rank == 1 else axis
    if dtype.kind not in "iu":
        raise UnsupportedError(f"TFLite cannot quantise to {dtype}")
    x = b.cast(x, FLOAT)
    grid = None if block_size else _grid(x, dtype, scale, zero, axis)
    if grid is not None:
        return b.op("Raw", b.requantize(x, grid), quant=grid)
    steps = b.add(
        b.op("Round", b.div(x, _spread(b, scale, x, axis, block_size))), _spread(b, zero, x, axis, block_size)
    )
    return b.cast(b.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


@from_onnx("DynamicQuantizeLinear")
def upgrade_dynamic_quantize(b: Upgrader, x: Tensor) -> list[Tensor]:
    """Written by hand: the standard's body divides by zero on an input of zeros, where the runtimes take a scale of one."""
    low, high = (
        b.clip(b.reduce("Min", x, range(x.rank), False), high=0),
        b.clip(b.reduce("Max", x, range(x.rank), False), 0),
    )
    scale = b.where(b.op("Equal", high, low), Tensor.constant(1, FLOAT), b.div(b.sub(high, low), 255))
    zero = b.op("Round", b.clip(b.div(b.op("Neg", low), scale), 0, 255))
    steps = b.clip(b.add(b.op("Round", b.div(x, scale)), zero), 0, 255)
    return [b.cast(steps, np.uint8), scale, b.cast(zero, np.uint8)]


def _centred(b: Builder, x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """Stored integers less their zero point, as floats. A constant stays 8-bit in the file."""
    if x.data is not None:
        return dequantize(b, x, b.full([zero.size or 1] if zero is not None else [], 1, FLOAT), zero, axis=axis)
    return b.sub(b.cast(x, FLOAT), _spread(b, zero, x, axis, 0))


def _integer_result(b: Upgrader, y: Tensor, weights: Tensor, summed: Sequence[int]) -> Tensor:
    """float32 sums are exact below 2**24. Beyond that they serve only a model that goes on in floats anyway."""
    users = b.users.get(b.source.output, [])
    if users and b.source.output not in b.final and all(n.op == "Cast" and n.attrs.get("to") == 1 for n in users):
        return y
    count = math.prod(dims.fixed(weights.shape[axis]) for axis in summed)
    largest = 255 * count if weights.data is None else np.abs(weights.value).sum(axis=tuple(summed)).max()
    if 255 * largest > 2**24:
        raise UnsupportedError("its int32 sums may be too large to compute exactly in float32")
    return b.cast(y, INT32)


@from_onnx("MatMulInteger")
def upgrade_matmul_integer(
    b: Upgrader, x: Tensor, y: Tensor, x_zero: Tensor | None = None, y_zero: Tensor | None = None
) -> Tensor:
    if any(zero is not None and zero.size != 1 and zero.rank > 1 for zero in (x_zero, y_zero)):
        raise UnsupportedError("zero points with several axes are not supported")
    weights = _centred(b, y, y_zero, -1)
    return _integer_result(b, matmul(b, _centred(b, x, x_zero, -2), weights), weights, [max(y.rank - 2, 0)])


@from_onnx("ConvInteger")
def upgrade_conv_integer(
    b: Upgrader, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attrs: Any
) -> Tensor:
    weights = _centred(b, w, w_zero, 0)
    return _integer_result(b, upgrade_conv(b, _centred(b, x, x_zero, 1), weights, **attrs), weights, range(1, w.rank))


def _real(b: Builder, operands: Sequence[Tensor | None], axis: int = 1) -> Tensor:
    x, scale, zero = (*operands, None)[:3]
    assert x is not None and scale is not None
    return dequantize(b, x, scale, zero, axis=axis)


def _stored(b: Builder, y: Tensor, like: Tensor | None, scale: Tensor | None, zero: Tensor | None = None) -> Tensor:
    assert like is not None and scale is not None
    return quantize(b, y, b.cast(scale, FLOAT), Tensor.constant(0, like.dtype) if zero is None else zero)


def _bias(b: Builder, bias: Tensor | None, x_scale: Tensor | None, w_scale: Tensor | None) -> Tensor | None:
    return bias and dequantize(b, b.reshape(bias, [-1]), b.reshape(b.mul(x_scale, w_scale), [-1]), axis=0)


@from_onnx("QLinearConv")
def upgrade_qlinear_conv(b: Upgrader, *t: Tensor, **attrs: Any) -> Tensor:
    bias = _bias(b, t[8] if len(t) > 8 else None, t[1], t[4])
    return _stored(b, upgrade_conv(b, _real(b, t[:3]), _real(b, t[3:6], 0), bias, **attrs), t[0], *t[6:8])


from_onnx("QLinearMatMul")(
    lambda b, *t: _stored(b, matmul(b, _real(b, t[:3], -2), _real(b, t[3:6], -1)), t[0], *t[6:8])
)

# ONNX Runtime's quantiser writes these too, in its own domain.
_MS = "com.microsoft."
from_onnx(_MS + "QuantizeLinear")(quantize)
from_onnx(_MS + "DequantizeLinear")(dequantize)
from_onnx(_MS + "QLinearAdd", _MS + "QLinearMul")(
    lambda b, *t: _stored(b, b.op(b.source.op[-3:], _real(b, t[:3]), _real(b, t[3:6])), t[0], *t[6:])
)
from_onnx(_MS + "QLinearConcat")(
    lambda b, *t, axis: _stored(b, b.concat([_real(b, t[i : i + 3]) for i in range(2, len(t), 3)], axis), t[2], *t[:2])
)


@from_onnx(*(f"{_MS}QLinear{op}" for op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")))
def upgrade_qlinear_unary(b: Upgrader, *t: Tensor, channels_last: int = 0, opset: int = 13, **attrs: Any) -> Tensor:
    op = b.source.op.removeprefix(f"{_MS}QLinear")
    if channels_last:
        raise UnsupportedError("its channels-last form is not supported")
    x = _real(b, t[:3])
    y = softmax(b, x, "Softmax", attrs.get("axis", -1), opset) if op == "Softmax" else from_onnx[op](b, x, **attrs)
    assert isinstance(y, Tensor)
    return _stored(b, y, t[0], *t[3:])


@from_onnx(_MS + "QGemm")
def upgrade_qgemm(b: Upgrader, *operands: Tensor | None, alpha: float = 1, transA: int = 0, transB: int = 0) -> Tensor:
    t = [*operands, None, None, None]
    x, weights = _real(b, t[:3]), _real(b, t[3:6], 0 if transB else 1)
    y = b.op(
        "Gemm", swapped(b, x) if transA else x, weights if transB else swapped(b, weights), _bias(b, t[6], t[1], t[4])
    )
    y = y if alpha == 1 else b.mul(y, alpha)
    return y if t[7] is None else _stored(b, y, t[0], t[7], t[8])


@to_tflite("Requantize")
def lower_requantize(b: Lowering, x: Tensor, **_: Any) -> Tensor:
    if x.quant == b.out.quant:
        return x
    if b.out.quant is None:
        return b.as_float(x)
    # The integer kernel takes neither every pair of types nor every ratio of scales.
    direct = x.quant is None or (
        x.stored.itemsize == b.out.stored.itemsize == 1 and 2**-7 <= x.quant.step / b.out.quant.step <= 2**7
    )
    return b.quantize(x if direct and x.data is None else b.as_float(x), b.out)


@to_onnx("Requantize")
def export_requantize(b: Exporter, x: Tensor, **_: Any) -> Tensor:
    return x if x.quant == b.out.quant else b.as_float(x) if b.out.quant is None else b.quantize(b.as_float(x), b.out)


def _reinterpreted(b: Target, x: Tensor, out: Tensor) -> Tensor:
    return b.emit("CAST" if isinstance(b, Lowering) else "Identity", x, out=[out])[0]


for _table in (to_tflite, to_onnx):
    _table("Raw")(lambda b, x, quant: _reinterpreted(b, b.requantize(x, quant), b.out))
    _table("Real")(
        lambda b, x, quant: b.requantize(_reinterpreted(b, x, Tensor(FLOAT, x.shape, quant=quant)), b.out.quant)
    )
