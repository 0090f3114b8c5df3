"""Take the run-time rounding out of a dynamically quantised ONNX model, so that it can be quantised anew."""

from __future__ import annotations

import numpy as np

from padconv.schemas.graph import FLOAT, Graph, Node, Tensor

_FLOAT_FORMS = {"MatMulInteger": ("MatMul", -1), "ConvInteger": ("Conv", 0)}  # and the axis of the weights' channels


def remove_dynamic_rounding(graph: Graph) -> bool:
    """`graph` holds ONNX's own operators. Each such input is taken as it is, with a scale of one."""
    users, nodes, changed = graph.users(), [], False
    unrounded: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if node.op == "DynamicQuantizeLinear" and _feeds_only_layers(node, users, graph):
            stored, scale, _ = node.outputs
            unrounded[stored], changed = node.inputs[0], True
            nodes.append(Node("Identity", [Tensor.constant(1, FLOAT)], [scale], name=node.name))
        elif node.op in _FLOAT_FORMS and node.inputs[0] in unrounded:
            nodes += _in_float(node, unrounded[node.inputs[0]])
        else:
            nodes.append(node)
    graph.nodes = nodes
    return changed


def _feeds_only_layers(node: Node, users: dict[Tensor, list[Node]], graph: Graph) -> bool:
    if len(node.outputs) != 3 or not set(node.outputs).isdisjoint(graph.outputs):
        return False
    stored, _, zero = node.outputs
    for layer in users.get(stored, []) + users.get(zero, []):
        if layer.op not in _FLOAT_FORMS or (layer.input(0), layer.input(2)) != (stored, zero):
            return False
        if layer.inputs[1].data is None or layer.output in graph.outputs:
            return False
        if any(reader.op != "Cast" for reader in users.get(layer.output, ())):
            return False
    return True


def _in_float(layer: Node, x: Tensor) -> list[Node]:
    op, axis = _FLOAT_FORMS[layer.op]
    stored, zero = layer.inputs[1], layer.input(3)
    ones = Tensor.constant(np.ones(zero.size or 1), FLOAT)
    weights = Tensor(FLOAT, stored.shape)
    layer.output.dtype = FLOAT
    return [
        Node("DequantizeLinear", [stored, ones, zero], [weights], {"axis": axis}, layer.name),
        Node(op, [x, weights], layer.outputs, layer.attrs, layer.name),
    ]
