"""Seeded random ONNX graphs, made of the operators that the passes move, merge and fold."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class RandomGraph:
    """Each `_step` method adds a few nodes that read `x` and returns their result, or None if `x` does not suit.

    With `open_batch`, the first axis is left open and no step touches it.
    """

    def __init__(self, seed, dynamic_batch=False):
        self.rng = np.random.default_rng(seed)
        self.first = int(dynamic_batch)
        self.nodes, self.constants = [], []
        rank = self.pick([3, 4, 4, 4])
        self.shapes = {"x": (self.pick([1, 2]), *(self.pick([1, 3, 4, 6, 8, 9]) for _ in range(rank - 1)))}
        steps = [getattr(self, name) for name in sorted(dir(self)) if name.endswith("_step")]
        steps += [self.conv_step, self.transpose_step, self.affine_step] * 3 + [self.pad_step, self.activation_step]
        self.live = ["x"]
        for _ in range(self.pick(range(4, 24))):
            x = self.live[-1] if self.chance(0.8) else self.pick(self.live)
            y = self.pick(steps)(x, self.shapes[x])
            if y is not None and math.prod(self.shapes[y]) <= 5000 and 1 < len(self.shapes[y]) <= 5:
                self.live.append(y)
        last = self.add("Neg", [self.live[-1]])
        others = [name for name in self.live[1:] if self.chance(0.15)]
        self.outputs = [self.live[-1] if len(self.live) > 1 and self.chance(0.7) else last]
        self.outputs += [name for name in others if name not in self.outputs]

    def save(self, path):
        def port(name):
            return helper.make_tensor_value_info(
                name, TensorProto.FLOAT, ["batch"] * self.first + list(self.shapes[name][self.first :])
            )

        graph = helper.make_graph(self.nodes, "random", [port("x")], [*map(port, self.outputs)], self.constants)
        onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 19)]), path)
        return path

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, share):
        return self.rng.random() < share

    def axis(self, shape):
        return self.pick(range(self.first, len(shape)))

    def floats(self, *shape, scale=1):
        return np.asarray(scale * self.rng.standard_normal(shape), np.float32)

    def name(self, operand):
        if isinstance(operand, str):
            return operand
        value = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, op, operands, shape=None, **attrs):
        y = f"t{len(self.nodes)}"
        self.shapes[y] = tuple(self.shapes[operands[0]] if shape is None else shape)
        self.nodes.append(helper.make_node(op, [self.name(t) for t in operands], [y], f"n{len(self.nodes)}", **attrs))
        return y

    def reshape(self, x, shape):
        return self.add("Reshape", [x, [0] * self.first + list(shape[self.first :])], shape)

    def transpose(self, x, perm):
        return self.add("Transpose", [x], [self.shapes[x][a] for a in perm], perm=perm)

    def window(self, shape, dilated):
        kernel, strides = ([self.pick(options) for _ in shape[2:]] for options in ([1, 2, 3, 3], [1, 1, 2]))
        dilations = [self.pick([1, 1, 1, 2]) if dilated else 1 for _ in kernel]
        pads = [self.pick(range(k)) for k in kernel * 2] if self.chance(0.6) else [0] * 2 * len(kernel)
        sides = zip(shape[2:], kernel, strides, dilations, pads, pads[len(kernel) :])
        sizes = [(n + a + z - (k - 1) * d - 1) // s + 1 for n, k, s, d, a, z in sides]
        return sizes, {"kernel_shape": kernel, "strides": strides, "pads": pads, "dilations": dilations}

    def transpose_step(self, x, shape):
        rank = len(shape)
        usual = [[0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]]
        shuffled = [*range(self.first), *self.rng.permutation(range(self.first, rank)).tolist()]
        return self.transpose(x, self.pick([*usual, shuffled]))

    def merge_step(self, x, shape):
        axis = self.axis(shape)
        end = self.pick([axis + 2, len(shape)])
        return self.reshape(x, (*shape[:axis], math.prod(shape[axis:end]), *shape[end:]))

    def divide_step(self, x, shape):
        axis = self.axis(shape)
        part = self.pick([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
        return self.reshape(x, (*shape[:axis], part, shape[axis] // part, *shape[axis + 1 :]))

    def squeeze_step(self, x, shape):
        axis = self.axis(shape)
        if shape[axis] == 1:
            return self.add("Squeeze", [x, [axis]], shape[:axis] + shape[axis + 1 :])
        return self.add("Unsqueeze", [x, [axis]], (*shape[:axis], 1, *shape[axis:]))

    def shuffle_step(self, x, shape):
        if shape[1] % 2 or len(shape) != 4:
            return None
        groups = self.reshape(x, (shape[0], 2, shape[1] // 2, *shape[2:]))
        return self.reshape(self.transpose(groups, [0, 2, 1, 3, 4]), shape)

    def pad_step(self, x, shape):
        mode, start = self.pick(["constant"] * 3 + ["reflect", "edge", "wrap"]), self.pick([self.first, 2, 2])
        pairs = [[self.pick(range(min(n, 3))) * (a >= start) for _ in "az"] for a, n in enumerate(shape)]
        pads, fill = np.transpose(pairs).reshape(-1), self.pick([0.0, 0.0, -0.5])
        return self.add("Pad", [x, pads, fill], [n + sum(pair) for n, pair in zip(shape, pairs)], mode=mode)

    def conv_step(self, x, shape):
        if len(shape) not in (3, 4):
            return None
        sizes, attrs = self.window(shape, dilated=True)
        group = self.pick([1, 1, shape[1], 2 - shape[1] % 2])
        filters, kernel = group * self.pick([1, 2] if group > 2 else [1, 3, 4]), attrs["kernel_shape"]
        weights = self.floats(
            filters, shape[1] // group, *kernel, scale=(shape[1] // group * math.prod(kernel)) ** -0.5
        )
        operands = [x, weights, self.floats(filters)][: self.pick([2, 3])]
        return self.add("Conv", operands, (shape[0], filters, *sizes), group=group, **attrs) if min(sizes) > 0 else None

    def enlarge_step(self, x, shape):
        if len(shape) != 4:
            return None
        sizes = [2 * n for n in shape[2:]]
        if shape[1] % 4 == 0:
            mode = self.pick(["DCR", "CRD"])
            return self.add("DepthToSpace", [x], (shape[0], shape[1] // 4, *sizes), blocksize=2, mode=mode)
        if self.chance(0.5):
            scales = np.float32([1, 1, 2, 2])
            return self.add("Resize", [x, "", scales], (*shape[:2], *sizes), mode=self.pick(["nearest", "linear"]))
        operands = [x, self.floats(shape[1], 3, 2, 2, scale=shape[1] ** -0.5), self.floats(3)]
        return self.add("ConvTranspose", operands, (shape[0], 3, *sizes), strides=[2, 2])

    def pool_step(self, x, shape):
        if len(shape) not in (3, 4):
            return None
        sizes, attrs = self.window(shape, dilated=False)
        op, more = self.pick([("MaxPool", {}), ("AveragePool", {"count_include_pad": self.pick([0, 1])})])
        return self.add(op, [x], (*shape[:2], *sizes), **attrs, **more) if min(sizes) > 0 else None

    def affine_step(self, x, shape):
        axis, op = self.pick([1, 1, len(shape) - 1, self.axis(shape)]), self.pick(["Add", "Sub", "Mul", "Div"])
        value = self.floats(*self.pick([(), *[(shape[axis],) + (1,) * (len(shape) - axis - 1)] * 3]))
        if op == "Div":
            return self.add(op, [x, value + np.sign(value)])
        return self.add(op, self.pick([[x, value], [x, value], [value, x]]), shape)

    def batch_norm_step(self, x, shape):
        scale, bias, mean, variance = self.floats(4, shape[1])
        return self.add("BatchNormalization", [x, scale, bias, mean, np.abs(variance) + 0.5])

    def activation_step(self, x, shape):
        slopes = self.floats(shape[1], *[1] * (len(shape) - 2))
        plain = [(op,) for op in ("Relu", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSwish", "HardSigmoid", "Abs")]
        bounded = [("Clip", 0.0, 6.0), ("Clip", -1.0, 1.0), ("Clip", -0.3, 0.8), ("Max", 0.0), ("Max", -0.4)]
        op, *more = self.pick([*plain, *bounded, ("Min", 0.7), ("PRelu", slopes)])
        return self.add(op, [x, *more])

    def join_step(self, x, shape):
        def fits(other):
            return len(other) == len(shape) and all(m in (n, 1) for m, n in zip(other, shape))

        other = self.pick([name for name in self.live if fits(self.shapes[name])])
        return self.add(self.pick(["Add", "Add", "Mul", "Max"]), self.pick([[x, other], [other, x]]), shape)

    def concat_step(self, x, shape):
        axis = self.axis(shape)
        rest = {name: self.shapes[name][:axis] + self.shapes[name][axis + 1 :] for name in self.live}
        other = self.pick([name for name in self.live if rest[name] == rest[x] and len(self.shapes[name]) > axis])
        sizes = (*shape[:axis], shape[axis] + self.shapes[other][axis], *shape[axis + 1 :])
        return self.add("Concat", [x, other], sizes, axis=axis)

    def select_step(self, x, shape):
        axis = self.axis(shape)
        n, kind = shape[axis], self.pick(["Slice", "Gather", "Split", "Tile"])

        def along(length):
            return (*shape[:axis], length, *shape[axis + 1 :])

        if kind == "Gather":
            return self.add(kind, [x, self.rng.permutation(n) - 1], axis=axis)
        if kind == "Tile":
            return self.add(kind, [x, [1 + (a == axis) for a in range(len(shape))]], along(2 * n))
        if kind == "Split" and n > 1:
            y = self.add(kind, [x, [1, n - 1]], along(1), axis=axis)
            self.nodes[-1].output.append(f"{y}_rest")
            self.shapes[f"{y}_rest"] = along(n - 1)
            self.live.append(y)
            return f"{y}_rest"
        start, end, step = self.pick([(n // 2, n, 1), (0, n, 2), (n - 1, -n - 1, -1)])
        return self.add("Slice", [x, [start], [end], [axis], [step]], along(len(range(n)[start:end:step])))

    def reduce_step(self, x, shape):
        axes, keep = sorted({self.axis(shape), self.axis(shape)}), self.pick([0, 1, 1])
        sizes = [1 if a in axes else n for a, n in enumerate(shape) if keep or a not in axes]
        return self.add(self.pick(["ReduceMean", "ReduceMax", "ReduceSum"]), [x, axes], sizes, keepdims=keep)

    def softmax_step(self, x, shape):
        return self.add("Softmax", [x], axis=self.axis(shape))

    def dense_step(self, x, shape):
        if self.chance(0.5):
            shape = (shape[0], math.prod(shape[1:]))
            x = self.add("Flatten", [x], shape)
        return self.add("MatMul", [x, self.floats(shape[-1], 5, scale=shape[-1] ** -0.5)], (*shape[:-1], 5))
