"""TFLite's convolutions, pools, products, resizes and transforms."""

import itertools

import numpy as np
import tensorflow as tf
from support.rows import Fixed, built, i32, sizes, table, values
from support.running import data
from support.tensorflow import written

IMAGE, DYNAMIC = data(2, 7, 6, 4), sizes((1, 7, 6, 4), (2, 10, 9, 4))
VOLUME, SMALL = data(1, 5, 4, 6, 2), sizes((1, 3, 4, 4), (2, 5, 2, 4))
FILTERS, BIAS = data(3, 2, 4, 5), data(5)
SPARSE = data(16, 32) * (np.arange(512).reshape(16, 32) // 4 % 7 == 0)
FLAGS = [{"align_corners": a, "half_pixel_centers": h} for a, h in itertools.product((False, True), repeat=2)]
RESIZES = {"RESIZE_BILINEAR": tf.raw_ops.ResizeBilinear, "RESIZE_NEAREST_NEIGHBOR": tf.raw_ops.ResizeNearestNeighbor}
STRIDES = {"stride_h": 2, "stride_w": 1}
POOL = {"filter_height": 3, "filter_width": 2, **STRIDES}


def doubled(x, more=0):
    shape = tf.shape(x)
    return tf.stack([shape[0], shape[1] * 2 + more, shape[2] * 2 + more, 3])


def spectrum(x, lengths=(4, 8)):
    return tf.signal.rfft2d(x, lengths)


def fused(code):
    """Every operator with a fused activation but the arithmetic ones."""
    option, loud = {"fused_activation_function": code}, IMAGE * 5
    window = STRIDES | option
    return [
        built("CONV_2D", loud, Fixed(data(5, 3, 2, 4)), Fixed(BIAS), out=[[2, 4, 6, 5]], attrs=window),
        built(
            "DEPTHWISE_CONV_2D",
            loud,
            Fixed(data(1, 3, 2, 4)),
            Fixed(data(4)),
            out=[[2, 4, 6, 4]],
            attrs=window | {"depth_multiplier": 1},
        ),
        built(
            "TRANSPOSE_CONV",
            Fixed(i32([2, 14, 6, 5])),
            Fixed(data(5, 3, 2, 4)),
            loud,
            Fixed(BIAS),
            out=[[2, 14, 6, 5]],
            attrs=window,
        ),
        built(
            "CONV_3D",
            VOLUME,
            Fixed(data(2, 3, 1, 2, 5)),
            Fixed(BIAS),
            out=[[1, 5, 2, 6, 5]],
            attrs=window | {"stride_d": 1},
        ),
        built("FULLY_CONNECTED", loud, Fixed(data(5, 24)), Fixed(BIAS), out=[[14, 5]], attrs=option),
        *(built(f"{kind}_POOL_2D", loud, out=[[2, 4, 6, 4]], attrs=POOL | option) for kind in ("MAX", "AVERAGE", "L2")),
    ]


def mediapipe_transpose_conv(padding, strides, kernel, size):
    """Only MediaPipe has the kernel, so TensorFlow's transposed convolution gives the answer."""
    weights, shape = data(5, *kernel, 4), [2, *size, 5]
    custom = i32([1 if padding == "SAME" else 2, strides[1], strides[0]]).tobytes()
    return built(
        "CUSTOM:Convolution2DTransposeBias",
        IMAGE,
        Fixed(weights),
        Fixed(BIAS),
        out=[shape],
        attrs={"custom": custom},
        want=lambda x: tf.nn.conv2d_transpose(x, weights.transpose(1, 2, 0, 3), shape, strides, padding) + BIAS,
    )


ROWS = [
    written("CONV_2D", lambda x: tf.nn.relu6(tf.nn.conv2d(x, FILTERS, [2, 3], "SAME") + BIAS), DYNAMIC),
    written("CONV_2D", lambda x: tf.nn.conv2d(x, FILTERS, 1, "VALID", dilations=[2, 3]), IMAGE),
    written("CONV_2D", lambda x: tf.nn.conv2d(x, data(3, 2, 2, 6), 1, "SAME"), IMAGE),
    written("CONV_2D", lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"), IMAGE, FILTERS),
    written("CONV_2D", lambda x: tf.nn.conv1d(x, FILTERS[:, 0], 2, "SAME"), sizes((1, 9, 4), (2, 6, 4))),
    written("CONV_2D", lambda x: tf.nn.atrous_conv2d(x, FILTERS, 2, "SAME"), DYNAMIC),
    written("DEPTHWISE_CONV_2D", lambda x: tf.nn.depthwise_conv2d(x, data(3, 2, 4, 2), [1, 2, 2, 1], "SAME"), DYNAMIC),
    written(
        "DEPTHWISE_CONV_2D",
        lambda x: tf.nn.depthwise_conv2d(x, data(3, 2, 4, 1), [1] * 4, "SAME", dilations=[2, 2]),
        IMAGE,
    ),
    written("CONV_3D", lambda x: tf.nn.conv3d(x, data(2, 3, 2, 2, 5), [1, 2, 1, 3, 1], "SAME") + BIAS, VOLUME),
    written(
        "TRANSPOSE_CONV",
        lambda x: tf.nn.conv2d_transpose(x, data(3, 4, 5, 4), [2, 13, 17, 5], [2, 3], "SAME") + BIAS,
        IMAGE,
    ),
    written(
        "TRANSPOSE_CONV", lambda x: tf.nn.conv2d_transpose(x, data(3, 2, 5, 4), [2, 16, 19, 5], [2, 3], "VALID"), IMAGE
    ),
    written("TRANSPOSE_CONV", lambda x: tf.nn.conv2d_transpose(x, data(3, 4, 3, 4), doubled(x), 2, "SAME"), SMALL),
    written("TRANSPOSE_CONV", lambda x: tf.nn.conv2d_transpose(x, data(3, 4, 3, 4), doubled(x, -1), 2, "SAME"), SMALL),
    written("TRANSPOSE_CONV", lambda x: tf.nn.conv2d_transpose(x, data(3, 3, 3, 4), doubled(x, 1), 2, "VALID"), SMALL),
    written(
        "CONV_3D_TRANSPOSE",
        lambda x: tf.nn.conv3d_transpose(x, data(2, 3, 3, 5, 2), [1, 10, 7, 6, 5], [2, 2, 1], "SAME"),
        VOLUME,
    ),
    mediapipe_transpose_conv("SAME", (2, 2), (2, 2), (14, 12)),
    mediapipe_transpose_conv("SAME", (2, 3), (4, 5), (14, 18)),
    mediapipe_transpose_conv("VALID", (1, 2), (3, 3), (9, 13)),
    written("MAX_POOL_2D", lambda x: tf.nn.max_pool2d(x, [3, 2], [2, 3], "SAME"), DYNAMIC),
    written("AVERAGE_POOL_2D", lambda x: tf.nn.avg_pool2d(x, [3, 2], [2, 3], "SAME"), DYNAMIC),
    written("AVERAGE_POOL_2D", lambda x: tf.nn.avg_pool2d(x, [7, 6], 1, "VALID"), IMAGE),
    *fused(1),
    *fused(2),
    *fused(3),
    written("FULLY_CONNECTED", lambda x: tf.matmul(x, data(4, 5)) + BIAS, sizes((3, 4), (1, 4))),
    written("FULLY_CONNECTED", lambda x: tf.matmul(x, data(4, 5)) + BIAS, DYNAMIC),
    written("FULLY_CONNECTED", lambda x, w: tf.matmul(x, w, transpose_b=True), data(3, 4), data(5, 4)),
    written("BATCH_MATMUL", tf.matmul, DYNAMIC, data(1, 4, 3)),
    written("BATCH_MATMUL", lambda x, y: tf.matmul(x, y, adjoint_a=True, adjoint_b=True), IMAGE, data(7, 3, 6)),
    written(
        "FULLY_CONNECTED",
        lambda x: tf.matmul(x, SPARSE, transpose_b=True),
        data(3, 32),
        settings={"optimizations": [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]},
    ),
    written(
        "DENSIFY",
        lambda x: tf.nn.conv2d(x, SPARSE.reshape(2, 2, 4, 32), 1, "SAME"),
        IMAGE,
        settings={"optimizations": [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]},
    ),
    *(
        written(op, lambda x, resize=resize, size=size, flags=flags: resize(images=x, size=size(x), **flags), x)
        for op, resize in RESIZES.items()
        for flags in FLAGS[:3]
        for x, size in (
            (IMAGE, lambda x: [17, 4]),
            (IMAGE, lambda x: [1, 18]),
            (DYNAMIC, lambda x: tf.shape(x)[1:3] * 2),
            (DYNAMIC, lambda x: [5, 13]),
        )
    ),
    built("RESIZE_NEAREST_NEIGHBOR", IMAGE, Fixed(i32([13, 4])), out=[[2, 13, 4, 4]], attrs=FLAGS[3]),
    written("RESIZE_BILINEAR", tf.image.resize, IMAGE, values([3, 11], [14, 1], dtype=np.int32)),
    built(
        "RESIZE_NEAREST_NEIGHBOR",
        data(1, 7, 6, 2, dtype=np.uint8),
        Fixed(i32([14, 18])),
        out=[([1, 14, 18, 2], np.uint8)],
    ),
    written("RFFT2D REAL IMAG", lambda x: (tf.math.real(spectrum(x)), tf.math.imag(spectrum(x))), data(2, 3, 11)),
    written("RFFT2D COMPLEX_ABS", lambda x: tf.abs(tf.signal.stft(x, 16, 4)), data(2, 50)),
    written("RFFT2D COMPLEX_ABS", lambda x: tf.abs(tf.signal.stft(x, 12, 5, 16)), sizes((2, 50), (1, 33))),
]


@table(ROWS)
def test_operator(row, tmp_path):
    row.check(tmp_path)
