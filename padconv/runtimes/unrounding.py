"""Layers that round their float inputs to 8 bits at run time, and the float layers that they approximate.

Each kernel set rounds in its own way, by about 1% of a result, which would hide any smaller fault. So such a model is
compared in its unrounded form, and how far the file is from that form is checked apart.
"""

from __future__ import annotations

import copy

import numpy as np

from padconv.formats import op_roles
from padconv.runtimes import arithmetic
from padconv.runtimes.workarounds import expand, undeclared
from padconv.schemas.graph import ABSENT, FLOAT, Array, Graph, Node, Tensor
from padconv.schemas.model import Model

NOTE = "its activations unrounded, since each runtime rounds them at run time in its own way"
_FLOAT32_ACCURACY = 1  # as MatMulNBits' accuracy_level
_FLOAT_FORMS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_LSTM_INPUTS = 8  # the standard's; the scales and zero points of both weights follow


def unround(model: Model) -> dict[Node, Node]:
    """Change such layers in place. Returns each, with a copy of what it was."""
    changes = [_float_weights] if model.format == "tflite" else [_full_accuracy, _float_lstm]
    originals = {}
    for node in model.graph.walk():
        original = copy.copy(node)
        if any(change(node) for change in changes):
            originals[node] = original
    return originals


def _float_weights(node: Node) -> bool:
    if node.op not in op_roles.WEIGHTED or op_roles.data_input(node).stored != FLOAT:
        return False
    before, node.inputs = node.inputs, [_dequantized(tensor) for tensor in node.inputs]
    return before != node.inputs


def _dequantized(tensor: Tensor) -> Tensor:
    if tensor.quant is None or tensor.data is None:
        return tensor
    return Tensor.constant(arithmetic.dequantize(tensor.data, tensor.quant), FLOAT, name=f"{tensor.name}/float")


def _full_accuracy(node: Node) -> bool:
    if node.op != "com.microsoft.MatMulNBits" or node.attrs.get("accuracy_level", 0) <= _FLOAT32_ACCURACY:
        return False
    node.attrs = node.attrs | {"accuracy_level": _FLOAT32_ACCURACY}
    return True


def _float_lstm(node: Node) -> bool:
    if node.op != "com.microsoft.DynamicQuantizeLSTM":
        return False
    inputs = [node.input(index) for index in range(_LSTM_INPUTS)]
    for index, scale_at in ((1, _LSTM_INPUTS), (2, _LSTM_INPUTS + 2)):
        stored, scale, zero = node.input(index).data, node.input(scale_at).data, node.input(scale_at + 1).data
        if stored is None or scale is None or zero is None or stored.ndim != 3:
            return False
        if scale.shape != zero.shape or scale.shape not in (stored.shape[:1], stored.shape[::2]):
            return False
        by_direction = (len(stored), 1, -1)
        real = (stored.astype(FLOAT) - zero.reshape(by_direction)) * scale.reshape(by_direction)
        inputs[index] = Tensor.constant(np.ascontiguousarray(real.transpose(0, 2, 1)), FLOAT)
    node.op, node.inputs = "LSTM", inputs
    return True


def rounds_explicitly(graph: Graph) -> bool:
    """Whether a model spells out its rounding, so that it can match another's step for step."""
    return any(node.op in ("DynamicQuantizeLinear", "Round", "ROUND") for node in graph.walk())


def unround_integer_products(model: Model) -> bool:
    """Multiply the unrounded input where ONNX has DynamicQuantizeLinear, an integer product and a cast to float."""
    users = {tensor: nodes for graph in model.graph.graphs() for tensor, nodes in graph.users().items()}

    def replacement(node: Node) -> list[Node] | None:
        if node.op not in _FLOAT_FORMS or node.output in model.graph.outputs:
            return None
        only_cast = {reader.op for reader in users.get(node.output, ())} == {"Cast"}
        return _float_product(node) if only_cast else None

    return expand(model, replacement)


def _float_product(node: Node) -> list[Node] | None:
    rounding, weights = node.input(0).producer, _centred_weights(node)
    if rounding is None or rounding.op != "DynamicQuantizeLinear" or weights is None:
        return None
    if node.input(2) is not rounding.outputs[-1]:
        return None
    steps = Node("Div", [rounding.inputs[0], rounding.outputs[1]], [undeclared()])
    node.output.dtype = FLOAT
    product = Node(_FLOAT_FORMS[node.op], [steps.output, Tensor.constant(weights)], node.outputs, node.attrs, node.name)
    return [steps, product]


def _centred_weights(node: Node) -> Array | None:
    stored, zero = node.input(1).data, node.input(3)
    if stored is None or zero is ABSENT:
        return None if stored is None else stored.astype(FLOAT)
    if zero.data is None or zero.data.ndim > 1:
        return None
    along = (-1,) + (1,) * (stored.ndim - 1) if node.op == "ConvInteger" else (-1,)
    return np.asarray(stored.astype(FLOAT) - zero.data.reshape(along))
