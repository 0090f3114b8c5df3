"""How far an output, or a segment's result, may differ before any rounding noise is measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from padconv.formats import op_roles
from padconv.formats.padding import padding_of
from padconv.runtimes.facts import is_half
from padconv.schemas.graph import FLOAT, Array, DType, Graph, Node, Tensor
from padconv.verification.inputs.operands import origin
from padconv.verification.metrics import Tolerance
from padconv.verification.models import ComparedModel
from padconv.verification.pair import Link, Pair
from padconv.verification.segments.cutting import Segment


def output_tolerance(pair: Pair, link: Link, want: Array, got: Array) -> Tolerance:
    options, policy = pair.options, pair.policy
    if pair.explicit:
        return Tolerance(
            policy.rtol if options.rtol is None else options.rtol,
            policy.atol if options.atol is None else options.atol,
        )
    if step := pair.step(link):
        return Tolerance(0, step * (1 + policy.step_slack))
    if want.dtype.kind in "biu" or got.dtype.kind in "biu":
        return Tolerance()
    return Tolerance(policy.half_rtol if is_half(want) or is_half(got) else policy.rtol, policy.atol, policy.outlier)


def segment_tolerance(pair: Pair, segment: Segment, dtype: DType, half: bool) -> Tolerance:
    """Return the limit for a segment's result. `dtype` is that of A's result."""
    policy, end = pair.policy, segment.end
    if step := pair.step(end):
        return Tolerance(0, step * (_steps(pair, segment) + policy.step_slack))
    if dtype.kind in "biu":
        return Tolerance()
    # The parts of a concatenation, such as boxes and scores, share no rounding errors.
    floor = (
        0 if any(node.op in op_roles.JOINS for node in pair.a.flow.computing(segment.a.nodes)) else policy.channel_floor
    )
    tolerance = Tolerance(policy.rtol, policy.atol, policy.outlier, floor)
    return replace(tolerance, rtol=policy.half_rtol, channel_floor=1) if half else tolerance


def rounds_to_half(segment: Segment) -> bool:
    """Return whether one side computes in float16, or stores in it constants that the other side has more exactly."""
    a, b = (_tensors(part.nodes) for part in (segment.a, segment.b))
    if any(is_half(tensor) and not _is_constant(tensor) for tensor in a + b):
        return True
    return any(any(map(_is_stored_in_half, own)) and any(map(_needs_float32, other)) for own, other in ((a, b), (b, a)))


def _is_constant(tensor: Tensor) -> bool:
    """Whether a tensor is a constant, or is computed from constants as sparse weights are."""
    operands = tensor.producer.inputs if tensor.producer else ()
    return tensor.data is not None or (bool(operands) and all(each.data is not None for each in operands))


def _tensors(nodes: Sequence[Node]) -> list[Tensor]:
    return [tensor for node in Graph(nodes=list(nodes)).walk() for tensor in (*node.inputs, *node.outputs)]


def _is_stored_in_half(tensor: Tensor) -> bool:
    """Whether a tensor is float16, or is blockwise: TFLite keeps block scales in float16."""
    return is_half(tensor) or bool(tensor.quant and tensor.quant.block_size)


def _needs_float32(tensor: Tensor) -> bool:
    if tensor.data is None or tensor.stored != FLOAT:
        return False
    some = tensor.data.flat[:: tensor.data.size // 4096 + 1]
    return bool((some.astype(np.float16) != some).any())


def coarsened(pair: Pair, segment: Segment) -> set[Tensor]:
    """Return the tensors that one side rounds more coarsely than the other side does. Their noise explains nothing."""
    a, b = (
        {t: f"{model.quants[t].step:.5g}" for node in part.nodes for t in node.outputs if t in model.quants}
        for model, part in ((pair.a, segment.a), (pair.b, segment.b))
    )
    shared = {f"{pair.step(link) or 0:.5g}" for link in segment.starts} | (set(a.values()) & set(b.values()))
    a_own, b_own = ({t: float(step) for t, step in side.items() if step not in shared} for side in (a, b))
    if not a_own or not b_own:
        return set()
    finer = min(max(a_own.values()), max(b_own.values()))
    return {tensor for tensor, step in (a_own | b_own).items() if step > finer}


def roundings(model: ComparedModel, nodes: Sequence[Node]) -> int:
    """Return how many of the nodes compute new values."""
    return sum(node.op not in op_roles.COPIES | op_roles.CLIPS for node in model.flow.computing(nodes))


def _steps(pair: Pair, segment: Segment) -> float:
    """One step for each operator that computes, in the model that has fewer, and none for copies on one scale."""
    a, b, policy = segment.a.nodes, segment.b.nodes, pair.policy
    counts = roundings(pair.a, a), roundings(pair.b, b)
    steps: float = max(min(*counts, policy.most_steps), 1)
    if not any(counts) and not _requantizes(pair.a, a) and not _requantizes(pair.b, b):
        steps = 0
    if _fills(pair.a, a) != _fills(pair.b, b):
        steps = 0  # a fill that is one step off moves a convolution's result by less than one
    if not (pair.a.step(segment.end.a) and pair.b.step(segment.end.b)):
        steps = max(steps, 0.5)  # only one model rounds
    return max(steps, *(approximated_steps(pair, node) for node in (*a, *b)), 0)


def approximated_steps(pair: Pair, node: Node) -> int:
    """Return how far LiteRT's kernel for a quantised operator is from the exact function, or 0 if it is exact."""
    if node.op not in pair.policy.approximated_steps or not node.output.quant:
        return 0
    return pair.policy.approximated_steps[node.op][node.output.stored.itemsize > 1]


def _fills(model: ComparedModel, nodes: Sequence[Node]) -> set[str]:
    """Return the constants other than zero that the inputs of these convolutions are padded with."""
    padded = (origin(op_roles.data_input(node)) for node in nodes if node.op in op_roles.WEIGHTED)
    makers = (x.producer for x in padded if x.producer in nodes and x.op in op_roles.PADS)
    pads = (padding_of(node, None, model.quants.get(node.input(0))) for node in makers if node)
    return {f"{pad.spec.fill:.4g}" for pad in pads if pad and pad.spec.fill}


def _requantizes(model: ComparedModel, nodes: Sequence[Node]) -> bool:
    """Return whether operators that only copy values also give them another scale."""
    made = {tensor for node in nodes for tensor in node.outputs}
    taken = [t for node in nodes for t in node.inputs if t not in made and (t in model.flow.varying or model.step(t))]
    steps = {model.step(t) for t in taken} | {model.quants[t].step for t in made if t in model.quants}
    return len(steps) > 1 or any(node.op in op_roles.CLIPS for node in nodes)
