"""Infinities and huge masks, on their way into the functions that saturate."""

import numpy as np
import pytest
from support.rows import Fixed, f32, graph, i64
from support.running import check, convert, data, operators, read, run

MASKS = [-1e9, -1e30, -3.4e38, -np.inf]
KEEP, SCORES = np.arange(38).reshape(2, 19) % 3 > 0, data(2, 19)


@pytest.mark.parametrize("op", ["Sigmoid", "Tanh", "Exp", "Elu", "Erf", "Softplus", "Softmax", "LogSoftmax"])
def test_masked_values(op, tmp_path):
    source = graph(f"w = Where(keep, x, m) y = {op}(w)", x=SCORES, keep=KEEP, m=f32(0)).write(tmp_path)
    converted = convert(source)
    for mask in MASKS:
        [want] = run(source, SCORES, KEEP, f32(mask))
        for optimised in (False, True):
            [got] = run(converted, SCORES, KEEP, f32(mask), optimised=optimised)
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=2e-7)


LAYER = "h = MatMul(x, w)"
OPERANDS = {"x": SCORES, "w": Fixed(data(19, 19)), "keep": KEEP, "m": Fixed(f32(-1e30)), "p": Fixed(i64([0, 1, 0, 2]))}
BODY = "b (int64 i, bool c, float[2, 19] s) => (c, t, g) { g = Sigmoid(s) t = Where(keep, s, m) }"


@pytest.mark.parametrize(
    ("nodes", "bounded"),
    [
        ("y = Sigmoid(x)", True),
        (f"{LAYER} a = Add(h, x) y = Sigmoid(a)", True),
        (f"{LAYER} a = Where(keep, h, m) y = Sigmoid(a)", True),
        (f"{LAYER} k = Cast<to=1>(keep) n = Mul(k, m) a = Add(h, n) t = Transpose(a) y = Sigmoid(t)", True),
        (f"{LAYER} a = Pad(h, p, m) y = Sigmoid(a)", True),
        (f"{LAYER} r = Relu(h) a = Log(r) y = Sigmoid(a)", True),
        (f"{LAYER} a = Where(keep, h, m) r = ReduceMax<axes=[0]>(a) d = MatMul(r, w) y = Sigmoid(d)", True),
        (f"{LAYER} n = Constant<value_int=2>() z, y = Loop(n, , h) <body = {BODY}>", True),
        (f"{LAYER} s = Sigmoid(h) y = Mul(h, s)", False),
        (f"{LAYER} a = Where(keep, h, m) s = Softmax(a) d = MatMul(s, w) y = Sigmoid(d)", False),
    ],
)
def test_only_a_sigmoid_that_may_see_a_huge_value_is_bounded(nodes, bounded, tmp_path):
    """The fault shows only with AVX-512, so this reads the file too."""
    converted = check(graph(nodes, opset=13, **OPERANDS).write(tmp_path), SCORES, KEEP)
    feeders = {node.inputs[0].op for node in read(converted).graph.walk() if node.op == "LOGISTIC"}
    assert "LOGISTIC" in operators(converted)
    assert (feeders == {"MINIMUM"}) == bounded
