"""On a graph of TFLite's own operators: keep LiteRT's GPU accelerator from merging operators that must stay apart.

A multiplication by one stands between them. It costs no pass over memory, as it joins the kernel before it.
"""

from __future__ import annotations

from padconv.converters.ops.common.windows import is_never_negative
from padconv.converters.passes.manager import Pass
from padconv.schemas.graph import FLOAT, INT32, Graph, Node, Tensor


def _times_one(x: Tensor, result: Tensor, name: str) -> Node:
    return Node("MUL", [x, Tensor.constant(1, FLOAT)], [result], {}, name)


def _swallows_pad(node: Node, x: Tensor) -> bool:
    """A pool takes the PAD before it for its own padding, which has no zeros. An ADD then forgets to broadcast."""
    pad = x.producer
    if pad is None or pad.op != "PAD" or x.stored != FLOAT:
        return False
    if node.op == "MAX_POOL_2D":
        amounts = pad.inputs[1].value[1:3].max(axis=1)
        sees_input = amounts[0] < node.attrs["filter_height"] and amounts[1] < node.attrs["filter_width"]
        return not (sees_input and is_never_negative(pad.inputs[0]))
    return node.op == "AVERAGE_POOL_2D" or (node.op == "ADD" and node.inputs[0].shape != node.inputs[1].shape)


def _separate(graph: Graph) -> None:
    """It also merges an operator into its only reader if its result is an output, which then has the wrong values."""
    read = {x for node in graph.nodes for x in node.inputs}
    outputs, inner, nodes = set(graph.outputs), dict[Tensor, Tensor](), []
    for node in graph.nodes:
        node.inputs = [inner.get(x, x) for x in node.inputs]
        for index, x in enumerate(node.inputs):
            if _swallows_pad(node, x):
                nodes.append(_times_one(x, Tensor(FLOAT, x.shape), node.name))
                node.inputs[index] = nodes[-1].output
        nodes.append(node)
        for index, y in enumerate(node.outputs):
            if y in outputs and y in read and y.stored == FLOAT and y.rank:
                node.outputs[index] = inner[y] = Tensor(FLOAT, y.shape, producer=node)
                nodes.append(_times_one(inner[y], y, node.name))
    graph.nodes = nodes


def _reduce_to_scalars(graph: Graph) -> None:
    """A RESHAPE to rank 0 fails the whole model. SQUEEZE is left to the processor."""
    for node in graph.nodes:
        if node.op == "RESHAPE" and node.output.rank == 0:
            x = node.inputs[0]
            if x.stored in (FLOAT, INT32) and x.rank:
                node.op, node.inputs = "REDUCE_MAX", [x, Tensor.constant(range(x.rank), INT32)]
            else:
                node.op, node.inputs = "SQUEEZE", [x]


PASSES = (
    Pass("keep operators from merging", lambda graph, _: _separate(graph)),
    Pass("reduce to scalars", lambda graph, _: _reduce_to_scalars(graph)),
)
