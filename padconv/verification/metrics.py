"""How far one array is from another."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import EllipsisType

import numpy as np

from padconv.reports.text import amount
from padconv.schemas.graph import Array

_SAMPLED_FOR_MEDIAN = 256
_BLOCK = 2**20  # elements that are compared at once


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol`, plus `rtol` of its scale, plus `noise`.

    The scale is the tensor's largest value unless the fields below lower it. It is never below the element's own size.
    """

    rtol: float = 0
    atol: float = 0
    outlier: float = math.inf  # the scale is at most this many times the tensor's median
    channel_floor: float = 1  # below 1, each slice along each axis has its own scale, down to this share
    scale: float | None = None  # if given, it replaces the largest value
    noise: Array | float = field(default=0, compare=False)


@dataclass(frozen=True)
class Distance:
    """How far two arrays are apart.

    `excess` is the largest error as a multiple of what is allowed at its place. Over 1 fails.
    """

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
    if x.dtype.kind in "fc" and x.itemsize >= 4:
        return x
    return x.astype(np.float64 if x.dtype.kind in "iu" else np.float32)


def _saturated(x: Array) -> Array:
    """Treat the largest float as infinity.

    Kernels disagree on whether the largest float stands for infinity, as in a window of -inf.
    """
    return x if x.dtype.kind == "c" else np.where(np.abs(x) == np.finfo(x.dtype).max, np.copysign(np.inf, x), x)


def errors(want: Array, got: Array) -> Array:
    """Return the error of each element. NaN or infinity equals only itself, and is infinitely far from all else."""
    a, b = _floats(want), _floats(got)
    found = np.asarray(np.abs(a - b))
    if want.dtype.kind in "iu" and got.dtype.kind in "iu":
        return np.asarray(np.maximum(found, want != got))  # float64 cannot tell large integers apart
    if math.isfinite(found.max(initial=0)):
        return found
    same = (_saturated(a) == _saturated(b)) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.where(np.isnan(found), np.inf, found))


def magnitudes(x: Array) -> Array:
    """Return absolute values, with zero in place of NaN and infinity."""
    sizes = np.asarray(np.abs(_floats(x)))
    top = np.finfo(sizes.dtype).max
    return sizes if sizes.max(initial=0) < top else np.where(sizes < top, sizes, 0)


def largest_of(x: Array) -> float:
    """Return the largest finite magnitude."""
    if x.size and x.dtype.kind == "f" and (largest := max(float(x.max()), -float(x.min()))) < 1e38:
        return largest
    return float(magnitudes(x).max(initial=0))


def typical_of(x: Array) -> float:
    """Return about the median magnitude of the values that are not zero."""
    some = magnitudes(x.flat[:: max(x.size // _SAMPLED_FOR_MEDIAN, 1) | 1])
    some = np.sort(some[some > 0])
    return float(some[len(some) // 2]) if some.size else 0


def _scale(want: Array, largest: float, tolerance: Tolerance) -> float:
    if tolerance.scale is not None:
        return tolerance.scale
    if tolerance.rtol and math.isfinite(tolerance.outlier) and largest > 1:
        return min(largest, max(tolerance.outlier * (typical_of(want) or largest), 1))
    return largest


def _slice_maxima(x: Array) -> Iterator[Array]:
    """For each axis, yield the largest value at each of its indices, shaped to broadcast against `x`."""
    rest = x
    for axis, length in enumerate(x.shape):
        rows = rest.reshape(length, -1)
        yield rows.max(axis=1).reshape((length,) + (1,) * (x.ndim - axis - 1))
        rest = rows.max(axis=0) if length > 1 else rows


def has_flat_slice(x: Array) -> bool:
    """Return whether a slice along some axis holds only the least value, as a channel does that a ReLU has shut."""
    maxima = list(_slice_maxima(x)) if x.size else []
    return bool(maxima) and bool(min(each.min() for each in maxima) <= x.min())


def _allowance(want: Array, scale: float, tolerance: Tolerance, noise: Array | float) -> Array:
    if not tolerance.rtol:
        return np.asarray(tolerance.atol + noise)
    sizes = magnitudes(want)
    scales: Array | float = scale
    if tolerance.channel_floor < 1 and tolerance.scale is None and sizes.ndim:
        own = (np.clip(each, tolerance.channel_floor * scale, scale) for each in _slice_maxima(sizes))
        scales = functools.reduce(np.minimum, own)
    return np.asarray(tolerance.atol + noise + tolerance.rtol * np.maximum(sizes, scales))


def _ratio(error: Array, allowed: Array) -> Array:
    return np.where(error > allowed, error / allowed, np.where(np.isfinite(allowed) & (error > 0), error / allowed, 0))


def excesses(want: Array, got: Array, tolerance: Tolerance) -> Array:
    """Return each element's error as a multiple of what is allowed there."""
    scale = _scale(want, largest_of(want), tolerance)
    return _ratio(errors(want, got), _allowance(want, scale, tolerance, tolerance.noise))


def distance(want: Array, got: Array, tolerance: Tolerance) -> Distance:
    """Return the largest error if all elements pass, and otherwise the one that is furthest past its limit."""
    largest = largest_of(want)
    if want.shape != got.shape:
        return Distance(math.inf, math.inf, 0, largest, f"the shapes differ, {list(want.shape)} and {list(got.shape)}")
    if want.size == 0:
        return Distance(0, 0, tolerance.atol, 0)
    scale, noise = _scale(want, largest, tolerance), tolerance.noise
    found = [
        _of_block(want[block], got[block], tolerance, scale, largest, noise[block] if np.ndim(noise) else noise)  # type: ignore[index]
        for block in _blocks(want.shape)
    ]
    return max(found, key=lambda each: (max(each.excess, 1), each.error))


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...] | EllipsisType]:
    """Split a large tensor along its longest axis, so that comparing it needs little memory."""
    count = math.prod(shape) // _BLOCK
    if count < 2:
        yield ...
        return
    axis = int(np.argmax(shape))
    length = -(-shape[axis] // count)
    for start in range(0, shape[axis], length):
        yield (slice(None),) * axis + (slice(start, start + length),)


def _of_block(
    want: Array, got: Array, tolerance: Tolerance, scale: float, largest: float, noise: Array | float
) -> Distance:
    found = errors(want, got)
    error = float(found.max())
    lowest = scale * (tolerance.channel_floor if tolerance.scale is None else 1)
    if error <= tolerance.atol + tolerance.rtol * lowest and not np.any(noise):
        allowed = tolerance.atol + tolerance.rtol * scale
        return Distance(error, error / allowed if error else 0, allowed, largest)
    allowance = np.broadcast_to(_allowance(want, scale, tolerance, noise), found.shape)
    fails = bool((found > allowance).any())
    at = int((_ratio(found, allowance) if fails else found).argmax())
    error, allowed = float(found.flat[at]), float(allowance.flat[at])
    if not fails:
        return Distance(error, error / allowed if error and allowed < math.inf else 0, allowed, largest)
    problem = f"expected {want.flat[at]:.6g}, got {got.flat[at]:.6g}" if math.isinf(error) else ""
    return Distance(error, error / allowed if allowed else math.inf, allowed, largest, problem)


def dissimilarity(want: Array, got: Array, step: float = 0) -> float:
    """Return the typical error as a share of how much the values vary. Unrelated tensors are about 1.4 apart."""
    if want.shape != got.shape or not want.size:
        return 0 if want.shape == got.shape else math.inf
    some = (x.real.flat[:: want.size // _BLOCK | 1] for x in (want, got))
    a, b = (np.clip(np.nan_to_num(x.astype(np.float64)), -1e15, 1e15) for x in some)
    size = math.sqrt(float(a @ a) / a.size)
    return math.sqrt(float((a - b) @ (a - b)) / a.size) / (float(a.std()) + 1e-3 * size + step + 1e-30)
