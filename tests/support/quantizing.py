"""Quantised models for tests, and the kernels that their conversions run on."""

import numpy as np
import onnx
import onnxruntime as ort

from support.making import onnx_file
from support.running import read, run


def onnx_kernels(path):
    """The operators that ONNX Runtime runs, before it chooses layouts for this CPU."""
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, f"{path}.optimised"
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return [node.op_type for node in onnx.load(options.optimized_model_filepath, format="protobuf").graph.node]


def tflite_kernels(path):
    """Each operator as `NAME:type`, with the type of its result. Layout transposes are left out."""
    return [f"{node.op}:{node.output.stored}" for node in read(path).graph.walk() if node.op != "TRANSPOSE"]


def weight_types(path, least=200):
    """The stored types of the constants that have at least so many elements."""
    tensors = (t for graph in read(path).graph.graphs() for t in graph.tensors())
    weights = (t for t in tensors if t.data is not None and t.size >= least)
    return {"int4" if t.quant and t.quant.bits == 4 else t.stored.name for t in weights}


def quant(name, dtype, scale, zero_point=0):
    """The constants `<name>_s` and `<name>_z`."""
    scale = np.asarray(scale, np.float32)
    return {f"{name}_s": scale, f"{name}_z": np.broadcast_to(zero_point, scale.shape).astype(dtype)}


def qdq_file(path, body, x, **constants):
    """A graph from stored integers like `x` to stored integers. `body` makes real `y` of real `x`."""
    shape, kind = ",".join(map(str, x.shape)), constants["y_z"].dtype
    text = f"""({x.dtype}[{shape}] input) => ({kind}[] output) {{
        x = DequantizeLinear(input, x_s, x_z)
        {body}
        output = QuantizeLinear(y, y_s, y_z) }}"""
    return onnx_file(path, text, 21, **constants)


def stored(*shape, dtype, seed=0):
    """Seeded integers from the whole range of their type."""
    bounds = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(bounds.min, bounds.max, shape, dtype, endpoint=True)


def spanning(name, dtype, low, high):
    """The parameters that a calibrator would choose for this range."""
    if dtype == "int16":
        return quant(name, dtype, max(-low, high) / 32767)
    scale = (high - low) / 255
    return quant(name, dtype, scale, round(-low / scale) + np.iinfo(dtype).min)


def save_samples(folder, arrays):
    folder.mkdir()
    for number, array in enumerate(arrays):
        np.save(folder / f"{number:03}.npy", array)
    return folder


def real_results(path, x):
    """A model's outputs as real values, for a real input, however a TFLite file stores them."""
    graph = read(path).graph
    port = graph.inputs[0].quant
    results = run(path, x if port is None else port.stored(x))
    return [y if t.quant is None else t.quant.real(y) for t, y in zip(graph.outputs, results)]


def decibels(want, got):
    want, got = np.asarray(want, np.float64), np.asarray(got, np.float64)
    return 10 * np.log10(np.sum(want**2) / (np.sum((want - got) ** 2) + 1e-30))
