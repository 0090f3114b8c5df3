"""How much an output, or one operator, may differ. `docs/verify.md` gives the reasons."""

from __future__ import annotations

from collections.abc import Sequence

from padconv.formats import op_roles
from padconv.schemas.graph import DType, Node
from padconv.verification.matching.links import Link, Pair
from padconv.verification.metrics import Gap, Tolerance
from padconv.verification.side import Side

RTOL, ATOL = 1e-4, 1e-6
HALF_RTOL = 4e-3  # float16 has eleven bits
HALF_DRIFT = 0.05  # how far rounding every inner tensor to float16 may move an output
_MOST_STEPS = 3  # for several operators whose inner results only one model has
_SUM_NOISE = 2**-8  # of an input step: float32 has 24 bits, and a stored value at most 16
_DRIFTS, _MOST_CANCELLED = 4, 0.01  # times what rounding its inputs does to a normalisation; of its largest value
_SLACK = 0.02  # of a step: real values are float32
# LiteRT approximates these with tables or fixed-point series. The figures are steps for 8-bit and 16-bit results.
_APPROXIMATED = {"TANH": (1, 4), "SOFTMAX": (1, 32), "GELU": (1, 128), "RESIZE_BILINEAR": (2, 512)}
_APPROXIMATED |= dict.fromkeys(["EXP", "LOG", "RSQRT"], (2, 512))
_APPROXIMATED |= dict.fromkeys(["UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM"], (8, 8))


def is_explicit(pair: Pair) -> bool:
    return pair.a.options.rtol is not None or pair.a.options.atol is not None


def output_tolerance(pair: Pair, link: Link, dtype: DType) -> Tolerance:
    """End to end. `dtype` is that of A's values; integers that lie on no grid have to be equal."""
    options, step = pair.a.options, pair.step(link)
    if is_explicit(pair):
        rtol = RTOL if options.rtol is None else options.rtol
        return Tolerance(rtol, ATOL if options.atol is None else options.atol, guarded=False)
    return Tolerance(0, step * (1 + _SLACK)) if step else _unquantised(pair, dtype)


def _unquantised(pair: Pair, dtype: DType) -> Tolerance:
    return Tolerance() if dtype.kind in "biu" else Tolerance(HALF_RTOL if pair.half else RTOL, ATOL)


def operator_tolerance(
    pair: Pair, link: Link, a_nodes: Sequence[Node], b_nodes: Sequence[Node], dtype: DType, exact: bool
) -> Tolerance:
    """For the operators that compute one pair of tensors from equal inputs."""
    step = pair.step(link)
    if step is None:
        return _unquantised(pair, dtype)
    sides = ((pair.a, a_nodes), (pair.b, b_nodes))
    counts = [sum(node.op not in op_roles.COPIES | op_roles.CLIPS for node in nodes) for _, nodes in sides]
    only_copies = not any(counts) and not any(_rounds(*side) for side in sides)
    steps = 0 if exact or only_copies else max(min(*counts, _MOST_STEPS), 1)
    for node in (*a_nodes, *b_nodes):
        if node.op in _APPROXIMATED and node.output.quant:
            steps = max(steps, _APPROXIMATED[node.op][node.output.stored.itemsize > 1])
    return Tolerance(0, step * (steps + _SLACK) + sum(_sum_noise(*side) for side in sides) / 2)


def _sum_noise(side: Side, nodes: Sequence[Node]) -> float:
    """What float32 loses in a sum of quantised values. A calibrator that sees only such noise makes a finer grid."""
    steps = (side.step(node.inputs[0]) for node in nodes if node.op in op_roles.SUMS)
    return max(filter(None, steps), default=0) * _SUM_NOISE


def _rounds(side: Side, nodes: Sequence[Node]) -> bool:
    """Whether operators that only copy values also move them to another grid."""
    made = {tensor for node in nodes for tensor in node.outputs}
    taken = [t for node in nodes for t in node.inputs if t not in made and (t in side.varying or side.step(t))]
    steps = {side.step(t) for t in taken} | {side.quants[t].step for t in made if t in side.quants}
    return len(steps) > 1 or any(node.op in op_roles.CLIPS for node in nodes)


def may_cancel(gaps: Sequence[Gap], tolerance: Tolerance, nodes: Sequence[Node]) -> bool:
    """Whether a float normalisation is past its limit, so that its conditioning has to be measured."""
    return bool(tolerance.rtol) and not all(g.passed for g in gaps) and any(n.op in op_roles.NORMALISERS for n in nodes)


def cancellation_limit(drift: float, gaps: Sequence[Gap]) -> float:
    """`drift` is how far the result moves when its inputs change in their last bits."""
    return min(_DRIFTS * drift, _MOST_CANCELLED * max(g.largest for g in gaps))


def is_plain_rounding(gap: Gap, nodes: Sequence[Node]) -> bool:
    """Only a long sum rounds by more than a tenth of its tolerance."""
    return gap.excess <= 0.1 or gap.error <= ATOL or any(node.op in op_roles.WEIGHTED for node in nodes)
