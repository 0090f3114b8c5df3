"""Compare the models' outputs on one batch of samples, and see how far the reference is from itself."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property

import numpy as np

from padconv.runtimes.session import RunError, Values
from padconv.schemas.graph import Array, Tensor
from padconv.schemas.report import Output
from padconv.verification.compare.operators import channel_excess
from padconv.verification.compare.tolerances import output_tolerance
from padconv.verification.evidence import OutputGap
from padconv.verification.inputs.trials import Trial
from padconv.verification.matching.hidden import is_uninformative
from padconv.verification.matching.links import Link, Pair
from padconv.verification.metrics import Difference, Gap, Tolerance, gap, nudged
from padconv.verification.models import ComparedModel

_LARGE_SAMPLE = 4  # times the usual size; a sample so large is traced only if it is that much further off
_MANY_WEIGHTS = 2**25  # with so many, each traced sample takes seconds


def largest_change(model: ComparedModel, tensor: Tensor, before: Sequence[Values], after: Sequence[Values]) -> float:
    values = ((model.real(tensor, x[tensor]), model.real(tensor, y[tensor])) for x, y in zip(before, after))
    return max(gap(x, y, Tolerance()).error for x, y in values)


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

    def largest_excess(self) -> float:
        return max((found.excess for gaps in self.gaps.values() for found in gaps), default=0)

    def worst_trial(self) -> Trial:
        return self.trials[max(range(len(self.trials)), key=self._excess)]

    def telling_trials(self) -> list[tuple[Trial, bool]]:
        """The samples that are worth a look inside, and whether the outputs agree on each.

        For floats these are the worst that fails and any other that rounding does not explain, or else any one; of
        extreme samples, only one that saturates an output. Low precision is judged on all, but a
        very large model on one, and on any that is much further off.
        """
        excesses = [self._excess(index) for index in range(len(self.trials))]
        sizes = [sum(x.size for x in trial.sample.values()) for trial in self.trials]
        usual = [index for index, size in enumerate(sizes) if size <= _LARGE_SAMPLE * statistics.median_low(sizes)]
        whole = [index for index in usual if all(x.size for x in self.trials[index].sample.values())] or usual
        if self.pair.low_precision:
            if max(self.pair.a.weight_count, self.pair.b.weight_count) > _MANY_WEIGHTS:
                usual = whole[:1]
            most = _LARGE_SAMPLE * max(1, *(excesses[index] for index in usual))
            chosen = [index for index, excess in enumerate(excesses) if index in usual or excess > most]
        else:
            failing = [index for index, excess in enumerate(excesses) if excess > 1]
            failing.sort(key=lambda index: -excesses[index])
            chosen = failing[:1] + [index for index in failing[1:] if not self._is_as_touchy(index)]
            chosen = chosen or whole[:1]
            if not failing and all(trial.extreme for trial in self.trials):
                chosen = [index for index in usual if self._says_little(self.trials[index])][:1]
        return [(self.trials[index], excesses[index] <= 1) for index in chosen]

    def _says_little(self, trial: Trial) -> bool:
        return any(is_uninformative(self.pair, link, trial.a[link.a]) for link in self.links)

    def _excess(self, index: int) -> float:
        """Outputs are held to each channel's own scale here, so that a fault in a small one chooses the sample."""
        found = [0.0]
        for link in self.links:
            whole, tolerance = self.gaps[link][index], self.tolerances[link]
            found.append(whole.excess)
            if whole.passed and whole.error > tolerance.atol and tolerance.rtol and not self.pair.explicit:
                difference = Difference(*self.arrays(link, self.trials[index]))
                found.append(channel_excess(difference, tolerance, self.pair.policy))
        return max(found)

    def lost_numbers(self, link: Link) -> Trial | None:
        """A sample on which B gives NaN or infinity where A gives a number."""
        for trial in self.trials:
            want, got = self.arrays(link, trial)
            if want.shape == got.shape and want.dtype.kind == "f" and (np.isfinite(want) & ~np.isfinite(got)).any():
                return trial
        return None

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
        moved = {} if self.agree or self.pair.explicit or self.pair.low_precision else self.sensitivity
        found = []
        for link in self.links:
            worst, trial = self.worst(link)
            label = trial.label if trial.extreme or self.pair.options.inputs else ""
            spread = 0 if self.pair.a.is_unrounded else self.spread.get(link, 0)
            rounding = max(moved.get(link, 0), spread)
            found.append(OutputGap(link.a.name, worst, self.pair.step(link), rounding, sample=label))
        return found

    def drift(self, model: ComparedModel, others: Sequence[Values]) -> dict[Link, float]:
        """The largest change of each output from the trials to another run of this model, in real units."""
        is_a = model is self.pair.a
        before = [trial.a if is_a else trial.b for trial in self.trials]
        return {link: largest_change(model, link.a if is_a else link.b, before, others) for link in self.links}

    @cached_property
    def _nudged(self) -> list[Values]:
        """A's outputs when its inputs change by no more than rounding does."""
        a = self.pair.a
        try:
            return a.runner.run(nudged(self.feeds(a), self.pair.policy.nudge))
        except RunError:
            return [trial.a for trial in self.trials]

    @cached_property
    def sensitivity(self) -> dict[Link, float]:
        """How far a nudge moves each of A's outputs."""
        return self.drift(self.pair.a, self._nudged)

    def explained_by_nudge(self) -> bool:
        """Whether every gap is within its limit, or like what a nudge does to A."""
        if self.agree or self.pair.explicit:
            return self.agree
        factor = self.pair.policy.inconclusive_amplification
        worst = {link: self.worst(link)[0] for link in self.links}
        return all(found.passed or found.error <= factor * self.sensitivity[link] for link, found in worst.items())

    def _is_as_touchy(self, index: int) -> bool:
        """Whether a nudge moves A's own outputs on this sample about as far as B's are from them."""
        gaps = {link: self.gaps[link][index] for link in self.links if not self.gaps[link][index].passed}
        if not gaps:
            return False
        before, after = [self.trials[index].a], [self._nudged[index]]
        factor = self.pair.policy.inconclusive_amplification
        return all(
            found.error <= factor * largest_change(self.pair.a, link.a, before, after) for link, found in gaps.items()
        )

    def constant(self) -> list[Link]:
        """Outputs that depend on the inputs, yet that the samples moved by no more than the tolerance."""
        return [link for link in self.links if link.a in self.pair.a.varying and self._is_constant(link)]

    def _is_constant(self, link: Link) -> bool:
        first = self.arrays(link, self.trials[0])[0]
        if any(trial.shapes == self.trials[0].shapes for trial in self.trials[1:]):
            return not self.moves(link, self.trials[0])
        # A single sample can show only that its own values are all equal.
        return first.size > 1 and gap(first, np.full_like(first, first.flat[0]), self._band(link)).passed

    def moves(self, link: Link, since: Trial) -> bool:
        """Whether any sample of the same sizes gives another value, or another number of values."""
        first = self.arrays(link, since)[0]
        others = (self.arrays(link, trial)[0] for trial in self.trials if trial.shapes == since.shapes)
        return not all(gap(first, other, self._band(link)).passed for other in others)

    def _band(self, link: Link) -> Tolerance:
        step = self.pair.step(link)
        return Tolerance(0, step / 2 if step else self.tolerances[link].atol * self.pair.policy.constant_band)

    def without_numbers(self) -> list[Link]:
        """Outputs that were NaN or infinite throughout, unless an input is empty: the maximum of nothing is -inf."""
        if all(any(not x.size for x in trial.sample.values()) for trial in self.trials):
            return []
        found = []
        for link in self.links:
            values = [trial.a[link.a] for trial in self.trials if trial.a[link.a].size]
            if link.a in self.pair.a.varying and values and not any(np.isfinite(x).any() for x in values):
                found.append(link)
        return found
