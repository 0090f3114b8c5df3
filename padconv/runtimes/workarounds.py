"""Where a runtime departs from its format's standard, rewrite the model to a form that means the same and runs right.

Each function changes the model in place, and returns what to tell the user, or None if it had nothing to change.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from padconv.formats import op_roles
from padconv.formats.padding import onnx_window
from padconv.schemas.graph import ABSENT, FLOAT, Node, Tensor
from padconv.schemas.model import Model
from padconv.schemas.window import WindowPadding

# The position of the weights, and of their zero point.
_INTEGER_PRODUCTS = {"MatMulInteger": (1, 3), "ConvInteger": (1, 3), "QLinearConv": (3, 5), "QLinearMatMul": (3, 5)}
_INTEGER_PRODUCTS["com.microsoft.QGemm"] = 3, 5


def _float_weights(model: Model) -> str | None:
    """Given float activations, LiteRT rounds them to 8 bits at run time, and each kernel set does so differently."""
    changed = False
    for node in model.graph.walk():
        if node.op in op_roles.WEIGHTED and op_roles.data_input(node).stored == FLOAT:
            for index, weights in enumerate(node.inputs):
                if weights.quant and weights.data is not None:
                    node.inputs[index], changed = Tensor.constant(weights.value, name=f"{weights.name}/float"), True
    return "its 8-bit weights dequantised, since LiteRT would round the activations at run time" if changed else None


def _pad_opset_2(model: Model) -> str | None:
    pads = [node for node in model.graph.walk() if node.op == "Pad" and "paddings" in node.attrs]
    for node in pads:
        node.attrs["pads"] = node.attrs.pop("paddings")
    if pads:
        model.opsets[""] = 2
    return "Pad at opset 2, since ONNX Runtime has no kernel for opset 1" if pads else None


def _unsigned_weights(model: Model) -> str | None:
    """Without VNNI, ONNX Runtime's products of uint8 and int8 saturate at 16 bits."""
    changed = False
    for node in (n for n in model.graph.walk() if n.op in _INTEGER_PRODUCTS):
        at, zero_at = _INTEGER_PRODUCTS[node.op]
        weights, zero, own_zero = node.input(at), node.input(zero_at), node.input(2)
        unsigned = node.input(0).op == "DynamicQuantizeLinear" or np.uint8 in (node.input(0).dtype, own_zero.dtype)
        if (
            unsigned
            and weights.data is not None
            and weights.dtype == np.int8
            and (zero is ABSENT or zero.data is not None)
        ):
            node.inputs += [ABSENT] * (zero_at + 1 - len(node.inputs))
            for index, values in (
                (at, weights.data),
                (zero_at, np.zeros((), np.int8) if zero.data is None else zero.data),
            ):
                node.inputs[index] = Tensor.constant(values.view(np.uint8) ^ np.uint8(128))
            changed = True
    return "its int8 weights shifted to uint8, since ONNX Runtime's mixed kernels can overflow" if changed else None


def rewrite(model: Model) -> list[str]:
    rewrites = [_float_weights] if model.format == "tflite" else [_pad_opset_2, _unsigned_weights]
    return [told for change in rewrites if (told := change(model))]


def misread_windows(model: Model) -> dict[Node, tuple[WindowPadding, list[int]]]:
    """The `auto_pad` windows that ONNX Runtime refuses or misplaces, each with its `output_padding`."""
    found = {}
    for node in model.graph.nodes if model.format == "onnx" else ():
        window = onnx_window(node)
        if window is None or window.rule == "explicit" or node.attrs.get("output_shape"):
            continue
        extra = list(node.attrs.get("output_padding", ()))
        sparse = any(window.extent(axis) < window.strides[axis] for axis in range(window.rank))
        if sparse or any(extra) or (max(window.dilations) > 1 and node.op != "ConvTranspose"):
            found[node] = window, extra
    return found


def resolve_window(
    node: Node, window: WindowPadding, extra: list[int], shapes: Mapping[str, Sequence[int | None]]
) -> None:
    """Replace `auto_pad` by the pads that the standard gives it for these sizes."""
    sizes = [n for n in shapes.get(node.inputs[0].name, ())[2:] if n is not None]
    if node.op == "ConvTranspose":
        crops = window.transposed_from_onnx([1] * window.rank, extra, ()).pads
        node.attrs["output_padding"] = [max(-after, 0) for _, after in crops]
        pads = [(before, max(after, 0)) for before, after in crops]
    elif len(sizes) == window.rank or max(window.strides) == 1:
        pads = [window.amounts(axis, n) for axis, n in enumerate(sizes if len(sizes) == window.rank else window.kernel)]
    else:
        return
    node.attrs["pads"] = window.with_pads(pads).onnx_pads()
    for key in ("auto_pad", "ceil_mode"):
        node.attrs.pop(key, None)
