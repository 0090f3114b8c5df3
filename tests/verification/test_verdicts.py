"""What passes, what fails, and what cannot be told."""

import numpy as np
import pytest
import tflite
from support.making import constant, onnx_file, tensor, tflite_file
from support.nets import network, padded, verdict
from support.running import convert, data, read

from padconv.formats.tflite import schema as tflite_schema
from padconv.schemas.graph import Graph, Node


def unary(path, body, shape="3,5", result="float", opset=18, **constants):
    return onnx_file(path, f"(float[{shape}] x) => ({result}[?,?] y) {{ {body} }}", opset, **constants)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    "wrong",
    [
        {"mode": "edge"},
        {"mode": "wrap"},
        {"mode": "constant"},
        {"pads": (0, 0, 0, 0, 0, 0, 2, 1)},
        {"pads": (0, 0, 1, 2, 0, 0, 0, 0)},
    ],
)
def test_a_wrong_mode_or_side_fails_in_either_order(tmp_path, wrong, swap):
    source = padded(tmp_path / "a.onnx")
    for other, expected in ((source, "verified"), (padded(tmp_path / "b.onnx", **wrong), "mismatch")):
        assert verdict(*[source, convert(other)][:: -1 if swap else 1]).verdict == expected


def test_a_slightly_wrong_fill_fails(tmp_path):
    a, b = (padded(tmp_path / f"{fill}.onnx", "constant", fill=fill) for fill in (0, 0.01))
    assert "0.onnx pads constant 0, 0.01.onnx.tflite pads constant 0.01" in verdict(a, convert(b)).summary


def test_a_huge_fill_does_not_hide_the_other_values(tmp_path):
    pads = {"pads": np.array([0, 1, 0, 0]), "fill": np.float32(-1e9)}
    a, b = (unary(tmp_path / f"{op}.onnx", f"t = {op}(x) y = Pad(t, pads, fill)", **pads) for op in ("Neg", "Abs"))
    assert verdict(a, b).verdict == "mismatch"


def test_generated_inputs_hold_negative_values(tmp_path):
    a, b = (unary(tmp_path / f"{op}.onnx", f"y = {op}(x)") for op in ("Relu", "Identity"))
    assert verdict(a, b, samples=1).verdict == "mismatch"


def test_generated_indices_are_valid_and_reach_the_whole_table(tmp_path):
    text, table = "(int64[1,400] ids) => (float[1,400,3] y) { y = Gather(table, ids) }", data(9, 3)
    a = onnx_file(tmp_path / "a.onnx", text, table=table)
    assert verdict(a, convert(a)).warnings == []
    table[-1] += 1
    assert verdict(a, convert(onnx_file(tmp_path / "b.onnx", text, table=table))).verdict == "mismatch"


def test_both_branches_of_a_tested_input_run(tmp_path):
    text = "(float[3,5] x, int64 rate) => (float[3,5] y) {{ is = Equal(rate, k) t = {}(x) y = Where(is, t, x) }}"
    a, b = (onnx_file(tmp_path / f"{op}.onnx", text.format(op), k=np.int64(16000)) for op in ("Neg", "Abs"))
    assert verdict(a, b).verdict == "mismatch"


@pytest.mark.parametrize("swap", [False, True])
def test_a_baked_in_dimension_fails(tmp_path, swap):
    a = unary(tmp_path / "a.onnx", "y = Neg(x)", "N,5")
    b = unary(tmp_path / "b.onnx", "t = Neg(x) y = Reshape(t, s)", "N,5", s=np.array([1, 5]))
    assert verdict(a, convert(a)).segments.sizes == [1, 3, 9, 70]
    assert verdict(*[a, b][:: -1 if swap else 1]).verdict == "mismatch"
    assert verdict(a, b, input_shapes={"x": (1, 5)}).ok


def test_pads_that_suit_only_even_sizes_fail(tmp_path):
    text = "(float[1,2,H,W] x) => (float[?,?,?,?] y) {{ y = Conv<strides=[2,2], {}>(x, w) }}"
    forms = 'auto_pad="SAME_UPPER"', "pads=[0,0,1,1]"
    a, b = (onnx_file(tmp_path / f"{n}.onnx", text.format(form), w=data(3, 2, 3, 3)) for n, form in enumerate(forms))
    assert verdict(a, b).verdict == "mismatch"


def test_nan_is_a_result(tmp_path):
    log, safe = unary(tmp_path / "a.onnx", "y = Log(x)"), unary(tmp_path / "b.onnx", "t = Abs(x) y = Log(t)")
    assert verdict(log, convert(log)).ok
    assert [verdict(*pair).verdict for pair in ((log, safe), (safe, log))] == ["mismatch"] * 2


def test_nothing_but_nan_proves_nothing(tmp_path):
    a = unary(tmp_path / "a.onnx", "s = Abs(x) t = Sub(k, s) y = Sqrt(t)", k=np.float32(-1))
    report = verdict(a, a)
    assert (report.exit_code, "NaN or infinite throughout" in report.summary) == (4, True)


def test_large_integers_are_compared_exactly(tmp_path):
    text = "(int64[3] x) => (int64[3] y) { y = Add(x, k) }"
    a, b = (onnx_file(tmp_path / f"{n}.onnx", text, k=np.int64(2**60 + n)) for n in (0, 1))
    assert verdict(a, b).verdict == "mismatch"


def test_stated_tolerances_decide(tmp_path):
    a, b = (unary(tmp_path / f"{n}.onnx", "y = Mul(x, k)", k=np.float32(k)) for n, k in enumerate((1, 1.003)))
    options = [{}, {"rtol": 0.01}, {"rtol": 0.001}, {"atol": 0.1}, {"rtol": 0, "atol": 0.001}]
    assert [verdict(a, b, **each).ok for each in options] == [False, True, False, True, False]


def test_amplified_rounding_is_no_fault_but_a_small_fault_is(tmp_path):
    """Two orders of one sum round differently, and a fast sine of the sum magnifies that."""
    body = "s = MatMul(x, w) t = Mul(s, k) y = Sin(t)"
    weights, k = data(700, 5), np.float32(3000)
    a = unary(tmp_path / "a.onnx", body, "3,700", w=weights, k=k)
    order = np.random.default_rng(0).permutation(700)
    shuffled = "g = Gather<axis=1>(x, order) " + body.replace("(x,", "(g,")
    b = unary(tmp_path / "b.onnx", shuffled, "3,700", w=weights[order], k=k, order=order)
    report = verdict(a, b)
    assert report.ok and report.outputs[0].error > 0.01 and "allowed for rounding noise" in report.summary
    c = unary(tmp_path / "c.onnx", shuffled, "3,700", w=weights[order] * np.float32(1.001), k=k, order=order)
    assert verdict(a, c).fault.b.type == "MatMul"


def test_a_fault_in_small_values_that_are_scaled_up_later_is_no_rounding(tmp_path):
    body, scales = "s = Mul(x, down) t = Add(s, k) y = Div(t, down)", np.float32([1, 1, 1, 1, 1e-4])
    a, b = (unary(tmp_path / f"{n}.onnx", body, down=scales, k=np.float32(k)) for n, k in enumerate((0, 5e-5)))
    assert verdict(a, b).verdict == "mismatch"


def test_a_fault_behind_a_saturated_output_is_found(tmp_path):
    body = "a = Mul(x, k) b = Tanh(a) c = Mul(b, b) d = Sub(c, far) y = Relu(d)"
    a, b = (unary(tmp_path / f"{k}.onnx", body, k=np.float32(k), far=np.float32(9)) for k in (1, 1.2))
    assert "to a constant" in verdict(a, convert(a)).warnings[0]
    assert verdict(a, b).fault.b.name == "a"


def test_half_weights_pass_and_a_fault_beside_them_fails(tmp_path):
    source = network(tmp_path / "a.onnx")
    report = verdict(source, convert(source, fp16=True))
    assert report.ok and report.segments.checked
    assert verdict(source, convert(network(tmp_path / "b.onnx", "edge"), fp16=True)).fault.a.name == "mirrored"


@pytest.mark.parametrize(
    ("body", "opset", "note"),
    [
        ('y = Pad<paddings=[0,0,1,0,0,2], mode="edge">(x)', 1, "Pad at opset 2"),
        ('y = Conv<auto_pad="SAME_UPPER", dilations=[2]>(x, w)', 18, "auto_pad as explicit pads"),
        (
            'y = MaxPool<auto_pad="SAME_LOWER", dilations=[2], strides=[2], kernel_shape=[3]>(x)',
            18,
            "auto_pad as explicit",
        ),
        ('y = AveragePool<auto_pad="SAME_UPPER", strides=[4], kernel_shape=[1]>(x)', 18, "auto_pad as explicit pads"),
        ("s = Cast<to=5>(x) p = Pad(s, pads) y = Cast<to=1>(p)", 18, "onnx.reference"),
    ],
)
def test_a_source_that_onnx_runtime_misreads_runs_as_an_equivalent(tmp_path, body, opset, note):
    constants = (
        {"w": data(3, 2, 3)} if "Conv" in body else {"pads": np.array([0, 0, 1, 0, 0, 2])} if "pads)" in body else {}
    )
    source = onnx_file(tmp_path / "a.onnx", f"(float[1,2,8] x) => (float[?,?,?] y) {{ {body} }}", opset, **constants)
    report = verdict(source, convert(source))
    assert report.ok and note in report.notes[0]


def counter(path, gain):
    """A model with state: y = state + x, and then state = gain * y."""
    x, y, old, new = (tensor(name, (2, 3)) for name in ("x", "y", "old", "new"))
    handle, first = (
        tensor(name, (), tflite_schema.dtype_of(tflite.TensorType.RESOURCE)) for name in ("handle", "first")
    )
    name = {"shared_name": "total"}
    start = [Node("VAR_HANDLE", [], [first], dict(name)), Node("ASSIGN_VARIABLE", [first, constant(data(2, 3))], [])]
    nodes = [
        Node("CALL_ONCE", [], [], {"init_graph": Graph([], start, [])}),
        Node("VAR_HANDLE", [], [handle], dict(name)),
        Node("READ_VARIABLE", [handle], [old]),
        Node("ADD", [old, x], [y]),
        Node("MUL", [y, constant(gain, np.float32)], [new]),
        Node("ASSIGN_VARIABLE", [handle, new], []),
    ]
    return tflite_file(path, [x], nodes, [y])


@pytest.mark.parametrize("swap", [False, True])
def test_state_is_carried_over_steps(tmp_path, swap):
    source, order = counter(tmp_path / "a.tflite", 0.5), slice(None, None, -1 if swap else 1)
    report = verdict(*[source, convert(source)][order])
    assert report.ok and "the state was carried over 24 calls" in report.notes
    assert verdict(*[source, convert(counter(tmp_path / "b.tflite", 0.6))][order]).verdict == "mismatch"


def test_a_model_that_no_runtime_runs_is_unverified(tmp_path):
    x, y = tensor("x", (2, 3)), tensor("y", (2, 3))
    custom = tflite_file(tmp_path / "a.tflite", [x], [Node("CUSTOM:Mine", [x], [y], {"custom": b""})])
    report = verdict(unary(tmp_path / "b.onnx", "y = Neg(x)", "2,3"), custom)
    assert (report.exit_code, "Mine" in report.summary) == (4, True)


def test_a_normalisation_that_cancels_is_no_fault_but_another_epsilon_is(tmp_path):
    """Values near 40 that hardly vary: the last bit of their mean is a thousandth of the result."""

    def normalised(name, epsilon):
        body = f"s = Mul(x, k) t = Add(s, far) y = LayerNormalization<epsilon={epsilon}>(t, one)"
        constants = {"k": np.float32(0.003), "far": np.float32(40), "one": np.ones(150, np.float32)}
        return unary(tmp_path / name, body, "9,150", **constants)

    source = normalised("a.onnx", 1e-5)
    report = verdict(source, convert(source))
    assert report.ok and report.outputs[0].error > 1e-4 * report.outputs[0].largest
    assert verdict(source, convert(normalised("b.onnx", 1.2e-5))).fault.a.type == "LayerNormalization"


def test_a_concatenation_that_rescales_a_broadcast_constant_may_round(tmp_path):
    """A class token, on a scale of its own, joins the patches of each image of a dynamic batch."""
    text = """(float[n,3,40] x) => (float[n,4,40] y) {
        q = QuantizeLinear(x, joint, zero) d = DequantizeLinear(q, joint, zero)
        n = Shape<end=1>(x) shape = Concat<axis=0>(n, ones) e = Expand(token, shape)
        r = QuantizeLinear(e, own, zero) t = DequantizeLinear(r, own, zero) c = Concat<axis=1>(t, d)
        s = QuantizeLinear(c, joint, zero) y = DequantizeLinear(s, joint, zero) }"""
    token = np.arange(-20, 20, dtype=np.float32).reshape(1, 1, 40) / 64
    quants = {"joint": np.float32(1 / 32), "own": np.float32(1 / 64), "zero": np.int8(0)}
    source = onnx_file(tmp_path / "a.onnx", text, token=token, ones=[1, 1], **quants)
    report = verdict(source, convert(source))
    assert report.ok and report.outputs[0].error == 1 / 32


def test_a_stack_of_normalisations_that_all_look_alike_is_no_fault(tmp_path):
    layers = " ".join(f"h{n + 1} = LayerNormalization(h{n}, gain, shift)" for n in range(6))
    constants = {"gain": 1 + data(24) / 10, "shift": data(24, seed=1) / 10, "w": data(24, 24)}
    source = unary(tmp_path / "a.onnx", f"h0 = MatMul(x, w) {layers} y = Relu(h6)", "5,24", **constants)
    report = verdict(source, convert(source, fp16=True))
    assert report.ok and report.segments.checked


def test_a_float16_network_computes_in_float32_and_is_judged_by_segment(tmp_path):
    """Each layer adds the same mask, whose rounding is larger than most scores, and which some make overflow."""

    def layers(name, last):
        steps = (
            f"s{n} = MatMul(h{n}, w{n}) m{n} = Add(s{n}, mask) p{n} = Softmax(m{n}) h{n + 1} = Mul(p{n}, k)"
            for n in range(5)
        )
        text = f"(float16[9,24] h0) => (float16[9,24] y) {{ {' '.join(steps)} y = Tanh(h5) }}"
        weights = {f"w{n}": data(24, 24, seed=seed).astype(np.float16) for n, seed in enumerate([0, 1, 2, 3, last])}
        mask = np.where(np.arange(24) < 12, 0, -65504).astype(np.float16)
        return onnx_file(tmp_path / name, text, mask=mask, k=np.float16(12), **weights)

    source = layers("a.onnx", 4)
    report = verdict(source, converted := convert(source))
    assert report.ok and report.segments.checked
    graph = read(converted).graph
    assert [t.dtype for t in graph.inputs + graph.outputs] == [np.float16] * 2
    assert [node.op for node in graph.nodes].count("CAST") == 2
    assert {t.dtype for t in graph.tensors() if t.data is not None and t.rank == 2} == {np.dtype(np.float16)}
    assert verdict(source, convert(layers("b.onnx", 5))).fault.a.name in ("s4", "m4")


def test_the_maximum_of_an_empty_input_is_a_result(tmp_path):
    source = unary(tmp_path / "a.onnx", "y = ReduceMax(x, axes)", "2,0", axes=np.array([1]))
    assert verdict(source, convert(source)).ok


def test_a_result_whose_size_moves_with_the_inputs_is_not_constant(tmp_path):
    source = unary(tmp_path / "a.onnx", "c = Greater(x, zero) y = NonZero(c)", result="int64", zero=np.float32(0))
    assert verdict(source, source).warnings == []
