"""How far one array is from another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from padconv.reports.text import amount
from padconv.schemas.graph import Array, Tensor


@dataclass(frozen=True)
class Tolerance:
    rtol: float = 0
    atol: float = 0
    outlier: float = math.inf  # a value this many times the typical one loosens no limit but its own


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
    wide = x.dtype.kind == "f" and x.itemsize >= 4
    return x if wide else x.astype(np.float64 if x.dtype.kind in "iu" else np.float32)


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


def _sizes(x: Array) -> Array:
    """Magnitudes, with zero for what is no number."""
    sizes = np.asarray(np.abs(x if x.dtype.kind == "f" and x.itemsize >= 4 else _floats(x)))
    top = np.finfo(sizes.dtype).max
    return sizes if sizes.max(initial=0) < top else np.where(sizes < top, sizes, 0)


def _allowance(sizes: Array, tolerance: Tolerance) -> Array:
    """What each element may differ by; one number if it is the same for all."""
    scale = largest = float(sizes.max(initial=0)) if tolerance.rtol else 0
    if math.isfinite(tolerance.outlier) and largest > 1:
        some = sizes.flat[:: max(sizes.size // 1024, 1) | 1]
        some = np.sort(some[some > 0])
        scale = min(largest, max(tolerance.outlier * float(some[len(some) // 2]), 1)) if some.size else largest
    return np.asarray(tolerance.atol + tolerance.rtol * (scale if scale == largest else np.maximum(sizes, scale)))


def excesses(want: Array, got: Array, tolerance: Tolerance) -> Array:
    return _ratio(errors(want, got), _allowance(_sizes(want), tolerance))


def _ratio(error: Array, allowed: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(error / allowed if allowed.all() else np.where(error > 0, error / allowed, 0))


def gap(want: Array, got: Array, tolerance: Tolerance) -> Gap:
    sizes = _sizes(want)
    largest = float(sizes.max(initial=0))
    if want.shape != got.shape:
        return Gap(math.inf, math.inf, 0, largest, f"the shapes differ, {list(want.shape)} and {list(got.shape)}")
    if want.size == 0:
        return Gap(0, 0, tolerance.atol, 0)
    found, allowance = errors(want, got), _allowance(sizes, tolerance)
    worst = int((_ratio(found, allowance) if allowance.ndim else found).argmax())
    error, allowed = float(found.flat[worst]), float(allowance.flat[worst if allowance.ndim else 0])
    problem = f"{got.flat[worst]:.6g} stands where {want.flat[worst]:.6g} should" if math.isinf(error) else ""
    return Gap(error, error / allowed if allowed else math.inf if error else 0, allowed, largest, problem)


def nudged(samples: Sequence[dict[Tensor, Array]], ulps: float) -> list[dict[Tensor, Array]]:
    """The same values, with each float moved by no more than rounding moves it."""
    rng = np.random.default_rng(0)

    def moved(x: Array) -> Array:
        return np.asarray(x * (1 + ulps * 2**-23 * rng.uniform(-1, 1, x.shape)), x.dtype) if x.dtype.kind == "f" else x

    return [{tensor: moved(x) for tensor, x in sample.items()} for sample in samples]
