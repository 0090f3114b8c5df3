"""What each kind of segment establishes, and twins that only that kind's values tell apart."""

import numpy as np
import onnx
import pytest
from support.commands import padconv_command
from support.making import constant, onnx_file, tensor, tflite_file
from support.nets import network, padded, verdict
from support.running import convert, data

from padconv.runtimes.session import RunError
from padconv.schemas.graph import Node


def counts(report):
    return report.segments.proved, report.segments.checked, report.segments.sampled


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_a_pad_is_proved_at_every_small_size(tmp_path, mode):
    source = padded(tmp_path / "a.onnx", mode, shape="1,2,H,W")
    report = verdict(source, convert(source))
    assert report.ok and counts(report) == (1, 0, 0) and "1 proved (the pad)" in report.summary
    assert set(range(3, 41)) <= set(report.segments.sizes)


def test_the_reports_say_what_was_established(tmp_path):
    source = network(tmp_path / "a.onnx")
    result = padconv_command("onnx2tflite", source, "--json", "--html", tmp_path / "report.html").json["report"]
    assurances = [step["assurance"] for step in result["steps"]]
    for name in ("proved", "checked", "sampled"):
        assert result["segments"][name] == assurances.count(name) > 0
        assert (tmp_path / "report.html").read_text().count(f"; {name}</title>") == assurances.count(name)
    assert "(all 2 pads)" in result["summary"]


def test_a_quantised_function_is_proved_on_every_value(tmp_path):
    x, y = tensor("x", (2, 3), np.int8, 0.03, 5), tensor("y", (2, 3), np.int8, 1 / 128)
    source = tflite_file(tmp_path / "a.tflite", [x], [Node("TANH", [x], [y])])
    assert {step.assurance for step in verdict(source, convert(source)).steps} == {"proved"}


def test_one_misplaced_cell_among_more_than_int8_can_number_fails(tmp_path):
    def gathered(name, order):
        x, y = (tensor(each, (1000,), np.int8, 0.1) for each in "xy")
        return tflite_file(tmp_path / name, [x], [Node("GATHER", [x, constant(order, np.int32)], [y])])

    order = np.arange(1000)[::-1]
    np.save(tmp_path / "zeros.npy", np.zeros(1000, np.int8))
    wrong = gathered("b.tflite", np.where(order == 3, 3 + 256, order))
    report = verdict(gathered("a.tflite", order), convert(wrong), inputs=tmp_path / "zeros.npy")
    assert report.verdict == "mismatch" and "a different number in every cell" in report.summary


TABLES = {"a": data(5000, 3), "b": data(5000, 3) * (np.arange(5000) != 1234)[:, None].astype("f")}
LOOP = """(float[4] x, int64 n) => (float[4] y) { y = Loop(n, , x) <body = b (int64 i, bool c, float[4] h)
    => (bool d, float[4] o) { d = Identity(c) j = Min(i, @) f = Cast<to=1>(j) o = Add(h, f) }> }"""
BRANCH = """(float[3,5] x, bool c) => (float[3,5] y) { y = If(c) <
    then_branch = t () => (float[3,5] p) { p = Mul(x, @) },
    else_branch = e () => (float[3,5] q) { q = Neg(x) }> }"""
TWO_RESULTS = """(float[3,5] x) => (float[3,5] y, float[3,5] z) { m = ReduceMax<keepdims=0>(x) c = Less(m, {limit})
    y, z = If(c) <then_branch = t () => (float[3,5] p, float[3,5] q) { p = Tanh(x) q = Exp(x) },
    else_branch = e () => (float[3,5] r, float[3,5] s) { r = Neg(x) s = Min(x, {bound}) }> }"""
SAME = 'auto_pad="SAME_UPPER"'
TWINS = {
    "one row of a table": ("(int64[2] i) => (float[2,3] y) { y = Gather(@, i) }", "a", "b", TABLES),
    "an epsilon": ("(float[3,5] x) => (float[3,5] y) { a = Abs(x) n = ReduceSum(a) d = @ y = Div(x, d) }",
                   "Add(n, e)", "Identity(n)", {"e": np.float32(1e-8)}),
    "a floor before a logarithm": (
        "(float[3,5] x) => (float[3,4] y) { p = Mul(x, x) m = MatMul(p, w) c = @ y = Log(c) }", "Max(m, e)", "Relu(m)",
        {"w": np.abs(data(5, 4)), "e": np.float32(1e-10)}),
    "a lower floor": (
        "(float[3,5] x) => (float[3,4] y) { p = Mul(x, x) m = MatMul(p, w) c = Clip(m, @) y = Log(c) }",
        "e", "f", {"w": np.abs(data(5, 4)), "e": np.float32(1e-10), "f": np.float32(1e-12)}),
    "a select that discards NaN": (
        "(float[3,5] x) => (float[3,5] y) { a = Abs(x) m = ReduceMax(a) d = Div(x, m) e = Equal(m, z) @ }",
        "y = Where(e, z, d)", "n = Not(e) k = Cast<to=1>(n) y = Mul(d, k)", {"z": np.float32(0)}),
    "rounding of halves": ("(float[3,5] x) => (float[3,5] y) { @ }", "y = Round(x)", "h = Add(x, k) y = Floor(h)",
                           {"k": np.float32(0.5)}),
    "ties": ("(float[3,5] x) => (int64[1,5] y) { y = ArgMax<select_last_index=@>(x) }", "0", "1", {}),
    "a test for NaN": ("(float[3,5] x) => (float[3,5] y) { @ y = Neg(f) }", "n = IsNaN(x) f = Where(n, k, x)",
                       "f = Identity(x)", {"k": np.float32(2)}),
    "a loop's late steps": (LOOP, "a", "b", {"a": 90, "b": 30}),
    "a slight gain in a branch": (BRANCH, "a", "b", {"a": np.float32(1), "b": np.float32(1.0002)}),
    "a float named like a mask": ("(float[3,5] masked) => (float[3,5] y) { y = @ }", "Identity(masked)",
                                  "Mul(masked, masked)", {}),
    "a pad that suits only some sizes": (
        f"(float[1,1,N] x) => (float[1,1,?] y) {{ a = MaxPool<kernel_shape=[2], strides=[2], {SAME}>(x) "
        f"b = MaxPool<kernel_shape=[2], strides=[2], {SAME}>(a) y = Conv<strides=[2], @>(b, w) }}",
        SAME, "pads=[0,1]", {"w": data(1, 1, 3)}),
    "a row of a table in a branch": (
        """(int64[2] i, bool c) => (float[2,3] y) { y = If(c) <
        then_branch = t () => (float[2,3] p) { p = Gather(@, i) },
        else_branch = e () => (float[2,3] q) { q = Gather(a, i) }> }""", "a", "b", TABLES),
    "a row of a table in a loop": (
        """(int64[9] i) => (float[3] y) { y = Loop(n, , z) <body = b (int64 k, bool c, float[3] h)
        => (bool d, float[3] o) { d = Identity(c) j = Gather(i, k) e = Gather(@, j) o = Add(h, e) }> }""", "a", "b",
        TABLES | {"n": 9, "z": data(3)}),
    "a row for a one-hot vector": ("(int64[9] i) => (float[9,3] y) { o = OneHot(i, n, k) y = MatMul(o, @) }", "a", "b",
                                   {"n": 1300, "k": np.float32([0, 1])} | {k: x[:1300] for k, x in TABLES.items()}),
    "one of many thresholds": ("(float[3,4] x) => (bool[3,4] y) { y = Less(x, @) }", "a", "b",
                               {"a": np.float32([0.1, 0.7, 2, 1230]), "b": np.float32([0.1, 0.7, 2, 1235])}),
    "a fill that only very low values lose to": (
        "(float[1,2,7] x) => (float[1,2,7] y) { p = Pad(x, pads, @) y = MaxPool<kernel_shape=[3]>(p) }", "a", "b",
        {"pads": [0, 0, 1, 0, 0, 1], "a": np.float32(-np.inf), "b": np.float32(-2e5)}),
    "an epsilon far before its logarithm": (
        "(float[3,5] x) => (float[3,4] y) { p = Mul(x, x) e = Add(p, @) m = MatMul(e, w) s = Sqrt(m) y = Log(s) }",
        "a", "b", {"w": np.abs(data(5, 4)), "a": np.float32(1e-7), "b": np.float32(1e-10)}),
    "a test for NaN after a scale": ("(float[3,5] x) => (float[3,4] y) { s = Mul(x, k) @ y = MatMul(f, w) }",
                                     "n = Equal(s, s) f = Where(n, s, k)", "f = Identity(s)",
                                     {"k": data(5), "w": data(5, 4)}),
    "a length that an exporter baked in": ("(float[1,N] x) => (float[1,?] y) { t = Tanh(x) y = Slice(t, one, @, one) }",
                                           "a", "b", {"one": [1], "a": [2**62], "b": [2048]}),
    "a batch that an exporter baked in": ("(float[N,3] x) => (float[?,3] y) { t = Tanh(x) y = Slice(t, zero, @) }",
                                          "a", "b", {"zero": [0], "a": [2**62], "b": [32]}),
    "a bound beside a coarse quantiser": (
        """(float[3,5] x, float[3,5] t) => (float[3,5] y) { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        c = Min(t, @) y = Add(d, c) }""", "a", "b",
        {"s": np.float32(0.5), "z": np.int8(0), "a": np.float32(2), "b": np.float32(2.1)}),
    "a row of a codebook": ("(float[12,5000] x) => (float[12,1,3] y) { i = ArgMin<axis=1>(x) y = Gather(@, i) }",
                            "a", "b", TABLES),
    "an index through float16": ("(int64[8] i) => (float[8,3] y) { @ y = Gather(a, j) }", "j = Identity(i)",
                                 "h = Cast<to=10>(i) k = Cast<to=7>(h) j = Min(k, last)", TABLES | {"last": 4999}),
    "the weights of a channel that is nearly always shut": (
        "(float[1,3,9,9] x) => (float[1,2,9,9] y) { t = Conv(x, @, bias) y = Relu(t) }", "a", "b",
        {"a": np.float32([[1, -1, 0], [1, 2, 3]]).reshape(2, 3, 1, 1) / 1000, "bias": np.float32([-900, 0]) / 1000,
         "b": np.float32([[2, -1, 0], [1, 2, 3]]).reshape(2, 3, 1, 1) / 1000}),
    "a long resize that is a thousandth off": (
        '(float[1,1,500] x) => (float[1,1,750] y) { r = Resize<mode="linear">(x, , s) y = Mul(r, @) }', "a", "b",
        {"s": np.float32([1, 1, 1.5]), "a": np.float32(1), "b": np.float32(1.001)}),
    "frequencies in float16": ("(float[9,1] t) => (float[9,4] y) { f = @ a = Mul(t, f) y = Sin(a) }", "Identity(k)",
                               "Cast<to=1>(h)", {"k": np.float32([0.7, 0.3, 0.9, 0.1]),
                                                 "h": np.float16([0.7, 0.3, 0.9, 0.1])}),
}  # fmt: skip


def twins(folder, text, right, wrong, constants):
    parts = enumerate((right, wrong))
    return [onnx_file(folder / f"{n}.onnx", text.replace("@", part), **constants) for n, part in parts]


def disguised(path):
    """The same model with other inner names, and with an int8 and float16 branch that shares nothing else."""
    model = onnx.load(path)
    kept = {port.name for port in (*model.graph.input, *model.graph.output, *model.graph.initializer)}
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [name if name in kept or not name else f"{name[::-1]}_renamed" for name in names]
    text = """side (float[4] u) => (float[4] v) <float side_step = {0.1}, int8 side_zero = {0}> {
        side_q = QuantizeLinear(u, side_step, side_zero) side_d = DequantizeLinear(side_q, side_step, side_zero)
        side_h = Cast<to=10>(side_d) side_m = Mul(side_h, side_h) v = Cast<to=1>(side_m) }"""
    model.graph.MergeFrom(onnx.parser.parse_graph(text))
    onnx.save(model, other := path.with_name(f"disguised_{path.name}"))
    return other


@pytest.mark.parametrize("disguise", [lambda path: path, disguised], ids=["plain", "renamed, beside another branch"])
@pytest.mark.parametrize("name", TWINS)
def test_order_names_and_unconnected_branches_change_no_verdict(tmp_path, name, disguise):
    right, wrong = twins(tmp_path, *TWINS[name])
    source = disguise(right)
    for converted, expected in ((convert(source), "verified"), (convert(disguise(wrong)), "mismatch")):
        assert [verdict(source, converted).verdict, verdict(converted, source, seed=1).verdict] == [expected] * 2


def test_a_pad_inside_nested_branches_is_proved_and_a_wrong_one_is_named(tmp_path):
    text = """(float[2,7] x, bool c, bool d) => (float[2,9] y) { y = If(c) <
        then_branch = t () => (float[2,9] p) { h = Tanh(x) p = If(d) <
            then_branch = u () => (float[2,9] r) { padded = Pad<mode="@">(h, pads) r = Exp(padded) },
            else_branch = v () => (float[2,9] s) { s = MatMul(h, w) }> },
        else_branch = e () => (float[2,9] q) { q = MatMul(x, w) }> }"""
    right, wrong = twins(tmp_path, text, "reflect", "edge", {"pads": [0, 2, 0, 0], "w": data(7, 9)})
    for pair in ((right, convert(right)), (convert(right), right)):
        assert "proved (the pad)" in verdict(*pair).summary
    fault = verdict(right, convert(wrong)).fault
    assert (fault.a.type, fault.a.name, fault.border) == ("Pad", "padded", {"left": 2})


@pytest.mark.parametrize(("wrong", "right"), [("{limit}", "{bound}"), ("{bound}", "{limit}")])
def test_a_large_branch_is_sampled_once_and_its_other_results_inside(tmp_path, monkeypatch, wrong, right):
    text = TWO_RESULTS.replace(wrong, "@").replace(right, "a")
    source, twin = twins(tmp_path, text, "a", "b", {"a": np.float32(2), "b": np.float32(2.01)})
    every = verdict(source, convert(source)).steps
    monkeypatch.setattr("padconv.verification.checks.segments._LARGE_WEIGHTS", 0)
    assert len(verdict(source, convert(source)).steps) == len(every) - 1
    assert verdict(source, convert(twin)).verdict == "mismatch"


def test_a_long_mean_may_drift_by_rounding_but_not_by_a_row(tmp_path):
    text = "(float[1,8,300,300] x) => (float[1,8,1,1] y) { a = Mul(x, faint) b = Add(a, k) @ }"
    short = "s = Pad(b, last_row) p = Pad(s, one_row) y = GlobalAveragePool(p)"
    rows = {"last_row": [0] * 6 + [-1, 0], "one_row": [0] * 6 + [1, 0]}
    constants = {"faint": np.float32(1e-6), "k": np.float32(0.95937)} | rows
    right, wrong = twins(tmp_path, text, "y = GlobalAveragePool(b)", short, constants)
    assert [verdict(right, convert(path)).verdict for path in (right, wrong)] == ["verified", "mismatch"]


def test_cells_that_are_always_equal_may_be_taken_from_either_place(tmp_path):
    text = "(float[1,5] x) => (float[2,5] y) { t = Tanh(x) @ }"
    swapped = "c = Concat<axis=0>(t, t) y = Gather(c, order)"
    a, b = twins(tmp_path, text, "y = Concat<axis=0>(t, t)", swapped, {"order": [1, 0]})
    assert verdict(a, b).ok and verdict(b, a).ok


def test_a_tensor_that_looks_alike_at_one_size_only_is_no_fault(tmp_path):
    """At an even width, the pool's correction for its last window changes nothing."""
    text = """(float[1,2,H,W] x) => (float[?,?,?,?] flags, float[?,?,?,?] y) {
        p = AveragePool<ceil_mode=1, count_include_pad=1, kernel_shape=[3,3], pads=[0,2,0,1], strides=[1,2]>(x)
        g = Greater(p, k) flags = Cast<to=1>(g) y = Tanh(p) }"""
    source = onnx_file(tmp_path / "a.onnx", text, k=np.float32(0.137))
    assert verdict(source, convert(source)).ok


def test_sizes_stay_small_where_tensors_grow_much_faster_than_the_input(tmp_path):
    text = """(float[N,2] x) => (float y) { r = Flatten<axis=0>(x) t = Transpose(r) a = Add(r, t)
        f = Flatten<axis=0>(a) g = Transpose(f) b = Mul(f, g) y = ReduceMax<keepdims=0>(b) }"""
    source = onnx_file(tmp_path / "a.onnx", text)
    assert verdict(source, convert(source)).segments.sizes == [1, 3, 9]


def test_a_tiny_bias_that_a_converter_fused_is_no_fault(tmp_path):
    """The product looks like the sum on any sample but zeros."""
    text = "(float[4,6] x) => (float[4,5] y) { m = MatMul(x, w) p = Add(m, b) n = ReduceL2(p, last) y = Div(p, n) }"
    source = onnx_file(tmp_path / "a.onnx", text, w=data(6, 5), b=data(5) * np.float32(1e-7), last=[1])
    assert verdict(source, convert(source)).ok


def test_a_size_that_a_loop_decides_is_not_taken_from_another_run(tmp_path):
    text = """(float[1] x, int64 n) => (float[1] y) { _, all = Loop(n, , x, x) <body = b (int64 i, bool c, float[1] h,
        float[?] g) => (bool d, float[1] o, float[?] l) { d = Identity(c) o = Add(h, one) l = Concat<axis=0>(g, o) }>
        at = ArgMax(all) y = GatherElements(all, at) }"""
    source = onnx_file(tmp_path / "a.onnx", text, one=np.float32(1))
    assert verdict(source, convert(source)).ok


def test_ties_after_a_cancellation_may_all_round_one_way(tmp_path):
    text = """(float[4,4] x) => (float[4,4] y) { e = Erf(x) q = QuantizeLinear(e, s, middle)
        d = DequantizeLinear(q, s, middle) k = DequantizeLinear(top, half, zero) a = Add(d, k)
        r = QuantizeLinear(a, s, zero) y = DequantizeLinear(r, s, zero) }"""
    levels = {"middle": np.uint8(128), "top": np.uint8(255), "zero": np.uint8(0)}
    source = onnx_file(tmp_path / "a.onnx", text, s=np.float32(2 / 255), half=np.float32(1 / 255), **levels)
    np.save(tmp_path / "low.npy", np.linspace(-1.7, -0.6, 16 * 3, dtype=np.float32).reshape(3, 4, 4))
    assert verdict(source, convert(source), inputs=tmp_path / "low.npy").ok


def test_a_clip_that_a_converter_moved_is_no_fault(tmp_path):
    """The tensors between look equal on ordinary values, so their segments fail on large ones, and have to grow."""
    text = "(float[1,2,8] x) => (float[1,2,4] y) {{ m = Mul(x, k) {} y = Neg(c) }}"
    pool = "MaxPool<kernel_shape=[2], strides=[2]>"
    forms = f"p = {pool}(m) c = Min(p, six)", f"b = Min(m, six) c = {pool}(b)"
    constants = {"k": np.float32(1.5), "six": np.float32(6)}
    a, b = (onnx_file(tmp_path / f"{n}.onnx", text.format(form), **constants) for n, form in enumerate(forms))
    assert verdict(a, b).ok and verdict(b, a).ok


def test_noise_as_large_as_the_output_leaves_the_pair_unverified(tmp_path):
    text, weights = "(float[3,700] x) => (float[3,5] y) {{ {} t = Mul(s, k) y = Sin(t) }}", data(700, 5)
    order, k = np.random.default_rng(0).permutation(700), np.float32(1e6)
    a = onnx_file(tmp_path / "a.onnx", text.format("s = MatMul(x, w)"), w=weights, k=k)
    shuffled = text.format("g = Gather<axis=1>(x, order) s = MatMul(g, w)")
    report = verdict(a, onnx_file(tmp_path / "b.onnx", shuffled, w=weights[order], k=k, order=order))
    assert report.exit_code == 4 and "rounding noise is as large" in report.summary


def test_segments_that_cannot_run_are_never_a_pass(tmp_path, monkeypatch):
    def refuse(*_):
        raise RunError("no")

    source = padded(tmp_path / "a.onnx")
    monkeypatch.setattr("padconv.runtimes.tracing.Excerpt.run", refuse)
    report = verdict(source, source)
    assert report.exit_code == 4 and "the inner tensors cannot be compared: no" in report.summary


@pytest.mark.parametrize(("addend", "expected"), [(0.5, "verified"), (1.0, "mismatch")])
def test_ties_may_all_round_one_way_but_nothing_else_may(tmp_path, addend, expected):
    text = """(float[40,50] x) => (float[40,50] y) { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        k = DequantizeLinear(stored, half, z) a = Add(d, k)
        r = QuantizeLinear(a, s, z) y = DequantizeLinear(r, s, z) }"""
    parts = {"s": np.float32(0.02), "z": np.int8(0), "stored": np.int8(100)}
    a = onnx_file(tmp_path / "a.onnx", text, half=np.float32(0.0002 * (0.5 if addend == 0.5 else 0.1)), **parts)
    b = onnx_file(tmp_path / "b.onnx", text, half=np.float32(0.0002 * addend), **parts)
    assert verdict(a, convert(b)).verdict == expected


def test_float64_that_float32_cannot_follow_is_refused_unless_the_samples_say_so(tmp_path):
    text = "(double[8] t) => (double[8] y) <double hour = {3600}> { y = Mod<fmod=1>(t, hour) }"
    source = onnx_file(tmp_path / "a.onnx", text)
    result = padconv_command("onnx2tflite", source)
    assert result.code == 1 and "float64" in result.err and "--inputs" in result.err
    np.save(tmp_path / "t.npy", np.arange(8.0) * 1000)
    assert padconv_command("onnx2tflite", source, "--inputs", tmp_path / "t.npy").code == 0


def test_a_size_that_leaves_a_tensor_empty_is_not_the_one_that_decides(tmp_path):
    text = """(float[N,3,5] x) => (float[?,3,7] y) { s = Slice(x, one, far) y = Pad<mode="reflect">(s, pads) }"""
    source = onnx_file(tmp_path / "a.onnx", text, one=[1], far=[99], pads=[0, 0, 1, 0, 0, 1])
    report = verdict(source, convert(source))
    assert report.ok and report.segments.proved_pads == 1 and 1 not in report.segments.sizes


@pytest.mark.parametrize(
    "body",
    [
        "(float[2,3] x) => (float[2,3] y) { y = LpNormalization<p = 1>(x) }",
        "(float[2,3] x) => (float[2,3] y) { y = LpNormalization<p = 2>(x) }",
        """(float[N,3,4] x) => (float[?,3,4] y) { rows = Concat<axis=0>(x, x) columns = Concat<axis=1>(x, x)
            s = Shape(rows) y = Reshape(columns, s) }""",
        """(float[3,7] x) => (bool[3,7] y) <float three = {3}, float zero = {0}> {
            m = Mean(x, x) a = Add(m, three) p = Mul(m, a) y = Greater(p, zero) }""",
        """(float[N,3] x) => (float[1,3] y) <int64[1] one = {1}, int64[1] far = {99}, int64[1] rows = {0}> {
            s = Slice(x, one, far) y = ReduceMean(s, rows) }""",
        """(float[3,5,2] x) => (float[3,2] y) <int64[3,2] labels = {1, -5, 4, 0, 2, -5}> {
            y = NegativeLogLikelihoodLoss<ignore_index = -5, reduction = "none">(x, labels) }""",
    ],
)
def test_values_that_cannot_occur_raise_no_false_alarm(tmp_path, body):
    source = onnx_file(tmp_path / "a.onnx", body)
    assert verdict(source, convert(source)).ok


@pytest.mark.parametrize(("fill", "expected"), [(-6e4, "verified"), (-1e4, "verified"), (-1e3, "mismatch")])
def test_a_mask_may_be_another_number_that_is_as_far_from_any_score(tmp_path, fill, expected):
    text = """(float[3,4] q, float[4,5] k, bool[3,5] m) => (float[3,5] y) {
        x = MatMul(q, k) a = Where(m, x, @) y = Softmax(a) }"""
    a, b = twins(tmp_path, text, "huge", "fill", {"huge": np.float32(-1e9), "fill": np.float32(fill)})
    assert [verdict(a, convert(b)).verdict, verdict(b, a).verdict] == [expected] * 2


@pytest.mark.parametrize(("shift", "expected"), [(0, "verified"), (1, "mismatch")])
def test_a_second_rounding_to_a_close_scale_is_no_bias_but_one_step_is(tmp_path, shift, expected):
    text = """(int8[40,50] x) => (float[40,50] y) { d = DequantizeLinear(x, s, z) f = Sigmoid(d)
        q = QuantizeLinear(f, t, @) y = DequantizeLinear(q, t, low) }"""
    constants = {"s": np.float32(0.0387), "z": np.int8(-39), "t": np.float32(0.003915), "low": np.int8(-128)}
    a, b = twins(tmp_path, text, "low", "moved", constants | {"moved": np.int8(-128 + shift)})
    assert verdict(a, convert(b)).verdict == expected
