"""How far one array is from another."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from padconv.schemas.graph import Array

_OUTLIER = 1000  # a value this many times the typical one, such as a mask's -1e9, loosens nothing but itself


@dataclass(frozen=True)
class Tolerance:
    rtol: float = 0
    atol: float = 0
    guarded: bool = True  # against outliers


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


def _floats(x: Array) -> Array:
    if x.dtype.kind != "f" or x.dtype.itemsize < 4:
        return x.astype(np.float64 if x.dtype.kind in "iu" else np.float32)
    # Kernels disagree on whether the largest float stands for infinity, as in a window of -inf.
    edge = np.abs(x) == np.finfo(x.dtype).max
    return np.where(edge, np.copysign(np.inf, x), x) if edge.any() else x


def errors(want: Array, got: Array) -> Array:
    """The error of each element. NaN or infinity equals only itself, and is infinitely far from all else."""
    with np.errstate(all="ignore"):
        a, b = _floats(want), _floats(got)
        found = np.asarray(np.abs(a - b))
        if want.dtype.kind in "iu" and got.dtype.kind in "iu":
            return np.asarray(np.maximum(found, want != got))  # float64 cannot tell large integers apart
        if not np.isfinite(found).all():
            same = (a == b) | (np.isnan(a) & np.isnan(b))
            return np.where(same, 0, np.where(np.isnan(found), np.inf, found))
        return found


def _sizes(x: Array) -> Array:
    return np.asarray(np.nan_to_num(np.abs(_floats(x)), nan=0, posinf=0))


def allowance(want: Array, tolerance: Tolerance) -> Array:
    """What each element may differ by; one number if it is the same for all."""
    if not tolerance.rtol:
        return np.asarray(tolerance.atol)
    sizes = _sizes(want)
    scale = largest = float(sizes.max(initial=0))
    if tolerance.guarded:
        some = sizes.reshape(-1)[:: max(sizes.size // 4096, 1) | 1]
        some = np.sort(some[some > 0])
        scale = min(largest, _OUTLIER * float(some[len(some) // 2])) if some.size else largest
    return np.asarray(tolerance.atol + tolerance.rtol * (scale if scale == largest else np.maximum(sizes, scale)))


def excesses(want: Array, got: Array, tolerance: Tolerance) -> Array:
    return _ratio(errors(want, got), allowance(want, tolerance))


def _ratio(error: Array, allowed: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(error / allowed if allowed.all() else np.where(error > 0, error / allowed, 0))


def gap(want: Array, got: Array, tolerance: Tolerance) -> Gap:
    largest = float(_sizes(want).max(initial=0))
    if want.shape != got.shape:
        return Gap(math.inf, math.inf, 0, largest, f"the shapes differ, {list(want.shape)} and {list(got.shape)}")
    if want.size == 0:
        return Gap(0, 0, tolerance.atol, 0)
    error, allowed = errors(want, got), allowance(want, tolerance)
    ratio = _ratio(error, allowed)
    worst = int(ratio.argmax())
    at = float(allowed.flat[worst if allowed.ndim else 0])
    problem = ""
    if np.isinf(error.flat[worst]):
        problem = f"A has {want.flat[worst]:.6g} where B has {got.flat[worst]:.6g}"
    return Gap(float(error.flat[worst]), float(ratio.flat[worst]), at, largest, problem)
