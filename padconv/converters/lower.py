"""Core operators to TFLite operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np

from padconv.converters import core, registry
from padconv.converters.builder import Context, Length
from padconv.converters.target import Target
from padconv.schemas.graph import FLOAT, INT32, INT64, Graph, Node, Tensor
from padconv.schemas.quantization import Quantization

_NUMBERS = core.names("float32 int32 int64")
_BYTES = _NUMBERS | {"int8", "uint8"}
_COPIED = _BYTES | {"int16", "bool", "float16"}
# What LiteRT runs each core operator on. Any other type is widened; an operator that is not listed takes all.
KERNEL_TYPES: dict[str, frozenset[str]] = {
    **dict.fromkeys(core.UNARY - {"Not"} | core.SPATIAL, core.names("float32")),
    **dict.fromkeys(["Softmax", "LogSoftmax", "Gemm", "PRelu", "Atan2", "LayerNormalization"], core.names("float32")),
    **dict.fromkeys(core.COMPARISONS | core.REDUCTIONS, _NUMBERS),
    **dict.fromkeys(core.names("Add Sub Mul Div FloorDiv Mod Max Min Abs Neg Sign CumSum Range MatMul"), _NUMBERS),
    **dict.fromkeys(["ArgMax", "ArgMin", "TopK", "ScatterND", "ReverseSequence"], _NUMBERS),
    **dict.fromkeys(["Equal", "NotEqual", "NonZero"], _NUMBERS | {"bool"}),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _BYTES),
    **dict.fromkeys(["Concat", "Gather", "GatherND", "Pad", "Slice"], _COPIED),
    **dict.fromkeys(["BitwiseXor", "RightShift"], core.names("int8 uint8 int16 uint16 int32 uint32")),
    "Split": _BYTES | {"int16"},
    "Pow": core.names("float32 int32"),
    "Cast": _COPIED | {"float64", "uint16", "uint32", "bfloat16"},
}
# On sizes and indices, these stay in int32, which is what TFLite's operators take.
_NARROWS = core.MOVES - {"Pad"} | core.COMPARISONS | core.names("Add Sub Div FloorDiv Mod Max Min Range Where Cast")
_SMALL = 2**24


class Lowering(Target):
    table = registry.to_tflite
    runtime = "TFLite"

    def __init__(self, context: Context, half: bool, unsigned: bool) -> None:
        super().__init__(context, half)
        self.byte = np.dtype(np.uint8 if unsigned else np.int8)
        self.narrow: dict[Tensor, Tensor] = {}  # the int32 form of an int64 size or index

    def nested(self) -> Self:
        """A TFLite subgraph shares no tensor with the graph around it."""
        inner = super().nested()
        inner.values, inner.narrow = dict(self.values), {}
        return inner

    def kernel_types(self, node: Node) -> frozenset[str] | None:
        return KERNEL_TYPES.get(node.op)

    def storage(self, quant: Quantization, constant: bool) -> Quantization:
        return quant.stored_as(self.byte)

    def runs_quantised(self, node: Node) -> bool:
        return node.op in registry.INTEGER_KERNELS and registry.INTEGER_KERNELS[node.op](node)

    def in_float(self, node: Node) -> list[Tensor]:
        if any(t.quant and t.data is None for t in node.inputs) and any(t.quant for t in node.outputs):
            self.context.float_operators[node.op] = self.context.float_operators.get(node.op, 0) + 1
        return super().in_float(node)

    def dequantize(self, x: Tensor) -> Tensor:
        assert x.quant is not None
        if x.data is not None and (x.stored.itemsize > 1 or x.data.size < 16):
            return Tensor.constant(x.value, name=x.name)
        if x.data is not None:
            x = self.requantize(x, x.quant.stored_as(np.int8))
        return self.emit("DEQUANTIZE", x, out=[Tensor(FLOAT, x.shape)])[0]

    def quantize(self, x: Tensor, output: Tensor) -> Tensor:
        return self.emit("QUANTIZE", x, out=[output])[0]

    def widen(self, half: Tensor) -> Tensor:
        return self.emit("DEQUANTIZE", half, out=[Tensor(FLOAT, half.shape)])[0]

    def copy_of(self, x: Tensor) -> Tensor:
        return self.place(Node("Reshape", [x, self.op("Shape", x)], [x.like()]))[0]

    def widened(self, x: Tensor, wide: Tensor | None = None) -> Tensor:
        """The int64 form of an int32 size or index."""
        wide = wide or Tensor(INT64, x.shape, items=x.items)
        x.items = wide.items
        self.narrow[wide] = x
        return self.emit("CAST", x, out=[wide])[0]

    def laid_out(self, weights: Tensor, perm: tuple[int, ...]) -> Tensor:
        """Weights in TFLite's order of axes. Quantised ones are reordered as stored, before their DEQUANTIZE."""
        if weights.producer is not None and weights.op == "DEQUANTIZE" and weights.producer.inputs[0].data is not None:
            return self.as_float(self.transpose(weights.producer.inputs[0], perm))
        result = self.transpose(weights, perm)
        result.name = result.name or weights.name
        return result

    def int32(self, x: Tensor | Sequence[Length] | int) -> Tensor:
        """Sizes or indices, as TFLite's operators take them."""
        if not isinstance(x, Tensor):
            x = Tensor.constant(x, INT64) if isinstance(x, int) else self.vector(x)
        if x.data is not None:
            return Tensor.constant(np.clip(x.data.astype(INT64), -(2**31) + 1, 2**31 - 1), INT32)
        return self.narrow.get(x) or self.cast(x, INT32)

    def place(self, node: Node) -> list[Tensor]:
        if not self.narrow or not self._narrows(node):
            return super().place(node)
        positions = core.data_positions(node)
        inputs = [self.int32(t) if i in positions else t for i, t in enumerate(node.inputs)]
        if node.op == "Cast" and node.output.dtype == INT32:
            return inputs
        plain = [Tensor(INT32 if t.dtype == INT64 else t.dtype, t.shape, items=t.items) for t in node.outputs]
        results = super().place(Node(node.op, inputs, plain, node.attrs, node.name))
        return [self.widened(r, t) if t.dtype == INT64 else r for r, t in zip(results, node.outputs)]

    def _narrows(self, node: Node) -> bool:
        """Whether int32 is sure to hold the result: sizes multiply to no more than a tensor can have elements."""
        if node.op not in _NARROWS and not (node.op == "Mul" and node.output.items is not None):
            return False
        data, most = core.data_inputs(node), 2**10 if node.op == "Mul" else _SMALL
        small = (
            t in self.narrow
            or (t.data is not None and -most <= t.data.min(initial=0) and t.data.max(initial=0) <= most)
            for t in data
        )
        return any(t in self.narrow for t in data) and all(small)


def _needs_unsigned(graph: Graph) -> bool:
    """Only TFLite's older uint8 kernels take weights whose zero point is off centre; only the int8 ones, per-channel."""
    grids = [n.inputs[1].quant for n in graph.walk() if n.op in ("Conv", "Gemm", "ConvTranspose") and n.inputs[0].quant]
    weights = [grid for grid in grids if grid and grid.dtype.itemsize == 1]
    return any(not grid.symmetric for grid in weights) and all(
        grid.axis is None and not grid.packed for grid in weights
    )


def lower(graph: Graph, context: Context, half: bool, fp16: bool) -> Graph:
    """With `fp16`, weights are rounded to float16; with `half`, only those that lose nothing are stored so."""
    lowering = Lowering(context, half or fp16, _needs_unsigned(graph))
    lowering.rounding = fp16
    result = lowering.main(graph)
    result.outputs = lowering.own_outputs(result.outputs)
    return result
