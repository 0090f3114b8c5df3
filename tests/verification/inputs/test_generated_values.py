"""Twins that only an ordinary kind of input tells apart. The right one's conversion has to pass all the same."""

import numpy as np
import pytest
from support.making import onnx_file
from support.nets import verdict
from support.running import convert, data

FLAGS = "(float[4] x, bool p, bool q, bool r) => (float[4] y)"
MASKED = """(float[2,16] x, int64[2,16] attention_mask) => (float[2,16] y)
    { m = Cast<to=1>(attention_mask) p = @ y = Mul(x, p) }"""
POSITIONS = """(int64[1,N] ids) => (float[1,N,4] y) { e = Gather(words, ids) s = Shape<start=1>(ids) n = Squeeze(s)
    r = Range(zero, n, one) p = @ f = Gather(places, p) y = Add(e, f) }"""
TABLES = {"words": data(50, 4), "places": data(300, 4), "zero": 0, "one": 1}


def through(code, back):
    return "u = Identity(x)", f"v = Cast<to={code}>(x) u = Cast<to={back}>(v)"


def integers(kind, count=1):
    return f"({kind}[{count}] x) => ({kind}[{count}] y) {{ @ y = Add(u, u) }}"


TWINS = {
    "pixels": ("(float[1,3,6,7] x) => (float[1,3,6,7] y) { r = Round(x) @ y = Neg(u) }", "u = Identity(r)",
               "v = Cast<to=6>(r) w = Mod<fmod=1>(v, k) u = Cast<to=1>(w)", {"k": np.int32(128)}),
    "16-bit audio": ("(float[1,64] x) => (float[1,64] y) { r = Round(x) @ y = Neg(u) }", "u = Identity(r)",
                     "v = Cast<to=6>(r) w = Mod<fmod=1>(v, k) u = Cast<to=1>(w)", {"k": np.int32(4096)}),
    "the range that the graph expects": ("(float[9] x) => (float[9] y) { d = Sub(x, k) y = @(d) }", "Tanh", "Sign",
                                         {"k": np.float32(90000)}),
    "one combination of flags": (FLAGS + " { n = Not(q) a = And(p, n) b = And(a, @) y = Where(b, x, k) }", "r", "a",
                                 {"k": np.float32(7)}),
    "a mode": ("(float[4] x, int64 mode) => (float[4] y) { c = Equal(mode, k) n = @(x) y = Where(c, n, x) }", "Neg",
               "Abs", {"k": 7001}),
    "a mask padded left": (MASKED, "Identity(m)", "Max(m, k)", {"k": np.float32([1] * 4 + [0] * 12)}),
    "a mask padded right": (MASKED, "Identity(m)", "Max(m, k)", {"k": np.float32([0] * 12 + [1] * 4)}),
    "the last position": (POSITIONS, "Identity(r)", "Min(r, k)", TABLES | {"k": 298}),
    "the last word": ("(int64[1,8] ids) => (float[1,8,4] y) { y = Gather(@, ids) }", "words", "other",
                      {"words": data(900, 4), "other": np.concatenate([data(900, 4)[:-1], data(1, 4)])}),
    "a clamped index": ("(int64[1] t) => (float[1,4] y) { u = Min(t, @) y = Gather(places, u) }", "last", "early",
                        TABLES | {"last": 299, "early": 250}),
    "a hashed index": ("(int64[4] x) => (float[4,4] y) { @ m = Mod(u, k) y = Gather(words, m) }", *through(5, 7),
                       TABLES | {"k": 47}),
    "a time step": (integers("int64"), *through(3, 7), {}),
    "integers past 16 bits": (integers("int32"), *through(5, 6), {}),
    "integers past float32": (integers("int32", 3), *through(1, 6), {}),
    "integers past 32 bits": (integers("int64"), *through(6, 7), {}),
}  # fmt: skip


def twins(folder, text, right, wrong, constants):
    return [
        onnx_file(folder / f"{n}.onnx", text.replace("@", part), **constants) for n, part in enumerate((right, wrong))
    ]


@pytest.mark.parametrize("name", TWINS)
def test_an_ordinary_input_tells_the_twins_apart(tmp_path, name):
    right, wrong = twins(tmp_path, *TWINS[name])
    for seed, pair in enumerate([(right, wrong), (wrong, right)]):
        assert verdict(*pair, seed=seed).verdict == "mismatch"
    assert verdict(right, convert(right)).ok


def test_timestamps_need_float64(tmp_path):
    text = "(double[5] x) => (double[4] y) { @ a = Slice(u, one, five) b = Slice(u, zero, four) y = Sub(a, b) }"
    right, wrong = twins(tmp_path, text, *through(1, 11), {"zero": [0], "one": [1], "four": [4], "five": [5]})
    assert "1.7e+09" in verdict(right, wrong).summary
    assert verdict(right, right).ok


@pytest.mark.parametrize(("table", "length"), [("places", 300), ("words", 64)])
def test_a_table_that_was_cut_short_fails_in_both_orders(tmp_path, table, length):
    text = POSITIONS.replace("@", "Identity(r)")
    full = onnx_file(tmp_path / "full.onnx", text, **TABLES)
    short = onnx_file(tmp_path / "short.onnx", text, **TABLES | {table: TABLES[table][:-9]})
    for pair in ((full, short), (short, full)):
        report = verdict(*pair)
        assert report.verdict == "mismatch" and f"short.onnx does not run on 'ids' [1, {length}]" in report.summary


@pytest.mark.parametrize(
    "text",
    [
        "(int64 n) => (int64[?] y) { m = Add(n, one) y = Range(one, m, one) }",
        "(int64[6] x) => (int64[6] y) { e = Add(one, one) y = Pow(x, e) }",
        "(float[6] x) => (float[6] y) { y = Tan(x) }",
        "(float[6] x) => (uint8[6] y) { a = Abs(x) y = Cast<to=2>(a) }",
    ],
)
def test_large_values_stay_away_from_sizes_and_undefined_results(tmp_path, text):
    source = onnx_file(tmp_path / "a.onnx", text, one=1)
    report = verdict(source, convert(source))
    assert report.ok and report.outputs[0].largest < 1e4


@pytest.mark.parametrize("count", [1, 2, 9])
def test_a_stated_number_of_samples_runs(tmp_path, count):
    source = onnx_file(tmp_path / "a.onnx", "(float[2,3] x) => (float[2,3] y) { y = Neg(x) }")
    assert verdict(source, source, samples=count).samples == count
