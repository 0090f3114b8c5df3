"""The order in which the passes run, for each target."""

from __future__ import annotations

from padconv.converters.ir.builder import Context
from padconv.converters.passes import (
    absorb_quantization,
    channels_last,
    clips,
    fold_affine,
    fuse_padding,
    fuse_patterns,
    layer_norm,
    simplify,
    sink_squeezes,
    xnnpack,
)
from padconv.converters.passes.deduplicate import deduplicate
from padconv.converters.passes.rewriter import Rule, prune, rewrite
from padconv.converters.passes.sink_transposes import sink_transposes
from padconv.schemas.graph import Graph

_LOCAL = (simplify.RULES, clips.RULES, clips.QUANTIZED_RULES)


def absorb(graph: Graph, context: Context) -> None:
    """Bring a freshly translated graph to the form in which every quantised tensor carries its parameters."""
    prune(graph)
    if any(node.op in ("Real", "Raw", "Requantize") for node in graph.walk()):
        deduplicate(graph)
        while rewrite(graph, context, absorb_quantization.RULES):
            deduplicate(graph)
        absorb_quantization.absorb_interface(graph)


def _tidy(graph: Graph, context: Context) -> None:
    """What both targets gain from, in NCHW."""
    context.progress("optimising", 0)
    rewrite(graph, context, absorb_quantization.RULES, *_LOCAL)
    deduplicate(graph)
    sink_transposes(graph, context)
    context.progress("optimising", 0.3)
    rewrite(graph, context, *_LOCAL, fuse_patterns.RULES, sink_squeezes.RULES)
    rewrite(graph, context, *_LOCAL, fuse_padding.RULES, fold_affine.RULES)
    context.progress("optimising", 0.6)


def _finish(graph: Graph, context: Context, *more: dict[str, Rule]) -> None:
    deduplicate(graph)
    sink_transposes(graph, context)
    rewrite(graph, context, absorb_quantization.RULES, *_LOCAL, simplify.LATE_RULES, *more)
    deduplicate(graph)


def for_onnx(graph: Graph, context: Context, opset: int) -> None:
    _tidy(graph, context)
    _finish(graph, context, simplify.ONNX_RULES, layer_norm.RULES if opset >= 17 else {})


def for_tflite(graph: Graph, context: Context) -> None:
    _tidy(graph, context)
    rewrite(graph, context, channels_last.RULES, {"Transpose": simplify.RULES["Transpose"]})
    sink_transposes(graph, context)
    _finish(graph, context, simplify.TFLITE_RULES, xnnpack.RULES)
