"""Find the operators whose behaviour depends on the input, and tell from a run which of their cases it reached."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from padconv.formats import op_roles
from padconv.runtimes.arithmetic import dequantize
from padconv.runtimes.session import Values
from padconv.schemas.coverage import CaseKind
from padconv.schemas.graph import ABSENT, Array, Graph, Node, Tensor
from padconv.schemas.quantization import Quantization
from padconv.verification.inputs import operands

_NO_BOUND = 1e18  # exporters write a type's largest value where there is none
_BODIES = {"Loop": "body", "WHILE": "body_graph"}


@dataclass(eq=False)
class Case:
    """One behaviour of an operator, such as a branch or a bound, that a sample may reach."""

    kind: CaseKind
    text: str
    reached_in: Callable[[Values], bool]  # takes the values of the site's watched tensors
    inner: Graph | None = None  # the subgraph that runs in this case
    inner_sites: list[Site] = field(default_factory=list)
    reached: bool = False
    fed_directly: bool = False


@dataclass(eq=False)
class Site:
    """An operator with cases, and the tensors whose values show which case a run reached."""

    node: Node
    watched: list[Tensor]
    cases: list[Case]

    @property
    def open(self) -> bool:
        return any(not case.reached or any(site.open for site in case.inner_sites) for case in self.cases)


def value_of(tensor: Tensor, values: Values) -> Array:
    return values[tensor] if tensor.data is None else tensor.data


class SiteFinder:
    """Finds a graph's sites. With `dynamic`, a branch on a size counts too, as other sizes may take the other side."""

    def __init__(self, quants: Mapping[Tensor, Quantization], dynamic: bool) -> None:
        self.quants, self.dynamic = quants, dynamic

    def sites(self, graph: Graph, varying: Collection[Tensor]) -> list[Site]:
        """Return the graph's sites. `varying` holds the tensors that depend on the values of the model's inputs."""
        users = graph.users()
        found = (self._site(node, users, varying) for node in graph.needed(graph.outputs))
        return [site for site in found if site is not None and site.cases]

    def _site(self, node: Node, users: Mapping[Tensor, Sequence[Node]], varying: Collection[Tensor]) -> Site | None:
        if node.op in op_roles.BRANCHES:
            return self._branch(node, varying)
        if not node.outputs or not any(tensor in varying for tensor in node.outputs):
            return None
        if node.op in _BODIES:
            return self._loop(node, varying)
        if node.op in operands.SUPPRESSIONS:
            return _suppression(node)
        if node.op in operands.SELECTS:
            return _selection(node) if node.input(0) in varying else None
        bounds = operands.bounds_of(node)
        return None if bounds is None else self._clip(node, bounds, users)

    def _clip(self, node: Node, bounds: tuple[float, float], users: Mapping[Tensor, Sequence[Node]]) -> Site:
        """Return a case for each bound, except one that saturation at the result's quantised range already enforces."""
        result, readers = node.output, users.get(node.output, ())
        if len(readers) == 1 and readers[0].op in op_roles.QUANTIZERS:
            result = readers[0].output
        quant = result.quant or self.quants.get(result)
        if quant is not None and (quant.axis is not None or (result is node.output and not result.quant)):
            return Site(node, [], [])  # the bounds apply to stored integers, and only narrow their type
        least, most = quant.range if quant else (-_NO_BOUND, _NO_BOUND)
        step = quant.step if quant else 0

        def real(values: Values) -> Array:
            return dequantize(values[result], quant) if quant else values[result]

        low, high = bounds
        cases = []
        if low > least + step:
            cases.append(Case("bound", f"the lower bound {low:g}", lambda x: bool((real(x) <= low + step / 2).any())))
        if high < most - step:
            cases.append(Case("bound", f"the upper bound {high:g}", lambda x: bool((real(x) >= high - step / 2).any())))
        return Site(node, [result], cases)

    def _branch(self, node: Node, varying: Collection[Tensor]) -> Site | None:
        condition = node.input(0)
        cases = [
            Case("branch", "the then branch", lambda values: bool(value_of(condition, values).all())),
            Case("branch", "the else branch", lambda values: not value_of(condition, values).all()),
        ]
        for case, key in zip(cases, op_roles.BRANCHES[node.op]):
            self._enter(case, node, node.attrs[key], varying)
        if condition.data is not None:
            cases = [case for case in cases if case.reached_in({})]
        elif condition not in varying and not self.dynamic:
            return None
        return Site(node, _watched([condition], node, cases), cases)

    def _loop(self, node: Node, varying: Collection[Tensor]) -> Site:
        if node.op == "Loop":
            tests = [tensor for tensor in node.inputs[:2] if tensor is not ABSENT]
            case = Case("loop", "the body", lambda values: all((value_of(t, values) > 0).all() for t in tests))
        else:  # a WHILE body that ran has changed some value, or the loop would never have ended
            pairs = [(x, y) for x, y in zip(node.inputs, node.outputs) if y.stored.kind != "O"]
            tests = [tensor for pair in pairs for tensor in pair]
            case = Case("loop", "the body", lambda v: any(not np.array_equal(value_of(x, v), v[y]) for x, y in pairs))
        self._enter(case, node, node.attrs[_BODIES[node.op]], varying)
        return Site(node, _watched(tests, node, [case]), [case])

    def _enter(self, case: Case, node: Node, inner: Graph, varying: Collection[Tensor]) -> None:
        fed = [tensor for tensor in inner.captures() if tensor in varying]
        if node.op in _BODIES:
            fed += inner.inputs
        else:
            fed += [port for port, tensor in zip(inner.inputs, node.inputs[1:]) if tensor in varying]
        case.inner = inner
        case.inner_sites = self.sites(inner, op_roles.value_dependent(Graph(fed, inner.nodes, inner.outputs)))


def _watched(tests: Sequence[Tensor], node: Node, cases: Sequence[Case]) -> list[Tensor]:
    """Return the tensors to observe. They include the node's inputs if a subgraph has to run again on its own."""
    reads = node.reads() if any(case.inner_sites for case in cases) else []
    return [tensor for tensor in dict.fromkeys([*tests, *reads]) if tensor.data is None]


def _selection(node: Node) -> Site | None:
    """Return a site for a Where whose condition is an input, or compares a float with a constant.

    Other selections are usually guards and masks that a converter added.
    """
    fills = [fill for fill in map(operands.constant_of, node.inputs[1:]) if fill is not None]
    if any(np.isinf(fill).any() for fill in fills):
        return None
    condition = source = node.input(0)
    while source.producer is not None and source.op in op_roles.PLUMBING | {"Not", "LOGICAL_NOT"}:
        source = source.producer.input(0)
    if source.producer is not None:
        constants = map(operands.constant_of, source.producer.inputs if source.op in operands.ORDERINGS else [])
        if not any(x is not None and x.dtype.kind == "f" and (np.abs(x) < _NO_BOUND).all() for x in constants):
            return None
    cases = [
        Case("branch", "the choice where true", lambda values: bool(values[condition].any())),
        Case("branch", "the choice where false", lambda values: not values[condition].all()),
    ]
    return Site(node, [condition], cases)


def _suppression(node: Node) -> Site:
    if node.op == op_roles.DETECTION:
        count = node.outputs[-1]
        return Site(node, [count], [Case("suppression", "a detection", lambda values: bool(values[count].any()))])
    watched = [tensor for tensor in node.inputs[1:] + node.outputs if tensor is not ABSENT and tensor.data is None]
    return Site(node, watched, [Case("suppression", "the overlap limit", lambda values: _suppressed(node, values))])


def _suppressed(node: Node, values: Values) -> bool:
    """Return whether overlap dropped a box, or lowered its score, that the score threshold alone would have kept."""
    most, least = (value_of(t, values).item() if t is not ABSENT else None for t in (node.input(2), node.input(4)))
    for scores, kept in _by_class(node, values):
        passing = np.sort(scores[scores > (-np.inf if least is None else least)])[::-1][: most or 0]
        if not np.array_equal(passing, np.sort(kept)[::-1]):
            return True
    return False


def _by_class(node: Node, values: Values) -> Iterator[tuple[Array, Array]]:
    """Yield, for each class, all scores and the scores of the boxes that were kept."""
    scores, selected = value_of(node.input(1), values), values[node.output]
    if node.op == "NonMaxSuppression":
        for batch, label in np.unique(selected[:, :2], axis=0):
            own = selected[(selected[:, 0] == batch) & (selected[:, 1] == label), 2]
            yield scores[batch, label], scores[batch, label, own]
    else:
        count = int(values[node.outputs[-1]].item())
        yield scores, values[node.outputs[1]][:count] if node.op.endswith("V5") else scores[selected[:count]]
