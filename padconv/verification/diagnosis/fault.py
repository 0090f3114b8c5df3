"""Say what a failing check means: which operator, where in its result, and what each model pads with."""

from __future__ import annotations

from collections.abc import Sequence

from padconv.formats import op_roles
from padconv.formats.padding import Padding, padding_of
from padconv.runtimes.session import Values
from padconv.schemas.graph import Array, Dim, Node, Tensor
from padconv.schemas.pad import fixed_pairs
from padconv.schemas.report import Fault, Operator, Step
from padconv.verification.compare.layerwise import Check, Finding
from padconv.verification.diagnosis import border
from padconv.verification.evidence import Bias, OperatorGap
from padconv.verification.matching.links import Link, Pair
from padconv.verification.metrics import excesses
from padconv.verification.models import ComparedModel

Pads = dict[Node, Padding]


def _shape(tensor: Tensor, values: Values) -> Sequence[Dim] | None:
    while tensor not in values and tensor.producer is not None and tensor.op in op_roles.DEQUANTIZERS:
        tensor = tensor.producer.inputs[0]
    if tensor in values:
        return values[tensor].shape
    return tensor.shape if tensor.ranked else None


def _pads(model: ComparedModel, nodes: Sequence[Node], values: Values) -> Pads:
    inputs = {node: op_roles.data_input(node) for node in nodes}
    found = {node: padding_of(node, _shape(x, values), model.quants.get(x)) for node, x in inputs.items()}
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


def operator_gap(pair: Pair, check: Check, bias: Bias | None) -> OperatorGap:
    step = step_of_check(pair, check)
    computing = [node.op for node in check.a_nodes if node.op not in op_roles.COPIES | op_roles.CLIPS]
    return OperatorGap(
        f"{step.operator} in {pair.b}",
        check.gap,
        step.step,
        weighted=not op_roles.WEIGHTED.isdisjoint(computing),
        squashes=not op_roles.SQUASHERS.isdisjoint(computing),
        cancels=bool(check.tolerance.rtol) and check.tolerance.atol > pair.policy.atol,
        roundings=min(max(len(computing), 1), pair.policy.most_steps),
        bias=bias,
    )


def _explicit_amounts(link: Link, a_pads: Pads, b_pads: Pads, rank: int) -> list[tuple[int, int]] | None:
    """The amounts of an explicit pad of either model, on the axes of A's tensor."""
    for pads, perm in ((a_pads, None), (b_pads, link.perm)):
        for padding in pads.values():
            pairs = None if padding.rule else fixed_pairs(padding.spec)
            if pairs is not None and len(pairs) == rank:
                pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
                return pairs if perm is None else [pairs[perm.index(axis)] for axis in range(rank)]
    return None


def rows_axis(
    model: ComparedModel, link: Link, shape: Sequence[int], amounts: Sequence[tuple[int, int]] | None = None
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
    return 1 if model.lite else 2


def _reach(
    shape: Sequence[int], rows: int | None, amounts: Sequence[tuple[int, int]] | None, pads: Pads
) -> dict[int, int]:
    """How deep a fault of padding can go on each axis."""
    widest = max((abs(n or 0) for p in pads.values() for n in (*p.spec.before, *p.spec.after)), default=0)
    spatial = range(1, len(shape)) if rows is None else (rows, rows + 1)
    reach = {axis: max(widest, shape[axis] // 8, 1) for axis in spatial}
    return reach | {axis: max(*pair, reach.get(axis, 0)) for axis, pair in enumerate(amounts or ()) if any(pair)}


def _filling(pads: Pads, result: Array, amounts: Sequence[Sequence[int]] | None) -> str:
    """What a model pads with: what its operators say, or else what its result shows."""
    if pads:
        return " then ".join(dict.fromkeys(padding.filling for padding in pads.values()))
    observed = border.observed_filling(result, amounts) if amounts else None
    return observed or "nothing"


def _fillings(
    a_pads: Pads, b_pads: Pads, want: Array, got: Array, amounts: Sequence[Sequence[int]] | None
) -> tuple[str, str]:
    """Amounts are told only where the fillings are the same."""
    a_filling, b_filling = _filling(a_pads, want, amounts), _filling(b_pads, got, amounts)
    if a_filling != b_filling:
        return a_filling, b_filling
    a_full, b_full = (" then ".join(map(str, pads.values())) for pads in (a_pads, b_pads))
    return a_full or a_filling, b_full or b_filling


def _outline(pads: Pads) -> tuple[list[str], set[str]]:
    """The amounts and the fillings, whatever the layout, and whether a pad is explicit or a window's."""
    amounts = [str(pair) for padding in pads.values() for pair in padding.spec.to_tflite() if pair != [0, 0]]
    return sorted(amounts), {padding.filling for padding in pads.values()}


def _suspect(nodes: Sequence[Node], pads: Pads, padding_at_fault: bool) -> Operator | None:
    node = principal(nodes, pads if padding_at_fault else None)
    return _operator(node, pads) if node else None


def diagnose(pair: Pair, finding: Finding) -> tuple[Fault, int | None]:
    """The fault, and the axis of rows in its tensor."""
    check, link = finding.check, finding.check.link
    a_pads, b_pads = _pads(pair.a, check.a_nodes, finding.a), _pads(pair.b, check.b_nodes, finding.b)
    want, got = pair.comparable(link, finding.a[link.a], finding.b[link.b])
    amounts = _explicit_amounts(link, a_pads, b_pads, want.ndim)
    rows = rows_axis(pair.a, link, want.shape, amounts)
    all_pads, same_shape = a_pads | b_pads, want.shape == got.shape
    parts = [check.gap.describe(pair.step(link))]

    depths = None
    if same_shape and (all_pads or any(node.op in op_roles.RESIZES for node in check.a_nodes)):
        depths = border.peel(excesses(want, got, check.tolerance) > 1, _reach(want.shape, rows, amounts, all_pads))
    sides = border.sides(depths, rows) if depths else None
    if sides:
        parts += ["inside equal", border.in_words(sides)]

    padding_at_fault = bool(sides) or _outline(a_pads) != _outline(b_pads)
    if padding_at_fault and all_pads and same_shape:
        a_filling, b_filling = _fillings(a_pads, b_pads, want, got, amounts or depths)
        parts.append(f"{pair.a} pads {a_filling}, {pair.b} pads {b_filling}")

    fault = Fault(
        _suspect(check.a_nodes, a_pads, padding_at_fault),
        _suspect(check.b_nodes, b_pads, padding_at_fault),
        link.a.name,
        link.b.name,
        [_operator(node, a_pads) for node in check.a_nodes],
        [_operator(node, b_pads) for node in check.b_nodes],
        sides,
        "; ".join(parts),
    )
    return fault, rows
