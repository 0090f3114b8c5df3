"""Check all segments in running order. One that fails grows, and is a fault if the difference survives that."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from padconv.formats import op_roles
from padconv.schemas.graph import Node, name_set
from padconv.verification.checks.limits import roundings, rounds_to_half
from padconv.verification.checks.segment import Failed, Feeding, Passed, SegmentCheck
from padconv.verification.checks.segment_runs import Run
from padconv.verification.coverage.tracker import Coverage
from padconv.verification.inputs import operands
from padconv.verification.matching.inner import guess_first_match, match_inner, traced_distance
from padconv.verification.matching.traces import Traces
from padconv.verification.metrics import Distance
from padconv.verification.pair import Link, Pair
from padconv.verification.segments.cutting import Cutter, Segment
from padconv.verification.segments.equality import holds_equal_weights, outline
from padconv.verification.segments.intervals import ANY, intervals
from padconv.verification.segments.kinds import Kind, kind_of

_MOST_GROWTH = 4  # segments in a row that may fail because their ends only looked alike
_MOST_BACKWARD_GROWTH = 3
_TINY_FLOOR = 1e-3  # a positive lower bound under this is a guard against zero, such as Max(x, 1e-10)
# These give NaN or infinity at zero.
_SINGULAR = name_set("Div Reciprocal Log DIV RSQRT LOG")
_LARGE_WEIGHTS = 2**24  # bytes
_NEAR = 0.3  # the distance up to which quantised tensors with one scale are surely meant to be equal


@dataclass(eq=False)
class _Suspect:
    """A failure that may yet prove to be a wrong match."""

    first: Failed  # where the difference began
    latest: Failed
    growth: int
    resolved: bool = False


class SegmentChecks:
    """The checks of all segments.

    After `run`, `passed` has the segments that agree, and `half` the nodes of those that round to float16.
    """

    def __init__(
        self,
        pair: Pair,
        inputs: Sequence[Link],
        outputs: Sequence[Link],
        traces: Sequence[Traces],
        coverage: Coverage,
        feeding: Feeding,
    ) -> None:
        self.pair, self.traces, self.coverage, self.feeding = pair, traces, coverage, feeding
        self.outputs = outputs
        self.possible = intervals(pair.a.flow) | intervals(pair.b.flow) if feeding != "nothing" else {}
        matches = match_inner(pair, traces[0], inputs)
        self.matches = {link: likeness for link, likeness in matches.items() if self._may_cut_at(link)}
        self.cutter = Cutter(pair, [*inputs, *self.matches])
        self.passed: list[Passed] = []
        self.half: set[Node] = set()
        self._suspects: dict[Node, list[_Suspect]] = {}  # by the node of A whose result is no longer a cut
        self._checked: dict[Hashable, Passed] = {}  # by their outlines

    def run(
        self,
        advance: Callable[[float], None] = lambda _: None,
        only: set[Node] | None = None,
        in_branches: Sequence[Passed] = (),
    ) -> Failed | None:
        """Return the first fault, or the first segment that does not run however it grows.

        With `only`, segments that hold none of those nodes are left out. `in_branches` have been checked already.
        """
        is_large = self.pair.a.weight_bytes > _LARGE_WEIGHTS
        opened = {node for each in in_branches for node in each.segment.nodes if is_large}
        decided: set[Node] = set()  # the opened If operators whose conditions have been sampled
        for number, end in enumerate(ends := self._ends()):
            advance(number / len(ends))
            segment = self.cutter.segment(end)
            choices = {node for node in (end.a.producer, end.b.producer) if node and _is_opened(node, opened)}
            if (only is not None and only.isdisjoint(segment.nodes)) or not decided.isdisjoint(choices):
                continue
            if fault := self._settle(segment):
                return self._located(fault)
            if self.passed and self.passed[-1].segment.end is end:
                decided |= choices
        unresolved = (each for suspects in self._suspects.values() for each in suspects if not each.resolved)
        return next((suspect.first for suspect in unresolved), None)

    def _ends(self) -> list[Link]:
        """Return the tensors at which segments end, in running order."""
        a, b = self.pair.a.flow, self.pair.b.flow
        at_outputs = {(link.a, link.b) for link in self.outputs}
        inner = [k for k in self.matches if (k.a, k.b) not in at_outputs and (k.a in a.producer or k.b in b.producer)]
        return sorted([*inner, *self.outputs], key=lambda link: a.position(link.a))

    def _may_cut_at(self, link: Link) -> bool:
        """A guard against zero belongs in one segment with the operator that it guards.

        That guard is a tiny floor before the operator, which no limit would show, or a select that discards its NaN.
        """
        if self.pair.is_coarse(link):
            return True
        low, high = sorted(max(self.possible.get(tensor, ANY)[0], 0) for tensor in (link.a, link.b))
        is_selected = any(
            tensor.op in _SINGULAR and any(node.op in operands.SELECTS for node in model.flow.users.get(tensor, ()))
            for model, tensor in ((self.pair.a, link.a), (self.pair.b, link.b))
        )
        return not (2 * low < high < _TINY_FLOOR or is_selected)

    def _settle(self, segment: Segment) -> Failed | None:
        end = segment.end
        suspects = [suspect for node in segment.a.nodes for suspect in self._suspects.get(node, ())]
        try:
            passed = self._check_with_backward_growth(segment, suspects[-1].latest if suspects else None)
        except Failed as failure:
            first = suspects[0].first if suspects else failure
            first = first if first.run else failure
            growth = max((suspect.growth + 1 for suspect in suspects), default=0)
            if not end.inner or (
                failure.run and (growth >= _MOST_GROWTH or self._is_certain_match(segment, failure.run))
            ):
                return first if failure.run else failure
            self.cutter.drop(end)
            if node := self.pair.a.flow.producer.get(end.a):
                self._suspects.setdefault(node, []).append(_Suspect(first, failure, growth))
        else:
            # A label or a saturated result may agree by luck, so it clears no tensor that differed on a sample.
            seen = self.traces[0].a.prints.get(end.a)
            if seen is not None and not seen.is_telling and not self.pair.is_coarse(end):
                differed = {each: run for each in suspects if (run := each.latest.run) and not run.label}
                if certain := [each for each, run in differed.items() if not run.trial.only_for_sizes]:
                    return certain[0].first
                # Tensors may look alike at one size only, so another result may yet clear these.
                suspects = [each for each in suspects if each not in differed]
            self.passed.append(passed)
            self.half.update(passed.segment.nodes if rounds_to_half(passed.segment) else ())
        for suspect in suspects:
            suspect.resolved = True
        return None

    def _check_with_backward_growth(self, segment: Segment, earlier: Failed | None) -> Passed:
        """Check a segment. If it fails on values that may not occur, check it with the operators before it."""
        try:
            return self._check(segment, earlier)
        except Failed as failure:
            grown: Segment | None = segment
            for _ in range(_MOST_BACKWARD_GROWTH):
                may_rely = (
                    grown
                    and self._may_rely_on_starts(grown)
                    and (not failure.run or self._failed_on_generated_values(failure))
                )
                if grown and may_rely and (grown := self.cutter.grown_backwards(grown)):
                    with contextlib.suppress(Failed):
                        return self._check(grown, failure)
            raise

    def _may_rely_on_starts(self, segment: Segment) -> bool:
        """Return whether the segment may be right only for the values that the operators before it give.

        Two starts may depend on each other. One model may skip a mask where the masked cells are always zero, or a
        gather among cells that are always equal.
        """
        is_one_sided = not (segment.a.nodes and segment.b.nodes)
        return len(segment.starts) > 1 or (is_one_sided and self._kind(segment) in (Kind.LINEAR, Kind.MOVES))

    def _kind(self, segment: Segment) -> Kind:
        return kind_of(self.pair, segment, [self.traces[0].a.prints[link.a].dtype for link in segment.starts])

    def _failed_on_generated_values(self, failure: Failed) -> bool:
        """Return whether the segment was fed values that the model itself may never give it."""
        if any(node.op in operands.SUPPRESSIONS for node in failure.segment.nodes):
            return False  # boxes and scores are independent, and only feeding them directly makes boxes overlap
        traced = all(link.a in self.traces[0].a.values for link in failure.segment.starts)
        return failure.run is not None and (bool(failure.run.label) or not traced)

    def _check(self, segment: Segment, earlier: Failed | None) -> Passed:
        # Segments are skipped only on generated samples. The user's own, and one that failed, go through each.
        may_skip = earlier is None and self.feeding == "samples"
        keys = self._outlines(segment) if may_skip else []
        for key, is_exact in zip(keys, (True, False)):
            if (first := self._checked.get(key)) and (distance := self._as_traced(segment, first, is_exact)):
                self.coverage.copy(first.segment.nodes, segment.nodes)
                return Passed(self.pair, segment, first.assurance, distance)
        check = SegmentCheck(self.pair, segment, self.traces, self.coverage, self.possible, self.feeding)
        passed = check.run(earlier.run if earlier else None)
        self._checked |= dict.fromkeys(keys[: 1 if passed.assurance == "proved" else 2], passed)
        return passed

    def _outlines(self, segment: Segment) -> list[Hashable]:
        """Return the segment's outline, and the same without what the traces have shown to be right."""
        sized = self.traces if self._kind(segment) is Kind.OTHER else ()
        exact = outline(self.pair, segment, self.possible, self.traces, with_weights=True)
        return [exact, outline(self.pair, segment, self.possible, sized, with_weights=False)]

    def _as_traced(self, segment: Segment, first: Passed, is_exact: bool) -> Distance | None:
        """A segment that differs from a checked one only in its weights is right if they are the same on both sides,
        and if the whole models' traces agree at its end. Returns how far apart those are."""
        if is_exact:
            return first.distance
        if self.pair.step(segment.end) or not segment.end.inner or not holds_equal_weights(segment):
            return None
        found = [traced_distance(each, segment.end, self.pair.policy) for each in self.traces]
        return found[0] if all(each.passed for each in found) else None

    def _is_certain_match(self, segment: Segment, run: Run) -> bool:
        """Return whether the ends are meant to be equal, so that a difference counts though nothing later shows it."""
        pair, end = self.pair, segment.end
        quantized = bool(pair.a.step(end.a) and pair.b.step(end.b))
        alike = roundings(pair.a, segment.a.nodes) == roundings(pair.b, segment.b.nodes)
        return (
            not run.trial.only_for_sizes
            and quantized
            and alike
            and self.matches[end].is_unique
            and self.matches[end].distance < _NEAR
        )

    def _located(self, fault: Failed) -> Failed:
        """Narrow a fault to the first operators of its segment, which may be long: wrong tensors match nothing."""
        segment = fault.segment
        if fault.run and max(roundings(self.pair.a, segment.a.nodes), roundings(self.pair.b, segment.b.nodes)) > 1:
            guess = guess_first_match(self.pair, self.traces[0], segment.a.nodes, segment.b.nodes)
            try:
                if guess and guess.a is not segment.end.a and guess.b is not segment.end.b:
                    self._check(self.cutter.segment(guess), fault)
            except Failed as earlier:
                return earlier if earlier.run else fault
        return fault


def _is_opened(node: Node, checked: set[Node]) -> bool:
    """Return whether this is an If, and the segments of both its branches have been checked.

    In a large model, one of its results then has to do to check its condition: each costs a copy of all its weights.
    """
    branches = node.subgraphs() if node.op in op_roles.BRANCHES else []
    makers = [{y.producer for y in branch.outputs if y.producer and y.data is None} for branch in branches]
    return bool(branches) and all(nodes and nodes <= checked for nodes in makers)


def count_pads(passed: Sequence[Passed]) -> tuple[int, int]:
    """Return how many explicit pads the segments hold, and how many were proved. Those of one segment count as one."""
    pads = {each: frozenset(node for node in each.segment.nodes if node.op in op_roles.PADS) for each in passed}
    proved = {nodes for each, nodes in pads.items() if nodes and each.assurance == "proved"}
    proved_nodes = frozenset().union(*proved)
    return len(proved) + len({nodes for nodes in pads.values() if not nodes <= proved_nodes}), len(proved)
