"""The values that a segment is fed if no small set of inputs can prove it: one fixed list, whatever the model."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from padconv.formats import op_roles
from padconv.schemas.graph import Array, Graph, Node, Tensor, name_set
from padconv.verification.inputs import masks, operands
from padconv.verification.segments.cutting import Segment
from padconv.verification.segments.starts import Start, pattern_length, repeated

Rng = np.random.Generator
_TESTS_FOR_NAN = name_set("IsNaN IsInf") | operands.EQUALITIES
_KEEP_NAN = op_roles.PLUMBING | name_set("Add Sub Mul Div ADD SUB MUL DIV")
_COUNTING = name_set("Loop WHILE Range RANGE")
_LARGEST_USUAL = 100  # the fixed list has whole tensors up to this size
_MOST_THRESHOLDS = 4  # arrays of them
_MOST_CONSTANTS, _LARGEST_CONSTANT, _LARGEST_COUNT = 48, 1e9, 300
_LEAST_CONSTANT = 1e-19  # the square of a smaller one underflows, and kernels differ in what they do then
_BESIDE = 1e-3  # how far a constant's neighbours are, as a share of it
_CONTENDERS, _CLASSES = 40, 3  # boxes and classes that get high scores


class Sample(NamedTuple):
    """Values for some of a segment's starts. The others keep the values that they had."""

    label: str
    values: dict[Start, Array]


# Each makes n values from n normally distributed ones.
_MODERATE: dict[str, Callable[[Array], Array]] = {
    "random values": lambda x: x,
    "zeros": lambda x: x * 0,
    "tiny values": lambda x: x * 1e-3,
    "very tiny values": lambda x: x * 1e-6,
    "whole numbers with ties": lambda x: np.rint(x * 1.5),
    "halves": lambda x: np.rint(x * 8) / 2,
}
_LARGE: dict[str, Callable[[Array], Array]] = {
    "large values": lambda x: x * 30,
    "huge values": lambda x: x * 3000,
    "values near 100": lambda x: x + 100,
    "values near -100": lambda x: x - 100,
}


class Sampler:
    """Makes samples for the starts of a segment."""

    def __init__(self, starts: Sequence[Start], segment: Segment, rng: Rng) -> None:
        self.starts = [start for start in starts if not start.is_fixed and start.seen.size]
        self.nodes, self.rng = list(Graph(nodes=segment.nodes).walk()), rng
        self.turn, self.ceiling = 0, masks.ceiling(segment.a.nodes, segment.b.nodes)
        self._numbers: dict[str, Array] = {}

    def _sample(self, label: str, make: Callable[[Array], Array]) -> Sample:
        self.turn += 1
        values = {}
        for start in self.starts:
            if start.is_real:
                real = make(self.rng.standard_normal(pattern_length(start.shape)))
                values[start] = start.within_bounds(np.clip(real, -self.ceiling, self.ceiling))
            else:
                values[start] = self._integers(start)
        return Sample(label, values)

    def dense(self, gain: float = 1) -> Sample:
        """Return random values about `gain` times as large as each start's own, or over a quantised one's range."""
        sample = self._sample("random values" if gain == 1 else f"values {gain:g} times as large", lambda x: x)
        for start in (start for start in self.starts if start.is_real):
            seen, noise = start.seen, self.rng.standard_normal(pattern_length(start.shape))
            if start.quant is None:
                real = noise * gain * max((seen.high - seen.low) / 4, 1)
            elif gain == 1 and seen.cells.size:
                real = seen.cells.mean() + noise * max(seen.cells.std(), 4 * start.quant.step)
            else:
                real = self.rng.uniform(*start.quant.range, noise.size)
            sample.values[start] = start.within_bounds(np.clip(real, -self.ceiling, self.ceiling))
        return sample

    def zeros(self) -> Sample:
        return self._sample("zeros", _MODERATE["zeros"])

    def at_thresholds(self) -> Iterator[Sample]:
        """Yield each array of constants that bounds a tensor or is compared with one, and values on either side."""
        compared = (x for node in self.nodes if node.op in operands.THRESHOLDS for x in node.inputs)
        arrays = [x for x in map(operands.constant_of, compared) if x is not None and x.size > 1]
        largest = min(self.ceiling, _LARGEST_CONSTANT)
        for limits, factor in itertools.product(arrays[:_MOST_THRESHOLDS], (1, 1 - _BESIDE, 1 + _BESIDE)):
            sample, near = self.dense(), np.clip(limits * factor, -largest, largest)
            for start in (start for start in self.starts if start.is_real):
                with contextlib.suppress(ValueError):  # the constants are for a tensor of another shape
                    sample.values[start] = start.stored(np.clip(np.broadcast_to(near, start.shape), *start.interval))
            yield Sample("its own thresholds and their neighbours", sample.values)

    def whole_tensors(self) -> Iterator[Sample]:
        """Yield each kind of value as a tensor of its own, for operators that look at many elements at once."""
        for label, make in (_MODERATE | _LARGE).items():
            yield self._sample(label, make)
        yield self._masked(self._sample("random values with rows of zeros", lambda x: x))
        if any(start.quant for start in self.starts):
            yield self.dense(30)
        if (constants := self._constants()).size:
            yield self._sample("its own constants and their neighbours", lambda x: self.rng.choice(constants, x.size))
            yield self._sample("one of its constants", lambda x: np.full_like(x, self.rng.choice(constants)))
            if abs(largest := max(self._numbers["f"], key=abs)) > _LARGEST_USUAL:
                yield self._sample("values beyond its largest constant", lambda x: x + 2 * largest)
        yield from self._not_numbers()

    def mixtures(self) -> Iterator[Sample]:
        """Yield all kinds of value side by side, for operators that work on each element by itself."""
        constants = self._constants()
        near = [lambda x: self.rng.choice(constants, x.size)] * 3 * bool(constants.size)
        yield self._sample("small values, ties and its own constants", self._mixing([*_MODERATE.values(), *near]))
        yield self._sample("large values", self._mixing([*_LARGE.values(), lambda x: x * 5]))
        if len(self.starts) > 1:
            yield self.zeros()
        yield from self._not_numbers()

    def _mixing(self, makers: Sequence[Callable[[Array], Array]]) -> Callable[[Array], Array]:
        def mixed(x: Array) -> Array:
            parts = [
                make(part) for make, part in zip(makers, np.array_split(np.tile(x, 1 + 16 // x.size), len(makers)))
            ]
            return np.asarray(self.rng.permutation(np.concatenate(parts))[: x.size])

        return mixed

    def _masked(self, sample: Sample) -> Sample:
        for start, value in sample.values.items():
            if start.is_real and value.ndim > 1:
                zero = start.stored(np.clip(np.zeros(1), *start.interval))
                rows = self.rng.random((*value.shape[:-1], 1)) < 0.3
                channels = self.rng.random(value.shape[:2] + (1,) * (value.ndim - 2)) < 0.3 * (value.ndim > 2)
                sample.values[start] = np.where(rows | channels, zero, value)
        return sample

    def _not_numbers(self) -> Iterator[Sample]:
        """Return NaN and infinity, if the segment tests for them in what it computes from a start."""
        for node in self.nodes:
            if node.op in _TESTS_FOR_NAN and len(set(node.inputs)) == 1:
                tested = [s for s in self.starts if _keeps_nan(node.inputs[0], (s.link.a, s.link.b))]
                sample = self._sample("NaN" if node.op != "IsInf" else "infinity", lambda x: x)
                for start in (start for start in tested if start.seen.dtype.kind == "f"):
                    chosen = np.asarray(self.rng.random(start.shape) < 0.2)
                    chosen.flat[0] = True
                    special = start.seen.dtype.type(np.inf if node.op == "IsInf" else np.nan)
                    sample.values[start] = np.where(chosen, special, sample.values[start])
                    yield sample

    def _constants(self, kinds: str = "f") -> Array:
        """Return the single numbers that the segment holds, their negatives, and a value on either side of each."""
        if kinds not in self._numbers:
            self._numbers[kinds] = _single_numbers(self.nodes, kinds)
        numbers = self.rng.permutation(self._numbers[kinds])[:_MOST_CONSTANTS]
        beside = np.where(numbers, np.abs(numbers), 1) * _BESIDE if kinds == "f" else 1
        return np.concatenate([numbers, numbers - beside, numbers + beside, -numbers])

    def _integers(self, start: Start) -> Array:
        """Return in turn: any values, repeated ones, masks, constants and their neighbours, negative indices."""
        shape, domain, rng, turn = start.shape, start.domain, self.rng, self.turn % 6
        mask = rng.random(shape) < (0.5, 0, 1, 0.5, 0.2, 0.8)[turn]
        if turn >= 4 and shape:  # padded on the left, and then on the right
            mask = np.broadcast_to((np.arange(shape[-1]) >= shape[-1] / 3) == (turn == 4), shape)
        if domain is None:
            return np.asarray(mask)
        low, high = domain.low, domain.high
        values: Array = rng.integers(low, high, shape, endpoint=True)
        if domain.counts:
            if start.seen.size == 1 and any(node.op in _COUNTING for node in self.nodes):
                counts = np.abs([0, 1, 17, 70, 260, *self._constants("iu"), *(self._constants("iu") + 2)])
                values = rng.choice(counts[counts <= _LARGEST_COUNT], shape)
            elif not domain.limited:
                values = rng.integers(1, 3, shape, endpoint=True)
        elif turn == 1:
            values = rng.choice(rng.integers(low, high, 2, endpoint=True), shape)
        elif turn == 3 and domain.indexes and (not start.link.inner or start.seen.low < 0):
            values = values - (high + 1)
        elif turn == 3 and not domain.limited and (constants := self._constants("iu")).size:
            values = np.clip(rng.choice(constants, shape), *_limits(start))
        elif turn and not domain.indexes and not domain.limited:
            values = mask
        return np.asarray(values).astype(start.seen.dtype)

    def overlapping(self, scores: Collection[Start]) -> Sample:
        """Return overlapping boxes with high scores, for non-maximum suppression."""
        floats = [start for start in self.starts if start.is_real and not start.quant]
        make = {start: _contending_scores if start in scores else _overlapping_boxes for start in floats}
        values = {start: np.clip(make[start](start.shape, self.rng), *start.interval) for start in floats}
        return Sample("overlapping boxes", {s: repeated(s.stored(x), s.shape) for s, x in values.items()})


def _keeps_nan(tensor: Tensor, start: Collection[Tensor]) -> bool:
    """Return whether a tensor is a start, or follows from one by copies and by arithmetic with constants."""
    while tensor not in start and tensor.producer is not None and tensor.op in _KEEP_NAN:
        varying = [x for x in tensor.producer.inputs if operands.constant_of(x) is None]
        if not varying or (len(varying) > 1 and tensor.op not in op_roles.PLUMBING):
            break
        tensor = varying[0]
    return tensor in start


def _single_numbers(nodes: Sequence[Node], kinds: str) -> Array:
    found = {bound for node in nodes for bound in operands.bounds_of(node) or ()} if kinds == "f" else set()
    for tensor in (tensor for node in nodes for tensor in node.inputs):
        values = operands.constant_of(tensor) if (operands.origin(tensor).size or 0) <= 1 else None
        if values is not None and values.size == 1 and values.dtype.kind in kinds:
            found.add(values.item())
    return np.array(sorted(n for n in found if not n or _LEAST_CONSTANT < abs(n) < _LARGEST_CONSTANT), np.float64)


def _limits(start: Start) -> tuple[int, int]:
    bounds = np.iinfo(start.seen.dtype)
    return bounds.min, bounds.max


def _overlapping_boxes(shape: tuple[int, ...], rng: Rng) -> Array:
    """Boxes within 0..1 whose overlaps take every value, whether they are corners or a centre and a size."""
    unit = np.zeros(shape)
    if 4 in shape:
        axis = len(shape) - 1 - shape[::-1].index(4)
        np.moveaxis(unit, axis, -1)[..., 2:] = 1
    return np.asarray((unit + rng.uniform(0, rng.uniform(0.1, 1), shape)) / 2)


def _contending_scores(shape: tuple[int, ...], rng: Rng) -> Array:
    """Return high scores for a few neighbouring boxes. No two are equal, as runtimes break ties differently."""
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
