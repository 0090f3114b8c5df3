"""What the writers give: the same bytes each time, a faithful copy of a file's own graph, and TFLite's rules."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support.editing import unpack
from support.files import product, python
from support.making import constant, onnx_file, tensor, tflite_file
from support.running import assert_same, convert, data, read, run

from padconv.formats.staging import write_model
from padconv.schemas.graph import ABSENT, Node, Tensor
from padconv.schemas.quantization import Quantization

DIGESTS = """import hashlib, pathlib, sys
from fuzz.cases import own_seeds
for model in own_seeds(pathlib.Path(sys.argv[1])):
    print(hashlib.sha256(model).hexdigest())"""


def test_the_same_input_gives_the_same_bytes(tmp_path_factory):
    first, second = (
        python("-c", DIGESTS, tmp_path_factory.mktemp(zone), PYTHONHASHSEED=seed, TZ=zone).stdout.split()
        for seed, zone in (("1", "UTC0"), ("2", "JST-9"))
    )
    assert len(first) > 200
    assert first == second


def test_only_the_schema_tables_in_use_are_loaded(tmp_path):
    script = """import sys, padconv
padconv.onnx_to_tflite(padconv.tflite_to_onnx(sys.argv[1], verify=False).output, sys.argv[1] + "2", verify=False)
print([name for name in sys.modules if name.partition(".")[0] == "tflite"])"""
    assert python("-c", script, product(tmp_path / "m.tflite")).stdout == "[]\n"


def copied(path):
    model = read(path)
    write_model(model, copy := path.with_stem("copy"))
    return copy


@pytest.mark.parametrize("condition", [False, True])
def test_an_onnx_branch_that_returns_a_constant_is_written_back(tmp_path, condition):
    text = """(float[2] x, bool c) => (float[2] y) { y = If <
        then_branch = t () => (float[2] k) { k = Constant <value = float[2] {1, 2}> () },
        else_branch = e () => (float[2] k) { k = Neg(x) }> (c) }"""
    want = np.float32([1, 2]) if condition else -data(2)
    assert_same(run(copied(onnx_file(tmp_path / "m.onnx", text)), data(2), condition), [want])


def test_tflite_is_written_back_with_its_versions_scales_and_options(tmp_path):
    x, y = tensor("x", (None, 3), np.int8, 0.5, 1), tensor("y", (None, 2), np.int8, 0.25, -2)
    weights = quant([[1, -8, 7], [0, 3, -1]], [0.5, 0.125], packed=True)
    attrs = {"fused_activation_function": 1, "intermediates": [x, tensor("spare", (1,))]}
    path = tflite_file(
        tmp_path / "m.tflite", [x], [Node("FULLY_CONNECTED", [x, weights, ABSENT], [y], attrs, version=11)]
    )
    [node] = read(copy := copied(path)).graph.nodes
    assert (node.version, node.attrs["fused_activation_function"]) == (11, 1)
    assert [t.name for t in node.attrs["intermediates"]] == ["x", "spare"]
    assert [t.quant for t in [*node.inputs, node.output]] == [x.quant, weights.quant, None, y.quant]
    assert_same([node.inputs[1].data], [weights.data])
    assert_same(run(copy, np.int8([[3, 1, 5]])), [np.int8([[28, -2]])])


def test_tflite_output_is_aligned_and_fills_both_opcode_fields(tmp_path):
    text = "(float[5] x) => (y) { a = Mul(x, v) g = Gelu(a) y = Div(w, g) }"
    path = convert(onnx_file(tmp_path / "m.onnx", text, 20, v=data(5), w=data(5, seed=1)))
    model = unpack(content := path.read_bytes())
    assert [content.index(buffer.data.tobytes()) % 16 for buffer in model.buffers[1:]] == [0, 0]
    assert model.buffers[0].data is None
    assert [(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes] == [
        (18, 18),
        (150, 127),
        (42, 42),
    ]


def quant(values, scale=0.5, packed=False):
    return Tensor.constant(np.int8(values), quant=Quantization.of(np.int8, scale, packed=packed))


def plain(dtype, rank=4, size=2):
    return tensor("", (size,) * rank, dtype)


def quantised(dtype, scale=0.5):
    return tensor("", (2,) * 4, dtype, scale)


F32, I32, I8, I16, U8 = plain("float32"), plain("int32"), quantised("int8"), quantised("int16"), quantised("uint8")
KERNEL = np.ones((2,) * 4)
W8, W8_CHANNELS, W4 = quant(KERNEL), quant(KERNEL, [1, 2]), quant(KERNEL, packed=True)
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
    ("WHERE", [F32], plain("int64"), {}, 2),
]


@pytest.mark.parametrize(("op", "inputs", "output", "options", "version"), VERSIONS, ids=[row[0] for row in VERSIONS])
def test_operator_versions_follow_tflite(tmp_path, op, inputs, output, options, version):
    path = tflite_file(tmp_path / "m.tflite", [], [Node(op, inputs, [output.like()], options)])
    assert unpack(path.read_bytes()).operatorCodes[0].version == version
    Interpreter(str(path))  # raises if LiteRT has no kernel of that version
