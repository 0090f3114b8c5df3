"""Compare two models operator by operator: each operator of B is fed A's tensors, so that no error travels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from padconv.runtimes.session import RunError, Values
from padconv.runtimes.tracing import Tracer
from padconv.schemas.graph import Array, Tensor
from padconv.verification.compare.operators import Check, measure
from padconv.verification.inputs.trials import Trial
from padconv.verification.matching.links import Link, Pair
from padconv.verification.matching.partners import Partners
from padconv.verification.metrics import Tolerance, gap, nudged
from padconv.verification.models import ComparedModel

__all__ = ["Check", "Finding", "LayerwiseComparison"]

_ROUNDS = 100  # each refutes some pairs; a normalisation of normalised values has many that look alike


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
        self.partners = Partners(pair, self.a, self.b, self.outputs)
        self.worst: dict[Tensor, Check] = {}  # over all ordinary samples
        self.isolated = False  # whether B's operators are fed A's tensors
        # Of the latest comparison: each check by B's tensor, and the tensors of A and of B on each sample.
        self.checks: dict[Tensor, Check] = {}
        self.reference: list[Values] = []
        self.candidate: list[Values] = []
        self._kept: set[Tensor] = set()  # B's tensors that are compared, but never replaced
        self._forms: Values = {}  # B's tensors with nothing replaced, for their shapes and types
        self._shapes: object = None
        self._worst_is_isolated = False

    @property
    def links(self) -> dict[Tensor, Link]:
        """The inner pairs, by B's tensor."""
        return self.partners.links

    def all_links(self) -> dict[Tensor, Link]:
        """Inputs, inner tensors and outputs, by B's tensor."""
        return {link.b: link for link in self.inputs} | self.links | self.outputs

    def worst_checks(self) -> list[Check]:
        """Each pair on the sample where it is furthest apart, in B's order."""
        return [self.worst[tensor] for tensor in sorted(self.worst, key=self.b.position)]

    def compare(self, trials: Sequence[Trial], isolate: bool = True, extreme: bool = False) -> Finding | None:
        """One sample, or the consecutive steps of a model with state.

        Without `isolate`, B first runs by itself, which spares a copy of it. Where all tensors agree even so, no
        operator can be past its limit.
        """
        self._extreme = extreme
        self._feeds = [self.pair.feeds(self.inputs, trial.sample) for trial in trials]
        self.reference = self.a.run([trial.sample for trial in trials])
        self.partners.start(self.reference)
        self._require_same(self.pair.a, self.reference[-1], trials[-1].a)
        self.isolated |= isolate
        if trials[0].shapes != self._shapes or not self.isolated:
            self._run_unaided(trials)
        if not self.isolated:
            self.isolated = not self._agree_unaided() or self.partners.add_by_position(self.checks)
        failed = self._settle() if self.isolated else None
        if failed or not extreme or not self.worst:
            self._keep_worst()
        return self.finding(failed, trials) if failed else None

    def _keep_worst(self) -> None:
        earlier = self.worst if self._worst_is_isolated == self.isolated else {}
        self._worst_is_isolated = self.isolated
        self.worst = {
            tensor: max(earlier.get(tensor, check), check, key=lambda check: check.gap.excess)
            for tensor, check in self.checks.items()
        }

    def finding(self, check: Check, trials: Sequence[Trial]) -> Finding:
        at = check.sample
        return Finding(check, self.reference[at], self.candidate[at], self.all_links(), trials[at])

    def _run_unaided(self, trials: Sequence[Trial]) -> None:
        self.candidate = self.partners.candidate = self.b.run(self._feeds)
        self._shapes, self._forms = trials[0].shapes, self.candidate[-1]
        self._require_same(self.pair.b, self._forms, trials[-1].b)
        self.partners.links = {tensor: link for tensor, link in self.partners.links.items() if self._fits(link)}
        if not self.partners.links:
            self.partners.guess()

    def _agree_unaided(self) -> bool:
        """A lone pair that fails between pairs that agree merely looked alike, since no error travelled on from it."""
        self._check([])
        failing = self._failing()
        failed = {check.link.b for check in failing}
        if any(not failed.isdisjoint(check.start) or self.partners.is_sure(check, self.checks) for check in failing):
            return False
        for check in failing:
            self.partners.refute(check.link)
        if failing:
            self._check([], {t: check for t, check in self.checks.items() if failed.isdisjoint([t, *check.start])})
        return not self._failing()

    def _fits(self, link: Link) -> bool:
        return bool(self.reference[-1][link.a].size == self._forms[link.b].size)

    def _require_same(self, model: ComparedModel, traced: Values, untouched: Values) -> None:
        """The copy that shows its inner tensors speaks for the file only if it gives the file's results."""
        policy = self.pair.policy
        tolerance = Tolerance(policy.half_tracing_drift if model.computes_in_half else policy.rtol, policy.atol)
        if not self._extreme and not all(gap(x, traced[t], tolerance).passed for t, x in untouched.items()):
            raise RunError(f"{model} gives other results when its inner tensors are read")

    def _given(self) -> dict[Tensor, Link]:
        """The pairs where B's tensor can take A's value."""
        return {
            tensor: link
            for tensor, link in (self.links | self.outputs).items()
            if tensor.producer and self.b.holds_values(tensor, self._forms[tensor]) and self._fits(link)
        }

    def _run_isolated(self) -> None:
        replaced = [k for k in self._given().values() if k.b in self.b.users and k.b not in self._kept]
        forced = [{link.b: self._for_b(link, values[link.a]) for link in replaced} for values in self.reference]
        try:
            self.candidate = self.partners.candidate = self.b.run(self._feeds, forced)
        except RunError:
            # A wrong partner may have changed a size, such as a predicted duration, that later tensors were given at.
            if self._kept or not (kept := self.b.deciding_sizes()):
                raise
            self._kept = kept
            self._run_isolated()
            return
        self._check(forced)

    def _for_b(self, link: Link, value: Array) -> Array:
        form = self._forms[link.b]
        return self.pair.for_b(link, value, form.shape, form.dtype)

    def _check(self, forced: Sequence[Values], known: Mapping[Tensor, Check] | None = None) -> None:
        """Measure every pair that is not `known`, as B computed it with these tensors replaced."""

        @cache
        def shaken(seed: int) -> list[Values]:
            moved = [new | self._counts(old) for new, old in zip(nudged(forced, self.pair.nudge, seed), forced)]
            return self.b.run(nudged(self._feeds, self.pair.nudge, seed), moved)

        links, given = self.links | self.outputs, self._given()
        partners = {link.a for link in given.values()}
        self.checks = {}
        for tensor in sorted(links, key=self.b.position):
            if known and tensor in known:
                self.checks[tensor] = known[tensor]
                continue
            link = links[tensor]
            b_nodes, start = self.b.segment(tensor, given)
            # Where B merely moves a tensor that it has computed already, A does nothing.
            same = any(t in given and given[t].a is link.a for t in start)
            a_nodes = [] if same else self.a.segment(link.a, partners)[0]
            wants = [values[link.a] for values in self.reference]
            gots = [values[tensor] for values in self.candidate]

            def own(seed: int, tensor: Tensor = tensor) -> list[Array]:
                return [values[tensor] for values in shaken(seed)]

            tolerance, gaps = measure(self.pair, link, a_nodes, b_nodes, wants, gots, own, self._extreme)
            at = max(range(len(gaps)), key=lambda n: gaps[n].excess)
            check = Check(link, a_nodes, b_nodes, start, tolerance, gaps[at], at)
            if not check.gap.passed and self._extreme and self._starts_from_overflow(check):
                check.gap = gap(wants[at], wants[at], tolerance)
            self.checks[tensor] = check

    def _counts(self, values: Values) -> Values:
        """Whole numbers that decide a size. A nudge down would take one off each, where they are cast to integers."""
        deciding = self.b.deciding_sizes()
        return {t: x for t, x in values.items() if t in deciding and np.array_equal(x, np.rint(x))}

    def _starts_from_overflow(self, check: Check) -> bool:
        links, values = self.all_links(), self.reference[check.sample]
        inputs = (values[links[tensor].a] for tensor in check.start if tensor in links)
        return any(x.dtype.kind == "f" and not np.isfinite(x).all() for x in inputs)

    def _failing(self) -> list[Check]:
        return [check for check in self.checks.values() if not check.gap.passed]

    def _settle(self) -> Check | None:
        """Tell pairs that fail because B is wrong from pairs that fail because they were no pair.

        A failing pair is dropped. If the checks after it then fail, though they passed while it was given A's
        value, B's tensor is wrong. If they pass, the two tensors merely looked alike.
        """
        suspects: dict[Tensor, Link] = {}
        guilty: set[Tensor] = set()
        examined: set[object] = set()
        for _ in range(_ROUNDS):
            self._run_isolated()
            failing = self._failing()
            reached = {t: check.link.a for check in failing for node in check.b_nodes for t in node.outputs}
            proven = {t: link for t, link in suspects.items() if reached.get(t, link.a) is not link.a}
            suspects = {}
            if proven:
                self.partners.links |= proven
                guilty |= proven.keys()
            elif not failing:
                if not self.partners.add_by_position(self.checks):
                    return None
            elif not self.partners.improve([check for check in failing if check.link.b not in guilty], examined):
                failed = {check.link.b for check in failing}
                first = [check for check in failing if failed.isdisjoint(check.start)]
                doubtful = [c for c in first if c.link.b not in guilty and not self.partners.is_sure(c, self.checks)]
                if not doubtful or doubtful[0] is not first[0]:
                    return first[0]
                for check in doubtful:
                    self.partners.refute(check.link)
                    if not any(check.link.b in other.start for other in failing):
                        suspects[check.link.b] = check.link
        self._run_isolated()
        return next(iter(self._failing()), None)
