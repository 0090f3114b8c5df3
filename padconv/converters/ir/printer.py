"""A graph as text, one line for each node."""

from __future__ import annotations

from collections.abc import Iterator

from padconv.schemas.graph import ABSENT, Graph, Node, Tensor
from padconv.schemas.quantization import Quantization

_SHOWN_VALUES = 8


def graph_lines(graph: Graph) -> list[str]:
    return list(_Printer().graph(graph, ""))


class _Printer:
    def __init__(self) -> None:
        self.numbers: dict[Tensor, int] = {}

    def graph(self, graph: Graph, indent: str) -> Iterator[str]:
        yield f"{indent}graph({', '.join(map(self._declared, graph.inputs))}):"
        for node in graph.nodes:
            yield f"{indent}  {self._node(node)}"
            for inner in node.subgraphs():
                yield from self.graph(inner, f"{indent}    ")
        yield f"{indent}  return {', '.join(map(self._used, graph.outputs))}"

    def _node(self, node: Node) -> str:
        attrs = [f"{key}={_attribute(value)}" for key, value in node.attrs.items() if not isinstance(value, Graph)]
        call = f"{node.op}({', '.join([*map(self._used, node.inputs), *attrs])})"
        line = f"{', '.join(map(self._declared, node.outputs))} = {call}"
        return f"{line}  # {node.name}" if node.name else line

    def _used(self, tensor: Tensor) -> str:
        if tensor is ABSENT:
            return "_"
        if tensor.data is None:
            return f"%{self.numbers.setdefault(tensor, len(self.numbers))}"
        if tensor.data.size <= _SHOWN_VALUES and not tensor.quant:
            return str(tensor.data.tolist())
        return f"const {_type(tensor)}"

    def _declared(self, tensor: Tensor) -> str:
        return f"{self._used(tensor)}: {_type(tensor)}"


def _type(tensor: Tensor) -> str:
    plain = f"{tensor.stored}{list(tensor.shape)}"
    return f"{plain} {_attribute(tensor.quant)}" if tensor.quant else plain


def _attribute(value: object) -> str:
    if not isinstance(value, Quantization):
        return str(value)
    if value.scale.size > 1:
        return f"<{value.scale.size} scales>"
    return f"<scale {value.step:.4g}, zero point {value.zero_point.flat[0]}>"
