"""Each way in which a file can state a pad, and the operators that it becomes."""

import numpy as np
import pytest
from support.making import constant, tensor, tflite_file
from support.padding import padded
from support.rows import Fixed, built, f32, graph, i32, i64, sizes, table, values
from support.running import check, convert, data, operators, read

from padconv.schemas.graph import Node

X, DYNAMIC = data(2, 3, 5), sizes((2, 3, 5), (3, 6, 4))
PAIRS, PADS = [[0, 1], [2, 0], [1, 3]], [0, 2, 1, 1, 0, 3]
ONNX_MODES = ("constant", "reflect", "edge", "wrap")


def onnx_pad(mode, pads=PADS, x=X, fill=0, opset=19):
    pairs = np.reshape(pads, (2, -1)).T
    operands = {"x": x, "p": Fixed(i64(pads)), "v": Fixed(fill, np.asarray(x[0]).dtype)}
    return graph(
        f'y = Pad<mode="{mode}">(x, p, v)', opset=opset, **operands, want=lambda x: padded(x, pairs, mode, fill)
    )


def tflite_pad(mode, pairs=PAIRS, x=X, fill=0, **checks):
    op = "MIRROR_PAD" if mode != "constant" else "PADV2" if fill else "PAD"
    operands = [x, Fixed(i32(pairs)), *([Fixed(fill, x[0].dtype)] if op == "PADV2" else [])]
    attrs, out = {"mode": int(mode == "symmetric")} if op == "MIRROR_PAD" else {}, [([None] * len(pairs), x[0].dtype)]
    return built(op, *operands, out=out, attrs=attrs, want=lambda x: padded(x, pairs, mode, fill), **checks)


@table(
    [
        *(
            graph(
                f'y = Pad<mode="{mode}", {name}={PADS}, value=-1.5>(x)',
                opset=opset,
                x=DYNAMIC,
                want=lambda x, m=mode: padded(x, PAIRS, m, -1.5),
            )
            for opset, name in ((1, "paddings"), (2, "pads"), (10, "pads"))
            for mode in ONNX_MODES[:3]
        ),
        *(
            onnx_pad(mode, x=DYNAMIC, fill=-1.5, opset=opset)
            for opset in (11, 13, 18, 21, 23, 24, 25)
            for mode in ONNX_MODES[: 3 + (opset > 18)]
        ),
        graph(
            "y = Pad(x, p, , a)",
            x=X,
            p=Fixed(i64([1, 2, 3, 0])),
            a=Fixed(i32([-1, 1])),
            want=lambda x: padded(x, [[0, 0], [2, 0], [1, 3]]),
        ),
        graph("y = Pad(x, p, v)", x=X, p=Fixed(i64(PADS)), v=f32([[4]]), want=lambda x, v: padded(x, PAIRS, fill=4)),
    ]
)
def test_pad_at_every_opset(row, tmp_path):
    row.check(tmp_path)


@table(
    [
        *(onnx_pad("constant", fill=fill) for fill in (np.nan, -np.inf)),
        onnx_pad("constant", x=data(2, 3, 5, dtype=np.int64), fill=2**53 + 1),
        onnx_pad("constant", x=data(2, 0, 5), fill=3),
        onnx_pad("constant", [0, 0, -2, 0, 0, -3]),
        onnx_pad("wrap", [-1, 2], f32([1, 2, 3, 4])),
        *(onnx_pad(mode, [0, 7, 11, 5, 0, 12], DYNAMIC) for mode in ("edge", "wrap")),
        graph(
            "y = Pad(x, p, v)", x=f32([1, 2, 3, 4]), p=Fixed(i64([-5, 3])), v=Fixed(f32(9)), want=lambda x: f32([9, 9])
        ),
        tflite_pad("symmetric", [[2, 2], [0, 3], [5, 0]]),
        tflite_pad("reflect", [[1, 1], [0, 2], [4, 0]]),
    ]
)
def test_extremes(row, tmp_path):
    row.check(tmp_path)


@table(
    [
        *(
            graph(
                f'y = Pad<mode="{mode}">(x, p, v)',
                opset=19,
                x=DYNAMIC,
                p=values(PADS, [1, -1, 2, 0, 2, -1], dtype=np.int64),
                v=values(2, -3, dtype=np.float32),
            )
            for mode in ONNX_MODES
        ),
        graph("y = Pad(x, p, , a)", x=X, p=i64([1, 2, 3, -1]), a=values([-1, 0], [1, 2], dtype=np.int64)),
        graph(
            "s = Shape(x) n = Neg(s) rest = Mod(n, multiple) p = Concat<axis=0>(zeros, rest) y = Pad(x, p)",
            x=DYNAMIC,
            multiple=Fixed(i64([1, 4, 3])),
            zeros=Fixed(i64([0] * 3)),
        ),
    ]
)
def test_pads_given_at_run_time(row, tmp_path):
    row.check(tmp_path)


PYTORCH = """
    zeros = ConstantOfShape<value=int64[1]{{0}}>(missing)
    all = Concat<axis=0>(amounts, zeros)
    pairs = Reshape(all, two_columns)
    reversed = Slice(pairs, minus_one, far, zero, minus_one)
    sides = Transpose<perm=[1, 0]>(reversed)
    flat = Reshape(sides, minus_one)
    p = Cast<to=7>(flat)
    y = Pad<mode="{}">(x, p)"""


@pytest.mark.parametrize(("mode", "op"), [("constant", "PAD"), ("reflect", "MIRROR_PAD")])
def test_pads_computed_as_pytorch_exports_them_become_one_operator(mode, op, tmp_path):
    constants = {
        "missing": [2],
        "amounts": [1, 3, 2, 0],
        "two_columns": [-1, 2],
        "minus_one": [-1],
        "far": [1 - 2**63],
        "zero": [0],
    }
    operands = {name: Fixed(i64(value)) for name, value in constants.items()}
    row = graph(PYTORCH.format(mode), x=DYNAMIC, **operands, want=lambda x: padded(x, [[0, 0], [2, 0], [1, 3]], mode))
    assert operators(row.check(tmp_path)) == [op]


TYPES = "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 bool"


@pytest.mark.parametrize("dtype", TYPES.split())
@pytest.mark.parametrize("mode", ONNX_MODES)
def test_onnx_pad_of_every_type(mode, dtype, tmp_path):
    x = data(2, 3, 5, dtype=dtype)
    row = onnx_pad(mode, x=x, fill=x[1, 1, 1])
    row.tolerance = 1e-7 if dtype == "float64" and mode != "reflect" else 0  # only MIRROR_PAD runs float64
    row.check(tmp_path)


@pytest.mark.parametrize("dtype", TYPES.split())
@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric"])
def test_tflite_pad_of_every_type(mode, dtype, tmp_path):
    x = data(2, 3, 5, dtype=dtype)
    tflite_pad(mode, x=x, fill=x[1, 1, 1], tolerance=0, back=False, options={"opset": 13}).check(tmp_path)


@pytest.mark.parametrize("rank", range(1, 8))
@pytest.mark.parametrize("mode", ONNX_MODES)
def test_every_axis_of_every_rank(mode, rank, tmp_path):
    onnx_pad(mode, [1, 0, 1, 1, 0, 1, 1][:rank] + [1] * rank, data(*[3, 2, 4, 2, 3, 2, 2][:rank]), fill=-2).check(
        tmp_path
    )


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (onnx_pad("constant"), ["PAD"]),
        (onnx_pad("constant", fill=2), ["PADV2"]),
        (onnx_pad("constant", [0, -1, 1, 0, 0, 2]), ["PAD", "SLICE"]),
        (onnx_pad("reflect"), ["MIRROR_PAD"]),
        (onnx_pad("edge", [0, 1, 1, 1, 0, 1]), ["MIRROR_PAD"]),
        (onnx_pad("edge", [0, 2, 1, 0, 0, 3]), ["GATHER"] * 2),
        (onnx_pad("wrap", [0, 0, 1, 0, 0, 3]), ["GATHER"]),
        (tflite_pad("constant", fill=2), ["Pad"]),
        (tflite_pad("reflect"), ["Pad"]),
        (tflite_pad("symmetric", [[0, 1], [1, 1], [1, 0]]), ["Pad"]),
        (tflite_pad("symmetric", [[0, 0], [2, 0], [1, 3]]), ["Gather"] * 2),
    ],
)
def test_a_pad_becomes_few_operators(row, expected, tmp_path):
    assert operators(row.check(tmp_path)) == expected


@pytest.mark.parametrize(
    ("mode", "x", "version"),
    [
        ("constant", X, 1),
        ("constant", data(2, 3, 5, dtype=np.int8), 2),
        ("constant", data(2, 3, 5, dtype=np.int16), 3),
        ("constant", data(2, 3, 2, 3, 2), 4),
        ("constant", data(2, 3, 5, dtype=bool), 5),
        ("reflect", X, 1),
        ("reflect", data(2, 3, 5, dtype=np.int8), 2),
        ("reflect", data(2, 3, 5, dtype=np.int16), 3),
    ],
)
@pytest.mark.parametrize("fill", [0, 1])
def test_tflite_operator_version(mode, x, fill, version, tmp_path):
    [node] = read(convert(onnx_pad(mode, [1] * 2 * x.ndim, x, fill).write(tmp_path))).graph.nodes
    assert node.version == version


@pytest.mark.parametrize("opset", [13, None])
def test_the_opset_is_the_one_asked_for(opset, tmp_path):
    converted = tflite_pad("symmetric", x=DYNAMIC, options={"opset": opset}).check(tmp_path)
    assert read(converted).opset == (opset or 18)


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int8, -37), (np.uint8, 201), (np.int16, 0)])
@pytest.mark.parametrize(
    ("op", "mode", "stored_fill"),
    [("PAD", "constant", None), ("PADV2", "constant", 99), ("MIRROR_PAD", "symmetric", None)],
)
@pytest.mark.parametrize("qdq_type", ["uint8", "int8"])
def test_quantised_pad_keeps_every_stored_value(op, mode, stored_fill, dtype, zero_point, qdq_type, tmp_path):
    quant, stored = (dtype, 0.3, zero_point), data(2, 3, 5, dtype=dtype)
    x, y = tensor("x", [2, 3, 5], *quant), tensor("y", [3, 5, 9], *quant)
    inputs = [x, constant(PAIRS, np.int32), *([constant(stored_fill, *quant)] if stored_fill else [])]
    source = tflite_file(
        tmp_path / "pad.tflite", [x], [Node(op, inputs, [y], {"mode": 1} if op == "MIRROR_PAD" else {})]
    )
    want = [padded(stored, PAIRS, mode, stored_fill or zero_point)]
    check(check(source, stored, want=want, qdq_type=qdq_type), stored, want=want)


def test_a_pad_after_dequantize_fills_with_a_real_value(tmp_path):
    x, real, y = tensor("x", [2, 3, 5], np.int8, 0.5, 7), tensor("real", [2, 3, 5]), tensor("y", [3, 5, 9])
    nodes = [Node("DEQUANTIZE", [x], [real]), Node("PADV2", [real, constant(PAIRS, np.int32), constant(f32(0.2))], [y])]
    stored = data(2, 3, 5, dtype=np.int8)
    check(
        tflite_file(tmp_path / "pad.tflite", [x], nodes), stored, want=[padded((f32(stored) - 7) / 2, PAIRS, fill=0.2)]
    )


@pytest.mark.parametrize(("op", "options"), [("CONV_2D", {}), ("MAX_POOL_2D", {"filter_height": 3, "filter_width": 3})])
def test_an_int8_window_does_not_pad_with_a_stored_zero(op, options, tmp_path):
    """The input is all zero point, far below a stored zero. Any other padding shows at the border."""
    x, y = (tensor(name, [1, 4, 5, 1], np.int8, 0.5, -90) for name in "xy")
    weights = [constant(np.ones((1, 3, 3, 1)), np.int8, 1), constant([0], np.int32, 0.5)] if op == "CONV_2D" else []
    node = Node(op, [x, *weights], [y], {"stride_h": 1, "stride_w": 1, **options})
    stored = np.full((1, 4, 5, 1), -90, np.int8)
    check(check(tflite_file(tmp_path / "window.tflite", [x], [node]), stored, want=[stored]), stored, want=[stored])


def test_a_zero_pad_before_a_pool_is_written_so_that_no_optimiser_merges_it(tmp_path):
    row = graph("p = Pad(x, n) y = MaxPool<kernel_shape=[2,2]>(p)", x=data(1, 2, 4, 5) - 9, n=Fixed([0, 0, 1, 1] * 2))
    [pad] = [node for node in read(convert(row.check(tmp_path))).graph.nodes if node.op == "Pad"]
    assert pad.inputs[2].data.tobytes() == np.float32(-0.0).tobytes()
