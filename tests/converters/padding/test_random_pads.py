"""Random pads, converted there and back, against NumPy."""

import numpy as np
import pytest
from support.padding import padded
from support.rows import Fixed, Runs, built, graph
from support.running import data

from padconv import PadSpec

TYPES = [np.float32, np.float32, np.float16, np.int8, np.uint8, np.int16, np.int32, np.int64, np.bool_]
CASES = range(150)


def draw(rng, modes, crops):
    """An input at two sizes, which may be equal, and a pad that is legal for both."""
    rank, dtype, mode = rng.integers(1, 7), rng.choice(TYPES), str(rng.choice(modes))
    shape = rng.integers(1, 6 if rank < 5 else 4, rank)
    larger = shape + rng.integers(0, 3, rank) * (rng.random() < 0.5)
    pairs = []
    for n in shape:
        cut = [int(rng.integers(0, (n + 1) // 2)) * (crops and rng.random() < 0.3) for _ in "az"]
        most = {"reflect": n - sum(cut) - 1, "symmetric": n}.get(mode, 7 if rank < 4 else 2)
        pairs.append([-c or int(rng.integers(0, most + 1)) * (rng.random() < 0.7) for c in cut])
    fill = data(1, dtype=dtype, seed=rng.integers(99)).item() if rng.random() < 0.7 else 0
    return Runs(data(*s, dtype=dtype) for s in (shape, larger)), PadSpec.from_tflite(pairs, mode, fill)


def operand(rng, value, dtype):
    return np.asarray(value, dtype) if rng.random() < 0.3 else Fixed(value, dtype)


def answer(spec):
    return lambda x, *_: padded(x, list(zip(spec.before, spec.after)), spec.mode, spec.fill)


@pytest.mark.parametrize("seed", CASES)
def test_onnx_pad(seed, tmp_path):
    rng = np.random.default_rng([1, seed])
    x, spec = draw(rng, ["constant", "reflect", "edge", "wrap"], crops=True)
    rank = x[0].ndim
    axes = [a for a in rng.permutation(rank) if spec.before[a] or spec.after[a] or a == 0]
    operands = {
        "pads": operand(rng, [*spec.before, *spec.after], np.int64),
        "fill": operand(rng, spec.fill, x[0].dtype),
    }
    if rng.random() < 0.4:
        operands["pads"] = operand(rng, [side[a] for side in (spec.before, spec.after) for a in axes], np.int64)
        operands["axes"] = operand(rng, [a - rank * rng.integers(2) for a in axes], np.int64)
    node = f'y = Pad<mode="{spec.mode}">(x, {", ".join(operands)})'
    graph(node, opset=19, x=x, **operands, want=answer(spec)).check(tmp_path)


@pytest.mark.parametrize("seed", CASES)
def test_tflite_pad(seed, tmp_path):
    rng = np.random.default_rng([2, seed])
    x, spec = draw(rng, ["constant", "reflect", "symmetric"], crops=False)
    pairs = operand(rng, list(zip(spec.before, spec.after)), rng.choice([np.int32, np.int64]))
    checks = {
        "out": [([None] * x[0].ndim, x[0].dtype)],
        "want": answer(spec),
        "options": {"opset": int(rng.choice([13, 18, 21]))},
    }
    if spec.mode != "constant":
        row = built("MIRROR_PAD", x, pairs, attrs={"mode": int(spec.mode == "symmetric")}, **checks)
    elif spec.fill:
        row = built("PADV2", x, pairs, operand(rng, spec.fill, x[0].dtype), **checks)
    else:
        row = built("PAD", x, pairs, **checks)
    row.check(tmp_path)
