"""Gather the evidence on two models whose inputs and outputs are matched, one batch of samples at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from padconv.runtimes.session import RunError
from padconv.schemas.errors import UnsupportedError
from padconv.schemas.report import Output
from padconv.verification.compare.alternate_kernels import try_alternate_kernels
from padconv.verification.compare.bias import BiasMeter
from padconv.verification.compare.layerwise import Finding, LayerwiseComparison
from padconv.verification.compare.noise import noisy_runs
from padconv.verification.compare.outputs import OutputComparison, largest_change
from padconv.verification.compare.scales import ScaleCheck
from padconv.verification.compare.stress import exercise
from padconv.verification.coverage.tracker import Coverage
from padconv.verification.diagnosis.fault import operator_gap
from padconv.verification.evidence import Evidence, OutputGap
from padconv.verification.inputs.trials import Trial
from padconv.verification.matching.links import Link, Pair
from padconv.verification.verdict import is_rounding, one_way_error

_MOST_TRACED = 16  # samples of one batch


class Examination:
    """`advance` is told what share of a batch's inner comparison is done."""

    def __init__(
        self,
        pair: Pair,
        inputs: Sequence[Link],
        outputs: Sequence[Link],
        evidence: Evidence,
        advance: Callable[[float], None],
    ) -> None:
        self.pair, self.inputs, self.links, self.evidence, self.advance = pair, inputs, outputs, evidence, advance
        self.layerwise = LayerwiseComparison(pair, inputs, outputs)
        self.biases = BiasMeter(pair)
        self.scales = ScaleCheck(pair)
        self.coverage = Coverage(pair)
        self.first: OutputComparison  # the first batch's ordinary samples
        self.worst: OutputComparison  # those of the batch whose outputs are furthest apart
        self.results: dict[Link, Output] = {}  # each output on its worst sample
        self.constant: list[Link] = []
        self.without_numbers: list[Link] = []
        self.finding: Finding | None = None
        self.unreadable = False  # inner tensors could not be compared
        self.notes: list[str] = []

    def compare_outputs(self, trials: Sequence[Trial]) -> OutputComparison:
        """Of the ordinary samples. On an extreme one the outputs alone prove nothing, but for float64 inputs."""
        ordinary = [trial for trial in trials if not trial.extreme or (self.pair.double and not self.pair.explicit)]
        outputs = OutputComparison(self.pair, self.inputs, self.links, ordinary)
        everything = OutputComparison(self.pair, self.inputs, self.links, trials)
        if not self.results:
            self.first = self.worst = outputs
            self.constant, self.without_numbers = everything.constant(), everything.without_numbers()
        else:
            self.worst = max(self.worst, outputs, key=OutputComparison.largest_excess)
            self.constant = [link for link in self.constant if not outputs.moves(link, self.first.trials[0])]
            self.without_numbers = [link for link in outputs.without_numbers() if link in self.without_numbers]
        for trial in ordinary:
            self.scales.add(self.links, trial.a, trial.b)
        for link, result in zip(self.links, outputs.results()):
            self.results[link] = max(self.results.get(link, result), result, key=_share_of_limit)
        self.evidence.without_numbers = [link.a.name for link in self.without_numbers]
        self.evidence.says_little = len(self.constant) == len(self.links)
        return outputs

    def try_alternate_kernels(self) -> None:
        self.notes += try_alternate_kernels(self.first, self.evidence)
        for link, result in self.results.items():
            result.spread = self.first.spread.get(link)

    def compare_operators(self, outputs: OutputComparison, trials: Sequence[Trial]) -> None:
        """Then the outputs' gaps go into the evidence, with what explains them."""
        pair = self.pair
        extreme = [trial for trial in trials if all(trial is not other for other in outputs.trials)]
        wide = OutputComparison(pair, self.inputs, self.links, extreme) if extreme and not pair.explicit else None
        gaps = outputs.evidence()
        if pair.explicit:
            wanted = not outputs.agree or pair.options.detail
        else:
            wanted = outputs is self.worst or not outputs.agree
        if wanted and not self.unreadable:
            self._trace(outputs, wide, trials)
        if pair.low_precision and self.evidence.operators and not self.finding:
            gaps = [self._with_noise(outputs, link, found) for link, found in zip(self.links, gaps)]
        if self.unreadable:  # then how far A is from itself, rounded at run time or not, is all there is to go by
            spreads = (self.first.spread.get(link, 0) for link in self.links)
            gaps = [replace(found, rounding=max(found.rounding or 0, own)) for found, own in zip(gaps, spreads)]
        self.evidence.outputs += gaps
        if wide and not self.finding:
            self._judge_extremes(wide)
        if not self.finding:
            self.finding = exercise(self.coverage, self.layerwise, trials)

    def _trace(self, outputs: OutputComparison, wide: OutputComparison | None, trials: Sequence[Trial]) -> None:
        if self.pair.stateful:
            ordinary = list(itertools.takewhile(lambda trial: not trial.extreme, trials))
            runs: list[tuple[Sequence[Trial], bool]] = [(ordinary, outputs.agree)]
            if len(ordinary) < len(trials):
                runs.append((trials, outputs.agree and (wide is None or wide.agree)))
        else:
            chosen = [each for group in (outputs, wide) if group for each in group.telling_trials()[:_MOST_TRACED]]
            first = chosen[0][0].shapes
            runs = [([trial], agrees) for trial, agrees in sorted(chosen, key=lambda each: each[0].shapes != first)]
        try:
            for index, (steps, agrees) in enumerate(runs):
                self.advance(index / len(runs))
                extreme = any(trial.extreme for trial in steps)
                isolate = self.pair.low_precision or self.pair.options.detail or not agrees
                self.finding = self.layerwise.compare(steps, isolate, extreme)
                if self.finding:
                    break
                if isolate and not extreme:
                    self._note_rounding()
        except (RunError, UnsupportedError) as error:
            self.evidence.warnings.append(f"inner tensors could not be compared: {error}")
            self.evidence.operators, self.layerwise.checks, self.unreadable = [], {}, True
            return
        checks = self.layerwise.worst_checks()
        self.evidence.operators = [operator_gap(self.pair, check, self.biases.bias(check)) for check in checks]
        if self.pair.low_precision and not self.finding:
            biased = (c for c, found in zip(checks, self.evidence.operators) if one_way_error(found, self.pair.policy))
            if check := next(biased, None):
                steps = runs[0][0]  # an ordinary sample shows it
                self.finding = self.layerwise.compare(steps) or self.layerwise.finding(check, steps)

    def _note_rounding(self) -> None:
        layerwise = self.layerwise
        for reference, candidate in zip(layerwise.reference, layerwise.candidate):
            self.biases.add(layerwise.checks.values(), reference, candidate)
            self.scales.add(layerwise.links.values(), reference, candidate)

    def _with_noise(self, outputs: OutputComparison, link: Link, found: OutputGap) -> OutputGap:
        """With how far unbiased rounding moves this output, measured until that explains its gap."""
        pair, evidence = self.pair, self.evidence
        found = replace(found, last_limit=max(self.layerwise.worst[link.b].gap.allowed, found.gap.allowed))
        if found.gap.passed or is_rounding(found, evidence, pair.policy):
            return found
        trials = outputs.trials if pair.stateful else [outputs.worst(link)[1]]
        try:
            for results in noisy_runs(self.layerwise, [trial.sample for trial in trials], not found.gap.allowed):
                moved = largest_change(pair.a, link.a, [trial.a for trial in trials], results)
                if moved and not found.gap.allowed:  # a label that changes at all may change to any other
                    moved = math.inf
                found = replace(found, rounding=max(found.rounding or 0, moved))
                if is_rounding(found, evidence, pair.policy):
                    break
        except RunError as error:
            evidence.warnings.append(f"the gap of output '{link.a.name}' could not be bounded: {error}")
            return replace(found, rounding=math.inf)
        return found

    def _judge_extremes(self, wide: OutputComparison) -> None:
        """What the operators have not shown: a gap that nothing explains, or numbers that B alone loses."""
        if self.unreadable and not self.pair.low_precision:
            most = self.pair.policy.amplification
            self.evidence.outputs += [out for out in wide.evidence() if out.gap.error > most * (out.rounding or 0)]
            return
        for link in self.links:
            if trial := wide.lost_numbers(link):
                self.evidence.warnings.append(
                    f"output '{link.a.name}' is NaN or infinite in {self.pair.b} alone on {trial.label}"
                )

    def conclude(self) -> None:
        """What holds only if it held for every batch."""
        if not self.pair.explicit and self.pair.origin is None:  # a conversion keeps its source's scales
            inner = self.layerwise.links.values() if self.evidence.failing() else ()
            self.evidence.differences += self.scales.too_coarse([*inner, *self.links])
        self.evidence.warnings += [
            f"the inputs drove output '{link.a.name}' to a constant; pass real ones with --inputs"
            for link in self.constant
            if link not in self.without_numbers
        ]


def _share_of_limit(output: Output) -> tuple[float, float]:
    return output.error / output.allowed if output.allowed else 0, output.error
