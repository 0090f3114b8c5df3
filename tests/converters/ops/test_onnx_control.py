"""ONNX's recurrent operators, branches and loops, and non-maximum suppression."""

import numpy as np
from support.rows import Fixed, Runs, f32, graph, i32, i64, sizes, table, values
from support.running import data

FEATURES, UNITS, GATES = 3, 4, {"LSTM": 4, "GRU": 3, "RNN": 1}
SEQUENCES, DYNAMIC_SEQUENCES = data(5, 2, FEATURES), sizes((5, 2, FEATURES), (1, 3, FEATURES))
X, DYNAMIC, EITHER = data(2, 3), sizes((2, 3), (4, 3)), values(True, False)
COUNTS = values(3, 1, dtype=np.int64)
CORNERS = data(2, 20, 2) / 4
BOXES = np.concatenate([CORNERS, CORNERS + np.abs(data(2, 20, 2, seed=1)) + np.float32(0.2)], 2)
SCORES = Runs([data(2, 3, 20), data(2, 3, 20) - 9])
LIMITS = {"most": i64([4]), "overlap": f32([0.3]), "floor": f32([0.1])}


def weights(op, directions=1, features=FEATURES, suffix=""):
    rows = GATES[op] * UNITS
    shapes = {"w": (rows, features), "r": (rows, UNITS), "b": (2 * rows,)}
    return {name + suffix: Fixed(data(directions, *shape, seed=len(suffix)) / 2) for name, shape in shapes.items()}


def recurrent(op, direction="forward", attributes="", more="", x=SEQUENCES, **operands):
    outputs = "y h c" if op == "LSTM" else "y h"
    attributes = f'hidden_size={UNITS}, direction="{direction}"{attributes}'
    node = f"{', '.join(outputs.split())} = {op}<{attributes}>(x, w, r, b{more})"
    return graph(node, outputs=outputs, x=x, **weights(op, 1 + (direction == "bidirectional")), **operands)


def suppression(attributes="", limits=LIMITS, boxes=BOXES, scores=SCORES):
    return graph(
        f"y = NonMaxSuppression{attributes}({', '.join(['boxes', 'scores', *limits])})",
        boxes=boxes,
        scores=scores,
        **limits,
        back=False,
    )


RECURRENT = [
    *(
        recurrent(op, direction, x=DYNAMIC_SEQUENCES)
        for op in GATES
        for direction in ("forward", "reverse", "bidirectional")
    ),
    *(recurrent(op, "bidirectional", more=", n, h0", n=i32([5, 3]), h0=data(2, 2, UNITS)) for op in GATES),
    recurrent(
        "LSTM", more=", , h0, c0, p", h0=data(1, 2, UNITS), c0=data(1, 2, UNITS, seed=1), p=Fixed(data(1, 3 * UNITS))
    ),
    recurrent("LSTM", attributes=", clip=0.5"),
    recurrent(
        "LSTM",
        attributes=', activations=["HardSigmoid", "Softsign", "Relu"], activation_alpha=[0.3], activation_beta=[0.4]',
    ),
    recurrent("LSTM", x=SEQUENCES[:1]),
    recurrent("GRU", attributes=", linear_before_reset=1"),
    recurrent("GRU", attributes=", clip=0.5"),
    recurrent("RNN", attributes=', activations=["Relu"]'),
    graph(
        f"""a = LSTM<hidden_size={UNITS}, direction="bidirectional">(x, w, r, b)
        t = Transpose<perm=[0, 2, 1, 3]>(a) joined = Reshape(t, shape)
        y = GRU<hidden_size={UNITS}>(joined, w2, r2, b2)""",
        x=DYNAMIC_SEQUENCES,
        shape=Fixed(i64([0, 0, -1])),
        **weights("LSTM", 2),
        **weights("GRU", 1, 2 * UNITS, "2"),
    ),
]
CONTROL = [
    graph(
        "y = If(c) <then_branch = t () => (a) { a = MatMul(x, w) }, else_branch = e () => (b) { b = Neg(x) }>",
        c=EITHER,
        x=DYNAMIC,
        w=Fixed(data(3, 3)),
    ),
    graph(
        "y = If(c) <then_branch = t () => (a) { a = Identity(w) }, else_branch = e () => (b) { b = Identity(x) }>",
        c=EITHER,
        x=X,
        w=Fixed(data(5, 3)),
    ),
    graph(
        """n = Size(x) big = Greater(n, six)
        y = If(big) <then_branch = t () => (a) { a = Relu(x) }, else_branch = e () => (b) {
            b = If(c) <then_branch = tt () => (p) { p = Abs(x) }, else_branch = ee () => (q) { q = Exp(x) }> }>""",
        c=~np.asarray(True),
        x=DYNAMIC,
        six=Fixed(i64(6)),
    ),
    graph(
        """y, z = Loop(n, , x) <body = b (int64 i, bool c, float[?, 3] h) => (d, next, kept) {
            d = Identity(c) m = MatMul(h, w) next = Tanh(m) f = Cast<to=1>(i) kept = Mul(next, f) }>""",
        outputs="y z",
        n=COUNTS,
        x=DYNAMIC,
        w=Fixed(data(3, 3)),
    ),
    graph(
        """y, z = Loop(, go, x) <body = b (int64 i, bool c, float[2, 3] h) => (d, next, kept) {
            next = Add(h, h) top = ReduceMax<keepdims=0>(next) d = Less(top, limit) kept = Neg(h) }>""",
        outputs="y z",
        go=Fixed(True),
        x=X,
        limit=values(50, 0, dtype=np.float32),
    ),
    graph(
        """y = Loop(n, go, x) <body = b (int64 i, bool c, float[?, 3] h) => (d, next) {
            d = Identity(c) next = Concat<axis=0>(h, x) }>""",
        n=values(3, 0, 2, dtype=np.int64),
        go=values(True, True, False),
        x=X,
    ),
    graph(
        """y, z = Scan(h, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[1],
            body = b (float[5, 3] s, float[5, 3] row) => (next, kept) {
                t = Tanh(s) next = Add(t, row) kept = Neg(next) }>""",
        outputs="y z",
        h=data(5, 3),
        x=sizes((5, 2, 3), (5, 4, 3)),
    ),
]
SUPPRESSION = [
    suppression(),
    suppression(scores=np.round(SCORES[0])),
    suppression(boxes=Runs(BOXES[:, :n] for n in (20, 3, 0)), scores=Runs(SCORES[0][..., :n] for n in (20, 3, 0))),
    suppression(limits={name: Fixed(value) for name, value in LIMITS.items()}),
    suppression(
        limits={"most": Fixed(i64([2**63 - 1])), "overlap": Fixed(f32([0.5]))},
        boxes=Runs([BOXES[:1], BOXES[:1, :7]]),
        scores=sizes((1, 1, 20), (1, 1, 7)),
    ),
    suppression(
        limits={"most": Fixed(i64([9])), "overlap": Fixed(f32([0.5]))},
        boxes=Runs([BOXES[:1], BOXES[:1, :0]]),
        scores=sizes((1, 1, 20), (1, 1, 0)),
    ),
    suppression(limits={"most": Fixed(i64([9]))}),
    suppression(boxes=BOXES[..., [2, 1, 0, 3]]),
    suppression(boxes=np.clip(BOXES, 0, 0.3)),
    suppression(limits=LIMITS | {"overlap": f32([1])}, boxes=BOXES[:, [0, 1] * 10]),
    suppression("<center_point_box=1>", boxes=BOXES - np.float32(0.5)),
    suppression(limits=LIMITS | {"overlap": f32([0]), "floor": f32([-1])}, boxes=data(2, 20, 4)),
]
ROWS = RECURRENT + CONTROL + SUPPRESSION


@table(ROWS)
def test_operator(row, tmp_path):
    row.check(tmp_path)


@table(
    [
        graph(
            """y, z = Loop(n, , x) <body = b (int64 i, bool c, float[2, 3] h) => (d, next, float[2, 3] kept) {
                d = Identity(c) next = Tanh(h) kept = Neg(next) }>""",
            outputs="y z",
            n=count,
            x=data(2, 3),
            back=False,
        )
        for count in (values(0, 2, 0, dtype=np.int64), Fixed(i64(0)))
    ]
)
def test_a_loop_that_never_runs_collects_nothing(row, tmp_path):
    row.check(tmp_path)
