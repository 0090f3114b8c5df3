"""Describe a failing segment: the suspect operator, where its result differs, and how each model pads."""

from __future__ import annotations

from collections.abc import Sequence

from padconv.formats import op_roles
from padconv.formats.padding import Padding, padding_of
from padconv.runtimes.session import Values
from padconv.schemas.graph import Array, Dim, Node, Tensor
from padconv.schemas.pad import fixed_pairs
from padconv.schemas.report import Assurance, Fault, Operator, Step
from padconv.verification.checks.examination import Examination
from padconv.verification.checks.segment import Failed
from padconv.verification.checks.segment_runs import Run
from padconv.verification.diagnosis import border
from padconv.verification.metrics import Distance, excesses
from padconv.verification.models import ComparedModel
from padconv.verification.pair import Link, Pair
from padconv.verification.segments.cutting import Segment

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
    """Return the operator of a segment that is likeliest to be at fault. Pass `pads` for a padding fault."""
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


def steps(examination: Examination) -> list[Step]:
    """Return the segments that were checked, in running order, and the one that failed."""
    passed = examination.segments.passed if examination.segments else []
    found = [_step(each.pair, each.segment, each.distance, each.assurance) for each in passed]
    if examination.fault and (run := examination.fault.run):
        found.append(_step(run.comparison.pair, run.segment, run.comparison.distance, None))
    return found


def _step(pair: Pair, segment: Segment, distance: Distance, assurance: Assurance | None) -> Step:
    end, node = segment.end, principal(pair.b.flow.computing(segment.b.nodes))
    operator = _operator(node, {}) if node else Operator(end.b.name, "input")
    return Step(end.a.name, end.b.name, operator, distance.error, distance.allowed, pair.step(end), assurance)


def _explicit_amounts(link: Link, a_pads: Pads, b_pads: Pads, rank: int) -> list[tuple[int, int]] | None:
    """Return the amounts of an explicit pad of either model, on the axes of A's tensor."""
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
    """Return the axis of A's tensor that holds an image's rows. The next axis holds its columns."""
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
    """Return, for each axis, how far from the edge a padding fault can change values."""
    widest = max((abs(n or 0) for p in pads.values() for n in (*p.spec.before, *p.spec.after)), default=0)
    spatial = range(1, len(shape)) if rows is None else (rows, rows + 1)
    reach = {axis: max(widest, shape[axis] // 8, 1) for axis in spatial}
    return reach | {axis: max(*pair, reach.get(axis, 0)) for axis, pair in enumerate(amounts or ()) if any(pair)}


def _filling(pads: Pads, result: Array, amounts: Sequence[Sequence[int]] | None) -> str:
    """Describe what a model pads with, from its operators or else from its result."""
    if pads:
        return " then ".join(dict.fromkeys(padding.filling for padding in pads.values()))
    observed = border.observed_filling(result, amounts) if amounts else None
    return observed or "nothing"


def _fillings(
    a_pads: Pads, b_pads: Pads, want: Array, got: Array, amounts: Sequence[Sequence[int]] | None
) -> tuple[str, str]:
    """Describe each model's padding. The amounts are included only if both models pad with the same values."""
    a_filling, b_filling = _filling(a_pads, want, amounts), _filling(b_pads, got, amounts)
    if a_filling != b_filling:
        return a_filling, b_filling
    a_full, b_full = (" then ".join(map(str, pads.values())) for pads in (a_pads, b_pads))
    return a_full or a_filling, b_full or b_filling


def _outline(pads: Pads) -> tuple[list[str], set[str]]:
    """Return the amounts and fills in a form that depends neither on layout nor on whether a pad is explicit."""
    amounts = [str(pair) for padding in pads.values() for pair in padding.spec.to_tflite() if pair != [0, 0]]
    return sorted(amounts), {padding.filling for padding in pads.values()}


def _suspect(nodes: Sequence[Node], pads: Pads, padding_at_fault: bool) -> Operator | None:
    node = principal(nodes, pads if padding_at_fault else None)
    return _operator(node, pads) if node else None


def _pads_of_run(run: Run) -> tuple[Pads, Pads]:
    pair = run.comparison.pair
    return _pads(pair.a, run.segment.a.nodes, run.a), _pads(pair.b, run.segment.b.nodes, run.b)


def rows_of_run(run: Run) -> int | None:
    link, shape = run.comparison.link, run.comparison.want.shape
    return rows_axis(run.comparison.pair.a, link, shape, _explicit_amounts(link, *_pads_of_run(run), len(shape)))


def diagnose(failure: Failed, run: Run) -> tuple[Fault, str]:
    """Return the fault, and a summary of it."""
    comparison, pair, link = run.comparison, run.comparison.pair, run.comparison.link
    a_nodes, b_nodes = pair.a.flow.computing(run.segment.a.nodes), pair.b.flow.computing(run.segment.b.nodes)
    a_pads, b_pads = _pads_of_run(run)
    want, got = comparison.want, comparison.got
    amounts, rows = _explicit_amounts(link, a_pads, b_pads, want.ndim), rows_of_run(run)
    all_pads, same_shape = a_pads | b_pads, want.shape == got.shape
    parts = [failure.description]

    depths = None
    if same_shape and not comparison.passed and (all_pads or any(node.op in op_roles.RESIZES for node in a_nodes)):
        wrong = excesses(want, got, comparison.tolerance) > 1
        depths = border.peel(wrong, _reach(want.shape, rows, amounts, all_pads))
    sides = border.sides(depths, rows) if depths else None
    if sides:
        parts += ["inside equal", border.in_words(sides)]

    padding_at_fault = bool(sides) or _outline(a_pads) != _outline(b_pads)
    if padding_at_fault and all_pads and same_shape:
        a_filling, b_filling = _fillings(a_pads, b_pads, want, got, amounts or depths)
        parts.append(f"{pair.a} pads {a_filling}, {pair.b} pads {b_filling}")

    fault = Fault(
        _suspect(a_nodes, a_pads, padding_at_fault),
        _suspect(b_nodes, b_pads, padding_at_fault),
        link.a.name,
        link.b.name,
        [_operator(node, a_pads) for node in a_nodes],
        [_operator(node, b_pads) for node in b_nodes],
        sides,
        "; ".join(parts),
    )
    places = [f"{operator} in {model}" for model, operator in ((pair.a, fault.a), (pair.b, fault.b)) if operator]
    sample = run.label or (run.trial.description if run.trial.is_remarkable or pair.options.inputs else "")
    where = (" and ".join(places) or "an input") + (f", on {sample}" if sample else "")
    return fault, f"the first difference is at {where}: {fault.description}"
