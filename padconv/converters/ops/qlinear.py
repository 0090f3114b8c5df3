"""ONNX's QLinear operators, and those that ONNX Runtime's quantiser writes in its own domain.

Each is its float operator between a dequantisation and a quantisation, which the passes absorb into tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from padconv.converters import registry
from padconv.converters.frontends.onnx import OnnxFrontend
from padconv.converters.ir.builder import Builder
from padconv.converters.ops.activation import softmax
from padconv.converters.ops.conv import conv_from_onnx
from padconv.converters.ops.matmul import matmul, swapped
from padconv.converters.ops.quantized import dequantize, quantize
from padconv.converters.registry import from_onnx
from padconv.schemas.errors import InvalidInputError, UnsupportedError
from padconv.schemas.graph import FLOAT, Tensor

_MS = "com.microsoft."


def _real(b: Builder, operands: Sequence[Tensor | None], axis: int = 1) -> Tensor:
    """`operands` are stored integers, their scale, and perhaps their zero point."""
    x, scale, zero = (*operands, None)[:3]
    if x is None or scale is None:
        raise InvalidInputError("an input or its scale is left out")
    return dequantize(b, x, scale, zero, axis=axis)


def _stored(b: Builder, y: Tensor, like: Tensor | None, scale: Tensor | None, zero: Tensor | None = None) -> Tensor:
    if like is None or scale is None:
        raise InvalidInputError("an input or the scale of its result is left out")
    return quantize(b, y, b.cast(scale, FLOAT), Tensor.constant(0, like.dtype) if zero is None else zero)


def _bias(b: Builder, bias: Tensor | None, x_scale: Tensor | None, w_scale: Tensor | None) -> Tensor | None:
    return bias and dequantize(b, b.reshape(bias, [-1]), b.reshape(b.mul(x_scale, w_scale), [-1]), axis=0)


@from_onnx("QLinearConv")
def qlinear_conv_from_onnx(b: OnnxFrontend, *t: Tensor, **attrs: Any) -> Tensor:
    bias = _bias(b, t[8] if len(t) > 8 else None, t[1], t[4])
    return _stored(b, conv_from_onnx(b, _real(b, t[:3]), _real(b, t[3:6], 0), bias, **attrs), t[0], *t[6:8])


@from_onnx("QLinearMatMul")
def qlinear_matmul_from_onnx(b: OnnxFrontend, *t: Tensor) -> Tensor:
    return _stored(b, matmul(b, _real(b, t[:3], -2), _real(b, t[3:6], -1)), t[0], *t[6:8])


@from_onnx(_MS + "QGemm")
def qgemm_from_onnx(
    b: OnnxFrontend, *operands: Tensor | None, alpha: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    t = [*operands, None, None, None]
    x, weights, bias = _real(b, t[:3]), _real(b, t[3:6], 0 if transB else 1), _bias(b, t[6], t[1], t[4])
    y = b.op("Gemm", swapped(b, x) if transA else x, weights if transB else swapped(b, weights), bias)
    y = y if alpha == 1 else b.mul(y, alpha)
    return y if t[7] is None else _stored(b, y, t[0], t[7], t[8])


@from_onnx(_MS + "QLinearAdd", _MS + "QLinearMul")
def qlinear_binary_from_onnx(b: OnnxFrontend, *t: Tensor) -> Tensor:
    op = b.source.op.removeprefix(f"{_MS}QLinear")
    return _stored(b, b.op(op, _real(b, t[:3]), _real(b, t[3:6])), t[0], *t[6:])


@from_onnx(_MS + "QLinearConcat")
def qlinear_concat_from_onnx(b: OnnxFrontend, *t: Tensor, axis: int) -> Tensor:
    return _stored(b, b.concat([_real(b, t[i : i + 3]) for i in range(2, len(t), 3)], axis), t[2], *t[:2])


@from_onnx(_MS + "QLinearWhere")
def qlinear_where_from_onnx(b: OnnxFrontend, condition: Tensor, *t: Tensor) -> Tensor:
    return _stored(b, b.where(condition, _real(b, t[:3]), _real(b, t[3:6])), t[0], *t[6:])


@from_onnx(*(f"{_MS}QLinear{op}" for op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")))
def qlinear_unary_from_onnx(
    b: OnnxFrontend, *t: Tensor, channels_last: int = 0, opset: int = 13, **attrs: Any
) -> Tensor:
    op, x = b.source.op.removeprefix(f"{_MS}QLinear"), _real(b, t[:3])
    if channels_last:
        raise UnsupportedError("its channels-last form is not supported")
    y = softmax(b, x, "Softmax", attrs.get("axis", -1), opset) if op == "Softmax" else from_onnx[op](b, x, **attrs)
    return _stored(b, registry.results(y)[0], t[0], *t[3:])
