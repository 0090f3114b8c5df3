"""Match the inner tensors of two models by their fingerprints.

A wrong match cannot make a wrong model pass, since the segment that ends there is checked too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from padconv.formats import op_roles
from padconv.schemas.graph import Array, Graph, Node, Tensor
from padconv.verification.inputs.operands import origin
from padconv.verification.matching.traces import Fingerprint, Trace, Traces
from padconv.verification.metrics import Distance, Tolerance, distance, typical_of
from padconv.verification.models import ComparedModel
from padconv.verification.pair import Link, Pair, plain_name
from padconv.verification.policy import Policy

# Distances are shares of how much a tensor's values vary. Unrelated tensors are about 1.4 apart.
_EQUAL, _SIMILAR = 1e-3, 0.6
_TWIN = 1e-4  # tensors of one model that are this close cannot be told apart
_NAMESAKE = 0.6  # times the distance; a name may suggest a match, which the segment's check then has to confirm
_BLOCK, _REACH = 512, 256  # tensors of one size that are matched at once, and how many more are looked at


class Likeness(NamedTuple):
    distance: float
    is_unique: bool  # no other tensor is as near, but for copies in another layout or type


def _ties(distances: Array, axis: int | None = None) -> Array:
    """Return which of the distances are as good as the least."""
    return np.asarray(distances <= 1.5 * distances.min(axis, keepdims=True) + _TWIN)


def match_inner(pair: Pair, traces: Traces, inputs: Sequence[Link]) -> dict[Link, Likeness]:
    """Return the matched tensors.

    Of several tensors with equal values, only the first is matched. An operator that changed nothing on this sample,
    such as an added epsilon, then belongs to the segment in which it may matter.
    """
    a_groups, b_groups = _by_size(pair.a, traces.a), _by_size(pair.b, traces.b)
    found: dict[Link, Likeness] = {}
    taken = {tensor for link in inputs for tensor in (link.a, link.b)}
    exact: set[Tensor] = set()  # tensors that equal one of the other model's, matched or not
    for size in a_groups.keys() & b_groups.keys():
        for a_tensors, b_tensors in _windows(a_groups[size], b_groups[size]):
            for link, likeness in _mutually_nearest(pair, traces, a_tensors, b_tensors, exact):
                if taken.isdisjoint([link.a, link.b]):
                    taken.update([link.a, link.b])
                    found[link] = likeness
    # In float32, an inexact match is dropped if a later tensor is exact: the two only looked alike.
    before = (flow.part(exact & flow.producer.keys(), ()).nodes for flow in (pair.a.flow, pair.b.flow))
    confirmed = {tensor for nodes in before for node in nodes for tensor in node.outputs}
    return {
        link: likeness
        for link, likeness in found.items()
        if likeness.distance < _EQUAL or pair.is_coarse(link) or confirmed.isdisjoint([link.a, link.b])
    }


def _by_size(model: ComparedModel, trace: Trace) -> dict[int, list[Tensor]]:
    groups: dict[int, list[Tensor]] = {}
    flow, single = model.flow, set[Tensor]()  # tensors that follow from single numbers, as a layer's scales do
    # A tensor of which only the shape is read leads to no output, so no later segment could clear a wrong match.
    needed = Graph(nodes=flow.computing(flow.nodes)).needed([*model.graph.outputs, *flow.carried.values()])
    read = {*flow.sources, *(tensor for node in needed for tensor in node.outputs)}
    for tensor in sorted(filter(read.__contains__, trace.prints), key=flow.position):
        operands = (
            [t for t in flow.reads[flow.producer[tensor]] if t in trace.prints] if tensor in flow.producer else []
        )
        if trace.prints[tensor].size == 1 or (operands and single.issuperset(operands)):
            single.update([tensor] if tensor in flow.producer else [])
        elif trace.prints[tensor].is_telling and model.is_final(tensor):
            groups.setdefault(trace.prints[tensor].size, []).append(tensor)
    return groups


def _windows(a: list[Tensor], b: list[Tensor]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Compare only tensors at about the same depth, so that the time stays linear in a very deep model."""
    for start in range(0, len(b), _BLOCK):
        first, last = start * len(a) // len(b), (start + _BLOCK) * len(a) // len(b)
        yield a[max(first - 2 * _REACH, 0) : last + 2 * _REACH], b[max(start - _REACH, 0) : start + _BLOCK + _REACH]


def _distances(a: Array, b: Array) -> Array:
    """Return the distance of each row of `a` from each row of `b`."""
    squares = np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T
    variations = [x.std(1) + 0.05 * np.sqrt(np.square(x).mean(1)) for x in (a, b)]
    return np.asarray(np.sqrt(np.maximum(squares, 0) / a.shape[1]) * 2 / (np.add.outer(*variations) + 1e-300))


def _mutually_nearest(
    pair: Pair, traces: Traces, a: Sequence[Tensor], b: Sequence[Tensor], exact: set[Tensor]
) -> Iterator[tuple[Link, Likeness]]:
    """Yield the tensors that are each other's nearest, and add those that have an equal one to `exact`."""
    prints = [traces.a.prints[tensor] for tensor in a]
    rows = np.cumsum([0, *(len(each.cells) for each in prints)])
    b_cells = np.concatenate([traces.b.prints[tensor].cells for tensor in b])
    by_layout = _distances(np.concatenate([each.cells for each in prints]), b_cells)
    apart = np.minimum.reduceat(by_layout, rows[:-1])
    # Quantised tensors on different scales cannot be fed the same values.
    a_steps, b_steps = (np.array([m.step(t) or np.nan for t in ts]) for m, ts in ((pair.a, a), (pair.b, b)))
    apart[np.abs(np.divide.outer(a_steps, b_steps) - 1) > 1e-5] = np.inf
    exact.update(itertools.compress(a, apart.min(1) < _EQUAL), itertools.compress(b, apart.min(0) < _EQUAL))
    for_a, for_b = _ties(apart, 1), _ties(apart, 0)
    a_names, b_names = (np.array([hash(plain_name(tensor.name)) for tensor in tensors]) for tensors in (a, b))
    ranked = apart * np.where(np.equal.outer(a_names, b_names), _NAMESAKE, 1)
    a_choice, b_choice = ((ranked <= ranked.min(axis, keepdims=True) + _TWIN).argmax(axis) for axis in (1, 0))
    for i, j in enumerate(a_choice.tolist()):
        layouts = np.flatnonzero(_ties(by_layout[rows[i] : rows[i + 1], j]))
        if b_choice[j] == i and apart[i, j] < _SIMILAR and len(layouts) == 1:
            rivals = [*itertools.compress(a, for_b[:, j]), *itertools.compress(b, for_a[i])]
            likeness = Likeness(float(apart[i, j]), len(set(map(origin, rivals))) == 2)
            yield Link(a[i], b[j], "value", prints[i].perms[layouts[0]], inner=True), likeness


def in_layout_of(traces: Traces, link: Link) -> tuple[Link, bool]:
    """Return the link with the transpose that these traces show, and whether they show only one.

    A size of 1 hides where an axis goes, so the transpose is found again for each set of sizes.
    """
    a, b = traces.a.prints[link.a], traces.b.prints[link.b]
    if len(a.perms) == 1 or a.cells.shape[1] != b.cells.shape[1]:
        return replace(link, perm=None), True
    best = [a.perms[int(n)] for n in np.flatnonzero(_ties(np.nan_to_num(_distances(a.cells, b.cells)[:, 0])))]
    same = [perm for perm in best if _effect(a, perm) == _effect(a, link.perm)]
    return replace(link, perm=(same or best)[0]), len(best) == 1


def _effect(fingerprint: Fingerprint, perm: Sequence[int] | None) -> list[int]:
    shape = fingerprint.shape
    return [axis for axis in perm or range(len(shape)) if axis < len(shape) and shape[axis] > 1]


def guess_first_match(pair: Pair, traces: Traces, a_nodes: Sequence[Node], b_nodes: Sequence[Node]) -> Link | None:
    """Match the first new values that B's nodes compute, however wrong they are. This only helps to name a fault."""

    def results(model: ComparedModel, trace: Trace, nodes: Sequence[Node]) -> list[Tensor]:
        after = model.flow.after({node for node in model.flow.computing(nodes) if node.op not in op_roles.COPIES})
        tensors = (t for node in nodes for t in node.outputs if t in after and t in trace.prints)
        return [t for t in tensors if trace.prints[t].cells.size and model.is_final(t)]

    for b in results(pair.b, traces.b, b_nodes)[:1]:
        alike = [a for a in results(pair.a, traces.a, a_nodes) if traces.a.prints[a].size == traces.b.prints[b].size]
        named = [a for a in alike if plain_name(a.name) == plain_name(b.name)]
        if alike:
            return Link((named or alike)[0], b, "position", inner=True)
    return None


def traced_distance(traces: Traces, link: Link, policy: Policy) -> Distance:
    """Return how far apart two float tensors were when both whole models ran, as far as their fingerprints show."""
    a, b = traces.a.prints[link.a], traces.b.prints[link.b]
    want = a.cells[a.perms.index(in_layout_of(traces, link)[0].perm)]
    found = distance(want, b.cells[0], Tolerance(policy.rtol, policy.atol, scale=typical_of(want)))
    is_equal = a.size == b.size and math.isclose(a.energy, b.energy, rel_tol=policy.rtol)
    return found if is_equal else replace(found, excess=math.inf)
