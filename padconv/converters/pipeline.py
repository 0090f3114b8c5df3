"""One model in, the other format's model out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from padconv.converters import ops  # noqa: F401 (importing it fills the operator tables)
from padconv.converters.backends.onnx import DEFAULT_OPSET, OLDEST_OPSET, ir_to_onnx, needed_opset
from padconv.converters.backends.tflite import float_operators, ir_to_tflite
from padconv.converters.frontends.onnx import onnx_to_ir
from padconv.converters.frontends.tflite import tflite_to_ir
from padconv.converters.ir import symbolic
from padconv.converters.ir.builder import Context
from padconv.converters.passes import schedule
from padconv.converters.passes.dequantize import dequantize
from padconv.converters.passes.io_layout import move_layout
from padconv.converters.passes.manager import Pass, checkpoint, run_passes
from padconv.converters.passes.rewriter import prune
from padconv.converters.targets.choice import profile_for
from padconv.formats.onnx.write import NEWEST_OPSET
from padconv.schemas import limits
from padconv.schemas.errors import MALFORMED, InvalidInputError, UnsupportedError, one_line
from padconv.schemas.graph import OPAQUE, Graph, SymbolicDim, Tensor
from padconv.schemas.interface import cut, pin, pin_dims
from padconv.schemas.model import Model, Signature
from padconv.schemas.options import ConvertOptions


@dataclass
class Converted:
    model: Model
    moved: dict[str, tuple[int, ...]]  # the transpose that --layout applied to each input or output
    operators_before: int


def convert(source: Model, options: ConvertOptions, context: Context) -> Converted:
    """Convert to the other format. `source` is narrowed in place to what the options choose."""
    if options.opset is not None and not OLDEST_OPSET <= options.opset <= NEWEST_OPSET:
        raise InvalidInputError(
            f"opset {options.opset} is out of range; choose one from {OLDEST_OPSET} to {NEWEST_OPSET}"
        )
    narrow(source, options)
    before = sum(1 for _ in source.graph.walk())
    try:
        model, moved = _convert(source, options, context)
    except UnsupportedError as error:
        _add_shape_hint(error, source.graph)
        raise
    except MALFORMED as error:
        raise UnsupportedError(f"the model's operators do not fit together ({one_line(error, 120)})") from error
    return Converted(model, moved, before)


def narrow(source: Model, options: ConvertOptions) -> None:
    source.choose(options.signature)
    pin(source.graph, options.input_shapes, (source.metadata.signature or Signature()).inputs)
    pin_dims([source.graph], options.dims)
    if options.outputs:
        cut(source.graph, options.outputs)
    for graph in reversed(source.graph.graphs()):
        graph.prune()


def to_ir(source: Model, context: Context) -> Graph:
    """The source as IR operators, before any pass."""
    for tensor in source.graph.inputs:
        if tensor.dtype == OPAQUE or tensor.dtype.kind in "cV":
            raise UnsupportedError(f"input '{tensor.name}' is not a tensor of real numbers")
        if not tensor.ranked:
            raise UnsupportedError(f"input '{tensor.name}' declares no shape; pass --input-shape {tensor.name}:1,...")
        size = math.prod(n or 1 for n in tensor.shape if isinstance(n, int))
        if size > limits.TENSOR_ELEMENTS or tensor.rank > limits.RANK:
            raise UnsupportedError(
                f"input '{tensor.name}' is over the limit of {limits.TENSOR_ELEMENTS} elements or {limits.RANK} axes"
            )
        if tensor.quant is not None and tensor.quant.axis is not None:
            raise UnsupportedError(f"input '{tensor.name}' is quantised per channel")
    if source.format == "onnx":
        return onnx_to_ir(source.graph, source.opset, context)
    graph, states = tflite_to_ir(source.graph, context)
    source.metadata.states += states
    return graph


def _convert(source: Model, options: ConvertOptions, context: Context) -> tuple[Model, dict[str, tuple[int, ...]]]:
    context.half_weights = _has_half_weights(source.graph)
    graph = to_ir(source, context)
    names = [tensor.name for tensor in source.graph.outputs]
    states = [state.output for state in source.metadata.states if state.output not in names]
    names += states[: len(graph.outputs) - len(names)]
    for name, tensor in zip(names, graph.outputs):
        if tensor.dtype == OPAQUE or (tensor.dtype.kind in "cV" and tensor.dtype.name != "bfloat16"):
            raise UnsupportedError(
                f"output '{name}' is not a tensor of real numbers; end the model earlier with --outputs"
            )
    checkpoint("the frontend", graph)
    run_passes(graph, context, schedule.ABSORB)
    channel_axis = 3 if source.format == "tflite" else 1
    moved = move_layout(graph, names, options.layout, channel_axis, context) if options.layout else {}
    model = (_to_onnx if source.format == "tflite" else _to_tflite)(graph, options, context)
    model.metadata = source.metadata
    prune(model.graph)
    _name_tensors(model, names)
    return model, moved


def _to_onnx(graph: Graph, options: ConvertOptions, context: Context) -> Model:
    profile = profile_for("onnx", options.target)
    if options.dequantize:
        run_passes(graph, context, [Pass("dequantise", dequantize)])
        context.half_weights = False
    tuned = schedule.for_onnx(profile.tuning, options.opset or DEFAULT_OPSET)
    run_passes(graph, context, [*schedule.TIDY, *tuned, *profile.legalization])
    opset = options.opset or needed_opset(graph)
    result = ir_to_onnx(graph, context, profile, opset, options.qdq_type)
    checkpoint("the ONNX backend", result, ir=False)
    run_passes(result, context, profile.workarounds, ir=False)
    return Model("onnx", result, opsets={"": opset})


def _to_tflite(graph: Graph, options: ConvertOptions, context: Context) -> Model:
    profile = profile_for("tflite", options.target)
    run_passes(graph, context, [*schedule.TIDY, *schedule.for_tflite(profile.tuning), *profile.legalization])
    result = ir_to_tflite(graph, context, profile, options.fp16)
    run_passes(result, context, schedule.AFTER_TFLITE_BACKEND, ir=False)
    context.float_operators.update(float_operators(result))
    run_passes(result, context, profile.workarounds, ir=False)
    return Model("tflite", result)


def _has_half_weights(graph: Graph) -> bool:
    widened = (node.inputs[0] for node in graph.nodes if node.op in ("DEQUANTIZE", "Cast") and node.inputs)
    return any(t.dtype == np.float16 and (t.data is not None or t.op == "DENSIFY") for t in widened)


def _name_tensors(model: Model, names: Sequence[str]) -> None:
    """The interface gets the source's names. No inner tensor may have one of them, and in TFLite each has its own."""
    graph = model.graph
    inputs, first = {tensor.name: tensor for tensor in graph.inputs}, dict[str, Tensor]()
    for index, name in enumerate(names):
        # An output that is an input, or is listed twice, is one tensor in the source, and has to be one here.
        graph.outputs[index] = tensor = inputs.get(name) or first.setdefault(name, graph.outputs[index])
        tensor.name = name
    prune(graph)
    for tensor in graph.inputs if model.format == "onnx" else ():
        for axis, n in enumerate(tensor.shape):
            if isinstance(n, SymbolicDim) and not n.name:
                n.name = f"{''.join(c if c.isalnum() else '_' for c in tensor.name)}_dim{axis}"
    for inner in graph.graphs():
        ends = {*inner.inputs, *inner.outputs} if inner is graph else set()
        taken = {tensor.name for tensor in ends}
        for index, tensor in enumerate(inner.tensors() if model.format == "tflite" else ()):
            if tensor not in ends:
                name = tensor.name or (tensor.producer.name if tensor.producer else "") or "t"
                tensor.name = name if tensor.name and name not in taken else f"{name}_{index}"
                taken.add(tensor.name)


def _add_shape_hint(error: UnsupportedError, graph: Graph) -> None:
    inputs = [t for t in graph.inputs if symbolic.dynamic_count(t.shape)]
    if symbolic.NEEDS_FIXED_SIZE in str(error) and inputs:
        shapes = (",".join(str(n) if isinstance(n, int) else "N" for n in t.shape) for t in inputs)
        flags = " ".join(f"--input-shape {t.name}:{shape}" for t, shape in zip(inputs, shapes))
        error.args = (f"{error}; pin the dynamic sizes of input '{inputs[0].name}' with {flags}",)
