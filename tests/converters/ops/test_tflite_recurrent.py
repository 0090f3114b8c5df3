"""TFLite's LSTM and RNN operators. Each run starts from a zero state."""

import numpy as np
import tensorflow as tf
from support.rows import Fixed, built, table
from support.running import data
from support.tensorflow import written

from padconv.schemas.graph import FLOAT, Tensor

BATCH, STEPS, FEATURES, UNITS = 2, 5, 3, 4
X = data(BATCH, STEPS, FEATURES)
RELU, RELU6, TANH = 1, 3, 4


def state(size, batch=BATCH):
    return Tensor(FLOAT, (batch, size), variable=True)


def gates(*shape, seed, coupled=False):
    return [None if coupled and i == 0 else Fixed(data(*shape, seed=seed + i)) for i in range(4)]


def lstm_weights(seed=0, coupled=False, peepholes=False, projection=0):
    return [
        *gates(UNITS, FEATURES, seed=seed, coupled=coupled),
        *gates(UNITS, projection or UNITS, seed=seed + 4, coupled=coupled),
        *(gates(UNITS, seed=seed + 8, coupled=coupled)[:3] if peepholes else [None] * 3),
        *gates(UNITS, seed=seed + 12, coupled=coupled),
        *([Fixed(data(projection, UNITS)), Fixed(data(projection))] if projection else [None] * 2),
    ]


def lstm(op="UNIDIRECTIONAL_SEQUENCE_LSTM", x=X, normalised=False, attrs=None, **form):
    attrs = {"fused_activation_function": TANH} | (attrs or {})
    size, batch = form.get("projection") or UNITS, x.shape[1 if attrs.get("time_major") else 0]
    norms = gates(UNITS, seed=30) if normalised else [None] * 4
    states = state(size, batch), state(UNITS, batch)
    return built(op, x, *lstm_weights(**form), *states, *norms, out=[[*x.shape[:-1], size]], attrs=attrs)


def rnn_operands(seed=0, batch=BATCH):
    shapes = (UNITS, FEATURES), (UNITS, UNITS), (UNITS,)
    return [*(Fixed(data(*shape, seed=seed) / 2) for shape in shapes), state(UNITS, batch)]


def rnn(activation, time_major=False):
    operands = rnn_operands(batch=X.shape[time_major])
    attrs = {"fused_activation_function": activation, "time_major": time_major}
    return built("UNIDIRECTIONAL_SEQUENCE_RNN", X, *operands, out=[[BATCH, STEPS, UNITS]], attrs=attrs)


def bidirectional(kind, merge_outputs, time_major, **form):
    batch = X.shape[time_major]
    if kind == "LSTM":
        operands = [
            *lstm_weights(**form),
            *lstm_weights(50, **form),
            *(state(UNITS, batch) for _ in range(4)),
            *[None] * 9,
        ]
    else:
        operands = [*rnn_operands(0, batch), *rnn_operands(1, batch), *[None] * 3]
    out = [[BATCH, STEPS, 2 * UNITS]] if merge_outputs else [[BATCH, STEPS, UNITS]] * 2
    attrs = {"fused_activation_function": TANH, "merge_outputs": merge_outputs, "time_major": time_major}
    return built(f"BIDIRECTIONAL_SEQUENCE_{kind}", X, *operands, out=out, attrs=attrs)


def keras_lstm(x, backwards):
    """The converter knows Keras 2's LSTM by these attributes, and replaces the function's body with its own."""

    @tf.function(
        experimental_attributes={"api_implements": "lstm_0", "time_major": False, "go_backwards": backwards},
        autograph=False,
    )
    def standard_lstm(x, h, c, kernel, recurrent, bias):
        return h, tf.matmul(x, kernel[:, :UNITS]), h, c, tf.constant(0.0)

    zeros = np.zeros((BATCH, UNITS), np.float32)
    weights = data(FEATURES, 4 * UNITS), data(UNITS, 4 * UNITS), data(4 * UNITS)
    return standard_lstm(x, *map(tf.constant, (zeros, zeros, *weights)))[1]


ROWS = [
    written("UNIDIRECTIONAL_SEQUENCE_LSTM", lambda x: keras_lstm(x, False), X, saved=True),
    written("UNIDIRECTIONAL_SEQUENCE_LSTM", lambda x: keras_lstm(x, True), X, saved=True),
    lstm(attrs={"time_major": True}),
    lstm(attrs={"cell_clip": 0.4}),
    lstm(attrs={"fused_activation_function": RELU6}),
    lstm(coupled=True),
    lstm(peepholes=True),
    lstm(coupled=True, peepholes=True, projection=6, attrs={"proj_clip": 0.7}),
    lstm(normalised=True, peepholes=True),
    lstm("LSTM", X[:, 0]),
    lstm("LSTM", X[:, 0], normalised=True, projection=6),
    *(rnn(activation) for activation in (0, RELU, 2, RELU6, TANH)),
    rnn(TANH, time_major=True),
    built("RNN", X[:, 0], *rnn_operands(), out=[[BATCH, UNITS]], attrs={"fused_activation_function": RELU}),
    # With merged outputs and the batch first, LiteRT reads beyond its state tensors.
    bidirectional("LSTM", merge_outputs=True, time_major=True),
    bidirectional("LSTM", merge_outputs=False, time_major=False, peepholes=True),
    bidirectional("RNN", merge_outputs=False, time_major=False),
    bidirectional("RNN", merge_outputs=True, time_major=True),
]


@table(ROWS)
def test_operator(row, tmp_path):
    row.check(tmp_path)
