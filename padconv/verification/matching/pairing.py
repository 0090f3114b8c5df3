"""Find the inner tensor of A that each one of B stands for, by its values. Names only break ties and bridge faults.

A wrong guess cannot make a wrong model pass: a tensor is replaced only by a value that it agrees with.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from padconv.runtimes.session import Values
from padconv.schemas.graph import FLOAT, Array, Tensor
from padconv.verification.matching.links import Link, Pair, Perm, in_half_range, layouts, plain_name, squeezed
from padconv.verification.models import ComparedModel

_EQUAL, _NEAR = 1e-4, 0.6  # distances; unrelated tensors are about 1.4 apart
_TIE = 1.5  # times the least distance
_NEIGHBOURS, _SAMPLED = 6, 256
_MOST_PERMUTED_AXES = 5
_HUGE, _LARGE = 1e15, 1e3


def _tamed(x: Array) -> Array:
    """Large values are compressed, or the rounding of a mask's -65504 would outweigh all that is not masked."""
    x = (in_half_range(x) if x.dtype == np.float16 else x).astype(np.float64)
    if np.abs(x).max(initial=0) < _LARGE:
        return x
    x = np.clip(np.nan_to_num(x), -_HUGE, _HUGE)
    return np.asarray(np.clip(x, -_LARGE, _LARGE) * (1 + np.log(np.maximum(np.abs(x) / _LARGE, 1))))


def _fingerprint(model: ComparedModel, tensor: Tensor, value: Array) -> Array:
    """Figures that no layout changes."""
    real = model.real(tensor, value).reshape(-1)
    with np.errstate(all="ignore"):
        found = np.array([real.mean(), np.abs(real).mean(), np.sqrt(real @ real / real.size)], np.float64)
    return found if np.isfinite(found).all() else np.array([0, np.abs(_tamed(real)).mean(), 0], np.float64)


@cache
def _perms(a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> list[Perm | None]:
    """The transposes after which one shape may be a reshape of the other."""
    rank = len(a_shape)
    every = itertools.permutations(range(rank)) if rank <= _MOST_PERMUTED_AXES else ()
    exact = [perm for perm in every if squeezed([a_shape[axis] for axis in perm]) == squeezed(b_shape)]
    usual = layouts(rank)
    candidates = [*(perm for perm in usual if (perm or tuple(range(rank))) in exact), *exact] if exact else usual
    by_effect: dict[tuple[int, ...], Perm | None] = {}
    for perm in [*candidates, None]:
        by_effect.setdefault(tuple(axis for axis in perm or range(rank) if a_shape[axis] != 1), perm)
    return list(by_effect.values())


def distance(want: Array, got: Array, step: float = 0) -> float:
    """The typical error, as a share of how much the values vary."""
    if want.shape != got.shape or not want.size:
        return 0 if want.shape == got.shape else math.inf
    a = _tamed(want).reshape(-1)
    error, mean, square = a - _tamed(got).reshape(-1), float(a.sum()) / a.size, float(a @ a) / a.size
    variation = math.sqrt(max(square - mean**2, 0)) + 1e-3 * math.sqrt(square) + step + 1e-30
    return math.sqrt(float(error @ error) / a.size) / variation


def _picks(value: Array) -> Array | slice:
    return _random_places(value.size) if value.size > _SAMPLED else slice(None)


@cache
def _random_places(size: int) -> Array:
    return np.random.default_rng(0).integers(size, size=_SAMPLED)


def _layouts(pair: Pair, link: Link, want: Array, got: Array) -> Iterator[tuple[float, Link]]:
    """How far two tensors are apart in each layout, by a few of their values."""
    picks, step = _picks(got), pair.step(link) or 0
    some = pair.b.real(link.b, got.flat[picks])
    for perm in _perms(want.shape, got.shape):
        moved = want if perm is None else want.transpose(perm)
        yield distance(pair.a.real(link.a, moved.flat[picks]), some, step), replace(link, perm=perm)


def best_layout(pair: Pair, link: Link, want: Array, got: Array) -> Link:
    return min(_layouts(pair, link, want, got), key=lambda option: option[0])[1]


class Pairing:
    """A's tensors on one sample, indexed for search."""

    def __init__(self, pair: Pair, tensors: Iterable[Tensor], values: Values) -> None:
        self.pair, self.values = pair, values
        self.by_size: dict[int, list[Tensor]] = {}
        self.by_name: dict[str, Tensor] = {}
        for tensor in tensors:
            self.by_size.setdefault(values[tensor].size, []).append(tensor)
            self.by_name[plain_name(tensor.name)] = tensor
        self.prints: dict[int, Array] = {}

    def _namesake(self, tensor: Tensor, value: Array) -> Tensor | None:
        namesake = self.by_name.get(plain_name(tensor.name))
        return namesake if namesake is not None and self.values[namesake].size == value.size else None

    def _neighbours(self, tensor: Tensor, value: Array) -> list[Tensor]:
        group = self.by_size.get(value.size, [])
        if len(group) <= _NEIGHBOURS:
            return group
        if value.size not in self.prints:
            self.prints[value.size] = np.array([_fingerprint(self.pair.a, t, self.values[t]) for t in group])
        apart = np.abs(self.prints[value.size] - _fingerprint(self.pair.b, tensor, value)).sum(axis=1)
        return [group[index] for index in np.sort(np.argpartition(apart, _NEIGHBOURS)[:_NEIGHBOURS])]

    def _options(self, tensor: Tensor, value: Array, others: Iterable[Tensor]) -> Iterator[tuple[float, Link]]:
        namesake = self._namesake(tensor, value)
        for other in others:
            link = Link(other, tensor, "name" if other is namesake else "value", inner=True)
            yield from _layouts(self.pair, link, self.values[other], value)

    def equal(self, tensor: Tensor, value: Array) -> Link | None:
        """The namesake, if it has the same values. Converters keep most names, and this spares the search."""
        namesake = self._namesake(tensor, value)
        if namesake is None or np.ptp(value.flat[_picks(value)]) == 0:  # equal values say nothing of the layout
            return None
        return next((link for apart, link in self._options(tensor, value, [namesake]) if apart < _EQUAL), None)

    def partner(self, tensor: Tensor, value: Array, refuted: Collection[Tensor], by_name: bool) -> Link | None:
        """With `by_name`, a tensor that is like none is given its namesake: it may be the one that is wrong."""
        others = dict.fromkeys([self._namesake(tensor, value), *self._neighbours(tensor, value)])
        options = list(self._options(tensor, value, (t for t in others if t is not None and t not in refuted)))
        nearest = min((apart for apart, _ in options), default=math.inf)
        if nearest >= _NEAR:
            named = [option for option in options if by_name and option[1].by == "name"]
            return min(named, key=lambda option: option[0])[1] if named else None
        # A few values cannot tell a tensor from the same one after a clip, so near ties are compared in full.
        close = [link for apart, link in options if apart <= nearest * _TIE + 1e-6]
        if len(close) == 1:
            return close[0]
        full = {link: self._full_distance(link, value) for link in close[:_NEIGHBOURS]}
        return min(full, key=lambda link: full[link] / (_TIE if link.by == "name" else 1))

    def _full_distance(self, link: Link, value: Array) -> float:
        with np.errstate(all="ignore"):
            want, got = self.pair.comparable(link, self.values[link.a], value)
            total = float(np.abs(want - got).sum()) if want.dtype == got.dtype == FLOAT else math.inf
            return total if total < _HUGE else float(np.abs(_tamed(want) - _tamed(got)).sum())
