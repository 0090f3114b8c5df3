"""How much an output, or one operator, may differ: the policy's thresholds, applied to a pair of tensors."""

from __future__ import annotations

from collections.abc import Sequence

from padconv.formats import op_roles
from padconv.formats.padding import padding_of
from padconv.schemas.graph import DType, Node
from padconv.verification.matching.links import Link, Pair
from padconv.verification.metrics import Tolerance
from padconv.verification.models import ComparedModel


def output_tolerance(pair: Pair, link: Link, dtype: DType) -> Tolerance:
    """End to end. `dtype` is that of A's values."""
    options, policy = pair.options, pair.policy
    if pair.explicit:
        return Tolerance(
            policy.rtol if options.rtol is None else options.rtol,
            policy.atol if options.atol is None else options.atol,
        )
    if step := pair.step(link):
        return Tolerance(0, step * (1 + policy.step_slack))
    return _unquantized(pair, dtype)


def _unquantized(pair: Pair, dtype: DType) -> Tolerance:
    policy = pair.policy
    if dtype.kind in "biu":
        return Tolerance()
    return Tolerance(policy.half_rtol if pair.half else policy.rtol, policy.atol, policy.outlier)


def operator_tolerance(
    pair: Pair, link: Link, a_nodes: Sequence[Node], b_nodes: Sequence[Node], dtype: DType
) -> Tolerance:
    """For the operators that compute one pair of tensors from equal inputs."""
    step, policy = pair.step(link), pair.policy
    if step is None:
        return _unquantized(pair, dtype)
    steps: float = _rounding_steps(pair, a_nodes, b_nodes)
    if not (pair.a.step(link.a) and pair.b.step(link.b)):
        steps = max(steps, 0.5)  # only one model rounds
    for node in (*a_nodes, *b_nodes):
        if node.op in policy.approximated_steps and node.output.quant:
            for_8_bits, for_16_bits = policy.approximated_steps[node.op]
            steps = max(steps, for_8_bits if node.output.stored.itemsize == 1 else for_16_bits)
    summed_step = (_summed_step(pair.a, a_nodes) + _summed_step(pair.b, b_nodes)) / 2
    return Tolerance(0, step * (steps + policy.step_slack) + summed_step * policy.sum_noise)


def _rounding_steps(pair: Pair, a_nodes: Sequence[Node], b_nodes: Sequence[Node]) -> int:
    """One for each operator that computes, in the model that has fewer."""
    if _fills(pair.a, a_nodes) != _fills(pair.b, b_nodes) and any(node.op in op_roles.WEIGHTED for node in a_nodes):
        return 0  # a fill that is one step off moves a convolution's result by less than one
    counts = [sum(node.op not in op_roles.COPIES | op_roles.CLIPS for node in nodes) for nodes in (a_nodes, b_nodes)]
    if not any(counts) and not _requantizes(pair.a, a_nodes) and not _requantizes(pair.b, b_nodes):
        return 0
    return max(min(*counts, pair.policy.most_steps), 1)


def _fills(model: ComparedModel, nodes: Sequence[Node]) -> set[str]:
    """The constants other than zero that these operators pad with."""
    pads = (padding_of(node, None, model.quants.get(node.input(0))) for node in nodes if node.op in op_roles.PADS)
    return {f"{pad.spec.fill:.4g}" for pad in pads if pad and pad.spec.fill}


def _summed_step(model: ComparedModel, nodes: Sequence[Node]) -> float:
    """The step of the values that a sum takes. A calibrator that sees only the sum's noise picks a far finer one."""
    steps = (model.step(node.inputs[0]) for node in nodes if node.op in op_roles.SUMS)
    return max(filter(None, steps), default=0)


def _requantizes(model: ComparedModel, nodes: Sequence[Node]) -> bool:
    """Whether operators that only copy values also give them another scale."""
    made = {tensor for node in nodes for tensor in node.outputs}
    taken = [t for node in nodes for t in node.inputs if t not in made and (t in model.varying or model.step(t))]
    steps = {model.step(t) for t in taken} | {model.quants[t].step for t in made if t in model.quants}
    return len(steps) > 1 or any(node.op in op_roles.CLIPS for node in nodes)
