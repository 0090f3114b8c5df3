"""A tensor's errors as a small picture, with its rows and columns kept."""

from __future__ import annotations

import numpy as np

from padconv.schemas.graph import Array
from padconv.schemas.report import HeatMap
from padconv.verification.compare.layerwise import Finding
from padconv.verification.compare.outputs import OutputComparison
from padconv.verification.diagnosis.fault import rows_axis
from padconv.verification.matching.links import Pair
from padconv.verification.metrics import Tolerance, excesses

_CELLS = 56
_CEILING = 1e9
_OUTPUTS_SHOWN = 4


def output_heat_maps(outputs: OutputComparison) -> list[HeatMap]:
    """For the outputs that are furthest apart."""
    found = []
    for link in sorted(outputs.links, key=lambda link: -outputs.worst(link)[0].excess)[:_OUTPUTS_SHOWN]:
        want, got = outputs.arrays(link, outputs.worst(link)[1])
        rows = rows_axis(outputs.pair.a, link, want.shape)
        found += heat_map(f"output '{link.a.name}'", want, got, outputs.tolerances[link], rows)
    return found


def fault_heat_map(pair: Pair, finding: Finding, rows: int | None) -> list[HeatMap]:
    link = finding.check.link
    want, got = pair.comparable(link, finding.a[link.a], finding.b[link.b])
    return heat_map(f"first difference: '{link.a.name}'", want, got, finding.check.tolerance, rows)


def heat_map(title: str, want: Array, got: Array, tolerance: Tolerance, rows: int | None) -> list[HeatMap]:
    """Each cell holds the worst of its elements, so that one wrong row is never averaged away."""
    if want.shape != got.shape or not want.size:
        return []
    cells = np.minimum(excesses(want, got, tolerance).astype(np.float64), _CEILING)
    cells = cells.reshape((1,) * (2 - cells.ndim) + cells.shape)
    rows = cells.ndim - 2 if rows is None else rows
    cells = cells.max(axis=tuple(axis for axis in range(cells.ndim) if axis not in (rows, rows + 1)))
    size = cells.shape
    for axis, n in enumerate(size):
        cells = np.maximum.reduceat(cells, np.unique(np.arange(_CELLS) * n // _CELLS), axis)
    return [HeatMap(title, cells.tolist(), (size[0], size[1]))]
