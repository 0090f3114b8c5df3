"""TFLite's quantisation schemes as QDQ: the kernels that ONNX Runtime finds, and the way back."""

import numpy as np
import pytest
from support.making import constant, tensor, tflite_file
from support.quantizing import onnx_kernels, stored, tflite_kernels, weight_types
from support.running import assert_same, check, convert, data, operators, read, run

import padconv
from padconv.schemas.graph import ABSENT, Node

SHAPE = (2, 10, 12, 3)
WINDOW = {"padding": 0, "stride_h": 2, "stride_w": 1}


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


@pytest.fixture(scope="module")
def schemes(tf, tmp_path_factory):
    """One network, as TensorFlow's converter writes it in each scheme."""
    from support.tensorflow import traced, write

    def network(x):
        a = tf.nn.relu6(tf.nn.conv2d(x, data(3, 3, 3, 40) / 5, 2, "SAME") + data(40))
        b = tf.nn.depthwise_conv2d(a, data(3, 3, 40, 1) / 3, [1] * 4, "SAME") + data(40, seed=1)
        c = a + tf.nn.conv2d(b, data(1, 1, 40, 40) / 6, 1, "SAME")
        d = tf.concat([tf.nn.max_pool2d(c * tf.sigmoid(c), 3, 2, "SAME"), tf.nn.avg_pool2d(a, 3, 2, "SAME")], 3)
        return tf.reduce_mean(d, [1, 2]) @ (data(80, 20) / 9) + data(20)

    def spec(**settings):
        return {"target_spec": tf.lite.TargetSpec(**settings)}

    calibrated = {"representative_dataset": lambda: ([data(*SHAPE, seed=seed)] for seed in range(3))}
    settings = {
        "int8": calibrated | {"inference_input_type": tf.int8, "inference_output_type": tf.int8},
        "uint8 interface": calibrated | {"inference_input_type": tf.uint8, "inference_output_type": tf.uint8},
        "float interface": calibrated,
        "int16": calibrated
        | spec(supported_ops=[tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8]),
        "dynamic range": {},
        "float16": spec(supported_types=[tf.float16]),
    }
    folder, function = tmp_path_factory.mktemp("schemes"), traced(network, tf.TensorSpec(SHAPE))
    return {
        name: write(folder / f"{name}.tflite", [function], optimizations=[tf.lite.Optimize.DEFAULT], **more)
        for name, more in settings.items()
    }


def verified(path, **options):
    """By `verify`, and by both runtimes from end to end."""
    convert_file = padconv.onnx_to_tflite if path.suffix == ".onnx" else padconv.tflite_to_onnx
    result = convert_file(path, f"{path}.tflite" if path.suffix == ".onnx" else f"{path}.onnx", **options)
    assert result.verified
    port = read(path).graph.inputs[0].stored
    x = data(*SHAPE, seed=7) if port == np.float32 else stored(*SHAPE, dtype=port)
    want = run(path, x, optimised=False)
    assert len(np.unique(want[0])) > 10
    # Steps add up over the layers: three of them are about 2% of the range.
    assert_same(run(result.output, x), want, tolerance=0.03, steps=3)
    return result.output


@pytest.mark.parametrize("scheme", ["int8", "uint8 interface", "float interface"])
def test_an_int8_network_runs_on_integer_kernels_and_comes_back(schemes, scheme):
    there = verified(schemes[scheme])
    kernels = onnx_kernels(there)
    assert kernels.count("QLinearConv") == 3
    assert {"QGemm", "QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearGlobalAveragePool"} <= set(kernels)
    assert kernels.count("DequantizeLinear") <= 2
    assert weight_types(there) == {"uint8"}
    back = verified(there)
    assert sorted(tflite_kernels(back)) == sorted(tflite_kernels(schemes[scheme]))
    assert back.stat().st_size <= 1.15 * schemes[scheme].stat().st_size


def test_qdq_type_int8_has_signed_tensors_and_nothing_but_qdq(schemes):
    there, x = convert(schemes["int8"], qdq_type="int8"), stored(*SHAPE, dtype="int8")
    signed = run(there, x, optimised=False)
    graph = read(there).graph
    assert not any(t.dtype == np.uint8 for t in graph.tensors())
    users = graph.users()
    integers = [node.output for node in graph.nodes if node.op == "QuantizeLinear"]
    assert {user.op for t in integers for user in users.get(t, [])} == {"DequantizeLinear"}
    assert_same(signed, run(convert(schemes["int8"]), x, optimised=False))


def test_an_int16_network_keeps_its_types(schemes):
    there = verified(schemes["int16"])
    assert (read(there).opset, weight_types(there)) == (21, {"uint8"})
    assert tflite_kernels(verified(there)).count("CONV_2D:int16") == 2
    with pytest.raises(padconv.UnsupportedError, match="opset 21"):
        convert(schemes["int16"], opset=18)


def test_a_dynamic_range_network_keeps_its_bytes(schemes):
    there = verified(schemes["dynamic range"])
    assert "QuantizeLinear" not in operators(there)
    assert weight_types(there, least=1024) == {"uint8"}
    assert weight_types(check(there, data(*SHAPE)), least=1024) == {"int8"}


def test_float16_weights_stay_so_unless_dequantised(schemes):
    x = data(*SHAPE)
    there = check(schemes["float16"], x)
    assert weight_types(there) == weight_types(check(there, x)) == {"float16"}
    assert weight_types(check(schemes["float16"], x, dequantize=True)) == {"float32"}


@pytest.mark.parametrize(("scheme", "ends"), [("float interface", 0), ("int8", 2), ("dynamic range", 0)])
def test_dequantize_leaves_only_the_interface_quantised(schemes, scheme, ends):
    there = verified(schemes[scheme], dequantize=True)
    assert sum("uantizeLinear" in op for op in operators(there)) <= 3 * ends
    assert weight_types(there) == {"float32"}


def convolution(path, dtype, weights, activation=0, zero=0):
    """One CONV_2D between quantised tensors. `zero` is counted from the middle of the type's range."""
    middle, unit = 128 * (dtype == "uint8"), 2**-8 if dtype == "int16" else 1
    x, y = tensor("x", SHAPE, dtype, 0.02 * unit, middle + zero), tensor("y", (2, 5, 12, 8), dtype, 0.07 * unit, middle)
    scales = np.float32(0.02 * unit) * weights.quant.scale
    bias = constant(9 * data(8, dtype=np.int32), np.int64 if dtype == "int16" else np.int32, scales)
    options = WINDOW | {"fused_activation_function": activation}
    return tflite_file(path, [x], [Node("CONV_2D", [x, weights, bias], [y], options)]), stored(*SHAPE, dtype=dtype)


def filters(dtype="int8", zero=0, per_channel=True):
    scales = np.linspace(0.002, 0.004, 8) if per_channel else 0.003
    return constant(stored(8, 3, 3, 3, dtype=dtype).clip(np.iinfo(dtype).min + 1), scale=scales, zero_point=zero)


@pytest.mark.parametrize("activation", [0, 1, 2, 3])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_full_range_weights_are_right_under_default_options(tmp_path, dtype, activation):
    weights = filters() if dtype == "int8" else filters("uint8", 140, per_channel=False)
    source, x = convolution(tmp_path / "m.tflite", dtype, weights, activation, zero=-20)
    there = check(source, x, steps=1)
    kernels = onnx_kernels(there)
    assert "QLinearConv" in kernels
    assert kernels.count("DequantizeLinear") == 2 * (dtype == "int8")  # a fused activation stays integer too
    [node] = read(check(there, x, want=run(source, x, optimised=False), steps=1)).graph.nodes
    assert (node.inputs[1].quant, node.attrs["fused_activation_function"]) == (weights.quant, activation)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_dequantize_clips_as_quantisation_did(tmp_path, dtype):
    source, x = convolution(tmp_path / "m.tflite", dtype, filters(), activation=3)
    assert weight_types(check(source, x, steps=1, dequantize=True)) == {"float32"}


@pytest.mark.parametrize(("opset", "in_onnx"), [(None, "int4"), (18, "int8")])
def test_int4_weights_stay_four_bits_where_the_opset_has_them(tmp_path, opset, in_onnx):
    weights = constant(stored(8, 3, 3, 3, dtype="int8") // 16, scale=np.linspace(0.03, 0.06, 8))
    weights.quant = weights.quant.with_bits(4)
    source, x = convolution(tmp_path / "m.tflite", "int8", weights)
    there = check(source, x, steps=1, opset=opset)
    assert weight_types(there) == weight_types(check(there, x, steps=1)) == {in_onnx}


def test_a_float_layer_between_quantised_ones_keeps_its_float_weights(tmp_path):
    x, y = tensor("x", SHAPE, "int8", 0.02, 3), tensor("y", (2, 5, 12, 8), "int8", 0.05, -4)
    real, result, weights = tensor("real", SHAPE), tensor("result", y.shape), data(8, 3, 3, 3) / 5
    weights[0, 0, 0, 0] = 90  # one scale for all the weights would erase the others
    nodes = [
        Node("DEQUANTIZE", [x], [real]),
        Node("CONV_2D", [real, constant(weights), constant(data(8))], [result], WINDOW),
        Node("QUANTIZE", [result], [y]),
    ]
    there = check(tflite_file(tmp_path / "m.tflite", [x], nodes), stored(*SHAPE, dtype="int8"), steps=1)
    assert "QLinearConv" not in onnx_kernels(there)


def test_a_cast_after_dequantize_takes_the_real_value(tmp_path):
    x, real, y = tensor("x", (3, 5), "int8", 0.25, 7), tensor("real", (3, 5)), tensor("y", (3, 5), "int32")
    source = tflite_file(tmp_path / "m.tflite", [x], [Node("DEQUANTIZE", [x], [real]), Node("CAST", [real], [y])])
    feed = stored(3, 5, dtype="int8")
    check(source, feed, want=[((feed - 7.0) / 4).astype(np.int32)])


def test_a_relu_that_rescales_stays_one_operator(tmp_path):
    x, y = tensor("x", (3, 50), "int8", 0.05, 7), tensor("y", (3, 50), "int8", 0.03, -60)
    source, feed = tflite_file(tmp_path / "m.tflite", [x], [Node("RELU", [x], [y])]), stored(3, 50, dtype="int8")
    assert operators(check(check(source, feed, steps=1), feed, steps=1)) == ["RELU"]


@pytest.mark.parametrize(("shape", "keep"), [((2, 5, 12), True), ((2, 3, 4), False)])
def test_a_dense_layer_of_any_rank_is_integer_and_comes_back_alone(tmp_path, shape, keep):
    x, y = tensor("x", shape, "int8", 0.02, 3), tensor("y", (2, 5, 20) if keep else (2, 20), "int8", 0.05, -4)
    operands = [x, constant(stored(20, 12, dtype="int8"), scale=0.005), constant(data(20, dtype=np.int32), scale=1e-4)]
    source = tflite_file(tmp_path / "m.tflite", [x], [Node("FULLY_CONNECTED", operands, [y], {"keep_num_dims": keep})])
    feed = stored(*shape, dtype="int8")
    there = check(source, feed, steps=1)
    assert "QGemm" in onnx_kernels(there)
    assert operators(check(there, feed, steps=1)) == ["FULLY_CONNECTED"]


def test_a_bias_with_a_quantised_dimension_of_three_is_accepted(tmp_path):
    x, y = tensor("x", SHAPE, "int8", 0.02, 3), tensor("y", (2, 5, 12, 6), "int8", 0.05, -4)
    scales, feed = np.linspace(0.002, 0.004, 6, dtype=np.float32), stored(*SHAPE, dtype="int8")

    def source(name, axis):
        weights = constant(stored(1, 3, 3, 6, dtype="int8"), scale=scales, axis=3)
        bias = constant(9 * data(6, dtype=np.int32), scale=scales * np.float32(0.02), axis=axis)
        node = Node("DEPTHWISE_CONV_2D", [x, weights, bias], [y], WINDOW | {"depth_multiplier": 2})
        return tflite_file(tmp_path / name, [x], [node])

    there = check(source("odd.tflite", 3), feed, want=run(source("regular.tflite", 0), feed), steps=1)
    assert "QLinearConv" in onnx_kernels(there)


def test_fake_quant_rounds_alike(tmp_path):
    x, y = tensor("x", (3, 50)), tensor("y", (3, 50))
    node = Node("FAKE_QUANT", [x], [y], {"min": -0.73, "max": 1.9, "num_bits": 5})
    check(tflite_file(tmp_path / "m.tflite", [x], [node]), data(3, 50))


@pytest.mark.parametrize("variant", ["plain", "no input gate", "peepholes", "projection", "layer norm"])
def test_an_int8_lstm_is_within_one_step(tf, tmp_path, variant):
    from tensorflow.lite.python.convert import mlir_quantize
    from tensorflow.lite.python.optimize import calibrator

    def operands(count, *shape, wanted=True):
        return [constant(0.3 * data(*shape, seed=seed)) if wanted else ABSENT for seed in range(count)]

    shape, cells, size = (2, 9, 7), 12, 5 if variant == "projection" else 12
    x, states = tensor("x", shape), [tensor("h", (2, size)), tensor("c", (2, cells))]
    for state in states:
        state.variable = True
    inputs = [x, *operands(4, cells, 7), *operands(4, cells, size), *operands(3, cells, wanted=variant == "peepholes")]
    inputs += operands(4, cells) + operands(1, size, cells, wanted=size == 5) + operands(1, size, wanted=size == 5)
    inputs += states + operands(4, cells, wanted=variant == "layer norm")
    if variant == "no input gate":
        inputs[1] = inputs[5] = inputs[12] = ABSENT
    options = {"fused_activation_function": 4, "cell_clip": 10.0}
    node = Node("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [tensor("y", (2, 9, size))], options)
    source = tflite_file(tmp_path / "m.tflite", [x], [node])
    measuring = calibrator.Calibrator(calibrator.add_intermediate_tensors(source.read_bytes()))
    calibrated = measuring.calibrate(lambda: ([data(*shape, seed=seed)] for seed in range(4)))
    source.write_bytes(
        mlir_quantize(calibrated, fully_quantize=True, input_data_type=tf.int8, output_data_type=tf.int8)
    )
    feed = read(source).graph.inputs[0].quant.stored(data(*shape))
    there = convert(source)
    assert_same(run(there, feed), run(source, feed), steps=1)
    assert weight_types(there, least=180) == {"uint8"}
