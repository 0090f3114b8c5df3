"""A round trip adds no operator to the list that firmware has to register."""

import numpy as np
import pytest
from support.making import constant, tensor
from support.running import assert_same, convert, data, operators, run
from support.targets import Operators

from padconv.schemas.graph import Node

VALID = {"padding": 1, "stride_h": 1, "stride_w": 1}


def split_v(m):
    parts = [tensor("a", (2, 3)), tensor("b", (2, 3))]
    sizes, axis = constant([3, 3], np.int32), constant(1, np.int32)
    m.nodes.append(Node("SPLIT_V", [m.input(2, 6), sizes, axis], parts, {"num_splits": 2}))
    return parts


def depthwise(m):
    x = m.input(1, 5, 6, 1, dtype=np.int8, scale=0.5)
    weights = constant(data(1, 2, 3, 4, dtype=np.int8), scale=[0.001, 0.002, 0.003, 0.004], axis=3)
    bias = constant(data(4, dtype=np.int32), scale=0.5 * weights.quant.scale)
    return m.add("DEPTHWISE_CONV_2D", x, weights, bias, shape=(1, 4, 4, 4), depth_multiplier=4, **VALID)


MODELS = {
    "AVERAGE_POOL_2D": lambda m: m.add(
        "AVERAGE_POOL_2D", m.input(1, 5, 6, 3), shape=(1, 1, 1, 3), filter_height=5, filter_width=6, **VALID
    ),
    "MEAN": lambda m: m.add("MEAN", m.input(1, 5, 6, 3), [1, 2], shape=(1, 1, 1, 3), keep_dims=True),
    "DEPTHWISE_CONV_2D": depthwise,
    "STRIDED_SLICE": lambda m: m.add("STRIDED_SLICE", m.input(4, 5), [1, 0], [3, 4], [1, 1], shape=(2, 4)),
    "SQUARE": lambda m: m.add("SQUARE", m.input(2, 3)),
    "SQUEEZE": lambda m: m.add("SQUEEZE", m.input(1, 3, 1, 2), shape=(3, 2), squeeze_dims=[0, 2]),
    "EXPAND_DIMS": lambda m: m.add("EXPAND_DIMS", m.input(3, 2), 1, shape=(3, 1, 2)),
    "PACK": lambda m: m.add("PACK", m.input(3, 4), m.input(3, 4), shape=(3, 2, 4), values_count=2, axis=1),
    "PADV2": lambda m: m.add("PADV2", m.input(3, 4), [[1, 0], [0, 2]], np.float32(0), shape=(4, 6)),
    "SPLIT_V": split_v,
    "FULLY_CONNECTED": lambda m: m.add("FULLY_CONNECTED", m.input(1, 2, 3, 4), data(5, 24), data(5), shape=(1, 5)),
}


@pytest.mark.parametrize("op", MODELS)
def test_an_operator_comes_back_as_itself(tmp_path, op):
    model = Operators()
    source = model.write(tmp_path / "m.tflite", MODELS[op](model))
    back = convert(convert(source))
    assert operators(back) == [op]
    assert_same(run(back, *model.feeds), run(source, *model.feeds))
