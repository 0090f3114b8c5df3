"""Models with random operators get the same noise."""

import numpy as np
import pytest
from support.making import onnx_file
from support.nets import verdict
from support.running import convert

from padconv.runtimes.onnx_runtime import OnnxSession

ADDED = "(float[N,5] x) => (float[N,5] y) { r = @ y = Add(x, r) }"
TWICE = (
    "(float[3,5] x) => (float[3,5] y) { r = RandomNormalLike(x) s = RandomNormalLike(x) t = Mul(r, @) y = Add(x, t) }"
)
DROPPED = "(float[4,9] x, bool training) => (float[4,9] y) { y = Dropout(x, @, training) }"
PICKED = "(float[N,5] x) => (int32[N,7] y) { z = @(x) y = Multinomial<sample_size=7>(z) }"


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (ADDED, "RandomNormalLike<scale=2.0>(x)", "RandomNormalLike<scale=2.1>(x)"),
        (ADDED, "RandomUniformLike<low=-1.0>(x)", "RandomUniformLike(x)"),
        (ADDED, "RandomNormal<shape=[5]>()", "RandomUniform<shape=[5]>()"),
        (TWICE, "s", "r"),
        ("(float[9,5] x) => (float[9,5] y) { p = @(x) y = Bernoulli(p) }", "Sigmoid", "Softmax"),
        (DROPPED, "half", "third"),
        (PICKED, "Identity", "Neg"),
    ],
)
def test_a_draw_is_compared_by_its_values(tmp_path, text, right, wrong):
    rates = {"half": np.float32(0.5), "third": np.float32(0.3)}
    a, b = (
        onnx_file(tmp_path / f"{n}.onnx", text.replace("@", part), **rates) for n, part in enumerate((right, wrong))
    )
    converted = convert(a)
    for report in (verdict(a, converted), verdict(converted, convert(converted))):
        assert report.ok and any("the same noise" in note for note in report.notes)
    assert verdict(a, convert(b)).verdict == "mismatch"


def test_a_runtime_that_draws_from_another_distribution_fails(tmp_path, monkeypatch):
    source = onnx_file(tmp_path / "a.onnx", ADDED.replace("@", "RandomNormalLike(x)"))
    run = OnnxSession.run
    monkeypatch.setattr(OnnxSession, "run", lambda self, feeds: [x * (1 if feeds else 1.3) for x in run(self, feeds)])
    report = verdict(source, source)
    assert report.verdict == "mismatch" and "does not draw from its normal distribution" in report.summary
