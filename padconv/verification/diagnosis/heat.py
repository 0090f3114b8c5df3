"""A tensor's errors as a small grid, with its rows and columns kept."""

from __future__ import annotations

import numpy as np

from padconv.schemas.graph import Array
from padconv.schemas.report import HeatMap
from padconv.verification.metrics import Tolerance, excesses

_CELLS = 56
_CEILING = 1e9


def heat_map(title: str, want: Array, got: Array, tolerance: Tolerance, rows: int | None) -> list[HeatMap]:
    """Each cell holds the worst of its elements, so that one wrong row is never averaged away."""
    if want.shape != got.shape or not want.size:
        return []
    grid = np.minimum(excesses(want, got, tolerance).astype(np.float64), _CEILING)
    grid = grid.reshape((1,) * (2 - grid.ndim) + grid.shape)
    rows = grid.ndim - 2 if rows is None else rows
    grid = grid.max(axis=tuple(axis for axis in range(grid.ndim) if axis not in (rows, rows + 1)))
    size = grid.shape
    for axis, n in enumerate(size):
        grid = np.maximum.reduceat(grid, np.unique(np.arange(_CELLS) * n // _CELLS), axis)
    return [HeatMap(title, grid.tolist(), (size[0], size[1]))]
