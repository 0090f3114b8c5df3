"""TFLite's arithmetic, comparisons, activations and reductions."""

import numpy as np
import tensorflow as tf
from support.rows import Fixed, built, f32, i32, i64, sizes, table
from support.running import data
from support.tensorflow import written

X, Y, WIDE = data(2, 3, 5), data(3, 1), data(2, 3, 5) * 5
POSITIVE = np.abs(X) + np.float32(0.1)
INTS, LONGS = data(2, 3, 5, dtype=np.int32), data(2, 3, 5, dtype=np.int64)
FLAGS = data(2, 3, 5, dtype=bool), data(3, 1, dtype=bool)
TIES = f32([-2.5, -1.5, -0.5, -0.49999997, 0, 0.49999997, 0.5, 1.5, 2.5, 2.6, 8388609])
DIVIDENDS, DIVISORS = [[7], [-7], [6], [-6], [0], [1]], [2, -2, 3, -3, 7, -9]
LEVELS = f32([[0, 1, -1], [2, 1, -3]]), f32([0, 2, -3])
REPEATS = f32([[1, -4, 7, 7, -4], [-2, -2, -2, -2, -2], [0, 3, -1, 3, 2]])
DYNAMIC = sizes((2, 3, 5), (4, 3, 2))
SIGNED = f32([-2, -0.0, 0, 3, np.inf, -np.inf])

ROWS = [
    written("ABS", tf.abs, X),
    written("ABS", tf.abs, INTS),
    written("NEG", tf.negative, X),
    written("NEG", tf.negative, LONGS),
    written("EXP", tf.exp, X),
    written("LOG", tf.math.log, POSITIVE),
    written("SQRT", tf.sqrt, POSITIVE),
    written("RSQRT", tf.math.rsqrt, POSITIVE),
    written("SQUARE", tf.square, X),
    written("SIN", tf.sin, WIDE),
    written("COS", tf.cos, WIDE),
    written("FLOOR", tf.floor, TIES[:-1]),
    written("CEIL", tf.math.ceil, TIES[:-1]),
    written("ROUND", tf.round, TIES, tolerance=0),
    written("SIGN", tf.sign, SIGNED),
    written("SIGN", tf.sign, i32([-5, 0, 9])),
    built("ZEROS_LIKE", DYNAMIC, out=[[None, 3, None]]),
    *(written("CAST", lambda x, to=to: tf.cast(x, to), WIDE) for to in (tf.int32, tf.int64, tf.bool, tf.float16)),
    *(written("CAST", lambda x, to=to: tf.cast(x, to), INTS) for to in (tf.float32, tf.uint8, tf.int16, tf.bool)),
    written("CAST", lambda x: tf.cast(x, tf.float32), FLAGS[0]),
    written("BITCAST", lambda x: tf.bitcast(x, tf.uint32), INTS),
    written("BUCKETIZE", lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[-1.5, 0, 2.5]), TIES),
    written("BUCKETIZE", lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[-6, 0.5, 7]), i32(DIVIDENDS)),
    *(
        row
        for op, function in {"ADD": tf.add, "SUB": tf.subtract, "MUL": tf.multiply, "DIV": tf.divide}.items()
        for row in (
            written(op, function, DYNAMIC, Y),
            *(built(op, WIDE, Y, out=[X.shape], attrs={"fused_activation_function": code}) for code in (1, 2, 3)),
        )
    ),
    *(
        built("ADD", INTS // 40, i32([1]), out=[([2, 3, 5], np.int32)], attrs={"fused_activation_function": code})
        for code in (1, 2, 3)
    ),
    written("ADD", tf.add, LONGS << 40, LONGS),
    written("MUL", tf.multiply, data(2, 1, 3, 1, 2, 4), data(3, 1, 5, 2, 1)),
    written("DIV", tf.truncatediv, i32(DIVIDENDS), i32(DIVISORS)),
    *(
        written("FLOOR_DIV", tf.math.floordiv, kind(DIVIDENDS), kind(DIVISORS))
        for kind in (i32, f32, np.int16, np.int8)
    ),
    *(written("FLOOR_MOD", tf.math.floormod, kind(DIVIDENDS), kind(DIVISORS)) for kind in (i32, i64, f32, np.int8)),
    written("FLOOR_MOD", tf.math.floormod, WIDE, Y),
    written("POW", tf.pow, POSITIVE, Y),
    written("POW", tf.pow, i32(DIVIDENDS), i32([0, 1, 2, 5])),
    written("MAXIMUM", tf.maximum, X, Y),
    written("MAXIMUM", tf.maximum, LONGS << 31, i64([5])),
    written("MINIMUM", tf.minimum, X, Y),
    written("MINIMUM", tf.minimum, LONGS << 31, i64([5])),
    written("SQUARED_DIFFERENCE", tf.math.squared_difference, X, Y),
    written("ADD_N", lambda *parts: tf.add_n(parts), X, WIDE, POSITIVE),
    written("ATAN2", tf.atan2, np.repeat(SIGNED, 6), np.tile(SIGNED, 6)),
    written("BITWISE_XOR", tf.bitwise.bitwise_xor, INTS, i32([-77])),
    written("RIGHT_SHIFT", tf.bitwise.right_shift, INTS, i32([0, 1, 3, 31, 40])),
    written("RIGHT_SHIFT", tf.bitwise.right_shift, data(3, 4, dtype=np.uint8), np.uint8([0, 1, 3, 7])),
    written("EQUAL", tf.equal, *LEVELS),
    written("EQUAL", tf.equal, *FLAGS),
    written("NOT_EQUAL", tf.not_equal, *LEVELS),
    written("LESS", tf.less, *LEVELS),
    written("LESS_EQUAL", tf.less_equal, *LEVELS),
    written("GREATER", tf.greater, *LEVELS),
    written("GREATER_EQUAL", tf.greater_equal, *map(i64, LEVELS)),
    written("LOGICAL_AND", tf.logical_and, *FLAGS),
    written("LOGICAL_OR", tf.logical_or, *FLAGS),
    written("LOGICAL_NOT", tf.logical_not, FLAGS[0]),
    written("SELECT", tf.where, FLAGS[0], X, WIDE),
    written("SELECT", tf.compat.v1.where, np.array([True, False]), X, WIDE),
    written("SELECT_V2", tf.where, FLAGS[1], X, Y),
    written("SELECT_V2", tf.where, FLAGS[1], FLAGS[0], ~FLAGS[1]),
    written("RELU", tf.nn.relu, X),
    written("RELU6", tf.nn.relu6, WIDE),
    written("RELU_N1_TO_1", lambda x: tf.maximum(tf.minimum(x, 1.0), -1.0), WIDE),
    written("RELU_0_TO_1", lambda x: tf.minimum(1.0, tf.maximum(0.0, x)), WIDE),
    written("LEAKY_RELU", lambda x: tf.nn.leaky_relu(x, 0.3), X),
    written("PRELU", lambda x: tf.nn.relu(x) + -Y * tf.nn.relu(-x), X),
    written("ELU", tf.nn.elu, WIDE),
    written("LOGISTIC", tf.sigmoid, WIDE),
    written("TANH", tf.tanh, WIDE),
    written("HARD_SWISH", lambda x: x * tf.nn.relu6(x + 3) * (1 / 6), WIDE),
    written("GELU", tf.nn.gelu, WIDE),
    written("GELU", lambda x: tf.nn.gelu(x, approximate=True), WIDE),
    written("SOFTMAX", tf.nn.softmax, DYNAMIC),
    built("SOFTMAX", X, out=[X.shape], attrs={"beta": 0.4}),
    written("LOG_SOFTMAX", tf.nn.log_softmax, WIDE),
    written("L2_NORMALIZATION", lambda x: tf.math.l2_normalize(x, -1), X * f32([[0], [1], [1e-8]])),
    written("LOCAL_RESPONSE_NORMALIZATION", lambda x: tf.nn.lrn(x, 2, 1.5, 0.3, 0.7), data(2, 3, 4, 7)),
    written("LOCAL_RESPONSE_NORMALIZATION", lambda x: tf.nn.lrn(x, 5, 1.5, 0.3, -0.5), data(2, 3, 4, 3)),
    written("SUM", lambda x: tf.reduce_sum(x, [0, -1]), DYNAMIC),
    written("SUM", tf.reduce_sum, LONGS << 40 | 1),
    built("SUM", X, Fixed([1, -2], np.int32), out=[[2, 5]]),
    built("SUM", X, Fixed([], np.int32), out=[X.shape]),
    written("MEAN", lambda x: tf.reduce_mean(x, [1, 2], keepdims=True), sizes((2, 3, 4, 5), (1, 6, 2, 5))),
    written("MEAN", lambda x: tf.reduce_mean(x, 1), INTS),
    written("REDUCE_MAX", lambda x: tf.reduce_max(x, 1, keepdims=True), X),
    written("REDUCE_MAX", lambda x: tf.reduce_max(x, -1), LONGS << 31 | 1),
    written("REDUCE_MIN", lambda x: tf.reduce_min(x, [0, 2]), INTS),
    written("REDUCE_PROD", lambda x: tf.reduce_prod(x, -1), X),
    written("REDUCE_PROD", lambda x: tf.reduce_prod(x, 1), INTS),
    written("REDUCE_ANY", lambda x: tf.reduce_any(x, 0), FLAGS[0]),
    written("REDUCE_ALL", lambda x: tf.reduce_all(x, 0, keepdims=True), FLAGS[0]),
    written("ARG_MAX", lambda x: tf.argmax(x, -1), REPEATS),
    written("ARG_MAX", lambda x: tf.argmax(x, 1, tf.int32), FLAGS[0]),
    written("ARG_MIN", lambda x: tf.argmin(x, 1, tf.int32), REPEATS),
    written("TOPK_V2", lambda x: tuple(tf.math.top_k(x, 3)), REPEATS),
    written("TOPK_V2", lambda x, k: tuple(tf.math.top_k(x, k)), INTS, i32(2)),
    *(written("CUMSUM", lambda x, e=e, r=r: tf.cumsum(x, -2, e, r), X) for e in (False, True) for r in (False, True)),
    written("CUMSUM", tf.cumsum, LONGS),
    built("FAKE_QUANT", X, out=[X.shape], attrs={"min": -1.3, "max": 2, "num_bits": 5}),
    written("QUANTIZE DEQUANTIZE", lambda x: tf.quantization.fake_quant_with_min_max_args(x, -1.3, 2), X),
]


@table(ROWS)
def test_operator(row, tmp_path):
    row.check(tmp_path)
