"""Which operators keep an engine from running a file."""

from __future__ import annotations

from collections.abc import Hashable

from padconv.runtimes.dataflow import is_array
from padconv.runtimes.session import RunError, Values
from padconv.runtimes.tracing import Excerpt
from padconv.schemas.errors import Blocker
from padconv.schemas.graph import ABSENT, Node, Tensor
from padconv.verification.target.subject import Subject


def find_blockers(subject: Subject, sample: Values) -> list[Blocker]:
    """Return the operators that the engine refuses.

    An engine stops at its first refusal, so each kind of operator is tried alone. Empty if none is to blame.
    """
    try:
        return _failing_alone(subject, sample) or _failing_in_place(subject, sample)
    except RunError:  # the CPU runtime does not show the operands
        return []


def _kind(node: Node) -> Hashable:
    tensors = [(tensor.stored, tensor.rank, tensor.data is None) for tensor in node.inputs + node.outputs]
    return node.op, repr(node.attrs), tuple(tensors)


def _failing_alone(subject: Subject, sample: Values) -> list[Blocker]:
    """Find the operators that the engine refuses when each is a model of its own.

    Each operator comes with those that unpack its weights, since engines take them for a part of it.
    """
    flow = subject.pair.b.flow
    kinds: dict[Hashable, list[Node]] = {}
    for node in (node for node in flow.nodes if not flow.run_time.isdisjoint(node.outputs)):
        kinds.setdefault(_kind(node), []).append(node)
    results = [[tensor for tensor in nodes[0].outputs if tensor is not ABSENT] for nodes in kinds.values()]
    parts = [flow.part(tensors, flow.run_time) for tensors in results]
    operands = [on_cpu for part in parts for tensor in part.starts if (on_cpu := subject.on_cpu(tensor))]
    [values] = subject.model.tracer.trace([sample], lambda piece, given: piece.run(given), operands)
    by_name = {tensor.name: value for tensor, value in values.items() if is_array(value)}
    blockers = []
    for nodes, part, outputs in zip(kinds.values(), parts, results):
        if all(tensor.name in by_name for tensor in part.starts):
            try:
                Excerpt(subject.engine, part.nodes, part.starts, outputs).run({t: by_name[t.name] for t in part.starts})
            except RunError as error:
                blockers.append(Blocker(nodes[0].op, subject.operator(nodes[0]).node, str(error), len(nodes)))
    return blockers


def _failing_in_place(subject: Subject, sample: Values) -> list[Blocker]:
    """For operators that an engine refuses only together: end the model ever earlier, until it runs."""

    def refusal(tensor: Tensor) -> str | None:
        try:
            subject.engine_up_to(tensor, sample)
        except RunError as error:
            return str(error)
        return None

    for link in subject.outputs:
        if reason := refusal(link.b):
            culprit = subject.first_fault(link.b, reason, refusal)
            return [Blocker(culprit.type, culprit.node, culprit.reason)]
    return []
