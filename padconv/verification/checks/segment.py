"""Check one segment with the values that its kind calls for."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from padconv.formats import op_roles
from padconv.runtimes.session import RunError
from padconv.schemas.graph import Array, Graph, Tensor
from padconv.schemas.report import Assurance
from padconv.verification.checks.bias import BiasMeter
from padconv.verification.checks.segment_runs import LoadedSegment, Run, SizedSegment
from padconv.verification.coverage.tracker import Coverage
from padconv.verification.inputs import operands
from padconv.verification.matching.traces import Traces
from padconv.verification.metrics import Distance, Tolerance, has_flat_slice
from padconv.verification.pair import Pair
from padconv.verification.segments import proofs
from padconv.verification.segments.cutting import Segment
from padconv.verification.segments.intervals import Interval
from padconv.verification.segments.kinds import Kind, kind_of
from padconv.verification.segments.samples import Sample, Sampler
from padconv.verification.segments.starts import Start, narrow

# What a segment gets besides the values of the traced samples. "samples" includes the proofs.
Feeding = Literal["nothing", "proofs", "samples"]
_ENOUGH_VALUES = 512  # of each kind; a segment with fewer results goes through its samples again
_MOST_ROUNDS, _MOST_ROUNDS_OF_DECISIONS = 4, 24
_CHEAP = 2**21  # elements of the inputs and weights that all of a segment's extra rounds may read
_LEAST_COST = 2**10  # a smaller input takes as long to make as one of this many elements
_MOST_PROOF_RUNS = 2**12
_ROUNDS_FOR_A_TABLE = 8  # times the extra rounds, that a table may take if it is only a part of its segment
_SMALLEST_FLOAT = 1e-37  # some kernels flush what is smaller to zero
_GAINS = (30, 1e3, 1e6)  # with which a segment is fed until all its bounds and branches have been reached


class Failed(Exception):
    """A segment's results differ, or with `run` None, it does not run by itself."""

    def __init__(self, segment: Segment, run: Run | None, description: str) -> None:
        super().__init__(description)
        self.segment, self.run, self.description = segment, run, description


@dataclass(eq=False)
class Passed:
    pair: Pair  # that the segment was cut from
    segment: Segment
    assurance: Assurance
    distance: Distance  # on the traced sample


class SegmentCheck:
    """The check of one segment. The first of `traces` is the sample by which the tensors were matched."""

    def __init__(
        self,
        pair: Pair,
        segment: Segment,
        traces: Sequence[Traces],
        coverage: Coverage,
        possible: Mapping[Tensor, Interval],
        feeding: Feeding,
    ) -> None:
        self.pair, self.segment, self.coverage, self.feeding = pair, segment, coverage, feeding
        self.loaded = LoadedSegment(pair, segment, coverage)
        self.main = SizedSegment(pair, segment, traces[0])
        self.traces, self.possible = traces, possible
        self.kind = kind_of(pair, segment, [start.seen.dtype for start in self.main.starts])
        narrow(pair, self.main.starts, segment, possible)
        is_low = pair.bits(segment.end) == 8 or (self.loaded.half and not pair.step(segment.end))
        self.bias = BiasMeter(pair, segment) if is_low and self.kind is not Kind.MOVES else None

    def run(self, witness: Run | None = None) -> Passed:
        """Feed the segment, and return what that established.

        Raises Failed. `witness` is a run in which a part of this segment failed; its values are fed again.
        """
        natural = self._required(self.main, {}, "")
        tolerance = self.loaded.floored(natural, by_element=self.kind is Kind.ELEMENTWISE)
        if witness and witness.label:
            known = {s: witness.a[s.link.a] for s in self.main.starts if s.link.a in witness.a and not s.is_fixed}
            self._tried(Sample(witness.label, {s: x for s, x in known.items() if x.shape == s.seen.shape}), tolerance)
        is_proved = self._prove(self.main, natural)
        if self.feeding == "samples" and not (is_proved and self.kind is Kind.MOVES):
            self._sample(natural, tolerance, is_proved)
        for sized in self._other_sizes():
            run = self._required(sized, {}, "")
            if self.kind is Kind.MOVES and sized.knows_layouts:
                self._prove(sized, run)
            elif self.feeding == "samples" and sized.knows_layouts:
                self._feed_large_values(sized, tolerance)
        if self.bias and (description := self.bias.describe()) and not self.loaded.differs_only_in_ties(natural):
            raise Failed(self.segment, natural, description)
        assurance: Assurance = "proved" if is_proved else "checked" if self.kind is Kind.LINEAR else "sampled"
        return Passed(self.pair, self.segment, assurance, natural.comparison.distance)

    def _other_sizes(self) -> Iterator[SizedSegment]:
        """Yield the other samples: all that have the first one's sizes, and one for each other set of sizes."""
        seen = []
        for traces in self.traces[1:]:
            sized = SizedSegment(self.pair, self.segment, traces)
            sizes = [traces.a.prints[t].shape for t in (*self.segment.a.starts, sized.end.a) if t in traces.a.prints]
            if sized.is_usable and (not traces.trial.only_for_sizes or sizes not in seen):
                seen.append(sizes)
                yield sized

    def _required(
        self, sized: SizedSegment, fed: Mapping[Start, Array], label: str, tolerance: Tolerance | None = None
    ) -> Run:
        """Run values that both sides have to take."""
        try:
            run = self.loaded.run(sized, fed, label, tolerance)
        except RunError as error:
            raise Failed(self.segment, None, str(error)) from error
        self._judge(run)
        if self.bias and not label and not sized.traces.trial.extreme:
            self.bias.add(run.comparison)
        return run

    def _tried(self, sample: Sample, tolerance: Tolerance, sized: SizedSegment | None = None) -> Run | None:
        """Run generated values. A side may refuse them, since an error is no wrong result."""
        with contextlib.suppress(RunError):
            return self._judge(self.loaded.run(sized or self.main, sample.values, sample.label, tolerance))
        return None

    def _judge(self, run: Run) -> Run:
        if not self.loaded.passes(run):
            raise Failed(self.segment, run, run.comparison.describe())
        return run

    def _prove(self, sized: SizedSegment, natural: Run) -> bool:
        """Feed what settles this kind of segment for every input, and return whether that was possible."""
        tolerance, step = natural.comparison.tolerance, self.pair.step(sized.end)
        if natural.comparison.needed_noise or self.feeding == "nothing":
            return False
        if self.kind is Kind.MOVES:
            exact = tolerance if step else Tolerance(2**-10 if self.loaded.half else 2**-23, scale=0)
            for values in proofs.numberings(sized.starts):
                self._required(sized, values, "a different number in every cell", exact)
            return not step or tolerance.atol < step
        if self.kind in (Kind.LOOKUP, Kind.VALUE_MAP) and sized.starts[0].seen.size:
            return self._feed_all_values(sized.starts[0], natural)
        return False

    def _feed_all_values(self, start: Start, natural: Run) -> bool:
        if start.domain is not None and not start.domain.vocabulary:
            return False
        values, tolerance = proofs.all_values(start), natural.comparison.tolerance
        label = "every index of its table" if start.domain else "every value of its input"
        by_element = self.kind in (Kind.LOOKUP, Kind.VALUE_MAP)  # attention, for one, is too slow on a long axis
        shape = self._widened(start, values, label, natural) if by_element else start.seen.shape
        batches = itertools.islice(proofs.in_batches(values, shape), _MOST_PROOF_RUNS)
        ran = [self._tried(Sample(label, {start: batch}), tolerance) is not None for batch in batches]
        return all(ran) and len(ran) * math.prod(shape) >= values.size

    def _widened(self, start: Start, values: Array, label: str, natural: Run) -> tuple[int, ...]:
        """Return a shape that holds many values at once, if the result grows with it, or else the start's own."""
        link, own, wide = start.link, start.seen.shape, proofs.widened(start.seen.shape, values.size)
        if wide == own or link.perm is not None or natural.a[link.a].shape != natural.b[link.b].shape:
            return own
        try:
            found = self.loaded.run(self.main, {start: np.resize(values, wide)}, label).comparison
        except RunError:
            return own
        has_grown = found.want.size * start.seen.size == natural.comparison.want.size * math.prod(wide)
        return wide if found.passed and has_grown else own

    def _sample(self, natural: Run, tolerance: Tolerance, is_proved: bool) -> None:
        seed = [self.pair.options.seed, natural.comparison.want.size]
        sampler = Sampler(self.main.starts, self.segment, np.random.default_rng(seed))
        if not sampler.starts:
            return
        spare_rounds = _CHEAP // max(self._cost(), 1)
        if suppressions := [node for node in self.segment.nodes if node.op in operands.SUPPRESSIONS]:
            scores = self._starts_of([node.input(1) for node in suppressions])
            for _ in range(2 * _MOST_ROUNDS_OF_DECISIONS):
                self._tried(sampler.overlapping(scores), tolerance)
            return
        if self.pair.is_amplified(self.segment.end):  # on zeros, a tiny constant is not hidden beside other values
            self._tried(sampler.zeros(), Tolerance(self.pair.policy.rtol, _SMALLEST_FLOAT))
        for sample in sampler.at_thresholds():
            self._tried(sample, tolerance)
        for start in sampler.starts if not is_proved else ():
            if start.domain and 0 < start.domain.vocabulary <= _ROUNDS_FOR_A_TABLE * spare_rounds * start.seen.size:
                self._feed_all_values(start, natural)
        if self.kind is Kind.LINEAR or self.bias:
            self._feed_dense(sampler, tolerance, spare_rounds)
        if self.kind is not Kind.LINEAR and not (is_proved and self.kind is Kind.VALUE_MAP):
            self._feed_the_list(sampler, natural, tolerance, spare_rounds)
        for gain in _GAINS:
            for _ in range(2 if spare_rounds > 8 else 1):
                if self.coverage.has_open_sites(self.segment.nodes):
                    self._tried(sampler.dense(gain), tolerance)

    def _feed_the_list(self, sampler: Sampler, natural: Run, tolerance: Tolerance, spare_rounds: int) -> None:
        """Feed each kind of value: side by side if the segment works element by element, and else one at a time."""
        by_element, start = self.kind is Kind.ELEMENTWISE, sampler.starts[0]
        if by_element and len(self.main.starts) == 1 and start.seen.size < _ENOUGH_VALUES / 8:
            start.shape = self._widened(start, np.resize(natural.a[start.link.a], _ENOUGH_VALUES), "", natural)
        for _ in range(min(self._rounds(natural), spare_rounds // (2 if by_element else 12) + 1)):
            for sample in sampler.mixtures() if by_element else sampler.whole_tensors():
                self._tried(sample, tolerance)

    def _feed_large_values(self, sized: SizedSegment, tolerance: Tolerance) -> None:
        """Try to reach the bounds that the first sizes could not, as after a sum along an axis of length 1."""
        if self.coverage.has_open_sites(self.segment.nodes) and self.kind is not Kind.ELEMENTWISE:
            narrow(self.pair, sized.starts, self.segment, self.possible)
            sampler = Sampler(sized.starts, self.segment, np.random.default_rng(self.pair.options.seed))
            self._tried(sampler.dense(_GAINS[0]), tolerance, sized)

    def _feed_dense(self, sampler: Sampler, tolerance: Tolerance, spare_rounds: int) -> None:
        """Feed dense values, since a weight does not show in the traced sample if its input was zero there.

        A scale that is off by 1% shows only in results that are many steps from zero, so those are asked for too.
        """
        run = None
        for number in range(min(spare_rounds, _MOST_ROUNDS_OF_DECISIONS) + 1):
            if number and (self.bias is None or self.bias.has_enough):
                break
            if (run := self._tried(sampler.dense(), tolerance)) and self.bias:
                self.bias.add(run.comparison)
        if self.kind is Kind.LINEAR and self.pair.step(self.segment.end):
            self._tried(sampler.dense(_GAINS[0]), tolerance)
        elif self.kind is Kind.LINEAR and any(map(operands.bounds_of, self.segment.nodes)):
            for gain in _GAINS[:2]:  # a channel that is clipped throughout shows none of its weights
                if run and has_flat_slice(run.comparison.want):
                    run = self._tried(sampler.dense(gain), tolerance)

    def _rounds(self, natural: Run) -> int:
        """Return how often to go through the samples: more often for a small result, most often for decisions."""
        decides = any(node.op in op_roles.DECIDERS for node in Graph(nodes=self.segment.nodes).walk())
        most = _MOST_ROUNDS_OF_DECISIONS if decides or self.kind is Kind.ELEMENTWISE else _MOST_ROUNDS
        smallest = min(math.prod(start.shape) for start in self.main.starts)
        if self.kind is not Kind.ELEMENTWISE:
            smallest = min(smallest, natural.comparison.want.size)
        return min(math.ceil(_ENOUGH_VALUES / (1 if decides else 4) / max(smallest, 1)), most)

    def _cost(self) -> int:
        """Return about how many elements one run reads."""
        constants = (t for node in Graph(nodes=self.segment.a.nodes).walk() for t in node.inputs if t.data is not None)
        inputs = sum(max(start.seen.size, _LEAST_COST) for start in self.main.starts)
        return inputs + sum(t.size or 0 for t in constants) // 16

    def _starts_of(self, tensors: Sequence[Tensor]) -> list[Start]:
        """Return the starts that these tensors of either model are computed from."""
        known = {tensor for start in self.main.starts for tensor in (start.link.a, start.link.b)}
        found = known.intersection(tensors)
        for flow in (self.pair.a.flow, self.pair.b.flow):
            found.update(flow.part([t for t in tensors if t in flow.producer and t not in known], known).starts)
        return [start for start in self.main.starts if not found.isdisjoint([start.link.a, start.link.b])]
