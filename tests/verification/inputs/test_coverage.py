"""Bounds, branches and suppressions that no sample reaches are fed directly, or else named."""

import numpy as np
import pytest
from support.making import onnx_file
from support.nets import verdict
from support.running import convert, data

from padconv.reports.coverage import coverage_lines, coverage_rows

# No input gets more than 1 past the Tanh, or more than about 3 past the product.
TAMED = "(float[4,9] x) => (float[4,6] y) { t = Tanh(x) m = MatMul(t, w) h = MatMul(m, v) @ y = MatMul(c, v) }"
BRANCH = """top = ReduceMax<keepdims=0>(h) big = Greater(top, far) c = If(big) <then_branch = t () => (float[4,6] o)
    { o = Div(h, @) }, else_branch = e () => (float[4,6] p) { p = Identity(h) }>"""
SUPPRESSED = """(float[1,30,4] x) => (int64[K,3] y) { t = Tanh(x) u = Mul(t, tiny) boxes = Add(u, apart)
    m = MatMul(t, column) r = Reshape(m, row) scores = Sigmoid(r) y = NonMaxSuppression(boxes, scores, most, @) }"""
PARTS = {
    "w": data(9, 6) / 9, "v": data(6, 6) / 3, "zero": np.float32(0), "far": np.float32(40), "farther": np.float32(41),
    "tiny": np.float32(0.01), "apart": np.float32([[[n, 0, n + 0.5, 1] for n in range(30)]]), "column": data(4, 1),
    "row": [1, 1, 30], "most": [10], "usual": np.float32([0.45]), "lax": np.float32([0.5]),
}  # fmt: skip


def model(path, text):
    return onnx_file(path, text, **{name: value for name, value in PARTS.items() if name in text})


def cases(found):
    return [(case.model, case.kind, case.case) for case in found]


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (TAMED, "c = Clip(h, zero, far)", "c = Relu(h)"),
        (TAMED, "c = Clip(h, zero, far)", "c = Clip(h, zero, farther)"),
        (TAMED, "c = Min(h, far)", "c = Identity(h)"),
        (TAMED, "big = Greater(h, far) c = Where(big, zero, h)", "big = Greater(h, far) c = Where(big, far, h)"),
        (TAMED.replace("@", BRANCH), "far", "farther"),
        (TAMED.replace("@", BRANCH.replace("top, far", "top, @").replace("h, @", "h, far")), "usual", "lax"),
        (SUPPRESSED, "usual", "lax"),
    ],
)
def test_a_fault_that_no_input_reaches_is_found(tmp_path, text, right, wrong):
    a, b = (model(tmp_path / f"{n}.onnx", text.replace("@", part)) for n, part in enumerate((right, wrong)))
    good, bad = convert(a), convert(b)
    for pair in ((a, bad), (bad, a)):
        assert verdict(*pair).verdict == "mismatch"
    for pair in ((a, good), (good, a)):
        report = verdict(*pair, strict=True)
        assert report.ok and not report.coverage.gaps


def test_what_was_fed_directly_is_told_apart(tmp_path):
    source = model(tmp_path / "a.onnx", TAMED.replace("@", "c = Clip(h, zero, far)"))
    coverage = verdict(source, source).coverage
    assert cases(coverage.fed_directly) == [(letter, "bound", "the upper bound 40") for letter in "AB"]
    assert (coverage.exercised, coverage.gaps) == (5, [])


def test_a_clip_that_cannot_act_may_be_left_out(tmp_path):
    text = "(float[4,9] x) => (float[4,9] y) { s = Sigmoid(x) @ y = Neg(c) }"
    a = model(tmp_path / "a.onnx", text.replace("@", "c = Min(s, far)"))
    b = model(tmp_path / "b.onnx", text.replace("@", "c = Identity(s)"))
    report = verdict(a, b)
    assert report.ok and cases(report.coverage.gaps) == [("A", "bound", "the upper bound 40")]
    assert verdict(a, b, strict=True).exit_code == 4


def test_what_the_given_samples_miss_is_named(tmp_path):
    inner = BRANCH.replace("p = Identity(h)", "p = Clip(h, zero, far)").replace("Div(h, @)", "Relu(h)")
    source = model(tmp_path / "a.onnx", TAMED.replace("@", inner))
    np.save(tmp_path / "x.npy", data(3, 4, 9))
    coverage = verdict(source, convert(source), inputs=tmp_path / "x.npy").coverage
    missed = [("branch", "the then branch"), ("bound", "the upper bound 40")]
    assert cases(coverage.gaps)[:2] == [("A", *case) for case in missed]
    assert ("B", *missed[0]) in cases(coverage.gaps) and not coverage.fed_directly
    names = {"A": "a.onnx", "B": "a.tflite"}
    assert coverage_lines(coverage, names)[0] == "not exercised in a.onnx: the then branch of If 'c'"
    assert coverage_rows(coverage, names)[1] == ("a.onnx", "Clip", "p", "the upper bound 40", "no")


@pytest.mark.parametrize(("count", "missed"), [(0, ["A", "B"]), (2, [])])
def test_a_loop_that_never_runs_is_named(tmp_path, count, missed):
    text = """(float[3] x, int64 n) => (float[3] y) { y = Loop(n, , x) <body = b (int64 i, bool c, float[3] v)
        => (bool d, float[3] u) { d = Identity(c) u = Add(v, v) }> }"""
    source = onnx_file(tmp_path / "a.onnx", text)
    np.savez(tmp_path / "in.npz", x=data(2, 3), n=count)
    gaps = verdict(source, convert(source), inputs=tmp_path / "in.npz").coverage.gaps
    assert [gap.model for gap in gaps if gap.kind == "loop"] == missed


def test_an_output_that_never_changes_is_named(tmp_path):
    source = model(tmp_path / "a.onnx", "(float[4] x) => (float[4] y, float[4] z) { y = Mul(x, zero) z = Neg(x) }")
    coverage = verdict(source, source).coverage
    assert [str(gap) for gap in coverage.gaps] == ["a second value of output 'y'"] and coverage.exercised == 1


def test_a_tensor_and_its_copy_are_not_fed_apart(tmp_path):
    text = "(float[4,9] x) => (float[2,9] y) { @ c = Min(n, far) y = Mul(c, s) }"
    parts = {"far": np.float32(1e5), "start": [0], "end": [2]}
    a = onnx_file(tmp_path / "a.onnx", text.replace("@", "s = Slice(x, start, end) n = Add(s, s)"), **parts)
    whole = "s = Slice(x, start, end) m = Add(x, x) n = Slice(m, start, end)"
    b = onnx_file(tmp_path / "b.onnx", text.replace("@", whole), **parts)
    for pair in ((a, b), (b, a)):
        assert verdict(*pair, strict=True).ok
