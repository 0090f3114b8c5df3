"""The pads that TensorFlow's converter writes. `tests/converters/padding` goes through their forms."""

import numpy as np
import tensorflow as tf
from support.rows import f32, sizes, table, values
from support.running import data
from support.tensorflow import written

X, DYNAMIC, PAIRS = data(2, 3, 5), sizes((2, 3, 5), (3, 6, 4)), [[0, 1], [2, 0], [1, 3]]
AMOUNTS = values(PAIRS, [[1, 0], [0, 0], [3, 2]], dtype=np.int32)

ROWS = [
    written("PAD", lambda x: tf.pad(x, PAIRS), DYNAMIC),
    written("PAD", tf.pad, X, AMOUNTS),
    written("PAD", lambda x: tf.pad(x, [[0, 0], [0, -tf.shape(x)[1] % 4], [0, 0]]), DYNAMIC),
    written("PADV2", lambda x: tf.pad(x, PAIRS, constant_values=-1.5), X),
    written("PADV2", lambda x, pairs, fill: tf.pad(x, pairs, constant_values=fill), DYNAMIC, AMOUNTS, f32(-7)),
    *(written("MIRROR_PAD", lambda x, mode=mode: tf.pad(x, PAIRS, mode), DYNAMIC) for mode in ("REFLECT", "SYMMETRIC")),
    *(
        written("MIRROR_PAD", lambda x, p, mode=mode: tf.pad(x, p, mode), DYNAMIC, AMOUNTS)
        for mode in ("REFLECT", "SYMMETRIC")
    ),
]


@table(ROWS)
def test_operator(row, tmp_path):
    row.check(tmp_path)
