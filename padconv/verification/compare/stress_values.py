"""Values for an inner tensor that go beyond what the samples gave it, but not beyond what it can hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from padconv.formats import op_roles
from padconv.schemas.graph import Array, Node, Tensor, name_set
from padconv.verification.coverage.sites import bounds_of
from padconv.verification.inputs import operands

Interval = tuple[float, float]
Variant = Callable[[Array], Array]
_ANY: Interval = (-math.inf, math.inf)
_RESULTS = dict.fromkeys(name_set("Sigmoid HardSigmoid Softmax LOGISTIC SOFTMAX"), (0.0, 1.0))
_RESULTS |= dict.fromkeys(name_set("Tanh Erf Sin Cos Sign Softsign TANH SIN COS SIGN L2_NORMALIZATION"), (-1.0, 1.0))
_RESULTS |= dict.fromkeys(
    name_set("Abs Exp Sqrt Softplus ReduceL1 ReduceL2 ReduceSumSquare ABS EXP SQRT RSQRT SQUARE SQUARED_DIFFERENCE"),
    (0.0, math.inf),
)
_AVERAGES = name_set("AveragePool GlobalAveragePool GlobalMaxPool ReduceMean ReduceMax ReduceMin AVERAGE_POOL_2D MEAN")
_KEEP_RANGE = op_roles.COPIES | op_roles.CLIPS | op_roles.RESIZES | _AVERAGES | {"REDUCE_MAX", "REDUCE_MIN"}
_DEEPEST = 12
_BESIDE = 1e-3  # how far from a threshold, as a share of it
_HUGE = 1e18  # a comparison with more tests for infinity
_MANY = 64  # so many values of one sign are no accident
_CONTENDERS, _CLASSES = 40, 3  # boxes and classes that get high scores


def _sized(x: Array) -> Array:
    """The sizes of the values, around 1."""
    return np.asarray(np.abs(x) / (np.abs(x).mean() or 1) + 0.1)


# The mildest come first, as a bound that is only just passed shows most exactly where it is.
VARIANTS: dict[str, Variant] = {
    "8 times as large": lambda x: x * 8,
    "64 times as large": lambda x: x * 64,
    "large and positive": lambda x: _sized(x) * 300,
    "large and negative": lambda x: _sized(x) * -300,
    "large and scattered": lambda x: np.random.default_rng(0).standard_normal(x.shape, np.float32) ** 3 * 100,
    "4096 times as large": lambda x: x * 4096,
    "very large and positive": lambda x: _sized(x) * 1e6,
    "very large and negative": lambda x: _sized(x) * -1e6,
    "a thousandth as large": lambda x: x / 1000,
    "zero": lambda x: x * 0,
}


def possible_values(tensor: Tensor, depth: int = _DEEPEST) -> Interval:
    """What the operators before a tensor let it be. A converter may have relied on that."""
    node, constant = tensor.producer, operands.constant_of(tensor)
    if constant is not None and constant.size:
        return float(constant.min()), float(constant.max())
    if node is None or not depth:
        return _ANY
    low, high = _RESULTS.get(node.op, _ANY)
    if node.op in ("Concat", "CONCATENATION"):
        lows, highs = zip(*(possible_values(part, min(depth, 4) - 1) for part in node.inputs))
        low, high = min(lows), max(highs)
    elif node.op in _KEEP_RANGE and node.op not in op_roles.PADS:
        low, high = possible_values(op_roles.data_input(node), depth - 1)
    elif node.op in ("Add", "ADD", "Mul", "MUL"):
        first, second = (possible_values(operand, depth // 2) for operand in node.inputs)
        corners = [x + y if node.op.upper() == "ADD" else x * y if x and y else 0 for x in first for y in second]
        if not any(map(math.isnan, corners)):
            low, high = min(corners), max(corners)
    least, most = bounds_of(node) or _ANY
    return min(max(low, least), most), max(min(high, most), least)


def observed_sign(values: Array) -> Interval:
    return (0, math.inf) if values.size >= _MANY and values.min() >= 0 else _ANY


def threshold_of(node: Node) -> tuple[Tensor, float] | None:
    """What a comparison with one float constant tests, and that constant."""
    if node.op not in operands.ORDERINGS and node.op not in operands.EQUALITIES:
        return None
    for operand, other in itertools.permutations(node.inputs, 2):
        value = operands.constant_of(other)
        if value is not None and value.size == 1 and value.dtype.kind == "f" and abs(value.item()) < _HUGE:
            return operand, value.item()
    return None


def around(thresholds: Sequence[float], shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Each value is one of the thresholds, or lies just below or above one."""
    chosen = rng.choice(thresholds, shape)
    return np.asarray(chosen + rng.integers(-1, 2, shape) * _BESIDE * np.where(chosen, np.abs(chosen), 1))


def overlapping_boxes(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Boxes within 0..1 whose overlaps take every value, whether they are corners or a centre and a size."""
    unit = np.zeros(shape)
    if 4 in shape:
        axis = len(shape) - 1 - shape[::-1].index(4)
        np.moveaxis(unit, axis, -1)[..., 2:] = 1
    return np.asarray((unit + rng.uniform(0, rng.uniform(0.1, 1), shape)) / 2)


def contending_scores(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """High for a few neighbouring boxes and classes. No two are equal, since runtimes break ties differently."""
    size = math.prod(shape)
    scores = np.asarray((rng.permutation(size) + 1) / (size + 1)).reshape(shape)
    window = []
    for length in shape:
        count = min(length, _CONTENDERS if length == max(shape) else _CLASSES)
        start = rng.integers(length - count + 1)
        window.append(slice(start, start + count))
    low = scores / 1000
    low[tuple(window)] = scores[tuple(window)]
    return np.asarray(low)
