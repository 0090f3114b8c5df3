"""Compare the models' outputs, and see how far each runtime is from itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from padconv.runtimes.runner import RunError
from padconv.schemas.graph import Array
from padconv.schemas.report import Output
from padconv.verification.inputs.trials import Trial
from padconv.verification.matching.links import Link, Pair
from padconv.verification.metrics import Gap, Tolerance, errors, gap, nudged
from padconv.verification.policy import output_tolerance
from padconv.verification.side import Side, Values

_FAINT = 1000


class OutputComparison:
    def __init__(self, pair: Pair, inputs: Sequence[Link], links: Sequence[Link], trials: Sequence[Trial]) -> None:
        self.pair, self.inputs, self.links, self.trials = pair, inputs, links, trials
        self.tolerances = {link: output_tolerance(pair, link, trials[0].a[link.a].dtype) for link in links}
        self.gaps = self.between([trial.a for trial in trials], [trial.b for trial in trials])
        self.spread: dict[Link, float] = {}

    def between(self, ours: Sequence[Values], theirs: Sequence[Values]) -> dict[Link, list[Gap]]:
        return {
            k: [gap(*self.pair.comparable(k, a[k.a], b[k.b]), self.tolerances[k]) for a, b in zip(ours, theirs)]
            for k in self.links
        }

    def worst(self, link: Link) -> tuple[Gap, int]:
        at = max(range(len(self.trials)), key=lambda n: self.gaps[link][n].excess)
        return self.gaps[link][at], at

    def excess(self, trial: int) -> float:
        return max((gaps[trial].excess for gaps in self.gaps.values()), default=0)

    def arrays(self, link: Link, trial: int) -> tuple[Array, Array]:
        return self.pair.comparable(link, self.trials[trial].a[link.a], self.trials[trial].b[link.b])

    def results(self) -> list[Output]:
        found = []
        for link in self.links:
            worst = self.worst(link)[0]
            found.append(
                Output(
                    **asdict(self.pair.match(link)),
                    error=worst.error,
                    allowed=worst.allowed,
                    largest=worst.largest,
                    step=self.pair.step(link),
                    spread=self.spread.get(link),
                )
            )
        return found

    def run_alternate_kernels(self, side: Side) -> list[Values]:
        """Every trial again, with the other kernels of this side's runtime."""
        samples = [trial.sample for trial in self.trials]
        return side.run_alternate_kernels(
            samples if side is self.pair.a else [self.pair.feeds(self.inputs, s) for s in samples]
        )

    def drift(self, side: Side, others: Sequence[Values]) -> dict[Link, float]:
        """The largest change of each output, in real units."""
        found = {}
        for link in self.links:
            tensor = link.a if side is self.pair.a else link.b
            before = (trial.a if side is self.pair.a else trial.b for trial in self.trials)
            changes = (
                gap(side.real(tensor, x[tensor]), side.real(tensor, y[tensor]), Tolerance())
                for x, y in zip(before, others)
            )
            found[link] = max(change.error for change in changes)
        return found

    def failing(self) -> list[tuple[Link, Gap, float]]:
        """The outputs that are past their limit, each with how far rounding alone moves A's own."""
        moved, gaps = self._sensitivity(), {link: self.worst(link)[0] for link in self.links}
        return [(k, g, max(moved.get(k, 0), self.spread.get(k, 0))) for k, g in gaps.items() if not g.passed]

    def _sensitivity(self) -> dict[Link, float]:
        """How far A's outputs move when its inputs change by no more than rounding does."""
        try:
            others = self.pair.a.run(nudged([trial.sample for trial in self.trials]))
        except RunError:
            return {}
        return self.drift(self.pair.a, others)

    def constant(self) -> list[Link]:
        """Outputs that depend on the inputs, yet that the samples moved by no more than the tolerance."""
        found = []
        for link in self.links:
            first, *rest = (self.arrays(link, n)[0] for n in range(len(self.trials)))
            alike = [x for x in rest if x.shape == first.shape] or [
                np.full_like(first, first.flat[0]) if first.size else first
            ]
            tolerance = Tolerance(0, self.tolerances[link].atol * (0.5 if self.pair.step(link) else 10))
            if (
                link.a in self.pair.a.varying
                and (rest or first.size > 1)
                and all(gap(first, x, tolerance).passed for x in alike)
            ):
                found.append(link)
        return found

    def faint(self) -> bool:
        """Whether an output stays so near zero that the absolute tolerance would hide a fault."""
        floats = (k for k in self.links if k.a in self.pair.a.varying and self.tolerances[k].rtol)
        return any(max(g.largest for g in self.gaps[link]) < _FAINT * self.tolerances[link].atol for link in floats)

    def without_numbers(self) -> list[Link]:
        """Outputs that were NaN or infinite throughout."""
        values = {
            link: [trial.a[link.a] for trial in self.trials] for link in self.links if link.a in self.pair.a.varying
        }
        return [k for k, xs in values.items() if any(x.size for x in xs) and not any(np.isfinite(x).any() for x in xs)]

    def differ_only_at_nan(self) -> bool:
        arrays = (
            self.arrays(link, n)
            for link in self.links
            for n in range(len(self.trials))
            if not self.gaps[link][n].passed
        )
        return all(a.shape == b.shape and np.isinf(errors(a, b)).any() for a, b in arrays)


def all_pass(gaps: dict[Link, list[Gap]]) -> bool:
    return max((g.excess for each in gaps.values() for g in each), default=-math.inf) <= 1
