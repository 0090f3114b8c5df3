"""A request to measure the cost of quantisation. This is all that the caller imports."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from padconv.schemas.report import Report
from padconv.verification.job import Job, Stage


@dataclass(frozen=True)
class CostJob(Job):
    """The verdict is that of `--min-sqnr` alone."""

    by_layer: bool = True
    layer_names: Mapping[str, str] = field(default_factory=dict)  # what to call the node behind each tensor of A

    def run(self, scratch: Path, send: Callable[[Stage], None]) -> Report:
        from padconv.verification.cost.measure import measure  # only the child needs it

        return measure(self, scratch, send)
