"""ONNX's normalisations, attention, Einsum, resizing, sampling and transforms."""

import itertools

import numpy as np
from support.rows import Fixed, f32, graph, i64, sizes, table, values
from support.running import data

IMAGE, DYNAMIC = data(2, 4, 5, 7), sizes((1, 4, 5, 7), (2, 4, 8, 3))
TOKENS = sizes((2, 5, 12), (1, 3, 12))
AFFINE = {"s": Fixed(data(4)), "b": Fixed(data(4, seed=1))}
HEADS = {"q": data(2, 4, 3, 8), "k": data(2, 2, 5, 8), "v": data(2, 2, 5, 6)}
COORDINATES = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")


def resize(attributes, x=IMAGE, scales=None, size=None, opset=19):
    if size is None:
        return graph(f"y = Resize<{attributes}>(x, , s)", opset=opset, x=x, s=Fixed(scales, np.float32))
    return graph(f"y = Resize<{attributes}>(x, , , s)", opset=opset, x=x, s=Fixed(size, np.int64))


def einsum(equation, *operands):
    names = dict(zip("abc", operands))
    return graph(f'y = Einsum<equation="{equation}">({", ".join(names)})', **names)


NORMALISATIONS = [
    graph(
        "y = BatchNormalization<epsilon=0.1>(x, s, b, m, v)",
        x=DYNAMIC,
        **AFFINE,
        m=Fixed(data(4, seed=2)),
        v=Fixed(data(4) ** 2),
    ),
    graph("y = BatchNormalization(x, s, b, m, v)", opset=7, x=data(3, 4), **AFFINE, m=data(4, seed=2), v=data(4) ** 2),
    graph("y = InstanceNormalization(x, s, b)", x=DYNAMIC, **AFFINE),
    graph("y = InstanceNormalization<epsilon=0.3>(x, s, b)", x=data(2, 4, 9), **AFFINE),
    graph("y = LayerNormalization(x, s, b)", x=TOKENS, s=Fixed(data(12)), b=Fixed(data(12, seed=1))),
    graph("y, m, d = LayerNormalization<axis=-2>(x, s)", outputs="y m d", x=IMAGE, s=data(5, 7)),
    graph("y = GroupNormalization<num_groups=2>(x, s, b)", opset=21, x=DYNAMIC, **AFFINE),
    graph("y = RMSNormalization(x, s)", opset=23, x=TOKENS, s=Fixed(data(12))),
    graph("y = MeanVarianceNormalization(x)", opset=13, x=IMAGE),
    *(graph(f"y = LpNormalization<axis=1, p={p}>(x)", x=DYNAMIC) for p in (1, 2)),
    graph("y = LRN<size=3, alpha=0.4, bias=2.0>(x)", x=DYNAMIC),
]
TRANSFORMERS = [
    graph("y = Attention(q, k, v)", opset=23, **HEADS),
    graph("y = Attention<is_causal=1, scale=0.2>(q, k, v)", opset=23, **HEADS),
    graph("y = Attention(q, k, v, m)", opset=23, **HEADS, m=np.tri(3, 5, 1, bool)),
    graph("y = Attention<q_num_heads=3, kv_num_heads=3, is_causal=1>(x, x, x)", opset=23, x=TOKENS),
    graph(
        "y = RotaryEmbedding(x, c, s, p)",
        opset=23,
        x=HEADS["q"],
        c=Fixed(data(9, 4)),
        s=Fixed(data(9, 4, seed=1)),
        p=i64([[0, 1, 2], [8, 4, 4]]),
    ),
    graph("y = Gemm<alpha=0.5, beta=-2.0, transA=1>(x, w, b)", x=data(4, 3), w=Fixed(data(4, 5)), b=data(3, 1)),
    graph("y = MatMul(x, v)", x=TOKENS, v=data(12)),
    einsum("bhqd,bhkd->bhqk", DYNAMIC, sizes((1, 4, 3, 7), (2, 4, 2, 3))),
    einsum("bchw,oc->bohw", DYNAMIC, Fixed(data(6, 4))),
    einsum("...ij,...jk", IMAGE, data(1, 4, 7, 3)),
    einsum("i,j", data(3), data(4)),
    einsum("bii->bi", data(2, 3, 3)),
    einsum("ij,jk,kl->li", data(2, 3), data(3, 4), data(4, 5)),
    einsum("ijkl->kj", IMAGE),
    einsum("ij,ij->", data(2, 3), data(2, 3, seed=1)),
]
RESIZES = [
    *(
        resize(f'mode="{mode}", coordinate_transformation_mode="{rule}"', x, **form)
        for mode, rule in itertools.product(("nearest", "linear", "cubic"), COORDINATES)
        for x, form in (
            (IMAGE, {"size": [2, 4, 11, 4]}),
            (IMAGE, {"size": [2, 4, 1, 21]}),
            (DYNAMIC, {"scales": [1, 1, 2, 3]}),
        )
    ),
    *(
        resize(f'coordinate_transformation_mode="asymmetric", nearest_mode="{rule}"', scales=[1, 1, 2, 0.6])
        for rule in ROUNDINGS
    ),
    resize('mode="linear"', DYNAMIC, scales=[1, 1, 1.5, 0.7]),
    resize('mode="linear", axes=[3, 2]', DYNAMIC, size=[6, 9]),
    resize('mode="linear", coordinate_transformation_mode="pytorch_half_pixel", axes=[2, 3]', DYNAMIC, size=[6, 9]),
    resize('mode="linear", coordinate_transformation_mode="half_pixel_symmetric"', scales=[1, 1, 1.5, 0.7]),
    resize('mode="linear", axes=[2, 3], keep_aspect_ratio_policy="not_larger"', size=[9, 9]),
    resize('mode="linear", antialias=1', size=[2, 4, 3, 2]),
    resize('mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1', size=[2, 4, 9, 10]),
    resize('mode="linear"', TOKENS, scales=[1, 1, 2]),
    resize('mode="linear"', data(1, 2, 3, 4, 5), scales=[1, 1, 2, 3, 2]),
    resize('mode="linear"', scales=[1, 2, 2, 1]),
    graph('y = Resize<mode="linear">(x, , , s)', x=IMAGE, s=values([2, 4, 3, 9], [2, 4, 10, 7], dtype=np.int64)),
    graph(
        'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , s)',
        x=IMAGE,
        s=values([1, 1, 2, 3], [1, 1, 0.5, 1.5], dtype=np.float32),
    ),
    graph(
        """y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=-9.0>
        (x, r, , s)""",
        x=IMAGE,
        r=Fixed(f32([0, 0, 0.2, -0.3, 1, 1, 0.9, 1.2])),
        s=Fixed(i64([2, 4, 3, 6])),
    ),
    graph('y = Resize<mode="linear">(x, s)', opset=10, x=DYNAMIC, s=Fixed(f32([1, 1, 2, 3]))),
    graph("y = Upsample(x, s)", opset=9, x=DYNAMIC, s=Fixed(f32([1, 1, 2, 3]))),
    graph('y = Upsample<mode="linear", scales=[1.0, 1.0, 2.0, 1.5]>(x)', opset=7, x=IMAGE),
]
SAMPLING = [
    *(
        graph(
            f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, g)',
            opset=20,
            x=DYNAMIC,
            g=sizes((1, 3, 6, 2), (2, 4, 5, 2)),
        )
        for mode, padding, corners in itertools.product(
            ("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (0, 1)
        )
    ),
    graph("y = GridSample(x, g)", opset=20, x=data(2, 2, 3, 4, 5), g=data(2, 2, 3, 4, 3)),
    graph("g = AffineGrid(t, s) y = GridSample(x, g)", opset=20, x=IMAGE, t=data(2, 2, 3), s=Fixed(i64([2, 4, 3, 6]))),
]
UNPOOLING = [
    graph(
        "y, i = MaxPool<kernel_shape=[3, 2], strides=[2, 1], pads=[1, 1, 0, 1], ceil_mode=1>(x)",
        outputs="y i",
        x=DYNAMIC,
    ),
    graph("y, i = MaxPool<kernel_shape=[2], dilations=[3], pads=[1, 0]>(x)", outputs="y i", x=np.sign(data(2, 3, 9))),
    graph(
        """p, i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(p, i)""",
        x=sizes((1, 3, 4, 6), (2, 3, 8, 2)),
    ),
    graph(
        "y = Col2Im<strides=[2, 1], pads=[1, 0, 1, 2], dilations=[1, 2]>(x, s, k)",
        x=sizes((1, 12, 12), (2, 12, 12)),
        s=Fixed(i64([5, 4])),
        k=Fixed(i64([3, 2])),
    ),
]
TRANSFORMS = [
    graph("y = DFT<onesided=1>(x)", opset=17, x=data(2, 12, 1)),
    graph("y = DFT<inverse=1>(x, n)", opset=20, x=data(2, 3, 6, 2), n=Fixed(i64(8))),
    graph("y = STFT(x, hop, w)", opset=17, x=sizes((1, 50, 1), (2, 33, 1)), hop=Fixed(i64(5)), w=Fixed(data(16))),
]
ROWS = NORMALISATIONS + TRANSFORMERS + RESIZES + SAMPLING + UNPOOLING + TRANSFORMS


@table(ROWS)
def test_operator(row, tmp_path):
    row.check(tmp_path)
