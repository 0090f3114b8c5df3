"""The noise that each layer of a quantised model adds by itself, when both models give it the same input."""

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
    # Against A as it is; against A on B's rounded inputs; and the latter, as if B's range were wide enough.
    with_inputs, own, unclipped = ({tensor: Figures() for tensor in links} for _ in range(3))
    rounder = Tracer(pair.a.runner)
    # Where B only rounds or moves a tensor that it was given, A has nothing to compute anew.
    moved = {t for t in links if any(u in links and links[u].a is links[t].a for u in b.segment(t, links)[1])}
    for sample in samples:
        [reference] = a.run([sample])
        forced = {k.b: pair.for_b(k, reference[k.a], free[k.b].shape, free[k.b].dtype) for k in given}
        [candidate] = b.run([pair.feeds(inputs, sample)], [forced])
        rounded = {k.a: pair.comparable(k, reference[k.a], forced[k.b])[1].astype(reference[k.a].dtype) for k in given}
        [alike] = rounder.run([sample], [{t: value for t, value in rounded.items() if t not in pair.a.quants}])
        for tensor, link in links.items():
            with_inputs[tensor].add(*pair.comparable(link, reference[link.a], candidate[tensor]))
            want, got = pair.comparable(link, (reference if tensor in moved else alike)[link.a], candidate[tensor])
            quant = pair.b.quants.get(tensor)
            own[tensor].add(want, got)
            unclipped[tensor].add(want.clip(*quant.range) if quant and quant.axis is None else want, got)
    later = _seen_next(b, {tensor: each.sqnr for tensor, each in with_inputs.items()})
    sqnrs = {t: max(own[t].sqnr, min(unclipped[t].sqnr, later.get(t, -math.inf))) for t in links}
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


def _seen_next(b: Tracer, sqnrs: Mapping[Tensor, float]) -> dict[Tensor, float]:
    """The worst SQNR of the operators that compute with each tensor.

    A range may cut off what they ignore anyway. Their inputs are cut off too, so any harm shows there.
    """
    found: dict[Tensor, float] = {}
    for tensor in sorted(sqnrs, key=b.position, reverse=True):
        nodes, starts = b.segment(tensor, sqnrs)
        only_moved = all(node.op in op_roles.COPIES for node in nodes)
        sqnr = found.get(tensor, sqnrs[tensor]) if only_moved else sqnrs[tensor]
        for start in starts:
            found[start] = min(found.get(start, math.inf), sqnr)
    return found


def _main_node(nodes: Sequence[Node]) -> Node | None:
    computing = [node for node in nodes if node.op not in _LOSE_NOTHING]
    weighted = [node for node in computing if node.op in op_roles.WEIGHTED]
    unclipped = [node for node in computing if node.op not in op_roles.CLIPS]
    return (weighted or unclipped or computing)[-1] if computing else None
