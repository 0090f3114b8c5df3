"""Compare two models operator by operator: each operator of B is fed A's tensors, so that no error travels."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from padconv.formats import op_roles
from padconv.runtimes.session import RunError, Values
from padconv.runtimes.tracing import Tracer
from padconv.schemas.graph import Node, Tensor
from padconv.verification.compare.tolerances import operator_tolerance
from padconv.verification.inputs.trials import Trial
from padconv.verification.matching.links import Link, Pair
from padconv.verification.matching.pairing import Pairing
from padconv.verification.metrics import Gap, Tolerance, gap, nudged
from padconv.verification.models import ComparedModel

_ROUNDS = 100  # each refutes some pairs; a normalisation of normalised values has many that look alike


@dataclass
class Check:
    """A pair of tensors, the operators that computed each from the pairs before it, and how far they are apart."""

    link: Link
    a_nodes: list[Node]
    b_nodes: list[Node]
    start: list[Tensor]  # the tensors of B that were given
    tolerance: Tolerance
    gap: Gap
    sample: int  # where in the batch the gap is largest


@dataclass
class Finding:
    """The first check that fails, with both models' tensors on the sample where it does."""

    check: Check
    a: Values
    b: Values
    links: dict[Tensor, Link]
    trial: Trial


class LayerwiseComparison:
    def __init__(self, pair: Pair, inputs: Sequence[Link], outputs: Sequence[Link]) -> None:
        self.pair, self.inputs, self.outputs = pair, inputs, {link.b: link for link in outputs}
        self.a, self.b = Tracer(pair.a.runner), Tracer(pair.b.runner)
        self.links: dict[Tensor, Link] = {}  # inner pairs by B's tensor, kept from one batch to the next
        self.refuted: dict[Tensor, set[Tensor]] = {}
        self.worst: dict[Tensor, Check] = {}  # over all batches
        self.free: Values = {}  # B's tensors with nothing replaced, which tell their shapes
        self.shapes: object = None
        self.kept: set[Tensor] = set()  # B's tensors that are compared, but never replaced
        # Of the latest comparison: each check by B's tensor, A's tensors, and B's when it is given those.
        self.checks: dict[Tensor, Check] = {}
        self.reference: list[Values] = []
        self.candidate: list[Values] = []

    def all_links(self) -> dict[Tensor, Link]:
        """Inputs, inner tensors and outputs, by B's tensor."""
        return {link.b: link for link in self.inputs} | self.links | self.outputs

    def worst_checks(self) -> list[Check]:
        """Each pair on the sample where it is furthest apart, in B's order."""
        return [self.worst[tensor] for tensor in sorted(self.worst, key=self.b.position)]

    def compare(self, trials: Sequence[Trial]) -> Finding | None:
        """One sample, or the consecutive steps of a model with state."""
        self.feeds = [self.pair.feeds(self.inputs, trial.sample) for trial in trials]
        self.reference = self.a.run([trial.sample for trial in trials])
        self._require_same(self.pair.a, self.reference[-1], trials[-1].a)
        self.pairings: dict[int, Pairing] = {}
        if trials[0].shapes != self.shapes:
            self.shapes, self.free = trials[0].shapes, self.b.run(self.feeds)[-1]
            self._require_same(self.pair.b, self.free, trials[-1].b)
            self.links = {u: k for u, k in self.links.items() if self.reference[-1][k.a].size == self.free[u].size}
            self._pair_up(self.b.tensors if not self.links else [], len(trials) - 1, self.free, by_name=False)
        checks, candidate, failed = self._settle()
        self.checks, self.candidate = checks, candidate
        for check in checks.values():
            if check.link.b not in self.worst or check.gap.excess > self.worst[check.link.b].gap.excess:
                self.worst[check.link.b] = check
        for tensor in self.worst.keys() - checks.keys():
            del self.worst[tensor]
        if failed is None:
            return None
        at = failed.sample
        return Finding(failed, self.reference[at], candidate[at], self.all_links(), trials[at])

    def _require_same(self, model: ComparedModel, traced: Values, untouched: Values) -> None:
        """The copy that shows its inner tensors speaks for the file only if it gives the file's results."""
        policy = self.pair.policy
        tolerance = Tolerance(policy.half_tracing_drift if model.computes_in_half else policy.rtol, policy.atol)
        for tensor, value in untouched.items():
            if not gap(value, traced[tensor], tolerance).passed:
                raise RunError(f"{model} gives other results when its inner tensors are read")

    def _pair_up(
        self, tensors: Sequence[Tensor], sample: int, candidate: Values, by_name: bool, avoid: Collection[Tensor] = ()
    ) -> bool:
        """Give each tensor its nearest partner, and say whether any is new."""
        reference, changed = self.reference[sample], False
        if sample not in self.pairings:
            usable = [
                t for t in dict.fromkeys(self.a.tensors + self.a.graph.outputs + self.pair.a.inputs) if t in reference
            ]
            self.pairings[sample] = Pairing(
                self.pair, [t for t in usable if self.a.holds_values(t, reference[t])], reference
            )
        for tensor in tensors:
            if tensor not in self.outputs and self.b.holds_values(tensor, candidate.get(tensor)):
                link = self.pairings[sample].partner(tensor, candidate[tensor], self.refuted.get(tensor, ()), by_name)
                old = self.links.get(tensor)
                if link and link.a not in avoid and (old is None or (old.a, old.perm) != (link.a, link.perm)):
                    self.links[tensor], changed = link, True
        return changed

    def _measure(self) -> tuple[dict[Tensor, Check], list[Values]]:
        try:
            return self._checks()
        except RunError:
            # A wrong partner may have changed a size, such as a predicted duration, that later tensors were given at.
            if self.kept or not (kept := self.b.deciding_sizes()):
                raise
            self.kept = kept
            return self._checks()

    def _checks(self) -> tuple[dict[Tensor, Check], list[Values]]:
        links = self.links | self.outputs
        given = {
            u: link
            for u, link in links.items()
            if u.producer
            and self.b.holds_values(u, self.free[u])
            and self.free[u].size == self.reference[-1][link.a].size
        }
        forced = [
            {
                u: self.pair.for_b(k, reference[k.a], self.free[u].shape, self.free[u].dtype)
                for u, k in given.items()
                if u in self.b.users and u not in self.kept
            }
            for reference in self.reference
        ]
        candidate, shaken = self.b.run(self.feeds, forced), None
        checks, partners = {}, {link.a for link in given.values()}
        for u in sorted(links, key=self.b.position):
            link = links[u]
            b_nodes, start = self.b.segment(u, given)
            # Where B merely moves a tensor that it has computed already, A does nothing.
            same = any(t in given and given[t].a is link.a for t in start)
            a_nodes = [] if same else self.a.segment(link.a, partners)[0]
            tolerance = operator_tolerance(self.pair, link, a_nodes, b_nodes, self.reference[0][link.a].dtype)
            gaps = self._gaps(link, candidate, tolerance)
            normalises = any(node.op in op_roles.NORMALISERS for node in a_nodes)
            if normalises and tolerance.rtol and not all(found.passed for found in gaps):
                policy = self.pair.policy
                shaken = shaken or self.b.run(nudged(self.feeds, policy.nudge_ulps), nudged(forced, policy.nudge_ulps))
                drift = max(gap(x[u], y[u], Tolerance()).error for x, y in zip(candidate, shaken))
                most = policy.most_cancelled * max(found.largest for found in gaps)
                tolerance = replace(tolerance, atol=tolerance.atol + min(policy.cancellation_factor * drift, most))
                gaps = self._gaps(link, candidate, tolerance)
            at = max(range(len(gaps)), key=lambda n: gaps[n].excess)
            checks[u] = Check(link, a_nodes, b_nodes, start, tolerance, gaps[at], at)
        return checks, candidate

    def _gaps(self, link: Link, candidate: Sequence[Values], tolerance: Tolerance) -> list[Gap]:
        return [
            gap(*self.pair.comparable(link, x[link.a], y[link.b]), tolerance) for x, y in zip(self.reference, candidate)
        ]

    def _settle(self) -> tuple[dict[Tensor, Check], list[Values], Check | None]:
        """Tell pairs that fail because B is wrong from pairs that fail because they were no pair.

        A failing pair is dropped. If the checks after it then fail, though they passed while it was given A's
        value, B's tensor is wrong. If they pass, the two tensors merely looked alike.
        """
        suspects: dict[Tensor, Link] = {}
        guilty: set[Tensor] = set()
        examined: set[object] = set()
        for _ in range(_ROUNDS):
            checks, candidate = self._measure()
            failing = [check for check in checks.values() if not check.gap.passed]
            reached = {t: check.link.a for check in failing for node in check.b_nodes for t in node.outputs}
            if proven := {u: link for u, link in suspects.items() if reached.get(u, link.a) is not link.a}:
                self.links |= proven
                guilty |= proven.keys()
                suspects = {}
                continue
            suspects = {}
            if not failing:
                return checks, candidate, None
            failed = {check.link.b for check in failing}
            first = [check for check in failing if failed.isdisjoint(check.start)]
            if self._improve([check for check in failing if check.link.b not in guilty], candidate, examined):
                continue
            agreed = {check.link.a for check in checks.values() if check.gap.passed and check.a_nodes}
            for index, check in enumerate(first):
                u = check.link.b
                if u in guilty or u in self.outputs or (check.link.a not in agreed and self._surely_a_pair(check)):
                    if index == 0:
                        return checks, candidate, check
                    continue
                self.refuted.setdefault(u, set()).add(self.links.pop(u).a)
                if not any(u in other.start for other in failing):
                    suspects[u] = check.link
        checks, candidate = self._measure()
        return checks, candidate, next((check for check in checks.values() if not check.gap.passed), None)

    def _improve(self, failing: Sequence[Check], candidate: Sequence[Values], examined: set[object]) -> bool:
        """With its inputs given, B's tensors are near enough to A's for partners that drift had hidden."""
        changed, doubted = False, {check.link.b: check.link.a for check in failing}
        for check in failing:
            key = check.link, tuple(check.start)
            if key in examined:
                continue
            examined.add(key)
            tensors = [t for node in check.b_nodes for t in node.outputs if t is check.link.b or t not in self.refuted]
            # After a doubtful pair, a tensor may equal A's only because it was given that very value.
            avoid = {doubted[t] for t in check.start if t in doubted}
            changed |= self._pair_up(tensors, check.sample, candidate[check.sample], not avoid, avoid)
            # An input may have passed with a near twin: another scale, or a variance without its epsilon.
            passed = [t for t in check.start if t in self.links and t not in doubted]
            changed |= self._pair_up(passed, check.sample, candidate[check.sample], by_name=False)
        return changed

    def _surely_a_pair(self, check: Check) -> bool:
        """Tensors with one scale, or that two pads make, are the same tensor even if nothing later shows the error."""
        a_quant, b_quant = self.pair.a.quants.get(check.link.a), self.pair.b.quants.get(check.link.b)
        if a_quant is not None and b_quant is not None and a_quant.step == b_quant.step != 1:
            return True
        return all(any(node.op in op_roles.PADS for node in nodes) for nodes in (check.a_nodes, check.b_nodes)) and all(
            node.op in op_roles.COPIES for node in check.a_nodes + check.b_nodes
        )
