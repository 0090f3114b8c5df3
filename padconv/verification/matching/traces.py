"""Run each model on one sample a piece at a time, and keep a small fingerprint of each inner tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from padconv.runtimes.dataflow import is_array
from padconv.runtimes.session import Values
from padconv.runtimes.tracing import Excerpt
from padconv.schemas.graph import Array, DType, Tensor
from padconv.verification.inputs.domains import domain_of
from padconv.verification.inputs.running import Trial
from padconv.verification.inputs.sizes import is_degenerate
from padconv.verification.inputs.uses import Uses
from padconv.verification.models import ComparedModel
from padconv.verification.pair import Link, Pair, Perm, layouts

Observer = Callable[[ComparedModel, Values], None]
_CELLS = 256
_BAND = 1e-5  # a value this near to the least or the greatest counts as that
_MOST_PERMUTED_AXES = 6
_KEPT_BYTES = 2**27  # of the first model's inner tensors, which its segments are then fed


@dataclass
class Fingerprint:
    """A summary of a tensor.

    `cells` has one row for each of `perms`: the real values at fixed places of the tensor after that transpose.
    """

    shape: tuple[int, ...]
    dtype: DType
    perms: Sequence[Perm | None]
    cells: Array
    low: float
    high: float
    energy: float  # the sum of the squares of all values, if they are floats

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_telling(self) -> bool:
        """Whether equal fingerprints mean equal tensors. Single numbers, flags, NaN and masks do not."""
        if not self.cells.size or not max(-self.low, self.high) < 1e30:
            return False
        cells = self.cells[0]
        if self.size <= 2:
            return self.size == 2 and bool((np.abs(cells - np.rint(cells)) > _BAND).any())
        band = _BAND * (self.high - self.low)
        return bool(((cells > self.low + band) & (cells < self.high - band)).any())


@lru_cache(maxsize=256)
def _places(shape: tuple[int, ...], every_layout: bool) -> tuple[list[Perm | None], Array]:
    """Return the transposes that differ in effect, and for each the flat indices of the cells that are sampled."""
    size, rank = math.prod(shape), len(shape)
    picks = np.random.default_rng(0).integers(size, size=_CELLS) if size > _CELLS else np.arange(size)
    long, short = ([axis for axis, n in enumerate(shape) if (n > 1) == wanted] for wanted in (True, False))
    if not every_layout or len(long) < 2 or not size:
        return [None], picks[None]
    others = itertools.permutations(long) if len(long) <= _MOST_PERMUTED_AXES else ()
    by_effect: dict[tuple[int, ...], Perm | None] = {}
    for perm in (*layouts(rank), *((*short, *order) for order in others)):
        by_effect.setdefault(tuple(axis for axis in perm or range(rank) if shape[axis] > 1), perm)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    rows = [
        sum(at * strides[axis] for at, axis in zip(np.unravel_index(picks, [shape[n] for n in order]), order))
        for order in by_effect
    ]
    return list(by_effect.values()), np.array(rows)


class Trace:
    """One model's run on one sample. For a model with state, that is the last of `calls`.

    The first model of a pair is sampled in every layout, and as many of its tensors are kept as the budget allows.
    """

    def __init__(self, model: ComparedModel, calls: Sequence[Values], is_first: bool, observe: Observer) -> None:
        self.model, self.is_first = model, is_first
        self.prints: dict[Tensor, Fingerprint] = {}
        self.values: Values = {}
        self.bytes = 0  # of all tensors
        self.is_degenerate = False
        self._room = _KEPT_BYTES * is_first
        recording = len(calls) == 1

        def visit(piece: Excerpt, values: Values) -> Values:
            results = piece.run(values)
            observe(model, values | results)
            self.is_degenerate |= is_degenerate(model, piece.graph.nodes, values | results)
            for tensor, value in results.items() if recording else ():
                self._record(tensor, value)
            return results

        for number, sources in enumerate(model.tracer.trace(calls, visit), 2):
            if recording:
                self.values |= sources
                for tensor in model.flow.sources:
                    self._record(tensor, sources[tensor])
            recording = number == len(calls)

    @cached_property
    def _uses(self) -> Uses:
        return Uses(self.model.flow.nodes)

    def _is_row_number(self, tensor: Tensor, value: Array) -> bool:
        """Return whether a tensor picks rows of a constant table. A cut there lets every row be looked up."""
        is_list = value.dtype.kind == "i" and not self.model.flow.is_size(tensor)
        return is_list and domain_of(tensor, value.dtype, self._uses).vocabulary > 0

    def _record(self, tensor: Tensor, value: Array) -> None:
        model = self.model
        if not is_array(value):
            return
        self.bytes += value.nbytes
        if model.flow.is_size(tensor):
            self.values[tensor] = value
        if tensor not in model.flow.varying or model.flow.is_shape(tensor):
            return
        energy = float(np.vdot(value, value)) if value.dtype == np.float32 else math.nan
        cells, ends = np.zeros((1, 0)), np.zeros(2)
        perms: Sequence[Perm | None] = [None]
        if value.size and (value.dtype.kind == "f" or tensor in model.quants or self._is_row_number(tensor, value)):
            perms, places = _places(value.shape, self.is_first)
            cells = model.real(tensor, value.reshape(-1)[places]).astype(np.float64)
            ends = model.real(tensor, np.array([value.min(), value.max()]))
            if 4 * value.nbytes <= self._room:
                self.values[tensor] = value
                self._room -= value.nbytes
        self.prints[tensor] = Fingerprint(
            value.shape, value.dtype, perms, cells, float(ends[0]), float(ends[1]), energy
        )


@dataclass
class Traces:
    """Both models' runs on one sample."""

    trial: Trial
    a: Trace
    b: Trace

    @classmethod
    def of(cls, pair: Pair, inputs: Sequence[Link], calls: Sequence[Trial], observe: Observer) -> Traces:
        """Trace both models. Raises RunError if a model's inner tensors cannot be read."""
        samples = [trial.sample for trial in calls]
        a = Trace(pair.a, samples, True, observe)
        return cls(calls[-1], a, Trace(pair.b, [pair.feeds(inputs, sample) for sample in samples], False, observe))
