"""The version that each TFLite operator declares, so that a runtime too old for it refuses the file."""

from __future__ import annotations

from padconv.schemas.graph import Node

# The version that first took each type of the operator's data. A type that is not listed needs version 1.
_BY_TYPE: dict[str, dict[str, int]] = {
    "ABS": {"int8": 2, "int16": 3, "int32": 5},
    "ADD": {"int8": 2, "int16": 3, "int64": 4},
    "ARG_MAX ARG_MIN": {"int8": 2, "bool": 3},
    "AVERAGE_POOL_2D MAX_POOL_2D BATCH_MATMUL LOGISTIC TANH SOFTMAX RELU RELU6 MIRROR_PAD": {"int8": 2, "int16": 3},
    "MEAN REDUCE_MAX REDUCE_MIN": {"int8": 2, "int16": 3},
    "BROADCAST_TO": {"any": 2, "int8": 3, "int16": 3},
    "CONCATENATION": {"int8": 2, "int16": 3, "uint32": 4},
    "DEPTH_TO_SPACE SPACE_TO_DEPTH LOG_SOFTMAX SUM SQUARED_DIFFERENCE L2_NORMALIZATION GELU": {"int8": 2},
    "GREATER LESS_EQUAL NOT_EQUAL RSQRT": {"int8": 2},
    "DEQUANTIZE": {"int8": 2, "int16": 3, "float16": 3},
    "EQUAL": {"int8": 2, "int16": 4},
    "EXP LOG REDUCE_PROD": {"int8": 2, "int16": 2},
    "FLOOR_DIV": {"float32": 2, "int8": 3, "int16": 3},
    "FLOOR_MOD": {"int8": 2, "int16": 2},
    "GATHER": {"int8": 2, "bool": 3, "int16": 4},
    "GATHER_ND": {"int16": 3, "bool": 5},
    "GREATER_EQUAL LESS": {"int8": 2, "int16": 3},
    "LEAKY_RELU": {"int16": 2},
    "MAXIMUM MINIMUM": {"int8": 2, "int16": 4},
    "MUL": {"int8": 2, "int16": 4, "int64": 5, "uint32": 7},
    "PAD PADV2": {"int8": 2, "int16": 3, "bool": 5},
    "RANGE": {"int64": 2},
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": {"int8": 2, "int16": 4},
    "REVERSE_V2": {"bool": 2, "int8": 3},
    "SELECT_V2": {"uint32": 2},
    "SIGN": {"int32": 2},
    "SLICE": {"int8": 2, "int16": 4, "uint32": 6},
    "SPLIT": {"int8": 2, "int32": 3, "int16": 4},
    "SPLIT_V": {"int8": 2},
    "STRIDED_SLICE": {"int8": 2, "bool": 3, "uint32": 7},
    "SUB": {"int8": 2, "int64": 4, "int16": 5},
    "TILE": {"int8": 3},
    "TOPK_V2": {"int8": 2, "int16": 3},
    "TRANSPOSE": {"int8": 2, "bool": 3, "int16": 5},
    "WHERE": {"any": 2, "bool": 1},
}
_TYPES = {op: versions for ops, versions in _BY_TYPE.items() for op in ops.split()}
# The version that first took tensors above rank 4.
_HIGH_RANK = {"PAD": 4, "PADV2": 4, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4, "SUB": 3, "DIV": 2}
_HIGH_RANK |= {"MAXIMUM": 3, "MINIMUM": 3}
_DATA_INPUT = {"SPLIT": 1, "SELECT_V2": 1, "TRANSPOSE_CONV": 2}


def version_of(node: Node) -> int:
    op, attrs = node.op, node.attrs
    x = node.input(_DATA_INPUT.get(op, 0))
    kind, types = x.stored.name, _TYPES.get(op, {})
    versions = [types.get(kind, types.get("any", 1))]
    if op in _HIGH_RANK and max(t.rank for t in node.inputs) > 4:
        versions.append(_HIGH_RANK[op])
    if op in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"):
        versions.append(_weighted(node, kind))
    elif op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        flagged = attrs.get("half_pixel_centers") or (op != "RESIZE_BILINEAR" and attrs.get("align_corners"))
        versions.append(3 if flagged else 1)
    elif op == "GATHER" and attrs.get("batch_dims"):
        versions.append(5)
    elif op == "DEQUANTIZE" and x.quant:
        versions.append(6 if x.quant.packed else 5 if x.quant.axis is not None else 1)
    elif op == "QUANTIZE" and (quant := node.output.quant):
        versions.append(3 if quant.axis is not None else 2 if quant.dtype.name == "int16" else 1)
    elif op == "CAST":
        ends = {"uint32": 2, "uint16": 4, "float16": 5, "float64": 5, "bfloat16": 7}
        versions += [ends.get(kind, 1), ends.get(node.output.stored.name, 1)]
        versions.append(3 if "int8" in (kind, node.output.stored.name) else 1)
    elif op == "MUL" and x.quant and (other := node.inputs[1].quant) and (out := node.output.quant):
        versions.append(3 if x.quant.step * other.step >= out.step else 1)
    return max(versions)


def _weighted(node: Node, kind: str) -> int:
    weights, attrs = node.inputs[1], node.attrs
    packed = bool(weights.quant and weights.quant.packed)
    if node.op == "CONV_2D":
        grouped = node.inputs[0].shape[-1] != weights.shape[-1]
        return 7 if packed else 6 if grouped else {"int8": 3, "int16": 4}.get(kind, 1)
    if node.op == "DEPTHWISE_CONV_2D":
        dilated = attrs.get("dilation_w_factor", 1) != 1 or attrs.get("dilation_h_factor", 1) != 1
        return 7 if packed else {"int8": 3, "int16": 5}.get(kind, 2 if dilated else 1)
    if node.op == "TRANSPOSE_CONV":
        if attrs.get("fused_activation_function"):
            return 4
        return 3 if len(node.inputs) > 3 else 2 if kind == "int8" else 1
    if weights.quant and weights.quant.axis is not None:
        return 12
    if packed or kind == "int16":
        return 10 if packed else 7
    return 6 if len(node.inputs) < 3 else 5 if attrs.get("keep_num_dims") else 4 if kind == "int8" else 1
