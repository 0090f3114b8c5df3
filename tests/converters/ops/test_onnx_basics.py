"""ONNX operators that map onto one or two others: logic, pools, pads, and arithmetic on quantised integers."""

from dataclasses import replace

import numpy as np
from support.rows import Fixed, f32, graph, i32, i64, sizes, table
from support.running import data

X, Y, POSITIVE = sizes((2, 3, 5), (4, 3, 2)), data(3, 1), np.abs(data(2, 3, 5))
FLAGS = {"x": data(2, 3, 5, dtype=bool), "z": data(3, 1, dtype=bool)}
LEVELS = {"x": f32([[0, 1, -1], [2, 1, -3]]), "z": f32([0, 2, -3])}
INTS, BYTES = data(2, 3, 5, dtype=np.int32), data(2, 3, 5, dtype=np.uint8)
IMAGE = sizes((2, 3, 5, 7), (1, 3, 8, 4))

ELEMENTWISE = [
    *(graph(f"y = {op}(x)", x=X) for op in ("Sin", "Cos", "Floor", "Sign", "LeakyRelu<alpha=0.3>")),
    *(graph(f"y = {op}(x)", x=POSITIVE) for op in ("Log", "Sqrt")),
    *(graph(f"y = {op}(x, z, c)", x=X, z=Y, c=Fixed(f32(-0.3))) for op in ("Max", "Min", "Sum")),
    *(graph(f"y = {op}(x, z)", **FLAGS) for op in ("And", "Or", "Xor")),
    *(graph(f"y = {op}(x, z)", **LEVELS) for op in ("Equal", "LessOrEqual", "GreaterOrEqual")),
    graph("y = Not(x)", x=FLAGS["x"]),
    graph("y = IsInf<detect_positive=0, detect_negative=0>(x)", x=f32([np.inf, -np.inf, np.nan, -1])),
    *(graph("y = BitwiseNot(x)", x=x) for x in (INTS, BYTES)),
    graph("y = BitwiseXor(x, z)", x=INTS, z=i32([-77])),
    *(
        graph(f'y = BitShift<direction="{way}">(x, n)', x=BYTES, n=Fixed([0, 1, 3, 7, 2], np.uint8))
        for way in ("LEFT", "RIGHT")
    ),
    graph("y = BitCast<to=3>(x)", opset=26, x=BYTES),
    graph("y = CastLike(x, z)", x=data(2, 3) * 9, z=INTS),
    graph("c = Constant<value_floats=[1.5, -2.0, 0.25]>() y = Mul(x, c)", x=data(2, 3)),
    graph("y = OptionalGetElement(x) z = OptionalHasElement(x)", outputs="y z", x=X),
]
TENSORS = [
    graph("y = EyeLike<k=-1, dtype=6>(x)", x=sizes((3, 4), (5, 2))),
    graph("y = ReduceLogSum(x, a)", x=POSITIVE, a=Fixed(i64([-1]))),
    graph("y = Scatter<axis=1>(x, i, u)", opset=9, x=data(2, 5), i=i64([[4, 0], [1, 2]]), u=data(2, 2)),
    graph('y = Pad<mode="reflect">(x, p)', x=X, p=Fixed(i64([0, 2, -1, 1, 1, 0]))),
    graph("y = CenterCropPad<axes=[1, 2]>(x, s)", x=data(2, 3, 5), s=Fixed(i64([6, 2]))),
    *(
        graph(f"w = {kind}Window(n) y = Mul(x, w)", x=data(2, 7), n=Fixed(i64(7)))
        for kind in ("Hann", "Hamming", "Blackman")
    ),
    *(
        graph(f"y = {op}<ignore_index=1>(x, t, w)", x=data(4, 3), t=i64([2, 1, 0, 2]), w=Fixed(f32([1, 2, 0.5])))
        for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    ),
]
WINDOWS = [
    *(graph(f"y = {op}(x)", x=IMAGE) for op in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool<p=3>")),
    graph("y = AveragePool<kernel_shape=[3, 2], strides=[2, 1], pads=[2, 0, 1, 1]>(x)", x=IMAGE),
    graph("y, i = MaxPool<kernel_shape=[2, 3], strides=[2, 1], storage_order=1>(x)", outputs="y i", x=IMAGE),
    graph("y = LpPool<kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]>(x)", x=IMAGE),
    graph("y = ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 2]>(x, w)", x=IMAGE, w=Fixed(data(3, 2, 3, 4))),
]


def byte(value):
    return Fixed(value, np.uint8)


def quantised(nodes, **operands):
    """On bytes `x` with the parameters `s, z`, weights with `ws, wz`, and a result with `ys, yz`."""
    scales = {"s": Fixed(f32(0.05)), "ws": Fixed(f32(0.004)), "ys": Fixed(f32(0.09))}
    return replace(graph(nodes, opset=19, **scales, z=byte(110), wz=byte(99), yz=byte(120), **operands), steps=1)


PIXELS, FILTERS = data(2, 3, 5, 7, dtype=np.uint8), Fixed(data(4, 3, 2, 3, dtype=np.uint8))
MATRIX = Fixed(data(5, 4, dtype=np.uint8))
QUANTISED = [
    quantised("y = QuantizeLinear(x, s, z)", x=X),
    quantised("y = DequantizeLinear(x, s, z)", x=BYTES),
    quantised("y = QLinearConv<pads=[1, 0, 0, 1]>(x, s, z, w, ws, wz, ys, yz)", x=PIXELS, w=FILTERS),
    quantised("y = QLinearMatMul(x, s, z, w, ws, wz, ys, yz)", x=BYTES, w=MATRIX),
    graph("y = ConvInteger<pads=[1, 0, 0, 1]>(x, w, z, wz)", x=PIXELS, w=FILTERS, z=byte(110), wz=byte(99)),
    graph("y = MatMulInteger(x, w, z, wz)", x=BYTES, w=MATRIX, z=byte(110), wz=byte(99)),
    graph("y, s, z = DynamicQuantizeLinear(x)", outputs="y s z", x=X),
]
OTHER = data(2, 3, 5, dtype=np.uint8, seed=1)
QUANTISED_CONTRIB = [
    quantised(f"y = com.microsoft.{call}", **operands)
    for call, operands in [
        ("QuantizeLinear(x, s, z)", {"x": X}),
        ("DequantizeLinear(x, s, z)", {"x": BYTES}),
        ("QGemm(x, s, z, w, ws, wz, , ys, yz)", {"x": BYTES[0], "w": MATRIX}),
        ("QLinearAdd(x, s, z, w, ws, wz, ys, yz)", {"x": BYTES, "w": OTHER}),
        ("QLinearMul(x, s, z, w, ws, wz, ys, yz)", {"x": BYTES, "w": OTHER}),
        ("QLinearConcat<axis=1>(ys, yz, x, s, z, w, ws, wz)", {"x": BYTES, "w": OTHER}),
        ("QLinearWhere(c, x, s, z, w, ws, wz, ys, yz)", {"c": FLAGS["x"], "x": BYTES, "w": OTHER}),
        ("QLinearLeakyRelu<alpha=0.3>(x, s, z, ys, yz)", {"x": BYTES}),
        ("QLinearSigmoid(x, s, z, ws, wz)", {"x": BYTES}),
        ("QLinearSoftmax<opset=13, axis=1>(x, s, z, ws, o)", {"x": BYTES, "o": byte(0)}),
        ("QLinearAveragePool<kernel_shape=[3, 2]>(x, s, z, ys, yz)", {"x": PIXELS}),
        ("QLinearGlobalAveragePool(x, s, z, ys, yz)", {"x": PIXELS}),
    ]
]
ROWS = ELEMENTWISE + TENSORS + WINDOWS + QUANTISED + QUANTISED_CONTRIB


@table(ROWS)
def test_operator(row, tmp_path):
    row.check(tmp_path)
