"""The steps of random ONNX graphs. They avoid only the forms that ONNX Runtime is known to run against the standard."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fuzz.graphs.onnx_builder import STEPS, OnnxBuilder
from fuzz.graphs.program import GROUP, Op, Value, require

_END = 2**63 - 1


@STEPS.add(8, "move")
def transpose(g: OnnxBuilder, x: Value) -> Value:
    return g.op("Transpose", x, perm=g.permutation(x.rank))


@STEPS.add(5, "move")
def reshape(g: OnnxBuilder, x: Value) -> Value:
    if g.chance(0.2):
        return g.op("Flatten", x, axis=g.axis(x))
    if g.chance(0.2):
        return g.op("Reshape", x, [0] * g.between(0, x.rank - 1) + [-1])
    return g.op("Reshape", x, g.new_shape(x))


@STEPS.add(3, "move")
def squeeze(g: OnnxBuilder, x: Value) -> Value:
    if (ones := [axis for axis, n in enumerate(x.shape) if n == 1]) and g.chance(0.7):
        return g.along("Squeeze", x, g.pick(ones, [g.pick(*ones)], [g.pick(*ones) - x.rank]))
    return g.along("Unsqueeze", x, g.pick([g.between(-x.rank - 1, x.rank)], [x.rank + 1, g.between(0, x.rank)]))


@STEPS.add(1, "move")
def shuffle_channels(g: OnnxBuilder, x: Value) -> Value:
    require(x.length(1) % 2 == 0)
    groups = g.op("Reshape", x, g.shape_of(0, 2, x.length(1) // 2, *g.sizes(x, range(2, x.rank))))
    swapped = g.op("Transpose", groups, perm=[0, 2, 1, *range(3, x.rank + 1)])
    return g.op("Reshape", swapped, g.shape_of(*g.sizes(x, range(x.rank))))


@STEPS.add(5, "move")
def pad(g: OnnxBuilder, x: Value) -> Value:
    mode = g.pick("constant", "constant", "constant", "reflect", "edge", "wrap" if g.opset >= 19 else "edge")
    padded = range(2, x.rank) if x.rank > 2 and g.chance(0.6) else [axis % x.rank for axis in g.axes(x)]
    amounts: list[Any] = [g.pick(0, 1, 1, 2, 3) * (axis in padded) for _ in "ab" for axis in range(x.rank)]
    if g.chance(0.15):
        amounts[g.between(0, 2 * x.rank - 1)] = -1
    elif g.chance(0.15):  # up to a multiple of 3
        amounts[x.rank + padded[0]] = g.op("Mod", g.op("Neg", g.size(x, padded[0])), [3])
    fill = [np.asarray(g.pick(0, 0, -1.5, 2)).astype(x.dtype)] if mode == "constant" and g.chance(0.6) else []
    return g.op("Pad", x, g.shape_of(*amounts), *fill, mode=mode)


@STEPS.add(4, "move")
def slice_(g: OnnxBuilder, x: Value) -> Value:
    axes = g.axes(x)
    if g.chance(0.2):
        half = g.op("Div", g.op("Add", g.size(x, axes[0]), [1]), [2])
        return g.op("Slice", x, *g.pick(([0], half), (g.op("Neg", half), [_END])), axes[:1])
    forward = [(g.pick(0, 0, 1, -2, -99), g.pick(_END, _END, -1, 2, 5), g.pick(1, 1, 2, 3)) for _ in axes]
    backward = [(g.pick(-1, -1, 2, 99), g.pick(-_END, -_END, 0, -4), g.pick(-1, -2)) for _ in axes]
    starts, ends, strides = map(list, zip(*(g.pick(a, a, b) for a, b in zip(forward, backward))))
    return g.op("Slice", x, starts, ends, axes, strides)


@STEPS.add(2, "move")
def split(g: OnnxBuilder, x: Value) -> Value:
    axis = g.axis(x)
    if g.chance(0.4):
        parts = g.several("Split", 2, x, axis=axis, **({"num_outputs": 2} if g.opset >= 18 else {}))
    else:
        first = g.between(1, x.shortest(axis) - 1)
        if g.opset < 13:
            parts = g.several("Split", 2, x, axis=axis, split=[first, x.length(axis) - first])
        else:
            rest = x.length(axis) - first if x.shape[axis] else g.op("Sub", g.size(x, axis), [first])
            parts = g.several("Split", 2, x, g.shape_of(first, rest), axis=axis)
    g.live += [part for part in parts if part.is_real]
    return g.pick(*parts)


@STEPS.add(4, "move")
def concat(g: OnnxBuilder, x: Value) -> Value:
    axis = g.axis(x)
    parts: list[Any] = [x, *(g.neighbour(x, axis) for _ in range(g.pick(0, 1, 1, 1, 2)))]
    if g.chance(0.15):
        parts.append(
            np.abs(g.floats(*(2 if a == axis % x.rank else x.length(a) for a in range(x.rank)))).astype(x.dtype)
        )
    return g.concat(g.random.sample(parts, len(parts)), axis)


@STEPS.add(3, "move")
def gather(g: OnnxBuilder, x: Value) -> Value:
    axis = g.axis(x)
    n, form = x.shortest(axis), g.between(0, 5)
    if form == 0:
        return g.op("GatherND", x, g.integers(-1, 0, 3, g.between(1, x.rank)).astype(np.int64))
    if form == 1:
        shape = [2 if a == axis % x.rank else x.shortest(a) for a in range(x.rank)]
        return g.op("GatherElements", x, g.integers(-n, n - 1, *shape), axis=axis)
    indices = g.integers(-n, n - 1, *g.pick((), (), (1,), (3,), (n,), (2, 2)))
    return g.op("Gather", x, g.scalar_input(indices, -1 - indices) if form == 2 else indices, axis=axis)


@STEPS.add(2, "move")
def repeat(g: OnnxBuilder, x: Value) -> Value:
    require(x.rank)
    if g.chance(0.4):
        return g.op("Tile", x, [g.pick(1, 1, 1, 2, 3) for _ in x.dims])
    if g.chance(0.5):
        return g.op("Expand", x, g.op("Shape", g.partner(x)))
    return g.op("Expand", x, [2] * g.chance(0.2) + [g.pick(1, 3) if n == 1 else 1 for n in x.shape])


@STEPS.add(1.5, "move")
def blocks(g: OnnxBuilder, x: Value) -> Value:
    require(x.rank == 4)
    if x.length(1) % 4 == 0:
        return g.op("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))
    return g.op("SpaceToDepth", g.even(x, 2, 3), blocksize=2)


@STEPS.add(0.7, "move")
def triangle(g: OnnxBuilder, x: Value) -> Value:
    return g.op("Trilu", x, g.between(-2, 2), upper=g.between(0, 1))


@STEPS.add(1)
def scatter(g: OnnxBuilder, x: Value) -> Value:
    axis = g.axis(x)
    attrs = {"reduction": g.pick("none", "add", "mul", "max")} if g.opset >= 18 else {}
    if g.chance(0.5):
        row = g.op("Neg", g.op("Gather", x, [0]))
        return g.op("ScatterND", x, [[g.between(-1, x.shortest(0) - 1)]], row, **attrs)
    shape = [1 if a == axis % x.rank else x.shortest(a) for a in range(x.rank)]
    indices = g.integers(-1, x.shortest(axis) - 1, *shape)
    return g.op("ScatterElements", x, indices, g.floats(*shape), axis=axis, **attrs)


@STEPS.add(8)
def activation(g: OnnxBuilder, x: Value) -> Value:
    plain = "Relu Relu Relu Sigmoid Tanh Abs Neg Softplus Softsign Erf Exp Sin Cos HardSwish Mish Selu Atan Identity"
    form = g.between(0, 9)
    if form < 5:
        return g.op(g.pick(*plain.split(), "Gelu", "Dropout"), x)
    if form == 5:
        return g.op(g.pick("LeakyRelu", "Elu", "HardSigmoid", "Celu"), x, alpha=g.pick(0.1, 0.2, 1.5))
    if form == 6:
        return g.op("PRelu", x, g.floats(*g.pick((1,), (x.length(1), *[1] * (x.rank - 2)), (x.length(-1),))))
    if form == 7:
        positive = g.op("Add", g.op("Abs", x), 0.5)
        return g.op(g.pick("Sqrt", "Log", "Reciprocal"), positive)
    return g.op("Clip", x, *g.pick((0.0, 6.0), (-1.0, 1.0), (0.0, 1.0), (None, 0.4), (-0.3,), (0.2, 0.9), (-2.0, -0.1)))


@STEPS.add(8)
def with_constant(g: OnnxBuilder, x: Value) -> Value:
    name, values = g.pick("Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min", "Pow"), g.broadcastable(x)
    if name == "Pow":
        return g.op(name, x, g.pick(1.0, 2.0, 2.0, 3.0))
    if name == "Div":
        return g.op(name, x, np.asarray(values + np.copysign(np.float32(0.5), values)))
    constant: Any = values
    if g.storage is not None and g.chance(0.7):
        quant = g.quantization(min(float(values.min()), 0), float(values.max()))
        constant = g.dequantized(quant.stored(values), quant)
    return g.op(name, *g.pick((x, constant), (x, constant), (constant, x)))


@STEPS.add(6)
def join(g: OnnxBuilder, x: Value) -> Value:
    other, name = g.partner(x), g.pick("Add", "Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Div", "Sum", "Mean")
    if name == "Div":
        return g.op(name, x, g.op("Add", g.op("Abs", other), 1.0))
    return g.op(name, *g.pick((x, other), (other, x)), *[x] * (name in ("Sum", "Max") and g.chance(0.3)))


@STEPS.add(2)
def residual(g: OnnxBuilder, x: Value) -> Value:
    return g.op(g.pick("Add", "Add", "Mul"), x, g.chain(x, 2, keeps_shape=True))


def _window(g: OnnxBuilder, x: Value, dilated: bool) -> dict[str, Any]:
    require(3 <= x.rank <= 5)
    kernel, strides = ([g.pick(*options) for _ in x.dims[2:]] for options in ((1, 2, 3, 3, 4), (1, 1, 1, 2, 2, 3)))
    attrs: dict[str, Any] = {"kernel_shape": kernel, "strides": strides}
    if g.chance(0.2):
        attrs["strides"] = [min(pair) for pair in zip(kernel, strides)]
        return attrs | {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER")}
    dilations = [g.pick(1, 1, 1, 2) if dilated else 1 for _ in kernel]
    pads = g.pick([0] * 2 * len(kernel), [k // 2 for k in kernel * 2], [g.between(0, k - 1) for k in kernel * 2])
    for axis, (k, d) in enumerate(zip(kernel, dilations)):
        require(x.shortest(2 + axis) + pads[axis] + pads[axis + len(kernel)] > (k - 1) * d)
    return attrs | {"pads": pads} | ({"dilations": dilations} if dilated else {})


@STEPS.add(12)
def convolution(g: OnnxBuilder, x: Value) -> Value:
    attrs, channels = _window(g, x, dilated=True), x.length(1)
    require(channels)
    group = g.pick(1, 1, 1, channels, 2 - channels % 2)
    filters, kernel = g.pick(channels, group, 2 * group, 4 * group if group < 3 else group), attrs["kernel_shape"]
    weights = g.weights(filters, channels // group, *kernel, fan_in=channels // group * math.prod(kernel))
    constants = g.layer_constants(x, weights, 0, g.pick(None, g.floats(filters), g.floats(filters)))
    return g.op("Conv", x, *constants, group=group, **attrs)


@STEPS.add(3)
def transposed_convolution(g: OnnxBuilder, x: Value) -> Value:
    require(3 <= x.rank <= 5)
    channels, kernel, strides = x.length(1), *([g.between(1, most) for _ in x.dims[2:]] for most in (4, 3))
    group, filters = g.pick(1, 1, 1, channels), g.between(1, 3)
    attrs = {"pads": [g.between(0, k // 2) for k in kernel * 2], "dilations": [g.pick(1, 1, 1, 2) for _ in kernel]}
    attrs["output_padding"] = [g.pick(0, g.between(0, s - 1)) for s in strides]
    weights, bias = g.weights(channels, filters, *kernel, fan_in=channels), g.pick(None, g.floats(filters * group))
    return g.op("ConvTranspose", x, *g.layer_constants(x, weights, 1, bias), strides=strides, group=group, **attrs)


@STEPS.add(5)
def pool(g: OnnxBuilder, x: Value) -> Value:
    name = g.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LpPool")
    if name.startswith("Global"):
        require(x.rank > 2)
        return g.op(name, x)
    attrs = _window(g, x, dilated=name == "MaxPool" and g.chance(0.3))
    if name == "AveragePool":
        attrs["count_include_pad"] = g.between(0, 1)
    if g.opset >= 22 and "pads" in attrs:  # before that, shape inference and the kernel disagree about the last window
        attrs["ceil_mode"] = g.between(0, 1)
    return g.op(name, x, **attrs)


@STEPS.add(3)
def resize(g: OnnxBuilder, x: Value) -> Value:
    require(x.rank in (3, 4) and g.opset >= 13)
    attrs = {"mode": g.pick("nearest", "nearest", "linear", "linear", "cubic")}
    attrs["coordinate_transformation_mode"] = g.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    if attrs["mode"] == "nearest":
        attrs["nearest_mode"] = g.pick("floor", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    if g.chance(0.5):
        return g.op("Resize", x, None, [1.0, 1.0, *(g.pick(2.0, 2.0, 1.0, 3.0, 0.5, 1.5) for _ in x.dims[2:])], **attrs)
    sizes = g.shape_of(*g.sizes(x, (0, 1)), *(g.between(1, 9) for _ in x.dims[2:]))
    return g.op("Resize", x, None, None, sizes, **attrs)


@STEPS.add(5)
def dense(g: OnnxBuilder, x: Value) -> Value:
    if x.rank > 2 and g.chance(0.3):
        x = g.op("Flatten", x)
    depth = x.length(-1)
    width = g.pick(1, 3, 4, depth)
    if x.rank != 2 or g.chance(0.3):
        return g.op("MatMul", x, *g.layer_constants(x, g.weights(depth, width, fan_in=depth), 1, None))
    flipped = g.between(0, 1)
    weights = g.weights(*((width, depth) if flipped else (depth, width)), fan_in=depth)
    constants = g.layer_constants(x, weights, 1 - flipped, g.floats(*g.pick((width,), (width,), (1, width), ())))
    return g.op("Gemm", x, *constants, transB=flipped, alpha=g.pick(1.0, 1.0, 0.5), beta=g.pick(1.0, 1.0, -2.0))


@STEPS.add(1, "large")
def feed_forward(g: OnnxBuilder, x: Value) -> Value:
    x = g.op("Flatten", x, axis=g.between(0, x.rank)) if g.chance(0.5) else x
    for width in (64, g.pick(16, 33)):
        x = g.op("MatMul", x, g.weights(x.length(-1), width, fan_in=x.length(-1)))
    return x


@STEPS.add(3)
def product(g: OnnxBuilder, x: Value) -> Value:
    require(x.rank > 1)
    form, other = g.between(0, 4), g.other(x, lambda y: y.dims[-1:] == x.dims[-1:] and y.rank > 1)
    if form == 0:
        return g.op("MatMul", g.weights(*g.pick((), (3,), (2, 1, 3)), x.length(-2), fan_in=x.length(-2)), x)
    if form == 1:
        return g.op("MatMul", x, g.weights(x.length(-1), fan_in=x.length(-1)))
    if form == 2:
        return g.op("Einsum", x, x, equation=g.pick("...ij,...kj->...ik", "...ij,...ij->...j", "...ij,...ik->...kj"))
    return g.op("MatMul", x, g.op("Transpose", other, perm=[*range(other.rank - 2), other.rank - 1, other.rank - 2]))


@STEPS.add(4)
def reduce(g: OnnxBuilder, x: Value) -> Value:
    name = g.pick("Mean", "Mean", "Mean", "Sum", "Sum", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp", "Prod")
    return g.along(f"Reduce{name}", x, g.axes(x), keepdims=g.pick(0, 1, 1))


@STEPS.add(3)
def along_an_axis(g: OnnxBuilder, x: Value) -> Value:
    if g.chance(0.3):
        return g.op("CumSum", x, g.axis(x), exclusive=g.between(0, 1), reverse=g.between(0, 1))
    return g.op(g.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=g.axis(x))


@STEPS.add(4)
def normalize(g: OnnxBuilder, x: Value) -> Value:
    form = g.between(0, 5)
    if form == 0:
        axis = -g.between(1, min(2, x.rank))
        shape = [x.length(a) for a in range(axis, 0)]
        return g.op("LayerNormalization", x, g.floats(*shape), g.floats(*shape), axis=axis, epsilon=0.01)
    if form == 1:
        return g.op("InstanceNormalization", x, *g.floats(2, x.length(1)), epsilon=0.01)
    if form == 2:
        return g.op("LRN", x, size=g.pick(1, 3, 5), alpha=0.3, bias=1.5)
    scale, bias, mean, variance = g.floats(4, x.length(1))
    return g.op("BatchNormalization", x, scale, bias, mean, np.abs(variance) + 0.5)


@STEPS.add(3)
def spelled_out(g: OnnxBuilder, x: Value) -> Value:
    """The patterns that the converter fuses, and near misses that it must leave alone."""
    form, other = g.between(0, 4), x if g.chance(0.8) else g.partner(x)
    if form == 0:
        gate = g.op("Clip", g.op("Add", x, g.pick(3.0, 3.0, 2.0)), 0.0, g.pick(6.0, 6.0, 5.0))
        return g.op("Div", g.op("Mul", other, gate), 6.0)
    if form == 1:
        gate = g.op("Add", g.op("Erf", g.op("Div", x, g.pick(2**0.5, 2**0.5, 1.5))), 1.0)
        return g.op("Mul", g.op("Mul", other, gate), 0.5)
    if form == 2:
        return g.op("Add", g.op("Relu", x), g.op("Mul", g.op("Min", other, 0.0), g.broadcastable(x)))
    if form == 3:
        return g.op("Mul", other, g.op("Sigmoid", x))
    axes = g.pick([-1], g.axes(x))
    centred = g.op("Sub", x, g.along("ReduceMean", other, axes))
    variance = g.along("ReduceMean", g.op("Pow", centred, 2.0), axes if g.chance(0.9) else g.axes(x))
    return g.op("Div", centred, g.op("Sqrt", g.op("Add", variance, 0.01)))


@STEPS.add(1)
def recurrent(g: OnnxBuilder, x: Value) -> Value:
    require(x.rank == 3)
    (name, gates), (direction, count) = g.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4)), g.pick(*_DIRECTIONS.items())
    weights = [g.weights(count, gates * 2, depth, fan_in=depth) for depth in (x.length(2), 2)]
    return g.pick(*g.several(name, 2, x, *weights, g.floats(count, gates * 4), hidden_size=2, direction=direction))


_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


@STEPS.add(2)
def with_sizes(g: OnnxBuilder, x: Value) -> Value:
    """Arithmetic on a length, which then becomes a value."""
    axis = g.between(0, x.rank - 1)
    size = g.size(x, axis)
    if g.chance(0.4):
        positions = g.cast(g.op("Range", 0, g.along("Squeeze", size, [0]), 1), np.float32)
        return g.op("Add", x, g.op("Reshape", positions, [-1] + [1] * (x.rank - axis - 1)))
    for _ in range(g.between(0, 3)):
        operand = g.size(x, g.axis(x)) if g.chance(0.2) else g.constant([g.pick(2, 3, -2, 5)])
        name = g.pick("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min")
        require(all(operand.runs))
        size = g.op(name, size, operand)
    return g.op(g.pick("Add", "Mul"), x, g.cast(size, np.float32))


def _comparison(g: OnnxBuilder, x: Value) -> Value:
    return g.op(g.pick("Greater", "Less", "GreaterOrEqual", "LessOrEqual"), x, g.pick(g.partner(x), g.broadcastable(x)))


@STEPS.add(3, "discrete")
def select(g: OnnxBuilder, x: Value) -> Value:
    mask = _comparison(g, x)
    if g.chance(0.3):
        mask = g.op(g.pick("And", "Or", "Xor"), g.op("Not", mask), _comparison(g, x))
    if g.chance(0.3):
        return g.cast(g.step(mask, "move"), np.float32)
    return g.op("Where", mask, *g.random.sample([x, g.pick(g.partner(x), g.broadcastable(x))], 2))


@STEPS.add(2, "discrete")
def rank_values(g: OnnxBuilder, x: Value) -> Value:
    axis = g.axis(x)
    require(x.shortest(axis))
    if g.chance(0.4):
        return g.several("TopK", 2, x, [g.between(1, x.shortest(axis))], axis=axis, largest=g.between(0, 1))[0]
    indices = g.op(g.pick("ArgMax", "ArgMin"), x, axis=axis, keepdims=g.between(0, 1))
    if indices.rank == x.rank and g.chance(0.5):
        return g.op("GatherElements", x, indices, axis=axis)
    if g.chance(0.3):
        return g.op("OneHot", indices, max(x.dims[axis]), [-1.0, 2.0], axis=g.between(-1, indices.rank))
    return g.cast(indices, np.float32)


@STEPS.add(2, "discrete")
def whole_numbers(g: OnnxBuilder, x: Value) -> Value:
    if g.chance(0.3):
        return g.op(g.pick("Floor", "Ceil", "Round", "Sign"), x)
    y = g.cast(g.op("Mul", x, 5.0), g.pick(np.int32, np.int64))
    for _ in range(g.between(1, 3)):
        name, operand = g.pick("Add", "Mul", "Div", "Mod", "Max", "Sub"), np.asarray(g.pick(2, 3, -3, 1), y.dtype)
        y = g.step(y, "move") if g.chance(0.5) else g.op(name, y, operand)
    return g.cast(y, np.float32)


@STEPS.add(0.7, "discrete")
def filter_rows(g: OnnxBuilder, x: Value) -> Value:
    """A selection whose size depends on the values."""
    require(g.dynamic and x.rank > 1)
    mask = g.op("Greater", g.along("ReduceMax", x, list(range(1, x.rank)), keepdims=0), 0.5)
    if g.chance(0.5):
        return g.op("Compress", x, mask, axis=0)
    return g.op("GatherND", x, g.op("Transpose", g.op("NonZero", mask)))


@STEPS.add(3, "discrete")
def on_stored_integers(g: OnnxBuilder, x: Value) -> Value:
    require(g.storage is not None)
    stored, quant = g.quantized(x)
    if g.chance(0.6) or g.storage == np.int16:
        return g.dequantized(g.step(stored, "move"), quant)
    # The weights have the activations' type: ONNX Runtime's kernel for mixed types saturates on some processors.
    if x.rank == 4:
        name, attrs = "QLinearConv", _window(g, x, dilated=True)
        weights = g.weights(3, x.length(1), *attrs["kernel_shape"], fan_in=4 * x.length(1))
    else:
        name, attrs, weights = "QLinearMatMul", {}, g.weights(x.length(-1), 3, fan_in=x.length(-1))
    of_weights = g.weight_quantization(weights, 0 if x.rank == 4 else 1, g.storage == np.uint8)
    reach = max(np.abs(x.bounds()))
    of_result = g.quantization(-reach, reach)
    operands = stored, *g.parameters(quant), of_weights.stored(weights), *g.parameters(of_weights)
    return g.dequantized(g.op(name, *operands, *g.parameters(of_result), **attrs), of_result)


def _condition(g: OnnxBuilder, x: Value) -> Value:
    if x.rank and g.chance(0.4):
        return g.op("Greater", g.size(x, g.axis(x)), [g.between(1, 4)])
    if not g.depth and g.chance(0.4):
        return g.op("Greater", g.op("ReduceMean", x, keepdims=0), 0.1)
    return g.scalar_input(True, False) if g.chance(0.9) else g.constant(g.chance(0.5))


@STEPS.add(2, "control")
def branch(g: OnnxBuilder, x: Value) -> Value:
    condition, keeps_shape, bodies = _condition(g, x), g.chance(0.6), []
    for _ in range(2):
        with g.subgraph() as body:
            body.outputs = [g.op("Identity", g.chain(x, g.between(0, 3), keeps_shape))]
        bodies.append(body)
    require(bodies[0].outputs[0].rank == bodies[1].outputs[0].rank)
    return g.op("If", condition, then_branch=bodies[0], else_branch=bodies[1])


@STEPS.add(2, "control")
def loop(g: OnnxBuilder, x: Value) -> Value:
    """A loop that carries `x`, and may also stack a result of each iteration or append to a second state."""
    form, axis = g.pick("carry", "stack", "append"), g.between(0, x.rank - 1)
    counts = range(form == "stack", 4)  # the standard leaves the shape of a stack of no results open
    count = g.pick(g.constant(g.between(1, 3)), g.scalar_input(*map(np.int64, counts)))
    step, going, state = g.scalar_input(np.int64(0)), g.scalar_input(True), g.value(x.runs)
    grown = [g.growing(g.value(x.runs), axis)] if form == "append" else []
    with g.subgraph(step, going, state, *grown) as body:
        g.live = [y for y in g.live if y not in grown]
        y = g.op("Add", g.chain(state, g.between(1, 3), keeps_shape=True), g.cast(step, np.float32))
        body.outputs = [g.op("Less", step, 1) if g.chance(0.3) else g.op("Identity", going), g.op("Tanh", y)]
        if form != "carry":
            body.outputs.append(g.growing(g.concat([*grown, y], axis), axis) if grown else g.op("Neg", g.chain(y, 1)))
    return g.several("Loop", len(body.outputs) - 1, count, True, x, *[x] * len(grown), body=body)[-1]


@STEPS.add(0.7, "control")
def scan(g: OnnxBuilder, x: Value) -> Value:
    axis = g.between(0, x.rank - 1)
    first = g.op("Gather", x, 0, axis=axis)
    state, item = g.value(first.runs), g.value(first.runs)
    with g.subgraph(state, item) as body:
        y = g.op("Add", g.chain(state, g.between(0, 2), keeps_shape=True), item)
        body.outputs = [g.op("Tanh", y), g.op("Neg", y)]
    attrs = {"scan_input_axes": [axis], "scan_output_axes": [g.axis(x)], "scan_input_directions": [g.between(0, 1)]}
    return g.pick(*g.several("Scan", 2, first, x, body=body, num_scan_inputs=1, **attrs))


def _joined(g: OnnxBuilder, sequence: Value, axis: int, stacks: bool) -> Value:
    if g.chance(0.25):
        return g.unchecked("SequenceAt", sequence, g.pick(g.constant(-1), g.scalar_input(np.int64(0), np.int64(-1))))
    return g.unchecked("ConcatFromSequence", sequence, axis=axis, new_axis=int(stacks))


@STEPS.add(1.5, "control")
def list_in_a_loop(g: OnnxBuilder, x: Value) -> Value:
    """A loop that appends to a sequence, as a scripted `list.append` does. The parts may differ in length."""
    axis, ragged = g.between(0, x.rank - 1), g.chance(0.3)
    count = g.pick(g.constant(g.between(1, 3)), g.scalar_input(*map(np.int64, (1, 2, 3))))
    step, going, state, parts = g.scalar_input(np.int64(0)), g.scalar_input(True), g.value(x.runs), g.sequence()
    with g.subgraph(step, going, state, parts) as body:
        y = g.op("Add", g.chain(state, g.between(0, 2), keeps_shape=True), g.cast(step, np.float32))
        part = y
        if ragged:
            part = g.growing(g.op("Slice", y, [0], g.along("Unsqueeze", g.op("Add", step, 1), [0]), [axis]), axis)
        body.outputs = [g.op("Identity", going), g.op("Tanh", y), g.unchecked("SequenceInsert", parts, part)]
    with g.subgraph() as group:
        first = g.unchecked("SequenceEmpty") if g.chance(0.7) else g.unchecked("SequenceConstruct", x)
        results = [g.value(x.runs), g.sequence()]
        g.ops.append(Op("Loop", g.operands([count, True, x, first]), results, {"body": body}))
        group.outputs = [_joined(g, results[1], axis, stacks=not ragged and g.chance(0.5))]
    return g.execute(Op(GROUP, [], [g.value(x.runs)], {"body": group}))[0]


@STEPS.add(0.7, "control")
def unbind(g: OnnxBuilder, x: Value) -> Value:
    axis, keeps_axis = g.between(0, x.rank - 1), g.between(0, 1)
    with g.subgraph() as group:
        parts = g.unchecked("SplitToSequence", x, *g.pick([], [], [2] * keeps_axis), axis=axis, keepdims=keeps_axis)
        group.outputs = [_joined(g, parts, axis if keeps_axis else g.axis(x), stacks=not keeps_axis)]
    return g.execute(Op(GROUP, [], [g.value(x.runs)], {"body": group}))[0]
