"""Load one segment on both runtimes, feed both sides the same values, and compare the results."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from padconv.formats import op_roles
from padconv.runtimes.dataflow import Part
from padconv.runtimes.session import RunError, Values
from padconv.runtimes.tracing import Excerpt, Visitor
from padconv.schemas.graph import Array, Graph, Tensor
from padconv.verification.checks.comparison import Comparison
from padconv.verification.checks.limits import coarsened, rounds_to_half, segment_tolerance
from padconv.verification.checks.noise import explain
from padconv.verification.checks.rounding import Sources
from padconv.verification.coverage.tracker import Coverage
from padconv.verification.inputs.running import Trial
from padconv.verification.matching.inner import in_layout_of
from padconv.verification.matching.traces import Trace, Traces
from padconv.verification.metrics import Tolerance
from padconv.verification.models import ComparedModel
from padconv.verification.pair import Link, Pair
from padconv.verification.segments.cutting import Segment
from padconv.verification.segments.starts import Start

_TIE = 1e-3  # in steps; float32 leaves a value that is halfway between two steps about this near to it


@dataclass
class Run:
    """One run of a segment: each model's inputs and result, and how the results compare."""

    segment: Segment
    starts: list[Link]
    a: Values
    b: Values
    comparison: Comparison
    label: str  # what it was fed; empty for the values of the traced sample
    trial: Trial  # the traced sample


def _overflowed(x: Array) -> bool:
    """Return whether a result holds a value whose square float32 cannot hold."""
    return bool(np.isinf(x).any() or (np.abs(x) > 1e19).any())


def _break_ties(model: ComparedModel, sign: int, piece: Excerpt, values: Values) -> Values:
    """Run one node. If it quantises, its ties all round towards `sign`."""
    node = piece.graph.nodes[-1]
    if node.op in op_roles.QUANTIZERS and node.output in model.quants and (x := node.input(0)) in values:
        values = values | {x: np.asarray(values[x] + sign * _TIE * model.quants[node.output].step, values[x].dtype)}
    return piece.run(values)


class SizedSegment:
    """A segment's starts and end at the sizes of one traced sample."""

    def __init__(self, pair: Pair, segment: Segment, traces: Traces) -> None:
        self.traces = traces
        found = [in_layout_of(traces, link) if link.inner else (link, True) for link in (*segment.starts, segment.end)]
        self.starts = [Start.of(pair, link, traces) for link, _ in found[:-1]]
        self.end = found[-1][0]
        self.knows_layouts = all(is_sure for _, is_sure in found)
        # The traces may differ in a size that depends on values.
        self.is_usable = all(each.seen.size == traces.b.prints[each.link.b].size for each in self.starts)


class LoadedSegment:
    def __init__(self, pair: Pair, segment: Segment, coverage: Coverage) -> None:
        self.pair, self.segment, self.coverage = pair, segment, coverage
        self.half = rounds_to_half(segment)
        # Matched quantised tensors that a grown segment computes by itself.
        made = {tensor for node in segment.nodes for tensor in node.outputs}
        self.inner = [link for link in segment.skipped if {link.a, link.b} <= made and pair.step(link)]
        self.a = self._excerpt(pair.a, segment.a, [link.a for link in (segment.end, *self.inner)])
        self.b = self._excerpt(pair.b, segment.b, [link.b for link in (segment.end, *self.inner)])

    def _excerpt(self, model: ComparedModel, part: Part, ends: list[Tensor]) -> Excerpt:
        return Excerpt(model.runner, part.nodes, part.starts, [*ends, *self.coverage.watched(model, part)])

    def run(
        self, sized: SizedSegment, fed: Mapping[Start, Array], label: str, tolerance: Tolerance | None = None
    ) -> Run:
        """Starts that are not `fed` get their traced values. Raises RunError if either side refuses the values."""
        pair, traces, segment = self.pair, sized.traces, self.segment
        a = self._unmatched(traces.a, segment.a, pair.b)
        b = self._unmatched(traces.b, segment.b, pair.a)
        for start in sized.starts:
            link, form = start.link, traces.b.prints[start.link.b]
            value = a[link.a] = fed[start] if start in fed else start.natural(traces)
            shape = form.shape if value.shape == start.seen.shape else (*form.shape[:-1], -1)
            b[link.b] = pair.for_b(link, value, shape, form.dtype)
        for model, excerpt, values in ((pair.a, self.a, a), (pair.b, self.b, b)):
            if excerpt.has_variables:
                excerpt.close()
            values |= excerpt.run(values)
            self.coverage.observe(model, values, fed_directly=bool(label))
        want, got = a[sized.end.a], b[sized.end.b]
        tolerance = tolerance or segment_tolerance(pair, segment, want.dtype, self.half)
        comparison = Comparison(pair, sized.end, want, got, tolerance)
        return Run(segment, [start.link for start in sized.starts], a, b, comparison, label, traces.trial)

    def _unmatched(self, trace: Trace, part: Part, other: ComparedModel) -> Values:
        """Return the shapes and states that one side takes. A layer with variable tensors starts from zero."""
        values = {tensor: trace.values[tensor] for tensor in part.starts if tensor in trace.values}
        if any(tensor.variable for node in self.segment.nodes if node in other.flow.order for tensor in node.inputs):
            values |= {tensor: np.array(initial) for tensor, (_, initial) in trace.model.states.items()}
        return values

    def passes(self, run: Run) -> bool:
        """Return whether the results agree, allowing for the segment's rounding noise on these very values."""
        comparison, pair = run.comparison, self.pair
        mixes_elements = run.label and comparison.tolerance.scale is None
        if not comparison.passed and mixes_elements and _overflowed(comparison.want) and _overflowed(comparison.got):
            return True  # these values are beyond both models, and what is left of a sum after an overflow is chance
        if run.label and not comparison.want.size and not comparison.got.size:
            return True  # runtimes disagree on the other sizes of an empty result, as of a loop that never ran
        if not comparison.passed and run.label and (self.half or pair.origin):
            comparison.ignore_overflow(in_both=self.half)
        if not comparison.passed and comparison.tolerance.rtol == 0 and self._saturate(comparison):
            return True
        step = pair.step(comparison.link)
        if not comparison.passed and not (step and comparison.tolerance.atol < step / 2):
            excluded = coarsened(pair, self.segment) | self._rounded_alike(run)
            sources = Sources(set(self.segment.nodes if self.half else ()), False, excluded)
            explain(pair, [comparison], self.segment.nodes, partial(self._rerun, run), sources)
        return comparison.passed

    def _rounded_alike(self, run: Run) -> set[Tensor]:
        """Return the inner tensors that are equal in this run, and all before them. Their rounding explains nothing."""
        pair = self.pair
        equal = [k for k in self.inner if np.array_equal(*pair.comparable(k, run.a[k.a], run.b[k.b]))]
        a = Graph(nodes=self.segment.a.nodes).needed([link.a for link in equal])
        b = Graph(nodes=self.segment.b.nodes).needed([link.b for link in equal])
        return {tensor for node in a + b for tensor in node.outputs}

    def _rerun(self, run: Run, model: ComparedModel, visitors: Sequence[Visitor]) -> list[list[Values]]:
        link = run.comparison.link
        part, values, end = (self.segment.a, run.a, link.a) if model is self.pair.a else (self.segment.b, run.b, link.b)
        given = {tensor: values[tensor] for tensor in part.starts}
        return [[results] for results in model.tracer.run(part.nodes, given, [end], visitors, singly=True)]

    def differs_only_in_ties(self, run: Run) -> bool:
        """Return whether most results that differ lie halfway between two steps, where either is right."""
        comparison = run.comparison
        link, (want, got) = comparison.link, comparison.stored
        differs, ties = comparison.want != comparison.got, np.zeros(comparison.want.shape, bool)
        for model in (model for model in (self.pair.a, self.pair.b) if not model.lite and self.pair.step(link)):
            with contextlib.suppress(RunError):
                for [moved] in self._rerun(run, model, [partial(_break_ties, model, sign) for sign in (-1, 1)]):
                    a, b = self.pair.comparable(link, moved.get(link.a, want), moved.get(link.b, got))
                    ties |= (a != comparison.want) | (b != comparison.got)
        return bool(2 * np.count_nonzero(differs & ties) > np.count_nonzero(differs))

    def _saturate(self, comparison: Comparison) -> bool:
        """Against a float model, a quantised result may stop at the ends of its range."""
        link = comparison.link
        quants = [quant for quant in (self.pair.a.quant_of(link.a), self.pair.b.quant_of(link.b)) if quant]
        if len(quants) == 1:
            comparison.want, comparison.got = (np.clip(x, *quants[0].range) for x in (comparison.want, comparison.got))
            comparison.allow(0)
            comparison.needed_noise = False
        return comparison.passed

    def floored(self, natural: Run, by_element: bool) -> Tolerance:
        """Return the tolerance for values of any size. What is negligible beside the traced result stays so."""
        tolerance, largest = replace(natural.comparison.tolerance, noise=0), natural.comparison.distance.largest
        if by_element:
            return replace(tolerance, scale=min(largest, 1))
        return replace(tolerance, atol=tolerance.atol + tolerance.rtol * tolerance.channel_floor * min(largest, 1))
