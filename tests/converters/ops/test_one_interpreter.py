"""A program loads a file once, and calls its signature runner many times, at sizes that grow, shrink and vanish."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from support.making import onnx_file
from support.running import assert_same, convert, data, onnx_session

CONSTANTS = {
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "two": np.int64([2]),
    "three": np.int64(3),
    "row": data(1, 3),
    "none": np.zeros((0, 3), np.float32),
    "w": data(3, 3),
    "go": np.True_,
    "filters": data(2, 1, 3, 3),
    "factors": np.float32([1, 1, 1.5, 2]),
    "image_axes": np.int64([0, 1]),
    "widths": np.int64([1, 0, 2, 1]),
    "threshold": np.float32(1),
    "gates": data(1, 12, 3),
}


def branches(then, otherwise):
    return f"y = If(c) <then_branch = t () => (a) {{ {then} }}, else_branch = e () => (b) {{ {otherwise} }}>"


def loop(start, step, count="three", collected=False):
    given, results = ("q, r", "_, y") if collected else ("q", "y")
    body = f"b (int64 i, bool on, float[A,B] p) => (still, {given}) {{ still = Identity(on) {step} }}"
    return f"{results} = Loop({count}, go, {start}) <body = {body}>"


def on_image(nodes):
    return f"image = Unsqueeze(x, image_axes) {nodes}"


LENGTH = "n = Shape<end=1>(x) "
# Each has the inputs x, of shape [N, 3], and c, a condition. These also take an empty x.
ANY_LENGTH = {
    "If, the same shapes": branches("a = Relu(x)", "b = MatMul(x, w)"),
    "If, shapes that are equal only at first": branches("a = Neg(x)", "b = Identity(row)"),
    "If, an empty constant": branches("a = Identity(none)", "b = Abs(x)"),
    "If, two constants": branches("a = Identity(row)", "b = Neg(row)"),
    "If, a shape": branches("a = Shape(x)", "s = Shape(x) b = Add(s, s)"),
    "If, filled to a shape": branches("s = Shape(x) a = ConstantOfShape(s)", "b = Identity(x)"),
    "If, reshaped": branches("a = Flatten<axis=0>(x)", "m = Neg(x) b = Flatten<axis=0>(m)"),
    "If, in a chain": branches("a = Relu(x)", "b = Concat<axis=0>(x, x)").replace("y =", "m =") + " y = MatMul(m, w)",
    "Loop, steady": loop("x", "m = MatMul(p, w) q = Tanh(m)"),
    "Loop, growing": loop("x", "q = Concat<axis=0>(p, row)"),
    "Loop, growing from nothing": loop("none", "q = Concat<axis=0>(p, x)"),
    "Loop, broadcasting": loop("row", "q = Add(p, x)"),
    "Loop, shrinking": loop("x", "k = Shape<end=1>(p) q = Slice(p, one, k, zero)"),
    "Loop, to a constant": loop("x", "q = Identity(row)"),
    "Loop, collecting": loop("x", "q = Neg(p) r = Abs(q)", collected=True),
    "Loop, around an If": loop("x", branches("a = Neg(p)", "b = Concat<axis=0>(p, row)").replace("y =", "q =")),
    "Slice": "y = Slice(x, one, two, zero)",
    "Slice, by a size": LENGTH + "half = Div(n, two) y = Slice(x, zero, half, zero)",
    "Pad": "y = Pad(x, widths)",
    "Pad, by a size": LENGTH + "more = Mod(n, two) p = Concat<axis=0>(more, zero, n, zero) y = Pad(x, p)",
    "Tile": LENGTH + "r = Concat<axis=0>(n, one) y = Tile(row, r)",
    "Expand": "s = Shape(x) y = Expand(row, s)",
    "Range": LENGTH + "m = Squeeze(n) z = Sub(three, three) u = Div(three, three) y = Range(z, m, u)",
    "Reshape": "k = Shape(x) s = Concat<axis=0>(one, k) m = Neg(x) y = Reshape<allowzero=1>(m, s)",
    "Gemm": "m = MatMul(x, w) y = Softmax(m)",
    "ReduceSum": "y = ReduceSum(x, zero)",
    "Gather": "k = ArgMax<axis=1, keepdims=0>(x) y = Gather(w, k)",
    "Concat": "m = Sigmoid(x) y = Concat<axis=0>(m, row, x)",
    "Compress": "s = ReduceSum<keepdims=0>(x, one) k = Greater(s, threshold) y = Compress<axis=0>(x, k)",
    "NonZero": "k = Greater(x, threshold) y = NonZero(k)",
    "an empty constant": "y = Identity(none)",
}
NOT_EMPTY = {
    "Loop, as long as x": LENGTH + "m = Squeeze(n) " + loop("row", "q = MatMul(p, w) r = Abs(q)", "m", True),
    "Pad, edge": 'y = Pad<mode="edge">(x, widths)',
    "Pad, wrap": 'y = Pad<mode="wrap">(x, widths)',
    "Conv": on_image('y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(image, filters)'),
    "ConvTranspose": on_image("m = Conv<pads=[1,1,1,1]>(image, filters) y = ConvTranspose<strides=[2,2]>(m, filters)"),
    "MaxPool": on_image("y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,0,0,0], ceil_mode=1>(image)"),
    "AveragePool": on_image("y = AveragePool<kernel_shape=[3,2], strides=[2,1], pads=[2,0,1,1]>(image)"),
    "AveragePool, same": on_image('y = AveragePool<kernel_shape=[3,2], strides=[2,1], auto_pad="SAME_UPPER">(image)'),
    "Resize, nearest": on_image("y = Resize(image, , factors)"),
    "Resize, linear": on_image(
        's = Shape(image) u = Cast<to=7>(factors) t = Mul(s, u) y = Resize<mode="linear">(image, , , t)'
    ),
    "TopK": LENGTH + "k = Div(n, two) y, _ = TopK<axis=0>(x, k)",
    "LSTM": "steps = Unsqueeze(x, one) y = LSTM<hidden_size=3>(steps, gates, gates)",
    "Softmax": "m = Transpose(x) p = MatMul(x, m) y = Softmax(p)",
}
CASES = {name: (nodes, (1, 1, 4, 4, 0, 0, 1, 9, 2, 2, 0, 5, 1)) for name, nodes in ANY_LENGTH.items()}
CASES |= {name: (nodes, (1, 4, 4, 1, 9, 2, 3, 8, 1)) for name, nodes in NOT_EMPTY.items()}


@pytest.mark.parametrize(("nodes", "lengths"), CASES.values(), ids=CASES)
def test_every_call_is_right(tmp_path, nodes, lengths):
    source = onnx_file(tmp_path / "m.onnx", f"(float[N,3] x, bool c) => (y) {{ {nodes} }}", 19, **CONSTANTS)
    session, converted = onnx_session(source, optimised=False), convert(source)
    for kernels, first in (("AUTO", 0), ("AUTO", 1), ("BUILTIN_WITHOUT_DEFAULT_DELEGATES", 0)):
        lite = Interpreter(str(converted), num_threads=1, experimental_op_resolver_type=OpResolverType[kernels])
        call = lite.get_signature_runner()
        for step, n in enumerate(lengths, first):
            feeds = {"x": data(n, 3, seed=step), "c": np.array(step % 2 == 0)}
            assert_same([call(**feeds)["y"]], session.run(None, feeds))


@pytest.mark.parametrize(
    "layer",
    [
        "y = Conv<pads=[1,0,1,2]>(p, filters)",
        "y = MaxPool<kernel_shape=[2,2]>(p)",
        "y = AveragePool<kernel_shape=[2,2], pads=[1,0,0,0]>(p)",
        "y, _ = TopK(p, two)",
        "y = Softmax<axis=0>(p)",
        "y = LogSoftmax<axis=0>(p)",
        "f = Flatten(p) a = Flatten(x) t = Transpose(a) y = MatMul(f, t)",
        "f = Flatten(p) t = Transpose(f) y = MatMul(f, t)",
        "f = Flatten(p) t = Transpose(f) y = MatMul(t, f)",
    ],
)
def test_a_layer_takes_a_selection_of_nothing(tmp_path, layer):
    text = f"(float[3,1,4,5] x, bool[3] k) => (y) {{ p = Compress<axis=0>(x, k) {layer} }}"
    source = onnx_file(tmp_path / "m.onnx", text, **CONSTANTS)
    session, call = onnx_session(source, optimised=False), Interpreter(str(convert(source))).get_signature_runner()
    for kept in ([1, 0, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0]):
        feeds = {"x": data(3, 1, 4, 5), "k": np.array(kept, bool)}
        assert_same([call(**feeds)["y"]], session.run(None, feeds))
