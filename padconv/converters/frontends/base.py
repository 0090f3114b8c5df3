"""Turn a file's operators into IR operators, one handler at a time, and collect what blocks that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from padconv.converters.ir.builder import Builder
from padconv.converters.ir.context import Context
from padconv.schemas.errors import InvalidInputError, InvalidNodeError, Refusals, UnsupportedError
from padconv.schemas.graph import ABSENT, Graph, Node, Tensor


def adopt_name(result: Tensor, name: str) -> None:
    """Name a new tensor after the one that it stands for. So too its other layout, which may be all that survives."""
    while name and not result.name and result is not ABSENT:
        result.name = name
        if result.producer is None or result.op not in ("Transpose", "Requantize"):
            return
        result = result.producer.inputs[0]


class Frontend(Builder):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.values: dict[Tensor, Tensor] = {ABSENT: ABSENT}  # the IR tensor for each of the file's
        self.source = Node("", [], [])  # the file's node that is being translated
        self.depth = 0

    def knows(self, op: str) -> bool:
        raise NotImplementedError

    def check(self, node: Node, inputs: list[Tensor]) -> None:
        """Raise InvalidInputError if the node is not what its handler may take for granted."""

    def translate(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def explain(self, node: Node) -> str:
        """Why an operator has no handler, where there is more to say than that."""
        return ""

    def nested(self) -> Self:
        inner = super().nested()
        inner.depth += 1
        return inner

    def value(self, tensor: Tensor) -> Tensor:
        if tensor not in self.values:
            self.values[tensor] = Tensor.constant(tensor.data, quant=tensor.quant, name=tensor.name)
        return self.values[tensor]

    def main(self, graph: Graph) -> Graph:
        inputs = [tensor.like() for tensor in graph.inputs]
        return Graph(inputs, self.nodes, self.inline(graph, inputs, progress=True), graph.name)

    def inline(self, graph: Graph, arguments: Sequence[Tensor], progress: bool = False) -> list[Tensor]:
        """Translate a graph's nodes here, with these tensors for its inputs."""
        if len(arguments) != len(graph.inputs):
            raise InvalidInputError(f"its subgraph takes {len(graph.inputs)} inputs, and is given {len(arguments)}")
        self.values.update(zip(graph.inputs, arguments))
        outer = self.source, self.label
        refusals = Refusals()
        lost: set[Tensor] = set()  # results that could not be computed
        for index, node in enumerate(graph.nodes):
            if progress and index % 256 == 0:
                self.context.progress("reading operators", index / len(graph.nodes))
            self.source, self.label = node, node.label
            if lost and any(t in lost for t in node.reads()):
                inner = [n for subgraph in node.subgraphs() for n in subgraph.walk()]
                for unknown in (n for n in [node, *inner] if not self.knows(n.op)):
                    refusals.add(UnsupportedError(self.explain(unknown)), unknown.op, unknown.label)
                lost.update(t for t in node.outputs if t is not ABSENT)
                continue
            try:
                self._step(node)
            except UnsupportedError as error:
                refusals.add(error, node.op, node.label)
                lost.update(t for t in node.outputs if t is not ABSENT)
        self.source, self.label = outer
        refusals.raise_if_any()
        return [self.value(tensor) for tensor in graph.outputs]

    def _step(self, node: Node) -> None:
        try:
            inputs = [self.value(tensor) for tensor in node.inputs]
            self.check(node, inputs)
            results = self.translate(node, inputs)
        except InvalidNodeError:  # from a subgraph
            raise
        except InvalidInputError as error:
            raise InvalidNodeError(f"node '{node.label}' ({node.op}): {error}") from error
        for index, tensor in enumerate(node.outputs):
            if tensor is ABSENT:
                continue
            if index >= len(results):
                raise UnsupportedError(f"its output {index} is not supported")
            adopt_name(results[index], tensor.name)
            self.values[tensor] = results[index]
