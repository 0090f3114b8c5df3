"""The smallest case of each fault that random graphs have found."""

import numpy as np
import onnx
import pytest
from support.making import constant, onnx_file, tensor, tflite_file
from support.running import check, data, operators
from support.targets import Operators

import padconv
from padconv.schemas.graph import Graph, Node


def test_a_dense_layer_that_keeps_the_rank_of_a_vector(tmp_path):
    m = Operators()
    y = m.add("FULLY_CONNECTED", m.input(8), data(3, 8), data(3), shape=[3], keep_num_dims=True)
    check(m.write(tmp_path / "m.tflite", y), *m.feeds, want=[data(3, 8) @ m.feeds[0] + data(3)])


@pytest.mark.parametrize("alpha", [1.0, 0.1])
def test_celu_of_a_scalar_is_a_scalar(tmp_path, alpha):
    source = onnx_file(tmp_path / "m.onnx", f"(float x) => (float y) {{ y = Celu<alpha={alpha}>(x) }}")
    check(source, np.float32(-0.3), want=[np.array(alpha * np.expm1(-0.3 / alpha), np.float32)])


def test_onnx_runtime_moves_no_transpose_below_a_resize(tmp_path):
    m = Operators()
    turned = m.add("TRANSPOSE", m.input(2, 4, 5, 3), [0, 3, 1, 2], shape=[2, 3, 4, 5])
    resized = m.add("RESIZE_BILINEAR", turned, [8, 2], shape=[2, 8, 2, 5])
    check(m.write(tmp_path / "m.tflite", m.add("RESHAPE", resized, [2, 40, 2], shape=[2, 40, 2])), *m.feeds)


@pytest.mark.parametrize(
    "layer",
    ["Conv(s, w)", "ConvTranspose(s, w)", "MaxPool<kernel_shape=[2,3]>(s)", "AveragePool<kernel_shape=[2,3]>(s)"],
)
@pytest.mark.parametrize("batch", [1, 3])
def test_a_slice_may_leave_a_layer_no_rows(tmp_path, layer, batch):
    text = f"(float[n,2,5,6] x) => (float[?,?,?,?] y) {{ s = Slice(x, one, end) y = {layer} }}"
    check(onnx_file(tmp_path / "m.onnx", text, w=data(2, 2, 2, 3), one=[1], end=[99]), data(batch, 2, 5, 6))


@pytest.mark.parametrize("op", ["Max", "Div", "Add"])
def test_one_number_of_a_higher_rank_adds_axes_between_quantised_tensors(tmp_path, op):
    text = (
        f"(int8[3] x) => (int8[1,3] y) {{ r = DequantizeLinear(x, s, z) t = {op}(r, c) y = QuantizeLinear(t, u, z) }}"
    )
    constants = {"s": np.float32(0.1), "u": np.float32(0.3), "z": np.int8(2), "c": np.float32([[0.7]])}
    check(onnx_file(tmp_path / "m.onnx", text, **constants), data(3, dtype=np.int8), steps=1)


def test_onnx_runtime_loads_a_branch_with_a_quantised_constant_between_layers(tmp_path):
    def image(name):
        return tensor(name, (2, 5, 4, 3), np.uint8, 0.05, 120)

    x, fed, layer, result, same = map(image, ["x", "fed", "layer", "result", "same"])
    weights, bias = constant(data(3, 1, 1, 3, dtype=np.uint8), None, 0.005, 100), constant([9, 0, -9], np.int32, 25e-5)
    slopes = constant([[[[10, 90, 250]]]], np.uint8, 0.005, 128)
    nodes = [Node("CONV_2D", [fed, weights, bias], [layer], {"stride_w": 1, "stride_h": 1})]
    nodes.append(Node("PRELU", [layer, slopes], [result]))
    branches = {"then_graph": Graph([fed], nodes, [result]), "else_graph": Graph([same], [], [same])}
    flag = tensor("flag", (), bool)
    source = tflite_file(tmp_path / "m.tflite", [flag, x], [Node("IF", [flag, x], [image("y")], branches)])
    check(source, True, data(2, 5, 4, 3, dtype=np.uint8), steps=1)


@pytest.mark.parametrize("op", ["Add", "Sub"])
def test_int16_scales_that_are_powers_of_two(tmp_path, op):
    text = f"""(int16[2,3] a, int16[2,3] b) => (int16[2,3] y) {{
        p = DequantizeLinear(a, s, z) q = DequantizeLinear(b, t, z) r = {op}(p, q) y = QuantizeLinear(r, u, z) }}"""
    scales = {"s": np.float32(2**-12), "t": np.float32(2**-13), "u": np.float32(2**-11)}
    feeds = [data(2, 3, dtype=np.int16, seed=seed) * 100 for seed in (0, 1)]
    converted = check(onnx_file(tmp_path / "m.onnx", text, 21, z=np.int16(0), **scales), *feeds, steps=1)
    assert operators(converted) == [op.upper()]


@pytest.mark.parametrize("length", ["20000", "n"])
@pytest.mark.parametrize(("op", "scale"), [("ReduceMean", 0.1), ("ReduceSum", 2000)])
def test_a_long_int8_sum_does_not_overflow(tmp_path, op, scale, length):
    text = f"""(int8[2,{length}] x) => (int8[2,1] y) {{
        p = DequantizeLinear(x, s, z) r = {op}(p, last) y = QuantizeLinear(r, t, z) }}"""
    source = onnx_file(tmp_path / "m.onnx", text, s=np.float32(0.1), t=np.float32(scale), z=np.int8(0), last=[1])
    check(source, np.int8([[-110], [90]]).repeat(20000, 1), want=[np.int8([[-110], [90]])])


def test_onnx_runtime_loads_a_transposed_quantised_tensor_that_a_branch_reads(tmp_path):
    def image(name, scale=0.3):
        return tensor(name, (2, 9, 4, 8), np.uint8, scale, 121)

    x, real, flag = tensor("x", (2, 9, 4, 8)), tensor("real", (2, 9, 4, 8)), tensor("flag", (), bool)
    fine, coarse, a, b, c, d = (
        image("fine", 0.1),
        image("coarse"),
        image("a", 0.1),
        image("b"),
        image("c", 0.1),
        image("d"),
    )
    rescaled, pooled = image("rescaled"), image("pooled")
    window = {"stride_w": 1, "stride_h": 1, "filter_width": 3, "filter_height": 1}
    branches = {
        "then_graph": Graph([a, b], [Node("QUANTIZE", [a], [rescaled])], [rescaled]),
        "else_graph": Graph([c, d], [Node("MAX_POOL_2D", [d], [pooled], window)], [pooled]),
    }
    nodes = [Node("QUANTIZE", [x], [fine]), Node("DEQUANTIZE", [fine], [real]), Node("QUANTIZE", [real], [coarse])]
    source = tflite_file(
        tmp_path / "m.tflite", [flag, x], [*nodes, Node("IF", [flag, fine, coarse], [image("y")], branches)]
    )
    assert padconv.tflite_to_onnx(source).verified  # in a child process, which the crash would end


def test_an_int8_resize_does_not_drift_on_a_long_dynamic_axis(tmp_path):
    text = """(int8[1,2,n] x) => (int8[1,2,?] y) { p = DequantizeLinear(x, s, z)
        r = Resize<mode="linear", coordinate_transformation_mode="align_corners">(p, , twice)
        y = QuantizeLinear(r, s, z) }"""
    source = onnx_file(tmp_path / "m.onnx", text, s=np.float32(0.1), z=np.int8(0), twice=np.float32([1, 1, 2]))
    check(source, data(1, 2, 300, dtype=np.int8), steps=1)


def test_a_resize_in_a_branch_with_a_dynamic_batch_passes_the_checker(tmp_path):
    x, fed, same = (tensor(name, (None, 3, None, 4)) for name in ("x", "fed", "same"))
    resized, flag = tensor("resized", (None, 2, 9, 4)), tensor("flag", (), bool)
    resize = Node("RESIZE_BILINEAR", [fed, constant([2, 9], np.int32)], [resized], {"half_pixel_centers": True})
    branches = {"then_graph": Graph([fed], [resize], [resized]), "else_graph": Graph([same], [], [same])}
    choice = Node("IF", [flag, x], [tensor("y", (None, None, None, 4))], branches)
    converted = check(tflite_file(tmp_path / "m.tflite", [flag, x], [choice]), True, data(2, 3, 5, 4))
    onnx.checker.check_model(converted, full_check=True)


@pytest.mark.parametrize(
    ("op", "shape", "attrs", "told"),
    [
        (
            "AVERAGE_POOL_2D",
            None,
            {"stride_w": 1, "stride_h": 1, "filter_width": 1, "filter_height": 3},
            "always empty",
        ),
        ("RESHAPE", [-1, 1, 0, 2], {}, "cannot infer the -1"),
    ],
)
def test_what_only_litert_does_with_an_empty_tensor_is_refused(tmp_path, op, shape, attrs, told):
    x, y = tensor("x", (1, None, 0, 2)), tensor("y", (None, None, 0, 2))
    node = Node(op, [x, constant(shape, np.int32)] if shape else [x], [y], attrs)
    with pytest.raises(padconv.UnsupportedError, match=told):
        padconv.tflite_to_onnx(tflite_file(tmp_path / "m.tflite", [x], [node]), verify=False)


def test_a_layer_after_a_change_of_scale_keeps_its_bias_under_onnx_runtimes_optimiser(tmp_path):
    x, coarser = tensor("x", (2, 3), np.int8, 0.003, -128), tensor("coarser", (2, 3), np.int8, 0.004, -128)
    weights, bias = constant([[50, 45, -127]], np.int8, 0.004), constant([-12000], np.int32, 0.004 * 0.004)
    layer = Node("FULLY_CONNECTED", [coarser, weights, bias], [tensor("y", (2, 1), np.int8, 0.002, 100)])
    source = tflite_file(tmp_path / "m.tflite", [x], [Node("QUANTIZE", [x], [coarser]), layer])
    check(source, np.int8([[-128, -128, -128], [-128, 45, -128]]), want=[np.int8([[4], [51]])], steps=1)


def test_a_branch_whose_result_has_another_scale_than_its_operators_is_refused(tmp_path):
    x, first, second, y = (tensor(name, (2, 3), np.int8, 0.03) for name in ("x", "first", "second", "y"))
    flag, larger = tensor("flag", (), bool), tensor("larger", (2, 3), np.int8, 0.35, -128)
    branches = {
        "then_graph": Graph([first], [], [first]),
        "else_graph": Graph([second], [Node("EXP", [second], [larger])], [larger]),
    }
    source = tflite_file(tmp_path / "m.tflite", [flag, x], [Node("IF", [flag, x], [y], branches)])
    with pytest.raises(padconv.UnsupportedError, match="'y' has another scale inside the subgraph"):
        padconv.tflite_to_onnx(source, verify=False)


def test_a_product_with_zero_still_broadcasts(tmp_path):
    text = "(float[1,9,1] x) => (float[1,3,3,2] y) { p = Mul(x, zero) r = Reshape(p, sizes) y = Max(r, k) }"
    source = onnx_file(tmp_path / "m.onnx", text, zero=np.float32(0), sizes=[1, 3, 3, 1], k=data(1, 3, 1, 2))
    check(source, data(1, 9, 1), want=[np.maximum(np.zeros((1, 3, 3, 1), np.float32), data(1, 3, 1, 2))])


def test_a_quantised_value_is_not_greater_than_its_own_copy(tmp_path):
    text = """(int8[1,3] x) => (bool[3,3] y) { d = DequantizeLinear(x, s, z) g = GatherND(d, at) y = Greater(g, d) }"""
    source = onnx_file(tmp_path / "m.onnx", text, s=np.float32(0.0127), z=np.int8(4), at=[[0], [-1], [0]])
    check(source, np.int8([[-23, -58, 6]]), want=[np.zeros((3, 3), bool)])


def test_a_nearest_resize_with_aligned_corners_reads_the_same_cells_on_a_long_dynamic_axis(tmp_path):
    text = """(float[1,1,n] x) => (float[1,1,?] y) {
        y = Resize<mode="nearest", coordinate_transformation_mode="align_corners">(x, , twice) }"""
    source = onnx_file(tmp_path / "m.onnx", text, twice=np.float32([1, 1, 2]))
    check(source, np.arange(3092, dtype=np.float32).reshape(1, 1, -1), tolerance=0)


def test_a_sum_far_beyond_its_scale_saturates(tmp_path):
    text = """(uint8[3,6] x) => (uint8[3,6] y) { d = DequantizeLinear(x, coarse, z) h = HardSigmoid<alpha=1.5>(d)
        y = QuantizeLinear(h, fine, z) }"""
    source = onnx_file(tmp_path / "m.onnx", text, coarse=np.float32(0.4714), fine=np.float32(0.0031), z=np.uint8(0))
    check(source, np.arange(3, 256, 14, dtype=np.uint8)[:18].reshape(3, 6), want=[np.full((3, 6), 255, np.uint8)])


def test_an_integer_quotient_of_one_is_rounded_before_it_is_multiplied(tmp_path):
    x, quotient, y = (tensor(name, (3,), np.int32) for name in ("x", "quotient", "y"))
    nodes = [
        Node("DIV", [constant([1], np.int32), x], [quotient]),
        Node("MUL", [quotient, constant([-6], np.int32)], [y]),
    ]
    check(tflite_file(tmp_path / "m.tflite", [x], nodes), np.int32([2, -1, 3]), want=[np.int32([0, 6, 0])])
