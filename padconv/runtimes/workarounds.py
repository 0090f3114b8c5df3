"""Where a runtime departs from its format's standard, rewrite the model to a form that means the same and runs right.

Each rewrite changes the model in place, and returns what to tell the user, or None if it had nothing to change.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from padconv.formats import op_roles
from padconv.runtimes import arithmetic
from padconv.schemas.graph import ABSENT, FLOAT, Node, Tensor
from padconv.schemas.model import Model


def _float_weights(model: Model) -> str | None:
    """Given float activations, LiteRT rounds them to 8 bits at run time, and each kernel set does so differently."""
    changed = False
    for node in model.graph.walk():
        if node.op not in op_roles.WEIGHTED or op_roles.data_input(node).stored != FLOAT:
            continue
        for index, weights in enumerate(node.inputs):
            if weights.quant and weights.data is not None:
                real = arithmetic.dequantize(weights.data, weights.quant)
                node.inputs[index] = Tensor.constant(real, name=f"{weights.name}/float")
                changed = True
    return "its weights dequantised, since LiteRT would round the activations at run time" if changed else None


def _pad_opset_2(model: Model) -> str | None:
    pads = [node for node in model.graph.walk() if node.op == "Pad" and "paddings" in node.attrs]
    if not pads:
        return None
    for node in pads:
        node.attrs["pads"] = node.attrs.pop("paddings")
    model.opsets[""] = 2
    return "Pad at opset 2, since ONNX Runtime has no kernel for opset 1"


def _unsigned_weights(model: Model) -> str | None:
    """Without VNNI, ONNX Runtime's products of uint8 and int8 saturate at 16 bits."""
    mixed = [node for node in model.graph.walk() if _mixes_signs(node)]
    for node in mixed:
        zero_at = op_roles.WEIGHTS_ZERO_POINT_AT[node.op]
        node.inputs += [ABSENT] * (zero_at + 1 - len(node.inputs))
        for index in (op_roles.WEIGHTS_AT.get(node.op, 1), zero_at):
            data = node.inputs[index].data
            signed = np.zeros((), np.int8) if data is None else data
            node.inputs[index] = Tensor.constant(signed.view(np.uint8) ^ np.uint8(128))
    return "its int8 weights shifted to uint8, since ONNX Runtime's mixed kernels can overflow" if mixed else None


def _mixes_signs(node: Node) -> bool:
    if node.op not in op_roles.WEIGHTS_ZERO_POINT_AT:
        return False
    x, weights = node.input(0), op_roles.weights_input(node)
    zero = node.input(op_roles.WEIGHTS_ZERO_POINT_AT[node.op])
    unsigned_data = x.op == "DynamicQuantizeLinear" or np.uint8 in (x.dtype, node.input(2).dtype)
    constant = weights.data is not None and (zero is ABSENT or zero.data is not None)
    return unsigned_data and constant and weights.dtype == np.int8


def rewrite(model: Model) -> list[str]:
    rewrites = [_float_weights] if model.format == "tflite" else [_pad_opset_2, _unsigned_weights]
    return [note for change in rewrites if (note := change(model))]


@dataclass(frozen=True)
class AutoPad:
    """An ONNX window whose pads are left to the runtime."""

    node: Node
    mode: str
    extents: list[int]  # of the dilated kernel
    strides: list[int]
    output_padding: list[int]

    def make_explicit(self, shapes: Mapping[str, Sequence[int | None]]) -> None:
        """Replace `auto_pad` by the pads that the standard gives it for these sizes, if they are known."""
        attrs = self.node.attrs
        if self.node.op == "ConvTranspose":
            axes = zip(self.extents, self.strides, self.output_padding)
            before, after, extra = zip(*(arithmetic.same_crops(*axis, self.mode) for axis in axes))
            attrs["output_padding"] = list(extra)
        else:
            sizes = [n for n in shapes.get(self.node.inputs[0].name, ())[2:] if n is not None]
            if max(self.strides) == 1:
                sizes = self.extents  # any size has the same pads
            if len(sizes) != len(self.extents):
                return
            axes = zip(sizes, self.extents, self.strides)
            before, after = zip(*(arithmetic.same_pads(*axis, self.mode) for axis in axes))
        attrs["pads"] = [*before, *after]
        attrs.pop("auto_pad", None)
        attrs.pop("ceil_mode", None)


def misread_windows(model: Model) -> list[AutoPad]:
    """The `auto_pad` windows that ONNX Runtime refuses or misplaces."""
    found = (_misread(node) for node in model.graph.nodes if node.op in op_roles.ONNX_WINDOWS)
    return [window for window in found if window]


def _misread(node: Node) -> AutoPad | None:
    attrs = node.attrs
    if attrs.get("auto_pad") not in ("SAME_UPPER", "SAME_LOWER") or attrs.get("output_shape"):
        return None
    declared = attrs.get("kernel_shape") or op_roles.weights_shape(node)[2:]
    kernel = [k for k in declared if isinstance(k, int)]
    rank = len(declared)
    strides = list(attrs.get("strides") or [1] * rank)
    dilations = list(attrs.get("dilations") or [1] * rank)
    output_padding = list(attrs.get("output_padding") or [0] * rank)
    if not rank or any(len(values) != rank for values in (kernel, strides, dilations, output_padding)):
        return None  # the runtime will say what is wrong with it
    if min(kernel + strides + dilations) < 1:
        return None
    extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
    skips_cells = any(extent < stride for extent, stride in zip(extents, strides))
    dilated = max(dilations) > 1 and node.op != "ConvTranspose"
    if skips_cells or dilated or any(output_padding):
        return AutoPad(node, attrs["auto_pad"], extents, strides, output_padding)
    return None
