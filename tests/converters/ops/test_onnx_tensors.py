"""ONNX's elementwise, reducing and indexing operators; size arithmetic; ranks above TFLite's limits."""

import numpy as np
import pytest
from support.rows import Fixed, f32, graph, i32, i64, sizes, table, values
from support.running import data

X, DYNAMIC, LONGS = data(2, 3, 5), sizes((2, 3, 5), (4, 6, 3)), data(2, 3, 5, dtype=np.int64)
SEVEN, NINE = data(2, 3, 2, 4, 1, 3, 2), data(2, 3, 2, 1, 2, 3, 2, 2, 3)
DYNAMIC_SEVEN = sizes((2, 3, 2, 4, 1, 3, 2), (3, 3, 2, 5, 1, 3, 2))
UNIT, REPEATS = np.tanh(X), f32([[1, -4, 7, 7, -4], [-2, -2, -2, -2, -2], [0, 3, -1, 3, 2]])
DIVIDENDS, DIVISORS = [[7], [-7], [6], [-6], [0]], [2, -2, 3, -9]
FAR = 2**63 - 1


def ints(*numbers):
    return Fixed(numbers, np.int64)


def number(value):
    return Fixed(value, np.int64)


ELEMENTWISE = [
    *(
        graph(f"y = {op}(x)", opset=22, x=X * 3)
        for op in [
            "Erf",
            "Softplus",
            "Softsign",
            "Mish",
            "Selu",
            "Elu",
            "Celu",
            "Sinh",
            "Cosh",
            "Asinh",
            "Atan",
            "HardSigmoid",
            "HardSwish",
            "Gelu",
            "Reciprocal",
            "ThresholdedRelu",
            "Shrink",
        ]
    ),
    *(graph(f"y = {op}(x)", x=UNIT) for op in ("Tan", "Asin", "Acos", "Atanh")),
    graph("y = Acosh(x)", x=np.abs(X) + 1),
    graph("y = Selu<alpha=0.5, gamma=3.0>(x)", x=X),
    graph("y = Round(x)", x=f32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.6])),
    graph("y = IsNaN(x) z = IsInf<detect_positive=0>(x)", outputs="y z", x=f32([np.nan, np.inf, -np.inf, -1])),
    *(graph("y = Div(x, d)", x=kind(DIVIDENDS), d=kind(DIVISORS)) for kind in (i32, i64, np.int8)),
    graph("y = Div(x, d)", x=LONGS << 54 | 12345, d=i64([3, -7, 2**40 + 1, -1, 1])),
    *(
        graph(f"y = Mod<fmod={fmod}>(x, d)", x=kind(DIVIDENDS), d=kind(DIVISORS))
        for fmod, kind in ((0, i32), (0, i64), (1, i64), (1, f32))
    ),
    graph("y = Pow(x, p)", x=X, p=Fixed(f32(3))),
    graph("y = Pow(x, p)", x=X, p=i64([0, 1, 2, 5, -1])),
    graph("y = Pow(x, p)", x=LONGS, p=ints(0, 1, 2, 5, 6)),
    graph("y = Clip(x, low, high)", x=DYNAMIC, low=f32(-0.5), high=f32(0.2)),
    graph("y = Clip<min=0.0, max=0.7>(x)", opset=7, x=X),
    graph("y = Clip(x, , high)", x=LONGS, high=number(-3)),
    graph("y = PRelu(x, slope)", x=DYNAMIC, slope=Fixed(f32([[-0.3]]))),
    graph("y = Mean(x, a, b)", x=X, a=data(3, 1), b=data(5)),
    graph("y = Where(c, x, z)", c=data(3, 1, dtype=bool), x=LONGS, z=number(-1)),
    graph("y = BitwiseAnd(x, m) z = BitwiseOr(x, m)", outputs="y z", x=i32(LONGS << 20), m=i32([-77, 5, 0, -1, 2**30])),
    graph("y = Softmax<axis=1>(x)", opset=11, x=DYNAMIC),
    graph("y = LogSoftmax<axis=0>(x)", x=DYNAMIC),
    graph("y = Hardmax(x)", x=REPEATS),
]
REDUCTIONS = [
    *(
        graph(f"y = Reduce{kind}<keepdims=0>(x, a)", x=DYNAMIC, a=ints(-1, 0))
        for kind in ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]
    ),
    graph("y = ReduceMean<axes=[1]>(x)", opset=11, x=X),
    graph("y = ReduceMax(x)", x=LONGS),
    graph("y = ArgMax<axis=1, select_last_index=1>(x)", x=REPEATS),
    graph("y = ArgMin<axis=-1, keepdims=0>(x)", x=i64(REPEATS) << 40),
    graph("y = CumSum<exclusive=1, reverse=1>(x, a)", x=DYNAMIC, a=number(-2)),
    graph("y, i = TopK(x, k)", outputs="y i", x=REPEATS, k=ints(3)),
    graph("y, i = TopK<axis=1, largest=0>(x, k)", outputs="y i", x=DYNAMIC, k=values([2], [5], dtype=np.int64)),
    graph("y, i = TopK<axis=0, largest=0>(x, k)", outputs="y i", x=LONGS, k=ints(1)),
    graph("y, i = TopK<k=2>(x)", opset=9, outputs="y i", x=X),
]
INDEXING = [
    graph("y = Slice(x, s, e, a, t)", x=DYNAMIC, s=ints(-1, 1), e=ints(-FAR, FAR), a=ints(2, -2), t=ints(-2, 2)),
    graph("y = Slice(x, s, e, a, t)", x=DYNAMIC, s=ints(-4), e=ints(-FAR), a=ints(2), t=ints(-1)),
    graph("y = Slice(x, s, e, a, t)", x=X, s=values([-9], [FAR], dtype=np.int64), e=i64([-FAR]), a=ints(2), t=ints(-1)),
    graph(
        "y = Slice(x, s, e)",
        x=X,
        s=values([0, -2], [1, 1], dtype=np.int64),
        e=values([FAR, 9], [2, -1], dtype=np.int64),
    ),
    graph("y = Slice<starts=[1], ends=[-1], axes=[1]>(x)", opset=9, x=DYNAMIC),
    graph("y, z = Split<axis=2, num_outputs=2>(x)", outputs="y z", x=DYNAMIC),
    graph("y, z = Split<axis=-1>(x, n)", outputs="y z", x=X, n=values([1, 4], [3, 2], dtype=np.int64)),
    graph("y = Gather<axis=1>(x, i)", x=DYNAMIC, i=i64([[-1, 0], [2, -3]])),
    graph("y = Gather<axis=-1>(x, i)", x=DYNAMIC, i=number(-2)),
    graph("y = Gather(x, i)", x=sizes((4, 3), (0, 3)), i=values([-1, 2], [], dtype=np.int64)),
    graph("y = GatherElements<axis=1>(x, i)", x=DYNAMIC, i=LONGS[:, :2, :3] % 6 - 3),
    graph("y = GatherND<batch_dims=1>(x, i)", x=X, i=i64([[[-1, 4], [0, -2], [1, 1]], [[2, 0], [1, 1], [0, 0]]])),
    *(
        graph(f'y = ScatterND<reduction="{kind}">(x, i, u)', x=X, i=i64([[1, -1], [0, 0], [1, 2]]), u=data(3, 5))
        for kind in ("add", "mul", "max", "min")
    ),
    graph("y = ScatterND(x, i, u)", x=DYNAMIC, i=i64([[1, -1, 2], [0, 0, 0]]), u=data(2)),
    graph("y = ScatterElements<axis=1>(x, i, u)", x=REPEATS, i=i64([[4, -5], [1, 2]]), u=data(2, 2)),
    graph("y = OneHot<axis=1>(i, n, v)", i=i64([[0, -1, 7], [3, 2, -4]]), n=number(4), v=Fixed(f32([-1, 3]))),
    graph("y = NonZero(x)", x=np.maximum(X, 0)),
    graph("y = Compress<axis=1>(x, c)", x=X, c=values([True, False, True], [False, True, False])),
    graph("y = Trilu<upper=0>(x, k)", x=DYNAMIC, k=i64(-1)),
    graph("y = ReverseSequence(x, n)", x=X, n=i64([2, 1, 2])),
    *(
        graph(f'y = DepthToSpace<blocksize=2, mode="{mode}">(x)', x=sizes((1, 12, 2, 3), (2, 12, 4, 1)))
        for mode in ("DCR", "CRD")
    ),
    graph("y = SpaceToDepth<blocksize=2>(x)", x=data(1, 3, 4, 6)),
]
SEQUENCES = [
    graph("s = SplitToSequence<axis=2>(x, n) y = SequenceAt(s, i)", x=X, n=number(2), i=number(-1)),
    graph("s = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=-1, new_axis=1>(s)", x=X),
    graph("s = SplitToSequence(x, n) t = SequenceErase(s, i) y = SequenceAt(t, i)", x=X, n=i64([1, 1]), i=number(0)),
    graph(
        """e = SequenceEmpty() s = SequenceInsert(e, x) a = Abs(x) t = SequenceInsert(s, a, i)
        n = SequenceLength(t) y = ConcatFromSequence<axis=1>(t)""",
        outputs="y n",
        x=DYNAMIC,
        i=number(-1),
    ),
    graph("a = Abs(x) s = SequenceConstruct(x, a) y = SequenceAt(s, i)", x=DYNAMIC, i=number(1)),
]
SIZE_ARITHMETIC = [
    graph("y = Range(a, z, step)", a=i32(3), z=values(-4, 9, dtype=np.int32), step=i32(-2)),
    graph(
        "s = Shape(x) n = Gather(s, one) m = Sub(n, five) y = Range(zero, m, one)",
        x=DYNAMIC,
        zero=number(0),
        one=number(1),
        five=number(5),
    ),
    graph(
        """s = Shape(x) n = Gather(s, one) m = Mul(n, two) t = Concat<axis=0>(m, rest)
        z = Tile(x, twice) y = Reshape(z, t)""",
        x=DYNAMIC,
        one=ints(1),
        two=ints(2),
        rest=ints(-1),
        twice=ints(1, 2, 1),
    ),
    graph("y = Reshape(x, s)", x=DYNAMIC, s=ints(0, -1, 0)),
    graph("y = Reshape(x, s)", x=X, s=values([0, -1], [5, 6], dtype=np.int64)),
    graph("y = Flatten<axis=2>(x)", x=DYNAMIC),
    graph("u = Unsqueeze(x, a) y = Squeeze(u, last)", x=DYNAMIC, a=ints(-1, 1), last=ints(4)),
    graph("y = Expand(x, s)", x=sizes((3, 1), (1, 4)), s=values([2, 1, 5], [1, 3, 1], dtype=np.int64)),
    graph("s = Shape<start=-2>(x) y = ConstantOfShape<value=int64[1]{-7}>(s)", x=DYNAMIC),
    graph("n = Size(x) m = Neg(n) d = Div(m, seven) y = Range(d, n, seven)", x=DYNAMIC, seven=number(7)),
    graph("s = Shape(x) m = Mul(s, big) y = Mul(m, m)", x=DYNAMIC, big=number(100_000)),
    graph(
        "s = Shape(x) f = Cast<to=1>(s) h = Mul(f, half) c = Ceil(h) e = Cast<to=7>(c) y = Slice(x, zero, e)",
        x=DYNAMIC,
        half=Fixed(f32(0.5)),
        zero=ints(0, 0, 0),
    ),
]
HIGH_RANKS = [
    graph("y = Transpose<perm=[6, 0, 5, 1, 3, 2, 4]>(x)", x=DYNAMIC_SEVEN),
    graph("y = Transpose<perm=[8, 6, 0, 5, 1, 7, 3, 2, 4]>(x)", x=NINE),
    graph("y = Sub(x, z)", x=SEVEN, z=data(3, 1, 4, 5, 1, 2)),
    graph("y = Mul(x, z)", x=DYNAMIC_SEVEN, z=data(5, 1, 2)),
    graph("c = Less(x, z) y = Where(c, x, z)", x=SEVEN, z=data(3, 1, 4, 5, 1, 2)),
    graph("y = Concat<axis=3>(x, x)", x=DYNAMIC_SEVEN),
    graph("y = Slice(x, s, e, a)", x=DYNAMIC_SEVEN, s=ints(1, 1), e=ints(3, 9), a=ints(3, 5)),
    graph("y = Slice(x, s, e)", x=SEVEN, s=ints(1, 1, 1, 1, 0, 1, 1), e=ints(*[9] * 7)),
    graph("y, z = Split<axis=3, num_outputs=2>(x)", outputs="y z", x=SEVEN),
    graph("y = ReduceSum(x, a)", x=NINE, a=ints(1, 2, 5)),
    graph("y = Softmax<axis=3>(x)", x=SEVEN),
    graph("y = Erf(x)", x=SEVEN),
    graph("y = Scan(x) <num_scan_inputs=1, body = b (row) => (kept) { kept = Neg(row) }>", x=NINE),
    graph("y = MatMul(x, w)", x=SEVEN, w=data(4, 5, 2, 3)),
    graph("y = Tile(x, r)", x=SEVEN, r=ints(1, 2, 1, 1, 3, 1, 2)),
    graph("y = Expand(x, s)", x=NINE, s=ints(4, 1, 1, 1, 1, 1)),
    graph("y = Gather<axis=3>(x, i)", x=SEVEN, i=ints(3, 0)),
]
ROWS = ELEMENTWISE + REDUCTIONS + INDEXING + SEQUENCES + SIZE_ARITHMETIC + HIGH_RANKS


@table(ROWS)
def test_operator(row, tmp_path):
    row.check(tmp_path)


@pytest.mark.parametrize("x", [X, DYNAMIC, i32(LONGS)], ids=["fixed", "open", "int32"])
def test_a_value_is_not_overwritten_through_a_reshape_of_it(x, tmp_path):
    """LiteRT would compute `m` in the memory of `v`, which `y` has yet to read."""
    nodes = "a = Abs(x) v = Sub(a, x) w = Reshape(v, flat) f = Reshape(x, flat) m = Mul(w, f) z = Neg(m) y = Neg(v)"
    graph(nodes, outputs="z y", x=x, flat=ints(-1)).check(tmp_path)
