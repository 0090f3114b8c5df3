"""Say what a failing check means: which operator, where in its result, and what each model pads with."""

from __future__ import annotations

from collections.abc import Sequence

from padconv.formats import op_roles
from padconv.formats.padding import Padding, padding_of
from padconv.reports.text import amount
from padconv.schemas.graph import Array, Dim, Node, Tensor
from padconv.schemas.pad import fixed_pairs
from padconv.schemas.report import Fault, Operator, Step
from padconv.verification.compare.layerwise import Check, Finding
from padconv.verification.diagnosis import border
from padconv.verification.matching.links import Link, Pair
from padconv.verification.metrics import excesses
from padconv.verification.side import Side, Values

Pads = dict[Node, Padding]


def _shape(tensor: Tensor, values: Values) -> Sequence[Dim] | None:
    while tensor not in values and tensor.producer is not None and tensor.op in op_roles.DEQUANTIZERS:
        tensor = tensor.producer.inputs[0]
    return values[tensor].shape if tensor in values else tensor.shape if tensor.ranked else None


def _pads(side: Side, nodes: Sequence[Node], values: Values) -> Pads:
    inputs = {node: op_roles.data_input(node) for node in nodes}
    found = {node: padding_of(node, _shape(x, values), side.quants.get(x)) for node, x in inputs.items()}
    return {node: padding for node, padding in found.items() if padding}


def principal(nodes: Sequence[Node], pads: Pads | None = None) -> Node | None:
    """The operator of a segment that is likeliest to be at fault; one of `pads`, if the fault is one of padding."""
    ranks = (
        [node for node, padding in (pads or {}).items() if not padding.rule] + list(pads or ()),
        [node for node in nodes if node.op in op_roles.WEIGHTED | op_roles.RESIZES],
        [node for node in nodes if node.op not in op_roles.PLUMBING | op_roles.CLIPS | op_roles.PADS],
        [node for node in nodes if node.op not in op_roles.PLUMBING],
        nodes[-1:],
    )
    return next((rank[0] for rank in ranks if rank), None)


def _operator(node: Node, pads: Pads) -> Operator:
    return Operator(node.label, node.op, str(pads[node]) if node in pads else None)


def step_of_check(pair: Pair, check: Check) -> Step:
    node = principal(check.b_nodes)
    operator = _operator(node, {}) if node else Operator(check.link.b.name, "input")
    return Step(
        check.link.a.name, check.link.b.name, operator, check.gap.error, check.gap.allowed, pair.step(check.link)
    )


def _explicit_amounts(link: Link, ours: Pads, theirs: Pads, rank: int) -> list[tuple[int, int]] | None:
    """The amounts of an explicit pad of either model, on the axes of A's tensor."""
    for pads, perm in ((ours, None), (theirs, link.perm)):
        for padding in pads.values():
            pairs = None if padding.rule else fixed_pairs(padding.spec)
            if pairs is not None and len(pairs) == rank:
                pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
                return pairs if perm is None else [pairs[perm.index(axis)] for axis in range(rank)]
    return None


def rows_axis(
    side: Side, link: Link, shape: Sequence[int], amounts: Sequence[tuple[int, int]] | None = None
) -> int | None:
    """Which axis of A's tensor holds an image's rows. The next one holds its columns."""
    if len(shape) != 4:
        return 0 if len(shape) == 2 else None
    if link.perm in ((0, 3, 1, 2), (0, 2, 3, 1)):
        return 1 if link.perm == (0, 3, 1, 2) else 2
    if amounts and any(amounts[1]) != any(amounts[3]) and any(amounts[2]):
        return 1 if any(amounts[1]) else 2
    if (shape[1] <= 4) != (shape[3] <= 4):
        return 2 if shape[1] <= 4 else 1
    return 1 if side.lite else 2


def _reach(
    shape: Sequence[int], rows: int | None, amounts: Sequence[tuple[int, int]] | None, pads: Pads
) -> dict[int, int]:
    """How deep a fault of padding can go on each axis."""
    widest = max((abs(n or 0) for p in pads.values() for n in (*p.spec.before, *p.spec.after)), default=0)
    spatial = range(1, len(shape)) if rows is None else (rows, rows + 1)
    reach = {axis: max(widest, shape[axis] // 8, 1) for axis in spatial}
    return reach | {axis: max(*pair, reach.get(axis, 0)) for axis, pair in enumerate(amounts or ()) if any(pair)}


def _fillings(ours: Pads, theirs: Pads, arrays: Sequence[Array], amounts: Sequence[Sequence[int]] | None) -> list[str]:
    """What each model pads with. Amounts are told only where that is the same."""
    told = []
    for pads, x in zip((ours, theirs), arrays):
        observed = border.observed_filling(x, amounts) if amounts and not pads else None
        told.append(" then ".join(dict.fromkeys(p.filling for p in pads.values())) or observed or "nothing")
    if told[0] == told[1]:
        return [" then ".join(map(str, pads.values())) or word for pads, word in zip((ours, theirs), told)]
    return told


def _same_amounts(ours: Pads, theirs: Pads) -> bool:
    """Whatever the layout, and whether a pad is explicit or a window's."""
    pairs = [[pair for p in pads.values() for pair in p.spec.to_tflite() if pair != [0, 0]] for pads in (ours, theirs)]
    return sorted(map(str, pairs[0])) == sorted(map(str, pairs[1]))


def diagnose(pair: Pair, finding: Finding) -> tuple[Fault, int | None]:
    """The fault, and the axis of rows in its tensor."""
    check, link = finding.check, finding.check.link
    ours, theirs = _pads(pair.a, check.a_nodes, finding.a), _pads(pair.b, check.b_nodes, finding.b)
    want, got = pair.comparable(link, finding.a[link.a], finding.b[link.b])
    amounts = _explicit_amounts(link, ours, theirs, want.ndim)
    rows, depths = rows_axis(pair.a, link, want.shape, amounts), None
    step = pair.step(link)
    parts = [
        check.gap.problem
        or f"off by {amount(check.gap.error, step)} where {amount(check.gap.allowed, step)} is allowed"
    ]
    if want.shape == got.shape and (ours or theirs or any(n.op in op_roles.RESIZES for n in check.a_nodes)):
        depths = border.peel(excesses(want, got, check.tolerance) > 1, _reach(want.shape, rows, amounts, ours | theirs))
    sides = border.sides(depths, rows) if depths else None
    if sides:
        parts += ["inside equal", border.in_words(sides)]
    fillings = _fillings(ours, theirs, (want, got), amounts or depths) if want.shape == got.shape else ["", ""]
    plain = [{p.filling for p in pads.values()} for pads in (ours, theirs)]
    padded_otherwise = not _same_amounts(ours, theirs) or plain[0] != plain[1]
    if (ours or theirs) and (sides or padded_otherwise) and fillings[0]:
        parts.append(f"A pads {fillings[0]}, B pads {fillings[1]}")
    blamed = bool(sides) or padded_otherwise
    a, b = (
        principal(nodes, pads if blamed else None) for nodes, pads in ((check.a_nodes, ours), (check.b_nodes, theirs))
    )
    fault = Fault(
        _operator(a, ours) if a else None,
        _operator(b, theirs) if b else None,
        link.a.name,
        link.b.name,
        [_operator(node, ours) for node in check.a_nodes],
        [_operator(node, theirs) for node in check.b_nodes],
        sides,
        "; ".join(parts),
    )
    return fault, rows
