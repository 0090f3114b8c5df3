"""Compute at conversion time what does not depend on the inputs: constants, and what is known of sizes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from padconv.converters.ir import op_defs, symbolic
from padconv.schemas.graph import ABSENT, Array, Node, Tensor, name_set
from padconv.schemas.pad import fixed_pairs
from padconv.schemas.quantization import Quantization


def _divide(a: Array, b: Array) -> Array:
    return np.asarray(a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b)


def _slice(node: Node, x: Array, starts: Array, ends: Array) -> Array:
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(node.attrs["axes"], starts.tolist(), ends.tolist(), node.attrs["steps"]):
        taken = symbolic.sliced(x.shape[axis], start, end, step)
        index[axis] = slice(taken.start, taken.stop if taken.stop >= 0 else None, step) if taken else slice(0)
    return x[tuple(index)]


def _pad(node: Node, x: Array, *_: Array) -> Array | None:
    spec, pairs = node.attrs["spec"], fixed_pairs(node.attrs["spec"])
    if pairs is None or spec.fill is None or min(map(min, pairs)) < 0:
        return None
    return np.pad(x, pairs, constant_values=spec.fill) if spec.mode == "constant" else np.pad(x, pairs, spec.mode)


def _cumsum(node: Node, x: Array) -> Array:
    axis, reverse = node.attrs["axis"], node.attrs["reverse"]
    sums = np.flip(np.cumsum(np.flip(x, axis), axis), axis) if reverse else np.cumsum(x, axis)
    return np.asarray(sums - x if node.attrs["exclusive"] else sums)


def _reduction(function: Any) -> Callable[..., Any]:
    return lambda node, x: function(x, axis=node.attrs["axes"], keepdims=node.attrs["keepdims"])


def _plain(function: Any) -> Callable[..., Any]:
    return lambda _, *values: function(*values)


_PLAIN: dict[str, Any] = {op: getattr(np, op.lower()) for op in name_set("Abs Exp Log Sqrt Sin Cos Floor Ceil Sign")}
_PLAIN |= {op: getattr(np, op.lower()) for op in name_set("Tanh Add Mod Equal Less Greater Where Tile MatMul")}
_PLAIN |= {"Neg": np.negative, "Round": np.rint, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide}
_PLAIN |= {"Pow": np.power, "Max": np.maximum, "Min": np.minimum, "Atan2": np.arctan2, "NonZero": np.argwhere}
_PLAIN |= {"NotEqual": np.not_equal, "LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal}
_PLAIN |= {"Not": np.logical_not, "And": np.logical_and, "Or": np.logical_or}
_PLAIN |= {
    "BitwiseXor": np.bitwise_xor,
    "RightShift": np.right_shift,
    "FloorDiv": lambda a, b: a // b if a.dtype.kind in "iu" else np.floor(a / b),
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Erf": np.vectorize(math.erf, otypes=[np.float64]),
    "GatherND": lambda x, indices: x[tuple(np.moveaxis(indices, -1, 0))],
}
_KERNELS: dict[str, Callable[..., Any]] = {
    **{op: _plain(function) for op, function in _PLAIN.items()},
    **{f"Reduce{kind}": _reduction(getattr(np, kind.lower())) for kind in ("Sum", "Max", "Min", "Prod")},
    "ReduceMean": _reduction(lambda x, **how: np.mean(x, **how) if x.size else np.sum(x, **how) / 0),  # no warning
    **dict.fromkeys(op_defs.RESHAPES, lambda node, x, *_: x.reshape(node.output.shape)),
    "Cast": lambda _, x: x,
    "Clip": lambda node, x: np.minimum(np.maximum(x, node.attrs["low"]), node.attrs["high"]),
    "Transpose": lambda node, x: x.transpose(node.attrs["perm"]),
    "Concat": lambda node, *parts: np.concatenate(parts, node.attrs["axis"]),
    "Split": lambda node, x: np.split(x, np.cumsum(node.attrs["sizes"])[:-1], node.attrs["axis"]),
    "Gather": lambda node, x, indices: np.take(x, indices, node.attrs["axis"]),
    "Expand": lambda node, x, _: np.broadcast_to(x, node.output.shape),
    "Range": lambda node, start, _, step: start + np.arange(node.output.shape[0]).astype(step.dtype) * step,
    "ArgMax": lambda node, x: np.argmax(x, node.attrs["axis"]),
    "ArgMin": lambda node, x: np.argmin(x, node.attrs["axis"]),
    "Slice": _slice,
    "Pad": _pad,
    "CumSum": _cumsum,
}
_ON_ITEMS = op_defs.RESHAPES | name_set("Transpose Concat Split Slice Gather Cast Where")
_ITEM_ARITHMETIC = name_set("Add Sub Mul Div FloorDiv Mod Max Min Equal")


def fold(node: Node) -> list[Tensor] | None:
    """The results of a node whose inputs are all constant, if NumPy can give them."""
    x = node.inputs[0]
    assert x.data is not None
    if node.op in ("Requantize", "Real", "Raw"):
        return [_requantized(node, x.data)]
    if node.op not in _KERNELS:
        return None
    quant = _moved_quant(node)
    values = [t.data if quant else t.value for t in node.inputs if t is not ABSENT]
    with np.errstate(all="ignore"):
        results = _KERNELS[node.op](node, *values)
        if results is None:
            return None
        arrays = [np.asarray(r) for r in (results if isinstance(results, list) else [results])]
        if quant:
            return [Tensor.constant(array, quant=quant) for array in arrays]
        return [Tensor.constant(array.astype(t.dtype, copy=False)) for array, t in zip(arrays, node.outputs)]


def _requantized(node: Node, data: Array) -> Tensor:
    x, quant = node.inputs[0], node.attrs["quant"]
    if node.op == "Real":
        return Tensor.constant(data, quant=quant, name=x.name)
    if quant is None:
        return Tensor.constant(x.value, name=x.name)
    if x.quant != quant:
        shifted = x.quant is not None and x.quant.stored_as(quant.dtype) == quant
        data = (data.view(np.uint8) ^ np.uint8(128)).view(quant.dtype) if shifted else quant.stored(x.value)
    return Tensor.constant(data, quant=quant if node.op == "Requantize" else None, name=x.name)


def _moved_quant(node: Node) -> Quantization | None:
    """The quantisation of a constant after a move, if its stored integers can simply be moved."""
    x = node.inputs[0]
    quant = x.quant
    if (
        quant is None
        or node.op not in op_defs.MOVES - {"Pad"}
        or any(t.quant != quant for t in op_defs.data_inputs(node))
    ):
        return None
    if quant.axis is None:
        return quant
    if node.op == "Transpose":
        return quant.on_axis(node.attrs["perm"].index(quant.axis))
    if node.op in op_defs.RESHAPES:
        lead, shape = symbolic.total(x.shape[: quant.axis]), node.output.shape
        fits = (a for a, n in enumerate(shape) if n == x.shape[quant.axis] and symbolic.total(shape[:a]) == lead)
        return next((quant.on_axis(axis) for axis in fits), None)
    return None


def follow_sizes(node: Node) -> list[Tensor]:
    """Carry what is known of each element through size arithmetic. A result that is wholly known is a constant."""
    op, outputs = node.op, node.outputs
    if op != "Shape":
        if op not in _ON_ITEMS and (op not in _ITEM_ARITHMETIC or node.inputs[0].dtype.kind != "i"):
            return outputs
        if op == "Cast" and (outputs[0].dtype.itemsize < 4 or outputs[0].dtype.kind not in "if"):
            return outputs
        positions = op_defs.data_positions(node)
        values = [
            _objects(t) if i in positions else t.data
            for i, t in enumerate(node.inputs[: 1 if op == "Reshape" else None])
        ]
        if any(v is None for v in values) or any(t.size is None or t.size > 64 for t in outputs):
            return outputs
        if op in _ITEM_ARITHMETIC:
            results = np.frompyfunc(lambda a, b: symbolic.combine(op, a, b), 2, 1)(*values)
        else:
            results = _KERNELS[op](node, *values)
        for tensor, result in zip(outputs, results if op == "Split" else [results]):
            tensor.items = tuple(np.asarray(result, object).reshape(-1).tolist())
    return [_settled(tensor) for tensor in outputs]


def _objects(tensor: Tensor) -> Array | None:
    if tensor.size is None or tensor.size > 64:
        return None
    items = tensor.known_items()
    if items is None and tensor.data is not None and not tensor.quant and (tensor.data % 1 == 0).all():
        items = tuple(int(n) for n in tensor.data.reshape(-1))
    return np.array(items or (None,) * tensor.size, object).reshape(symbolic.fixed_shape(tensor.shape))


def _settled(tensor: Tensor) -> Tensor:
    if tensor.items is None or not all(isinstance(n, int) for n in tensor.items):
        return tensor
    return Tensor.constant(np.array(tensor.items).astype(tensor.dtype).reshape(symbolic.fixed_shape(tensor.shape)))
