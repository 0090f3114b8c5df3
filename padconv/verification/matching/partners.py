"""The pairs of inner tensors, as they are guessed, improved and refuted while two models are compared."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from padconv.formats import op_roles
from padconv.runtimes.session import Values
from padconv.runtimes.tracing import Tracer
from padconv.schemas.graph import Tensor
from padconv.verification.compare.operators import Check
from padconv.verification.matching.hidden import BY_POSITION, Traced, links_by_position
from padconv.verification.matching.links import Link, Pair
from padconv.verification.matching.pairing import Pairing
from padconv.verification.metrics import gap

_NEAR_SCALES = 0.3  # a namesake with a scale further off may have been requantised for a concatenation


class Partners:
    """`reference` and `candidate` are the tensors of A and of B on each sample of the comparison at hand."""

    def __init__(self, pair: Pair, a: Tracer, b: Tracer, outputs: Collection[Tensor]) -> None:
        self.pair, self.a, self.b, self.outputs = pair, a, b, outputs
        self.links: dict[Tensor, Link] = {}  # by B's tensor, kept from one comparison to the next
        self.reference: Sequence[Values] = []
        self.candidate: Sequence[Values] = []
        self._pairings: dict[int, Pairing] = {}
        self._refuted: dict[Tensor, set[Tensor]] = {}
        self._positioned: set[Tensor] = set()  # B's tensors that have been given a partner by position

    def start(self, reference: Sequence[Values]) -> None:
        self.reference, self._pairings = reference, {}

    def _pairing(self, sample: int) -> Pairing:
        if sample not in self._pairings:
            values = self.reference[sample]
            known = dict.fromkeys(self.a.tensors + self.a.graph.outputs + self.pair.a.inputs)
            usable = [tensor for tensor in known if self.a.holds_values(tensor, values.get(tensor))]
            self._pairings[sample] = Pairing(self.pair, usable, values)
        return self._pairings[sample]

    def _inner_values(self, tensors: Sequence[Tensor], sample: int) -> Values:
        values = self.candidate[sample]
        return {t: values[t] for t in tensors if t not in self.outputs and self.b.holds_values(t, values.get(t))}

    def guess(self) -> None:
        """Give each of B's tensors the nearest of A's, on the last sample."""
        sample = len(self.reference) - 1
        pairing = self._pairing(sample)
        for tensor, value in self._inner_values(self.b.tensors, sample).items():
            refuted = self._refuted.get(tensor, ())
            if link := pairing.equal(tensor, value) or pairing.partner(tensor, value, refuted, by_name=False):
                self.links[tensor] = link

    def _search(self, tensors: Sequence[Tensor], sample: int, by_name: bool, avoid: Collection[Tensor] = ()) -> bool:
        """Give each tensor its nearest partner, and say whether any is new."""
        changed = False
        for tensor, value in self._inner_values(tensors, sample).items():
            link = self._pairing(sample).partner(tensor, value, self._refuted.get(tensor, ()), by_name)
            old = self.links.get(tensor)
            if link and link.a not in avoid and (old is None or (old.a, old.perm) != (link.a, link.perm)):
                self.links[tensor], changed = link, True
        return changed

    def improve(self, failing: Sequence[Check], examined: set[object]) -> bool:
        """With its inputs given, B's tensors are near enough to A's for partners that drift had hidden."""
        changed, doubted = False, {check.link.b: check.link.a for check in failing}
        for check in failing:
            key = check.link, tuple(check.start)
            if key in examined or check.link.by == BY_POSITION:
                continue
            examined.add(key)
            results = [t for node in check.b_nodes for t in node.outputs]
            tensors = [t for t in results if t is check.link.b or t not in self._refuted]
            # After a doubtful pair, a tensor may equal A's only because it was given that very value.
            avoid = {doubted[t] for t in check.start if t in doubted}
            if avoid:  # nor is a partner that was found on B's own values given up for one found on those
                tensors = [t for t in tensors if t not in self.links]
            changed |= self._search(tensors, check.sample, by_name=not avoid, avoid=avoid)
            # An input may have passed with a near twin: another scale, or a variance without its epsilon.
            passed = [t for t in check.start if t in self.links and t not in doubted]
            changed |= self._search(passed, check.sample, by_name=False)
        return changed

    def add_by_position(self, checks: Mapping[Tensor, Check]) -> bool:
        """Says whether there was any such pair that had not been tried."""
        found = links_by_position(self.pair, checks, *self._traced(-1))
        new = {link.b: link for link in found if link.b not in self._positioned}
        self._positioned |= new.keys()
        self.links |= new
        return bool(new)

    def _traced(self, sample: int) -> tuple[Traced, Traced]:
        return Traced(self.a, self.reference[sample]), Traced(self.b, self.candidate[sample])

    def refute(self, link: Link) -> None:
        del self.links[link.b]
        self._refuted.setdefault(link.b, set()).add(link.a)

    def is_sure(self, check: Check, checks: Mapping[Tensor, Check]) -> bool:
        """Whether two tensors that differ are meant to be the same, even if nothing later shows the error."""
        link = check.link
        if link.b in self.outputs:
            return True
        for other in checks.values():  # B may reach A's tensor elsewhere, or go on computing until it does
            computes = any(node.op not in op_roles.COPIES for node in other.b_nodes)
            if other is not check and other.link.a is link.a and (computes or (other.gap.passed and other.a_nodes)):
                return False
        if link.by == BY_POSITION:  # unless they hold the same values, in a layout that was not tried
            a, b = self._traced(check.sample)
            return not gap(a.sorted_values(link.a), b.sorted_values(link.b), check.tolerance).passed
        a_quant, b_quant = self.pair.a.quants.get(link.a), self.pair.b.quants.get(link.b)
        if a_quant is not None and b_quant is not None:
            near = math.isclose(a_quant.step, b_quant.step, rel_tol=_NEAR_SCALES)
            if a_quant.step == b_quant.step != 1 or (near and link.by == "name"):
                return True
        both_pad = all(any(node.op in op_roles.PADS for node in nodes) for nodes in (check.a_nodes, check.b_nodes))
        return both_pad and all(node.op in op_roles.COPIES for node in check.a_nodes + check.b_nodes)
