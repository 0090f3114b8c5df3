"""Compare the models' outputs on one batch of samples, and see how far the reference is from itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from padconv.runtimes.session import RunError, Values
from padconv.schemas.graph import Array
from padconv.schemas.report import Output
from padconv.verification.compare.tolerances import output_tolerance
from padconv.verification.evidence import OutputGap
from padconv.verification.inputs.trials import Trial
from padconv.verification.matching.links import Link, Pair
from padconv.verification.metrics import Gap, Tolerance, gap, nudged
from padconv.verification.models import ComparedModel


class OutputComparison:
    def __init__(self, pair: Pair, inputs: Sequence[Link], links: Sequence[Link], trials: Sequence[Trial]) -> None:
        self.pair, self.inputs, self.links, self.trials = pair, inputs, links, trials
        self.tolerances = {link: output_tolerance(pair, link, trials[0].a[link.a].dtype) for link in links}
        self.gaps = {link: [gap(*self.arrays(link, t), self.tolerances[link]) for t in trials] for link in links}
        self.spread: dict[Link, float] = {}  # between two kernel sets of A's runtime

    @property
    def agree(self) -> bool:
        return all(found.passed for gaps in self.gaps.values() for found in gaps)

    def arrays(self, link: Link, trial: Trial) -> tuple[Array, Array]:
        return self.pair.comparable(link, trial.a[link.a], trial.b[link.b])

    def worst(self, link: Link) -> tuple[Gap, Trial]:
        return max(zip(self.gaps[link], self.trials), key=lambda found: found[0].excess)

    def excess(self, trial: int) -> float:
        return max((gaps[trial].excess for gaps in self.gaps.values()), default=0)

    def feeds(self, model: ComparedModel) -> list[Values]:
        """Each trial's inputs, as this model takes them."""
        if model is self.pair.a:
            return [trial.sample for trial in self.trials]
        return [self.pair.feeds(self.inputs, trial.sample) for trial in self.trials]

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

    def evidence(self) -> list[OutputGap]:
        """Each output's worst gap. One that fails comes with how far rounding alone moves A's own."""
        moved = {} if self.agree or self.pair.explicit else self._sensitivity()
        found = []
        for link in self.links:
            rounding = max(moved.get(link, 0), self.spread.get(link, 0))
            found.append(OutputGap(link.a.name, self.worst(link)[0], self.pair.step(link), rounding))
        return found

    def drift(self, model: ComparedModel, others: Sequence[Values]) -> dict[Link, float]:
        """The largest change of each output from the trials to another run of this model, in real units."""
        is_a = model is self.pair.a
        before = [trial.a if is_a else trial.b for trial in self.trials]
        found = {}
        for link in self.links:
            tensor = link.a if is_a else link.b
            values = ((model.real(tensor, x[tensor]), model.real(tensor, y[tensor])) for x, y in zip(before, others))
            found[link] = max(gap(x, y, Tolerance()).error for x, y in values)
        return found

    def _sensitivity(self) -> dict[Link, float]:
        """How far A's outputs move when its inputs change by no more than rounding does."""
        a = self.pair.a
        try:
            return self.drift(a, a.runner.run(nudged(self.feeds(a), self.pair.policy.nudge_ulps)))
        except RunError:
            return {}

    def constant(self) -> list[Link]:
        """Outputs that depend on the inputs, yet that the samples moved by no more than the tolerance."""
        return [link for link in self.links if link.a in self.pair.a.varying and self._is_constant(link)]

    def _is_constant(self, link: Link) -> bool:
        first, *rest = (self.arrays(link, trial)[0] for trial in self.trials)
        if any(x.shape != first.shape for x in rest) and self.pair.a.is_sized_by_values(link.a):
            return False
        alike = [x for x in rest if x.shape == first.shape]
        if not alike:  # a single sample can show only that its own values are all equal
            if first.size <= 1:
                return False
            alike = [np.full_like(first, first.flat[0])]
        step = self.pair.step(link)
        band = Tolerance(0, step / 2 if step else self.tolerances[link].atol * self.pair.policy.constant_band)
        return all(gap(first, x, band).passed for x in alike)

    def without_numbers(self) -> list[Link]:
        """Outputs that were NaN or infinite throughout."""
        found = []
        for link in self.links:
            values = [trial.a[link.a] for trial in self.trials if trial.a[link.a].size]
            if link.a in self.pair.a.varying and values and not any(np.isfinite(x).any() for x in values):
                found.append(link)
        return found
