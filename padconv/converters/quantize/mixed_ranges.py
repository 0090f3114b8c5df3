"""Warn of a tensor whose parts have ranges so unlike that one 8-bit scale cannot hold them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from padconv.converters.quantize.statistics import Extremes
from padconv.schemas.graph import Node, Tensor
from padconv.schemas.quantization import Quantization

_FEWEST_LEVELS = 8
_SHOWN = 3


def mixed_range_warnings(
    nodes: Sequence[Node], quants: Mapping[Tensor, Quantization], seen: Mapping[Tensor, Extremes]
) -> list[str]:
    found = [_of_concat(node, quants, seen) for node in nodes if node.op == "Concat"]
    return [warning for warning in found if warning][:_SHOWN]


def _of_concat(node: Node, quants: Mapping[Tensor, Quantization], seen: Mapping[Tensor, Extremes]) -> str | None:
    quant = quants[node.output]
    spans = {part: _span(part, seen) for part in node.inputs if part in seen}
    starved = [part for part, span in spans.items() if 0 < span < _FEWEST_LEVELS * quant.step]
    if not starved:
        return None
    part = min(starved, key=spans.__getitem__)
    low, high = quant.range
    names = ",".join(tensor.name for tensor in node.inputs)
    cut = f", or end the model before it with --outputs {names}" if all(t.name for t in node.inputs) else ""
    return (
        f"Concat '{node.label}' mixes ranges that {quant.bits} bits cannot hold: one step of {low:.3g}..{high:.3g} is "
        f"{quant.step:.3g}, and '{part.name or node.label}' spans only {spans[part]:.3g}; "
        f"pass --keep-float {node.label} with float outputs, or --quantize int16{cut}"
    )


def _span(part: Tensor, seen: Mapping[Tensor, Extremes]) -> float:
    """Scores reach 1 on other samples, however low they were on these."""
    low, high = seen[part].range
    return 1 if part.op in ("Sigmoid", "Softmax") else high - low
