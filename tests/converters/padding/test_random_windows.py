"""Random convolutions, pools and transposed convolutions, converted there and back, against NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.padding import convolved, padded, pooled, same_pads, spread
from support.rows import Fixed, Runs, built, graph, i32
from support.running import data

CASES = range(60)


@dataclass
class Window:
    kernel: list
    strides: list
    dilations: list
    rule: str
    explicit: list

    @classmethod
    def draw(cls, rng, rank, rules, dilated=True):
        kernel, strides = rng.integers(1, 5, (2, rank)).tolist()
        dilations = rng.integers(1, 3 if dilated and rng.random() < 0.4 else 2, rank).tolist()
        rule = str(rng.choice(rules))
        explicit = [rng.integers(0, k if rule == "NOTSET" else 1, 2).tolist() for k in kernel]
        return cls(kernel, strides, dilations, rule, explicit)

    @property
    def extents(self):
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations)]

    def inputs(self, rng, channels):
        """Channels first, at two sizes, which may be equal."""
        size = self.extents + rng.integers(0, 5, len(self.kernel))
        larger = size + rng.integers(0, 4, len(size)) * (rng.random() < 0.5)
        return Runs(data(2, channels, *s) for s in (size, larger))

    def on(self, x):
        """The strides, dilations and pads for this input."""
        pads = [same_pads(*axis, self.rule == "SAME_LOWER") for axis in zip(x.shape[2:], self.extents, self.strides)]
        return self.strides, self.dilations, pads if "SAME" in self.rule else self.explicit

    def attributes(self):
        pads = (
            f"pads={np.transpose(self.explicit).ravel().tolist()}"
            if self.rule == "NOTSET"
            else f'auto_pad="{self.rule}"'
        )
        return f"kernel_shape={self.kernel}, strides={self.strides}, dilations={self.dilations}, {pads}"

    def options(self, dilated=True):
        axes = "dhw"[-len(self.kernel) :]
        options = {"padding": int(self.rule == "VALID")} | {f"stride_{a}": s for a, s in zip(axes, self.strides)}
        return options | {f"dilation_{a}_factor": d for a, d in zip(axes, self.dilations) if dilated}


ONNX_RULES, TFLITE_RULES = ["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"], ["VALID", "SAME_UPPER", "SAME_UPPER"]


def channels_last(runs):
    return Runs(np.ascontiguousarray(np.moveaxis(x, 1, -1)) for x in runs)


def in_tflite_layout(function):
    return lambda x: np.moveaxis(function(np.moveaxis(x, -1, 1)), 1, -1)


@pytest.mark.parametrize("seed", CASES)
def test_onnx_convolution(seed, tmp_path):
    rng = np.random.default_rng([1, seed])
    window, group = Window.draw(rng, rng.integers(1, 4), ONNX_RULES), rng.choice([1, 2, 4])
    weights, node = data(8, 4 // group, *window.kernel), f"y = Conv<group={group}, {window.attributes()}>(x, w)"
    graph(node, x=window.inputs(rng, 4), w=Fixed(weights), want=lambda x: convolved(x, weights, *window.on(x))).check(
        tmp_path
    )


@pytest.mark.parametrize("kind", ["max", "average"])
@pytest.mark.parametrize("seed", CASES)
def test_onnx_pool(kind, seed, tmp_path):
    rng = np.random.default_rng([2, seed])
    window = Window.draw(rng, rng.choice([1, 2, 2, 3]), ONNX_RULES)
    ceil, count = int(window.rule == "NOTSET" and rng.random() < 0.5), int(kind == "average" and rng.random() < 0.5)
    head = "MaxPool<" if kind == "max" else f"AveragePool<count_include_pad={count}, "

    def want(x):
        return pooled(kind, x, window.kernel, *window.on(x), ceil, count_pads=count)

    graph(f"y = {head}ceil_mode={ceil}, {window.attributes()}>(x)", opset=19, x=window.inputs(rng, 3), want=want).check(
        tmp_path
    )


@pytest.mark.parametrize("seed", CASES)
def test_onnx_transposed_convolution(seed, tmp_path):
    rng = np.random.default_rng([3, seed])
    window, group = Window.draw(rng, rng.choice([1, 2, 2, 3]), ONNX_RULES), rng.choice([1, 1, 2])
    weights, x = data(4, 3, *window.kernel), window.inputs(rng, 4)
    extra = [int(rng.integers(s)) * ("SAME" not in window.rule) for s in window.strides]
    attributes = f"group={group}, output_padding={extra}, {window.attributes()}"
    totals = [e - s for e, s in zip(window.extents, window.strides)] if "SAME" in window.rule else None
    if window.rule == "VALID" and rng.random() < 0.7:
        x, totals = x[0], [int(rng.integers(e)) for e in window.extents]
        whole = spread(x, weights, window.strides, window.dilations).shape[2:]
        attributes += f", output_shape={[n + more - total for n, more, total in zip(whole, extra, totals)]}"
    crops = window.explicit
    if totals is not None:
        halves = [max(t, 0) // 2 if window.rule == "SAME_UPPER" else (max(t, 0) + 1) // 2 for t in totals]
        crops = [(half, total - half) for half, total in zip(halves, totals)]

    def want(x):
        whole = spread(x, weights, window.strides, window.dilations, group)
        return padded(whole, [(0, 0), (0, 0), *((-a, more - z) for (a, z), more in zip(crops, extra))])

    graph(f"y = ConvTranspose<{attributes}>(x, w)", x=x, w=Fixed(weights), want=want).check(tmp_path)


@pytest.mark.parametrize("seed", CASES)
def test_tflite_convolution(seed, tmp_path):
    rng = np.random.default_rng([4, seed])
    op, depth, order = [
        ("CONV_2D", 4, (0, 2, 3, 1)),
        ("DEPTHWISE_CONV_2D", 1, (1, 2, 3, 0)),
        ("CONV_3D", 4, (2, 3, 4, 1, 0)),
    ][seed % 3]
    window = Window.draw(rng, len(order) - 2, TFLITE_RULES)
    weights = data(8, depth, *window.kernel)
    operands = channels_last(window.inputs(rng, 4)), Fixed(weights.transpose(order)), Fixed(np.zeros(8, np.float32))
    want = in_tflite_layout(lambda x: convolved(x, weights, *window.on(x)))
    built(op, *operands, out=[[None] * len(order)], attrs=window.options(), want=want).check(tmp_path)


@pytest.mark.parametrize("seed", CASES)
def test_tflite_pool(seed, tmp_path):
    rng, kind = np.random.default_rng([5, seed]), ["max", "average"][seed % 2]
    window = Window.draw(rng, 2, TFLITE_RULES, dilated=False)
    attrs = window.options(dilated=False) | {"filter_height": window.kernel[0], "filter_width": window.kernel[1]}
    want = in_tflite_layout(lambda x: pooled(kind, x, window.kernel, *window.on(x)))
    x = channels_last(window.inputs(rng, 3))
    built(f"{kind.upper()}_POOL_2D", x, out=[[None] * 4], attrs=attrs, want=want).check(tmp_path)


@pytest.mark.parametrize("seed", CASES)
def test_tflite_transposed_convolution(seed, tmp_path):
    rng = np.random.default_rng([6, seed])
    window = Window.draw(rng, 2, TFLITE_RULES, dilated=False)
    weights, y = data(4, 3, *window.kernel), window.inputs(rng, 3)[0]
    # The input has the shape that the same window, run forwards, makes of the result.
    x, (_, _, pads) = data(*convolved(y, weights, *window.on(y)).shape), window.on(y)
    whole = spread(x, weights, window.strides, window.dilations)
    crops = [(-a, size + a - n) for (a, _), size, n in zip(pads, y.shape[2:], whole.shape[2:])]
    want = np.moveaxis(padded(whole, [(0, 0), (0, 0), *crops]), 1, -1)
    shape = i32(want.shape) if seed % 3 == 0 else Fixed(i32(want.shape))
    operands = shape, Fixed(weights.transpose(1, 2, 3, 0)), channels_last([x])
    built(
        "TRANSPOSE_CONV", *operands, out=[[None] * 4], attrs=window.options(dilated=False), want=lambda *_: want
    ).check(tmp_path)
