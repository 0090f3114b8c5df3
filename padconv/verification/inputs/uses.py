"""What the operators after a tensor do with its values, which limits the values that it may be fed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from padconv.formats import op_roles
from padconv.runtimes.facts import is_half
from padconv.schemas.graph import Graph, Node, Tensor, name_set
from padconv.verification.inputs import operands

# The magnitude of these operators' results does not depend on that of their inputs.
_BOUNDED = (
    operands.EQUALITIES
    | operands.ORDERINGS
    | operands.REMAINDERS
    | op_roles.SHAPE_READERS
    | op_roles.SELECTORS
    | name_set("Sigmoid Tanh Softmax ArgMax ArgMin Sign TopK LOGISTIC TANH SOFTMAX ARG_MAX ARG_MIN SIGN TOPK_V2")
)
_WITHOUT_SIZES = name_set("Loop WHILE LSTM GRU RNN NonMaxSuppression")  # their size operands are mixed with data
_NARROW_INTEGERS = name_set("int8 uint8 int16 uint16 uint32 uint64")


class Uses:
    """Follows the tensors of `nodes`, which may be of both models, into and out of subgraphs.

    `sizes`, `indices`, `narrow_casts` and `halves` hold the tensors whose magnitude flows into such an operand.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._nodes = list(Graph(nodes=list(nodes)).walk())
        self._producers = {tensor: node for node in self._nodes if not node.subgraphs() for tensor in node.outputs}
        self.users = Graph(nodes=self._nodes).users()
        self.passed_to: dict[Tensor, list[Tensor]] = {}
        self._passed_from: dict[Tensor, list[Tensor]] = {}
        for node in self._nodes:
            for result, source in _across_subgraphs(node):
                self._passed_from.setdefault(result, []).append(source)
                self.passed_to.setdefault(source, []).append(result)
        self.sizes = self._into(_size_operands)  # large values would make a result huge, or a loop long
        self.indices = self._into(_index_operands)  # large values would be out of range
        self.narrow_casts = self._into(_narrowed_operands)  # large floats would cast to undefined integers
        self.halves = self._into(_half_operands)  # large values would overflow float16

    def _into(self, operands_of: Callable[[Node], Iterable[Tensor]]) -> set[Tensor]:
        pending = [tensor for node in self._nodes for tensor in operands_of(node) if tensor.data is None]
        found = set(pending)
        for tensor in pending:
            new = [source for source in self._sources(tensor) if source not in found]
            found.update(new)
            pending += new
        return found

    def _sources(self, tensor: Tensor) -> list[Tensor]:
        node = self._producers.get(tensor)
        if node is None or node.op in _BOUNDED:
            return self._passed_from.get(tensor, [])
        return [x for place, x in enumerate(node.inputs) if x.data is None and not operands.is_index(node, place)]


def _index_operands(node: Node) -> list[Tensor]:
    return [node.input(place) for place in operands.index_positions(node)]


def _narrowed_operands(node: Node) -> list[Tensor]:
    return node.inputs[:1] if node.op in operands.CASTS and operands.cast_type(node) in _NARROW_INTEGERS else []


def _half_operands(node: Node) -> list[Tensor]:
    if node.op in operands.CASTS and "float16" in operands.cast_type(node):
        return node.inputs[:1]
    return [tensor for tensor in node.inputs if is_half(tensor)]


def _size_operands(node: Node) -> Iterator[Tensor]:
    if node.op not in _WITHOUT_SIZES:
        for place, tensor in enumerate(node.inputs):
            if tensor.data is None and (operands.is_size(node, place) or operands.is_axis(node, place)):
                yield tensor
    elif node.op in ("Loop", "WHILE"):
        test: Graph = node.attrs["body" if node.op == "Loop" else "cond_graph"]
        yield from (tensor for each in test.needed(test.outputs[:1]) for tensor in each.inputs)
        if node.op == "Loop":
            yield node.input(0)


def _across_subgraphs(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield pairs of a tensor and the tensor that feeds it across a subgraph's boundary."""
    for inner in node.subgraphs():
        # A node's inputs and outputs line up with its subgraph's when both are counted from the end.
        yield from zip(reversed(inner.inputs), reversed(node.inputs))
        yield from zip(reversed(node.outputs), reversed(inner.outputs))
    if node.op == "Loop":
        yield from zip(node.attrs["body"].inputs[1:], node.attrs["body"].outputs)
    elif node.op == "WHILE":
        for inner in node.subgraphs():
            yield from zip(inner.inputs, node.attrs["body_graph"].outputs)
