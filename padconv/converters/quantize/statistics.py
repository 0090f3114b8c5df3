"""What calibration remembers of a tensor. None of it grows with the number of samples."""

from __future__ import annotations

import numpy as np

from padconv.schemas.graph import Array

BINS = 2048
_PEAKS = 8  # the most extreme samples, whose spread tells how far the next one may reach


class Extremes:
    """The least and the greatest value of each channel, and those of the most extreme samples."""

    def __init__(self, axis: int | None) -> None:
        self.axis = axis
        self.low: Array = np.zeros(1)
        self.high: Array = np.zeros(1)
        self.peaks: Array = np.zeros((2, 0))  # of -x and of x, each in descending order

    def add(self, x: Array) -> None:
        others = tuple(axis for axis in range(x.ndim) if axis != self.axis)
        low, high = x.min(others, initial=0), x.max(others, initial=0)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        peaks = np.append(self.peaks, [[-low.min(initial=0)], [high.max(initial=0)]], axis=1)
        self.peaks = -np.sort(-peaks)[:, :_PEAKS]

    def scale(self, factors: Array) -> None:
        """Follow an equalisation. The peaks stay: they tell only the shape of the tails."""
        self.low, self.high = self.low * factors, self.high * factors

    @property
    def range(self) -> tuple[float, float]:
        return float(self.low.min(initial=0)), float(self.high.max(initial=0))

    @property
    def headroom(self) -> Array:
        """By what factor a new record would pass the least and the greatest value, if the tails are exponential."""
        excess = (self.peaks - self.peaks[:, -1:]).sum(axis=1) / max(self.peaks.shape[1] - 1, 1)
        return np.asarray(1 + excess / np.maximum(self.peaks[:, 0], np.finfo(np.float32).tiny))


class Histogram:
    """Of the values other than zero, which every quantisation stores exactly."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.width = low, max(high - low, 1e-30) / BINS
        self.counts = np.zeros(BINS)

    def add(self, x: Array) -> None:
        self.counts += np.bincount(self._bins(x.reshape(-1)), minlength=BINS)
        self.counts[self._bins(np.zeros(1, x.dtype))] -= np.count_nonzero(x == 0)

    def _bins(self, x: Array) -> Array:
        places = (x - np.float32(self.low)) * np.float32(1 / self.width)
        return np.asarray(np.clip(places, 0, BINS - 1, out=places), np.intp)

    @property
    def centres(self) -> Array:
        return self.low + self.width * (np.arange(BINS) + 0.5)
