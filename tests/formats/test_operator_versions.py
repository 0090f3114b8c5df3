"""The version that each TFLite operator declares, and the runtimes that then load the file."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support.editing import edit, table, unpack
from support.making import constant, tensor, tflite_file
from support.running import read

from padconv.formats.tflite.releases import newest_versions, oldest_runtime, operator_versions
from padconv.formats.tflite.schema import OPERATOR_CODES
from padconv.schemas.graph import ABSENT, Graph, Node, Tensor
from padconv.schemas.model import Model
from padconv.schemas.quantization import Quantization


def quant(values, scale=0.5, bits=8):
    return Tensor.constant(np.int8(values), quant=Quantization.of(np.int8, scale, bits=bits))


def plain(dtype, rank=4, size=2):
    return tensor("", (size,) * rank, dtype)


def quantised(dtype, scale=0.5):
    return tensor("", (2,) * 4, dtype, scale)


F32, I32, I8, I16, U8 = plain("float32"), plain("int32"), quantised("int8"), quantised("int16"), quantised("uint8")
F16 = plain("float16")
KERNEL = np.ones((2,) * 4)
W8, W8_CHANNELS, W4 = quant(KERNEL), quant(KERNEL, [1, 2]), quant(KERNEL, bits=4)
INDEX = constant([0], np.int32)

# What TFLite's GetBuiltinOperatorVersion gives: operator, inputs, output, options, version.
VERSIONS = [
    *((op, [x], x, {}, v) for op in ("PAD", "PADV2") for x, v in [(F32, 1), (U8, 1), (I8, 2), (I16, 3)]),
    *((op, [x], x, {}, v) for op in ("PAD", "PADV2") for x, v in [(plain("int8", 5), 4), (plain("bool", 5), 5)]),
    *(("MIRROR_PAD", [x], x, {}, v) for x, v in [(plain("float32", 5), 1), (I8, 2), (I16, 3)]),
    ("CONV_2D", [U8, U8], U8, {}, 1),
    ("CONV_2D", [F32, W8], F32, {}, 2),
    ("CONV_2D", [I8, W8_CHANNELS], I8, {}, 3),
    ("CONV_2D", [F32, W8_CHANNELS], F32, {}, 5),
    ("CONV_2D", [plain("float32", size=4), F32], F32, {}, 6),
    ("CONV_2D", [I8, W4], I8, {}, 7),
    ("CONV_2D", [I16, W8], I16, {"quantized_bias_type": 2}, 8),
    ("DEPTHWISE_CONV_2D", [F32, F32], F32, {"dilation_h_factor": 2}, 2),
    ("DEPTHWISE_CONV_2D", [I8, W8], I8, {"dilation_w_factor": 2}, 3),
    ("DEPTHWISE_CONV_2D", [F32, W8_CHANNELS], F32, {}, 6),
    ("FULLY_CONNECTED", [F32, F32, ABSENT], F32, {}, 1),
    ("FULLY_CONNECTED", [F32, W8, F32], F32, {}, 3),
    ("FULLY_CONNECTED", [I8, W8_CHANNELS, I32], I8, {}, 4),
    ("FULLY_CONNECTED", [I8, W8, I32], I8, {"keep_num_dims": True}, 5),
    ("FULLY_CONNECTED", [F32, F32], F32, {}, 6),
    ("FULLY_CONNECTED", [F32, W8, F32], F32, {"asymmetric_quantize_inputs": True}, 9),
    ("FULLY_CONNECTED", [I8, W4, I32], I8, {}, 10),
    ("FULLY_CONNECTED", [F32, W8_CHANNELS, F32], F32, {}, 12),
    ("FULLY_CONNECTED", [I16, W4, I32], I16, {}, 13),
    ("TRANSPOSE_CONV", [INDEX, F32, F32, ABSENT], F32, {}, 1),
    ("TRANSPOSE_CONV", [INDEX, W8, I8], I8, {}, 2),
    ("TRANSPOSE_CONV", [INDEX, F32, F32, F32], F32, {}, 3),
    ("TRANSPOSE_CONV", [INDEX, F32, F32], F32, {"fused_activation_function": 1}, 4),
    ("ABS", [plain("int16")], plain("int16"), {}, 4),
    ("ADD", [I16, I16], I16, {"pot_scale_int16": False}, 3),
    ("ADD", [plain("int16")] * 2, plain("int16"), {}, 5),
    ("MUL", [I8, I8], I8, {}, 2),
    ("MUL", [U8, U8], quantised("uint8", 0.25), {}, 3),
    ("MUL", [plain("int16")] * 2, plain("int16"), {}, 7),
    ("SUB", [plain("float32", 5)] * 2, F32, {}, 1),
    ("SUB", [plain("float32", 5), F32], F32, {}, 3),
    ("EQUAL", [I16, I16], plain("bool"), {}, 5),
    ("RELU", [U8], U8, {}, 2),
    ("RSQRT", [I16], I16, {}, 3),
    ("BROADCAST_TO", [F32, INDEX], F32, {}, 2),
    ("BATCH_TO_SPACE_ND", [plain("float32", 3)], F32, {}, 3),
    ("CAST", [F32], plain("float16"), {}, 5),
    ("DEQUANTIZE", [plain("float16")], F32, {}, 3),
    ("DEQUANTIZE", [W8_CHANNELS], F32, {}, 5),
    ("DEQUANTIZE", [W4], F32, {}, 6),
    ("QUANTIZE", [F32], I16, {}, 2),
    ("DYNAMIC_UPDATE_SLICE", [F32, F32, plain("int64")], F32, {}, 2),
    ("FILL", [INDEX, plain("bool", 0)], plain("bool"), {}, 2),
    ("GATHER", [F32, I32], F32, {"batch_dims": 1}, 5),
    ("GATHER", [F32, plain("int16")], F32, {}, 6),
    ("PACK", [I8, I8], I8, {}, 2),
    ("UNPACK", [U8], U8, {}, 2),
    ("RESIZE_BILINEAR", [F32, INDEX], F32, {"align_corners": True}, 1),
    ("RESIZE_NEAREST_NEIGHBOR", [F32, INDEX], F32, {"align_corners": True}, 3),
    ("SPLIT", [INDEX, I32], I32, {}, 3),
    ("STRIDED_SLICE", [F32], F32, {"new_axis_mask": 1}, 6),
    ("TRANSPOSE", [plain("float32", 5), INDEX], F32, {}, 4),
    ("TRANSPOSE", [plain("float32", 6), INDEX], F32, {}, 6),
    ("TRANSPOSE", [plain("float32", 7), INDEX], F32, {}, 8),
    ("TRANSPOSE", [F16, INDEX], F16, {}, 9),
    ("SLICE", [F16, INDEX, INDEX], F16, {}, 8),
    ("CONCATENATION", [F16, F16], F16, {}, 6),
    ("ADD", [F16, F16], F16, {}, 6),
    ("MUL", [F16, F16], F16, {}, 8),
    ("EMBEDDING_LOOKUP", [INDEX, W8], F32, {}, 1),
    ("EMBEDDING_LOOKUP", [INDEX, W8_CHANNELS], F32, {}, 4),
    ("WHERE", [F32], plain("int64"), {}, 2),
]


@pytest.mark.parametrize(("op", "inputs", "output", "options", "version"), VERSIONS, ids=[row[0] for row in VERSIONS])
def test_operator_versions_follow_tflite(tmp_path, op, inputs, output, options, version):
    path = tflite_file(tmp_path / "m.tflite", [], [Node(op, inputs, [output.like()], options)])
    assert unpack(path.read_bytes()).operatorCodes[0].version == version
    Interpreter(str(path))  # raises if LiteRT has no kernel of that version


BLOCKS = Quantization.blockwise(np.ones((2, 1)), axis=1, block_size=32, bits=4)
BLOCKWISE = Tensor.constant(np.ones((2, 32), np.int8), quant=BLOCKS)
# With the version that TensorFlow's converter gives these, tflite-runtime 2.14 loads them and then fails.
FAIL_ON_2_14 = [
    *((op, [F16, INDEX], F16) for op in ("GATHER", "GATHER_ND", "PAD", "PADV2", "REVERSE_V2")),
    ("EMBEDDING_LOOKUP", [INDEX, F16], F16),
    ("EQUAL", [plain("float32", 5), F32], plain("bool", 5)),
    ("NOT_EQUAL", [F16, F16], plain("bool")),
    ("FILL", [INDEX, plain("uint8", 0)], plain("uint8")),
    ("FULLY_CONNECTED", [F32, BLOCKWISE, F32], F32),
    ("FULLY_CONNECTED", [I8, quant(KERNEL, [1, 2], bits=4), I32], I8),
    ("GELU", [I16], I16),
    ("MUL", [plain("float32", 7), F32], plain("float32", 7)),
    ("QUANTIZE", [I8], I16),
    ("SLICE", [plain("float32", 6), INDEX, INDEX], F32),
    ("SPLIT", [INDEX, plain("int64")], plain("int64")),
    ("TRANSPOSE", [plain("uint16"), INDEX], plain("uint16")),
    ("TRANSPOSE_CONV", [INDEX, W8_CHANNELS, F32], F32),
]


@pytest.mark.parametrize(("op", "inputs", "output"), FAIL_ON_2_14, ids=[row[0] for row in FAIL_ON_2_14])
def test_a_runtime_without_the_kernel_does_not_load_the_file(tmp_path, op, inputs, output):
    path = tflite_file(tmp_path / "m.tflite", [], [Node(op, inputs, [output.like()])])
    version = unpack(path.read_bytes()).operatorCodes[0].version
    assert newest_versions("TensorFlow Lite 2.14")[op] < version <= newest_versions("LiteRT 2.2.0")[op]


def test_the_installed_runtime_loads_every_version_of_an_older_one(tmp_path):
    x = plain("float32")
    path = tflite_file(tmp_path / "m.tflite", [x], [], [x])
    codes = [(OPERATOR_CODES[op], version) for op, version in newest_versions("LiteRT 2.2.0").items()]

    def declare(model, _):
        model.operatorCodes = [table("OperatorCode", builtinCode=code, version=version) for code, version in codes]

    Interpreter(str(edit(path, declare)))
    codes.append((OPERATOR_CODES["STABLEHLO_COSINE"], 1))
    with pytest.raises(ValueError, match="STABLEHLO_COSINE"):
        Interpreter(str(edit(path, declare)))


@pytest.mark.parametrize(
    ("versions", "release"),
    [
        ({"CONV_2D": 1, "CUSTOM:Mine": 7}, "TensorFlow Lite 2.7 or older"),
        ({"CONV_2D": 6, "GELU": 1}, "TensorFlow Lite 2.9"),
        ({"SLICE": 6}, "TensorFlow Lite 2.14"),
        ({"STABLEHLO_COMPOSITE": 1}, "LiteRT 1.0.0"),
        ({"SLICE": 8}, "LiteRT 2.1.6"),
        ({"SLICE": 99}, None),
        ({"STABLEHLO_COSINE": 1}, None),
    ],
)
def test_the_oldest_runtime(versions, release):
    nodes = [Node(op, [F32, F32], [F32.like()], version=version) for op, version in versions.items()]
    assert oldest_runtime(Model("tflite", Graph([], nodes))) == release


@pytest.mark.parametrize(("weights", "release"), [(W4, "TensorFlow Lite 2.13"), (BLOCKWISE, "LiteRT 1.2.0")])
def test_weights_may_need_more_than_the_declared_version(weights, release):
    node = Node("FULLY_CONNECTED", [F32, weights, F32], [F32.like()], version=1)
    assert oldest_runtime(Model("tflite", Graph([], [node]))) == release


def test_an_operator_counts_with_its_highest_version(tmp_path):
    x, half, wide = F32.like(), F16.like(), plain("int32")
    nodes = [Node("CAST", [x], [half]), Node("CAST", [x], [wide]), Node("ABS", [wide], [wide.like()])]
    assert operator_versions(read(tflite_file(tmp_path / "m.tflite", [x], nodes)).graph) == {"CAST": 5, "ABS": 5}
