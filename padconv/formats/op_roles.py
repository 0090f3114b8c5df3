"""Groups of ONNX and TFLite operators, and the positions of their inputs. No arithmetic is defined here."""

from __future__ import annotations

from padconv.schemas.graph import ABSENT, Graph, Node, Shape, Tensor, name_set

QUANTIZERS = name_set("QuantizeLinear com.microsoft.QuantizeLinear QUANTIZE")
DEQUANTIZERS = name_set("DequantizeLinear com.microsoft.DequantizeLinear DEQUANTIZE")
CASTS = name_set("Cast CastLike CAST")
JOINS = name_set("Concat CONCATENATION PACK")
PADS = name_set("Pad PAD PADV2 MIRROR_PAD")
# These change how values are laid out or stored, and nothing else.
PLUMBING = QUANTIZERS | DEQUANTIZERS | CASTS | name_set(
    "Transpose Reshape Squeeze Unsqueeze Flatten Identity TRANSPOSE RESHAPE SQUEEZE EXPAND_DIMS"
)  # fmt: skip
CLIPS = name_set("Relu Clip RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1")
# Each output value is a copy of an input value, or a pad's fill value.
COPIES = PLUMBING | PADS | name_set(
    "Concat Slice Split Gather Tile Expand MaxPool DepthToSpace SpaceToDepth CONCATENATION SLICE STRIDED_SLICE SPLIT "
    "SPLIT_V GATHER TILE BROADCAST_TO REVERSE_V2 PACK UNPACK MAX_POOL_2D DEPTH_TO_SPACE SPACE_TO_DEPTH"
)  # fmt: skip
WEIGHTED = name_set(
    "Conv ConvTranspose Gemm MatMul QLinearConv QLinearMatMul ConvInteger MatMulInteger LSTM GRU RNN CONV_2D CONV_3D "
    "DEPTHWISE_CONV_2D TRANSPOSE_CONV CONV_3D_TRANSPOSE FULLY_CONNECTED BATCH_MATMUL LSTM UNIDIRECTIONAL_SEQUENCE_LSTM "
    "BIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN SVDF "
    "CUSTOM:Convolution2DTransposeBias com.microsoft.FusedConv com.microsoft.FusedGemm com.microsoft.FusedMatMul "
    "com.microsoft.QGemm com.microsoft.MatMulNBits com.microsoft.DynamicQuantizeLSTM "
    "com.microsoft.DynamicQuantizeMatMul com.microsoft.MatMulIntegerToFloat com.microsoft.QAttention"
)
SUMS = name_set("ReduceMean ReduceSum MEAN SUM")
# These amplify rounding errors: subtracting the mean cancels most bits, and dividing by the deviation scales the rest.
NORMALISERS = SUMS | name_set(
    "InstanceNormalization LayerNormalization GroupNormalization MeanVarianceNormalization GlobalAveragePool "
    "com.microsoft.SkipLayerNormalization com.microsoft.EmbedLayerNormalization"
)
RESIZES = name_set("Resize Upsample RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
SHAPE_READERS = name_set("Shape Size SHAPE RANK")
DETECTION = "CUSTOM:TFLite_Detection_PostProcess"
# The size of their outputs depends on the values of their inputs.
SELECTORS = name_set(
    "NonZero NonMaxSuppression Unique Compress WHERE UNIQUE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5"
)
# Their results are labels, flags, ranks or whole numbers, which stay the same for many different inputs.
DECIDERS = SELECTORS | name_set(
    "ArgMax ArgMin Hardmax TopK Greater GreaterOrEqual Less LessOrEqual Sign Round Floor Ceil ARG_MAX ARG_MIN TOPK_V2 "
    "GREATER GREATER_EQUAL LESS LESS_EQUAL SIGN ROUND FLOOR CEIL"
)
# Their outputs lie between -1 and 1. Their error is relative to that range, and not to each value.
SQUASHERS = name_set("Sigmoid Tanh Softmax Erf HardSigmoid LOGISTIC TANH SOFTMAX")
RECURRENT = name_set(
    "LSTM GRU RNN UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN "
    "BIDIRECTIONAL_SEQUENCE_RNN"
)
# The attributes that hold the branch for a true condition, and the one for a false condition.
BRANCHES = {"If": ("then_branch", "else_branch"), "IF": ("then_graph", "else_graph")}
RESOURCE_READERS = name_set("READ_VARIABLE")
ONNX_CONVOLUTIONS = name_set("Conv ConvTranspose ConvInteger QLinearConv com.microsoft.FusedConv")
ONNX_WINDOWS = ONNX_CONVOLUTIONS | name_set("MaxPool AveragePool LpPool com.microsoft.QLinearAveragePool")


def _positions(*names_by_position: tuple[int, str]) -> dict[str, int]:
    return {op: position for position, names in names_by_position for op in names.split()}


# Which input of an operator has each role.

# Its data, where that is not the first input.
DATA_AT = _positions(
    (1, "SPLIT SELECT SELECT_V2 FILL EMBEDDING_LOOKUP"),
    (2, "TRANSPOSE_CONV CONV_3D_TRANSPOSE SPARSE_TO_DENSE"),
)
# Its weights, where they are not the second input.
WEIGHTS_AT = _positions((3, "QLinearConv QLinearMatMul com.microsoft.QGemm"))
WEIGHTS_ZERO_POINT_AT = _positions(
    (3, "MatMulInteger ConvInteger"),
    (5, "QLinearConv QLinearMatMul com.microsoft.QGemm com.microsoft.MatMulIntegerToFloat"),
    (7, "com.microsoft.QAttention"),
)
# Its output's scale; the zero point is the next input. For any other QLinear operator, the position is 3.
RESULT_SCALE_AT = _positions(
    (0, "com.microsoft.QLinearConcat"),
    (1, "QuantizeLinear com.microsoft.QuantizeLinear"),
    (6, "QLinearConv QLinearMatMul com.microsoft.QLinearAdd com.microsoft.QLinearMul"),
    (7, "com.microsoft.QGemm com.microsoft.QLinearWhere"),
)
# Indices into its data.
INDICES_AT = _positions(
    (0, "EMBEDDING_LOOKUP"),
    (1, "Gather GatherElements GatherND ScatterND ScatterElements Scatter GATHER GATHER_ND"),
    (1, "com.microsoft.GatherBlockQuantized STABLEHLO_GATHER STABLEHLO_SCATTER"),
    (2, "TensorScatter"),
)
AXES_AT = _positions((1, "Squeeze Unsqueeze CumSum SUM MEAN CUMSUM"), (3, "Pad Slice"))
DIVISOR_AT = _positions((1, "Div Mod DIV FLOOR_DIV FLOOR_MOD"))
# This input and the later ones determine the output's shape.
SIZED_BY = _positions(
    (0, "Range ConstantOfShape RANGE FILL"),
    (1, "Expand Tile Slice Pad TopK BROADCAST_TO TILE SLICE STRIDED_SLICE PAD PADV2 TOPK_V2"),
)
# In this input and the later ones, a large integer causes a large output or a long run.
COUNTS_FROM = SIZED_BY | _positions(
    (0, "Loop WHILE SCATTER_ND SPARSE_TO_DENSE"),
    (1, "Reshape Split OneHot Pow BitShift ReverseSequence LSTM GRU RNN NonMaxSuppression"),
    (1, "RESHAPE POW RIGHT_SHIFT REVERSE_SEQUENCE DILATE STABLEHLO_SHIFT_LEFT " + " ".join(RESIZES)),
)


def data_input(node: Node) -> Tensor:
    return node.input(DATA_AT.get(node.op, 0))


def weights_input(node: Node) -> Tensor:
    return node.input(WEIGHTS_AT.get(node.op, 1)) if node.op in WEIGHTED else ABSENT


def weights_shape(node: Node) -> Shape:
    """Return the shape of a node's weights. A file may declare it only before they are dequantised or cast."""
    weights = weights_input(node)
    while weights.data is None and weights.producer is not None and weights.op in DEQUANTIZERS | {"Cast"}:
        weights = weights.producer.inputs[0]
    return weights.shape


def value_dependent(graph: Graph) -> set[Tensor]:
    """Return the tensors that depend on the values of the inputs or of a state, not only on their shapes."""
    found = set(graph.inputs)
    for node in graph.nodes:
        if node.op in RESOURCE_READERS or (node.op not in SHAPE_READERS and not found.isdisjoint(node.reads())):
            found.update(node.outputs)
    return found


def needed_with_state(graph: Graph) -> list[Node]:
    """Return the nodes that affect the outputs of this run or, through a variable tensor, of a later one."""
    kept = graph.needed(graph.outputs)
    while variables := {x for node in kept for x in node.inputs if x.variable}:
        writers = [node for node in graph.nodes if not variables.isdisjoint(node.inputs + node.outputs)]
        if set(writers) <= set(kept):
            break
        kept = graph.needed([*graph.outputs, *(node.output for node in writers if node.outputs)])
    return kept
