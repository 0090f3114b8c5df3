"""Elementwise operators from 1e-30 to 1e30 and at infinity, by relative error against float64, on both kernel sets."""

import math

import numpy as np
import pytest
from support.making import tensor, tflite_file
from support.rows import built, f32, graph
from support.running import convert, run

from padconv.schemas.graph import Node

STEPS = np.logspace(-7, -0.3, 60)
SIZES = np.concatenate([np.logspace(-30, 30, 1201), np.linspace(0.05, 87, 900), 1 - STEPS, 1 + STEPS, [0, np.inf]])
X = f32(np.concatenate([-SIZES, SIZES]))
RELATIVE = 1e-5
UNDERFLOW = 1e-35  # runtimes flush denormals to zero
erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softplus(x):
    return np.logaddexp(x, 0)


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


def gelu(x):
    return x * erfc(-x / math.sqrt(2)) / 2


def tanh_gelu(x):
    return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def hard_swish(x):
    return x * np.clip(x / 6 + 0.5, 0, 1)


def gate_error(x):
    """A gate that is a difference from one, as in the runtimes' own GELU and hard swish, has only an absolute error."""
    return np.where(np.abs(x) < 20, 3e-7 * np.abs(x), 0)


def assert_close(path, feeds, function, absolute=None):
    wide = [x.astype(np.float64) for x in feeds]
    with np.errstate(all="ignore"):
        want = f32(function(*wide))
        allowed = RELATIVE * np.abs(want) + UNDERFLOW + (absolute(*wide) if absolute else 0)
        for optimised in (False, True):
            [got] = run(path, *feeds, optimised=optimised)
            right = (got == want) | (np.isnan(got) & np.isnan(want))
            right |= np.isfinite(want) & (np.abs(got - want) <= allowed)
            if path.suffix == ".tflite" and not optimised:  # these kernels clip every result to the finite floats
                right |= np.isinf(feeds[0]) | (np.isinf(want) & (got * np.sign(want) > 1e38))
            assert right.all(), (optimised, [x[~right][:4] for x in feeds], got[~right][:4], want[~right][:4])


FROM_ONNX = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Celu<alpha=2.5>": lambda x: 2.5 * elu(x / 2.5),
    "Cosh": np.cosh,
    "Elu<alpha=0.25>": lambda x: elu(x, 0.25),
    "Erf": erf,
    "Expm1": np.expm1,
    "Log1p": np.log1p,
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Reciprocal": np.reciprocal,
    "Selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "Shrink<lambd=0.5, bias=0.25>": lambda x: np.where(np.abs(x) > 0.5, x - np.sign(x) / 4, 0),
    "Sigmoid": sigmoid,
    "Sinh": np.sinh,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Swish<alpha=0.5>": lambda x: x * sigmoid(x / 2),
    "Tanh": np.tanh,
    "ThresholdedRelu<alpha=0.5>": lambda x: np.where(x > 0.5, x, 0),
}
GATED_FROM_ONNX = {
    "Gelu": gelu,
    'Gelu<approximate="tanh">': tanh_gelu,
    "HardSwish": hard_swish,
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
}
ROWS = [graph(f"y = {op}(x)", opset=29, x=X) for op in FROM_ONNX | GATED_FROM_ONNX]


@pytest.mark.parametrize(("row", "op"), list(zip(ROWS, FROM_ONNX | GATED_FROM_ONNX)), ids=[row.ops for row in ROWS])
def test_from_onnx(row, op, tmp_path):
    absolute = gate_error if op in GATED_FROM_ONNX else None
    assert_close(convert(row.write(tmp_path)), [X], (FROM_ONNX | GATED_FROM_ONNX)[op], absolute)


def test_the_logarithm_of_softplus_stays_finite(tmp_path):
    x = f32(np.linspace(-80, -2, 79))
    path = convert(graph("s = Softplus(x) y = Log(s)", x=x).write(tmp_path))
    assert_close(path, [x], lambda x: np.log(softplus(x)))


def test_tan(tmp_path):
    """XNNPACK's sine and cosine have an absolute error, and lose the angle above a million."""
    x = X[np.abs(X) < 1e6]
    path = convert(graph("y = Tan(x)", x=x).write(tmp_path))
    assert_close(path, [x], np.tan, lambda x: np.where(np.abs(x) > 1, 1e-6 / np.cos(x) ** 2, 0))


@pytest.mark.parametrize(
    ("op", "attrs", "function", "absolute"),
    [
        ("RSQRT", {}, lambda x: 1 / np.sqrt(x), None),
        ("SQUARE", {}, np.square, None),
        ("HARD_SWISH", {}, hard_swish, gate_error),
        ("GELU", {}, gelu, gate_error),
        ("GELU", {"approximate": True}, tanh_gelu, gate_error),
    ],
)
def test_to_onnx_at_the_oldest_opset(op, attrs, function, absolute, tmp_path):
    path = convert(built(op, X, out=[[X.size]], attrs=attrs).write(tmp_path), opset=13)
    assert_close(path, [X], function, absolute)


@pytest.mark.parametrize(("op", "function"), [("ATAN2", np.arctan2), ("FLOOR_MOD", np.mod)])
def test_every_pair_to_onnx(op, function, tmp_path):
    some = X[np.isfinite(X) & (X != 0)][::29]
    pairs = [np.repeat(some, some.size), np.tile(some, some.size)]
    assert_close(convert(built(op, *pairs, out=[[pairs[0].size]]).write(tmp_path)), pairs, function)


def test_the_logarithm_of_a_sigmoid_to_onnx(tmp_path):
    x = f32(np.linspace(-80, 2, 83))
    source, middle, y = (tensor(name, x.shape) for name in "xsy")
    nodes = [Node("LOGISTIC", [source], [middle]), Node("LOG", [middle], [y])]
    assert_close(convert(tflite_file(tmp_path / "model.tflite", [source], nodes)), [x], lambda x: -softplus(-x))
