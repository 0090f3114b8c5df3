"""Feed inner operators the values that no sample gave them: past their bounds, into both branches, and overlapping."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from padconv.runtimes.arithmetic import dequantize, quantize
from padconv.runtimes.session import RunError, Values
from padconv.schemas.graph import Array, Node, Tensor
from padconv.verification.compare import stress_values
from padconv.verification.compare.layerwise import Finding, LayerwiseComparison
from padconv.verification.compare.operators import Check, Shaken, measure
from padconv.verification.compare.stress_segments import Cutter, Excerpt, Segment
from padconv.verification.coverage.sites import SUPPRESSIONS, Site
from padconv.verification.coverage.tracker import Coverage, watched_by
from padconv.verification.inputs import ranges
from padconv.verification.inputs.operands import origin
from padconv.verification.inputs.trials import Trial
from padconv.verification.matching.links import Link
from padconv.verification.metrics import nudged

_LONGEST_SEGMENT = 64  # operators; more are much of a model, which is slow to run and may amplify rounding
_ROUNDS = 32  # of random values for a suppression, or for a threshold on one number


def exercise(coverage: Coverage, layerwise: LayerwiseComparison, trials: Sequence[Trial]) -> Finding | None:
    """Records what the trials reached, after `layerwise` has passed on some of them, and tries to reach the rest.

    The user's own samples and tolerances stand by themselves, so with those nothing more is fed.
    """
    pair = layerwise.pair
    for model, traced in ((coverage.a, layerwise.reference), (coverage.b, layerwise.candidate)):
        for values in traced:
            model.observe(values)
    if layerwise.checks and not pair.options.inputs and not pair.explicit:
        with contextlib.suppress(RunError):  # what cannot be fed stays a gap
            if finding := _Stress(coverage, layerwise, trials[0]).run():
                return finding
    coverage.a.probe([trial.sample for trial in trials])
    if pair.origin is None and coverage.b.open_sites():
        coverage.b.probe([pair.feeds(layerwise.inputs, trial.sample) for trial in trials])
    return None


class _Stress:
    def __init__(self, coverage: Coverage, layerwise: LayerwiseComparison, trial: Trial) -> None:
        self.pair, self.layerwise, self.trial = layerwise.pair, layerwise, trial
        self.coverages = coverage.a, coverage.b
        self.natural = layerwise.reference[-1]
        self.thresholds: list[float] = []
        self.rng = np.random.default_rng(self.pair.options.seed)

    def run(self) -> Finding | None:
        """That a threshold or a suppression has acted says little of where it lies, so those are always fed."""
        return self._straddle_thresholds() or self._pass_bounds() or self._overlap()

    def _cut_out(self, nodes: Sequence[Node], operands: Sequence[Tensor] = ()) -> list[Segment]:
        """Loads the segments around these nodes, which start at `operands` if they can, and runs them as they were.

        Only a suppression's own segments hold one: other values would tie in it.
        """
        if not nodes:
            return []
        cutter = Cutter(self.layerwise)
        cutter.trust(operands)
        suppressing = nodes[0].op in SUPPRESSIONS
        segments = cutter.segments(nodes)
        segments = [each for each in segments if self._is_comparable(each) and bool(_suppressions(each)) == suppressing]
        if segments:
            self._prepare(cutter, segments)
            self._feed({}, fed_directly=False)
        return segments

    def _is_comparable(self, segment: Segment) -> bool:
        """Rounding to few bits adds up over operators, so there only what was compared as one operator is fed."""
        if len(segment.a_nodes) > _LONGEST_SEGMENT:
            return False
        check = self.layerwise.checks.get(segment.end.b)
        return not self.pair.low_precision or (check is not None and check.b_nodes == segment.b_nodes)

    def _prepare(self, cutter: Cutter, segments: Sequence[Segment]) -> None:
        layerwise, self.cuts = self.layerwise, list(cutter.cuts.values())
        self.sites = {site.node: site for coverage in self.coverages for site in coverage.open_sites()}
        a_sites = [site for each in segments for site in self._sites_in(each.a_nodes)]
        b_sites = [site for each in segments for site in self._sites_in(each.b_nodes)]
        self.held = a_sites, b_sites
        a_cuts = {link.a: self.natural[link.a] for link in self.cuts if link.a.producer}
        b_cuts = {link.b: layerwise.candidate[-1][link.b] for link in self.cuts}
        self.a = Excerpt(layerwise.a, a_cuts, [*(each.end.a for each in segments), *watched_by(a_sites, a_cuts)])
        self.b = Excerpt(layerwise.b, b_cuts, [*(each.end.b for each in segments), *watched_by(b_sites, b_cuts)])
        read = [link for link in self.cuts if link.b in self.b.takes]
        self.b_natural = layerwise.candidate[-1] | self._for_b({link.a: self.natural[link.a] for link in read})
        self.fixed: set[Tensor] = set()  # other values here would change a size, or mean nothing
        for reach in map(ranges.Reach, (self.a.graph, self.b.graph)):
            self.fixed |= reach.sizes | reach.indices | reach.narrow_casts | reach.periodic
        self.fixed |= {x for each in (self.a, self.b) for x, port in each.ports.items() if port in self.fixed}

    def _sites_in(self, nodes: Sequence[Node]) -> list[Site]:
        return [self.sites[node] for node in nodes if node in self.sites]

    def _may_vary(self, link: Link) -> bool:
        return self.layerwise.a.holds_values(link.a, self.natural[link.a]) and self.fixed.isdisjoint([link.a, link.b])

    def _starts(self, segments: Sequence[Segment]) -> dict[Tensor, Link]:
        return {link.a: link for each in segments for link in each.starts if self._may_vary(link)}

    def _straddle_thresholds(self) -> Finding | None:
        """Few bits cannot tell a threshold from its neighbours."""
        nodes = [] if self.pair.low_precision else [*self.pair.a.graph.nodes, *self.pair.b.graph.nodes]
        tests = {node: test for node in nodes if (test := stress_values.threshold_of(node))}
        self.thresholds = [value for _, value in tests.values()]
        segments = self._cut_out(list(tests), [operand for operand, _ in tests.values()])
        thresholds = {
            link: [value for operand, value in tests.values() if origin(operand) in map(origin, (link.a, link.b))]
            for link in self._starts(segments).values()
        }
        thresholds = {link: values for link, values in thresholds.items() if values}
        segments = [each for each in segments if not thresholds.keys().isdisjoint(each.starts)]
        smallest = min((self.natural[link.a].size for link in thresholds), default=_ROUNDS)
        for _ in range(math.ceil(_ROUNDS / smallest) if segments else 0):
            fed = {
                link.a: self._stored(link, stress_values.around(values, self.natural[link.a].shape, self.rng))
                for link, values in thresholds.items()
            }
            if finding := self._compare_all(segments, fed, "values at its threshold"):
                return finding
        return None

    def _pass_bounds(self) -> Finding | None:
        sites = [site for coverage in self.coverages for site in coverage.open_sites()]
        segments = self._cut_out([site.node for site in sites if site.node.op not in SUPPRESSIONS])
        for how, variant in stress_values.VARIANTS.items():
            segments = [each for each in segments if any(s.open for s in self._sites_in(each.a_nodes + each.b_nodes))]
            starts = self._starts(segments)
            if not starts:
                break
            with np.errstate(all="ignore"):
                fed = {x: self._stored(k, variant(self.pair.a.real(x, self.natural[x]))) for x, k in starts.items()}
            a, b, advanced = self._feed(fed)
            for segment in segments:
                sites = [site for site in self._sites_in(segment.a_nodes + segment.b_nodes) if site in advanced]
                if sites:
                    label = f"values made {how} to exercise {sites[0].node.op} '{sites[0].node.label}'"
                    if finding := self._compare(segment, fed, a, b, label):
                        return finding
        return None

    def _overlap(self) -> Finding | None:
        """Quantised scores would tie, and runtimes break ties differently."""
        nodes = [site.node for coverage in self.coverages for site in coverage.sites if site.node.op in SUPPRESSIONS]
        segments = self._cut_out(nodes, [tensor for node in nodes for tensor in node.inputs[:2]])
        starts = self._starts(segments)
        if not starts or any(link.a in self.pair.a.quants or link.b in self.pair.b.quants for link in starts.values()):
            return None
        scored = set()
        for node in (node for each in segments for node in _suppressions(each)):
            tracer = self.layerwise.a if node in self.layerwise.a.order else self.layerwise.b
            known = {tensor for link in starts.values() for tensor in (link.a, link.b)}
            scored.update([node.input(1)] if node.input(1) in known else tracer.segment(node.input(1), known)[1])
        for _ in range(_ROUNDS):
            fed = {}
            for tensor, link in starts.items():
                is_score = not scored.isdisjoint([link.a, link.b])
                make = stress_values.contending_scores if is_score else stress_values.overlapping_boxes
                fed[tensor] = make(self.natural[tensor].shape, self.rng).astype(self.natural[tensor].dtype)
            if finding := self._compare_all(segments, fed, "overlapping boxes"):
                return finding
        return None

    def _stored(self, link: Link, real: Array) -> Array:
        """As A's tensor holds these values, kept to what either model lets it be."""
        natural = self.natural[link.a]
        limits = [stress_values.possible_values(link.a), stress_values.possible_values(link.b)]
        if link.a.producer is not None:
            limits.append(stress_values.observed_sign(self.pair.a.real(link.a, natural)))
        limits += [quant.range for quant in (self.pair.a.quants.get(link.a), self.pair.b.quants.get(link.b)) if quant]
        real = np.asarray(np.clip(real, max(low for low, _ in limits), min(high for _, high in limits)))
        if quant := self.pair.a.quants.get(link.a):
            return np.asarray(quantize(real, quant), natural.dtype)
        if quant := self.pair.b.quants.get(link.b):
            real = dequantize(quantize(real, quant), quant)
        return np.asarray(real, natural.dtype)

    def _for_b(self, fed: Values) -> Values:
        known = self.layerwise.candidate[-1]
        links = [link for link in (*self.cuts, *self.layerwise.inputs) if link.a in fed]
        return {k.b: self.pair.for_b(k, fed[k.a], known[k.b].shape, known[k.b].dtype) for k in links}

    def _feed(self, fed: Values, fed_directly: bool = True) -> tuple[Values, Values, set[Site]]:
        """Each model's tensors, and the sites at which they reached something new."""
        a = self.a.run(self.natural | fed)
        b = self.b.run(self.b_natural | self._for_b(fed))
        models = zip(self.coverages, (a, b), self.held)
        return a, b, {site for each, values, held in models for site in each.observe(values, held, fed_directly)}

    def _shaken(self, fed: Values, end: Link) -> Shaken:
        """Values that lie on a threshold stay there: what a step across it does is no rounding."""
        values = self.b_natural | self._for_b(fed)

        def run(seed: int) -> list[Array]:
            moved = nudged([{x: values[x] for x in self.b.takes}], self.pair.nudge, seed)[0]
            kept = {x: np.where(np.isin(values[x], self.thresholds), values[x], moved[x]) for x in moved}
            return [self.b.run(values | kept)[end.b]]

        return run

    def _compare_all(self, segments: Sequence[Segment], fed: Values, label: str) -> Finding | None:
        a, b, _ = self._feed(fed)
        return next(filter(None, (self._compare(segment, fed, a, b, label) for segment in segments)), None)

    def _compare(self, segment: Segment, fed: Values, a: Values, b: Values, label: str) -> Finding | None:
        pair, end = self.pair, segment.end
        shaken = self._shaken(fed, end)
        nodes = segment.a_nodes, segment.b_nodes
        tolerance, (found,) = measure(pair, end, *nodes, [a[end.a]], [b[end.b]], shaken, extreme=True)
        overflowed = pair.half and not np.isfinite(b[end.b]).all()
        if found.passed or overflowed:
            return None
        starts = [link.b for link in segment.starts]
        check = Check(end, segment.a_nodes, segment.b_nodes, starts, tolerance, found, 0)
        a, b = (_with_starts(*each) for each in ((a, fed, end.a), (b, self._for_b(fed), end.b)))
        return Finding(check, a, b, self.layerwise.all_links(), replace(self.trial, label=label, extreme=True))


def _suppressions(segment: Segment) -> list[Node]:
    return [node for node in segment.a_nodes + segment.b_nodes if node.op in SUPPRESSIONS]


def _with_starts(values: Values, fed: Mapping[Tensor, Array], end: Tensor) -> Values:
    """A tensor that was fed to one segment may also have been computed by another."""
    return values | dict(fed) | {end: values[end]}
