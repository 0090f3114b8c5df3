"""The `auto_pad` windows that ONNX Runtime refuses or misplaces, and the explicit pads that mean the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from padconv.formats import op_roles
from padconv.runtimes import arithmetic
from padconv.schemas.graph import Node
from padconv.schemas.model import Model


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
