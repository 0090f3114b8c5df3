"""Look inside a model: read its inner tensors, and feed its operators other values than it computed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from padconv.formats import op_roles
from padconv.runtimes.runner import Runner, forget_declared_shapes, rewired
from padconv.runtimes.session import Values
from padconv.schemas.graph import ABSENT, Array, Graph, Node, SymbolicDim, Tensor


class Tracer:
    """Reads `tensors`, or by default those that are worth comparing with another model's."""

    def __init__(self, runner: Runner, tensors: Sequence[Tensor] | None = None) -> None:
        self.runner, self.facts, self.graph = runner, runner.facts, runner.facts.graph
        self.order = {node: index for index, node in enumerate(self.graph.nodes)}
        self.users = self.graph.users()
        self.tensors = self._comparable() if tensors is None else list(tensors)
        self._copies: dict[frozenset[Tensor], tuple[Graph, dict[Tensor, Tensor]]] = {}  # by the tensors replaced

    def _comparable(self) -> list[Tensor]:
        nodes = self.graph.needed(self.graph.outputs)
        return [tensor for node in nodes for tensor in node.outputs if self._is_comparable(tensor, node)]

    def _is_comparable(self, tensor: Tensor, producer: Node) -> bool:
        """A clip counts as part of the operator before it, as in TFLite.

        In ONNX, a quantised tensor stands for the floats on either side of it.
        """
        readers = {reader.op for reader in self.users.get(tensor, ())}
        awaits_clip = self._real_readers(tensor) <= op_roles.CLIPS and producer.op not in op_roles.PADS
        if tensor is ABSENT or tensor not in self.facts.varying or self.facts.is_sized_by_values(tensor):
            return False
        if awaits_clip:
            return False
        if self.facts.lite:
            return tensor.dtype.kind == "f"
        beside_quantized = producer.op in op_roles.DEQUANTIZERS or (bool(readers) and readers <= op_roles.QUANTIZERS)
        return not beside_quantized or tensor in self.facts.quants

    def _real_readers(self, tensor: Tensor) -> set[str]:
        """ONNX reads a quantised tensor through DequantizeLinear."""
        found = set()
        for reader in self.users.get(tensor, ()):
            dequantizes = reader.op in op_roles.DEQUANTIZERS and not self.facts.lite
            found |= {node.op for node in self.users.get(reader.output, [reader])} if dequantizes else {reader.op}
        return found

    def position(self, tensor: Tensor) -> int:
        """Where in the graph's order a tensor is computed. Inputs come first."""
        return -1 if tensor.producer is None else self.order.get(tensor.producer, -1)

    def deciding_sizes(self) -> set[Tensor]:
        """The tensors on whose values the size of a later one depends."""
        found: set[Tensor] = set()
        for node in reversed(self.graph.nodes):
            if node.op not in op_roles.SHAPE_READERS and not found.isdisjoint(node.outputs):
                found.update(node.reads())
            if node.op in op_roles.SIZED_BY:
                found.update(node.inputs[op_roles.SIZED_BY[node.op] :])
        return found & self.facts.varying

    def holds_values(self, tensor: Tensor, value: object) -> bool:
        """Sizes, indices and flags are never replaced: they follow exactly from what is."""
        if not isinstance(value, np.ndarray) or not value.size:
            return False
        return value.dtype.kind == "f" or tensor in self.facts.quants

    def run(self, samples: Sequence[Values], forced: Sequence[Values] = ()) -> list[Values]:
        """The inputs, `tensors` and outputs. Whatever reads a tensor in `forced` gets the value from there.

        `forced` has an entry for each sample, all with the same tensors.
        """
        forced = forced or [{} for _ in samples]
        graph, ports = self._traced_copy(forced[0])
        feeds = [
            sample | {ports[tensor]: value for tensor, value in given.items()} for sample, given in zip(samples, forced)
        ]
        return [sample | result for sample, result in zip(samples, self.runner.run_graph(graph, feeds))]

    def _traced_copy(self, forced: Values) -> tuple[Graph, dict[Tensor, Tensor]]:
        key = frozenset(forced)
        if key not in self._copies:
            ports = {tensor: self.port(tensor, value) for tensor, value in forced.items()}
            outputs = list(dict.fromkeys(self.graph.outputs + self.tensors))
            if not self.facts.lite:
                forget_declared_shapes(outputs)
            self._copies = {other: copy for other, copy in self._copies.items() if not other}
            self._copies[key] = rewired(self.graph, ports, [*self.graph.inputs, *ports.values()], outputs), ports
        return self._copies[key]

    def port(self, tensor: Tensor, value: Array) -> Tensor:
        """An input that can take a tensor's place."""
        port = replace(tensor.like(), name=f"{tensor.name}/given", ranked=True)
        if not self.facts.lite:
            port.dtype = value.dtype
            port.shape = tuple(SymbolicDim() for _ in value.shape)
        return port

    def segment(self, tensor: Tensor, known: Collection[Tensor]) -> tuple[list[Node], list[Tensor]]:
        """The nodes that compute a tensor from the nearest `known` ones and inputs, and which those are."""
        nodes: set[Node] = set()
        start: list[Tensor] = []
        pending, seen = [tensor], {tensor}
        for current in pending:
            node = current.producer
            if node is None or node not in self.order or (current is not tensor and current in known):
                start.append(current)
                continue
            nodes.add(node)
            new = [t for t in dict.fromkeys(node.reads()) if t in self.facts.varying and t not in seen]
            seen.update(new)
            pending += new
        return sorted(nodes, key=self.order.__getitem__), start
