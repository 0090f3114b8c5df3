"""Quantisation parameters: how a tensor's stored integers stand for real values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = (stored - zero_point) * scale, with one pair for the tensor or one for each index of `axis`."""

    dtype: np.dtype[Any]
    scale: NDArray[np.float32]
    zero_point: NDArray[np.int64]
    axis: int | None = None
    packed: bool = False  # four bits a value in a file, though held as int8

    @classmethod
    def of(cls, dtype: Any, scale: Any, zero_point: Any = 0, axis: int = 0, packed: bool = False) -> Quantization:
        scales = np.asarray(scale, np.float32).reshape(-1)
        zeros = np.broadcast_to(np.asarray(zero_point).astype(np.int64).reshape(-1), scales.shape)
        return cls(np.dtype(dtype), scales, zeros, axis if scales.size > 1 else None, packed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantization) and (self is other or self._key() == other._key())

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return self.dtype, self.axis, self.packed, self.scale.tobytes(), self.zero_point.tobytes()

    @property
    def step(self) -> float:
        return float(self.scale.max())

    @property
    def symmetric(self) -> bool:
        """Whether real zero is the middle of the stored range, as TFLite's int8 weights need."""
        return bool((self.zero_point == (128 if self.dtype == np.uint8 else 0)).all())

    @property
    def range(self) -> tuple[float, float]:
        """The least and the greatest real value, where there is one scale."""
        return self.nearest(-np.inf), self.nearest(np.inf)

    def nearest(self, real: float) -> float:
        return float(self.real(self.stored(real)))

    def _along(self, values: NDArray[Any], rank: int) -> NDArray[Any]:
        return values.reshape([-1 if axis == self.axis else 1 for axis in range(rank)])

    def real(self, stored: NDArray[Any]) -> NDArray[np.float32]:
        shifted: NDArray[Any] = stored.astype(np.int64 if stored.itemsize > 2 else np.float32)
        shifted -= self._along(self.zero_point, stored.ndim).astype(shifted.dtype)
        return np.asarray(shifted * self._along(self.scale, stored.ndim), np.float32)

    def stored(self, real: Any) -> NDArray[Any]:
        values = np.asarray(real, np.float64 if self.dtype.itemsize > 2 else np.float32)
        limits = np.iinfo(self.dtype)
        with np.errstate(all="ignore"):
            steps = np.rint(values / self._along(self.scale, values.ndim)) + self._along(self.zero_point, values.ndim)
            return np.where(np.isnan(steps), 0, np.minimum(np.maximum(steps, limits.min), limits.max)).astype(
                self.dtype
            )

    def stored_as(self, dtype: Any) -> Quantization:
        """The same 8-bit parameters with the other signedness. Any others stay as they are."""
        target = np.dtype(dtype)
        if self.dtype.itemsize != 1 or self.dtype == target or self.packed:
            return self
        return replace(self, dtype=target, zero_point=self.zero_point + (128 if target == np.uint8 else -128))

    def on_axis(self, axis: int) -> Quantization:
        return self if self.axis is None else replace(self, axis=axis)
