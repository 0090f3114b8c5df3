"""Small models for the tests of `--target`: TFLite operators as they stand, and ONNX graphs to convert."""

import numpy as np

from padconv.schemas.graph import Node, Tensor
from support.engines import left_to_cpu, run_on
from support.making import constant, tensor, tflite_file
from support.running import assert_same, convert, data, run


class Operators:
    """A TFLite model under construction. Arrays become constants, and lists and ints become int32 constants."""

    def __init__(self):
        self.inputs, self.feeds, self.nodes = [], [], []

    def input(self, *shape, dtype=np.float32, **quant):
        self.inputs.append(tensor(f"x{len(self.inputs)}", shape, dtype, **quant))
        self.feeds.append(data(*shape, dtype=dtype, seed=len(self.feeds)))
        return self.inputs[-1]

    def add(self, op, *operands, shape=None, dtype=None, **attrs):
        """The result has the first operand's shape and type, unless they are given."""
        inputs = [_operand(x) for x in operands]
        result = Tensor(inputs[0].dtype, inputs[0].shape if shape is None else tuple(shape), f"t{len(self.nodes)}")
        result.quant = inputs[0].quant
        if dtype is not None:
            result.dtype, result.quant = np.dtype(dtype), None
        self.nodes.append(Node(op, inputs, [result], attrs))
        return result

    def write(self, path, outputs):
        return tflite_file(path, self.inputs, self.nodes, outputs if isinstance(outputs, list) else [outputs])


def _operand(x):
    if isinstance(x, Tensor):
        return x
    return constant(x, np.int32) if isinstance(x, list | int) else constant(x)


def check_on_cpu(row, folder, target):
    """Convert a row of ONNX nodes for a target. The file has to be right on LiteRT's own kernels too."""
    source, feeds = row.write(folder), row.runs[0]
    converted, want = convert(source, target=target, **row.options), row.results(source, feeds)
    assert_same(run(converted, *feeds), want, row.tolerance, row.steps)
    return converted, feeds, want


def check_on_engine(row, folder, target):
    """And on the target's engine, which has to take all of it. The test is skipped here if the engine is missing."""
    converted, feeds, want = check_on_cpu(row, folder, target)
    assert_same(run_on(target, converted, *feeds), want, max(row.tolerance, 1e-4), row.steps)
    if target == "gpu":
        assert left_to_cpu(target, converted) == 0
    return converted
