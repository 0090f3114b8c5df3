"""Rewrite quantised operators that lack a TFLite integer kernel into ones that have one.

Each rewrite is accurate to one quantisation step.
"""

from __future__ import annotations

import math

import numpy as np

from padconv.converters.ir import op_defs
from padconv.converters.ir.quant_params import exact_scalar, quantized_constant
from padconv.converters.passes.fuse.fold_affine import as_depthwise, channel_affine
from padconv.converters.rewriting.manager import rule_pass
from padconv.converters.rewriting.rewriter import Rewriter, Rule
from padconv.converters.rewriting.tables import checked
from padconv.converters.targets.litert import integer_wide
from padconv.converters.targets.litert.integer_wide import scalar_affine
from padconv.schemas.graph import INT32, Node, Tensor
from padconv.schemas.quantization import Quantization

_CONSTANT_ERROR = 0.5  # the error allowed for quantising a constant, in output quantisation steps


def _has_float_operand(node: Node) -> bool:
    return node.output.quant is not None and any(t.quant is None for t in node.inputs)


def _scaled_exactly(b: Rewriter, x: Tensor, factor: float) -> Tensor:
    """Multiply `x` by `factor` without rounding, by changing its scale. A negative factor mirrors the integers."""
    assert x.quant is not None
    zero = x.quant.zero_point
    if factor < 0 and x.quant.bits == 8:
        zero = sum(x.quant.limits) - zero
    quant = Quantization.of(x.stored, x.quant.scale * abs(factor), zero)
    return x if factor == 1 else b.op("Mul", x, exact_scalar(factor, quant), out_quant=quant)


def _scalar_chain(b: Rewriter, node: Node) -> Tensor | None:
    """Compute a scalar Mul, Add and Clip chain, such as HardSigmoid, on integers with a single rounding."""
    quant = node.output.quant
    if quant is None or not _has_float_operand(node) or (found := scalar_affine(b, node)) is None:
        return None
    x, scale, offset, bounds = found
    if offset:
        y = b.op("Add", _scaled_exactly(b, x, scale), exact_scalar(offset, quant), out_quant=quant)
    else:
        y = b.op("Mul", x, exact_scalar(scale, quant), out_quant=quant)
    return y if bounds == (-math.inf, math.inf) else b.op("Clip", y, low=bounds[0], high=bounds[1], out_quant=quant)


def _channel_chain(b: Rewriter, node: Node) -> Tensor | None:
    """Turn a per-channel scale and offset, as left by batch normalisation, into a depthwise convolution."""
    if not _has_float_operand(node) or (found := channel_affine(b, node)) is None:
        return None
    x, scale, offset = found
    if x.quant is None or x.quant.bits != 8 or not scale.all():
        return None
    quant = Quantization.of(np.int8, np.abs(scale) / 127)
    return as_depthwise(b, x, scale, offset, quant, node.output.quant)


def _rounded_constant(b: Rewriter, node: Node) -> Tensor | None:
    """Quantise a float constant, such as PReLU slopes, if that changes the result by at most `_CONSTANT_ERROR`."""
    quant, constants = node.output.quant, [t for t in node.inputs if t.data is not None and t.quant is None]
    quants = [t.quant for t in node.inputs if t.quant is not None]
    if quant is None or len(constants) != 1 or not quants or not np.isfinite(constants[0].value).all():
        return None
    if node.op == "PRelu" and node.inputs[0].quant is None:
        return None
    values = constants[0].value
    rounded = quantized_constant(values, quant.dtype, constants[0].name)
    low, high = quants[0].range
    gain = {"PRelu": -low, "Mul": max(-low, high)}.get(node.op, 1)
    if gain * np.abs(rounded.value - values).max(initial=0) > _CONSTANT_ERROR * quant.step:
        return None
    return b.copy(node, *(rounded if t is constants[0] else t for t in node.inputs), out_quant=quant)[0]


def _negation(b: Rewriter, node: Node) -> Tensor | None:
    x, quant = node.inputs[0], node.output.quant
    return None if x.quant is None or quant is None else b.op("Mul", x, exact_scalar(-1, quant), out_quant=quant)


def _comparison(b: Rewriter, node: Node) -> Tensor | None:
    """Compare the stored integers of tensors on one scale. DEQUANTIZE may round equal integers to unequal floats."""
    x, y = node.inputs
    if x.quant is None or x.quant != y.quant or x.quant.axis is not None:
        return None
    return b.copy(node, *(b.cast(b.op("Raw", each, quant=x.quant), INT32) for each in (x, y)))[0]


RULES: dict[str, Rule] = checked(
    {
        "Add Sub Mul Div Clip": _scalar_chain,
        "Add Sub Mul Div": _channel_chain,
        "Add Sub Mul PRelu": _rounded_constant,
        "Neg": _negation,
        " ".join(sorted(op_defs.COMPARISONS)): _comparison,
    }
)
PASSES = (rule_pass("integer forms", RULES, integer_wide.RULES),)
