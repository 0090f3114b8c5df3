"""`--qdq-type`: how 8-bit activations and weights are stored in ONNX."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.engines import run_on
from support.making import constant, tensor, tflite_file
from support.quantizing import onnx_kernels, stored
from support.running import assert_same, convert, read, run

import padconv
from padconv.runtimes.session import LoadError
from padconv.schemas.graph import Node

X = stored(1, 4, 5, 16, dtype="int8")


@pytest.fixture
def source(tmp_path):
    """A convolution, the sum with a constant, and a dense layer."""
    x, conv = tensor("x", X.shape, np.int8, 0.02, -3), tensor("conv", (1, 4, 5, 6), np.int8, 0.1, 5)
    total, y = tensor("total", conv.shape, np.int8, 0.12, -1), tensor("y", (1, 7), np.int8, 1.5, 2)
    scales = np.linspace(0.005, 0.01, 6)
    filters = constant(stored(6, 1, 1, 16, dtype="int8").clip(-127), scale=scales)
    dense = constant(stored(7, 120, dtype="int8").clip(-127), scale=0.01)
    steps = {"stride_w": 1, "stride_h": 1, "dilation_w_factor": 1, "dilation_h_factor": 1}
    nodes = [
        Node("CONV_2D", [x, filters, constant(np.arange(-3, 3) * 900, np.int32, 0.02 * scales)], [conv], steps),
        Node("ADD", [conv, constant(stored(1, 4, 5, 6, dtype="int8"), scale=0.03)], [total]),
        Node("FULLY_CONNECTED", [total, dense, constant(np.arange(-3, 4) * 9000, np.int32, 0.12 * 0.01)], [y]),
    ]
    return tflite_file(tmp_path / "model.tflite", [x], nodes)


def test_u8s8_has_signed_weights_and_runs_on_integer_kernels(source):
    converted = convert(source, qdq_type="u8s8")
    graph = read(converted).graph
    layers = [node for node in graph.nodes if node.op in ("Conv", "Gemm")]
    assert [[operand.producer.inputs[2].dtype for operand in node.inputs[:2]] for node in layers] == [
        [np.uint8, np.int8]
    ] * 2
    assert {"QLinearConv", "QLinearAdd", "QGemm"} <= set(onnx_kernels(converted))
    assert_same(run(converted, X, optimised=False), run(convert(source), X, optimised=False))


def test_u8s8_verifies_and_says_where_it_overflows(source):
    result = padconv.tflite_to_onnx(source, qdq_type="u8s8")
    assert result.verified
    assert any("without VNNI" in note for note in result.notes)
    samples = [stored(*X.shape, dtype="int8", seed=seed) for seed in range(3)]
    gaps = [np.abs(run(result.output, x)[0].astype(int) - run(source, x)[0]).max() for x in samples]
    overflows_here = max(gaps) > 4
    assert any("optimiser" in warning for warning in result.report.warnings) == overflows_here


def test_openvino_is_right_on_int8_weights_or_the_cure_is_named(source):
    """Whether its kernels overflow depends on the processor."""
    samples = [stored(*X.shape, dtype="int8", seed=seed) for seed in range(3)]
    converted = convert(source, qdq_type="u8s8", target="openvino")
    gaps = [np.abs(run_on("openvino", converted, x)[0].astype(int) - run(source, x)[0]).max() for x in samples]
    report = padconv.verify(source, converted, target="openvino")
    assert report.ok == (max(gaps) <= 2)
    assert report.ok or "without VNNI" in report.summary


@pytest.mark.parametrize("qdq_type", ["int8", "u8s8"])
def test_int8_weights_load_in_opencv(source, qdq_type):
    converted = convert(source, qdq_type=qdq_type)
    assert_same(run_on("opencv", converted, X), run(source, X), steps=1)


def test_opencv_still_fails_on_a_dequantised_bias(source):
    converted = convert(source, qdq_type="int8")
    model = onnx.load(converted)
    place, gemm = next((n, node) for n, node in enumerate(model.graph.node) if node.op_type == "Gemm")
    gemm.input[2] = "bias"
    model.graph.node.insert(place, helper.make_node("DequantizeLinear", ["stored_bias", "bias_scale"], ["bias"]))
    model.graph.initializer.append(numpy_helper.from_array(np.arange(7, dtype=np.int32), "stored_bias"))
    model.graph.initializer.append(numpy_helper.from_array(np.float32(0.12 * 0.01), "bias_scale"))
    onnx.save(model, converted)
    onnx.checker.check_model(converted)
    with pytest.raises(LoadError):
        run_on("opencv", converted, X)
