"""ONNX's TensorScatter, which writes into a key-value cache."""

import numpy as np
from support.rows import graph, i64, sizes, table, values
from support.running import data


def written(axis):
    def want(cache, update, starts=(0, 0)):
        result = cache.copy()
        for item, start in enumerate(starts):
            positions = (start + np.arange(update.shape[axis])) % cache.shape[axis]
            np.moveaxis(result, axis, 1)[item, positions] = np.moveaxis(update, axis, 1)[item]
        return result

    return want


CACHE, UPDATE = data(2, 3, 5, 4), data(2, 3, 2, 4)
ROWS = [
    graph("y = TensorScatter(c, u, at)", opset=24, c=CACHE, u=UPDATE, at=i64([3, 1]), want=written(2)),
    graph("y = TensorScatter(c, u)", opset=24, c=CACHE, u=UPDATE, want=written(2)),
    graph(
        'y = TensorScatter <mode = "circular"> (c, u, at)',
        opset=24,
        c=CACHE,
        u=UPDATE,
        at=values([4, 1], [13, 9], dtype=np.int64),
        want=written(2),
    ),
    graph(
        "y = TensorScatter <axis = 1> (c, u, at)",
        opset=24,
        c=sizes((2, 5, 3), (2, 8, 3)),
        u=sizes((2, 1, 3), (2, 4, 3), seed=1),
        at=i64([0, 4]),
        want=written(1),
    ),
]


@table(ROWS)
def test_operator(row, tmp_path):
    row.check(tmp_path)
