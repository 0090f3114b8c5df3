"""Pair inner tensors by their position, where what follows would hide that they differ.

A tensor that is wrong resembles none of the other model's, so its value finds it no partner. Usually the next pair
then fails. A label, a flag or a saturated value may agree by luck, though, and small values vanish in a concatenation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from padconv.formats import op_roles
from padconv.runtimes.session import Values
from padconv.runtimes.tracing import Tracer
from padconv.schemas.graph import Array, Node, Tensor
from padconv.verification.compare.operators import Check
from padconv.verification.matching.links import Link, Pair
from padconv.verification.matching.pairing import best_layout, distance

BY_POSITION = "position"


@dataclass(frozen=True)
class Traced:
    """One model's tensors on one sample."""

    tracer: Tracer
    values: Values

    def sorted_values(self, tensor: Tensor) -> Array:
        return np.sort(self.tracer.facts.real(tensor, self.values[tensor]), axis=None)

    def behind(self, results: Sequence[Tensor], segment: Sequence[Node], skip: Callable[[Node], bool]) -> list[Tensor]:
        """The nearest tensors that `results` are computed from within a segment, looking through `skip` operators."""
        found, pending = [], list(dict.fromkeys(results))
        for tensor in pending:
            node = tensor.producer
            if node is None or node not in segment:
                continue
            if skip(node) or not self.tracer.holds_values(tensor, self.values.get(tensor)):
                pending += [t for t in node.reads() if t not in pending]
            else:
                found.append(tensor)
        return found

    def hidden(self, result: Tensor, segment: Sequence[Node], near_output: bool, says_little: bool) -> list[Tensor]:
        results = [t for node in segment if node.op in op_roles.DECIDERS for t in node.reads()]
        if says_little:
            last = self.behind([result], segment, _moves)
            computed = [t for t in last if t.producer and self.values[t].size == self.values[result].size]
            results += [t for tensor in computed if tensor.producer for t in tensor.producer.reads()]
        if near_output:
            results.append(result)
        return [tensor for tensor in self.behind(results, segment, _moves) if not _is_moved_to(tensor, result)]


def _moves(node: Node) -> bool:
    return node.op in op_roles.PLUMBING | op_roles.JOINS and node.op not in op_roles.QUANTIZERS


def _is_moved_to(tensor: Tensor, result: Tensor) -> bool:
    """Whether `result` holds all of this tensor's values and no others."""
    while result is not tensor and result.producer is not None and result.op in op_roles.PLUMBING - op_roles.CASTS:
        result = result.producer.inputs[0]
    return result is tensor


def is_uninformative(pair: Pair, link: Link, value: object) -> bool:
    """Whether a result is discrete, faint, or stuck at two levels at most."""
    if not isinstance(value, np.ndarray) or not value.size:
        return True
    real = pair.a.real(link.a, value)
    if real.dtype.kind != "f":
        return True
    low, high, band = real.min(), real.max(), pair.policy.constant_band * pair.policy.atol
    if max(-low, high) < pair.policy.faint:
        return True
    if real.size <= 2 and np.isfinite(real).all():  # any two values are two levels
        return bool((np.abs(real - np.rint(real)) <= band).all())
    return bool(((real <= low + band) | (real >= high - band)).all())


def links_by_position(pair: Pair, checks: Mapping[Tensor, Check], a: Traced, b: Traced) -> Iterator[Link]:
    """Pairs of tensors that both lie inside a check's operators, since neither has a partner."""
    near_outputs = set(b.tracer.graph.outputs)
    for check in reversed(list(checks.values())):
        link = check.link
        near_output = link.b in near_outputs
        says_little = near_output and is_uninformative(pair, link, a.values[link.a])
        if says_little or (near_output and all(_moves(node) for node in check.b_nodes)):
            near_outputs.update(check.start)
        candidates = b.hidden(link.b, check.b_nodes, near_output, says_little)
        for tensor in a.hidden(link.a, check.a_nodes, near_output, says_little):
            alike = [other for other in candidates if b.values[other].size == a.values[tensor].size]
            if alike:
                want = a.sorted_values(tensor)
                other = min(alike, key=lambda other: distance(want, b.sorted_values(other)))
                candidates.remove(other)
                yield best_layout(pair, Link(tensor, other, BY_POSITION, inner=True), a.values[tensor], b.values[other])
