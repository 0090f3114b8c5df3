"""Grow a random graph one step at a time.

Each operator runs on the real runtime as it is added. The generator therefore needs no shape rules, drops whatever the
runtime rejects, and knows every tensor's values, from which it chooses quantisation ranges and valid indices.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from fuzz.graphs.program import RUNS, Body, Op, Program, Rejected, Sizes, Value, closed, needed, require
from fuzz.graphs.running import run_operator
from padconv.schemas.graph import Array
from padconv.schemas.model import Format
from padconv.schemas.quantization import Quantization

_MOST_ELEMENTS = 6000
_HIGHEST_RANK = 6
_LARGEST_VALUE = 1e4
_T = TypeVar("_T")
_MOST_OPEN_CHAINS = 6
_Builder = TypeVar("_Builder", bound="Builder")


@dataclass(frozen=True)
class Features:
    """What a graph may contain."""

    dynamic_sizes: bool = True
    quantized: bool = True
    large_layer: bool = False  # whether every graph has a layer that weight-only quantisation finds worth its while


class Steps(Generic[_Builder]):
    """A weighted table of steps. A step adds a few operators that read one value, and returns their result."""

    def __init__(self) -> None:
        self.rows: list[tuple[Callable[[_Builder, Value], Value], float, str]] = []

    def add(self, weight: float, kind: str = "smooth") -> Callable[[_T], _T]:
        """A `move` takes any type, a `discrete` step may amplify rounding, and a `control` step has subgraphs.

        A `large` step is used only if `Features.large_layer` asks for it.
        """

        def register(step: Any) -> Any:
            self.rows.append((step, weight, kind))
            return step

        return register


class Builder(ABC):
    format: ClassVar[Format]
    steps: ClassVar[Steps[Any]]
    index_type: ClassVar[type]  # of sizes and axes
    channel_axis: ClassVar[int]
    opset = 0

    def __init__(self, seed: int, features: Features) -> None:
        self.random = Random(f"{self.format}:{seed}")
        self.arrays = np.random.default_rng(self.random.getrandbits(64))
        self.features, self.numbers = features, itertools.count()
        self.ops: list[Op] = []
        self.live: list[Value] = []  # the real-valued results that later steps may read
        self.depth = 0  # of the subgraph under construction
        self.open_chains = 0
        self.dynamic = features.dynamic_sizes and self.chance(0.55)
        self.allows_empty = self.dynamic and self.chance(0.15)
        quantized = features.quantized and self.chance(0.3)
        self.storage = np.dtype(self.pick("int8", "int8", "int8", "uint8", "uint8", "int16")) if quantized else None
        # Each graph favours a few steps, so that rare steps also meet each other.
        self.emphasis = [self.pick(0.3, 1, 1, 1, 1, 6) for _ in self.steps.rows]

    @abstractmethod
    def op(self, name: str, *operands: Any, **attrs: Any) -> Value:
        """Add an operator with one result. An operand that is not a Value becomes a constant."""

    @abstractmethod
    def size(self, x: Value, axis: int) -> Value:
        """A vector that holds the length of one axis, as read at run time."""

    @abstractmethod
    def concat(self, parts: Sequence[Any], axis: int) -> Value: ...

    @abstractmethod
    def entered(self, x: Value) -> Value:
        """The value that steps read for the new float input `x`."""

    def finished(self, y: Value) -> Value:
        """The value that later steps read for a step's result `y`."""
        return y

    def pick(self, *options: _T) -> _T:
        require(options)
        return self.random.choice(options)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def between(self, low: int, high: int) -> int:
        """An integer from `low` to `high`, both included."""
        require(low <= high)
        return self.random.randint(low, high)

    def axis(self, x: Value) -> int:
        """An axis of `x`, counted from either end."""
        return self.between(0, x.rank - 1) - x.rank * self.chance(0.3)

    def axes(self, x: Value) -> list[int]:
        chosen = self.random.sample(range(x.rank), self.between(1, min(x.rank, self.pick(1, 2, 2, 5))))
        return [axis - x.rank * self.chance(0.2) for axis in chosen]

    def permutation(self, rank: int) -> list[int]:
        require(rank > 1)
        between_layouts = [0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]
        return self.pick(*between_layouts, self.random.sample(range(rank), rank))

    def floats(self, *shape: int, scale: float = 1) -> Array:
        return np.asarray(self.arrays.standard_normal(shape) * scale, np.float32)

    def weights(self, *shape: int, fan_in: int) -> Array:
        require(0 < math.prod(shape) <= _MOST_ELEMENTS)
        return self.floats(*shape, scale=fan_in**-0.5)

    def integers(self, low: int, high: int, *shape: int) -> Array:
        require(low <= high)
        return np.asarray(self.arrays.integers(low, high, shape, endpoint=True), self.pick(np.int32, self.index_type))

    def broadcastable(self, x: Value) -> Array:
        """A float constant that broadcasts against `x`: one number, one for each channel, or any other shape."""
        if self.chance(0.3) or not x.rank:
            number = self.pick(0.0, 1.0, -1.0, 0.5, 2.0, 6.0, *self.floats(4))
            return np.full((1,) * self.pick(0, 0, 0, 1, x.rank, x.rank + 1), number, np.float32)
        kept = {self.pick(self.channel_axis % x.rank, x.rank - 1)} if self.chance(0.6) else set(self.axes(x))
        shape = [(n or 1) if axis in kept else 1 for axis, n in enumerate(x.shape)]
        shape = [3 if n == 1 and self.chance(0.1) else chosen for n, chosen in zip(x.shape, shape)]
        return self.floats(*(shape if self.chance(0.4) else itertools.dropwhile(lambda n: n == 1, shape)))

    def other(self, x: Value, fits: Callable[[Value], bool]) -> Value:
        """An earlier result that fits. It is seldom `x` itself, unless there is no other."""
        found = [y for y in self.live if y is not x and y.dtype == x.dtype and fits(y)]
        return self.pick(*found) if found and self.chance(0.95) else x

    def partner(self, x: Value) -> Value:
        """An earlier result that broadcasts against `x` in every run."""

        def fits(y: Value) -> bool:
            pairs = (pair for a, b in zip(x.dims[::-1], y.dims[::-1]) for pair in zip(a, b))
            return all(m == n or 1 in (m, n) for m, n in pairs)

        return self.other(x, fits)

    def neighbour(self, x: Value, axis: int) -> Value:
        """An earlier result that can be concatenated to `x` along `axis`."""
        rest = [a for a in range(x.rank) if a != axis % x.rank]
        return self.other(x, lambda y: y.rank == x.rank and all(y.dims[a] == x.dims[a] for a in rest))

    def even(self, x: Value, *axes: int) -> Value:
        """`x`, doubled along each of these axes that has an odd length in some run."""
        for axis in axes:
            x = self.concat([x, self.neighbour(x, axis)], axis) if any(n % 2 for n in x.dims[axis]) else x
        return x

    def shape_of(self, *sizes: int | Value) -> Value:
        """A shape from numbers and from vectors that `size` gave."""
        if all(isinstance(n, int) for n in sizes):
            return self.constant(np.array(sizes, self.index_type))
        return self.concat([n if isinstance(n, Value) else [n] for n in sizes], 0)

    def sizes(self, x: Value, axes: Sequence[int]) -> list[int | Value]:
        """The lengths of some axes. Those that are dynamic, and a few others, are read at run time."""
        return [x.length(a) if x.shape[a] and self.chance(0.9) else self.size(x, a) for a in axes]

    def new_shape(self, x: Value) -> Value:
        """A shape for the elements of `x` that merges some neighbouring axes, or splits one, or both."""
        start = self.between(0, x.rank - 1)
        end = self.pick(start + 1, min(start + 2, x.rank), x.rank)
        fixed = math.prod(n or 1 for n in x.shape[start:end])
        part = self.pick(*(n for n in range(1, min(fixed, 9) + 1) if fixed % n == 0))
        rest = -1 if None in x.shape[start:end] or self.chance(0.3) else fixed // part
        middle = [rest] if part == 1 and self.chance(0.7) else self.pick([part, rest], [rest, part])
        return self.shape_of(*self.sizes(x, range(start)), *middle, *self.sizes(x, range(end, x.rank)))

    def quantization(self, low: float, high: float) -> Quantization:
        """Parameters for an activation with this range. They may clip it a little, as calibration does."""
        assert self.storage is not None
        stretch, limits = self.pick(0.8, 1.0, 1.0, 1.3), np.iinfo(self.storage)
        low, high = low * stretch, max(high * stretch, 0.01)
        if self.storage == np.int16:
            return Quantization.of(self.storage, max(-low, high) / limits.max, 0)
        scale = (high - low) / 255
        return Quantization.of(self.storage, scale, round(limits.min - low / scale))

    def weight_quantization(self, weights: Array, axis: int, unsigned: bool) -> Quantization:
        if unsigned:
            return Quantization.of(np.uint8, float(np.abs(weights).max()) / 110, self.between(112, 144))
        if weights.shape[axis] == 1 or self.chance(0.3):
            return Quantization.of(np.int8, float(np.abs(weights).max()) / 127, 0)
        scales = np.abs(np.moveaxis(weights, axis, 0)).reshape(weights.shape[axis], -1).max(axis=1) / 127
        return Quantization.of(np.int8, scales, np.zeros(len(scales), int), axis)

    def value(self, runs: Sequence[Array], quant: Quantization | None = None) -> Value:
        return Value(f"t{next(self.numbers)}", list(runs), quant)

    def constant(self, operand: Any, quant: Quantization | None = None) -> Value:
        """Python's floats become float32, and its integers the format's type for indices."""
        array = np.asarray(operand)
        if not isinstance(operand, np.ndarray | np.generic) and array.dtype.kind != "b":
            array = array.astype(np.float32 if array.dtype.kind == "f" and array.size else self.index_type)
        return Value(f"c{next(self.numbers)}", [array] * RUNS, quant, constant=True)

    def operands(self, given: Sequence[Any]) -> list[Value | None]:
        return [x if x is None or isinstance(x, Value) else self.constant(x) for x in given]

    def execute(self, op: Op) -> list[Value]:
        """Run `op`, whose outputs so far give only their types, and add it to the graph."""
        results = run_operator(self.format, self.opset, op)
        for array in itertools.chain(*results):
            require(array.ndim <= _HIGHEST_RANK and array.size <= _MOST_ELEMENTS and (array.size or self.allows_empty))
            require(array.dtype.kind != "f" or np.abs(array).max(initial=0) <= _LARGEST_VALUE)
        op.outputs = [Value(y.name, runs, y.quant) for y, runs in zip(op.outputs, results)]
        self.ops.append(op)
        return op.outputs

    def step(self: Self, x: Value, *kinds: str, fits: Callable[[Value], bool] = lambda _: True) -> Value:
        """The result of a random step of one of these kinds, or `x` if none suits."""
        rows = [(row, more) for row, more in zip(self.steps.rows, self.emphasis) if row[2] in kinds]
        for (step, _, _), _ in self.random.choices(rows, [row[1] * more for row, more in rows], k=8):
            ops, live = len(self.ops), len(self.live)
            try:
                y = step(self, x)
                require(fits(y))
                return self.finished(y) if y.is_real else y
            except Rejected:
                del self.ops[ops:], self.live[live:]
        return x

    def chain(self, x: Value, count: int, keeps_shape: bool = False) -> Value:
        """Apply steps one after another. Subgraphs get no discrete steps, because no rounding is simulated there."""
        kinds = ["move", "smooth"] + ["discrete"] * (self.depth == 0)
        kinds += ["control"] * (self.depth < 2)
        dims = x.dims
        self.open_chains += 1  # a step may hold a chain, whose rejected steps are tried again
        for _ in range(count if self.open_chains <= _MOST_OPEN_CHAINS else 0):
            x = self.step(x, *kinds, fits=lambda y: y.dims == dims or not keeps_shape)
            self.live.append(x)
        self.open_chains -= 1
        return x

    @contextmanager
    def subgraph(self, *inputs: Value) -> Iterator[Body]:
        """Collect operators in a new body, whose outputs the caller sets. It may read the outer graph's values."""
        body, outer = Body(list(inputs), [], []), (self.ops, self.live)
        self.ops, self.live, self.depth = [], [*self.live, *(x for x in inputs if x.is_real)], self.depth + 1
        try:
            yield body
            body.ops = needed(self.ops, body.outputs)
        finally:
            (self.ops, self.live), self.depth = outer, self.depth - 1

    def growing(self, x: Value, axis: int) -> Value:
        """Declare an axis dynamic because it changes from one iteration of a loop to the next."""
        x.dims = tuple((*sizes[:-1], max(sizes) + 1) if a == axis else sizes for a, sizes in enumerate(x.dims))
        return x

    def scalar_input(self, *options: Any) -> Value:
        """A new input of the model, which takes one of these values in each run."""
        return self.value([np.asarray(self.pick(*options)) for _ in range(RUNS)])

    def _input_sizes(self, axis: int, rank: int) -> Sizes:
        is_channel = axis == self.channel_axis % rank and rank > 1
        lengths = (1, 1, 2, 3) if axis == 0 and rank > 1 else (1, 2, 3, 4, 4, 6, 8) if is_channel else range(1, 10)
        if not self.dynamic or self.chance(0.9 if is_channel else 0.45):
            return (self.pick(*lengths),) * RUNS
        sizes = self.random.sample(range(2, 5 if axis == 0 else 11), RUNS)
        if axis == 0 or self.chance(0.5):
            sizes[self.between(0, RUNS - 1)] = 1
        return tuple(sizes)

    def _input(self, dims: Sequence[Sizes]) -> None:
        runs = [self.floats(*(sizes[run] for sizes in dims), scale=self.pick(1, 1, 3)) for run in range(RUNS)]
        self.live.append(self.entered(self.value(runs)))

    def program(self) -> Program:
        rank = self.pick(1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 4, 4, 4, 5)
        dims = [self._input_sizes(axis, rank) for axis in range(rank)]
        while max(map(math.prod, zip(*dims))) > _MOST_ELEMENTS // 4:
            dims = [self._input_sizes(axis, rank) for axis in range(rank)]
        if self.chance(0.3):  # a second input, which broadcasts against the first, perhaps in some runs only
            some = [tuple(self.pick(1, n) for n in sizes) if self.dynamic else sizes for sizes in dims]
            self._input([self.pick(a, a, a, b, (1,) * RUNS) for a, b in zip(dims, some)][self.pick(0, 0, 1) :])
        self._input(dims)
        entries = len(self.ops)
        count = self.between(2, 12)
        large_layer_at = self.between(0, count - 1) if self.features.large_layer else None
        for position in range(count):
            if position == large_layer_at:
                self.live.append(self.step(self.live[-1], "large"))
            self.chain(self.live[-1] if self.chance(0.85) else self.pick(*self.live), 1)
        made = [y for op in self.ops[entries:] for y in op.outputs]
        require(made)
        outputs = [self.live[-1] if self.live[-1] in made else made[-1]]
        outputs += [y for y in made if y is not outputs[0] and self.chance(0.1 if y in self.live else 0.02)]
        main = closed(self.ops, outputs)
        require(main.inputs)
        return Program(self.format, main, self.opset, self.chance(0.3))
