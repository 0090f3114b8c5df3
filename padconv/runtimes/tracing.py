"""Look inside a model: read its inner tensors, and feed its operators other values than it computed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from padconv.formats import op_roles
from padconv.schemas.graph import ABSENT, Array, Graph, Node, SymbolicDim, Tensor
from padconv.verification.side import Side, Values, reading


class Tracer:
    def __init__(self, side: Side) -> None:
        self.side, self.graph = side, side.graph
        self.order = {node: index for index, node in enumerate(side.graph.nodes)}
        self.users = side.graph.users()
        self.tensors = self._comparable()
        self.copy: tuple[frozenset[Tensor], dict[Tensor, Tensor], Graph] | None = None

    def _comparable(self) -> list[Tensor]:
        """The inner tensors worth comparing. A clip counts as part of the operator before it, as in TFLite.

        In ONNX, a quantised tensor stands for the floats on either side of it.
        """
        found, unsized = [], set[Tensor]()
        for node in self.graph.needed(self.graph.outputs):
            if node.op in op_roles.SELECTORS or not unsized.isdisjoint(node.reads()):
                unsized.update(t for t in node.outputs if t is not ABSENT)
                continue
            for tensor in node.outputs:
                readers = [reader.op for reader in self.users.get(tensor, ())]
                shadow = node.op in op_roles.DEQUANTIZERS or (bool(readers) and set(readers) <= op_roles.QUANTIZERS)
                unclipped = set(readers) <= op_roles.CLIPS and node.op not in op_roles.PADS
                if tensor in self.side.varying and tensor is not ABSENT and not unclipped:
                    numeric = not self.side.lite or tensor.dtype.kind == "f"
                    if numeric and (self.side.lite or not shadow or tensor in self.side.quants):
                        found.append(tensor)
        return found

    def deciding_sizes(self) -> set[Tensor]:
        """The tensors on whose values the size of a later one depends."""
        found: set[Tensor] = set()
        for node in reversed(self.graph.nodes):
            if node.op not in op_roles.SHAPE_READERS and not found.isdisjoint(node.outputs):
                found.update(node.reads())
            if node.op in op_roles.SIZED_BY:
                found.update(node.inputs[op_roles.SIZED_BY[node.op] :])
        return found & self.side.varying

    def holds_values(self, tensor: Tensor, value: object) -> bool:
        """Sizes, indices and flags are never replaced: they follow exactly from what is."""
        return (
            isinstance(value, np.ndarray) and value.size > 0 and (value.dtype.kind == "f" or tensor in self.side.quants)
        )

    def run(self, samples: Sequence[Values], forced: Sequence[Values] = ()) -> list[Values]:
        """Every comparable tensor and output. Whatever reads a tensor in `forced` gets the value from there."""
        first = forced[0] if forced else {}
        if self.copy is None or self.copy[0] != first.keys():
            ports = {tensor: self.port(tensor, value) for tensor, value in first.items()}
            outputs = list(dict.fromkeys(self.graph.outputs + self.tensors))
            for tensor in outputs if not self.side.lite else ():
                tensor.ranked &= tensor.producer is None  # what a file declares of its inner shapes is often stale
            self.copy = (
                frozenset(first),
                ports,
                reading(self.graph, ports, [*self.graph.inputs, *ports.values()], outputs),
            )
        _, ports, graph = self.copy
        feeds = [
            s | {ports[t]: value for t, value in f.items()} for s, f in zip(samples, forced or [{}] * len(samples))
        ]
        return [sample | found for sample, found in zip(samples, self.side.run_graph(graph, feeds))]

    def port(self, tensor: Tensor, value: Array) -> Tensor:
        """An input that can take a tensor's place."""
        port = replace(tensor.like(), name=f"{tensor.name}/given", ranked=True)
        if not self.side.lite:
            port.dtype, port.shape = value.dtype, tuple(SymbolicDim() for _ in value.shape)
        return port

    def segment(self, tensor: Tensor, known: Collection[Tensor]) -> tuple[list[Node], list[Tensor]]:
        """The nodes that compute a tensor from the nearest `known` ones and inputs, and which those are."""
        nodes, start, pending, seen = set[Node](), [], [tensor], {tensor}
        for current in pending:
            node = current.producer
            if node is None or node not in self.order or (current is not tensor and current in known):
                start.append(current)
                continue
            nodes.add(node)
            new = [t for t in dict.fromkeys(node.reads()) if t in self.side.varying and t not in seen]
            seen.update(new)
            pending += new
        return sorted(nodes, key=self.order.__getitem__), start
