"""Small models, made for one test."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

from padconv.formats.staging import write_model
from padconv.schemas.graph import FLOAT, Graph, SymbolicDim, Tensor
from padconv.schemas.model import Model
from padconv.schemas.quantization import Quantization


def onnx_file(path, text, opset=18, **constants):
    """A graph in ONNX's text syntax, such as `(float[2,3] x) => (float[2,3] y) { y = Add(x, w) }`."""
    more = "".join(f', "{domain}" : 1' for domain in ("com.microsoft", "com.microsoft.nchwc") if f"{domain}." in text)
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{more}]> model {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    onnx.save(model, path)
    return path


def tensor(name, shape, dtype=np.float32, scale=None, zero_point=0):
    """A run-time TFLite tensor. A size of None is open."""
    shape = tuple(SymbolicDim() if n is None else n for n in shape)
    if scale is None:
        return Tensor(np.dtype(dtype), shape, name)
    return Tensor(FLOAT, shape, name, quant=Quantization.of(dtype, scale, zero_point))


def constant(value, dtype=None, scale=None, zero_point=0, axis=0):
    """A constant TFLite tensor. With `scale`, `value` holds the stored integers."""
    value = np.asarray(value, dtype)
    return Tensor.constant(
        value, quant=None if scale is None else Quantization.of(value.dtype, scale, zero_point, axis)
    )


def tflite_file(path, inputs, nodes, outputs=None):
    """TFLite operators as given, such as `Node("PAD", [x, constant(pads)], [y])`, with their options as attrs."""
    write_model(Model("tflite", Graph(list(inputs), list(nodes), list(outputs or nodes[-1].outputs))), path)
    return path
