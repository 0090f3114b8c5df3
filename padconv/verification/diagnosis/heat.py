"""Reduce a tensor's errors to a small heat map over its rows and columns."""

from __future__ import annotations

import numpy as np

from padconv.schemas.report import HeatMap
from padconv.verification.checks.comparison import Comparison
from padconv.verification.checks.outputs import OutputCheck
from padconv.verification.checks.segment_runs import Run
from padconv.verification.diagnosis.fault import rows_axis, rows_of_run
from padconv.verification.metrics import excesses

_CELLS = 56
_CEILING = 1e9
_OUTPUTS_SHOWN = 4


def output_heat_maps(outputs: OutputCheck) -> list[HeatMap]:
    """Return the heat maps of the outputs that differ most."""
    worst = sorted((history.worst for history in outputs.histories.values()), key=lambda each: -each.distance.excess)
    found = []
    for each in worst[:_OUTPUTS_SHOWN]:
        found += _heat_map(f"output '{each.link.a.name}'", each, rows_axis(outputs.pair.a, each.link, each.want.shape))
    return found


def fault_heat_map(run: Run) -> list[HeatMap]:
    return _heat_map(f"first difference: '{run.comparison.link.a.name}'", run.comparison, rows_of_run(run))


def _heat_map(title: str, comparison: Comparison, rows: int | None) -> list[HeatMap]:
    """Return one heat map, or none. Each cell holds its largest error, so that one wrong row is never averaged away."""
    want, got = comparison.want, comparison.got
    if want.shape != got.shape or not want.size:
        return []
    cells = np.minimum(excesses(want, got, comparison.tolerance).astype(np.float64), _CEILING)
    cells = cells.reshape((1,) * (2 - cells.ndim) + cells.shape)
    rows = cells.ndim - 2 if rows is None else rows
    cells = cells.max(axis=tuple(axis for axis in range(cells.ndim) if axis not in (rows, rows + 1)))
    size = cells.shape
    for axis, n in enumerate(size):
        cells = np.maximum.reduceat(cells, np.unique(np.arange(_CELLS) * n // _CELLS), axis)
    return [HeatMap(title, cells.tolist(), (size[0], size[1]))]
