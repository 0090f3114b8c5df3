"""Cut the same few operators out of both models, so that they can be fed any values."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from padconv.formats import op_roles
from padconv.runtimes.runner import forget_declared_shapes, rewired
from padconv.runtimes.session import Values
from padconv.runtimes.tracing import Tracer
from padconv.schemas.graph import Graph, Node, Tensor
from padconv.verification.compare.layerwise import LayerwiseComparison
from padconv.verification.inputs.operands import origin
from padconv.verification.matching.links import Link

_MOST_WIDENINGS = 12
_ALIKE = 1e-3  # tensors whose mean and mean size are this close may have been taken for each other


@dataclass
class Segment:
    """What computes one pair of tensors in each model, from the same pairs."""

    end: Link
    a_nodes: list[Node]
    b_nodes: list[Node]
    starts: list[Link]


class _Twins:
    """Finds tensors that had another one's values, as a clip's result has its input's where no bound is reached."""

    def __init__(self, tracer: Tracer, values: Values) -> None:
        self.facts, self.values = tracer.facts, values
        self.by_size: dict[int, list[Tensor]] = {}
        for tensor, value in values.items():
            if tracer.holds_values(tensor, value):
                self.by_size.setdefault(value.size, []).append(tensor)
        self.means: dict[Tensor, tuple[float, float]] = {}

    def _means(self, tensor: Tensor) -> tuple[float, float]:
        if tensor not in self.means:
            with np.errstate(all="ignore"):
                real = self.facts.real(tensor, self.values[tensor]).astype(np.float32, copy=False)
                self.means[tensor] = float(real.mean()), float(np.abs(real).mean())
        return self.means[tensor]

    def has_twin(self, tensor: Tensor) -> bool:
        mean, size = self._means(tensor)
        for other in self.by_size.get(self.values[tensor].size, ()):
            if origin(other) is not origin(tensor):
                other_mean, other_size = self._means(other)
                if max(abs(other_mean - mean), abs(other_size - size)) <= _ALIKE * size:
                    return True
        return False


class Cutter:
    """A cut is a pair of tensors that are the same for any input, and not only for the samples so far."""

    def __init__(self, layerwise: LayerwiseComparison) -> None:
        self.layerwise = layerwise
        self.cuts = {tensor: link for tensor, link in layerwise.links.items() if tensor in layerwise.checks}
        self.twins = _Twins(layerwise.a, layerwise.reference[-1]), _Twins(layerwise.b, layerwise.candidate[-1])
        self.trusted: set[Link] = set()

    def trust(self, tensors: Collection[Tensor]) -> None:
        """Start at these tensors of either model, although what follows them may have left them unchanged so far."""
        origins = {origin(tensor) for tensor in tensors}
        wanted = {link.a for link in self.cuts.values() if not origins.isdisjoint(map(origin, (link.a, link.b)))}
        earliest: dict[Tensor, Link] = {}
        for tensor in sorted(self.cuts, key=self.layerwise.b.position):
            earliest.setdefault(self.cuts[tensor].a, self.cuts[tensor])
        self.trusted = {earliest[tensor] for tensor in wanted}

    def segments(self, nodes: Collection[Node]) -> list[Segment]:
        """Around these nodes of either model. A cut that is doubtful, or that only one model reads, is given up."""
        for _ in range(_MOST_WIDENINGS):
            cut = [self._segment(end) for end in self._ends_after(nodes)]
            doubtful = {link for segment, _ in cut for link in self._ambiguous(segment)}
            doubtful = doubtful or {link for _, lopsided in cut for link in lopsided if link.b in self.cuts}
            if not doubtful:
                break
            self.cuts = {tensor: link for tensor, link in self.cuts.items() if link not in doubtful}
        return [] if doubtful else [segment for segment, _ in cut]

    def _ambiguous(self, segment: Segment) -> list[Link]:
        doubted = [segment.end, *(link for link in segment.starts if link not in self.trusted)]
        inner = [link for link in doubted if link.b in self.cuts]
        return [link for link in inner if self.twins[0].has_twin(link.a) or self.twins[1].has_twin(link.b)]

    def _ends_after(self, nodes: Collection[Node]) -> list[Link]:
        links = self.cuts | self.layerwise.outputs
        found: dict[Link, None] = {}
        for tracer, known in ((self.layerwise.a, {link.a: link for link in links.values()}), (self.layerwise.b, links)):
            pending = [node for node in nodes if node in tracer.order]
            seen = set(pending)
            for node in pending:
                for tensor in node.outputs:
                    if tensor in known:
                        found[known[tensor]] = None
                    if tensor not in known or known[tensor].b not in self.cuts:
                        readers = [each for each in tracer.users.get(tensor, ()) if each not in seen]
                        seen.update(readers)
                        pending += [each for each in readers if each.op not in op_roles.SHAPE_READERS]
        return list(found)

    def _segment(self, end: Link) -> tuple[Segment, list[Link]]:
        """Also returns the starts that the models do not read alike, and that so cannot be fed apart."""
        links = [*self.cuts.values(), *self.layerwise.inputs]
        a_nodes, a_starts = self.layerwise.a.segment(end.a, {link.a for link in self.cuts.values()})
        b_nodes, b_starts = self.layerwise.b.segment(end.b, self.cuts)
        shared = set(a_starts) & {link.a for link in links if link.b in b_starts}
        starts = [link for link in links if link.a in a_starts or link.b in b_starts]
        lopsided = [link for link in starts if link.a not in shared]
        if any(link.b not in self.cuts for link in lopsided):  # an input: the other model reads what it made of it
            lopsided = starts
        origins = [origin(link.a) for link in starts]
        repeated = [link for link in starts if link.a is not origin(link.a) and origins.count(origin(link.a)) > 1]
        return Segment(end, a_nodes, b_nodes, starts), lopsided + repeated


class Excerpt:
    """The part of one model that computes `outputs` from its inputs and `cuts`."""

    def __init__(self, tracer: Tracer, cuts: Mapping[Tensor, np.ndarray], outputs: Sequence[Tensor]) -> None:
        self.tracer = tracer
        self.ports = {tensor: tracer.port(tensor, value) for tensor, value in cuts.items()}
        states = [output for output, _ in tracer.facts.states.values()]
        outputs = [tensor for tensor in dict.fromkeys([*outputs, *states]) if tensor.producer is not None]
        if not tracer.facts.lite:
            forget_declared_shapes(outputs)
        whole = rewired(tracer.graph, self.ports, [], outputs)
        nodes = whole.needed(outputs)
        read = {tensor for node in nodes for tensor in node.reads()}
        inputs = [tensor for tensor in (*tracer.graph.inputs, *self.ports.values()) if tensor in read]
        self.takes = {x for x in (*tracer.facts.inputs, *cuts) if self.ports.get(x, x) in read}
        self.graph = Graph(inputs, nodes, outputs, whole.name)

    def run(self, values: Values) -> Values:
        """The values, with the results in place of any that they had for those tensors."""
        feeds = values | {port: values[tensor] for tensor, port in self.ports.items()}
        return values | self.tracer.runner.run_graph(self.graph, [feeds])[0]
