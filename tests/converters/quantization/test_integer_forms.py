"""Quantised operators that have no TFLite kernel as they stand: no float is left, and the result is within a step."""

import numpy as np
import pytest
from support.engines import left_to_cpu, run_on
from support.making import onnx_file
from support.quantizing import qdq_file, quant, spanning, stored, tflite_kernels
from support.running import assert_same, check, convert, data, operators, read, run

import padconv

SHAPE = (1, 4, 7, 10)
CONSTANTS = {"three": np.float32(3), "zero": np.float32(0), "six": np.float32(6), "minus": np.float32(-0.7)}
CONSTANTS |= {"gains": data(4, 1, 1), "offsets": data(4, 1, 1, seed=1), "slopes": data(4, 1, 1) / 3}
FORMS = {
    "y = HardSigmoid(x)": (0, 1),
    "a = Add(x, three) c = Clip(a, zero, six) y = Div(c, six)": (0, 1),
    "a = Mul(x, minus) y = Sub(a, three)": (-7, 0),
    "a = Mul(x, gains) y = Add(a, offsets)": (-7, 8),
    "y = PRelu(x, slopes)": (-2, 5),
    "y = Neg(x)": (-5, 3),
    "a = Div(x, three) y = Erf(a)": (-1, 1),
    "y = Gelu(x)": (-0.2, 5),
    "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)": (-3, 5),
    "y = AveragePool<kernel_shape=[2,3], pads=[1,0,1,2]>(x)": (-1, 3),
    "y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)": (-1, 3),
    "y = Concat<axis=1>(x, x)": (-900, 700),
    "y = Concat<axis=2>(x, x)": (-0.01, 0.02),
}


def model(tmp_path, body, dtype):
    x = stored(*SHAPE, dtype=dtype)
    quants = spanning("x", dtype, -3, 5) | spanning("y", dtype, *FORMS[body])
    return qdq_file(tmp_path / "m.onnx", body, x, **quants, **CONSTANTS), x


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("body", FORMS)
def test_a_form_is_integer_and_within_a_step(tmp_path, body, dtype):
    source, x = model(tmp_path, body, dtype)
    assert not any("float" in kernel for kernel in tflite_kernels(check(source, x, steps=1)))


@pytest.mark.parametrize("body", FORMS)
def test_a_form_is_right_on_micro(tmp_path, body):
    source, x = model(tmp_path, body, "int8")
    there = convert(source, target="ethos-u")
    assert not any("float" in kernel for kernel in tflite_kernels(there))
    assert_same(run_on("micro", there, x), run(source, x, optimised=False), steps=1)


def test_the_forms_leave_nothing_to_the_cpu_of_an_ethos_u(tmp_path):
    body = """a = Gelu(x) q = QuantizeLinear(a, x_s, x_z) d = DequantizeLinear(q, x_s, x_z)
        y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(d)"""
    quants = spanning("x", "int8", -3, 5) | spanning("y", "int8", -1, 4)
    source = qdq_file(tmp_path / "m.onnx", body, stored(*SHAPE, dtype="int8"), **quants)
    assert left_to_cpu("ethos-u", convert(source, target="ethos-u")) == 0


@pytest.mark.parametrize(("first", "second"), [(1e-9, 0.05), (0.05, 1e-7)])
def test_scales_that_are_worlds_apart_go_through_float(tmp_path, first, second):
    x = stored(*SHAPE, dtype="int8")
    quants = quant("x", "int8", first) | quant("y", "int8", second)
    assert "DEQUANTIZE" in operators(check(qdq_file(tmp_path / "m.onnx", "y = Identity(x)", x, **quants), x))


def test_slopes_that_eight_bits_cannot_hold_stay_float(tmp_path):
    x, quants = stored(*SHAPE, dtype="int8"), spanning("x", "int8", -3, 5) | spanning("y", "int8", -0.2, 0.2)
    slopes = np.float32([40, 0.05, -0.03, 0.07]).reshape(4, 1, 1)
    source = qdq_file(tmp_path / "m.onnx", "y = PRelu(x, slopes)", x, slopes=slopes, **quants)
    assert "PRELU:float32" in tflite_kernels(check(source, x, steps=1))


FLOAT_PORTS = """(float[2,9] x) => (float[2,9] y, int64[2] label) {
    q = QuantizeLinear(x, x_s, x_z) d = DequantizeLinear(q, x_s, x_z) a = Abs(d)
    r = QuantizeLinear(a, y_s, y_z) y = DequantizeLinear(r, y_s, y_z) label = ArgMax<axis=1, keepdims=0>(y) }"""


@pytest.mark.parametrize(("io_type", "shift"), [("int8", 0), ("uint8", 128)])
def test_io_type_gives_a_quantised_model_integer_ports(tmp_path, io_type, shift):
    source = onnx_file(tmp_path / "m.onnx", FLOAT_PORTS, **quant("x", "int8", 0.02, 5), **quant("y", "int8", 0.04, -99))
    result, steps = padconv.onnx_to_tflite(source, io_type=io_type), stored(2, 9, dtype="int8").astype(np.int32)
    assert result.verified
    want, _ = run(source, (np.float32(0.02) * (steps - 5)).astype(np.float32), optimised=False)
    got = run(result.output, (steps + shift).astype(io_type))
    assert_same(got[:1], [(np.rint(want / 0.04) - 99 + shift).astype(io_type)], steps=1)
    assert_same(got[1:], [np.argmax(got[0], axis=1)])


def test_rounding_excuses_a_tie_between_labels_but_no_other_rule_for_ties(tmp_path):
    scales = quant("x", "int8", 0.02, 5) | quant("y", "int8", 0.04, -99)
    source = onnx_file(tmp_path / "m.onnx", FLOAT_PORTS, **scales)
    last = onnx_file(tmp_path / "last.onnx", FLOAT_PORTS.replace("axis=1", "axis=1, select_last_index=1"), **scales)
    assert padconv.verify(source, convert(source)).ok
    assert padconv.verify(source, convert(last)).verdict == "mismatch"


@pytest.mark.parametrize("dequantize", [False, True])
def test_io_type_float32_takes_and_gives_real_values(tmp_path, dequantize):
    source, _ = model(tmp_path, "y = Neg(x)", "int8")
    lite = convert(source)
    port, real = read(lite).graph.inputs[0].quant, data(*SHAPE)
    result = padconv.tflite_to_onnx(lite, tmp_path / "f.onnx", io_type="float32", dequantize=dequantize)
    assert result.verified
    error = np.abs(run(result.output, real)[0] + np.clip(real, *port.range)).max()
    assert error < (0.02 if dequantize else 0.04)
    assert any("uantizeLinear" in op for op in operators(result.output)) != dequantize


def test_io_type_needs_a_scale(tmp_path):
    source = onnx_file(tmp_path / "m.onnx", "(float[2,9] x) => (float[2,9] y) { y = Abs(x) }")
    with pytest.raises(padconv.InvalidInputError, match="--quantize int8"):
        convert(source, io_type="int8")
