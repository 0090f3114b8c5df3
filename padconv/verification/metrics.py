"""How far one array is from another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from padconv.reports.text import amount
from padconv.runtimes.session import Values
from padconv.schemas.graph import Array

_SAMPLED_FOR_MEDIAN = 1024
_FLOAT32_ULP = 2**-23


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol`, plus `rtol` of the tensor's largest value."""

    rtol: float = 0
    atol: float = 0
    outlier: float = math.inf  # a value this many times the typical one loosens no limit but its own
    ceiling: Array | None = field(default=None, compare=False)  # a lower limit for some elements


@dataclass(frozen=True)
class Gap:
    """`excess` is the largest error as a multiple of what is allowed there. Over 1 fails."""

    error: float
    excess: float
    allowed: float
    largest: float
    problem: str = ""

    @property
    def passed(self) -> bool:
        return self.excess <= 1

    def describe(self, step: float | None) -> str:
        return self.problem or f"off by {amount(self.error, step)} where {amount(self.allowed, step)} is allowed"


def _floats(x: Array) -> Array:
    if x.dtype.kind == "f" and x.itemsize >= 4:
        return x
    return x.astype(np.float64 if x.dtype.kind in "iu" else np.float32)


def _saturated(x: Array) -> Array:
    """Kernels disagree on whether the largest float stands for infinity, as in a window of -inf."""
    return np.where(np.abs(x) == np.finfo(x.dtype).max, np.copysign(np.inf, x), x)


def errors(want: Array, got: Array) -> Array:
    """The error of each element. NaN or infinity equals only itself, and is infinitely far from all else."""
    with np.errstate(all="ignore"):
        a, b = _floats(want), _floats(got)
        found = np.asarray(a - b, order="C")
        np.abs(found, out=found)
        if want.dtype.kind in "iu" and got.dtype.kind in "iu":
            return np.asarray(np.maximum(found, want != got))  # float64 cannot tell large integers apart
        if np.isfinite(found.max(initial=0)):
            return found
        same = (_saturated(a) == _saturated(b)) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0, np.where(np.isnan(found), np.inf, found))


def _magnitudes(x: Array) -> tuple[Array, float]:
    sizes = np.asarray(np.abs(_floats(x)))
    top, largest = np.finfo(sizes.dtype).max, sizes.max(initial=0)
    if not largest < top:
        sizes = np.where(sizes < top, sizes, 0)
        largest = sizes.max(initial=0)
    return sizes, float(largest)


def magnitudes(x: Array) -> Array:
    """Absolute values, with zero for what is no number."""
    return _magnitudes(x)[0]


def slice_maxima(x: Array) -> list[Array]:
    """For each axis, the largest value at each of its indices, shaped to broadcast against `x`."""
    found, rest = [], x
    for axis, length in enumerate(x.shape):
        rows = rest.reshape(length, -1)
        found.append(rows.max(axis=1).reshape((length,) + (1,) * (x.ndim - axis - 1)))
        rest = rows.max(axis=0) if length > 1 else rows
    return found


class Difference:
    """Two arrays, to be held against any number of tolerances."""

    def __init__(self, want: Array, got: Array) -> None:
        self.want, self.got = want, got
        self.sizes, self.largest = _magnitudes(want)

    @cached_property
    def errors(self) -> Array:
        return errors(self.want, self.got)

    def _allowance(self, tolerance: Tolerance) -> Array:
        """What each element may differ by; one number if it is the same for all."""
        sizes, largest = self.sizes, self.largest
        scale: Array | float = largest
        if tolerance.rtol and math.isfinite(tolerance.outlier) and largest > 1:
            some = sizes.flat[:: max(sizes.size // _SAMPLED_FOR_MEDIAN, 1) | 1]
            some = np.sort(some[some > 0])
            usual = max(tolerance.outlier * float(some[len(some) // 2]), 1) if some.size else largest
            if usual < largest:
                scale = np.maximum(sizes, usual)
        allowed = np.asarray(tolerance.atol + tolerance.rtol * scale)
        if tolerance.ceiling is None or tolerance.ceiling.shape != sizes.shape:
            return allowed
        return np.asarray(np.minimum(allowed, tolerance.ceiling))

    def excesses(self, tolerance: Tolerance) -> Array:
        return _ratio(self.errors, self._allowance(tolerance))

    def gap(self, tolerance: Tolerance) -> Gap:
        want, got, largest = self.want, self.got, self.largest
        if want.shape != got.shape:
            return Gap(math.inf, math.inf, 0, largest, f"the shapes differ, {list(want.shape)} and {list(got.shape)}")
        if want.size == 0:
            return Gap(0, 0, tolerance.atol, 0)
        allowance = self._allowance(tolerance)
        worst = int((_ratio(self.errors, allowance) if allowance.ndim else self.errors).argmax())
        error, allowed = float(self.errors.flat[worst]), float(allowance.flat[worst if allowance.ndim else 0])
        if math.isinf(error):
            problem = f"{got.flat[worst]:.6g} stands where {want.flat[worst]:.6g} should"
            return Gap(error, math.inf, allowed, largest, problem)
        if not allowed:
            return Gap(error, math.inf if error else 0, allowed, largest)
        return Gap(error, error / allowed, allowed, largest)


def _ratio(error: Array, allowed: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(error / allowed if allowed.all() else np.where(error > 0, error / allowed, 0))


def excesses(want: Array, got: Array, tolerance: Tolerance) -> Array:
    return Difference(want, got).excesses(tolerance)


def gap(want: Array, got: Array, tolerance: Tolerance) -> Gap:
    return Difference(want, got).gap(tolerance)


def nudged(samples: Sequence[Values], share: float, seed: int = 0) -> list[Values]:
    """The same values, with each float32 moved by up to `share` of itself, and each float64 by as many last places."""
    rng = np.random.default_rng(seed)

    def moved(x: Array) -> Array:
        if x.dtype.kind != "f":
            return x
        most = share * float(np.finfo(x.dtype).eps) / _FLOAT32_ULP if x.itemsize > 4 else share
        change = (rng.random(x.shape, np.float32) - np.float32(0.5)) * np.float32(2 * most)
        with np.errstate(all="ignore"):
            result = np.asarray(x + x * change, x.dtype)
        return np.where(np.isfinite(result), result, x)

    return [{tensor: moved(x) for tensor, x in sample.items()} for sample in samples]
