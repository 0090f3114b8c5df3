"""The noise that each layer of a quantised model adds by itself, when it is given the float model's tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from padconv.formats import op_roles
from padconv.runtimes.session import Values
from padconv.runtimes.tracing import Tracer
from padconv.schemas.cost import LayerCost
from padconv.schemas.graph import Node, Tensor, name_set
from padconv.verification.cost.figures import Figures
from padconv.verification.matching.links import Link, Pair
from padconv.verification.matching.pairing import Pairing

_LOSE_NOTHING = op_roles.COPIES - name_set("Concat CONCATENATION")


def layer_costs(
    pair: Pair, inputs: Sequence[Link], outputs: Sequence[Link], samples: Sequence[Values], names: Mapping[str, str]
) -> list[LayerCost]:
    """`samples` are of one size."""
    a, b = Tracer(pair.a.runner), Tracer(pair.b.runner)
    [reference], [free] = a.run(samples[:1]), b.run([pair.feeds(inputs, samples[0])])
    links = _partners(pair, a, b, reference, free)
    links |= {link.b: link for link in outputs if link.b.producer and reference[link.a].size == free[link.b].size}
    given = [link for link in links.values() if link.b in b.users and b.holds_values(link.b, free[link.b])]
    figures = {tensor: Figures() for tensor in links}
    for sample in samples:
        [reference] = a.run([sample])
        forced = {k.b: pair.for_b(k, reference[k.a], free[k.b].shape, free[k.b].dtype) for k in given}
        [candidate] = b.run([pair.feeds(inputs, sample)], [forced])
        for tensor, link in links.items():
            figures[tensor].add(*pair.comparable(link, reference[link.a], candidate[tensor]))
    sqnrs = _as_seen_next(b, {tensor: each.sqnr for tensor, each in figures.items()})
    found: dict[Node, LayerCost] = {}
    partners = {link.a for link in links.values()}
    for tensor in sorted(links, key=b.position):
        layer = _main_node(a.segment(links[tensor].a, partners)[0])
        if layer is not None and (layer not in found or sqnrs[tensor] < found[layer].sqnr):
            found[layer] = LayerCost(names.get(layer.output.name, layer.label), layer.op, sqnrs[tensor])
    return [layer for layer in found.values() if layer.sqnr < math.inf]


def _partners(pair: Pair, a: Tracer, b: Tracer, reference: Values, free: Values) -> dict[Tensor, Link]:
    usable = [t for t in dict.fromkeys(a.tensors + a.graph.outputs) if a.holds_values(t, reference[t])]
    pairing = Pairing(pair, usable, reference)
    links = (pairing.partner(t, free[t], (), by_name=True) for t in b.tensors if b.holds_values(t, free[t]))
    return {link.b: link for link in links if link is not None}


def _as_seen_next(b: Tracer, sqnrs: Mapping[Tensor, float]) -> dict[Tensor, float]:
    """A range may cut off what the next operator ignores anyway. Its input is cut off too, so harm would show there."""
    after: dict[Tensor, list[float]] = {}
    found = {}
    for tensor in sorted(sqnrs, key=b.position, reverse=True):
        found[tensor] = sqnrs[tensor]
        if tensor in b.facts.quants and tensor in after:
            found[tensor] = max(sqnrs[tensor], min(after[tensor]))
        nodes, starts = b.segment(tensor, sqnrs)
        only_moved = all(node.op in op_roles.COPIES for node in nodes)
        for start in starts:
            after.setdefault(start, []).append(found[tensor] if only_moved else sqnrs[tensor])
    return found


def _main_node(nodes: Sequence[Node]) -> Node | None:
    computing = [node for node in nodes if node.op not in _LOSE_NOTHING]
    weighted = [node for node in computing if node.op in op_roles.WEIGHTED]
    unclipped = [node for node in computing if node.op not in op_roles.CLIPS]
    return (weighted or unclipped or computing)[-1] if computing else None
