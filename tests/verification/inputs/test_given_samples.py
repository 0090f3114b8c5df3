"""The user's own samples in a verification."""

import tracemalloc

import numpy as np
import onnx
import pytest
from PIL import Image
from support.making import onnx_file
from support.nets import verdict
from support.running import convert, data

from padconv.schemas.options import Normalization


def test_images_feed_one_input_and_the_other_is_generated(tmp_path):
    text = "(float[1,3,4,6] x, float[1] k) => (float[1,3,4,6] y, float[1] z) { y = Neg(x) z = Neg(k) }"
    source = onnx_file(tmp_path / "a.onnx", text)
    (photos := tmp_path / "photos").mkdir()
    for level in (30, 210):
        Image.new("L", (9, 9), level).save(photos / f"{level}.png")
    report = verdict(source, convert(source), inputs=photos, normalization=Normalization((10,), (2,)))
    assert report.ok and report.samples == 2 and report.outputs[0].largest in (10, 100)
    assert "the files hold nothing for 'k', so generated values were fed there" in report.notes


def test_pixels_saturate_a_model_that_quantises_its_input(tmp_path):
    text = "(float[2,3] x) => (float[2,3] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    source = onnx_file(tmp_path / "a.onnx", text, s=np.float32(1 / 127), z=np.int8(0))
    np.save(tmp_path / "pixels.npy", np.uint8([[0, 9, 30], [90, 200, 255]]))
    assert any(
        "saturate input 'x'" in line for line in verdict(source, source, inputs=tmp_path / "pixels.npy").warnings
    )


@pytest.mark.parametrize(
    ("quantised", "gain", "expected"),
    [(False, 1.0009, "verified"), (False, 1.0012, "mismatch"), (True, 1.1, "verified"), (True, 1.13, "mismatch")],
)
def test_stored_outputs_are_checked(tmp_path, quantised, gain, expected):
    rounded = "q = QuantizeLinear(x, s, z) r = DequantizeLinear(q, s, z)" if quantised else "r = Identity(x)"
    text = f"(float[2,3] x) => (float[2,3] y) {{ {rounded} y = Neg(r) }}"
    source = onnx_file(tmp_path / "model.onnx", text, 21, s=np.float32(2e-4), z=np.int16(0))
    (folder := tmp_path / "test_data_set_0").mkdir()
    for name, value in (("input_0", data(2, 3)), ("output_0", data(2, 3) * np.float32(-gain))):
        onnx.save_tensor(onnx.numpy_helper.from_array(value), folder / f"{name}.pb")
    report = verdict(source, convert(source), inputs=tmp_path)
    assert report.verdict == expected
    assert report.ok or "both models differ from the output 'y' that is stored in" in report.summary


def test_samples_stream_and_the_last_one_counts(tmp_path):
    text = "(float[1,250000] x) => (float[1,250000] y) { y = Min(x, k) }"
    a, b = (onnx_file(tmp_path / f"{k}.onnx", text, k=np.float32(k)) for k in (50, 60))
    stack = np.zeros((100, 250_000), np.float32)
    stack[-1, 0] = 55
    np.savez_compressed(tmp_path / "stack.npz", x=stack)
    tracemalloc.start()
    report = verdict(a, b, inputs=tmp_path / "stack.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (report.verdict, report.samples) == ("mismatch", 100) and "stack.npz[99]" in report.summary
    assert peak < stack.nbytes
