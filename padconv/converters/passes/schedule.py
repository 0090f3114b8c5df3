"""The order in which the passes run, for each format. A target's profile adds its own."""

from __future__ import annotations

from collections.abc import Mapping

from padconv.converters.ir.context import Context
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
)
from padconv.converters.passes.deduplicate import deduplicate
from padconv.converters.passes.fuse_activations import fuse_activations
from padconv.converters.passes.manager import Pass, rule_pass
from padconv.converters.passes.rewriter import Rule, prune, rewrite
from padconv.converters.passes.sink_transposes import sink_transposes
from padconv.schemas.graph import Graph

_LOCAL = (simplify.RULES, clips.RULES, clips.QUANTIZED_RULES)
_DEDUPLICATE = Pass("deduplicate", lambda graph, _: deduplicate(graph))
_SINK = Pass("sink transposes", sink_transposes)


def _absorb(graph: Graph, context: Context) -> None:
    prune(graph)
    if any(node.op in ("Real", "Raw", "Requantize") for node in graph.walk()):
        deduplicate(graph)
        while rewrite(graph, context, absorb_quantization.RULES):
            deduplicate(graph)
        absorb_quantization.absorb_interface(graph)


# Brings a frontend's graph to the form in which every quantised tensor carries its parameters.
ABSORB = (Pass("absorb quantisation", _absorb),)
# What every target gains from, in NCHW.
TIDY = (
    rule_pass("simplify", absorb_quantization.RULES, *_LOCAL),
    _DEDUPLICATE,
    _SINK,
    rule_pass("fuse patterns", *_LOCAL, fuse_patterns.RULES, sink_squeezes.RULES),
    rule_pass("fold pads and scales", *_LOCAL, fuse_padding.RULES, fold_affine.RULES),
)
# On TFLite's own operators.
AFTER_TFLITE_BACKEND = (
    Pass("prune", lambda graph, _: prune(graph)),
    Pass("fuse activations", lambda graph, _: fuse_activations(graph)),
    Pass("deduplicate", lambda graph, _: deduplicate(graph, kept=graph.outputs)),
)


def _finishing(*more: Mapping[str, Rule]) -> list[Pass]:
    tune = rule_pass("tune", absorb_quantization.RULES, *_LOCAL, simplify.LATE_RULES, *more)
    return [_DEDUPLICATE, _SINK, tune, _DEDUPLICATE]


def for_onnx(tuning: tuple[Mapping[str, Rule], ...], opset: int) -> list[Pass]:
    """What follows `TIDY`."""
    return _finishing(*tuning, layer_norm.RULES if opset >= 17 else {})


def for_tflite(tuning: tuple[Mapping[str, Rule], ...]) -> list[Pass]:
    """What follows `TIDY`."""
    to_nhwc = rule_pass("move to NHWC", channels_last.RULES, {"Transpose": simplify.RULES["Transpose"]})
    return [to_nhwc, _SINK, *_finishing(simplify.TFLITE_RULES, *tuning)]
