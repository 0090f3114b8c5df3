"""What ONNX Runtime's quantiser and quantisation-aware training write."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from support.making import onnx_file
from support.quantizing import qdq_file, quant, stored, tflite_kernels, weight_types
from support.running import assert_same, check, convert, data, run

import padconv

X = data(2, 3, 10, 12)
NETWORK = """(float[2,3,10,12] x) => (float[2,30] y) {
    a = Conv<pads=[1,1,1,1]>(x, first, bias) b = Relu(a) p = Pad(b, pads) c = Conv<group=24>(p, depthwise, bias)
    d = Add(b, c) m = GlobalAveragePool(d) g = Sigmoid(m) e = Mul(d, g) l = LeakyRelu(e)
    h = MaxPool<kernel_shape=[2,2], strides=[2,2]>(l) v = AveragePool<kernel_shape=[2,2], strides=[2,2]>(d)
    j = Concat<axis=1>(h, v) f = Flatten(j) k = Gemm(f, dense, offset) y = MatMul(k, last) }"""
CONSTANTS = {
    "first": data(24, 3, 3, 3) / 5,
    "depthwise": data(24, 1, 3, 3) / 3,
    "bias": data(24),
    "pads": [0, 0, 1, 1, 0, 0, 1, 1],
    "dense": data(1440, 20) / 40,
    "offset": data(20),
    "last": data(20, 30) / 4,
}
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
# Without VNNI, ONNX Runtime's own kernels saturate on full-range int8 weights, and would be no oracle.
SIGNED = {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True}
TRAINED = {"AddQDQPairToWeight": True, "QuantizeBias": False, "DedicatedQDQPair": True}
SETTINGS = {
    "default": ({}, "int8"),
    "per-channel": ({"per_channel": True}, "int8"),
    "uint8 data": (SIGNED, "int8"),
    "uint8": (UNSIGNED, "uint8"),
    "off-centre weights": ({"extra_options": {"WeightSymmetric": False}}, "uint8"),
    "float weights": ({"per_channel": True, "extra_options": TRAINED}, "int8"),
    "contrib": ({"extra_options": {"UseQDQContribOps": True}}, "int8"),
    "int16": ({"activation_type": QuantType.QInt16, "extra_options": {"ActivationSymmetric": True}}, "int16"),
    "int4": ({"weight_type": QuantType.QInt4, "per_channel": True}, "int8"),
    "QOperator": (SIGNED | {"quant_format": QuantFormat.QOperator}, "int8"),
    "QOperator uint8": (UNSIGNED | {"quant_format": QuantFormat.QOperator}, "uint8"),
}


class OneSample:
    def __init__(self, x):
        self.feeds = [{"x": x}]

    def get_next(self):
        return self.feeds.pop() if self.feeds else None


def quantised(tmp_path, text, settings, **constants):
    quantize_static(
        onnx_file(tmp_path / "f.onnx", text, 21, **constants), tmp_path / "q.onnx", OneSample(X), **settings
    )
    return tmp_path / "q.onnx"


@pytest.mark.parametrize(("settings", "dtype"), SETTINGS.values(), ids=SETTINGS)
def test_a_static_model_becomes_an_integer_one(tmp_path, settings, dtype):
    source = quantised(tmp_path, NETWORK, settings, **CONSTANTS)
    result = padconv.onnx_to_tflite(source)
    assert result.verified
    assert_same(run(result.output, X), run(source, X, optimised=False), tolerance=0.02)
    kernels = tflite_kernels(result.output)
    for op in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "MUL", "MEAN", "CONCATENATION"):
        assert f"{op}:{dtype}" in kernels
        assert f"{op}:float32" not in kernels
    assert not any(kernel.startswith(("PAD", "RELU")) for kernel in kernels)
    assert weight_types(result.output) <= {"int4", "int8", "uint8"}


@pytest.mark.parametrize(
    ("body", "kernel"),
    [
        ("y = Conv<strides=[2,1]>(x, first, bias)", "CONV_2D"),
        ("y = MatMul(x, matrix)", "FULLY_CONNECTED"),
        ("f = Flatten<axis=3>(x) y = Gemm(f, matrix, seven)", "FULLY_CONNECTED"),
        ("y = Add(x, row)", "ADD"),
        ("y = Mul(x, row)", "MUL"),
        ("y = Sigmoid(x)", "LOGISTIC"),
        ("y = Softmax<axis=1>(x)", "SOFTMAX"),
        ("p = Add(x, x) y = LeakyRelu(p)", "LEAKY_RELU"),
        ("p = Add(x, x) y = GlobalAveragePool(p)", "MEAN"),
        ("p = Add(x, x) y = Pad(p, pads)", "PAD"),
        ('p = Add(x, x) y = Resize(p, "", double)', "RESIZE_NEAREST_NEIGHBOR"),
        ('p = Add(x, x) t = Transpose<perm=[0,1,3,2]>(p) y = Resize<mode="linear">(t, "", double)', "RESIZE_BILINEAR"),
        ("p = Add(x, x) s, y = Split<axis=3, num_outputs=2>(p)", "SPLIT"),
    ],
)
def test_a_qoperator_is_within_one_step(tmp_path, body, kernel):
    constants = CONSTANTS | {"matrix": data(12, 7), "seven": data(7), "row": data(12)}
    text = f"(float[2,3,10,12] x) => (float[] y) {{ {body} }}"
    settings = SETTINGS["QOperator"][0]
    source = quantised(tmp_path, text, settings, double=np.float32([1, 1, 2, 2]), **constants)
    graph = onnx.load(source).graph
    assert any(node.op_type.startswith(("QLinear", "QGemm")) for node in graph.node)
    [step] = [onnx.numpy_helper.to_array(t) for t in graph.initializer if t.name == graph.node[-1].input[1]]
    there, [want] = convert(source), run(source, X, optimised=False)
    for optimised in (False, True):
        assert np.abs(np.rint((run(there, X, optimised=optimised)[0] - want) / step)).max() <= 1
    assert f"{kernel}:int8" in tflite_kernels(there)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
@pytest.mark.parametrize("body", ["y = Conv<pads=[1,0,2,1]>(x, first, bias)", "y = MatMul(x, matrix)"])
def test_a_dynamic_model_rounds_alike_and_keeps_its_bytes(tmp_path, body, weight_type, per_channel):
    text = f"(float[n,3,10,12] x) => (float[] y) {{ {body} }}"
    plain, source = onnx_file(tmp_path / "f.onnx", text, matrix=data(12, 30), **CONSTANTS), tmp_path / "q.onnx"
    signed = weight_type == QuantType.QInt8
    quantize_dynamic(plain, source, weight_type=weight_type, per_channel=per_channel, reduce_range=signed)
    for x in (X, np.abs(X), -np.abs(X[:1]), 0 * X):
        assert weight_types(check(source, x)) == {"int8"}


def test_qlinear_where_rescales_both_sides(tmp_path):
    text = """(bool[3,5] c, uint8[3,5] p, uint8[5] q) => (uint8[3,5] y) {
        y = com.microsoft.QLinearWhere(c, p, p_s, p_z, q, q_s, q_z, y_s, y_z) }"""
    quants = quant("p", "uint8", 0.02, 90) | quant("q", "uint8", 0.05, 140) | quant("y", "uint8", 0.037, 120)
    model = onnx.load(source := onnx_file(tmp_path / "m.onnx", text, **quants))
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, source)
    check(source, data(3, 5, dtype=bool), stored(3, 5, dtype="uint8"), stored(5, dtype="uint8"), steps=1)


def test_a_missing_scale_is_invalid(tmp_path):
    text = '(uint8[3,3] x) => (uint8[3,3] y) { y = QLinearMatMul(x, "", x_z, x, x_s, x_z, x_s, x_z) }'
    with pytest.raises(padconv.InvalidInputError):
        convert(onnx_file(tmp_path / "m.onnx", text, **quant("x", "uint8", 0.1)))


def test_integer_sums_are_exact_or_refused(tmp_path):
    def source(depth):
        text = f"(uint8[3,{depth}] x) => (int32[3,5] y) {{ y = MatMulInteger(x, w, a, b) }}"
        return onnx_file(tmp_path / "m.onnx", text, w=stored(depth, 5, dtype="uint8"), a=np.uint8(9), b=np.uint8(130))

    check(source(40), stored(3, 40, dtype="uint8"))
    with pytest.raises(padconv.UnsupportedError, match="too large"):
        convert(source(4000))


FAKE = "q = QuantizeLinear<axis={0}>({1}, w_s, w_z) w = DequantizeLinear<axis={0}>(q, w_s, w_z) "
NORM = "n = BatchNormalization(c, gamma, beta, beta, variance) "


@pytest.mark.parametrize(
    ("body", "kernels"),
    [
        (FAKE.format(0, "filters") + "c = Conv(x, w, beta) y = Relu(c)", ["CONV_2D"]),
        (FAKE.format(0, "filters") + "c = Conv(x, w) " + NORM + "y = Relu(n)", ["CONV_2D"]),
        (FAKE.format(1, "filters") + "c = ConvTranspose(x, w) " + NORM + "y = Relu(n)", ["TRANSPOSE_CONV", "RELU"]),
        (FAKE.format(1, "matrix") + "c = MatMul(x, w) y = Add(c, beta)", ["FULLY_CONNECTED"]),
        (
            FAKE.format(0, "filters") + "c = Conv(x, w) r = Relu(c) y = MaxPool<kernel_shape=[2,2]>(r)",
            ["CONV_2D", "MAX_POOL_2D"],
        ),
    ],
)
def test_a_trained_layer_takes_the_scale_that_follows_it(tmp_path, body, kernels):
    x = stored(2, 4, 6, 9, dtype="int8")
    constants = {"filters": data(4, 4, 3, 3).clip(-2, 2) / 5, "matrix": data(9, 4).clip(-2, 2) / 5, "beta": data(4)}
    constants |= {"gamma": np.float32([1.5, -0.7, 0, 0.2]), "variance": np.float32([0.5, 1, 2, 0.1])}
    quants = quant("x", "int8", 0.02) | quant("y", "int8", 0.04) | quant("w", "int8", [0.004, 0.005, 0.006, 0.007])
    there = check(qdq_file(tmp_path / "m.onnx", body, x, **constants, **quants), x, steps=1)
    assert tflite_kernels(there) == [f"{op}:int8" for op in kernels]


def test_a_scale_stays_outside_weights_that_cannot_change_sign(tmp_path):
    x, weights = stored(2, 9, dtype="int8"), stored(9, 30, dtype="int8")
    weights[0, 0] = -128
    quants = quant("x", "int8", 0.02) | quant("y", "int8", 0.1) | quant("w", "int8", 0.01)
    body = "w = DequantizeLinear(q, w_s, w_z) p = MatMul(x, w) y = Mul(p, k)"
    there = check(qdq_file(tmp_path / "m.onnx", body, x, q=weights, k=np.float32(-1.5), **quants), x, steps=1)
    assert "MUL:float32" in tflite_kernels(there)
    assert weight_types(there) == {"int8"}


def test_a_layer_with_no_scale_for_its_result_runs_in_float_and_is_named(tmp_path):
    x, quants = stored(2, 4, 6, 9, dtype="int8"), quant("x", "int8", 0.02) | quant("y", "int8", 0.08)
    body = FAKE.format(0, "filters") + "c = Conv<pads=[1,1,1,1]>(x, w) y = Add(c, x)"
    source = qdq_file(tmp_path / "m.onnx", body, x, filters=data(4, 4, 3, 3) / 5, **quants, **quant("w", "int8", 0.005))
    result = padconv.onnx_to_tflite(source, verify=False)
    assert result.notes == ["these run in float: CONV_2D x1 ('c'); ADD x1 ('y')"]
    assert weight_types(result.output, least=100) == {"int8"}
    assert_same(run(result.output, x), run(source, x, optimised=False), steps=1)


def test_fp16_gives_the_results_of_the_rounded_weights(tmp_path):
    rounded = {k: v if k == "pads" else v.astype(np.float16).astype(np.float32) for k, v in CONSTANTS.items()}
    want = run(onnx_file(tmp_path / "rounded.onnx", NETWORK, **rounded), X)
    source = onnx_file(tmp_path / "m.onnx", NETWORK, **CONSTANTS)
    there = check(source, X, want=want, fp16=True)
    assert weight_types(there) == {"float16"}
    assert there.stat().st_size < 0.55 * source.stat().st_size


@pytest.mark.parametrize("size", [1e6, 1e-7])
def test_fp16_leaves_weights_beyond_its_range(tmp_path, size):
    text = "(float[3,12] x) => (float[3,30] y) { y = MatMul(x, w) }"
    source = onnx_file(tmp_path / "m.onnx", text, w=size * data(12, 30))
    assert weight_types(check(source, data(3, 12), fp16=True)) == {"float32"}


@pytest.mark.parametrize("faint", [np.s_[3, :], np.s_[:, 7]], ids=["input", "output"])
def test_fp16_does_not_flush_a_faint_channel(tmp_path, faint):
    w, x = data(12, 30), np.eye(12, dtype=np.float32)
    w[faint] *= 2e-8
    source = onnx_file(tmp_path / "m.onnx", "(float[12,12] x) => (float[12,30] y) { y = MatMul(x, w) }", w=w)
    result = padconv.onnx_to_tflite(source, fp16=True, verify=False)
    np.testing.assert_allclose(run(result.output, x)[0], w, rtol=1e-3)
    assert "stay float32" in result.notes[0]


def test_fp16_flushes_a_faint_weight_among_strong_ones(tmp_path):
    w = data(12, 30)
    w[3, 7] = 2e-8
    source = onnx_file(tmp_path / "m.onnx", "(float[3,12] x) => (float[3,30] y) { y = MatMul(x, w) }", w=w)
    assert weight_types(check(source, data(3, 12), tolerance=1e-3, fp16=True)) == {"float16"}
