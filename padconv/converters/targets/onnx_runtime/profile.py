"""The profile for ONNX Runtime on the CPU.

It is the default for ONNX output, and the base of the other ONNX profiles.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

from padconv.converters.backends.profile import Profile
from padconv.converters.ir import op_defs
from padconv.converters.ir.context import Context
from padconv.converters.passes.simplify import algebra
from padconv.converters.rewriting.manager import Pass
from padconv.schemas.graph import ABSENT, Graph, Node, Tensor, name_set

_FLOATS = name_set("float32 float64")
_NUMBERS = _FLOATS | {"int32", "int64"}
_BYTES = _NUMBERS | {"int8", "uint8"}
_BROADCASTING = op_defs.ELEMENTWISE | {"Concat"}
_VANISHING = name_set("DequantizeLinear Transpose Reshape Squeeze Unsqueeze")
_STOP_TRANSPOSES = name_set("Conv ConvTranspose MaxPool AveragePool LpPool MatMul Gemm")


def _prevent_pad_fusion(graph: Graph, _: Context) -> None:
    """Up to 1.31, ONNX Runtime wrongly fuses a Pad of zeros into the pool after it. A fill of -0.0 prevents that."""
    for pool in graph.walk():
        pad = pool.input(0).producer
        if pool.op not in ("MaxPool", "AveragePool") or pad is None or pad.op != "Pad":
            continue
        if pad.attrs["mode"] == "constant" and pad.input(2) is ABSENT:
            pad.inputs[2:] = [Tensor.constant(-0.0, pad.output.dtype)]


def _protect_resizes(main: Graph, _: Context) -> None:
    """Keep ONNX Runtime from moving an NCHW-to-NHWC Transpose below an interpolating Resize.

    It would then resize axes 1 and 3, which its kernel refuses. It moves no Transpose past a 1x1 MaxPool.
    """
    for graph in main.graphs():
        exposed, nodes = set[Tensor](), []
        for node in graph.nodes:
            x = node.input(0)
            if node.op == "Resize" and node.attrs["mode"] != "nearest" and x in exposed and x.dtype.kind == "f":
                nodes.append(Node("MaxPool", [x], [Tensor(x.dtype, x.shape)], {"kernel_shape": [1, 1]}, node.name))
                node.inputs[0] = nodes[-1].output
            elif node.op == "Transpose":
                exposed.update(node.outputs if list(node.attrs["perm"]) == [0, 2, 3, 1] else ())
            elif node.op not in _STOP_TRANSPOSES and not exposed.isdisjoint(node.inputs):
                exposed.update(y for y in node.outputs if y.rank == 4)
            nodes.append(node)
        graph.nodes = nodes


def _keep_constants_in_subgraphs(main: Graph, _: Context) -> None:
    """Write as a Constant node each quantised constant that ONNX Runtime may transpose inside a subgraph.

    Its optimiser crashes if that constant is an initializer of an outer graph.
    """
    for graph in main.graphs()[1:]:
        for x in dict.fromkeys(x for node in graph.nodes if node.op in _BROADCASTING for x in node.inputs):
            if x.producer is not None and x.op == "DequantizeLinear" and x.producer.inputs[0].data is not None:
                stored = x.producer.inputs[0]
                graph.nodes.insert(
                    0, Node("Constant", [], [Tensor(stored.stored, stored.shape)], {"value": stored.data})
                )
                x.producer.inputs[0] = graph.nodes[0].output


def dequantized_from(x: Tensor) -> str | None:
    """The name of the integer type that a DequantizeLinear made `x` from, or None if `x` has another producer."""
    return x.producer.inputs[0].stored.name if x.producer is not None and x.op == "DequantizeLinear" else None


def fusion_barrier(name: str, affected: Callable[[Graph], Collection[Node]], position: int = 0) -> Pass:
    """A pass that stops an engine from matching a pattern.

    Each affected node reads Max(x, x) in place of its input x at `position`. The engine would optimise an Identity
    away.
    """

    def insert(main: Graph, _: Context) -> None:
        for graph in main.graphs():
            readers, nodes = set(affected(graph)), []
            for node in graph.nodes:
                if node in readers:
                    x = node.inputs[position]
                    nodes.append(Node("Max", [x, x], [Tensor(x.dtype, x.shape)], name=node.name))
                    node.inputs[position] = nodes[-1].output
                nodes.append(node)
            graph.nodes = nodes

    return Pass(name, insert)


def _requantizations_for_subgraphs(graph: Graph) -> list[Node]:
    """ONNX Runtime crashes as it removes a DequantizeLinear and QuantizeLinear whose result a subgraph reads.

    It may first have moved away the transposes and reshapes between the two.
    """
    captured = {x for node in graph.nodes if node.subgraphs() for x in node.reads()}
    return [
        node
        for node in graph.nodes
        if node.op == "QuantizeLinear" and node.output in captured and node.inputs[0].op in _VANISHING
    ]


def _changes_of_scale(graph: Graph) -> list[Node]:
    """ONNX Runtime merges two pairs of QuantizeLinear and DequantizeLinear in a row into one with a third scale.

    That skips a rounding, and a layer after them then reads its bias at the wrong scale.
    """
    return [
        node
        for node in graph.nodes
        if node.op == "QuantizeLinear"
        and node.inputs[0].op == "DequantizeLinear"
        and (first := node.inputs[0].producer) is not None
        and first.inputs[0].op == "QuantizeLinear"
        and first.inputs[0].stored == node.output.stored
    ]


def _products_of_integer_quotients(graph: Graph, position: int) -> list[Node]:
    """ONNX Runtime rewrites (1 / x) * y as y / x, also for integers, whose quotient is rounded first."""
    return [
        node
        for node in graph.nodes
        if node.op == "Mul"
        and node.output.dtype.kind in "iu"
        and node.inputs[position].op == "Div"
        and (quotient := node.inputs[position].producer) is not None
        and quotient.inputs[0].scalar() == 1
    ]


PROFILE = Profile(
    engine="ONNX Runtime",
    format="onnx",
    # These hold at every opset from 13.
    kernel_types={
        **dict.fromkeys(op_defs.UNARY - {"Not"} | op_defs.SPATIAL | {"PRelu", "Atan2"}, name_set("float32")),
        **dict.fromkeys(["Softmax", "LogSoftmax", "Gemm", "Floor", "Round", "Sqrt", "Exp", "Log"], _FLOATS),
        **dict.fromkeys(op_defs.BINARY - name_set("And Or BitwiseXor RightShift PRelu Atan2"), _NUMBERS),
        **dict.fromkeys(op_defs.REDUCTIONS | name_set("Abs Neg Sign CumSum Range MatMul TopK ArgMax ArgMin"), _NUMBERS),
        **dict.fromkeys(["Equal", "NotEqual"], _NUMBERS | {"bool"}),
        **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _FLOATS | {"int8", "uint8"}),
        "NonZero": name_set("bool float32 int32 int64"),
        "Where": _NUMBERS | {"uint8"},
        "Pad": _BYTES | name_set("float16 bool uint32 uint64"),
        "Tile": _BYTES | name_set("bool int16 uint16 uint32 uint64"),
    },
    tuning=(algebra.ONNX_RULES,),
    workarounds=(
        Pass("prevent pad fusion", _prevent_pad_fusion),
        Pass("protect resizes", _protect_resizes),
        Pass("keep constants in subgraphs", _keep_constants_in_subgraphs),
        fusion_barrier("keep requantisations before subgraphs", _requantizations_for_subgraphs),
        fusion_barrier("keep changes of scale", _changes_of_scale),
        *(
            fusion_barrier("keep integer quotients", partial(_products_of_integer_quotients, position=at), at)
            for at in (0, 1)
        ),
    ),
)
