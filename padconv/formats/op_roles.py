"""Classes of operators, in the names of both formats. They say what an operator is for, never what it computes."""

from __future__ import annotations

from padconv.schemas.graph import Graph, Node, Tensor, name_set

QUANTIZERS = name_set("QuantizeLinear com.microsoft.QuantizeLinear QUANTIZE")
DEQUANTIZERS = name_set("DequantizeLinear com.microsoft.DequantizeLinear DEQUANTIZE")
PADS = name_set("Pad PAD PADV2 MIRROR_PAD")
# These change how values are laid out or stored, and nothing else.
PLUMBING = QUANTIZERS | DEQUANTIZERS | name_set(
    "Transpose Reshape Squeeze Unsqueeze Flatten Identity Cast TRANSPOSE RESHAPE SQUEEZE EXPAND_DIMS CAST"
)  # fmt: skip
CLIPS = name_set("Relu Clip RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1")
# Each value of the result is one of the input's, or a fill.
COPIES = PLUMBING | PADS | name_set(
    "Concat Slice Split Gather Tile Expand MaxPool DepthToSpace SpaceToDepth CONCATENATION SLICE STRIDED_SLICE SPLIT "
    "SPLIT_V GATHER TILE BROADCAST_TO REVERSE_V2 PACK UNPACK MAX_POOL_2D DEPTH_TO_SPACE SPACE_TO_DEPTH"
)  # fmt: skip
WEIGHTED = name_set(
    "Conv ConvTranspose Gemm MatMul QLinearConv QLinearMatMul ConvInteger MatMulInteger LSTM GRU RNN CONV_2D CONV_3D "
    "DEPTHWISE_CONV_2D TRANSPOSE_CONV CONV_3D_TRANSPOSE FULLY_CONNECTED BATCH_MATMUL LSTM UNIDIRECTIONAL_SEQUENCE_LSTM "
    "BIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN SVDF "
    "CUSTOM:Convolution2DTransposeBias"
)
SUMS = name_set("ReduceMean ReduceSum MEAN SUM")
# Taking a mean from values that are nearly equal leaves few bits, and dividing by their spread then enlarges the rest.
NORMALISERS = SUMS | name_set(
    "InstanceNormalization LayerNormalization GroupNormalization MeanVarianceNormalization GlobalAveragePool"
)
RESIZES = name_set("Resize Upsample RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
SHAPE_READERS = name_set("Shape Size SHAPE RANK")
DETECTION = "CUSTOM:TFLite_Detection_PostProcess"
# How many results these give depends on the values that they get.
SELECTORS = name_set(
    "NonZero NonMaxSuppression Unique Compress WHERE UNIQUE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5"
)
# The sizes of their results are the values of their inputs, from the one at this position on.
SIZED_BY = dict.fromkeys(["Range", "RANGE", "ConstantOfShape", "FILL"], 0) | dict.fromkeys(
    name_set("Expand Tile Slice Pad TopK BROADCAST_TO TILE SLICE STRIDED_SLICE PAD PADV2 TOPK_V2"), 1
)
RESOURCE_READERS = name_set("READ_VARIABLE")


def data_input(node: Node) -> Tensor:
    return node.input({"SPLIT": 1, "TRANSPOSE_CONV": 2, "CONV_3D_TRANSPOSE": 2}.get(node.op, 0))


def value_dependent(graph: Graph) -> set[Tensor]:
    """The tensors that depend on the values of the inputs or of a state, not only on their shapes."""
    found = set(graph.inputs)
    for node in graph.nodes:
        if node.op in RESOURCE_READERS or (node.op not in SHAPE_READERS and not found.isdisjoint(node.reads())):
            found.update(node.outputs)
    return found
