"""Make up inputs: sizes for dynamic dimensions, and values that drive a network as real data would."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from padconv.schemas.graph import Array, Dim, SymbolicDim, Tensor
from padconv.verification.inputs.domains import Domain, domain_of
from padconv.verification.matching.links import Link, Pair
from padconv.verification.side import Values

Shapes = dict[Tensor, tuple[int, ...]]
_MOST_ELEMENTS, _MOST_GUESSED = 2**28, 2**23
# Tried in turn when a model refuses the integers that its operators seemed to allow.
INTEGER_RANGES: Sequence[tuple[int, int] | None] = (None, (0, 1), (1, 1), (0, 0))
_LENGTHS = (64, 256, 512, 2048, 16000, 8, 3, 1)
_WIDE_BATCH = 6  # for a first axis that is no batch
_AMPLITUDES = (1, 1, 4)  # the last reaches a ReLU6's ceiling and the tails of other activations


@dataclass(frozen=True)
class Sizing:
    """One guess at what dynamic dimensions are: a batch, and lengths that are unequal unless they have to be square."""

    batch: int
    length: int
    other: int
    lengths_at: Literal["any axis", "the last axis", "every axis"]

    def shapes(self, declared: Mapping[Tensor, Sequence[Dim]]) -> Shapes:
        named: dict[str, int] = {}
        found = {}
        for tensor, shape in declared.items():
            sizes, lengths = [], [self.length, self.other]
            for axis, n in reversed(list(enumerate(shape))):
                if isinstance(n, SymbolicDim):
                    size = self._size(axis, len(shape), n.name, lengths)
                    n = named.setdefault(n.name, size) if n.name else size
                sizes.append(n)
            found[tensor] = tuple(reversed(sizes))
        return found

    def _size(self, axis: int, rank: int, name: str, lengths: list[int]) -> int:
        if self.lengths_at == "every axis":
            return self.length if axis or rank == 1 else self.batch
        if self.lengths_at == "the last axis":
            return self.length if 0 < axis == rank - 1 else self.batch
        if (axis == 0 and rank > 1) or "batch" in name.lower():
            return self.batch
        return lengths.pop(0) if lengths else 3

    def others(self) -> Iterator[Sizing]:
        """A second size. Odd lengths come first: a stride pads them differently."""
        for batch in (self.batch + 1, self.batch):
            for more, other in ((5, 13), (32, 64), (self.length, self.other), (0, 0)):
                yield replace(self, batch=batch, length=self.length + more, other=self.other + other)


def sizings() -> Iterator[Sizing]:
    """The likeliest first. Those that leave an image one row high come last."""
    yield from (Sizing(1, 64, other, "any axis") for other in (96, 48, 32))
    yield Sizing(_WIDE_BATCH, 16, 24, "any axis")
    for where in ("any axis", "every axis", "the last axis"):
        yield from (Sizing(1, length, length + min(length // 2, 32), where) for length in _LENGTHS)


def declared_shapes(links: Sequence[Link]) -> dict[Tensor, Sequence[Dim]]:
    """The shapes of A's inputs, with each size that either model fixes."""
    found: dict[Tensor, Sequence[Dim]] = {}
    for link in links:
        shape = list(link.a.shape if link.a.ranked or not link.b.ranked else link.b.shape)
        for axis, n in zip(link.perm or range(len(shape)), link.b.shape if link.b.rank == len(shape) else ()):
            shape[axis] = n if isinstance(n, int) else shape[axis]
        found[link.a] = shape
    return found


def too_large(shapes: Shapes, declared: Mapping[Tensor, Sequence[Dim]]) -> bool:
    fixed = sum(math.prod(n for n in shape if isinstance(n, int)) for shape in declared.values())
    return sum(math.prod(shape) for shape in shapes.values()) > min(max(_MOST_GUESSED, 4 * fixed), _MOST_ELEMENTS)


class Generator:
    def __init__(self, pair: Pair, links: Sequence[Link], seed: int) -> None:
        self.pair, self.links, self.seed = pair, links, seed
        self.domains: dict[Tensor, Domain] = {}
        for link in links:
            if link.a.stored.kind in "iu" and link.a not in pair.a.quants and link.b not in pair.b.quants:
                self.domains[link.a] = domain_of(link.a, pair.a.graph, pair.a.graph.users())

    def sample(self, shapes: Shapes, number: int, integers: tuple[int, int] | None, positive: bool = False) -> Values:
        rng = np.random.default_rng([self.seed, number])
        return {link.a: self._value(link, shapes[link.a], rng, number, integers, positive) for link in self.links}

    def _value(
        self,
        link: Link,
        shape: tuple[int, ...],
        rng: np.random.Generator,
        number: int,
        integers: tuple[int, int] | None,
        positive: bool,
    ) -> Array:
        dtype = link.a.stored
        if dtype.kind == "b":  # a flag takes both values, so that both branches run
            return np.asarray(rng.random(shape) < 0.5 if math.prod(shape) > 1 else np.full(shape, number % 2 == 0))
        if domain := self.domains.get(link.a):
            low, high = integers or (domain.low, domain.high)
            if domain.compared and integers is None and number % 2 == 0:
                return np.asarray(rng.choice(domain.compared, shape), dtype)
            if domain.distinct and integers is None:
                count = math.prod(shape)
                return np.asarray(low + rng.permutation(max(high - low + 1, count))[:count], dtype).reshape(shape)
            values = np.asarray(rng.integers(low, high, shape, endpoint=True), dtype)
            if "mask" in link.a.name.lower() and values.ndim and not integers:
                # As padding leaves it: a row of zeros attends to nothing.
                values[..., : (shape[-1] * 3 + 3) // 4] = high
            return values
        unit = _noise(shape, rng) if number % 3 == 1 else _waves(shape, rng)
        if dtype.kind in "iu":
            bounds = np.iinfo(dtype)
            return np.asarray(np.rint(bounds.min + (unit + 1) / 2 * (bounds.max - bounds.min)), dtype)
        quant = self.pair.b.quants.get(link.b)
        if quant is not None:  # values that B's grid holds exactly, so that both models get the same
            bounds = np.iinfo(quant.dtype)
            return quant.real(np.asarray(np.rint(bounds.min + (unit + 1) / 2 * (bounds.max - bounds.min)))).astype(
                dtype
            )
        return np.asarray(1.025 + 0.975 * unit if positive else unit * _AMPLITUDES[number % 3]).astype(dtype)


def _noise(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    return np.asarray(rng.random(shape, np.float32) * 2 - 1)


def _waves(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Values from -1 to 1 with some structure along every axis. Pure noise drives most networks to one answer."""
    axes = [axis for axis, n in enumerate(shape) if n > 4]
    values = _noise(shape, rng) * np.float32(0.4 if axes else 1)
    for axis in axes:
        wave = np.sin(np.arange(shape[axis]) * rng.uniform(0.05, 0.9) + rng.uniform(0, 2 * np.pi)) * 0.9 / len(axes)
        values += wave.astype(np.float32).reshape([-1 if a == axis else 1 for a in range(len(shape))])
    return np.asarray(np.clip(values, -1, 1))
