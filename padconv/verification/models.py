"""One of the two models of a comparison: the facts about it, its runner, and what messages call it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property

from padconv.formats import op_roles
from padconv.formats.quant_params import find_quant_params
from padconv.formats.source import Source
from padconv.runtimes.dataflow import Dataflow
from padconv.runtimes.facts import ModelFacts, is_half
from padconv.runtimes.runner import Runner
from padconv.runtimes.tracing import Tracer
from padconv.schemas.graph import Graph, Node, Tensor, name_set
from padconv.schemas.model import Model

_BOUNDS = name_set("Min Max MINIMUM MAXIMUM")
_STEEP = name_set("Div Reciprocal Log Sqrt LpNormalization DIV LOG SQRT RSQRT L2_NORMALIZATION")


def _is_clip(node: Node) -> bool:
    return node.op in op_roles.CLIPS or (
        node.op in _BOUNDS and any(tensor.size == 1 for tensor in node.inputs if tensor.data is not None)
    )


class ComparedModel(ModelFacts):
    runner: Runner
    float_products = False  # whether its segments run ONNX's dynamically quantised products in float

    def __init__(
        self,
        name: str,
        source: Source,
        model: Model,
        signature: str | None,
        outputs: Sequence[str] = (),
        for_engine: bool = False,
    ) -> None:
        super().__init__(source, model, signature, outputs, for_engine)
        self.name = name

    def __str__(self) -> str:
        return self.name

    @cached_property
    def flow(self) -> Dataflow:
        return Dataflow(self, self.float_products)

    @cached_property
    def tracer(self) -> Tracer:
        return Tracer(self.runner, self.flow)

    def with_graph(self, graph: Graph) -> ComparedModel:
        """Return this model with another form of its graph. Its runner still runs the whole file."""
        other = copy.copy(self)
        other.graph, other.quants, other._quant_of = graph, find_quant_params(graph, self.model.format), {}
        for cached in ("flow", "tracer", "coarse", "amplified"):
            vars(other).pop(cached, None)
        return other

    @cached_property
    def amplified(self) -> set[Tensor]:
        """The tensors that come before a root, a logarithm or a division, which make much of a tiny value."""
        steep = [node.input(op_roles.DIVISOR_AT.get(node.op, 0)) for node in self.flow.nodes if node.op in _STEEP]
        before = self.flow.part(self.flow.varying.intersection(steep), ())
        return {tensor for node in before.nodes for tensor in node.outputs}

    @cached_property
    def coarse(self) -> set[Tensor]:
        """The tensors that come after a rounding to 16 bits or fewer, so that two right models drift apart there."""
        return self.flow.after({node for node in self.flow.nodes if self._rounds_coarsely(node)})

    def _rounds_coarsely(self, node: Node) -> bool:
        inner = list(Graph(nodes=[node]).walk())
        tensors = [tensor for each in inner for tensor in (*each.inputs, *each.outputs)]
        if any(is_half(t) or (t.quant and (t.data is None or t.quant.block_size)) or t in self.quants for t in tensors):
            return True
        return any(each in self.flow.rounding_layers or each.op in op_roles.QUANTIZERS for each in inner)

    def is_final(self, tensor: Tensor) -> bool:
        """Return whether a segment may end at this tensor.

        A clip or a quantiser counts as part of the operator before it, since another model may have fused it.
        """
        flow = self.flow
        readers = flow.users.get(tensor, [])
        if not readers or tensor not in flow.producer or tensor in self.graph.outputs:
            return True
        if tensor not in self.quants and all(node.op in op_roles.QUANTIZERS for node in readers):
            return False
        behind = (flow.users.get(n.output, [n]) if n.op in op_roles.DEQUANTIZERS else [n] for n in readers)
        awaits_clip = all(_is_clip(node) for nodes in behind for node in nodes)
        return not awaits_clip or flow.producer[tensor].op in op_roles.PADS

    @cached_property
    def has_overflowing_kernels(self) -> bool:
        """Whether ONNX Runtime's optimiser fuses int8 weights into kernels that overflow on x86 without VNNI."""
        weights = (op_roles.weights_input(node).producer for node in self.graph.walk())
        stored = (node.input(0) for node in weights if node is not None and node.op in op_roles.DEQUANTIZERS)
        return not self.lite and bool(self.quants) and any(self.quants.get(t, t).dtype == "int8" for t in stored)
