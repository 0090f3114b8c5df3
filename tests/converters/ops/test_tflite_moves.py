"""TFLite's operators that rearrange, slice, gather and scatter."""

import numpy as np
import tensorflow as tf
from support.rows import Fixed, built, f32, i32, i64, sizes, table, values
from support.running import data
from support.tensorflow import written

X, IMAGE, BLOCK = data(2, 3, 5), data(2, 4, 6, 8), data(4, 5, 6, 3)
INTS, FLAGS = data(2, 3, 5, dtype=np.int32), data(2, 3, 5, dtype=bool)
DYNAMIC, DYNAMIC_IMAGE = sizes((2, 3, 5), (4, 3, 7)), sizes((1, 4, 6, 8), (2, 8, 2, 8))
DYNAMIC_BLOCK = sizes((4, 5, 6, 3), (5, 7, 4, 4))
IDS = i32([2, 0, -1, 2, 0])
S = np.s_


def strided(begin, end, strides, x=BLOCK, rank=4, **masks):
    bounds = (Fixed(part, np.int32) for part in (begin, end, strides))
    return built("STRIDED_SLICE", x, *bounds, out=[[None] * rank], attrs=masks)


ROWS = [
    written("SHAPE", tf.shape, DYNAMIC),
    written("SHAPE", lambda x: tf.shape(x, tf.int64), DYNAMIC),
    built("RANK", X, out=[([], np.int32)]),
    written("RESHAPE", lambda x: tf.reshape(x, [5, -1]), X),
    written("RESHAPE SHAPE", lambda x: tf.reshape(x, [tf.shape(x)[2], -1, tf.shape(x)[0]]), DYNAMIC),
    written("RESHAPE", tf.reshape, X, values([5, 6], [-1, 2], dtype=np.int32)),
    built("RESHAPE", X, out=[[3, 10]], attrs={"new_shape": [3, -1]}),
    written("EXPAND_DIMS", lambda x: tf.expand_dims(x, -2), DYNAMIC),
    written("SQUEEZE", lambda x: tf.squeeze(x, [-2]), sizes((2, 1, 3), (3, 1, 4))),
    built("SQUEEZE", data(1, 3, 1, 2), out=[[3, 2]]),
    written("TRANSPOSE", lambda x: tf.transpose(x, [2, 0, 1]), DYNAMIC),
    written("TRANSPOSE", lambda x: tf.transpose(x, [5, 3, 1, 4, 2, 0]), data(2, 3, 4, 2, 3, 5)),
    written("PACK", lambda x, y: tf.stack([x, y, x], -2), X, -X),
    written("UNPACK", lambda x: tf.unstack(x, axis=-2), DYNAMIC),
    written("CONCATENATION", lambda x, y: tf.concat([x, y, x], -1), DYNAMIC, sizes((2, 3, 1), (4, 3, 2))),
    written("CONCATENATION", lambda x: tf.concat([x, ~x], 1), FLAGS),
    written("SPLIT", lambda x: tf.split(x, 3, 2), IMAGE),
    written("SPLIT", lambda x: tf.split(x, 2, 1), DYNAMIC_IMAGE),
    written("SPLIT_V", lambda x: tf.split(x, [1, -1, 2], -1), X),
    written("SPLIT_V", lambda x: tf.split(x, [1, -1, 2], -1), DYNAMIC),
    written("SPLIT_V", lambda x, n: tf.split(x, n, -1), X, values([1, 3, 1], [2, -1, 2], dtype=np.int32)),
    written("TILE", lambda x: tf.tile(x, [2, 1, 3]), DYNAMIC),
    written("TILE", tf.tile, FLAGS, values([1, 2, 3], [2, 1, 1], dtype=np.int64)),
    written("BROADCAST_TO", tf.broadcast_to, data(3, 1), values([2, 3, 4], [1, 3, 1], dtype=np.int32)),
    written("BROADCAST_ARGS", tf.broadcast_dynamic_shape, i32([4, 1, 3]), i32([5, 1])),
    written("FILL", tf.fill, values([2, 3], [4, 1], dtype=np.int32), f32(-1.5)),
    written("FILL", lambda x: tf.fill(tf.shape(x), True), DYNAMIC),
    written("RANGE", tf.range, i32(7), i32(-4), i32(-3)),
    written("RANGE", tf.range, f32(-1), f32(2.1), f32(0.4)),
    written("RANGE", lambda x: tf.range(tf.shape(x)[2]), DYNAMIC),
    written("REVERSE_V2", lambda x: tf.reverse(x, [1]), X),
    written("REVERSE_V2", lambda x: tf.reverse(x, [-1]), DYNAMIC),
    written("REVERSE_SEQUENCE", lambda x, n: tf.reverse_sequence(x, n, 2, 1), X, i32([5, 1, 3])),
    written("REVERSE_SEQUENCE", lambda x, n: tf.reverse_sequence(x, n, 1, 0), INTS, i64([0, 2])),
    written("MATRIX_DIAG", tf.linalg.diag, X),
    *(written("MATRIX_SET_DIAG", tf.linalg.set_diag, x, data(2, 3)) for x in (X, data(2, 5, 3))),
    written("SLICE", lambda x: tf.slice(x, [1, 0, 2], [1, -1, 2]), DYNAMIC),
    written("SLICE", tf.slice, X, i32([1, 0, 2]), values([1, -1, 2], [-1, 2, -1], dtype=np.int32)),
    *(
        written("STRIDED_SLICE", lambda x, index=index: x[index], x)
        for x in (BLOCK, DYNAMIC_BLOCK)
        for index in (S[1:3, ::2, -3:], S[::-1, 3:0:-2, :-9:-1], S[-1, :, 2], S[..., -2])
    ),
    written("STRIDED_SLICE", lambda x: x[None, 1, ..., None, :-1], BLOCK),
    written("STRIDED_SLICE", lambda x, i: x[i], X, values(1, -1, dtype=np.int32)),
    written(
        "STRIDED_SLICE", lambda x, i, j: x[:, :, i:j], X, values(1, -4, dtype=np.int32), values(9, -1, dtype=np.int32)
    ),
    written("STRIDED_SLICE", lambda x, i: x[:, :, i::-1], X, values(1, -2, 9, -9, dtype=np.int32)),
    strided([1, 2], [3, 0], [1, 1], end_mask=2),
    strided([3, 9, -1], [0, -9, 2], [-1, -2, -1], begin_mask=4),
    strided([-9, 0], [-20, 5], [-1, 1]),
    strided([-5, 0], [0, 5], [-1, 1], DYNAMIC_BLOCK, end_mask=1),
    strided([2, 1], [3, 2], [1, 1], rank=2, begin_mask=1, shrink_axis_mask=3),
    strided([0, 0, 1], [0, 0, 3], [1, 1, 1], rank=5, ellipsis_mask=2, new_axis_mask=1),
    strided([1, 2, 0, 1], [2, 3, 6, 1], [1] * 4, offset=True),
    strided([-3, -2, 0, 0], [2, 2, 1, 3], [1] * 4, offset=True),
    written("GATHER", lambda x, i: tf.gather(x, i, axis=-1), DYNAMIC, i32([[4, 0], [1, 1]])),
    written("GATHER", lambda x, i: tf.gather(x, i, axis=1), FLAGS, i64(2)),
    written("GATHER", lambda x, i: tf.gather(x, i, axis=2, batch_dims=1), BLOCK, i32([[5, 0], [1, 1], [2, 3], [0, 4]])),
    written("GATHER", lambda x, i: tf.gather(x, i, batch_dims=2), X, INTS % 5),
    written("GATHER_ND", tf.gather_nd, DYNAMIC, i32([[[1, 2]], [[0, 1]]])),
    built("EMBEDDING_LOOKUP", i32([4, 0, 4]), Fixed(data(5, 2, 3)), out=[[3, 2, 3]]),
    written("ONE_HOT", lambda i: tf.one_hot(i, 4, 2.5, -1.0), i32([[3, -1], [0, 7], [1, 1]])),
    written("ONE_HOT", lambda i, n: tf.one_hot(i, n, axis=0, dtype=tf.int32), i64([2, 0, -1]), i32(4)),
    written("WHERE", tf.where, FLAGS),
    written("WHERE", tf.where, np.maximum(X, 0)),
    written("UNIQUE", lambda x: tuple(tf.unique(x)), f32([3, -1, 3, 0, -1, 7]), back=False),
    written("UNIQUE", lambda x: tuple(tf.unique(x, tf.int64)), IDS, back=False),
    written("SCATTER_ND", lambda i, x: tf.scatter_nd(i, x, [4, 3, 5]), i32([[2], [2]]), X),
    written("SCATTER_ND", tf.scatter_nd, i32([[1, 2], [0, 0], [1, 2]]), i32([5, -7, -1]), i32([2, 3])),
    written(
        "SPARSE_TO_DENSE",
        lambda i, x: tf.raw_ops.SparseToDense(
            sparse_indices=i, output_shape=[2, 3], sparse_values=x, default_value=-1.0
        ),
        i32([[0, 2], [1, 0]]),
        f32([4, -5]),
    ),
    built("SPARSE_TO_DENSE", i32([3, 1]), Fixed([5], np.int32), f32(7), f32(-1), out=[[5]]),
    written("SEGMENT_SUM", tf.math.segment_sum, data(5, 3), i32([0, 0, 1, 2, 2])),
    *(
        written(
            f"UNSORTED_SEGMENT_{kind.upper()}",
            lambda x, i, k=kind: getattr(tf.math, f"unsorted_segment_{k}")(x, i, 4),
            x,
            IDS,
            tolerance=0,
        )
        for kind in ("sum", "prod", "max", "min")
        for x in (data(5, 3), data(5, 2, dtype=np.int32))
    ),
    built("DYNAMIC_UPDATE_SLICE", X, data(1, 2, 2), values([1, 0, 2], [-3, 9, 4], dtype=np.int32), out=[X.shape]),
    built("DYNAMIC_UPDATE_SLICE", INTS, i32([[[9]]]), Fixed([1, 2, 0], np.int32), out=[([2, 3, 5], np.int32)]),
    written("DEPTH_TO_SPACE", lambda x: tf.nn.depth_to_space(x, 2), DYNAMIC_IMAGE),
    written("SPACE_TO_DEPTH", lambda x: tf.nn.space_to_depth(x, 2), DYNAMIC_IMAGE),
    built("SPACE_TO_DEPTH", data(1, 4, 6, 3, dtype=np.int8), out=[([1, 2, 3, 12], np.int8)], attrs={"block_size": 2}),
    written("DEPTH_TO_SPACE", lambda x: tf.nn.depth_to_space(x, 2), data(1, 2, 3, 8, dtype=np.uint8)),
    written("SPACE_TO_BATCH_ND", lambda x: tf.space_to_batch(x, [2, 3], [[1, 1], [2, 1]]), IMAGE),
    written("SPACE_TO_BATCH_ND", lambda x: tf.space_to_batch(x, [2, 2], [[0, 2], [1, 1]]), DYNAMIC_IMAGE),
    written("SPACE_TO_BATCH_ND", lambda x: tf.space_to_batch(x, [2], [[0, 1]]), X),
    written("BATCH_TO_SPACE_ND", lambda x: tf.batch_to_space(x, [2, 2], [[1, 0], [2, 3]]), BLOCK),
    written("BATCH_TO_SPACE_ND", lambda x: tf.batch_to_space(x, [2], [[0, 1]]), DYNAMIC),
]


@table(ROWS)
def test_operator(row, tmp_path):
    row.check(tmp_path)
