"""Sizes for dynamic dimensions that only fit each other in one way, and the steps of a decoder."""

import numpy as np
import onnx
import pytest
from support.making import onnx_file
from support.nets import verdict
from support.running import convert, data

import padconv

SUMMED = """(float[1,length] x, float[1,past_length] past, float[1,@] m) => (float[1,?] y)
    { a = Concat<axis=1>(past, x) y = Mul(a, m) }"""
DECODER = """(int64[B,S] input_ids, int64[B,T] attention_mask, int64[B,S] position_ids,
    float[B,2,P,D] "past_key_values.0.key")
    => (float[B,2,S,5] logits, float[B,2,T,D] "present.0.key") {
    w = Gather(words, input_ids) p = Gather(places, position_ids) e = Add(w, p)
    r = Reshape(e, heads) k = Transpose<perm=[0,2,1,3]>(r)
    "present.0.key" = Concat<axis=2>(@)
    t = Transpose<perm=[0,1,3,2]>("present.0.key") scores = MatMul(k, t)
    m = Cast<to=1>(attention_mask) wide = Unsqueeze(m, middle) kept = Mul(scores, wide)
    logits = MatMul(kept, "present.0.key") }"""
PARTS = {"words": data(30, 10), "places": data(40, 10), "heads": [0, 0, 2, 5], "middle": [1, 2]}


@pytest.mark.parametrize("name", ["past_length + length", "total_length"])
def test_a_name_says_that_a_size_is_a_sum(tmp_path, name):
    source = onnx_file(tmp_path / "a.onnx", SUMMED.replace("@", f'"{name}"'))
    converted = convert(source)
    for report in (verdict(source, converted), verdict(converted, source)):
        assert report.ok and len(report.shapes) > 2
        assert all(sizes["m"][1] == sizes["x"][1] + sizes["past"][1] for sizes in report.shapes)


def test_a_dimension_is_pinned_by_name(tmp_path):
    source = onnx_file(tmp_path / "a.onnx", SUMMED.replace("@", '"past_length + length"'))
    report = verdict(source, source, dims={"length": 1})
    assert report.ok and {(*sizes["x"], sizes["m"][1] - sizes["past"][1]) for sizes in report.shapes} == {(1, 1, 1)}


@pytest.mark.parametrize(
    ("shape", "body", "weights", "axis"),
    [
        ("N,L,F", "r = Relu(x) y = MatMul(r, w)", (13, 2), 2),
        ("N,C,H,W", "y = Conv(x, w)", (2, 13, 1, 1), 1),
        ("N,F,L", "t = Transpose<perm=[0,2,1]>(x) y = Add(t, w)", (13,), 1),
    ],
)
def test_an_operator_implies_a_size(tmp_path, shape, body, weights, axis):
    result = ",".join("?" * len(shape.split(",")))
    source = onnx_file(tmp_path / "a.onnx", f"(float[{shape}] x) => (float[{result}] y) {{ {body} }}", w=data(*weights))
    report = verdict(source, source)
    assert report.ok and {sizes["x"][axis] for sizes in report.shapes} == {13}


def test_a_decoder_runs_over_several_steps(tmp_path):
    source = onnx_file(tmp_path / "a.onnx", DECODER.replace("@", '"past_key_values.0.key", k'), **PARTS)
    converted = convert(source)
    for report in (verdict(source, converted), verdict(converted, source)):
        assert report.ok and "the key-value cache was carried over 6 steps" in report.notes
        caches = np.array([sizes["past_key_values.0.key"] for sizes in report.shapes])
        assert caches[:, 2].tolist() == [0, 7, 8, 0, 5, 39] and (caches[:, 3] == 5).all()
    backwards = onnx_file(tmp_path / "b.onnx", DECODER.replace("@", 'k, "past_key_values.0.key"'), **PARTS)
    assert verdict(source, convert(backwards)).verdict == "mismatch"


def test_lengths_that_an_attention_takes_fit_its_cache(tmp_path):
    text = """(float[B,S,64] q, float[B,1,P,D] keys, float[B,1,P,D] values, int32[?] last, int32 total,
        float[?,?,?,?] bias) => (float[B,S,32] y, float[B,1,?,16] k, float[B,1,?,16] v) { y, k, v =
        com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, "", "", keys, values, last, total, , , , bias)
        }"""
    model = onnx.load(source := onnx_file(tmp_path / "a.onnx", text))
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, source)
    report = verdict(source, convert(source))
    assert report.ok and len(report.shapes) > 2 and not report.warnings
    assert all(
        sizes["bias"] == [sizes["q"][0], 2, sizes["q"][1], sizes["q"][1] + sizes["keys"][2]] for sizes in report.shapes
    )


@pytest.mark.parametrize(("frames", "tokens"), [(10, [8, 13]), (4000, [3, 4])])
def test_a_voice_gets_fewer_tokens_where_each_makes_much_sound(tmp_path, frames, tokens):
    text = """(float[1,T] x, float speed) => (float[?] y) {
        shape = Shape(x) n = Gather(shape, one) length = Cast<to=1>(n) usual = Mul(length, frames)
        duration = Div(usual, speed) count = Cast<to=7>(duration) steps = Range(zero, count, one)
        at = Cast<to=1>(steps) level = ReduceSum<keepdims=0>(x) y = Mul(at, level) }"""
    source = onnx_file(tmp_path / "a.onnx", text, zero=np.int64(0), one=np.int64(1), frames=np.float32(frames))
    report = verdict(source, convert(source))
    assert report.ok and [sizes["x"][1] for sizes in report.shapes] == tokens


def test_a_model_that_takes_only_odd_sizes_gets_them(tmp_path):
    text = "(float[2,N] x) => (float[2,?,8] y) { p = Pad(x, pads) y = Reshape(p, sizes) }"
    source = onnx_file(tmp_path / "a.onnx", text, pads=[0, 1, 0, 2], sizes=[2, -1, 8])
    report = verdict(source, convert(source))
    assert report.ok and {5, 13} <= set(report.segments.sizes)


def test_a_size_at_which_the_source_crashes_its_runtime_is_left_out(tmp_path):
    """Beyond 80 rows the slice is empty, and ONNX Runtime's InstanceNormalization then crashes."""
    text = """(float[1,3,H,W] x) => (float[1,3,?,?] y) {
        s = Slice(x, near_the_end, limit, rows) y = InstanceNormalization(s, gain, gain) }"""
    source = onnx_file(tmp_path / "a.onnx", text, near_the_end=[-3], limit=[77], rows=[2], gain=data(3))
    report = padconv.onnx_to_tflite(source).report
    assert report.ok and max(shapes["x"][2] for shapes in report.shapes) < 80
