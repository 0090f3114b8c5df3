"""int32 activations with a scale, which QUANTIZE heeds and other kernels do not."""

import numpy as np
import pytest
from support.making import constant, tensor, tflite_file
from support.running import assert_same, convert, run

import padconv
from padconv.schemas.graph import Node

SHAPE = (4, 50)


def spread(dtype, most):
    return np.random.default_rng(0).integers(-most, most, SHAPE).astype(dtype)


@pytest.mark.parametrize(
    ("x", "y", "most"),
    [
        (("int32", 1.5e-7, 0), ("int16", 9.2e-4, 0), 2**28),
        (("int32", 2e-3, -700), ("int8", 0.3, 11), 30000),
        (("int16", 1 / 32768, 0), ("int32", 1 / 4096, 0), 2**15),
        (("int16", 9.2e-4, 0), ("int32", 1.5e-7, 0), 2**15),  # results that float32 cannot hold
    ],
)
def test_both_scales_count(tmp_path, x, y, most):
    source, result = tensor("x", SHAPE, *x), tensor("y", SHAPE, *y)
    path = tflite_file(tmp_path / "m.tflite", [source], [Node("QUANTIZE", [source], [result])])
    feed, bounds = spread(x[0], most), np.iinfo(y[0])
    real = (feed.astype(np.float64) - x[2]) * source.quant.step
    want = np.clip(np.rint(real / result.quant.step) + y[2], bounds.min, bounds.max).astype(y[0])
    conversion = padconv.tflite_to_onnx(path)
    assert conversion.report.ok
    for each in (path, conversion.output, convert(conversion.output)):
        assert_same(run(each, feed), [want], steps=1)


def test_other_kernels_see_plain_integers(tmp_path):
    x, total = tensor("x", SHAPE, np.int32, 0.5), tensor("total", SHAPE, np.int32, 1e-7)
    y, z = tensor("y", SHAPE, np.int16, 1e-3), tensor("z", SHAPE, np.int16, 8192)
    nodes = [
        Node("ADD", [x, constant(123_456_789, np.int32)], [total]),
        Node("QUANTIZE", [total], [y]),
        Node("QUANTIZE", [x], [z]),
    ]
    path, feed = tflite_file(tmp_path / "m.tflite", [x], nodes, [total, y, z]), spread(np.int32, 2**27)
    got = run(convert(path), feed)
    assert_same(got[:1], [feed + 123_456_789])
    assert_same(got, run(path, feed, optimised=False), steps=1)
