"""Imitate each operator's rounding errors with random ones of the same size."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from padconv.formats import op_roles
from padconv.runtimes.dataflow import is_array
from padconv.runtimes.facts import is_half
from padconv.runtimes.session import Values
from padconv.runtimes.tracing import Excerpt
from padconv.schemas.graph import Array, Graph, Node, Tensor, name_set
from padconv.verification.checks.limits import approximated_steps
from padconv.verification.inputs import operands
from padconv.verification.metrics import largest_of
from padconv.verification.models import ComparedModel
from padconv.verification.pair import Pair
from padconv.verification.segments.starts import pattern_length, repeated

# The result of these is one of their operands, a constant, or a decision about them.
_EXACT = (
    op_roles.COPIES | op_roles.CLIPS | op_roles.SHAPE_READERS | (op_roles.DECIDERS - operands.SUPPRESSIONS)
    | operands.SELECTS | operands.EQUALITIES | operands.MINIMA | operands.MAXIMA
    | name_set("Abs Neg ReduceMax ReduceMin GatherND Trilu IsNaN IsInf Range ABS NEG REDUCE_MAX REDUCE_MIN GATHER_ND")
)  # fmt: skip
# IEEE 754 rounds these once, so their operands need no noise.
_ROUNDED_ONCE = name_set("Add Sub Mul Div Sqrt Reciprocal ADD SUB MUL DIV SQRT SQUARE")
_RESULT_ULPS, _OPERAND_ULPS = 2, 8  # a long sum or a series loses several last places
_LONG_SUMS = op_roles.SUMS | {"GlobalAveragePool"}
_DRIFT = 1 / 8  # of a last place, for each term of such a sum; terms that are alike also round alike
_HALF_ULP, _FLOAT32_ULP = 2**-10, 2**-23
_ON_A_LEVEL = 1e-3  # in steps
_SERIES_ERROR = 2e-7  # of sigmoid, tanh and erf, however small the result
_STEPS = 0.75  # a third of the values then move by a step: twice the variance of two independent roundings
_LEVELS = 127  # of a layer that rounds its input at run time


class Sources(NamedTuple):
    """What counts as rounding, besides each operator's own."""

    half: Container[Node]  # these read constants that were rounded to float16
    as_file: bool  # a layer that rounds its input at run time counts; in a segment it runs in float
    excluded: Container[Tensor] = ()  # the rounding of these tensors does not count


class NoisyRun:
    """Runs pieces of one node each, with noise."""

    def __init__(self, pair: Pair, model: ComparedModel, sources: Sources, rng: np.random.Generator) -> None:
        self.pair, self.model, self.rng = pair, model, rng
        self.half, self.as_file, self.excluded = sources

    def __call__(self, piece: Excerpt, values: Values) -> Values:
        if len(self.model.flow.run_time.intersection(node.outputs[0] for node in piece.graph.nodes)) > 1:
            return piece.run(values)  # several nodes that pass a sequence between them
        node = piece.graph.nodes[-1]
        if node.output in self.excluded:
            return piece.run(values)
        floats = [t for t in piece.graph.inputs if is_array(values[t]) and values[t].dtype.kind == "f"]
        if node.op in op_roles.CASTS and not floats:  # an integer that float16 cannot hold is another integer
            return piece.run(values)
        results = piece.run(values | {t: _finite(self._operand(node, values[t]), values[t]) for t in floats})
        if node.op in _LONG_SUMS and floats and not is_half(total := results[node.output]) and total.dtype.kind == "f":
            drift = values[floats[0]].size / max(total.size, 1) * np.finfo(total.dtype).eps * _DRIFT
            results[node.output] = _finite(total + total * self._independent(total) * drift, total)
        return {t: _finite(self._result(node, t, x), x) if is_array(x) and x.size else x for t, x in results.items()}

    def _independent(self, x: Array) -> Array:
        """Return values from -1 to 1."""
        return repeated(self.rng.random(pattern_length(x.shape), np.float32) * 2 - 1, x.shape)

    def _uniform(self, x: Array) -> Array:
        """Return values from -1 to 1 that are equal where `x` is, since equal values round alike."""
        bits = np.asarray(x, np.float32, order="C").view(np.uint32)
        hashed = (bits ^ (bits >> np.uint32(13))) * self.rng.integers(2**31, dtype=np.uint32) * np.uint32(2) + bits
        return np.asarray(hashed).view(np.int32) * np.float32(2**-31)

    def _coherent(self, x: Array) -> Array:
        """Return noise of which a part is the same along each axis, as a rounded weight's is. It survives a pooling."""
        noise = self._independent(x)
        for axis, length in enumerate(x.shape):
            noise += (self.rng.random(length, np.float32) - 0.5).reshape((length,) + (1,) * (x.ndim - axis - 1))
        return noise

    def _in_steps(self, x: Array) -> Array:
        """Return noise in steps. In half of the draws equal values move alike, as in a flat region."""
        return (self._uniform if self.rng.random() < 0.5 else self._independent)(x) * _STEPS

    def _operand(self, node: Node, x: Array) -> Array:
        inner = list(Graph(nodes=[node]).walk())
        if node.op in op_roles.QUANTIZERS and node.output in self.model.quants:
            levels = x / self.model.quants[node.output].step
            # Values that are on this scale already, as after a transpose, are not rounded again.
            exact = np.abs(levels - np.rint(levels)) < _ON_A_LEVEL + np.abs(levels) * _RESULT_ULPS * _FLOAT32_ULP
            return np.where(exact, x, x + self._in_steps(x) * self.model.quants[node.output].step)
        rounds = self.as_file and not self.model.flow.rounding_layers.isdisjoint(inner)
        if rounds or any(n.op in ("DynamicQuantizeLinear", *op_roles.QUANTIZERS) for n in inner):
            return np.where(x == 0, x, x + self._in_steps(x) * _run_time_steps(node, x))
        if node in self.half and not (node.op in op_roles.COPIES and len(node.inputs) < 2):
            return np.asarray(x + x * self._coherent(x) * _HALF_ULP)
        if node.op in op_roles.RECURRENT and not is_half(x):  # later steps amplify the error of each gate
            return self.last_places(x) + self._uniform(x) * _SERIES_ERROR
        if node.op in op_roles.RESIZES:
            return x if x.ndim < 2 or operands.resizes_to_nearest(node) else self._misplaced(x)
        return x if node.op in _EXACT | _ROUNDED_ONCE else self.last_places(x)

    def _misplaced(self, x: Array) -> Array:
        """Add the noise of a resize's float positions, which lose more precision the longer the axis is."""
        return np.asarray(x + self._independent(x) * (largest_of(x) * max(x.shape) * np.finfo(x.dtype).eps))

    def last_places(self, x: Array) -> Array:
        """Return the operand of a long sum or a series, moved by a few units in its last place."""
        if x.dtype.kind != "f" or is_half(x):
            return x
        return _finite(x + x * self._uniform(x) * (_OPERAND_ULPS * np.finfo(x.dtype).eps), x)

    def _result(self, node: Node, tensor: Tensor, x: Array) -> Array:
        if x.dtype.kind in "iu":
            return self._quantized(node, tensor, x)
        is_exact = node.op in _EXACT or operands.resizes_to_nearest(node)
        if x.dtype.kind != "f" or (is_exact and not (is_half(x) and node.op in op_roles.CASTS)):
            return x
        if is_half(x) or node in self.half:
            return np.asarray(x + x * self._coherent(x) * _HALF_ULP)
        moved = x + x * self._uniform(x) * (_RESULT_ULPS * np.finfo(x.dtype).eps)
        if node.op in op_roles.RESIZES and not operands.resizes_to_nearest(node):
            return self._misplaced(moved)
        if node.subgraphs():  # each operator inside may lose a last place of the largest value
            count = sum(1 for _ in Graph(nodes=[node]).walk())
            return np.asarray(moved + self._independent(x) * (largest_of(x) * np.sqrt(count) * np.finfo(x.dtype).eps))
        if node.op in op_roles.SQUASHERS:
            return np.asarray(np.clip(moved + self._uniform(x) * _SERIES_ERROR, min(x.min(), 0), max(x.max(), 1)))
        # A value whose last 12 bits are zero, such as a whole number, was almost surely computed without rounding.
        return np.where(np.asarray(x, order="C").view(f"u{x.itemsize}") & 0xFFF, moved, x)

    def _quantized(self, node: Node, tensor: Tensor, x: Array) -> Array:
        model = self.model
        if tensor not in model.quants or node.op == "DynamicQuantizeLinear":
            return x
        steps = {model.quants[t].step for t in node.inputs if t in model.quants}
        if node.op in _EXACT and steps <= {model.quants[tensor].step}:
            return x
        noise = np.rint(self._in_steps(x) * max(approximated_steps(self.pair, node), 1))
        clipped = x == x.min()
        if np.count_nonzero(clipped) > 1:  # by a ReLU, most likely, which holds them there
            noise = np.where(clipped, 0, noise)
        return np.asarray(np.clip(x + noise, *model.quants[tensor].limits))


def _run_time_steps(node: Node, x: Array) -> Array | float:
    """Return the step with which a kernel rounds each value of its float input at run time.

    Dense layers give each row, or each block of a row, its own range. Other operators have one for the whole tensor.
    """
    is_dense = node.op == "FULLY_CONNECTED"
    width = node.input(1).shape[-1] if is_dense else node.attrs.get("block_size")
    if not (isinstance(width, int) and width and x.size and x.shape[-1:] and x.shape[-1] % width == 0):
        return largest_of(x) / _LEVELS or 1
    rows = x.reshape(-1, width)
    high, low = rows.max(axis=1, keepdims=True, initial=0), rows.min(axis=1, keepdims=True, initial=0)
    steps = np.maximum(high, -low) / _LEVELS
    if is_dense:  # LiteRT spreads 256 levels over a row's range, and a row that is on them already stays exact
        levels = rows / ((high - low) / 255)
        steps[(np.abs(levels - np.rint(levels)) < _ON_A_LEVEL).all(axis=1)] = 0
    return np.broadcast_to(steps, rows.shape).reshape(x.shape)


def _finite(moved: Array, x: Array) -> Array:
    """Noise must not make a value overflow, or turn infinity into NaN."""
    moved = np.asarray(moved, x.dtype)
    if moved is x or x.dtype.kind != "f" or np.isfinite(np.vdot(moved, moved)):
        return moved
    return np.where(np.isfinite(moved), moved, x)
