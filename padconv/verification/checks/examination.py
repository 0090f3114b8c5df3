"""Compare two models whose inputs and outputs are matched: first segment by segment, and then from end to end."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from padconv.runtimes.session import RunError
from padconv.schemas.report import Segments
from padconv.verification.checks.comparison import Comparison
from padconv.verification.checks.outputs import OutputCheck
from padconv.verification.checks.scales import coarse_scales
from padconv.verification.checks.segment import Failed, Feeding, Passed
from padconv.verification.checks.segments import SegmentChecks, count_pads
from padconv.verification.checks.sizes import at_other_sizes
from padconv.verification.coverage.tracker import Coverage
from padconv.verification.findings import Finding, doubt
from padconv.verification.inputs.running import Trial
from padconv.verification.matching.traces import Traces
from padconv.verification.pair import Link, Pair
from padconv.verification.segments.branches import paths

_CALLS_BEFORE_TRACING = 6  # so that a state holds values of its own
_GIVEN_SAMPLES_TRACED, _MOST_TRACED = 3, 5
_FAR_OFF = 1000  # times the tolerance


class Examination:
    def __init__(
        self,
        pair: Pair,
        inputs: Sequence[Link],
        outputs: Sequence[Link],
        advance: Callable[[float], None] = lambda _: None,
        feeding: Feeding = "samples",
    ) -> None:
        self.pair, self.inputs, self.advance = pair, inputs, advance
        self.feeding: Feeding = "nothing" if pair.explicit else feeding
        self.outputs, self.coverage = OutputCheck(pair, inputs, outputs), Coverage(pair)
        self.ordinary: list[Trial] = []  # of the first batch
        self.segments: SegmentChecks | None = None
        self.fault: Failed | None = None
        self.failing_calls: list[Trial] = []  # the last of these has an output that noise does not explain
        self.failing_output: Comparison
        self.trouble = ""  # why the segments could not be checked

    @property
    def differs(self) -> bool:
        segment_differs = self.fault is not None and self.fault.run is not None and not self.pair.explicit
        return segment_differs or bool(self.failing_calls)

    def check_segments(self, batch: Sequence[Trial], other_sizes: Iterable[Trial] = ()) -> list[Trial]:
        """Check the segments on the first batch. Returns those of `other_sizes` that both models ran."""
        pair = self.pair
        self.ordinary = [trial for trial in batch if not trial.extreme] or list(batch)
        compared = (each for comparisons in self.outputs.compare(self.ordinary).values() for each in comparisons)
        if any(each.distance.excess > _FAR_OFF and not pair.is_coarse(each.link) for each in compared):
            other_sizes = ()  # the fault shows at this size already
        for model in (pair.a, pair.b):
            model.runner.close()
        self.advance(0)
        try:
            traces = self._first_traces(batch)
            sized = at_other_sizes(pair, self.inputs, other_sizes, traces[0], self.coverage.observe)
        except RunError as error:
            self.trouble = str(error)
            return []
        in_branches = list[Passed]()
        trials = sorted(batch, key=lambda trial: trial.extreme) if self.feeding != "nothing" else []
        fault = self._check_branches(pair, trials, in_branches)
        self._check([*traces, *sized], self.feeding, in_branches)
        self.fault = fault or self.fault  # it names the operator, where the fault of a whole If would not
        return [each.trial for each in sized]

    def _check_branches(self, pair: Pair, trials: Sequence[Trial], passed: list[Passed]) -> Failed | None:
        """Cut the models inside the branches that the trials take, and add those segments to `passed`.

        A branch that does not run by itself is still sampled as a part of its If.
        """
        with contextlib.suppress(RunError):
            for path, alike, nodes in paths(pair, self.inputs, trials):
                coverage = Coverage(path)
                traces = Traces.of(path, self.inputs, alike[:1], coverage.observe)
                inner = SegmentChecks(path, self.inputs, self.outputs.links, [traces], coverage, self.feeding)
                fault = inner.run(only=nodes)
                passed += inner.passed
                if (fault := self._check_branches(path, alike, passed) or fault) and fault.run:
                    return fault
        return None

    def _first_traces(self, batch: Sequence[Trial]) -> list[Traces]:
        """Trace a few samples. Those with finite outputs of the same sizes in both models come first."""
        trials = sorted(self.ordinary, key=_says_little)
        if self.pair.stateful:
            trials = [self.ordinary[:_CALLS_BEFORE_TRACING][-1]]
        wanted = 1 if self.feeding == "samples" else _GIVEN_SAMPLES_TRACED
        found, unlike = list[Traces](), list[Traces]()
        for trial in trials[:_MOST_TRACED]:
            traces = self._trace(batch, trial)
            sized = [link for link in self.outputs.links if link.a in self.pair.a.flow.sized_by_values]
            ends = [(traces.a.prints.get(link.a), traces.b.prints.get(link.b)) for link in sized]
            if all(a.size == b.size for a, b in ends if a and b):
                found.append(traces)
            unlike = unlike or [traces]
            if len(found) == wanted:
                break
        return found or unlike

    def _trace(self, batch: Sequence[Trial], trial: Trial) -> Traces:
        return Traces.of(self.pair, self.inputs, self._calls(batch, trial), self.coverage.observe)

    def _calls(self, batch: Sequence[Trial], trial: Trial) -> list[Trial]:
        return list(batch[: batch.index(trial) + 1]) if self.pair.stateful else [trial]

    def _check(self, traces: Sequence[Traces], feeding: Feeding, in_branches: Sequence[Passed] = ()) -> None:
        self.segments = SegmentChecks(self.pair, self.inputs, self.outputs.links, traces, self.coverage, feeding)
        self.fault = self.segments.run(self.advance, in_branches=in_branches)
        self.segments.passed += in_branches
        if self.fault and not self.fault.run:
            self.trouble = self.fault.description

    def check_outputs(self, batch: Sequence[Trial]) -> None:
        pair, compared = self.pair, self.outputs.compare(batch)
        if self.differs:  # noise is then not worth measuring
            self.outputs.record(compared)
            return
        failed = self.outputs.explain(compared, self.segments.half if self.segments else ())
        self.outputs.record(compared, failed)
        if failed is not None:
            self.failing_calls = self._calls(batch, failed)
            self.failing_output = max(compared[failed], key=lambda each: each.distance.excess)
            if self.segments and not self.fault:
                self._locate(self.segments.traces[0], batch, failed)
        elif pair.options.inputs and not pair.b.runner.needs_fixed_sizes:
            self.coverage.follow(pair.a, [trial.sample for trial in batch])
            if pair.origin is None:
                self.coverage.follow(pair.b, [pair.feeds(self.inputs, trial.sample) for trial in batch])

    def _locate(self, first: Traces, batch: Sequence[Trial], failed: Trial) -> None:
        """Feed the segments the sample on which an output differs."""
        try:
            self._check([first, self._trace(batch, failed)], "nothing")
        except RunError:
            return

    def describe_output(self) -> str:
        """Describe the output that differs, where no segment does."""
        worst, trial = self.failing_output, self.failing_calls[-1]
        summary = f"output '{worst.link.a.name}' differs on {trial.description}: {worst.describe()}"
        if self.pair.explicit or self.trouble:
            return summary
        return f"{summary}; no one segment is past its limit, but rounding noise does not explain so much"

    def findings(self) -> list[Finding]:
        found = self.outputs.findings()
        if self.trouble and not self.pair.explicit:
            advice = "to judge by the outputs alone, pass --rtol"
            found.append(
                doubt(f"the outputs agree, but the inner tensors cannot be compared: {self.trouble}; {advice}")
            )
        if self.segments and self.pair.origin is None and not self.pair.explicit:
            found += coarse_scales(self.pair, self.segments.traces[0], self.outputs)
        return found

    def counts(self, shapes: Sequence[dict[str, list[int]]]) -> Segments | None:
        """`shapes` are those at which the whole models ran."""
        if self.segments is None or self.fault:
            return None
        found = Counter(each.assurance for each in self.segments.passed)
        counts = Segments(found["proved"], found["checked"], found["sampled"])
        counts.pads, counts.proved_pads = count_pads(self.segments.passed)
        traced = [each.trial.shapes for each in self.segments.traces]
        counts.sizes, counts.whole_sizes = _dynamic_sizes(traced, shapes), _dynamic_sizes(shapes, shapes)
        return counts


def _says_little(trial: Trial) -> bool:
    numbers = all(np.isfinite(value).all() for value in trial.a.values() if value.dtype.kind == "f")
    same_sizes = sorted(x.size for x in trial.a.values()) == sorted(x.size for x in trial.b.values())
    return not numbers or not same_sizes or not all(value.size for value in trial.sample.values())


def _dynamic_sizes(some: Sequence[dict[str, list[int]]], every: Sequence[dict[str, list[int]]]) -> list[int]:
    """Return the sizes that the dynamic axes have in `some` of the shapes. An axis is dynamic if it ever changed."""
    first = every[0]
    axes = [
        (name, axis)
        for name, shape in first.items()
        for axis, size in enumerate(shape)
        if any(other[name][axis : axis + 1] != [size] for other in every)
    ]
    return sorted({size for shapes in some for name, axis in axes for size in shapes[name][axis : axis + 1]})
