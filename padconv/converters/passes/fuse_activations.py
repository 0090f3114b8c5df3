"""On a graph of TFLite's own operators: make each activation an option of the operator before it."""

from __future__ import annotations

from padconv.converters import core
from padconv.schemas.graph import Graph

_CODES = {"RELU": 1, "RELU_N1_TO_1": 2, "RELU6": 3}
_FUSING = core.names(
    "CONV_2D DEPTHWISE_CONV_2D CONV_3D TRANSPOSE_CONV FULLY_CONNECTED ADD SUB MUL DIV MAX_POOL_2D AVERAGE_POOL_2D"
)


def fuse_activations(graph: Graph) -> None:
    for inner in graph.graphs():
        users, outputs, nodes = inner.users(), set(inner.outputs), []
        for node in inner.nodes:
            x = node.input(0)
            maker = x.producer
            fusing = maker is not None and maker.op in _FUSING and not maker.attrs.get("fused_activation_function")
            if (
                maker
                and fusing
                and node.op in _CODES
                and len(users[x]) == 1
                and x not in outputs
                and x.quant == node.output.quant
            ):
                maker.attrs = maker.attrs | {"fused_activation_function": _CODES[node.op]}
                maker.outputs, node.output.producer = node.outputs, maker
            else:
                nodes.append(node)
        inner.nodes = nodes
