"""The role of each operand of an operator, where that role limits which values are valid."""

from __future__ import annotations

import math
from collections.abc import Collection

from padconv.formats import op_roles
from padconv.schemas.graph import ABSENT, Array, Node, Tensor, name_set

GROUPED_ATTENTION = "com.microsoft.GroupQueryAttention"
_EMBED_AND_NORMALISE = "com.microsoft.EmbedLayerNormalization"
# For each operator, the position of an index and that of the table which it reads or writes.
_TABLE_OF_INDEX = {op: {position: op_roles.DATA_AT.get(op, 0)} for op, position in op_roles.INDICES_AT.items()}
_TABLE_OF_INDEX |= {
    "RotaryEmbedding": {3: 1},
    "com.microsoft.RotaryEmbedding": {1: 2},
    GROUPED_ATTENTION: {9: 7},
    _EMBED_AND_NORMALISE: {0: 2, 1: 4, 8: 3},
    "com.microsoft.QEmbedLayerNormalization": {0: 2, 1: 4},
}
# Operators that compute positions internally, each with the index of its position table among its inputs.
POSITION_TABLES = {_EMBED_AND_NORMALISE: 3, GROUPED_ATTENTION: 7}
EQUALITIES = name_set("Equal EQUAL NOT_EQUAL")
ORDERINGS = name_set("Greater GreaterOrEqual Less LessOrEqual GREATER GREATER_EQUAL LESS LESS_EQUAL")
MINIMA, MAXIMA = name_set("Min MINIMUM"), name_set("Max MAXIMUM")
THRESHOLDS = ORDERINGS | MINIMA | MAXIMA | {"Clip"}
REMAINDERS = name_set("Mod FLOOR_MOD")
CASTS = name_set("Cast CAST")
SELECTS = name_set("Where SELECT SELECT_V2")
LOOKUPS = name_set("Gather GATHER EMBEDDING_LOOKUP com.microsoft.GatherBlockQuantized")
SUPPRESSIONS = name_set("NonMaxSuppression NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5") | {op_roles.DETECTION}
_FUSED = {1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6"}  # TFLite's ActivationFunctionType
_BOUNDS = {"Relu": (0, math.inf), "RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
_BOUNDS["RELU_0_TO_1"] = 0, 1
_SMALL_TABLE = 2  # the number of rows to assume for a table of unknown size


def index_positions(node: Node) -> Collection[int]:
    return _TABLE_OF_INDEX.get(node.op, ())


def is_index(node: Node, position: int) -> bool:
    return position in index_positions(node)


def is_size(node: Node, position: int) -> bool:
    if node.op in op_roles.PADS:
        return position == 1
    return position >= op_roles.COUNTS_FROM.get(node.op, len(node.inputs))


def resizes_to_nearest(node: Node) -> bool:
    if node.op in ("Resize", "Upsample"):
        return bool(node.attrs.get("mode", "nearest") == "nearest")
    return node.op == "RESIZE_NEAREST_NEIGHBOR"


def is_axis(node: Node, position: int) -> bool:
    return position == op_roles.AXES_AT.get(node.op, 1 if node.op.startswith(("Reduce", "REDUCE")) else None)


def origin(tensor: Tensor) -> Tensor:
    """Follow changes of layout and type backwards, and return the tensor that the values come from."""
    while tensor.producer is not None and tensor.op in op_roles.PLUMBING:
        tensor = tensor.producer.input(0)
    return tensor


def stored_table(tensor: Tensor) -> Tensor:
    """Follow casts and dequantisation backwards, and return the tensor that has the table's shape."""
    converters = op_roles.DEQUANTIZERS | CASTS | {"Identity"}
    while tensor.producer is not None and tensor.op in converters:
        source = tensor.producer.inputs[0]
        if tensor.ranked and source.data is None:
            break
        tensor = source
    return tensor


def table_of(node: Node, position: int) -> Tensor:
    return stored_table(node.input(_TABLE_OF_INDEX[node.op][position]))


def rows_of(node: Node, position: int) -> int:
    """Return how many values the index at this position can take."""
    sizes = [n if isinstance(n, int) else _SMALL_TABLE for n in table_of(node, position).shape] or [_SMALL_TABLE]
    if "ND" not in node.op:
        return sizes[int(node.attrs.get("axis", node.attrs.get("gather_axis", 0))) % len(sizes)]
    depth = node.inputs[1].shape[-1] if node.inputs[1].rank else None
    return min(sizes[: depth + node.attrs.get("batch_dims", 0)] if isinstance(depth, int) and depth else sizes)


def constant_of(tensor: Tensor) -> Array | None:
    """Return a constant's values, looking through casts and reshapes. Returns None for any other tensor."""
    while tensor.data is None and tensor.producer is not None and tensor.op in op_roles.PLUMBING:
        if tensor.op in ("QuantizeLinear", "DequantizeLinear"):
            return None
        tensor = tensor.producer.input(0)
    return None if tensor is ABSENT or tensor.data is None or tensor.dtype.kind not in "biuf" else tensor.value


def cast_type(node: Node) -> str:
    """Return the name of a cast's result type."""
    if node.op == "CAST":
        return node.output.stored.name
    from padconv.formats.onnx.types import dtype_of

    return dtype_of(node.attrs.get("to", 1)).name


def bounds_of(node: Node) -> tuple[float, float] | None:
    """Return the constant bounds that an operator clamps its result to, or None if it has none."""
    fused = node.attrs.get("fused_activation_function", 0) if "LSTM" not in node.op and "RNN" not in node.op else 0
    if (op := _FUSED.get(fused, node.op)) in _BOUNDS:
        return _BOUNDS[op]
    if node.op != "Clip" and node.op not in MINIMA | MAXIMA:
        return None
    limits = [_one_value(node.input(place)) for place in range(3)]
    if node.op == "Clip":
        low = node.attrs.get("min", -math.inf) if limits[1] is None else limits[1]
        high = node.attrs.get("max", math.inf) if limits[2] is None else limits[2]
        return low, high
    limit = next((each for each in limits if each is not None), None)
    # An integer Min or Max is usually a guard that a converter added around indices or sizes.
    if limit is None or any(tensor.dtype.kind in "iu" for tensor in node.inputs):
        return None
    return (-math.inf, limit) if node.op in MINIMA else (limit, math.inf)


def _one_value(tensor: Tensor) -> float | None:
    values = constant_of(tensor)
    return float(values.flat[0]) if values is not None and values.size and values.min() == values.max() else None
